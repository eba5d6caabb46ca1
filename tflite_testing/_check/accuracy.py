"""Measures a check's accuracy on the labelled samples, and holds it to the user's limits."""

import functools
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tflite_testing._compare.accuracy import (
    Chance,
    Pair,
    Relabelling,
    Tally,
    better_constant,
    find_relabelling,
    shuffle_test,
)
from tflite_testing._compare.metrics import AbsoluteError, BadLabel, Metric, Score, ShareInTop, UsersMetric
from tflite_testing._core.calls import Call, Slot
from tflite_testing._core.errors import RequestError
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._core.results import Accuracy
from tflite_testing._core.tensors import Tensors
from tflite_testing._inputs.image_files import ON_BLACK, ON_WHITE
from tflite_testing._inputs.labels import Labels
from tflite_testing._inputs.schedule import Schedule
from tflite_testing._options.table import AccuracyOptions
from tflite_testing._run.comparison import wrong_values
from tflite_testing._run.session import Check

_MOST_SAMPLES, _FEWEST_SAMPLES, _MOST_BYTES = 10_000, 8, 32 << 20
_CLEAR_CORRELATION = 0.8

_DIGITS = 12  # So that one sample in a hundred is a drop of 0.01, and no more.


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


@dataclass(frozen=True)
class _Scoring:
    """The output that the labels are for, how they are read and scored, and how well they fit the reference."""

    slot: Slot
    labels: Labels
    metric: Metric
    fit: LabelFit = LabelFit()
    notes: tuple[Fact, ...] = ()

    def score(self, sample: int, outputs: Tensors) -> Score:
        try:
            return self.metric(self.labels.get(sample), outputs)
        except BadLabel as error:
            raise RequestError(f"labels: {self.labels.place(sample)} {error}.") from None


# A scoring depends only on the reference's answers, so all checks on a plan or on a part of it share one.
_scorings = weakref.WeakKeyDictionary[Schedule, _Scoring]()


def with_accuracy(check: Check, options: AccuracyOptions, labels_name: str | None) -> Check:
    """Adds the accuracy and its findings. Folders of images are taken as labels unasked, and then need not fit."""
    if not check.comparison.outputs or check.device_run.failure:
        return check
    is_asked, schedule = bool(labels_name or options.is_asked), check.reference.schedule.whole
    try:
        scoring = _scorings[schedule] = _scorings.get(schedule) or _settle_scoring(check, options, labels_name)
        slot, accuracy = scoring.slot, _measure(check, scoring, options.metric)
    except RequestError as error:
        if is_asked:
            raise
        return replace(check, notes=(*check.notes, Fact("no_accuracy", error=str(error))))
    check = replace(check, notes=(*check.notes, *scoring.notes))
    if (problem := scoring.fit.problem) and not is_asked:
        check = replace(check, notes=(*check.notes, Fact("folders_do_not_fit", problem=problem)))
    elif problem and not check.comparison.vacuous:
        vacuous = Finding("vacuous", "accuracy", Fact("accuracy_vacuous", problem=problem))
        check = replace(check, comparison=replace(check.comparison, vacuous=vacuous))
    (output,) = (one for one in check.comparison.outputs if (one.signature, one.name) == slot)
    check = check.with_outputs(
        replace(one, accuracy=accuracy) if one is output else one for one in check.comparison.outputs
    )
    if accuracy is None or not (broken := _broken_limits(accuracy, options)):
        return check
    low = Fact(
        "low_accuracy", metric=accuracy.metric, model=accuracy.model, reference=accuracy.reference, limits=broken
    )
    if _is_below(accuracy.reference, options.min_accuracy, accuracy):
        fact = Fact("reference_misses_limit", output=output.name, figures=low)
        fact = Fact("with_transparent_images", problem=fact) if _has_transparency(schedule) else fact
        return check.with_findings([Finding("mismatch", "accuracy", fact, (output.key,))])
    if check.comparison.criteria[slot].numerics.quantization:
        return check.with_findings([wrong_values("accuracy", output, low)])
    fact = Fact("wrong_output", output=output.name, signature=None, figures=low, worst=None, details=())
    return check.with_findings([Finding("mismatch", "accuracy", fact, (output.key,))])


def _measure(check: Check, scoring: _Scoring, metric_name: str) -> Accuracy | None:
    reference, (key, name), tally = check.reference, scoring.slot, Tally(metric_name)
    for call in _labelled_calls(reference.schedule.calls(), key):
        if expected := reference.expected(call):
            actual = check.device_run.outputs(call) or {}
            if name in expected and actual[name].shape != expected[name].shape:
                return None  # That is a finding already.
            tally.add(call.sample, scoring.score(call.sample, expected), scoring.score(call.sample, actual))
    assert reference.schedule.recorded is not None
    accuracy = tally.conclude(functools.partial(reference.schedule.recorded.origin, key), scoring.labels.class_names)
    return accuracy and replace(accuracy, at_chance=scoring.fit.problem is not None)


def _labelled_calls(calls: Iterable[Call], key: str | None = None) -> Iterator[Call]:
    return (call for call in calls if call.kind == "recorded" and not call.again and key in (None, call.signature))


def _settle_scoring(check: Check, options: AccuracyOptions, labels_name: str | None) -> _Scoring:
    """Takes the reading of the labels under which the reference scores best, and tests that score against chance."""
    reference, schedule = check.reference, check.reference.schedule.whole
    firsts = {call.signature: call for call in _labelled_calls(next(schedule.sequences()))}
    count = max(len(labels.readings()) for labels in schedule.labels.values())
    totals: list[tuple[float, _Scoring]] = []
    errors = []
    for number in range(count):
        labels = {
            key: found.readings()[min(number, len(found.readings()) - 1)] for key, found in schedule.labels.items()
        }
        try:
            scoring = _choose(check, options, labels_name, labels, firsts)
            answers = ((call, reference.expected(call)) for call in _labelled_calls(schedule.calls(), scoring.slot[0]))
            total = sum(scoring.score(call.sample, outputs).value for call, outputs in answers if outputs)
            totals.append((-total if options.metric == "mae" else total, scoring))
        except RequestError as error:
            errors.append(error)
    if not totals:
        raise errors[0]
    _, scoring = max(totals, key=lambda entry: entry[0])
    fit = _fit(check, scoring, options.metric)
    notes = [fit.note] if fit.note else []
    if count > 1:
        notes.insert(0, Fact("folder_order", order=scoring.labels.note))
    return replace(scoring, fit=fit, notes=tuple(notes))


def _fit(check: Check, scoring: _Scoring, metric_name: str) -> LabelFit:
    reference, schedule, labels = check.reference, check.reference.schedule.whole, scoring.labels
    calls = [call for call in _labelled_calls(schedule.calls(), scoring.slot[0]) if reference.expected(call)]
    if not calls:
        return LabelFit()
    first = reference.expected(calls[0]) or {}
    chosen = choose_samples(len(calls), scoring.metric.pair(labels.get(calls[0].sample), first))
    pairs = [scoring.metric.pair(labels.get(calls[at].sample), reference.expected(calls[at]) or {}) for at in chosen]
    fit = fit_labels(pairs, scoring.metric, metric_name, first, labels.class_names)
    if fit.problem and _has_transparency(schedule):
        return replace(fit, problem=Fact("with_transparent_images", problem=fit.problem))
    return fit


def _has_transparency(schedule: Schedule) -> bool:
    return bool(schedule.recorded and {ON_WHITE, ON_BLACK} & schedule.recorded.image_changes().keys())


def _choose(
    check: Check, options: AccuracyOptions, labels_name: str | None, labels: dict[str, Labels], firsts: dict[str, Call]
) -> _Scoring:
    """The output that the labels are for: the one of their name, or else the only one that fits them."""
    slots = [
        slot for slot, one in check.comparison.criteria.items() if one.profile and slot[0] in labels.keys() & firsts
    ]
    if not slots:
        raise RequestError("labels: every output is ignored. Take the one that they are for out of ignore_outputs.")
    if options.metric_function and len({key for key, _ in slots}) == 1:
        return _Scoring(slots[0], labels[slots[0][0]], UsersMetric(options.metric_function, options.metric))
    slots = [slot for slot in slots if labels_name in (slot[1], "/".join(slot))] or slots
    metrics = {
        slot: _built_in(check, slot, labels[slot[0]], options.metric) for slot in slots if not options.metric_function
    }
    fitting = [slot for slot, metric in metrics.items() if _fits(check, metric, labels[slot[0]], firsts[slot[0]])]
    if len(fitting) == 1 or len(slots) == 1:
        chosen = (fitting or slots)[0]
        return _Scoring(chosen, labels[chosen[0]], metrics[chosen])
    names = ", ".join("/".join(slot) if len(firsts) > 1 else slot[1] for slot in fitting or slots)
    raise RequestError(
        f"labels: they {'fit each' if fitting or not metrics else 'fit none'} of the outputs {names}. Name their array "
        "after the output, or leave one with signatures or ignore_outputs, or give a metric of your own."
    )


def _built_in(check: Check, slot: Slot, labels: Labels, name: str) -> Metric:
    key, output = slot
    if name == "mae":
        return AbsoluteError(output)
    answers = (values for _, values in check.reference.series(key, output, check.reference.schedule.whole))
    is_probability = all(one.shape[-1:] in ((), (1,)) and ((one >= 0) & (one <= 1)).all() for one in answers)
    class_count = len(labels.class_names)
    return ShareInTop(output, int(name.removeprefix("top")), 0.5 if is_probability else 0.0, class_count)


def _fits(check: Check, metric: Metric, labels: Labels, call: Call) -> bool:
    try:
        metric(labels.get(call.sample), check.reference.expected(call) or {})
    except (BadLabel, RequestError, ValueError):
        return False
    return True


def _broken_limits(accuracy: Accuracy, options: AccuracyOptions) -> list[tuple[str, float]]:
    broken = []
    if _is_below(accuracy.model, options.min_accuracy, accuracy):
        broken.append(("min_accuracy", options.min_accuracy or 0))
    if (limit := options.max_accuracy_drop) is not None and not round(accuracy.drop, _DIGITS) <= limit:
        broken.append(("max_accuracy_drop", limit))
    return broken


def _is_below(value: float, limit: float | None, accuracy: Accuracy) -> bool:
    if limit is None:
        return False
    margin = round(limit - value if accuracy.is_an_error else value - limit, _DIGITS)
    return margin < 0 or math.isnan(margin)
