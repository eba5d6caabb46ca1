"""Several workers: kept by role, or sharing a list of tasks."""

import contextlib
import functools
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

from tflite_testing._core.errors import Crash, RequestError
from tflite_testing._workers.worker import Worker

Job = TypeVar("Job")
Answer = TypeVar("Answer")

# How far the workers may run ahead of the oldest unfinished task. It keeps memory flat.
_TASKS_AHEAD_PER_WORKER = 4


@dataclass(eq=False)
class _Slot:
    task: Any
    started: float | None = None
    finished: bool = False
    result: Any = None


def job_count(requested: int | None) -> int:
    if requested is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if requested < 1:
        raise RequestError(f"--jobs must be at least 1, and is {requested}.")
    return requested


def jobs_for_a_test(requested: int | None) -> int:
    """In a test, Bazel fills the cores with other tests."""
    return 1 if requested is None and "TEST_SRCDIR" in os.environ else job_count(requested)


class Workers(contextlib.AbstractContextManager[Any]):
    """Each starts when it is first needed, and stays warm until these are closed."""

    def __init__(self, *, share_tensorflow: bool = False, echo_logs: bool = False) -> None:
        self._new_worker = functools.partial(Worker, share_tensorflow=share_tensorflow, echo_logs=echo_logs)
        self._workers: dict[tuple[str, Path | None], Worker] = {}

    def worker(self, role: str = "tensorflow", python: Path | None = None) -> Worker:
        """One worker does all that needs TensorFlow, so that it is imported once at most."""
        if (role, python) not in self._workers:
            self._workers[role, python] = self._new_worker(python=python)
        return self._workers[role, python]

    def pool(self, count: int, python: Path | None = None) -> list[Worker]:
        return [self.worker(f"pool {number}", python) for number in range(count)]

    def __exit__(self, *_: object) -> None:
        for worker in self._workers.values():
            worker.close()


def run_in_order(
    pool: Sequence[Worker],
    function: Callable[..., Answer],
    tasks: Iterable[Job],
    after_crash: Callable[[Job, Crash], Sequence[Job]],
    timeout: float,
    *shared: Any,
) -> Iterator[tuple[Job, Answer]]:
    """`after_crash` gives the tasks that take the place of one whose worker died or hung.

    The function gets the `shared` arguments, and then a task.
    """
    upcoming = map(_Slot, tasks)
    slots: deque[_Slot] = deque()
    busy: dict[Worker, _Slot] = {}
    while True:
        while len(slots) < _TASKS_AHEAD_PER_WORKER * len(pool) and (new := next(upcoming, None)):
            slots.append(new)
        if not slots:
            return
        idle = [worker for worker in pool if worker not in busy]
        for worker, slot in zip(idle, (slot for slot in slots if slot.started is None), strict=False):
            worker.submit(function, *shared, slot.task)
            slot.started, busy[worker] = time.monotonic(), slot
        if slots[0].finished:
            oldest = slots.popleft()
            yield oldest.task, oldest.result
            continue
        worker = _next_due(busy, timeout)
        slot = busy.pop(worker)
        try:
            slot.result, slot.finished = worker.result(timeout, time.monotonic() - (slot.started or 0)), True
        except Crash as crash:
            listed, position = list(slots), slots.index(slot)
            listed[position : position + 1] = map(_Slot, after_crash(slot.task, crash))
            slots = deque(listed)


def _next_due(busy: dict[Worker, _Slot], timeout: float) -> Worker:
    """A worker that has answered or died, or else the one whose time is up."""
    deadlines = {worker: (slot.started or 0) + timeout for worker, slot in busy.items()}
    most_urgent = min(deadlines, key=deadlines.__getitem__)
    watched: list[Any] = list(busy)
    ready: list[Any] = wait(watched, max(0, deadlines[most_urgent] - time.monotonic()))
    return ready[0] if ready else most_urgent
