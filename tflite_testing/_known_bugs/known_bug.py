"""The class that describes a known bug, and the graph nodes and helpers in which its pattern is written."""

from __future__ import annotations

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
from tflite_testing._tflite.constants import block_scales, stored_values
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, schema

# The releases in which the bugs were seen.
CONVERTER, RUNTIME, MICRO = "tensorflow 2.22.*", "ai-edge-litert 2.4.*", "tflite-micro 0.dev20261023*"
_CONVERTERS = ("tensorflow", "litert-torch", "onnx2tf")

ADDS = "Add AddV2 BiasAdd"
ARITHMETIC = f"{ADDS} Sub Mul RealDiv Div"
ACTIVATIONS = "Relu Relu6 Maximum Minimum"
PRODUCTS = "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum"
CONVOLUTIONS = "Conv2D DepthwiseConv2dNative Conv2DBackpropInput Conv3D"
BINARY_KERNELS = (
    "ADD SUB MUL DIV POW MAXIMUM MINIMUM SQUARED_DIFFERENCE FLOOR_DIV FLOOR_MOD ATAN2 BITWISE_XOR RIGHT_SHIFT "
    "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL LOGICAL_AND LOGICAL_OR"
)

_TINY_ERROR = 1e-6


class TensorNode(abc.ABC):
    """A graph node: a tensor together with the op that produces it, in a source graph or in a converted model.

    `op` is spelled as in its graph, such as AddV2 or ADD. `node[0]` is the node's first operand.
    """

    op: str
    dtype: str
    shape: tuple[int | None, ...]
    scale: float = 0.0  # 0 unless the tensor is quantized.
    zero_point: int = 0
    is_external: bool = False  # It is in a PyTorch source, whose nodes only the patterns of litert-torch read.

    @property
    @abc.abstractmethod
    def operands(self) -> list[TensorNode]: ...

    @property
    @abc.abstractmethod
    def value(self) -> np.ndarray | None:
        """The tensor's value if it is constant, or else None."""

    @abc.abstractmethod
    def option(self, name: str) -> Any:
        """Returns an attribute of the node's op, by its snake_case name."""

    def __getitem__(self, position: int) -> TensorNode:
        return self.operands[position]

    def is_a(self, ops: str) -> bool:
        """Returns whether the node's op is one of the space-separated `ops`."""
        return self.op in ops.split()

    def operand(self, ops: str) -> TensorNode | None:
        """Returns the first operand that is produced by one of the space-separated `ops`, or None."""
        return next((operand for operand in self.operands if operand.is_a(ops)), None)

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
        """The tensor's values as a flat list, which is empty if the tensor is not constant."""
        return [] if self.value is None else self.value.ravel().tolist()

    def is_all(self, number: float) -> bool:
        """Returns whether the tensor is a constant whose elements are all close to `number`."""
        return self.value is not None and bool(np.allclose(self.value, number, rtol=1e-6, atol=0))


class ModelNode(TensorNode):
    """A node of a converted model."""

    def __init__(self, graph: ModelGraph, index: int, op: Op | None) -> None:
        self._graph, self._op, self._tensor = graph, op, graph.model.tensor(graph.subgraph, index)
        self.op, self.dtype, self.shape = op.code.name if op else "", self._tensor.dtype, self._tensor.shape
        if self._tensor.is_quantized and self._tensor.scales:
            self.scale, self.zero_point = self._tensor.scales[0], (*self._tensor.zero_points, 0)[0]
        self.scale_count, self.is_output = len(self._tensor.scales), index in graph.outputs

    @property
    def consumers(self) -> list[ModelNode]:
        """The nodes whose ops read this tensor."""
        return self._graph.results(op for op in self._graph.ops if self._tensor.index in op.inputs)

    @property
    def is_sparse(self) -> bool:
        return self.op == "DENSIFY" or self._graph.table.Tensors(self._tensor.index).Sparsity() is not None

    @property
    def block_scales(self) -> np.ndarray:
        """The scales of a constant that is quantized in blocks. It is empty for any other tensor."""
        tensor = block_scales(self._graph.model, self._graph.subgraph, self._tensor)
        return stored_values(self._graph.model, tensor) if tensor else np.empty(0)

    def graph_returns_an_input(self) -> bool:
        return bool(set(self._graph.inputs) & set(self._graph.outputs))

    def returns_moved_arguments(self) -> bool:
        """Returns whether the body of this WHILE op returns an argument unchanged, but in a different position."""
        body = ModelGraph(self._graph.model, self.option("body_subgraph_index"))
        return any(new in body.inputs and new != old for old, new in zip(body.inputs, body.outputs, strict=False))

    @functools.cached_property
    def operands(self) -> list[TensorNode]:
        """The op's inputs, without the optional ones that are omitted."""
        return [self._graph.node(index) for index in (self._op.inputs if self._op else ()) if index >= 0]

    @functools.cached_property
    def value(self) -> np.ndarray | None:
        """The stored data of a numeric constant, flat and not dequantized. None for any other tensor."""
        data = self._graph.model.data(self._tensor.buffer)
        if (
            self._op
            or (self.size and not len(data))
            or not re.fullmatch(r"bool|float\d+|u?int(8|16|32|64)", self.dtype)
        ):
            return None
        return data.view(numpy_dtype(self.dtype))

    def option(self, name: str) -> Any:
        assert self._op is not None
        operator = self._graph.table.Operators(self._op.index)
        camel_case = re.sub("_(.)", lambda letter: letter[1].upper(), name)
        return getattr(schema.OperatorT.InitFromObj(operator).builtinOptions, camel_case, 0)


class ModelGraph:
    """The nodes of one subgraph of a converted model. Each tensor has a single node, so nodes compare with `is`."""

    def __init__(self, model: Flatbuffer, subgraph: int = 0) -> None:
        self.model, self.subgraph = model, subgraph
        self.ops = model.ops(subgraph)
        self.table = model.root.Subgraphs(subgraph)
        self.inputs = list(map(self.table.Inputs, range(self.table.InputsLength())))
        self.outputs = list(map(self.table.Outputs, range(self.table.OutputsLength())))
        self._producers = {index: op for op in self.ops for index in op.outputs}
        self.node = functools.cache(lambda index: ModelNode(self, index, self._producers.get(index)))

    def last_results(self) -> list[ModelNode]:
        """Returns the output nodes, and the nodes before any final (de)quantize, reshape or transpose ops."""
        nodes = list(map(self.node, self.outputs))
        for node in nodes:  # The list grows, so a chain of such ops is followed to its start.
            if node.is_a("DEQUANTIZE QUANTIZE RESHAPE TRANSPOSE") and isinstance(operand := node[0], ModelNode):
                nodes.append(operand)
        return nodes

    def results(self, ops: Iterable[Op]) -> list[ModelNode]:
        """Returns the node of each op's first output."""
        return [self.node(op.outputs[0]) for op in ops if op.outputs]


def constant_operand(node: TensorNode) -> TensorNode | None:
    """Returns the node's first constant operand, or None if it has none."""
    return next((operand for operand in node.operands if operand.is_constant), None)


def variable_operand(node: TensorNode) -> TensorNode:
    """Returns the node's first non-constant operand, or the node itself if it has none."""
    return next((operand for operand in node.operands if not operand.is_constant), node)


def has_constant(node: TensorNode, *numbers: float) -> bool:
    """Returns whether the node has a constant operand that is filled with one of `numbers`."""
    return any(operand.is_all(number) for operand in node.operands for number in numbers)


def is_widened(node: TensorNode) -> bool:
    """Returns whether a constant operand broadcasts the node's other operand to a larger shape or a higher rank."""
    if (constant := constant_operand(node)) is None:
        return False
    other = variable_operand(node)
    sizes = zip(reversed(constant.shape), reversed(other.shape), strict=False)
    return constant.rank > other.rank or any(size != 1 and other_size in (1, None) for size, other_size in sizes)


def skip_back(node: TensorNode, ops: str) -> TensorNode:
    """Returns the node reached by walking toward the inputs past any of `ops` that has one non-constant operand."""
    while node.is_a(ops) and sum(not operand.is_constant for operand in node.operands) == 1:
        node = variable_operand(node)
    return node


@dataclass(frozen=True)
class ObservedFailure:
    """An observed failure, to be matched against the known bugs.

    Attributes:
      kind: "convert" or "run". Any other value counts as a mismatch.
      device: The device that failed, or "none" if the builtin kernels fail too.
      error: The converter's or the runtime's error message, the signal that killed it, or the op that it lacks.
      converter: The package that converts the model's source.
    """

    kind: str
    device: str
    error: str = ""
    is_crash: bool = False
    findings: tuple[Finding, ...] = ()
    converter: str = "tensorflow"

    def expected(self, *prefixes: str) -> bool:
        """Returns whether the reference's value at an output's worst element starts with a prefix, such as "nan"."""
        return any(value.lower().startswith(prefixes) for value in self._fact_values("worst_value", "expected"))

    def got(self, *prefixes: str) -> bool:
        """Returns whether the model's value at an output's worst element starts with a prefix, such as "inf"."""
        return any(value.lower().startswith(prefixes) for value in self._fact_values("worst_value", "actual"))

    def is_tiny_error(self) -> bool:
        """Returns whether an output exceeds its tolerance with an error so small that lost precision explains it."""
        return any(error < _TINY_ERROR for error in self._fact_values("past_tolerance", "error"))

    def _fact_values(self, fact_name: str, key: str) -> list[Any]:
        return [fact[key] for finding in self.findings if (fact := finding.find(fact_name))]

    @property
    def symptom(self) -> str:
        """One of convert, run, crash and mismatch."""
        if self.kind == "run" and self.is_crash:
            return "crash"
        return self.kind if self.kind in ("convert", "run") else "mismatch"


@dataclass(frozen=True)
class KnownBug:
    """A known bug: its description for users, and the pattern that recognizes it.

    Attributes:
      name: Its identifier, which also names its folder in the output of `fuzz`.
      ops: The source or TFLite ops that can show the bug, separated by spaces. Empty matches any op.
      predicate: Returns whether a node of one of those ops has the bug.
      release: The release in which the bug was seen. It is assumed in other releases too, until it is seen to be fixed.
      symptoms: Any of convert, run, crash and mismatch, separated by `|`. Only op tests have the symptom kernels.
      only_on: The devices that have the bug, separated by `|`. Empty means the builtin kernels.
      error: A regular expression for the error message, if the model fails to convert or to run.
      values: Returns whether a mismatch has the values that the bug causes, if it causes only particular ones.
      loses_precision: The error is small, and so may show only where a later op amplifies it.
      starts_in: The TFLite ops that can be the first wrong one, separated by spaces. Empty matches any op.
    """

    name: str
    title: str
    cause: str
    workaround: str
    ops: str
    predicate: Callable[[Any], object] = lambda _: True
    _: KW_ONLY
    release: str
    symptoms: str = "mismatch"
    only_on: str = ""
    error: str = ""
    values: Callable[[ObservedFailure], bool] = lambda _: True
    loses_precision: bool = False
    starts_in: str = ""

    @property
    def converter(self) -> str | None:
        """The converter that has the bug, or None if a runtime has it, and so a model from any converter."""
        package = self.release.split()[0]
        return package if package in _CONVERTERS else None

    def could_cause(self, failure: ObservedFailure) -> bool:
        """Returns whether the converter, symptom, device, and error or values of `failure` fit this bug."""
        if self.converter not in (None, failure.converter):
            return False
        device_fits = failure.device in (self.only_on or BUILTIN).split("|")
        has_message = failure.symptom in ("convert", "run")
        details_fit = re.search(self.error, failure.error) if has_message else self.values(failure)
        return failure.symptom in self.symptoms.split("|") and device_fits and bool(details_fit)

    def could_start_in(self, ops: Iterable[Op]) -> bool:
        """Returns whether this bug can make one of `ops` the first wrong op of a model."""
        return not self.starts_in or any(op.code.name in self.starts_in.split() for op in ops)

    def matches_any(self, nodes: Iterable[TensorNode]) -> bool:
        """Returns whether this bug's pattern matches one of `nodes`."""
        readable = (node for node in nodes if node.is_external == (self.converter == "litert-torch"))
        return any((node.is_a(self.ops) or not self.ops) and self.predicate(node) for node in readable)
