"""Reaches the verdict on one output: picks its rule, compares each call, and keeps the worst call as evidence.

Two correct implementations differ where a rounded value lies on a boundary, where a sort meets a near tie, and where a
difference cancels. So a failing value is tolerated if the reference's numerical sensitivity explains it. That has a
limit, since a chaotic reference would otherwise pass any model.
"""

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tflite_testing._compare import evidence
from tflite_testing._compare.profile import Profile, Variation
from tflite_testing._compare.rules import Closeness, Exactness, IndexAgreement, Rule, Tolerance, TopK, user_tolerance
from tflite_testing._compare.sqnr import SignalToNoise
from tflite_testing._compare.thresholds import (
    DEFAULT_MIN_SQNR_DB,
    MAX_LOST_SAMPLE_FRACTION,
    NEGLIGIBLE_DB,
    NOISE_DOMINATED_DB,
    NOISE_DOMINATED_FRACTION,
    SAME_ELEMENTS_FRACTION,
    SEARCHED_SLACK,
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
from tflite_testing._core.calls import ALL_ZERO, SEARCHED, Call
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import Evidence, OutputResult
from tflite_testing._core.tensors import is_inexact, is_integer
from tflite_testing._options.table import Limits
from tflite_testing._tflite.numerics import Numerics

SensitivityCheck = Callable[[Call, np.ndarray, np.ndarray], np.ndarray]
"""Given a call, the model's output and its failing elements, returns those that sensitivity does not explain."""


class ToleratedErrors:
    """Counts the errors in one output that the reference's sensitivity explains, and limits them.

    `thresholds.py` defines when values are noise-dominated and when a sample is lost.
    """

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self.count = self._affected = 0
        self._lost: dict[Call, float] = {}  # The SQNR of each lost sample's tolerated values.
        self._totals = np.zeros(4)  # Over the affected samples: tolerated values, all values, noise and signal.
        self._latest: tuple[Call, np.ndarray, float] | None = None  # The last noise-dominated sample.

    def add(self, call: Call, expected: np.ndarray, actual: np.ndarray, tolerated: np.ndarray) -> None:
        """Records one call, in which the boolean array `tolerated` marks the errors that sensitivity explains."""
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
        if db >= NOISE_DOMINATED_DB or decibels(power(signal), noise) >= NEGLIGIBLE_DB:
            return
        if count > NOISE_DOMINATED_FRACTION * values:
            self._lost[call] = db
        if self._latest and self._latest[1].shape == tolerated.shape:
            earlier, elements, earlier_db = self._latest
            if np.count_nonzero(elements & tolerated) >= SAME_ELEMENTS_FRACTION * count:
                self._lost |= {earlier: earlier_db, call: db}
        self._latest = call, tolerated, db

    def too_many(self, samples: int) -> Fact | None:
        """Returns why the output is inconclusive if too much of its `samples` was tolerated, or else None."""
        count, values, noise, signal = self._totals
        if len(self._lost) > MAX_LOST_SAMPLE_FRACTION * samples:
            lost, db = len(self._lost), statistics.median(self._lost.values())
        # A classifier's confident samples each hide the error, but the sum over all affected samples shows it.
        elif self._affected > MAX_LOST_SAMPLE_FRACTION * samples and count > NOISE_DOMINATED_FRACTION * values:
            lost, db = self._affected, decibels(signal, noise)
        else:
            return None
        if db >= DEFAULT_MIN_SQNR_DB["float16"]:
            return None
        return Fact("drowned_in_noise", lost=lost, samples=samples, db=db)

    def _magnitudes(self, expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """Returns each element's signal and error, and the number of elements that carry signal."""
        if self._profile.dtype == "string":
            differs = np.atleast_1d(expected != actual).astype(float)
            return np.ones_like(differs), differs, differs.size
        expected, actual = as_float(expected), as_float(actual)
        informative = self._profile.informative(expected)
        magnitude = finite_magnitude(expected) * informative
        variation = finite_magnitude(expected - self._profile.offset(expected.shape)) * informative
        # Zeros do not count, or a one-hot output could be wrong in every sample.
        values = int(np.count_nonzero(magnitude > relative_tolerance(self._profile.dtype) * largest(magnitude)))
        # The offset is not signal. But if one outlier has set the mean, subtracting it would inflate the signal.
        return min(magnitude, variation, key=power), absolute_error(expected, actual), values


@dataclass(frozen=True)
class Criteria:
    """Everything that decides how one output is compared.

    `blank` is the output's result, with only its name and type filled in. An ignored output has no `profile`. `audited`
    says whether the audit is on.
    """

    blank: OutputResult
    numerics: Numerics
    limits: Limits
    profile: Profile | None
    audited: bool = False

    @functools.cached_property
    def compares_searched(self) -> bool:
        """Whether the output is compared on searched samples. A quantized one is left to the audit's run in float."""
        if self.profile is None or self.numerics.quantization or self.numerics.random:
            return False
        return choose_rule(self.profile, self.numerics, self.limits).compares_searched

    @property
    def unchecked(self) -> bool:
        """Whether a match would prove nothing, because the output is ignored, or its reference is empty or constant."""
        if (profile := self.profile) is None:
            return True
        constant = (
            profile.samples > 1 and not profile.varies and not (profile.varies_on_searched and self.compares_searched)
        )
        return (constant or not profile.has_values) and not self.limits.allow_constant_outputs


def choose_rule(profile: Profile, numerics: Numerics, limits: Limits) -> Rule:
    """Returns the rule for an output, given its dtype, how the model computes it, and the user's limits.

    The user's limits come first: `top_k`, then `min_sqnr_db` if the output is quantized, then `rtol` and `atol`. By
    default, a quantized output needs a minimum SQNR, or mostly equal values if it holds indices or bools. Other floats
    get the float tolerance, unless they hold indices or rounded values. Everything else must be exact.
    """
    inexact, fraction = is_inexact(profile.dtype), limits.max_mismatch_fraction
    numeric = inexact or is_integer(profile.dtype)
    quantized = numerics.quantization is not None and (inexact or numerics.from_floats is not None)
    if limits.top_k is not None:
        minimum_db = limits.min_sqnr_db or DEFAULT_MIN_SQNR_DB.get(numerics.quantization or "", 0)
        return TopK(limits.top_k, fraction, SignalToNoise(profile, numerics, minimum_db) if quantized else None)
    uses_sqnr = quantized and numeric and numerics.from_floats != "choice"
    if uses_sqnr and limits.min_sqnr_db is not None:
        return SignalToNoise(profile, numerics, limits.min_sqnr_db)
    if (inexact and limits.rtol is not None) or (numeric and limits.atol is not None):
        return Closeness("tolerance", _with_room_for_searched(limits, profile), fraction)
    if uses_sqnr and numerics.quantization is not None:
        return SignalToNoise(profile, numerics, DEFAULT_MIN_SQNR_DB[numerics.quantization], is_default=True)
    if quantized:
        return IndexAgreement(fraction)
    if inexact and numerics.from_floats is None:
        return Closeness("float", profile.tolerance, fraction)
    return Exactness(fraction)


def _with_room_for_searched(limits: Limits, profile: Profile) -> Tolerance:
    """Returns the user's tolerance. It was chosen for normal samples, so on a searched one it grows with the output."""
    stated = user_tolerance(limits.rtol or 0.0, limits.atol or 0.0)

    def tolerance(call: Call, expected: np.ndarray) -> np.ndarray:
        if call.kind != SEARCHED:
            return stated(call, expected)
        widened = SEARCHED_SLACK * profile.growth(expected) * stated(call, expected)
        return np.maximum(widened, profile.tolerance(call, expected))

    return tolerance


@dataclass(frozen=True)
class WorstSample:
    """The call on which an output is furthest from the reference, with both values."""

    badness: float
    call: Call
    expected: np.ndarray
    actual: np.ndarray
    places: np.ndarray | None = None  # The elements that the verdict is about, or None for all.


class OutputComparator:
    """Compares one output with the reference, call by call, and then gives its result.

    With a `sensitivity` check, an error under a default rule is tolerated if the reference's sensitivity explains it.
    That does not apply if the user has set `max_mismatch_fraction`.
    """

    def __init__(self, criteria: Criteria, sensitivity: SensitivityCheck | None = None) -> None:
        assert criteria.profile is not None
        self._criteria, self._profile = criteria, criteria.profile
        self._rule = choose_rule(self._profile, criteria.numerics, criteria.limits)
        # If the reference varies little, a loose rule would pass an output that never changes, so that is tracked too.
        self._variation = (
            Variation() if criteria.numerics.quantization and not isinstance(self._rule, Closeness) else None
        )
        self._sensitivity = sensitivity if criteria.limits.max_mismatch_fraction is None else None
        self._tolerated = ToleratedErrors(self._profile)
        self._samples = 0
        self.inconclusive: Fact | None = None  # Set by `conclude` if too many errors were tolerated.
        self._unexplained: Call | None = None  # The first call that sensitivity did not explain.
        self._malformed: WorstSample | None = None  # The first call with a wrong shape or dtype.
        self._worst: dict[bool, WorstSample] = {}  # By `Call.fresh`.
        self._power_by_step: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))
        self._by_sample = evidence.SampleErrors()

    def add(self, call: Call, expected: np.ndarray, actual: np.ndarray, is_unstable: bool = False) -> None:
        """Compares one call. If the reference `is_unstable` on it, any other failing call is the better evidence."""
        # Searched samples come last. They prove nothing about an output that round-off already drowns.
        if call.kind == SEARCHED and (not self._criteria.compares_searched or self._tolerated.too_many(self._samples)):
            return
        if structure_difference(expected, actual):
            self._malformed = self._malformed or WorstSample(np.inf, call, expected, actual)
            return
        if not expected.size or (self._criteria.numerics.random and not call.fresh):
            return
        if call.kind == ALL_ZERO and is_inexact(self._profile.dtype):
            actual = np.where(np.isfinite(expected), actual, expected)  # Only finite answers are compared here.
        self._samples += call.ordinary and not call.again
        actual = self._without_tolerated_errors(call, expected, actual)
        badness = self._rule.add(call, expected, actual)
        if self._rule.name == "exact" and self._unexplained not in (None, call):
            badness = min(badness, 1.5)  # Ranks it below the unexplained call, since its flips may be round-off.
        if is_unstable:
            badness = min(badness, 1.001)
        if call.fresh not in self._worst or badness > self._worst[call.fresh].badness:
            self._worst[call.fresh] = WorstSample(badness, call, expected, actual)
        if call.ordinary and self._profile.dtype != "string":
            if self._variation is not None:
                self._variation.add(as_float(actual))
            if not call.again:
                is_cache = self._criteria.numerics.is_cache
                signal = power(finite_magnitude(expected) * (is_cache or self._profile.informative(expected)))
                noise = power(absolute_error(as_float(expected), as_float(actual)))
                self._by_sample.add(call, signal, noise, expected.size)
                if call.step is not None:
                    self._power_by_step[call.step] += (signal, noise)

    def _without_tolerated_errors(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
        """Returns `actual`, with the expected value in place of each error that sensitivity explains."""
        # Edge cases lie on boundaries on purpose, so sensitivity is no reason to tolerate their errors.
        wrong = (
            self._rule.wrong(call, expected, actual)
            if self._sensitivity and (call.ordinary or call.kind in (SEARCHED, ALL_ZERO))
            else None
        )
        if wrong is None or not wrong.any() or not self._sensitivity:
            return actual
        unexplained = self._sensitivity(call, actual, wrong)
        if unexplained.any():  # The output fails, so measuring further calls would only cost time.
            self._sensitivity, self._unexplained = None, call
            if self._rule.name != "exact":
                return actual
        if call.ordinary:
            self._tolerated.add(call, expected, actual, wrong & ~unexplained)
        return np.where((wrong & ~unexplained).reshape(actual.shape), expected, actual)

    @property
    def worst_sample(self) -> WorstSample | None:
        """The worst call. One that fails on a fresh interpreter is preferred, since it is simpler to debug."""
        fresh = self._worst.get(True)
        if self._malformed or (fresh and fresh.badness > 1):
            return self._malformed or fresh
        return max(self._worst.values(), key=lambda worst_sample: worst_sample.badness, default=None)

    def conclude(self) -> OutputResult:
        """Returns the output's result over all calls: its verdict, its figures and the evidence for the reports."""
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
            errors = absolute_error(worst_sample.expected, worst_sample.actual)
            found = replace(
                found,
                worst_values=evidence.worst_values(
                    worst_sample.expected, worst_sample.actual, tolerance, worst_sample.places
                ),
                error_by_sample=self._by_sample.in_order(),
                worst_samples=self._by_sample.worst(worst_sample.call, power(errors) / errors.size),
                histogram=evidence.histogram(worst_sample.expected, worst_sample.actual),
                error_by_step=tuple(float(np.sqrt(noise / signal) if signal else noise > 0) for signal, noise in steps),
            )
            result = replace(result, evidence=found)
        if result.verdict == "mismatch":
            return _quoting_worst_value(result)
        if count := self._tolerated.count:
            self.inconclusive = self._tolerated.too_many(self._samples)
            if self.inconclusive:
                return replace(result, verdict="unchecked", summary=self.inconclusive, excused_values=count)
            summary = Fact("with_tolerated_values", figures=result.summary, count=count)
            result = replace(result, summary=summary, excused_values=count)
        if self._is_stuck(result):
            return result.judged(False, Fact("stuck", figures=result.summary))
        return replace(result, verdict="unchecked") if self._criteria.unchecked else result

    def _is_stuck(self, result: OutputResult) -> bool:
        """Returns whether a quantized output is the same for every sample although its reference varies."""
        # A quantized output need not follow a single near tie, nor a variation that is smaller than its rounding.
        near_tie = result.agreement is not None and result.differing_values == 1
        if self._variation is None or near_tie or (result.unmeasured and self._criteria.audited):
            return False
        return self._variation.measured and not self._variation.any and self._profile.varies_within_shape


def _quoting_worst_value(result: OutputResult) -> OutputResult:
    """Returns a mismatch whose summary gives the error of the value that the report shows as the worst."""
    if not isinstance(result.summary, Fact) or not result.evidence.worst_values:
        return result
    worst = result.evidence.worst_values[0]
    if worst.error is None or worst.tolerance is None or worst.error <= worst.tolerance:
        return result
    return replace(
        result, summary=result.summary.changed("past_tolerance", error=worst.error, tolerance=worst.tolerance)
    )
