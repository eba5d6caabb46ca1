"""Compares one call of an op test: by the rules of model tests, or if its outputs are random, by distribution."""

import math

import numpy as np

from tflite_testing._compare.closeness import Closeness
from tflite_testing._compare.evidence import worst_values
from tflite_testing._compare.judge import choose_rule
from tflite_testing._compare.profile import Profile
from tflite_testing._compare.thresholds import FALSE_ALARM_ODDS, FEWEST_RANDOM_VALUES, SMALLEST_SHARE
from tflite_testing._compare.values import finite_magnitude, relative_tolerance, structure_difference
from tflite_testing._core.calls import Call
from tflite_testing._core.results import OutputResult
from tflite_testing._core.tensors import dtype_name, is_inexact
from tflite_testing._options.table import Limits
from tflite_testing._report.wording import describe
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
