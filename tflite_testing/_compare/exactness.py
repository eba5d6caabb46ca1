"""The rule for integers, bools and strings in a float model, and for whole numbers that are stored as floats."""

import functools

import numpy as np

from tflite_testing._compare.rule import Rule
from tflite_testing._compare.values import absolute_error
from tflite_testing._core.calls import Call
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import OutputResult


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
