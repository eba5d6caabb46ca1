"""Reading a shape, changing it, and broadcasting."""

from typing import Any

import numpy as np
import tensorflow as tf
from _movement import QUANTIZED, crossed, is_exported, operand, setting, table, varied

from tflite_testing.op_test import FOLDED, Input, Parameters, grid, op_test

INTEGERS = [tf.int8, tf.uint8, tf.int16, tf.uint32, tf.int32, tf.int64]
RESHAPES = table(
    "shape new_shape",
    ([2, 3, 4], [-1, 6]),
    ([12], [2, 3, 2]),
    ([1, 1], []),
    ([], [1, 1, 1]),
    ([3, 4], [-1]),
    ([3, 4], [4, 3]),
    ([2, 3, 2, 2], [3, -1, 2]),
    ([4, 6], [1, 2, 2, 1, 3, 2]),
    ([2, 1, 2, 1, 3, 1, 2], [8, -1]),
)


@op_test(
    "reshape",
    RESHAPES,
    varied(RESHAPES, fed=[True], quantize=QUANTIZED),
    varied(RESHAPES[:2], dtype=[*INTEGERS, tf.float16, tf.float64, tf.complex64, tf.bool, tf.string]),
    crossed(RESHAPES[:2], index_type=[tf.int64], fed=[False, True]),
    varied(RESHAPES[:1], resized=[[5, 3, 4], [3, 2, 1]], saved_model=[True]),
    crossed(table("shape new_shape", ([0, 4], [2, 0, 2]), ([3, 0], [-1, 5])), fed=[True]),
    inputs=lambda p: [operand(p), setting(p, np.array(p.new_shape, int))],
    kernels="RESHAPE",
    saved_model=is_exported,
)
def reshape(p: Parameters, x: Any, new_shape: Any) -> Any:
    return tf.reshape(x, new_shape)


SQUEEZES = table(
    "shape axes",
    ([2, 1, 3], [1]),
    ([2, 1, 3, 1], [-1]),
    ([2, 1, 3, 1], None),
    ([3, 1, 2, 1, 1], [4, -4]),
    ([1, 1, 5], [0]),
    ([1, 1], None),
)


@op_test(
    "squeeze",
    SQUEEZES,
    varied(SQUEEZES, quantize=["int8"]),
    # With two unknown sizes the converter cannot write it as a reshape.
    crossed(SQUEEZES[:4], dynamic=[[0, 2]], dtype=[tf.float32, tf.int32, tf.int64, tf.uint8, tf.bool, tf.string]),
    crossed(SQUEEZES[:4], dynamic=[[0, 2]], quantize=QUANTIZED),
    varied(SQUEEZES[2:3], resized=[[4, 1, 1, 1], [0, 1, 2, 1]]),
    inputs=lambda p: [operand(p)],
    kernels=lambda p: "SQUEEZE" if p.dynamic or p.resized else "RESHAPE",
)
def squeeze(p: Parameters, x: Any) -> Any:
    return tf.squeeze(x, p.axes)


EXPANSIONS = grid(shape=[[2, 3], [3, 2, 4]], axis=[0, 1, -1, -2])


@op_test(
    "expand_dims",
    EXPANSIONS,
    varied(EXPANSIONS, fed=[True], dynamic=[True]),
    crossed(EXPANSIONS, dynamic=[True], quantize=["int8"]),
    crossed(EXPANSIONS[1:3], fed=[True], dtype=[tf.uint8, tf.int32, tf.int64, tf.bool, tf.string]),
    crossed(EXPANSIONS[1:3], fed=[False, True], index_type=[tf.int64]),
    grid(shape=[[]], axis=[0, -1], fed=[False, True]),
    varied(EXPANSIONS[1:2], resized=[[4, 1], [0, 2]]),
    inputs=lambda p: [operand(p), setting(p, p.axis)],
    kernels=lambda p: "EXPAND_DIMS" if p.fed or p.dynamic or p.resized else "RESHAPE",
)
def expand_dims(p: Parameters, x: Any, axis: Any) -> Any:
    return tf.expand_dims(x, axis)


RESIZES = table(
    "shape resized", ([4], [0]), ([2, 3], [5, 3]), ([2, 3, 4], [3, 1, 2]), ([1, 2, 3, 2, 1], [2, 2, 1, 2, 3])
)


@op_test(
    "shape",
    crossed(RESIZES, out_type=[tf.int32, tf.int64]),
    crossed(RESIZES[1:2], out_type=[tf.int32], dtype=[tf.uint8, tf.int32, tf.int64, tf.bool, tf.string]),
    grid(shape=[[], [6], [2, 0, 3]], out_type=[tf.int32, tf.int64]),
    inputs=lambda p: [operand(p)],
    kernels=lambda p: "SHAPE" if p.resized else FOLDED,
)
def shape(p: Parameters, x: Any) -> Any:
    return tf.shape(x, p.out_type)


@op_test(
    "rank",
    grid(shape=[[], [5], [2, 0, 3], [1, 2, 1, 2, 3]], known=[True]),
    grid(shape=[[2], [2, 3], [1, 2, 3, 1]], known=[False], dtype=[tf.float32, tf.int32, tf.string]),
    inputs=lambda p: [operand(p, dynamic=not p.known)],
    kernels=lambda p: FOLDED if p.known else "RANK",
)
def rank(p: Parameters, x: Any) -> Any:
    # The rank of a squeezed tensor depends on sizes that are known only at run time.
    return tf.raw_ops.Rank(input=x if p.known else tf.squeeze(x))


BROADCASTS = table(
    "shape target",
    ([3], [4, 3]),
    ([2, 1, 3], [2, 4, 3]),
    ([2, 1, 1, 2, 1], [2, 2, 3, 2, 2]),
    ([], [2, 3]),
    ([3, 1], [3, 5]),
    ([1, 3, 1], [2, 2, 3, 4]),
    ([1], [7]),
    ([2, 1, 2, 1], [2, 1, 2, 1, 2, 2, 2, 2]),
)


@op_test(
    "broadcast_to",
    BROADCASTS,
    crossed(BROADCASTS, fed=[True], index_type=[tf.int32, tf.int64]),
    varied(BROADCASTS, quantize=["int8"]),
    varied(BROADCASTS[1:3], dtype=[*INTEGERS, tf.bool, tf.complex64], quantize=["int16x8"], dynamic=[True]),
    crossed(table("shape target", ([1, 3], [0, 3])), fed=[True]),
    inputs=lambda p: [operand(p), setting(p, p.target)],
    # With up to four axes of known size, the converter may multiply by ones instead.
    kernels=lambda p: "BROADCAST_TO" if p.fed or len(p.target) > 4 else "BROADCAST_TO|MUL",
)
def broadcast_to(p: Parameters, x: Any, target: Any) -> Any:
    return tf.broadcast_to(x, target)


SHAPE_PAIRS = table(
    "left right",
    ([4, 1], [1, 6]),
    ([3], [2, 5, 1]),
    ([2, 1, 7, 1], [5, 1, 3]),
    ([2, 3, 4], [2, 3, 4]),
    ([1], [0, 9]),
    ([], [3, 2]),
    ([6, 1, 2, 1, 3, 1], [1, 8, 1, 4, 1, 5]),
)


def two_shapes(p: Parameters) -> list[Input]:
    return [
        Input(dtype=p.dtype, values=np.array(p.left, int)),
        Input(dtype=p.dtype, values=np.array(p.right, int), constant=bool(p.constant)),
    ]


@op_test(
    "broadcast_args",
    crossed(SHAPE_PAIRS, dtype=[tf.int32, tf.int64], constant=[False, True]),
    inputs=two_shapes,
    kernels="BROADCAST_ARGS",
)
def broadcast_args(p: Parameters, left: Any, right: Any) -> Any:
    return tf.broadcast_dynamic_shape(left, right)


@op_test(
    "broadcast_gradient_args",
    crossed(SHAPE_PAIRS, dtype=[tf.int32, tf.int64], constant=[False]),
    inputs=two_shapes,
    kernels="BroadcastGradientArgs",
    custom_ops=["BroadcastGradientArgs"],
)
def broadcast_gradient_args(p: Parameters, left: Any, right: Any) -> Any:
    return list(tf.raw_ops.BroadcastGradientArgs(s0=left, s1=right))
