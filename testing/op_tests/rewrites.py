"""Expressions that the converter simplifies or replaces with one op, and similar ones that it must not change.

Where a rewrite is optional, `kernels` accepts the model both with and without it.
"""

from typing import Any

import numpy as np
import tensorflow as tf
from _device_faults import GPU_CAST, GPU_CONSTANT, GPU_LEAKY_RELU, GPU_POW
from _faults import known

from tflite_testing.op_test import Input, Parameters, grid, op_test

BOTH = [False, True]
CLAMPS = "MAXIMUM|MINIMUM|RELU|RELU6|RELU_N1_TO_1|RELU_0_TO_1"
# By name: the op, the constant that makes it do nothing or become an activation, and what may be left of it.
NEUTRAL: dict[str, tuple[Any, float, str]] = {
    "add": (tf.add, 0, "ADD"),
    "sub": (tf.subtract, 0, "SUB"),
    "mul": (tf.multiply, 1, "MUL"),
    "div": (tf.divide, 1, "DIV|MUL"),
    "pow_1": (tf.pow, 1, "POW"),
    "pow_2": (tf.pow, 2, "POW|MUL"),
    "maximum": (tf.maximum, 0, "MAXIMUM|RELU"),
}


@op_test(
    "broadcast_by_neutral_constant",
    grid(op=list(NEUTRAL), shapes=[([3], [2, 3]), ([3, 1], [1, 3]), ([3], [1, 1, 3]), ([], [4])]),
    inputs=lambda p: [Input(p.shapes[0])],
    kernels=lambda p: NEUTRAL[p.op][2] + "|BROADCAST_TO|RESHAPE",
)
def broadcast_by_neutral_constant(p: Parameters, x: Any) -> Any:
    """Applies an op with a neutral constant. The converter may drop the constant's values, but not its shape."""
    function, value, _ = NEUTRAL[p.op]
    return function(x, np.full(p.shapes[1], value, np.float32))


@op_test(
    "explicit_broadcast",
    grid(
        op=["add", "multiply", "maximum", "less"],
        shapes=[([3], [3, 3], [3, 3]), ([3], [3, 3], [3]), ([3, 1], [2, 3, 3], [3]), ([1], [3, 1], [1, 3])],
    ),
    inputs=lambda p: [Input(p.shapes[0]), Input(p.shapes[2])],
    kernels="ADD|MUL|MAXIMUM|LESS",
)
def explicit_broadcast(p: Parameters, x: Any, y: Any) -> Any:
    """Broadcasts before a binary op. The converter may drop the broadcast only if the op does all of it implicitly."""
    return getattr(tf, p.op)(tf.broadcast_to(x, p.shapes[1]), y)


@op_test(
    "clamp",
    grid(
        bounds=[(0, 6), (-1, 1), (0, 1), (0, 5.99), (-1, 6), (0.01, 1), (1, -1), (6, 0), ([0, 0, -1], [6, 1, 1])],
        spelling=["low_first", "high_first", "relu_first"],
    ),
    inputs=[Input([15, 3], range=(-3, 8))],
    # Here the clamp becomes a ReLU6, fused into the subtraction.
    kernels=lambda p: "SUB" if (p.bounds, p.spelling) == ((-1, 6), "relu_first") else CLAMPS,
    elementwise=True,
)
def clamp(p: Parameters, x: Any) -> Any:
    low, high = (tf.constant(bound, tf.float32) for bound in p.bounds)
    if p.spelling == "high_first":
        return tf.maximum(tf.minimum(x, high), low)
    return tf.minimum(tf.maximum(x, low) if p.spelling == "low_first" else tf.nn.relu(x - low), high)


@op_test(
    "leaky_relu_pattern",
    grid(slope=[0.1, 0.99, 1.5, -0.5, [0.1, 0.2, 0.3]], op=["maximum", "minimum"], swapped=BOTH),
    inputs=[Input([7, 3])],
    kernels="LEAKY_RELU|PRELU|MAXIMUM|MINIMUM",
    elementwise=True,
)
def leaky_relu_pattern(p: Parameters, x: Any) -> Any:
    """Computes patterns like max(x, slope * x), which is a leaky ReLU only for a slope of at most 1."""
    operands = [x, x * tf.constant(p.slope)]
    return getattr(tf, p.op)(*(operands[::-1] if p.swapped else operands))


@op_test(
    "hard_swish_pattern",
    grid(shift=[3.0, 2.9], divisor=[6.0, 5.9], grouping=["gate", "product", "input"], other_input=BOTH),
    inputs=lambda p: [Input([41], range=(-5, 5)), Input([41], range=(-5, 5)) if p.other_input else None],
    kernels=lambda p: "MUL" if p.other_input or (p.shift, p.divisor) != (3, 6) else "HARD_SWISH|MUL",
    elementwise=True,
)
def hard_swish_pattern(p: Parameters, x: Any, other: Any) -> Any:
    gate, scale = tf.nn.relu6((x if other is None else other) + p.shift), 1 / p.divisor
    if p.grouping == "gate":
        return x * (gate * scale)
    return x * gate * scale if p.grouping == "product" else x * scale * gate


@op_test(
    "softmax_pattern",
    grid(shape=[[4, 4], [3, 3, 3]], axis=[-1, 0, 1], shifted=BOTH, keepdims=BOTH),
    inputs=lambda p: [Input(p.shape)],
    kernels="SOFTMAX|EXP",
    elementwise=True,
)
def softmax_pattern(p: Parameters, x: Any) -> Any:
    """Computes a softmax from basic ops, or without keepdims a lookalike whose sum broadcasts along another axis."""
    powers = tf.exp(x - tf.reduce_max(x, p.axis, keepdims=True) if p.shifted else x)
    return powers / tf.reduce_sum(powers, p.axis, keepdims=p.keepdims)


@op_test(
    "l2norm_pattern",
    grid(shape=[[4, 4], [3, 3, 3]], axis=[-1, 0, None], keepdims=BOTH, spelling=["rsqrt", "div"]),
    inputs=lambda p: [Input(p.shape)],
    kernels="L2_NORMALIZATION|SUM",
)
def l2norm_pattern(p: Parameters, x: Any) -> Any:
    squares = tf.reduce_sum(tf.square(x), p.axis, keepdims=p.keepdims)
    return x * tf.math.rsqrt(squares) if p.spelling == "rsqrt" else x / tf.sqrt(squares)


@op_test(
    "moments_norm",
    # Layer, instance and batch normalization, and axes that are none of them.
    grid(axes=[[-1], [1, 2], [0, 1, 2], [1, 2, 3], [0], [1, 3]], range=[(-4, 4), (40, 44)]),
    inputs=lambda p: [Input([3, 3, 3, 3], range=p.range), *[Input([3], constant=True)] * 2],
    kernels=["MEAN", "RSQRT"],
)
def moments_norm(p: Parameters, x: Any, scale: Any, offset: Any) -> Any:
    mean, variance = tf.nn.moments(x, p.axes, keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-3) * scale + offset


STEPS = {
    "add": lambda x, constant: x + constant,
    "sub_from": lambda x, constant: constant - x,
    "mul": lambda x, constant: x * constant,
    "div_into": lambda x, constant: constant / x,
}


@op_test(
    "constant_chain",
    grid(first=list(STEPS), second=list(STEPS), relu_between=BOTH, where=lambda p: p.second != "div_into"),
    inputs=[Input([5, 3], nonzero=True), Input([3], constant=True), Input([5, 1], constant=True)],
    kernels="ADD|SUB|MUL|DIV",
)
def constant_chain(p: Parameters, x: Any, first: Any, second: Any) -> Any:
    """Applies two constants in turn. The converter may merge them, but not across an activation."""
    y = STEPS[p.first](x, first)
    return STEPS[p.second](tf.nn.relu(y) if p.relu_between else y, second)


@op_test(
    "constant_power",
    grid(exponent=[2.0, 3.0, 0.5, -0.5, -1.0, 2.5, [2.0, 2.0, 3.0]]),
    inputs=[Input([7, 3], range=(0.1, 5))],
    kernels="POW|MUL|SQUARE|SQRT|RSQRT|DIV",
    elementwise=True,
)
def constant_power(p: Parameters, x: Any) -> Any:
    return tf.pow(x, p.exponent)


@op_test(
    "negated_comparison",
    grid(op=["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]),
    inputs=[Input([41], tf.int32, range=(0, 2))] * 2,
    kernels="EQUAL|NOT_EQUAL|LESS|LESS_EQUAL|GREATER|GREATER_EQUAL",
)
def negated_comparison(p: Parameters, x: Any, y: Any) -> Any:
    return tf.logical_not(getattr(tf, p.op)(x, y))


@op_test(
    "cast_round_trip",
    grid(dtype=[tf.float32, tf.int32], through=[tf.int8, tf.int16, tf.bool, tf.float16]),
    inputs=lambda p: [Input([41], p.dtype, range=(-100, 100) if p.dtype.is_floating else (-60000, 60000))],
    kernels="CAST",
    elementwise=True,
)
def cast_round_trip(p: Parameters, x: Any) -> Any:
    """Casts to a narrower type and back. The casts lose information, so the converter must not cancel them."""
    return tf.cast(tf.cast(x, p.through), p.dtype)


@op_test(
    "search_after_softmax",
    grid(op=["argmax", "argmin"], normalizer=["softmax", "log_softmax"], axis=[-1, 0, 1]),
    inputs=[Input([4, 4, 4], distinct=True)],
    kernels="ARG_MAX|ARG_MIN",
)
def search_after_softmax(p: Parameters, x: Any) -> Any:
    """Searches the result of a softmax, which preserves the order of values only along its own axis."""
    return getattr(tf, p.op)(getattr(tf.nn, p.normalizer)(x), p.axis)


KNOWN_FAILURES = [
    known("relu-drops-broadcast", "broadcast_by_neutral_constant op=maximum"),
    known("l2-norm-of-whole-tensor", "l2norm_pattern axis=None"),
    known("l2-norm-without-keepdims", "l2norm_pattern axis=-1 keepdims=False"),
    GPU_CAST("cast_round_trip dtype=tf.float32 through=tf.float16"),
    GPU_CONSTANT("broadcast_by_neutral_constant op=add|div|mul|sub shapes=([3],[1,1,3])|([3],[2,3])"),
    GPU_CONSTANT("broadcast_by_neutral_constant op=pow_2 shapes=([3],[2,3])"),
    GPU_CONSTANT("constant_chain"),
    GPU_LEAKY_RELU("leaky_relu_pattern op=maximum slope=-0.5 swapped=True"),
    GPU_POW("broadcast_by_neutral_constant op=pow_1|pow_2 shapes=([3,1],[1,3])|([3],[1,1,3])|([],[4])"),
    GPU_POW("broadcast_by_neutral_constant op=pow_1"),
]
