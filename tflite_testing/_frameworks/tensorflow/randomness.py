"""Finds the random ops behind each output of a source."""

from collections.abc import Iterable
from typing import Any

from tflite_testing._frameworks.tensorflow.graph_walk import called_functions, node_name
from tflite_testing._frameworks.tensorflow.private.graphs import find_op_def
from tflite_testing._tflite.layer_names import layer_name

_SEED_ARGUMENTS = ("seed", "key", "counter")
_STATE_READERS = ("ReadVariableOp", "RngReadAndSkip", "VariableV2")


def random_nodes(source: Any, key: str) -> dict[str, list[str]]:
    """Describes, by output, the ops that draw new random numbers in each call."""
    traits = source.traits(key)
    if not traits.random_ops and not (traits.stateful and any(map(_seed_positions, source.op_types(key)))):
        return {}
    graph_def = source.flat.graph_def
    nodes = {node.name: node for node in graph_def.node}

    def draws(node: Any) -> bool:
        # Keras and tf.random.Generator feed a stateless op from a variable.
        seeds = (node.input[position] for position in _seed_positions(node.op))
        return node.op in traits.random_ops or any(other.op in _STATE_READERS for other in _ancestors(nodes, seeds))

    found = {}
    for name, tensor in source.endpoints[key].outputs.items():
        behind = _ancestors(nodes, [tensor])
        inner = (node for function in called_functions(graph_def, behind).values() for node in function.node_def)
        drawing = [*filter(draws, behind), *(node for node in inner if node.op in traits.random_ops)]
        found[name] = [f"{node.op} (layer {layer_name(node.name)})" for node in drawing]
    return found


def _seed_positions(op: str) -> list[int]:
    """Returns the inputs that seed a stateless random op. Any other op has none."""
    op_def = find_op_def(op) if op.startswith("Stateless") and not op.startswith("StatelessRandomGet") else None
    arguments = op_def.input_arg if op_def else ()
    return [position for position, argument in enumerate(arguments) if argument.name in _SEED_ARGUMENTS]


def _ancestors(nodes: dict[str, Any], tensors: Iterable[str]) -> list[Any]:
    """Returns the nodes whose values reach the tensors, in the graph's order. Control inputs carry no value."""
    seen, pending = set[str](), list(tensors)
    while pending:
        if (tensor := pending.pop()) not in seen and not tensor.startswith("^"):
            seen.add(tensor)
            node = nodes[node_name(tensor)]
            pending += [node.input[int(tensor.partition(":")[2] or 0)]] if node.op == "IdentityN" else node.input
    names = set(map(node_name, seen))
    return [node for node in nodes.values() if node.name in names]
