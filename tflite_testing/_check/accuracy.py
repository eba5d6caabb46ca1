"""Measures a check's accuracy on the labelled samples, and compares it with the user's limits.

It also works out which output the labels are for, and tests that the reference does better than chance on them.
"""

import functools
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tflite_testing._compare.accuracy import (
    AccuracyTally,
    Chance,
    Pair,
    Relabelling,
    better_constant,
    find_relabelling,
    shuffle_test,
)
from tflite_testing._compare.dataset_metric import DatasetMetric
from tflite_testing._compare.metrics import AbsoluteError, BadLabel, CustomMetric, Metric, Score, TopKAccuracy
from tflite_testing._core.calls import Call, Slot
from tflite_testing._core.errors import RequestError
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._core.results import Accuracy, Gate
from tflite_testing._core.tensors import Tensors
from tflite_testing._inputs.image_files import ON_BLACK, ON_WHITE
from tflite_testing._inputs.labels import Labels
from tflite_testing._inputs.schedule import Schedule
from tflite_testing._options.table import AccuracyOptions
from tflite_testing._run.comparison import wrong_values
from tflite_testing._run.session import Check

_MAX_SAMPLES, _MIN_SAMPLES, _MAX_BYTES = 10_000, 8, 32 << 20  # For the test against chance.
_CLEAR_CORRELATION = 0.8  # Labels that correlate this well with the answers are taken to be in another unit.
_DIGITS = 12  # Differences are rounded, so that one sample in a hundred is a drop of exactly 0.01.


@dataclass(frozen=True)
class LabelFit:
    """How well the labels fit the reference. A `problem` makes accuracy meaningless; a `note` is a lesser doubt."""

    problem: Fact | None = None
    note: Fact | None = None


def _choose_samples(count: int, first: Pair) -> list[int]:
    """Picks, out of `count` labelled samples, those on which to test whether the reference does better than guessing.

    Returns their positions. They are chosen at random, and are as many as fit in memory if each is as large as `first`.
    """
    size = sum(array.nbytes for part in first for array in (part.values() if isinstance(part, dict) else [part]))
    affordable = min(max(_MAX_BYTES // max(size, 1), _MIN_SAMPLES), _MAX_SAMPLES)
    return sorted(np.random.default_rng(0).permutation(count)[:affordable].tolist())


def fit_labels(
    pairs: Sequence[Pair], metric: Metric, metric_name: str, outputs: Tensors, class_names: Sequence[str]
) -> LabelFit:
    """Tests whether the reference's answers beat chance on the labels, and finds the likely cause if they do not.

    `metric_name` is for the messages. `outputs` are those of any sample. `class_names` may be empty.
    """

    def shown(score: float) -> float:
        return abs(score) if isinstance(metric, AbsoluteError) else score

    try:
        score = float(np.mean([metric.score(*pair) for pair in pairs]))
        chance = shuffle_test(pairs, metric.score, metric.perfect) or _against_uniform_guess(
            pairs, metric, score, outputs
        )
    except RequestError:  # A user's metric may reject another sample's label, so it cannot be tested.
        return LabelFit()
    scored = Fact("reference_score", metric=metric_name, score=shown(score), samples=len(pairs))
    relabelling = find_relabelling(pairs) if isinstance(metric, TopKAccuracy) and score < 1 else None
    cause = _relabelling_fact(relabelling, class_names, metric_name) if relabelling else None
    if isinstance(metric, AbsoluteError) and (constant := better_constant(pairs)) is not None:
        # If the labels' unit is far off, shuffling hardly changes the error, but labels and answers still correlate.
        is_related = (chance and chance.is_significant) or _correlation(pairs) > _CLEAR_CORRELATION
        cause = Fact("labels_in_other_unit") if is_related else Fact("labels_unrelated", may_be_weak=False)
        return LabelFit(Fact("no_better_than_constant", score=scored, metric=metric_name, level=constant, cause=cause))
    if chance is None:
        return LabelFit()
    level = shown(chance.level)
    if not chance.is_beaten:
        cause = cause or Fact("labels_unrelated", may_be_weak=round(chance.score - chance.level, 9) > 0)
        return LabelFit(Fact("at_chance", score=scored, metric=metric_name, level=level, is_above=False, cause=cause))
    # A wrong order leaves some classes in place, and those alone may lift the score above chance. So the labels also
    # fail if renumbering them more than doubles the lead over chance.
    if relabelling and score - chance.level < relabelling.score - score:
        return LabelFit(Fact("at_chance", score=scored, metric=metric_name, level=level, is_above=True, cause=cause))
    if relabelling:
        return LabelFit(note=Fact("other_labels_fit_better", score=scored, cause=cause))
    if not chance.is_significant:
        return LabelFit(note=Fact("too_few_for_chance", score=scored, metric=metric_name, level=level))
    return LabelFit()


def _fit_labels_to_dataset(metric: DatasetMetric, labels: Sequence[np.ndarray], outputs: Sequence[Tensors]) -> LabelFit:
    """Does the same as `fit_labels` for a metric that scores all samples at once."""
    if (scores := metric.shuffled_scores(labels, outputs)) is None or scores.is_significant:
        return LabelFit()
    labels_vary = any(not np.array_equal(label, labels[0]) for label in labels)
    if not scores.labels_matter and (scores.score or not labels_vary):
        return LabelFit()
    name, level = metric.name, scores.level
    scored = Fact("reference_score", metric=name, score=scores.score, samples=len(labels))
    if scores.labels_matter and scores.is_best:
        return LabelFit(note=Fact("too_few_for_chance", score=scored, metric=name, level=level))
    cause = (
        Fact("metric_is_reversed") if scores.is_worst else Fact("labels_unrelated", may_be_weak=scores.score > level)
    )
    return LabelFit(Fact("at_chance", score=scored, metric=name, level=level, is_above=False, cause=cause))


def _against_uniform_guess(pairs: Sequence[Pair], metric: Metric, score: float, outputs: Tensors) -> Chance | None:
    """Compares the score with a uniform guess, for when shuffling changes nothing, as in a test set of one class.

    For another metric than top-k, it reports chance only if every score is 0 although the labels vary.
    """
    if isinstance(metric, TopKAccuracy):
        classes = metric.count_classes(outputs)
        level = metric.k / classes if classes else 0.0
        spread = (level * (1 - level) / len(pairs)) ** 0.5
        return Chance(score, level, 1.0, is_significant=score > level + 3 * spread + 1 / len(pairs) or score == 1)
    never_scores = not any(metric.score(*pair) for pair in pairs)
    labels_vary = any(not np.array_equal(label, pairs[0][0]) for label, _ in pairs)
    return Chance(0.0, 0.0, 0.0, is_significant=False) if never_scores and labels_vary else None


def _relabelling_fact(relabelling: Relabelling, names: Sequence[str], metric: str) -> Fact:
    """Returns a fact that describes how the labels should be renumbered."""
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
    """The output that the labels are for, the labels and their metric, and how well they fit the reference."""

    slot: Slot
    labels: Labels
    metric: Metric | DatasetMetric
    fit: LabelFit = LabelFit()
    notes: tuple[Fact, ...] = ()

    def total(self, answers: Iterable[tuple[int, Tensors]]) -> float:
        """Returns one score for the outputs of many samples, each given with the sample's index."""
        if not isinstance(self.metric, DatasetMetric):
            return sum(self.score(sample, outputs).value for sample, outputs in answers)
        by_sample = dict(answers)
        return self.metric(list(map(self.labels.get, by_sample)), list(by_sample.values()))

    def score(self, sample: int, outputs: Tensors) -> Score:
        assert not isinstance(self.metric, DatasetMetric)
        try:
            return self.metric(self.labels.get(sample), outputs)
        except BadLabel as error:
            raise RequestError(f"labels: {self.labels.place(sample)} {error}.") from None


# A scoring depends only on the reference's answers, so all checks on a schedule, or on a subset of it, share one.
_scorings = weakref.WeakKeyDictionary[Schedule, _Scoring]()


def with_accuracy(check: Check, options: AccuracyOptions, labels_name: str | None) -> Check:
    """Returns the check with the accuracy of its labelled output, and a finding if that misses a limit.

    Folders of images count as labels even if the user did not ask for accuracy. Labels that do not fit then cause only
    a note, and not an error or a vacuous test.
    """
    if not check.comparison.outputs or check.device_run.failure:
        return check
    is_asked, schedule = bool(labels_name or options.is_asked), check.reference.schedule.whole
    try:
        scoring = _scorings[schedule] = _scorings.get(schedule) or _best_scoring(check, options, labels_name)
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
    (output,) = (result for result in check.comparison.outputs if (result.signature, result.name) == slot)
    check = check.with_outputs(
        replace(result, accuracy=accuracy) if result is output else result for result in check.comparison.outputs
    )
    if accuracy is None:
        return check
    check = replace(check, gates=(*check.gates, *_gates(accuracy, options, output.key)))
    if not (missed := _missed_limits(accuracy, options)):
        return check
    low = Fact(
        "low_accuracy", metric=accuracy.metric, model=accuracy.model, reference=accuracy.reference, limits=missed
    )
    if _is_worse(accuracy.reference, options.min_accuracy, accuracy):
        fact = Fact("reference_misses_limit", output=output.label, figures=low)
        if _has_transparency(schedule):
            fact = Fact("with_transparent_images", problem=fact)
        return check.with_findings([Finding("mismatch", "accuracy", fact, (output.key,))])
    if check.comparison.criteria[slot].numerics.quantization:
        return check.with_findings([wrong_values("accuracy", output, low)])
    fact = Fact("wrong_output", output=output.label, signature=None, figures=low, worst=None, details=())
    return check.with_findings([Finding("mismatch", "accuracy", fact, (output.key,))])


def _measure(check: Check, scoring: _Scoring, metric_name: str) -> Accuracy | None:
    """Scores the reference and the model on the labelled samples. Returns None if there is nothing to compare."""
    reference, (key, name), tally = check.reference, scoring.slot, AccuracyTally(metric_name)
    whole_dataset = []
    for call in _labelled_calls(reference.schedule.calls(), key):
        if expected := reference.expected(call):
            actual = check.device_run.outputs(call) or {}
            if name in expected and actual[name].shape != expected[name].shape:
                return None  # The wrong shape is a finding already.
            if isinstance(scoring.metric, DatasetMetric):
                whole_dataset.append((scoring.labels.get(call.sample), expected, actual))
            else:
                tally.add(call.sample, scoring.score(call.sample, expected), scoring.score(call.sample, actual))
    assert reference.schedule.recorded is not None
    accuracy = tally.conclude(functools.partial(reference.schedule.recorded.origin, key), scoring.labels.class_names)
    if whole_dataset and isinstance(scoring.metric, DatasetMetric):
        accuracy = scoring.metric.accuracy(*zip(*whole_dataset, strict=True))
    return accuracy and replace(accuracy, at_chance=scoring.fit.problem is not None)


def _labelled_calls(calls: Iterable[Call], key: str | None = None) -> Iterator[Call]:
    return (call for call in calls if call.kind == "recorded" and not call.again and key in (None, call.signature))


def _best_scoring(check: Check, options: AccuracyOptions, labels_name: str | None) -> _Scoring:
    """Picks the numbering of the labels under which the reference scores best, and tests that against chance."""
    reference, schedule = check.reference, check.reference.schedule.whole
    first_calls = {call.signature: call for call in _labelled_calls(next(schedule.sequences()))}
    reading_count = max(len(labels.readings()) for labels in schedule.labels.values())
    totals: list[tuple[float, _Scoring]] = []
    errors = []
    for number in range(reading_count):
        labels = {
            key: found.readings()[min(number, len(found.readings()) - 1)] for key, found in schedule.labels.items()
        }
        try:
            scoring = _choose_output(check, options, labels_name, labels, first_calls)
            answers = ((call, reference.expected(call)) for call in _labelled_calls(schedule.calls(), scoring.slot[0]))
            total = scoring.total((call.sample, outputs) for call, outputs in answers if outputs)
            totals.append((-total if options.metric == "mae" else total, scoring))
        except RequestError as error:
            errors.append(error)
    if not totals:
        raise errors[0]
    _, scoring = max(totals, key=lambda entry: entry[0])
    fit = _test_against_chance(check, scoring, options.metric)
    notes = [fit.note] if fit.note else []
    if reading_count > 1:
        notes.insert(0, Fact("folder_order", order=scoring.labels.note))
    return replace(scoring, fit=fit, notes=tuple(notes))


def _test_against_chance(check: Check, scoring: _Scoring, metric_name: str) -> LabelFit:
    """Tests the reference against chance, on a subset of all labelled samples, whichever ones the device ran."""
    reference, schedule, labels = check.reference, check.reference.schedule.whole, scoring.labels
    calls = [call for call in _labelled_calls(schedule.calls(), scoring.slot[0]) if reference.expected(call)]
    if not calls:
        return LabelFit()
    if isinstance(scoring.metric, DatasetMetric):
        outputs = [reference.expected(call) or {} for call in calls]
        return _fit_labels_to_dataset(scoring.metric, [labels.get(call.sample) for call in calls], outputs)
    first = reference.expected(calls[0]) or {}
    chosen = _choose_samples(len(calls), scoring.metric.pair(labels.get(calls[0].sample), first))
    pairs = [scoring.metric.pair(labels.get(calls[at].sample), reference.expected(calls[at]) or {}) for at in chosen]
    fit = fit_labels(pairs, scoring.metric, metric_name, first, labels.class_names)
    if fit.problem and _has_transparency(schedule):
        return replace(fit, problem=Fact("with_transparent_images", problem=fit.problem))
    return fit


def _has_transparency(schedule: Schedule) -> bool:
    return bool(schedule.recorded and {ON_WHITE, ON_BLACK} & schedule.recorded.image_changes().keys())


def _choose_output(
    check: Check,
    options: AccuracyOptions,
    labels_name: str | None,
    labels: dict[str, Labels],
    first_calls: dict[str, Call],
) -> _Scoring:
    """Returns the scoring for the labelled output: the one named like the labels, or else the only one they fit.

    `labels` and `first_calls` are by signature. Raises RequestError if several outputs fit, or none of several.
    """
    slots = [
        slot
        for slot, criteria in check.comparison.criteria.items()
        if criteria.profile and slot[0] in labels.keys() & first_calls
    ]
    if not slots:
        raise RequestError("labels: every output is ignored. Remove the labelled output from ignore_outputs.")
    if options.metric_function and len({key for key, _ in slots}) == 1:
        kind = DatasetMetric if options.scores_whole_dataset else CustomMetric
        return _Scoring(slots[0], labels[slots[0][0]], kind(options.metric_function, options.metric))
    slots = [slot for slot in slots if labels_name in (slot[1], "/".join(slot))] or slots
    metrics = {
        slot: _built_in_metric(check, slot, labels[slot[0]], options.metric)
        for slot in slots
        if not options.metric_function
    }
    fitting = [slot for slot, metric in metrics.items() if _fits(check, metric, labels[slot[0]], first_calls[slot[0]])]
    if len(fitting) == 1 or len(slots) == 1:
        chosen = (fitting or slots)[0]
        return _Scoring(chosen, labels[chosen[0]], metrics[chosen])
    names = ", ".join("/".join(slot) if len(first_calls) > 1 else slot[1] for slot in fitting or slots)
    how_many = "each" if fitting or not metrics else "none"
    raise RequestError(
        f"labels: the labels fit {how_many} of the outputs {names}. Name the array of labels after its output, "
        "select one output with signatures or ignore_outputs, or give a metric of your own."
    )


def _built_in_metric(check: Check, slot: Slot, labels: Labels, name: str) -> Metric:
    """Returns the built-in metric called `name` for an output.

    A single score is divided into two classes at 0.5 if the reference stays within 0 to 1, and otherwise at 0.
    """
    key, output = slot
    if name == "mae":
        return AbsoluteError(output)
    answers = (values for _, values in check.reference.series(key, output, check.reference.schedule.whole))
    is_probability = all(
        answer.shape[-1:] in ((), (1,)) and ((answer >= 0) & (answer <= 1)).all() for answer in answers
    )
    class_count = len(labels.class_names)
    return TopKAccuracy(output, int(name.removeprefix("top")), 0.5 if is_probability else 0.0, class_count)


def _fits(check: Check, metric: Metric, labels: Labels, call: Call) -> bool:
    try:
        metric(labels.get(call.sample), check.reference.expected(call) or {})
    except (BadLabel, RequestError, ValueError):
        return False
    return True


def _gates(accuracy: Accuracy, options: AccuracyOptions, output: str) -> Iterator[Gate]:
    if options.min_accuracy is not None:
        name = f"min_accuracy ({accuracy.metric})"
        yield Gate(name, output, accuracy.model, options.min_accuracy, is_maximum=accuracy.is_error_metric)
    if options.max_accuracy_drop is not None:
        name = f"max_accuracy_drop ({accuracy.metric})"
        yield Gate(name, output, round(accuracy.drop, _DIGITS), options.max_accuracy_drop, is_maximum=True)


def _missed_limits(accuracy: Accuracy, options: AccuracyOptions) -> list[tuple[str, float]]:
    """Returns the name and value of each accuracy limit that the model misses."""
    missed = []
    if _is_worse(accuracy.model, options.min_accuracy, accuracy):
        missed.append(("min_accuracy", options.min_accuracy or 0))
    if (limit := options.max_accuracy_drop) is not None and not round(accuracy.drop, _DIGITS) <= limit:
        missed.append(("max_accuracy_drop", limit))
    return missed


def _is_worse(value: float, limit: float | None, accuracy: Accuracy) -> bool:
    """Returns whether a metric's value is NaN or worse than `limit`. For an error metric, worse means larger."""
    if limit is None:
        return False
    margin = round(limit - value if accuracy.is_error_metric else value - limit, _DIGITS)
    return margin < 0 or math.isnan(margin)
