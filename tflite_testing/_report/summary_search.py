"""Finds the reports under some folders, and keeps a pass only if it belongs to the run that is summarized.

What the last `bazel test` did. Its folder of logs cannot say, since Bazel never removes the logs of earlier runs.
"""

import functools
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import files_below
from tflite_testing._core.prose import counted
from tflite_testing._report.files import NO_VERDICT, REPORT_JSON
from tflite_testing._report.stored_reports import STORED_NAMES, read_reports
from tflite_testing._report.summary import NOT_RUN, UNCONFIRMED, Row, rows_of

_TESTING_COMMANDS = ("test", "coverage")
_BUILT = ("SUCCESS", "TESTS_FAILED")
_LOGGED_COMMAND = re.compile(rb"^(\d{6} [\d:.]{12}):I \d+ \[[\w.]+\.executeCommand\] \[([\w-]+)", re.MULTILINE)


@dataclass(frozen=True)
class BazelTest:
    """`status` is Bazel's, such as PASSED or FAILED_TO_BUILD. `folders` are relative to bazel-testlogs."""

    label: str
    status: str
    folders: tuple[PurePosixPath, ...]


@dataclass(frozen=True)
class BazelRun:
    """`failure` says how the command failed, if it did in another way than by a failing test."""

    tests: list[BazelTest]
    failure: str | None


def read_build_events(path: Path) -> BazelRun:
    """Reads the file that `bazel test --build_event_json_file` wrote."""
    advice = f"Write it with `bazel test --build_event_json_file={path.name}`, and give no other command that flag."
    try:
        *lines, _ = path.read_bytes().split(b"\n")  # A command that is killed may leave half a line.
        events = [json.loads(line) for line in lines if line.strip()]
        command = events[0]["started"]["command"]
        if command not in _TESTING_COMMANDS:
            raise RequestError(f"{path} has the events of `bazel {command}`. {advice}")
        return _run_of(events)
    except FileNotFoundError:
        raise RequestError(f"There is no {path}, so no test is known to have run. {advice}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise RequestError(f"{path} is not a file of Bazel's build events, or is damaged. {advice}") from None


def last_test_period(logs: Path) -> tuple[float, float] | None:
    """Returns when the last `bazel test` began and when the next command did, if the log of Bazel's server says.

    `logs` is a folder in that server's output base. A server that was started since has no such entry.
    """
    base = next((folder.parent for folder in logs.resolve().parents if folder.name == "execroot"), None)
    if base is None or not (base / "java.log").is_symlink():
        return None
    process = (base / "java.log").resolve().suffix  # A server's log continues in new files that end in its process id.
    commands = sorted(
        (datetime.strptime(time.decode(), "%y%m%d %H:%M:%S.%f").replace(tzinfo=timezone.utc).timestamp(), name.decode())
        for log in base.glob(f"java.log.*{process}")
        for time, name in _LOGGED_COMMAND.findall(log.read_bytes())
    )
    pairs = itertools.pairwise([*commands, (math.inf, "")])
    return max(((start, end) for (start, name), (end, _) in pairs if name in _TESTING_COMMANDS), default=None)


def _run_of(events: list[Any]) -> BazelRun:
    ending = next((event["finished"]["exitCode"]["name"] for event in events if "finished" in event), "INTERRUPTED")
    summaries: dict[str, Any] = {}
    for event in events:
        if "testSummary" in event["id"]:
            label, summary = event["id"]["testSummary"]["label"], event.get("testSummary", {})
            if label not in summaries or summaries[label].get("overallStatus") == "PASSED":  # Of its configurations.
                summaries[label] = summary
    if ending not in _BUILT:  # Else a test without a result was left out on purpose, as by a tag.
        unbuilt = {
            event["id"]["targetCompleted"]["label"]
            for event in events
            if "completed" in event and not event["completed"].get("success")
        }
        for event in events:
            if "testSize" in event.get("configured", ()):
                label = event["id"]["targetConfigured"]["label"]
                summaries.setdefault(label, {"overallStatus": "FAILED_TO_BUILD"} if label in unbuilt else {})
    tests = [
        BazelTest(label, str(summary.get("overallStatus", "NO_STATUS")), _log_folders(label, summary))
        for label, summary in summaries.items()
    ]
    said = (event["aborted"].get("description") for event in events if "aborted" in event)
    failure = f"Bazel ended with {ending}, so tests may be missing here. {next(filter(None, said), 'See its output.')}"
    return BazelRun(tests, None if ending in _BUILT else failure)


def _log_folders(label: str, summary: dict[str, Any]) -> tuple[PurePosixPath, ...]:
    repository, _, target = label.lstrip("@").partition("//")
    folder = PurePosixPath(f"external/{repository}" if repository else "", target.replace(":", "/").lstrip("/"))
    counts = {"shard": summary.get("shardCount", 1), "run": summary.get("runCount", 1)}
    parts = [[f"{word}_{n + 1}_of_{count}" for n in range(count)] for word, count in counts.items() if count > 1]
    return tuple(folder / "_".join(names) for names in itertools.product(*parts))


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
