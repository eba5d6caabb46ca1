"""Finds what an exported program does besides computing outputs: updating its buffers, and drawing random numbers."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from tflite_testing._core.runner import Traits

_UPDATES = ("BUFFER_MUTATION", "PARAMETER_MUTATION")
# An op that may draw random numbers draws none if one of these arguments is zero or false.
_SWITCHES = ("train", "training", "p", "dropout_p", "dropout")


def updated_tensors(exported: ExportedProgram, functional: Callable[[], ExportedProgram]) -> list[str]:
    """Returns the names of the buffers and parameters that a call changes.

    A saved program does not list them. Its `functional` form does, but that takes seconds, so it is built only if an
    op may write to such a tensor.
    """
    stored = {spec.arg.name for spec in exported.graph_signature.input_specs if spec.kind != InputKind.USER_INPUT}
    views = {node for node in exported.graph.nodes if node.op == "placeholder" and node.name in stored}
    for node in (node for node in exported.graph.nodes if views.intersection(node.all_input_nodes)):
        schema = getattr(node.target, "_schema", None)
        if schema is None:  # It picks from a list, or calls a subgraph.
            views.add(node)
            if any(map(_writes, _ops_inside(exported, node))):
                return list(updates(functional()))
            continue
        for argument, value in zip(schema.arguments, arguments_of(node).values(), strict=True):
            if argument.alias_info and isinstance(value, fx.Node) and value in views:
                if argument.alias_info.is_write:
                    return list(updates(functional()))
                views.add(node)
        if "batch_norm" in schema.name and arguments_of(node).get("training"):  # Its schema hides what it writes.
            return list(updates(functional()))
    return []


def updates(functional: ExportedProgram) -> dict[str, fx.Node]:
    """Returns the node with the new value of each tensor that a functional program updates."""
    output = next(node for node in functional.graph.nodes if node.op == "output")
    results = zip(functional.graph_signature.output_specs, output.args[0], strict=True)
    return {
        spec.target: node
        for spec, node in results
        if spec.kind.name in _UPDATES and spec.kind != OutputKind.USER_OUTPUT
    }


def random_nodes(exported: ExportedProgram, outputs: dict[str, fx.Node]) -> dict[str, list[str]]:
    """Returns, for each output, the random ops that it depends on, each with its module."""
    random = {
        node: f"{op.target.__name__.partition('.')[0]} (in {module_path(op) or 'forward'})"
        for node in exported.graph.nodes
        for op in (node, *_ops_inside(exported, node))
        if _is_random(op)
    }
    found = {name: ancestors([node]) for name, node in outputs.items()} if random else {}
    return {name: [text for node, text in random.items() if node in nodes] for name, nodes in found.items()}


def traits(exported: ExportedProgram, state: Collection[str], random: dict[str, list[str]]) -> Traits:
    random_ops = {text.partition(" ")[0] for texts in random.values() for text in texts}
    ops = (node for node in exported.graph.nodes if node.op == "call_function" and "quantize" in str(node.target))
    inputs = set(exported.graph_signature.user_inputs)
    rounds = any(other.name in inputs for other in ancestors(ops))  # Rounded weights alone are just other weights.
    return Traits(stateful=bool(state), random_ops=tuple(sorted(random_ops)), rounds=rounds, variables=tuple(state))


def ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """Returns the nodes, and all that they depend on."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def module_path(node: fx.Node) -> str:
    """Returns the path of the innermost module that a node is in, which is "" for the model itself."""
    path = next(reversed((node.meta.get("nn_module_stack") or {"": ("",)}).values()))[0]
    return path.removeprefix("L['self']").removeprefix(".")


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Returns all arguments of an op by name, with their defaults."""
    return {
        argument.name: node.args[index]
        if index < len(node.args)
        else node.kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(node.target._schema.arguments)
    }


def _writes(node: fx.Node) -> bool:
    return hasattr(node.target, "_schema") and node.target._schema.is_mutable


def _is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return all(value for name, value in arguments_of(node).items() if name in _SWITCHES and value is not None)


def _ops_inside(exported: ExportedProgram, node: fx.Node) -> Iterator[fx.Node]:
    """Yields the nodes of the subgraphs that a node calls, at any depth."""
    for operand in (operand for operand in node.all_input_nodes if operand.op == "get_attr"):
        for module in exported.graph_module.get_submodule(operand.target).modules():
            yield from module.graph.nodes
