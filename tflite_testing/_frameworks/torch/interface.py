"""The inputs and outputs of an exported program: their names, types, sizes and examples."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tflite_testing._core.errors import RequestError
from tflite_testing._core.names import as_identifier
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Signature, Tensors, TensorSpec, numpy_dtype
from tflite_testing._frameworks.external.program import Shapes


class Interface:
    """The tensors among a program's inputs and outputs. Its other arguments were fixed when it was exported.

    An input is named after its argument, and an output after its key or position. A tensor's first alias is the name
    that litert-torch gives it.
    """

    def __init__(self, exported: ExportedProgram) -> None:
        self._exported, specs = exported, exported.graph_signature.input_specs
        self._arguments = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]
        nodes = {node.name: node.meta.get("val") for node in exported.graph.nodes if node.op == "placeholder"}
        values: list[Any] = [nodes.get(argument.name) for argument in self._arguments]
        if any(isinstance(value, torch.SymInt) for value in values):
            raise RequestError("The model takes a dynamic int, which a TFLite model cannot. Pass a tensor instead.")
        positional, keywords = pytree.tree_unflatten(list(range(len(values))), exported.call_spec.in_spec)
        converted = {index: f"args_{name}" for name, index in _named_leaves(positional)}
        converted |= {index: name for name, index in _named_leaves(keywords)}
        tensors = [index for index, value in enumerate(values) if isinstance(value, torch.Tensor)]
        self._inputs = {self._arguments[index].name: values[index] for index in tensors}
        inputs = [
            _spec(name, value, converted[index], f"args_{position}")
            for position, (index, (name, value)) in enumerate(zip(tensors, self._inputs.items(), strict=True))
        ]
        results = _user_outputs(exported)
        tree = pytree.tree_unflatten(list(range(len(results))), exported.call_spec.out_spec)
        names = {index: name for name, index in _named_leaves(tree)} if isinstance(tree, dict) else {}
        self._outputs = {
            names.get(index, f"output_{index}"): index
            for index, node in enumerate(results)
            if isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)
        }
        if not self._outputs:
            raise RequestError("The model returns no tensor, so there is nothing to compare. Return its results.")
        outputs = [
            _spec(name, results[index].meta["val"], name, f"output_{position}")
            for position, (name, index) in enumerate(self._outputs.items())
        ]
        self.signature = Signature(
            DEFAULT_SIGNATURE, *({spec.name: spec for spec in side} for side in (inputs, outputs))
        )

    def output_nodes(self, exported: ExportedProgram) -> dict[str, fx.Node]:
        """Returns the node of each output, in this program or in a decomposition of it."""
        results = _user_outputs(exported)
        return {name: results[index] for name, index in self._outputs.items()}

    def example(self) -> Tensors | None:
        """Returns the example that the program was exported with, or None if it was not saved."""
        saved = pytree.tree_leaves(self._exported.example_inputs or ())
        tensors = [to_array(value) for value in saved if isinstance(value, torch.Tensor)]
        if [(value.dtype.name, value.ndim) for value in tensors] != [
            (spec.dtype, len(spec.shape or ())) for spec in self.signature.inputs.values()
        ]:
            return None
        return dict(zip(self._inputs, tensors, strict=True))

    def shapes(self) -> tuple[Shapes, ...]:
        """Returns input shapes for the example's dynamic sizes, the least, an odd size between, and the greatest."""
        choices = {}
        for symbol, hint in self._symbols().items():
            bounds = self._exported.range_constraints.get(symbol)
            least = max(int(bounds.lower), 1) if bounds and bounds.lower > 2 else 1  # 0 and 1 are stored as 2.
            greatest = int(bounds.upper) if bounds and bounds.upper < 2**31 else 2 * hint + 1
            choices[symbol] = (hint, least, min(hint + 1 | 1, greatest), greatest)
        return tuple(
            self._shapes_at(dict(zip(choices, sizes, strict=True))) for sizes in zip(*choices.values(), strict=True)
        )

    def flat_module(
        self, module: fx.GraphModule, wanted: Signature | None = None, channels_last: Collection[str] = ()
    ) -> fx.GraphModule:
        """Rewrites the program's `module` to take its tensors in order or by keyword, and to return a dict of tensors.

        For a conversion, `wanted` has the outputs to keep, and keywords and keys are the names for the TFLite model.
        """
        graph, names = module.graph, self._converted_names(wanted or self.signature)
        graph.set_codegen(fx.graph.CodeGen())
        placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        first_op = placeholders[-1].next if placeholders else None
        for node, argument in zip(placeholders, self._arguments, strict=True):
            if argument.name not in self._inputs:
                for user in list(node.users):
                    user.args = fx.node.map_arg(
                        user.args, lambda arg, node=node, value=argument.value: value if arg is node else arg
                    )
                graph.erase_node(node)
                continue
            node.target = names[argument.name]
            if argument.name in channels_last:
                with graph.inserting_before(first_op):
                    moved = graph.call_function(torch.ops.aten.movedim.int, (node, -1, 1))
                    dense = graph.call_function(torch.ops.aten.contiguous.default, (moved,))
                node.replace_all_uses_with(dense, lambda user, moved=moved: user is not moved)
        output = next(node for node in graph.nodes if node.op == "output")
        results, kept = pytree.tree_leaves(output.args[0]), {}
        for name in (wanted or self.signature).outputs:
            kept[name] = results[self._outputs[name]]
            if name in channels_last:
                with graph.inserting_before(output):
                    kept[name] = graph.call_function(torch.ops.aten.movedim.int, (kept[name], 1, -1))
        output.args = (kept,)
        flat = fx.GraphModule(module, graph)
        flat.training = False
        return flat

    def arguments(
        self, wanted: Signature, channels_last: Collection[str]
    ) -> tuple[dict[str, torch.Tensor], dict[str, Any] | None]:
        """Returns the keywords with which to trace the flat module, and its dynamic shapes if it has any left."""
        sizes, names = self._symbols(), self._converted_names(wanted)
        for name, value in self._inputs.items():
            for size, fixed in zip(value.shape, wanted.inputs[name].shape or (), strict=True):
                if fixed is not None and isinstance(size, torch.SymInt) and size.node.expr in sizes:
                    sizes[size.node.expr] = fixed
        arguments, dynamic = {}, {}
        for name, usual in self._shapes_at(sizes).items():
            given: list[Any] = list(wanted.inputs[name].shape or ())
            shape: list[Any] = [size if fixed is None else fixed for size, fixed in zip(usual, given, strict=True)]
            if name in channels_last:
                shape, given = ([first, *rest, channels] for first, channels, *rest in (shape, given))
            arguments[names[name]] = torch.zeros(shape, dtype=self._inputs[name].dtype)
            dynamic[names[name]] = {axis: Dim.AUTO for axis, fixed in enumerate(given) if fixed is None}
        return arguments, dynamic if any(dynamic.values()) else None

    def _converted_names(self, wanted: Signature) -> dict[str, str]:
        return {
            name: spec.aliases[0] if spec.position is None else f"args_{spec.position}"
            for name, spec in wanted.inputs.items()
        }

    def _symbols(self) -> dict[Any, int]:
        """Returns each symbol of the inputs' dynamic sizes, with its value in the example."""
        sizes = [size for value in self._inputs.values() for size in value.shape if isinstance(size, torch.SymInt)]
        hints: dict[Any, int] = {}
        for node in sorted((size.node for size in sizes), key=lambda node: not node.expr.is_Symbol):
            for symbol in sorted(node.expr.free_symbols - hints.keys(), key=str):
                # A size such as 2 * n + 1 may be the only place where n shows.
                offset, slope = (node.expr.subs(hints).subs(symbol, value) for value in (0, 1))
                is_linear = offset.is_Integer and slope.is_Integer and slope != offset
                hints[symbol] = math.ceil(((node.hint or 2) - offset) / (slope - offset)) if is_linear else 2
        return hints

    def _shapes_at(self, sizes: dict[Any, int]) -> Shapes:
        return {
            name: tuple(
                int(size.node.expr.subs(sizes)) if isinstance(size, torch.SymInt) else size for size in value.shape
            )
            for name, value in self._inputs.items()
        }


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """Copies an array into a tensor, which an op may then change in place."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).to(torch.bfloat16)
    return torch.from_numpy(np.array(array, order="C"))


def to_array(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().float().numpy().astype(numpy_dtype("bfloat16"))
    return tensor.detach().resolve_conj().resolve_neg().numpy()


def _spec(name: str, value: torch.Tensor, *aliases: str) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else _fixed(size) for size in value.shape)
    return TensorSpec(name, str(value.dtype).removeprefix("torch."), shape, aliases=tuple(dict.fromkeys(aliases)))


def _fixed(size: torch.SymInt) -> int | None:
    return int(size.node.expr) if size.node.expr.is_Integer else None


def _user_outputs(exported: ExportedProgram) -> list[Any]:
    output = next(node for node in exported.graph.nodes if node.op == "output")
    specs = zip(exported.graph_signature.output_specs, output.args[0], strict=True)
    return [node for spec, node in specs if spec.kind == OutputKind.USER_OUTPUT]


def _named_leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yields the leaves of nested dicts and sequences, each with its keys and indices joined by underscores."""
    if isinstance(tree, int):
        yield prefix, tree
        return
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from _named_leaves(child, as_identifier(f"{prefix}_{key}" if prefix else str(key)))
