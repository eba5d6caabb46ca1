"""Selects the cases of archives, and runs them in batches in workers."""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tflite_testing._core.bazel_protocol import bazel_shard
from tflite_testing._core.errors import Crash, ModelError, RequestError
from tflite_testing._devices.protocol import Device
from tflite_testing._optests.archive.zip_file import Archive, ListedCase
from tflite_testing._optests.run.running import Batch, run_batch
from tflite_testing._optests.run.verdicts import CaseVerdict, apply_known_failures
from tflite_testing._options.parsing import parse_choice
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers import pool
from tflite_testing._workers.worker import Worker

FORMS = ("float", "int8", "int16x8", "dynamic", "float16", "other")
_CASES_PER_BATCH = 64


@dataclass(frozen=True)
class CaseFilter:
    """Selects the cases to run, by --filter, --forms, and Bazel's --test_filter and sharding."""

    filters: tuple[str, ...]
    shard: int = 0
    shard_count: int = 1
    forms: tuple[str, ...] = ()  # Empty for all.

    @classmethod
    def from_environment(cls, flag: str | None, forms: str | None = None) -> "CaseFilter":
        """Returns the filter for the values of --filter and --forms, combined with Bazel's environment variables."""
        filters = tuple(filter(None, [flag, os.environ.get("TESTBRIDGE_TEST_ONLY")]))
        names = filter(None, (word.strip().lower() for word in (forms or "").split(",")))
        chosen = tuple(parse_choice(name, FORMS, "--forms: there is no form") for name in names)
        return cls(filters, *bazel_shard(), chosen)

    def matches(self, label: str) -> bool:
        return all(_filter_matches(text, label) for text in self.filters)

    def in_shard(self, position: int) -> bool:
        return position % self.shard_count == self.shard

    def no_match_error(self, example_label: str) -> RequestError:
        case = f"No case of the form {' or '.join(self.forms)}" if self.forms else "No case"
        if not self.filters:
            return RequestError(f"{case} was found. Add other forms to --forms.")
        return RequestError(
            f"{case} matches the filter {' and '.join(map(repr, self.filters))}. "
            f"A filter matches part of a case's label, such as {example_label}."
        )


def _filter_matches(text: str, label: str) -> bool:
    """Returns whether the filter `text` matches `label`: as a substring in which `*` is any text, or as a regex.

    Labels are full of brackets, so a pasted label must not be read only as a regular expression.
    """
    if re.search(re.escape(text.replace(" ", "")).replace(r"\*", ".*"), label):
        return True
    if re.search(r"=[\[(]", text):
        return False
    try:
        return re.search(text, label) is not None
    except re.error:
        return False


@dataclass
class ArchiveRunner:
    """Runs archives. `archives` maps all of them to one device, or each to the host's builtin kernels or a delegate."""

    archives: dict[Path, Device]
    case_filter: CaseFilter
    ignore_known_bugs: bool = True
    unconverted: int = 0
    _converters: dict[Path, str] = field(default_factory=dict)

    def verdicts(self, workers: Sequence[Worker]) -> Iterator[CaseVerdict]:
        """Runs the selected cases in the workers, and yields the verdict of each."""
        timeout = max(device.timeout for device in self.archives.values())
        for batch, outcomes in pool.run_in_order(workers, run_batch, self._batches(), _split_after_crash, timeout):
            for entry, outcome in zip(batch.entries, outcomes, strict=True):
                verdict = CaseVerdict(batch.archive, batch.device, entry, outcome)
                yield apply_known_failures(verdict, self._converters[batch.archive], self.ignore_known_bugs)

    def runs_in_any_shard(self, workers: Sequence[Worker]) -> bool:
        """Returns whether the device supports a case in any shard, since one shard may by chance have none."""
        unsharded = ArchiveRunner(self.archives, dataclasses.replace(self.case_filter, shard=0, shard_count=1))
        return any(verdict.refusal is None for verdict in unsharded.verdicts(workers))

    def _batches(self) -> Iterator[Batch]:
        positions, selection, example = itertools.count(), self.case_filter, None
        for path, device in self.archives.items():
            with Archive(path) as archive:
                contents = archive.contents()
                selected = [entry for entry in contents.entries if selection.matches(entry.label)]
                selected = [
                    entry for entry in selected if not selection.forms or form_of(archive, entry) in selection.forms
                ]
            self._converters[path] = contents.converter
            example = contents.entries[0].label if contents.entries else example
            self.unconverted += sum(map(selection.matches, contents.unconverted))
            entries = [entry for entry in selected if selection.in_shard(next(positions))]
            # A known failure may crash its worker or corrupt its memory, so those cases run last, one per batch.
            ordinary = [entry for entry in entries if not _may_fail(entry, device)]
            for start in range(0, len(ordinary), _CASES_PER_BATCH):
                yield Batch(path, tuple(ordinary[start : start + _CASES_PER_BATCH]), device)
            yield from (Batch(path, (entry,), device) for entry in entries if _may_fail(entry, device))
        if example is None:
            raise RequestError("No case has a model, so nothing can run. An archive's report.html says why.")
        if not next(positions):
            raise selection.no_match_error(example)


def _may_fail(entry: ListedCase, device: Device) -> bool:
    return any(not (failure.device and device.on_host) for failure in entry.known_failures)


def _split_after_crash(batch: Batch, crash: Crash) -> list[Batch]:
    """Returns the batches to retry after a crash: one for each case, or the single case marked as crashed."""
    if len(batch.entries) > 1:
        return [dataclasses.replace(batch, entries=(entry,)) for entry in batch.entries]
    if batch.crash:
        raise RequestError(f"The worker {crash} before it ran anything. Check that ai-edge-litert can be imported.")
    return [dataclasses.replace(batch, crash=str(crash))]


def form_of(archive: Archive, entry: ListedCase) -> str:
    """Returns a case's form for --forms: its quantization, or float if an input or output is float32, or else other."""
    if entry.checks.quantize:
        return entry.checks.quantize
    if "fully_quantize=True" in entry.label:  # Upstream's archives record quantization only in the label.
        return "int16x8" if "quant_16x8=True" in entry.label else "int8"
    content, _ = archive.read_case(entry)
    with contextlib.suppress(ModelError, RequestError):  # A corrupt model is selected, and fails when it runs.
        signatures = Flatbuffer.read(content).signatures().values()
        specs = [spec for signature in signatures for spec in (*signature.inputs.values(), *signature.outputs.values())]
        if all(spec.dtype != "float32" for spec in specs):
            return "other"
    return "float"
