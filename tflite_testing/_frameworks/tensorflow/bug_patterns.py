"""The terms of a source's graph. This runs in TensorFlow's worker."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from tflite_testing._frameworks.tensorflow.graph_walk import ALIAS_OPS, node_name, source_layers
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.source import RunnableGraph
from tflite_testing._known_bugs.catalogue import bugs_in
from tflite_testing._known_bugs.known_bug import Condition, Sighting
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import layer_name

_CONSTANTS = ("Const", "ReadVariableOp", "VariableV2")


class SourceCondition(Condition):
    """A shape of unknown rank counts as one dynamic axis."""

    def __init__(self, terms: "SourceConditions", tensor: Any) -> None:
        self._terms, self._tensor = terms, tensor
        self.op, self.dtype = tensor.op.type, tensor.dtype.base_dtype.name
        self.shape = (None,) if tensor.shape.rank is None else tuple(tensor.shape.as_list())

    @functools.cached_property
    def operands(self) -> list[Condition]:
        return [self._terms.of(one.name) for one in self._tensor.op.inputs]

    @functools.cached_property
    def value(self) -> np.ndarray | None:
        """What the converter would fold, as far as it is near."""
        if self.op == "Const":
            return tf.make_ndarray(self._tensor.op.get_attr("value"))
        return self._terms.computed(self._tensor) if self.follows_from_constants(depth=4) else None

    def option(self, name: str) -> Any:
        value = self._tensor.op.get_attr(name)
        return value.decode() if isinstance(value, bytes) else value

    def follows_from_constants(self, depth: int) -> bool:
        if self.op in _CONSTANTS:
            return True
        operands: list[Any] = self.operands
        if self.op in ("Shape", "Size", "ZerosLike", "OnesLike"):
            return not operands[0].is_dynamic
        return bool(depth and operands) and all(one.follows_from_constants(depth - 1) for one in operands)


class SourceConditions:
    """Of a source whose calls are inlined."""

    def __init__(self, source: RunnableGraph) -> None:
        self._source = source
        self._made: Callable[[str], Condition] = functools.cache(lambda name: SourceCondition(self, self._tensor(name)))

    def of(self, name: str) -> Condition:
        tensor = self._tensor(name)
        while tensor.op.type in ALIAS_OPS:
            tensor = tensor.op.inputs[tensor.value_index]
        return self._made(tensor.name)

    def results(self, nodes: Iterable[str]) -> list[Condition]:
        return [self.of(f"{name}:0") for name in nodes if self._source.graph.get_operation_by_name(name).outputs]

    def computed(self, tensor: Any) -> np.ndarray | None:
        """It does not depend on the inputs' values, so zeros do for those."""
        fed = (self._tensor(name) for one in self._source.endpoints.values() for name in one.inputs.values())
        zeros = {
            one: np.zeros([1 if size is None else size for size in one.shape], one.dtype.as_numpy_dtype)
            for one in fed
            if one.shape.rank is not None
        }
        try:
            return np.asarray(self._source.session().run(tensor, zeros))
        except (ValueError, TypeError, tf.errors.OpError):
            return None

    def _tensor(self, name: str) -> Any:
        return self._source.graph.get_tensor_by_name(name)


def bugs_in_source(source: Any, sighting: Sighting, at: Collection[str]) -> list[str]:
    """By the names of nodes."""
    return bugs_in(sighting, SourceConditions(source.flat).results(at))


def known_bugs_near(
    source: Any,
    sighting: Sighting,
    model: Flatbuffer | None = None,
    ops: Collection[Op] = (),
    layers: Collection[str] = (),
) -> list[str]:
    """At the nodes that the ops compute, and at their neighbours, which the converter may have dropped."""
    nodes = [node for key in source.endpoints for node in source.flat.nodes(key)]
    if not model or not ops:
        return bugs_in_source(source, sighting, [node.name for node in nodes])
    by_op = source_layers(source, model)
    layers = {*layers, *(name for op in ops for name in by_op.get(op, ()))}
    own = {node.name for node in nodes if layer_name(node.name) in layers}
    before = {node_name(edge) for node in nodes if node.name in own for edge in node.input}
    after = {node.name for node in nodes if own.intersection(map(node_name, node.input))}
    return bugs_in_source(source, sighting, own) or bugs_in_source(source, sighting, before | after)
