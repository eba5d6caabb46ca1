"""Generates archives: lists the sets' cases, has workers build them, and writes them in order."""

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._optests.archive.cases import BuiltCase, Variant
from tflite_testing._optests.archive.zip_file import ArchiveWriter, check_replaceable, new_archive
from tflite_testing._optests.failures import CaseFailure
from tflite_testing._optests.generate.tasks import Catalog, Listing, Task, VariantOutcomes, check_size
from tflite_testing._workers import pool
from tflite_testing._workers.worker import Worker

# A task is long enough to hide the cost of calling its set's function, and short enough to keep every core busy.
_FEWEST_CASES_IN_A_TASK = 8
_TASKS_IN_A_LARGE_SET = 16
_MOST_CASES_IN_A_TASK = 100
TASK_TIMEOUT = 600


@dataclass(frozen=True)
class Order:
    """The archives to write. Each set has one variant for each archive that it goes into."""

    files: tuple[Path, ...]
    sets: Sequence[dict[Path, Variant]]
    merged: bool = False
    reuse: bool = True
    keep_empty: bool = False


@dataclass
class Summary:
    archives: set[Path] = field(default_factory=set)
    cases: int = 0
    excused: int = 0
    digests: set[bytes] = field(default_factory=set)
    empty: list[str] = field(default_factory=list)
    failures: list[CaseFailure] = field(default_factory=list)


@dataclass(frozen=True)
class _Plan:
    """One set."""

    paths: list[Path]
    task: Task
    listings: list[Listing]

    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for listing in self.listings for key in listing.numbers))

    def tasks(self) -> Iterator[Task]:
        keys = self.keys()
        size = min(max(_FEWEST_CASES_IN_A_TASK, len(keys) // _TASKS_IN_A_LARGE_SET), _MOST_CASES_IN_A_TASK)
        for start in range(0, len(keys) or 1, size):
            yield dataclasses.replace(self.task, keys=tuple(keys[start : start + size]))


class _Empty(Exception):
    """Leaves an archive unwritten."""


def generate(
    order: Order, catalog: Catalog, workers: Sequence[Worker], progress: Callable[[str, int, int], None]
) -> Summary:
    """`progress` gets a set's name, the cases done and their total, after each task."""
    for path in itertools.chain.from_iterable(order.sets):  # Before any is written.
        check_replaceable(path)
    plans = _schedule(order, workers)
    summary = Summary(failures=_unmatched_failures(plans, catalog))
    total, done = sum(len(schedule.keys()) for schedule in plans), 0
    results = pool.run_in_order(
        workers, _build_cases, (task for schedule in plans for task in schedule.tasks()), _narrow, TASK_TIMEOUT
    )
    results_by_set = itertools.groupby(results, key=lambda result: result[0].set_name)
    for paths, sharing in itertools.groupby(plans, key=lambda schedule: schedule.paths):
        with contextlib.ExitStack() as stack:
            writers = [stack.enter_context(_archive(path, order, catalog, summary)) for path in paths]
            for schedule in sharing:
                for finished in _write_set(schedule, next(results_by_set)[1], writers, catalog, summary):
                    done += finished
                    progress(schedule.task.set_name, done, total)
    return summary


def _write_set(
    schedule: _Plan,
    results: Iterator[tuple[Task, list[list[BuiltCase]]]],
    writers: list[ArchiveWriter],
    catalog: Catalog,
    summary: Summary,
) -> Iterator[int]:
    """After each task, gives the number of cases that it finished."""
    variants = schedule.task.variants
    outcomes = [VariantOutcomes(*pair, catalog.converter) for pair in zip(variants, schedule.listings, strict=True)]
    for task, built in results:
        for index, cases in zip(map(variants.index, task.variants), built, strict=True):
            for case in cases:
                writers[index].add(variants[index].stem, case)
                outcomes[index].add(case)
            summary.digests.update(hashlib.sha1(case.model).digest() for case in cases if case.model)
        yield len(task.keys or ()) if variants[-1] in task.variants else 0
    report_name = f"report_{schedule.task.set_name}.html" if schedule.task.merged else "report.html"
    for writer, outcome in zip(writers, outcomes, strict=True):
        writer.end_set(
            outcome.variant.stem, None if "no_conversion_report" in outcome.listing.switches else report_name
        )
        summary.failures += outcome.failures()
        summary.cases += outcome.converted
        summary.excused += outcome.excused


def _schedule(order: Order, workers: Sequence[Worker]) -> list[_Plan]:
    requests = [Task(order.files, tuple(one.values()), merged=order.merged, reuse=order.reuse) for one in order.sets]
    plans = []
    for one, (task, listings) in zip(
        order.sets, pool.run_in_order(workers, _list_cases, requests, _give_up, TASK_TIMEOUT), strict=True
    ):
        for variant, listing in zip(task.variants, listings, strict=True):
            check_size(variant, listing)
            # Variants mostly list the same cases, so they share one copy.
            listing.numbers = listings[0].numbers if listing.numbers == listings[0].numbers else listing.numbers
        plans.append(_Plan(list(one), task, listings))
    return plans


def _give_up(task: Task, crash: Crash) -> NoReturn:
    raise ModelError("convert", f"The function of the set {task.set_name} {crash}, outside any case.")


def _narrow(task: Task, crash: Crash) -> list[Task]:
    """Smaller and smaller tasks, until the crash is that of one case in one variant."""
    keys = task.keys or ()
    if len(keys) > 1:
        return [dataclasses.replace(task, keys=(key,)) for key in keys]
    if len(task.variants) > 1:
        return [dataclasses.replace(task, variants=(variant,)) for variant in task.variants]
    if len(task.crashes) > 1:
        _give_up(task, crash)
    return [dataclasses.replace(task, crashes=(*task.crashes, f"crashed: it {crash}"))]


@contextlib.contextmanager
def _archive(path: Path, order: Order, catalog: Catalog, summary: Summary) -> Iterator[ArchiveWriter]:
    with contextlib.suppress(_Empty):
        with new_archive(path, catalog.converter) as writer:
            yield writer
            if not writer.manifest:
                summary.empty.append(path.name)
                if not order.keep_empty and not writer.has_failures:
                    raise _Empty
        summary.archives.add(path)


def _unmatched_failures(plans: list[_Plan], catalog: Catalog) -> list[CaseFailure]:
    """Known failures that match no case, as far as whole sets can tell."""
    narrowing = ("make_edgetpu_tests", "make_tf_ptq_tests", "skip_high_dimension_inputs")
    whole = [schedule for schedule in plans if schedule.listings[0].switches.isdisjoint(narrowing)]
    names = {schedule.task.set_name for schedule in whole}
    settled = {entry for schedule in whole for listing in schedule.listings for entry in listing.matched}
    settled |= {entry for name, entries in catalog.known_failures.items() if name not in names for entry in entries}
    unmatched = {entry: name for name, entries in catalog.known_failures.items() for entry in entries}
    return [
        CaseFailure(name, name, "", "stale", f"{entry} matches no case. Correct or remove it.", name)
        for entry, name in unmatched.items()
        if entry not in settled
    ]


# These two run in the workers, which alone import TensorFlow.


def _list_cases(task: Task) -> list[Listing]:
    from tflite_testing._optests.generate import building

    return [one.listing for one in building.run_task(task)]


def _build_cases(task: Task) -> list[list[BuiltCase]]:
    """The task's cases, for each of its variants."""
    from tflite_testing._optests.generate import building

    return [one.built for one in building.run_task(task)]
