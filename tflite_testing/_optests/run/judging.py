"""The rules by which the outputs of one call are judged."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tflite_testing._compare.case import case_difference
from tflite_testing._compare.distribution import distribution_difference
from tflite_testing._compare.thresholds import CASE_SHARES, CASE_STEPS, COARSEST_STEP
from tflite_testing._compare.values import finite_magnitude, structure_difference
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Signature, dequantize, dtype_name, is_inexact
from tflite_testing._optests.archive.reader import ListedCase
from tflite_testing._optests.run.kernels import ops_with_dtypes
from tflite_testing._optests.run.upstream_rule import wrong_values
from tflite_testing._options.table import Limits
from tflite_testing._tflite.flatbuffer import Flatbuffer

_LEVELS = {"int8": 255, "int16x8": 65535}

_EDGE_TPU_STEPS = 4


def judge_output(
    name: str,
    expected: np.ndarray,
    actual: np.ndarray,
    entry: ListedCase,
    model: Flatbuffer,
    precision: str | None = None,
    twins: Sequence[np.ndarray] = (),
) -> str | None:
    """What is wrong with one output, if anything is. `precision` is the device's.

    `twins` are the output for other inputs that the archive's text may stand for. Where they differ, it is not judged.
    """
    checks = entry.checks
    if checks.rule == "upstream":
        return _upstream_difference(name, expected, actual, entry, model, twins)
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
    name: str,
    expected: np.ndarray,
    actual: np.ndarray,
    entry: ListedCase,
    model: Flatbuffer,
    twins: Sequence[np.ndarray],
) -> str | None:
    if expected.shape != actual.shape:
        return structure_difference(expected, actual)
    spec, at_least = main_signature(model.signatures()).outputs[name], 0.0
    if form := entry.checks.quantize:  # We generated it. Near zero, 0.1 may be less than one step of a sound model.
        if is_inexact(dtype_name(actual)):
            span = max(
                float(finite_magnitude(expected).max(initial=0)), _output_step(name, model) * _LEVELS.get(form, 0)
            )
            at_least = _quantized_tolerance(name, form, span, model)
        elif spec.quantization and spec.dtype == "uint8":  # An Edge TPU case is held to steps alone.
            spec, at_least = replace(spec, quantization=None), _EDGE_TPU_STEPS
    wrong, actual = wrong_values(expected, actual, spec, entry.label, at_least)
    for twin in (twin for twin in twins if twin.shape == actual.shape):
        wrong = wrong & ~wrong_values(actual, twin, spec, entry.label)[0]
    if not wrong.any():
        return None
    at = tuple(int(index) for index in np.unravel_index(wrong.argmax(), expected.shape))
    counts = f"{wrong.sum():,} of {wrong.size:,} values"
    return f"differs in {counts} by upstream's rule; at {list(at)} expected {expected[at]}, got {actual[at]}"


def main_signature(signatures: Mapping[str, Signature]) -> Signature:
    return signatures.get(DEFAULT_SIGNATURE) or next(iter(signatures.values()))
