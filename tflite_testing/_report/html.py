"""HTML helpers and the style sheet for `report.html` and the summary.

Pages are built as element trees, so no text can be mistaken for markup.
"""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from tflite_testing._core.prose import writable

Content = Element | str | None

STYLE = """
:root {
  color-scheme: light dark;
  --page: #f4f5f7; --card: #fff; --ink: #1c2330; --quiet: #5d6778; --line: #dfe3e9;
  --good: #17753c; --bad: #c22a2a; --neutral: #8a5d00; --trace: #2f66c4;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #14171c; --card: #1d2128; --ink: #e4e8ee; --quiet: #9aa4b3; --line: #343b46;
    --good: #56c982; --bad: #ff7d76; --neutral: #e2b64f; --trace: #7aa9f7;
  }
}
* { box-sizing: border-box; }
body {
  max-width: 964px; margin: 0 auto; padding: 20px; background: var(--page); color: var(--ink);
  font: 14px/1.45 system-ui, "Segoe UI", Helvetica, Arial, sans-serif; overflow-wrap: anywhere;
}
code, pre, .numbers td, .chip { font: 12.5px/1.45 ui-monospace, Menlo, Consolas, "Liberation Mono", monospace; }
h1 { margin: 0; font-size: 22px; }
h1 .badge { padding: 4px 12px; font-size: 15px; text-transform: uppercase; vertical-align: 2px; margin-right: 4px; }
h2 { margin: 0 0 8px; font-size: 17px; }
h2 small { display: inline; margin-left: 12px; font-weight: 400; }
p { margin: 6px 0; }
small { display: block; font-size: 12.5px; }
small, .quiet, .note, th, dt { color: var(--quiet); }
section { margin-top: 14px; padding: 16px 20px; background: var(--card); border: 1px solid var(--line); }
section, .callout, pre, .badge, .chip { border-radius: 6px; }
.good { color: var(--good); fill: var(--good); }
.bad { color: var(--bad); fill: var(--bad); }
.neutral { color: var(--neutral); }
.badge {
  padding: 2px 8px; font-size: 12.5px; font-weight: 600; white-space: nowrap;
  background: color-mix(in srgb, currentColor 13%, transparent);
}
.callout { margin: 10px 0; padding: 8px 14px; background: color-mix(in srgb, var(--trace) 9%, transparent); }
.finding { background: color-mix(in srgb, var(--bad) 9%, transparent); }
.finding strong { color: var(--bad); }
.lines { margin: 2px 0; white-space: pre-wrap; }
pre { margin: 0; padding: 8px 12px; background: var(--page); white-space: pre-wrap; user-select: all; }
.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; overflow-wrap: normal; }
th { font-size: 12px; font-weight: 600; text-align: left; }
th, td { padding: 6px 14px 6px 0; border-bottom: 1px solid var(--line); vertical-align: top; }
td code { overflow-wrap: anywhere; }
.outputs td:first-child { width: 19%; min-width: 110px; }
.outputs td:first-child code { font-weight: 700; }
.outputs td:last-child { width: 52%; min-width: 220px; }
.outputs svg { max-width: none; margin-top: 2px; }
body.wide { max-width: 1400px; }
.summary td:nth-child(n + 2):not(:nth-child(7), :last-child) { white-space: nowrap; }
.summary td:first-child, .summary td:last-child { min-width: min(26vw, 340px); }
.gates { table-layout: fixed; min-width: 720px; }
.gates th:first-child { width: 26%; }
.gates th:last-child { width: 38%; }
.layers td { padding-block: 3px; }
.numbers th, .numbers td { padding: 2px 0 2px 10px; text-align: right; white-space: nowrap; font-size: 12px; }
.numbers th:first-child, .numbers td:first-child { padding-left: 0; text-align: left; }
details { margin-top: 10px; }
summary { cursor: pointer; color: var(--quiet); }
summary code { color: var(--ink); }
.figures { display: flex; flex-wrap: wrap; gap: 0 24px; }
.figures figure { flex: 1 1 400px; min-width: 0; }
.samples { display: grid; grid-template-columns: repeat(3, 1fr); gap: 8px 12px; }
.samples img { display: block; width: 64px; height: 64px; object-fit: contain; image-rendering: pixelated; }
figure { margin: 10px 0 0; }
figcaption { margin-bottom: 4px; font-weight: 600; }
svg { display: block; max-width: 100%; overflow: visible; }
svg text { font-size: 11px; fill: var(--quiet); }
svg text.bad { fill: var(--bad); font-weight: 600; }
.middle { text-anchor: middle; }
.end { text-anchor: end; }
.grid { stroke: var(--line); }
.track { fill: var(--line); }
.limit { stroke: var(--ink); stroke-width: 1.5; }
.marker { stroke: var(--bad); stroke-dasharray: 4 3; }
.trace { fill: none; stroke: var(--trace); stroke-width: 1.5; stroke-linejoin: round; opacity: 0.6; }
.dot, .bar { fill: var(--trace); }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 6px 20px; margin: 0; }
dd { margin: 0; }
.chip { display: inline-block; margin: 0 4px 4px 0; padding: 1px 8px; background: var(--page); }
"""


def tag(selector: str, /, *children: Content, **attributes: str | float) -> Element:
    """Builds an HTML element, as in `tag("td.number", "3", colspan=2)`.

    The selector is the tag's name followed by its CSS classes. A child that is None is skipped.
    """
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


def table(css_class: str, headings: Sequence[str], rows: Iterable[Sequence[Content]]) -> Element:
    """Builds a table that scrolls sideways if it is wider than the page."""
    head = tag("tr", *(tag("th", heading) for heading in headings))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div.scroll", tag(f"table.{css_class}", tag("thead", head), tag("tbody", *body)))


def figure(caption: str, content: Element) -> Element:
    return tag("figure", tag("figcaption", caption), content)


def number(value: float | None) -> str:
    """Formats a number with three significant digits, and None as an empty string."""
    return "" if value is None else f"{value:.3g}"


def _attribute(value: str | float) -> str:
    return writable(value) if isinstance(value, str) else f"{round(value, 1):g}"
