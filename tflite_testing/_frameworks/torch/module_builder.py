"""Builds one random module op by op, and runs each op as it is added. This runs in the framework's Python."""

import random
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from tflite_testing._core.tensors import Tensors
from tflite_testing._frameworks.external.piece import Piece, PieceOp
from tflite_testing._frameworks.torch.interface import to_tensor

T = TypeVar("T")

_SAMPLES = 2
_MAX_VALUES = 4096
_MAX_RANK = 5
_MAX_MAGNITUDE = 1e4


class Misfit(Exception):
    """An op does not take its operands, or its result is too large to go on with."""


class ModuleTensor(NamedTuple):
    """A tensor of the module, with its value in the first sample."""

    key: str
    value: torch.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    @property
    def rank(self) -> int:
        return self.value.ndim


class ModuleBuilder:
    """The ops, constants and inputs of a module so far. `results` has the float tensors that depend on an input."""

    def __init__(self, seed: int, number: int) -> None:
        self.random, self._numbers = random.Random(f"{seed} {number}"), np.random.default_rng([seed, number])
        self.ops: list[PieceOp] = []
        self.results: list[ModuleTensor] = []
        self._inputs: dict[str, list[np.ndarray]] = {}
        self._constants: Tensors = {}

    def pick(self, *choices: T) -> T:
        return self.random.choice(choices)

    def axis(self, x: ModuleTensor) -> int:
        """Returns one of a tensor's axes, counted from either end."""
        return self.random.randrange(-x.rank, x.rank) if x.rank else 0

    def input(self, *shape: int) -> ModuleTensor:
        key = f"input {len(self._inputs)}"
        self._inputs[key] = [self._normal(shape) for _ in range(_SAMPLES)]
        return ModuleTensor(key, to_tensor(self._inputs[key][0]))

    def constant(self, values: Any) -> ModuleTensor:
        key = f"constant {len(self._constants)}"
        self._constants[key] = np.asarray(values)
        return ModuleTensor(key, to_tensor(self._constants[key]))

    def weight(self, *shape: int, is_positive: bool = False) -> ModuleTensor:
        values = self._normal(shape) / np.float32(np.prod(shape[1:]) ** 0.5)
        return self.constant(np.abs(values) + np.float32(0.5) if is_positive else values)

    def partner(self, x: ModuleTensor) -> ModuleTensor:
        """Returns a second operand for `x`: an earlier result of its shape, or a tensor that broadcasts to it."""
        alike = [other for other in self.results if other.shape == x.shape and other.key != x.key]
        if len(alike) > 0 and self.pick(True, False):
            return self.pick(*alike)
        shape = [self.pick(size, 1) for size in x.shape[self.pick(0, 0, 1, x.rank) :]]
        return self.pick(self.weight, self.weight, self.input)(*shape)

    def add(self, code: str, *operands: ModuleTensor, name: str = "", functions: str = "") -> ModuleTensor:
        """Adds an op whose code has a `$` for each operand, and may call `functions`. Raises Misfit if it cannot.

        The op is named after the first function that it calls, unless it has a `name`.
        """
        template = code.replace("$", "{{{}}}").format(*range(len(operands)))
        names: dict[str, Any] = {f"x{number}": operand.value for number, operand in enumerate(operands)}
        expression = template.format(*names)
        names |= {"torch": torch, "F": torch.nn.functional}
        try:
            exec(functions, names)
            value = eval(expression, names)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            raise Misfit from error
        if not (0 < value.numel() <= _MAX_VALUES and value.ndim <= _MAX_RANK and value.abs().max() < _MAX_MAGNITUDE):
            raise Misfit
        result, keys = ModuleTensor(f"op {len(self.ops)}", value), tuple(operand.key for operand in operands)
        self.ops.append(PieceOp(name or re.findall(r"(\w+)\(", code)[0], (template, functions), keys, (result.key,)))
        if value.dtype == torch.float32:
            self.results.append(result)
        return result

    def piece(self, outputs: Sequence[ModuleTensor]) -> tuple[Piece, dict[str, list[np.ndarray]]]:
        """Returns all that was added, and each input's samples by its key."""
        piece = Piece(
            "tflite_testing._frameworks.torch.editor",
            tuple(self.ops),
            self._constants,
            {f"x{number}": key for number, key in enumerate(self._inputs)},
            {f"y{number}": output.key for number, output in enumerate(outputs)},
            varying=frozenset([*self._inputs, *(key for op in self.ops for key in op.results)]),
        )
        return piece, self._inputs

    def _normal(self, shape: Sequence[int]) -> np.ndarray:
        return np.asarray(self._numbers.normal(size=tuple(shape)), np.float32)
