"""What every search for a cause works with: the failing case, workers, a deadline, and correct models to compare."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from tflite_testing._compare.thresholds import DEFAULT_MIN_SQNR_DB
from tflite_testing._core.binding import Link, bind
from tflite_testing._core.errors import Crash, Killed, ModelError, RequestError
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import Diagnosis, OutputResult
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.protocol import Device
from tflite_testing._diagnose.case import (
    CannotTell,
    DetailedDiagnosis,
    FailingCase,
    FailingElements,
    FailingGraph,
    TensorValues,
    entry_point,
    unknown_cause,
)
from tflite_testing._diagnose.control_flow import InnerSearch
from tflite_testing._diagnose.distance import MAX_CORRECT_FLOAT_ERROR, output_error
from tflite_testing._diagnose.first_wrong_op import Divergence, find_divergences
from tflite_testing._diagnose.noise_ranking import rank_quantization_noise
from tflite_testing._diagnose.pairing import Pairing, Trace
from tflite_testing._diagnose.state import find_wrong_update
from tflite_testing._diagnose.swapped_inputs import other_orders, run_in_other_orders, swapped_inputs_diagnosis
from tflite_testing._frameworks.protocol import Graph, NoGraph, Source
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._frameworks.tflite.source import TfliteGraph
from tflite_testing._inputs.schedule import FixedSchedule
from tflite_testing._options.table import DeviceOptions
from tflite_testing._run.session import Check, Session
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._workers.child import WorkerError, WorkerObject

# What a call to a worker may raise. A diagnosis goes on without the answer, since it must not change the verdict.
WORKER_CALL_ERRORS = (Crash, Killed, WorkerError, ModelError, RequestError)

_MAX_RIGHT_CALLS, _MAX_SCANNED_CALLS = 6, 128
_FRACTION_OF_TIME_FOR_ORDERS = 0.1

T = TypeVar("T")


@dataclass(frozen=True)
class Originals:
    """The correct models whose intermediate tensors the failing model can be compared with.

    `float_model` returns a TFLite model that should agree with the reference, or None. It may run a conversion.
    """

    source: OpenSource | None = None
    float_model: Callable[[], Flatbuffer | None] = lambda: None


class TracedReference:
    """A source or a float TFLite model, with all its intermediate tensors for the failing sample. Lives in a worker."""

    def __init__(self, original: Source | Flatbuffer, case: FailingCase) -> None:
        self._original, self._case = original, case
        self._builtin = BuiltinKernels(DeviceOptions(host_custom_ops=case.device.options.host_custom_ops))
        graph = self._graph_of(case.link)
        if not graph.outputs.keys() >= set(case.wrong_outputs):
            raise CannotTell("the reference does not compute the wrong output from its inputs")
        self._trace = Trace(graph, case.inputs, case.budget.memory_bytes // 2)

    def outputs(self) -> Tensors:
        return self._trace.outputs()

    def compare(self, activations: TensorValues, seconds: float) -> DetailedDiagnosis:
        """Finds the first wrong op from a float model's activations, or ranks a quantized model's ops by their noise.

        Only the ranking, and the search through a loop's iterations, are limited to `seconds`.
        """
        pairing = self._pairing(activations)
        if self._case.quantized:
            return rank_quantization_noise(pairing, self._case, seconds)
        return self._inner_search(seconds).find_innermost_wrong_op(pairing)

    def wrong_update(self, seconds: float) -> DetailedDiagnosis | None:
        """Finds the first wrong op of a float model with variables, in any call up to the failing one."""
        return find_wrong_update(self._case, self._graph_of, self._inner_search(seconds))

    def divergences(self, activations: TensorValues, failing: Op) -> list[Divergence]:
        """Returns the model's tensors upstream of the `failing` op that differ from this reference's."""
        return find_divergences(self._pairing(activations), failing, self._case.quantized)

    def _pairing(self, activations: TensorValues) -> Pairing:
        return Pairing(self._trace, FailingGraph(self._case), activations)

    def _inner_search(self, seconds: float) -> InnerSearch:
        return InnerSearch(self._builtin, self._case.budget.memory_bytes // 4, time.monotonic() + seconds)

    def _graph_of(self, link: Link) -> Graph:
        """Returns the reference's graph of a signature, with the reference's names for inputs and outputs."""
        original, signature = self._original, link.reference
        if not isinstance(original, Flatbuffer):
            try:
                graph = original.graph_of(signature.key)
            except NoGraph as reason:
                raise CannotTell(str(reason)) from None
            return graph.in_form_of(self._case.source_link or link)
        binding = bind({signature.key: signature}, original.signatures(), all_outputs=False, resize=True)
        if not binding.runnable or binding.links[signature.key].moved:
            raise CannotTell("the float model has different inputs")
        return TfliteGraph(original, entry_point(original, binding.links[signature.key]), self._builtin)


class TimedSearch:
    """The base of the searches for a mismatch's cause and a run failure's. It calls workers, under one deadline."""

    def __init__(self, case: FailingCase, session: Session, originals: Originals) -> None:
        self.case, self.session, self.originals = case, session, originals
        self.builtin = BuiltinKernels(case.device.options)
        self._deadline = time.monotonic() + case.budget.seconds

    @property
    def is_on_builtin(self) -> bool:
        return self.case.device.name == self.builtin.name

    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def call_on_device(self, device: Device, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function(case, device, *arguments)` in the device's worker."""
        worker = self.session.worker_for(device)
        return worker.call(function, self.case, device, *arguments, timeout=self.seconds_left())

    def call_on_reference(
        self, reference: WorkerObject[TracedReference], method: Callable[..., T], *arguments: Any
    ) -> T:
        """Calls a method of a traced reference, in the worker that holds it."""
        return self.session.worker().call(method, reference, *arguments, timeout=self.seconds_left())

    def traced_references(self) -> Iterator[WorkerObject[TracedReference]]:
        """Yields the float model and then the source, where they exist, as references to compare tensors with.

        The float model comes first because its ops match the tested model's more closely. A source may have one node
        for many ops, and a source from jax2tf has one for all of them.
        """
        float_model = self.originals.float_model()
        if float_model and not self.case.model.has_bytes_of(float_model.content):
            yield WorkerObject(TracedReference, (float_model, self.case))
        if self.originals.source:
            yield WorkerObject(TracedReference, (self.originals.source.loaded, self.case))

    def swapped_inputs(self, is_correct: Callable[[Tensors], bool]) -> Diagnosis | None:
        """Returns a diagnosis if the builtin kernels give correct outputs once some inputs are exchanged."""
        if not other_orders(self.case):
            return None
        with contextlib.suppress(*WORKER_CALL_ERRORS):
            seconds = self.seconds_left() * _FRACTION_OF_TIME_FOR_ORDERS
            for order, outputs in self.call_on_device(self.builtin, run_in_other_orders, seconds):
                if is_correct(outputs):
                    return swapped_inputs_diagnosis(self.case, order)
        return None

    def cannot_tell(self, error: Exception) -> Diagnosis:
        """Returns a diagnosis that names no op, and gives `error` as the reason why the search ended."""
        if isinstance(error, CannotTell):
            return unknown_cause(str(error))
        if isinstance(error, Crash):
            if error.timed_out:
                return unknown_cause(Fact("search_timed_out", seconds=self.case.budget.seconds))
            return unknown_cause(Fact("search_crashed", crash=str(error)))
        last_line = str(error).strip().rpartition("\n")[2]
        return unknown_cause(Fact("search_failed", error=last_line.rstrip(".") or type(error).__name__))


def failing_case(check: Check, schedule: FixedSchedule, wrong: list[OutputResult]) -> FailingCase:
    """Builds the failing case for the last call of `schedule`, with `wrong` as the outputs to explain."""
    call, latest, calls = schedule.sequence[-1], dict[str, Tensors](), []
    for earlier in schedule.sequence:
        if link := check.reference.binding.links.get(earlier.signature):
            # In a rollout, the reference's own earlier outputs are fed back, not the model's.
            calls.append((link.in_model_form(), link.to_model("inputs", schedule.fed_inputs(earlier, latest))))
        latest[earlier.signature] = check.reference.expected(earlier) or {}
    link = check.reference.binding.links[call.signature]
    expected, actual = latest[call.signature], check.device_run.outputs(call) or {}
    criteria = {
        name: criterion for (key, name), criterion in check.comparison.criteria.items() if key == call.signature
    }
    minimums_db = [
        criterion.limits.min_sqnr_db or DEFAULT_MIN_SQNR_DB[criterion.numerics.quantization]
        for criterion in [criteria[output.name] for output in wrong] or criteria.values()
        if criterion.numerics.quantization
    ]
    failing_elements = {}
    for output in wrong:
        worst = check.comparison.worst_samples.get((call.signature, output.name))
        profile = criteria[output.name].profile
        if worst and profile and worst.places is not None and worst.expected.shape == expected[output.name].shape:
            offset = profile.offset(worst.places.shape) if call.ordinary else 0.0
            mask, offset = (
                link.layout_to_model("outputs", output.name, np.asarray(part)) for part in (worst.places, offset)
            )
            failing_elements[output.name] = FailingElements(mask, offset)
    audit = check.audit if check.audit and check.audit.passed else None
    case = FailingCase(
        model=check.model,
        device=check.device,
        link=calls[-1][0],
        source_link=link,
        inputs=calls[-1][1],
        expected=link.to_model("outputs", {name: expected[name] for name in expected if name in actual or not actual}),
        actual=link.to_model("outputs", actual),
        wrong_outputs=tuple(output.name for output in wrong),
        quantized=bool(minimums_db),
        min_sqnr_db=max(minimums_db, default=0.0),
        failing_elements=failing_elements,
        constants_are_right=bool(audit and audit.wiring),
        kernel_audit="complete" if check.rounds_correctly else "passed" if audit and audit.ops else "none",
        call=call,
        earlier_calls=tuple(calls[:-1]),
    )
    right = _right_inputs(check, call.signature) if other_orders(case) else ()
    return replace(case, right_inputs=tuple(itertools.islice(right, _MAX_RIGHT_CALLS)))


def _right_inputs(check: Check, key: str) -> Iterator[Tensors]:
    """Yields the inputs of calls of the signature `key` that have right outputs, each with other outputs."""
    reference, seen = check.reference, set()
    calls = [call for call in reference.schedule.calls() if call.signature == key and call.fresh]
    for call in calls[:: len(calls) // _MAX_SCANNED_CALLS + 1]:
        expected, actual = reference.expected(call), check.device_run.outputs(call)
        if expected and actual and output_error(actual, expected, actual.keys() & expected) <= MAX_CORRECT_FLOAT_ERROR:
            if (values := hash(b"".join(value.tobytes() for value in actual.values()))) not in seen:
                yield reference.binding.links[key].to_model("inputs", reference.schedule.inputs(call))
            seen.add(values)
