"""Judges a recording against its reference. Nothing runs here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tflite_testing._base.calls import Call, Slot
from tflite_testing._base.options import VerdictOptions
from tflite_testing._base.results import Finding, OutputResult
from tflite_testing._base.tensors import Tensors
from tflite_testing._check.criteria import Criteria
from tflite_testing._check.running import Recording
from tflite_testing._compare.custom import CustomJudge
from tflite_testing._compare.judge import Witness
from tflite_testing._compare.values import forgive
from tflite_testing._inputs.plan import FixedPlan
from tflite_testing._reference.reference import Reference

REAL_SAMPLES = "Give real samples with input_data, or better ranges with input_ranges or input_values"
_NOTHING_FOR_COMPARE = (
    "The test is vacuous: the compare function found nothing to compare in any sample. Give real ones with input_data."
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
    recording: Recording, reference: Reference, criteria: dict[Slot, Criteria], verdict: VerdictOptions
) -> Judgement:
    is_replay = isinstance(reference.plan, FixedPlan)  # One sample by design.
    why = None if is_replay else _vacuity(list(criteria.values()))
    vacuous = Finding("vacuous", why) if why else None
    if recording.failure:  # The few calls before it may not stand for the whole.
        return Judgement(criteria, vacuous, other_findings=(recording.failure,))
    judged = {slot: one for slot, one in criteria.items() if one.profile is not None}
    compare = verdict.compare_function
    judges = {} if compare else {slot: one.new_judge() for slot, one in judged.items()}
    custom_judges = {key: CustomJudge(compare, verdict.compare or "") for key, _ in judged} if compare else {}
    for call, expected, actual in _answers(recording, reference):
        key = call.signature
        names = [name for name in expected if (key, name) in judged]
        for name in names if judges else ():
            judges[key, name].add(call, expected[name], actual[name])
        if custom_judges and names:
            # Hard inputs make ties, which quantization noise breaks at random.
            noisy = not call.ordinary and any(
                criteria[key, name].numerics.quantization for name in expected if (key, name) in criteria
            )
            wanted, got = ({name: side[name] for name in names} for side in (expected, actual))
            custom_judges[key].add(call, wanted, got, only_for_nan=noisy)
    outputs = [
        judges[slot].conclude() if slot in judges else _without_rule(one, custom_judges)
        for slot, one in criteria.items()
    ]
    idle = custom_judges and not any(one.calls for one in custom_judges.values())
    return Judgement(
        criteria,
        vacuous,
        tuple(map(_without_signal, outputs) if vacuous else outputs),
        witnesses={slot: one.witness for slot, one in judges.items() if one.witness},
        first_rejected=next((one.first_failure for one in custom_judges.values() if one.first_failure), None),
        other_findings=(Finding("vacuous", _NOTHING_FOR_COMPARE),) if idle else (),
    )


def _answers(recording: Recording, reference: Reference) -> Iterator[tuple[Call, Tensors, Tensors]]:
    for call in reference.plan.calls():
        if (expected := reference.expected(call)) and (actual := recording.outputs(call)):
            slacks = {
                name: slack for name, slack in reference.slack(call).items() if name in expected and name in actual
            }
            yield (
                call,
                expected,
                actual | {name: forgive(expected[name], actual[name], slacks[name]) for name in slacks},
            )


def _without_rule(criteria: Criteria, custom_judges: dict[str, CustomJudge]) -> OutputResult:
    if criteria.profile is None:
        return replace(criteria.blank_result(), verdict="ignored", summary="is not judged (ignore_outputs)")
    custom = custom_judges[criteria.signature]
    result = replace(criteria.blank_result(), rule="custom", summary=custom.summary())
    if custom.first_failure:
        return replace(result, verdict="mismatch", worst_sample=custom.first_failure.describe())
    return replace(result, verdict="unchecked") if criteria.unchecked or not custom.calls else result


def _without_signal(output: OutputResult) -> OutputResult:
    """In a vacuous test there is no signal, so a ratio to it is no finding of its own."""
    return (
        replace(output, verdict="unchecked") if output.verdict == "mismatch" and output.sqnr_db is not None else output
    )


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
    messages = []
    for output in (output for output in outputs if output.verdict == "mismatch"):
        where = f" of {output.signature}" if several_signatures else ""
        if output.rule == "custom":
            names = ", ".join(
                other.name for other in outputs if (other.signature, other.rule) == (output.signature, "custom")
            )
            messages.append(f"On {names}{where}, {output.summary} (first on {output.worst_sample}).")
            continue
        lines = [f"Output {output.name}{where} {output.summary}."]
        if output.worst_values:
            worst = output.worst_values[0]
            lines.append(
                f"Worst: {output.worst_sample}, index {list(worst.index)}: "
                f"expected {worst.expected}, got {worst.actual}."
            )
        elif output.worst_sample:
            lines.append(f"First on {output.worst_sample}.")
        messages.append("\n".join([*lines, *output.details]))
    return [Finding("mismatch", message) for message in dict.fromkeys(messages)]
