"""The rules that a case must pass: its outputs match, and its model holds the ops that the case is about.

TensorFlow's own archives get its tolerances. Unlike there, plain integers are exact, and NaN and inf must match.

Compares one call of an op test: by the rules of model tests, or if its outputs are random, by distribution.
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
    FEWEST_RANDOM_VALUES,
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


def case_difference(
    expected: np.ndarray,
    actual: np.ndarray,
    limits: Limits | None = None,
    precision: str | None = None,
    elementwise: bool = False,
) -> str | None:
    """How an output differs, if it does. Floats are held to its scale or, `elementwise`, each to its own magnitude."""
    malformed = structure_difference(expected, actual)
    if malformed or np.array_equal(expected, actual):
        return malformed
    # With no samples behind it, a profile takes its scale from the call in hand.
    call, profile = Call(), Profile(dtype_name(expected))
    rule = choose_rule(profile, Numerics(precision), limits if limits and is_inexact(profile.dtype) else Limits())
    if elementwise and rule.name == "float":
        rule = Closeness("float", _own_magnitude, None)
    rule.add(call, expected, actual)
    result = rule.conclude(OutputResult("", "", ""))
    if result.verdict == "match":
        return None
    worst = worst_values(expected, actual, rule.tolerance(call, expected))[0]
    return f"{describe(result.summary)}; at {list(worst.index)} expected {worst.expected}, got {worst.actual}"


def _own_magnitude(_: Call, expected: np.ndarray) -> np.ndarray:
    magnitude = finite_magnitude(expected)
    floor = SMALLEST_SHARE * min(float(magnitude.max()), 1.0)
    return relative_tolerance(dtype_name(expected)) * np.maximum(magnitude, floor)


def distribution_difference(expected: np.ndarray, actual: np.ndarray, by_row: bool) -> str | None:
    """The two-sample test of Kolmogorov and Smirnov, and a test that neighbours are independent."""
    count = expected.shape[-1] if by_row and expected.ndim else expected.size
    if count < FEWEST_RANDOM_VALUES:
        return f"has {count} values in a sample, and a distribution needs {FEWEST_RANDOM_VALUES}"
    if not np.isfinite(actual.astype(np.float64)).all():
        return "holds NaN or inf"
    limit = math.sqrt(math.log(2 * FALSE_ALARM_ODDS) / count)
    rows = (array.astype(np.float64).reshape(-1, count) for array in (expected, actual))
    for row, (theirs, ours) in enumerate(zip(*rows, strict=True)):
        where = f"in row {row} " if by_row else ""
        points = np.concatenate([theirs, ours])
        below = [np.searchsorted(np.sort(sample), points, "right") / count for sample in (theirs, ours)]
        if (gap := float(np.abs(below[0] - below[1]).max())) > limit:
            return (
                f"{where}has another distribution, {gap:.3f} from TensorFlow's against a limit of {limit:.3f}: "
                f"{ours.mean():.3g} ± {ours.std():.3g}, not {theirs.mean():.3g} ± {theirs.std():.3g}"
            )
        if abs(_neighbour_correlation(ours) - _neighbour_correlation(theirs)) > 2 * limit:  # At the same odds.
            return f"{where}is not independent: neighbours have a correlation of {_neighbour_correlation(ours):.2f}"
    return None


def _neighbour_correlation(sample: np.ndarray) -> float:
    centred = sample - sample.mean()
    return float(centred[1:] @ centred[:-1] / (centred @ centred)) if centred.any() else 0.0


_LEVELS = {"int8": 255, "int16x8": 65535}

_EDGE_TPU_STEPS = 4

_STEPS = {"int8": 4, "int16": 4 * 255}
_LAST_DECIMAL = 1e-9

_ACTIVATION_TYPES = {"int8": "int8", "int16x8": "int16"}
_WEIGHT_TYPES = {"dynamic": ("int8", "int4"), "float16": ("float16",)}
_BOUNDARY_OPS = {"QUANTIZE", "DEQUANTIZE"}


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


def holds_real_values(spec: TensorSpec) -> bool:
    """Whether an archive states the real values of that output. Of uint8 it states the codes."""
    return spec.quantization is not None and spec.dtype in _STEPS


def within_last_decimal(inputs: Tensors) -> list[Tensors]:
    """The lowest and the highest inputs that upstream would have written as these. Zeros are exact."""

    def moved(values: np.ndarray, by: float) -> np.ndarray:
        return np.asarray(values + by * (values != 0), values.dtype) if values.dtype.kind == "f" else values

    return [{name: moved(inputs[name], side * _LAST_DECIMAL) for name in inputs} for side in (-0.5, 0.5)]


def wrong_values(
    expected: np.ndarray, stored: np.ndarray, spec: TensorSpec, label: str, at_least: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Which of the model's values are wrong, and all of them in the terms of `expected`."""
    dtype, actual = dtype_name(stored), stored
    allowed: np.ndarray | float = 0.0
    if spec.quantization and holds_real_values(spec):
        actual, allowed = dequantize(stored, spec.quantization), _STEPS[dtype] * spec.quantization.scale
    elif is_inexact(dtype) or spec.quantization:
        magnitude = finite_magnitude(expected)
        allowed = np.maximum(1e-4, 0.01 * magnitude)
        if "fully_quantize=True" in label:
            allowed = np.where(magnitude < 0.2, 0.1, 0.2 * magnitude)
    elif dtype.startswith(("int", "uint")):  # Upstream writes an integer by way of a float64.
        allowed = np.floor(finite_magnitude(expected) * 2.0**-53)
    return absolute_error(expected, actual.astype(expected.dtype)) > np.maximum(allowed, at_least), actual


def ops_with_dtypes(model: Flatbuffer) -> Iterator[tuple[Op, list[str]]]:
    """Each op, with the types of its inputs and then its outputs."""
    for op in model.all_ops():
        yield op, [tensor.dtype for tensor in model.tensors_of(op, (*op.inputs, *op.outputs))]


def kernel_faults(model: Flatbuffer, checks: Checks) -> list[str]:
    if checks.kernels is None:
        return []
    present = {op.code.name for op in model.all_ops()}
    faults = [f"it has no {kernel}" for kernel in checks.kernels if present.isdisjoint(_spellings(kernel, checks))]
    faults += [f"it still has {kernel}" for kernel in checks.absent if present & _spellings(kernel, checks)]
    if not checks.kernels and present - (_BOUNDARY_OPS if checks.quantize else set()):
        faults.append("it was to be folded")
    if checks.quantize and checks.kernels and not faults:
        faults = _unquantized(model, checks)
    return [f"The model has {', '.join(sorted(present)) or 'no op'}: {'; '.join(faults)}."] if faults else []


def _spellings(kernel: str, checks: Checks) -> set[str]:
    names = set(kernel.split("|"))
    return names | {f"Flex{name}" for name in names if name in checks.custom_ops}


def _unquantized(model: Flatbuffer, checks: Checks) -> list[str]:
    ops = list(ops_with_dtypes(model))
    if narrow := _WEIGHT_TYPES.get(str(checks.quantize)):
        has_narrow_weights = any(dtype in narrow for _, dtypes in ops for dtype in dtypes)
        return [] if has_narrow_weights else [f"no weights are {' or '.join(narrow)}"]
    dtype = _ACTIVATION_TYPES[str(checks.quantize)]
    quantized = {op.code.name for op, dtypes in ops if dtype in dtypes}
    return [
        f"its {kernel} has no {dtype} tensor"
        for kernel in checks.kernels or ()
        if quantized.isdisjoint(_spellings(kernel, checks))
    ]
