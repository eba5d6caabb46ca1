"""Patterns that the converter folds into a layer, and similar patterns that it must not fold.

Most axes have the same size. A rewrite along the wrong axis then keeps the shape, and shows only in the values.
Where a rewrite is optional, `kernels` accepts the model both with and without it.
"""

from typing import Any

import tensorflow as tf
from _device_faults import GPU_CONSTANT, GPU_PAD_POOL, GPU_SAME_INPUT, GPU_SECOND_READER
from _faults import known
from _operands import ACTIVATIONS, UNFUSED, weights

from tflite_testing.op_test import Input, Parameters, grid, op_test, pairwise

BOTH = [False, True]
UNIT = [1, 1, 1, 1]
# By kernel: the input's shape, the weights' shape and the op. Every output has the input's shape.
LAYERS: dict[str, tuple[list[int], list[int], Any]] = {
    "FULLY_CONNECTED": ([3, 3], [3, 3], tf.matmul),
    "CONV_2D": ([1, 3, 3, 3], [2, 2, 3, 3], lambda x, w: tf.nn.conv2d(x, w, UNIT, "SAME")),
    "DEPTHWISE_CONV_2D": ([1, 3, 3, 3], [2, 2, 3, 1], lambda x, w: tf.nn.depthwise_conv2d(x, w, UNIT, "SAME")),
    "TRANSPOSE_CONV": ([1, 3, 3, 3], [2, 2, 3, 3], lambda x, w: tf.nn.conv2d_transpose(x, w, x.shape, UNIT, "SAME")),
}
ARITHMETIC = {
    "add": tf.add,
    "sub": tf.subtract,
    "sub_from": lambda x, constant: constant - x,
    "mul": tf.multiply,
    "div": tf.divide,
}


def layer_operands(p: Parameters) -> list[Input]:
    shape, weights_shape, _ = LAYERS[p.layer]
    return [Input(shape), weights(weights_shape), weights([3])]


def apply_layer(p: Parameters, x: Any, kernel: Any, bias: Any) -> Any:
    return tf.nn.bias_add(LAYERS[p.layer][2](x, kernel), bias)


def layer_and_constant(p: Parameters) -> list[Input]:
    return [*layer_operands(p), Input(p.constant, nonzero=True, constant=True)]


def folds_into_weights(p: Parameters) -> bool:
    return p.constant == [3] and p.op in ("add", "mul") and not p.activation


@op_test(
    "fold_after_layer",
    grid(layer=list(LAYERS), op=list(ARITHMETIC), constant=[[], [3], [3, 1]]),
    grid(layer=list(LAYERS), op=["add", "mul"], constant=[[3, 3], [1, 1, 1, 1, 3]]),
    grid(layer=list(LAYERS), op=["add", "mul"], constant=[[3]], activation=["relu6"]),
    grid(layer=list(LAYERS), op=["add", "mul"], constant=[[3]], quantize=["int8"]),
    inputs=layer_and_constant,
    kernels=lambda p: p.layer,
    absent=lambda p: ["ADD", "MUL"] if folds_into_weights(p) else [],
)
def fold_after_layer(p: Parameters, x: Any, kernel: Any, bias: Any, constant: Any) -> Any:
    return ARITHMETIC[p.op](ACTIVATIONS[p.activation](apply_layer(p, x, kernel, bias)), constant)


@op_test(
    "fold_before_layer",
    grid(layer=list(LAYERS)[:3], op=["add", "sub_from", "mul"], constant=[[], [3], [3, 1]]),
    grid(layer=list(LAYERS)[:2], op=["add", "mul"], constant=[[], [3]], activation=["relu"]),
    inputs=layer_and_constant,
    kernels=lambda p: p.layer,
)
def fold_before_layer(p: Parameters, x: Any, kernel: Any, bias: Any, constant: Any) -> Any:
    """Applies arithmetic before a layer. An offset cannot fold into a padded convolution, whose padding lacks it."""
    return apply_layer(p, ACTIVATIONS[p.activation](ARITHMETIC[p.op](x, constant)), kernel, bias)


@op_test(
    "fold_batch_norm",
    grid(layer=list(LAYERS), activation=[None, "relu", "relu6"], quantize=[None, "int8"]),
    inputs=lambda p: [*layer_operands(p), *[weights([3])] * 3, Input([3], range=(0.1, 2), constant=True)],
    kernels=lambda p: p.layer,
    absent=["MUL", "ADD", "SUB"],
)
def fold_batch_norm(p: Parameters, x: Any, kernel: Any, bias: Any, *statistics: Any) -> Any:
    scale, offset, mean, variance = statistics
    normalized = tf.nn.batch_normalization(apply_layer(p, x, kernel, bias), mean, variance, offset, scale, 1e-3)
    return ACTIVATIONS[p.activation](normalized)


@op_test(
    "fold_with_second_reader",
    grid(layer=list(LAYERS), step=["relu", "scale", "shift"]),
    inputs=layer_operands,
    kernels=lambda p: p.layer,
)
def fold_with_second_reader(p: Parameters, x: Any, kernel: Any, bias: Any) -> Any:
    """Returns a layer's result and a further step on it. Fusing that step must not change the first output."""
    y = apply_layer(p, x, kernel, bias)
    return [y, tf.nn.relu(y) if p.step == "relu" else y * bias if p.step == "scale" else y + bias]


@op_test(
    "stacked_activations",
    grid(layer=list(LAYERS)[:2], first=["relu", "relu6", "relu1"], second=["relu", "relu6", "relu1"]),
    inputs=lambda p: [Input(LAYERS[p.layer][0], range=(-12, 12)), *layer_operands(p)[1:]],
    kernels=lambda p: p.layer,
    absent=lambda p: UNFUSED if p.first == p.second == "relu" else [],
)
def stacked_activations(p: Parameters, x: Any, kernel: Any, bias: Any) -> Any:
    return ACTIVATIONS[p.second](ACTIVATIONS[p.first](apply_layer(p, x, kernel, bias)))


WINDOWED = {
    "CONV_2D": tf.nn.conv2d,
    "DEPTHWISE_CONV_2D": tf.nn.depthwise_conv2d,
    "MAX_POOL_2D": lambda x, _, strides, padding: tf.nn.max_pool2d(x, 3, strides, padding),
    "AVERAGE_POOL_2D": lambda x, _, strides, padding: tf.nn.avg_pool2d(x, 3, strides, padding),
}


@op_test(
    "pad_into_window",
    grid(op=list(WINDOWED), side=[5, 6], pads=[(1, 1), (0, 1), (1, 0)], stride=[1, 2], fill=[0.0], padding=["VALID"]),
    pairwise(op=list(WINDOWED), side=[6], pads=[(1, 1)], stride=[1, 2], fill=[0.0, -1.5], padding=["VALID", "SAME"]),
    grid(
        op=list(WINDOWED), side=[6], pads=[(1, 1), (0, 1)], stride=[2], fill=[0.0], padding=["VALID"], quantize=["int8"]
    ),
    # Mostly negative, so that a padding zero becomes the maximum.
    inputs=lambda p: [Input([1, p.side, p.side, 2], range=(-4, 1)), weights([3, 3, 2, 2])],
    kernels=lambda p: p.op,
)
def pad_into_window(p: Parameters, x: Any, filters: Any) -> Any:
    """Pads before a convolution or pooling. Only some explicit paddings equal SAME, and none does for pooling."""
    padded = tf.pad(x, [(0, 0), p.pads, p.pads, (0, 0)], constant_values=p.fill)
    return WINDOWED[p.op](padded, filters, [1, p.stride, p.stride, 1], p.padding)


PRODUCT = "BATCH_MATMUL|FULLY_CONNECTED"
PERMUTATIONS = [[0, 2, 1], [1, 0, 2], [2, 0, 1], [2, 1, 0]]


@op_test(
    "transpose_around_product",
    grid(place=["left", "right", "result"], order=PERMUTATIONS, constant=BOTH, adjoint=BOTH),
    inputs=lambda p: [Input([3, 3, 3]), weights([3, 3, 3], p.constant)],
    kernels=PRODUCT,
)
def transpose_around_product(p: Parameters, x: Any, y: Any) -> Any:
    def at(place: str, tensor: Any) -> Any:
        return tf.transpose(tensor, p.order) if p.place == place else tensor

    return at("result", tf.matmul(at("left", x), at("right", y), adjoint_a=p.adjoint, adjoint_b=p.adjoint))


@op_test(
    "product_with_itself",
    grid(shape=[[4, 4], [2, 4, 4], [1, 3, 3, 3]], transposed=["neither", "left", "right", "both"]),
    grid(shape=[[1, 4, 4, 3]], transposed=["left", "right"]),
    grid(shape=[[1, 4, 4, 3]], transposed=["both"], order=[[0, 3, 1, 2]]),
    inputs=lambda p: [Input(p.shape)],
    kernels=PRODUCT,
)
def product_with_itself(p: Parameters, x: Any) -> Any:
    turned = tf.transpose(x, p.order) if p.order else tf.linalg.matrix_transpose(x)
    return (turned if p.transposed in ("left", "both") else x) @ (turned if p.transposed in ("right", "both") else x)


@op_test(
    "reshape_around_product",
    grid(before=[[4, 4], [2, 2, 4]], after=[[2, 2, 4], [4, 2, 2], [16], [2, 8]], op=["add", "mul"]),
    inputs=lambda p: [Input([2, 4, 2]), weights([4, 4]), weights(p.after[-1:])],
    kernels="FULLY_CONNECTED",
)
def reshape_around_product(p: Parameters, x: Any, kernel: Any, constant: Any) -> Any:
    """Applies a constant to a reshaped matmul. It lines up with the columns only if the reshape keeps the last axis."""
    return ARITHMETIC[p.op](tf.reshape(tf.reshape(x, p.before) @ kernel, p.after), constant)


KNOWN_FAILURES = [
    known("convolution-drops-axis", "fold_after_layer constant=[1,1,1,1,3] layer=CONV_2D|TRANSPOSE_CONV", "convert"),
    known("convolution-drops-axis", "fold_after_layer constant=[1,1,1,1,3] layer=DEPTHWISE_CONV_2D"),
    known("xnnpack-product-with-itself", "product_with_itself order=[0,3,1,2]", delegate="xnnpack"),
    GPU_CONSTANT("fold_after_layer constant=[3,1]|[3,3] layer=FULLY_CONNECTED"),
    GPU_CONSTANT("fold_before_layer constant=[3,1] layer=FULLY_CONNECTED"),
    GPU_CONSTANT("reshape_around_product after=[16]"),
    GPU_PAD_POOL("pad_into_window fill=0.0 op=AVERAGE_POOL_2D|MAX_POOL_2D pads=(1,0)|(1,1) quantize=None"),
    GPU_PAD_POOL("pad_into_window op=AVERAGE_POOL_2D|MAX_POOL_2D stride=1"),
    GPU_PAD_POOL("pad_into_window padding=SAME"),
    GPU_PAD_POOL("pad_into_window fill=0.0 op=AVERAGE_POOL_2D|MAX_POOL_2D quantize=None side=6"),
    GPU_SAME_INPUT("product_with_itself shape=[1,3,3,3]|[1,4,4,3]"),
    GPU_SAME_INPUT("product_with_itself shape=[4,4] transposed=right"),
    GPU_SECOND_READER("fold_with_second_reader step=scale|shift"),
]
