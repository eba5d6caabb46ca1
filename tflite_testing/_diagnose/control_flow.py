"""Follows the search for the first wrong op into the subgraphs of loops and conditionals, at any depth.

The search goes inside only if the op gets the same operands as the reference's node. Otherwise the first op to read a
wrong operand would take the blame. If it finds nothing there, the op that calls the subgraph stays the answer.
"""

import contextlib
import itertools
import time
from dataclasses import dataclass, replace
from typing import Any

from tflite_testing._core.findings import Fact
from tflite_testing._devices.protocol import Device
from tflite_testing._diagnose.case import DetailedDiagnosis, op_and_layer
from tflite_testing._diagnose.first_wrong_op import find_first_wrong_op
from tflite_testing._diagnose.lockstep import Lockstep, Round
from tflite_testing._diagnose.pairing import Pairing
from tflite_testing._frameworks.protocol import ControlFlow, Node
from tflite_testing._frameworks.tflite.source import CONTROL_FLOW, constant_value, control_flow_of
from tflite_testing._tflite.cutting import Cutter
from tflite_testing._tflite.flatbuffer import Op


@dataclass(frozen=True)
class InnerSearch:
    """Searches inside subgraphs, which it runs op by op on `device`. A loop is not followed past the `deadline`."""

    device: Device
    max_bytes: int
    deadline: float

    def find_innermost_wrong_op(self, pairing: Pairing) -> DetailedDiagnosis:
        """Returns a diagnosis that names the first wrong op of a float model, inside a subgraph if it is in one."""
        found = find_first_wrong_op(pairing)
        if found.wrong_edge is None:
            return found
        suspects = (found.diagnosis.op.index,) if found.diagnosis.op else found.diagnosis.suspects
        for op in (op for op in pairing.model.ops if op.index in suspects and op.code.name in CONTROL_FLOW):
            for node in pairing.trace.nodes_between(pairing.pins(op), found.wrong_edge):
                # No error may lose the answer so far. A subgraph that takes a table, for example, cannot run alone.
                with contextlib.suppress(Exception):
                    if inner := self._search_inside(pairing, op, node, found):
                        return inner
        return found

    def _search_inside(
        self, pairing: Pairing, op: Op, node: Node, outer: DetailedDiagnosis
    ) -> DetailedDiagnosis | None:
        """Searches the subgraphs of `op`, if the reference's `node` is its counterpart."""
        if node.flow is None or node.flow.kind != CONTROL_FLOW[op.code.name]:
            return None
        if (found := self._wrong_round(pairing, op, node, node.flow)) is None:
            return None
        role, wrong = found
        inside = wrong.pairing()
        inner = self.find_innermost_wrong_op(inside)
        if inner.diagnosis.cause == "unknown":
            return None
        caller = outer.diagnosis.op or pairing.model.wrong_op(op)
        iteration = wrong.number + 1 if node.flow.kind == "loop" else None
        place = Fact(
            "inside_subgraph", subgraph=inside.model.subgraph, role=role, op=op_and_layer(caller), iteration=iteration
        )
        diagnosis = inner.diagnosis.with_facts(place)
        if diagnosis.op:
            return replace(inner, diagnosis=diagnosis)
        # A diagnosis can list only suspects in the signature's own subgraph.
        return replace(outer, diagnosis=replace(outer.diagnosis, facts=diagnosis.facts, op=caller, suspects=()))

    def _wrong_round(self, pairing: Pairing, op: Op, node: Node, theirs: ControlFlow) -> tuple[str, Round] | None:
        """Returns the first round in which a subgraph of `op` differs from the node's, with the subgraph's role."""
        cutter, graph = Cutter(pairing.model.flatbuffer, op.subgraph), pairing.trace.graph
        ours = control_flow_of(cutter, op, self.device)
        assert ours is not None
        actual = ours.operands(
            [
                pairing.values[tensor] if tensor in pairing.values else constant_value(cutter, tensor, self.device)
                for tensor in cutter.inputs([op])
            ]
        )
        expected = theirs.operands(pairing.trace.operands(node, pairing.pins(op)))
        tensors, branch = op.inputs, 0
        if ours.kind == "conditional":
            branch = int(actual[0].item())
            if branch != int(graph.array(expected[0]).item()):  # type: ignore[union-attr]
                return None
            tensors, actual, expected = tensors[1:], actual[1:], expected[1:]
        lockstep = Lockstep(_by_position(actual), _by_position(expected), graph, self.max_bytes)
        has_opaque_operands = any(graph.array(value) is None for value in expected)  # Such as tensor lists.
        for tensor, matches in zip(tensors, lockstep.candidates.values(), strict=True):
            is_right = matches or (has_opaque_operands and tensor in pairing.counterparts)
            if pairing.model.is_activation(tensor) and not is_right:
                return None
        if ours.kind == "loop":
            return self._wrong_iteration(lockstep, ours, theirs)
        model, reference = lockstep.run(ours.graph(branch), theirs.graph(branch))
        comparable = [name for name, edge in reference.graph.outputs.items() if edge in reference.arrays]
        lockstep.compare(0, model, reference, dict.fromkeys(model.graph.outputs, comparable))
        role = "body" if ours.kind == "call" else "then" if branch else "else"
        return (role, lockstep.wrong) if lockstep.wrong else None

    def _wrong_iteration(self, lockstep: Lockstep, ours: ControlFlow, theirs: ControlFlow) -> tuple[str, Round] | None:
        for number in itertools.count():
            model, reference = lockstep.run(ours.graph(0), theirs.graph(0))
            goes_on = [bool(trace.outputs()["0"].all()) for trace in (model, reference)]
            if any(goes_on) and not all(goes_on):
                if not lockstep.wrong:
                    lockstep.compare(number, model, reference, {"0": ["0"]})
                    return ("condition", lockstep.wrong) if lockstep.wrong else None
            elif all(goes_on):
                lockstep.compare(number, *lockstep.run(ours.graph(1), theirs.graph(1)), {}, carries=True)
            if not all(goes_on) or lockstep.is_settled or time.monotonic() > self.deadline:
                break
        return ("body", lockstep.wrong) if lockstep.wrong else None


def _by_position(values: list[Any]) -> dict[str, Any]:
    return {str(position): value for position, value in enumerate(values)}
