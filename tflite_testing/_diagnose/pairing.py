"""Finds the tensor of the reference that a tensor of the model stands for.

The converter fuses, splits and renames ops, so names are only hints. Values and the graph's structure decide.
"""

from collections.abc import Iterable

import numpy as np

from tflite_testing._core.tensors import dtype_name
from tflite_testing._diagnose.case import FailingGraph
from tflite_testing._diagnose.distance import relative_error, widened
from tflite_testing._diagnose.trace import Trace
from tflite_testing._frameworks.graph import Edge
from tflite_testing._tflite.flatbuffer import Op
from tflite_testing._tflite.layer_names import does_the_job

_PROBES = 256  # So many values rule out nearly every tensor of the same size.
_SHORTLIST = 4
_MAX_FUSED_NODES = 10


class Pairing:
    """`values` are TFLite's tensors as real numbers; `edges` are the counterparts that have been accepted so far."""

    def __init__(self, trace: Trace, model: FailingGraph, activations: dict[int, np.ndarray]) -> None:
        self.trace = trace
        self.model = model
        self.values = {tensor: model.real(tensor, value) for tensor, value in activations.items()}
        self.edges = {
            tensor: trace.graph.inputs[name] for name, tensor in model.inputs.items() if name in trace.graph.inputs
        }
        self.output_edges = {tensor: trace.graph.outputs[name] for name, tensor in model.outputs.items()}
        self._by_size: dict[int, list[Edge]] = {}
        self._probed: dict[int, np.ndarray] = {}
        for edge, array in sorted(trace.arrays.items()):
            self._by_size.setdefault(array.size, []).append(edge)
        self._hints = trace.graph.hints(model.flatbuffer, model.subgraph, model.inputs)

    def results(self) -> list[tuple[Op, int]]:
        """Each op with each of its outputs, in the order that they run."""
        return [(op, tensor) for op in self.model.ops for tensor in op.outputs if tensor in self.values]

    def pins(self, op: Op) -> dict[Edge, np.ndarray]:
        """Our values in the place of the reference's, up to the op. Of two for one place, the op's own input wins."""
        producers = self.model.producers
        earlier = [tensor for tensor in self.edges if tensor not in producers or producers[tensor].index < op.index]
        return {self.edges[tensor]: self.values[tensor] for tensor in (*earlier, *self.lead_up(op)[0])}

    def lead_up(self, op: Op) -> tuple[list[int], list[Op]]:
        """The nearest paired tensors before an op, and the ops between them and it."""
        paired, between = [], {}
        pending = self.model.operands(op)
        while pending:
            tensor = pending.pop()
            producer = self.model.producers.get(tensor)
            if tensor in self.edges:
                paired.append(tensor)
            elif producer and producer.inputs and producer.index not in between:  # A handle computes nothing.
                between[producer.index] = producer
                pending += self.model.operands(producer)
        return paired, [between[index] for index in sorted(between)]

    def layer(self, op: Op, edge: Edge) -> str:
        """Returns the layer's name, preferring a source's node to a tensor, whose name may be the converter's."""
        return self.trace.name(edge) if self.trace.graph.has_own_names else self.model.layer(op, self.trace.name(edge))

    def error(self, tensor: int, edge: Edge) -> float:
        return relative_error(self.values[tensor], self.trace.arrays[edge])

    def nearest(self, tensor: int) -> list[Edge]:
        """The few tensors of the whole graph that are closest in value; among equals, the first still unpaired."""
        if tensor in self.output_edges:
            return [self.output_edges[tensor]]
        value = self.values[tensor]
        edges = self._by_size.get(value.size, [])
        if not edges:
            return []
        if value.size not in self._probed:
            self._probed[value.size] = np.stack([_probe(self.trace.arrays[edge]) for edge in edges])
        probed, probe = self._probed[value.size], _probe(value)
        distances = np.sum(np.abs(probed - probe) / (np.abs(probed) + np.abs(probe) + 1e-30), axis=1)
        taken = set(self.edges.values())
        order = np.lexsort((np.array([edge in taken for edge in edges]), distances))
        return self._fitting(tensor, [*self._named(tensor), *(edges[index] for index in order[:_SHORTLIST])])

    def candidates(self, op: Op, tensor: int) -> list[Edge]:
        """What the tensor may stand for, whatever its value: what it is named after, and what follows its inputs."""
        if tensor in self.output_edges:
            return [self.output_edges[tensor]]
        before = [self.edges[paired] for paired in self.lead_up(op)[0]]
        return self._fitting(tensor, [*self._named(tensor), *self.following(before), *before])

    def following(self, edges: Iterable[Edge]) -> list[Edge]:
        """The unpaired tensors that the reference computes next from these, as far as one fused op might reach."""
        taken = set(self.edges.values())
        found: list[Edge] = []
        for _ in range(_MAX_FUSED_NODES):
            nodes = sorted({node for edge in edges for node in self.trace.readers.get(edge, ())})
            edges = [edge for node in nodes for edge in self.trace.graph.nodes[node].outputs]
            edges = [edge for edge in edges if edge not in taken and edge not in found]
            found += edges
        return [edge for edge in found if edge in self.trace.arrays]

    def namesakes(self, op: Op, tensor: int) -> list[Edge]:
        """What the tensor is named after, provided that one of those ops does the kernel's job.

        The pieces of an op that the converter took apart bear its name too, and stand for nothing.
        """
        named = self._named(tensor)
        return named if any(does_the_job(self.trace.graph.nodes[edge.node].op, op.code.name) for edge in named) else []

    def _named(self, tensor: int) -> list[Edge]:
        return [edge for edge in self._hints.get(tensor, ()) if edge in self.trace.arrays]

    def _fitting(self, tensor: int, edges: list[Edge]) -> list[Edge]:
        return [edge for edge in dict.fromkeys(edges) if can_stand_for(self.values[tensor], self.trace.arrays[edge])]


def can_stand_for(value: np.ndarray, counterpart: np.ndarray) -> bool:
    return value.size == counterpart.size and _kind(value) == _kind(counterpart)


def _kind(array: np.ndarray) -> str:
    name = dtype_name(array)
    return next((kind for kind in ("float", "complex", "int") if kind in name), name)


def _probe(array: np.ndarray) -> np.ndarray:
    positions = np.random.default_rng(0).integers(array.size, size=_PROBES) if array.size > _PROBES else slice(None)
    values = array.ravel()[positions]
    if dtype_name(array) == "string":
        values = np.array([hash(value) for value in values])
    return np.clip(np.nan_to_num(widened(values).real), -1e100, 1e100)
