"""Convolutions. `window` is a filter's spatial size, and `channels` is its number of output channels."""

from typing import Any

import tensorflow as tf
from _device_faults import GPU_DEPTHWISE_FED, GPU_DEPTHWISE_POINT
from _faults import known
from _operands import (
    ACTIVATIONS,
    QUANTIZED,
    UNFUSED,
    activate,
    exact_weights,
    given,
    operand,
    through_saved_model,
    weights,
)

from tflite_testing.op_test import Input, Parameters, grid, op_test, pairwise

PADDINGS = ["SAME", "VALID"]
# An odd and an even side: SAME pads them differently, and swapped axes are detected.
IMAGE = [1, 7, 6, 3]
WINDOWS = [[1, 1], [3, 3], [2, 3]]


def stride_or_dilation(p: Parameters) -> bool:
    """Returns whether the case has at most one of stride and dilation, since TensorFlow does not support both."""
    return max(p.strides) == 1 or max(p.dilations) == 1


def image_and_filter(p: Parameters) -> list[Input]:
    depth = p.shape[-1] // given(p, "groups", 1)
    return [operand(p), weights([*p.window, depth, p.channels], constant=not given(p, "variable_filter"))]


def with_bias(p: Parameters) -> list[Input]:
    return [*image_and_filter(p), weights([p.channels])]


def convolve(p: Parameters, x: Any, filters: Any) -> Any:
    return tf.nn.conv2d(x, filters, given(p, "strides", 1), p.padding, dilations=given(p, "dilations"))


@op_test(
    "conv",
    pairwise(
        shape=[IMAGE, [2, 5, 8, 2], [1, 6, 5, 9]],
        window=[*WINDOWS, [3, 1]],
        channels=[1, 4, 9],
        strides=[[1, 1], [2, 2], [1, 3]],
        dilations=[[1, 1], [2, 2], [1, 2]],
        padding=PADDINGS,
        variable_filter=[False, True],
        where=stride_or_dilation,
    ),
    grid(shape=[IMAGE], window=WINDOWS, channels=[5], strides=[[1, 1], [2, 1]], padding=PADDINGS, quantize=QUANTIZED),
    # How SAME splits its padding depends on the side, the window and the stride together.
    grid(
        shape=[IMAGE, [1, 8, 9, 2]], window=[[1, 2], [3, 4], [5, 5]], channels=[2], strides=[2, 3, 4], padding=PADDINGS
    ),
    grid(shape=[[2, 5, 8, 2], [1, 4, 5, 9]], window=WINDOWS, channels=[1, 9], padding=PADDINGS, quantize=["int8"]),
    grid(shape=[IMAGE], window=[[3, 2]], channels=[4], dilations=[[2, 3]], padding=PADDINGS, quantize=QUANTIZED),
    grid(shape=[[1, 4, 4, 16]], window=[[3, 3], [2, 4]], channels=[8], padding=PADDINGS, quantize=["dynamic"]),
    grid(shape=[IMAGE], window=[[3, 3]], channels=[4], padding=PADDINGS, quantize=["float16"]),
    grid(shape=[[1, 5, 4, 6]], window=[[2, 3]], channels=[6], groups=[2, 3], padding=PADDINGS, quantize=[None, "int8"]),
    grid(shape=[IMAGE], window=[[3, 3]], channels=[2], padding=[[[0, 0], [2, 0], [1, 3], [0, 0]]], strides=[1, 2]),
    grid(shape=[[2, 2, 3, 2]], window=[[5, 5], [2, 3]], channels=[3], padding=["SAME"]),
    grid(shape=[IMAGE], window=[[3, 3]], channels=[4], padding=PADDINGS, form=["resized", "saved_model"]),
    inputs=image_and_filter,
    kernels="CONV_2D",
    saved_model=through_saved_model,
)
def conv(p: Parameters, x: Any, filters: Any) -> Any:
    return convolve(p, x, filters)


def fused_convolution_set(name: str, activation: str, bias: bool = False) -> None:
    layers = pairwise(
        shape=[IMAGE, [2, 4, 5, 4]],
        window=WINDOWS,
        channels=[5, 8],
        strides=[[1, 1], [2, 1]],
        padding=PADDINGS,
        quantize=[None, *QUANTIZED],
    )
    variable = grid(shape=[IMAGE], window=[[3, 3]], channels=[4], padding=PADDINGS, variable_filter=[True])
    hybrid = grid(shape=[[1, 4, 4, 16]], window=[[3, 3]], channels=[8], padding=["SAME"], quantize=["dynamic"])

    def inputs(p: Parameters) -> list[Input | None]:
        shape = [*p.window, p.shape[-1], p.channels]
        filters = exact_weights(shape) if p.quantize else weights(shape, constant=not p.variable_filter)
        return [operand(p), filters, weights([p.channels]) if bias else None]

    @op_test(
        name,
        layers,
        variable,
        # With an upper clamp, the hybrid kernel's input rounding error is large compared with the output.
        *([hybrid] if activation == "relu" else []),
        inputs=inputs,
        kernels="CONV_2D",
        absent=[*UNFUSED, "ADD"],
    )
    def layer(p: Parameters, x: Any, filters: Any, offsets: Any) -> Any:
        y = convolve(p, x, filters)
        return ACTIVATIONS[activation](tf.nn.bias_add(y, offsets) if bias else y)


fused_convolution_set("conv_relu", "relu")
fused_convolution_set("conv_relu1", "relu1")
fused_convolution_set("conv_relu6", "relu6")
fused_convolution_set("conv_bias_relu6", "relu6", bias=True)


def shared_weights_set(name: str, depth: int, kernel: str) -> None:
    @op_test(
        name,
        grid(shape=[[1, 6, 5, depth]], window=WINDOWS, channels=[3], padding=PADDINGS, quantize=[None, "int8"]),
        inputs=lambda p: [*image_and_filter(p), Input(p.shape), weights([p.channels]), weights([p.channels])],
        kernels=kernel,
        absent="MUL",
    )
    def two_branches(p: Parameters, x: Any, filters: Any, y: Any, x_scale: Any, y_scale: Any) -> Any:
        # Folding one branch's scale into the filter must leave the other's copy alone.
        return [convolve(p, x, filters) * x_scale, convolve(p, y, filters) * y_scale]


shared_weights_set("conv_with_shared_weights", depth=4, kernel="CONV_2D")
shared_weights_set("conv_to_depthwiseconv_with_shared_weights", depth=1, kernel="DEPTHWISE_CONV_2D|CONV_2D")


@op_test(
    "depthwiseconv",
    pairwise(
        shape=[IMAGE, [2, 5, 8, 2], [1, 5, 6, 8]],
        window=[*WINDOWS, [3, 1]],
        channels=[1, 2, 3],
        strides=[[1, 1], [2, 2], [3, 3]],
        dilations=[[1, 1], [2, 2], [1, 2]],
        padding=PADDINGS,
        variable_filter=[False, True],
        where=stride_or_dilation,
    ),
    pairwise(
        shape=[IMAGE, [1, 5, 6, 8]],
        window=[[3, 3], [2, 3], [5, 5]],
        channels=[1, 2],
        strides=[[1, 1], [2, 2]],
        padding=PADDINGS,
        activation=[None, "relu", "relu6"],
        quantize=[None, *QUANTIZED],
    ),
    # The kernel has specialized code for many pairs of depth and multiplier.
    grid(
        shape=[[1, 4, 5, depth] for depth in (2, 4, 8, 12)],
        window=[[3, 3]],
        channels=[1, 2, 4],
        strides=[[1, 1], [2, 2]],
        padding=["SAME"],
        quantize=[None, "int8"],
    ),
    grid(shape=[IMAGE], window=[[3, 2]], channels=[1, 2], dilations=[[2, 3]], padding=PADDINGS, quantize=["int8"]),
    grid(shape=[[1, 3, 3, 32]], window=[[3, 3]], channels=[4], padding=PADDINGS, quantize=["dynamic", "float16"]),
    grid(shape=[IMAGE], window=[[3, 3]], channels=[2], padding=PADDINGS, form=["resized", "saved_model"]),
    inputs=image_and_filter,
    kernels="DEPTHWISE_CONV_2D",
    absent=UNFUSED,
    saved_model=through_saved_model,
)
def depthwiseconv(p: Parameters, x: Any, filters: Any) -> Any:
    strides = [1, *given(p, "strides", [1, 1]), 1]
    return activate(p, tf.nn.depthwise_conv2d(x, filters, strides, p.padding, dilations=p.dilations))


def by_space_to_batch(p: Parameters, x: Any, filters: Any, convolution: Any) -> Any:
    """Computes a dilated convolution through space_to_batch, a TensorFlow pattern that the converter must recognize."""
    return tf.nn.with_space_to_batch(
        x, p.dilations, p.padding, lambda blocks, _, padding: convolution(blocks, padding), filter_shape=filters.shape
    )


SPACE_TO_BATCH = ["SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"]


@op_test(
    "identify_dilated_conv",
    pairwise(
        shape=[[1, 9, 8, 2], [2, 7, 7, 2]],
        window=[[3, 3], [2, 3], [1, 2]],
        channels=[2, 3],
        dilations=[[2, 2], [3, 2], [1, 3]],
        padding=PADDINGS,
        depthwise=[False, True],
        bias=[False, True],
        quantize=[None, "int8"],
    ),
    inputs=lambda p: [*image_and_filter(p), weights([p.channels * (p.shape[-1] if p.depthwise else 1)])],
    kernels=lambda p: "DEPTHWISE_CONV_2D" if p.depthwise else "CONV_2D",
    absent=SPACE_TO_BATCH,
)
def identify_dilated_conv(p: Parameters, x: Any, filters: Any, offsets: Any) -> Any:
    function = tf.nn.depthwise_conv2d if p.depthwise else tf.nn.conv2d
    y = by_space_to_batch(p, x, filters, lambda blocks, padding: function(blocks, filters, [1, 1, 1, 1], padding))
    return tf.nn.bias_add(y, offsets) if p.bias else y


@op_test(
    "identify_dilated_conv1d",
    pairwise(
        shape=[[1, 16, 3], [2, 13, 2]],
        window=[[2], [3], [4]],
        channels=[1, 4],
        dilations=[[2], [3], [4]],
        padding=PADDINGS,
        bias=[False, True],
    ),
    inputs=with_bias,
    kernels="CONV_2D",
    absent=SPACE_TO_BATCH,
)
def identify_dilated_conv1d(p: Parameters, x: Any, filters: Any, offsets: Any) -> Any:
    y = by_space_to_batch(p, x, filters, lambda blocks, padding: tf.nn.conv1d(blocks, filters, 1, padding))
    return tf.nn.bias_add(y, offsets) if p.bias else y


@op_test(
    "conv3d",
    pairwise(
        shape=[[1, 4, 5, 6, 2], [2, 3, 4, 3, 3]],
        window=[[1, 1, 1], [2, 2, 2], [3, 1, 2], [1, 3, 3]],
        channels=[1, 4],
        strides=[[1, 1, 1], [2, 2, 2], [1, 2, 3]],
        padding=PADDINGS,
        variable_filter=[False, True],
        activation=[None, "relu"],
    ),
    grid(shape=[[1, 3, 4, 5, 2]], window=[[2, 3, 2]], channels=[3], padding=PADDINGS, form=["resized"]),
    inputs=with_bias,
    kernels="CONV_3D",
)
def conv3d(p: Parameters, x: Any, filters: Any, offsets: Any) -> Any:
    y = tf.nn.conv3d(x, filters, [1, *given(p, "strides", [1, 1, 1]), 1], p.padding)
    return activate(p, y + offsets) if p.activation else y


KNOWN_FAILURES = [
    known("conv3d-negative-padding", "conv3d shape=[1,4,5,6,2] window=[1,1,1] strides=[1,2,3] padding=SAME"),
    GPU_DEPTHWISE_FED("depthwiseconv channels=2|3 variable_filter=True"),
    GPU_DEPTHWISE_POINT("depthwiseconv channels=2|3 window=[1,1]"),
]
