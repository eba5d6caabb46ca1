"""Finds the reports under some folders, and makes a row of each run in them."""

import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from tflite_testing._base.accuracy import SHARE_METRICS
from tflite_testing._base.errors import RequestError
from tflite_testing._base.files import files_below
from tflite_testing._base.modes import BUILTIN
from tflite_testing._report.files import FORMAT, VERSION

_REPORT = "report.json"
_OUTPUTS, _PACKED = "test.outputs", "outputs.zip"  # Bazel's, for what a test leaves.
_DAMAGED = (ValueError, KeyError, TypeError, AttributeError, IndexError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Row:
    """`verdict` is a report's, or error for a test that left none. `accuracy` has the metric and both sides."""

    model: str
    mode: str = ""
    device: str = ""
    verdict: str = "error"
    size: int | None = None
    db: float | None = None
    is_unmeasured: bool = False
    accuracy: tuple[str, float, float] | None = None
    cause: str = ""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.model, self.mode, self.device

    @property
    def passed(self) -> bool:
        return self.verdict in ("pass", "expected failure")

    @property
    def is_a_share(self) -> bool:
        return self.accuracy is not None and self.accuracy[0] in SHARE_METRICS


def rows_under(folders: Iterable[Path]) -> list[Row]:
    """The red ones first. Rows that would look alike get their report's folder."""
    found: dict[Path, list[tuple[str, Row]]] = {}
    for folder in folders:
        if not folder.is_dir():
            raise RequestError(f"{folder} is no folder. Name one that holds reports, such as bazel-testlogs.")
        here = {
            path.resolve(): [(str(path.parent.relative_to(folder)), one) for one in rows] for path, rows in _in(folder)
        }
        if not here:
            raise RequestError(f"There is no {_REPORT} under {folder}. Run the tests first, or give diff --report_dir.")
        found |= here
    placed = [one for rows in found.values() for one in rows]
    counts = Counter(row.key for _, row in placed)
    rows = (row if counts[row.key] == 1 else replace(row, model=f"{row.model} ({place})") for place, row in placed)
    return sorted(rows, key=lambda row: (row.passed, row.key))


def _in(folder: Path) -> Iterator[tuple[Path, list[Row]]]:
    with_report, files = set(), [path for path in files_below(folder) if path.exists()]
    for path in (path for path in files if path.name == _REPORT or path.match(f"{_OUTPUTS}/{_PACKED}")):
        try:
            if rows := _rows_of(_read(path), path):
                with_report.add(path.parent.parent)
                yield path, rows
        except _DAMAGED as error:
            raise RequestError(f"{path} is damaged ({type(error).__name__}: {error}). Run its test again.") from None
    for path in files:
        if path.name == "test.xml" and path.parent not in with_report and _has_failed(path):
            yield path, [Row(str(path.parent.relative_to(folder)), cause=_last_words(path.with_name("test.log")))]


def _read(path: Path) -> Any:
    if path.name != _PACKED:
        return json.loads(path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(_REPORT)) if _REPORT in archive.namelist() else None


def _rows_of(report: Any, path: Path) -> list[Row]:
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        return []  # Another tool's file of that name.
    if report["version"] > VERSION:
        raise RequestError(f"{path} is from a later release of rules_tflite. Upgrade to read it.")
    whole = Row(report["name"], report["mode"] or "default", verdict=report["verdict"], size=report.get("model_bytes"))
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
    said = finding["message"].splitlines()[0].split("; ")[0].rstrip(".")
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


def _has_failed(junit: Path) -> bool:
    try:
        return any(one.tag in ("error", "failure") for one in ElementTree.parse(junit).iter())
    except ElementTree.ParseError:
        return True


def _last_words(log: Path) -> str:
    said = re.findall(r"^(?:error|FAIL)\b.*", log.read_text(errors="replace") if log.is_file() else "", re.MULTILINE)
    return f"It left no report. {said[-1] if said else 'See its test.log.'}"
