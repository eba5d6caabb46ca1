"""Adds up both sides' scores over the labelled samples, in constant memory."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Sequence

from tflite_testing._compare.metrics import Score
from tflite_testing._core.accuracy import SHARE_METRICS, Accuracy, ClassLoss, FlippedSample

_MOST_FLIPPED, _MOST_CLASSES = 20, 5

_Z = 1.959964
_STUDENT_T = (12.706, 4.303, 3.182, 2.776, 2.571)  # By degrees of freedom, from 1.
_BISECTIONS = 50


class Tally:
    def __init__(self, metric: str) -> None:
        self._metric, self._sign = metric, -1 if metric == "mae" else 1
        self._count = self._lost = self._gained = 0
        self._reference = self._model = self._squared_differences = self._largest_difference = 0.0
        self._is_right_or_wrong = True
        self._worst: list[tuple[float, int, Score, Score]] = []
        self._samples, self._reference_right, self._model_right = Counter[int](), Counter[int](), Counter[int]()

    def add(self, sample: int, reference: Score, model: Score) -> None:
        self._count += 1
        self._reference += reference.value
        self._model += model.value
        loss = self._sign * (reference.value - model.value)
        self._squared_differences += loss * loss
        self._largest_difference = max(self._largest_difference, abs(loss))
        self._is_right_or_wrong &= {reference.value, model.value} <= {0, 1}
        self._gained += loss < 0
        if loss > 0 or math.isnan(model.value):
            self._lost += 1
            keep = heapq.heappush if len(self._worst) < _MOST_FLIPPED else heapq.heappushpop
            keep(self._worst, (loss if loss > 0 else math.inf, -sample, reference, model))
        if (label := reference.true_class) is not None:
            self._samples[label] += 1
            self._reference_right[label] += bool(reference.value)
            self._model_right[label] += bool(model.value)

    def conclude(self, origin: Callable[[int], tuple[str, int | None]], names: Sequence[str]) -> Accuracy | None:
        """`origin` gives a sample's file and row, and `names` are the classes', if they have any."""
        if not (count := self._count):
            return None

        def name(index: int) -> str:
            return "NaN" if index < 0 else names[index] if index < len(names) else str(index)

        def shown(score: Score) -> str:
            return f"{score.value:.4g}" if score.answer is None else name(score.answer)

        flipped = (
            FlippedSample(
                *origin(-place), None if (label := one.true_class) is None else name(label), *map(shown, sides)
            )
            for _, place, *sides in sorted(self._worst, reverse=True)
            for one in sides[:1]
        )
        classes = (
            ClassLoss(name(label), self._samples[label], self._reference_right[label], self._model_right[label])
            for label, _ in (self._reference_right - self._model_right).most_common(_MOST_CLASSES)
        )
        return Accuracy(
            self._metric,
            count,
            reference=self._reference / count,
            model=self._model / count,
            uncertainty=self._uncertainty(),
            lost=self._lost,
            gained=self._gained,
            classes=tuple(classes),
            flipped=tuple(flipped),
        )

    def _uncertainty(self) -> float | None:
        # A fraction cannot change by more than 1, which gives an interval even where no spread shows.
        is_bounded = self._metric in SHARE_METRICS and (not self._squared_differences or self._count == 1)
        if is_bounded or (self._is_right_or_wrong and self._metric != "mae"):
            return uncertainty_of_counts(self._count, self._lost, self._gained)
        total = self._model - self._reference
        return uncertainty_of_values(self._count, total, self._squared_differences, self._largest_difference)


def uncertainty_of_counts(count: int, lost: int, gained: int) -> float:
    """Returns Tango's score interval for right-or-wrong samples. It holds when few samples flip, or none."""
    more, fewer = max(lost, gained), min(lost, gained)
    observed = (more - fewer) / count

    def is_plausible(difference: float) -> bool:
        # The most likely rate of the rarer flip, given this difference, solves a quadratic.
        linear = (2 * count - more + fewer) * difference - more - fewer
        root = math.sqrt(max(linear**2 + 8 * count * fewer * difference * (1 - difference), 0))
        variance = count * ((root - linear) / (2 * count) + difference * (1 - difference))
        return (more - fewer - count * difference) ** 2 <= _Z**2 * variance

    def distance_towards(outside: float) -> float:
        inside = observed
        for _ in range(_BISECTIONS):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if is_plausible(middle) else (inside, middle)
        return abs(inside - observed)

    return max(distance_towards(-1), distance_towards(1))


def uncertainty_of_values(count: int, total: float, squares: float, largest: float) -> float | None:
    """Returns Student's interval, or None if the samples show nothing of how large a difference can be.

    That interval is too narrow when only a few samples differ. So the spread counts one more sample that is better by
    the `largest` difference, and one more that is worse by it.
    """
    if count < 2 or not squares:
        return None
    freedom = count - 1
    student = _STUDENT_T[freedom - 1] if freedom <= len(_STUDENT_T) else _Z + 2.372 / freedom + 3.3 / freedom**2
    variance = (squares + 2 * largest * largest - total * total / (count + 2)) / (count + 1)
    return student * math.sqrt(variance / count)
