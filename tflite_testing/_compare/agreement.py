"""The rules that count agreeing choices: a quantized model's index outputs, and a classifier's top k."""

import math
from dataclasses import replace

import numpy as np

from tflite_testing._compare.rule import Rule
from tflite_testing._compare.thresholds import FEWEST_VALUES_IN_PART, QUANTIZED_DISAGREEMENT
from tflite_testing._compare.values import absolute_error, as_float, top_k_misses
from tflite_testing._core.calls import Call
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import OutputResult


class _Agreement(Rule):
    """Counts choices. Only ordinary samples count in a quantized model: hard inputs make ties, which noise breaks."""

    _k: int | None = None

    def __init__(self, quantized: bool, max_mismatch_fraction: float | None) -> None:
        self._quantized = quantized
        self._allowed_fraction = max_mismatch_fraction
        self._compared = self._differing = 0
        self._by_sample: dict[tuple[str, int], int] = {}  # A sample counts once, by the worse of its calls.

    def _count(self, call: Call, wrong: np.ndarray) -> float:
        if self._quantized and not call.ordinary:
            return 0.0
        count = int(np.count_nonzero(wrong))
        before = self._by_sample.get((call.kind, call.sample))
        self._compared += wrong.size if before is None else 0
        self._differing += max(count - (before or 0), 0)
        self._by_sample[call.kind, call.sample] = max(count, before or 0)
        return count / wrong.size / (QUANTIZED_DISAGREEMENT if self._quantized else 1e-12)

    def conclude(self, blank: OutputResult) -> OutputResult:
        allowed = self._allowed_fraction
        if allowed is None and self._quantized:
            # Two standard deviations more, since a few samples can disagree that often by chance.
            variance = QUANTIZED_DISAGREEMENT * (1 - QUANTIZED_DISAGREEMENT) / max(self._compared, 1)
            allowed = QUANTIZED_DISAGREEMENT + min(2 * math.sqrt(variance), QUANTIZED_DISAGREEMENT - 1e-2)
        agreement, floor = 1 - self._differing / max(self._compared, 1), 1 - (allowed or 0)
        return blank.judged(
            self._differing <= (allowed or 0) * self._compared,
            Fact("agreement", share=agreement, compared=self._compared, top_k=self._k, minimum=floor),
            compared_values=self._compared,
            differing_values=self._differing,
            agreement=agreement,
            min_agreement=floor,
        )


class IndexAgreement(_Agreement):
    name = "agreement"

    def __init__(self, max_mismatch_fraction: float | None) -> None:
        super().__init__(True, max_mismatch_fraction)
        self._rare = self._rare_agreeing = 0

    def add(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> float:
        wrong = np.atleast_1d(expected != actual)
        if call.ordinary:
            # If one value fills over half of the output, it is the median.
            background = np.partition(expected, expected.size // 2, axis=None)[expected.size // 2]
            rare = np.atleast_1d(expected != background)
            self._rare += int(np.count_nonzero(rare))
            self._rare_agreeing += int(np.count_nonzero(rare & ~wrong))
        return self._count(call, wrong)

    def conclude(self, blank: OutputResult) -> OutputResult:
        result = super().conclude(blank)
        # A mask that is nearly all background agrees with anything, so its other places are counted apart.
        judged_apart = (
            result.verdict == "match" and self._allowed_fraction is None and self._rare >= FEWEST_VALUES_IN_PART
        )
        if judged_apart and self._rare_agreeing < QUANTIZED_DISAGREEMENT * self._rare:
            share = self._rare_agreeing / self._rare
            return result.judged(False, Fact("agrees_only_in_background", overall=result.summary, share=share))
        return result


class TopK(_Agreement):
    """The k largest along the last axis, as sets. Classes that tie in the reference may stand in for each other.

    `quality` is the rule that it replaces in a quantized model, whose figure is still given.
    """

    name = "top_k"
    _k: int

    def __init__(self, k: int, max_mismatch_fraction: float | None, quality: Rule | None) -> None:
        super().__init__(quality is not None, max_mismatch_fraction)
        self._k, self._quality = k, quality
        self._nonfinite = False

    def add(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> float:
        if self._quality:
            self._quality.add(call, expected, actual)
        expected, actual = as_float(expected), as_float(actual)
        unmatched = np.isinf(absolute_error(expected, actual))
        # Integer activations cannot hold what a hard input makes of the reference.
        if np.any(unmatched & np.isfinite(expected) if self._quantized and not call.ordinary else unmatched):
            self._nonfinite = True
            return np.inf
        return self._count(call, top_k_misses(expected, actual, self._k))

    def conclude(self, blank: OutputResult) -> OutputResult:
        result = super().conclude(blank)
        if self._nonfinite:
            return result.judged(False, Fact("nonfinite_difference", sample=None))
        if not self._quality or (quality := self._quality.conclude(blank)).sqnr_db is None:
            return result
        summary = Fact("top_k_and_sqnr", top_k=result.summary, db=quality.sqnr_db, minimum=quality.min_sqnr_db or 0)
        return replace(result, summary=summary, sqnr_db=quality.sqnr_db)
