"""Arithmetic on two tensors, with broadcasting."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from _device_faults import GPU_ATAN2, GPU_CONSTANT, GPU_EMPTY, GPU_POW
from _faults import also_on_micro, known
from _operands import (
    NUMBERS,
    QUANTIZED,
    SHAPES,
    UNFUSED,
    Grid,
    activate,
    binary_grids,
    given,
    operand,
    operand_pair,
    through_saved_model,
)

from tflite_testing.op_test import Input, Parameters, grid, op_test

DIVISOR = {"nonzero": True}
SIX_AXES = grid(shapes=[([2, 2, 2, 1, 3, 1], [1, 1, 1, 2, 1, 2])])


def fused(*quantize: str) -> Grid:
    shapes = [([3, 13], [3, 13]), ([2, 4, 1], [4, 5])]
    return grid(shapes=shapes, activation=["relu", "relu6", "relu1"], quantize=[None, *quantize])


def binary_set(
    name: str,
    function: Callable[[Any, Any], Any],
    kernels: Any,
    *grids: Grid,
    x: dict[str, Any] | None = None,
    y: dict[str, Any] | None = None,
) -> None:
    """Registers a set for a binary op.

    `x` and `y` are the arguments for each operand's Input. A grid may instead give `values`, a list for each operand.
    """

    def inputs(p: Parameters) -> list[Input]:
        if given(p, "values"):
            first, second = p.values
            dtype = given(p, "dtype", tf.float32)
            return [Input(None, dtype, values=first), Input(None, dtype, values=second, constant=bool(p.form))]
        return operand_pair(p, x or {}, y or {})

    register = op_test(
        name,
        *grids,
        inputs=inputs,
        kernels=kernels,
        absent=lambda p: UNFUSED if given(p, "activation") else [],
        elementwise=True,
        saved_model=through_saved_model,
    )
    register(lambda p, first, second: activate(p, function(first, second)))


# A kernel that computes in float32 or int32 gets these values wrong.
WIDE_INTEGERS = grid(values=[([2**53 + 1, -(2**40) - 3, 5], [3, 7, -(2**33)])], dtype=[tf.int64])
EVERY_SIGN = [([7, -7, 7, -7, 6, -6, 0], [2, 2, -2, -2, 3, 3, -5])]

binary_set(
    "add",
    tf.add,
    "ADD",
    *binary_grids([*NUMBERS, tf.int16, tf.uint32, tf.float16], QUANTIZED),
    fused(*QUANTIZED),
    SIX_AXES,
    WIDE_INTEGERS,
)
binary_set(
    "sub",
    tf.subtract,
    "SUB",
    *binary_grids(NUMBERS, QUANTIZED),
    fused(*QUANTIZED),
    SIX_AXES,
    WIDE_INTEGERS,
)
binary_set(
    "mul",
    tf.multiply,
    "MUL",
    *binary_grids([*NUMBERS, tf.int16, tf.uint32, tf.float16, tf.complex64], QUANTIZED),
    fused(*QUANTIZED),
    SIX_AXES,
    WIDE_INTEGERS,
)
binary_set(
    "div",
    lambda x, y: tf.raw_ops.Div(x=x, y=y),
    lambda p: "DIV|MUL" if p.form == "constant_y" else "DIV",
    *binary_grids([tf.float32, tf.int32]),
    fused(),
    grid(values=EVERY_SIGN, dtype=[tf.int32]),
    grid(values=[([1.0, -2.0, 3.0], [0.0, 0.0, 4.0])], form=[None, "constant_y"]),
    y=DIVISOR,
)
binary_set(
    "floor_div",
    tf.math.floordiv,
    "FLOOR_DIV",
    *binary_grids([tf.float32, tf.int32, tf.int16, tf.int8]),
    grid(values=EVERY_SIGN, dtype=[tf.float32, tf.int32, tf.int8]),
    grid(values=[([2**31 - 1, -(2**31) + 1, 2**24 + 1], [3, 7, 1])], dtype=[tf.int32]),
    y=DIVISOR,
)
binary_set(
    "floor_mod",
    tf.math.floormod,
    "FLOOR_MOD",
    *binary_grids([*NUMBERS, tf.int16, tf.int8]),
    grid(values=EVERY_SIGN, dtype=[tf.float32, tf.int32, tf.int8]),
    WIDE_INTEGERS,
    y=DIVISOR,
)
binary_set("maximum", tf.maximum, "MAXIMUM", *binary_grids([*NUMBERS, tf.float16], QUANTIZED), WIDE_INTEGERS)
binary_set("minimum", tf.minimum, "MINIMUM", *binary_grids(NUMBERS, QUANTIZED), WIDE_INTEGERS)


def squared_difference_kernels(p: Parameters) -> Any:
    """Returns the expected kernels. SQUARED_DIFFERENCE supports no int64, and broadcasts over at most four axes."""
    left, right = p.shapes
    if p.dtype == tf.int64 or (left != right and len(left) > 4):
        return ["SUB", "MUL|SQUARE"]
    return "SQUARED_DIFFERENCE"


binary_set(
    "squared_difference",
    tf.math.squared_difference,
    squared_difference_kernels,
    *binary_grids(NUMBERS, ["int8"]),
    SIX_AXES,
)
binary_set(
    "pow",
    tf.pow,
    "POW",
    *binary_grids([tf.float32, tf.int32]),
    grid(values=[([-2, -3, 0, 0, 5, -1], [3, 2, 0, 4, 0, 7])], dtype=[tf.float32, tf.int32]),
    grid(values=[([2.0, -4.0, 9.0, 0.5], [-1.0, -2.0, -0.5, -3.0])]),
    x={"range": (1, 6)},
    y={"range": (0, 5)},
)


@op_test(
    "atan2",
    grid(shape=SHAPES, dtype=[tf.float32, tf.float64]),
    grid(shape=[[8]], dtype=[tf.float32], on_axes=[True]),
    inputs=lambda p: (
        [Input(values=[0.0, 0, 1, -1, 0, 1, -1, -1]), Input(values=[1.0, -1, 0, 0, 0, -1, -1, 1])]
        if p.on_axes
        else [operand(p)] * 2
    ),
    kernels="ATAN2",
    elementwise=True,
)
def atan2(p: Parameters, y: Any, x: Any) -> Any:
    return tf.atan2(y, x)


@op_test(
    "add_n",
    grid(shape=[[], [67], [2, 3, 4], [2, 1, 3, 2, 2]], count=[2, 3, 9], dtype=[tf.float32, tf.int32]),
    grid(shape=[[3, 7]], count=[2, 5], dtype=[tf.int64, tf.int16]),
    grid(shape=[[3, 7]], count=[4], dtype=[tf.float32], resized=[[5, 7]]),
    inputs=lambda p: [Input(p.shape, p.dtype, resized=p.resized)] * p.count,
    kernels=lambda p: "ADD_N" if p.dtype in (tf.float32, tf.int32) else "ADD",
)
def add_n(p: Parameters, *terms: Any) -> Any:
    return tf.add_n(terms)


KNOWN_FAILURES = [
    known("division-by-zero-clamped", "div values=*[0.0,0.0,4.0]) form=None", delegate="none"),
    known("division-by-constant-zero", "div values=*[0.0,0.0,4.0]) form=constant_y"),
    GPU_ATAN2("atan2 on_axes=True"),
    GPU_CONSTANT("add|div|floor_div|floor_mod|maximum|minimum|mul|pow dtype=tf.float32 form=constant_x"),
    GPU_CONSTANT("squared_difference|sub dtype=tf.float32 form=constant_x"),
    GPU_EMPTY("add|div|floor_div|floor_mod|maximum|minimum|mul|pow|squared_difference|sub shapes=([0,3],[3])"),
    GPU_EMPTY("atan2 dtype=tf.float32 shape=[2,0]"),
    GPU_POW("pow dtype=None|tf.float32 values=(*)"),
    also_on_micro("division-by-zero-clamped", "div values=*[0.0,0.0,4.0]) form=None"),
]
