"""Checks that a case's outputs match, and that its model contains the ops that the case is meant to test.

Outputs are compared as in model tests, or by distribution if they are random. TensorFlow's own archives get
TensorFlow's tolerances, except that integers that are not quantized must be exact, and NaN and inf must match.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tflite_testing._compare.comparator import choose_rule
from tflite_testing._compare.evidence import worst_values
from tflite_testing._compare.profile import Profile
from tflite_testing._compare.rules import Closeness
from tflite_testing._compare.thresholds import (
    CASE_SHARES,
    CASE_STEPS,
    COARSEST_STEP,
    FALSE_ALARM_ODDS,
    MIN_RANDOM_VALUES,
    SMALLEST_SHARE,
)
from tflite_testing._compare.values import absolute_error, finite_magnitude, relative_tolerance, structure_difference
from tflite_testing._core.calls import Call
from tflite_testing._core.results import OutputResult
from tflite_testing._core.tensors import (
    DEFAULT_SIGNATURE,
    Signature,
    Tensors,
    TensorSpec,
    dequantize,
    dtype_name,
    is_inexact,
)
from tflite_testing._optests.archive.cases import Checks
from tflite_testing._optests.archive.zip_file import ListedCase
from tflite_testing._options.table import Limits
from tflite_testing._report.wording import describe
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.numerics import Numerics

_QUANTIZATION_STEPS = {"int8": 255, "int16x8": 65535}  # From the lowest quantized value to the highest.
_EDGE_TPU_STEPS = 4
_UPSTREAM_ALLOWED_STEPS = {"int8": 4, "int16": 4 * 255}
_LAST_DECIMAL = 1e-9  # Upstream writes values with nine decimals.

_ACTIVATION_TYPES = {"int8": "int8", "int16x8": "int16"}
_WEIGHT_TYPES = {"dynamic": ("int8", "int4"), "float16": ("float16",)}
_BOUNDARY_OPS = {"QUANTIZE", "DEQUANTIZE"}


def case_difference(
    expected: np.ndarray,
    actual: np.ndarray,
    limits: Limits | None = None,
    precision: str | None = None,
    elementwise: bool = False,
) -> str | None:
    """Returns a description of how `actual` differs from `expected`, or None if they match.

    The tolerance for floats is relative to the whole output's scale, or with `elementwise` to each element's magnitude.
    """
    malformed = structure_difference(expected, actual)
    if malformed or np.array_equal(expected, actual):
        return malformed
    # A profile without samples takes its scale from the call that is being compared.
    call, profile = Call(), Profile(dtype_name(expected))
    rule = choose_rule(profile, Numerics(precision), limits if limits and is_inexact(profile.dtype) else Limits())
    if elementwise and rule.name == "float":
        rule = Closeness("float", _elementwise_tolerance, None)
    rule.add(call, expected, actual)
    result = rule.conclude(OutputResult("", "", ""))
    if result.verdict == "match":
        return None
    worst = worst_values(expected, actual, rule.tolerance(call, expected))[0]
    return f"{describe(result.summary)}. At {list(worst.index)} expected {worst.expected}, got {worst.actual}"


def _elementwise_tolerance(_: Call, expected: np.ndarray) -> np.ndarray:
    magnitude = finite_magnitude(expected)
    minimum = SMALLEST_SHARE * min(float(magnitude.max()), 1.0)
    return relative_tolerance(dtype_name(expected)) * np.maximum(magnitude, minimum)


def distribution_difference(expected: np.ndarray, actual: np.ndarray, by_row: bool) -> str | None:
    """Returns how the distribution of `actual` differs from that of `expected`, or None if they match.

    It applies a two-sample Kolmogorov-Smirnov test, and checks that adjacent values are independent.
    """
    count = expected.shape[-1] if by_row and expected.ndim else expected.size
    if count < MIN_RANDOM_VALUES:
        return f"has {count} values per sample, but comparing distributions needs {MIN_RANDOM_VALUES}"
    if not np.isfinite(actual.astype(np.float64)).all():
        return "contains NaN or inf"
    limit = math.sqrt(math.log(2 * FALSE_ALARM_ODDS) / count)
    rows = (array.astype(np.float64).reshape(-1, count) for array in (expected, actual))
    for row, (reference, observed) in enumerate(zip(*rows, strict=True)):
        where = f"in row {row} " if by_row else ""
        points = np.concatenate([reference, observed])
        below = [np.searchsorted(np.sort(sample), points, "right") / count for sample in (reference, observed)]
        if (gap := float(np.abs(below[0] - below[1]).max())) > limit:
            return (
                f"{where}is not distributed like TensorFlow's: the Kolmogorov-Smirnov distance is {gap:.3f} "
                f"(limit: {limit:.3f}), and mean ± standard deviation is "
                f"{observed.mean():.3g} ± {observed.std():.3g}, not {reference.mean():.3g} ± {reference.std():.3g}"
            )
        correlation = _neighbour_correlation(observed)
        if abs(correlation - _neighbour_correlation(reference)) > 2 * limit:  # At the same odds of a false alarm.
            return f"{where}is not independent: adjacent values have a correlation of {correlation:.2f}"
    return None


def _neighbour_correlation(sample: np.ndarray) -> float:
    centred = sample - sample.mean()
    return float(centred[1:] @ centred[:-1] / (centred @ centred)) if centred.any() else 0.0


def output_difference(
    name: str,
    expected: np.ndarray,
    actual: np.ndarray,
    entry: ListedCase,
    model: Flatbuffer,
    precision: str | None = None,
    alternatives: Sequence[np.ndarray] = (),
) -> str | None:
    """Returns how one output of a case differs from its expected value under the case's rule, or None if it matches.

    `precision` is the device's. `alternatives` are the model's outputs for other inputs that the archive's rounded text
    could stand for. Elements in which those differ from `actual` are not compared.
    """
    checks = entry.checks
    if checks.rule == "upstream":
        return _upstream_difference(name, expected, actual, entry, model, alternatives)
    if difference := structure_difference(expected, actual):
        return difference
    if checks.rule.startswith("distribution"):
        return distribution_difference(expected, actual, by_row=checks.rule.endswith("row"))
    limits, rounding = None, 0.0
    quantization = model.signatures()[DEFAULT_SIGNATURE].outputs[name].quantization if checks.quantize else None
    if quantization:  # An Edge TPU case, whose expected values are quantized too.
        expected, actual = dequantize(expected, quantization), dequantize(actual, quantization)
        rounding = quantization.scale
    if checks.rule == "explicit":
        limits = Limits(rtol=checks.rtol, atol=checks.atol + rounding)
    elif checks.rule == "quantized":
        limits = Limits(atol=_quantized_tolerance(name, str(checks.quantize), checks.spans[name], model) + rounding)
    return case_difference(expected, actual, limits, precision, elementwise=checks.rule == "elementwise")


def _quantized_tolerance(name: str, form: str, span: float, model: Flatbuffer) -> float:
    has_8_bit_weights = form == "int16x8" and any("int8" in dtypes for _, dtypes in ops_with_dtypes(model))
    fraction = CASE_SHARES["8-bit weights" if has_8_bit_weights else form]
    return max(fraction * span, CASE_STEPS * min(_output_step(name, model), COARSEST_STEP * span))


def _output_step(name: str, model: Flatbuffer) -> float:
    """Returns the quantization scale of an output, looking through a final QUANTIZE or DEQUANTIZE. 0 for float."""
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
    alternatives: Sequence[np.ndarray],
) -> str | None:
    if expected.shape != actual.shape:
        return structure_difference(expected, actual)
    spec, min_tolerance = main_signature(model.signatures()).outputs[name], 0.0
    # Only our generator records the form. Near zero, upstream's 0.1 may be less than one step of a correct model.
    if form := entry.checks.quantize:
        if is_inexact(dtype_name(actual)):
            span = max(
                float(finite_magnitude(expected).max(initial=0)),
                _output_step(name, model) * _QUANTIZATION_STEPS.get(form, 0),
            )
            min_tolerance = _quantized_tolerance(name, form, span, model)
        elif spec.quantization and spec.dtype == "uint8":  # An Edge TPU case is compared in steps only.
            spec, min_tolerance = replace(spec, quantization=None), _EDGE_TPU_STEPS
    wrong, actual = _upstream_mismatches(expected, actual, spec, entry.label, min_tolerance)
    for alternative in alternatives:
        if alternative.shape == actual.shape:
            wrong = wrong & ~_upstream_mismatches(actual, alternative, spec, entry.label)[0]
    if not wrong.any():
        return None
    at = tuple(int(index) for index in np.unravel_index(wrong.argmax(), expected.shape))
    counts = f"{wrong.sum():,} of {wrong.size:,} values"
    return f"exceeds TensorFlow's tolerance in {counts}; at {list(at)} expected {expected[at]}, got {actual[at]}"


def main_signature(signatures: Mapping[str, Signature]) -> Signature:
    """Returns the signature serving_default, or else the first signature."""
    return signatures.get(DEFAULT_SIGNATURE) or next(iter(signatures.values()))


def is_stored_dequantized(spec: TensorSpec) -> bool:
    """Returns whether archives store this quantized tensor as real values: true for int8 and int16, but not uint8."""
    return spec.quantization is not None and spec.dtype in _UPSTREAM_ALLOWED_STEPS


def rounding_extremes(inputs: Tensors) -> list[Tensors]:
    """Returns the lowest and the highest inputs that round to `inputs` at nine decimals. Zeros are taken as exact."""

    def shifted(values: np.ndarray, by: float) -> np.ndarray:
        return np.asarray(values + by * (values != 0), values.dtype) if values.dtype.kind == "f" else values

    return [{name: shifted(inputs[name], side * _LAST_DECIMAL) for name in inputs} for side in (-0.5, 0.5)]


def _upstream_mismatches(
    expected: np.ndarray, stored: np.ndarray, spec: TensorSpec, label: str, min_tolerance: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a mask of the elements outside upstream's tolerance, and `stored` in the units of `expected`."""
    dtype, actual = dtype_name(stored), stored
    allowed: np.ndarray | float = 0.0
    if spec.quantization and is_stored_dequantized(spec):
        actual, allowed = (
            dequantize(stored, spec.quantization),
            _UPSTREAM_ALLOWED_STEPS[dtype] * spec.quantization.scale,
        )
    elif is_inexact(dtype) or spec.quantization:
        magnitude = finite_magnitude(expected)
        allowed = np.maximum(1e-4, 0.01 * magnitude)
        if "fully_quantize=True" in label:
            allowed = np.where(magnitude < 0.2, 0.1, 0.2 * magnitude)
    elif dtype.startswith(("int", "uint")):  # Upstream converts an integer to float64 before writing it.
        allowed = np.floor(finite_magnitude(expected) * 2.0**-53)
    return absolute_error(expected, actual.astype(expected.dtype)) > np.maximum(allowed, min_tolerance), actual


def ops_with_dtypes(model: Flatbuffer) -> Iterator[tuple[Op, list[str]]]:
    """Yields each op of the model, with the types of its inputs followed by those of its outputs."""
    for op in model.all_ops():
        yield op, [tensor.dtype for tensor in model.tensors_of(op, (*op.inputs, *op.outputs))]


def kernel_problems(model: Flatbuffer, checks: Checks) -> list[str]:
    """Returns a message, in a list, if the model's ops or their quantization are not as `checks` requires."""
    if checks.kernels is None:
        return []
    present = {op.code.name for op in model.all_ops()}
    problems = [
        f"it has no {kernel}" for kernel in checks.kernels if present.isdisjoint(_accepted_names(kernel, checks))
    ]
    problems += [f"it still has {kernel}" for kernel in checks.absent if present & _accepted_names(kernel, checks)]
    if not checks.kernels and present - (_BOUNDARY_OPS if checks.quantize else set()):
        problems.append("its ops should have been constant-folded")
    if checks.quantize and checks.kernels and not problems:
        problems = _quantization_problems(model, checks)
    return [f"The model has {', '.join(sorted(present)) or 'no op'}: {'; '.join(problems)}."] if problems else []


def _accepted_names(kernel: str, checks: Checks) -> set[str]:
    names = set(kernel.split("|"))
    return names | {f"Flex{name}" for name in names if name in checks.custom_ops}


def _quantization_problems(model: Flatbuffer, checks: Checks) -> list[str]:
    ops = list(ops_with_dtypes(model))
    if weight_types := _WEIGHT_TYPES.get(str(checks.quantize)):
        has_such_weights = any(dtype in weight_types for _, dtypes in ops for dtype in dtypes)
        return [] if has_such_weights else [f"no weights are {' or '.join(weight_types)}"]
    dtype = _ACTIVATION_TYPES[str(checks.quantize)]
    quantized = {op.code.name for op, dtypes in ops if dtype in dtypes}
    return [
        f"its {kernel} has no {dtype} tensor"
        for kernel in checks.kernels or ()
        if quantized.isdisjoint(_accepted_names(kernel, checks))
    ]
