"""The rules by which the outputs of one call are judged."""

import numpy as np

from tflite_testing._base.options import Limits
from tflite_testing._base.tensors import DEFAULT_SIGNATURE, dequantize, dtype_name, is_inexact
from tflite_testing._compare.case import case_difference
from tflite_testing._compare.distribution import distribution_difference
from tflite_testing._compare.thresholds import CASE_SHARES, CASE_STEPS, COARSEST_STEP
from tflite_testing._compare.values import absolute_error, finite_magnitude, structure_difference
from tflite_testing._model.flatbuffer import Flatbuffer
from tflite_testing._optests.archive.reader import ListedCase
from tflite_testing._optests.run.kernels import ops_with_dtypes

_LEVELS = {"int8": 255, "int16x8": 65535}

_UPSTREAM_STEPS = 4


def judge_output(
    name: str,
    expected: np.ndarray,
    actual: np.ndarray,
    entry: ListedCase,
    model: Flatbuffer,
    precision: str | None = None,
) -> str | None:
    """What is wrong with one output, if anything is. `precision` is the device's."""
    checks = entry.checks
    if checks.rule == "upstream":
        return _upstream_difference(name, expected, actual, entry, model)
    if difference := structure_difference(expected, actual):
        return difference
    if checks.rule.startswith("distribution"):
        return distribution_difference(expected, actual, by_row=checks.rule.endswith("row"))
    limits, rounding = None, 0.0
    quantization = model.signatures()[DEFAULT_SIGNATURE].outputs[name].quantization if checks.quantize else None
    if quantization:  # An Edge TPU case, whose expected values are rounded to codes too.
        expected, actual = dequantize(expected, quantization), dequantize(actual, quantization)
        rounding = quantization.scale
    if checks.rule == "explicit":
        limits = Limits(rtol=checks.rtol, atol=checks.atol + rounding)
    elif checks.rule == "quantized":
        limits = Limits(atol=_quantized_tolerance(name, str(checks.quantize), checks.spans[name], model) + rounding)
    return case_difference(expected, actual, limits, precision, elementwise=checks.rule == "elementwise")


def _quantized_tolerance(name: str, form: str, span: float, model: Flatbuffer) -> float:
    has_8_bit_weights = form == "int16x8" and any("int8" in dtypes for _, dtypes in ops_with_dtypes(model))
    share = CASE_SHARES["8-bit weights" if has_8_bit_weights else form]
    return max(share * span, CASE_STEPS * min(_output_step(name, model), COARSEST_STEP * span))


def _output_step(name: str, model: Flatbuffer) -> float:
    entry = model.entries[DEFAULT_SIGNATURE]
    index = entry.outputs[name]
    for op in model.ops(entry.subgraph):
        if index in op.outputs and op.code.name in ("DEQUANTIZE", "QUANTIZE"):
            index = op.inputs[0]
            break
    return max(model.tensor(entry.subgraph, index).scales, default=0.0)


def _upstream_difference(
    name: str, expected: np.ndarray, actual: np.ndarray, entry: ListedCase, model: Flatbuffer
) -> str | None:
    """Upstream's tolerances. Unlike there, plain integers are exact, and NaN and infinities must match."""
    dtype = dtype_name(actual)
    if expected.shape != actual.shape:
        return structure_difference(expected, actual)
    allowed: np.ndarray | float = 0.0
    if is_inexact(dtype):
        magnitude = finite_magnitude(expected)
        allowed = np.maximum(1e-4, 0.01 * magnitude)
        if "fully_quantize=True" in entry.label:
            allowed = np.where(magnitude < 0.2, 0.1, 0.2 * magnitude)
        if form := entry.checks.quantize:  # We generated it. Near zero, 0.1 may be less than one step of a sound model.
            span = max(float(magnitude.max(initial=0)), _output_step(name, model) * _LEVELS.get(form, 0))
            allowed = np.maximum(allowed, _quantized_tolerance(name, form, span, model))
    elif dtype in ("int8", "uint8") and next(iter(model.signatures().values())).outputs[name].quantization:
        allowed = _UPSTREAM_STEPS
    elif dtype.startswith(("int", "uint")):  # Upstream writes an integer by way of a float64.
        allowed = np.floor(finite_magnitude(expected) * 2.0**-53)
    wrong = absolute_error(expected, actual.astype(expected.dtype)) > allowed
    if not wrong.any():
        return None
    at = tuple(int(index) for index in np.unravel_index(wrong.argmax(), expected.shape))
    counts = f"{wrong.sum():,} of {wrong.size:,} values"
    return f"differs in {counts} by upstream's rule; at {list(at)} expected {expected[at]}, got {actual[at]}"
