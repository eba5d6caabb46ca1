"""Finds the reports that `summary` shows, and counts a pass only if it belongs to the run that is summarized.

Bazel never removes the logs of earlier runs, so a report in bazel-testlogs may be stale. Bazel's build events say
which tests the last `bazel test` ran. Without them, a report's time is compared with the log of Bazel's server.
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
from tflite_testing._report.contract_report import CONTRACT_JSON
from tflite_testing._report.files import NO_VERDICT, REPORT_JSON
from tflite_testing._report.stored_reports import LLM_JSON, STORED_NAMES, read_reports
from tflite_testing._report.summary import NOT_RUN, UNCONFIRMED, Row, row_of_contract, rows_of, rows_of_language_test

_TESTING_COMMANDS = ("test", "coverage")
_BUILT = ("SUCCESS", "TESTS_FAILED")  # The exit codes of a command that built everything.
_RAN = ("PASSED", "FLAKY", "FAILED", "TIMEOUT")  # The statuses of a test that ran.
_OUTPUTS, _PACKED = "test.outputs", "outputs.zip"  # Where Bazel keeps the files that a test writes.
_USE_EVENTS = "pass --build_event_json_file=events.json to both `bazel test` and `summary`."
_LOGGED_COMMAND = re.compile(rb"^(\d{6} [\d:.]{12}):I \d+ \[[\w.]+\.executeCommand\] \[([\w-]+)", re.MULTILINE)


@dataclass(frozen=True)
class BazelTest:
    """A test target, with Bazel's status (such as PASSED) and its log folders relative to bazel-testlogs."""

    label: str
    status: str
    folders: tuple[PurePosixPath, ...]


@dataclass(frozen=True)
class BazelRun:
    """One `bazel test` command. `failure` is set if it failed for a reason other than a failing test."""

    tests: list[BazelTest]
    failure: str | None


def read_build_events(path: Path) -> BazelRun:
    """Reads which tests ran, and their statuses, from the file that `bazel test --build_event_json_file` wrote."""
    advice = (
        f"Write it with `bazel test --build_event_json_file={path.name}`, and do not pass that flag to other commands."
    )
    try:
        *lines, _ = path.read_bytes().split(b"\n")  # A command that is killed may leave half a line.
        events = [json.loads(line) for line in lines if line.strip()]
        command = events[0]["started"]["command"]
        if command not in _TESTING_COMMANDS:
            raise RequestError(f"{path} holds the events of `bazel {command}`, not of a test run. {advice}")
        return _run_from_events(events)
    except FileNotFoundError:
        raise RequestError(f"{path} does not exist, so it is unknown which tests ran. {advice}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise RequestError(f"{path} is not a file of Bazel's build events, or is damaged. {advice}") from None


def last_test_period(logs: Path) -> tuple[float, float] | None:
    """Returns the start times of the last `bazel test` and of the command after it, from the log of Bazel's server.

    `logs` is a folder in the server's output base. Returns None if the log has no test command, as after a restart.
    """
    base = next((folder.parent for folder in logs.resolve().parents if folder.name == "execroot"), None)
    if base is None or not (base / "java.log").is_symlink():
        return None
    pid_suffix = (base / "java.log").resolve().suffix  # All log files of one server end in its process id.
    commands = sorted(
        (datetime.strptime(time.decode(), "%y%m%d %H:%M:%S.%f").replace(tzinfo=timezone.utc).timestamp(), name.decode())
        for log in base.glob(f"java.log.*{pid_suffix}")
        for time, name in _LOGGED_COMMAND.findall(log.read_bytes())
    )
    pairs = itertools.pairwise([*commands, (math.inf, "")])
    return max(((start, end) for (start, name), (end, _) in pairs if name in _TESTING_COMMANDS), default=None)


def _run_from_events(events: list[Any]) -> BazelRun:
    ending = next((event["finished"]["exitCode"]["name"] for event in events if "finished" in event), "INTERRUPTED")
    summaries: dict[str, Any] = {}
    for event in events:
        if "testSummary" in event["id"]:
            label, summary = event["id"]["testSummary"]["label"], event.get("testSummary", {})
            # A test passes only if it passes in each of its configurations.
            if label not in summaries or summaries[label].get("overallStatus") == "PASSED":
                summaries[label] = summary
    if ending not in _BUILT:  # If everything was built, a test without a result was filtered out, as by a tag.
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
    reasons = (event["aborted"].get("description") for event in events if "aborted" in event)
    reason = next(filter(None, reasons), "See its output.")
    failure = f"Bazel ended with {ending}, so tests may be missing here. {reason}"
    return BazelRun(tests, None if ending in _BUILT else failure)


def _log_folders(label: str, summary: dict[str, Any]) -> tuple[PurePosixPath, ...]:
    """Returns a test's folders in bazel-testlogs: one for each shard and each repeated run."""
    repository, _, target = label.lstrip("@").partition("//")
    folder = PurePosixPath(f"external/{repository}" if repository else "", target.replace(":", "/").lstrip("/"))
    counts = {"shard": summary.get("shardCount", 1), "run": summary.get("runCount", 1)}
    parts = [[f"{word}_{n + 1}_of_{count}" for n in range(count)] for word, count in counts.items() if count > 1]
    return tuple(folder / "_".join(names) for names in itertools.product(*parts))


@dataclass(frozen=True)
class _Found:
    """The rows from one file. `place` is its folder as it is shown, and `test` is its Bazel test's folder, if any."""

    path: Path
    place: Path
    rows: list[Row]
    test: Path | None = None


def current_rows(folders: Sequence[Path], events: Path | None) -> tuple[list[Row], list[str]]:
    """Returns the summary's rows for the reports under the folders, failures first, and notes on what is left out.

    `events` is the file that `bazel test --build_event_json_file` wrote, if the user gave it.
    """
    if events is None:
        found, notes = _confirmed_by_time(_search(folders))
    else:
        run = read_build_events(events)
        # A build that fails may leave no folder.
        found, notes = _confirmed_by_events(_search(folders, may_be_empty=run.failure is not None), run)
        if not found:
            raise RequestError(
                f"No report under {folders[0]} belongs to a test in {events}. Give that run's bazel-testlogs folder."
            )
    return _sorted_rows(found), notes


def earlier_rows(folders: Sequence[Path]) -> list[Row]:
    """Returns the rows of the base run (--against), without checking whether its reports are stale."""
    return _sorted_rows(_search(folders))


def _confirmed_by_time(found: list[_Found]) -> tuple[list[_Found], list[str]]:
    """Marks each Bazel pass as unconfirmed unless the last `bazel test` wrote its report. Also returns notes."""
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
        return checked, [f"A test that did not build leaves no log. To list such tests too, {_USE_EVENTS}"]
    return checked, []


def _unconfirmed(row: Row) -> Row:
    return replace(row, verdict=UNCONFIRMED, cause="The report may be left over from an earlier Bazel run.")


def _confirmed_by_events(found: list[_Found], run: BazelRun) -> tuple[list[_Found], list[str]]:
    """Keeps the reports that agree with the Bazel run, and adds a row for each other problem. Also returns notes."""
    kept = [item for item in found if not item.test]
    by_folder: dict[PurePosixPath, list[_Found]] = {}
    for item in found:
        if item.test:
            by_folder.setdefault(PurePosixPath(item.test.relative_to(_logs_root(item))), []).append(item)
    others = [Row("bazel test", cause=run.failure)] if run.failure else []
    for test in run.tests:
        own = [item for folder in test.folders for item in by_folder.pop(folder, ())]
        if test.status not in _RAN:
            others.append(Row(test.label, verdict=NOT_RUN, cause=f"Bazel reports {test.status}."))
        elif test.status == "PASSED" or any(not row.passed for item in own for row in item.rows):
            kept += own
        else:
            others.append(Row(test.label, cause=f"Bazel reports {test.status}. See its test.log."))
    if others:
        kept.append(_Found(Path(), Path(), others))
    left_out = f"Skipped the logs of {counted(len(by_folder), 'test')} that this Bazel run did not include."
    return kept, [left_out] if by_folder else []


def _logs_root(item: _Found) -> Path:
    """Returns the bazel-testlogs folder that holds a test's folder, or else the folder that the user named."""
    assert item.test is not None
    named = item.path.parents[len(item.place.parts)]
    roots = (folder for folder in item.test.parents if folder.name in ("testlogs", "bazel-testlogs"))
    return next(roots, min(named, item.test, key=lambda folder: len(folder.parts)))


def _sorted_rows(found: list[_Found]) -> list[Row]:
    """Returns all rows, failures first. Rows with the same model, mode and device also get their report's folder."""
    placed = [(item.place, row) for item in found for row in item.rows]
    counts = Counter(row.key for _, row in placed)
    rows = (row if counts[row.key] == 1 else replace(row, model=f"{row.model} ({place})") for place, row in placed)
    return sorted(rows, key=lambda row: (row.passed, row.verdict == UNCONFIRMED, row.key))


def _search(folders: Sequence[Path], may_be_empty: bool = False) -> list[_Found]:
    found: dict[Path, _Found] = {}
    for folder in folders:
        if not folder.is_dir() and not may_be_empty:
            raise RequestError(f"{folder} is not a folder. Give a folder that holds reports, such as bazel-testlogs.")
        here = {item.path.resolve(): item for item in _search_folder(folder.resolve())} if folder.is_dir() else {}
        if not here and not may_be_empty:
            raise RequestError(
                f"There is no {REPORT_JSON} under {folder}. Run the tests first, or run `diff` with --report_dir."
            )
        found |= here
    return list(found.values())


def _search_folder(folder: Path) -> Iterator[_Found]:
    """Yields the reports under a folder, and an error row for each failed Bazel test that has no failing report."""
    files = [path for path in files_below(folder) if path.is_file()]
    reports = list(_reports_among(files, folder))
    failing = [item for item in reports if not all(row.passed for row in item.rows)]
    explained = {place for item in failing for place in ([item.test] if item.test else item.path.parents[:2])}
    failed = {path.parent for path in files if path.name == "test.xml" and _has_failed(path)} - explained
    yield from (item for item in reports if item.test not in failed)  # A test may fail after it has written a report.
    for test in sorted(failed):
        row = Row(_name_of(test, folder), cause=_cause_from_log(log := test / "test.log"))
        yield _Found(test / "test.xml", test.relative_to(folder), [row], test if log.exists() else None)


def _reports_among(files: list[Path], folder: Path) -> Iterator[_Found]:
    for path in (path for path in files if path.name in STORED_NAMES or path.match(f"{_OUTPUTS}/{_PACKED}")):
        stored = read_reports(path)
        test = next((parent.parent for parent in path.parents if parent.name == _OUTPUTS), None)
        if NO_VERDICT in stored:
            row = Row(_name_of(test or path.parent, folder), cause=f"No verdict. {stored[NO_VERDICT]['error']}")
            yield _Found(path, path.parent.relative_to(folder), [row], test)
        elif REPORT_JSON in stored and not path.with_name(NO_VERDICT).exists():
            yield _Found(path, path.parent.relative_to(folder), rows_of(stored[REPORT_JSON]), test)
        if CONTRACT_JSON in stored:
            row = row_of_contract(stored[CONTRACT_JSON])
            if test and row.verdict == "error":
                row = replace(row, cause=_cause_from_log(test / "test.log"))
            yield _Found(path, path.parent.relative_to(folder), [row], test)
        if LLM_JSON in stored:
            rows = rows_of_language_test(_name_of(test or path.parent, folder), stored[LLM_JSON])
            yield _Found(path, path.parent.relative_to(folder), rows, test)


def _name_of(place: Path, folder: Path) -> str:
    return str(place.relative_to(folder)) if folder in place.parents else place.name


def _has_failed(junit: Path) -> bool:
    try:
        return any(element.tag in ("error", "failure") for element in ElementTree.parse(junit).iter())
    except (ElementTree.ParseError, LookupError, ValueError):
        return True


def _cause_from_log(log: Path) -> str:
    text = log.read_text(errors="replace") if log.is_file() else ""
    errors = re.findall(r"^(?:error|FAIL)\b.*", text, re.MULTILINE)
    return f"The test wrote no report. {errors[-1] if errors else 'See its test.log.'}"
