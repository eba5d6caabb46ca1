"""The terms of a source's graph. This runs in TensorFlow's worker."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tflite_testing._faults.terms import Term
from tflite_testing._source.graph_walk import ALIAS_OPS
from tflite_testing._source.source import Source
from tflite_testing._tf.private import tf

_CONSTANTS = ("Const", "ReadVariableOp", "VariableV2")


class SourceTerm(Term):
    """A shape of unknown rank counts as one dynamic axis."""

    def __init__(self, terms: "SourceTerms", tensor: Any) -> None:
        self._terms, self._tensor = terms, tensor
        self.op, self.dtype = tensor.op.type, tensor.dtype.base_dtype.name
        self.shape = (None,) if tensor.shape.rank is None else tuple(tensor.shape.as_list())

    @functools.cached_property
    def operands(self) -> list[Term]:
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


class SourceTerms:
    """Of a source whose calls are inlined."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._made: Callable[[str], Term] = functools.cache(lambda name: SourceTerm(self, self._tensor(name)))

    def of(self, name: str) -> Term:
        tensor = self._tensor(name)
        while tensor.op.type in ALIAS_OPS:
            tensor = tensor.op.inputs[tensor.value_index]
        return self._made(tensor.name)

    def results(self, nodes: Iterable[str]) -> list[Term]:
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
