"""Writes a node of an exported program as a Python expression, in the words that a user of PyTorch would choose."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from tflite_testing._frameworks.torch.effects import op_name

# The arguments that repeat the sizes of an op's operands.
_SIZE_ARGUMENTS = {
    *("size", "shape", "sizes", "normalized_shape", "output_size", "split_size", "split_sizes", "end", "length"),
    *("groups", "num_groups", "N", "C", "HxW"),
}
_WITHOUT_EFFECT = {"device": torch.device("cpu"), "layout": torch.strided, "pin_memory": False}
_MODES = {"nearest": "nearest", "_nearest_exact": "nearest-exact"}


class NoSpelling(Exception):
    """A node has an argument that cannot be written as a literal."""


@dataclass(frozen=True)
class Expression:
    """A format string with `{0}` for the first of the `operands`, and `{s[0]}` for the first of the `sizes`."""

    template: str
    operands: tuple[fx.Node, ...]
    sizes: tuple[int, ...]
    has_numbers: bool  # It computes with a number that may have been trained.


class Speller:
    """Spells nodes. A public function is used only if it is seen to run the same kernels as the node's own op."""

    def __init__(self) -> None:
        self._chosen: dict[str, str] = {}

    def expression(self, node: fx.Node) -> Expression:
        call = _Call(node)
        exact = call.spelled(_qualified_name(node.target))
        if exact not in self._chosen:
            spellings = list(call.public_spellings())
            kernels = spellings and _kernels(exact, call)
            same = (template for template in spellings if kernels is not None and _kernels(template, call) == kernels)
            self._chosen[exact] = next(same, exact)
        return Expression(self._chosen[exact], tuple(call.operands), tuple(call.sizes), call.has_numbers)


def literal(value: Any) -> str:
    """Returns Python code for a value that is not a tensor. Raises NoSpelling if there is none."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return str(value).replace("inf", "torch.inf").replace("nan", "torch.nan")
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if isinstance(value, torch._ops.OpOverload):
        return _qualified_name(value)
    if value is None or isinstance(value, int | float | complex | str | torch.device):
        return repr(str(value) if isinstance(value, torch.device) else value)
    raise NoSpelling(type(value).__name__)


class _Call:
    """The arguments of a node as text, without those that have their default values."""

    def __init__(self, node: fx.Node) -> None:
        self._node, self.has_numbers = node, False
        self.operands: list[fx.Node] = []
        self.sizes: list[int] = []
        self._positional: list[str] = []
        self._keywords: dict[str, str] = {}
        if not isinstance(node.target, torch._ops.OpOverload):
            self._positional = [self._text(value) for value in node.args]
            self._keywords = {name: self._text(value) for name, value in node.kwargs.items()}
            return
        arguments = node.target._schema.arguments
        given = dict(zip((argument.name for argument in arguments), node.args, strict=False)) | node.kwargs
        for argument in (argument for argument in arguments if argument.name in given):
            name, value = argument.name, given[argument.name]
            is_optional = argument.has_default_value() or argument.kwarg_only
            if argument.has_default_value() and value in (argument.default_value, _WITHOUT_EFFECT.get(name, ...)):
                continue
            is_operand = str(argument.type) in ("Tensor", "number", "Optional[number]")
            self.has_numbers |= is_operand and isinstance(value, float) and math.isfinite(value) and value * 8 % 1 != 0
            text = self._text(value, name in _SIZE_ARGUMENTS)
            if is_optional:
                self._keywords[name] = text
            else:
                self._positional.append(text)

    def spelled(self, function: str, skipped: int = 0) -> str:
        keywords = (f"{name}={text}" for name, text in self._keywords.items())
        return f"{function}({', '.join([*self._positional[skipped:], *keywords])})"

    def public_spellings(self) -> Iterator[str]:
        """Yields expressions that may mean the same as the op, the most familiar first."""
        if getattr(self._node.target, "namespace", None) != "aten":
            return
        name, first = op_name(self._node), next(iter(self._positional), "")
        if name == "slice":
            start, end, step = (self._keywords.get(part, "") for part in ("start", "end", "step"))
            is_open = not end or any(isinstance(value, int) and value == sys.maxsize for value in self._node.args)
            if (axis := self._keywords.get("dim", "0")).isdigit():
                yield f"{first}[{':, ' * int(axis)}{start}:{'' if is_open else end}{step and ':'}{step}]"
        elif name == "_to_copy":
            yield self.spelled(f"{first}.to", skipped=1)
        elif "upsample_" in name and self._node.target._overloadname == "vec":
            kind = name.replace("upsample_", "").removesuffix("_aa")[:-2]
            size, *corners, scale = self._positional[1:]
            options = [f"scale_factor={scale}" if size == "None" else f"size={size}"]
            options += [f"mode={_MODES.get(kind, kind.lstrip('_'))!r}", *(f"align_corners={text}" for text in corners)]
            if name.endswith("_aa"):
                options.append("antialias=True")
            yield f"F.interpolate({first}, {', '.join(options)})"
        elif name.startswith(("fft_", "linalg_", "special_")):
            yield self.spelled(f"torch.{name.replace('_', '.', 1)}")
        if not name.startswith("_"):
            owners = [(torch, "torch"), (functional, "F"), (torch.Tensor, first)]
            for owner, prefix in owners[int(getattr(torch, name, None) is getattr(functional, name, ...)) :]:
                if hasattr(owner, name):
                    yield self.spelled(f"{prefix}.{name}", skipped=int(owner is torch.Tensor))

    def _text(self, value: Any, is_size: bool = False) -> str:
        if isinstance(value, fx.Node):
            if value not in self.operands:
                self.operands.append(value)
            return f"{{{self.operands.index(value)}}}"
        if isinstance(value, list | tuple):
            items = [self._text(item, is_size) for item in value]
            is_tuple = isinstance(value, tuple) and len(items) > 0
            return f"({', '.join(items)},)" if is_tuple else f"[{', '.join(items)}]"
        if is_size and type(value) is int and value != sys.maxsize:
            self.sizes.append(value)
            return f"{{s[{len(self.sizes) - 1}]}}"
        return literal(value).replace("{", "{{").replace("}", "}}")


class _Recorder(TorchDispatchMode):
    """Records the kernels that run, with their settings and the identity of each operand."""

    def __init__(self, operands: list[Any]) -> None:
        super().__init__()
        self.kernels: list[str] = []
        self._positions = {id(operand): position for position, operand in enumerate(operands)}

    def __torch_dispatch__(self, function: Callable, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        def summary(value: Any) -> Any:
            return (self._positions.get(id(value)), value.shape, value.dtype) if torch.is_tensor(value) else value

        settings = {name: value for name, value in (keywords or {}).items() if name not in _WITHOUT_EFFECT}
        self.kernels.append(f"{function}{fx.node.map_aggregate((arguments, settings), summary)}")
        return function(*arguments, **keywords or {})


def _kernels(template: str, call: _Call) -> list[str] | None:
    """Returns the kernels that an expression runs on operands of zeros, or None if it fails."""

    def example(value: Any) -> Any:
        if torch.is_tensor(value):
            return torch.zeros([example(size) for size in value.shape], dtype=value.dtype)
        return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value

    with contextlib.suppress(Exception):
        operands = {f"x{number}": example(operand.meta["val"]) for number, operand in enumerate(call.operands)}
        with torch.no_grad(), _Recorder(list(operands.values())) as recorder:
            eval(template.format(*operands, s=call.sizes), {"torch": torch, "F": functional, **operands})
        return recorder.kernels
    return None


def _qualified_name(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return f"torch.ops.{target}"
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"torch.ops.higher_order.{target.__name__}"
    return f"{target.__module__.lstrip('_')}.{target.__name__}"
