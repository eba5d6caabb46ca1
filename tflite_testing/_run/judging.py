"""Judges a recording against its reference. The model does not run here."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tflite_testing._compare.custom import CustomJudge
from tflite_testing._compare.judge import Criteria, NoiseCheck, OutputJudge, Witness
from tflite_testing._compare.values import forgive
from tflite_testing._core.calls import Call, Slot
from tflite_testing._core.results import Finding, OutputResult
from tflite_testing._core.tensors import is_inexact
from tflite_testing._inputs.plan import FixedPlan
from tflite_testing._options.table import VerdictOptions
from tflite_testing._reference.reference import Reference
from tflite_testing._run.running import Recording
from tflite_testing._workers.worker import Worker

REAL_SAMPLES = "Give real samples with input_data, or better ranges with input_ranges or input_values"
_NOTHING_FOR_COMPARE = (
    "The test is vacuous: the compare function found nothing to compare in any sample. Give real ones with input_data."
)
_TOO_SENSITIVE = (
    "The reference is chaotic or ill-conditioned on these inputs, so a wrong model would look the same. Give real "
    "samples with input_data, test an earlier tensor with output_layer or fewer steps, or leave the output out with "
    "ignore_outputs."
)


@dataclass(frozen=True)
class Judgement:
    """`vacuous` says why a pass would mean nothing, on any device. `witnesses` show each output at its worst."""

    criteria: dict[Slot, Criteria]
    vacuous: Finding | None
    outputs: tuple[OutputResult, ...] = ()
    witnesses: dict[Slot, Witness] = field(default_factory=dict)
    first_rejected: Call | None = None  # By the user's compare function.
    other_findings: tuple[Finding, ...] = ()

    def findings(self) -> tuple[Finding, ...]:
        several_signatures = len({key for key, _ in self.criteria}) > 1
        return (*self.other_findings, *_mismatches(self.outputs, several_signatures))

    def failing_call(self) -> Call | None:
        """The one that shows a mismatch most clearly."""
        wrong = [(output.signature, output.name) for output in self.outputs if output.verdict == "mismatch"]
        witnesses = [self.witnesses[slot] for slot in wrong if slot in self.witnesses]
        clearest = max(witnesses, key=lambda witness: (witness.call.fresh, witness.badness), default=None)
        return self.first_rejected or (clearest.call if clearest else None)


def judge(
    recording: Recording,
    reference: Reference,
    criteria: dict[Slot, Criteria],
    verdict: VerdictOptions,
    worker: Worker | None = None,
) -> Judgement:
    """With a `worker`, a value that fails a default rule may be excused by the reference's own noise."""

    def noise(name: str, criteria: Criteria) -> NoiseCheck | None:
        numerics = criteria.numerics
        if (
            not worker
            or numerics.random
            or not (numerics.from_floats or (criteria.profile and is_inexact(criteria.profile.dtype)))
        ):
            return None
        return functools.partial(reference.unexplained, worker, name, numerics.from_floats == "choice")

    is_replay = isinstance(reference.plan, FixedPlan)  # One sample by design.
    why = None if is_replay else _vacuity(list(criteria.values()))
    vacuous = Finding("vacuous", why) if why else None
    failures = (recording.failure,) if recording.failure else ()
    if failures and not recording.calls:
        return Judgement(criteria, None, other_findings=failures)
    judged = {slot: one for slot, one in criteria.items() if one.profile is not None}
    compare = verdict.compare_function
    judges = {} if compare else {slot: OutputJudge(one, noise(slot[1], one)) for slot, one in judged.items()}
    customs = {key: CustomJudge(compare, verdict.compare or "") for key, _ in judged} if compare else {}
    for call in reference.plan.calls():
        key, answers, got = call.signature, reference.expected(call) or {}, recording.outputs(call)
        if got is None:
            continue
        expected, slack = {name: answers[name] for name in answers if (key, name) in judged}, reference.slack(call)
        actual = {name: forgive(expected[name], got[name], slack.get(name)) for name in expected}
        for name in expected if judges else ():
            judges[key, name].add(call, expected[name], actual[name])
        if customs and expected:
            # Hard inputs make ties, which quantization noise breaks at random.
            quantized = any(one.numerics.quantization for one in criteria.values() if one.blank.signature == key)
            customs[key].add(call, expected, actual, only_for_nan=quantized and not call.ordinary)
    outputs = [
        judges[slot].conclude() if slot in judges else _without_rule(criteria[slot], customs) for slot in criteria
    ]
    idle = customs and not any(one.calls for one in customs.values())
    drowned = [
        Finding("vacuous", f"Output {name} {one.inconclusive}.\n{_TOO_SENSITIVE}", (f"{key}/{name}",))
        for (key, name), one in judges.items()
        if one.inconclusive
    ]
    return Judgement(
        criteria,
        None if failures else vacuous,  # A failure to run shows enough.
        tuple(map(_without_signal, outputs) if vacuous else outputs),
        witnesses={slot: one.witness for slot, one in judges.items() if one.witness},
        first_rejected=next((one.first_failure for one in customs.values() if one.first_failure), None),
        other_findings=failures or ((Finding("vacuous", _NOTHING_FOR_COMPARE),) if idle else tuple(drowned)),
    )


def _without_rule(criteria: Criteria, customs: dict[str, CustomJudge]) -> OutputResult:
    if criteria.profile is None:
        return replace(criteria.blank, verdict="ignored", summary="is not judged (ignore_outputs)")
    custom = customs[criteria.blank.signature]
    result = replace(criteria.blank, rule="custom", summary=custom.summary())
    if custom.first_failure:
        return replace(result, verdict="mismatch", worst_sample=custom.first_failure.describe())
    return replace(result, verdict="unchecked") if criteria.unchecked or not custom.calls else result


def _without_signal(output: OutputResult) -> OutputResult:
    """In a vacuous test there is no signal, so a ratio to it is no finding of its own."""
    by_ratio = output.verdict == "mismatch" and output.rule == "sqnr" and output.sqnr_db is not None
    return replace(output, verdict="unchecked") if by_ratio else output


def _vacuity(criteria: list[Criteria]) -> str | None:
    profiles = [one.profile for one in criteria if one.profile is not None]
    if not profiles:
        return "The test is vacuous: it compared nothing, since every output is ignored or every signature skipped."
    if not all(one.unchecked for one in criteria):
        return None
    what = "the same" if any(profile.has_values for profile in profiles) else "empty"
    return (
        f"The test is vacuous: every output of the reference is {what} for every sample, so agreeing with it shows "
        f"nothing. Is the model trained? {REAL_SAMPLES}. If it is meant to be constant, set allow_constant_outputs."
    )


def _mismatches(outputs: Sequence[OutputResult], several_signatures: bool) -> list[Finding]:
    findings = []
    for output in (output for output in outputs if output.verdict == "mismatch"):
        where = f" of {output.signature}" if several_signatures else ""
        if output.rule == "custom":
            names = [other.name for other in outputs if (other.signature, other.rule) == (output.signature, "custom")]
            message = f"On {', '.join(names)}{where}, {output.summary} (first on {output.worst_sample})."
            findings.append(Finding("mismatch", message, tuple(f"{output.signature}/{name}" for name in names)))
            continue
        where_first = [f"First on {output.worst_sample}."] if output.worst_sample else []
        lines = [f"Output {output.name}{where} {output.summary}.", *(output.worst_line() or where_first)]
        findings.append(
            Finding("mismatch", "\n".join([*lines, *output.details]), (f"{output.signature}/{output.name}",))
        )
    return list(dict.fromkeys(findings))
