"""The statistics of accuracy: totals over the labelled samples, confidence intervals, and the test against chance.

The test against chance asks whether the reference's answers have anything to do with the labels. If they do not, no
drop in accuracy could show. Chance is the score that the same answers get once the labels are shuffled. That works for
any metric, and allows for unbalanced classes: a constant guess scores exactly chance. So the test is a permutation
test. Labels are shuffled within small blocks of samples, which keeps it exact and makes its cost linear.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tflite_testing._compare.metrics import Score, TopKAccuracy
from tflite_testing._core.results import FRACTION_METRICS, Accuracy, ClassLoss, FlippedSample

Pair = tuple[Any, Any]  # A label and the reference's answer, as a metric's `pair` returns them.
Scorer = Callable[[Any, Any], float]  # Scores a label against an answer. Higher is better.

_MAX_FLIPPED, _MAX_CLASSES = 20, 5  # How many worsened samples and classes a result lists.

# The 95% confidence intervals.
_Z = 1.959964
_STUDENT_T = (12.706, 4.303, 3.182, 2.776, 2.571)  # By degrees of freedom, from 1.
_BISECTIONS = 50

# The test against chance.
_BLOCK_SIZE, _SHUFFLES = 16, 4000
_SIGNIFICANCE = 0.01
_CONCLUSIVE_SIGMAS = 6  # A score this far above chance needs no further blocks.
_CLEAR_SIGMAS = 2.33  # The one-sided z-score for _SIGNIFICANCE.
# A few samples cannot show significance, so a score passes anyway if it is this far on the way from chance to perfect.
_PROMISING_FRACTION = 1 / 3
_EPSILON = 1e-9


class AccuracyTally:
    """Adds up the reference's and the model's scores over the labelled samples, in constant memory."""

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
            keep = heapq.heappush if len(self._worst) < _MAX_FLIPPED else heapq.heappushpop
            keep(self._worst, (loss if loss > 0 else math.inf, -sample, reference, model))
        if (label := reference.true_class) is not None:
            self._samples[label] += 1
            self._reference_right[label] += bool(reference.value)
            self._model_right[label] += bool(model.value)

    def conclude(self, origin: Callable[[int], tuple[str, int | None]], names: Sequence[str]) -> Accuracy | None:
        """Returns the accuracy of both sides, or None if no sample was added.

        `origin` returns a sample's file and row. `names` are the class names, if there are any.
        """
        if not (count := self._count):
            return None

        def name(index: int) -> str:
            return "NaN" if index < 0 else names[index] if index < len(names) else str(index)

        def shown(score: Score) -> str:
            return f"{score.value:.4g}" if score.answer is None else name(score.answer)

        flipped = []
        for _, negated_sample, reference, model in sorted(self._worst, reverse=True):
            true_class = None if reference.true_class is None else name(reference.true_class)
            flipped.append(FlippedSample(*origin(-negated_sample), true_class, shown(reference), shown(model)))
        classes = (
            ClassLoss(name(label), self._samples[label], self._reference_right[label], self._model_right[label])
            for label, _ in (self._reference_right - self._model_right).most_common(_MAX_CLASSES)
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
        """Returns the half-width of the 95% interval for the difference between both sides' scores, if it has one."""
        # A fraction cannot change by more than 1, which gives an interval even if the samples show no variance.
        is_bounded = self._metric in FRACTION_METRICS and (not self._squared_differences or self._count == 1)
        if is_bounded or (self._is_right_or_wrong and self._metric != "mae"):
            return uncertainty_of_counts(self._count, self._lost, self._gained)
        total = self._model - self._reference
        return uncertainty_of_values(self._count, total, self._squared_differences, self._largest_difference)


def uncertainty_of_counts(count: int, lost: int, gained: int) -> float:
    """Returns the longer side of the 95% interval for a change in accuracy, on samples that are right or wrong.

    Of `count` samples, `lost` became wrong and `gained` became right. This is Tango's score interval for paired data,
    which is valid even if few samples flip: with no flip in 200 samples it is ±1.88 points.
    """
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
    """Returns the half-width of Student's 95% interval for the mean of `count` paired differences.

    `total` is their sum, `squares` the sum of their squares, and `largest` their largest magnitude. Returns None for a
    single sample, or if no sample differs.

    The plain interval is too narrow when only a few samples differ. So the variance includes two extra samples: one
    that is better by `largest`, and one that is worse by it.
    """
    if count < 2 or not squares:
        return None
    variance = (squares + 2 * largest * largest - total * total / (count + 2)) / (count + 1)
    return student_t(count - 1) * math.sqrt(variance / count)


def student_t(freedom: int) -> float:
    """Returns the half-width of Student's 95% interval, in standard errors, for these degrees of freedom."""
    return _STUDENT_T[freedom - 1] if freedom <= len(_STUDENT_T) else _Z + 2.372 / freedom + 3.3 / freedom**2


@dataclass(frozen=True)
class Chance:
    """The reference's mean `score`, the mean `level` under shuffled labels, and the `perfect` score."""

    score: float
    level: float
    perfect: float
    is_significant: bool

    @property
    def is_beaten(self) -> bool:
        """Whether the score is significantly above chance, or far enough above it to pass on few samples."""
        lead, room = self.score - self.level, self.perfect - self.level
        return self.is_significant or lead + _EPSILON * abs(room) >= _PROMISING_FRACTION * room > _EPSILON * abs(
            self.level
        )


def shuffle_test(pairs: Sequence[Pair], score: Scorer, perfect: float | None) -> Chance | None:
    """Compares the score of the answers on their own labels with their scores on shuffled labels.

    Returns None if no score depends on the label, or if a score is not finite. If the `perfect` score is not known, the
    best answer for each label stands in for it.

    A weak model needs enough samples to be significant: with two balanced classes, about 62% of 100 or 54% of 1,000.
    With about ten samples, wrong labels may pass by luck.
    """
    random = np.random.default_rng(0)
    count, labels_matter = 0, False
    unshuffled = level = best = 0.0  # Total scores: with the true labels, by chance, and with the best answers.
    shuffled = np.zeros(_SHUFFLES)  # The total score under each shuffle.
    for block in np.array_split(random.permutation(len(pairs)), math.ceil(len(pairs) / _BLOCK_SIZE)):
        scores = np.array([[score(pairs[label][0], pairs[answer][1]) for answer in block] for label in block])
        if not np.isfinite(scores).all():
            return None
        positions = np.arange(len(block))
        shuffled += scores[random.permuted(np.tile(positions, (_SHUFFLES, 1)), axis=1), positions].sum(axis=1)
        count += len(block)
        unshuffled += scores.trace()
        level += scores.mean(axis=0).sum()
        best += scores.max(axis=1).sum()
        labels_matter |= bool((scores != scores[0]).any())
        if unshuffled > shuffled.max() and unshuffled - level > _CONCLUSIVE_SIGMAS * shuffled.std() > _EPSILON * abs(
            unshuffled
        ):
            break
    if not labels_matter:
        return None
    as_good = np.count_nonzero(shuffled >= unshuffled - _EPSILON * abs(unshuffled))
    is_significant = bool((as_good + 1) / (_SHUFFLES + 1) <= _SIGNIFICANCE)
    return Chance(unshuffled / count, level / count, best / count if perfect is None else perfect, is_significant)


def is_clear_gain(gains: np.ndarray) -> bool:
    """Returns whether paired differences sum to significantly more than they would with random signs."""
    return bool(gains.sum() > _CLEAR_SIGMAS * math.sqrt(np.square(gains).sum()))


def better_constant(pairs: Sequence[Pair]) -> float | None:
    """Returns the mean absolute error of always guessing the median label, if that clearly beats the reference.

    This catches labels in another unit than the answers, which pass the shuffle test.
    """
    if len({truth.shape for truth, _ in pairs}) > 1:
        median = np.median(np.concatenate([truth for truth, _ in pairs]))
    else:
        median = np.median([truth for truth, _ in pairs], axis=0)
    constant_errors = np.array([np.abs(truth - median).mean() for truth, _ in pairs])
    reference_errors = np.array([np.abs(truth - answer).mean() for truth, answer in pairs])
    return (
        float(constant_errors.mean())
        if constant_errors.any() and is_clear_gain(reference_errors - constant_errors)
        else None
    )


@dataclass(frozen=True)
class Relabelling:
    """A renumbering of the labels. `classes` maps each label to a class, and `score` is the reference's under it."""

    classes: dict[int, int]
    score: float

    @property
    def shift(self) -> int | None:
        """The number that is added to every label, if it is the same for all."""
        shifts = {new - old for old, new in self.classes.items()}
        return shifts.pop() if len(shifts) == 1 else None


def find_relabelling(pairs: Sequence[Pair]) -> Relabelling | None:
    """Returns a renumbering of the labels under which the reference scores clearly better, and above chance.

    It tries a shift by one in each direction, and the best one-to-one mapping. Returns None if none of them helps.
    """
    labels = np.unique(np.concatenate([truth for truth, _ in pairs])).tolist()
    # The best permutation overfits, so each half of the samples is scored with the permutation from the other half.
    by_label = sorted(range(len(pairs)), key=lambda index: pairs[index][0][0])
    halves = [pairs[index] for index in by_label[::2]], [pairs[index] for index in by_label[1::2]]
    pairs = [*halves[0], *halves[1]]
    shifts = [{label: label + shift for label in labels} for shift in (-1, 1)]
    candidates = [(classes, _relabelled(pairs, classes)) for classes in shifts]
    cross_validated = [
        *_relabelled(halves[0], _best_mapping(halves[1], labels)),
        *_relabelled(halves[1], _best_mapping(halves[0], labels)),
    ]
    candidates.append((_best_mapping(pairs, labels), cross_validated))
    classes, relabelled = max(candidates, key=lambda candidate: _scores(candidate[1]).sum())
    if not is_clear_gain(_scores(relabelled) - _scores(pairs)):
        return None
    chance = shuffle_test(relabelled, TopKAccuracy.score, 1.0)
    return Relabelling(classes, float(_scores(relabelled).mean())) if chance and chance.is_significant else None


def _best_mapping(pairs: Sequence[Pair], labels: list[int]) -> dict[int, int]:
    """Maps labels one-to-one to the classes that the reference answers for them, most frequent pairs first.

    A label that is left over keeps its number, if no other label has taken that.
    """
    counts = Counter[tuple[int, int]]()
    for truth, ranked in pairs:
        counts.update(zip(truth.tolist(), ranked[:, 0].tolist(), strict=True))
    classes: dict[int, int] = {}
    taken = {-1}  # Class -1 stands for an answer of NaN.
    for (label, answer), _ in counts.most_common():
        if label not in classes and answer not in taken:
            classes[label] = answer
            taken.add(answer)
    return {label: label for label in labels if label not in taken} | classes


def _relabelled(pairs: Sequence[Pair], classes: dict[int, int]) -> list[Pair]:
    """Returns the pairs with each label mapped by `classes`. An unmapped label becomes -2, which matches no answer."""
    return [
        (np.array([classes.get(label, -2) for label in truth.tolist()], np.int32), ranked) for truth, ranked in pairs
    ]


def _scores(pairs: Sequence[Pair]) -> np.ndarray:
    return np.array([TopKAccuracy.score(*pair) for pair in pairs])
