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
_MIN_CASES_PER_TASK = 8
_TASKS_PER_LARGE_SET = 16
_MAX_CASES_PER_TASK = 100
TASK_TIMEOUT = 600


@dataclass(frozen=True)
class Order:
    """The archives to write. `sets` has one dict per set, from each archive's path to the set's variant in it."""

    files: tuple[Path, ...]
    sets: Sequence[dict[Path, Variant]]
    merged: bool = False
    reuse: bool = True
    keep_empty: bool = False


@dataclass
class Summary:
    """The totals and the failures of one run of the generator."""

    archives: set[Path] = field(default_factory=set)
    cases: int = 0
    excused: int = 0  # Cases left out because of a converter error that is known or ignored.
    digests: set[bytes] = field(default_factory=set)
    empty: list[str] = field(default_factory=list)
    failures: list[CaseFailure] = field(default_factory=list)


@dataclass(frozen=True)
class _SetSchedule:
    """The work for one set: its archives, its task before it is split, and the listing of each variant."""

    paths: list[Path]
    task: Task
    listings: list[Listing]

    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for listing in self.listings for key in listing.numbers))

    def tasks(self) -> Iterator[Task]:
        keys = self.keys()
        size = min(max(_MIN_CASES_PER_TASK, len(keys) // _TASKS_PER_LARGE_SET), _MAX_CASES_PER_TASK)
        for start in range(0, len(keys) or 1, size):
            yield dataclasses.replace(self.task, keys=tuple(keys[start : start + size]))


class _Empty(Exception):
    """Raised to discard an archive that has no cases."""


def generate(
    order: Order, catalog: Catalog, workers: Sequence[Worker], progress: Callable[[str, int, int], None]
) -> Summary:
    """Builds the ordered sets in the workers, writes their archives, and returns a summary.

    After each task, `progress` is called with the set's name, the number of finished cases and the total.
    """
    for path in itertools.chain.from_iterable(order.sets):  # Check every path before writing any archive.
        check_replaceable(path)
    schedules = _schedule(order, workers)
    summary = Summary(failures=_unmatched_failures(schedules, catalog))
    total, done = sum(len(schedule.keys()) for schedule in schedules), 0
    results = pool.run_in_order(
        workers,
        _build_cases,
        (task for schedule in schedules for task in schedule.tasks()),
        _split_after_crash,
        TASK_TIMEOUT,
    )
    results_by_set = itertools.groupby(results, key=lambda result: result[0].set_name)
    for paths, archive_sets in itertools.groupby(schedules, key=lambda schedule: schedule.paths):
        with contextlib.ExitStack() as stack:
            writers = [stack.enter_context(_archive(path, order, catalog, summary)) for path in paths]
            for schedule in archive_sets:
                for finished in _write_set(schedule, next(results_by_set)[1], writers, catalog, summary):
                    done += finished
                    progress(schedule.task.set_name, done, total)
    return summary


def _write_set(
    schedule: _SetSchedule,
    results: Iterator[tuple[Task, list[list[BuiltCase]]]],
    writers: list[ArchiveWriter],
    catalog: Catalog,
    summary: Summary,
) -> Iterator[int]:
    """Writes one set's cases to its archives, and yields the number of cases that each task finished."""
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
        summary.excused += outcome.tolerated


def _schedule(order: Order, workers: Sequence[Worker]) -> list[_SetSchedule]:
    """Lists the cases of each set in the workers, and returns one schedule for each set."""
    requests = [
        Task(order.files, tuple(variants.values()), merged=order.merged, reuse=order.reuse) for variants in order.sets
    ]
    results = pool.run_in_order(workers, _list_cases, requests, _raise_set_crash, TASK_TIMEOUT)
    schedules = []
    for variants, (task, listings) in zip(order.sets, results, strict=True):
        for variant, listing in zip(task.variants, listings, strict=True):
            check_size(variant, listing)
            # Variants mostly list the same cases, so they share one copy.
            if listing.numbers == listings[0].numbers:
                listing.numbers = listings[0].numbers
        schedules.append(_SetSchedule(list(variants), task, listings))
    return schedules


def _raise_set_crash(task: Task, crash: Crash) -> NoReturn:
    raise ModelError("convert", f"The function of the set {task.set_name} {crash}, outside any case.")


def _split_after_crash(task: Task, crash: Crash) -> list[Task]:
    """Returns the tasks to retry after a crash, split until the crash is isolated to one case in one variant."""
    keys = task.keys or ()
    if len(keys) > 1:
        return [dataclasses.replace(task, keys=(key,)) for key in keys]
    if len(task.variants) > 1:
        return [dataclasses.replace(task, variants=(variant,)) for variant in task.variants]
    if len(task.crashes) > 1:
        _raise_set_crash(task, crash)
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


def _unmatched_failures(schedules: list[_SetSchedule], catalog: Catalog) -> list[CaseFailure]:
    """Returns a failure for each known failure that matches no case, ignoring sets that were only partly listed."""
    filters = ("make_edgetpu_tests", "make_tf_ptq_tests", "skip_high_dimension_inputs")
    complete = [schedule for schedule in schedules if schedule.listings[0].switches.isdisjoint(filters)]
    names = {schedule.task.set_name for schedule in complete}
    accepted = {entry for schedule in complete for listing in schedule.listings for entry in listing.matched}
    accepted |= {entry for name, entries in catalog.known_failures.items() if name not in names for entry in entries}
    set_names = {entry: name for name, entries in catalog.known_failures.items() for entry in entries}
    return [
        CaseFailure(name, name, "", "stale", f"{entry} matches no case. Correct or remove it.", name)
        for entry, name in set_names.items()
        if entry not in accepted
    ]


# These two functions run in the workers. The main process must not import TensorFlow.


def _list_cases(task: Task) -> list[Listing]:
    from tflite_testing._optests.generate import building

    return [call.listing for call in building.run_task(task)]


def _build_cases(task: Task) -> list[list[BuiltCase]]:
    """Builds the task's cases, and returns one list of them for each variant."""
    from tflite_testing._optests.generate import building

    return [call.built for call in building.run_task(task)]
