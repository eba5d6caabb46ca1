"""Comparisons, boolean logic and bitwise ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from _device_faults import GPU_CONSTANT, GPU_EMPTY
from _faults import known
from _operands import (
    NUMBERS,
    SHAPES,
    Grid,
    binary_grids,
    given,
    one_of,
    operand_pair,
    through_saved_model,
)

from tflite_testing.op_test import Input, Parameters, grid, op_test

INTEGERS = [tf.int32, tf.int16, tf.int8, tf.uint32, tf.uint16, tf.uint8]
# Few values, so that ties distinguish < from <=. Some are so close that a narrower type would merge them.
POOLS: dict[Any, list[Any]] = {
    tf.float32: [-2.5, 0.0, 1.0, 1.0000001],
    tf.int32: [-3, 0, 2**30, 2**30 + 1],
    tf.int64: [-3, 2**32 - 3, 2**60, 2**60 + 1],
    tf.int16: [-300, 0, 256, 257],
    tf.uint8: [0, 1, 128, 255],
    tf.bool: [False, True],
    tf.string: [b"", b"a", b"ab", "é".encode()],
}


def calls(p: Parameters) -> int | None:
    """Returns the number of calls. Tiny operands need several, since one sample often makes every output equal."""
    smallest = min(math.prod(shape) for shape in p.shapes)
    return 4 if smallest < 5 and not given(p, "quantize") else None


def pair_set(
    name: str,
    function: Callable[[Any, Any], Any],
    kernels: Any,
    grids: Sequence[Grid],
    inputs: Callable[[Parameters], list[Input]] = lambda p: operand_pair(p, {}, {}),
) -> None:
    register = op_test(name, *grids, inputs=inputs, kernels=kernels, calls=calls, saved_model=through_saved_model)
    register(lambda p, x, y: function(x, y))


def often_equal(p: Parameters) -> list[Input]:
    # Quantized operands have different scales, so zero is the only value that both represent exactly.
    x, y = ([-2, 0, 0, 1, 3], [-1, 0, 0, 0.5]) if given(p, "quantize") else [POOLS[p.dtype]] * 2
    return operand_pair(p, one_of(x), one_of(y))


def equal_operands(p: Parameters) -> list[Input]:
    """Returns operands that are often equal. A quantized scalar is always zero, so its calibrated range is empty."""
    x, y = often_equal(p)
    return [x, Input(values=0.0) if p.quantize and y.shape == [] else y]


pair_set(
    "equal",
    tf.equal,
    "EQUAL",
    binary_grids([*NUMBERS, tf.int16, tf.uint8, tf.bool, tf.string], ["int8"]),
    equal_operands,
)
for name, function, dtypes in (
    ("not_equal", tf.not_equal, [tf.bool, tf.string]),
    ("greater", tf.greater, []),
    ("greater_equal", tf.greater_equal, [tf.int16]),
    ("less", tf.less, [tf.int16]),
    ("less_equal", tf.less_equal, []),
):
    pair_set(name, function, name.upper(), binary_grids([*NUMBERS, *dtypes], ["int8"]), often_equal)

pair_set("logical_and", tf.logical_and, "LOGICAL_AND", binary_grids([tf.bool]))
pair_set("logical_or", tf.logical_or, "LOGICAL_OR", binary_grids([tf.bool]))
pair_set("logical_xor", tf.math.logical_xor, ["LOGICAL_OR", "LOGICAL_AND", "LOGICAL_NOT"], binary_grids([tf.bool]))


@op_test(
    "logical_not",
    grid(shape=SHAPES),
    inputs=lambda p: [Input(p.shape, tf.bool, dynamic=0 in p.shape)],
    kernels="LOGICAL_NOT",
)
def logical_not(p: Parameters, x: Any) -> Any:
    return tf.logical_not(x)


def all_bits(p: Parameters) -> dict[str, Any]:
    return {"range": (p.dtype.min, p.dtype.max)}


pair_set(
    "bitwise_xor",
    tf.bitwise.bitwise_xor,
    "BITWISE_XOR",
    binary_grids(INTEGERS),
    lambda p: operand_pair(p, all_bits(p), all_bits(p)),
)
pair_set(
    "right_shift",
    tf.bitwise.right_shift,
    "RIGHT_SHIFT",
    binary_grids(INTEGERS),
    lambda p: operand_pair(p, all_bits(p), {"range": (0, 8 * p.dtype.size - 1)}),
)

KNOWN_FAILURES = [
    known("equal-uint8", "equal dtype=tf.uint8", "crash"),
    known(
        "xnnpack-subnormal-scale",
        "equal quantize=int8 shapes=([3,7],[])",
        "crash",
        mode="default|with-flex|forward-compat",
        delegate="xnnpack",
    ),
    known("not-equal-stays-in-float", "not_equal quantize=int8", "kernels", mode="mlir-quant"),
    GPU_CONSTANT("equal dtype=tf.float32 form=constant_x shapes=([3,7],[7])"),
    GPU_CONSTANT("greater|greater_equal|less|less_equal|not_equal dtype=tf.float32 form=constant_x"),
    GPU_EMPTY("equal|greater|greater_equal|less|less_equal|not_equal shapes=([0,3],[3])"),
]
