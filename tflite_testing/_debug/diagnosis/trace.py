"""Every tensor that TensorFlow computes for one sample, and what would follow if some of them were different."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from tflite_testing._base.tensors import Tensors
from tflite_testing._debug.diagnosis.case import CannotTell
from tflite_testing._debug.diagnosis.graph import Edge, Graph
from tflite_testing._tf.private import tf

Distortion = Callable[[np.ndarray], np.ndarray]

# Their results depend on shapes alone, which no replay changes.
_SHAPE_READERS = ("Shape", "ShapeN", "Size", "Rank")


class Trace:
    """`arrays` holds the tensors that depend on the inputs, and the outputs; weights are left out."""

    def __init__(self, graph: Graph, inputs: Tensors, max_bytes: int) -> None:
        self.graph = graph
        self.readers: dict[Edge, list[int]] = {}
        given = graph.given | {edge: inputs[name] for name, edge in graph.inputs.items()}
        self._values = {edge: tf.convert_to_tensor(value) for edge, value in given.items()}
        self.arrays = {edge: _array(self._values[edge]) for edge in graph.inputs.values()}
        self._record(max_bytes)
        self.arrays.update({edge: _array(self._values[edge]) for edge in graph.outputs.values()})

    def outputs(self) -> Tensors:
        return {name: self.arrays[edge] for name, edge in self.graph.outputs.items()}

    def name(self, edge: Edge) -> str:
        return self.graph.nodes[edge.node].name

    def replay(
        self,
        wanted: Collection[Edge],
        pinned: Mapping[Edge, np.ndarray] | None = None,
        distortions: Mapping[Edge, Distortion] | None = None,
    ) -> dict[Edge, np.ndarray] | None:
        """The wanted tensors when some others are pinned to a value, or distorted. None if TensorFlow rejects that."""
        pinned, distortions = pinned or {}, distortions or {}
        nodes, reached_pins = self._between(pinned, wanted)
        changed = {edge: self._tensor_like(edge, pinned[edge]) for edge in reached_pins}
        distorted_nodes = {edge.node for edge in distortions}
        for index in nodes:
            node = self.graph.nodes[index]
            if any(edge in changed for edge in node.inputs):
                try:
                    results = node.run([changed.get(edge, self._values[edge]) for edge in node.inputs])
                except tf.errors.OpError:
                    return None
                for edge, result in zip(node.outputs, results, strict=True):
                    changed.setdefault(edge, result)
            if index in distorted_nodes:
                for edge in distortions.keys() & node.outputs:
                    value = _array(changed.get(edge, self._values[edge]))
                    changed[edge] = self._tensor_like(edge, distortions[edge](value))
        return {edge: _array(changed.get(edge, self._values[edge])) for edge in wanted}

    def _record(self, max_bytes: int) -> None:
        varying, size = set(self.arrays), 0
        for index, node in enumerate(self.graph.nodes):
            if node.definition is None:
                continue
            try:
                results = node.run([self._values[edge] for edge in node.inputs])
            except tf.errors.OpError:
                raise CannotTell(f"TensorFlow cannot run {node.name} ({node.op}) apart from its graph") from None
            self._values.update(zip(node.outputs, results, strict=True))
            if varying.isdisjoint(node.inputs):
                continue
            varying.update(node.outputs)
            for edge in node.inputs:
                self.readers.setdefault(edge, []).append(index)
            for edge, result in zip(node.outputs, results, strict=True):
                if result.dtype not in (tf.resource, tf.variant):
                    self.arrays[edge] = _array(result)
                    size += self.arrays[edge].nbytes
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
            elif edge.node not in nodes and node.op not in _SHAPE_READERS:
                nodes.add(edge.node)
                pending += node.inputs
        return sorted(nodes), reached_pins

    def _tensor_like(self, edge: Edge, value: np.ndarray) -> Any:
        original = self.arrays[edge]
        shape = original.shape if value.size == original.size else value.shape
        return tf.convert_to_tensor(np.asarray(value, original.dtype).reshape(shape), self._values[edge].dtype)


def _array(tensor: Any) -> np.ndarray:
    return np.asarray(tensor.numpy(), object) if tensor.dtype == tf.string else np.asarray(tensor)
