"""Ops that keep every element and change their order."""

import itertools
from typing import Any

import tensorflow as tf
from _device_faults import GPU_EMPTY, GPU_REVERSE, GPU_TRANSPOSE
from _movement import QUANTIZED, Cases, crossed, is_exported, operand, setting, table, varied

from tflite_testing.op_test import Input, Parameters, grid, op_test


def every_transpose(shape: list[int]) -> Cases:
    _identity, *others = itertools.permutations(range(len(shape)))
    return grid(shape=[shape], perm=[list(perm) for perm in others])


TRANSPOSES = table(
    "shape perm",
    ([5, 7], [1, 0]),
    ([2, 3, 4], [2, 0, 1]),
    ([2, 3, 4, 5], [0, 3, 1, 2]),
    ([2, 3, 2, 4, 3], [4, 2, 0, 3, 1]),
    ([2, 3, 2, 2, 3, 2], [5, 3, 1, 0, 2, 4]),
    ([17, 9], [1, 0]),  # Larger than the kernel's tile, and not a multiple of it.
    ([3, 1, 4, 1], [2, 3, 1, 0]),
    ([2, 2, 3, 2, 5], [0, 1, 4, 2, 3]),
)
ONLY_UNIT_AXES_MOVE = table("shape perm", ([1, 6], [1, 0]), ([3, 1, 4], [1, 0, 2]), ([2, 1, 5, 1], [3, 0, 2, 1]))


@op_test(
    "transpose",
    crossed(every_transpose([4, 3, 5]) + every_transpose([3, 2, 5, 4]), quantize=[None, "int8"]),
    every_transpose([2, 3, 2, 4, 3])[::3],
    TRANSPOSES,
    crossed(TRANSPOSES, fed=[True], quantize=["int8"]),
    varied(TRANSPOSES, fed=[True], dynamic=[True], quantize=QUANTIZED),
    varied(TRANSPOSES[:4], dtype=[tf.float16, tf.int8, tf.uint8, tf.int32, tf.int64, tf.bool]),
    varied(TRANSPOSES[1:2], resized=[[5, 1, 2], [0, 3, 2]], saved_model=[True], index_type=[tf.int64]),
    crossed(table("shape perm", ([2, 3, 4], [-1, 0, -2])), fed=[False, True]),
    crossed(ONLY_UNIT_AXES_MOVE, trivial=[True], fed=[False, True]),
    inputs=lambda p: [operand(p), setting(p, p.perm)],
    kernels=lambda p: "RESHAPE" if p.trivial and not p.fed else "TRANSPOSE",
    saved_model=is_exported,
)
def transpose(p: Parameters, x: Any, perm: Any) -> Any:
    return tf.transpose(x, perm)


SQUEEZED = table(
    "shape axes perm",
    ([1, 4, 5], [0], [1, 0]),
    ([3, 1, 4, 2], [1], [2, 0, 1]),
    ([2, 3, 4, 1], [-1], [0, 2, 1]),
    ([1, 3, 1, 5, 2], None, [1, 2, 0]),
    ([1, 3, 1, 5], [2], [2, 0, 1]),
    ([2, 1, 3, 2, 4], [1], [3, 1, 0, 2]),
)


@op_test(
    "squeeze_transpose",
    SQUEEZED,
    varied(SQUEEZED, dtype=[tf.int32], quantize=["int8"]),
    varied(SQUEEZED[1:3], dynamic=[[0], [0, 2]]),
    inputs=lambda p: [operand(p)],
    kernels=["RESHAPE|SQUEEZE", "TRANSPOSE"],
)
def squeeze_transpose(p: Parameters, x: Any) -> Any:
    return tf.transpose(tf.squeeze(x, p.axes), p.perm)


# The kernel reverses only adjacent axes.
REVERSALS = table(
    "shape axes",
    ([9], [0]),
    ([3, 5], [-1]),
    ([2, 3, 4], [1]),
    ([3, 5], [0]),
    ([3, 5], [0, 1]),
    ([2, 3, 4], [-3]),
    ([2, 3, 4], [2, 1]),
    ([2, 3, 2, 4], [1, 2]),
    ([2, 3, 2, 4], [0, 1, 2, 3]),
    ([2, 2, 3, 2, 3], [3]),
)


@op_test(
    "reverse_v2",
    REVERSALS,
    varied(REVERSALS, fed=[True], dynamic=[True], quantize=["int8"]),
    crossed(REVERSALS, dynamic=[True], quantize=["int8"]),
    varied(REVERSALS[:3], dtype=[tf.uint8, tf.int16, tf.int32, tf.int64, tf.bool], quantize=["int16x8"]),
    varied(REVERSALS[2:3], resized=[[1, 6, 2]], index_type=[tf.int64]),
    varied(REVERSALS[1:2], resized=[[0, 5]]),
    inputs=lambda p: [operand(p), setting(p, p.axes)],
    kernels="REVERSE_V2",
)
def reverse(p: Parameters, x: Any, axes: Any) -> Any:
    return tf.reverse(x, axes)


SEQUENCES = table(
    "shape batch_axis seq_axis lengths",
    ([4, 5], 0, 1, [3, 0, 5, 2]),
    ([5, 3, 2], 1, 0, [5, 1, 4]),
    ([3, 2, 6], 0, 2, [2, 6, 5]),
    ([4, 2, 3], 2, 0, [4, 2, 3]),
    ([2, 3, 4, 2], 1, 2, [3, 4, 0]),
    ([2, 5, 2, 3], 3, 1, [1, 5, 4]),
    ([1, 7], 0, 1, [6]),
)


@op_test(
    "reverse_sequence",
    crossed(SEQUENCES, fed=[False, True], index_type=[tf.int32, tf.int64]),
    varied(SEQUENCES[:3], dtype=[tf.int32, tf.int64], dynamic=[True]),
    inputs=lambda p: [operand(p), setting(p, p.lengths)],
    kernels="REVERSE_SEQUENCE",
)
def reverse_sequence(p: Parameters, x: Any, lengths: Any) -> Any:
    return tf.reverse_sequence(x, lengths, seq_axis=p.seq_axis, batch_axis=p.batch_axis)


ROLLS = table(
    "shape shift axis",
    ([7], 2, 0),
    ([3, 5], [1, -2], [0, 1]),
    ([2, 3, 4], -1, -1),
    ([7], -3, 0),
    ([5], 13, 0),
    ([4, 3], -9, 0),
    ([3, 5], [1, 2], [1, 1]),
    ([2, 3, 4], [3, 1], [-1, 0]),
    ([2, 3, 2, 4], [1, 2, 1], [0, 1, 3]),
)


@op_test(
    "roll",
    ROLLS,
    varied(ROLLS[:3], dtype=[tf.int32, tf.int64], index_type=[tf.int64]),
    inputs=lambda p: [operand(p), Input(dtype=p.index_type, values=p.shift), Input(dtype=p.index_type, values=p.axis)],
    kernels="Roll",
    custom_ops=["Roll"],
)
def roll(p: Parameters, x: Any, shift: Any, axis: Any) -> Any:
    return tf.roll(x, shift, axis)


@op_test(
    "roll_with_constant",
    ROLLS,
    varied(ROLLS, quantize=["int8"]),
    varied(ROLLS[:3], dtype=[tf.int32, tf.int64, tf.bool]),
    inputs=lambda p: [operand(p)],
    kernels=["SLICE", "CONCATENATION"],
)
def roll_with_constant(p: Parameters, x: Any) -> Any:
    return tf.roll(x, p.shift, p.axis)


KNOWN_FAILURES = [
    GPU_EMPTY("transpose resized=[0,3,2]"),
    GPU_REVERSE("reverse_v2 axes=[-1]|[0,1] dtype=None fed=None quantize=None"),
    GPU_TRANSPOSE("transpose perm=[-1,0,-2] fed=False"),
]
