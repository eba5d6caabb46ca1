"""Runs a reference's episodes on a device, and records the outputs. Nothing is judged here."""

import functools
import math
import tempfile
from dataclasses import dataclass
from operator import methodcaller

from tflite_testing._base.calls import Call
from tflite_testing._base.errors import ModelError
from tflite_testing._base.results import Finding
from tflite_testing._base.tensors import Tensors
from tflite_testing._devices.protocol import Device, LoadedModel, RunFacts
from tflite_testing._inputs.player import Player
from tflite_testing._model.flatbuffer import Flatbuffer
from tflite_testing._process.child import Resident
from tflite_testing._process.worker import Crash, Worker
from tflite_testing._reference.interface import record_key
from tflite_testing._reference.reference import Reference
from tflite_testing._reference.store import StoreReader, StoreWriter

# Loading may have to import TensorFlow for Flex ops, which says nothing about a hang.
_LOAD_SECONDS = 120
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
    invoke = functools.partial(worker.call, LoadedModel.invoke, loaded, timeout=timeout)
    file = tempfile.TemporaryFile()  # noqa: SIM115 (its reader closes it)
    writer = StoreWriter(file, math.inf)
    calls, failure, pending, when = 0, None, None, _LOADING
    try:
        worker.call(id, loaded, timeout=timeout + _LOAD_SECONDS)
        for number, episode in enumerate(reference.plan.episodes()):
            when = f"{_LOADING} again"
            if number:
                worker.call(methodcaller("reset"), loaded, timeout=timeout)
            player = Player(reference.plan, lambda key, inputs: reference.binding.links[key].invoke(invoke, inputs))
            for pending in filter(reference.makes, episode):
                when = f"on {pending.describe()}"
                writer.put(record_key(pending, stateless=False), player.run(pending, player.inputs(pending)))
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
