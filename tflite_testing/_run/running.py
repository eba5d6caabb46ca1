"""Runs a reference's call sequences on a device, and stores the outputs. Nothing is compared here."""

import math
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import methodcaller

from tflite_testing._core.binding import Link
from tflite_testing._core.calls import SEARCHED, Call
from tflite_testing._core.errors import Crash, ModelError, Unrunnable, Unsupported
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.protocol import Device, LoadedModel, RunFacts
from tflite_testing._inputs.schedule import FixedSchedule, Schedule
from tflite_testing._options.table import LONGEST_WAIT
from tflite_testing._reference.interface import record_key
from tflite_testing._reference.reference import Reference
from tflite_testing._reference.store import StoreReader, StoreWriter
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers.child import WorkerObject
from tflite_testing._workers.worker import Worker

# Extra time for loading, which may have to import TensorFlow for Flex ops.
_LOAD_SECONDS = 120
# Once a model has hung, a part of it that runs this long counts as hung too.
HANG_SECONDS = 10
_BATCH_BYTES = 1 << 20
_LOADING = Fact("while_loading", again=False)
# After a failure, the other call sequences still run, up to these limits: each crash costs a new worker, and each hang
# costs the whole timeout.
_MAX_FAILURES_IN_A_ROW, _MAX_CRASHES, _MAX_HANGS = 5, 10, 2

_Step = tuple[Call | None, Tensors]  # A call with its inputs. None resets the model between call sequences.


@dataclass(frozen=True)
class DeviceRun:
    """The outputs of a model on one device, and how the run went.

    `failure` is the first failure. It happened at `failed_call`, which is None if the model failed to load.
    """

    store: StoreReader
    facts: RunFacts
    calls: int
    failure: Finding | None
    failed_call: Call | None
    hung: bool = False
    refused: bool = False  # The device says that it does not support the model.
    crashed: bool = False
    said: str = ""  # The runtime's own error message, or the name of the signal.

    def outputs(self, call: Call) -> Tensors | None:
        """Returns a call's outputs, dequantized and under the reference's names, or None if it failed or never ran."""
        return self.store.get(record_key(call, stateless=False))


def run_on(device: Device, worker: Worker, model: Flatbuffer, reference: Reference, searched: bool) -> DeviceRun:
    """Runs the reference's calls on a device in `worker`. An error, crash or hang becomes the result's `failure`.

    The samples that a search has found are run only with `searched`.
    """
    return _Run(device, worker, model, reference, searched).device_run()


class _Run:
    """One run in progress. It sends calls to the worker in batches, and resumes after a failure."""

    def __init__(self, device: Device, worker: Worker, model: Flatbuffer, reference: Reference, searched: bool) -> None:
        self._worker, self._reference, self._timeout = worker, reference, device.timeout
        self._loaded = WorkerObject(type(device).load, (device, model))
        self._latest = WorkerObject[dict[str, Tensors]](dict)  # Each signature's latest outputs, for feedback.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (its reader closes it)
        self._writer = StoreWriter(self._file, math.inf)
        self._upcoming, self._waiting = _steps(reference, searched), deque[_Step]()
        self._calls = self._failures_in_a_row = 0
        self._when = _LOADING  # What the worker is doing, for the message if that fails.

    def device_run(self) -> DeviceRun:
        errors: list[ModelError | Crash] = []
        failure = failed_call = None
        while not errors or self._should_continue(errors):
            try:
                self._run_remaining()
                break
            except (ModelError, Crash) as error:
                if not errors:
                    failure, failed_call = self._finding(error), self._waiting[0][0] if self._waiting else None
                errors.append(error)
                self._failures_in_a_row += 1
                self._skip_sequence()
        self._writer.finish({})
        has_facts = self._when != _LOADING and self._worker.alive
        facts = self._worker.call(methodcaller("facts"), self._loaded) if has_facts else RunFacts()
        device_run = DeviceRun(StoreReader(self._file), facts, self._calls, failure, failed_call)
        if not errors:
            return device_run
        if isinstance(first := errors[0], Crash):
            return replace(device_run, hung=first.timed_out, crashed=True, said=first.said)
        return replace(device_run, refused=isinstance(first, Unsupported), said=first.said)

    def _run_remaining(self) -> None:
        """Loads the model if necessary, and runs the remaining calls. Raises ModelError or Crash at a failure."""
        self._when = _LOADING
        self._worker.call(id, self._loaded, timeout=min(self._timeout + _LOAD_SECONDS, LONGEST_WAIT))
        links, feedback = self._reference.binding.links, self._reference.schedule.feedback
        while self._fill_batch():
            schedule = FixedSchedule({call: inputs for call, inputs in self._waiting if call}, feedback)
            order = [call for call, _ in self._waiting]
            self._worker.submit(_run_batch, self._loaded, self._latest, links, schedule, order, answers=len(order))
            for call in order:
                self._when = Fact("on_sample", sample=call.describe()) if call else Fact("while_loading", again=True)
                outputs = self._worker.result(self._timeout)
                self._waiting.popleft()
                if call:
                    self._writer.put(record_key(call, stateless=False), outputs)
                    self._calls, self._failures_in_a_row = self._calls + 1, 0

    def _fill_batch(self) -> bool:
        """Queues the next batch if the queue is empty, and returns whether any call is waiting.

        Sending calls one by one would take longer than running a small model.
        """
        size = _BATCH_BYTES if self._waiting else 0
        while size < _BATCH_BYTES and (step := next(self._upcoming, None)):
            self._waiting.append(step)
            size += sum(value.nbytes for value in step[1].values()) + 1024
        return bool(self._waiting)

    def _skip_sequence(self) -> None:
        """Drops the remaining calls of the current call sequence."""
        while self._fill_batch() and self._waiting[0][0]:
            self._waiting.popleft()

    def _should_continue(self, errors: list[ModelError | Crash]) -> bool:
        crashes = [error for error in errors if isinstance(error, Crash)]
        return not (
            self._when.name == _LOADING.name
            or isinstance(errors[-1], Unrunnable)
            or self._failures_in_a_row == _MAX_FAILURES_IN_A_ROW
            or len(crashes) == _MAX_CRASHES
            or sum(crash.timed_out for crash in crashes) == _MAX_HANGS
        )

    def _finding(self, error: ModelError | Crash) -> Finding:
        if isinstance(error, ModelError):
            return Finding(error.kind, "run", Fact("run_error", error=error.message, when=self._when))
        return Finding("run", "run", Fact("run_crash", crash=str(error), hung=error.timed_out, when=self._when))


def _steps(reference: Reference, searched: bool) -> Iterator[_Step]:
    sequences = (sequence for sequence in reference.schedule.sequences() if searched or sequence[0].kind != SEARCHED)
    for number, sequence in enumerate(sequences):
        if number:
            yield None, {}
        yield from ((call, reference.schedule.inputs(call)) for call in sequence if reference.includes_call(call))


def _run_batch(
    loaded: LoadedModel,
    latest: dict[str, Tensors],
    links: dict[str, Link],
    schedule: Schedule,
    order: list[Call | None],
) -> Iterator[Tensors | None]:
    """Runs a batch of calls in the worker, and yields each one's outputs. None in `order` resets the model."""
    for call in order:
        if call is None:
            loaded.reset()
            latest.clear()
        else:
            latest[call.signature] = links[call.signature].invoke(loaded.invoke, schedule.fed_inputs(call, latest))
        yield latest[call.signature] if call else None
