"""Follows values forwards through a model: which ops read a tensor, also inside the subgraphs that ops call."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tflite_testing._tflite.constants import Unauditable, read_constant, rounded_constants, stored_values
from tflite_testing._tflite.cutting import subgraph_references
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor, listed, schema
from tflite_testing._tflite.macs import op_options

Place = tuple[int, int]  # A subgraph's index, and the index of one of its tensors.

EQUALITIES = ("EQUAL", "NOT_EQUAL")
COMPARISONS = (*EQUALITIES, "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")
# The ops that look up rows, each with the positions of its table and of its indices.
LOOKUP_OPS = {"EMBEDDING_LOOKUP": (1, 0), "GATHER": (0, 1), "GATHER_ND": (0, 1)}
SHAPE_OPS = ("RANK", "SHAPE")
# The ops that pass values on unchanged, or clamped, each with the positions of the operands that they pass on.
PASSING_OPS: dict[str, range] = {
    **dict.fromkeys(("BROADCAST_TO", "CAST", "DEQUANTIZE", "EXPAND_DIMS", "GATHER", "PAD", "PADV2"), range(1)),
    **dict.fromkeys(("QUANTIZE", "RELU", "RESHAPE", "REVERSE_V2", "SLICE", "SPLIT_V", "SQUEEZE"), range(1)),
    **dict.fromkeys(("STRIDED_SLICE", "TILE", "TRANSPOSE", "UNPACK"), range(1)),
    **dict.fromkeys(("CONCATENATION", "MAXIMUM", "MINIMUM", "PACK"), range(1 << 20)),
    **dict.fromkeys(("SELECT", "SELECT_V2"), range(1, 3)),
    "SPLIT": range(1, 2),
}
_CLAMPS = {"RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_FUSED_ACTIVATIONS = {value: name for name, value in vars(schema.ActivationFunctionType).items() if name in _CLAMPS}
_FUSING_OPS = ("CONV_2D", "CONV_3D", "POOL_2D", "CONNECTED", "_CONV", "ADD", "SUB", "MUL", "DIV")  # By suffix.
_SELECTING_CALLS = ("IF", "STABLEHLO_CASE")  # Their first operand selects the subgraph, and is not passed to it.


class Read(NamedTuple):
    """An op that reads a tensor, as its operand number `position`."""

    op: Op
    position: int


class Dataflow:
    """The readers of each tensor of a model, and the values of its constants."""

    def __init__(self, model: Flatbuffer) -> None:
        self.model = model
        self._reads: dict[Place, list[Read]] = defaultdict(list)
        for op in model.all_ops():
            for position, index in enumerate(op.inputs):
                self._reads[op.subgraph, index].append(Read(op, position))
        self._rounded = functools.cache(functools.partial(rounded_constants, model))

    def callees(self, op: Op) -> list[int]:
        """Returns the subgraphs that an op calls: for WHILE the condition and body, for IF then and else."""
        if op.code.name not in ("WHILE", "IF") and not op.code.name.startswith("STABLEHLO"):
            return []
        references = subgraph_references(op_options(self.model, op)).values()
        return [index for value in references for index in ([value] if isinstance(value, int) else listed(value))]

    def reads(self, place: Place) -> Iterator[Read]:
        """Yields each read of a tensor, including those inside the subgraphs that it is passed to."""
        pending, seen = [place], {place}
        while pending:
            for read in self._reads[pending.pop()]:
                yield read
                position = read.position - (read.op.code.name in _SELECTING_CALLS)
                for callee in self.callees(read.op):
                    graph = self.model.root.Subgraphs(callee)
                    if 0 <= position < graph.InputsLength() and (inner := (callee, graph.Inputs(position))) not in seen:
                        seen.add(inner)
                        pending.append(inner)

    def downstream(self, places: Iterable[Place], passes: Callable[[Read], bool] = lambda _: True) -> list[Read]:
        """Returns the reads of the tensors, and of the outputs of every op for whose read `passes` is true."""
        pending, found = list(places), dict[Read, None]()
        seen = set(pending)
        while pending:
            for read in self.reads(pending.pop()):
                found[read] = None
                results = {(read.op.subgraph, index) for index in read.op.outputs} - seen
                if results and passes(read):
                    seen |= results
                    pending += sorted(results)
        return list(found)

    def results_of(self, *names: str) -> list[Place]:
        """Returns the outputs of every op of the given types."""
        return [(op.subgraph, index) for op in self.model.all_ops() if op.code.name in names for index in op.outputs]

    def operand(self, op: Op, position: int) -> Tensor:
        return self.model.tensor(op.subgraph, op.inputs[position])

    def result(self, op: Op) -> Tensor:
        return self.model.tensor(op.subgraph, op.outputs[0])

    def is_constant(self, op: Op, position: int) -> bool:
        """Returns whether an operand is stored in the file, or is dequantized from a tensor that is."""
        index = op.inputs[position]
        return index in self.model.constants(op.subgraph) or index in self._rounded(op.subgraph)

    def constant(self, op: Op, position: int) -> np.ndarray | None:
        """Returns the real values of a numeric constant operand, or None if it is no such thing."""
        with contextlib.suppress(Unauditable):
            if stored := self._rounded(op.subgraph).get(op.inputs[position]):
                return read_constant(self.model, op.subgraph, stored).values
            if self.is_constant(op, position):
                return stored_values(self.model, self.operand(op, position))
        return None

    def clamp_of(self, op: Op) -> tuple[float, float] | None:
        """Returns the range to which an activation, or an op's fused activation, clamps its result."""
        if not op.code.name.endswith(_FUSING_OPS):
            return _CLAMPS.get(op.code.name)
        fused = getattr(op_options(self.model, op), "fusedActivationFunction", None)
        return _CLAMPS.get(_FUSED_ACTIVATIONS.get(fused, ""))

    def columns_taken(self, read: Read) -> list[np.ndarray] | None:
        """Returns for each output the elements of the operand's last axis that it has, if the op picks fixed ones."""
        op, name, shape = read.op, read.op.code.name, self.operand(read.op, read.position).shape
        if not shape or not shape[-1] or read.position not in PASSING_OPS.get(name, ()):
            return None
        columns, options, last = np.arange(shape[-1]), op_options(self.model, op), len(shape) - 1
        if name in ("SPLIT", "SPLIT_V", "UNPACK"):
            axis = options.axis if name == "UNPACK" else self.constant(op, 0 if name == "SPLIT" else 2)
            if axis is None or np.ravel(axis)[0] not in (-1, last):
                return None
            sizes = [1 if name == "UNPACK" else part.stored_shape[-1] for part in self.model.tensors_of(op, op.outputs)]
            return np.split(columns, np.cumsum(sizes)[:-1])
        if name not in ("GATHER", "SLICE", "STRIDED_SLICE"):
            return None
        operands = [value for at in range(1, len(op.inputs)) if (value := self.constant(op, at)) is not None]
        if len(operands) < len(op.inputs) - 1:
            return None
        if name == "GATHER":
            return [columns.take(operands[0].ravel(), mode="wrap")] if options.axis in (-1, last) else None
        if name == "SLICE":
            begin, size = (operand[-1] for operand in operands)
            return [columns[begin:] if size < 0 else columns[begin : begin + size]]
        at = len(operands[0]) - 1
        if options.newAxisMask or options.ellipsisMask >> at & 1 or (at != last and not options.ellipsisMask):
            return None
        begin, end, stride = (operand[at] for operand in operands)
        if options.shrinkAxisMask >> at & 1:
            return [columns.take([begin], mode="wrap")]
        begin, end = None if options.beginMask >> at & 1 else begin, None if options.endMask >> at & 1 else end
        return [columns[begin : end : stride or 1]]

    def other_number(self, read: Read) -> float | None:
        """Returns the other operand of a binary op, if that is a constant with a single value."""
        if len(read.op.inputs) != 2 or self.operand(read.op, 1 - read.position).stored_size > 1:
            return None
        values = self.constant(read.op, 1 - read.position)
        return float(values.flat[0]) if values is not None and values.size and values.dtype.kind != "c" else None
