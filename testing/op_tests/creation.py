"""Tensors made from a shape or a few numbers, and diagonals and bands of matrices."""

from typing import Any

import numpy as np
import tensorflow as tf
from _device_faults import GPU_CONSTANT, GPU_DEPTHWISE_FED
from _movement import crossed, is_exported, operand, setting, table, varied

from tflite_testing.op_test import FOLDED, Input, Parameters, grid, op_test

INTEGERS = [tf.int8, tf.uint8, tf.int16, tf.int32, tf.int64]


@op_test(
    "constant",
    grid(
        shape=[[], [2, 3]], dtype=[tf.float32, tf.float16, *INTEGERS, tf.bool, tf.string, tf.complex64], use=["output"]
    ),
    grid(shape=[[], [5], [2, 1, 3, 2]], dtype=[tf.float32, tf.int32], use=["operand", "both"]),
    inputs=lambda p: [operand(p, constant=True), None if p.use == "output" else operand(p)],
    kernels=lambda p: FOLDED if p.use == "output" else "ADD",
)
def constant(p: Parameters, value: Any, x: Any) -> Any:
    if p.use == "output":
        return value
    return [x + value, value] if p.use == "both" else x + value


def fill_inputs(p: Parameters) -> list[Input]:
    value = Input([], p.dtype, values=True) if p.dtype == tf.bool else Input([], p.dtype, nonzero=p.dtype != tf.string)
    return [setting(p, np.array(p.shape, int)), value]


FILLED_SHAPES = [[5], [2, 3], [2, 1, 3, 2, 2]]


@op_test(
    "fill",
    grid(shape=FILLED_SHAPES, dtype=[tf.float32], fed=[False, True], index_type=[tf.int32, tf.int64]),
    grid(shape=[[], [3, 0]], dtype=[tf.float32], fed=[True]),
    grid(shape=[[5], [2, 3]], dtype=[tf.int32, tf.int64, tf.bool, tf.string, tf.int8, tf.int16], fed=[False, True]),
    grid(shape=[[2, 3]], dtype=[tf.float32], fed=[True], saved_model=[True]),
    inputs=fill_inputs,
    kernels=lambda p: "BROADCAST_TO" if p.dtype in (tf.int8, tf.int16) else "FILL",
    saved_model=is_exported,
)
def fill(p: Parameters, shape: Any, value: Any) -> Any:
    return tf.fill(shape, value)


@op_test(
    "fill_16",
    grid(shape=[*FILLED_SHAPES, [3, 0]], value=[-2.5, 65504.0, None], fed=[True]),
    inputs=lambda p: [
        setting(p, np.array(p.shape, int)),
        Input([], tf.float16, values=p.value, constant=p.value is not None),
    ],
    kernels="FILL",
)
def fill_with_float16(p: Parameters, shape: Any, value: Any) -> Any:
    return tf.fill(shape, value)


@op_test(
    "zeros_like",
    grid(shape=[[], [2, 3]], dtype=[tf.float32, tf.int32, tf.int64]),
    crossed(
        table("shape resized", ([4], [0]), ([2, 3], [5, 3]), ([2, 1, 3, 2], [1, 2, 2, 4])),
        dtype=[tf.float32, tf.int32, tf.int64, tf.bool],
    ),
    inputs=lambda p: [operand(p)],
    kernels=lambda p: "BROADCAST_TO" if p.dtype == tf.bool else "ZEROS_LIKE",
)
def zeros_like(p: Parameters, x: Any) -> Any:
    return tf.raw_ops.ZerosLike(x=x)


RANGES = table("start limit delta", (0, 7, 1), (3, 20, 4), (10, -5, -3), (-4, 8, 6), (2, 3, 9), (5, 5, 1))


@op_test(
    "range",
    crossed(RANGES, dtype=[tf.float32, tf.int32, tf.int64], fed=["all", "limit"]),
    crossed(table("start limit delta", (0.5, 3.0, 0.25), (1.0, -1.05, -0.3)), dtype=[tf.float32], fed=["all", "limit"]),
    crossed(table("start limit delta", (2**40, 2**40 + 9, 2)), dtype=[tf.int64], fed=["all"]),
    crossed(RANGES[1:3], dtype=[tf.float32, tf.int32], fed=["none"]),
    inputs=lambda p: [
        Input([], p.dtype, values=getattr(p, name), constant=p.fed not in ("all", name))
        for name in ("start", "limit", "delta")
    ],
    kernels=lambda p: FOLDED if p.fed == "none" else "RANGE",
)
def number_range(p: Parameters, start: Any, limit: Any, delta: Any) -> Any:
    return tf.range(start, limit, delta)


@op_test(
    "eye",
    grid(rows=[1, 4], columns=[None, 2, 6], batch=[None, [2, 3]], dtype=[tf.float32, tf.int32], fed=[True]),
    grid(rows=[3], columns=[None, 5], batch=[None, [2]], dtype=[tf.float32], fed=[False]),
    inputs=lambda p: [setting(p, p.rows), p.columns and setting(p, p.columns)],
    kernels=lambda p: FOLDED if not p.fed else "MATRIX_SET_DIAG" if p.columns else "MATRIX_DIAG",
)
def eye(p: Parameters, rows: Any, columns: Any) -> Any:
    return tf.eye(rows, columns, p.batch, p.dtype)


DIAGONALS = grid(shape=[[4], [2, 3], [1], [2, 2, 3], [2, 1, 2, 2]])


@op_test(
    "matrix_diag",
    DIAGONALS,
    varied(DIAGONALS, dynamic=[True]),
    varied(DIAGONALS[:2], dtype=INTEGERS),
    varied(DIAGONALS[1:2], resized=[[1, 5], [0, 3]]),
    inputs=lambda p: [operand(p)],
    kernels="MATRIX_DIAG",
)
def matrix_diag(p: Parameters, diagonal: Any) -> Any:
    return tf.linalg.diag(diagonal)


MATRICES = grid(shape=[[4, 4], [2, 3, 5], [5, 3], [1, 4], [2, 2, 4, 2]])


@op_test(
    "matrix_set_diag",
    MATRICES,
    varied(MATRICES, dynamic=[True], constant=[True]),
    varied(MATRICES[:2], dtype=INTEGERS),
    inputs=lambda p: [operand(p), operand(p, [*p.shape[:-2], min(p.shape[-2:])], constant=bool(p.constant))],
    kernels="MATRIX_SET_DIAG",
)
def matrix_set_diag(p: Parameters, x: Any, diagonal: Any) -> Any:
    return tf.linalg.set_diag(x, diagonal)


BANDS = table("lower upper", (-1, 0), (0, -1), (0, 0), (1, 2), (2, 0))


@op_test(
    "matrix_band_part",
    crossed(BANDS, shape=[[4, 4], [2, 3, 5], [5, 3]], fed=[False, True]),
    varied(crossed(BANDS[:2], shape=[[2, 4, 4]]), dtype=[tf.int32, tf.int64, tf.bool], index_type=[tf.int64]),
    inputs=lambda p: [operand(p), setting(p, p.lower), setting(p, p.upper)],
    kernels="SELECT|SELECT_V2",
)
def matrix_band_part(p: Parameters, x: Any, lower: Any, upper: Any) -> Any:
    return tf.linalg.band_part(x, lower, upper)


def sparse_filter(rng: np.random.RandomState, shape: list[int]) -> Any:
    return rng.uniform(-1, 1, shape) * (rng.uniform(size=shape) < 0.12)


@op_test(
    "densify",
    grid(filter=[[3, 3, 4, 4], [1, 1, 16, 8], [2, 3, 5, 3]], depthwise=[False, True]),
    inputs=lambda p: [Input([1, 4, 4, p.filter[2]]), Input(p.filter, values=sparse_filter, constant=True)],
    kernels="DENSIFY",
    converter={"optimizations": [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]},
)
def densify(p: Parameters, x: Any, weights: Any) -> Any:
    convolve = tf.nn.depthwise_conv2d if p.depthwise else tf.nn.conv2d
    return convolve(x, weights, [1, 1, 1, 1], "VALID")


KNOWN_FAILURES = [
    GPU_CONSTANT("constant dtype=tf.float32 shape=[5]"),
    GPU_DEPTHWISE_FED("densify depthwise=True"),
]
