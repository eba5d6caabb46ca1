"""The sentences of the audit: a wrong constant, a wrong graph structure, a wrong kernel, and what was not audited.

The texts that start in lower case continue the name of an op, in `audit_failure`. An LSB is the scale of a quantized
tensor: the real distance between two neighbouring quantized values.
"""

import math
from collections.abc import Sequence

from tflite_testing._core.prose import counted, first_few
from tflite_testing._core.tensors import format_shape

_HOW_TO_ACCEPT = "To accept weights that your quantizer changes on purpose, set audit = False (--noaudit)."


def audit_failure(op: str, layer: str, fault: str) -> str:
    return f"{op}, from {layer}, {fault}"


def audited_op_is_wrong(op: str, layer: str, device: str | None) -> str:
    where = f"It goes wrong as it runs on {device}" if device else "The bug is in the file, not in a kernel"
    return f"The first wrong op is {op}, from {layer}. {where}."


def wrong_float_constant(tensor: str, index: int, error: float) -> str:
    return (
        f"has a wrong constant: {tensor} (T#{index}, float32) differs from the float model's by {error:.2g} of its "
        f"largest value.\n{_HOW_TO_ACCEPT}"
    )


def wrong_constant(
    tensor: str, index: int, dtype: str, steps: float, at: Sequence[int], stored: float, right: float
) -> str:
    return (
        f"has a wrong constant: {tensor} (T#{index}, {dtype}) differs from the float model's by {steps:,.2f} LSB "
        f"(rounding allows 0.5).\nAt index {list(at)}: expected {right:.6g}, got {stored:.6g}.\n{_HOW_TO_ACCEPT}"
    )


def bias_in_wrong_scale(tensor: str, index: int, scale: float, right: float) -> str:
    return (
        f"has its bias in the wrong scale: {tensor} (T#{index}) has the scale {scale:.4g}, but every kernel reads it "
        f"with the input's scale times the weights', {right:.4g}.\nQuantize the model again. Two layers can share an "
        "integer bias only if they have the same scales."
    )


def saturated_bias(tensor: str, index: int, dtype: str, count: int) -> str:
    return (
        f"has a saturated bias: {tensor} (T#{index}) has {counted(count, 'value')} at the limit of {dtype}. The scales "
        "of the op's input and weights are too small to represent the bias.\nKeep this layer in float with "
        "float_layers, or use a quantizer that widens the scale of weights that are nearly zero."
    )


def wrong_wiring(tensor: str, index: int, error: float, in_steps: bool) -> str:
    amount = f" by {_distance(error, in_steps)}" if math.isfinite(error) else ""
    return (
        "has the wrong graph structure or a wrong unquantized constant. When the model runs in float, this op's "
        f"output {tensor} (T#{index}) differs from the float model's{amount}."
    )


def wrong_kernel_shape(tensor: str, index: int, shape: tuple[int, ...], right: tuple[int, ...]) -> str:
    return f"gives {tensor} (T#{index}) the shape {format_shape(shape)}, not {format_shape(right)}."


def wrong_kernel(tensor: str, index: int, error: float, allowed: float, in_steps: bool, example: str) -> str:
    return (
        f"computes a wrong result: {tensor} (T#{index}) differs by {_distance(error, in_steps)} from what the float op "
        f"computes on the same inputs (rounding allows {allowed:.2g}).\n{example}"
    )


def lost_signal(scale: float, variation: float, is_joined: bool, stuck_op: str, steps: float) -> str:
    why = "\nThe op joins them with far larger values, such as a mask, and those set the scale." if is_joined else ""
    return (
        f"loses its whole signal: its values vary by {variation:.2g}, and are rounded to multiples of {scale:.3g} (its "
        f"scale).{why}\nThe output of {stuck_op} therefore no longer follows the input, although it varies by "
        f"{steps:,.0f} LSB when the model runs in float."
    )


def signal_is_rounded_away(op: str, layer: str) -> str:
    return f"The cause is quantization: {op}, from the layer {layer}, needs more precision than its scale gives."


def every_op_rounds_correctly(device: str) -> str:
    return (
        f"The cause is quantization, and no kernel is wrong: on {device}, every op is within its rounding of the float "
        "op. Two kinds of kernel round differently, and this model amplifies the difference."
    )


def kernel_example(sample: str, at: Sequence[int], actual: str, expected: str) -> str:
    return f"On {sample}, at index {list(at)}: expected {expected}, got {actual}."


def not_audited(things: Sequence[str], reason: str) -> str:
    return f"{first_few(things, 3)}, since {reason}"


def _distance(error: float, in_lsb: bool) -> str:
    return f"{error:.3g} LSB" if in_lsb else f"{error:.3g}"
