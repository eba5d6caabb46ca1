"""Finds the tensor of the reference that a tensor of the model stands for.

The converter fuses, splits and renames ops, so names are only hints. Values and the graph's structure decide.

Every tensor that the reference computes for one sample, and what would follow if some of them were different.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from tflite_testing._core.errors import InputsRejected
from tflite_testing._core.tensors import Tensors, dtype_name
from tflite_testing._diagnose.case import CannotTell, FailingGraph
from tflite_testing._diagnose.distance import relative_error, widened
from tflite_testing._frameworks.protocol import Edge, Graph
from tflite_testing._tflite.flatbuffer import Op
from tflite_testing._tflite.layer_names import does_the_job

Distortion = Callable[[np.ndarray], np.ndarray]


class Trace:
    """`arrays` holds the tensors that depend on the inputs, and the outputs; weights are left out."""

    def __init__(self, graph: Graph, inputs: Tensors, max_bytes: int) -> None:
        self.graph = graph
        self.readers: dict[Edge, list[int]] = {}
        given = graph.given | {edge: inputs[name] for name, edge in graph.inputs.items()}
        self._values = {edge: graph.tensor(value) for edge, value in given.items()}
        self.arrays = {edge: self._array(self._values[edge]) for edge in graph.inputs.values()}
        self._record(max_bytes)
        self.arrays.update({edge: self._array(self._values[edge]) for edge in graph.outputs.values()})

    def outputs(self) -> Tensors:
        return {name: self.arrays[edge] for name, edge in self.graph.outputs.items()}

    def name(self, edge: Edge) -> str:
        return self.graph.nodes[edge.node].name

    def replay(
        self,
        wanted: Collection[Edge],
        pinned: Mapping[Edge, np.ndarray] | None = None,
        distortions: Mapping[Edge, Distortion] | None = None,
        keeps_layout: bool = False,
    ) -> dict[Edge, np.ndarray] | None:
        """The wanted tensors when some others are pinned to a value, or distorted. None if the graph rejects that.

        A pinned value is laid out as the tensor whose place it takes, unless it `keeps_layout`.
        """
        pinned, distortions = pinned or {}, distortions or {}
        nodes, reached_pins = self._between(pinned, wanted)
        changed = {edge: self._tensor_like(edge, pinned[edge], keeps_layout) for edge in reached_pins}
        distorted_nodes = {edge.node for edge in distortions}
        for index in nodes:
            node = self.graph.nodes[index]
            if node.run and any(edge in changed for edge in node.inputs):
                try:
                    results = node.run([changed.get(edge, self._values[edge]) for edge in node.inputs])
                except InputsRejected:
                    return None
                for edge, result in zip(node.outputs, results, strict=True):
                    changed.setdefault(edge, result)
            if index in distorted_nodes:
                for edge in distortions.keys() & node.outputs:
                    value = self._array(changed.get(edge, self._values[edge]))
                    changed[edge] = self._tensor_like(edge, distortions[edge](value))
        return {edge: self._array(changed.get(edge, self._values[edge])) for edge in wanted}

    def _record(self, max_bytes: int) -> None:
        varying, size = set(self.arrays), 0
        for index, node in enumerate(self.graph.nodes):
            if node.run is None:
                continue
            try:
                results = node.run([self._values[edge] for edge in node.inputs])
            except InputsRejected:
                raise CannotTell(
                    f"{self.graph.title} cannot run {node.name} ({node.op}) apart from its graph"
                ) from None
            self._values.update(zip(node.outputs, results, strict=True))
            if varying.isdisjoint(node.inputs):
                continue
            varying.update(node.outputs)
            for edge in node.inputs:
                self.readers.setdefault(edge, []).append(index)
            for edge, result in zip(node.outputs, results, strict=True):
                if (array := self.graph.array(result)) is not None:
                    self.arrays[edge] = array
                    size += array.nbytes
            if size > max_bytes:
                raise CannotTell("the model's inner tensors do not fit in the memory set aside for finding it")

    def _between(self, pinned: Collection[Edge], wanted: Iterable[Edge]) -> tuple[list[int], set[Edge]]:
        """The nodes that lead from the pins or the inputs to the wanted tensors, in order, and the pins met."""
        nodes, reached_pins = set(), set()
        pending = list(wanted)
        while pending:
            edge = pending.pop()
            node = self.graph.nodes[edge.node]
            if edge in pinned:
                reached_pins.add(edge)
            elif edge.node not in nodes and not node.reads_only_shapes:
                nodes.add(edge.node)
                pending += node.inputs
        return sorted(nodes), reached_pins

    def _tensor_like(self, edge: Edge, value: np.ndarray, keeps_layout: bool = False) -> Any:
        original = self.arrays[edge]
        shape = original.shape if value.size == original.size and not keeps_layout else value.shape
        return self.graph.tensor(np.asarray(value, original.dtype).reshape(shape), self._values[edge])

    def _array(self, tensor: Any) -> np.ndarray:
        return np.asarray(self.graph.array(tensor))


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
