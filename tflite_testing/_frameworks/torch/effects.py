"""Finds what an exported program does besides computing outputs: updating its state, and drawing random numbers."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from tflite_testing._core.errors import RequestError
from tflite_testing._core.runner import Traits

_UPDATES = ("BUFFER_MUTATION", "PARAMETER_MUTATION")
_STORES = ("copy_", "index_copy_", "index_put_", "scatter_")
_PARTS, _WRITES_OF_PARTS = ("slice", "select"), ("slice_scatter", "select_scatter")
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
    return []


def require_eval_mode(exported: ExportedProgram) -> None:
    """Raises RequestError if a batch norm ignores and updates its running statistics."""
    for node in (node for node in exported.graph.nodes if "batch_norm" in op_name(node)):
        if (arguments := arguments_of(node)).get("training") and arguments.get("running_mean") is not None:
            raise RequestError(
                f"The model was exported in training mode: the batch norm {module_path(node) or node.name} uses the "
                "statistics of each batch instead of those that it learned. Call model.eval() before you export it. "
                "If you want that, build the layer with track_running_stats=False."
            )


def is_scratch(old: fx.Node, new: fx.Node) -> bool:
    """Says whether a functional program overwrites fixed parts of a buffer before it reads any of it.

    Such a buffer carries nothing from one call to the next. `old` and `new` are its values before and after a call.
    """
    pending = [old]
    while pending:
        node = pending.pop()
        for user in node.users:
            name, has_fixed_place = op_name(user), not any(isinstance(size, fx.Node) for size in user.args[2:])
            if name == "copy" and user.args[1] is not node:
                continue
            if name not in (*_PARTS, *_WRITES_OF_PARTS) or not has_fixed_place:
                return False
            pending += [] if user is new else [user]
    return True


def lost_arguments(exported: ExportedProgram, outputs: Collection[fx.Node]) -> list[str]:
    """Returns the arguments into which a call stores values from its other arguments, and that it does not return.

    That is how a cache is kept. Arithmetic in place, as in `x -= mean`, only saves memory.
    """
    arguments = [node for node in exported.graph.nodes if node.name in exported.graph_signature.user_inputs]
    lost = []
    for argument in arguments:
        views = {argument}
        for node in exported.graph.nodes:
            schema = getattr(node.target, "_schema", None)
            is_alias = op_name(node) in ("clone", "getitem") or (schema and any(r.alias_info for r in schema.returns))
            if is_alias and node.args and isinstance(node.args[0], fx.Node) and node.args[0] in views:
                views.add(node)
        stores = [node for node in views if op_name(node) in _STORES and not _is_on_a_copy(node)]
        stored = {operand for node in stores for operand in node.all_input_nodes}
        if ancestors(stored).intersection(arguments) - {argument} and not (views | stored).intersection(outputs):
            lost.append(argument.name)
    return lost


def _is_on_a_copy(view: fx.Node) -> bool:
    return view.op != "placeholder" and (op_name(view) == "clone" or _is_on_a_copy(view.args[0]))


def updates(functional: ExportedProgram) -> dict[str, fx.Node]:
    """Returns the node with the new value of each tensor that a functional program updates."""
    output = next(node for node in functional.graph.nodes if node.op == "output")
    results = zip(functional.graph_signature.output_specs, output.args[0], strict=True)
    return {spec.target: node for spec, node in results if spec.kind.name in _UPDATES}


def random_nodes(exported: ExportedProgram, outputs: dict[str, fx.Node]) -> dict[str, list[str]]:
    """Returns, for each output, the random ops that it depends on, each with its module."""
    random = {
        node: f"{op_name(op)} (in {module_path(op) or 'forward'})"
        for node in exported.graph.nodes
        for op in (node, *_ops_inside(exported, node))
        if _is_random(op)
    }
    found = {name: ancestors([node]) for name, node in outputs.items()} if random else {}
    return {name: [text for node, text in random.items() if node in nodes] for name, nodes in found.items()}


def traits(exported: ExportedProgram, outputs: dict[str, fx.Node], has_state: bool, carried: Collection[str]) -> Traits:
    """Returns a program's traits. `carried` are the buffers through which one call affects the next one's outputs."""
    needed = ancestors(outputs.values())
    random_ops = {op_name(op) for node in needed for op in (node, *_ops_inside(exported, node)) if _is_random(op)}
    variables = (*carried, *(f"its argument {name}" for name in lost_arguments(exported, outputs.values())))
    ops = (node for node in exported.graph.nodes if node.op == "call_function" and "quantize" in str(node.target))
    inputs = set(exported.graph_signature.user_inputs)
    rounds = any(other.name in inputs for other in ancestors(ops))  # Rounded weights alone are just other weights.
    return Traits(stateful=has_state, random_ops=tuple(sorted(random_ops)), rounds=rounds, variables=variables)


def ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """Returns the nodes, and all that they depend on."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def op_name(node: fx.Node) -> str:
    """Returns the name of a node's op without its overload, such as "add_", or "" if the node calls no op."""
    return getattr(node.target, "__name__", "").partition(".")[0]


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
