"""Tests whether a reference's answers have anything to do with the labels.

Chance is the score that the same answers get once the labels are shuffled. That holds for any metric, and it allows
for unbalanced classes: a constant guess scores exactly chance. So the test is a permutation test. Labels are shuffled
within small blocks of samples, which keeps it exact and makes its cost linear.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tflite_testing._compare.metrics import ShareInTop

Pair = tuple[Any, Any]  # A label and the reference's answer, as a metric's `pair` gives them.
Scorer = Callable[[Any, Any], float]  # More is better.

_BLOCK, _SHUFFLES = 16, 4000
_SIGNIFICANCE = 0.01
_CONCLUSIVE_SIGMAS = 6  # A score this far above chance needs no further blocks.
_CLEAR_SIGMAS = 2.33  # One-sided, at that significance.
# A few samples cannot show significance. A score this far from chance to perfect then gets the benefit of the doubt.
_PROMISING = 1 / 3
_EPSILON = 1e-9


@dataclass(frozen=True)
class Chance:
    """The mean `score`, the mean under shuffled labels, and the best that is possible."""

    score: float
    level: float
    perfect: float
    is_significant: bool

    @property
    def is_beaten(self) -> bool:
        lead, room = self.score - self.level, self.perfect - self.level
        return self.is_significant or lead + _EPSILON * abs(room) >= _PROMISING * room > _EPSILON * abs(self.level)


def shuffle_test(pairs: Sequence[Pair], score: Scorer, perfect: float | None) -> Chance | None:
    """Returns None if shuffling changes no score because of its label, or if a score is not finite.

    Without a known `perfect` score, the best answer to each label stands for it.
    """
    random = np.random.default_rng(0)
    count, own, level, best, shuffled, labels_matter = 0, 0.0, 0.0, 0.0, np.zeros(_SHUFFLES), False
    for block in np.array_split(random.permutation(len(pairs)), math.ceil(len(pairs) / _BLOCK)):
        scores = np.array([[score(pairs[label][0], pairs[answer][1]) for answer in block] for label in block])
        if not np.isfinite(scores).all():
            return None
        places = np.arange(len(block))
        shuffled += scores[random.permuted(np.tile(places, (_SHUFFLES, 1)), axis=1), places].sum(axis=1)
        count, own, level = count + len(block), own + scores.trace(), level + scores.mean(axis=0).sum()
        best += scores.max(axis=1).sum()
        labels_matter |= bool((scores != scores[0]).any())
        if own > shuffled.max() and own - level > _CONCLUSIVE_SIGMAS * shuffled.std() > _EPSILON * abs(own):
            break
    if not labels_matter:
        return None
    as_good = np.count_nonzero(shuffled >= own - _EPSILON * abs(own))
    is_significant = bool((as_good + 1) / (_SHUFFLES + 1) <= _SIGNIFICANCE)
    return Chance(own / count, level / count, best / count if perfect is None else perfect, is_significant)


def is_clear_gain(gains: np.ndarray) -> bool:
    """Says whether paired differences are above zero by more than their signs could be by luck."""
    return bool(gains.sum() > _CLEAR_SIGMAS * math.sqrt(np.square(gains).sum()))


def better_constant(pairs: Sequence[Pair]) -> float | None:
    """Returns the mean absolute error of always guessing the median label, if that is clearly below the reference's.

    Labels in other units than the answers pass the shuffle test, and fail this one.
    """
    if len({truth.shape for truth, _ in pairs}) > 1:
        median = np.median(np.concatenate([truth for truth, _ in pairs]))
    else:
        median = np.median([truth for truth, _ in pairs], axis=0)
    constant = np.array([np.abs(truth - median).mean() for truth, _ in pairs])
    own = np.array([np.abs(truth - answer).mean() for truth, answer in pairs])
    return float(constant.mean()) if constant.any() and is_clear_gain(own - constant) else None


@dataclass(frozen=True)
class Relabelling:
    """`classes` maps each label to the reference's class, and `score` is what the reference then gets."""

    classes: dict[int, int]
    score: float

    @property
    def shift(self) -> int | None:
        """The number that is added to every label, if it is the same for all."""
        shifts = {new - old for old, new in self.classes.items()}
        return shifts.pop() if len(shifts) == 1 else None


def find_relabelling(pairs: Sequence[Pair]) -> Relabelling | None:
    """Returns one under which the reference scores clearly better than it does now, and clearly above chance."""
    labels = np.unique(np.concatenate([truth for truth, _ in pairs])).tolist()
    # The best of all orders fits any answers, so each half of the samples is scored by the other half's order.
    by_label = sorted(range(len(pairs)), key=lambda index: pairs[index][0][0])
    halves = [pairs[index] for index in by_label[::2]], [pairs[index] for index in by_label[1::2]]
    pairs = [*halves[0], *halves[1]]
    shifts = [{label: label + shift for label in labels} for shift in (-1, 1)]
    candidates = [(classes, _relabelled(pairs, classes)) for classes in shifts]
    crossed = [pair for half, other in (halves, halves[::-1]) for pair in _relabelled(half, _best_order(other, labels))]
    candidates.append((_best_order(pairs, labels), crossed))
    classes, relabelled = max(candidates, key=lambda candidate: _scores(candidate[1]).sum())
    if not is_clear_gain(_scores(relabelled) - _scores(pairs)):
        return None
    chance = shuffle_test(relabelled, ShareInTop.score, 1.0)
    return Relabelling(classes, float(_scores(relabelled).mean())) if chance and chance.is_significant else None


def _best_order(pairs: Sequence[Pair], labels: list[int]) -> dict[int, int]:
    """Pairs labels with classes, the most frequent pairs first. A label that is left over keeps its number, if free."""
    counts = Counter[tuple[int, int]]()
    for truth, ranked in pairs:
        counts.update(zip(truth.tolist(), ranked[:, 0].tolist(), strict=True))
    classes: dict[int, int] = {}
    taken = {-1}  # It stands for an answer of NaN.
    for (label, answer), _ in counts.most_common():
        if label not in classes and answer not in taken:
            classes[label] = answer
            taken.add(answer)
    return {label: label for label in labels if label not in taken} | classes


def _relabelled(pairs: Sequence[Pair], classes: dict[int, int]) -> list[Pair]:
    """A label without a class becomes -2, which no answer is."""
    return [
        (np.array([classes.get(label, -2) for label in truth.tolist()], np.int32), ranked) for truth, ranked in pairs
    ]


def _scores(pairs: Sequence[Pair]) -> np.ndarray:
    return np.array([ShareInTop.score(*pair) for pair in pairs])
