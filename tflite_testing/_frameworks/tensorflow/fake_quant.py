"""Removes the FakeQuant nodes from a source's activations, which gives the reference for the audit's run in float."""

import copy
from collections import defaultdict
from typing import Any

from tflite_testing._frameworks.tensorflow import graph_walk
from tflite_testing._frameworks.tensorflow.graph_walk import FAKE_QUANT_PREFIXES, data_inputs, with_output_index
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.source import RunnableGraph


def with_exact_activations(flat: RunnableGraph) -> Any:
    """Returns the GraphDef of a flattened source with an Identity for each FakeQuant on an activation.

    Weights stay rounded, as they are in the float model. Returns None if a loop or a branch has a FakeQuant, since
    weights cannot be told from activations there.
    """
    needed = list({node.name: node for key in flat.endpoints for node in flat.nodes(key)}.values())
    functions = graph_walk.called_functions(flat.graph_def, needed).values()
    if any(node.op.startswith(FAKE_QUANT_PREFIXES) for function in functions for node in function.node_def):
        return None
    inputs = [tensor for endpoint in flat.endpoints.values() for tensor in endpoint.inputs.values()]
    state = [node.input[0] for node in needed if node.op.startswith("Assign")]
    activations, graph_def = _downstream(needed, [*inputs, *state]), copy.deepcopy(flat.graph_def)
    for node in graph_def.node:
        if node.op.startswith(FAKE_QUANT_PREFIXES) and with_output_index(node.input[0]) in activations:
            dtype = node.attr["T"].type or tf.float32.as_datatype_enum
            node.ClearField("attr")
            node.op, node.attr["T"].type = "Identity", dtype
            del node.input[1 : len(data_inputs(node))]
    return graph_def


def _downstream(nodes: list[Any], tensors: list[str]) -> set[str]:
    """Returns `tensors` and the tensors whose values depend on them, of those that the nodes read."""
    readers, outputs = defaultdict(list), defaultdict(set)
    for node in nodes:
        for position, tensor in enumerate(map(with_output_index, data_inputs(node))):
            readers[tensor].append((node, position))
            outputs[graph_walk.node_name(tensor)].add(tensor)
    found, pending, visited = set(), list(map(with_output_index, tensors)), set()
    while pending:
        if (tensor := pending.pop()) not in found:
            found.add(tensor)
            for node, position in readers[tensor]:
                if node.op == "IdentityN":
                    pending.append(f"{node.name}:{position}")
                elif node.op not in graph_walk.SHAPE_OPS and node.name not in visited:
                    visited.add(node.name)
                    pending += outputs[node.name]
    return found
