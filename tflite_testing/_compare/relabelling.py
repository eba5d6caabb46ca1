"""Looks for a one-to-one renumbering of the labels that explains a classifier's answers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tflite_testing._compare.chance import Pair, is_clear_gain, shuffle_test
from tflite_testing._compare.metrics import ShareInTop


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
