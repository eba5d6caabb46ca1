"""Batch, L2 and local response normalization."""

from typing import Any

import tensorflow as tf
from _device_faults import GPU_CONSTANT
from _faults import known
from _operands import operand, through_saved_model, weights

from tflite_testing.op_test import Input, Parameters, grid, op_test, pairwise


def with_statistics(p: Parameters, channels: int) -> list[Input]:
    """Returns the data input, followed by a per-channel scale, offset, mean and variance."""
    constant = not p.variable_statistics
    variance = Input([channels], range=(0.05, 2), constant=constant)
    return [operand(p), *[weights([channels], constant)] * 3, variance]


@op_test(
    "fused_batch_norm",
    grid(shape=[[1, 4, 5, 3], [3, 2, 2, 9]], epsilon=[1e-3, 0.5], variable_statistics=[False, True], layout=["NHWC"]),
    grid(shape=[[2, 3, 4, 3], [1, 4, 4, 4]], epsilon=[1e-3], training=[False, True], layout=["NHWC", "NCHW"]),
    grid(shape=[[2, 3, 4, 5], [1, 2, 3, 16]], epsilon=[1e-3], layout=["NHWC"], quantize=["int8", "int16x8"]),
    grid(shape=[[2, 3, 4, 5]], epsilon=[1e-3], layout=["NHWC"], form=["resized", "saved_model"]),
    inputs=lambda p: with_statistics(p, p.shape[p.layout.index("C")]),
    kernels=["MUL", "ADD"],
    saved_model=through_saved_model,
)
def fused_batch_norm(p: Parameters, x: Any, scale: Any, offset: Any, mean: Any, variance: Any) -> Any:
    return tf.compat.v1.nn.fused_batch_norm(
        x, scale, offset, mean, variance, p.epsilon, data_format=p.layout, is_training=bool(p.training)
    )[0]


@op_test(
    "global_batch_norm",
    grid(
        shape=[[1, 4, 5, 3], [3, 2, 2, 9]], epsilon=[1e-5, 0.5], scaled=[False, True], variable_statistics=[False, True]
    ),
    inputs=lambda p: with_statistics(p, p.shape[-1]),
    kernels=["MUL", "ADD"],
)
def global_batch_norm(p: Parameters, x: Any, scale: Any, offset: Any, mean: Any, variance: Any) -> Any:
    return tf.nn.batch_norm_with_global_normalization(x, mean, variance, offset, scale, p.epsilon, p.scaled)


def over_last_axis(p: Parameters) -> bool:
    return p.axis in (-1, len(p.shape) - 1)


@op_test(
    "l2norm",
    grid(shape=[[9], [4, 5], [2, 3, 17], [2, 3, 4, 5]], axis=[-1], epsilon=[1e-12], quantize=[None, "int8"]),
    grid(shape=[[4, 5], [4, 4], [3, 3, 3], [2, 3, 4, 5]], axis=[0, 1, [0, 1], None], epsilon=[1e-12]),
    # Norms on both sides of the minimum that epsilon sets.
    grid(shape=[[4, 5]], axis=[-1], epsilon=[1e-12, 1e-4], range=[(-1e-3, 1e-3), (-1e-8, 1e-8)]),
    grid(shape=[[4, 5]], axis=[-1], epsilon=[30.0]),
    grid(shape=[[4, 5]], axis=[-1], epsilon=[1e-12], form=["resized", "saved_model"]),
    inputs=lambda p: [operand(p)],
    kernels=lambda p: "L2_NORMALIZATION" if over_last_axis(p) and p.epsilon == 1e-12 else "L2_NORMALIZATION|RSQRT",
    saved_model=through_saved_model,
)
def l2norm(p: Parameters, x: Any) -> Any:
    return tf.math.l2_normalize(x, p.axis, p.epsilon)


@op_test(
    "l2norm_shared_epsilon",
    grid(shape=[[9], [4, 5], [2, 3, 4, 5]], epsilon=[1e-12, 1e-8], guard=["maximum", "add"]),
    inputs=lambda p: [Input(p.shape)] * 2,
    kernels="L2_NORMALIZATION",
)
def l2norm_shared_epsilon(p: Parameters, x: Any, y: Any) -> Any:
    """Normalizes two tensors with one epsilon. Fusing the first must not remove the constant that the second uses."""
    epsilon, guard = tf.constant(p.epsilon), getattr(tf, p.guard)
    return [t * tf.math.rsqrt(guard(tf.reduce_sum(tf.square(t), -1, keepdims=True), epsilon)) for t in (x, y)]


@op_test(
    "local_response_norm",
    # The kernel has fast paths for a beta of 0.5 and of 1.
    pairwise(
        shape=[[1, 3, 2, 8], [2, 2, 3, 3], [1, 1, 4, 1], [1, 2, 2, 19]],
        radius=[0, 1, 2, 5],
        bias=[1.0, 0.25],
        alpha=[1.0, 0.02],
        beta=[0.5, 0.75, 1.0, 2.0],
    ),
    inputs=lambda p: [operand(p)],
    kernels="LOCAL_RESPONSE_NORMALIZATION",
)
def local_response_norm(p: Parameters, x: Any) -> Any:
    return tf.nn.local_response_normalization(x, p.radius, p.bias, p.alpha, p.beta)


KNOWN_FAILURES = [
    known("l2-norm-of-whole-tensor", "l2norm axis=None"),
    known("l2-norm-of-whole-tensor", "l2norm axis=[0,1] shape=[4,4]|[4,5]"),
    known("l2-norm-epsilon-dropped", "l2norm epsilon=0.0001"),
    GPU_CONSTANT("fused_batch_norm training=True"),
]
