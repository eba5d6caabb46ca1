"""Shows many tests as one table, in Markdown or HTML: each contract, language model and device of a model test."""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tflite_testing._core.prose import counted, writable
from tflite_testing._core.results import FRACTION_METRICS, format_metric
from tflite_testing._devices.table import DEVICES
from tflite_testing._options.conversion import BUILTIN
from tflite_testing._report.html import table, tag
from tflite_testing._report.html_page import WHAT_DB_MEANS, document, verdict_badge

NOT_RUN, UNCONFIRMED = "not run", "unconfirmed"
_HEADINGS = ("Model", "Mode", "Device", "Verdict", "Size", "SQNR (dB)", "Accuracy")
# The columns that appear only if a row has such a figure, each with the contract's check that measures it.
_ARENA, _INSTRUCTIONS, _HEAP, _LATENCY, _ON_CPU = "Arena", "Instructions", "Heap", "Latency", "Ops on the CPU"
_COST_CHECKS = {
    _ARENA: "max_arena_bytes",
    _INSTRUCTIONS: "max_instructions",
    _HEAP: "max_heap_bytes",
    _LATENCY: "max_latency_ms",
    _ON_CPU: "devices",
}
_VERDICT = _HEADINGS.index("Verdict")
_LONGEST_CAUSE, _LONGEST_CELL = 300, 1000
_COMMENT_BYTES = 65_536  # GitHub allows that many characters in a comment, and none is smaller than a byte.
_MISSING = "missing"
_HEADLINE_WORDS = {
    "fail": "failed",
    NOT_RUN: "did not run",
    UNCONFIRMED: "unconfirmed",
    "pass": "passed",
    "expected failure": "failed as expected",
}
# GitHub turns these into links or images even after a backslash, but not inside a code span: mentions, email addresses,
# issues, advisories, commits, URLs and emoji. An op's label, such as Op#3, is not linked.
_AUTOLINK = re.compile(
    r"@|(?<!\bOp)#\d|(?i:\b(GH|CVE)-\d|\bGHSA-|(?<!\d\.)(?<![^\W_])[0-9a-f]{7,}(?![^\W_])|www\.)|://|:[\w+-]+:"
)
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")  # An underscore inside a word is not markup.


@dataclass(frozen=True)
class Row:
    """One model in one mode on one device.

    `verdict` is a report's verdict, "error", NOT_RUN or UNCONFIRMED. `db` is the lowest SQNR of the outputs.
    `accuracy` holds the metric's name, the model's score and the reference's score. `costs` are by column.
    """

    model: str
    mode: str = ""
    device: str = ""
    verdict: str = "error"
    size: int | None = None
    db: float | None = None
    is_inconclusive: bool = False
    accuracy: tuple[str, float, float] | None = None
    cause: str = ""
    caveats: tuple[str, ...] = ()
    costs: dict[str, float] = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, str, str]:
        return self.model, self.mode, self.device

    @property
    def passed(self) -> bool:
        return self.verdict in ("pass", "expected failure")


def rows_of(report: dict[str, Any]) -> list[Row]:
    """Returns a row for each run in a validated `report.json`, or a single row if the model never ran."""
    common = Row(
        report["name"],
        report["mode"] or "default",
        verdict=report["verdict"],
        size=report.get("model_bytes"),
        caveats=tuple(report.get("caveats", ())),
    )
    return [_row_of_run(common, report, run) for run in report["runs"]] or [replace(common, cause=_cause(report, {}))]


def row_of_contract(report: dict[str, Any]) -> Row:
    """Returns the row for a validated `contract.json`."""
    row, checks = Row(report["name"], "contract", size=report["model_bytes"]), report["checks"]
    if not checks:
        return replace(row, cause="The contract was not checked. See its output.")
    values = {check["name"]: check["value"] for check in checks}
    return replace(
        row,
        verdict="pass" if report["passed"] else "fail",
        cause=" ".join(f"{check['name']}: {check['headline'].rstrip(':')}." for check in checks if not check["passed"]),
        costs={column: values[name] for column, name in _COST_CHECKS.items() if values.get(name) is not None},
    )


def rows_of_language_test(name: str, report: dict[str, Any]) -> list[Row]:
    """Returns a row for each recipe or file in a validated `llm.json`."""
    rows = []
    for model in report["models"]:
        row = Row(name, model["name"], "xnnpack", model["verdict"], model["bytes"] or None)
        if quality := model["quality"]:
            row = replace(
                row, accuracy=("perplexity", float(quality["perplexity"]), float(quality["source_perplexity"]))
            )
        if findings := model["findings"]:
            row = replace(row, cause=f"{findings[0]['kind']}: {_headline(findings[0])}.")
        rows.append(row)
    return rows


def _costs_of_run(run: dict[str, Any]) -> dict[str, float]:
    device, name = run.get("device") or {}, run["delegate"]
    costs = {_ARENA: device.get("arena_bytes"), _INSTRUCTIONS: device.get("instructions")}
    falls_back = DEVICES[name].falls_back if name in DEVICES else not device  # Otherwise it is a delegate library.
    if falls_back and run.get("total_ops"):
        costs[_ON_CPU] = run["total_ops"] - run.get("delegated_ops", 0)
    return {column: value for column, value in costs.items() if value is not None}


def _row_of_run(common: Row, report: dict[str, Any], run: dict[str, Any]) -> Row:
    outputs = run["outputs"]
    measured = (output for output in outputs if output["sqnr_db"] is not None and not output.get("unmeasured"))
    accuracy = next(filter(None, (output.get("accuracy") for output in outputs)), None)
    passed = not (report["findings"] or run["findings"]) and common.verdict != "unexpected pass"
    return replace(
        common,
        device="builtin kernels" if run["delegate"] == BUILTIN else run["delegate"],
        verdict="pass" if passed else common.verdict,
        db=min((float(output["sqnr_db"]) for output in measured), default=None),
        is_inconclusive=any(output.get("unmeasured") for output in outputs),
        accuracy=accuracy and (accuracy["metric"], float(accuracy["model"]), float(accuracy["reference"])),
        cause="" if passed else _cause(report, run),
        costs=_costs_of_run(run),
    )


def _cause(report: dict[str, Any], run: dict[str, Any]) -> str:
    """Returns the text of the Cause column for a run that is not a plain pass."""
    if report["verdict"] == "expected failure":
        return report["expected_failure"]["message"]
    if report["verdict"] == "unexpected pass":
        return "Its entry in expected_failures is stale."
    finding, diagnosis = [*run.get("findings", ()), *report["findings"]][0], run.get("diagnosis")
    headline = _headline(finding)
    if not diagnosis or diagnosis["cause"] == "unknown":
        return f"{finding['kind']}: {headline}."
    cause = diagnosis["cause"]
    if detail := diagnosis.get("quantization"):
        cause += f" ({detail})"
    if op := diagnosis["op"]:
        cause += f", at Op#{op['index']} {op['kernel']} ({op['layer']})" if op["index"] >= 0 else ", at an input"
    return f"{cause}: {headline}."


def _headline(finding: dict[str, str]) -> str:
    return finding["message"].partition("\n")[0].split("; ")[0].rstrip(".")


@dataclass(frozen=True)
class Overview:
    """The summary, ready to format. Each cell is its text and its change from the base run. `notes` go below."""

    headline: str
    headings: tuple[str, ...]
    rows: list[tuple[Row, list[tuple[str, str]]]]
    notes: Sequence[str]


def summarize(rows: Sequence[Row], earlier: Sequence[Row] | None, notes: Sequence[str] = ()) -> Overview:
    """Builds the summary's headline and cells. If the `earlier` rows of a base run are given, cells show changes."""
    base = {row.key: row for row in earlier or ()}
    columns = [column for column in _COST_CHECKS if any(column in row.costs for row in (*rows, *base.values()))]
    shown = [(row, _cells(row, base.pop(row.key, None), earlier is not None, columns)) for row in rows]
    missing = [Row(*key, verdict=_MISSING) for key in base]
    shown += [(row, _cells(row, base[row.key], True, columns)) for row in missing]
    # Failures stay first, and passes that changed come before the others, which a long table loses first.
    shown.sort(key=lambda entry: (entry[0].passed, entry[0].passed and not any(change for _, change in entry[1])))
    counts = Counter(row.verdict if row.verdict in _HEADLINE_WORDS else "fail" for row in rows)
    parts = [f"{counts[verdict]} {words}" for verdict, words in _HEADLINE_WORDS.items() if counts[verdict]]
    headline = f"{counted(len(rows), 'check')}: {', '.join(parts)}."
    if missing:
        headline += (
            f" {counted(len(missing), 'test')} from the base run {'is' if len(missing) == 1 else 'are'} missing."
        )
    return Overview(headline, (*_HEADINGS, *columns, "Cause"), shown, notes)


def as_markdown(summary: Overview) -> str:
    """Formats the summary as GitHub Markdown, with names escaped so that they create no markup or links.

    It fits in one comment, and says how many rows it left out at the end for that.
    """
    lines = [summary.headline, "", _table_line(summary.headings), _table_line(["---"] * len(summary.headings))]
    notes = [f"\n{_escaped(note)}" for note in summary.notes]
    room = _COMMENT_BYTES - len("\n".join([*lines, *notes, _left_out(summary.rows)]).encode()) - _LONGEST_CAUSE
    for position, (row, cells) in enumerate(summary.rows):
        texts = [_escaped(f"{text} ({change})" if change else text) for text, change in cells]
        if not row.passed:
            texts[_VERDICT] = f"**{texts[_VERDICT]}**"
        if (room := room - len(_table_line(texts).encode()) - 1) < 0:
            return "\n".join([*lines, _left_out(summary.rows[position:]), *notes])
        lines.append(_table_line(texts))
    return "\n".join([*lines, *notes])


def _table_line(texts: Sequence[str]) -> str:
    return f"| {' | '.join(texts)} |"


def _left_out(rows: Sequence[tuple[Row, Any]]) -> str:
    failing = sum(not row.passed for row, _ in rows)
    which = f"**{failing:,} of them did not pass.**" if failing else "They all passed."
    return f"\nLeft out to fit in a comment: {counted(len(rows), 'row')}. {which} `--format=html` shows every row."


def as_html(summary: Overview) -> str:
    """Formats the summary as a single HTML page."""
    rows = []
    for row, cells in summary.rows:
        selectors = {0: "code", _VERDICT: verdict_badge(row.verdict, row.passed or row.verdict == _MISSING)}
        rows.append(
            [
                tag("span", tag(selectors.get(column, "span"), text), tag("small", change) if change else None)
                for column, (text, change) in enumerate(cells)
            ]
        )
    notes = [tag("p.note", note) for note in summary.notes]
    if any(row.db is not None for row, _ in summary.rows):
        notes.append(tag("p.note", WHAT_DB_MEANS))
    header = tag("header", tag("h1", "Model tests"), tag("p.quiet", summary.headline))
    return document(
        summary.headline, tag("body.wide", header, tag("section", table("summary", summary.headings, rows), *notes))
    )


def _cells(row: Row, old: Row | None, has_base: bool, cost_columns: Sequence[str]) -> list[tuple[str, str]]:
    """Returns the text of each cell in a row, with its change from `old`, the same row in the base run."""
    verdict_change = ""
    if old is None and has_base:
        verdict_change = "new"
    elif old is not None and old.verdict != row.verdict:
        verdict_change = f"was {old.verdict}"
    old = old or row
    size = "" if row.size is None else _format_size(row.size)
    growth = f"{row.size / old.size - 1:+.1%}" if row.size and old.size and row.size != old.size else ""
    no_db = "inconclusive" if row.is_inconclusive else ""
    db = no_db if row.db is None else f"{row.db:.1f}"
    gain = row.db - old.db if row.db is not None and old.db is not None else 0
    caveats = (f"Caveat: {caveat.rstrip('.')}." for caveat in row.caveats)
    return [
        *((text, "") for text in row.key),
        (row.verdict, verdict_change),
        (size, growth),
        (db, f"{gain:+.1f}" if math.isfinite(gain) and round(gain, 1) else ""),
        _accuracy_cell(row, old),
        *(_cost_cell(column, row.costs.get(column), old.costs.get(column)) for column in cost_columns),
        (" ".join([textwrap.shorten(row.cause, _LONGEST_CAUSE, placeholder=" ..."), *caveats]).strip(), ""),
    ]


def _accuracy_cell(row: Row, old: Row) -> tuple[str, str]:
    if row.accuracy is None:
        return "", ""
    metric, model, reference = row.accuracy
    gain = model - old.accuracy[1] if old.accuracy and old.accuracy[0] == metric else 0
    change = f"{100 * gain:+.2f} points" if metric in FRACTION_METRICS else f"{gain:+.3g}"
    text = f"{metric} {format_metric(metric, model)}, reference {format_metric(metric, reference)}"
    return text, change if gain else ""


def _cost_cell(column: str, value: float | None, old: float | None) -> tuple[str, str]:
    if value is None:
        return "", "" if old is None else f"was {_cost_cell(column, old, None)[0]}"
    if column == _ON_CPU:
        return f"{value:,.0f}", f"{value - old:+,.0f}" if old is not None and old != value else ""
    text = {_INSTRUCTIONS: f"{value:,.0f}", _LATENCY: f"{value:.3g} ms"}.get(column) or _format_size(value)
    return text, f"{value / old - 1:+.1%}" if old and round(value / old - 1, 3) else ""


def _format_size(size: float) -> str:
    return f"{size / 1e6:,.2f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def _escaped(text: str) -> str:
    shortened = text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]} ..."
    return " ".join(map(_escaped_word, writable(shortened).split()))


def _escaped_word(word: str) -> str:
    if not _AUTOLINK.search(word):
        return _MARKUP.sub(lambda found: f"\\{found[0]}", word)
    fence = "`" * (1 + max(map(len, re.findall("`+", word)), default=0))
    code = word.replace("|", r"\|")  # A bar would end the cell, even inside a code span.
    return f"{fence} {code} {fence}" if "`" in word else f"`{code}`"
