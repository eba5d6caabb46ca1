"""Makes a specimen of a whole signature of the source. This runs in TensorFlow's worker."""

import graphlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tflite_testing._core.calls import Call
from tflite_testing._core.tensors import Tensors
from tflite_testing._frameworks.tensorflow import graph_walk
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.shrinking.graph_candidate import GraphCandidate, GraphNode
from tflite_testing._frameworks.tensorflow.shrinking.graphs import open_axes, static_shape
from tflite_testing._frameworks.tensorflow.source import RunnableGraph, Setup

_CONSTANTS = ("Const", "Variable", "VariableV2")


def candidate_of(
    source: RunnableGraph, key: str, calls: tuple[Call, ...], samples: list[Tensors], outputs: Collection[str]
) -> GraphCandidate | None:
    """What an op reads from a variable or a table becomes a constant or an input. Nodes get neutral names."""
    flat, endpoint = source.flat, source.endpoints[key]
    loops = [node for node in flat.nodes(key) if node.op.endswith(("While", "If", "Case"))]
    if loops and not source.traits(key).stateful and not source.traits(key).lookup_ops:
        # They take variables whole.
        flat = RunnableGraph(_without_shape_notes(source.frozen(key)), source.endpoints, Setup())
    definitions = {node.name: node for node in flat.nodes(key)}
    if any(node.op in ("Switch", "Merge") for node in definitions.values()):
        return None
    fed = {tensor: name for name, tensor in endpoint.inputs.items()}

    def origin(tensor: str) -> str:
        while (tensor := graph_walk.with_output_index(tensor)) not in fed:
            node = definitions[graph_walk.node_name(tensor)]
            if node.op not in graph_walk.ALIAS_OPS:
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
        if node.op not in graph_walk.SHAPE_OPS and varying.intersection(operands[name]):
            varying.update(results)
        has_handles = any(one.dtype == tf.resource for one in (*operation.inputs, *operation.outputs))
        if results and not has_handles and node.op not in _CONSTANTS:
            bare = tf.compat.v1.NodeDef(op=node.op, attr={k: v for k, v in node.attr.items() if k[0] != "_"})
            nodes.append(GraphNode(node.op, bare.SerializeToString(deterministic=True), tuple(operands[name]), results))
    rest = tf.compat.v1.GraphDef(library=flat.graph_def.library, versions=flat.graph_def.versions).SerializeToString()
    whole = GraphCandidate(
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
        tensor: endpoint.signature.inputs[fed[tensor]].shape if tensor in fed else static_shape(flat.graph, tensor)
        for tensor in inputs
    }
    return replace(
        whole,
        fed=frozenset(fed),
        inputs={tensor: [row[tensor] for row in rows] for tensor in inputs},
        values=flat.fetch(key, samples[len(calls) - 1], constants),
        open_axes={tensor: open_axes(shapes[tensor], rows[0][tensor]) for tensor in inputs},
    )


def _without_shape_notes(frozen: Any) -> Any:
    """Freezing leaves those of the variables' handles."""
    for holder in (*graph_walk.all_nodes(frozen), *frozen.library.function):
        for name in ("_output_shapes", "_input_shapes"):
            holder.attr.pop(name, None)
    for function in frozen.library.function:
        function.ClearField("arg_attr")
    return frozen
