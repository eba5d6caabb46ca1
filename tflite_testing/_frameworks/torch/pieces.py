"""Turns an exported program into a Piece, whose ops are Python expressions.

They are the ops that were saved, rewritten so that none works in place. The core ops that diagnosis uses would hide a
bug in the way that litert-torch splits up a larger op, and nobody would recognize their model in them.
"""

import operator
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from tflite_testing._core.converter_log import first_errors
from tflite_testing._core.errors import RequestError
from tflite_testing._frameworks.external.piece import Piece, PieceOp
from tflite_testing._frameworks.torch import effects
from tflite_testing._frameworks.torch.effects import op_name
from tflite_testing._frameworks.torch.interface import Interface, to_array
from tflite_testing._frameworks.torch.spelling import NoSpelling, Speller
from tflite_testing._frameworks.torch.steps import origin_of_trace, saved_name

NUMBER = "#"
"""The first character of the key of a Python number, such as a size. The key of one of several outputs ends in [n]."""

_READS_SHAPES = ("sym_size", "sym_numel", "sym_stride")

Code = tuple[str, str]
"""An op's definition: the template of an Expression, and the functions that it passes to a loop or a branch."""


def whole_piece(exported: ExportedProgram, interface: Interface) -> Piece:
    """Returns all ops of a program. Raises RequestError if they cannot be written as Python."""
    try:
        functional = exported.run_decompositions({})
    except Exception as error:
        raise RequestError(f"PyTorch cannot split the model into its ops ({first_errors(str(error))})") from None
    try:
        return _Reader(functional, interface).piece
    except NoSpelling as kind:
        raise RequestError(f"an op has an argument of the type {kind}") from None


class _Reader:
    """Reads a functional program. A buffer that it updates is cloned before its first use, and then written to."""

    def __init__(self, functional: ExportedProgram, interface: Interface) -> None:
        self._speller, self._function_count = Speller(), 0
        self._ops: list[PieceOp] = []
        placeholders = [node for node in functional.graph.nodes if node.op == "placeholder"]
        specs = dict(zip(placeholders, functional.graph_signature.input_specs, strict=True))
        stored = {spec.target: node for node, spec in specs.items() if spec.kind != InputKind.USER_INPUT}
        tensors = {**functional.state_dict, **functional.constants}
        constants = {_key(node): to_array(tensors[name]) for name, node in stored.items() if node.users}
        fed = [node for node in placeholders if node not in stored.values() and _is_tensor(node)]
        self._varying = set(map(_key, fed))
        new_values = {stored[name]: _copied(node, stored[name]) for name, node in effects.updates(functional).items()}
        self._unread = dict.fromkeys(buffer for buffer in new_values if buffer.users)
        constants |= {f"{_key(buffer)} state": constants.pop(_key(buffer)) for buffer in self._unread}
        outputs = interface.output_nodes(functional)
        for node in functional.graph.nodes:
            if node.op == "call_function" and node.target is not operator.getitem:
                self._add(node)
            for buffer in (buffer for buffer, value in new_values.items() if value is node and buffer.users):
                self._write(buffer, node)
        self._read(*self._unread)
        for node in (node for node in placeholders if not _is_tensor(node) and node.users):
            constants[_key(node)] = np.asarray(getattr(specs[node].arg, "value", None))
        self.piece = Piece(
            "tflite_testing._frameworks.torch.editor",
            tuple(self._ops),
            constants,
            dict(zip(interface.signature.inputs, map(_key, fed), strict=True)),
            {name: _key(node) for name, node in outputs.items()},
            {_key(node): axes for node in functional.graph.nodes if (axes := _open_axes(node))},
            frozenset(self._varying),
        )

    def _add(self, node: fx.Node) -> None:
        picks = [user for user in node.users if user.target is operator.getitem]
        if not node.users:  # An assertion.
            return
        code, operands, sizes, hidden = self._code(node)
        self._read(*operands)
        inputs, results = tuple(map(_key, operands)), tuple(dict.fromkeys(map(_key, picks or [node])))
        if op_name(node) not in _READS_SHAPES and self._varying.intersection(inputs):
            self._varying.update(results)
        layer, origin = effects.module_path(node) or saved_name(node), node.meta.get("stack_trace") or ""
        place, numbers = (layer, origin_of_trace(origin)), tuple(key for key in inputs if key.startswith(NUMBER))
        self._ops.append(PieceOp(op_name(node), code, inputs, results, sizes, hidden, *place, numbers))

    def _read(self, *nodes: fx.Node) -> None:
        for buffer in (node for node in nodes if node in self._unread):
            del self._unread[buffer]
            self._varying.add(_key(buffer))
            self._ops.append(PieceOp("clone", ("{0}.clone()", ""), (f"{_key(buffer)} state",), (_key(buffer),)))

    def _write(self, buffer: fx.Node, value: fx.Node) -> None:
        self._read(buffer, value)
        self._ops.append(PieceOp("copy_", ("{0}.copy_({1})", ""), (f"{_key(buffer)} state", _key(value)), ()))

    def _code(self, node: fx.Node) -> tuple[Code, list[fx.Node], tuple[int, ...], str]:
        """Returns a node's definition, its operands other than subgraphs, its sizes, and where it may hide weights."""
        expression, functions = self._speller.expression(node), list[str]()
        operands = [operand for operand in expression.operands if operand.op != "get_attr"]
        texts = [
            f"{{{operands.index(operand)}}}" if operand in operands else self._function(operand, functions)
            for operand in expression.operands
        ]
        template = expression.template
        if functions:  # Such an op has no sizes, and no text with braces.
            template = template.format(*texts)
        has_numbers = expression.has_numbers or "quantize" in op_name(node)
        hidden = "the numbers in its code" if has_numbers or functions else ""
        return (template, "".join(functions)), operands, expression.sizes, hidden

    def _function(self, attribute: fx.Node, functions: list[str]) -> str:
        """Adds a subgraph to `functions` as a Python function, and returns its name."""
        graph = operator.attrgetter(attribute.target)(attribute.graph.owning_module).graph
        parameters = [node for node in graph.nodes if node.op == "placeholder"]
        names, lines = {node: f"x{number}" for number, node in enumerate(parameters)}, list[str]()
        for node in graph.nodes:
            if node.target is operator.getitem:
                names[node] = f"{names[node.args[0]]}[{node.args[1]}]"
            elif node.op == "call_function" and node.users:
                (template, inner), operands, sizes, _ = self._code(node)
                functions.append(inner)
                names[node] = f"t{len(lines)}"
                lines.append(f"{names[node]} = {template.format(*map(names.get, operands), s=sizes)}")
            elif node.op == "output":
                lines.append(f"return {fx.node.map_arg(node.args[0], names.get)}".replace("'", ""))
        name, self._function_count = f"function_{self._function_count}", self._function_count + 1
        body = "".join(f"    {line}\n" for line in lines)
        functions.append(f"def {name}({', '.join(names[node] for node in parameters)}):\n{body}\n\n")
        return name


def _key(node: fx.Node) -> str:
    name = f"{node.args[0].name}[{node.args[1]}]" if node.target is operator.getitem else node.name
    return name if _is_tensor(node) else NUMBER + name


def _is_tensor(node: fx.Node) -> bool:
    return torch.is_tensor(node.meta.get("val"))


def _open_axes(node: fx.Node) -> tuple[int, ...]:
    sizes: Any = node.meta["val"].shape if _is_tensor(node) else ()
    return tuple(axis for axis, size in enumerate(sizes) if not isinstance(size, int) and size.node.expr.free_symbols)


def _copied(update: fx.Node, buffer: fx.Node) -> fx.Node:
    """Returns the node whose value is copied into a buffer."""
    return update.args[1] if update.target is torch.ops.aten.copy.default and update.args[0] is buffer else update
