"""Finds the float model's constant behind each rounded one, and measures their distance in steps."""

import difflib
import functools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tflite_testing._audit.omissions import omitted
from tflite_testing._compare.thresholds import CONSTANT_LSB, CONSTANT_ROUND_OFF, RELATIVE_TOLERANCE
from tflite_testing._compare.values import finite_magnitude, largest, largest_error
from tflite_testing._core.findings import Fact
from tflite_testing._core.tensors import is_inexact, quantized_range
from tflite_testing._run.session import AuditFailure
from tflite_testing._tflite.constants import HALF_TYPES, Constant, read_constant, rounded_constants
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor
from tflite_testing._tflite.float_model import readers
from tflite_testing._tflite.layer_names import layer_of_tensor, original_names

_Place = tuple[int, Tensor]  # A subgraph, and one of its constants.


@dataclass(frozen=True)
class _Distance:
    steps: float
    at: int
    clipped: int
    original: _Place

    @property
    def is_rounding(self) -> bool:
        return self.steps <= CONSTANT_LSB


class ConstantAudit:
    """Its `original` serves `in_float`, and fills in the other fields on the way."""

    def __init__(self, model: Flatbuffer, float_model: Flatbuffer) -> None:
        self._model, self._float_model = model, float_model
        self._distances: dict[_Place, _Distance] = {}
        self.faults: dict[_Place, AuditFailure] = {}
        self.unpaired: dict[_Place, Op] = {}
        self._operands: dict[tuple[Op, int], _Place] = {}
        self._by_size: dict[int, dict[_Place, set[str]]] = defaultdict(dict)  # With the layers that read each.
        for subgraph in range(float_model.subgraph_count):
            self._index(subgraph)
        theirs, ours = _computing_ops(float_model), _computing_ops(model)
        names = [[op.code.name for op in ops] for ops in (ours, theirs)]
        # Folding one constant into another takes an op away. Then a constant may differ, and still be right.
        self._folds_alike = _kinds_with_weights(model, ours) == _kinds_with_weights(float_model, theirs)
        blocks = difflib.SequenceMatcher(None, names[0], names[1], autojunk=False).get_matching_blocks()
        self.counterparts = {ours[one.a + n]: theirs[one.b + n] for one in blocks for n in range(one.size)}
        self._read = functools.lru_cache(maxsize=4)(read_constant)

    def original(self, op: Op, position: int, tensor: Tensor) -> np.ndarray:
        """The float model's values for a rounded constant, or its own where there are none."""
        place, constant = (op.subgraph, tensor), self._read(self._model, op.subgraph, tensor)
        candidates = self._by_size[constant.values.size]
        likely = self._operands.get((self.counterparts[op], position)) if op in self.counterparts else None
        # Ops may have changed places, and a coarse step leaves several small constants within reach.
        ranks = {one: (op.layer not in layers, one != likely) for one, layers in candidates.items()}
        measured = []
        for rank in sorted(set(ranks.values())):
            nearest = min(
                (self._measure(op, tensor, constant, one) for one in ranks if ranks[one] == rank),
                key=lambda distance: distance.steps,
            )
            if nearest.is_rounding:
                self._distances[place] = nearest
                return self._values(nearest.original).reshape(constant.values.shape)
            measured.append(nearest)
        # A quantizer adds a bias of zeros where there was none.
        if constant.values.any() or likely in candidates:
            if measured and self._folds_alike:
                self._distances[place] = nearest = min(measured, key=lambda distance: distance.steps)
                self.faults.setdefault(place, self._fault(op, tensor, constant, nearest))
            else:
                self.unpaired[place] = op
        return constant.values

    def audit_unrounded(self) -> None:
        """A wrong bias that is left in float32 may move the outputs too little for the wiring to show it."""
        for subgraph in range(self._model.subgraph_count if self._folds_alike else 0):
            constants, rounded = self._model.constants(subgraph), rounded_constants(self._model, subgraph)
            for op in readers(self._model, subgraph)[1:]:
                for tensor in (constants[index] for index in op.inputs if index in constants and index not in rounded):
                    if tensor.dtype == "float32" and (fault := self._unrounded_fault(op, tensor)):
                        self.faults.setdefault((subgraph, tensor), fault)

    def figures(self) -> dict[str, Any]:
        """The fields of an AuditResult."""
        return {
            "constants": len(self._distances),
            "worst_constant": max((one.steps for one in self._distances.values()), default=0.0),
            "clipped_values": sum(one.clipped for one in self._distances.values()),
        }

    def named(self, fault: AuditFailure) -> AuditFailure:
        """With its op's layer as the float model has it, since a quantizer adds digits to names."""
        other = self.counterparts.get(fault.op)
        if other is None or not fault.op.layer.startswith(other.layer) or not other.outputs:
            return fault
        name = self._float_model.tensor(other.subgraph, other.outputs[0]).name
        # So does the converter, where an op and its constant come from one node.
        constants = self._float_model.constants(other.subgraph)
        stems = (constants[index].name for index in other.inputs if index in constants)
        name = next((stem for stem in stems if stem not in ("", name) and stem in original_names(name)), name)
        return replace(fault, layer=layer_of_tensor(name, other.code.name))

    def omissions(self) -> list[Fact]:
        names = (f"T#{tensor.index} of {op.label}" for (_, tensor), op in self.unpaired.items())
        return omitted((name, "the float model has other ops, and has no such constant") for name in names)

    def _index(self, subgraph: int) -> None:
        model, rounded = self._float_model, rounded_constants(self._float_model, subgraph)
        for op in readers(model, subgraph):
            for position, index in ((position, index) for position, index in enumerate(op.inputs) if index >= 0):
                tensor = rounded.get(index) or model.tensor(subgraph, index)
                if index in rounded or (tensor.dtype == "float32" and index in model.constants(subgraph)):
                    self._operands[op, position] = place = (subgraph, tensor)
                    size = math.prod(size or 0 for size in tensor.shape)
                    self._by_size[size].setdefault(place, set()).add(op.layer)

    def _values(self, place: _Place) -> np.ndarray:
        return self._read(self._float_model, *place).values

    def _measure(self, op: Op, tensor: Tensor, constant: Constant, place: _Place) -> _Distance:
        other, shape = self._read(self._float_model, *place), constant.values.shape
        original = other.values.reshape(shape)
        # If the other model is quantized too, both have rounded.
        step = (
            constant.step + np.broadcast_to(other.step, other.values.shape).reshape(shape)
            if other.step.any()
            else constant.step
        )
        is_forced = self._is_forced(op, tensor)
        if is_forced and tensor.is_quantized and op.code.name in ("CONCATENATION", "MAXIMUM", "MINIMUM"):
            step = (
                step + largest(finite_magnitude(original)) / quantized_range(tensor.dtype)[1]
            )  # It was rounded twice.
        with np.errstate(all="ignore"):
            gap = np.where(original == constant.values, 0, original - constant.values)
            steps = np.asarray(np.abs(gap) / (step + CONSTANT_ROUND_OFF / CONSTANT_LSB * np.abs(constant.values)))
        steps[gap == 0] = 0
        steps[np.isnan(steps)] = np.inf
        clipped = np.asarray((steps > CONSTANT_LSB) & (np.sign(gap) * constant.end > 0))
        if clipped.any() and not is_forced:
            # Too small a scale looks like clipping, unless other values of that scale bear it out.
            scales = np.broadcast_to(constant.step, shape)
            clipped &= np.isin(scales, np.unique(scales[~clipped & (constant.values != 0)]))
        steps[clipped] = 0
        at = int(steps.argmax())
        return _Distance(float(steps.flat[at]), at, int(np.count_nonzero(clipped)), place)

    def _unrounded_fault(self, op: Op, tensor: Tensor) -> AuditFailure | None:
        # Converters differ in whether they keep an infinity.
        values = np.nan_to_num(self._read(self._model, op.subgraph, tensor).values.ravel())
        candidates = self._by_size[values.size]
        if not candidates or not values.any() or any(other.dtype != "float32" for _, other in candidates):
            return None
        error, size = np.inf, largest(np.abs(values))
        for place in sorted(candidates, key=lambda place: op.layer not in candidates[place]):  # Its own comes first.
            error = min(error, largest_error(np.nan_to_num(self._values(place).ravel()), values) / size)
            if error <= RELATIVE_TOLERANCE:
                return None
        fact = Fact("wrong_float_constant", tensor=tensor.name, index=tensor.index, error=error)
        return AuditFailure("constant", op, fact, error, tensor=tensor)

    def _is_forced(self, op: Op, tensor: Tensor) -> bool:
        """Whether its type or its op leaves no choice of scale."""
        others = [one for one in self._model.tensors_of(op, op.inputs + op.outputs) if one.index != tensor.index]
        return tensor.dtype in HALF_TYPES or any(one.scales == tensor.scales for one in others if one.scales)

    def _fault(self, op: Op, tensor: Tensor, constant: Constant, distance: _Distance) -> AuditFailure:
        original, shape = self._values(distance.original), constant.values.shape
        right, stored = float(original.flat[distance.at]), float(constant.values.flat[distance.at])
        fact = Fact(
            "wrong_constant",
            tensor=tensor.name,
            index=tensor.index,
            dtype=tensor.dtype,
            steps=distance.steps,
            at=[int(one) for one in np.unravel_index(distance.at, shape)] if shape else [],
            stored=stored,
            right=right,
        )
        error = abs(stored - right) / max(float(np.abs(original).max()), abs(stored))
        return AuditFailure("constant", op, fact, error, tensor=tensor)


def _computing_ops(model: Flatbuffer) -> list[Op]:
    return [op for op in model.all_ops() if op.code.name not in ("QUANTIZE", "DEQUANTIZE")]


def _kinds_with_weights(model: Flatbuffer, ops: list[Op]) -> Counter[str]:
    weights = [
        {
            *rounded_constants(model, graph),
            *(one.index for one in model.constants(graph).values() if is_inexact(one.dtype)),
        }
        for graph in range(model.subgraph_count)
    ]
    return Counter(op.code.name for op in ops if not weights[op.subgraph].isdisjoint(op.inputs))
