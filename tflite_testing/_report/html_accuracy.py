"""The report's part on accuracy."""

from xml.etree.ElementTree import Element

from tflite_testing._core.accuracy import Accuracy
from tflite_testing._report.html_tags import figure, table, tag


def accuracy_parts(accuracy: Accuracy) -> list[Element]:
    parts = [tag("div.callout", accuracy.headline())]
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
