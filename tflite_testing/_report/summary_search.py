"""Finds the reports under some folders, and keeps a pass only if it belongs to the run that is summarized."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import files_below
from tflite_testing._core.prose import counted
from tflite_testing._report.bazel_run import BazelRun, last_test_period, read_build_events
from tflite_testing._report.files import NO_VERDICT, REPORT_JSON
from tflite_testing._report.stored_reports import STORED_NAMES, read_reports
from tflite_testing._report.summary_rows import NOT_RUN, UNCONFIRMED, Row, rows_of

_OUTPUTS, _PACKED = "test.outputs", "outputs.zip"  # Bazel's, for what a test leaves.
_RAN = ("PASSED", "FLAKY", "FAILED", "TIMEOUT")
_USE_EVENTS = "give both `bazel test` and `summary` the flag --build_event_json_file=events.json."


@dataclass(frozen=True)
class _Found:
    """The rows of one file. `place` is its folder as shown, and `test` the folder of its Bazel test, if it has one."""

    path: Path
    place: Path
    rows: list[Row]
    test: Path | None = None


def current_rows(folders: Sequence[Path], events: Path | None) -> tuple[list[Row], list[str]]:
    """Returns the rows, with those that did not pass first, and notes on what they leave out."""
    if events is None:
        found, notes = _confirmed_by_time(_search(folders))
    else:
        run = read_build_events(events)
        # A build that fails may leave no folder.
        found, notes = _confirmed_by_events(_search(folders, may_be_empty=run.failure is not None), run)
        if not found:
            raise RequestError(
                f"No report under {folders[0]} is of a test in {events}. Name that run's bazel-testlogs."
            )
    return _sorted_rows(found), notes


def earlier_rows(folders: Sequence[Path]) -> list[Row]:
    """Returns the rows of a run to compare with, as its reports have them."""
    return _sorted_rows(_search(folders))


def _confirmed_by_time(found: list[_Found]) -> tuple[list[_Found], list[str]]:
    period_of, checked = functools.cache(last_test_period), []
    for item in found:
        if item.test:
            period = period_of(_logs_root(item))
            if period is None or not period[0] <= item.path.stat().st_mtime <= period[1]:
                item = replace(item, rows=[_unconfirmed(row) if row.passed else row for row in item.rows])
        checked.append(item)
    if any(row.verdict == UNCONFIRMED for item in checked for row in item.rows):
        return checked, [f"To confirm cached results, and to list the tests that did not build, {_USE_EVENTS}"]
    if any(item.test and row.passed for item in found for row in item.rows):
        return checked, [f"A test that did not build leaves no log. To list those too, {_USE_EVENTS}"]
    return checked, []


def _unconfirmed(row: Row) -> Row:
    return replace(row, verdict=UNCONFIRMED, cause="Its log may be left from an earlier run of Bazel.")


def _confirmed_by_events(found: list[_Found], run: BazelRun) -> tuple[list[_Found], list[str]]:
    kept, by_folder = [item for item in found if not item.test], dict[PurePosixPath, list[_Found]]()
    for item in found:
        if item.test:
            by_folder.setdefault(PurePosixPath(item.test.relative_to(_logs_root(item))), []).append(item)
    others = [Row("bazel test", cause=run.failure)] if run.failure else []
    for test in run.tests:
        own = [item for folder in test.folders for item in by_folder.pop(folder, ())]
        if test.status not in _RAN:
            others.append(Row(test.label, verdict=NOT_RUN, cause=f"Bazel says {test.status}."))
        elif test.status == "PASSED" or any(not row.passed for item in own for row in item.rows):
            kept += own
        else:
            others.append(Row(test.label, cause=f"Bazel says {test.status}. See its test.log."))
    kept += [_Found(Path(), Path(), others)] if others else []
    left_out = f"Left out: the logs of {counted(len(by_folder), 'test')} that this run of Bazel did not include."
    return kept, [left_out] if by_folder else []


def _logs_root(item: _Found) -> Path:
    """Returns the bazel-testlogs that holds a test's folder, or else the folder that the user named."""
    assert item.test is not None
    named = item.path.parents[len(item.place.parts)]
    roots = (folder for folder in item.test.parents if folder.name in ("testlogs", "bazel-testlogs"))
    return next(roots, min(named, item.test, key=lambda folder: len(folder.parts)))


def _sorted_rows(found: list[_Found]) -> list[Row]:
    """Rows that would look alike get their report's folder."""
    placed = [(item.place, row) for item in found for row in item.rows]
    counts = Counter(row.key for _, row in placed)
    rows = (row if counts[row.key] == 1 else replace(row, model=f"{row.model} ({place})") for place, row in placed)
    return sorted(rows, key=lambda row: (row.passed, row.verdict == UNCONFIRMED, row.key))


def _search(folders: Sequence[Path], may_be_empty: bool = False) -> list[_Found]:
    found: dict[Path, _Found] = {}
    for folder in folders:
        if not folder.is_dir() and not may_be_empty:
            raise RequestError(f"{folder} is no folder. Name one that holds reports, such as bazel-testlogs.")
        here = {item.path.resolve(): item for item in _in(folder.resolve())} if folder.is_dir() else {}
        if not here and not may_be_empty:
            raise RequestError(
                f"There is no {REPORT_JSON} under {folder}. Run the tests first, or give diff --report_dir."
            )
        found |= here
    return list(found.values())


def _in(folder: Path) -> Iterator[_Found]:
    files = [path for path in files_below(folder) if path.is_file()]
    reports = list(_reports_among(files, folder))
    failing = [item for item in reports if not all(row.passed for row in item.rows)]
    explained = {place for item in failing for place in ([item.test] if item.test else item.path.parents[:2])}
    failed = {path.parent for path in files if path.name == "test.xml" and _has_failed(path)} - explained
    yield from (item for item in reports if item.test not in failed)  # A test may fail after it has written a report.
    for test in sorted(failed):
        row = Row(_name_of(test, folder), cause=_last_words(log := test / "test.log"))
        yield _Found(test / "test.xml", test.relative_to(folder), [row], test if log.exists() else None)


def _reports_among(files: list[Path], folder: Path) -> Iterator[_Found]:
    for path in (path for path in files if path.name in STORED_NAMES or path.match(f"{_OUTPUTS}/{_PACKED}")):
        stored = read_reports(path)
        test = next((parent.parent for parent in path.parents if parent.name == _OUTPUTS), None)
        if NO_VERDICT in stored:
            row = Row(_name_of(test or path.parent, folder), cause=f"It gave no verdict. {stored[NO_VERDICT]['error']}")
            yield _Found(path, path.parent.relative_to(folder), [row], test)
        elif REPORT_JSON in stored and not path.with_name(NO_VERDICT).exists():
            yield _Found(path, path.parent.relative_to(folder), rows_of(stored[REPORT_JSON]), test)


def _name_of(place: Path, folder: Path) -> str:
    return str(place.relative_to(folder)) if folder in place.parents else place.name


def _has_failed(junit: Path) -> bool:
    try:
        return any(element.tag in ("error", "failure") for element in ElementTree.parse(junit).iter())
    except (ElementTree.ParseError, LookupError, ValueError):
        return True


def _last_words(log: Path) -> str:
    said = re.findall(r"^(?:error|FAIL)\b.*", log.read_text(errors="replace") if log.is_file() else "", re.MULTILINE)
    return f"It left no report. {said[-1] if said else 'See its test.log.'}"
