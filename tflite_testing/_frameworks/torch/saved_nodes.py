"""Describes the ATen nodes of an exported program as plain data, for the patterns of known bugs."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from tflite_testing._frameworks.external.saved_node import SavedNode, SavedOperand
from tflite_testing._frameworks.torch import effects
from tflite_testing._frameworks.torch.interface import to_array
from tflite_testing._frameworks.torch.steps import origin_of_trace

_MAX_VALUES = 1 << 18  # Enough for the mask of 512 tokens.
_THRESHOLD_OPS = (
    *("eq", "ge", "greater", "greater_equal", "gt", "le", "less", "less_equal", "lt", "ne"),
    *("bucketize", "clamp", "clamp_max", "clamp_min", "clip", "hardtanh", "maximum", "minimum"),
)


def saved_nodes(exported: ExportedProgram) -> list[SavedNode]:
    """Returns the nodes of a program and its subgraphs. An op has no overload in its name, and `add_` is `add`."""
    tensors = {**exported.state_dict, **exported.constants}
    specs = (spec for spec in exported.graph_signature.input_specs if spec.kind != InputKind.USER_INPUT)
    stored = {spec.arg.name: tensors[spec.target] for spec in specs if torch.is_tensor(tensors.get(spec.target))}
    graphs = ((path, module) for path, module in exported.graph_module.named_modules() if hasattr(module, "graph"))
    return [node for path, module in graphs for node in _described(module.graph, path, {} if path else stored)]


def thresholds(nodes: list[SavedNode]) -> Iterator[np.ndarray]:
    """Yields the constants with which the nodes compare, or to which they clamp, a value that is not constant."""
    by_name = {node.name: node for node in nodes}
    for node in (node for node in nodes if node.op in _THRESHOLD_OPS and not node.is_constant):
        arguments = node.arguments.values()
        operands = [by_name[argument.name] for argument in arguments if isinstance(argument, SavedOperand)]
        yield from (operand.value for operand in operands if operand.value is not None)
        is_float = any("float" in operand.dtype for operand in operands)  # As in x > 3, where 3 stands for 3.0.
        yield from (
            np.array(number, float if is_float else None) for number in arguments if type(number) in (int, float)
        )


def _described(graph: fx.Graph, prefix: str, stored: dict[str, torch.Tensor]) -> Iterator[SavedNode]:
    written, constants = _written(graph), dict[fx.Node, Any]()  # A constant's value is None if it is not known.
    for node in (node for node in graph.nodes if node.op != "output"):
        result = node.meta.get("val")
        first = result[0] if isinstance(result, tuple | list) and result else result
        is_tensor = isinstance(first, torch.Tensor)
        shape = tuple(size if isinstance(size, int) else None for size in first.shape) if is_tensor else ()
        is_small = is_tensor and None not in shape and first.numel() <= _MAX_VALUES
        if node.name in stored and node not in written:
            constants[node] = stored[node.name] if is_small else None
        elif node not in written and _is_pure(node) and all(operand in constants for operand in node.all_input_nodes):
            constants[node] = _computed(node, constants) if is_small else None
        value = constants.get(node)
        yield SavedNode(
            prefix + node.name,
            _op_name(node, stored),
            (effects.module_path(node) or node.name) if node.op == "call_function" else "",
            origin_of_trace(node.meta.get("stack_trace") or ""),
            str(first.dtype).removeprefix("torch.") if is_tensor else "",
            shape,
            {name: _plain(argument, prefix) for name, argument in _arguments(node).items()},
            is_constant=node in constants,
            value=to_array(value) if isinstance(value, torch.Tensor) and value.layout == torch.strided else None,
            is_strided=node.name in stored and not stored[node.name].is_contiguous(),
        )


def _op_name(node: fx.Node, stored: dict[str, torch.Tensor]) -> str:
    if node.op != "call_function":
        return "stored" if node.name in stored else "input"
    name = node.target.__name__.partition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")


def _arguments(node: fx.Node) -> dict[str, Any]:
    if hasattr(node.target, "_schema"):
        return effects.arguments_of(node)
    return {str(position): value for position, value in enumerate(node.args)} if node.op == "call_function" else {}


def _plain(argument: Any, prefix: str) -> Any:
    if isinstance(argument, fx.Node):
        return SavedOperand(prefix + argument.name)
    if isinstance(argument, tuple | list):
        return [_plain(item, prefix) for item in argument]
    is_plain = argument is None or isinstance(argument, bool | int | float | complex | str)
    return argument if is_plain else str(argument).removeprefix("torch.")


def _is_pure(node: fx.Node) -> bool:
    if not hasattr(node.target, "_schema"):
        return node.target is operator.getitem
    return not _writes(node) and torch.Tag.nondeterministic_seeded not in node.target.tags


def _writes(node: fx.Node) -> bool:
    schema = node.target._schema
    return schema.is_mutable and schema.name != "aten::detach_"  # That follows `torch.tensor`, and changes no value.


def _written(graph: fx.Graph) -> set[fx.Node]:
    """Returns the nodes whose memory an op writes to, directly or through a view."""
    written: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.target is operator.getitem and node in written:
            written.update(node.all_input_nodes)
        elif schema := getattr(node.target, "_schema", None):
            for argument, value in zip(schema.arguments, effects.arguments_of(node).values(), strict=True):
                if argument.alias_info and (node in written or (argument.alias_info.is_write and _writes(node))):
                    fx.node.map_arg(value, written.add)
    return written


def _computed(node: fx.Node, constants: dict[fx.Node, Any]) -> Any:
    if all(constants[operand] is not None for operand in node.all_input_nodes):
        arguments, keywords = fx.node.map_arg((node.args, node.kwargs), constants.__getitem__)
        with torch.no_grad(), contextlib.suppress(RuntimeError, IndexError):
            return node.target(*arguments, **keywords)
    return None
