"""Builds a graph of TensorFlow's raw ops, and runs each on all samples as it is added. This runs in a worker.

The random choices that the table of ops makes: operands, axes and shapes. This runs in a worker.
"""

import functools
import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tflite_testing._core.calls import Call
from tflite_testing._core.tensors import DEFAULT_SIGNATURE
from tflite_testing._frameworks.tensorflow.private.eager import eager_tensor
from tflite_testing._frameworks.tensorflow.private.graphs import find_op_def
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.random_graphs.random_graph import RandomGraph, RandomNode
from tflite_testing._frameworks.tensorflow.random_graphs.replay import Unfit, run_node, usable

SAMPLES = 4

Size = int | tuple[int, ...]
"""Of an axis. That of a dynamic one is given for each sample."""


@dataclass(eq=False)
class Operand:
    """A tensor, with what it holds in each sample."""

    key: str
    arrays: list[np.ndarray]
    tensors: list[Any]
    varies: bool

    @property
    def dtype(self) -> np.dtype:
        return self.arrays[0].dtype

    @property
    def rank(self) -> int:
        return self.arrays[0].ndim

    @functools.cached_property
    def shape(self) -> tuple[Size, ...]:
        by_axis = zip(*(one.shape for one in self.arrays), strict=True)
        return tuple(sizes[0] if len(set(sizes)) == 1 else sizes for sizes in by_axis)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The least of each axis."""
        return tuple(size if isinstance(size, int) else min(size) for size in self.shape)


class Builder:
    def __init__(self) -> None:
        self.nodes: list[RandomNode] = []
        self._inputs: dict[str, list[np.ndarray]] = {}
        self._constants: dict[str, np.ndarray] = {}
        self._open_axes: dict[str, tuple[int, ...]] = {}
        self._varying: set[str] = set()

    def input_of(self, arrays: list[np.ndarray], open_axes: tuple[int, ...]) -> Operand:
        key = f"input{len(self._inputs)}:0"
        self._inputs[key], self._open_axes[key] = arrays, open_axes
        self._varying.add(key)
        return Operand(key, arrays, list(map(eager_tensor, arrays)), True)

    def constant_of(self, values: Any, dtype: Any = np.int32) -> Operand:
        key = f"constant{len(self._constants)}:0"
        array = self._constants[key] = np.array(values, dtype)
        return Operand(key, [array] * SAMPLES, [eager_tensor(array)] * SAMPLES, False)

    def op(self, op: str, /, *operands: Any, **attributes: Any) -> Operand:
        """Its first result. Any others are left alone: some hold no defined values."""
        return self._add(op, operands, attributes, used=1)[0]

    def results(self, op: str, /, *operands: Any, **attributes: Any) -> list[Operand]:
        return self._add(op, operands, attributes)

    def _add(
        self, op: str, operands: Sequence[Any], attributes: dict[str, Any], used: int | None = None
    ) -> list[Operand]:
        """A plain number or list becomes a constant: of the type that an earlier operand has set, or else int32."""
        arguments, defaults, outputs = _signature(op)
        inputs: list[Operand] = []
        keywords = tuple(f"{name}={_plain(value)!r}" for name, value in attributes.items())
        for (type_attribute, count_attribute), operand in zip(arguments, operands, strict=True):
            dtype = attributes.get(type_attribute, np.int32)
            group = [
                one if isinstance(one, Operand) else self.constant_of(one, dtype)
                for one in (operand if count_attribute else [operand])
            ]
            inputs += group
            attributes |= {
                name: one for name, one in [(type_attribute, group[0].dtype), (count_attribute, len(group))] if name
            }
        settings, definition = _defined(
            op, tuple((name, _plain(value)) for name, value in (defaults | attributes).items())
        )
        count = sum(attributes.get(name, 1) for name in outputs)
        keys = tuple(f"op{len(self.nodes)}:{n}" for n in range(used or count))
        node = RandomNode(op, definition, tuple(one.key for one in inputs), keys, settings, count, keywords)
        varies = op not in ("Shape", "Size") and any(one.varies for one in inputs)
        rows = run_node(node, [one.tensors for one in inputs])
        made = [Operand(key, list(map(usable, row)), row, varies) for key, row in zip(keys, rows, strict=True)]
        self.nodes.append(node)
        self._varying.update(keys * varies)
        return made

    def graph(self, outputs: Sequence[Operand]) -> RandomGraph:
        calls = tuple(Call(DEFAULT_SIGNATURE, sample=number) for number in range(SAMPLES))
        keys, varying = tuple(one.key for one in outputs), frozenset(self._varying)
        parts = self._inputs, frozenset([*self._inputs, *self._constants]), tuple(self.nodes), self._constants
        return RandomGraph(calls, *parts, keys, self._open_axes, varying, _versions()).pruned()


def _plain(value: Any) -> Any:
    if isinstance(value, np.dtype | type):
        return tf.as_dtype(value)
    return tuple(map(int, value)) if isinstance(value, list | tuple) else value


@functools.cache
def _signature(op: str) -> tuple[list[tuple[str, str]], dict[str, Any], list[str]]:
    """The attributes that each input sets; the defaults; and the attribute that counts each output, if any does."""
    op_def, defaults = find_op_def(op), {}
    inferred = {one.type_attr for one in op_def.input_arg}
    for one in (one for one in op_def.attr if one.HasField("default_value") and one.name not in inferred):
        value = getattr(one.default_value, one.default_value.WhichOneof("value"))
        defaults[one.name] = (
            tf.as_dtype(value) if one.type == "type" else list(value.i) if "list" in one.type else value
        )
    arguments = [(one.type_attr, one.number_attr) for one in op_def.input_arg]
    return arguments, defaults, [one.number_attr for one in op_def.output_arg]


@functools.lru_cache(4096)
def _defined(op: str, attributes: tuple[tuple[str, Any], ...]) -> tuple[tuple[Any, ...], bytes]:
    """For eager execution, and as a NodeDef."""
    node, settings = tf.compat.v1.NodeDef(op=op), list[Any]()
    kinds = {one.name: one.type for one in find_op_def(op).attr}
    for name, value in attributes:
        if kinds[name] == "list(int)":
            node.attr[name].list.SetInParent()
            node.attr[name].list.i.extend(value)
        else:
            cast: Any = {"type": lambda one: one.as_datatype_enum, "string": tf.compat.as_bytes}
            value = (cast | {"int": int, "float": float, "bool": bool})[kinds[name]](value)
            setattr(node.attr[name], "type" if kinds[name] == "type" else kinds[name][0], value)
        settings += [name, value]
    return tuple(settings), node.SerializeToString(deterministic=True)


@functools.cache
def _versions() -> bytes:
    return tf.Graph().as_graph_def().SerializeToString()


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
