"""A model test's result in a screenful: what ran, each output's margin, what is wrong, and the verdict last."""

import json
import math
import textwrap
from collections.abc import Iterator, Sequence

from tflite_testing._core.findings import Bound, ExpectedFailure, Finding
from tflite_testing._core.prose import one_line
from tflite_testing._core.results import OutputResult, Result, RunResult
from tflite_testing._devices.table import title_of
from tflite_testing._options.conversion import BUILTIN
from tflite_testing._options.notations import describe_kind
from tflite_testing._report.lines import accuracy_lines, audit_lines, caveat_sentences, device_lines, range_lines
from tflite_testing._report.wording import describe

_MOST_KERNELS = 10
_MOST_SOUND_OUTPUTS = 16
_MOST_STEPS = 10
_FULL_FINDINGS = 3
_LONGEST_REASON = 100


def render(result: Result, test_suffix: str | None = None) -> str:
    """With a `test_suffix`, a red test also prints the expected_failures line that would accept it."""
    lines = [f"Model:     {result.model} (mode {result.mode})", f"Reference: {result.reference}"]
    samples, model = result.samples, result.model_info
    if samples.counts:
        counts = ", ".join(f"{count} {kind}" for kind, count in samples.counts.items())
        lines.append(f"Samples:   {counts} (seed {samples.seed})")
    if samples.ranges:
        lines.append(f"Inputs:    {'; '.join(range_lines(result))}")
    if model.kernels:
        lines.append(f"Kernels:   {_counts(model.kernels)}")
    if model.quantized_kernels:
        lines.append(f"Quantized: {_counts(model.quantized_kernels)}")
    ends = list(model.quantized_ends.items())[:_MOST_KERNELS]
    lines += [f"           The {end} is {describe(grid)}" for end, grid in ends]
    lines += [f"Note: {describe(note)}" for note in result.notes]
    for position, run in enumerate(result.runs):
        lines += ["", *_run_lines(run, result.runs[:position])]
    if result.findings:
        lines += ["", *(line for finding in result.findings for line in _finding_lines(finding))]
    lines += ["", *([f"Shrink it for a bug report: {result.shrink}"] if result.shrink else [])]
    lines += map(describe, result.baseline_changes)
    if result.caveats and not result.passed:
        lines.append(f"Note:{caveat_sentences(result)}")
    if test_suffix is not None:
        lines += _entry_to_paste(result, test_suffix)
    lines.append(_verdict_line(result) + (caveat_sentences(result) if result.passed else ""))
    return "\n".join(map(one_line, lines))


def _counts(counts: dict[str, int]) -> str:
    shown = [f"{count} {name}" for name, count in list(counts.items())[:_MOST_KERNELS]]
    return ", ".join(shown) + (f", and {len(counts) - len(shown)} more kinds" if len(counts) > len(shown) else "")


def _run_lines(run: RunResult, earlier: Sequence[RunResult]) -> Iterator[str]:
    name = title_of(run)
    took = "" if run.delegate == BUILTIN else f"took {run.delegated_ops} of {run.total_ops} ops, "
    yield f"{name}: {took}{run.calls} calls on {run.runtime}" if run.runtime else f"{name}:"
    yield from (f"  {line}" for line in device_lines(run))
    if run.flex_ops:
        yield f"  Flex ops: {', '.join(run.flex_ops)}"
    if run.host_custom_ops:
        yield f"  Host custom ops: {', '.join(run.host_custom_ops)}"
    several = len({output.signature for output in run.outputs}) > 1
    sound = [output for output in run.outputs if output.verdict != "mismatch"]
    for output in sound[:_MOST_SOUND_OUTPUTS]:
        label = "ok" if output.verdict == "match" else output.verdict
        yield f"  {label:<4} {output.key if several else output.name} {output.type}: {describe(output.summary)}"
    if len(sound) > _MOST_SOUND_OUTPUTS:
        yield f"  and {len(sound) - _MOST_SOUND_OUTPUTS} more outputs without a mismatch"
    yield from (f"  {line}" for output in run.outputs if output.accuracy for line in accuracy_lines(output.accuracy))
    yield from (f"  {_steps(output)}" for output in run.outputs[:_MOST_SOUND_OUTPUTS] if output.evidence.error_by_step)
    yield from (f"  {line}" for line in audit_lines(run.audit))
    yield from (f"  Note: {describe(note)}" for note in run.notes)
    for position, finding in enumerate(run.findings):
        yield from (f"  {line}" for line in _finding_lines(finding)[: None if position < _FULL_FINDINGS else 1])
    if run.diagnosis is not None and all(other.diagnosis != run.diagnosis for other in earlier):
        yield from (f"  {describe(line)}" for line in run.diagnosis.facts)
    if run.replay:
        yield f"  Replay: {run.replay}"


def _finding_lines(finding: Finding) -> list[str]:
    message = describe(finding.fact)
    for name in (part for output in finding.outputs for part in output.split("/")):
        message = message.replace(name, one_line(name))
    first, *rest = message.split("\n")
    return [f"FAIL ({finding.kind}): {first}", *(f"    {line}" for line in rest)]


def _steps(output: OutputResult) -> str:
    errors = output.evidence.error_by_step
    steps = sorted({*range(0, len(errors), math.ceil(len(errors) / _MOST_STEPS)), len(errors) - 1})

    def show(error: float) -> str:
        return f"{-20 * math.log10(error):.1f} dB" if output.rule == "sqnr" and error > 0 else f"{error:.1e}"

    return f"{output.name} error by step: {', '.join(f'{step}: {show(errors[step])}' for step in steps)}"


def _verdict_line(result: Result) -> str:
    expected, findings = result.expected_failure, result.all_findings()
    kinds = ", ".join(dict.fromkeys(finding.kind for finding in findings))
    if expected is None:
        return f"FAIL: {kinds}." if kinds else "PASS: the TFLite model computes what its reference computes."
    entry = _entry(result, [expected], expected.bounds)
    if result.passed:
        return f"PASS: it fails as expected ({entry}: {expected.reason})."
    if not kinds:
        return (
            f"FAIL: the model passes, so its expected_failures entry is stale ({expected.kind}: {expected.reason}). "
            "Remove the entry."
        )
    if result.verdict == "unexpected pass":
        stale = ", ".join(expected.stale_outputs(findings))
        return f"FAIL: expected_failures names {stale}, where nothing is wrong. Narrow it."
    if any(finding.phase == "bound" for finding in findings):
        return f"FAIL: {kinds}, and worse than expected_failures accepts."
    return f"FAIL: {kinds}, but expected_failures expects only {entry}."


def _entry_to_paste(result: Result, test_suffix: str) -> Iterator[str]:
    findings = result.all_findings()
    if result.verdict == "fail" and len({finding.kind for finding in findings}) == 1:
        from tflite_testing._check.bounds import bounds_to_accept  # A passing test has no use for it.

        first = next(finding for finding in findings if finding.phase != "bound")
        reason = describe(first.fact).split("\n")[0].split("; ")[0].rstrip(".:")
        reason = textwrap.shorten(reason, _LONGEST_REASON, placeholder="", break_on_hyphens=False) or reason
        entry = f"{_entry(result, findings, bounds_to_accept(result))}: {reason.rstrip(',:')}"
        entries = json.dumps({test_suffix: entry}, ensure_ascii=False)
        yield f"To accept this failure, add to the macro: expected_failures = {entries}"


def _entry(result: Result, findings: Sequence[Finding | ExpectedFailure], bounds: Sequence[Bound]) -> str:
    """Writes the findings' kind, with the outputs' names if every finding has some that an entry can hold."""
    names = list(dict.fromkeys(name for finding in findings for name in finding.outputs))
    if not all(finding.outputs for finding in findings) or any(set(name) & set(",)<=>") for name in names):
        names = []
    several = len({output.signature for run in result.runs for output in run.outputs}) > 1
    return describe_kind(findings[0].kind, names, bounds, several)
