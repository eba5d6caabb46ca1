"""The rules that count agreeing choices: a quantized model's index outputs, and a classifier's top k.

What every rule of the verdict offers.

The rules that judge each value: the default tolerance for floats, the user's rtol and atol, and equality.
"""

import abc
import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tflite_testing._compare.thresholds import FEWEST_VALUES_IN_PART, QUANTIZED_DISAGREEMENT
from tflite_testing._compare.values import absolute_error, as_float, finite_magnitude, top_k_misses
from tflite_testing._core.calls import Call
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import OutputResult


class Rule(abc.ABC):
    """Judges one output over a stream of calls. Both arrays of a call have one shape and dtype."""

    name: str

    @abc.abstractmethod
    def add(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> float:
        """Takes a call, and says how bad it is: above 1, it would fail by itself."""

    @abc.abstractmethod
    def conclude(self, blank: OutputResult) -> OutputResult:
        """The same output with its verdict, its summary and its figures."""

    def tolerance(self, call: Call, expected: np.ndarray) -> np.ndarray | None:
        """Each element's allowed error, if the rule has such a thing."""
        return None

    def places(self, expected: np.ndarray) -> np.ndarray | None:
        """Where a mismatch lies, if that is not everywhere. Ask after `conclude`."""
        return None

    def wrong(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> np.ndarray | None:
        """The places that fail, if the rule lets the reference's own noise excuse them."""
        return None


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
