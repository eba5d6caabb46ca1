"""The lines and figures that the terminal, the HTML page and JUnit share."""

import math
from collections.abc import Iterator, Sequence

from tflite_testing._core.coverage import Coverage
from tflite_testing._core.findings import Fact, Finding, Statement
from tflite_testing._core.prose import counted, one_line
from tflite_testing._core.results import (
    Accuracy,
    AuditResult,
    Diagnosis,
    OutputResult,
    Result,
    RunResult,
    describe_unsupported,
)
from tflite_testing._report.phrases import capitalized, metric_name, sample_kind_name, split_advice
from tflite_testing._report.wording import describe

GOAL_NAMES = {
    "branch": "branches",
    "comparison": "results of comparisons",
    "choice": "choices of an argmax or top-k",
    "clamp": "limits of clamps",
    "row": "table rows",
    "position": "positions in tables",
    "key": "vocabulary entries",
    "channel": "ReLU channels",
}
_UNMEASURED = {"size": "the model is too large", "run": "the builtin kernels cannot run the model"}
_MOST_FLIPPED = 5
# The facts of a diagnosis that say what to do.
_ADVICE_FACTS = (
    *("calibrate_on_such_samples", "check_output_order", "known_workaround", "rescale_for_float16"),
    *("drop_own_file", "workaround_flags", "workaround_mode", "workaround_passes"),
)


def is_fact(statement: Statement, *names: str) -> bool:
    """Returns whether the statement is a fact with one of the given names."""
    return isinstance(statement, Fact) and statement.name in names


def caveat_sentences(result: Result) -> str:
    """Returns the result's caveats as sentences to append to a line. Each one starts with a space."""
    return "".join(f" {capitalized(describe(caveat))}." for caveat in result.caveats)


def other_findings(run: RunResult) -> list[Finding]:
    """Returns the run's findings, except those that only repeat the summary of a mismatched output."""
    summaries = [output.summary for output in run.outputs if output.verdict == "mismatch"]
    return [
        finding
        for finding in run.findings
        if not (finding.in_values and isinstance(finding.fact, Fact) and finding.fact["figures"] in summaries)
    ]


def finding_text(finding: Finding) -> str:
    """Returns a finding's text, with line breaks in the outputs' names escaped so that a name cannot forge a line."""
    text = describe(finding.fact)
    for name in (part for output in finding.outputs for part in output.split("/")):
        text = text.replace(name, one_line(name))
    return text


def advice_lines(findings: Sequence[Finding]) -> list[str]:
    """Returns the findings' sentences on how to accept the failure. If several outputs fail, each names its output."""
    has_several_outputs = len({finding.outputs for finding in findings if finding.in_values}) > 1
    lines = []
    for finding in findings:
        label = f"{', '.join(finding.outputs)}: " if has_several_outputs and finding.in_values else ""
        lines += [label + sentence for sentence in split_advice(finding_text(finding))[1]]
    return list(dict.fromkeys(lines))


def diagnosis_lines(diagnosis: Diagnosis) -> list[str]:
    """Returns a line for each fact of a diagnosis, with the advice after the causes."""
    return [describe(fact) for fact in sorted(diagnosis.facts, key=lambda fact: is_fact(fact, *_ADVICE_FACTS))]


def sample_counts(result: Result) -> str:
    """Returns how many samples of each kind the test used, such as "100 random, 1 all-zero"."""
    return ", ".join(f"{count:,} {sample_kind_name(kind)}" for kind, count in result.samples.counts.items())


def input_ranges(result: Result) -> str:
    """Returns the ranges of the synthetic inputs as one line, in which inputs with the same range are grouped."""
    inputs_by_range: dict[str, list[str]] = {}
    for name, text in result.samples.ranges.items():
        inputs_by_range.setdefault(text, []).append(name)
    return "; ".join(f"{', '.join(names)}: {text}" for text, names in inputs_by_range.items())


def coverage_line(coverage: Coverage) -> str:
    """Returns one line that says what the samples did not reach."""
    if coverage.unmeasured:
        return f"Not measured, because {_UNMEASURED[coverage.unmeasured]}."
    if missed := coverage.missed():
        parts = (f"{count:,} of {coverage.totals[kind]:,} {GOAL_NAMES[kind]}" for kind, count in missed.items())
        return f"Not reached: {', '.join(parts)}."
    if not coverage.totals:
        return "The model has no branches, clamps or tables to reach."
    return f"All reached: {', '.join(GOAL_NAMES[kind] for kind in coverage.totals)}."


def accuracy_headline(accuracy: Accuracy) -> str:
    """Returns one line that compares the model's accuracy with the reference's."""
    change, uncertainty = accuracy.model - accuracy.reference, accuracy.uncertainty
    if uncertainty is None or not math.isfinite(uncertainty):
        difference = f"{change:+.3g}, with no confidence interval"
    elif accuracy.is_fraction_metric:
        difference = f"{100 * change:+.2f} ± {max(100 * uncertainty, 0.01):.2f} points"
    else:
        difference = f"{change:+.3g} ± {uncertainty:.2g}"
    changes = f" {counted(accuracy.lost, 'sample')} got worse, and {accuracy.gained:,} got better."
    return (
        f"{capitalized(metric_name(accuracy.metric))} on {counted(accuracy.samples, 'sample')} is "
        f"{accuracy.show(accuracy.model)}, against {accuracy.show(accuracy.reference)} for the reference "
        f"({difference}).{'' if accuracy.whole_dataset else changes}"
    )


def accuracy_lines(accuracy: Accuracy) -> Iterator[str]:
    """Yields the accuracy's headline, then a line for each of the classes and samples that got worse the most."""
    yield accuracy_headline(accuracy)
    for loss in accuracy.classes:
        yield f"Class {loss.label}: recall fell from {loss.reference}/{loss.samples} to {loss.model}/{loss.samples}."
    for sample in accuracy.flipped[:_MOST_FLIPPED]:
        change = f"went from {sample.reference} to {sample.model}"
        if sample.label is None:
            yield f"{sample.place}: the score {change}."
        else:
            yield f"{sample.place} (label {sample.label}): the prediction {change}."


def audit_lines(audit: AuditResult | None) -> list[str]:
    """Returns a line on what the audit covered, and a line for each reason why it skipped something."""
    if audit is None:
        return []
    parts = []
    if audit.constants:
        clipped = f", {counted(audit.clipped_values, 'value')} clipped" if audit.clipped_values else ""
        parts.append(f"{counted(audit.constants, 'constant')} (worst error {audit.worst_constant:,.2f} LSB{clipped})")
    if audit.wiring is not None:
        parts.append("the graph structure")
    if audit.ops:
        worst = f" (worst error {audit.worst_op:,.2f} LSB)" if audit.worst_op else ""
        parts.append(f"{counted(audit.ops, 'op')} on {counted(audit.calls, 'call')}{worst}")
    omitted = (f"Not audited: {describe(what)}." for what in audit.not_audited)
    return [f"Audited: {', '.join(parts) or 'nothing'}.", *omitted]


def device_lines(run: RunResult) -> list[str]:
    """Returns lines on a device's hardware, cost, unsupported ops and warnings. The host's CPU has none."""
    if (device := run.device) is None:
        return []
    lines = [f"On {device.hardware}, with floats in {device.precision}."] if device.hardware else []
    if device.arena_bytes is not None:
        lines.append(f"Arena: {device.arena_bytes:,} bytes, with this host's 64-bit pointers.")
    if device.instructions is not None:
        lines.append(f"Instructions: {device.instructions:,} for one call.")
    if on_cpu := run.total_ops - run.delegated_ops:
        lines += [f"Left to the CPU: {line}" for line in describe_unsupported(device.refused)]
        if device.refused and on_cpu > len(device.refused):
            others = counted(on_cpu - len(device.refused), "more op")
            lines.append(f"Left to the CPU: {others}, which the unsupported ops cut off from the delegated partition.")
    return [*lines, *(f"Warning: {describe(warning)}" for warning in device.warnings)]


def error_over_limit(output: OutputResult) -> float | None:
    """Returns an output's error divided by the error that its rule allows, or None if the rule has no such figure."""
    if output.sqnr_db is not None and output.min_sqnr_db is not None:
        return 10 ** min((output.min_sqnr_db - output.sqnr_db) / 20, 300)
    if output.agreement is not None and output.min_agreement is not None:
        return _ratio(1 - output.agreement, 1 - output.min_agreement)
    if output.error is not None and output.tolerance is not None:
        return _ratio(output.error, output.tolerance)
    return None


def _ratio(error: float, limit: float) -> float:
    if error == 0:
        return 0.0
    return error / limit if limit else math.inf
