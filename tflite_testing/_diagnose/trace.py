"""Every tensor that the reference computes for one sample, and what would follow if some of them were different."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from tflite_testing._core.errors import InputsRejected
from tflite_testing._core.tensors import Tensors
from tflite_testing._diagnose.case import CannotTell
from tflite_testing._frameworks.graph import Edge, Graph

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
