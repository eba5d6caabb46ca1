"""Builds a graph of TensorFlow's raw ops, and runs each op on all samples as it is added. This runs in a worker.

`Builder` adds the ops. `RandomBuilder` also makes the random choices of operands, axes and shapes.
"""

import functools
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tflite_testing._core.calls import Call
from tflite_testing._core.tensors import DEFAULT_SIGNATURE
from tflite_testing._frameworks.tensorflow.private.eager import eager_tensor
from tflite_testing._frameworks.tensorflow.private.graphs import find_op_def
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.random_graphs.random_graph import RandomGraph, RandomNode
from tflite_testing._frameworks.tensorflow.random_graphs.replay import UnusableOp, checked_array, run_node

SAMPLES = 4

Size = int | tuple[int, ...]
"""The size of an axis. A dynamic axis has one size for each sample."""


T = TypeVar("T")

# The constants that the converter's rewrites look for, and some near them.
_SPECIAL_VALUES = (0, 0, 1, 1, 1, -1, 2, 2, 0.5, -0.5, 3, 6, 1 / 6, 0.25, 0.1, 1.5, -2, 1e-3, 100)
_WIDE = 33  # More than a vector register holds, and enough for dynamic quantization to quantize the weights.
# The unary and the binary ops to apply to constants, by NumPy's dtype kind.
_FOLDABLE_OPS = {
    "f": ("Neg Abs Square Exp Floor Ceil Round Sign Tanh Sin Cos", "AddV2 Sub Mul RealDiv Maximum Minimum FloorMod"),
    "i": ("Neg Abs Square Sign", "AddV2 Sub Mul Div FloorDiv FloorMod Maximum Minimum"),
    "b": ("LogicalNot", "LogicalAnd LogicalOr"),
}
# For each type of attribute, the AttrValue field that holds it, and the function that converts a value for that field.
_ATTRIBUTE_FIELDS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "type": ("type", lambda dtype: dtype.as_datatype_enum),
    "string": ("s", tf.compat.as_bytes),
    "int": ("i", int),
    "float": ("f", float),
    "bool": ("b", bool),
}


@dataclass(eq=False)
class Operand:
    """A tensor of the graph, with its value in each sample, both as an array and as an eager tensor."""

    key: str
    arrays: list[np.ndarray]
    tensors: list[Any]
    varies: bool  # It depends on the inputs' values, not only on their shapes.

    @property
    def dtype(self) -> np.dtype:
        return self.arrays[0].dtype

    @property
    def rank(self) -> int:
        return self.arrays[0].ndim

    @functools.cached_property
    def shape(self) -> tuple[Size, ...]:
        by_axis = zip(*(array.shape for array in self.arrays), strict=True)
        return tuple(sizes[0] if len(set(sizes)) == 1 else sizes for sizes in by_axis)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The smallest size that each axis has in any sample."""
        return tuple(size if isinstance(size, int) else min(size) for size in self.shape)


class Builder:
    """Collects the inputs, constants and ops of a graph. Adding an op raises UnusableOp if TensorFlow rejects it."""

    def __init__(self) -> None:
        self.nodes: list[RandomNode] = []
        self._inputs: dict[str, list[np.ndarray]] = {}
        self._constants: dict[str, np.ndarray] = {}
        self._open_axes: dict[str, tuple[int, ...]] = {}
        self._varying: set[str] = set()

    def input_of(self, arrays: list[np.ndarray], open_axes: tuple[int, ...]) -> Operand:
        """Adds an input that has the given value in each sample, and the given dynamic axes."""
        key = f"input{len(self._inputs)}:0"
        self._inputs[key], self._open_axes[key] = arrays, open_axes
        self._varying.add(key)
        return Operand(key, arrays, list(map(eager_tensor, arrays)), True)

    def constant_of(self, values: Any, dtype: Any = np.int32) -> Operand:
        """Adds a constant with the given values."""
        key = f"constant{len(self._constants)}:0"
        array = self._constants[key] = np.array(values, dtype)
        return Operand(key, [array] * SAMPLES, [eager_tensor(array)] * SAMPLES, False)

    def op(self, op: str, /, *operands: Any, **attributes: Any) -> Operand:
        """Adds an op and returns its first output. Any other outputs are ignored, since some have undefined values."""
        return self._add(op, operands, attributes, used=1)[0]

    def results(self, op: str, /, *operands: Any, **attributes: Any) -> list[Operand]:
        """Adds an op and returns all of its outputs."""
        return self._add(op, operands, attributes)

    def _add(
        self, op: str, operands: Sequence[Any], attributes: dict[str, Any], used: int | None = None
    ) -> list[Operand]:
        """Adds an op, runs it on every sample, and returns its first `used` outputs, or all of them.

        An operand that is a plain number or list becomes a constant. Its type is the one that an earlier operand has
        set for the same type attribute, or else int32.
        """
        arguments, defaults, output_counts = _describe_op(op)
        inputs: list[Operand] = []
        keywords = tuple(f"{name}={_hashable(value)!r}" for name, value in attributes.items())
        for (type_attribute, count_attribute), operand in zip(arguments, operands, strict=True):
            dtype = attributes.get(type_attribute, np.int32)
            group = [
                item if isinstance(item, Operand) else self.constant_of(item, dtype)
                for item in (operand if count_attribute else [operand])
            ]
            inputs += group
            inferred = [(type_attribute, group[0].dtype), (count_attribute, len(group))]
            attributes |= {name: value for name, value in inferred if name}
        eager_attributes, definition = _encode_attributes(
            op, tuple((name, _hashable(value)) for name, value in (defaults | attributes).items())
        )
        count = sum(attributes.get(name, 1) for name in output_counts)
        keys = tuple(f"op{len(self.nodes)}:{n}" for n in range(used or count))
        input_keys = tuple(operand.key for operand in inputs)
        node = RandomNode(op, definition, input_keys, keys, eager_attributes, count, keywords)
        varies = op not in ("Shape", "Size") and any(operand.varies for operand in inputs)
        rows = run_node(node, [operand.tensors for operand in inputs])
        outputs = [
            Operand(key, list(map(checked_array, row)), row, varies) for key, row in zip(keys, rows, strict=True)
        ]
        self.nodes.append(node)
        if varies:
            self._varying.update(keys)
        return outputs

    def graph(self, outputs: Sequence[Operand]) -> RandomGraph:
        """Returns the graph that computes `outputs`, without the ops that they do not need."""
        return RandomGraph(
            calls=tuple(Call(DEFAULT_SIGNATURE, sample=number) for number in range(SAMPLES)),
            inputs=self._inputs,
            synthetic=frozenset([*self._inputs, *self._constants]),
            nodes=tuple(self.nodes),
            values=self._constants,
            outputs=tuple(output.key for output in outputs),
            open_axes=self._open_axes,
            varying=frozenset(self._varying),
            library=_empty_graph_def(),
        ).pruned()


def _hashable(value: Any) -> Any:
    """Normalizes an attribute's value: a NumPy type becomes a TensorFlow dtype, and a list a tuple of ints."""
    if isinstance(value, np.dtype | type):
        return tf.as_dtype(value)
    return tuple(map(int, value)) if isinstance(value, list | tuple) else value


@functools.cache
def _describe_op(op: str) -> tuple[list[tuple[str, str]], dict[str, Any], list[str]]:
    """Returns each input's type and count attributes, the attributes' defaults, and each output's count attribute.

    The name of a type or count attribute is empty if the input or output has none.
    """
    op_def, defaults = find_op_def(op), {}
    inferred = {argument.type_attr for argument in op_def.input_arg}
    for attribute in op_def.attr:
        if attribute.HasField("default_value") and attribute.name not in inferred:
            value = getattr(attribute.default_value, attribute.default_value.WhichOneof("value"))
            if attribute.type == "type":
                value = tf.as_dtype(value)
            elif "list" in attribute.type:
                value = list(value.i)
            defaults[attribute.name] = value
    inputs = [(argument.type_attr, argument.number_attr) for argument in op_def.input_arg]
    return inputs, defaults, [argument.number_attr for argument in op_def.output_arg]


@functools.lru_cache(4096)
def _encode_attributes(op: str, attributes: tuple[tuple[str, Any], ...]) -> tuple[tuple[Any, ...], bytes]:
    """Returns an op's attributes in two forms: as eager execution takes them, and as a serialized NodeDef."""
    node, eager_attributes = tf.compat.v1.NodeDef(op=op), list[Any]()
    kinds = {attribute.name: attribute.type for attribute in find_op_def(op).attr}
    for name, value in attributes:
        if kinds[name] == "list(int)":
            node.attr[name].list.SetInParent()
            node.attr[name].list.i.extend(value)
        else:
            field, cast = _ATTRIBUTE_FIELDS[kinds[name]]
            value = cast(value)
            setattr(node.attr[name], field, value)
        eager_attributes += [name, value]
    return tuple(eager_attributes), node.SerializeToString(deterministic=True)


@functools.cache
def _empty_graph_def() -> bytes:
    return tf.Graph().as_graph_def().SerializeToString()


class RandomBuilder(Builder):
    """A Builder that makes seeded random choices. `tensors` are the inputs and op outputs that later ops may read."""

    def __init__(self, seed: str) -> None:
        super().__init__()
        self.random = random.Random(seed)
        self._numpy_random = np.random.default_rng(self.random.getrandbits(64))
        # With few distinct sizes, an op that uses the wrong axis still fits, and gives wrong values, not an error.
        self._sizes = [self.pick(2, 3, 4), self.pick(1, 2, 3, 4, 5), self.pick(1, 1, 2, 3, 4, 6, 8)]
        self.tensors: list[Operand] = []

    def pick(self, *choices: T) -> T:
        """Returns one of the arguments at random. Repeat an argument to make it more likely."""
        if not choices:
            raise UnusableOp("There is nothing to choose from.")
        return self.random.choice(choices)

    def chance(self, probability: float = 0.5) -> bool:
        return self.random.random() < probability

    def size(self) -> int:
        """Picks one of the graph's few axis sizes."""
        return self.pick(*self._sizes)

    def width(self) -> int:
        """Picks an axis size that is occasionally large."""
        return _WIDE if self.chance(0.08) else self.size()

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return self.random.sample(items, len(items))

    def axis(self, rank: int) -> int:
        """Picks an axis of a tensor of this rank, as a positive or a negative index."""
        return -1 if rank and self.chance(0.25) else self.pick(*range(-rank, rank))

    def axes(self, x: Operand) -> Any:
        """Picks the axes of x to reduce over: usually one, sometimes several, and rarely none."""
        if x.rank and self.chance(0.55):
            return self.pick(axis := self.axis(x.rank), [axis])
        count = self.pick(*range(1, x.rank + 1), x.rank) if self.chance(0.97) else 0
        return [axis - x.rank if self.chance(0.2) else axis for axis in self.random.sample(range(x.rank), count)]

    def indices(self, shape: Sequence[int], bound: int) -> Operand:
        """Adds a constant or an input that holds random indices below `bound`."""
        if bound < 1:
            raise UnusableOp("There is no valid index.")
        dtype = self.pick(np.int32, np.int32, np.int64)
        rows = [np.asarray(self._numpy_random.integers(0, bound, shape), dtype) for _ in range(SAMPLES)]
        return self.constant_of(rows[0], dtype) if self.chance(0.7) else self.input_of(rows, ())

    def fed(self, shape: Sequence[Size], dtype: Any, open_axes: Sequence[int] = ()) -> Operand:
        """Adds an input with random values. `open_axes` are declared dynamic even if their size never changes."""
        shapes = [[size if isinstance(size, int) else size[row] for size in shape] for row in range(SAMPLES)]
        style = self.pick("any", "any", "any", "positive", "halves")
        varied = (axis for axis, size in enumerate(shape) if not isinstance(size, int))
        operand = self.input_of(
            [self._random_values(sizes, dtype, style) for sizes in shapes], tuple(sorted({*varied, *open_axes}))
        )
        self.tensors.insert(0, operand)
        return operand

    def constant(self, shape: Sequence[Size], dtype: Any = np.float32, special: float = 0.35) -> Operand:
        """Adds a random constant, with size 1 along each dynamic axis of `shape`.

        `special` is the probability that it is filled with a single special value, such as 0 or 1.
        """
        sizes = _static_sizes(shape)
        if self.chance(special):
            return self.constant_of(np.full(sizes, self.pick(*_SPECIAL_VALUES)), dtype)
        return self.constant_of(self._random_values(sizes, dtype, self.pick("any", "any", "positive", "halves")), dtype)

    def weights(self, *shape: Size) -> Operand:
        """Adds float32 weights of the given shape: usually a constant, and sometimes an input."""
        return self.fed(shape, np.float32) if self.chance(0.1) else self.constant(shape, special=0.04)

    def twin(self, x: Operand) -> Operand:
        """Returns a new or existing tensor with the shape and dtype of x. It may be x itself."""
        if self.chance(0.45):
            return self.pick(x, *(other for other in self.tensors if (other.shape, other.dtype) == (x.shape, x.dtype)))
        return self.constant(x.shape, x.dtype) if x.shape == x.sizes and self.chance() else self.fed(x.shape, x.dtype)

    def operand(self, x: Operand, dtype: Any = None) -> Operand:
        """Returns a new or existing tensor that broadcasts with x, and has the dtype of x unless one is given."""
        dtype, roll = dtype or x.dtype, self.random.random()
        others = [other for other in self.tensors if other.dtype == dtype and _can_broadcast(other.shape, x.shape)]
        if roll < 0.25 and others:
            return self.pick(*others)
        shape = self._broadcastable_shape(x.shape)
        if roll < 0.38:
            is_dynamic = x.shape != x.sizes and self.chance(0.3)
            return self.fed(shape, dtype, [axis for axis, size in enumerate(shape) if size == 1 and is_dynamic][:1])
        return self._foldable(shape, dtype) if roll < 0.44 else self.constant(shape, dtype)

    def binary(self, op: str, x: Operand, other: Operand | None = None, **attributes: Any) -> Operand:
        """Adds a binary op with x on a random side. The other operand is random too, unless it is given."""
        other = other or self.operand(x)
        return self.op(op, *((x, other) if self.chance(0.65) else (other, x)), **attributes)

    def near(self, value: float, x: Operand) -> Operand:
        """Adds a constant that is usually the `value` that a rewrite looks for, and sometimes a near miss."""
        shape = self._broadcastable_shape(x.shape) if self.chance(0.15) else ()
        wrong = self.pick(value * 1.01, -value, value + 1, *_SPECIAL_VALUES)
        return self.constant_of(np.full(_static_sizes(shape), value if self.chance(0.85) else wrong), x.dtype)

    def positive(self, x: Operand) -> Operand:
        """Returns x if all its values are positive, and otherwise adds ops that compute a positive tensor from x."""
        if all((array > 0).all() for array in x.arrays):
            return x
        if self.chance(0.3):
            return self.op(self.pick("Exp", "Sigmoid"), x)
        return self.op("AddV2", self.op(self.pick("Abs", "Square", "Relu"), x), self.pick(1, 0.5, 1e-3))

    def reshaped(self, x: Operand) -> list[int]:
        """Picks a shape to reshape x to: with axes merged, split or swapped, or size-1 axes added or dropped."""
        sizes = [size if isinstance(size, int) else -1 for size in x.shape]
        at, change = self.pick(*range(len(sizes) or 1)), self.pick("merge", "merge", "split", "swap", "ones", "flat")
        if change == "merge":
            sizes[at : at + 2] = [max(math.prod(sizes[at : at + 2]), -1)]
        elif change == "split" and sizes and sizes[at] > 0:
            part = self.pick(*(divisor for divisor in range(1, sizes[at] + 1) if sizes[at] % divisor == 0))
            sizes[at : at + 1] = [part, sizes[at] // part]
        elif change == "swap":
            sizes = self.shuffled(sizes)
        elif change == "ones":
            sizes = [size for size in sizes if size != 1]
            sizes.insert(self.pick(*range(len(sizes) + 1)), 1)
        else:
            sizes = self.pick([-1], [-1, *sizes[-1:]], [*sizes[:1], -1], sizes)
        return sizes

    def _broadcastable_shape(self, shape: Sequence[Size]) -> list[Size]:
        """Picks a shape that broadcasts with `shape`: a scalar, a bias, the same, or one that may enlarge it."""
        form = self.pick("scalar", "scalar", "bias", "bias", "same", "odd", "odd", "longer")
        if form in ("scalar", "bias", "same"):
            return list({"scalar": (), "bias": shape[-1:], "same": shape}[form])
        odd = [self.size() if size == 1 and self.chance(0.4) else self.pick(size, 1) for size in shape]
        return [self.pick(1, 1, self.size()), *odd] if form == "longer" else odd[self.pick(0, 0, 1, 2) :]

    def _foldable(self, shape: Sequence[Size], dtype: Any) -> Operand:
        """Adds an op on constants, which the converter folds with its own implementation of that op."""
        unary, binary = (names.split() for names in _FOLDABLE_OPS[np.dtype(dtype).kind])
        if self.chance(0.2):
            cast_from = self.pick(
                *(source_type for source_type in (np.float32, np.int32, np.int64, np.bool_) if source_type != dtype)
            )
            return self.op("Cast", self.constant(shape, cast_from), DstT=np.dtype(dtype))
        first = self.constant(shape, dtype)
        if self.chance(0.4):
            return self.op(self.pick(*unary), first)
        return self.binary(self.pick(*binary), first, self.constant(self.pick(shape, shape[-1:], ()), dtype))

    def _random_values(self, shape: Sequence[int], dtype: Any, style: str) -> np.ndarray:
        """Returns a random array. The style "halves" uses multiples of 0.5, to give ties, zeros and boundary values."""
        kind, numbers = np.dtype(dtype).kind, self._numpy_random
        if kind == "b":
            return np.asarray(numbers.random(shape) < 0.5)
        if kind == "i":
            return np.asarray(numbers.integers(1 if style == "positive" else -6, 7, shape), dtype)
        if style == "halves":
            return np.asarray(numbers.integers(-6, 7, shape) / 2, dtype)
        return np.asarray(numbers.uniform(0.1 if style == "positive" else -3, 3, shape), dtype)


def _static_sizes(shape: Sequence[Size]) -> list[int]:
    return [size if isinstance(size, int) else 1 for size in shape]


def _can_broadcast(first: Sequence[Size], second: Sequence[Size]) -> bool:
    pairs = itertools.zip_longest(reversed(first), reversed(second), fillvalue=1)
    return all(left == right or 1 in (left, right) for left, right in pairs)
