"""What a run of random graphs has found so far, and its folder of reproducers. Batches are added in their order.

The faults that a user knows of already: a text file with a name on each line, and a reason after it.
"""

import contextlib
import fnmatch
import json
import re
import signal
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import write_text
from tflite_testing._core.prose import counted, first_few
from tflite_testing._fuzz.worker import Examined, FuzzRequest, GraphFailure
from tflite_testing._known_bugs.catalogue import KNOWN_BUGS
from tflite_testing._shrink.reproducer import check_replaceable, remove_reproducer, replace_reproducer
from tflite_testing._workers.child import INTERRUPTS

_BULLET = re.compile(r"^(?:(?:[*+>\u2013\u2014-]|\(?\d+[.)])\s+|[\u00b7\u2022\u25e6\u25aa]\s*|\[[ xX]\]\s+)+")
_BOLD = re.compile(r"^\*\*([^*].*?)\*\*")
_LINE = re.compile(r"[`\"'\u2018\u201c]?([\w*-]+)/?[`\"'\u2019\u201d]?(?:[\s:#]+(.*))?")
# The shortest words in a name, such as gpu and add, have three letters.
_WORD = re.compile(r"[^\W_]{3}")


class KnownNames:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._reasons: dict[str, str] = {}
        for path in paths:
            for number, line in enumerate(map(str.strip, _lines(path)), 1):
                entry = _BOLD.sub(r"\1", _BULLET.sub("", line))
                if not entry or entry.startswith("#"):
                    continue
                if not (match := _LINE.fullmatch(entry)):
                    raise RequestError(
                        f"{path}, line {number}: {line[:80]!r} is no fault's name. Write one name on each line, as its "
                        "folder has it, and any reason after a colon."
                    )
                if "*" in match[1] and not _WORD.search(match[1]):
                    raise RequestError(
                        f"{path}, line {number}: the pattern {match[1]} would accept almost any bug. Write the bug's "
                        "name, or at least one word of it, as in gpu-mismatch-*."
                    )
                self._reasons[match[1].lower()] = match[2] or f"It is listed in {path.name}."

    def reason(self, name: str) -> str | None:
        return next((why for pattern, why in self._reasons.items() if fnmatch.fnmatchcase(name, pattern)), None)

    def unseen(self, names: Iterable[str]) -> list[str]:
        """The lines that stand for none of these."""
        return [pattern for pattern in self._reasons if not fnmatch.filter(names, pattern)]


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise RequestError(f"{path} is not UTF-8 text. Save the known faults in that encoding.") from None


INDEX = "findings.json"
OUTCOMES = {
    "sound": "sound",
    "failed": "failed",
    "flex": "need Flex",
    "rejected": "rejected by TensorFlow",
    "ill_conditioned": "ill-conditioned",
    "refused": "refused by the device",
    "unconfirmed": "did not fail again",
}
_VERSION = 1
_MOST_NUMBERS = 10


@dataclass
class FoundFault:
    """`example` is its smallest failure, and `known` says why it is known."""

    example: GraphFailure
    known: str | None
    count: int = 0
    numbers: list[int] = field(default_factory=list)

    @property
    def title(self) -> str:
        fault, files = KNOWN_BUGS.get(self.example.name), self.example.files or {}
        return fault.title if fault else files["README.md"].decode().splitlines()[0].removeprefix("# ")


class FindingsIndex:
    def __init__(self, request: FuzzRequest, folder: Path, known_names: KnownNames) -> None:
        """Removes an earlier run's findings, but not the files that the user has put among them."""
        self._request, self.folder, self._known_names = request, folder, known_names
        self.findings: dict[str, FoundFault] = {}
        self.counts: Counter[str] = Counter()
        self.kernels: set[str] = set()
        self._saved: dict[str, int] = {}
        earlier = _earlier_faults(folder)
        for name in earlier:
            check_replaceable(folder / name)
        for name in earlier:
            remove_reproducer(folder / name)
            with contextlib.suppress(OSError):
                (folder / name).rmdir()
        self._kept = [name for name in earlier if (folder / name).exists()]
        self.save(is_finished=False)

    @property
    def checked(self) -> int:
        """The graphs that say something."""
        return self.counts["sound"] + self.counts["failed"]

    def smallest(self) -> dict[str, int]:
        return {name: finding.example.op_count for name, finding in self.findings.items()}

    def unknown(self) -> list[FoundFault]:
        return [finding for finding in self.findings.values() if finding.known is None]

    def add(self, examined: Examined) -> list[FoundFault]:
        """Gives those that are new."""
        before = len(self.findings)
        self.counts += examined.counts
        self.kernels |= examined.kernels
        for failure in examined.failures:
            if failure.files and failure.name not in self.findings:
                self.findings[failure.name] = FoundFault(failure, self._why_known(failure.name))
            if (finding := self.findings.get(failure.name)) is None:
                self.counts["unconfirmed"] += 1
                continue
            if failure.files and failure.op_count < finding.example.op_count:
                finding.example = failure
            self.counts["failed"] += 1
            finding.count, finding.numbers = finding.count + 1, [*finding.numbers, failure.number][:_MOST_NUMBERS]
        return list(self.findings.values())[before:]

    def save(self, is_finished: bool) -> None:
        """An interrupt waits until the files belong together."""
        signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)
        try:
            write_text(self.folder / INDEX, json.dumps(self._index(is_finished), indent=1) + "\n")
            for name, finding in self.findings.items():
                if self._saved.get(name) != finding.count:
                    self._save_finding(self.folder / name, finding)
                    self._saved[name] = finding.count
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, INTERRUPTS)

    def _why_known(self, name: str) -> str | None:
        return KNOWN_BUGS[name].cause if name in KNOWN_BUGS else self._known_names.reason(name)

    def _save_finding(self, folder: Path, finding: FoundFault) -> None:
        files = dict(finding.example.files or {})
        heading, _, rest = files["README.md"].decode().partition("\n\n")
        graph = "\n".join(["The graph, in `tf.raw_ops`:\n", *(f"    {line}" for line in finding.example.listing)])
        files["README.md"] = "\n\n".join([heading, *self._paragraphs(finding), graph, "It shows as:", rest]).encode()
        with contextlib.suppress(RequestError):  # The user has edited it during this run, so it stays as it is.
            replace_reproducer(folder, files)

    def _paragraphs(self, finding: FoundFault) -> list[str]:
        name, numbers = finding.example.name, ", ".join(map(str, finding.numbers))
        more = " and more" * (finding.count > len(finding.numbers))
        count = f"{counted(finding.count, 'random graph')} of the seed {self._request.seed} showed it: {numbers}{more}."
        if fault := KNOWN_BUGS.get(name):
            return [f"**A known fault: {fault.title}.** {fault.cause} Way around: {fault.workaround}", count]
        return [f"**A known fault.** {finding.known}" if finding.known else f"**A new fault**, named `{name}`.", count]

    def _index(self, is_finished: bool) -> Mapping[str, Any]:
        faults = [
            {
                "name": name,
                "title": one.title,
                "known": one.known is not None,
                "count": one.count,
                "graphs": one.numbers,
                "source": one.example.listing,
                "ops": one.example.ops,
                "message": one.example.message,
            }
            for name, one in self.findings.items()
        ]
        return {
            "version": _VERSION,
            "seed": self._request.seed,
            "quantization": self._request.conversion.quantization,
            "devices": [device.name for device in self._request.devices],
            "finished": is_finished,
            "graphs": self.counts.total(),
            "outcomes": {name: self.counts[name] for name in OUTCOMES},
            "builtin_ops": sorted(self.kernels),
            "faults": faults,
            "kept_folders": self._kept,
        }


def _earlier_faults(folder: Path) -> list[str]:
    """The subfolders that an earlier run wrote. Raises RequestError if anything of the user's could be lost."""
    present = sorted(path.name for path in folder.glob("*") if path.is_dir())
    try:
        index = json.loads((folder / INDEX).read_bytes())
        if not {"version", "seed", "outcomes", "builtin_ops"} <= set(index):
            raise ValueError
        listed = {*(fault["name"] for fault in index["faults"]), *index.get("kept_folders", ())}
    except FileNotFoundError:
        listed = set()
    except (ValueError, KeyError, TypeError):
        raise RequestError(f"{folder / INDEX} is not of an earlier run. Name a new folder as --output_dir.") from None
    if others := sorted(set(present) - listed):
        raise RequestError(
            f"--output_dir is {folder}, which holds folders of yours ({first_few(others, 3)}). Name a new one."
        )
    return present
