"""The random choices that the table of ops makes: operands, axes and shapes. This runs in a worker."""

import itertools
import math
import random
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from tflite_testing._frameworks.tensorflow.random_graphs.builder import SAMPLES, Builder, Operand, Size
from tflite_testing._frameworks.tensorflow.random_graphs.replay import Unfit

T = TypeVar("T")

# Those that rewrites look for, and their neighbours.
_SPECIAL = (0, 0, 1, 1, 1, -1, 2, 2, 0.5, -0.5, 3, 6, 1 / 6, 0.25, 0.1, 1.5, -2, 1e-3, 100)
_WIDE = 33  # More than a vector register holds, and enough for weights that dynamic quantization takes.
_FOLDED = {
    "f": ("Neg Abs Square Exp Floor Ceil Round Sign Tanh Sin Cos", "AddV2 Sub Mul RealDiv Maximum Minimum FloorMod"),
    "i": ("Neg Abs Square Sign", "AddV2 Sub Mul Div FloorDiv FloorMod Maximum Minimum"),
    "b": ("LogicalNot", "LogicalAnd LogicalOr"),
}


class Draw(Builder):
    """`tensors` are the inputs and the results so far. An input may be used again, like any result."""

    def __init__(self, seed: str) -> None:
        super().__init__()
        self.random = random.Random(seed)
        self._numbers = np.random.default_rng(self.random.getrandbits(64))
        # With few sizes, an op that takes the wrong axis still gets a shape that fits, and says nothing.
        self._sizes = [self.pick(2, 3, 4), self.pick(1, 2, 3, 4, 5), self.pick(1, 1, 2, 3, 4, 6, 8)]
        self.tensors: list[Operand] = []

    def pick(self, *choices: T) -> T:
        if not choices:
            raise Unfit("There is nothing to choose from.")
        return self.random.choice(choices)

    def chance(self, share: float = 0.5) -> bool:
        return self.random.random() < share

    def size(self) -> int:
        return self.pick(*self._sizes)

    def width(self) -> int:
        return _WIDE if self.chance(0.08) else self.size()

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return self.random.sample(items, len(items))

    def axis(self, rank: int) -> int:
        """Counted from either end."""
        return -1 if rank and self.chance(0.25) else self.pick(*range(-rank, rank))

    def axes(self, x: Operand) -> Any:
        """To reduce over: mostly one, and now and then none."""
        if x.rank and self.chance(0.55):
            return self.pick(axis := self.axis(x.rank), [axis])
        count = self.pick(*range(1, x.rank + 1), x.rank) if self.chance(0.97) else 0
        return [axis - x.rank * self.chance(0.2) for axis in self.random.sample(range(x.rank), count)]

    def indices(self, shape: Sequence[int], bound: int) -> Operand:
        if bound < 1:
            raise Unfit("There is no valid index.")
        dtype = self.pick(np.int32, np.int32, np.int64)
        rows = [np.asarray(self._numbers.integers(0, bound, shape), dtype) for _ in range(SAMPLES)]
        return self.constant_of(rows[0], dtype) if self.chance(0.7) else self.input_of(rows, ())

    def fed(self, shape: Sequence[Size], dtype: Any, open_axes: Sequence[int] = ()) -> Operand:
        """A new input."""
        shapes = [[size if isinstance(size, int) else size[row] for size in shape] for row in range(SAMPLES)]
        style = self.pick("any", "any", "any", "positive", "halves")
        varied = (axis for axis, size in enumerate(shape) if not isinstance(size, int))
        made = self.input_of([self._values(one, dtype, style) for one in shapes], tuple(sorted({*varied, *open_axes})))
        self.tensors.insert(0, made)
        return made

    def constant(self, shape: Sequence[Size], dtype: Any = np.float32, special: float = 0.35) -> Operand:
        """It has size 1 where the shape is dynamic. `special` is the chance of one special value throughout."""
        sizes = _fixed(shape)
        if self.chance(special):
            return self.constant_of(np.full(sizes, self.pick(*_SPECIAL)), dtype)
        return self.constant_of(self._values(sizes, dtype, self.pick("any", "any", "positive", "halves")), dtype)

    def weights(self, *shape: Size) -> Operand:
        """Mostly a constant."""
        return self.fed(shape, np.float32) if self.chance(0.1) else self.constant(shape, special=0.04)

    def twin(self, x: Operand) -> Operand:
        """A tensor of the same shape and type, which may be the same tensor."""
        if self.chance(0.45):
            return self.pick(x, *(one for one in self.tensors if (one.shape, one.dtype) == (x.shape, x.dtype)))
        return self.constant(x.shape, x.dtype) if x.shape == x.sizes and self.chance() else self.fed(x.shape, x.dtype)

    def operand(self, x: Operand, dtype: Any = None) -> Operand:
        """A tensor that broadcasts with x."""
        dtype, roll = dtype or x.dtype, self.random.random()
        others = [one for one in self.tensors if one.dtype == dtype and _broadcast(one.shape, x.shape)]
        if roll < 0.25 and others:
            return self.pick(*others)
        shape = self._broadcasting(x.shape)
        if roll < 0.38:
            is_dynamic = x.shape != x.sizes and self.chance(0.3)
            return self.fed(shape, dtype, [axis for axis, size in enumerate(shape) if size == 1 and is_dynamic][:1])
        return self._folded(shape, dtype) if roll < 0.44 else self.constant(shape, dtype)

    def binary(self, op: str, x: Operand, other: Operand | None = None, **attributes: Any) -> Operand:
        """With x on either side."""
        other = other or self.operand(x)
        return self.op(op, *((x, other) if self.chance(0.65) else (other, x)), **attributes)

    def near(self, value: float, x: Operand) -> Operand:
        """The constant that a rewrite looks for, or one that it must not take for that."""
        shape = self._broadcasting(x.shape) if self.chance(0.15) else ()
        wrong = self.pick(value * 1.01, -value, value + 1, *_SPECIAL)
        return self.constant_of(np.full(_fixed(shape), value if self.chance(0.85) else wrong), x.dtype)

    def positive(self, x: Operand) -> Operand:
        if all((one > 0).all() for one in x.arrays):
            return x
        if self.chance(0.3):
            return self.op(self.pick("Exp", "Sigmoid"), x)
        return self.op("AddV2", self.op(self.pick("Abs", "Square", "Relu"), x), self.pick(1, 0.5, 1e-3))

    def reshaped(self, x: Operand) -> list[int]:
        """Another shape for its values: with axes merged, split or swapped, or with ones added or dropped."""
        sizes = [size if isinstance(size, int) else -1 for size in x.shape]
        at, change = self.pick(*range(len(sizes) or 1)), self.pick("merge", "merge", "split", "swap", "ones", "flat")
        if change == "merge":
            sizes[at : at + 2] = [max(math.prod(sizes[at : at + 2]), -1)]
        elif change == "split" and sizes and sizes[at] > 0:
            part = self.pick(*(one for one in range(1, sizes[at] + 1) if sizes[at] % one == 0))
            sizes[at : at + 1] = [part, sizes[at] // part]
        elif change == "swap":
            sizes = self.shuffled(sizes)
        elif change == "ones":
            sizes = [size for size in sizes if size != 1]
            sizes.insert(self.pick(*range(len(sizes) + 1)), 1)
        else:
            sizes = self.pick([-1], [-1, *sizes[-1:]], [*sizes[:1], -1], sizes)
        return sizes

    def _broadcasting(self, shape: Sequence[Size]) -> list[Size]:
        """A scalar, a bias, the same shape or an odd one, which may make the result larger."""
        form = self.pick("scalar", "scalar", "bias", "bias", "same", "odd", "odd", "longer")
        if form in ("scalar", "bias", "same"):
            return list({"scalar": (), "bias": shape[-1:], "same": shape}[form])
        odd = [self.size() if size == 1 and self.chance(0.4) else self.pick(size, 1) for size in shape]
        return [self.pick(1, 1, self.size()), *odd] if form == "longer" else odd[self.pick(0, 0, 1, 2) :]

    def _folded(self, shape: Sequence[Size], dtype: Any) -> Operand:
        """The converter computes it, with code of its own."""
        unary, binary = (names.split() for names in _FOLDED[np.dtype(dtype).kind])
        if self.chance(0.2):
            other = self.pick(*(one for one in (np.float32, np.int32, np.int64, np.bool_) if one != dtype))
            return self.op("Cast", self.constant(shape, other), DstT=np.dtype(dtype))
        first = self.constant(shape, dtype)
        if self.chance(0.4):
            return self.op(self.pick(*unary), first)
        return self.binary(self.pick(*binary), first, self.constant(self.pick(shape, shape[-1:], ()), dtype))

    def _values(self, shape: Sequence[int], dtype: Any, style: str) -> np.ndarray:
        """Halves make ties, zeros and values on a boundary."""
        kind, numbers = np.dtype(dtype).kind, self._numbers
        if kind == "b":
            return np.asarray(numbers.random(shape) < 0.5)
        if kind == "i":
            return np.asarray(numbers.integers(1 if style == "positive" else -6, 7, shape), dtype)
        if style == "halves":
            return np.asarray(numbers.integers(-6, 7, shape) / 2, dtype)
        return np.asarray(numbers.uniform(0.1 if style == "positive" else -3, 3, shape), dtype)


def _fixed(shape: Sequence[Size]) -> list[int]:
    return [size if isinstance(size, int) else 1 for size in shape]


def _broadcast(first: Sequence[Size], second: Sequence[Size]) -> bool:
    pairs = itertools.zip_longest(reversed(first), reversed(second), fillvalue=1)
    return all(one == other or 1 in (one, other) for one, other in pairs)
