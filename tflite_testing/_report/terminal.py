"""Writes a model test's result for the terminal: what was tested, a section for each device, and the verdict last.

A failure reads in this order: what is wrong, where, why, and what to do. A device that fails in the same way as an
earlier one only refers to it.
"""

import json
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from tflite_testing._core.errors import FINDING_KINDS
from tflite_testing._core.findings import Bound, ExpectedFailure, Fact, Finding, Statement
from tflite_testing._core.prose import counted, one_line
from tflite_testing._core.results import OutputResult, Result, RunResult
from tflite_testing._devices.table import title_of
from tflite_testing._options.conversion import BUILTIN
from tflite_testing._options.notations import describe_kind
from tflite_testing._report.lines import (
    accuracy_headline,
    accuracy_lines,
    advice_lines,
    audit_lines,
    caveat_sentences,
    coverage_line,
    device_lines,
    diagnosis_lines,
    error_over_limit,
    finding_text,
    input_ranges,
    is_fact,
    sample_counts,
)
from tflite_testing._report.phrases import split_advice
from tflite_testing._report.wording import describe

_MOST_KERNELS = 10
_MOST_OUTPUTS = 16
_MOST_STEPS = 10
_FULL_FINDINGS = 3
_LONGEST_REASON = 100
_SIMILAR_FACTOR = 2  # Two devices fail in the same way only if their errors are within this factor.
# These notes are part of a failure. The others come before it.
_NOTES_ON_CAUSE = ("rounding_alone", "wide_calibration")
_NOTES_ON_NEXT_STEPS = ("shapes_from_file", "failing_sample_is_real", "overlay_saved")


def render(result: Result, test_suffix: str | None = None) -> str:
    """Returns the text that a model test prints.

    With a `test_suffix`, a failing test also prints the expected_failures entry that would accept the failure.
    """
    lines = list(_header_lines(result))
    for position, run in enumerate(result.runs):
        lines += ["", _run_title(run), *(f"  {line}" for line in _run_lines(run, result.runs[:position]))]
    if result.findings:
        lines += ["", *_finding_lines(result.findings, len(result.findings)), *advice_lines(result.findings)]
    lines.append("")
    if result.shrink:
        lines.append(f"Shrink it for a bug report: {result.shrink}")
    lines += map(describe, result.baseline_changes)
    if result.caveats and not result.passed:
        lines.append(f"Note:{caveat_sentences(result)}")
    if test_suffix is not None:
        lines += _entry_to_paste(result, test_suffix)
    lines.append(_verdict_line(result) + (caveat_sentences(result) if result.passed else ""))
    return "\n".join(map(one_line, lines))


def _header_lines(result: Result) -> Iterator[str]:
    samples, model = result.samples, result.model_info
    yield f"Model:     {result.model} (conversion mode: {result.mode})"
    yield f"Reference: {result.reference}"
    if samples.counts:
        yield f"Samples:   {sample_counts(result)} (seed {samples.seed})"
    if samples.ranges:
        yield f"Inputs:    {input_ranges(result)}"
    if samples.coverage:
        yield f"Coverage:  {coverage_line(samples.coverage)}"
    if model.kernels:
        yield f"Kernels:   {_kernel_counts(model.kernels)}"
    if model.quantized_kernels:
        yield f"Quantized: {_kernel_counts(model.quantized_kernels)}"
    for tensor, quantization in list(model.quantized_ends.items())[:_MOST_KERNELS]:
        yield f"           The {tensor} is {describe(quantization)}"
    yield from _note_lines(result.notes)


def _kernel_counts(counts: dict[str, int]) -> str:
    shown = [f"{count} {name}" for name, count in list(counts.items())[:_MOST_KERNELS]]
    if hidden := len(counts) - len(shown):
        shown.append(f"and {counted(hidden, 'more kind')}")
    return ", ".join(shown)


def _note_lines(notes: Iterable[Statement]) -> list[str]:
    return [f"Note: {describe(note)}" for note in notes]


def _run_title(run: RunResult) -> str:
    if not run.runtime:
        return f"{title_of(run)}:"
    delegated = "" if run.delegate == BUILTIN else f"{run.delegated_ops} of {run.total_ops} ops delegated, "
    return f"{title_of(run)}: {delegated}{counted(run.calls, 'call')} on {run.runtime}"


def _run_lines(run: RunResult, earlier_runs: Sequence[RunResult]) -> Iterator[str]:
    yield from device_lines(run)
    if run.flex_ops:
        yield f"Flex ops: {', '.join(run.flex_ops)}"
    if run.host_custom_ops:
        yield f"Host custom ops: {', '.join(run.host_custom_ops)}"
    yield from _lines_of_other_outputs(run)
    if not run.findings:
        yield from [*_measurement_lines(run), *audit_lines(run.audit), *_note_lines(run.notes)]
        return
    yield from audit_lines(run.audit)
    if twin := next((other for other in earlier_runs if _fail_alike(run, other)), None):
        yield from _note_lines(note for note in run.notes if note not in twin.notes)
        yield f"FAIL ({_kinds(run.findings)}): Same failure as above ({title_of(twin)})."
        yield from (accuracy_headline(output.accuracy) for output in run.outputs if output.accuracy)
    else:
        yield from _failure_lines(run, earlier_runs)


def _lines_of_other_outputs(run: RunResult) -> Iterator[str]:
    """Yields a line for each output that has no mismatch."""
    outputs = [output for output in run.outputs if output.verdict != "mismatch"]
    has_several_signatures = _has_several_signatures(run.outputs)
    for output in outputs[:_MOST_OUTPUTS]:
        label = "ok" if output.verdict == "match" else output.verdict
        name = f"{output.signature}/{output.label}" if has_several_signatures else output.label
        yield f"{label:<4} {name} {output.type}: {describe(output.summary)}"
    if len(outputs) > _MOST_OUTPUTS:
        yield f"and {counted(len(outputs) - _MOST_OUTPUTS, 'more output')} without a mismatch"


def _measurement_lines(run: RunResult) -> Iterator[str]:
    yield from (line for output in run.outputs if output.accuracy for line in accuracy_lines(output.accuracy))
    yield from (_error_by_step(output) for output in run.outputs[:_MOST_OUTPUTS] if output.evidence.error_by_step)


def _error_by_step(output: OutputResult) -> str:
    errors = output.evidence.error_by_step
    stride = math.ceil(len(errors) / _MOST_STEPS)
    steps = sorted({*range(0, len(errors), stride), len(errors) - 1})

    def show(error: float) -> str:
        return f"{-20 * math.log10(error):.1f} dB" if output.rule == "sqnr" and error > 0 else f"{error:.1e}"

    return f"{output.name} error by step: {', '.join(f'{step}: {show(errors[step])}' for step in steps)}"


def _failure_lines(run: RunResult, earlier_runs: Sequence[RunResult]) -> Iterator[str]:
    """Yields what is wrong in a failing run and where, then why, then what to do."""
    yield from _note_lines(note for note in run.notes if not is_fact(note, *_NOTES_ON_CAUSE, *_NOTES_ON_NEXT_STEPS))
    yield from _finding_lines(run.findings, _FULL_FINDINGS)
    yield from _measurement_lines(run)
    yield from (describe(note) for note in run.notes if is_fact(note, *_NOTES_ON_CAUSE))
    if run.diagnosis and any(other.diagnosis == run.diagnosis for other in earlier_runs):
        yield "The cause is the same as above."
    elif run.diagnosis:
        yield from diagnosis_lines(run.diagnosis)
    yield from advice_lines(run.findings)
    if run.replay:
        yield f"Replay: {run.replay}"
    yield from _note_lines(note for note in run.notes if is_fact(note, *_NOTES_ON_NEXT_STEPS))


def _finding_lines(findings: Sequence[Finding], most_in_full: int) -> Iterator[str]:
    """Yields the findings without their advice. After the first `most_in_full`, each gets only its first line."""
    shown: set[tuple[tuple[str, ...], str]] = set()
    for position, finding in enumerate(findings):
        headline, *details = split_advice(finding_text(finding))[0].split("\n")
        yield f"FAIL ({finding.kind}): {headline}"
        if position < most_in_full:
            # An output that misses two limits has the same worst value in both findings.
            yield from (f"    {line}" for line in details if (finding.outputs, line) not in shown)
            if finding.in_values:
                shown.update((finding.outputs, line) for line in details)


def _fail_alike(run: RunResult, other: RunResult) -> bool:
    """Returns whether two runs have the same findings and diagnosis, with errors of a similar size."""
    if run.diagnosis != other.diagnosis or list(map(_outline, run.findings)) != list(map(_outline, other.findings)):
        return False
    return len(run.outputs) == len(other.outputs) and all(
        _is_similar(error_over_limit(first), error_over_limit(second))
        and _is_similar(first.differing_values, second.differing_values)
        and _offered_tolerance(first) <= _offered_tolerance(second)
        for first, second in zip(run.outputs, other.outputs, strict=True)
        if first.verdict == "mismatch"
    )


def _offered_tolerance(output: OutputResult) -> float:
    offers = (fact for fact in output.details if isinstance(fact, Fact) and fact.name == "within_round_off")
    return max((fact["atol"] or 0 for fact in offers), default=0)


def _outline(finding: Finding) -> tuple[object, ...]:
    """Returns what identifies a finding, without the measurements that differ a little between devices."""
    what: Statement = finding.fact
    if finding.in_values and isinstance(what, Fact):
        what = what["figures"]
    if finding.kind == "mismatch" and isinstance(what, Fact):
        what = what.name
    return finding.kind, finding.outputs, finding.op and (finding.op.subgraph, finding.op.index), what


def _is_similar(first: float | None, second: float | None) -> bool:
    if first is None or second is None:
        return first is second
    return first <= _SIMILAR_FACTOR * second and second <= _SIMILAR_FACTOR * first


def _kinds(findings: Iterable[Finding]) -> str:
    return ", ".join(dict.fromkeys(finding.kind for finding in findings))


def _has_several_signatures(outputs: Iterable[OutputResult]) -> bool:
    return len({output.signature for output in outputs}) > 1


def _verdict_line(result: Result) -> str:
    expected, findings = result.expected_failure, result.all_findings()
    kinds = _kinds(findings)
    if expected is None:
        return f"FAIL: {kinds}." if kinds else "PASS: the TFLite model computes what its reference computes."
    entry = _entry(result, [expected], expected.bounds)
    if result.passed:
        return f"PASS: the model fails as expected ({entry}: {expected.reason})."
    if not kinds:
        return (
            f"FAIL: the model passes, so its expected_failures entry is stale ({expected.kind}: {expected.reason}). "
            "Remove the entry."
        )
    if result.verdict == "unexpected pass":
        stale = ", ".join(expected.stale_outputs(findings))
        return f"FAIL: expected_failures names outputs that pass: {stale}. Remove them from the entry."
    if any(finding.phase == "bound" for finding in findings):
        return f"FAIL: {kinds}, and worse than expected_failures accepts."
    return f"FAIL: {kinds}, but expected_failures expects only {entry}."


def _entry_to_paste(result: Result, test_suffix: str) -> Iterator[str]:
    """Yields the line with the expected_failures entry that accepts the failure, if a single entry can."""
    findings = result.all_findings()
    kinds = {finding.kind for finding in findings}
    if result.verdict == "fail" and len(kinds) == 1 and kinds <= set(FINDING_KINDS):
        from tflite_testing._check.bounds import bounds_to_accept  # Imported late to keep a passing test fast.

        first = next(finding for finding in findings if finding.phase != "bound")
        reason = re.split(r"\n|[.;] ", describe(first.fact))[0].rstrip(".:")
        reason = textwrap.shorten(reason, _LONGEST_REASON, placeholder="", break_on_hyphens=False) or reason
        entry = f"{_entry(result, findings, bounds_to_accept(result))}: {reason.rstrip(',:')}"
        entries = json.dumps({test_suffix: entry}, ensure_ascii=False)
        yield f"To accept this failure, add to the macro: expected_failures = {entries}"


def _entry(result: Result, findings: Sequence[Finding | ExpectedFailure], bounds: Sequence[Bound]) -> str:
    """Returns the part of an expected_failures entry before its reason, such as "mismatch(y sqnr_db>=12)".

    The outputs are named only if every finding has some, and no name holds a character of the entry's own syntax.
    """
    names = list(dict.fromkeys(name for finding in findings for name in finding.outputs))
    if not all(finding.outputs for finding in findings) or any(set(name) & set(",)<=>") for name in names):
        names = []
    outputs = (output for run in result.runs for output in run.outputs)
    return describe_kind(findings[0].kind, names, bounds, _has_several_signatures(outputs))
