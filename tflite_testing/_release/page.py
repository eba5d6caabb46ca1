"""Shows a sign-off as one self-contained HTML page."""

from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree.ElementTree import Element

from tflite_testing._core.prose import counted
from tflite_testing._core.results import format_metric
from tflite_testing._release.sign_off import Json
from tflite_testing._report.html import Content, table, tag
from tflite_testing._report.html_page import document, verdict_badge


def sign_off_html(sign_off: Json) -> str:
    """Returns the page: the verdict and the file first, then what was not covered, the gates and the provenance."""
    model, gates = sign_off["files"][0], sign_off["gates"]
    accepted = sum(test["verdict"] != "pass" for test in sign_off["tests"])
    headline = f"{sum(gate['holds'] for gate in gates):,} of {counted(len(gates), 'gate')} hold."
    if accepted:
        headline += f" {counted(accepted, 'test')} failed as expected."
    badge = tag(verdict_badge("expected failure" if accepted else "pass", True), "released")
    header = tag(
        "header",
        tag("h1", badge, " ", model["name"]),
        tag("p.quiet", f"{sign_off['name']}: {model['bytes']:,} bytes. {headline}"),
        tag("p", "SHA-256 ", tag("code", model["sha256"])),
    )
    versions = ", ".join(f"{tool} {version}" for tool, version in sign_off["versions"].items())
    sections = [
        _section("Not covered", _list(sign_off["not_covered"])) if sign_off["not_covered"] else None,
        _section("Gates", *_gate_tables(gates)),
        _section("What ran", _tests_table(sign_off["tests"]), tag("p.note", f"Versions: {versions}.")),
        _section("Hashes", _hashes_table(sign_off)),
        _section("Notes", _list(sign_off["notes"])) if sign_off["notes"] else None,
    ]
    return document(f"Sign-off: {model['name']}", tag("body", header, *sections))


def _section(title: str, *parts: Element) -> Element:
    return tag("section", tag("h2", title), *parts)


def _list(lines: list[str]) -> Element:
    return tag("ul", *(tag("li", line) for line in lines))


def _gate_tables(gates: list[Json]) -> list[Element]:
    parts = []
    for test in dict.fromkeys(gate["test"] for gate in gates):
        rows = (
            (
                tag("span", tag("code", gate["name"]), tag("small", gate["subject"])),
                _number(gate["value"]),
                _number(gate["limit"]),
                tag("span.badge.good", "holds") if gate["holds"] else tag("span.badge.neutral", "fails as expected"),
                gate["result"],
            )
            for gate in gates
            if gate["test"] == test
        )
        parts += [tag("h3", tag("code", test)), table("gates", ("Gate", "Value", "Limit", "Verdict", "Result"), rows)]
    return parts


def _tests_table(tests: list[Json]) -> Element:
    rows: Iterable[Sequence[Content]] = (
        (
            tag("code", test["name"]),
            tag("span", test["runtime"], tag("small", test["hardware"])),
            _accuracy(test["accuracy"]),
            *(_number(test[figure]) for figure in ("calls", "arena_bytes", "instructions")),
        )
        for test in tests
    )
    return table("layers", ("Test", "Runtime", "Accuracy", "Calls", "Arena (bytes)", "Instructions"), rows)


def _accuracy(accuracy: Json | None) -> Content:
    if accuracy is None:
        return None
    model, reference = (format_metric(accuracy["metric"], float(accuracy[side])) for side in ("model", "reference"))
    against = f"reference {reference}, on {counted(accuracy['samples'], 'sample')}"
    return tag("span", f"{accuracy['metric']} {model}", tag("small", against))


def _hashes_table(sign_off: Json) -> Element:
    rows = [("released", file["name"], file["sha256"]) for file in sign_off["files"]]
    for given in sign_off["inputs"]:
        count = "" if given["files"] == 1 else f" ({counted(given['files'], 'file')})"
        rows.append((given["role"], given["label"] + count, given["sha256"]))
    return table(
        "layers", ("Role", "File", "SHA-256"), ((role, name, tag("code", digest)) for role, name, digest in rows)
    )


def _number(value: Any) -> str:
    if value is None or isinstance(value, str):  # NaN and the infinities are strings.
        return value or ""
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
