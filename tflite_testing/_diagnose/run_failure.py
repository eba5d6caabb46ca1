"""Finds the op behind an error, a crash or a hang, by bisection: the shortest head of the model that fails.

That op may only be the first to notice. An earlier one is blamed instead if the failure goes when its result is
replaced by the reference's.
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
from tflite_testing._devices.host.devices import Xnnpack
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import side_of
from tflite_testing._diagnose.case import CannotTell, FailingCase, FailingGraph, blame, op_and_layer, op_list
from tflite_testing._diagnose.context import Inquiry, Investigation, Originals
from tflite_testing._run.running import HANG_SECONDS, DeviceRun
from tflite_testing._run.session import Session
from tflite_testing._tflite.cutting import PART, Cutter
from tflite_testing._tflite.flatbuffer import Op
from tflite_testing._tflite.layer_names import layer_name
from tflite_testing._workers.child import WorkerError

_MOST_CURES = 5

_Values = dict[int, np.ndarray]


def diagnose_failure(case: FailingCase, device_run: DeviceRun, session: Session, originals: Originals) -> Diagnosis:
    """Never raises."""
    inquiry = _Failure(case, session, originals)
    try:
        return inquiry.diagnosis(device_run.said, device_run.hung)
    except Exception as error:  # Whatever goes wrong here, the verdict stands.
        return inquiry.cannot_tell(error)


class _Failure(Inquiry):
    def diagnosis(self, said: str, is_hang: bool) -> Diagnosis:
        device, graph = self.case.device, FailingGraph(self.case)
        self._graph, self._is_hang, self._slowest = graph, is_hang, 0.0
        index = bisect.bisect_left(
            range(len(graph.ops)), True, key=lambda last: self._fails(device, graph.ops[: last + 1])
        )
        if index == len(graph.ops):
            raise CannotTell("the failure did not come back when the model was run in parts")
        if self._is_hang and self._slowest > self._timeout() / 4:
            raise CannotTell("the model is slow throughout")
        failing, head = graph.ops[index], graph.ops[: index + 1]
        other = Xnnpack(device.options) if self.is_on_builtin else self.builtin
        cause, sides = side_of(device), [Fact("fails_only_on", device=device.title, other=other.phrase)]
        if self._fails(other, head):
            cause, sides = "runtime", []
        if (found := self._earlier_fault(head, cause)) is None:
            op = graph.wrong_op(failing)
            facts = (
                Fact("failing_op", op=op_and_layer(op)),
                *self._inner_op(failing, said),
                *(self._scales(failing) if device.on_host else self._fused_with(head, cause)),
            )
            found = Diagnosis(cause, facts, op)
        return found.with_facts(*sides)

    def _timeout(self) -> float:
        return min(self.case.device.options.run_timeout, HANG_SECONDS)

    def _fails(self, device: Device, ops: list[Op], cure: _Values | None = None) -> bool:
        try:
            self._run(device, ops, cure or {})
        except ModelError:
            return True
        except Crash as crash:
            if crash.timed_out and not (self._is_hang and self.seconds_left()):
                raise
            return True
        return False

    def _run(self, device: Device, ops: list[Op], cure: _Values, shows_all: bool = False) -> _Values:
        worker = self.session.worker_for(device)
        worker.submit(_run_head, self.case, device, ops, cure, shows_all, answers=2)
        worker.result(self.seconds_left())  # Loading may have to import TensorFlow.
        start = time.monotonic()
        values = worker.result(min(self._timeout() if self._is_hang else np.inf, self.seconds_left()))
        self._slowest = max(self._slowest, time.monotonic() - start)
        return values

    def _earlier_fault(self, head: list[Op], cause: Cause) -> Diagnosis | None:
        failing, device = head[-1], self.case.device
        if not self._graph.leading_to(failing, head):
            return None
        for investigation in self.investigations():
            with contextlib.suppress(CannotTell, ModelError, Crash, WorkerError):
                values = self._run(device, head[:-1], {}, shows_all=True)
                for one in self.ask(Investigation.departures, investigation, values, failing)[:_MOST_CURES]:
                    op = one.suspects[-1]
                    cure = {index: values[index] for index in op.outputs if index in values}
                    cure[one.tensor] = self._graph.stored(one.tensor, one.right).astype(values[one.tensor].dtype)
                    if not self._fails(device, [other for other in head if other != op], cure):
                        found = blame("conversion" if cause == "runtime" else cause, one.op, one.suspects, one.remarks)
                        return found.with_facts(Fact("later_op_fails", op=failing.label))
        return None

    def _inner_op(self, failing: Op, said: str) -> list[Fact]:
        """The runtime names the nodes from the innermost outwards, each by its index in its own subgraph."""
        named = re.search(r"Node (?:number )?(\d+) \((\w+)\)", said)
        inner = [
            op
            for op in self.case.model.all_ops()
            if named and op.subgraph != failing.subgraph and (op.index, op.code.name) == (int(named[1]), named[2])
        ]
        if len(inner) != 1 or inner[0].code.name == failing.code.name:
            return []
        return [Fact("failing_inner_op", op=inner[0].label, layer=layer_name(inner[0].layer))]

    def _fused_with(self, head: list[Op], cause: Cause) -> list[Fact]:
        """A device may fail on a pattern of ops, of which this is only the last."""
        if cause == "runtime" or len(head) == 1:
            return []
        values = self._run(self.builtin, head[:-1], {}, shows_all=True)
        count = bisect.bisect_left(
            range(len(head) - 1), True, key=lambda more: self._fails(self.case.device, head[-1 - more :], values)
        )
        others = self._graph.leading_to(head[-1], head[-1 - count : -1])
        return [Fact("fails_only_with", ops=op_list(others))] if others else []

    def _scales(self, op: Op) -> list[Fact]:
        """A kernel aborts on a ratio of scales that it cannot represent."""
        inputs, outputs = (
            [grid.scale for index in side if index >= 0 and (grid := self._graph.quantization(index))]
            for side in (op.inputs, op.outputs)
        )
        return [Fact("failing_op_scales", inputs=inputs, outputs=outputs)] if inputs and outputs else []


def _run_head(case: FailingCase, device: Device, ops: list[Op], cure: _Values, shows_all: bool) -> Iterator[_Values]:
    """In the device's worker. It answers once it has loaded the ops, and then with their inputs and results."""
    graph = FailingGraph(case)
    cutter, read = Cutter(case.model, graph.subgraph), {index for op in ops for index in op.inputs}
    outputs = [index for op in ops for index in cutter.results(op) if shows_all or index not in read]
    loaded = device.load(cutter.cut(ops, outputs))
    yield {}
    for inputs in (*case.earlier, case.inputs):
        known = graph.stored_inputs(inputs) | cure
        results = loaded.invoke(PART, {name: known[int(name)] for name in loaded.signatures[PART].inputs})
    yield known | {int(name): value for name, value in results.items()} if shows_all else {}
