"""Pooling over windows."""

from typing import Any

import tensorflow as tf
from _operands import QUANTIZED, UNFUSED, activate, operand, through_saved_model

from tflite_testing.op_test import Builtin, Input, Parameters, grid, op_test, pairwise

PADDINGS = ["SAME", "VALID"]
IMAGE = [1, 7, 6, 3]
WINDOWS = pairwise(
    shape=[IMAGE, [2, 5, 8, 1], [1, 5, 6, 9]],
    window=[[2, 2], [3, 3], [1, 4], [5, 2]],
    strides=[[1, 1], [2, 2], [3, 1], [2, 4]],
    padding=PADDINGS,
)
POOLS = (
    WINDOWS,
    [{**point, "quantize": "int8"} for point in WINDOWS],
    grid(
        shape=[IMAGE], window=[[2, 2], [3, 2], [7, 6]], strides=[[1, 1], [2, 3]], padding=PADDINGS, quantize=QUANTIZED
    ),
    grid(shape=[IMAGE], window=[[1, 1], [7, 6], [9, 9]], strides=[[2, 2]], padding=["SAME"]),
    # Padding must count neither as a zero in a maximum nor as an element in a mean.
    grid(shape=[IMAGE], window=[[3, 3]], strides=[[2, 2]], padding=["SAME"], range=[(-9, -1)], quantize=[None, "int8"]),
    grid(
        shape=[IMAGE],
        window=[[2, 1]],
        strides=[[1, 1]],
        padding=["VALID"],
        range=[(-12, 12)],
        activation=["relu", "relu6"],
        quantize=[None, "int8"],
    ),
    grid(shape=[IMAGE], window=[[3, 2]], strides=[[2, 2]], padding=PADDINGS, form=["resized", "saved_model"]),
)
VOLUMES = pairwise(
    shape=[[1, 4, 5, 6, 2], [2, 3, 4, 3, 1]],
    window=[[2, 2, 2], [3, 1, 2], [2, 3, 3]],
    strides=[[1, 1, 1], [2, 1, 3]],
    padding=PADDINGS,
)


def image(p: Parameters) -> list[Input]:
    return [operand(p)]


@op_test("avg_pool", *POOLS, inputs=image, kernels="AVERAGE_POOL_2D", absent=UNFUSED, saved_model=through_saved_model)
def avg_pool(p: Parameters, x: Any) -> Any:
    return activate(p, tf.nn.avg_pool2d(x, p.window, p.strides, p.padding))


@op_test("max_pool", *POOLS, inputs=image, kernels="MAX_POOL_2D", absent=UNFUSED, saved_model=through_saved_model)
def max_pool(p: Parameters, x: Any) -> Any:
    return activate(p, tf.nn.max_pool2d(x, p.window, p.strides, p.padding))


def l2_pool_op(p: Parameters) -> Builtin | None:
    if not p.builtin:
        return None
    return Builtin(
        "L2_POOL_2D",
        "Pool2DOptions",
        padding=PADDINGS.index(p.padding),
        strideH=p.strides[0],
        strideW=p.strides[1],
        filterHeight=p.window[0],
        filterWidth=p.window[1],
    )


@op_test(
    "l2_pool",
    # The converter does not fuse the three steps, so the fused kernel is tested only by writing it directly.
    [{**point, "builtin": builtin} for builtin in (False, True) for point in WINDOWS],
    inputs=image,
    kernels=lambda p: "L2_POOL_2D" if p.builtin else ["AVERAGE_POOL_2D", "SQRT"],
    builtin=l2_pool_op,
)
def l2_pool(p: Parameters, x: Any) -> Any:
    return tf.sqrt(tf.nn.avg_pool2d(tf.square(x), p.window, p.strides, p.padding))


@op_test("avg_pool3d", VOLUMES, inputs=image, kernels="AvgPool3D", custom_ops=["AvgPool3D"])
def avg_pool3d(p: Parameters, x: Any) -> Any:
    return tf.nn.avg_pool3d(x, p.window, p.strides, p.padding)


@op_test("max_pool3d", VOLUMES, inputs=image, kernels="MaxPool3D", custom_ops=["MaxPool3D"])
def max_pool3d(p: Parameters, x: Any) -> Any:
    return tf.nn.max_pool3d(x, p.window, p.strides, p.padding)


@op_test(
    "max_pool_with_argmax",
    pairwise(
        shape=[IMAGE, [2, 4, 5, 2]],
        window=[[2, 2], [3, 2]],
        strides=[[1, 1], [2, 3]],
        padding=PADDINGS,
        index_type=[tf.int32, tf.int64],
        batch_in_index=[False, True],
    ),
    inputs=lambda p: [operand(p, distinct=True)],
    kernels="MaxPoolWithArgmax",
    custom_ops=["MaxPoolWithArgmax"],
)
def max_pool_with_argmax(p: Parameters, x: Any) -> Any:
    pooled = tf.nn.max_pool_with_argmax(
        x, p.window, p.strides, p.padding, output_dtype=p.index_type, include_batch_in_index=p.batch_in_index
    )
    return list(pooled)


# In the order of the schema's ReduceWindowFunction, which starts at 1: each function and its neutral value.
REDUCERS = {
    "add": (tf.reduce_sum, 0),
    "mul": (tf.reduce_prod, 1),
    "minimum": (tf.reduce_min, 100),
    "maximum": (tf.reduce_max, -100),
}


@op_test(
    "reduce_window",
    pairwise(
        reducer=list(REDUCERS),
        dtype=[tf.float32, tf.int32, tf.int64],
        window=[[2, 2], [1, 3]],
        strides=[[1, 1], [2, 3]],
        dilations=[[1, 1], [3, 2]],
    ),
    inputs=lambda p: [
        Input([7, 8], p.dtype, range=(-9, 9)),
        Input([], p.dtype, values=REDUCERS[p.reducer][1], constant=True),
        *(Input([2], tf.int64, values=sizes, constant=True) for sizes in (p.window, p.strides, p.dilations)),
    ],
    kernels="REDUCE_WINDOW",
    builtin=lambda p: Builtin(
        "REDUCE_WINDOW", "ReduceWindowOptions", reduceFunction=list(REDUCERS).index(p.reducer) + 1
    ),
)
def reduce_window(p: Parameters, x: Any, *_: Any) -> Any:
    window, strides, dilations = ([1, *sizes, 1] for sizes in (p.window, p.strides, p.dilations))
    patches = tf.image.extract_patches(x[None, :, :, None], window, strides, dilations, "VALID")
    return REDUCERS[p.reducer][0](patches[0], axis=-1)
