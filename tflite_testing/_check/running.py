"""Runs a reference's episodes on a device, and records the outputs. Nothing is judged here."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from operator import methodcaller

from tflite_testing._base.calls import Call
from tflite_testing._base.errors import ModelError
from tflite_testing._base.results import Finding
from tflite_testing._base.tensors import Tensors
from tflite_testing._devices.protocol import Device, LoadedModel, RunFacts
from tflite_testing._inputs.plan import FixedPlan, Plan
from tflite_testing._model.flatbuffer import Flatbuffer
from tflite_testing._process.child import Resident
from tflite_testing._process.worker import Crash, Worker
from tflite_testing._reference.binding import Link
from tflite_testing._reference.interface import record_key
from tflite_testing._reference.reference import Reference
from tflite_testing._reference.store import StoreReader, StoreWriter

# Loading may have to import TensorFlow for Flex ops, which says nothing about a hang.
_LOAD_SECONDS = 120
_BATCH_BYTES = 1 << 20
_LOADING = "while loading the model"


@dataclass(frozen=True)
class Recording:
    """With a `failure`, the outputs end early: at `failed_call`, unless it was loading that failed."""

    store: StoreReader
    facts: RunFacts
    calls: int
    failure: Finding | None
    failed_call: Call | None

    def outputs(self, call: Call) -> Tensors | None:
        """By the reference's names, as real values. None if the call was not made."""
        return self.store.get(record_key(call, stateless=False))


def run_on(device: Device, worker: Worker, model: Flatbuffer, reference: Reference) -> Recording:
    loaded, timeout = Resident(type(device).load, (device, model)), device.options.run_timeout
    file = tempfile.TemporaryFile()  # noqa: SIM115 (its reader closes it)
    writer, latest = StoreWriter(file, math.inf), Resident[dict[str, Tensors]](dict)
    calls, failure, pending, when = 0, None, None, _LOADING
    try:
        worker.call(id, loaded, timeout=timeout + _LOAD_SECONDS)
        for steps in _batches(reference):
            plan = FixedPlan({call: inputs for call, inputs in steps if call}, reference.plan.feedback)
            order = [call for call, _ in steps]
            worker.submit(_play, loaded, latest, reference.binding.links, plan, order, answers=len(order))
            for pending in order:
                when = f"on {pending.describe()}" if pending else f"{_LOADING} again"
                outputs = worker.result(timeout)
                if pending:
                    writer.put(record_key(pending, stateless=False), outputs)
                    calls += 1
        pending = None
    except ModelError as error:
        failure = Finding(error.kind, f"{error.message.rstrip('.')} ({when}).")
    except Crash as crash:
        advice = " If it is only slow, raise --run_timeout." if crash.timed_out else ""
        failure = Finding("run", f"The interpreter {crash} {when}.{advice}")
    writer.finish({})
    facts = worker.call(methodcaller("facts"), loaded) if when != _LOADING and worker.alive else RunFacts()
    return Recording(StoreReader(file), facts, calls, failure, pending)


def _batches(reference: Reference) -> Iterator[list[tuple[Call | None, Tensors]]]:
    """Calls with their inputs, and None between episodes. Sent one by one, they would cost more than a small model."""
    steps: list[tuple[Call | None, Tensors]] = []
    size = 0
    for number, episode in enumerate(reference.plan.episodes()):
        for call in [None] * bool(number) + list(filter(reference.makes, episode)):
            steps.append((call, reference.plan.inputs(call) if call else {}))
            if (size := size + sum(value.nbytes for value in steps[-1][1].values()) + 1024) > _BATCH_BYTES:
                yield steps
                steps, size = [], 0
    yield steps


def _play(
    loaded: LoadedModel, latest: dict[str, Tensors], links: dict[str, Link], plan: Plan, order: list[Call | None]
) -> Iterator[Tensors | None]:
    for call in order:
        if call is None:
            loaded.reset()
            latest.clear()
        else:
            latest[call.signature] = links[call.signature].invoke(loaded.invoke, plan.fed_inputs(call, latest))
        yield latest[call.signature] if call else None
