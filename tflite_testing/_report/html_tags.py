"""Builds HTML as a tree, so that no text can ever be taken for markup."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from tflite_testing._core.prose import writable

Content = Element | str | None


def tag(selector: str, /, *children: Content, **attributes: str | float) -> Element:
    """`tag("td.number", "3", colspan=2)`: classes follow the name, and a child that is None is left out."""
    name, *classes = selector.split(".")
    element = Element(name, {key.replace("_", "-"): _attribute(value) for key, value in attributes.items()})
    if classes:
        element.set("class", " ".join(classes))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + writable(child)
        elif child:
            element.text = (element.text or "") + writable(child)
    return element


def table(kind: str, headings: Sequence[str], rows: Iterable[Sequence[Content]]) -> Element:
    head = tag("tr", *(tag("th", heading) for heading in headings))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div.scroll", tag(f"table.{kind}", tag("thead", head), tag("tbody", *body)))


def figure(caption: str, content: Element) -> Element:
    return tag("figure", tag("figcaption", caption), content)


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def _attribute(value: str | float) -> str:
    return writable(value) if isinstance(value, str) else f"{round(value, 1):g}"
