"""Writes one archive for each op and delegate: hands the ops to the jobs, and adds the known failures."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from tflite_testing._core.errors import Crash, RequestError, nearest
from tflite_testing._optests.archive.cases import BuiltCase, KnownFailure, Variant, archive_stem
from tflite_testing._optests.archive.zip_file import ArchiveWriter, check_replaceable, new_archive
from tflite_testing._optests.failures import CaseFailure
from tflite_testing._optests.generate.generation import Summary
from tflite_testing._optests.generate.tasks import Listing, VariantOutcomes
from tflite_testing._optests.torch_ops import building, known_failures
from tflite_testing._optests.torch_ops.known_failures import PREFIX
from tflite_testing._options.conversion import DEFAULT_MODE
from tflite_testing._options.table import LONGEST_WAIT
from tflite_testing._workers import pool
from tflite_testing._workers.worker import Worker

_FRAMEWORK = "PyTorch"


@dataclass(frozen=True)
class TorchOrder:
    """The archives to write.

    Attributes:
      ops: The ops' names, or nothing for all.
      switches: Those of known_bugs_are_errors and ignore_converter_errors that are on.
      shard: Which of how many equal parts of the ops to write.
      resume: Skip the ops whose archives exist.
      merged: The name of a single archive for all the ops, in place of one for each op and delegate.
    """

    directory: Path
    python: Path
    ops: Sequence[str] = ()
    delegates: Sequence[str] = ("",)
    switches: frozenset[str] = frozenset()
    shard: tuple[int, int] = (0, 1)
    resume: bool = False
    merged: str | None = None

    def paths(self, op: str) -> list[Path]:
        if self.merged:
            return [self.directory / self.merged]
        return [self.directory / f"{archive_stem(PREFIX + op, DEFAULT_MODE, each)}.zip" for each in self.delegates]


def generate(order: TorchOrder, jobs: Sequence[Worker], progress: Callable[[str, int, int], None]) -> Summary:
    """Builds the ordered ops in the jobs, and writes their archives. `progress` gets the count of finished ops."""
    try:
        converter, names = jobs[0].call(building.in_database, order.python, "catalog")
    except Crash as crash:
        raise RequestError(f"{order.python} {crash} while it read PyTorch's op database.") from None
    ops = _chosen(order.ops, names)[order.shard[0] :: order.shard[1]]
    for path in (path for op in ops for path in order.paths(op)):
        check_replaceable(path)
    ops = [op for op in ops if not (order.resume and all(path.exists() for path in order.paths(op)))]
    known, summary = known_failures.by_case(known_failures.read()), Summary()
    results = pool.run_in_order(jobs, building.build, ops, _raise_on_crash, LONGEST_WAIT, order.python)
    with contextlib.ExitStack() as stack:
        writers: dict[Path, ArchiveWriter] = {}
        for done, (op, built) in enumerate(results, 1):
            cases = [replace(case, known_failures=tuple(known.get(op, {}).get(case.key, ()))) for case in built]
            for path in order.paths(op):
                if path not in writers:
                    writers[path] = stack.enter_context(new_archive(path, converter, _FRAMEWORK))
                stem = PREFIX + op if order.merged else path.stem
                for case in cases:
                    writers[path].add(stem, case)
                writers[path].end_set(stem, f"report_{stem}.html" if order.merged else "report.html")
                _count(Variant(PREFIX + op, stem, {}), cases, order.switches, converter, summary)
            summary.archives.update(order.paths(op))
            summary.failures += _unmatched(op, cases, known.get(op, {}), converter)
            if not order.merged:  # An interrupted run keeps the finished ops.
                stack.close()
                writers.clear()
            progress(op, done, len(ops))
    return summary


def _count(variant: Variant, cases: list[BuiltCase], switches: Iterable[str], converter: str, summary: Summary) -> None:
    """Adds the cases of one archive, and their unexpected conversion results, to `summary`."""
    outcomes = VariantOutcomes(variant, Listing(switches=set(switches)), converter)
    for case in (case for case in cases if case.rejection is None):
        outcomes.add(case)
    summary.cases += outcomes.converted
    summary.excused += outcomes.tolerated
    summary.failures += outcomes.failures()
    summary.digests.update(hashlib.sha1(case.model).digest() for case in cases if case.model)


def _unmatched(
    op: str, cases: list[BuiltCase], known: dict[str, list[KnownFailure]], converter: str
) -> Iterator[CaseFailure]:
    """Yields a failure for each of an op's known failures, which are by case key, whose case does not exist."""
    name = PREFIX + op
    for key in sorted(known.keys() - {case.key for case in cases if case.rejection is None}):
        if (entry := known[key][0]).applies_to_release([converter]):
            text = f"{entry} matches no case. Correct or remove it."
            yield CaseFailure(name, name, key, "stale", text, f"{name}_{key}")


def _chosen(wanted: Iterable[str], names: list[str]) -> list[str]:
    by_lower_case = {name.lower(): name for name in names}
    plain = (name.removeprefix(PREFIX) if name not in names else name for name in wanted)
    chosen = {name if name in names else by_lower_case.get(name.lower(), name) for name in plain}
    for name in sorted(chosen.difference(names)):
        longer = [other for other in names if f".{name}." in f".{other}."]
        hint = f"Did you mean {' or '.join(longer[:8])}?" if longer else nearest(name, names)
        raise RequestError(f"PyTorch's op database has no op {name!r}. {hint}")
    return sorted(chosen) or names


def _raise_on_crash(op: str, crash: Crash) -> NoReturn:
    raise RequestError(f"PyTorch {crash} while it ran the samples of {op}. Leave that op out with --test_sets.")
