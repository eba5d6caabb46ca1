"""The rule for quantized outputs: a minimum signal-to-quantization-noise ratio (SQNR)."""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from tflite_testing._compare.profile import Profile
from tflite_testing._compare.rules import Rule
from tflite_testing._compare.thresholds import (
    ALL_NOISE_DB,
    EDGE_CASE_SLACK_DB,
    FILLER_MAGNITUDE,
    MIN_VALUES_IN_PART,
    PART_SLACK_DB,
    ROUND_OFF_FRACTION,
    SATURATED_SOFTMAX,
    SHORT_AXIS,
    SMALL_SHARE,
)
from tflite_testing._compare.values import (
    absolute_error,
    as_float,
    decibels,
    finite_magnitude,
    power,
    top_k_misses,
    without_masks,
)
from tflite_testing._core.calls import Call
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import OutputResult
from tflite_testing._tflite.numerics import Numerics

# Values cannot tell logits from an embedding or a regression, so top-1 agreement is shown for them only by their name.
_NAME_OF_SCORES = re.compile("logit|score|prob", re.IGNORECASE)


@dataclass
class _Power:
    """The summed squares of the signal and of the error, over a number of values."""

    signal: float = 0.0
    noise: float = 0.0
    values: int = 0

    def add(self, other: "_Power") -> None:
        self.signal += other.signal
        self.noise += other.noise
        self.values += other.values

    @property
    def db(self) -> float:
        return decibels(self.signal, self.noise)


class SignalToNoise(Rule):
    """Requires a minimum SQNR over all normal samples, and a lower one in each part of the output.

    The signal is how the reference varies between samples, so its offset, constant elements and masks do not count.
    Where a mask or a filler moves from sample to sample, rounding may flip the choice between it and a value. Those
    flips are counted separately, and must reach the same minimum against the number of such masks.

    A good overall figure could hide a degraded part. So these parts are checked too, with the offset counted as signal:
    each far smaller slice, each output shape, each step of a rollout, first and later calls on an interpreter, each
    kind of edge case, and a single sample that is all noise.

    Synthetic samples may hardly change an output, such as a price of 1,013 ± 1, so that even correct rounding leaves it
    under the minimum. If the output reaches the minimum with its offset counted as signal, the SQNR is inconclusive
    (`unmeasured`), and `_run/inconclusive.py` and the audit decide. The same goes for a saturated softmax that picks
    the right classes, and for a decoder with float activations, which amplifies any noise when its cache and its mask
    are random. That applies only if the minimum `is_default` and there is no real test data.

    In a decoder's cache, every value is signal: one that is the same in all steps has only been carried along. Its
    noise matters only through the other outputs, so under the default minimum it is inconclusive on test data too.
    """

    name = "sqnr"

    def __init__(self, profile: Profile, numerics: Numerics, minimum_db: float, is_default: bool = False) -> None:
        self._is_default = self._may_be_inconclusive = is_default
        self._profile = profile
        self._calibrated = numerics.calibrated
        self._is_cache, self._has_cache = numerics.is_cache, numerics.beside_cache and not numerics.calibrated
        self._minimum_db = minimum_db
        self._small_parts = _small_parts(profile)
        self._whole = _Power()
        self._by_samples: dict[Fact, _Power] = defaultdict(_Power)
        self._by_values: dict[Fact, _Power] = defaultdict(_Power)
        self._by_edge_kind: dict[str, _Power] = defaultdict(_Power)
        self._nonfinite: Call | None = None
        self._noisiest = (_Power(), Call())  # Of the samples that are all noise, the one with the largest error.
        self._varying_power = 0.0  # The signal's power without its offset.
        self._rows = self._top_1_misses = 0
        self._confidence = 0.0  # The sum of each row's largest value.
        self._failed_part: np.ndarray | None = None
        self._moving_masks = self._flipped_masks = 0

    def add(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> float:
        error = absolute_error(expected, actual)
        if np.isinf(error.max()):
            if call.ordinary or np.any(np.isinf(error) & np.isfinite(as_float(expected))):
                self._nonfinite = self._nonfinite or call
                return np.inf
            error = np.where(np.isinf(error), 0, error)
        if self._calibrated and not call.ordinary:  # Integer activations saturate outside their range, by design.
            return 0.0
        informative = self._informative(expected)
        magnitude = finite_magnitude(expected)
        # A constant or a mask may be off by the relative error that the minimum allows. Only the rest counts as noise.
        error = np.where(informative, error, np.maximum(error - magnitude * 10 ** (-self._minimum_db / 20), 0))
        flips = self._mask_flips(expected, actual, error, informative) if call.ordinary else None
        if flips is not None:
            error = np.where(flips, 0, error)
        magnitude = magnitude * informative
        measured = _Power(power(magnitude), power(error), error.size)
        if not call.ordinary:
            self._by_edge_kind[call.kind].add(measured)
            return self._badness(self._against_usual_signal(measured), EDGE_CASE_SLACK_DB)
        self._whole.add(measured)
        self._by_samples[Fact("on_calls", fresh=call.fresh)].add(measured)
        self._by_samples[Fact("at_shape", shape=expected.shape)].add(measured)
        if call.step is not None:
            self._by_samples[Fact("at_step", step=call.step)].add(measured)
        if measured.db < ALL_NOISE_DB and measured.values >= MIN_VALUES_IN_PART:
            self._noisiest = max(
                self._noisiest, (measured, call), key=lambda sample: sample[0].noise / max(sample[0].values, 1)
            )
        self._may_be_inconclusive &= call.kind != "recorded"
        offset = 0 if self._is_cache else self._profile.offset(error.shape)
        self._varying_power += power(finite_magnitude(as_float(expected) - offset) * informative)
        if self._has_classes(expected) and not call.again:
            misses = top_k_misses(as_float(expected), as_float(actual), 1)
            self._rows += misses.size
            self._top_1_misses += int(misses.sum())
            self._confidence += float(expected.max(axis=-1).sum())
        badness = self._badness(measured.db, 0)
        if flips is not None:
            badness = max(badness, self._badness(decibels(flips.size, int(flips.sum())), 0))
        for label, where in self._small_parts.items():
            part = _Power(power(magnitude * where), power(error * where))
            self._by_values[label].add(part)
            badness = max(badness, self._badness(part.db, PART_SLACK_DB))
        return badness

    def conclude(self, blank: OutputResult) -> OutputResult:
        result = self._conclude(blank)
        if result.verdict == "match" or result.sqnr_db is None or not self._has_cache:
            return result
        if self._may_be_inconclusive:
            return result.judged(True, Fact("random_cache", db=result.sqnr_db), unmeasured=True)
        if self._is_cache and self._is_default:
            return result.judged(True, Fact("noisy_cache", db=result.sqnr_db), unmeasured=True)
        return result

    def _conclude(self, blank: OutputResult) -> OutputResult:
        result = replace(blank, compared_values=self._whole.values, min_sqnr_db=self._minimum_db)
        if self._nonfinite is not None:
            return result.judged(False, Fact("nonfinite_difference", sample=self._nonfinite.describe()))
        if decibels(self._moving_masks, self._flipped_masks) < self._minimum_db:
            return result.judged(False, Fact("misplaced_masks", wrong=self._flipped_masks, masks=self._moving_masks))
        whole_db, db = self._whole.db, decibels(self._varying_power, self._whole.noise)
        has_scores = self._profile.like_probabilities or _NAME_OF_SCORES.search(blank.label)
        top_1 = 1 - self._top_1_misses / self._rows if self._rows and has_scores else None
        with_offset = whole_db if db < self._minimum_db <= whole_db else None
        summary = Fact("sqnr", db=db, minimum=self._minimum_db, with_offset=with_offset, top_1=top_1)
        guess_db = decibels(self._whole.signal, self._varying_power)
        with_verdict = functools.partial(result.judged, sqnr_db=db, constant_guess_db=guess_db, top_1_agreement=top_1)
        is_saturated = self._profile.like_probabilities and self._confidence > SATURATED_SOFTMAX * self._rows
        flips_at_ties = is_saturated and (top_1 or 0) >= SATURATED_SOFTMAX and db < self._minimum_db
        inconclusive = (with_offset is not None or flips_at_ties) and self._may_be_inconclusive
        if inconclusive:
            summary = (
                Fact("saturated_softmax", figures=summary) if flips_at_ties else Fact("unmeasured", figures=summary)
            )
            if flips_at_ties:  # Each part has the same ties.
                return with_verdict(True, summary, unmeasured=True)
        elif db < self._minimum_db:
            return with_verdict(False, Fact("low_sqnr", figures=summary))
        parts = {label: part for label, part in self._by_samples.items() if part.values >= MIN_VALUES_IN_PART}
        scores = [(part.db, PART_SLACK_DB, label) for label, part in (parts | self._by_values).items()]
        for kind, part in self._by_edge_kind.items():
            scores.append((self._against_usual_signal(part), EDGE_CASE_SLACK_DB, Fact("on_kind", kind=kind)))
        # Probabilities are exempt: a near tie between two classes moves all of one sample's signal.
        if not self._profile.like_probabilities:
            noisiest, call = self._noisiest
            slack = max(self._minimum_db - ALL_NOISE_DB, PART_SLACK_DB)
            scores.append((self._against_usual_signal(noisiest), slack, Fact("on_sample", sample=call.describe())))
        for part_db, slack, label in sorted(scores, key=lambda score: score[:2]):
            if part_db < self._minimum_db - slack:
                self._failed_part = self._small_parts.get(label)
                low = Fact(
                    "low_sqnr_in_part", db=part_db, part=label, minimum=self._minimum_db - slack, whole_db=whole_db
                )
                return with_verdict(False, low)
        return with_verdict(True, summary, unmeasured=inconclusive)

    def places(self, expected: np.ndarray) -> np.ndarray | None:
        if self._nonfinite is not None or decibels(self._moving_masks, self._flipped_masks) < self._minimum_db:
            return None
        return self._informative(expected) & (True if self._failed_part is None else self._failed_part)

    def _informative(self, expected: np.ndarray) -> np.ndarray:
        return np.isfinite(as_float(expected)) if self._is_cache else self._profile.informative(expected)

    def _mask_flips(
        self, expected: np.ndarray, actual: np.ndarray, error: np.ndarray, informative: np.ndarray
    ) -> np.ndarray | None:
        """Counts and returns the varying elements that are a mask on one side only. Returns None if there are none."""
        may_flip = error.max() > FILLER_MAGNITUDE / 2
        if not may_flip and informative.all():
            return None
        varying = self._profile.informative(np.zeros_like(expected))
        masked = varying & ~informative & np.isfinite(as_float(expected))
        self._moving_masks += int(np.count_nonzero(masked))
        if not may_flip or not self._moving_masks:
            return None
        flips = varying & (masked != np.isnan(without_masks(actual))) & (error > FILLER_MAGNITUDE / 2)
        self._flipped_masks += int(np.count_nonzero(flips))
        return flips if flips.any() else None

    def _has_classes(self, expected: np.ndarray) -> bool:
        is_row = 0 < expected.ndim <= 2 or self._profile.like_probabilities
        return is_row and expected.dtype.kind == "f" and expected.shape[-1:] > (1,)

    def _badness(self, db: float, slack: float) -> float:
        return 10 ** ((self._minimum_db - slack - db) / 20)

    def _against_usual_signal(self, part: _Power) -> float:
        """Returns a part's SQNR in dB, taking its signal to be at least that of an average normal sample.

        The all-zero sample often gives an output near zero, against which any noise would look large.
        """
        usual = self._whole.signal * part.values / max(self._whole.values, 1)
        return decibels(max(part.signal, usual), part.noise)


def _small_parts(profile: Profile) -> dict[Fact, np.ndarray]:
    """Returns the slices that are far smaller than the output's largest, such as scores beside boxes in pixels.

    Each is a boolean array that selects the slice, under a fact that names it.
    """
    if profile.like_probabilities:  # An unlikely class rounds to 0 in every correct int8 model.
        return {}
    parts = {}
    for slices in profile.slices:
        small = (slices.relative_size < SMALL_SHARE) & (slices.relative_size > ROUND_OFF_FRACTION)
        if small.size <= SHORT_AXIS:
            for index in np.flatnonzero(small):
                where = np.arange(small.size).reshape(small.shape) == index
                parts[Fact("at_index", index=int(index), axis=slices.axis)] = where
        elif small.mean() >= 1 / SHORT_AXIS:
            parts[Fact("in_small_slices", count=int(small.sum()), axis=slices.axis)] = small
    return parts
