"""Casts and bitcasts."""

from typing import Any

import tensorflow as tf
from _device_faults import GPU_BITCAST, GPU_EMPTY
from _operands import SHAPES, one_of, operand, through_saved_model

from tflite_testing.op_test import Input, Parameters, grid, op_test

INTEGERS = [tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32]
TYPES = [tf.bool, *INTEGERS, tf.float16, tf.float32, tf.float64, tf.complex64]


def castable(p: Parameters) -> Input:
    """Returns an input for which the cast is defined: integers wrap around, but a float must fit the target type."""
    if p.dtype == tf.bool:
        return operand(p)
    if p.to == tf.bool:
        pool = [0, 0, 1, 2, 64] if p.dtype.is_integer else [0, 0, 0.25, -3]
        return operand(p, **one_of(pool))
    if p.dtype.is_integer and p.to != tf.float16:
        return operand(p, range=(p.dtype.min, p.dtype.max))
    return operand(p, range=(0 if p.dtype.is_unsigned or p.to.is_unsigned else -120, 120))


@op_test(
    "cast",
    grid(shape=[[3, 7]], dtype=TYPES, to=TYPES, where=lambda p: p.dtype != p.to),
    grid(shape=SHAPES, dtype=[tf.float32], to=[tf.int32]),
    grid(shape=[[3, 7]], dtype=[tf.int32], to=[tf.float32], form=["resized", "saved_model"]),
    grid(shape=[[19]], dtype=[tf.float32, tf.bfloat16], to=[tf.float32, tf.bfloat16], where=lambda p: p.dtype != p.to),
    inputs=lambda p: [castable(p)],
    kernels="CAST",
    elementwise=True,
    saved_model=through_saved_model,
)
def cast(p: Parameters, x: Any) -> Any:
    return tf.cast(x, p.to)


def bits(p: Parameters) -> Input:
    # In a bitcast to a wider type, the last axis holds the parts of one element.
    parts = [p.to.size // p.dtype.size] if p.to.size > p.dtype.size else []
    if p.dtype.is_floating:
        return Input(p.shape + parts, p.dtype)
    # These bits encode normal floats, with neither NaNs nor subnormals.
    bounds = (2**24, 2**30) if p.to.is_floating else (p.dtype.min, p.dtype.max)
    return Input(p.shape + parts, p.dtype, range=bounds)


@op_test(
    "bitcast",
    grid(shape=[[2, 3]], dtype=[*INTEGERS, tf.float32], to=INTEGERS, where=lambda p: p.dtype != p.to),
    grid(shape=[[], [9], [2, 1, 3, 2]], dtype=[tf.int32, tf.uint32], to=[tf.float32, tf.uint8]),
    inputs=lambda p: [bits(p)],
    kernels="BITCAST",
    elementwise=True,
)
def bitcast(p: Parameters, x: Any) -> Any:
    return tf.bitcast(x, p.to)


KNOWN_FAILURES = [
    GPU_BITCAST("bitcast dtype=tf.float32 to=tf.int8"),
    GPU_EMPTY("cast shape=[2,0]"),
]
