"""The rules that judge each value: the default tolerance for floats, the user's rtol and atol, and equality."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tflite_testing._compare.rule import Rule
from tflite_testing._compare.values import absolute_error, finite_magnitude
from tflite_testing._core.calls import Call
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import OutputResult

Tolerance = Callable[[Call, np.ndarray], np.ndarray]


def user_tolerance(rtol: float, atol: float) -> Tolerance:
    return lambda _, expected: atol + rtol * finite_magnitude(expected).astype(np.float64)


def excess(error: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """Error over tolerance; an error of 0 is within any tolerance."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.where(error > 0, error / tolerance, 0)


def round_up(value: float) -> float:
    """The next number of two digits, to paste as a tolerance."""
    if not 0 < value < math.inf:
        return value
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{(math.floor(value / unit) + 1) * unit:.2g}")


class Closeness(Rule):
    def __init__(self, name: str, tolerance: Tolerance, max_mismatch_fraction: float | None) -> None:
        self.name = name
        self._tolerance = tolerance
        self._allowed_fraction = max_mismatch_fraction or 0.0
        self._compared = self._differing = 0
        self._largest_error = 0.0
        self._latest: tuple[np.ndarray, np.ndarray, tuple[np.ndarray, np.ndarray]] | None = None
        self._worst = (-1.0, 0.0, 0.0)  # Excess, error, tolerance.

    def tolerance(self, call: Call, expected: np.ndarray) -> np.ndarray:
        return self._tolerance(call, expected)

    def wrong(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> np.ndarray | None:
        # A tolerance that the user has set stays as it is.
        return np.greater(*self._measure(call, expected, actual)) if self.name == "float" else None

    def _measure(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The error and the tolerance. `add` mostly gets the arrays that `wrong` has just had."""
        if self._latest is None or self._latest[0] is not expected or self._latest[1] is not actual:
            self._latest = (expected, actual, (absolute_error(expected, actual), self._tolerance(call, expected)))
        return self._latest[2]

    def add(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> float:
        error, tolerance = self._measure(call, expected, actual)
        ratios = excess(error, tolerance)
        at = ratios.argmax()
        worst = float(ratios.flat[at])
        self._compared += error.size
        self._differing += int(np.count_nonzero(ratios > 1)) if worst > 1 else 0
        self._largest_error = max(self._largest_error, float(error.max()))
        self._worst = max(self._worst, (worst, float(error.flat[at]), float(tolerance.flat[at])))
        return worst

    def conclude(self, blank: OutputResult) -> OutputResult:
        (worst, error, tolerance), largest = self._worst, self._largest_error
        result = replace(blank, compared_values=self._compared, differing_values=self._differing)
        judged = functools.partial(result.judged, error=error, tolerance=tolerance, largest_error=largest)
        counts = Fact("share_of_values", differing=self._differing, compared=self._compared)
        if not self._differing:
            close = Fact("within_tolerance", error=error, share=worst, tolerance=tolerance)
            return judged(True, close if worst else Fact("equal"))
        if math.isinf(largest):
            return judged(False, Fact("differs_in_nonfinite_values", counts=counts))
        if self._differing <= (allowed := self._allowed_fraction) * self._compared:
            return judged(True, Fact("mismatch_fraction", counts=counts, allowed=allowed, holds=True))
        needed = round_up(largest)
        return judged(False, Fact("past_tolerance", counts=counts, error=error, tolerance=tolerance, needed=needed))


class Exactness(Rule):
    name = "exact"

    def __init__(self, max_mismatch_fraction: float | None) -> None:
        self._allowed_fraction = max_mismatch_fraction
        self._compared = self._differing = 0

    def wrong(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return absolute_error(expected, actual) > 0

    def add(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> float:
        error = absolute_error(expected, actual)
        if expected.dtype.kind == "f" and np.isinf(error.max()):
            self._allowed_fraction = None
        count = int(np.count_nonzero(error))
        self._compared += error.size
        self._differing += count
        return 1.0 + count if count else 0.0

    def conclude(self, blank: OutputResult) -> OutputResult:
        judged = functools.partial(blank.judged, compared_values=self._compared, differing_values=self._differing)
        counts = Fact("share_of_values", differing=self._differing, compared=self._compared)
        if not self._differing:
            return judged(True, Fact("equal"))
        if (allowed := self._allowed_fraction) is None:
            return judged(False, Fact("not_exact", counts=counts))
        holds = self._differing <= allowed * self._compared
        return judged(holds, Fact("mismatch_fraction", counts=counts, allowed=allowed, holds=holds))
