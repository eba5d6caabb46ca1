"""What the last `bazel test` did. Its folder of logs cannot say, since Bazel never removes the logs of earlier runs."""

import itertools
import json
import math
import re
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path, PurePosixPath
from typing import Any

from tflite_testing._core.errors import RequestError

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
