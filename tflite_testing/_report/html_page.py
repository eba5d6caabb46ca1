"""`report.html`: one file with no script, which loads nothing.

The report's part on outputs: a table of them all, then each one's evidence.
"""

import base64
import math
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tflite_testing._core.findings import Finding, Statement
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
    accuracy_lines,
    audit_lines,
    caveat_sentences,
    device_lines,
    other_findings,
    range_lines,
)
from tflite_testing._report.wording import describe

_HALF_WIDTH = 420
_MOST_OPEN = 3
_TONES = {"match": "good", "mismatch": "bad"}


def outputs_table(outputs: Sequence[OutputResult]) -> Element:
    rows = (
        (
            tag("span", tag("code", _name(output, outputs)), tag("small", output.type)),
            tag(f"span.badge.{_TONES.get(output.verdict, 'neutral')}", output.verdict),
            None if (ratio := error_over_limit(output)) is None else gauge(ratio, output.verdict),
            tag("span", describe(output.summary), *(tag("small", describe(line)) for line in output.details)),
        )
        for output in _worst_first(outputs)
    )
    return table("outputs", ("Output", "Verdict", "Error against limit", "Finding"), rows)


def evidence(outputs: Sequence[OutputResult]) -> list[Element]:
    """A section for each output that can be unfolded. The first few are, since the worst come first."""
    sections: list[Element] = []
    for output in _worst_first(outputs):
        if figures := _figures(output):
            sample = f", worst on {output.evidence.worst_sample}" if output.evidence.worst_sample else None
            heading = tag("summary", "Values of ", tag("code", _name(output, outputs)), sample)
            sections.append(tag("details", heading, tag("div.figures", *figures)))
            if len(sections) <= (_MOST_OPEN if output.verdict == "mismatch" else 1):
                sections[-1].set("open", "")
    return sections


def error_over_limit(output: OutputResult) -> float | None:
    """Above 1 is past the limit, whichever the rule."""
    if output.sqnr_db is not None and output.min_sqnr_db is not None:
        return 10 ** min((output.min_sqnr_db - output.sqnr_db) / 20, 300)
    if output.agreement is not None and output.min_agreement is not None:
        return _ratio(1 - output.agreement, 1 - output.min_agreement)
    if output.error is not None and output.tolerance is not None:
        return _ratio(output.error, output.tolerance)
    return None


def _ratio(error: float, limit: float) -> float:
    return 0.0 if error == 0 else error / limit if limit else math.inf


def _worst_first(outputs: Sequence[OutputResult]) -> list[OutputResult]:
    return sorted(outputs, key=lambda output: output.verdict != "mismatch")


def _name(output: OutputResult, outputs: Sequence[OutputResult]) -> str:
    return output.name if outputs[0].signature == outputs[-1].signature else f"{output.signature}/{output.name}"


def _figures(output: OutputResult) -> list[Element]:
    figures = []
    if len(output.evidence.error_by_sample) > 1:
        points = [Point(one.index, one.error, f"Sample {one.index}") for one in output.evidence.error_by_sample]
        figures.append(figure("Relative error by sample", error_plot(points, "sample", _HALF_WIDTH)))
        figures.append(figure("The worst samples", tag("div.samples", *map(_sample, output.evidence.worst_samples))))
    if output.evidence.worst_values:
        figures.append(figure("The worst values", _values_table(output.evidence.worst_values)))
    if any(item.count for item in output.evidence.histogram):
        figures.append(
            figure(
                "How many values have each error (log scale)",
                histogram(output.evidence.histogram, output.tolerance, _HALF_WIDTH),
            )
        )
    if len(output.evidence.error_by_step) > 1:
        points = [Point(step, error, f"Step {step}") for step, error in enumerate(output.evidence.error_by_step)]
        figures.append(figure("Relative error by step of the rollout", error_plot(points, "step", _HALF_WIDTH)))
    return figures


def _sample(sample: SampleError) -> Element:
    name = f"Sample {sample.index}"
    source = sample.picture and f"data:image/jpeg;base64,{base64.b64encode(sample.picture).decode()}"
    return tag(
        "div",
        tag("img", src=source, alt=name) if source else None,
        tag("b", number(sample.error)),
        tag("small", "/".join(PurePath(sample.place).parts[-2:]) if sample.place else name, title=sample.place or name),
    )


def _values_table(values: Sequence[Value]) -> Element:
    def row(value: Value) -> tuple[Content, ...]:
        is_past = value.error is not None and value.tolerance is not None and value.error > value.tolerance
        error = tag("span.bad" if is_past else "span", number(value.error))
        return str(list(value.index)), value.expected, value.actual, error, number(value.tolerance)

    headings = ("Index", "Reference", "TFLite", "Error", "Tolerance")
    columns = len(headings) - all(value.tolerance is None for value in values)
    return table("numbers", headings[:columns], (row(value)[:columns] for value in values))


def accuracy_parts(accuracy: Accuracy) -> list[Element]:
    parts = [tag("div.callout", next(accuracy_lines(accuracy)))]
    if accuracy.classes:
        rows = ((one.label, *map(str, (one.samples, one.reference, one.model))) for one in accuracy.classes)
        headings = ("Class", "Samples", "Right in the reference", "Right in TFLite")
        parts.append(figure("The classes that lost most", table("numbers", headings, rows)))
    if accuracy.flipped:
        samples = ((tag("code", one.place), one.label, one.reference, one.model) for one in accuracy.flipped)
        caption = f"The samples that got worse ({len(accuracy.flipped)} of {accuracy.lost:,})"
        listed = table("layers", ("Sample", "Label", "Reference", "TFLite"), samples)
        parts.append(tag("details", tag("summary", caption), listed))
    return parts


WHAT_DB_MEANS = (
    "dB is the ratio of an output's variation to its error. At 20 dB the error is a tenth of that variation, at 40 dB "
    "a hundredth, and each 6 dB more halves it. It does not say whether answers change: labels do."
)
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_FULL_WIDTH = 880
_MOST_NOISY_LAYERS = 10


def report_html(result: Result) -> str:
    runs = (_run(run, result.runs[:position]) for position, run in enumerate(result.runs))
    body = tag("body", _header(result), *runs, _what_ran(result))
    return document(f"{result.verdict.capitalize()}: {result.name}", body)


def document(title: str, body: Element) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", STYLE),
    )
    return f"<!DOCTYPE html>\n{ElementTree.tostring(tag('html', head, body, lang='en'), 'unicode', method='html')}\n"


def _header(result: Result) -> Element:
    tone = "good" if result.verdict == "pass" else "neutral" if result.passed else "bad"
    expected = result.expected_failure
    return tag(
        "header",
        tag("h1", tag(f"span.badge.{tone}", result.verdict), " ", result.name),
        tag("p.quiet", "Model ", tag("code", result.model), " · reference ", tag("code", result.reference)),
        tag("p", f"Expected to fail ({expected.kind}): {expected.reason}") if expected else None,
        tag("div.callout", caveat_sentences(result).strip()) if result.caveats else None,
        *_findings(result.findings),
        *_notes(result.notes),
        figure("Shrink it for a bug report", tag("pre", result.shrink)) if result.shrink else None,
    )


def _run(run: RunResult, earlier_runs: Sequence[RunResult]) -> Element:
    is_repeat = any(run.diagnosis == other.diagnosis for other in earlier_runs)
    return tag(
        "section",
        tag("h2", title_of(run).removeprefix("Delegate "), tag("small", " · ".join(_run_facts(run)))),
        *_findings(other_findings(run)),
        outputs_table(run.outputs) if run.outputs else None,
        tag("p.note", WHAT_DB_MEANS) if not earlier_runs and any(one.sqnr_db for one in run.outputs) else None,
        *(part for output in run.outputs if output.accuracy for part in accuracy_parts(output.accuracy)),
        *_notes([*device_lines(run), *audit_lines(run.audit), *run.notes]),
        *(_diagnosis(run.diagnosis, is_repeat) if run.diagnosis else ()),
        _layer_plot(run.error_by_layer) if run.error_by_layer else None,
        *evidence(run.outputs),
        figure("Replay", tag("pre", run.replay)) if run.replay else None,
    )


def _run_facts(run: RunResult) -> Iterator[str]:
    if run.runtime:
        yield run.runtime
    yield f"{run.calls:,} calls"
    yield (
        f"{run.total_ops:,} ops" if run.delegate == BUILTIN else f"took {run.delegated_ops:,} of {run.total_ops:,} ops"
    )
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
        tag("p.lines", "\n".join(map(describe, diagnosis.facts))),
    )
    if diagnosis.error_by_layer:
        op = diagnosis.op
        role = "noisiest op" if diagnosis.cause == "quantization" else "first wrong op"
        marked = Point(op.index, op.error_out, f"{role}: Op#{op.index} {op.kernel}") if op else None
        yield _layer_plot(diagnosis.error_by_layer, marked)
    if diagnosis.noisiest_layers:
        rows = (
            (f"Op#{layer.index}", layer.kernel, tag("code", layer.layer), f"{layer.sqnr_db:.1f} dB")
            for layer in diagnosis.noisiest_layers[:_MOST_NOISY_LAYERS]
        )
        headings = ("Op", "Kernel", "Layer", "SQNR")
        caption = "The noisiest layers, and the SQNR that the outputs would have with the noise of each alone"
        yield tag("details", tag("summary", caption), table("layers", headings, rows))


def _layer_plot(layers: Sequence[LayerError], marked: Point | None = None) -> Element:
    points = [Point(one.index, one.error, f"Op#{one.index} {one.kernel}, {one.layer}") for one in layers]
    return figure("Relative error by layer", error_plot(points, "op", _FULL_WIDTH, marked))


def _what_ran(result: Result) -> Element:
    model = result.model_info
    facts: dict[str, list[Content]] = {
        "Mode": [result.mode or "default"],
        "Samples": [", ".join(f"{count:,} {kind}" for kind, count in result.samples.counts.items()) or "none"],
        "Inputs": ["; ".join(range_lines(result))] if result.samples.ranges else [],
        "Seed": [str(result.samples.seed)],
        "Kernels": _chips(model.kernels),
        "Quantized": _chips(model.quantized_kernels),
        **{f"The {end}": [describe(grid)] for end, grid in model.quantized_ends.items()},
        "Size": [f"{model.size:,} bytes"] if model.size else [],
        "Versions": [", ".join(f"{name} {version}" for name, version in result.versions.items())],
    }
    rows = (part for name, value in facts.items() if value for part in (tag("dt", name), tag("dd", *value)))
    return tag("section", tag("h2", "What ran"), tag("dl", *rows))


def _chips(counts: dict[str, int]) -> list[Content]:
    return [tag("span.chip", name, " ", tag("b", f"{count:,}")) for name, count in counts.items()]


def _findings(findings: Sequence[Finding]) -> list[Element]:
    return [
        tag("div.callout.finding", tag("strong", item.kind), tag("p.lines", describe(item.fact))) for item in findings
    ]


def _notes(notes: Sequence[Statement]) -> list[Element]:
    return [tag("p.note", describe(note)) for note in notes]
