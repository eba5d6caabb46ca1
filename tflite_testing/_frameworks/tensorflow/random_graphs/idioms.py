"""Adds idioms to a random graph: expressions that the converter replaces with fewer ops.

Each is sometimes a near miss, such as one with a wrong constant, which the converter must leave unchanged.
"""

import math

import numpy as np

from tflite_testing._frameworks.tensorflow.random_graphs.builder import Operand, RandomBuilder


def clamp(g: RandomBuilder, _: str, x: Operand) -> Operand:
    low, high = g.pick((0, 6), (-1, 1), (0, 1))
    for op, bound in g.shuffled([("Maximum", low), ("Minimum", high)]):
        x = g.binary(op, x, g.near(bound, x))
    return x


def softmax(g: RandomBuilder, _: str, x: Operand) -> Operand:
    if g.chance():
        x = g.op("Sub", x, _reduced(g, "Max", x))
    powers = g.op("Exp", x)
    return g.op("RealDiv", powers, _reduced(g, "Sum", powers))


def l2_norm(g: RandomBuilder, _: str, x: Operand) -> Operand:
    squares = _reduced(g, "Sum", g.op("Square", _usually_same(g, x)))
    if g.chance():
        squares = g.binary(g.pick("Maximum", "AddV2"), squares, g.near(1e-12, squares))
    return g.binary("Mul", x, g.op("Rsqrt", squares)) if g.chance() else g.op("RealDiv", x, g.op("Sqrt", squares))


def hard_swish(g: RandomBuilder, _: str, x: Operand) -> Operand:
    gate = g.op("Relu6", g.binary("AddV2", _usually_same(g, x), g.near(3, x)))
    first, second, third = g.shuffled([x, gate, g.near(1 / 6, x)])
    return g.binary("Mul", g.op("Mul", first, second), third)


def leaky_relu(g: RandomBuilder, _: str, x: Operand) -> Operand:
    slope = g.near(g.pick(0.2, 0.2, -0.5, 1.5), x)
    return g.binary(g.pick("Maximum", "Maximum", "Minimum"), x, g.binary("Mul", _usually_same(g, x), slope))


def prelu(g: RandomBuilder, _: str, x: Operand) -> Operand:
    negative = g.op("Relu", g.op("Neg", _usually_same(g, x)))
    slope = g.constant(g.pick(x.shape[1:], x.shape[-1:], ())) if g.chance(0.7) else g.operand(x)
    return g.binary("AddV2", g.op("Relu", x), g.binary("Mul", negative, slope))


def gelu(g: RandomBuilder, _: str, x: Operand) -> Operand:
    if g.chance():
        gate = g.op("Erf", g.op("Mul", x, 1 / math.sqrt(2)))
        return g.op("Mul", g.op("Mul", x, 0.5), g.op("AddV2", gate, 1))
    inner = g.op("AddV2", x, g.op("Mul", g.op("Pow", x, g.near(3, x)), g.near(0.044715, x)))
    gate = g.op("Tanh", g.op("Mul", inner, g.near(math.sqrt(2 / math.pi), x)))
    return g.op("Mul", g.op("Mul", x, g.near(0.5, x)), g.op("AddV2", gate, g.near(1, x)))


def mean(g: RandomBuilder, _: str, x: Operand) -> Operand:
    axis = g.axis(x.rank)
    total, count = g.op("Sum", x, [axis], keep_dims=g.chance()), x.sizes[axis] or 1
    if x.dtype.kind == "f" and g.chance():
        return g.binary("Mul", total, g.near(1 / count, total))
    return g.op("RealDiv" if x.dtype.kind == "f" else "Div", total, g.near(count, total))


def squared_difference(g: RandomBuilder, _: str, x: Operand) -> Operand:
    difference = g.binary("Sub", x)
    difference = g.op("Maximum", difference, 0) if g.chance(0.25) else difference
    if g.chance():
        return g.op("Square", difference)
    return g.op("Mul", difference, difference) if g.chance() else g.op("Pow", difference, g.near(2, x))


def masked(g: RandomBuilder, _: str, x: Operand) -> Operand:
    mask = g.binary(g.pick("Greater", "Less", "GreaterEqual", "Equal"), _usually_same(g, x), g.near(0, x))
    mask = g.op("LogicalNot", mask) if g.chance(0.3) else mask
    if g.chance(0.3):
        return g.binary("Mul", x, g.op("Cast", mask, DstT=x.dtype))
    return g.op("SelectV2", mask, *g.shuffled([x, g.near(0, x)]))


def divided_by_root(g: RandomBuilder, _: str, x: Operand) -> Operand:
    return g.op("RealDiv", g.pick(g.near(1, x), g.operand(x)), g.op(g.pick("Sqrt", "Sqrt", "Rsqrt"), g.positive(x)))


def by_own_shape(g: RandomBuilder, _: str, x: Operand) -> Operand:
    """Adds ops that compute with the run-time shape of x, as a model with dynamic shapes does."""
    shape, form = g.op("Shape", x), g.pick("flatten", "fill", "broadcast", "count", "range")
    first = g.op("StridedSlice", shape, [0], [1], [1], shrink_axis_mask=1)
    if form == "flatten":
        return g.op("Reshape", x, g.op("Pack", g.shuffled([first, g.constant_of(-1)])))
    if form == "fill":
        other = g.op("Fill", shape, g.constant((), x.dtype, special=0.8))
        return g.binary(g.pick("AddV2", "Mul", "Maximum"), g.operand(x), other)
    if form == "broadcast":
        return g.binary(g.pick("AddV2", "Mul"), x, g.op("BroadcastTo", g.operand(x), shape))
    if form == "count":
        return g.binary("Mul", x, g.op("Cast", g.pick(first, g.op("Size", x)), DstT=x.dtype))
    return g.op("GatherV2", x, g.op("Range", g.pick(0, 1), first, g.pick(1, 2)), 0)


def cast_and_back(g: RandomBuilder, _: str, x: Operand) -> Operand:
    narrow = g.op("Cast", x, DstT=g.pick(np.int8, np.uint8, np.int16, np.int32))
    return g.op("Cast", narrow, DstT=g.pick(x.dtype, np.float32))


def _usually_same(g: RandomBuilder, x: Operand) -> Operand:
    """Returns x, or occasionally another tensor of its shape and dtype, which makes the idiom a near miss."""
    return x if g.chance(0.9) else g.twin(x)


def _reduced(g: RandomBuilder, op: str, x: Operand) -> Operand:
    """Adds a reduction of x, usually over the last axis and with keep_dims."""
    return g.op(op, x, [g.pick(-1, x.rank - 1)] if g.chance(0.7) else g.axes(x), keep_dims=g.chance(0.85))
