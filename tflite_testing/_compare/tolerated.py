"""Limits what the reference's numerical sensitivity may excuse: a chaotic reference would excuse any model."""

import statistics

import numpy as np

from tflite_testing._compare.profile import Profile
from tflite_testing._compare.thresholds import (
    DROWNED_DB,
    DROWNED_SAMPLES,
    DROWNED_VALUES,
    FLOORS_DB,
    NEGLIGIBLE_DB,
    SAME_ELEMENTS,
)
from tflite_testing._compare.values import (
    absolute_error,
    as_float,
    decibels,
    finite_magnitude,
    largest,
    power,
    relative_tolerance,
)
from tflite_testing._core.calls import Call
from tflite_testing._core.findings import Fact


class ToleratedErrors:
    """The errors of one output that were put down to the reference's noise."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self.count = self._affected = 0
        self._lost: dict[Call, float] = {}  # The SQNR of each lost sample's tolerated values.
        self._totals = np.zeros(4)  # Of the affected samples: tolerated values, all values, noise and signal.
        self._latest: tuple[Call, np.ndarray, float] | None = None  # The last sample with drowned values.

    def add(self, call: Call, expected: np.ndarray, actual: np.ndarray, tolerated: np.ndarray) -> None:
        count = int(np.count_nonzero(tolerated))
        self.count += count
        if not count or call.again:
            return
        signal, error, values = self._magnitudes(expected, actual)
        tolerated = tolerated.reshape(error.shape)
        noise = power(error[tolerated])
        self._affected += 1
        self._totals += (count, values, noise, power(signal))
        db = decibels(power(signal[tolerated]), noise)
        if db >= DROWNED_DB or decibels(power(signal), noise) >= NEGLIGIBLE_DB:
            return
        if count > DROWNED_VALUES * values:
            self._lost[call] = db
        if self._latest and self._latest[1].shape == tolerated.shape:
            earlier, elements, earlier_db = self._latest
            if np.count_nonzero(elements & tolerated) >= SAME_ELEMENTS * count:
                self._lost |= {earlier: earlier_db, call: db}
        self._latest = call, tolerated, db

    def too_many(self, samples: int) -> Fact | None:
        """Returns the reason why the output counts as not compared in that many samples, if it does."""
        count, values, noise, signal = self._totals
        if len(self._lost) > DROWNED_SAMPLES * samples:
            lost, db = len(self._lost), statistics.median(self._lost.values())
        # A classifier's confident samples hide the error one by one, and the others show it in the sum.
        elif self._affected > DROWNED_SAMPLES * samples and count > DROWNED_VALUES * values:
            lost, db = self._affected, decibels(signal, noise)
        else:
            return None
        if db >= FLOORS_DB["float16"]:
            return None
        return Fact("drowned_in_noise", lost=lost, samples=samples, db=db)

    def _magnitudes(self, expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """Returns each element's signal and error, and how many elements carry the signal."""
        if self._profile.dtype == "string":
            differs = np.atleast_1d(expected != actual).astype(float)
            return np.ones_like(differs), differs, differs.size
        expected, actual = as_float(expected), as_float(actual)
        informative = self._profile.informative(expected)
        magnitude = finite_magnitude(expected) * informative
        variation = finite_magnitude(expected - self._profile.offset(expected.shape)) * informative
        # Zeros do not count, or a one-hot output could be wrong in every sample.
        values = int(np.count_nonzero(magnitude > relative_tolerance(self._profile.dtype) * largest(magnitude)))
        # An offset is no signal, and nor is a mean that one outlier has set.
        return min(magnitude, variation, key=power), absolute_error(expected, actual), values
