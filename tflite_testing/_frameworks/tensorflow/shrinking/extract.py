"""Turns one signature of a TensorFlow source into a shrink candidate. This runs in a worker."""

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


def extract_candidate(
    source: RunnableGraph, key: str, calls: tuple[Call, ...], samples: list[Tensors], outputs: Collection[str]
) -> GraphCandidate | None:
    """Returns the nodes that compute `outputs` of the signature `key`, with the samples, as a shrink candidate.

    A value read from a variable or a table becomes a constant or an input, and the nodes lose their names. Returns
    None for a graph with TensorFlow 1 control flow.
    """
    flat, endpoint = source.flat, source.endpoints[key]
    has_control_flow = any(node.op.endswith(("While", "If", "Case")) for node in flat.nodes(key))
    if has_control_flow and not source.traits(key).stateful and not source.traits(key).lookup_ops:
        # Loops and branches take the variables' handles, not their values, so freeze the variables.
        flat = RunnableGraph(_without_shape_annotations(source.frozen(key)), source.endpoints, Setup())
    definitions = {node.name: node for node in flat.nodes(key)}
    if any(node.op in ("Switch", "Merge") for node in definitions.values()):
        return None
    fed = {tensor: name for name, tensor in endpoint.inputs.items()}

    def origin(tensor: str) -> str:
        """Follows a tensor back through Identity and similar ops."""
        while (tensor := graph_walk.with_output_index(tensor)) not in fed:
            node = definitions[graph_walk.node_name(tensor)]
            if node.op not in graph_walk.ALIAS_OPS:
                break
            tensor = node.input[graph_walk.output_index(tensor)]
        return tensor

    operands = {name: list(map(origin, graph_walk.data_inputs(node))) for name, node in definitions.items()}
    wanted = [origin(endpoint.outputs[name]) for name in outputs]
    used = {*wanted, *(edge for edges in operands.values() for edge in edges)}
    varying, nodes = set(fed), []
    waits_for = {name: list(map(graph_walk.node_name, edges)) for name, edges in operands.items()}
    for name in (name for name in graphlib.TopologicalSorter(waits_for).static_order() if name in definitions):
        node, operation = definitions[name], flat.graph.get_operation_by_name(name)
        results = tuple(tensor.name for tensor in operation.outputs if tensor.name in used)
        if node.op not in graph_walk.SHAPE_OPS and varying.intersection(operands[name]):
            varying.update(results)
        has_handles = any(tensor.dtype == tf.resource for tensor in (*operation.inputs, *operation.outputs))
        if results and not has_handles and node.op not in _CONSTANTS:
            bare = tf.compat.v1.NodeDef(op=node.op, attr={k: v for k, v in node.attr.items() if k[0] != "_"})
            nodes.append(GraphNode(node.op, bare.SerializeToString(deterministic=True), tuple(operands[name]), results))
    library = tf.compat.v1.GraphDef(library=flat.graph_def.library, versions=flat.graph_def.versions)
    whole = GraphCandidate(
        calls=calls,
        inputs={},
        synthetic=frozenset(),
        nodes=tuple(nodes),
        values={},
        outputs=tuple(dict.fromkeys(wanted)),
        open_axes={},
        varying=frozenset(varying),
        library=library.SerializeToString(),
    ).pruned()
    # Each tensor that the nodes read but do not compute becomes an input or a constant.
    computed = {tensor for node in whole.nodes for tensor in node.results}
    read = [tensor for node in whole.nodes for tensor in node.inputs]
    external = [tensor for tensor in [*read, *wanted] if tensor not in computed]
    inputs = {tensor: tensor for tensor in external if tensor in varying}
    constants = {tensor: tensor for tensor in external if tensor not in varying}
    flat.reset()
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


def _without_shape_annotations(frozen: Any) -> Any:
    """Removes a frozen graph's shape annotations, which still describe the variables' handles, and returns it."""
    for holder in (*graph_walk.all_nodes(frozen), *frozen.library.function):
        for name in ("_output_shapes", "_input_shapes"):
            holder.attr.pop(name, None)
    for function in frozen.library.function:
        function.ClearField("arg_attr")
    return frozen
