"""Writes one archive for each op and delegate: hands groups of ops to the jobs, and adds the known failures."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from tflite_testing._core.errors import Crash, RequestError, nearest
from tflite_testing._optests.archive.cases import BuiltCase, KnownFailure, Variant, archive_stem
from tflite_testing._optests.archive.zip_file import check_replaceable, new_archive
from tflite_testing._optests.failures import CaseFailure
from tflite_testing._optests.generate.generation import Summary
from tflite_testing._optests.generate.tasks import Listing, VariantOutcomes
from tflite_testing._optests.torch_ops import building, known_failures
from tflite_testing._optests.torch_ops.known_failures import PREFIX
from tflite_testing._options.conversion import DEFAULT_MODE
from tflite_testing._options.table import LONGEST_WAIT
from tflite_testing._workers import pool
from tflite_testing._workers.worker import Worker

# About 100 samples, over which the fixed cost of a conversion is small. More would cost more when tracing fails.
_OPS_PER_GROUP = 10


@dataclass(frozen=True)
class Order:
    """The archives to write.

    Attributes:
      ops: The ops' names, or nothing for all.
      switches: Those of known_bugs_are_errors and ignore_converter_errors that are on.
      shard: Which of how many equal parts of the ops to write.
      resume: Skip the ops whose archives exist.
    """

    directory: Path
    python: Path
    ops: Sequence[str] = ()
    delegates: Sequence[str] = ("",)
    switches: frozenset[str] = frozenset()
    shard: tuple[int, int] = (0, 1)
    resume: bool = False

    def paths(self, op: str) -> list[Path]:
        return [self.directory / f"{archive_stem(PREFIX + op, DEFAULT_MODE, each)}.zip" for each in self.delegates]


def generate(order: Order, jobs: Sequence[Worker], progress: Callable[[str, int, int], None]) -> Summary:
    """Builds the ordered ops in the jobs, and writes their archives. `progress` gets the count of finished ops."""
    try:
        converter, names = jobs[0].call(building.in_database, order.python, "catalog")
    except Crash as crash:
        raise RequestError(f"{order.python} {crash} while it read PyTorch's op database.") from None
    ops = _chosen(order.ops, names)[order.shard[0] :: order.shard[1]]
    for path in (path for op in ops for path in order.paths(op)):
        check_replaceable(path)
    ops = [op for op in ops if not (order.resume and all(path.exists() for path in order.paths(op)))]
    size = min(_OPS_PER_GROUP, -(-len(ops) // len(jobs)) or 1)
    groups = (ops[start : start + size] for start in range(0, len(ops), size))
    known, summary = known_failures.by_case(known_failures.read()), Summary()
    for group, built in pool.run_in_order(jobs, building.build, groups, _raise_on_crash, LONGEST_WAIT, order.python):
        for op, cases in built.items():
            write_op(order, op, cases, known.get(op, {}), converter, summary)
        progress(group[-1], ops.index(group[-1]) + 1, len(ops))
    return summary


def write_op(
    order: Order, op: str, cases: list[BuiltCase], known: dict[str, list[KnownFailure]], converter: str, summary: Summary
) -> None:
    """Writes an op's archives, and adds its cases and failures to `summary`. `known` is by a case's key."""
    cases = [replace(case, known_failures=tuple(known.get(case.key, ()))) for case in cases]
    tested = [case for case in cases if case.rejection is None]
    for path in order.paths(op):
        outcomes = VariantOutcomes(Variant(PREFIX + op, path.stem, {}), Listing(switches=set(order.switches)), converter)
        with new_archive(path, converter, framework="PyTorch") as writer:
            for case in cases:
                writer.add(path.stem, case)
            writer.end_set(path.stem, "report.html")
        for case in tested:
            outcomes.add(case)
        summary.archives.add(path)
        summary.cases += outcomes.converted
        summary.excused += outcomes.tolerated
        summary.failures += outcomes.failures()
    summary.digests.update(hashlib.sha1(case.model).digest() for case in cases if case.model)
    for key in known.keys() - {case.key for case in tested}:
        if (entry := known[key][0]).applies_to_release([converter]):
            text = f"{entry} matches no case. Correct or remove it."
            summary.failures.append(CaseFailure(PREFIX + op, PREFIX + op, key, "stale", text, f"{PREFIX}{op}_{key}"))


def _chosen(wanted: Iterable[str], names: list[str]) -> list[str]:
    chosen = {name if name in names else name.removeprefix(PREFIX) for name in wanted}
    for name in sorted(chosen.difference(names)):
        longer = [other for other in names if f".{name}." in f".{other}."]
        hint = f"Did you mean {' or '.join(longer[:8])}?" if longer else nearest(name, names)
        raise RequestError(f"PyTorch's op database has no op {name!r}. {hint}")
    return sorted(chosen) or names


def _raise_on_crash(ops: Sequence[str], crash: Crash) -> NoReturn:
    raise RuntimeError(f"A job {crash}. That should not happen, since a job runs native code only in its workers.")
