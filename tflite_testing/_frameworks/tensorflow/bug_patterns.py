"""Matches the patterns of known converter bugs against a TensorFlow source. This runs in a worker."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from tflite_testing._frameworks.tensorflow.graph_walk import ALIAS_OPS, node_name, source_layers
from tflite_testing._frameworks.tensorflow.inlining import with_bodies_copied
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.source import RunnableGraph
from tflite_testing._known_bugs.catalogue import KNOWN_BUGS, bugs_in
from tflite_testing._known_bugs.known_bug import ObservedFailure, TensorNode
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import layer_name, layers_in_name

_CONSTANT_OPS = ("Const", "ReadVariableOp", "VariableV2")


class GraphDefNode(TensorNode):
    """A tensor of the source and the op that computes it. A shape of unknown rank counts as one dynamic axis."""

    def __init__(self, conditions: "SourceNodes", tensor: Any) -> None:
        self._conditions, self._tensor = conditions, tensor
        self.op, self.dtype = tensor.op.type, tensor.dtype.base_dtype.name
        self.shape = (None,) if tensor.shape.rank is None else tuple(tensor.shape.as_list())

    @functools.cached_property
    def operands(self) -> list[TensorNode]:
        return [self._conditions.of(tensor.name) for tensor in self._tensor.op.inputs]

    @functools.cached_property
    def value(self) -> np.ndarray | None:
        """The constant that the converter would fold this tensor to. Only the nearest 4 levels of ops are examined."""
        if self.op == "Const":
            return tf.make_ndarray(self._tensor.op.get_attr("value"))
        return self._conditions.computed(self._tensor) if self.is_foldable(depth=4) else None

    def option(self, name: str) -> Any:
        value = self._tensor.op.get_attr(name)
        return value.decode() if isinstance(value, bytes) else value

    def is_foldable(self, depth: int) -> bool:
        """Says whether at most `depth` levels of ops compute the tensor from constants and static shapes alone."""
        if self.op in _CONSTANT_OPS:
            return True
        operands: list[Any] = self.operands
        if self.op in ("Shape", "Size", "ZerosLike", "OnesLike"):
            return not operands[0].is_dynamic
        return bool(depth and operands) and all(operand.is_foldable(depth - 1) for operand in operands)


class SourceNodes:
    """Creates and caches the Condition of each tensor of a source. The source's calls must be inlined."""

    def __init__(self, source: RunnableGraph) -> None:
        self._source = source
        self._cached: Callable[[str], TensorNode] = functools.cache(lambda name: GraphDefNode(self, self._tensor(name)))

    def of(self, name: str) -> TensorNode:
        """Returns the Condition of the tensor `name`, looking through Identity and similar ops."""
        tensor = self._tensor(name)
        while tensor.op.type in ALIAS_OPS:
            tensor = tensor.op.inputs[tensor.value_index]
        return self._cached(tensor.name)

    def results(self, nodes: Iterable[str]) -> list[TensorNode]:
        """Returns the Condition of the first output of each named node that has outputs."""
        return [self.of(f"{name}:0") for name in nodes if self._source.graph.get_operation_by_name(name).outputs]

    def computed(self, tensor: Any) -> np.ndarray | None:
        """Evaluates a tensor that does not depend on the inputs' values, by feeding zeros for the inputs.

        Returns None if TensorFlow cannot evaluate it.
        """
        inputs = (
            self._tensor(name) for endpoint in self._source.endpoints.values() for name in endpoint.inputs.values()
        )
        zeros = {
            placeholder: np.zeros(
                [1 if size is None else size for size in placeholder.shape], placeholder.dtype.as_numpy_dtype
            )
            for placeholder in inputs
            if placeholder.shape.rank is not None
        }
        try:
            return np.asarray(self._source.session().run(tensor, zeros))
        except (ValueError, TypeError, tf.errors.OpError):
            return None

    def _tensor(self, name: str) -> Any:
        return self._source.graph.get_tensor_by_name(name)


def bugs_in_source(source: Any, sighting: ObservedFailure, node_names: Collection[str]) -> list[str]:
    """Returns the names of the known bugs whose pattern matches at one of the named nodes of the source."""
    return bugs_in(sighting, SourceNodes(source.flat).results(node_names))


def known_bugs_near(
    source: Any,
    sighting: ObservedFailure,
    model: Flatbuffer | None = None,
    ops: Collection[Op] = (),
    layers: Collection[str] = (),
) -> list[str]:
    """Returns the names of the known bugs whose pattern matches the source at or next to the given ops and layers.

    It first tries the nodes that `ops` were converted from and those of `layers`. It then tries their neighbours, which
    the converter may have dropped. Without `model` or `ops`, it tries every node. That includes the nodes inside loops
    and conditionals.
    """
    graph, nodes = source.flat, [node for key in source.endpoints for node in source.flat.nodes(key)]
    own_names = {node.name: node.name for node in nodes}
    signatures = {entry.subgraph for entry in model.entries.values()} if model else ()
    is_inside = any(op.subgraph not in signatures for op in ops)
    if (is_inside or not ops) and graph.graph_def.library.function:
        graph_def, inner_names = with_bodies_copied(graph.graph_def, list({node.name: node for node in nodes}.values()))
        graph = RunnableGraph(graph_def, graph.endpoints, graph.setup)
        own_names = inner_names if is_inside else own_names | inner_names
        nodes = [node for node in graph_def.node if node.name in own_names]
    tensors = SourceNodes(graph)
    if not model or not ops:
        return bugs_in(sighting, tensors.results(own_names))
    if is_inside:
        known = {layer: layer for layer in map(layer_name, own_names.values())}
        names = (model.tensor(op.subgraph, index).name for op in ops for index in op.outputs)
        layers = {*layers, *(layer for name in names for layer in layers_in_name(name, known))}
    else:
        layers_by_op = source_layers(source, model)
        layers = {*layers, *(name for op in ops for name in layers_by_op.get(op, ()))}
    suspects = {name for name, own in own_names.items() if layer_name(own) in layers}
    before = {node_name(edge) for node in nodes if node.name in suspects for edge in node.input}
    after = {node.name for node in nodes if suspects.intersection(map(node_name, node.input))}

    def bugs_at(names: Iterable[str]) -> list[str]:
        return [name for name in bugs_in(sighting, tensors.results(names)) if KNOWN_BUGS[name].could_start_in(ops)]

    return bugs_at(suspects) or bugs_at(before | after)
