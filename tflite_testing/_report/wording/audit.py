"""The sentences of the audit: a wrong constant, wrong wiring, a wrong kernel, and what was left out."""

import math
from collections.abc import Sequence

from tflite_testing._core.prose import first_few
from tflite_testing._core.tensors import format_shape

_WAY_OUT = "If your quantizer changes weights on purpose, set audit = False (--noaudit)."


def audit_failure(op: str, layer: str, fault: str) -> str:
    return f"{op}, from the layer {layer}, {fault}"


def audited_op_is_wrong(op: str, layer: str, device: str | None) -> str:
    where = f"It goes wrong as it runs, on {device}" if device else "The fault is in the file"
    return f"The first wrong op is {op}, from the layer {layer}. {where}."


def wrong_float_constant(tensor: str, index: int, error: float) -> str:
    return f"has a wrong constant: {tensor} (T#{index}, float32) is off by {error:.2g} of its size.\n{_WAY_OUT}"


def wrong_constant(
    tensor: str, index: int, dtype: str, steps: float, at: Sequence[int], stored: float, right: float
) -> str:
    return (
        f"has a wrong constant: {tensor} (T#{index}, {dtype}) is {steps:,.2f} steps from the float model's, where "
        f"rounding allows 0.5.\nAt {list(at)} it stands for {stored:.6g}, not {right:.6g}. {_WAY_OUT}"
    )


def wrong_wiring(tensor: str, index: int, error: float, in_steps: bool) -> str:
    distance = f"is {error:.3g}{' steps' * in_steps} from" if math.isfinite(error) else "is not like"
    return (
        f"is wired wrongly, or has a wrong unquantized constant: run in float, its result {tensor} (T#{index}) "
        f"{distance} the float model's."
    )


def wrong_kernel_shape(tensor: str, index: int, shape: tuple[int, ...], right: tuple[int, ...]) -> str:
    return f"gives {tensor} (T#{index}) the shape {format_shape(shape)}, not {format_shape(right)}."


def wrong_kernel(tensor: str, index: int, error: float, allowed: float, in_steps: bool, example: str) -> str:
    return (
        f"computes wrongly: {tensor} (T#{index}) is {error:.3g}{' steps' * in_steps} from the float op's result on "
        f"the same inputs, where rounding allows {allowed:.2g}.\n{example}"
    )


def kernel_example(sample: str, at: Sequence[int], actual: str, expected: str) -> str:
    return f"On {sample}, at {list(at)}, it gives {actual}, not {expected}."


def not_audited(things: Sequence[str], reason: str) -> str:
    return f"{first_few(things, 3)}, since {reason}"
