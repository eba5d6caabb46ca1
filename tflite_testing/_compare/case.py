"""The verdict on a single call, as an op test needs it. The rules are those of model tests."""

from dataclasses import dataclass

import numpy as np

from tflite_testing._base.calls import Call
from tflite_testing._base.results import OutputResult
from tflite_testing._base.tensors import Tensors, dtype_name, is_inexact
from tflite_testing._compare.closeness import Closeness, Tolerance, user_tolerance
from tflite_testing._compare.evidence import worst_values
from tflite_testing._compare.exactness import Exactness
from tflite_testing._compare.noise import SignalToNoise
from tflite_testing._compare.profile import Profile
from tflite_testing._compare.rule import Rule
from tflite_testing._compare.values import finite_magnitude, relative_tolerance, structure_difference
from tflite_testing._model.numerics import Numerics

# Kernels that approximate a function are exact to about one unit in the last place of 1, also where it crosses zero.
_ELEMENTWISE_FLOOR = 2e-3


@dataclass(frozen=True)
class CaseRule:
    """By default floats are held to the output's scale, and all else is exact.

    `elementwise` holds each float to its own magnitude. `min_sqnr_db` judges floats as quantized.
    `rtol` and `atol` replace the rule for floats.
    """

    elementwise: bool = False
    min_sqnr_db: float | None = None
    rtol: float | None = None
    atol: float | None = None


def judge_case(expected: Tensors, actual: Tensors, rule: CaseRule) -> list[str]:
    """One line for each output that differs; none if the case holds."""
    if expected.keys() != actual.keys():
        return [f"the outputs are {sorted(actual)}, and the reference has {sorted(expected)}"]
    differences = ((name, _difference(expected[name], actual[name], rule)) for name in expected)
    return [f"output {name} {difference}" for name, difference in differences if difference]


def _difference(expected: np.ndarray, actual: np.ndarray, case_rule: CaseRule) -> str | None:
    malformed = structure_difference(expected, actual)
    if malformed or np.array_equal(expected, actual):
        return malformed
    call, rule = Call(), _rule(dtype_name(expected), case_rule)
    rule.add(call, expected, actual)
    result = rule.conclude(OutputResult("", "", ""))
    if result.verdict == "match":
        return None
    worst = worst_values(expected, actual, rule.tolerance(call, expected))[0]
    return f"{result.summary}; at {list(worst.index)} expected {worst.expected}, got {worst.actual}"


def _rule(dtype: str, rule: CaseRule) -> Rule:
    if not is_inexact(dtype):
        return Exactness(None, None)
    if rule.rtol is not None or rule.atol is not None:
        return Closeness("tolerance", user_tolerance(rule.rtol or 0.0, rule.atol or 0.0), None)
    # With no samples behind it, a profile takes its scale from the call in hand.
    profile = Profile(dtype)
    if rule.min_sqnr_db is not None:
        return SignalToNoise(profile, Numerics(), rule.min_sqnr_db)
    return Closeness("float", _own_magnitude(dtype) if rule.elementwise else profile.tolerance, None)


def _own_magnitude(dtype: str) -> Tolerance:
    def tolerance(_: Call, expected: np.ndarray) -> np.ndarray:
        magnitude = finite_magnitude(expected)
        return relative_tolerance(dtype) * np.maximum(magnitude, _ELEMENTWISE_FLOOR * min(float(magnitude.max()), 1.0))

    return tolerance
