"""The `Rule` interface, and every rule for comparing an output except SQNR.

`Closeness` and `Exactness` compare each value. `IndexAgreement` and `TopK` count how often the model makes the same
choice as the reference.
"""

import abc
import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tflite_testing._compare.thresholds import MIN_VALUES_IN_PART, QUANTIZED_DISAGREEMENT
from tflite_testing._compare.values import absolute_error, as_float, finite_magnitude, top_k_misses
from tflite_testing._core.calls import SEARCHED, Call
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import OutputResult

Tolerance = Callable[[Call, np.ndarray], np.ndarray]
"""Returns each element's allowed error, given a call and the reference's value."""


class Rule(abc.ABC):
    """One way to compare an output with the reference, over a stream of calls.

    The two arrays of a call always have the same shape and dtype.
    """

    name: str
    # Whether the rule holds on searched samples. Noise and rates mean little there, far from the normal ones.
    compares_searched = False

    @abc.abstractmethod
    def add(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> float:
        """Compares one call, and returns its badness, which is above 1 if that call alone would fail."""

    @abc.abstractmethod
    def conclude(self, blank: OutputResult) -> OutputResult:
        """Returns `blank` with the verdict, the summary and the figures over all calls filled in."""

    def tolerance(self, call: Call, expected: np.ndarray) -> np.ndarray | None:
        """Returns each element's allowed error, or None if the rule has no tolerance for single elements."""
        return None

    def places(self, expected: np.ndarray) -> np.ndarray | None:
        """Returns which elements the verdict is about, or None for all of them. Call it after `conclude`."""
        return None

    def wrong(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> np.ndarray | None:
        """Returns which elements fail, or None if the reference's sensitivity is no reason to tolerate them."""
        return None


def user_tolerance(rtol: float, atol: float) -> Tolerance:
    return lambda _, expected: atol + rtol * finite_magnitude(expected).astype(np.float64)


def excess(error: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """Returns each error divided by its tolerance. An error of 0 gives 0, even where the tolerance is 0."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.where(error > 0, error / tolerance, 0)


def round_up(value: float) -> float:
    """Returns the next larger number with two significant digits, for the user to paste as a tolerance."""
    if not 0 < value < math.inf:
        return value
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{(math.floor(value / unit) + 1) * unit:.2g}")


class Closeness(Rule):
    """Requires each value to be within a tolerance. `name` is "float" for the default, "tolerance" for the user's."""

    def __init__(self, name: str, tolerance: Tolerance, max_mismatch_fraction: float | None) -> None:
        self.name = name
        self._tolerance = tolerance
        self._allowed_fraction = max_mismatch_fraction or 0.0
        self.compares_searched = not max_mismatch_fraction
        self._compared = self._differing = 0
        self._largest_error = 0.0
        self._latest: tuple[np.ndarray, np.ndarray, tuple[np.ndarray, np.ndarray]] | None = None
        self._worst = (-1.0, 0.0, 0.0)  # Excess, error, tolerance.

    def tolerance(self, call: Call, expected: np.ndarray) -> np.ndarray:
        return self._tolerance(call, expected)

    def wrong(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> np.ndarray | None:
        # The reference's sensitivity never widens a tolerance that the user has set for normal samples.
        is_default = self.name == "float" or call.kind == SEARCHED
        return np.greater(*self._measure(call, expected, actual)) if is_default else None

    def _measure(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the errors and tolerances. Caches the last, since `add` usually gets the same arrays as `wrong`."""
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
        with_verdict = functools.partial(result.judged, error=error, tolerance=tolerance, largest_error=largest)
        counts = Fact("share_of_values", differing=self._differing, compared=self._compared)
        if not self._differing:
            close = Fact("within_tolerance", error=error, share=worst, tolerance=tolerance)
            return with_verdict(True, close if worst else Fact("equal"))
        if math.isinf(largest):
            return with_verdict(False, Fact("differs_in_nonfinite_values", counts=counts))
        if self._differing <= (allowed := self._allowed_fraction) * self._compared:
            return with_verdict(True, Fact("mismatch_fraction", counts=counts, allowed=allowed, holds=True))
        return with_verdict(False, Fact("past_tolerance", counts=counts, error=error, tolerance=tolerance))


class Exactness(Rule):
    """Requires each value to equal the reference's, except for `max_mismatch_fraction` of them."""

    name = "exact"

    def __init__(self, max_mismatch_fraction: float | None) -> None:
        self._allowed_fraction = max_mismatch_fraction
        self.compares_searched = max_mismatch_fraction is None
        self._compared = self._differing = 0

    def wrong(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return absolute_error(expected, actual) > 0

    def add(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> float:
        error = absolute_error(expected, actual)
        if expected.dtype.kind == "f" and np.isinf(error.max()):
            self._allowed_fraction = None  # max_mismatch_fraction allows no wrong NaN or infinity.
        count = int(np.count_nonzero(error))
        self._compared += error.size
        self._differing += count
        return 1.0 + count if count else 0.0

    def conclude(self, blank: OutputResult) -> OutputResult:
        with_verdict = functools.partial(blank.judged, compared_values=self._compared, differing_values=self._differing)
        counts = Fact("share_of_values", differing=self._differing, compared=self._compared)
        if not self._differing:
            return with_verdict(True, Fact("equal"))
        if (allowed := self._allowed_fraction) is None:
            return with_verdict(False, Fact("not_exact", counts=counts))
        passed = self._differing <= allowed * self._compared
        return with_verdict(passed, Fact("mismatch_fraction", counts=counts, allowed=allowed, holds=passed))


class _Agreement(Rule):
    """Counts the choices in which the model differs from the reference.

    In a quantized model only normal samples count, since edge cases produce ties, which noise breaks at random.
    """

    _k: int | None = None

    def __init__(self, quantized: bool, max_mismatch_fraction: float | None) -> None:
        self._quantized = quantized
        self._allowed_fraction = max_mismatch_fraction
        self._compared = self._differing = 0
        self._by_sample: dict[tuple[str, int], int] = {}  # A sample counts once, by the worse of its calls.

    def _count(self, call: Call, wrong: np.ndarray) -> float:
        """Counts one call's `wrong` choices, and returns its badness."""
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
        agreement, minimum = 1 - self._differing / max(self._compared, 1), 1 - (allowed or 0)
        return blank.judged(
            self._differing <= (allowed or 0) * self._compared,
            Fact("agreement", share=agreement, compared=self._compared, top_k=self._k, minimum=minimum),
            compared_values=self._compared,
            differing_values=self._differing,
            agreement=agreement,
            min_agreement=minimum,
        )


class IndexAgreement(_Agreement):
    """Requires most indices or bools of a quantized model, such as an argmax, to equal the reference's."""

    name = "agreement"

    def __init__(self, max_mismatch_fraction: float | None) -> None:
        super().__init__(True, max_mismatch_fraction)
        self._foreground = self._foreground_agreeing = 0

    def add(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> float:
        wrong = np.atleast_1d(expected != actual)
        if call.ordinary:
            # If one value fills over half of the output, it is the median.
            background = np.partition(expected, expected.size // 2, axis=None)[expected.size // 2]
            foreground = np.atleast_1d(expected != background)
            self._foreground += int(np.count_nonzero(foreground))
            self._foreground_agreeing += int(np.count_nonzero(foreground & ~wrong))
        return self._count(call, wrong)

    def conclude(self, blank: OutputResult) -> OutputResult:
        result = super().conclude(blank)
        # Always answering "background" would pass a sparse segmentation, so the other elements are counted separately.
        checks_foreground = (
            result.verdict == "match" and self._allowed_fraction is None and self._foreground >= MIN_VALUES_IN_PART
        )
        if checks_foreground and self._foreground_agreeing < QUANTIZED_DISAGREEMENT * self._foreground:
            share = self._foreground_agreeing / self._foreground
            return result.judged(False, Fact("agrees_only_in_background", overall=result.summary, share=share))
        return result


class TopK(_Agreement):
    """Requires the k largest scores along the last axis to be the same set of classes as in the reference.

    Classes that tie in the reference are interchangeable. A float model must always agree, and a quantized one mostly.
    For a quantized model, `quality` is the SQNR rule that this one replaces, whose figure is still reported.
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
        # On edge cases the reference may give NaN or infinity, which integer activations cannot represent.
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
