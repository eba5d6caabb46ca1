"""Runs a model on LiteRT under QEMU, and measures the instructions and the heap of each call.

The count comes from the plug-in in `_workers/runtimes/instruction_counter.s`. Both figures must repeat exactly, and
both depend on the state of malloc. So LiteRT runs in a thread of its own, to which glibc gives a separate heap that the
agent's messages never touch.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import os
import queue
import struct
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from tflite_testing._devices.remote.interpreter_backend import Model as PlainModel
from tflite_testing._devices.remote.interpreter_backend import runtime as runtime

_READ_COUNT = 4095  # The system call that the plug-in answers.
_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES = -3, 1 << 20


class _Mallinfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("between", ctypes.c_size_t * 2),
                ("allocated", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))  # fmt: skip


class _Meter:
    """The thread in which LiteRT runs, with the functions that measure it. `model` is the latest one that it loaded."""

    def __init__(self) -> None:
        self.model: Any = None
        self._libc = ctypes.CDLL(None)
        self._libc.mallinfo2.restype = _Mallinfo
        self._libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)  # By default it moves with every large free.
        self._counts, writer = os.pipe()
        self._mark = functools.partial(self._libc.syscall, _READ_COUNT, writer)
        self._jobs: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def run(self, job: Callable[[], Any]) -> Any:
        """Runs a function in LiteRT's thread, and returns its result or raises its error."""
        self._jobs.put(job)
        if isinstance(result := self._results.get(), Exception):
            raise result
        return result

    def heap_bytes(self) -> int:
        usage = self._libc.mallinfo2()
        return int(usage.allocated + usage.mapped)

    def instructions(self, function: Callable[[], Any]) -> int:
        """Calls a function, and returns the number of its instructions, without those that the measurement adds."""
        self._between_marks(int)  # The first time takes longer.
        return self._between_marks(function) - self._between_marks(int)

    def _between_marks(self, function: Callable[[], Any]) -> int:
        try:
            # No bytecode runs between the marks, since Python's own instructions change as it optimizes a function.
            list(map(operator.call, (self._mark, function, self._mark)))  # type: ignore[arg-type]
        finally:
            marks = os.read(self._counts, 16)
        start, end = struct.unpack("QQ", marks)
        return int(end - start)

    def _work(self) -> None:
        while True:
            job = self._jobs.get()
            try:
                self._results.put(job())
            except Exception as error:
                self._results.put(error)


_meter = functools.cache(_Meter)  # A thread does not survive the agent's fork, so it starts at first use.


class _MeasuredModel(PlainModel):
    instructions: int | None = None

    def invoke(self, subgraph: int) -> None:
        self.instructions = _meter().instructions(self.bare_call(subgraph))


class Model:
    """A model in the meter's thread.

    `measured` has the instructions of the last call, or None if a signature runner made it, and the heap that loading
    and all calls so far have left allocated.
    """

    def __init__(self, content: bytes, settings: dict[str, Any]) -> None:
        def load() -> None:
            _meter().model = _MeasuredModel(content, settings)

        _meter().run(functools.partial(setattr, _meter(), "model", None))
        self._entries = settings["entries"]
        self.measured: dict[str, Any] = {"instructions": None, "heap_bytes": 0}
        self._run(load)

    def call(self, key: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        _meter().model.instructions = None
        outputs: dict[str, np.ndarray] = self._run(lambda: _meter().model.call(key, inputs))
        self.measured["heap_bytes"] -= sum(value.nbytes for value in outputs.values())  # These are copies.
        return outputs

    def repeat(self, key: str, settings: dict[str, Any]) -> None:
        """Calls a signature once more, on the inputs of its last call."""
        self._run(lambda: _meter().model.invoke(self._entries[key]["subgraph"]))

    def _run(self, job: Callable[[], Any]) -> Any:
        def measured_job() -> Any:
            before, result = _meter().heap_bytes(), job()
            self.measured["heap_bytes"] += _meter().heap_bytes() - before
            self.measured["instructions"] = _meter().model.instructions
            return result

        return _meter().run(measured_job)
