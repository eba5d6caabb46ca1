"""One known fault: what goes wrong, the way around it, and how to tell it.

A tensor together with the op that gives it, of a source graph or of a converted model. Patterns are about these.
"""

import abc
import functools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from tflite_testing._core.findings import Finding
from tflite_testing._core.tensors import numpy_dtype
from tflite_testing._options.conversion import BUILTIN
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, schema

ADDS = "Add AddV2 BiasAdd"
ARITHMETIC = f"{ADDS} Sub Mul RealDiv Div"
ACTIVATIONS = "Relu Relu6 Maximum Minimum"
PRODUCTS = "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum"
CONVOLUTIONS = "Conv2D DepthwiseConv2dNative Conv2DBackpropInput Conv3D"
BINARY_KERNELS = (
    "ADD SUB MUL DIV POW MAXIMUM MINIMUM SQUARED_DIFFERENCE FLOOR_DIV FLOOR_MOD ATAN2 BITWISE_XOR RIGHT_SHIFT "
    "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL LOGICAL_AND LOGICAL_OR"
)


class Condition(abc.ABC):
    """`op` is spelled as its graph does, such as AddV2 or ADD. `term[0]` is its first operand."""

    op: str
    dtype: str
    shape: tuple[int | None, ...]
    scale: float = 0.0  # If it is quantized.
    zero_point: int = 0

    @property
    @abc.abstractmethod
    def operands(self) -> list["Condition"]: ...

    @property
    @abc.abstractmethod
    def value(self) -> np.ndarray | None:
        """If it is constant."""

    @abc.abstractmethod
    def option(self, name: str) -> Any:
        """Of the op, in snake case."""

    def __getitem__(self, position: int) -> "Condition":
        return self.operands[position]

    def is_a(self, ops: str) -> bool:
        return self.op in ops.split()

    def operand(self, ops: str) -> "Condition | None":
        """The first that one of these ops gives."""
        return next((one for one in self.operands if one.is_a(ops)), None)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(1 if size is None else size for size in self.shape)

    @property
    def is_constant(self) -> bool:
        return self.value is not None

    @property
    def is_dynamic(self) -> bool:
        return None in self.shape

    @property
    def numbers(self) -> list[Any]:
        """Its values, or none if it is not constant."""
        return [] if self.value is None else self.value.ravel().tolist()

    def is_all(self, number: float) -> bool:
        return self.value is not None and bool(np.allclose(self.value, number, rtol=1e-6, atol=0))


class FileCondition(Condition):
    def __init__(self, terms: "FileConditions", index: int, op: Op | None) -> None:
        self._terms, self._op, self._tensor = terms, op, terms.model.tensor(terms.subgraph, index)
        self.op, self.dtype, self.shape = op.code.name if op else "", self._tensor.dtype, self._tensor.shape
        if self._tensor.is_quantized and self._tensor.scales:
            self.scale, self.zero_point = self._tensor.scales[0], (*self._tensor.zero_points, 0)[0]
        self.scale_count, self.is_output = len(self._tensor.scales), index in terms.outputs

    @property
    def readers(self) -> list["FileCondition"]:
        return self._terms.results(op for op in self._terms.ops if self._tensor.index in op.inputs)

    @property
    def is_sparse(self) -> bool:
        return self.op == "DENSIFY" or self._terms.graph.Tensors(self._tensor.index).Sparsity() is not None

    def graph_returns_an_input(self) -> bool:
        return bool(set(self._terms.inputs) & set(self._terms.outputs))

    def returns_moved_arguments(self) -> bool:
        """Of a WHILE: whether its body returns an argument as it is, in another place."""
        body = FileConditions(self._terms.model, self.option("body_subgraph_index"))
        return any(new in body.inputs and new != old for old, new in zip(body.inputs, body.outputs, strict=False))

    @functools.cached_property
    def operands(self) -> list[Condition]:
        """Less those that are left out."""
        return [self._terms.of(index) for index in (self._op.inputs if self._op else ()) if index >= 0]

    @functools.cached_property
    def value(self) -> np.ndarray | None:
        """As it is stored."""
        data = self._terms.model.data(self._tensor.buffer)
        if (
            self._op
            or (self.size and not len(data))
            or not re.fullmatch(r"bool|float\d+|u?int(8|16|32|64)", self.dtype)
        ):
            return None
        return data.view(numpy_dtype(self.dtype))

    def option(self, name: str) -> Any:
        assert self._op is not None
        table = self._terms.graph.Operators(self._op.index)
        field = re.sub("_(.)", lambda letter: letter[1].upper(), name)
        return getattr(schema.OperatorT.InitFromObj(table).builtinOptions, field, 0)


class FileConditions:
    """Those of one subgraph. A tensor has one term, so `is` tells whether two operands are the same."""

    def __init__(self, model: Flatbuffer, subgraph: int = 0) -> None:
        self.model, self.subgraph, self.ops, self.graph = (
            model,
            subgraph,
            model.ops(subgraph),
            model.root.Subgraphs(subgraph),
        )
        self.inputs = list(map(self.graph.Inputs, range(self.graph.InputsLength())))
        self.outputs = list(map(self.graph.Outputs, range(self.graph.OutputsLength())))
        self._producers = {index: op for op in self.ops for index in op.outputs}
        self.of = functools.cache(lambda index: FileCondition(self, index, self._producers.get(index)))

    def last_results(self) -> list[FileCondition]:
        """Of the ops that give the outputs, and of those whose result they only dequantize, reshape or transpose."""
        found = list(map(self.of, self.outputs))
        for term in found:
            if term.is_a("DEQUANTIZE QUANTIZE RESHAPE TRANSPOSE") and isinstance(operand := term[0], FileCondition):
                found.append(operand)
        return found

    def results(self, ops: Iterable[Op]) -> list[FileCondition]:
        return [self.of(op.outputs[0]) for op in ops if op.outputs]


def constant(term: Condition) -> Condition | None:
    """Its first operand that is one."""
    return next((one for one in term.operands if one.is_constant), None)


def varying(term: Condition) -> Condition:
    """Its first operand that is no constant."""
    return next((one for one in term.operands if not one.is_constant), term)


def has_constant(term: Condition, *numbers: float) -> bool:
    """An operand that is one of these numbers throughout."""
    return any(one.is_all(number) for one in term.operands for number in numbers)


def is_widened(term: Condition) -> bool:
    """Whether a constant operand makes the result larger than the other operand, or gives it more axes."""
    if (fixed := constant(term)) is None:
        return False
    other = varying(term)
    pairs = zip(reversed(fixed.shape), reversed(other.shape), strict=False)
    return fixed.rank > other.rank or any(size != 1 and theirs in (1, None) for size, theirs in pairs)


def behind(term: Condition, ops: str) -> Condition:
    """What comes before a run of these ops, whose other operands are constants."""
    while term.is_a(ops) and sum(not one.is_constant for one in term.operands) == 1:
        term = varying(term)
    return term


CONVERTER, RUNTIME, MICRO = "tensorflow 2.22.*", "ai-edge-litert 2.4.*", "tflite-micro 0.dev20261023*"
_LAST_DIGITS = 1e-6


@dataclass(frozen=True)
class Sighting:
    """A failure. Any `kind` but convert and run is a mismatch. `device` is "none" if builtin kernels share it."""

    kind: str
    device: str
    error: str = ""  # What the converter or the runtime said, or the name of the signal that ended it.
    is_crash: bool = False
    findings: tuple[Finding, ...] = ()

    def expected(self, *values: str) -> bool:
        """Tells whether the reference's side of an output's worst value starts like one of these."""
        return any(value.lower().startswith(values) for value in self._figures("worst_value", "expected"))

    def got(self, *values: str) -> bool:
        """Tells the same of the model's side."""
        return any(value.lower().startswith(values) for value in self._figures("worst_value", "actual"))

    def is_in_last_digits(self) -> bool:
        return any(error < _LAST_DIGITS for error in self._figures("past_tolerance", "error"))

    def _figures(self, fact: str, figure: str) -> list[Any]:
        return [found[figure] for finding in self.findings if (found := finding.find(fact))]

    @property
    def symptom(self) -> str:
        if self.kind == "run" and self.is_crash:
            return "crash"
        return self.kind if self.kind in ("convert", "run") else "mismatch"


@dataclass(frozen=True)
class KnownBug:
    """`ops` and `holds` are its pattern: one of those ops, of the source or of the file, for which that is true.
    Without `ops`, any will do.

    Attributes:
      name: That of its folder in a run of random graphs.
      symptoms: Any of convert, run, crash and mismatch, between `|`.
      release: The one in which it was seen. It stays known in others, until someone sees that it has gone.
      only_on: The devices that have it, between `|`, if builtin kernels do not.
      error: A regular expression for what the converter or the runtime says, if it fails to convert or to run.
      values: Tells whether a mismatch has the values that show it, if only some do.
      is_slight: It loses digits, and so may show only where a later op magnifies that.
    """

    name: str
    title: str
    cause: str
    workaround: str
    ops: str
    holds: Callable[[Any], object] = lambda _: True
    _: KW_ONLY
    release: str
    symptoms: str = "mismatch"
    only_on: str = ""
    error: str = ""
    values: Callable[[Sighting], bool] = lambda _: True
    is_slight: bool = False

    def could_cause(self, sighting: Sighting) -> bool:
        is_there = sighting.device in (self.only_on or BUILTIN).split("|")
        is_wrong_value = sighting.symptom in ("mismatch", "crash")
        fits = self.values(sighting) if is_wrong_value else re.search(self.error, sighting.error)
        return sighting.symptom in self.symptoms.split("|") and is_there and bool(fits)

    def is_in(self, terms: Iterable[Condition]) -> bool:
        return any((term.is_a(self.ops) or not self.ops) and self.holds(term) for term in terms)
