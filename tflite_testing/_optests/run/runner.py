"""Picks the cases of archives, and runs them in workers in batches.

Which cases a run takes: --filter, --forms, and Bazel's --test_filter and sharding.
"""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tflite_testing._core.errors import Crash, ModelError, RequestError
from tflite_testing._core.test_environment import bazel_shard
from tflite_testing._devices.protocol import Device
from tflite_testing._optests.archive.zip_file import Archive, ListedCase
from tflite_testing._optests.run.running import Batch, run_batch
from tflite_testing._optests.run.verdicts import CaseVerdict, weigh
from tflite_testing._options.parsing import parse_choice
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers import pool
from tflite_testing._workers.worker import Worker

FORMS = ("float", "int8", "int16x8", "dynamic", "float16", "other")


@dataclass(frozen=True)
class CaseFilter:
    filters: tuple[str, ...]
    shard: int = 0
    shard_count: int = 1
    forms: tuple[str, ...] = ()  # Empty for all.

    @classmethod
    def from_environment(cls, flag: str | None, forms: str | None = None) -> "CaseFilter":
        filters = tuple(filter(None, [flag, os.environ.get("TESTBRIDGE_TEST_ONLY")]))
        names = filter(None, (word.strip().lower() for word in (forms or "").split(",")))
        chosen = tuple(parse_choice(name, FORMS, "--forms: there is no form") for name in names)
        return cls(filters, *bazel_shard(), chosen)

    def takes(self, label: str) -> bool:
        return all(_finds(text, label) for text in self.filters)

    def in_shard(self, position: int) -> bool:
        return position % self.shard_count == self.shard

    def matches_nothing(self, some_label: str) -> RequestError:
        case = f"No case of the form {' or '.join(self.forms)}" if self.forms else "No case"
        if not self.filters:
            return RequestError(f"{case} is there to run. Widen --forms.")
        return RequestError(
            f"{case} matches the filter {' and '.join(map(repr, self.filters))}. "
            f"A filter is a part of a label, such as {some_label}."
        )


def _finds(text: str, label: str) -> bool:
    """A filter is a part of a label, in which `*` is any text; or else a regular expression.

    Labels are full of brackets, so a pasted one must not be read as a regular expression alone.
    """
    if re.search(re.escape(text.replace(" ", "")).replace(r"\*", ".*"), label):
        return True
    if re.search(r"=[\[(]", text):
        return False
    try:
        return re.search(text, label) is not None
    except re.error:
        return False


_CASES_IN_A_BATCH = 64


@dataclass
class ArchiveRunner:
    """`archives` go to one device, or to the host's kernels, which may differ from one archive to the next."""

    archives: dict[Path, Device]
    case_filter: CaseFilter
    ignore_known_bugs: bool = True
    unconverted: int = 0
    _converters: dict[Path, str] = field(default_factory=dict)

    def verdicts(self, workers: Sequence[Worker]) -> Iterator[CaseVerdict]:
        timeout = max(device.timeout for device in self.archives.values())
        for batch, outcomes in pool.run_in_order(workers, run_batch, self._batches(), _narrow, timeout):
            for entry, outcome in zip(batch.entries, outcomes, strict=True):
                verdict = CaseVerdict(batch.archive, batch.device, entry, outcome)
                yield weigh(verdict, self._converters[batch.archive], self.ignore_known_bugs)

    def runs_in_any_shard(self, workers: Sequence[Worker]) -> bool:
        """Whether the device takes a case at all. One shard's may all be refused by chance."""
        whole = ArchiveRunner(self.archives, dataclasses.replace(self.case_filter, shard=0, shard_count=1))
        return any(verdict.refusal is None for verdict in whole.verdicts(workers))

    def _batches(self) -> Iterator[Batch]:
        positions, selection = itertools.count(), self.case_filter
        for path, device in self.archives.items():
            with Archive(path) as archive:
                contents = archive.contents()
                taken = [entry for entry in contents.entries if selection.takes(entry.label)]
                taken = [entry for entry in taken if not selection.forms or form_of(archive, entry) in selection.forms]
            self._converters[path] = contents.converter
            self.unconverted += sum(map(selection.takes, contents.unconverted))
            entries = [entry for entry in taken if selection.in_shard(next(positions))]
            # A known failure may crash or spoil its worker's memory, so those come last, each in a batch of its own.
            sound = [entry for entry in entries if not _may_fail(entry, device)]
            for start in range(0, len(sound), _CASES_IN_A_BATCH):
                yield Batch(path, tuple(sound[start : start + _CASES_IN_A_BATCH]), device)
            yield from (Batch(path, (entry,), device) for entry in entries if _may_fail(entry, device))
        if not next(positions):
            raise selection.matches_nothing(contents.entries[0].label)


def _may_fail(entry: ListedCase, device: Device) -> bool:
    return any(not (failure.device and device.on_host) for failure in entry.known_failures)


def _narrow(batch: Batch, crash: Crash) -> list[Batch]:
    if len(batch.entries) > 1:
        return [dataclasses.replace(batch, entries=(entry,)) for entry in batch.entries]
    if batch.crash:
        raise RequestError(f"The worker {crash} before it ran anything. Check that ai-edge-litert can be imported.")
    return [dataclasses.replace(batch, crash=str(crash))]


def form_of(archive: Archive, entry: ListedCase) -> str:
    """Its quantized form; or float, if an input or output is float32; or other."""
    if entry.checks.quantize:
        return entry.checks.quantize
    if "fully_quantize=True" in entry.label:  # All that upstream's archives say of it.
        return "int16x8" if "quant_16x8=True" in entry.label else "int8"
    content, _ = archive.read_case(entry)
    with contextlib.suppress(ModelError, RequestError):  # A corrupt model is taken, and fails when it runs.
        signatures = Flatbuffer.read(content).signatures().values()
        if all(spec.dtype != "float32" for one in signatures for spec in (*one.inputs.values(), *one.outputs.values())):
            return "other"
    return "float"
