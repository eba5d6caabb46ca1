"""Runs archives in workers, and weighs each outcome against the known failures."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tflite_testing._base.errors import Crash, RequestError
from tflite_testing._devices.protocol import Device
from tflite_testing._optests.archive.reader import Archive, ListedCase
from tflite_testing._optests.run.case_filter import CaseFilter
from tflite_testing._optests.run.running import Batch, Outcome, run_batch
from tflite_testing._process import pool
from tflite_testing._process.worker import Worker

_CASES_IN_A_BATCH = 64


@dataclass(frozen=True)
class CaseVerdict:
    """A case is red if it has a `symptom`. `known` is the reason of a known failure that it showed."""

    archive: Path
    device: Device
    entry: ListedCase
    outcome: Outcome
    symptom: str | None = None
    text: str = ""
    known: str | None = None


@dataclass
class Runner:
    archives: dict[Path, Device]
    case_filter: CaseFilter
    ignore_known_bugs: bool = True
    unconverted: int = 0
    _converters: dict[Path, str] = field(default_factory=dict)

    def verdicts(self, workers: Sequence[Worker], timeout: float) -> Iterator[CaseVerdict]:
        for batch, outcomes in pool.run_in_order(workers, run_batch, self._batches(), _narrow, timeout):
            for entry, outcome in zip(batch.entries, outcomes, strict=True):
                yield self._weigh(CaseVerdict(batch.archive, batch.device, entry, outcome))

    def _batches(self) -> Iterator[Batch]:
        positions = itertools.count()
        for path, device in self.archives.items():
            with Archive(path) as archive:
                contents = archive.contents()
            self._converters[path] = contents.converter
            self.unconverted += sum(map(self.case_filter.takes, contents.unconverted))
            taken = (entry for entry in contents.entries if self.case_filter.takes(entry.label))
            entries = [entry for entry in taken if self.case_filter.in_shard(next(positions))]
            # A known failure may crash or spoil its worker's memory, so those come last, each in a batch of its own.
            sound = [entry for entry in entries if not entry.known_failures]
            for start in range(0, len(sound), _CASES_IN_A_BATCH):
                yield Batch(path, tuple(sound[start : start + _CASES_IN_A_BATCH]), device)
            yield from (Batch(path, (entry,), device) for entry in entries if entry.known_failures)
        if not next(positions):
            raise RequestError(
                f"No case matches the filter {' and '.join(map(repr, self.case_filter.filters))}. "
                f"A filter is a part of a label, such as {contents.entries[0].label}."
            )

    def _weigh(self, verdict: CaseVerdict) -> CaseVerdict:
        outcome = verdict.outcome
        releases = [outcome.facts.runtime, self._converters[verdict.archive]]
        known = [entry for entry in verdict.entry.known_failures if entry.holds_on(verdict.device.name, releases)]
        if outcome.symptom is None:
            if not known:
                return verdict
            return dataclasses.replace(verdict, symptom="stale", text=f"{known[0]} passes. Narrow or remove it.")
        explaining = [entry for entry in known if entry.explains(outcome.symptom)]
        if explaining and self.ignore_known_bugs:
            return dataclasses.replace(verdict, known=explaining[0].reason, text=outcome.text)
        notes = [f"This is a known failure: {entry.reason}" for entry in explaining] or [
            f"{entry} has another symptom, {entry.symptom}." for entry in known
        ]
        return dataclasses.replace(verdict, symptom=outcome.symptom, text="\n".join([outcome.text, *notes]))


def _narrow(batch: Batch, crash: Crash) -> list[Batch]:
    if len(batch.entries) > 1:
        return [dataclasses.replace(batch, entries=(entry,)) for entry in batch.entries]
    if batch.crash:
        raise RequestError(f"The worker {crash} before it ran anything. Check that ai-edge-litert can be imported.")
    return [dataclasses.replace(batch, crash=str(crash))]
