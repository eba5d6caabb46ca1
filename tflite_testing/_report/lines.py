"""The lines that the terminal, the HTML page and JUnit share: on accuracy, the audit, a device and the inputs."""

import math
from collections.abc import Iterator

from tflite_testing._core.findings import Fact, Finding
from tflite_testing._core.prose import counted
from tflite_testing._core.results import Accuracy, AuditResult, Result, RunResult, describe_unsupported
from tflite_testing._report.wording import describe

_MOST_FLIPPED = 5


def caveat_sentences(result: Result) -> str:
    """Returns the caveats as sentences that go on from a verdict's line."""
    return "".join(f" {caveat[0].upper()}{caveat[1:]}." for caveat in map(describe, result.caveats))


def other_findings(run: RunResult) -> list[Finding]:
    """Returns the findings that do not just repeat the summary of an output."""
    told = [output.summary for output in run.outputs if output.verdict == "mismatch"]
    return [
        finding
        for finding in run.findings
        if not (finding.in_values and isinstance(finding.fact, Fact) and finding.fact["figures"] in told)
    ]


def range_lines(result: Result) -> list[str]:
    """Returns one line for each distinct range."""
    ranges = result.samples.ranges
    names = {text: [name for name in ranges if ranges[name] == text] for text in ranges.values()}
    return [f"{', '.join(names[text])}: {text}" for text in names]


def accuracy_lines(accuracy: Accuracy) -> Iterator[str]:
    """Yields the headline first."""
    change, doubt = accuracy.model - accuracy.reference, accuracy.uncertainty
    if doubt is None or not math.isfinite(doubt):
        difference = f"{change:+.3g}, with no interval"
    elif accuracy.is_a_share:
        difference = f"{100 * change:+.2f} ± {max(100 * doubt, 0.01):.2f} points"
    else:
        difference = f"{change:+.3g} ± {doubt:.2g}"
    yield (
        f"Accuracy ({accuracy.metric}) on {counted(accuracy.samples, 'sample')}: {accuracy.show(accuracy.model)}, and "
        f"the reference has {accuracy.show(accuracy.reference)} ({difference}). "
        f"{accuracy.lost:,} got worse, and {accuracy.gained:,} better."
    )
    if accuracy.classes:
        losses = (f"{loss.label} ({loss.reference} to {loss.model} of {loss.samples})" for loss in accuracy.classes)
        yield f"The classes that lost most: {', '.join(losses)}."
    for flip in accuracy.flipped[:_MOST_FLIPPED]:
        start = f"Worse: {flip.place}" if flip.label is None else f"Flipped: {flip.place}, labelled {flip.label},"
        yield f"{start} went from {flip.reference} to {flip.model}."


def audit_lines(audit: AuditResult | None) -> list[str]:
    if audit is None:
        return []
    parts = []
    if audit.constants:
        clipped = f", {counted(audit.clipped_values, 'value')} clipped" if audit.clipped_values else ""
        parts.append(f"{counted(audit.constants, 'constant')} (worst {audit.worst_constant:,.2f} steps{clipped})")
    if audit.wiring is not None:
        parts.append("the wiring")
    if audit.ops:
        worst = f" (worst {audit.worst_op:,.2f} steps)" if audit.worst_op else ""
        parts.append(f"{counted(audit.ops, 'op')} on {counted(audit.calls, 'call')}{worst}")
    omitted = (f"Not audited: {describe(what)}." for what in audit.not_audited)
    return [f"Audited: {', '.join(parts) or 'nothing'}.", *omitted]


def device_lines(run: RunResult) -> list[str]:
    if (device := run.device) is None:
        return []
    lines = [f"On {device.hardware}, with floats in {device.precision}."] if device.hardware else []
    if device.arena_bytes is not None:
        lines.append(f"Arena: {device.arena_bytes:,} bytes, with this host's 64-bit pointers.")
    if left := run.total_ops - run.delegated_ops:
        lines += [f"Left to the CPU: {line}" for line in describe_unsupported(device.refused)]
        if device.refused and left > len(device.refused):
            others = counted(left - len(device.refused), "more op")
            lines.append(f"Left to the CPU: {others}, which those cut off from the largest part that it takes.")
    return [*lines, *(f"Warning: {describe(warning)}" for warning in device.warnings)]
