"""Follows values forwards through a model: which ops read a tensor, also inside the subgraphs that ops call."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tflite_testing._tflite.constants import Unauditable, read_constant, rounded_constants, stored_values
from tflite_testing._tflite.cutting import subgraph_references
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor, listed
from tflite_testing._tflite.macs import op_options

Place = tuple[int, int]  # A subgraph's index, and the index of one of its tensors.

COMPARISONS = ("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL")
# The ops that look up rows, each with the positions of its table and of its indices.
LOOKUP_OPS = {"EMBEDDING_LOOKUP": (1, 0), "GATHER": (0, 1), "GATHER_ND": (0, 1)}
SHAPE_OPS = ("RANK", "SHAPE")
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

    def other_number(self, read: Read) -> float | None:
        """Returns the other operand of a binary op, if that is a constant with a single value."""
        if len(read.op.inputs) != 2 or self.operand(read.op, 1 - read.position).stored_size > 1:
            return None
        values = self.constant(read.op, 1 - read.position)
        return float(values.flat[0]) if values is not None and values.size and values.dtype.kind != "c" else None
