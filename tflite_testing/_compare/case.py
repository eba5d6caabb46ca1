"""The verdict on a single call, as an op test needs it. The rules are those of model tests."""

import numpy as np

from tflite_testing._compare.closeness import Closeness
from tflite_testing._compare.evidence import worst_values
from tflite_testing._compare.judge import choose_rule
from tflite_testing._compare.profile import Profile
from tflite_testing._compare.thresholds import SMALLEST_SHARE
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
