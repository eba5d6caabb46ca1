"""Writes `report.html`, a single file that has no scripts and loads nothing."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tflite_testing._core.calls import Call
from tflite_testing._core.coverage import Coverage
from tflite_testing._core.findings import Finding, Statement
from tflite_testing._core.prose import counted
from tflite_testing._core.results import (
    Accuracy,
    Diagnosis,
    LayerError,
    OutputResult,
    Result,
    RunResult,
    SampleError,
    Value,
)
from tflite_testing._devices.table import title_of
from tflite_testing._options.conversion import BUILTIN
from tflite_testing._report.html import STYLE, Content, figure, number, table, tag
from tflite_testing._report.html_plots import Point, error_plot, gauge, histogram
from tflite_testing._report.lines import (
    GOAL_NAMES,
    accuracy_headline,
    advice_lines,
    audit_lines,
    caveat_sentences,
    coverage_line,
    device_lines,
    diagnosis_lines,
    error_over_limit,
    input_ranges,
    other_findings,
    sample_counts,
)
from tflite_testing._report.phrases import capitalized, split_advice
from tflite_testing._report.private_samples import HIDDEN
from tflite_testing._report.wording import describe

WHAT_DB_MEANS = (
    "SQNR (signal-to-quantization-noise ratio) compares an output's variation with its error. At 20 dB the error is a "
    "tenth of the variation, at 40 dB a hundredth, and each 6 dB more halves it. SQNR does not say whether predictions "
    "change. To measure that, give labels."
)
_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_FULL_WIDTH, _HALF_WIDTH = 880, 420
_MOST_NOISY_LAYERS = 10
_MOST_GAPS = 500
_MOST_OPEN_SECTIONS = 3
_VERDICT_CLASSES = {"match": "good", "mismatch": "bad"}


def report_html(result: Result) -> str:
    """Returns the HTML page of one model test."""
    runs = (_run_section(run, result.runs[:position]) for position, run in enumerate(result.runs))
    body = tag("body", _header(result), *runs, _coverage(result.samples.coverage), _what_ran(result))
    return document(f"{result.verdict.capitalize()}: {result.name}", body)


def document(title: str, body: Element) -> str:
    """Returns a whole HTML page with our style sheet, and with a policy that forbids scripts and downloads."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_CONTENT_SECURITY_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", STYLE),
    )
    return f"<!DOCTYPE html>\n{ElementTree.tostring(tag('html', head, body, lang='en'), 'unicode', method='html')}\n"


def verdict_badge(verdict: str, is_acceptable: bool) -> str:
    """Returns the selector of a verdict's badge: green for a pass, amber for another acceptable verdict, else red."""
    if verdict == "pass":
        return "span.badge.good"
    return "span.badge.neutral" if is_acceptable else "span.badge.bad"


def _header(result: Result) -> Element:
    expected = result.expected_failure
    return tag(
        "header",
        tag("h1", tag(verdict_badge(result.verdict, result.passed), result.verdict), " ", result.name),
        tag("p.quiet", "Model ", tag("code", result.model), " · reference ", tag("code", result.reference)),
        tag("p", f"Expected to fail ({expected.kind}): {expected.reason}") if expected else None,
        tag("div.callout", caveat_sentences(result).strip()) if result.caveats else None,
        *_findings(result.findings),
        *_advice(result.findings),
        *_notes(result.notes),
        _command("Shrink it for a bug report", result.shrink),
    )


def _run_section(run: RunResult, earlier_runs: Sequence[RunResult]) -> Element:
    is_repeat = any(run.diagnosis == other.diagnosis for other in earlier_runs)
    explains_sqnr = not earlier_runs and any(output.sqnr_db for output in run.outputs)
    return tag(
        "section",
        tag("h2", title_of(run).removeprefix("Delegate "), tag("small", " · ".join(_run_facts(run)))),
        *_findings(other_findings(run)),
        _outputs_table(run.outputs) if run.outputs else None,
        tag("p.note", WHAT_DB_MEANS) if explains_sqnr else None,
        *(part for output in run.outputs if output.accuracy for part in _accuracy_parts(output.accuracy)),
        *_notes([*device_lines(run), *audit_lines(run.audit), *run.notes]),
        *(_diagnosis(run.diagnosis, is_repeat) if run.diagnosis else ()),
        *_advice(run.findings),
        _layer_plot(run.error_by_layer) if run.error_by_layer else None,
        *_evidence_sections(run.outputs),
        _command("Replay", run.replay),
    )


def _command(caption: str, command: str | None) -> Element | None:
    if command and HIDDEN in command:
        caption += f" (put your own paths in place of {HIDDEN}, or copy the command from the test's log)"
    return figure(caption, tag("pre", command)) if command else None


def _run_facts(run: RunResult) -> Iterator[str]:
    if run.runtime:
        yield run.runtime
    yield counted(run.calls, "call")
    if run.delegate == BUILTIN:
        yield counted(run.total_ops, "op")
    else:
        yield f"{run.delegated_ops:,} of {run.total_ops:,} ops delegated"
    if run.flex_ops:
        yield f"Flex: {', '.join(run.flex_ops)}"
    if run.host_custom_ops:
        yield f"on TensorFlow's kernels: {', '.join(run.host_custom_ops)}"


def _diagnosis(diagnosis: Diagnosis, is_repeat: bool) -> Iterator[Element]:
    if is_repeat:
        yield tag("div.callout", tag("strong", f"Cause: {diagnosis.cause}"), ", as above")
        return
    yield tag(
        "div.callout",
        tag("strong", f"Cause: {diagnosis.cause}"),
        tag("p.lines", "\n".join(diagnosis_lines(diagnosis))),
    )
    if diagnosis.error_by_layer:
        yield _layer_plot(diagnosis.error_by_layer, _marked_op(diagnosis))
    if diagnosis.noisiest_layers:
        rows = (
            (f"Op#{layer.index}", layer.kernel, tag("code", layer.layer), f"{layer.sqnr_db:.1f} dB")
            for layer in diagnosis.noisiest_layers[:_MOST_NOISY_LAYERS]
        )
        headings = ("Op", "Kernel", "Layer", "SQNR")
        caption = "The noisiest layers: output SQNR on the worst sample if only this op is quantized (lower is worse)"
        yield tag("details", tag("summary", caption), table("layers", headings, rows))


def _marked_op(diagnosis: Diagnosis) -> Point | None:
    """Returns the point to highlight in the plot of errors: the first in the list of noisy ops, or the wrong op."""
    if not diagnosis.noisiest_layers:
        op = diagnosis.op
        return Point(op.index, op.error_out, f"first wrong op: Op#{op.index} {op.kernel}") if op else None
    plotted = (layer for layer in diagnosis.error_by_layer if layer.index == diagnosis.noisiest_layers[0].index)
    return next(
        (Point(op.index, op.error, f"noisiest op at the outputs: Op#{op.index} {op.kernel}") for op in plotted), None
    )


def _layer_plot(layers: Sequence[LayerError], marked: Point | None = None) -> Element:
    points = [Point(op.index, op.error, f"Op#{op.index} {op.kernel}, {op.layer}") for op in layers]
    return figure(
        "Relative error in each layer, including what it inherits", error_plot(points, "op", _FULL_WIDTH, marked)
    )


def _coverage(coverage: Coverage | None) -> Element | None:
    """Returns the section on what the samples did not reach, with a row for each op. Whole branches come first."""
    if coverage is None:
        return None
    gaps = sorted(coverage.gaps, key=lambda gap: list(GOAL_NAMES).index(gap.kind))
    rows = (
        (tag("code", gap.layer), gap.op, f"{gap.missed:,} of {gap.total:,} {GOAL_NAMES[gap.kind]}")
        for gap in gaps[:_MOST_GAPS]
    )
    caption = f"What was not reached, by layer ({min(len(gaps), _MOST_GAPS):,} of {len(gaps):,} rows)"
    listed = tag("details", tag("summary", caption), table("layers", ("Layer", "Op", "Not reached"), rows))
    note = "A bug in a part that no sample reached would go unnoticed. Most correct models have such parts."
    parts = (listed, tag("p.note", note)) if gaps else ()
    return tag("section", tag("h2", "Coverage"), tag("p", coverage_line(coverage)), *parts)


def _what_ran(result: Result) -> Element:
    model = result.model_info
    facts: dict[str, list[Content]] = {
        "Mode": [result.mode or "default"],
        "Samples": [sample_counts(result) or "none"],
        "Inputs": [input_ranges(result)] if result.samples.ranges else [],
        "Seed": [str(result.samples.seed)],
        "Kernels": _chips(model.kernels),
        "Quantized": _chips(model.quantized_kernels),
        **{capitalized(tensor): [describe(quantization)] for tensor, quantization in model.quantized_ends.items()},
        "Size": [f"{model.size:,} bytes"] if model.size else [],
        "Versions": [", ".join(f"{name} {version}" for name, version in result.versions.items())],
    }
    rows = (part for name, value in facts.items() if value for part in (tag("dt", name), tag("dd", *value)))
    return tag("section", tag("h2", "What ran"), tag("dl", *rows))


def _chips(counts: dict[str, int]) -> list[Content]:
    return [tag("span.chip", name, " ", tag("b", f"{count:,}")) for name, count in counts.items()]


def _findings(findings: Sequence[Finding]) -> list[Element]:
    return [
        tag("div.callout.finding", tag("strong", finding.kind), tag("p.lines", _without_advice(finding.fact)))
        for finding in findings
    ]


def _without_advice(statement: Statement) -> str:
    return split_advice(describe(statement))[0]


def _advice(findings: Sequence[Finding]) -> list[Element]:
    return [tag("p", line) for line in advice_lines(findings)]


def _notes(notes: Sequence[Statement]) -> list[Element]:
    return [tag("p.note", describe(note)) for note in notes]


def _outputs_table(outputs: Sequence[OutputResult]) -> Element:
    rows = (
        (
            tag("span", tag("code", _name(output, outputs)), tag("small", output.type)),
            tag(f"span.badge.{_VERDICT_CLASSES.get(output.verdict, 'neutral')}", output.verdict),
            None if (ratio := error_over_limit(output)) is None else gauge(ratio, output.verdict),
            tag(
                "span",
                _without_advice(output.summary),
                *(tag("small", _without_advice(line)) for line in output.details),
            ),
        )
        for output in _worst_first(outputs)
    )
    return table("outputs", ("Output", "Verdict", "Error relative to limit", "Result"), rows)


def _evidence_sections(outputs: Sequence[OutputResult]) -> list[Element]:
    """Returns a collapsible section of plots for each output. Mismatches come first, and the first few start open."""
    sections: list[Element] = []
    for output in _worst_first(outputs):
        if figures := _figures(output):
            sample = f", worst on {output.evidence.worst_sample}" if output.evidence.worst_sample else None
            heading = tag("summary", "Values of ", tag("code", _name(output, outputs)), sample)
            sections.append(tag("details", heading, tag("div.figures", *figures)))
            if len(sections) <= (_MOST_OPEN_SECTIONS if output.verdict == "mismatch" else 1):
                sections[-1].set("open", "")
    return sections


def _worst_first(outputs: Sequence[OutputResult]) -> list[OutputResult]:
    return sorted(outputs, key=lambda output: output.verdict != "mismatch")


def _name(output: OutputResult, outputs: Sequence[OutputResult]) -> str:
    return output.label if outputs[0].signature == outputs[-1].signature else f"{output.signature}/{output.label}"


def _figures(output: OutputResult) -> list[Element]:
    evidence, figures = output.evidence, []
    if len(evidence.error_by_sample) > 1:
        points = [Point(sample.index, sample.error, f"Sample {sample.index}") for sample in evidence.error_by_sample]
        figures.append(figure("Relative error by sample", error_plot(points, "sample", _HALF_WIDTH)))
        figures.append(
            figure(
                "The sample that fails most clearly, then the largest relative errors",
                tag("div.samples", *map(_sample, evidence.worst_samples)),
            )
        )
    if evidence.worst_values:
        figures.append(figure("The worst values", _values_table(evidence.worst_values)))
    if any(bucket.count for bucket in evidence.histogram):
        plot = histogram(evidence.histogram, output.tolerance, _HALF_WIDTH)
        figures.append(figure("Histogram of errors in the worst sample (log scale)", plot))
    if len(evidence.error_by_step) > 1:
        points = [Point(step, error, f"Step {step}") for step, error in enumerate(evidence.error_by_step)]
        figures.append(figure("Relative error by step of the rollout", error_plot(points, "step", _HALF_WIDTH)))
    return figures


def _sample(sample: SampleError) -> Element:
    name = capitalized(Call(kind=sample.kind, sample=sample.index).describe())
    source = sample.picture and f"data:image/jpeg;base64,{base64.b64encode(sample.picture).decode()}"
    return tag(
        "div",
        tag("img", src=source, alt=name) if source else None,
        tag("b", number(sample.error)),
        tag("small", "/".join(PurePath(sample.place).parts[-2:]) if sample.place else name, title=sample.place or name),
    )


def _values_table(values: Sequence[Value]) -> Element:
    def row(value: Value) -> tuple[Content, ...]:
        is_too_large = value.error is not None and value.tolerance is not None and value.error > value.tolerance
        error = tag("span.bad" if is_too_large else "span", number(value.error))
        return str(list(value.index)), value.expected, value.actual, error, number(value.tolerance)

    headings = ("Index", "Reference", "TFLite", "Error", "Tolerance")
    has_tolerance = any(value.tolerance is not None for value in values)
    columns = len(headings) if has_tolerance else len(headings) - 1
    return table("numbers", headings[:columns], (row(value)[:columns] for value in values))


def _accuracy_parts(accuracy: Accuracy) -> list[Element]:
    parts = [tag("div.callout", accuracy_headline(accuracy))]
    if accuracy.classes:
        rows = ((loss.label, str(loss.samples), str(loss.reference), str(loss.model)) for loss in accuracy.classes)
        headings = ("Class", "Samples", "Correct in the reference", "Correct in TFLite")
        parts.append(figure("The classes whose recall fell most", table("numbers", headings, rows)))
    if accuracy.flipped:
        samples = ((tag("code", flip.place), flip.label, flip.reference, flip.model) for flip in accuracy.flipped)
        caption = f"The samples that got worse ({len(accuracy.flipped)} of {accuracy.lost:,})"
        listed = table("layers", ("Sample", "Label", "Reference", "TFLite"), samples)
        parts.append(tag("details", tag("summary", caption), listed))
    return parts
