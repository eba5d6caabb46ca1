"""Many model tests as one table, in Markdown or HTML.

The rows of the summary: one for each run in a report.
"""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tflite_testing._core.prose import counted, writable
from tflite_testing._core.results import SHARE_METRICS
from tflite_testing._options.conversion import BUILTIN
from tflite_testing._report.html import table, tag
from tflite_testing._report.html_page import WHAT_DB_MEANS, document

NOT_RUN, UNCONFIRMED = "not run", "unconfirmed"


@dataclass(frozen=True)
class Row:
    """`verdict` is a report's, error, NOT_RUN or UNCONFIRMED. `accuracy` has the metric and both sides."""

    model: str
    mode: str = ""
    device: str = ""
    verdict: str = "error"
    size: int | None = None
    db: float | None = None
    is_unmeasured: bool = False
    accuracy: tuple[str, float, float] | None = None
    cause: str = ""
    caveats: tuple[str, ...] = ()

    @property
    def key(self) -> tuple[str, str, str]:
        return self.model, self.mode, self.device

    @property
    def passed(self) -> bool:
        return self.verdict in ("pass", "expected failure")

    @property
    def is_a_share(self) -> bool:
        return self.accuracy is not None and self.accuracy[0] in SHARE_METRICS


def rows_of(report: dict[str, Any]) -> list[Row]:
    """Returns the rows of a report that `read_reports` has checked."""
    whole = Row(
        report["name"],
        report["mode"] or "default",
        verdict=report["verdict"],
        size=report.get("model_bytes"),
        caveats=tuple(report.get("caveats", ())),
    )
    return [_of_run(whole, report, run) for run in report["runs"]] or [replace(whole, cause=_cause(report, {}))]


def _of_run(whole: Row, report: dict[str, Any], run: dict[str, Any]) -> Row:
    outputs = run["outputs"]
    figures = (float(one["sqnr_db"]) for one in outputs if one["sqnr_db"] is not None and not one.get("unmeasured"))
    accuracy = next(filter(None, (one.get("accuracy") for one in outputs)), None)
    is_sound = not (report["findings"] or run["findings"]) and whole.verdict != "unexpected pass"
    return replace(
        whole,
        device="builtin kernels" if run["delegate"] == BUILTIN else run["delegate"],
        verdict="pass" if is_sound else whole.verdict,
        db=min(figures, default=None),
        is_unmeasured=any(one.get("unmeasured") for one in outputs),
        accuracy=accuracy and (accuracy["metric"], float(accuracy["model"]), float(accuracy["reference"])),
        cause="" if is_sound else _cause(report, run),
    )


def _cause(report: dict[str, Any], run: dict[str, Any]) -> str:
    if report["verdict"] == "expected failure":
        return report["expected_failure"]["message"]
    if report["verdict"] == "unexpected pass":
        return "Its entry in expected_failures is stale."
    finding, diagnosis = [*run.get("findings", ()), *report["findings"]][0], run.get("diagnosis")
    said = finding["message"].partition("\n")[0].split("; ")[0].rstrip(".")
    if not diagnosis or diagnosis["cause"] == "unknown":
        return f"{finding['kind']}: {said}."
    op, how = diagnosis["op"], diagnosis.get("quantization")
    where = (
        ""
        if not op
        else f", at Op#{op['index']} {op['kernel']} ({op['layer']})"
        if op["index"] >= 0
        else ", at an input"
    )
    return f"{diagnosis['cause']}{f' ({how})' if how else ''}{where}: {said}."


_HEADINGS = ("Model", "Mode", "Device", "Verdict", "Size", "dB", "Accuracy", "Cause")
_VERDICT = _HEADINGS.index("Verdict")
_LONGEST_CAUSE = 300
_GONE = "gone"
_COUNTED = {
    "fail": "failed",
    NOT_RUN: "did not run",
    UNCONFIRMED: "unconfirmed",
    "pass": "passed",
    "expected failure": "failed as expected",
}
# GitHub makes a link or a picture of these even after a backslash, but not in code: mentions and addresses, issues,
# advisories, commits, URLs and emoji. The label of an op, Op#3, is none.
_AUTOLINK = re.compile(
    r"@|(?<!\bOp)#\d|(?i:\b(GH|CVE)-\d|\bGHSA-|(?<!\d\.)(?<![^\W_])[0-9a-f]{7,}(?![^\W_])|www\.)|://|:[\w+-]+:"
)
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")  # An underscore within a word is none.


@dataclass(frozen=True)
class Overview:
    """Each cell has its text, and its change from the other run. `notes` stand below the table."""

    headline: str
    rows: list[tuple[Row, list[tuple[str, str]]]]
    notes: Sequence[str]


def summarize(rows: Sequence[Row], earlier: Sequence[Row] | None, notes: Sequence[str] = ()) -> Overview:
    before = {row.key: row for row in earlier or ()}
    shown = [(row, _cells(row, before.pop(row.key, None), earlier is not None)) for row in rows]
    gone = [replace(Row(*key), verdict=_GONE) for key in before]
    shown += [(row, _cells(row, before[row.key], True)) for row in gone]
    counts = Counter(row.verdict if row.verdict in _COUNTED else "fail" for row in rows)
    parts = [f"{counts[verdict]} {words}" for verdict, words in _COUNTED.items() if counts[verdict]]
    lost = f" {len(gone)} of the other run's did not run." * bool(gone)
    return Overview(f"{counted(len(rows), 'check')}: {', '.join(parts)}.{lost}", shown, notes)


def as_markdown(summary: Overview) -> str:
    lines = [_HEADINGS, ("---",) * len(_HEADINGS)]
    for row, cells in summary.rows:
        texts = [_escaped(f"{text} ({change})" if change else text) for text, change in cells]
        texts[_VERDICT] = texts[_VERDICT] if row.passed else f"**{texts[_VERDICT]}**"
        lines.append(tuple(texts))
    notes = (f"\n{_escaped(note)}" for note in summary.notes)
    return "\n".join([summary.headline, "", *(f"| {' | '.join(line)} |" for line in lines), *notes])


def as_html(summary: Overview) -> str:
    rows = []
    for row, cells in summary.rows:
        tone = "good" if row.verdict == "pass" else "neutral" if row.passed or row.verdict == _GONE else "bad"
        kinds = {0: "code", _VERDICT: f"span.badge.{tone}"}
        rows.append(
            [
                tag("span", tag(kinds.get(place, "span"), text), tag("small", change) if change else None)
                for place, (text, change) in enumerate(cells)
            ]
        )
    notes = [tag("p.note", note) for note in summary.notes]
    if any(row.db is not None for row, _ in summary.rows):
        notes.append(tag("p.note", WHAT_DB_MEANS))
    header = tag("header", tag("h1", "Model tests"), tag("p.quiet", summary.headline))
    return document(
        summary.headline, tag("body.wide", header, tag("section", table("summary", _HEADINGS, rows), *notes))
    )


def _cells(row: Row, old: Row | None, compares: bool) -> list[tuple[str, str]]:
    was = "new" * compares if old is None else f"was {old.verdict}" * (old.verdict != row.verdict)
    old = old or row
    size = "" if row.size is None else _bytes(row.size)
    growth = f"{row.size / old.size - 1:+.1%}" if row.size and old.size and row.size != old.size else ""
    db = "unmeasured" * row.is_unmeasured if row.db is None else f"{row.db:.1f}"
    gain = row.db - old.db if row.db is not None and old.db is not None else 0
    caveats = (f"Caveat: {caveat.rstrip('.')}." for caveat in row.caveats)
    return [
        *((text, "") for text in row.key),
        (row.verdict, was),
        (size, growth),
        (db, f"{gain:+.1f}" if math.isfinite(gain) and round(gain, 1) else ""),
        _accuracy(row, old),
        (" ".join([textwrap.shorten(row.cause, _LONGEST_CAUSE, placeholder=" ..."), *caveats]).strip(), ""),
    ]


def _accuracy(row: Row, old: Row) -> tuple[str, str]:
    if row.accuracy is None:
        return "", ""
    metric, model, reference = row.accuracy
    gain = model - old.accuracy[1] if old.accuracy and old.accuracy[0] == metric else 0
    form, change = (".2%", f"{100 * gain:+.2f} points") if row.is_a_share else (".4g", f"{gain:+.3g}")
    return f"{metric} {model:{form}}, reference {reference:{form}}", change if gain else ""


def _bytes(size: int) -> str:
    return f"{size / 1e6:,.2f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def _escaped(text: str) -> str:
    return " ".join(map(_escaped_word, writable(text).split()))


def _escaped_word(word: str) -> str:
    if not _AUTOLINK.search(word):
        return _MARKUP.sub(lambda found: f"\\{found[0]}", word)
    fence = "`" * (1 + max(map(len, re.findall("`+", word)), default=0))
    code = word.replace("|", r"\|")  # It would end the cell, even in code.
    return f"{fence} {code} {fence}" if "`" in word else f"`{code}`"
