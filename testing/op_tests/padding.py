"""Padding around a tensor, and between its elements."""

from typing import Any

import tensorflow as tf
from _device_faults import GPU_PAD_3D, MICRO_SIZE
from _faults import known
from _movement import OLD_QUANTIZER, QUANTIZED, crossed, is_exported, operand, setting, table, varied

from tflite_testing.op_test import Builtin, Input, Parameters, op_test

PADDINGS = table(
    "shape paddings",
    ([5], [[2, 3]]),
    ([3, 4], [[1, 0], [2, 1]]),
    ([1, 3, 4, 2], [[0, 0], [1, 2], [2, 0], [0, 0]]),  # Images have a specialized kernel.
    ([2, 3, 2], [[0, 1], [1, 1], [3, 0]]),
    ([2, 2, 2, 3], [[1, 0], [0, 1], [1, 1], [0, 2]]),
    ([1, 2, 2, 2, 2], [[0, 1], [1, 0], [0, 0], [1, 1], [0, 1]]),
    ([2, 2, 3, 1], [[0, 0], [0, 0], [0, 0], [2, 1]]),
    ([2, 3, 2, 3], [[0, 0], [0, 0], [0, 3], [0, 0]]),
    ([1, 1], [[4, 0], [0, 5]]),
    ([4, 3], [[0, 2], [0, 0]]),
)
CONSTANT_PADDINGS = (
    PADDINGS,
    varied(PADDINGS, fed=[True], dynamic=[True]),
    crossed(PADDINGS[:4], index_type=[tf.int64], fed=[False, True]),
    varied(PADDINGS[:4], dtype=[tf.int32, tf.int64, tf.bool]),
    varied(PADDINGS[2:3], resized=[[2, 1, 5, 2]], saved_model=[True]),
    table("shape paddings resized", ([0, 3], [[1, 1], [0, 1]], None), ([2, 3], [[1, 0], [0, 0]], [2, 0])),
)


def padded(p: Parameters) -> list[Input]:
    # An asymmetric range, so that the zero point is not 0.
    return [operand(p, range=(-3, 12) if p.quantize else None), setting(p, p.paddings)]


@op_test(
    "pad",
    *CONSTANT_PADDINGS,
    crossed(PADDINGS, fed=[False, True], quantize=QUANTIZED),
    inputs=padded,
    kernels="PAD",
    saved_model=is_exported,
)
def pad(p: Parameters, x: Any, paddings: Any) -> Any:
    return tf.pad(x, paddings)


def filler(p: Parameters) -> Input:
    value = True if p.dtype == tf.bool else p.value or 7
    return Input([], p.dtype or tf.float32, values=value, constant=not p.fed_value)


@op_test(
    "padv2",
    *CONSTANT_PADDINGS,
    varied(PADDINGS[:4], dtype=[tf.uint8], fed_value=[True]),
    varied(PADDINGS[:3], quantize=["int8"]),
    varied(PADDINGS[2:3], quantize=["int16x8"]),
    # Values outside the data's range, which the quantizer must make room for.
    crossed(PADDINGS[2:3], value=[-20.5, 30.0], quantize=[None, "int8"]),
    inputs=lambda p: [*padded(p), filler(p)],
    kernels="PADV2",
    saved_model=is_exported,
)
def pad_with_value(p: Parameters, x: Any, paddings: Any, value: Any) -> Any:
    return tf.raw_ops.PadV2(input=x, paddings=paddings, constant_values=value)


MIRRORS = crossed(
    table(
        "shape paddings",
        ([5], [[2, 4]]),
        ([3, 4], [[1, 2], [3, 0]]),
        ([1, 3, 4, 2], [[0, 0], [1, 2], [2, 1], [0, 0]]),
        ([2, 3, 2], [[1, 0], [2, 2], [0, 1]]),
        ([2, 2, 2, 3], [[1, 0], [0, 1], [1, 1], [0, 2]]),
        ([2, 1, 2, 2, 2], [[0, 1], [0, 0], [1, 0], [1, 1], [0, 1]]),
        ([4, 3], [[0, 3], [0, 0]]),
    ),
    mode=["REFLECT", "SYMMETRIC"],
)


@op_test(
    "mirror_pad",
    MIRRORS,
    varied(MIRRORS, fed=[True], dynamic=[True], quantize=QUANTIZED),
    crossed(MIRRORS, fed=[True], quantize=["int8"]),
    varied(MIRRORS[2:6], dtype=[tf.int8, tf.uint8, tf.int32, tf.int64], index_type=[tf.int64]),
    varied(MIRRORS[4:6], resized=[[2, 4, 3, 2]]),
    # Only SYMMETRIC can pad by the whole size.
    crossed(table("shape paddings", ([3], [[3, 3]]), ([1, 2], [[1, 1], [0, 2]])), mode=["SYMMETRIC"]),
    inputs=padded,
    kernels="MIRROR_PAD",
)
def mirror_pad(p: Parameters, x: Any, paddings: Any) -> Any:
    return tf.pad(x, paddings, p.mode)


DILATIONS = table(
    "shape dilations",
    ([5], [3]),
    ([3, 4], [2, 3]),
    ([2, 3, 2], [1, 3, 1]),
    ([3, 4], [2, 1]),
    ([3, 1], [1, 4]),
    ([2, 3], [1, 1]),
    ([2, 2, 3, 2], [2, 1, 2, 3]),
    ([2, 1, 2, 2, 1, 2], [2, 2, 1, 2, 1, 2]),
)


@op_test(
    "dilate",
    crossed(DILATIONS, fed=[False, True]),
    varied(DILATIONS[1:3], dtype=[tf.int8, tf.uint8, tf.int16, tf.int32, tf.int64, tf.float64]),
    inputs=lambda p: [operand(p), setting(p, p.dilations), operand(p, [], constant=not p.fed, nonzero=True)],
    kernels="DILATE",
    builtin=Builtin("DILATE"),
)
def dilate(p: Parameters, x: Any, dilations: Any, value: Any) -> Any:
    places = tf.where(tf.ones(p.shape, tf.bool)) * tf.cast(dilations, tf.int64)
    shape = [(size - 1) * dilation + 1 for size, dilation in zip(p.shape, p.dilations, strict=True)]
    return tf.tensor_scatter_nd_update(tf.fill(shape, value), places, tf.reshape(x, [-1]))


KNOWN_FAILURES = [
    known("old-quantizer-padding-value", "padv2 quantize=int8", "run", mode=OLD_QUANTIZER),
    known("old-quantizer-padding-value", "padv2 quantize=int16x8", "run"),
    GPU_PAD_3D("mirror_pad dynamic=None fed=None mode=REFLECT quantize=None shape=[2,3,2]"),
    GPU_PAD_3D("pad dtype=None fed=None shape=[2,3,2]"),
    GPU_PAD_3D("pad fed=False quantize=None shape=[2,3,2]"),
    GPU_PAD_3D("padv2 dtype=None fed=None fed_value=None shape=[2,3,2]"),
    MICRO_SIZE("mirror_pad fed=True"),
]
