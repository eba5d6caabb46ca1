"""Presents a signature of a TensorFlow source as a Graph whose nodes run eagerly, for diagnosis."""

import functools
import graphlib
import uuid
from collections.abc import Iterable
from typing import Any

import numpy as np

from tflite_testing._core.errors import InputsRejected
from tflite_testing._frameworks.protocol import VARIABLE, ControlFlow, Edge, Graph, Node, NoGraph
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


class _OnVariables:
    """Runs a kernel that takes handles on the values of variables, and returns their new values after its results."""

    def __init__(self, kernel: _Kernel, positions: list[int]) -> None:
        self._kernel, self._positions = kernel, positions

    def __call__(self, inputs: list[Any]) -> list[Any]:
        variables = {position: tf.Variable(inputs[position]) for position in self._positions}
        handles = [variables[index].handle if index in variables else value for index, value in enumerate(inputs)]
        return [*self._kernel(handles), *(variable.read_value() for variable in variables.values())]


class _EagerGraph(Graph):
    """NodeDefs that run eagerly. A loop or a conditional is a single node, whose functions are graphs of their own."""

    title = "TensorFlow"

    def __init__(self, graph_def: Any) -> None:
        self._graph_def = graph_def
        self._edges: dict[str, Edge] = {}
        self._added: set[str] = set()
        self._variables: dict[Edge, Edge] = {}  # With explicit state: the latest value behind each handle.
        self.nodes, self.given = [], {}

    def tensor(self, value: Any, like: Any = None) -> Any:
        return tf.convert_to_tensor(value, None if like is None else like.dtype)

    def array(self, tensor: Any) -> np.ndarray | None:
        if tensor.dtype in (tf.resource, tf.variant):
            return None
        return np.asarray(tensor.numpy(), object) if tensor.dtype == tf.string else np.asarray(tensor)

    def _edge(self, tensor: str) -> Edge:
        return self._edges[graph_walk.with_output_index(tensor)]

    def _add_given(self, tensor: str) -> Edge:
        """Adds a node for a tensor whose value comes from outside the graph, and returns its edge."""
        self._edges[tensor] = edge = Edge(len(self.nodes), 0)
        self.nodes.append(Node(graph_walk.node_name(tensor), "Placeholder", (), (edge,)))
        return edge

    def _add(self, definition: Any) -> None:
        if definition.name in self._added or definition.op in ("NoOp", "Assign", *_SESSION_VARIABLES):
            return
        self._added.add(definition.name)
        if (op_def := find_op_def(definition.op)) is None:
            raise NoGraph(f"the function {definition.op} cannot be run op by op")
        inputs = tuple(map(self._edge, graph_walk.data_inputs(definition)))
        results = [name for name, _ in graph_walk.spread_arguments(op_def.output_arg, definition)]
        outputs = inputs
        if definition.op == "ReadVariableOp" and inputs[0] in self._variables:
            outputs = (self._variables[inputs[0]],)
        elif definition.op == "AssignVariableOp" and inputs[0] in self._variables:
            self._variables[inputs[0]], outputs = inputs[1], ()
        elif definition.op not in graph_walk.ALIAS_OPS:
            outputs = self._add_node(definition, inputs, len(results))
        for index, (result, edge) in enumerate(zip(results, outputs, strict=False)):
            self._edges.setdefault(f"{definition.name}:{index}", edge)
            self._edges[f"{definition.name}:{result}"] = edge  # As a function names it.

    def _add_node(self, definition: Any, inputs: tuple[Edge, ...], count: int) -> tuple[Edge, ...]:
        """Adds a node that has `count` results, and returns their edges."""
        kernel, name = _Kernel(definition, count), layer_name(definition.name)
        positions = [position for position, edge in enumerate(inputs) if edge in self._variables]
        outputs = tuple(Edge(len(self.nodes), index) for index in range(count + len(positions)))
        if positions:
            values = tuple(self._variables.get(edge, edge) for edge in inputs)
            self.nodes.append(Node(name, definition.op, values, outputs, _OnVariables(kernel, positions)))
            self._variables.update(zip((inputs[position] for position in positions), outputs[count:], strict=True))
        else:
            reads_shapes, flow = definition.op in graph_walk.SHAPE_OPS, self._control_flow(definition)
            self.nodes.append(Node(name, definition.op, inputs, outputs, kernel, reads_shapes, flow))
        return outputs[:count]

    def _control_flow(self, definition: Any) -> ControlFlow | None:
        @functools.cache
        def graph(number: int) -> Graph:
            attribute = (("cond", "body") if is_loop else ("else_branch", "then_branch"))[number]
            return _FunctionGraph(self._graph_def, definition.attr[attribute].func.name)

        is_loop = definition.op in ("While", "StatelessWhile")
        if is_loop or definition.op in ("If", "StatelessIf"):
            return ControlFlow("loop" if is_loop else "conditional", graph)
        return None


class _FunctionGraph(_EagerGraph):
    """A function that a loop or a conditional calls."""

    def __init__(self, graph_def: Any, name: str) -> None:
        super().__init__(graph_def)
        function = next(function for function in graph_def.library.function if function.signature.name == name)
        self.inputs = {
            str(position): self._add_given(f"{argument.name}:0")
            for position, argument in enumerate(function.signature.input_arg)
        }
        for definition in _running_order(list(function.node_def)):
            self._add(definition)
        self.outputs = {
            str(position): self._edge(function.ret[argument.name])
            for position, argument in enumerate(function.signature.output_arg)
        }


class SourceGraph(_EagerGraph):
    """One signature with its calls inlined. The nodes that restore variables and fill tables come before its own."""

    def __init__(self, source: RunnableGraph, key: str, has_explicit_state: bool = False) -> None:
        traits = source.traits(key)
        if ops := ", ".join((*traits.random_ops, *traits.file_ops)):
            raise NoGraph(f"a model that runs {ops} cannot be replayed")
        self._source, self._key = source, key
        flat = source.flat
        flat.reset()
        super().__init__(flat.graph_def)
        endpoint = flat.endpoints[key]
        self.inputs = {name: self._add_given(tensor) for name, tensor in endpoint.inputs.items()}
        self.given = {self._add_given(tensor): value for tensor, value in flat.setup.feeds.items()}
        if tensors := [f"{node.name}:0" for node in flat.nodes(key) if node.op in _SESSION_VARIABLES]:
            self.given.update(zip(map(self._add_given, tensors), flat.session().run(tensors), strict=True))
        self._fed = set(self._edges)
        for name in flat.setup.nodes:
            self._add_needed([name])
        handles = self._add_state(flat) if has_explicit_state else {}
        self._add_needed(endpoint.outputs.values())
        self.outputs = {name: self._edges[tensor] for name, tensor in endpoint.outputs.items()}
        self.outputs |= {name: self._variables[handle] for name, handle in handles.items()}

    def with_explicit_state(self) -> Graph:
        return SourceGraph(self._source, self._key, has_explicit_state=True)

    def _add_needed(self, wanted: Iterable[str]) -> None:
        definitions = graph_walk.needed_nodes(self._graph_def, wanted, self._fed)
        for function in graph_walk.called_functions(self._graph_def, definitions).values():
            eager.add_function(function)
        for definition in _running_order(definitions):
            self._add(definition)

    def _add_state(self, flat: RunnableGraph) -> dict[str, Edge]:
        """Adds an input for each variable that any signature changes, and returns their handles by input name."""
        nodes = [node for key in flat.endpoints for node in flat.nodes(key)]
        handles, reads = {}, {}
        for node in graph_walk.changed_variables(self._graph_def, nodes):
            name = VARIABLE + (node.attr["shared_name"].s.decode() or node.name)
            self._add(node)
            handles[name] = self._edge(node.name)
            self.inputs[name] = self._variables[handles[name]] = self._add_given(name)
            with flat.graph.as_default():
                handle = flat.graph.get_tensor_by_name(f"{node.name}:0")
                reads[name] = tf.raw_ops.ReadVariableOp(resource=handle, dtype=node.attr["dtype"].type)
        self.state = {name: np.asarray(value) for name, value in flat.session().run(reads).items()}
        return handles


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
