"""Elementwise math on one tensor."""

from math import inf, nan

import tensorflow as tf
from _device_faults import GPU_EMPTY
from _faults import known
from _operands import QUANTIZED, one_of, unary_set

from tflite_testing.op_test import FOLDED, grid

POSITIVE = {"range": (0.25, 9)}
MAGNITUDES = grid(values=[[1e-30, 1e-12, 1e-4, 1.0, 1e4, 1e12, 1e30]])
# Halves, their neighbours, and floats too large to round through int32.
ROUNDING = grid(values=[[-2.5, -1.5, -0.5, 0.0, 0.5, 1.5, 2.5, 3.0, 0.49999997, -0.99999994], [8388609.0, -3e9, 1e20]])
SIGNS = grid(values=[[-inf, -1e30, -1e-30, 0.0, 1e-30, 1e30, inf]])
ANGLES = grid(shape=[[41]], range=[(-100, 100)])

unary_set("abs", tf.abs, "ABS", SIGNS, dtypes=[tf.int16, tf.int32], quantize=QUANTIZED)
unary_set("neg", tf.negative, "NEG", SIGNS, dtypes=[tf.float16, tf.int32, tf.int64])
unary_set(
    "sign", tf.sign, "SIGN", SIGNS, grid(values=[[-7, -1, 0, 1, 9]], dtype=[tf.int32]), dtypes=[tf.float64, tf.int32]
)

unary_set("ceil", tf.math.ceil, "CEIL", ROUNDING)
unary_set("floor", tf.floor, "FLOOR", ROUNDING)
unary_set(
    "round",
    tf.round,
    lambda p: FOLDED if p.dtype else "ROUND",
    ROUNDING,
    grid(shape=[[9]], dtype=[tf.int32, tf.int64]),
)

unary_set("sin", tf.sin, "SIN", ANGLES, dtypes=[tf.float16])
unary_set("cos", tf.cos, "COS", ANGLES, dtypes=[tf.float16])

unary_set(
    "exp",
    tf.exp,
    "EXP",
    grid(shape=[[41]], range=[(-80, -40), (40, 80)]),
    grid(values=[[-inf, -200.0, 0.0, 200.0, inf], [nan, 1.0]]),
    draw={"range": (-3, 2)},
    quantize=QUANTIZED,
)
unary_set("expm1", tf.math.expm1, ["EXP", "SUB|ADD"], grid(shape=[[41]], range=[(-1e-6, 1e-6), (10, 80)]))
unary_set(
    "log", tf.math.log, "LOG", MAGNITUDES, grid(values=[[0.0, 1.0, -1.0, inf]]), draw=POSITIVE, quantize=QUANTIZED
)

unary_set("sqrt", tf.sqrt, "SQRT", MAGNITUDES, grid(values=[[0.0, 4.0, 2.0]]), draw=POSITIVE, quantize=QUANTIZED)
unary_set(
    "rsqrt",
    tf.math.rsqrt,
    "RSQRT",
    MAGNITUDES,
    # The int16 kernel interpolates in a table of 513 entries, which cannot follow the curve where it is steep.
    grid(shape=[[67], [2, 3, 4, 5]], range=[(2, 4)], quantize=["int16x8"]),
    draw=POSITIVE,
    quantize=["int8"],
)
unary_set("reciprocal", tf.math.reciprocal, "DIV", MAGNITUDES, draw={"nonzero": True})
unary_set(
    "square",
    tf.square,
    "SQUARE|MUL",
    grid(values=[[-1e15, -1e-15, 0.0, 1e15]]),
    dtypes=[tf.float16, tf.int16, tf.int32, tf.int64, tf.uint32, tf.complex64],
)

unary_set(
    "is_finite",
    tf.math.is_finite,
    ["SUB", "EQUAL"],
    draw=one_of([nan, inf, -inf, 0.0, -2.5, 3e38]),
)

KNOWN_FAILURES = [
    known("xnnpack-exp-of-nan", "exp values=[nan,*]", delegate="xnnpack"),
    known("xnnpack-log-of-infinity", "log values=[*,inf]", delegate="xnnpack", cpu="without avx512f"),
    known("expm1-loses-digits", "expm1 range=(-1e-06,1e-06)"),
    GPU_EMPTY("abs|ceil|cos|exp|expm1|floor|log|neg|reciprocal|round|rsqrt|sign|sin|sqrt|square shape=[2,0]"),
]
