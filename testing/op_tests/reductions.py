"""Reductions, scans and searches along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from _device_faults import GPU_CUMSUM, GPU_EMPTY, GPU_TOP_K, MICRO_SIZE
from _faults import known
from _operands import NUMBERS, QUANTIZED, Grid, one_of, operand, through_saved_model

from tflite_testing.op_test import Input, Parameters, grid, op_test, pairwise

BOTH = [False, True]
# The kernels merge adjacent axes that are all reduced or all kept, so the pattern of the axes matters most.
LAYOUTS: list[tuple[list[int], Any]] = [
    ([37], 0),
    ([5, 7], -1),
    ([5, 7], 0),
    ([3, 4, 5], [0, 2]),
    ([3, 4, 5], None),
    ([2, 3, 4, 5], [1, 2]),
    ([2, 3, 4, 5], [-1, 1]),
    ([2, 3, 1, 4], [2, 0]),
    ([2, 3, 2, 3, 2], [0, -3, 4]),
    ([2, 2, 3, 1, 2, 3], [1, 4]),
]
MAIN_LAYOUTS = [LAYOUTS[index] for index in (1, 3, 5)]


def axis_operand(p: Parameters, axis: Any) -> Input | None:
    return Input(values=axis, dtype=tf.int32) if p.variable_axis else None


def reduction_set(
    name: str,
    function: Callable[..., Any],
    kernel: str,
    dtypes: Sequence[Any],
    *more: Grid,
    draw: Callable[[Parameters], dict[str, Any]] = lambda p: {},
) -> None:
    @op_test(
        name,
        grid(layout=LAYOUTS, dtype=dtypes[:1], keepdims=BOTH),
        grid(layout=MAIN_LAYOUTS, dtype=dtypes, keepdims=[False], variable_axis=BOTH),
        grid(layout=[([0, 3], 1)], dtype=dtypes[:1], keepdims=[False]),
        grid(layout=[([3, 4, 5], [0, 2])], dtype=dtypes[:1], keepdims=[True], form=["resized", "saved_model"]),
        *more,
        inputs=lambda p: [operand(p, p.layout[0], **draw(p)), axis_operand(p, p.layout[1])],
        kernels=kernel,
        saved_model=through_saved_model,
    )
    def reduction(p: Parameters, x: Any, axis: Any) -> Any:
        return function(x, p.layout[1] if axis is None else axis, keepdims=p.keepdims)


def reduced_axes(p: Parameters) -> tuple[int, ...]:
    shape, axis = p.layout
    return tuple(range(len(shape)) if axis is None else [axis] if isinstance(axis, int) else axis)


def terms(p: Parameters) -> dict[str, Any]:
    """Returns Input arguments for quantized sums with no `range`: values that nearly cancel, so sums stay in range."""

    def draw(rng: Any, shape: Sequence[int]) -> Any:
        values = rng.uniform(-4, 4, shape)
        means = values.mean(reduced_axes(p), keepdims=True)
        return values - means + rng.uniform(-3, 3, means.shape) * means.size / values.size

    return {"values": draw} if p.quantize and not p.range else {}


def rarely(value: bool) -> Callable[[Parameters], dict[str, Any]]:
    """Returns a `draw` function for booleans, such that about half of the reduced groups contain `value`."""

    def draw(p: Parameters) -> dict[str, Any]:
        count = math.prod(p.layout[0][index] for index in reduced_axes(p))
        chance = 1 - 0.5 ** (1 / max(count, 1))
        return {"values": lambda rng, size: (rng.uniform(size=size) < chance) == value}

    return draw


def factors(p: Parameters) -> dict[str, Any]:
    """Returns Input arguments for values whose product neither underflows nor overflows."""
    if p.dtype in (tf.int32, tf.int64):
        return one_of([-2, -1, 1, 2, 3])
    return {"values": lambda rng, shape: rng.uniform(0.7, 1.4, shape) * rng.choice([-1, 1], shape)}


QUANTIZED_LAYOUTS = grid(layout=[*MAIN_LAYOUTS, LAYOUTS[2]], keepdims=BOTH, quantize=QUANTIZED)
# Reducing an empty axis gives the op's identity value.
OVER_NOTHING = [([3, 0], 1)]

reduction_set(
    "mean",
    tf.reduce_mean,
    "MEAN",
    NUMBERS,
    QUANTIZED_LAYOUTS,
    grid(layout=MAIN_LAYOUTS[:1], dtype=[tf.uint8], keepdims=[False], range=[(0, 30)]),
)
reduction_set(
    "sum",
    tf.reduce_sum,
    "SUM",
    NUMBERS,
    QUANTIZED_LAYOUTS,
    grid(layout=MAIN_LAYOUTS[:2], keepdims=[False], range=[(1, 4)], quantize=QUANTIZED),
    grid(layout=OVER_NOTHING, keepdims=BOTH),
    draw=terms,
)
reduction_set("reduce_max", tf.reduce_max, "REDUCE_MAX", NUMBERS, QUANTIZED_LAYOUTS)
reduction_set("reduce_min", tf.reduce_min, "REDUCE_MIN", NUMBERS, QUANTIZED_LAYOUTS)
reduction_set(
    "reduce_prod",
    tf.reduce_prod,
    "REDUCE_PROD",
    NUMBERS,
    grid(layout=[([9, 3], 1), ([2, 4, 5], 0)], keepdims=BOTH, quantize=QUANTIZED),
    grid(layout=OVER_NOTHING, keepdims=BOTH),
    draw=factors,
)
NO_BOOLEANS = grid(layout=OVER_NOTHING, dtype=[tf.bool], keepdims=[False])
reduction_set("reduce_any", tf.reduce_any, "REDUCE_ANY", [tf.bool], NO_BOOLEANS, draw=rarely(True))
reduction_set("reduce_all", tf.reduce_all, "REDUCE_ALL", [tf.bool], NO_BOOLEANS, draw=rarely(False))


def candidates(p: Parameters) -> Input:
    """Returns the input to search. With `ties` it has equal values, of which the op must pick the first."""
    if p.ties:
        return operand(p, values=lambda rng, shape: rng.randint(0, 2 if p.dtype == tf.bool else 3, shape))
    return operand(p, distinct=True, range=(0, 255) if p.dtype == tf.uint8 else None)


@op_test(
    "arg_min_max",
    pairwise(
        op=["ARG_MAX", "ARG_MIN"],
        shape=[[3, 37], [4, 5, 3], [2, 3, 4, 3], [2, 3, 2, 2, 3]],
        axis=[0, 1, -1, -2],
        dtype=[tf.float32, tf.int32, tf.int8, tf.uint8],
        index_type=[tf.int32, tf.int64],
        variable_axis=BOTH,
    ),
    grid(
        op=["ARG_MAX", "ARG_MIN"],
        shape=[[6, 35]],
        axis=[0, -1],
        dtype=[tf.float32, tf.int8, tf.uint8, tf.bool],
        index_type=[tf.int32],
        ties=[True],
    ),
    grid(op=["ARG_MAX"], shape=[[3, 19], [3, 4, 5]], axis=[0, -1], index_type=[tf.int64], quantize=["int8"]),
    grid(op=["ARG_MAX", "ARG_MIN"], shape=[[3, 7]], axis=[0, 1], index_type=[tf.int64], form=["resized"]),
    inputs=lambda p: [candidates(p), axis_operand(p, p.axis)],
    kernels=lambda p: p.op,
)
def arg_min_max(p: Parameters, x: Any, axis: Any) -> Any:
    search = tf.argmax if p.op == "ARG_MAX" else tf.argmin
    return search(x, p.axis if axis is None else axis, output_type=p.index_type)


@op_test(
    "cumsum",
    grid(shape=[[19], [3, 4, 5]], axis=[0, -1], exclusive=BOTH, reverse=BOTH),
    pairwise(
        shape=[[5, 7], [2, 3, 1, 4], [2, 3, 2, 2, 3]],
        axis=[1, -2],
        dtype=NUMBERS,
        exclusive=BOTH,
        reverse=BOTH,
        variable_axis=BOTH,
    ),
    grid(shape=[[3, 7]], axis=[0], exclusive=BOTH, reverse=[True], form=["resized"]),
    inputs=lambda p: [operand(p), axis_operand(p, p.axis)],
    kernels="CUMSUM",
)
def cumsum(p: Parameters, x: Any, axis: Any) -> Any:
    return tf.cumsum(x, p.axis if axis is None else axis, exclusive=p.exclusive, reverse=p.reverse)


@op_test(
    "topk",
    pairwise(
        shape=[[9], [4, 9], [2, 3, 11], [2, 1, 2, 17]],
        k=[1, 4, 9],
        dtype=[*NUMBERS, tf.int16, tf.int8, tf.uint8],
        variable_k=BOTH,
    ),
    grid(shape=[[4, 12]], k=[1, 5, 12], dtype=[tf.float32, tf.int32], ties=[True]),
    grid(shape=[[4, 9]], k=[0, 3], form=["resized"]),
    grid(shape=[[4, 9]], k=[3], index_type=[tf.int16]),
    inputs=lambda p: [candidates(p), Input(values=p.k) if p.variable_k else None],
    kernels="TOPK_V2",
)
def topk(p: Parameters, x: Any, k: Any) -> Any:
    return list(tf.math.top_k(x, p.k if k is None else k, index_type=p.index_type or tf.int32))


KNOWN_FAILURES = [
    known("mean-uint8", "mean dtype=tf.uint8"),
    known("old-quantizer-clips-sums", "sum range=(1,4) quantize=int8", mode="default|with-flex|forward-compat"),
    known("old-quantizer-clips-sums", "sum range=(1,4) quantize=int16x8"),
    GPU_CUMSUM("cumsum axis=-1|0"),
    GPU_EMPTY("mean|reduce_max|reduce_min|sum layout=([0,3],1)"),
    GPU_EMPTY("reduce_prod layout=([0,3],1)|([3,0],1)"),
    GPU_TOP_K("topk dtype=tf.float32 shape=[2,1,2,17]|[4,9]"),
    MICRO_SIZE("mean|reduce_max|reduce_min|sum dtype=tf.float32 variable_axis=True"),
]
