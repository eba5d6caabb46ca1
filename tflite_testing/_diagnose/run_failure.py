"""Finds the op that causes an error, a crash or a hang: by bisection, the last op of the shortest prefix that fails.

That op may only be the first to notice a wrong input. An earlier op is named instead if its output differs from the
reference's, and the failure goes away when the reference's value is substituted.
"""

import bisect
import contextlib
import re
import time
from collections.abc import Iterator

import numpy as np

from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import Cause, Diagnosis
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.host.devices import Xnnpack
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import cause_for_device
from tflite_testing._diagnose.case import (
    CannotTell,
    FailingCase,
    FailingGraph,
    TensorValues,
    op_and_layer,
    op_list,
    run_cut_model,
    wrong_op_diagnosis,
)
from tflite_testing._diagnose.context import Originals, TimedSearch, TracedReference
from tflite_testing._diagnose.distance import MAX_CORRECT_FLOAT_ERROR, decibels, noise_ratio, output_error
from tflite_testing._run.running import HANG_SECONDS, DeviceRun
from tflite_testing._run.session import Session
from tflite_testing._tflite.cutting import Cutter
from tflite_testing._tflite.flatbuffer import Op
from tflite_testing._tflite.layer_names import layer_of_op
from tflite_testing._workers.child import WorkerError

_MAX_SUBSTITUTIONS = 5


def diagnose_failure(case: FailingCase, device_run: DeviceRun, session: Session, originals: Originals) -> Diagnosis:
    """Finds the op at which the model fails to run. Never raises: a search that fails gives the cause "unknown"."""
    search = _RunFailureSearch(case, session, originals)
    try:
        return search.run(device_run.said, device_run.hung)
    except Exception as error:  # An error here must not change the verdict.
        return search.cannot_tell(error)


class _RunFailureSearch(TimedSearch):
    def run(self, runtime_error: str, is_hang: bool) -> Diagnosis:
        device, graph = self.case.device, FailingGraph(self.case)
        self._graph, self._is_hang, self._slowest = graph, is_hang, 0.0
        index = bisect.bisect_left(
            range(len(graph.ops)), True, key=lambda last: self._fails(device, graph.ops[: last + 1])
        )
        if index == len(graph.ops):
            raise CannotTell("the failure did not reproduce when the model was run in parts")
        if self._is_hang and self._slowest > self._timeout() / 4:
            raise CannotTell("the whole model is slow, so the timeout cannot be attributed to one op")
        failing, prefix = graph.ops[index], graph.ops[: index + 1]
        other = Xnnpack(device.options) if self.is_on_builtin else self.builtin
        cause, device_facts = cause_for_device(device), [Fact("fails_only_on", device=device.title, other=other.phrase)]
        if self._fails(other, prefix):
            cause, device_facts = "runtime", []
            if not is_hang and self.case.expected and (swapped := self.swapped_inputs(self._is_correct)):
                return swapped.with_facts(Fact("wrong_order_fails", op=failing.label))
        if (found := self._earlier_wrong_op(prefix, cause)) is None:
            op = graph.wrong_op(failing)
            facts = (
                Fact("failing_op", op=op_and_layer(op)),
                *self._inner_op(failing, runtime_error),
                *(self._scales(failing) if device.on_host else self._fused_with(prefix, cause)),
            )
            found = Diagnosis(cause, facts, op)
        return found.with_facts(*device_facts)

    def _is_correct(self, outputs: Tensors) -> bool:
        case = self.case
        names = case.expected.keys() & outputs.keys()
        if not case.quantized:
            return output_error(outputs, case.expected, names) <= MAX_CORRECT_FLOAT_ERROR
        return all(
            outputs[name].shape == case.expected[name].shape
            and decibels(noise_ratio(outputs[name], case.expected[name])) >= case.min_sqnr_db
            for name in names
        )

    def _timeout(self) -> float:
        return min(self.case.device.options.run_timeout, HANG_SECONDS)

    def _fails(self, device: Device, ops: list[Op], substitutes: TensorValues | None = None) -> bool:
        """Returns whether `ops` fail to run on `device`. A timeout counts only if the original failure was a hang."""
        try:
            self._run(device, ops, substitutes or {})
        except ModelError:
            return True
        except Crash as crash:
            if crash.timed_out and not (self._is_hang and self.seconds_left()):
                raise
            return True
        return False

    def _run(
        self, device: Device, ops: list[Op], substitutes: TensorValues, return_tensors: bool = False
    ) -> TensorValues:
        """Calls `_run_ops` in the device's worker. The timeout for a hang starts once the ops are loaded."""
        worker = self.session.worker_for(device)
        worker.submit(_run_ops, self.case, device, ops, substitutes, return_tensors, answers=2)
        worker.result(self.seconds_left())  # Loading may have to import TensorFlow.
        start = time.monotonic()
        values = worker.result(min(self._timeout() if self._is_hang else np.inf, self.seconds_left()))
        self._slowest = max(self._slowest, time.monotonic() - start)
        return values

    def _earlier_wrong_op(self, prefix: list[Op], cause: Cause) -> Diagnosis | None:
        """Finds an earlier op whose wrong output makes the last op of `prefix` fail."""
        failing, device = prefix[-1], self.case.device
        if not self._graph.ancestors(failing, prefix):
            return None
        for reference in self.traced_references():
            with contextlib.suppress(CannotTell, ModelError, Crash, WorkerError):
                values = self._run(device, prefix[:-1], {}, return_tensors=True)
                divergences = self.call_on_reference(reference, TracedReference.divergences, values, failing)
                for divergence in divergences[:_MAX_SUBSTITUTIONS]:
                    op, tensor = divergence.suspects[-1], divergence.tensor
                    substitutes = {index: values[index] for index in op.outputs if index in values}
                    substitutes[tensor] = self._graph.as_stored(tensor, divergence.expected).astype(
                        values[tensor].dtype
                    )
                    if not self._fails(device, [other for other in prefix if other != op], substitutes):
                        side: Cause = "conversion" if cause == "runtime" else cause
                        found = wrong_op_diagnosis(side, divergence.op, divergence.suspects, divergence.remarks)
                        return found.with_facts(Fact("later_op_fails", op=failing.label))
        return None

    def _inner_op(self, failing: Op, runtime_error: str) -> list[Fact]:
        """Returns a fact naming the op that failed inside a subgraph which `failing` calls, if the error identifies it.

        The runtime lists the nodes from the innermost outwards, each by its index in its own subgraph.
        """
        named = re.search(r"Node (?:number )?(\d+) \((\w+)\)", runtime_error)
        inner = [
            op
            for op in self.case.model.all_ops()
            if named and op.subgraph != failing.subgraph and (op.index, op.code.name) == (int(named[1]), named[2])
        ]
        if len(inner) != 1 or inner[0].code.name == failing.code.name:
            return []
        return [
            Fact(
                "failing_inner_op",
                op=inner[0].label,
                layer=layer_of_op(self.case.model, inner[0]) if inner[0].outputs else "(unnamed)",
            )
        ]

    def _fused_with(self, prefix: list[Op], cause: Cause) -> list[Fact]:
        """Returns a fact listing the earlier ops that must also run on the device for the last op to fail, if any."""
        if cause == "runtime" or len(prefix) == 1:
            return []
        values = self._run(self.builtin, prefix[:-1], {}, return_tensors=True)
        count = bisect.bisect_left(
            range(len(prefix) - 1), True, key=lambda more: self._fails(self.case.device, prefix[-1 - more :], values)
        )
        others = self._graph.ancestors(prefix[-1], prefix[-1 - count : -1])
        return [Fact("fails_only_with", ops=op_list(others))] if others else []

    def _scales(self, op: Op) -> list[Fact]:
        """Returns a fact with a quantized op's scales, since a kernel aborts on a ratio that it cannot represent."""
        inputs, outputs = (
            [quantization.scale for index in side if index >= 0 and (quantization := self._graph.quantization(index))]
            for side in (op.inputs, op.outputs)
        )
        return [Fact("failing_op_scales", inputs=inputs, outputs=outputs)] if inputs and outputs else []


def _run_ops(
    case: FailingCase, device: Device, ops: list[Op], substitutes: TensorValues, return_tensors: bool
) -> Iterator[TensorValues]:
    """Runs `ops` as a model of their own on the failing sample, after any earlier calls. Runs in the device's worker.

    `substitutes` gives values for the tensors that the ops read but do not compute. Yields an empty dict once the ops
    are loaded, and then a second dict, which with `return_tensors` holds their inputs and outputs.
    """
    graph = FailingGraph(case)
    cutter, read = Cutter(case.model, graph.subgraph), {index for op in ops for index in op.inputs}
    outputs = [index for op in ops for index in cutter.results(op) if return_tensors or index not in read]
    loaded = device.load(cutter.cut(ops, outputs))
    yield {}
    for inputs in (*case.earlier_inputs, case.inputs):
        values = run_cut_model(loaded, graph.stored_inputs(inputs) | substitutes)
    yield values if return_tensors else {}
