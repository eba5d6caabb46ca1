"""What every diagnosis has at hand: workers, a deadline, and the forms of the reference that can be looked into.

The part of a diagnosis that looks inside the reference. It lives in a worker.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tflite_testing._compare.thresholds import FLOORS_DB
from tflite_testing._core.errors import Crash
from tflite_testing._core.findings import Fact, Statement
from tflite_testing._core.results import Diagnosis, OutputResult
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.protocol import Device
from tflite_testing._diagnose.case import CannotTell, FailingCase, FailingGraph, Lead, Part, no_blame
from tflite_testing._diagnose.first_wrong_op import Departure, find_departures, find_first_wrong_op
from tflite_testing._diagnose.noise_ranking import rank_quantization_noise
from tflite_testing._diagnose.pairing import Pairing, Trace
from tflite_testing._frameworks.protocol import Graph, NoGraph, Source
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._frameworks.tflite.source import TfliteGraph
from tflite_testing._inputs.schedule import FixedSchedule
from tflite_testing._options.table import DeviceOptions
from tflite_testing._reference.binding import bind
from tflite_testing._run.session import Check, Session
from tflite_testing._tflite.flatbuffer import EntryPoint, Flatbuffer, Op
from tflite_testing._workers.child import WorkerObject

_Activations = dict[int, np.ndarray]


class Investigation:
    """`original` is a loaded source or a TFLite model."""

    def __init__(self, original: Source | Flatbuffer, case: FailingCase) -> None:
        try:
            if isinstance(original, Flatbuffer):
                graph = _graph_of_file(original, case)
            else:
                graph = original.graph_of(case.link.reference.key)
        except NoGraph as reason:
            raise CannotTell(str(reason)) from None
        if not graph.outputs.keys() >= set(case.wrong_outputs):
            raise CannotTell("the reference does not compute the wrong output from its inputs")
        self._case, self._trace = case, Trace(graph, case.inputs, case.budget.memory_bytes // 2)

    def fresh_reference(self) -> Tensors:
        return self._trace.outputs()

    def compare(self, activations: _Activations, seconds: float) -> Lead:
        pairing = Pairing(self._trace, FailingGraph(self._case), activations)
        if self._case.quantized:
            return rank_quantization_noise(pairing, self._case, seconds)
        return find_first_wrong_op(pairing)

    def departures(self, activations: _Activations, failing: Op) -> list[Departure]:
        return find_departures(
            Pairing(self._trace, FailingGraph(self._case), activations), failing, self._case.quantized
        )


def _graph_of_file(model: Flatbuffer, case: FailingCase) -> Graph:
    """Returns the failing signature in another TFLite model, with the reference's names for inputs and outputs."""
    signature = case.link.reference
    binding = bind({signature.key: signature}, model.signatures(), all_outputs=False, resize=True)
    if not binding.runnable:
        raise CannotTell("the float model has other inputs")
    link = binding.links[signature.key]
    entry = model.entries[link.model_key]
    inputs = {name: entry.inputs[spec.name] for name, spec in link.inputs.items()}
    outputs = {name: entry.outputs[spec.name] for name, spec in link.outputs.items()}
    device = BuiltinKernels(DeviceOptions(host_custom_ops=case.device.options.host_custom_ops))
    return TfliteGraph(model, EntryPoint(entry.subgraph, inputs, outputs), device)


T = TypeVar("T")


@dataclass(frozen=True)
class Originals:
    """`float_model` gives a TFLite model that should agree with the reference, if there is one. It may convert."""

    source: OpenSource | None = None
    float_model: Callable[[], Flatbuffer | None] = lambda: None


class Inquiry:
    def __init__(self, case: FailingCase, session: Session, originals: Originals) -> None:
        self.case, self.session, self.originals = case, session, originals
        self.builtin = BuiltinKernels(case.device.options)
        self._deadline = time.monotonic() + case.budget.seconds

    @property
    def is_on_builtin(self) -> bool:
        return self.case.device.name == self.builtin.name

    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def on(self, device: Device, function: Callable[..., T], *more: Any) -> T:
        return self.session.worker_for(device).call(function, self.case, device, *more, timeout=self.seconds_left())

    def investigations(self) -> Iterator[WorkerObject[Investigation]]:
        """The float form first: it has a step for each of the model's ops, where a source may have one for them all."""
        form = self.originals.float_model()
        if form and not self.case.model.has_bytes_of(form.content):
            yield WorkerObject(Investigation, (form, self.case))
        if self.originals.source:
            yield WorkerObject(Investigation, (self.originals.source.loaded, self.case))

    def ask(self, question: Callable[..., T], investigation: WorkerObject[Investigation], *more: Any) -> T:
        return self.session.worker().call(question, investigation, *more, timeout=self.seconds_left())

    def cannot_tell(self, error: Exception) -> Diagnosis:
        return no_blame(self._reason(error))

    def _reason(self, error: Exception) -> Statement:
        if isinstance(error, CannotTell):
            return str(error)
        if isinstance(error, Crash):
            if error.timed_out:
                return Fact("search_timed_out", seconds=self.case.budget.seconds)
            return Fact("search_crashed", crash=str(error))
        last_line = str(error).strip().rpartition("\n")[2]
        return Fact("search_failed", error=last_line.rstrip(".") or type(error).__name__)


def failing_case(check: Check, schedule: FixedSchedule, wrong: list[OutputResult]) -> FailingCase:
    """`schedule` ends with the failing call."""
    call, latest, inputs = schedule.sequence[-1], dict[str, Tensors](), []
    for (
        one
    ) in schedule.sequence:  # In a rollout, the inputs are as the reference had them: with its own earlier outputs.
        inputs += [schedule.fed_inputs(one, latest)] if one.signature == call.signature else []
        latest[one.signature] = check.reference.expected(one) or {}
    expected, actual = latest[call.signature], check.device_run.outputs(call) or {}
    judged = {name: one for (key, name), one in check.comparison.criteria.items() if key == call.signature}
    criteria = {output.name: judged[output.name] for output in wrong} or judged
    floors = [
        one.limits.min_sqnr_db or FLOORS_DB[one.numerics.quantization]
        for one in criteria.values()
        if one.numerics.quantization
    ]
    parts = {}
    for output in wrong:
        worst_sample, profile = (
            check.comparison.worst_samples.get((call.signature, output.name)),
            judged[output.name].profile,
        )
        if (
            worst_sample
            and profile
            and worst_sample.places is not None
            and worst_sample.expected.shape == expected[output.name].shape
        ):
            parts[output.name] = Part(
                worst_sample.places, profile.offset(worst_sample.places.shape) if call.ordinary else 0.0
            )
    return FailingCase(
        model=check.model,
        device=check.device,
        link=check.reference.binding.links[call.signature],
        inputs=inputs[-1],
        expected={name: expected[name] for name in actual if name in expected},
        actual=actual,
        wrong_outputs=tuple(output.name for output in wrong),
        quantized=bool(floors),
        min_sqnr_db=max(floors, default=0.0),
        parts=parts,
        call=call,
        earlier=tuple(inputs[:-1]),
    )
