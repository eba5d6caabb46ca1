"""Manages several workers: one for each role, or a pool that shares a list of tasks."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

from tflite_testing._core.errors import Crash, RequestError
from tflite_testing._workers.worker import Worker

Task = TypeVar("Task")
Answer = TypeVar("Answer")

# How far the workers may run ahead of the oldest unfinished task. This bounds memory use.
_TASKS_AHEAD_PER_WORKER = 4


@dataclass(eq=False)
class _Entry:
    """A task in the queue, with its progress."""

    task: Any
    started: float | None = None
    finished: bool = False
    result: Any = None


def job_count(requested: int | None) -> int:
    """Returns the number of parallel jobs: `requested`, or by default the number of available CPUs."""
    if requested is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if requested < 1:
        raise RequestError(f"--jobs must be at least 1, but is {requested}.")
    return requested


def jobs_for_a_test(requested: int | None) -> int:
    """Returns the number of parallel jobs, which defaults to 1 in a Bazel test, as other tests use the cores."""
    return 1 if requested is None and "TEST_SRCDIR" in os.environ else job_count(requested)


class Workers(contextlib.AbstractContextManager[Any]):
    """A set of workers. Each starts when it is first needed, and keeps running until the `with` block ends."""

    def __init__(self, *, share_tensorflow: bool = False, echo_logs: bool = False) -> None:
        self._new_worker = functools.partial(Worker, share_tensorflow=share_tensorflow, echo_logs=echo_logs)
        self._workers: dict[tuple[str, Path | None], Worker] = {}

    def worker(self, role: str = "tensorflow", python: Path | None = None) -> Worker:
        """Returns the worker for a role and an interpreter.

        The default role does everything that needs TensorFlow, so that TensorFlow is imported at most once.
        """
        if (role, python) not in self._workers:
            self._workers[role, python] = self._new_worker(python=python)
        return self._workers[role, python]

    def pool(self, count: int, python: Path | None = None) -> list[Worker]:
        """Returns `count` workers for parallel tasks. Later calls reuse the same workers."""
        return [self.worker(f"pool {number}", python) for number in range(count)]

    def __exit__(self, *_: object) -> None:
        for worker in self._workers.values():
            worker.close()


def run_in_order(
    pool: Sequence[Worker],
    function: Callable[..., Answer],
    tasks: Iterable[Task],
    after_crash: Callable[[Task, Crash], Sequence[Task]],
    timeout: float,
    *shared: Any,
) -> Iterator[tuple[Task, Answer]]:
    """Runs `function(*shared, task)` for each task on the pool, and yields (task, result) in task order.

    If a worker dies or exceeds `timeout`, `after_crash` returns the tasks that replace the one it was running.
    """
    upcoming = map(_Entry, tasks)
    queue: list[_Entry] = []
    busy: dict[Worker, _Entry] = {}
    while True:
        while len(queue) < _TASKS_AHEAD_PER_WORKER * len(pool) and (new := next(upcoming, None)):
            queue.append(new)
        if not queue:
            return
        idle = [worker for worker in pool if worker not in busy]
        for worker, entry in zip(idle, (entry for entry in queue if entry.started is None), strict=False):
            worker.submit(function, *shared, entry.task)
            entry.started, busy[worker] = time.monotonic(), entry
        if queue[0].finished:
            oldest = queue.pop(0)
            yield oldest.task, oldest.result
            continue
        worker = _wait_for_any(busy, timeout)
        entry = busy.pop(worker)
        try:
            entry.result, entry.finished = worker.result(timeout, time.monotonic() - (entry.started or 0)), True
        except Crash as crash:
            position = queue.index(entry)
            queue[position : position + 1] = map(_Entry, after_crash(entry.task, crash))


def _wait_for_any(busy: dict[Worker, _Entry], timeout: float) -> Worker:
    """Waits until a busy worker answers, dies or times out, and returns that worker."""
    deadlines = {worker: (entry.started or 0) + timeout for worker, entry in busy.items()}
    most_urgent = min(deadlines, key=deadlines.__getitem__)
    watched: list[Any] = list(busy)
    ready: list[Any] = wait(watched, max(0, deadlines[most_urgent] - time.monotonic()))
    return ready[0] if ready else most_urgent
