"""Choosing elements by a condition or by their value."""

from typing import Any

import numpy as np
import tensorflow as tf
from _device_faults import GPU_EMPTY, GPU_SELECT
from _faults import known
from _movement import OLD_QUANTIZER, is_exported, operand, table, varied

from tflite_testing.op_test import Input, Parameters, grid, op_test

DTYPES = [tf.int8, tf.int16, tf.uint32, tf.int32, tf.int64, tf.bool]


def half_true(rng: np.random.RandomState, shape: list[int]) -> Any:
    """Generates booleans of which half are true, so that both values occur if there are two or more elements."""
    return (rng.permutation(int(np.prod(shape))) % 2 == rng.randint(2)).reshape(shape)


def alternatives(p: Parameters) -> list[Input]:
    # When quantized, the two branches have different ranges, so they must be rescaled.
    return [
        Input(p.condition, tf.bool, values=half_true, constant=p.constant == "condition", dynamic=p.dynamic or False),
        operand(p, p.left, range=(-1, 2) if p.quantize else None),
        operand(p, p.right, range=(-6, 3) if p.quantize else None, constant=p.constant == "right"),
    ]


def calls_for_both_sides(p: Parameters) -> int:
    return 6 if p.condition == [] else 1


# Select (v1) takes a condition of the operands' shape, or one for each row, or a scalar.
SAME_SHAPES = [
    {"condition": condition, "left": shape, "right": shape}
    for condition, shape in [
        ([3, 5], [3, 5]),
        ([4], [4, 2, 3]),
        ([9], [9]),
        ([], []),
        ([], [2, 3]),
        ([3], [3, 3]),
        ([2, 3, 2, 2], [2, 3, 2, 2]),
        ([2, 2, 1, 3, 2], [2, 2, 1, 3, 2]),
    ]
]


@op_test(
    "where",
    SAME_SHAPES,
    varied(SAME_SHAPES, constant=["right"]),
    varied(SAME_SHAPES[:3], quantize=["int8"]),
    varied(SAME_SHAPES[:1], quantize=["int16x8"]),
    varied(SAME_SHAPES[:2], dtype=DTYPES, constant=["condition"], dynamic=[True]),
    table("condition left right dynamic", ([0, 2], [0, 2], [0, 2], True)),
    inputs=alternatives,
    kernels="SELECT",
    calls=calls_for_both_sides,
)
def select(p: Parameters, condition: Any, left: Any, right: Any) -> Any:
    return tf.raw_ops.Select(condition=condition, x=left, y=right)


# There is no quantized form: the old quantizer reports SELECT_V2 as unsupported.
BROADCASTS = table(
    "condition left right",
    ([4, 1], [1, 5], [4, 5]),
    ([3], [2, 4, 3], []),
    ([3, 5], [3, 5], [3, 5]),
    ([3], [3, 3], [3, 3]),  # Selects columns, whereas Select (v1) selects rows.
    ([2, 3], [], []),
    ([], [2, 3], [3]),
    ([2, 1, 3, 1], [4, 1, 2], [2, 1, 1, 2]),
    ([2, 1, 2, 1, 2], [3, 1, 2, 1], [2, 3, 2, 2, 2]),
    ([1, 4], [3, 1], [2, 1, 1]),
)


@op_test(
    "where_v2",
    BROADCASTS,
    varied(BROADCASTS, constant=["right"], dynamic=[True]),
    varied(BROADCASTS[:5], constant=["condition"]),
    varied(BROADCASTS[:2], dtype=[*DTYPES, tf.float16], saved_model=[True]),
    table("condition left right dynamic", ([0, 1], [1, 3], [3], True)),
    inputs=alternatives,
    kernels=lambda p: "SELECT|SELECT_V2" if p.condition == p.left == p.right else "SELECT_V2",
    calls=calls_for_both_sides,
    saved_model=is_exported,
)
def select_with_broadcast(p: Parameters, condition: Any, left: Any, right: Any) -> Any:
    return tf.where(condition, left, right)


@op_test(
    "where_nonzero",
    grid(shape=[[9], [3, 4], [2, 3, 2, 2]], dtype=[tf.bool, tf.float32, tf.int8, tf.uint8, tf.int32, tf.int64]),
    grid(shape=[[1], [3, 4]], dtype=[tf.bool], always=[False, True]),
    grid(shape=[[3, 4]], dtype=[tf.bool], resized=[[5, 2], [0, 4]]),
    inputs=lambda p: [
        operand(p, values=(lambda rng, shape: 3 * half_true(rng, shape)) if p.always is None else p.always)
    ],
    kernels="WHERE",
)
def where_nonzero(p: Parameters, x: Any) -> Any:
    return tf.where(x)


@op_test(
    "unique",
    grid(
        shape=[[1], [20]], dtype=[tf.float32, tf.int8, tf.uint8, tf.int16, tf.int32, tf.int64], out=[tf.int32, tf.int64]
    ),
    grid(shape=[[0]], out=[tf.int32]),
    grid(shape=[[12]], out=[tf.int32], resized=[[30]]),
    inputs=lambda p: [operand(p, values=lambda rng, shape: rng.choice([17, 3, 0, 96, 41, 8], shape))],
    kernels="UNIQUE",
    calls=2,
)
def unique(p: Parameters, x: Any) -> Any:
    return list(tf.unique(x, p.out))


@op_test(
    "bucketize",
    grid(
        shape=[[25], [2, 3, 4]],
        dtype=[tf.float32, tf.float64, tf.int32, tf.int64],
        boundaries=[[0.0], [-3.0, -0.5, 1.0, 4.0], [-2.0, 2.0, 2.0]],
    ),
    grid(shape=[[]], boundaries=[[-1.0, 1.0]]),
    grid(shape=[[4, 2]], resized=[[0, 2]], boundaries=[[-1.0, 1.0]]),
    # Integers, so that some lie on a boundary.
    inputs=lambda p: [operand(p, values=lambda rng, shape: rng.randint(-5, 6, shape))],
    kernels="BUCKETIZE",
)
def bucketize(p: Parameters, x: Any) -> Any:
    return tf.raw_ops.Bucketize(input=x, boundaries=p.boundaries)


KNOWN_FAILURES = [
    known("old-quantizer-select", "where quantize=int8", mode=OLD_QUANTIZER),
    known("old-quantizer-select", "where quantize=int16x8"),
    GPU_EMPTY("where right=[0,2]"),
    GPU_SELECT("where_v2 condition=[3] dtype=None"),
    GPU_SELECT("where_v2 dynamic=True left=[1,5]|[2,3]"),
]
