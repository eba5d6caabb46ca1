"""Makes a specimen of a source, and a GraphDef of a specimen. This runs in TensorFlow's worker."""

import graphlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from tflite_testing._base.calls import Call
from tflite_testing._base.errors import RequestError
from tflite_testing._base.tensors import Tensors, dtype_name
from tflite_testing._debug.shrinking.graph_specimen import GraphNode, GraphSpecimen
from tflite_testing._source import graph_walk
from tflite_testing._source.source import Source, import_graph, new_session
from tflite_testing._tf.private import tf

_ALIASES = ("Identity", "IdentityN", "StopGradient", "Snapshot", "PlaceholderWithDefault")
_SHAPE_READERS = ("Shape", "ShapeN", "Size", "Rank")
_CONSTANTS = ("Const", "Variable", "VariableV2")

Evaluated = dict[str, tuple[list[np.ndarray], tuple[int, ...]]]
"""For each tensor, its value in every sample and its axes of unknown size."""


def specimen_of(
    source: Source, key: str, calls: tuple[Call, ...], samples: list[Tensors], outputs: Collection[str]
) -> GraphSpecimen | None:
    """What an op reads from a variable or a table becomes a constant or an input. Nodes get neutral names."""
    flat, endpoint = source.flat, source.endpoints[key]
    definitions = {node.name: node for node in flat.nodes(key)}
    if any(node.op in ("Switch", "Merge") for node in definitions.values()):
        return None
    fed = {tensor: name for name, tensor in endpoint.inputs.items()}

    def origin(tensor: str) -> str:
        while (tensor := graph_walk.with_output_index(tensor)) not in fed:
            node = definitions[graph_walk.node_name(tensor)]
            if node.op not in _ALIASES:
                break
            tensor = node.input[int(tensor.partition(":")[2])]
        return tensor

    operands = {name: [origin(edge) for edge in node.input if edge[0] != "^"] for name, node in definitions.items()}
    wanted = [origin(endpoint.outputs[name]) for name in outputs]
    used, varying, nodes = {*wanted, *(edge for edges in operands.values() for edge in edges)}, set(fed), []
    waits_for = {name: list(map(graph_walk.node_name, edges)) for name, edges in operands.items()}
    for name in (name for name in graphlib.TopologicalSorter(waits_for).static_order() if name in definitions):
        node, operation = definitions[name], flat.graph.get_operation_by_name(name)
        results = tuple(one.name for one in operation.outputs if one.name in used)
        if node.op not in _SHAPE_READERS and varying.intersection(operands[name]):
            varying.update(results)
        has_handles = any(one.dtype == tf.resource for one in (*operation.inputs, *operation.outputs))
        if results and not has_handles and node.op not in _CONSTANTS:
            bare = tf.compat.v1.NodeDef(op=node.op, attr={k: v for k, v in node.attr.items() if k[0] != "_"})
            nodes.append(GraphNode(node.op, bare.SerializeToString(deterministic=True), tuple(operands[name]), results))
    rest = tf.compat.v1.GraphDef(library=flat.graph_def.library, versions=flat.graph_def.versions).SerializeToString()
    whole = GraphSpecimen(
        calls, {}, frozenset(), tuple(nodes), {}, tuple(dict.fromkeys(wanted)), {}, frozenset(varying), rest
    ).pruned()
    made = {key for node in whole.nodes for key in node.results}
    needed = [
        key
        for key in dict.fromkeys([*(key for node in whole.nodes for key in node.inputs), *wanted])
        if key not in made
    ]
    flat.reset()
    inputs, constants = ({key: key for key in needed if (key in varying) == varies} for varies in (True, False))
    rows = [flat.fetch(key, sample, inputs) for sample in samples]
    flat.reset()
    shapes = {
        tensor: endpoint.signature.inputs[fed[tensor]].shape if tensor in fed else _shape(flat.graph, tensor)
        for tensor in inputs
    }
    return replace(
        whole,
        inputs={tensor: [row[tensor] for row in rows] for tensor in inputs},
        values=flat.fetch(key, samples[len(calls) - 1], constants),
        open_axes={tensor: _open_axes(shapes[tensor], rows[0][tensor]) for tensor in inputs},
    )


def runnable_graph(specimen: GraphSpecimen) -> bytes | None:
    """None if TensorFlow rejects it, or one of its samples."""
    graph_def, names = _graph_def(specimen)
    is_valid = _run(graph_def, names, specimen.samples()[: len(specimen.calls)], specimen.outputs)
    return graph_def.SerializeToString(deterministic=True) if is_valid else None


def evaluate(specimen: GraphSpecimen, keys: list[str]) -> Evaluated | None:
    return _run(*_graph_def(replace(specimen, outputs=tuple(keys)).pruned(), specimen), specimen.samples(), keys)


def _graph_def(specimen: GraphSpecimen, inputs_of: GraphSpecimen | None = None) -> tuple[Any, dict[str, str]]:
    """With each key's tensor in it. The inputs are x0, x1 and so on, and the outputs y0, y1."""
    rest, graph_def, names = tf.compat.v1.GraphDef.FromString(specimen.rest), tf.compat.v1.GraphDef(), dict[str, str]()
    for number, (key, (first, *_)) in enumerate((inputs_of or specimen).inputs.items()):
        shape = [None if axis in specimen.open_axes.get(key, ()) else size for axis, size in enumerate(first.shape)]
        node = graph_def.node.add(name=f"x{number}", op="Placeholder")
        node.attr["dtype"].type = _dtype(first)
        node.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
        names[key] = f"x{number}:0"
    for number, (key, value) in enumerate(specimen.values.items()):
        node = graph_def.node.add(name=f"constant_{number}", op="Const")
        node.attr["dtype"].type = _dtype(value)
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, _dtype(value), value.shape))
        names[key] = f"constant_{number}:0"
    for number, one in enumerate(specimen.nodes):
        node = graph_def.node.add()
        node.ParseFromString(one.definition)
        node.name = f"{node.op.lower().lstrip('_')}_{number}"
        node.input.extend(names[key].removesuffix(":0") for key in one.inputs)
        names.update({key: f"{node.name}:{key.rpartition(':')[2]}" for key in one.results})
    graph_def.library.function.extend(graph_walk.called_functions(rest, graph_def.node).values())
    graph_def.versions.CopyFrom(rest.versions)
    return graph_def, names


def _run(graph_def: Any, names: dict[str, str], samples: list[Tensors], keys: Collection[str]) -> Evaluated | None:
    """Adds the outputs to the graph."""
    try:
        graph = import_graph(graph_def)
        with new_session(graph, one_thread=True) as session:
            rows = [
                session.run({key: names[key] for key in keys}, {f"{name}:0": one[name] for name in one})
                for one in samples
            ]
    except (RequestError, ValueError, tf.errors.OpError):
        return None
    found = {}
    for number, key in enumerate(keys):
        node = graph_def.node.add(name=f"y{number}", op="Identity", input=[names[key].removesuffix(":0")])
        node.attr["T"].type = graph.get_tensor_by_name(names[key]).dtype.as_datatype_enum
        values = [np.asarray(row[key], object if isinstance(row[key], bytes) else None) for row in rows]
        found[key] = values, _open_axes(_shape(graph, names[key]), values[0])
    return found


def _dtype(value: np.ndarray) -> int:
    return tf.as_dtype(dtype_name(value)).as_datatype_enum


def _shape(graph: Any, tensor: str) -> tuple[int | None, ...] | None:
    shape = graph.get_tensor_by_name(tensor).shape
    return None if shape.rank is None else tuple(shape.as_list())


def _open_axes(shape: tuple[int | None, ...] | None, value: np.ndarray) -> tuple[int, ...]:
    return tuple(axis for axis in range(value.ndim) if shape is None or shape[axis] is None)
