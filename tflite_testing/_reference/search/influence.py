"""Follows a call backwards from its outputs, to find the values that a gate has kept from influencing them.

A *gate* is a select, a logical op, or a product with a *switch*: a boolean, or the 0 and 1 made from one. Any other op
is taken to pass its operands on. A value's *distance* is 0 if it influences an output or the state. Otherwise it is how
far the comparisons behind the closed gates are from flipping, which lets a search open those gates one by one.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np

from tflite_testing._core.errors import ModelError
from tflite_testing._tflite.dataflow import COMPARISONS, EQUALITIES, Dataflow
from tflite_testing._tflite.flatbuffer import Op
from tflite_testing._tflite.macs import op_options

Reader = Callable[[int], np.ndarray]
"""Returns the real values of a tensor of one subgraph after a call, by the tensor's index."""

Distance = np.ndarray | float  # For each element of a tensor, or one for all of them.

# A distance from a threshold includes this much beyond it, so that a search which aims at 0 passes the threshold.
CLEARANCE, _TINY = 2e-3, 1e-30
_UNKNOWN = 1.0  # The distance that stands in where nothing shows how to open a gate.
_MAX_GATE_SIZE = 1 << 16  # A larger gate is open somewhere, and costly to follow.
# A slice such as x[:, None] is a reshape too. One that drops elements fails to reshape, and is not followed.
_RESHAPES = ("EXPAND_DIMS", "RESHAPE", "SQUEEZE", "STRIDED_SLICE")
_REDUCTIONS = ("MEAN", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM")
_ELEMENTWISE = (
    *COMPARISONS,
    *("ABS", "ADD", "CAST", "CEIL", "DEQUANTIZE", "DIV", "EXP", "FLOOR", "FLOOR_DIV", "FLOOR_MOD", "LOG"),
    *("LOGICAL_NOT", "LOGISTIC", "MAXIMUM", "MINIMUM", "MUL", "NEG", "POW", "QUANTIZE", "RELU", "RELU6", "RELU_0_TO_1"),
    *("RELU_N1_TO_1", "ROUND", "RSQRT", "SQRT", "SQUARE", "SQUARED_DIFFERENCE", "SUB", "TANH"),
)
_BY_ROW = ("FULLY_CONNECTED", "L2_NORMALIZATION", "LOG_SOFTMAX", "SOFTMAX")  # They mix only the last axis.


class Gates:
    """The gates of one subgraph. `gated` are the tensors from which a path leads to one."""

    def __init__(self, flow: Dataflow, subgraph: int) -> None:
        self.flow, self.ops = flow, flow.model.ops(subgraph)
        graph = flow.model.root.Subgraphs(subgraph)
        self.outputs = [graph.Outputs(position) for position in range(graph.OutputsLength())]
        self.switches: dict[int, Op] = {}  # Each with the op that computes it, in the order of execution.
        for op in (op for op in self.ops if op.outputs and op.inputs):
            if flow.result(op).stored_size <= _MAX_GATE_SIZE and self._gives_switch(op):
                self.switches[op.outputs[0]] = op
        self.gates = {op for op in self.ops if self._is_gate(op)}
        self.gated: set[int] = set()
        for op in reversed(self.ops):
            if op in self.gates or self.gated.intersection(op.outputs):
                self.gated.update(op.inputs)

    def _gives_switch(self, op: Op) -> bool:
        name, are_switches = op.code.name, [index in self.switches for index in op.inputs]
        if name == "SUB":  # As in 1 - switch.
            return are_switches[1] and self.flow.is_constant(op, 0)
        is_derived = all(are_switches) if name == "MUL" else name in (*_RESHAPES, "CAST") and are_switches[0]
        return is_derived or name == "ONE_HOT" or self.flow.result(op).dtype == "bool"

    def _is_gate(self, op: Op) -> bool:
        name = op.code.name
        is_product = name == "MUL" and any(index in self.switches for index in op.inputs)
        is_gate = is_product or name in ("LOGICAL_AND", "LOGICAL_OR", "REDUCE_ALL", "REDUCE_ANY", "SELECT", "SELECT_V2")
        return is_gate and self.flow.operand(op, 0).stored_size <= _MAX_GATE_SIZE


class CallTrace:
    """The values of one subgraph after a call. Without `gates`, every value counts as influencing an output."""

    def __init__(self, flow: Dataflow, read: Reader, gates: Gates | None) -> None:
        self.flow, self.read, self._gates = flow, read, gates
        self._margins: dict[int, np.ndarray] = {}

    @functools.cached_property
    def ungated(self) -> "CallTrace":
        trace = CallTrace(self.flow, self.read, None)
        trace._margins = self._margins
        return trace

    def margin(self, op: Op) -> np.ndarray:
        """Returns an op's first operand minus its second, relative to the constant one if that is not 0."""
        if op.index not in self._margins:
            margin = np.subtract(self.read(op.inputs[0]), self.read(op.inputs[1]), dtype=float)
            for position in (position for position in (0, 1) if self.flow.is_constant(op, position)):
                size = np.abs(self.read(op.inputs[position]), dtype=float)
                margin = margin / np.where((size > 0) & (size < np.inf), size, 1)
            self._margins[op.index] = margin
        return self._margins[op.index]

    def to_flip(self, comparison: Op) -> np.ndarray:
        """Returns how far each element of a comparison is from giving its other result."""
        return np.abs(self.margin(comparison)) + (_TINY if comparison.code.name in EQUALITIES else CLEARANCE)

    def distance(self, tensor: int) -> Distance:
        """Returns how far each element of a tensor is from influencing an output."""
        return self._distances.get(tensor, 0.0) if self._gates and tensor in self._gates.gated else 0.0

    @functools.cached_property
    def _distances(self) -> dict[int, Distance]:
        assert self._gates is not None
        found: dict[int, Distance] = dict.fromkeys(self._gates.outputs, 0.0)
        for op in reversed(self._gates.ops):
            results = [found.get(index, 0.0) for index in op.outputs]
            least, operands = min(map(_least, results), default=0.0), dict[int, Distance]()
            if op in self._gates.gates or (len(results) == 1 and not isinstance(results[0], float)):
                with contextlib.suppress(ModelError, ValueError):  # A tensor cannot be read, or its shape is unusual.
                    operands = dict(self._of_operands(op, results[0]))
            for position, index in enumerate(op.inputs):
                distance, other = operands.get(position, least), found.get(index)
                if not isinstance(distance, float) and (distance.size == 1 or not distance.any()):
                    distance = _least(distance)  # One number for all elements spares the ops before it any work.
                found[index] = distance if other is None else np.minimum(other, distance)
        return found

    def _of_operands(self, op: Op, result: Distance) -> Iterator[tuple[int, Distance]]:
        """Yields the distances of an op's operands by position, where it can tell their elements apart."""
        assert self._gates is not None
        name, flow, read = op.code.name, self.flow, self.read
        if name in _ELEMENTWISE or name.startswith(("LOGICAL_", "SELECT")):
            closed = self._closed(op) if op in self._gates.gates else [0.0] * len(op.inputs)
            shape = read(op.outputs[0]).shape
            for position in (position for position in range(len(op.inputs)) if not flow.is_constant(op, position)):
                yield (
                    position,
                    _unbroadcast(np.zeros(shape) + result + closed[position], read(op.inputs[position]).shape),
                )
        elif name in _RESHAPES:
            yield 0, np.reshape(result, read(op.inputs[0]).shape)
        elif name == "TRANSPOSE":
            yield 0, np.transpose(result, np.argsort(read(op.inputs[1])))
        elif name in _REDUCTIONS:
            values, axes = read(op.inputs[0]), tuple(read(op.inputs[1]).ravel().tolist())
            distance = np.reshape(result, values.any(axes, keepdims=True).shape) if np.ndim(result) else result
            if op in self._gates.gates:  # An element decides only if none of the others does.
                deciding = self._until(op.inputs[0], name == "REDUCE_ALL")
                distance = distance + np.maximum(deciding.sum(axes, keepdims=True) - deciding, 0)
            yield 0, np.broadcast_to(distance, values.shape)
        elif name in _BY_ROW:
            shape = read(op.inputs[0]).shape
            yield 0, np.broadcast_to(np.min(result, -1).reshape(*shape[:-1], 1), shape)
        elif name == "CONCATENATION":
            axis = op_options(flow.model, op).axis
            ends = np.cumsum([read(index).shape[axis] for index in op.inputs])
            yield from enumerate(np.split(np.asarray(result), ends[:-1], axis))

    def _closed(self, gate: Op) -> list[Distance]:
        """Returns for each operand of a gate how far the others are from letting it through."""
        if gate.code.name.startswith("SELECT"):
            condition, first, second = gate.inputs
            are_equal = self.read(first) == self.read(second)
            return [_UNKNOWN * are_equal, self._until(condition, True), self._until(condition, False)]
        return [self._until(other, gate.code.name != "LOGICAL_OR") for other in reversed(gate.inputs)]

    def _until(self, tensor: int, wanted: bool, flips: dict[int, Distance] | None = None) -> np.ndarray:
        """Returns how far each element of a tensor is from being true or nonzero, or else from being false."""
        flips = self._flips if flips is None else flips
        return np.where(self.read(tensor).astype(bool) == wanted, 0, flips.get(tensor, _UNKNOWN))

    @functools.cached_property
    def _flips(self) -> dict[int, Distance]:
        """For each switch that follows from comparisons, how far each element is from having its other value."""
        assert self._gates is not None
        flips: dict[int, Distance] = {}
        for tensor, op in self._gates.switches.items():
            name, source = op.code.name, op.inputs[op.code.name == "SUB"]
            with contextlib.suppress(ModelError, ValueError):
                if is_numeric_comparison(self.flow, op):
                    flips[tensor] = self.to_flip(op)
                elif name in ("LOGICAL_AND", "LOGICAL_OR", "MUL"):
                    usual = name != "LOGICAL_OR"  # The result that it has only if both operands have it.
                    towards = np.add(*(self._until(index, usual, flips) for index in op.inputs))
                    away = np.minimum(*(self._until(index, not usual, flips) for index in op.inputs))
                    flips[tensor] = towards + away  # One of the two is 0.
                elif name in (*_RESHAPES, "CAST", "LOGICAL_NOT", "SUB") and source in flips:
                    flips[tensor] = np.reshape(flips[source], self.read(tensor).shape)
        return flips


def is_numeric_comparison(flow: Dataflow, op: Op) -> bool:
    return op.code.name in COMPARISONS and flow.operand(op, 0).dtype not in ("string", "bool")


def _least(distance: Distance) -> float:
    return distance if isinstance(distance, float) else float(distance.min(initial=np.inf))


def _unbroadcast(distance: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns for each element of an operand the least distance of the results that it is broadcast to."""
    if distance.shape == shape:
        return distance
    padded = (1,) * (distance.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return distance.min(axes, keepdims=True, initial=np.inf).reshape(shape)
