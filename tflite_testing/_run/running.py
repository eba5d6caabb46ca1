"""Runs a reference's episodes on a device, and records the outputs. Nothing is judged here."""

import math
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import methodcaller

from tflite_testing._core.calls import Call
from tflite_testing._core.errors import Crash, ModelError, Unrunnable, Unsupported
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.protocol import Device, LoadedModel, RunFacts
from tflite_testing._inputs.schedule import FixedSchedule, Schedule
from tflite_testing._options.table import LONGEST_WAIT
from tflite_testing._reference.binding import Link
from tflite_testing._reference.interface import record_key
from tflite_testing._reference.reference import Reference
from tflite_testing._reference.store import StoreReader, StoreWriter
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers.child import WorkerObject
from tflite_testing._workers.worker import Worker

# Loading may have to import TensorFlow for Flex ops, which says nothing about a hang.
_LOAD_SECONDS = 120
# Once a model has hung, a part of it that takes this long is taken to hang too.
HANG_SECONDS = 10
_BATCH_BYTES = 1 << 20
_LOADING = Fact("while_loading", again=False)
# After a failure the other episodes still run, but not for ever: a crash costs a new worker, and a hang the timeout.
_MOST_FAILURES_IN_A_ROW, _MOST_CRASHES, _MOST_HANGS = 5, 10, 2

_Step = tuple[Call | None, Tensors]  # A call with its inputs, or None between episodes.


@dataclass(frozen=True)
class DeviceRun:
    """`failure` is the first. It came at `failed_call`, unless it was loading that failed."""

    store: StoreReader
    facts: RunFacts
    calls: int
    failure: Finding | None
    failed_call: Call | None
    hung: bool = False
    refused: bool = False  # The device says that it does not support the model.
    crashed: bool = False
    said: str = ""  # The runtime's own words, or the name of the signal.

    def outputs(self, call: Call) -> Tensors | None:
        """By the reference's names, as real values. None if the call was not made, or failed."""
        return self.store.get(record_key(call, stateless=False))


def run_on(device: Device, worker: Worker, model: Flatbuffer, reference: Reference) -> DeviceRun:
    return _Run(device, worker, model, reference).device_run()


class _Run:
    def __init__(self, device: Device, worker: Worker, model: Flatbuffer, reference: Reference) -> None:
        self._worker, self._reference, self._timeout = worker, reference, device.timeout
        self._loaded, self._latest = (
            WorkerObject(type(device).load, (device, model)),
            WorkerObject[dict[str, Tensors]](dict),
        )
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (its reader closes it)
        self._writer = StoreWriter(self._file, math.inf)
        self._upcoming, self._waiting = _steps(reference), deque[_Step]()
        self._calls = self._failures_in_a_row = 0
        self._when = _LOADING

    def device_run(self) -> DeviceRun:
        errors: list[ModelError | Crash] = []
        failure = failed_call = None
        while not errors or self._goes_on(errors):
            try:
                self._play_the_rest()
                break
            except (ModelError, Crash) as error:
                if not errors:
                    failure, failed_call = self._finding(error), self._waiting[0][0] if self._waiting else None
                errors.append(error)
                self._failures_in_a_row += 1
                self._skip_episode()
        self._writer.finish({})
        has_facts = self._when != _LOADING and self._worker.alive
        facts = self._worker.call(methodcaller("facts"), self._loaded) if has_facts else RunFacts()
        device_run = DeviceRun(StoreReader(self._file), facts, self._calls, failure, failed_call)
        if not errors:
            return device_run
        if isinstance(first := errors[0], Crash):
            return replace(device_run, hung=first.timed_out, crashed=True, said=first.said)
        return replace(device_run, refused=isinstance(first, Unsupported), said=first.said)

    def _play_the_rest(self) -> None:
        self._when = _LOADING
        self._worker.call(id, self._loaded, timeout=min(self._timeout + _LOAD_SECONDS, LONGEST_WAIT))
        links, feedback = self._reference.binding.links, self._reference.schedule.feedback
        while self._fill_batch():
            schedule = FixedSchedule({call: inputs for call, inputs in self._waiting if call}, feedback)
            order = [call for call, _ in self._waiting]
            self._worker.submit(_play, self._loaded, self._latest, links, schedule, order, answers=len(order))
            for call in order:
                self._when = Fact("on_sample", sample=call.describe()) if call else Fact("while_loading", again=True)
                outputs = self._worker.result(self._timeout)
                self._waiting.popleft()
                if call:
                    self._writer.put(record_key(call, stateless=False), outputs)
                    self._calls, self._failures_in_a_row = self._calls + 1, 0

    def _fill_batch(self) -> bool:
        """Sent one by one, calls would cost more than a small model."""
        size = 0 if not self._waiting else _BATCH_BYTES
        while size < _BATCH_BYTES and (step := next(self._upcoming, None)):
            self._waiting.append(step)
            size += sum(value.nbytes for value in step[1].values()) + 1024
        return bool(self._waiting)

    def _skip_episode(self) -> None:
        while self._fill_batch() and self._waiting[0][0]:
            self._waiting.popleft()

    def _goes_on(self, errors: list[ModelError | Crash]) -> bool:
        crashes = [error for error in errors if isinstance(error, Crash)]
        return not (
            self._when.name == _LOADING.name
            or isinstance(errors[-1], Unrunnable)
            or self._failures_in_a_row == _MOST_FAILURES_IN_A_ROW
            or len(crashes) == _MOST_CRASHES
            or sum(crash.timed_out for crash in crashes) == _MOST_HANGS
        )

    def _finding(self, error: ModelError | Crash) -> Finding:
        if isinstance(error, ModelError):
            return Finding(error.kind, "run", Fact("run_error", error=error.message, when=self._when))
        return Finding("run", "run", Fact("run_crash", crash=str(error), hung=error.timed_out, when=self._when))


def _steps(reference: Reference) -> Iterator[_Step]:
    for number, sequence in enumerate(reference.schedule.sequences()):
        if number:
            yield None, {}
        yield from ((call, reference.schedule.inputs(call)) for call in sequence if reference.makes(call))


def _play(
    loaded: LoadedModel,
    latest: dict[str, Tensors],
    links: dict[str, Link],
    schedule: Schedule,
    order: list[Call | None],
) -> Iterator[Tensors | None]:
    for call in order:
        if call is None:
            loaded.reset()
            latest.clear()
        else:
            latest[call.signature] = links[call.signature].invoke(loaded.invoke, schedule.fed_inputs(call, latest))
        yield latest[call.signature] if call else None
