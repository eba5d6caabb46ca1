"""The rule for integers, bools and strings in a float model: equal, but for rare flips that round-off explains."""

import functools
from collections import Counter

import numpy as np

from tflite_testing._base.calls import Call
from tflite_testing._base.results import OutputResult
from tflite_testing._compare.closeness import Tolerance
from tflite_testing._compare.rule import Rule
from tflite_testing._compare.values import absolute_error

_LARGE_OUTPUT = 4096
# Sound models flip about one value in 100,000.
_FLIP_FRACTION = 1e-4
_FLIP_FRACTION_IN_ONE_CALL = 1e-3
# Round-off does not return to one place in this many samples. With fewer samples, a flip cannot be told from a fault.
_REPEATS = 3


class Exactness(Rule):
    name = "exact"

    def __init__(
        self, from_floats: str | None, max_mismatch_fraction: float | None, tolerance: Tolerance | None = None
    ) -> None:
        """Whole numbers that are stored as floats come with the float rule's `tolerance`."""
        self._tolerance = tolerance
        self._from_floats = from_floats
        self._allowed_fraction = max_mismatch_fraction
        self._compared = self._differing = self._samples = 0
        self._may_be_flips = from_floats is not None
        self._flips_by_place: Counter[tuple[int, ...]] = Counter()

    def add(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> float:
        wrong = np.atleast_1d(expected != actual)
        if self._tolerance is not None:
            error = absolute_error(expected, actual)
            wrong = error > self._tolerance(call, expected)
            if np.isinf(error.max()):
                self._may_be_flips, self._allowed_fraction = False, None
        count = int(np.count_nonzero(wrong))
        self._compared += wrong.size
        self._differing += count
        self._samples += not call.again
        if count and self._may_be_flips:
            self._may_be_flips = wrong.size >= _LARGE_OUTPUT and count <= _FLIP_FRACTION_IN_ONE_CALL * wrong.size
            if self._from_floats == "rounding" and absolute_error(expected[wrong], actual[wrong]).max() > 1:
                self._may_be_flips = False
            if self._may_be_flips and not call.again:
                self._flips_by_place.update(_places(wrong))
        return 1.0 + count if count else 0.0

    def conclude(self, blank: OutputResult) -> OutputResult:
        judged = functools.partial(blank.judged, compared_values=self._compared, differing_values=self._differing)
        counts = f"{self._differing:,} of {self._compared:,} values"
        if not self._differing:
            return judged(True, "equal in every value")
        if self._allowed_fraction is not None:
            holds = self._differing <= self._allowed_fraction * self._compared
            side = "within" if holds else "beyond"
            return judged(holds, f"{counts} differ, {side} max_mismatch_fraction {self._allowed_fraction:g}")
        if not self._may_be_flips or self._samples < _REPEATS or self._differing > _FLIP_FRACTION * self._compared:
            return judged(False, f"differs in {counts}, and must be exact")
        place, repeats = max(self._flips_by_place.items(), key=lambda item: item[::-1], default=((), 0))
        if repeats >= max(_REPEATS, self._samples / 100):
            where = f"place {list(place)} is wrong in {repeats} of {self._samples} samples"
            return judged(False, f"differs in {counts}; {where}")
        return judged(True, f"{counts} flipped at scattered places, as round-off makes them")


def _places(wrong: np.ndarray) -> set[tuple[int, ...]]:
    """Each wrong index, counted from the start and from the end: an edge stays an edge when the shape changes."""
    indices = np.argwhere(wrong)
    return {tuple(index) for counted in (indices, indices - wrong.shape) for index in counted.tolist()}
