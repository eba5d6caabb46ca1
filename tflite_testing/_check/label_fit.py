"""Says whether the labels fit the reference's answers, and the likely cause if they do not."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tflite_testing._compare.chance import Chance, Pair, better_constant, shuffle_test
from tflite_testing._compare.metrics import AbsoluteError, Metric, ShareInTop
from tflite_testing._compare.relabelling import Relabelling, find_relabelling
from tflite_testing._core.errors import RequestError
from tflite_testing._core.findings import Fact
from tflite_testing._core.tensors import Tensors

_MOST_SAMPLES, _FEWEST_SAMPLES, _MOST_BYTES = 10_000, 8, 32 << 20
_CLEAR_CORRELATION = 0.8


@dataclass(frozen=True)
class LabelFit:
    """`problem` says why accuracy means nothing here. `note` is a lesser doubt."""

    problem: Fact | None = None
    note: Fact | None = None


def choose_samples(count: int, first: Pair) -> list[int]:
    """Returns the positions of as many samples as there is time and memory for."""
    size = sum(array.nbytes for part in first for array in (part.values() if isinstance(part, dict) else [part]))
    affordable = min(max(_MOST_BYTES // max(size, 1), _FEWEST_SAMPLES), _MOST_SAMPLES)
    return sorted(np.random.default_rng(0).permutation(count)[:affordable].tolist())


def fit_labels(pairs: Sequence[Pair], metric: Metric, name: str, outputs: Tensors, names: Sequence[str]) -> LabelFit:
    """`name` is the metric's, `outputs` are those of any sample, and `names` are the classes', if they have any."""

    def shown(score: float) -> float:
        return abs(score) if isinstance(metric, AbsoluteError) else score

    try:
        score = float(np.mean([metric.score(*pair) for pair in pairs]))
        chance = shuffle_test(pairs, metric.score, metric.perfect) or _blind_guess(pairs, metric, score, outputs)
    except RequestError:  # A user's metric need not take another sample's label.
        return LabelFit()
    scored = Fact("reference_score", metric=name, score=shown(score), samples=len(pairs))
    relabelling = find_relabelling(pairs) if isinstance(metric, ShareInTop) and score < 1 else None
    cause = _relabelled(relabelling, names, name) if relabelling else None
    if isinstance(metric, AbsoluteError) and (constant := better_constant(pairs)) is not None:
        # In a far larger or smaller unit, a shuffle hardly changes the error, but the two still rise together.
        is_related = (chance and chance.is_significant) or _correlation(pairs) > _CLEAR_CORRELATION
        cause = Fact("labels_in_other_unit") if is_related else Fact("labels_unrelated", may_be_weak=False)
        return LabelFit(Fact("no_better_than_constant", score=scored, metric=name, level=constant, cause=cause))
    if chance is None:
        return LabelFit()
    level = shown(chance.level)
    if not chance.is_beaten:
        cause = cause or Fact("labels_unrelated", may_be_weak=round(chance.score - chance.level, 9) > 0)
        return LabelFit(Fact("at_chance", score=scored, metric=name, level=level, is_above=False, cause=cause))
    # A wrong order leaves some classes in place, and those alone may lift the score above chance.
    if relabelling and score - chance.level < relabelling.score - score:
        return LabelFit(Fact("at_chance", score=scored, metric=name, level=level, is_above=True, cause=cause))
    if relabelling:
        return LabelFit(note=Fact("other_labels_fit_better", score=scored, cause=cause))
    if not chance.is_significant:
        return LabelFit(note=Fact("too_few_for_chance", score=scored, metric=name, level=level))
    return LabelFit()


def _blind_guess(pairs: Sequence[Pair], metric: Metric, score: float, outputs: Tensors) -> Chance | None:
    """Stands in for the shuffle test where all labels score alike, as in a test set of one class."""
    if isinstance(metric, ShareInTop):
        classes = metric.count_classes(outputs)
        level = metric.k / classes if classes else 0.0
        spread = (level * (1 - level) / len(pairs)) ** 0.5
        return Chance(score, level, 1.0, is_significant=score > level + 3 * spread + 1 / len(pairs) or score == 1)
    never_scores = not any(metric.score(*pair) for pair in pairs)
    labels_vary = any(not np.array_equal(label, pairs[0][0]) for label, _ in pairs)
    return Chance(0.0, 0.0, 0.0, is_significant=False) if never_scores and labels_vary else None


def _relabelled(relabelling: Relabelling, names: Sequence[str], metric: str) -> Fact:
    moves = [
        (names[label] if names else int(label), int(answer))
        for label, answer in sorted(relabelling.classes.items())
        if label != answer
    ]
    shift, score = relabelling.shift, relabelling.score
    return Fact("relabelling", shift=shift, moves=moves, by_folder=bool(names), metric=metric, score=score)


def _correlation(pairs: Sequence[Pair]) -> float:
    """Returns the correlation of labels and answers over the samples, or NaN if either is constant."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(np.corrcoef([(np.mean(label), np.mean(answer)) for label, answer in pairs], rowvar=False)[0, 1])
