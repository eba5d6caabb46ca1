"""Transposed convolutions. `output` is the result's shape, and the input has the shape of a convolution of that."""

from math import ceil
from typing import Any

import tensorflow as tf
from _device_faults import GPU_TRANSPOSE_CONV
from _operands import QUANTIZED, activate, given, operand, through_saved_model, weights

from tflite_testing.op_test import Input, Parameters, grid, op_test, pairwise

PADDINGS = ["SAME", "VALID"]


def input_and_filter(p: Parameters) -> list[Input]:
    batch, *sides, channels = p.output
    if p.padding == "VALID":
        sides = [side - window + 1 for side, window in zip(sides, p.window, strict=True)]
    sides = [ceil(side / stride) for side, stride in zip(sides, p.strides, strict=True)]
    return [
        operand(p, [batch, *sides, p.depth]),
        weights([*p.window, channels, p.depth], constant=not given(p, "variable_filter")),
    ]


def output_shape(p: Parameters, x: Any) -> Any:
    return tf.stack([tf.shape(x)[0], *p.output[1:]]) if p.form == "resized" else p.output


@op_test(
    "conv2d_transpose",
    pairwise(
        # Several output sizes come from one input size, so the kernel cannot infer them.
        output=[[1, 6, 6, 2], [1, 7, 8, 3], [2, 5, 9, 1]],
        window=[[1, 1], [2, 2], [3, 3], [4, 3], [1, 5]],
        depth=[1, 3, 8],
        strides=[[1, 1], [2, 2], [3, 2], [1, 4]],
        padding=PADDINGS,
        variable_filter=[False, True],
    ),
    grid(
        output=[[1, 7, 6, 2]],
        window=[[3, 3]],
        depth=[3],
        strides=[[2, 2]],
        padding=PADDINGS,
        form=["resized", "saved_model"],
    ),
    inputs=input_and_filter,
    kernels="TRANSPOSE_CONV",
    saved_model=through_saved_model,
)
def conv2d_transpose(p: Parameters, x: Any, filters: Any) -> Any:
    return tf.nn.conv2d_transpose(x, filters, output_shape(p, x), p.strides, p.padding)


@op_test(
    "transpose_conv",
    pairwise(
        output=[[1, 6, 7, 4], [2, 5, 4, 3]],
        window=[[2, 2], [3, 3], [3, 2]],
        depth=[2, 5],
        strides=[[1, 1], [2, 2], [2, 1]],
        padding=PADDINGS,
        bias=[False, True],
        activation=[None, "relu", "relu6"],
        quantize=[None, *QUANTIZED],
    ),
    grid(
        output=[[1, 6, 5, 3], [2, 7, 8, 1]],
        window=[[1, 1], [3, 3], [4, 2]],
        depth=[4],
        strides=[[1, 2], [2, 2], [3, 3]],
        padding=PADDINGS,
        quantize=[None, "int8"],
    ),
    grid(
        output=[[1, 6, 6, 8]],
        window=[[3, 3]],
        depth=[16],
        strides=[[2, 2]],
        padding=PADDINGS,
        bias=[False, True],
        quantize=["dynamic", "float16"],
    ),
    inputs=lambda p: [*input_and_filter(p), weights(p.output[-1:])],
    kernels="TRANSPOSE_CONV",
    absent="ADD",
)
def transpose_conv(p: Parameters, x: Any, filters: Any, offsets: Any) -> Any:
    """Computes a whole transposed convolution layer, with its bias and activation."""
    y = tf.nn.conv2d_transpose(x, filters, p.output, p.strides, p.padding)
    return activate(p, tf.nn.bias_add(y, offsets) if p.bias else y)


@op_test(
    "conv3d_transpose",
    pairwise(
        output=[[1, 4, 5, 6, 2], [2, 3, 4, 3, 3]],
        window=[[1, 1, 1], [2, 2, 2], [3, 1, 2], [1, 3, 3]],
        depth=[1, 3],
        strides=[[1, 1, 1], [2, 2, 2], [1, 2, 3]],
        padding=PADDINGS,
        variable_filter=[False, True],
    ),
    grid(
        output=[[1, 3, 4, 5, 2]], window=[[2, 3, 2]], depth=[3], strides=[[1, 2, 2]], padding=PADDINGS, form=["resized"]
    ),
    inputs=input_and_filter,
    kernels="CONV_3D_TRANSPOSE",
)
def conv3d_transpose(p: Parameters, x: Any, filters: Any) -> Any:
    return tf.nn.conv3d_transpose(x, filters, output_shape(p, x), p.strides, p.padding)


KNOWN_FAILURES = [
    GPU_TRANSPOSE_CONV("conv2d_transpose strides=[2,2]|[3,2] variable_filter=False|True window=[3,3]|[4,3]"),
    GPU_TRANSPOSE_CONV("conv2d_transpose depth=8 window=[1,5]"),
    GPU_TRANSPOSE_CONV("conv2d_transpose form=saved_model padding=SAME"),
    GPU_TRANSPOSE_CONV("transpose_conv padding=SAME quantize=None strides=[2,2] window=[3,3]"),
    GPU_TRANSPOSE_CONV("transpose_conv padding=SAME quantize=None strides=[3,3] window=[4,2]"),
    GPU_TRANSPOSE_CONV("transpose_conv output=[2,7,8,1] padding=SAME quantize=None strides=[3,3] window=[3,3]"),
]
