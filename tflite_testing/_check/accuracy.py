"""Measures a check's accuracy on the labelled samples, and holds it to the user's limits."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tflite_testing._base.accuracy import Accuracy
from tflite_testing._base.calls import Call, Slot
from tflite_testing._base.errors import RequestError
from tflite_testing._base.options import AccuracyOptions
from tflite_testing._base.results import Finding
from tflite_testing._base.tensors import Tensors
from tflite_testing._check.session import Check
from tflite_testing._compare.accuracy import Tally
from tflite_testing._compare.metrics import AbsoluteError, BadLabel, Score, ShareInTop, UsersMetric
from tflite_testing._inputs.labels import Labels

_Metric = Callable[[np.ndarray, Tensors], Score]
_DIGITS = 12  # So that one sample in a hundred is a drop of 0.01, and no more.


def with_accuracy(check: Check, options: AccuracyOptions, labels_name: str | None) -> Check:
    """Folders of pictures are taken as labels unasked, and then need not fit."""
    if not check.judgement.outputs or check.recording.failure:
        return check
    try:
        slot, accuracy = _measure(check, options, labels_name)
    except RequestError as error:
        if labels_name or options.is_asked:
            raise
        return replace(check, notes=(*check.notes, f"No accuracy was measured. {error}"))
    (output,) = (one for one in check.judgement.outputs if (one.signature, one.name) == slot)
    measured = replace(output, accuracy=accuracy)
    if accuracy and (broken := _broken_limits(accuracy, options)):
        summary = (
            f"has a {accuracy.metric} of {accuracy.show(accuracy.model)} against the reference's "
            f"{accuracy.show(accuracy.reference)}, where {' and '.join(broken)}"
            f"{f', and {output.summary}' * (output.verdict == 'mismatch')}"
        )
        is_the_reference = _is_below(accuracy.reference, options.min_accuracy, accuracy)
        if output.verdict == "mismatch" or (
            check.judgement.criteria[slot].numerics.quantization and not is_the_reference
        ):
            measured = measured.judged(False, summary)
        else:  # No op is to blame.
            cause = " The reference is past that limit too, so check the labels and the inputs." * is_the_reference
            finding = Finding("mismatch", f"Output {output.name} {summary}.{cause}", ("/".join(slot),))
            judgement = replace(check.judgement, other_findings=(*check.judgement.other_findings, finding))
            check = replace(check, judgement=judgement)
    return check.with_outputs(measured if one is output else one for one in check.judgement.outputs)


def _measure(check: Check, options: AccuracyOptions, labels_name: str | None) -> tuple[Slot, Accuracy | None]:
    plan, reference = check.reference.plan, check.reference
    calls = functools.partial(filter, lambda call: call.kind == "recorded" and not call.again)
    firsts = {call.signature: call for call in calls(next(plan.episodes()))}
    slot, metric = _choose(check, options, labels_name, firsts)
    key, labels, tally = slot[0], plan.labels[slot[0]], Tally(options.metric)
    for call in calls(plan.calls()):
        if call.signature == key and (expected := reference.expected(call)):
            actual, label = check.recording.outputs(call) or {}, labels.get(call.sample)
            if any(actual[name].shape != expected[name].shape for name in expected if (key, name) == slot):
                return slot, None  # That is a finding already.
            try:
                tally.add(call.sample, metric(label, expected), metric(label, actual))
            except BadLabel as error:
                raise RequestError(f"labels: {labels.place(call.sample)} {error}.") from None
    assert plan.recorded is not None
    return slot, tally.conclude(functools.partial(plan.recorded.origin, key), labels.class_names)


def _choose(
    check: Check, options: AccuracyOptions, labels_name: str | None, firsts: dict[str, Call]
) -> tuple[Slot, _Metric]:
    """The output that the labels are for: the one of their name, or else the only one that fits them."""
    labels = check.reference.plan.labels
    slots = [
        slot for slot, one in check.judgement.criteria.items() if one.profile and slot[0] in labels.keys() & firsts
    ]
    if not slots:
        raise RequestError("labels: every output is ignored. Take the one that they are for out of ignore_outputs.")
    if options.metric_function and len({key for key, _ in slots}) == 1:
        return slots[0], UsersMetric(options.metric_function, options.metric)
    slots = [slot for slot in slots if labels_name in (slot[1], "/".join(slot))] or slots
    metrics = {} if options.metric_function else {slot: _built_in(check, slot, options.metric) for slot in slots}
    fitting = [slot for slot, metric in metrics.items() if _fits(check, metric, labels[slot[0]], firsts[slot[0]])]
    if len(fitting) == 1 or len(slots) == 1:
        return (chosen := (fitting or slots)[0]), metrics[chosen]
    names = ", ".join("/".join(slot) if len(firsts) > 1 else slot[1] for slot in fitting or slots)
    raise RequestError(
        f"labels: they {'fit each' if fitting or not metrics else 'fit none'} of the outputs {names}. Name their array "
        "after the output, or leave one with signatures or ignore_outputs, or give a metric of your own."
    )


def _built_in(check: Check, slot: Slot, name: str) -> _Metric:
    key, output = slot
    if name == "mae":
        return AbsoluteError(output)
    answers = (values for _, values in check.reference.series(key, output))
    is_probability = all(one.shape[-1:] in ((), (1,)) and ((one >= 0) & (one <= 1)).all() for one in answers)
    class_count = len(check.reference.plan.labels[key].class_names)
    return ShareInTop(output, int(name.removeprefix("top")), 0.5 if is_probability else 0.0, class_count)


def _fits(check: Check, metric: _Metric, labels: Labels, call: Call) -> bool:
    try:
        metric(labels.get(call.sample), check.reference.expected(call) or {})
    except (BadLabel, RequestError, ValueError):
        return False
    return True


def _broken_limits(accuracy: Accuracy, options: AccuracyOptions) -> list[str]:
    broken = []
    if _is_below(accuracy.model, options.min_accuracy, accuracy):
        broken.append(f"min_accuracy is {accuracy.show(options.min_accuracy or 0)}")
    if (limit := options.max_accuracy_drop) is not None and not round(accuracy.drop, _DIGITS) <= limit:
        broken.append(f"max_accuracy_drop is {limit:g}")
    return broken


def _is_below(value: float, limit: float | None, accuracy: Accuracy) -> bool:
    if limit is None:
        return False
    margin = round(limit - value if accuracy.is_an_error else value - limit, _DIGITS)
    return margin < 0 or math.isnan(margin)
