"""Judges a recording against its reference. The model does not run here."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tflite_testing._compare.comparator import Criteria, NoiseCheck, OutputComparator, WorstSample
from tflite_testing._compare.custom import CustomComparator
from tflite_testing._compare.profile import Profile
from tflite_testing._compare.thresholds import QUANTIZED_DISAGREEMENT
from tflite_testing._compare.values import tolerate
from tflite_testing._core.calls import Call, Slot
from tflite_testing._core.errors import RequestError
from tflite_testing._core.findings import Fact, Finding, Phase, Statement
from tflite_testing._core.names import check_names, look_up
from tflite_testing._core.results import Evidence, OutputResult
from tflite_testing._core.tensors import TensorSpec, is_inexact
from tflite_testing._inputs.schedule import FixedSchedule
from tflite_testing._options.notations import EVERY_OUTPUT
from tflite_testing._options.table import Limits, VerdictOptions
from tflite_testing._reference.reference import Reference
from tflite_testing._run.running import DeviceRun
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import output_numerics
from tflite_testing._workers.worker import Worker


def settle_criteria(
    options: VerdictOptions, reference: Reference, model: Flatbuffer, device_precision: str | None
) -> dict[Slot, Criteria]:
    signatures = reference.binding.signatures.values()
    check_names(options.ignore_outputs, signatures, "outputs", "ignore_outputs")
    for argument, values in options.limits.items():
        check_names(values.keys() - {EVERY_OUTPUT}, signatures, "outputs", argument)
    by_key = output_numerics(model, device_precision, exact_weights=reference.rounds_as_the_model)
    ignored = dict.fromkeys(options.ignore_outputs, True)
    settled = {}
    for key, link in reference.binding.links.items():
        for name, model_spec in link.outputs.items():
            spec, numerics = link.reference.outputs[name], by_key[link.model_key][model_spec.name]
            profile = None if look_up(ignored, key, spec) else reference.profile(key, spec)
            limits = _limits(options, key, spec, profile) if profile else Limits()
            if options.quantized_by_mode and numerics.quantization:
                limits = _without_float_tolerances(limits)
            settled[key, name] = Criteria(
                OutputResult(key, spec.name, spec.describe()), numerics, limits, profile, options.audit
            )
    return settled


def _limits(options: VerdictOptions, key: str, spec: TensorSpec, profile: Profile) -> Limits:
    own = {argument: look_up(values, key, spec) for argument, values in options.limits.items()}
    common = {argument: values.get(EVERY_OUTPUT) for argument, values in options.limits.items()}
    # Among k scores or fewer, every answer would pass. A k for all outputs leaves such a one to its usual rule.
    k = own.get("top_k") or common.get("top_k")
    has_scores = is_inexact(spec.dtype) or own.get("top_k") is not None
    if k is not None and (not has_scores or spec.dtype == "string" or 0 < profile.longest_last_axis <= k):
        if own.get("top_k") is not None:
            raise RequestError(
                f"top_k is {k} for {spec.name}, which is {spec.describe()}. It needs more scores than k."
            )
        common["top_k"] = None
    if not is_inexact(spec.dtype) and (common.get("atol") or 0) < 1:  # Such an atol for all is meant for the floats.
        common["atol"] = None
    return Limits(**{argument: common[argument] if own[argument] is None else own[argument] for argument in own})


def _without_float_tolerances(limits: Limits) -> Limits:
    fraction = limits.max_mismatch_fraction
    looser = fraction if fraction is not None and fraction > QUANTIZED_DISAGREEMENT else None
    return dataclasses.replace(limits, rtol=None, atol=None, max_mismatch_fraction=looser)


@dataclass(frozen=True)
class Comparison:
    """`vacuous` says why a pass would mean nothing, on any device. `worst_samples` show each output at its worst."""

    criteria: dict[Slot, Criteria]
    vacuous: Finding | None
    outputs: tuple[OutputResult, ...] = ()
    worst_samples: dict[Slot, WorstSample] = field(default_factory=dict)
    first_rejected: Call | None = None  # By the user's compare function.
    other_findings: tuple[Finding, ...] = ()

    def findings(self) -> tuple[Finding, ...]:
        several_signatures = len({key for key, _ in self.criteria}) > 1
        return (*self.other_findings, *_mismatches(self.outputs, several_signatures))

    def wrong_outputs(self) -> list[OutputResult]:
        """Returns the outputs whose values fail their rule, an accuracy limit or the baseline."""
        named = {key for finding in self.other_findings if finding.in_values for key in finding.outputs}
        return [output for output in self.outputs if output.verdict == "mismatch" or output.key in named]

    def failing_call(self) -> Call | None:
        """The one that shows a mismatch most clearly."""
        wrong = [(output.signature, output.name) for output in self.wrong_outputs()]
        worst_samples = [self.worst_samples[slot] for slot in wrong if slot in self.worst_samples]
        clearest = max(
            worst_samples, key=lambda worst_sample: (worst_sample.call.fresh, worst_sample.badness), default=None
        )
        return self.first_rejected or (clearest.call if clearest else None)


def compare_outputs(
    device_run: DeviceRun,
    reference: Reference,
    criteria: dict[Slot, Criteria],
    verdict: VerdictOptions,
    worker: Worker | None = None,
) -> Comparison:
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

    is_replay = isinstance(reference.schedule, FixedSchedule)  # One sample by design.
    why = None if is_replay else _vacuity(list(criteria.values()))
    vacuous = Finding("vacuous", "compare", why) if why else None
    failures = (device_run.failure,) if device_run.failure else ()
    if failures and not device_run.calls:
        return Comparison(criteria, None, other_findings=failures)
    judged = {slot: one for slot, one in criteria.items() if one.profile is not None}
    compare = verdict.compare_function
    judges = {} if compare else {slot: OutputComparator(one, noise(slot[1], one)) for slot, one in judged.items()}
    customs = {key: CustomComparator(compare, verdict.compare or "") for key, _ in judged} if compare else {}
    for call in reference.schedule.calls():
        key, answers, got = call.signature, reference.expected(call) or {}, device_run.outputs(call)
        if got is None:
            continue
        expected, slack = {name: answers[name] for name in answers if (key, name) in judged}, reference.slack(call)
        actual = {name: tolerate(expected[name], got[name], slack.get(name)) for name in expected}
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
        Finding("vacuous", "compare", Fact("too_sensitive", output=name, figures=one.inconclusive), (f"{key}/{name}",))
        for (key, name), one in judges.items()
        if one.inconclusive
    ]
    return Comparison(
        criteria,
        None if failures else vacuous,  # A failure to run shows enough.
        tuple(map(_without_signal, outputs) if vacuous else outputs),
        worst_samples={slot: one.worst_sample for slot, one in judges.items() if one.worst_sample},
        first_rejected=next((one.first_failure for one in customs.values() if one.first_failure), None),
        other_findings=failures
        or ((Finding("vacuous", "compare", Fact("nothing_for_compare")),) if idle else tuple(drowned)),
    )


def _without_rule(criteria: Criteria, customs: dict[str, CustomComparator]) -> OutputResult:
    if criteria.profile is None:
        return replace(criteria.blank, verdict="ignored", summary=Fact("ignored"))
    custom = customs[criteria.blank.signature]
    result = replace(criteria.blank, rule="custom", summary=custom.summary())
    if custom.first_failure:
        return replace(result, verdict="mismatch", evidence=Evidence(custom.first_failure.describe()))
    return replace(result, verdict="unchecked") if criteria.unchecked or not custom.calls else result


def _without_signal(output: OutputResult) -> OutputResult:
    """In a vacuous test there is no signal, so a ratio to it is no finding of its own."""
    by_ratio = output.verdict == "mismatch" and output.rule == "sqnr" and output.sqnr_db is not None
    return replace(output, verdict="unchecked") if by_ratio else output


def _vacuity(criteria: list[Criteria]) -> Fact | None:
    profiles = [one.profile for one in criteria if one.profile is not None]
    if not profiles:
        return Fact("nothing_compared")
    if not all(one.unchecked for one in criteria):
        return None
    return Fact("constant_reference", is_empty=not any(profile.has_values for profile in profiles))


def _mismatches(outputs: Sequence[OutputResult], several_signatures: bool) -> list[Finding]:
    findings = []
    for output in (output for output in outputs if output.verdict == "mismatch"):
        signature = output.signature if several_signatures else None
        if output.rule != "custom":
            findings.append(wrong_values("compare", output, output.summary, signature))
            continue
        judged = [other for other in outputs if (other.signature, other.rule) == (output.signature, "custom")]
        names, sample = [other.name for other in judged], output.evidence.worst_sample
        fact = Fact("compare_rejected", outputs=names, signature=signature, figures=output.summary, sample=sample)
        findings.append(Finding("mismatch", "compare", fact, tuple(other.key for other in judged), in_values=True))
    return list(dict.fromkeys(findings))


def wrong_values(phase: Phase, output: OutputResult, figures: Statement, signature: str | None = None) -> Finding:
    """Returns a finding that an output's values cause, with the worst of them."""
    fact = Fact(
        "wrong_output",
        output=output.name,
        signature=signature,
        figures=figures,
        worst=worst_value(output.evidence),
        details=output.details if phase == "compare" else (),
    )
    return Finding("mismatch", phase, fact, (output.key,), in_values=True)


def worst_value(evidence: Evidence) -> Fact | None:
    for value in evidence.worst_values[:1]:
        sample = evidence.worst_sample
        return Fact("worst_value", sample=sample, index=value.index, expected=value.expected, actual=value.actual)
    return Fact("first_wrong_sample", sample=evidence.worst_sample) if evidence.worst_sample else None
