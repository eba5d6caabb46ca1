"""Records the reference's intermediate tensors, and finds the counterpart among them of each tensor of the model.

The converter fuses, splits and renames ops, so names are only hints. Values and the graph's structure decide.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tflite_testing._core.errors import InputsRejected
from tflite_testing._core.findings import WrongOp
from tflite_testing._core.tensors import Tensors, dtype_name, moments
from tflite_testing._diagnose.case import CannotTell, OpGraph, TensorValues
from tflite_testing._diagnose.distance import relative_error, widened
from tflite_testing._frameworks.protocol import Edge, Graph, Node
from tflite_testing._tflite.flatbuffer import Op
from tflite_testing._tflite.layer_names import WEIGHTED_OPS, is_main_op, layer_name, op_types_correspond

_PROBE_SIZE = 256  # Comparing this many elements rules out nearly every other tensor of the same size.
_SHORTLIST_SIZE = 4
_MAX_FUSED_NODES = 10
_ALIKE_IN_ANY_LAYOUT = 16  # Enough for all the reshapes and transposes of one tensor.
_MAX_PERMUTED_AXES = 5
_CLEARLY_NEARER = 0.5

Distortion = Callable[[np.ndarray], np.ndarray]


class Trace:
    """Every tensor that the reference computes for one sample.

    `arrays` holds the outputs and all tensors that depend on the inputs, but no weights. `readers` gives the indices of
    the nodes that read a tensor. Whatever depends on no input is taken from an `earlier` trace of the same graph.
    """

    def __init__(self, graph: Graph, inputs: Tensors, max_bytes: int, earlier: "Trace | None" = None) -> None:
        self.graph = graph
        self.readers: dict[Edge, list[int]] = {}
        given = graph.given | {edge: inputs[name] for name, edge in graph.inputs.items()}
        self._values = {edge: graph.tensor(value) for edge, value in given.items()}
        self.arrays = self._arrays_of(graph.inputs.values())
        self._record(max_bytes, earlier)
        self.arrays.update(self._arrays_of(graph.outputs.values()))

    def outputs(self) -> Tensors:
        return {name: self.arrays[edge] for name, edge in self.graph.outputs.items() if edge in self.arrays}

    def value(self, edge: Edge) -> Any:
        """Returns a tensor as the graph's own type, in which it may be a handle."""
        return self._values[edge]

    def operands(self, node: Node, pinned: Mapping[Edge, np.ndarray]) -> list[Any]:
        """Returns the values of a node's inputs as the graph's own type, with the `pinned` ones replaced."""
        return [
            self._tensor_like(edge, pinned[edge], False) if edge in pinned else self._values[edge]
            for edge in node.inputs
        ]

    def nodes_between(self, pinned: Collection[Edge], last: Edge) -> list[Node]:
        """Returns the nodes that compute the tensor `last` from the `pinned` tensors, in execution order."""
        return [self.graph.nodes[index] for index in self._between(pinned, [last])[0]]

    def name(self, edge: Edge) -> str:
        """Returns the name of the node that produces the tensor."""
        return self.graph.nodes[edge.node].name

    def replay(
        self,
        wanted: Collection[Edge],
        pinned: Mapping[Edge, np.ndarray] | None = None,
        distortions: Mapping[Edge, Distortion] | None = None,
        keeps_shape: bool = False,
    ) -> dict[Edge, np.ndarray] | None:
        """Recomputes the `wanted` tensors, with the `pinned` tensors replaced and the `distortions` applied to others.

        Returns None if a node rejects its changed inputs. A pinned value is reshaped like the tensor that it replaces,
        unless `keeps_shape` is set.
        """
        pinned, distortions = pinned or {}, distortions or {}
        nodes, reached_pins = self._between(pinned, wanted)
        changed = {edge: self._tensor_like(edge, pinned[edge], keeps_shape) for edge in reached_pins}
        if not distortions and all(np.array_equal(self._array(changed[edge]), self.arrays[edge]) for edge in changed):
            nodes = []  # They would only repeat the recorded values.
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

    def _arrays_of(self, edges: Iterable[Edge]) -> dict[Edge, np.ndarray]:
        arrays = {edge: self.graph.array(self._values[edge]) for edge in edges}
        return {edge: np.asarray(array) for edge, array in arrays.items() if array is not None}

    def _record(self, max_bytes: int, earlier: "Trace | None") -> None:
        varying, size = set(self.graph.inputs.values()), 0
        for index, node in enumerate(self.graph.nodes):
            if node.run is None:
                continue
            if earlier and varying.isdisjoint(node.inputs):
                self._values.update({edge: earlier.value(edge) for edge in node.outputs})
                continue
            try:
                results = node.run([self._values[edge] for edge in node.inputs])
            except InputsRejected:
                raise CannotTell(f"{self.graph.title} cannot run {node.name} ({node.op}) on its own") from None
            self._values.update(zip(node.outputs, results, strict=True))
            if varying.isdisjoint(node.inputs):
                continue
            varying.update(node.outputs)
            for edge in node.inputs:
                self.readers.setdefault(edge, []).append(index)
            for edge, result in zip(node.outputs, results, strict=True):
                if (array := self.graph.array(result)) is not None:
                    self.arrays[edge] = array
                    # A reshaped tensor may share the memory of its operand.
                    operands = (self.arrays[operand] for operand in node.inputs if operand in self.arrays)
                    size += 0 if any(np.may_share_memory(array, operand) for operand in operands) else array.nbytes
            if size > max_bytes:
                raise CannotTell("the model's intermediate tensors exceed the search's memory limit")

    def _between(self, pinned: Collection[Edge], wanted: Iterable[Edge]) -> tuple[list[int], set[Edge]]:
        """Returns the nodes that the wanted tensors depend on, stopping at pinned tensors, and the pins that it met."""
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

    def _tensor_like(self, edge: Edge, value: np.ndarray, keeps_shape: bool = False) -> Any:
        original = self.arrays[edge]
        shape = original.shape if value.size == original.size and not keeps_shape else value.shape
        return self.graph.tensor(np.asarray(value, original.dtype).reshape(shape), self._values[edge])

    def _array(self, tensor: Any) -> np.ndarray:
        return np.asarray(self.graph.array(tensor))


class Pairing:
    """The model's tensors for the failing sample, and their counterparts in the reference's trace.

    `values` holds the model's tensors, dequantized. `counterparts` starts with the inputs, and a search adds each pair
    that it accepts. A tensor that is in `counterparts` is *paired*.
    """

    def __init__(self, trace: Trace, model: OpGraph, activations: TensorValues) -> None:
        self.trace = trace
        self.model = model
        self.values = {tensor: model.as_real(tensor, value) for tensor, value in activations.items()}
        self.counterparts = {
            tensor: trace.graph.inputs[name] for name, tensor in model.inputs.items() if name in trace.graph.inputs
        }
        self.output_edges = {tensor: trace.graph.outputs[name] for name, tensor in model.outputs.items()}
        self._by_size: dict[int, list[Edge]] = {}
        self._probed: dict[int, np.ndarray] = {}
        for edge, array in sorted(trace.arrays.items()):
            self._by_size.setdefault(array.size, []).append(edge)
        self._orders: dict[tuple[int, Edge], tuple[int, ...]] = {}
        self._hints = trace.graph.hints(model.flatbuffer, model.subgraph, model.inputs)

    def results(self) -> list[tuple[Op, int]]:
        """Returns an (op, tensor) pair for each recorded output of each op, in execution order."""
        return [(op, tensor) for op in self.model.ops for tensor in op.outputs if tensor in self.values]

    def pins(self, op: Op) -> dict[Edge, np.ndarray]:
        """Returns the model's values of all paired tensors before `op`, keyed by counterpart, to pin in a replay.

        If two tensors have the same counterpart, the one that feeds `op` is used.
        """
        producers = self.model.producers
        earlier = [
            tensor for tensor in self.counterparts if tensor not in producers or producers[tensor].index < op.index
        ]
        pairs = {self.counterparts[tensor]: tensor for tensor in (*earlier, *self.paired_inputs(op))}
        return {edge: self.value_for(tensor, edge) for edge, tensor in pairs.items()}

    def value_for(self, tensor: int, edge: Edge) -> np.ndarray:
        """Returns a tensor of the model with its axes in the order of a tensor of the reference, as far as it can."""
        value = self.values[tensor]
        if not self.trace.graph.has_other_layouts or value.size != self.trace.arrays[edge].size:
            return value
        if (tensor, edge) not in self._orders:
            self._orders[tensor, edge] = self._best_order(tensor, edge)
        order = self._orders[tensor, edge]
        return value if order == tuple(range(len(order))) else value.squeeze().transpose(order)

    def _best_order(self, tensor: int, edge: Edge) -> tuple[int, ...]:
        """Returns the order of a tensor's long axes in which it is nearest to an edge.

        The values of a wrong tensor cannot tell, so the likeliest order wins unless another is clearly nearer.
        """
        value, target = self.values[tensor].squeeze(), self.trace.arrays[edge]
        same = tuple(range(value.ndim))
        if (
            self.output_edges.get(tensor) == edge
            or tensor not in self.model.producers
            or value.ndim > _MAX_PERMUTED_AXES
        ):
            return same
        operands = self.paired_inputs(self.model.producers[tensor])
        inherited = [self._orders.get((operand, self.counterparts[operand]), ()) for operand in operands]
        channels_first = [(*same[:batch], *same[-1:], *same[batch:-1]) for batch in range(min(value.ndim, 2))]
        orders = dict.fromkeys([*inherited, same, *channels_first, *itertools.permutations(same)])
        shape = target.squeeze().shape
        fitting = [order for order in orders if len(order) == value.ndim and value.transpose(order).shape == shape]
        orders = dict.fromkeys([*fitting, same, *channels_first])  # The reference may have merged some axes.
        probe = _probe(target)
        distances = {order: _distances(_probe(value.transpose(order)), probe) for order in orders}
        likeliest, best = next(iter(orders)), min(orders, key=distances.__getitem__)
        return best if distances[best] < _CLEARLY_NEARER * distances[likeliest] else likeliest

    def paired_inputs(self, op: Op) -> list[int]:
        """Returns the nearest paired tensors upstream of `op`."""
        return self._walk_back(op)[0]

    def unpaired_ops_before(self, op: Op) -> list[Op]:
        """Returns the ops between `op` and the nearest paired tensors upstream of it, in execution order."""
        return self._walk_back(op)[1]

    def _walk_back(self, op: Op) -> tuple[list[int], list[Op]]:
        paired, between = [], {}
        pending = self.model.operands(op)
        while pending:
            tensor = pending.pop()
            producer = self.model.producers.get(tensor)
            if tensor in self.counterparts:
                paired.append(tensor)
            elif producer and producer.inputs and producer.index not in between:  # No inputs: it only makes a handle.
                between[producer.index] = producer
                pending += self.model.operands(producer)
        return paired, [between[index] for index in sorted(between)]

    def layer(self, op: Op, edge: Edge) -> str:
        """Returns the op's layer name. A source's node name is preferred, since the converter may rename tensors."""
        return (
            self._node_of(op, edge).name
            if self.trace.graph.has_own_names
            else self.model.layer(op, self.trace.name(edge))
        )

    def wrong_op(self, op: Op, edge: Edge, error_in: float, error_out: float) -> WrongOp:
        """Describes an op as wrong, in terms of the node that gives `edge` or that holds the op's weights."""
        wrong = self.model.wrong_op(op, error_in, error_out, self.layer(op, edge))
        return replace(wrong, origin=self._node_of(op, edge).origin) if self.trace.graph.has_own_names else wrong

    def _node_of(self, op: Op, edge: Edge) -> Node:
        return self.trace.graph.nodes[
            (self._holder_of_weights(op, edge) if op.code.name in WEIGHTED_OPS else edge).node
        ]

    def _holder_of_weights(self, op: Op, edge: Edge) -> Edge:
        """Returns the output of the node whose weights `op` holds, among the fused nodes that end in `edge`."""
        taken, level = set(self.counterparts.values()), [edge]
        for _ in range(_MAX_FUSED_NODES):
            nodes = {found: self.trace.graph.nodes[found.node] for found in level}
            if main := [found for found, node in nodes.items() if is_main_op(node.op, op.code.name)]:
                return main[0]
            operands = {operand for node in nodes.values() for operand in node.inputs} - taken
            level = sorted(operand for operand in operands if operand in self.trace.arrays)
        return edge

    def error(self, tensor: int, edge: Edge) -> float:
        """Returns the relative error between a tensor of the model and a tensor of the reference."""
        return relative_error(self.value_for(tensor, edge), self.trace.arrays[edge])

    def nearest(self, tensor: int) -> list[Edge]:
        """Returns the reference's tensors that match `tensor` by name, and the few that are closest to it in value.

        Of equally close tensors, unpaired and earlier ones come first. For an output, returns the reference's output.
        """
        if tensor in self.output_edges:
            return [self.output_edges[tensor]]
        value = self.values[tensor]
        edges = self._by_size.get(value.size, [])
        if not edges:
            return []
        summarize = moments if self.trace.graph.has_other_layouts else _probe
        if value.size not in self._probed:
            self._probed[value.size] = np.stack([summarize(self.trace.arrays[edge]) for edge in edges])
        if summarize is _probe:
            distances = _distances(self._probed[value.size], _probe(value))
        else:
            alike = np.abs(self._probed[value.size] - moments(value)).sum(axis=1).argsort(kind="stable")
            edges = [edges[index] for index in sorted(alike[:_ALIKE_IN_ANY_LAYOUT])]
            pairs = [(_probe(self.value_for(tensor, edge)), _probe(self.trace.arrays[edge])) for edge in edges]
            distances = _distances(*np.transpose(pairs, (1, 0, 2)))
        taken = set(self.counterparts.values())
        order = np.lexsort((np.array([edge in taken for edge in edges]), distances))
        return self._compatible(tensor, [*self._named(tensor), *(edges[index] for index in order[:_SHORTLIST_SIZE])])

    def candidates(self, op: Op, tensor: int) -> list[Edge]:
        """Returns the possible counterparts of an op's output, going by names and graph structure and not by values."""
        if tensor in self.output_edges:
            return [self.output_edges[tensor]]
        before = [self.counterparts[paired] for paired in self.paired_inputs(op)]
        return self._compatible(tensor, [*self._named(tensor), *self.following(before), *before])

    def following(self, edges: Iterable[Edge]) -> list[Edge]:
        """Returns the reference's unpaired tensors downstream of `edges`, as far as one fused op might reach."""
        taken = set(self.counterparts.values())
        found: list[Edge] = []
        for _ in range(_MAX_FUSED_NODES):
            nodes = sorted({node for edge in edges for node in self.trace.readers.get(edge, ())})
            edges = [edge for node in nodes for edge in self.trace.graph.nodes[node].outputs]
            edges = [edge for edge in edges if edge not in taken and edge not in found]
            found += edges
        return [edge for edge in found if edge in self.trace.arrays]

    def name_matches(self, op: Op, tensor: int) -> list[Edge]:
        """Returns the reference's tensors that `tensor` is named after, if one of their nodes is the same kind of op.

        When the converter splits a node into several ops, each op gets the node's name but has no counterpart.
        """
        named = self._named(tensor)
        return (
            named
            if any(op_types_correspond(self.trace.graph.nodes[edge.node].op, op.code.name) for edge in named)
            else []
        )

    def is_named_after(self, tensor: int, edge: Edge) -> bool:
        """Returns whether a tensor has the name of a tensor of the reference, whatever the types of their ops."""
        names = layer_name(self.model.tensors[tensor].name).split(";")
        return edge in self._named(tensor) or self.trace.name(edge) in names

    def _named(self, tensor: int) -> list[Edge]:
        return [edge for edge in self._hints.get(tensor, ()) if edge in self.trace.arrays]

    def _compatible(self, tensor: int, edges: list[Edge]) -> list[Edge]:
        return [
            edge for edge in dict.fromkeys(edges) if can_be_counterparts(self.values[tensor], self.trace.arrays[edge])
        ]


def can_be_counterparts(value: np.ndarray, counterpart: np.ndarray) -> bool:
    """Returns whether two arrays have the same number of elements and the same kind of type, such as float or int."""
    return value.size == counterpart.size and _kind(value) == _kind(counterpart)


def _kind(array: np.ndarray) -> str:
    name = dtype_name(array)
    return next((kind for kind in ("float", "complex", "int") if kind in name), name)


def _distances(probes: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.sum(np.abs(probes - others) / (np.abs(probes) + np.abs(others) + 1e-30), axis=-1)


@functools.lru_cache(256)
def _probed_positions(size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(size, size=_PROBE_SIZE) if size > _PROBE_SIZE else np.arange(size)


def _probe(array: np.ndarray) -> np.ndarray:
    """Returns a sample of the elements as finite floats, taken at the same positions in every array of this size."""
    values = array.flat[_probed_positions(array.size)]
    if dtype_name(array) == "string":
        values = np.array([hash(value) for value in values])
    return np.clip(np.nan_to_num(widened(values).real), -1e100, 1e100)
