"""The verdict on one output: picks its rule, checks shape and dtype first, and keeps the worst call as evidence.

Limits what the reference's numerical sensitivity may excuse: a chaotic reference would excuse any model.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tflite_testing._compare import evidence
from tflite_testing._compare.profile import Movement, Profile
from tflite_testing._compare.rules import Closeness, Exactness, IndexAgreement, Rule, TopK, user_tolerance
from tflite_testing._compare.sqnr import SignalToNoise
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
    structure_difference,
)
from tflite_testing._core.calls import ALL_ZERO, Call
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import Evidence, OutputResult
from tflite_testing._core.tensors import is_inexact, is_integer
from tflite_testing._options.table import Limits
from tflite_testing._tflite.numerics import Numerics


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


@dataclass(frozen=True)
class Criteria:
    """What one output is judged by. An ignored one has no profile."""

    blank: OutputResult
    numerics: Numerics
    limits: Limits
    profile: Profile | None
    audited: bool = False

    @property
    def unchecked(self) -> bool:
        """Whether agreement with the reference shows nothing: it is empty, or the samples never move it."""
        if (profile := self.profile) is None:
            return True
        constant = profile.samples > 1 and not profile.varies
        return (constant or not profile.has_values) and not self.limits.allow_constant_outputs


def choose_rule(profile: Profile, numerics: Numerics, limits: Limits) -> Rule:
    inexact, fraction = is_inexact(profile.dtype), limits.max_mismatch_fraction
    numeric = inexact or is_integer(profile.dtype)
    quantized = numerics.quantization is not None and (inexact or numerics.from_floats is not None)
    if limits.top_k is not None:
        floor = limits.min_sqnr_db or FLOORS_DB.get(numerics.quantization or "", 0)
        return TopK(limits.top_k, fraction, SignalToNoise(profile, numerics, floor) if quantized else None)
    by_signal = quantized and numeric and numerics.from_floats != "choice"
    if by_signal and limits.min_sqnr_db is not None:
        return SignalToNoise(profile, numerics, limits.min_sqnr_db)
    if (inexact and limits.rtol is not None) or (numeric and limits.atol is not None):
        return Closeness("tolerance", user_tolerance(limits.rtol or 0.0, limits.atol or 0.0), fraction)
    if by_signal and numerics.quantization is not None:
        return SignalToNoise(profile, numerics, FLOORS_DB[numerics.quantization], is_default=True)
    if quantized:
        return IndexAgreement(fraction)
    if inexact and numerics.from_floats is None:
        return Closeness("float", profile.tolerance, fraction)
    return Exactness(fraction)


@dataclass(frozen=True)
class WorstSample:
    """A call that shows an output at its worst."""

    badness: float
    call: Call
    expected: np.ndarray
    actual: np.ndarray
    places: np.ndarray | None = None  # Where it fails, if that is not everywhere.


NoiseCheck = Callable[[Call, np.ndarray, np.ndarray], np.ndarray]
"""Takes a call, the model's output and its wrong places. Gives those that the reference's own noise leaves wrong."""


class OutputComparator:
    def __init__(self, criteria: Criteria, noise: NoiseCheck | None = None) -> None:
        assert criteria.profile is not None
        self._criteria, self._profile = criteria, criteria.profile
        self._rule = choose_rule(self._profile, criteria.numerics, criteria.limits)
        # A coarse rule would pass an output that never moves, if the reference moves little.
        self._movement = (
            Movement() if criteria.numerics.quantization and not isinstance(self._rule, Closeness) else None
        )
        self._noise = noise if criteria.limits.max_mismatch_fraction is None else None
        self._tolerated = ToleratedErrors(self._profile)
        self._samples = 0
        self.inconclusive: Fact | None = None  # Why the output was not compared. `conclude` sets it.
        self._unexplained: Call | None = None  # The first call that noise did not excuse.
        self._malformed: WorstSample | None = None
        self._worst: dict[bool, WorstSample] = {}  # On fresh interpreters, and on repeated calls.
        self._power_by_step: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))
        self._by_sample = evidence.SampleErrors()

    def add(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> None:
        if structure_difference(expected, actual):
            self._malformed = self._malformed or WorstSample(np.inf, call, expected, actual)
            return
        if not expected.size or (self._criteria.numerics.random and not call.fresh):
            return
        if call.kind == ALL_ZERO and is_inexact(self._profile.dtype):
            actual = np.where(np.isfinite(expected), actual, expected)  # No finite answer, so nothing to hold it to.
        self._samples += call.ordinary and not call.again
        actual = self._without_noise(call, expected, actual)
        badness = self._rule.add(call, expected, actual)
        if self._rule.name == "exact" and self._unexplained not in (None, call):
            badness = min(badness, 1.5)  # Its flips may be noise, and the unexplained call's are not.
        if call.fresh not in self._worst or badness > self._worst[call.fresh].badness:
            self._worst[call.fresh] = WorstSample(badness, call, expected, actual)
        if call.ordinary and self._profile.dtype != "string":
            if self._movement is not None:
                self._movement.add(as_float(actual))
            if not call.again:
                signal = power(finite_magnitude(expected) * self._profile.informative(expected))
                noise = power(absolute_error(as_float(expected), as_float(actual)))
                self._by_sample.add(call.sample, signal, noise, expected.size)
                if call.step is not None:
                    self._power_by_step[call.step] += (signal, noise)

    def _without_noise(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
        # Hard inputs lie on boundaries on purpose.
        wrong = self._rule.wrong(call, expected, actual) if self._noise and call.ordinary else None
        if wrong is None or not wrong.any() or not self._noise:
            return actual
        left = self._noise(call, actual, wrong)
        if left.any():  # The output fails, so measuring more would only cost time.
            self._noise, self._unexplained = None, call
            if self._rule.name != "exact":
                return actual
        self._tolerated.add(call, expected, actual, wrong & ~left)
        return np.where((wrong & ~left).reshape(actual.shape), expected, actual)

    @property
    def worst_sample(self) -> WorstSample | None:
        """A fresh call if one fails by itself, since that is the simpler case to study."""
        fresh = self._worst.get(True)
        if self._malformed or (fresh and fresh.badness > 1):
            return self._malformed or fresh
        return max(self._worst.values(), key=lambda worst_sample: worst_sample.badness, default=None)

    def conclude(self) -> OutputResult:
        worst_sample = self.worst_sample
        found = Evidence(worst_sample.call.describe() if worst_sample else None)
        result = replace(self._criteria.blank, rule=self._rule.name, evidence=found)
        if self._malformed is not None:
            return result.judged(False, structure_difference(self._malformed.expected, self._malformed.actual) or "")
        if worst_sample is None:
            result = result.judged(True, Fact("always_empty"))
        else:
            tolerance = self._rule.tolerance(worst_sample.call, worst_sample.expected)
            steps = (powers for _, powers in sorted(self._power_by_step.items()))
            result = self._rule.conclude(result)
            worst_sample = self._worst[worst_sample.call.fresh] = replace(
                worst_sample, places=self._rule.places(worst_sample.expected)
            )
            found = replace(
                found,
                worst_values=evidence.worst_values(
                    worst_sample.expected, worst_sample.actual, tolerance, worst_sample.places
                ),
                error_by_sample=self._by_sample.in_order(),
                worst_samples=self._by_sample.worst(),
                histogram=evidence.histogram(worst_sample.expected, worst_sample.actual),
                error_by_step=tuple(float(np.sqrt(noise / signal) if signal else noise > 0) for signal, noise in steps),
            )
            result = replace(result, evidence=found)
        if result.verdict == "mismatch":
            return result
        if count := self._tolerated.count:
            self.inconclusive = self._tolerated.too_many(self._samples)
            if self.inconclusive:
                return replace(result, verdict="unchecked", summary=self.inconclusive, excused_values=count)
            summary = Fact("with_tolerated_values", figures=result.summary, count=count)
            result = replace(result, summary=summary, excused_values=count)
        if self._stuck(result):
            return result.judged(False, Fact("stuck", figures=result.summary))
        return replace(result, verdict="unchecked") if self._criteria.unchecked else result

    def _stuck(self, result: OutputResult) -> bool:
        # One near tie is no variation that a quantized index need follow, and nor is one within a step.
        near_tie = result.agreement is not None and result.differing_values == 1
        if self._movement is None or near_tie or (result.unmeasured and self._criteria.audited):
            return False
        return self._movement.measured and not self._movement.any and self._profile.moves_in_place
