"""Builds a graph of TensorFlow's raw ops, and runs each on all samples as it is added. This runs in a worker."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tflite_testing._core.calls import Call
from tflite_testing._core.tensors import DEFAULT_SIGNATURE
from tflite_testing._frameworks.tensorflow.private.eager import eager_tensor
from tflite_testing._frameworks.tensorflow.private.graphs import find_op_def
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.random_graphs.drawn_graph import DrawnGraph, DrawnNode
from tflite_testing._frameworks.tensorflow.random_graphs.replay import run_node, usable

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
        self.nodes: list[DrawnNode] = []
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
        node = DrawnNode(op, definition, tuple(one.key for one in inputs), keys, settings, count, keywords)
        varies = op not in ("Shape", "Size") and any(one.varies for one in inputs)
        rows = run_node(node, [one.tensors for one in inputs])
        made = [Operand(key, list(map(usable, row)), row, varies) for key, row in zip(keys, rows, strict=True)]
        self.nodes.append(node)
        self._varying.update(keys * varies)
        return made

    def graph(self, outputs: Sequence[Operand]) -> DrawnGraph:
        calls = tuple(Call(DEFAULT_SIGNATURE, sample=number) for number in range(SAMPLES))
        keys, varying = tuple(one.key for one in outputs), frozenset(self._varying)
        parts = self._inputs, frozenset([*self._inputs, *self._constants]), tuple(self.nodes), self._constants
        return DrawnGraph(calls, *parts, keys, self._open_axes, varying, _versions()).pruned()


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
