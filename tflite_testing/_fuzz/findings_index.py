"""Collects the bugs that a run of `fuzz` finds, writes them to a folder, and reads the user's list of known bugs."""

import contextlib
import fnmatch
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import write_text
from tflite_testing._core.prose import counted, first_few
from tflite_testing._fuzz.worker import BatchResult, FuzzRequest, GraphFailure
from tflite_testing._known_bugs.catalogue import KNOWN_BUGS
from tflite_testing._shrink.reproducer import (
    README,
    check_replaceable,
    interrupts_deferred,
    remove_reproducer,
    replace_reproducer,
)

INDEX = "findings.json"
# The key of each outcome in findings.json, and how the summary words it.
OUTCOMES = {
    "sound": "passed",
    "failed": "failed",
    "flex": "need Flex",
    "rejected": "rejected by {framework}",
    "ill_conditioned": "ill-conditioned",
    "refused": "unsupported by the device",
    "unconfirmed": "failed but did not reproduce",
}
_VERSION = 1
_MAX_GRAPH_NUMBERS = 10  # Listed for each bug.

_BULLET = re.compile(r"^(?:(?:[*+>\u2013\u2014-]|\(?\d+[.)])\s+|[\u00b7\u2022\u25e6\u25aa]\s*|\[[ xX]\]\s+)+")
_BOLD = re.compile(r"^\*\*([^*].*?)\*\*")
_LINE = re.compile(r"[`\"'\u2018\u201c]?([\w*-]+)/?[`\"'\u2019\u201d]?(?:[\s:#]+(.*))?")
# The shortest words in a bug's name, such as gpu and add, have three letters.
_WORD = re.compile(r"[^\W_]{3}")


class KnownNames:
    """The bugs that the user has accepted, read from the files given as --known_faults.

    Each line has a bug's name, in which `*` matches any text, and then an optional reason. A line may be an item of a
    Markdown list, so a `*` followed by a space is a bullet. A line that starts with `#` is a comment.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._reasons: dict[str, str] = {}
        for path in paths:
            for number, line in enumerate(map(str.strip, _lines(path)), 1):
                entry = _BOLD.sub(r"\1", _BULLET.sub("", line))
                if not entry or entry.startswith("#"):
                    continue
                if not (match := _LINE.fullmatch(entry)):
                    raise RequestError(
                        f"{path}, line {number}: {line[:80]!r} is not the name of a bug. Write one name on each line, "
                        "spelled like the bug's folder, with an optional reason after a colon."
                    )
                if "*" in match[1] and not _WORD.search(match[1]):
                    raise RequestError(
                        f"{path}, line {number}: the pattern {match[1]} would accept almost any bug. Write the bug's "
                        "name, or at least one word of it, as in gpu-mismatch-*."
                    )
                self._reasons[match[1].lower()] = match[2] or f"It is listed in {path.name}."

    def reason(self, name: str) -> str | None:
        """Returns the user's reason for accepting the named bug, or None if no line matches the name."""
        return next((why for pattern, why in self._reasons.items() if fnmatch.fnmatchcase(name, pattern)), None)

    def unseen(self, names: Iterable[str]) -> list[str]:
        """Returns the user's patterns that match none of these bug names."""
        return [pattern for pattern in self._reasons if not fnmatch.filter(names, pattern)]


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise RequestError(f"{path} is not UTF-8 text. Save the list of known bugs as UTF-8.") from None


@dataclass
class FoundBug:
    """One distinct bug, with the number of graphs that showed it and the first few of their `numbers`.

    `example` is its smallest failure. `known` gives the cause or the user's reason, and is None for a new bug.
    """

    example: GraphFailure
    known: str | None
    count: int = 0
    numbers: list[int] = field(default_factory=list)

    @property
    def title(self) -> str:
        known_bug, files = KNOWN_BUGS.get(self.example.name), self.example.files or {}
        return known_bug.title if known_bug else files[README].decode().splitlines()[0].removeprefix("# ")


class FindingsIndex:
    """The results of a run so far, and their output folder: findings.json, and a reproducer for each bug."""

    def __init__(self, request: FuzzRequest, folder: Path, known_names: KnownNames) -> None:
        """Removes an earlier run's reproducers from `folder`, but keeps any files that the user has added."""
        self._request, self.folder, self._known_names = request, folder, known_names
        self.framework = request.generator.title
        self.findings: dict[str, FoundBug] = {}
        self.counts: Counter[str] = Counter()
        self.kernels: set[str] = set()
        self._saved_counts: dict[str, int] = {}
        earlier = _earlier_bug_folders(folder)
        for name in earlier:
            check_replaceable(folder / name)
        for name in earlier:
            remove_reproducer(folder / name)
            with contextlib.suppress(OSError):
                (folder / name).rmdir()
        self._kept_folders = [name for name in earlier if (folder / name).exists()]
        self.save(is_finished=False)

    @property
    def checked(self) -> int:
        """The number of graphs that passed or failed. The other outcomes say nothing about correctness."""
        return self.counts["sound"] + self.counts["failed"]

    def smallest_op_counts(self) -> dict[str, int]:
        """Returns the number of ops in the smallest example of each bug, by the bug's name."""
        return {name: bug.example.op_count for name, bug in self.findings.items()}

    def unknown(self) -> list[FoundBug]:
        """Returns the bugs that are neither in the catalogue of known bugs nor in the user's list."""
        return [bug for bug in self.findings.values() if bug.known is None]

    def add(self, result: BatchResult) -> list[FoundBug]:
        """Adds a batch's result, and returns the bugs that no earlier batch showed. Batches must be added in order."""
        bugs_before = len(self.findings)
        self.counts += result.counts
        self.kernels |= result.kernels
        for failure in result.failures:
            if failure.files and failure.name not in self.findings:
                self.findings[failure.name] = FoundBug(failure, self._why_known(failure.name))
            if (bug := self.findings.get(failure.name)) is None:
                self.counts["unconfirmed"] += 1
                continue
            if failure.files and failure.op_count < bug.example.op_count:
                bug.example = failure
            self.counts["failed"] += 1
            bug.count += 1
            bug.numbers = [*bug.numbers, failure.number][:_MAX_GRAPH_NUMBERS]
        return list(self.findings.values())[bugs_before:]

    def save(self, is_finished: bool) -> None:
        """Writes findings.json, and the reproducer of each bug that has shown up again since the last save."""
        with interrupts_deferred():
            write_text(self.folder / INDEX, json.dumps(self._as_json(is_finished), indent=1) + "\n")
            for name, bug in self.findings.items():
                if self._saved_counts.get(name) != bug.count:
                    self._save_reproducer(self.folder / name, bug)
                    self._saved_counts[name] = bug.count

    def _why_known(self, name: str) -> str | None:
        return KNOWN_BUGS[name].cause if name in KNOWN_BUGS else self._known_names.reason(name)

    def _save_reproducer(self, folder: Path, bug: FoundBug) -> None:
        """Writes a bug's reproducer, with the bug's status and the graph's listing added to the README."""
        files = dict(bug.example.files or {})
        heading, _, rest = files[README].decode().partition("\n\n")
        paragraphs = [heading, *self._status_paragraphs(bug)]
        if "model.pb" in files:  # The README of a PyTorch module has its code already.
            paragraphs += ["The graph, in `tf.raw_ops`:", "\n".join(f"    {line}" for line in bug.example.listing)]
        files[README] = "\n\n".join([*paragraphs, "The failure:", rest]).encode()
        with contextlib.suppress(RequestError):  # The user has edited the reproducer during this run, so leave it.
            replace_reproducer(folder, files)

    def _status_paragraphs(self, bug: FoundBug) -> list[str]:
        name, numbers = bug.example.name, ", ".join(map(str, bug.numbers))
        if known_bug := KNOWN_BUGS.get(name):
            status = f"**Known bug: {known_bug.title}.** {known_bug.cause} Workaround: {known_bug.workaround}"
        else:
            status = f"**Known bug.** {bug.known}" if bug.known else f"**New bug**, named `{name}`."
        if bug.count > len(bug.numbers):
            numbers += " and more"
        return [status, f"With seed {self._request.seed}, {counted(bug.count, 'random graph')} showed it: {numbers}."]

    def _as_json(self, is_finished: bool) -> Mapping[str, Any]:
        bugs = [
            {
                "name": name,
                "title": bug.title,
                "known": bug.known is not None,
                "count": bug.count,
                "graphs": bug.numbers,
                "source": bug.example.listing,
                "ops": bug.example.ops,
                "message": bug.example.message,
            }
            for name, bug in self.findings.items()
        ]
        return {
            "version": _VERSION,
            "framework": self._request.generator.name,
            "seed": self._request.seed,
            "quantization": self._request.conversion.quantization,
            "devices": [device.name for device in self._request.devices],
            "finished": is_finished,
            "graphs": self.counts.total(),
            "outcomes": {name: self.counts[name] for name in OUTCOMES},
            "builtin_ops": sorted(self.kernels),
            "faults": bugs,
            "kept_folders": self._kept_folders,
        }


def _earlier_bug_folders(folder: Path) -> list[str]:
    """Returns the subfolders that an earlier run wrote. Raises RequestError if `folder` seems to be the user's own."""
    present = sorted(path.name for path in folder.glob("*") if path.is_dir())
    try:
        index = json.loads((folder / INDEX).read_bytes())
        if not {"version", "seed", "outcomes", "builtin_ops"} <= set(index):
            raise ValueError
        listed = {*(bug["name"] for bug in index["faults"]), *index.get("kept_folders", ())}
    except FileNotFoundError:
        listed = set()
    except (ValueError, KeyError, TypeError):
        raise RequestError(
            f"{folder / INDEX} was not written by an earlier run of fuzz. Give a new folder as --output_dir."
        ) from None
    if others := sorted(set(present) - listed):
        raise RequestError(
            f"--output_dir is {folder}, which contains folders of yours ({first_few(others, 3)}). Give a new folder."
        )
    return present
