"""Presents a signature of a TensorFlow source as a Graph whose nodes run eagerly, for diagnosis."""

import functools
import graphlib
import uuid
from typing import Any

import numpy as np

from tflite_testing._core.errors import InputsRejected
from tflite_testing._frameworks.protocol import Edge, Graph, Node, NoGraph
from tflite_testing._frameworks.tensorflow import graph_walk
from tflite_testing._frameworks.tensorflow.private import eager
from tflite_testing._frameworks.tensorflow.private.graphs import find_op_def
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.source import RunnableGraph
from tflite_testing._tflite.layer_names import layer_name

# TensorFlow 1's variables exist only in a session.
_SESSION_VARIABLES = ("Variable", "VariableV2")


class _Kernel:
    """Runs one NodeDef eagerly."""

    def __init__(self, definition: Any, output_count: int) -> None:
        self._definition, self._output_count = definition, output_count

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if self._definition.op == "Const":
            tensor = self._definition.attr["value"].tensor
            return [tf.constant(tf.make_ndarray(tensor), tf.as_dtype(tensor.dtype))]
        try:
            return eager.execute(self._definition.op, self._output_count, inputs, self._attributes)
        except tf.errors.OpError as error:
            raise InputsRejected(error.message) from None

    @functools.cached_property
    def _attributes(self) -> tuple[Any, ...]:
        attributes = {name: _eager_attribute(value) for name, value in self._definition.attr.items() if name[0] != "_"}
        if any(attribute.name == "shared_name" for attribute in find_op_def(self._definition.op).attr):
            attributes["shared_name"] = uuid.uuid4().hex  # Outside a session, resources share one namespace.
        return tuple(item for pair in attributes.items() for item in pair)


class SourceGraph(Graph):
    """One signature with its calls inlined. A loop or a conditional stays a single node.

    The nodes that restore variables and fill tables come before the signature's own.
    """

    title = "TensorFlow"

    def __init__(self, source: RunnableGraph, key: str) -> None:
        traits = source.traits(key)
        if ops := ", ".join((*traits.random_ops, *traits.file_ops)):
            raise NoGraph(f"a model that runs {ops} cannot be replayed")
        self._source = source = source.flat
        source.reset()
        self._edges: dict[str, Edge] = {}
        self._added: set[str] = set()
        self.nodes = []
        endpoint = source.endpoints[key]
        self.inputs = {name: self._add_given(tensor) for name, tensor in endpoint.inputs.items()}
        self.given = {self._add_given(tensor): value for tensor, value in source.setup.feeds.items()}
        self._add_session_variables(source.nodes(key))
        fed = set(self._edges)
        for wanted in (*([name] for name in source.setup.nodes), endpoint.outputs.values()):
            definitions = graph_walk.needed_nodes(source.graph_def, wanted, fed)
            for function in graph_walk.called_functions(source.graph_def, definitions).values():
                eager.add_function(function)
            for definition in _running_order(definitions):
                self._add(definition)
        self.outputs = {name: self._edges[tensor] for name, tensor in endpoint.outputs.items()}

    def tensor(self, value: Any, like: Any = None) -> Any:
        return tf.convert_to_tensor(value, None if like is None else like.dtype)

    def array(self, tensor: Any) -> np.ndarray | None:
        if tensor.dtype in (tf.resource, tf.variant):
            return None
        return np.asarray(tensor.numpy(), object) if tensor.dtype == tf.string else np.asarray(tensor)

    def _add_given(self, tensor: str) -> Edge:
        """Adds a node for a tensor whose value comes from outside the graph, and returns its edge."""
        self._edges[tensor] = edge = Edge(len(self.nodes), 0)
        self.nodes.append(Node(graph_walk.node_name(tensor), "Placeholder", (), (edge,)))
        return edge

    def _add_session_variables(self, definitions: list[Any]) -> None:
        if tensors := [f"{node.name}:0" for node in definitions if node.op in _SESSION_VARIABLES]:
            self.given.update(zip(map(self._add_given, tensors), self._source.session().run(tensors), strict=True))

    def _add(self, definition: Any) -> None:
        if definition.name in self._added or definition.op in ("NoOp", "Assign", *_SESSION_VARIABLES):
            return
        self._added.add(definition.name)
        inputs = tuple(self._edges[graph_walk.with_output_index(name)] for name in graph_walk.data_inputs(definition))
        outputs = inputs
        if definition.op not in graph_walk.ALIAS_OPS:
            results = graph_walk.spread_arguments(find_op_def(definition.op).output_arg, definition)
            outputs = tuple(Edge(len(self.nodes), index) for index, _ in enumerate(results))
            kernel = _Kernel(definition, len(outputs))
            name, reads_shapes = layer_name(definition.name), definition.op in graph_walk.SHAPE_OPS
            self.nodes.append(Node(name, definition.op, inputs, outputs, kernel, reads_shapes))
        for index, edge in enumerate(outputs):
            self._edges.setdefault(f"{definition.name}:{index}", edge)


def _running_order(definitions: list[Any]) -> list[Any]:
    if any(definition.op in ("Switch", "Merge") for definition in definitions):
        raise NoGraph("a graph with TensorFlow 1's control flow cannot be run op by op")
    by_name = {definition.name: definition for definition in definitions}
    waits_for = {name: [graph_walk.node_name(edge) for edge in node.input] for name, node in by_name.items()}
    return [by_name[name] for name in graphlib.TopologicalSorter(waits_for).static_order() if name in by_name]


def _eager_attribute(value: Any) -> Any:
    """Converts an AttrValue to the Python value that eager execution takes."""
    kind = value.WhichOneof("value")
    if kind not in ("list", None):
        return _eager_item(kind, getattr(value, kind))
    return [_eager_item(field.name, item) for field, items in value.list.ListFields() for item in items]


def _eager_item(kind: str, item: Any) -> Any:
    if kind == "shape":
        return None if item.unknown_rank else [dimension.size for dimension in item.dim]
    return item.name if kind == "func" else item
