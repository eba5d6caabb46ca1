"""Activation functions."""

from typing import Any

import tensorflow as tf
from _device_faults import GPU_EMPTY, GPU_LEAKY_RELU, GPU_PRELU, GPU_SOFTMAX, MICRO_RELU6
from _faults import known
from _operands import QUANTIZED, SHAPES, operand, through_saved_model, unary_set, weights

from tflite_testing.op_test import Builtin, Parameters, Tolerance, grid, op_test

SATURATING = grid(shape=[[41]], range=[(-30, 30), (-1000, 1000)])
CORNERS = grid(values=[[-7.0, -6.0, -3.0, -1.0, -1e-3, 0.0, 1e-3, 1.0, 3.0, 6.0, 7.0]])
PAST_SIX = {"range": (-5, 9)}
PAST_ONE = {"range": (-2, 2)}

unary_set("relu", tf.nn.relu, "RELU|MAXIMUM", CORNERS, dtypes=[tf.int32, tf.int64], quantize=QUANTIZED)
unary_set("relu6", tf.nn.relu6, "RELU6", CORNERS, draw=PAST_SIX, quantize=QUANTIZED)
unary_set(
    "relu1", lambda x: tf.minimum(tf.maximum(x, -1.0), 1.0), "RELU_N1_TO_1", CORNERS, draw=PAST_ONE, quantize=["int8"]
)
unary_set("elu", tf.nn.elu, "ELU", CORNERS, SATURATING)
unary_set("hardswish", lambda x: x * tf.nn.relu6(x + 3) * (1 / 6), "HARD_SWISH", CORNERS, SATURATING, quantize=["int8"])
unary_set("sigmoid", tf.sigmoid, "LOGISTIC", CORNERS, SATURATING, quantize=QUANTIZED)
unary_set("tanh", tf.tanh, "TANH", CORNERS, SATURATING, dtypes=[tf.float16], quantize=QUANTIZED)
unary_set("softplus", tf.nn.softplus, ["EXP", "LOG"], CORNERS, SATURATING)
unary_set("softsign", tf.nn.softsign, ["ABS", "DIV"], CORNERS, SATURATING)


@op_test(
    "relu_0_to_1",
    grid(shape=[[67], [3, 11], [1, 4, 3, 5], [2, 1, 3, 2, 3]]),
    inputs=lambda p: [operand(p, range=(-1, 2))],
    kernels="RELU_0_TO_1",
    elementwise=True,
    # The converter writes this clamp as RELU and MINIMUM.
    builtin=Builtin("RELU_0_TO_1"),
)
def relu_0_to_1(p: Parameters, x: Any) -> Any:
    return tf.clip_by_value(x, 0.0, 1.0)


GELU_TAIL = Tolerance("For negative x, 1 + erf cancels and leaves an error of one ulp of x.", rtol=1e-4, atol=1e-6)


@op_test(
    "gelu",
    grid(shape=SHAPES, approximate=[False, True]),
    grid(shape=[[41]], approximate=[False, True], range=[(-50, 50)], form=[None, "resized"]),
    grid(shape=[[67], [2, 3, 4, 5]], approximate=[False, True], quantize=QUANTIZED),
    inputs=lambda p: [operand(p)],
    kernels="GELU",
    tolerance=lambda p: None if p.quantize else GELU_TAIL,
)
def gelu(p: Parameters, x: Any) -> Any:
    return tf.nn.gelu(x, approximate=p.approximate)


@op_test(
    "leaky_relu",
    grid(shape=SHAPES, alpha=[0.2]),
    grid(shape=[[67], [2, 3, 4]], alpha=[0.01, 2.5, -0.5], quantize=[None, *QUANTIZED]),
    grid(shape=[[3, 7]], alpha=[0.3], form=["resized", "saved_model"]),
    inputs=lambda p: [operand(p)],
    kernels="LEAKY_RELU",
    elementwise=True,
    saved_model=through_saved_model,
)
def leaky_relu(p: Parameters, x: Any) -> Any:
    return tf.nn.leaky_relu(x, p.alpha)


@op_test(
    "prelu",
    grid(shape=[[2, 3, 4, 5]], slopes=[[1, 1, 5], [3, 4, 5], [3, 1, 1], [1, 4, 5], [1, 1, 1]], quantize=[None, "int8"]),
    grid(shape=[[4, 9]], slopes=[[9], [1]], quantize=[None, "int8"]),
    grid(shape=[[2, 6, 3]], slopes=[[1, 3], [6, 3]], form=[None, "resized"]),
    inputs=lambda p: [operand(p), weights(p.slopes)],
    kernels="PRELU",
    elementwise=True,
)
def prelu(p: Parameters, x: Any, slopes: Any) -> Any:
    return tf.nn.relu(x) + -slopes * tf.nn.relu(-x)


@op_test(
    "sigmoid_grad",
    grid(shape=SHAPES),
    inputs=lambda p: [operand(p, range=(0, 1)), operand(p)],
    kernels=["SUB", "MUL"],
    elementwise=True,
)
def sigmoid_grad(p: Parameters, y: Any, dy: Any) -> Any:
    return tf.raw_ops.SigmoidGrad(y=y, dy=dy)


LOGITS = (
    grid(shape=[[2], [67], [3, 11], [2, 3, 5], [1, 4, 3, 5], [2, 1, 3, 2, 3], [0, 4]], axis=[-1]),
    grid(shape=[[4, 6], [2, 3, 5], [2, 4, 3, 5]], axis=[0, -2]),
    # These overflow or underflow unless the row's maximum is subtracted first.
    grid(shape=[[3, 11]], axis=[-1], range=[(995, 1000), (-1000, -995), (-60, 60)]),
    grid(shape=[[3, 7]], axis=[-1, 0], form=["resized"]),
)


@op_test(
    "softmax",
    *LOGITS,
    grid(shape=[[19], [5, 9], [2, 3, 7], [2, 3, 4, 5]], axis=[-1], quantize=QUANTIZED),
    grid(shape=[[4, 3, 5]], axis=[0, 1], quantize=["int8"]),
    inputs=lambda p: [operand(p)],
    kernels="SOFTMAX",
    elementwise=True,
)
def softmax(p: Parameters, x: Any) -> Any:
    return tf.nn.softmax(x, p.axis)


@op_test(
    "log_softmax",
    *LOGITS,
    grid(shape=[[19], [5, 9], [2, 3, 4, 5]], axis=[-1], quantize=["int8"]),
    inputs=lambda p: [operand(p)],
    kernels="LOG_SOFTMAX",
)
def log_softmax(p: Parameters, x: Any) -> Any:
    return tf.nn.log_softmax(x, p.axis)


KNOWN_FAILURES = [
    known("softplus-out-of-range", "softplus range=(-1000,1000)"),
    GPU_EMPTY("elu|gelu|hardswish|leaky_relu|relu|relu1|relu6|sigmoid|sigmoid_grad|softplus|softsign shape=[2,0]"),
    GPU_EMPTY("tanh shape=[2,0]"),
    GPU_LEAKY_RELU("leaky_relu alpha=-0.5|2.5 quantize=None"),
    GPU_PRELU("prelu quantize=None slopes=[3,4,5]"),
    GPU_SOFTMAX("softmax shape=[2]|[67]"),
    MICRO_RELU6("relu6 quantize=int8"),
]
