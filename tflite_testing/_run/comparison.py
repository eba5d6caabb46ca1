"""Compares the stored outputs of a device run with the reference's. The model does not run here."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tflite_testing._compare.comparator import Criteria, OutputComparator, SensitivityCheck, WorstSample
from tflite_testing._compare.custom import CustomComparator
from tflite_testing._compare.profile import Profile
from tflite_testing._compare.rows import RowMatcher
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
from tflite_testing._tflite.layer_names import output_layer_name
from tflite_testing._tflite.numerics import Ranking, output_numerics
from tflite_testing._workers.worker import Worker


def output_criteria(
    options: VerdictOptions, reference: Reference, model: Flatbuffer, device_precision: str | None
) -> dict[Slot, Criteria]:
    """Returns the criteria for comparing each output: how the model computes it, its profile and the user's limits.

    Raises RequestError if an option names an unknown output, or sets a `top_k` that does not fit its output.
    """
    signatures = reference.binding.signatures.values()
    check_names(options.ignore_outputs, signatures, "outputs", "ignore_outputs")
    for argument, values in options.limits.items():
        check_names(values.keys() - {EVERY_OUTPUT}, signatures, "outputs", argument)
    by_key = output_numerics(model, device_precision, exact_weights=reference.rounds_as_the_model)
    ignored = dict.fromkeys(options.ignore_outputs, True)
    criteria = {}
    for key, link in reference.binding.links.items():
        for name, model_spec in link.outputs.items():
            spec, numerics = link.reference.outputs[name], by_key[link.model_key][model_spec.name]
            profile = None if look_up(ignored, key, spec) else reference.profile(key, spec)
            limits = _limits(options, key, spec, profile) if profile else Limits()
            if options.quantized_by_mode and numerics.quantization:
                limits = _without_float_tolerances(limits)
            stored = replace(spec, dtype=model_spec.dtype) if model_spec.quantization else spec
            blank = OutputResult(key, spec.name, stored.describe(), layer=output_layer_name(spec))
            criteria[key, name] = Criteria(blank, numerics, limits, profile, options.audit)
    return criteria


def _limits(options: VerdictOptions, key: str, spec: TensorSpec, profile: Profile) -> Limits:
    """Returns the user's limits for one output. A limit that names the output overrides one for all outputs."""
    own = {argument: look_up(values, key, spec) for argument, values in options.limits.items()}
    common = {argument: values.get(EVERY_OUTPUT) for argument, values in options.limits.items()}
    # With k scores or fewer, every answer would pass. Such an output keeps its usual rule if k is set for all outputs.
    k = own.get("top_k") or common.get("top_k")
    has_scores = is_inexact(spec.dtype) or own.get("top_k") is not None
    if k is not None and (not has_scores or spec.dtype == "string" or 0 < profile.longest_last_axis <= k):
        if own.get("top_k") is not None:
            raise RequestError(
                f"top_k is {k} for {spec.name}, which is {spec.describe()}. It needs more scores than k."
            )
        common["top_k"] = None
    if not is_inexact(spec.dtype) and (common.get("atol") or 0) < 1:  # A common atol under 1 is meant for floats.
        common["atol"] = None
    return Limits(**{argument: common[argument] if own[argument] is None else own[argument] for argument in own})


def _without_float_tolerances(limits: Limits) -> Limits:
    """Returns the limits without those that were meant for a float model, which no int8 model could meet.

    A macro's limits apply to all its modes, and `mlir-quant` quantizes even a model that ships in float.
    """
    fraction = limits.max_mismatch_fraction
    looser = fraction if fraction is not None and fraction > QUANTIZED_DISAGREEMENT else None
    return dataclasses.replace(limits, rtol=None, atol=None, max_mismatch_fraction=looser)


@dataclass(frozen=True)
class Comparison:
    """The results of comparing every output of one device run with the reference.

    `vacuous` says why a pass would prove nothing, on any device. `worst_samples` has each output's worst call.
    """

    criteria: dict[Slot, Criteria]
    vacuous: Finding | None
    outputs: tuple[OutputResult, ...] = ()
    worst_samples: dict[Slot, WorstSample] = field(default_factory=dict)
    first_rejected: Call | None = None  # The first call that the user's compare function rejected.
    other_findings: tuple[Finding, ...] = ()

    def findings(self) -> tuple[Finding, ...]:
        """Returns every finding except `vacuous`, including one for each mismatched output."""
        several_signatures = len({key for key, _ in self.criteria}) > 1
        return (*self.other_findings, *_mismatches(self.outputs, several_signatures))

    def wrong_outputs(self) -> list[OutputResult]:
        """Returns the outputs whose values fail their rule, an accuracy limit or the baseline."""
        named = {key for finding in self.other_findings if finding.in_values for key in finding.outputs}
        return [output for output in self.outputs if output.verdict == "mismatch" or output.key in named]

    def failing_call(self) -> Call | None:
        """Returns the call that shows a mismatch most clearly, or None if there is none."""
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
    """Compares each output of a device run with the reference, by its rule or by the user's compare function.

    With a `worker` to rerun the reference in, a value that fails a default rule is tolerated if the reference's
    numerical sensitivity explains the error.
    """

    def sensitivity_check(name: str, output: Criteria) -> SensitivityCheck | None:
        numerics = output.numerics
        depends_on_floats = numerics.from_floats or (output.profile and is_inexact(output.profile.dtype))
        if not worker or numerics.random or not depends_on_floats:
            return None
        return functools.partial(reference.unexplained, worker, name, numerics.from_floats == "choice")

    is_replay = isinstance(reference.schedule, FixedSchedule)  # It has one sample by design, so it is never vacuous.
    why = None if is_replay else _why_vacuous(list(criteria.values()))
    vacuous = Finding("vacuous", "compare", why) if why else None
    failures = (device_run.failure,) if device_run.failure else ()
    if failures and not device_run.calls:
        return Comparison(criteria, None, other_findings=failures)
    compared = {slot: output for slot, output in criteria.items() if output.profile is not None}
    compare = verdict.compare_function
    comparators = (
        {}
        if compare
        else {slot: OutputComparator(output, sensitivity_check(slot[1], output)) for slot, output in compared.items()}
    )
    customs = {key: CustomComparator(compare, verdict.compare or "") for key, _ in compared} if compare else {}
    matchers = {} if compare else _matched_rows(device_run, reference, compared)
    for call in reference.schedule.calls():
        key, reference_outputs, model_outputs = call.signature, reference.expected(call) or {}, device_run.outputs(call)
        if model_outputs is None:
            continue
        expected, slack = (
            {name: reference_outputs[name] for name in reference_outputs if (key, name) in compared},
            reference.slack(call),
        )
        for matcher in matchers.get(key, ()):
            model_outputs = matcher.aligned(call, expected, model_outputs)
        actual = {name: tolerate(expected[name], model_outputs[name], slack.get(name)) for name in expected}
        if comparators:
            for name in expected:
                comparators[key, name].add(call, expected[name], actual[name], is_unstable=name in slack)
        if customs and expected:
            # Edge cases produce ties, which quantization noise breaks at random.
            quantized = any(
                output.numerics.quantization for output in criteria.values() if output.blank.signature == key
            )
            customs[key].add(call, expected, actual, only_for_nan=quantized and not call.ordinary)
    outputs = [
        comparators[slot].conclude() if slot in comparators else _without_rule(criteria[slot], customs)
        for slot in criteria
    ]
    outputs = [
        _with_row_counts(output, name, matchers.get(key, ()))
        for (key, name), output in zip(criteria, outputs, strict=True)
    ]
    inconclusive = []
    for (key, name), comparator in comparators.items():
        if comparator.inconclusive:
            fact = Fact("too_sensitive", output=name, figures=comparator.inconclusive)
            inconclusive.append(Finding("vacuous", "compare", fact, (f"{key}/{name}",)))
    if customs and not any(custom.calls for custom in customs.values()):
        inconclusive = [Finding("vacuous", "compare", Fact("nothing_for_compare"))]
    return Comparison(
        criteria,
        None if failures else vacuous,  # A failure to run is the more useful finding.
        tuple(map(_without_signal, outputs) if vacuous else outputs),
        worst_samples={
            slot: comparator.worst_sample for slot, comparator in comparators.items() if comparator.worst_sample
        },
        first_rejected=next((custom.first_failure for custom in customs.values() if custom.first_failure), None),
        other_findings=failures or tuple(inconclusive),
    )


def _matched_rows(
    device_run: DeviceRun, reference: Reference, criteria: dict[Slot, Criteria]
) -> dict[str, list[RowMatcher]]:
    """Matches the rows of the quantized outputs that come from a top-k. Returns each signature's matchers."""
    groups: dict[tuple[str, Ranking], list[str]] = defaultdict(list)
    for (key, name), output in criteria.items():
        if output.numerics.ranking and output.numerics.quantization and output.limits.top_k is None:
            groups[key, output.numerics.ranking].append(name)
    matchers = defaultdict(list)
    for (key, ranking), names in groups.items():
        choices = [name for name in names if criteria[key, name].numerics.from_floats == "choice"]
        matchers[key].append(matcher := RowMatcher(ranking, names, choices))
        for call in (call for call in reference.schedule.calls() if call.signature == key):
            if (expected := reference.expected(call)) and (actual := device_run.outputs(call)):
                matcher.add(call, expected, actual)
    return matchers


def _with_row_counts(output: OutputResult, name: str, matchers: Sequence[RowMatcher]) -> OutputResult:
    """Adds to a passing output's summary how many of its rows were matched with rows at other positions."""
    for matcher in matchers:
        if name in matcher.names and matcher.is_rounding and output.verdict == "match" and not output.unmeasured:
            counts = Fact(
                "with_rows_matched",
                figures=output.summary,
                moved=matcher.moved,
                dropped=matcher.dropped,
                rows=matcher.rows,
            )
            return replace(output, summary=counts)
    return output


def _without_rule(criteria: Criteria, customs: dict[str, CustomComparator]) -> OutputResult:
    """Returns the result of an output that is ignored, or that the user's compare function has checked."""
    if criteria.profile is None:
        return replace(criteria.blank, verdict="ignored", summary=Fact("ignored"))
    custom = customs[criteria.blank.signature]
    result = replace(criteria.blank, rule="custom", summary=custom.summary())
    if custom.first_failure:
        return replace(result, verdict="mismatch", evidence=Evidence(custom.first_failure.describe()))
    return replace(result, verdict="unchecked") if criteria.unchecked or not custom.calls else result


def _without_signal(output: OutputResult) -> OutputResult:
    """Marks a low SQNR as unchecked, for a vacuous test, in which there is no signal to measure noise against."""
    by_ratio = output.verdict == "mismatch" and output.rule == "sqnr" and output.sqnr_db is not None
    return replace(output, verdict="unchecked") if by_ratio else output


def _why_vacuous(criteria: list[Criteria]) -> Fact | None:
    """Returns why a test is vacuous (every output is ignored, empty or constant), or None if it is not."""
    profiles = [output.profile for output in criteria if output.profile is not None]
    if not profiles:
        return Fact("nothing_compared")
    if not all(output.unchecked for output in criteria):
        return None
    return Fact("constant_reference", is_empty=not any(profile.has_values for profile in profiles))


def _mismatches(outputs: Sequence[OutputResult], several_signatures: bool) -> list[Finding]:
    findings = []
    for output in (output for output in outputs if output.verdict == "mismatch"):
        signature = output.signature if several_signatures else None
        if output.rule != "custom":
            findings.append(wrong_values("compare", output, output.summary, signature))
            continue
        compared = [other for other in outputs if (other.signature, other.rule) == (output.signature, "custom")]
        names, sample = [other.name for other in compared], output.evidence.worst_sample
        fact = Fact("compare_rejected", outputs=names, signature=signature, figures=output.summary, sample=sample)
        findings.append(Finding("mismatch", "compare", fact, tuple(other.key for other in compared), in_values=True))
    return list(dict.fromkeys(findings))


def wrong_values(phase: Phase, output: OutputResult, figures: Statement, signature: str | None = None) -> Finding:
    """Returns a mismatch finding for an output whose values are the cause, quoting its worst value."""
    fact = Fact(
        "wrong_output",
        output=output.label,
        signature=signature,
        figures=figures,
        worst=worst_value(output.evidence),
        details=output.details if phase == "compare" else (),
    )
    return Finding("mismatch", phase, fact, (output.key,), in_values=True)


def worst_value(evidence: Evidence) -> Fact | None:
    """Returns a fact that describes an output's worst value, or else its first wrong sample, or else None."""
    if evidence.worst_values:
        value, sample = evidence.worst_values[0], evidence.worst_sample
        return Fact("worst_value", sample=sample, index=value.index, expected=value.expected, actual=value.actual)
    return Fact("first_wrong_sample", sample=evidence.worst_sample) if evidence.worst_sample else None
