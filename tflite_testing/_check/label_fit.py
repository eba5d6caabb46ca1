"""Says whether the labels fit the reference's answers, and the likely cause if they do not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tflite_testing._compare.chance import Chance, Pair, better_constant, shuffle_test
from tflite_testing._compare.metrics import AbsoluteError, Metric, ShareInTop
from tflite_testing._compare.relabelling import Relabelling, find_relabelling
from tflite_testing._core.accuracy import format_metric
from tflite_testing._core.errors import RequestError
from tflite_testing._core.prose import counted, first_few
from tflite_testing._core.tensors import Tensors

_MOST_SAMPLES, _FEWEST_SAMPLES, _MOST_BYTES = 10_000, 8, 32 << 20
_CLEAR_CORRELATION = 0.8
_UNRELATED = (
    "The labels and the samples look unrelated. Check that they are in the same order, that the inputs are scaled as "
    "in training (input_ranges, for images), and that the model is trained."
)


@dataclass(frozen=True)
class LabelFit:
    """`problem` says why accuracy means nothing here. `note` is a lesser doubt."""

    problem: str | None = None
    note: str | None = None


def choose_samples(count: int, first: Pair) -> list[int]:
    """Returns the positions of as many samples as there is time and memory for."""
    size = sum(array.nbytes for part in first for array in (part.values() if isinstance(part, dict) else [part]))
    affordable = min(max(_MOST_BYTES // max(size, 1), _FEWEST_SAMPLES), _MOST_SAMPLES)
    return sorted(np.random.default_rng(0).permutation(count)[:affordable].tolist())


def fit_labels(pairs: Sequence[Pair], metric: Metric, name: str, outputs: Tensors, names: Sequence[str]) -> LabelFit:
    """`name` is the metric's, `outputs` are those of any sample, and `names` are the classes', if they have any."""

    def show(score: float) -> str:
        return format_metric(name, abs(score) if isinstance(metric, AbsoluteError) else score)

    try:
        score = float(np.mean([metric.score(*pair) for pair in pairs]))
        chance = shuffle_test(pairs, metric.score, metric.perfect) or _blind_guess(pairs, metric, score, outputs)
    except RequestError:  # A user's metric need not take another sample's label.
        return LabelFit()
    start = f"The reference's {name} is {show(score)} on {counted(len(pairs), 'sample')}"
    relabelling = find_relabelling(pairs) if isinstance(metric, ShareInTop) and score < 1 else None
    cause = f"{_describe(relabelling, names)} It would then be {show(relabelling.score)}." if relabelling else None
    if isinstance(metric, AbsoluteError) and (constant := better_constant(pairs)) is not None:
        # In a far larger or smaller unit, a shuffle hardly changes the error, but the two still rise together.
        is_related = (chance and chance.is_significant) or _correlation(pairs) > _CLEAR_CORRELATION
        cause = (
            "The answers follow the labels, so check that both have the same unit and scale." if is_related else None
        )
        return LabelFit(f"{start}, which is no better than a constant guess ({show(constant)}). {cause or _UNRELATED}")
    if chance is None:
        return LabelFit()
    if not chance.is_beaten:
        if cause is None and round(chance.score - chance.level, 9) > 0:
            cause = f"{_UNRELATED} If the model is only weak, give more samples."
        return LabelFit(f"{start}, which is no better than chance ({show(chance.level)}). {cause or _UNRELATED}")
    # A wrong order leaves some classes in place, and those alone may lift the score above chance.
    if relabelling and score - chance.level < relabelling.score - score:
        return LabelFit(f"{start}, which is little better than chance ({show(chance.level)}). {cause}")
    if relabelling:
        return LabelFit(note=f"{start}. {cause}")
    if not chance.is_significant:
        return LabelFit(note=f"{start}, which are too few to tell that from chance ({show(chance.level)}).")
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


def _describe(relabelling: Relabelling, names: Sequence[str]) -> str:
    if relabelling.shift == -1:
        return "The labels seem to count from 1, and the model's classes from 0. Subtract 1 from each label."
    if relabelling.shift == 1:
        return "The model seems to have one more class at index 0, such as a background. Add 1 to each label."
    moves = first_few(list(_moves(relabelling, names)), 5)
    fix = "Name each folder by its class's index." if names else "Renumber the labels."
    return f"The labels seem to be in another order than the model's classes: {moves}. {fix}"


def _moves(relabelling: Relabelling, names: Sequence[str]) -> Iterator[str]:
    for label, answer in sorted(relabelling.classes.items()):
        if label != answer:
            yield f"{f'folder {names[label]}' if names else f'label {label}'} is class {answer}"


def _correlation(pairs: Sequence[Pair]) -> float:
    """Returns the correlation of labels and answers over the samples, or NaN if either is constant."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(np.corrcoef([(np.mean(label), np.mean(answer)) for label, answer in pairs], rowvar=False)[0, 1])
