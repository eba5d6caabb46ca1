"""The report's part on outputs: a table of them all, then each one's evidence."""

import base64
import math
from collections.abc import Sequence
from pathlib import PurePath
from xml.etree.ElementTree import Element

from tflite_testing._core.accuracy import Accuracy
from tflite_testing._core.results import OutputResult, SampleError, Value
from tflite_testing._report.html_plots import Point, error_plot, gauge, histogram
from tflite_testing._report.html_tags import Content, figure, number, table, tag
from tflite_testing._report.lines import accuracy_lines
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
