"""Audits constants: finds the float model's original of each rounded constant, and measures their distance in LSBs."""

import difflib
import functools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tflite_testing._audit.biases import bias_bug, harmless_bias_error
from tflite_testing._audit.omissions import omission_facts
from tflite_testing._audit.rotations import find_rotations, rotated
from tflite_testing._compare.thresholds import CONSTANT_LSB, CONSTANT_ROUND_OFF, RELATIVE_TOLERANCE
from tflite_testing._compare.values import finite_magnitude, largest, largest_error
from tflite_testing._core.findings import Fact
from tflite_testing._core.tensors import is_inexact, quantized_range
from tflite_testing._run.session import AuditFailure
from tflite_testing._tflite.constants import (
    HALF_TYPES,
    Constant,
    integer_bias,
    read_constant,
    read_in_parts,
    rounded_constants,
    storage_key,
)
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor
from tflite_testing._tflite.float_model import readers
from tflite_testing._tflite.layer_names import layer_of_tensor, original_names

_ConstantKey = tuple[int, Tensor]  # A subgraph's index, and one of its constants.
_RESEMBLANCE = 0.25  # A wrong constant resembles another if it is off by less than this fraction of the largest value.


@dataclass(frozen=True)
class _Distance:
    """How far a constant is from a possible `original`.

    `steps` is the largest difference in LSBs, `at` is its flat index, and `clipped` counts the clipped values.
    """

    steps: float
    at: int
    clipped: int
    original: _ConstantKey

    @property
    def is_rounding(self) -> bool:
        return self.steps <= CONSTANT_LSB


class ConstantAudit:
    """Compares a quantized model's constants with those of its float model.

    Pass `original` to `in_float`, which calls it for each rounded constant. Those calls fill in `failures`, and
    `unpaired`: the constants for which the float model has no match. `counterparts` maps each op to the float model's.
    """

    def __init__(self, model: Flatbuffer, float_model: Flatbuffer) -> None:
        self._model, self._float_model = model, float_model
        self._distances: dict[_ConstantKey, _Distance] = {}
        self.failures: dict[_ConstantKey, AuditFailure] = {}
        self.unpaired: dict[_ConstantKey, Op] = {}
        self._doubts: dict[_ConstantKey, _Distance] = {}
        self._operands: dict[tuple[Op, int], _ConstantKey] = {}
        self._by_size: dict[int, dict[_ConstantKey, set[str]]] = defaultdict(dict)  # The layers that read each one.
        self._readers: dict[_ConstantKey, set[Op]] = defaultdict(set)
        self._with_same_weights: dict[Op, Op] = {}  # The only op of the float model that has an op's weights.
        for subgraph in range(float_model.subgraph_count):
            self._index(subgraph)
        self._rotations, float_rotations = find_rotations(model), find_rotations(float_model)
        model_ops = _computing_ops(model, self._rotations.ops)
        float_ops = _computing_ops(float_model, float_rotations.ops)
        names = [[op.code.name for op in ops] for ops in (model_ops, float_ops)]
        # Folding one constant into another removes an op. A constant may then differ and still be correct.
        self._has_same_weighted_ops = _count_weighted_ops(model, model_ops) == _count_weighted_ops(
            float_model, float_ops
        )
        blocks = difflib.SequenceMatcher(None, names[0], names[1], autojunk=False).get_matching_blocks()
        self.counterparts = {
            model_ops[block.a + offset]: float_ops[block.b + offset] for block in blocks for offset in range(block.size)
        }
        self._rotation_sizes = {
            op: size
            for op, size in self._rotations.sizes.items()
            if self.counterparts.get(op) not in float_rotations.sizes
        }
        self._plain_distances: dict[Any, float] = {}
        self._read = functools.lru_cache(maxsize=4)(read_constant)

    def original(self, op: Op, position: int, tensor: Tensor) -> np.ndarray:
        """Audits the rounded constant at an op's input `position`, and returns the float model's values for it.

        If no constant of the float model is within rounding, it returns the constant's own dequantized values.
        """
        place, candidates = (op.subgraph, tensor), self._by_size[math.prod(size or 0 for size in tensor.shape)]
        counterpart = self._with_same_weights.get(op) or self.counterparts.get(op)
        likely = self._operands.get((counterpart, position)) if counterpart else None
        is_own = likely is not None and op.layer in candidates.get(likely, ())
        if likely and is_own and (distance := self._plain_distance(op, tensor, likely)).is_rounding:
            return self._accept(op, tensor, distance)
        constant = self._read(self._model, op.subgraph, tensor)
        # Ops may be reordered, and with a coarse scale several small constants are within rounding of this one.
        # So the constants of the same layer are tried first, starting with the matching op's own operand.
        ranks = {candidate: (op.layer not in layers, candidate != likely) for candidate, layers in candidates.items()}
        measured = []
        for rank in sorted(set(ranks.values())):
            nearest = min(
                (self._measure(op, tensor, constant, candidate) for candidate in ranks if ranks[candidate] == rank),
                key=lambda distance: distance.steps,
            )
            if nearest.is_rounding:
                return self._accept(op, tensor, nearest)
            measured.append(nearest)
        # A quantizer adds a bias of zeros where there was none.
        if constant.values.any() or likely in candidates:
            self.unpaired[place] = op
            if measured:
                self._doubts[place] = self._own_original(op, tensor, constant, likely, measured)
                if self._has_same_weighted_ops:
                    self.reject_doubtful()
        return constant.values

    @property
    def has_doubts(self) -> bool:
        """Whether an unpaired constant has a likely original, which it misses by more than rounding."""
        return bool(self._doubts)

    def likely_original(self, op: Op, position: int, tensor: Tensor) -> np.ndarray:
        """Returns what `original` does, but for a doubtful constant the values of its likely original."""
        if doubt := self._doubts.get((op.subgraph, tensor)):
            return self._original_values(op, tensor, doubt.original)
        return self.original(op, position, tensor)

    def reject_doubtful(self) -> None:
        """Makes failures of the doubtful constants. Call it once their likely originals are known to be their own."""
        for place, distance in self._doubts.items():
            op, self._distances[place] = self.unpaired.pop(place), distance
            self.failures.setdefault(place, self._failure(op, place[1], self._read(self._model, *place), distance))
        self._doubts = {}

    def audit_unrounded(self) -> None:
        """Checks the constants that stay in float32 against the float model's, and adds to `failures`.

        A wrong float32 bias may change the outputs too little for the audit of the graph structure to notice.
        """
        if not self._has_same_weighted_ops:
            return
        for subgraph in range(self._model.subgraph_count):
            constants, rounded = self._model.constants(subgraph), rounded_constants(self._model, subgraph)
            for op in (op for op in readers(self._model, subgraph)[1:] if op not in self._rotations.ops):
                for tensor in (constants[index] for index in op.inputs if index in constants and index not in rounded):
                    if tensor.dtype == "float32" and (failure := self._unrounded_failure(op, tensor)):
                        self.failures.setdefault((subgraph, tensor), failure)

    def figures(self) -> dict[str, Any]:
        """Returns the fields of an `AuditResult` that describe the constants."""
        return {
            "constants": len(self._distances),
            "worst_constant": max((distance.steps for distance in self._distances.values()), default=0.0),
            "clipped_values": sum(distance.clipped for distance in self._distances.values()),
        }

    def with_layer_name(self, failure: AuditFailure) -> AuditFailure:
        """Returns the failure with the float model's name for its layer, since a quantizer appends digits to names."""
        other = self.counterparts.get(failure.op)
        if other is None or not failure.op.layer.startswith(other.layer) or not other.outputs:
            return failure
        if self._float_model.is_from_onnx2tf:
            return replace(failure, layer=other.layer)
        name = self._float_model.tensor(other.subgraph, other.outputs[0]).name
        # The converter appends digits too, where an op and its constant come from one node.
        constants = self._float_model.constants(other.subgraph)
        stems = (constants[index].name for index in other.inputs if index in constants)
        name = next((stem for stem in stems if stem not in ("", name) and stem in original_names(name)), name)
        return replace(failure, layer=layer_of_tensor(name, other.code.name))

    def omissions(self) -> list[Fact]:
        """Returns a "not audited" fact for the constants that have no match in the float model."""
        names = (f"T#{tensor.index} of {op.label}" for (_, tensor), op in self.unpaired.items())
        return omission_facts((name, "the float model has different ops, and no matching constant") for name in names)

    def _index(self, subgraph: int) -> None:
        """Indexes the constants in a subgraph of the float model, by the operand that reads them and by size."""
        model, rounded = self._float_model, rounded_constants(self._float_model, subgraph)
        for op in readers(model, subgraph):
            for position, index in ((position, index) for position, index in enumerate(op.inputs) if index >= 0):
                tensor = rounded.get(index) or model.tensor(subgraph, index)
                if index in rounded or (tensor.dtype == "float32" and index in model.constants(subgraph)):
                    self._operands[op, position] = place = (subgraph, tensor)
                    size = math.prod(size or 0 for size in tensor.shape)
                    self._by_size[size].setdefault(place, set()).add(op.layer)
                    self._readers[place].add(op)

    def _values(self, place: _ConstantKey) -> np.ndarray:
        return self._read(self._float_model, *place).values

    def _accept(self, op: Op, tensor: Tensor, distance: _Distance) -> np.ndarray:
        """Records that a constant is a rounded copy of the distance's original, and returns the original's values."""
        self._distances[op.subgraph, tensor] = distance
        if len(tensor.shape) > 1 and len(float_ops := self._readers[distance.original]) == 1:
            self._with_same_weights.setdefault(op, next(iter(float_ops)))
        return self._original_values(op, tensor, distance.original)

    def _plain_distance(self, op: Op, tensor: Tensor, place: _ConstantKey) -> _Distance:
        """Measures a constant part by part, which takes little memory, and allows for nothing but its own rounding."""
        size = self._rotation_sizes.get(op)
        key = storage_key(self._model, op.subgraph, tensor), storage_key(self._float_model, *place), size
        if key not in self._plain_distances:
            remaining, worst = self._original_values(op, tensor, place).ravel(), 0.0
            for part in read_in_parts(self._model, op.subgraph, tensor):
                original, remaining = remaining[: part.values.size], remaining[part.values.size :]
                steps = _steps(original.reshape(part.values.shape), part.values, part.step)[1]
                worst = max(worst, float(steps.max(initial=0)))
            self._plain_distances[key] = worst
        return _Distance(self._plain_distances[key], 0, 0, place)

    def _original_values(self, op: Op, tensor: Tensor, place: _ConstantKey) -> np.ndarray:
        """Returns the float model's values at `place`, shaped like `tensor`, and rotated if the op's weights are."""
        values, size = self._values(place).reshape([size or 0 for size in tensor.shape]), self._rotation_sizes.get(op)
        return rotated(values, size) if size and values.ndim > 1 and np.size(values, -1) % size == 0 else values

    def _own_original(
        self, op: Op, tensor: Tensor, constant: Constant, likely: _ConstantKey | None, measured: list[_Distance]
    ) -> _Distance:
        """Returns a wrong constant's distance from its own original, although another op's constant may be nearer.

        `measured` starts with the constants of the op's own layer, or else with the `likely` one. The order of the ops
        is the weakest evidence, so there a close resemblance wins.
        """
        candidates = self._by_size[constant.values.size]
        if op in self._with_same_weights and likely is not None and likely in candidates:
            return self._measure(op, tensor, constant, likely)
        nearest = min(measured, key=lambda distance: distance.steps)
        values = self._original_values(op, tensor, nearest.original)
        resembles = largest_error(values, constant.values) < _RESEMBLANCE * largest(finite_magnitude(values))
        return nearest if resembles and op.layer not in candidates[measured[0].original] else measured[0]

    def _measure(self, op: Op, tensor: Tensor, constant: Constant, place: _ConstantKey) -> _Distance:
        """Returns the distance between a constant and the float model's constant at `place`.

        A quantizer may clip values outside the tensor's range. Those are counted and allowed, if the scale is shown to
        be right: by other values that have it, or because the op leaves no choice of scale.
        """
        other, shape = self._read(self._float_model, *place), constant.values.shape
        original = self._original_values(op, tensor, place)
        # If the other model is quantized too, the constants may differ by the rounding of both.
        step = (
            constant.step + np.broadcast_to(other.step, other.values.shape).reshape(shape)
            if other.step.any()
            else constant.step
        )
        has_forced_scale = self._has_forced_scale(op, tensor)
        if has_forced_scale and tensor.is_quantized and op.code.name in ("CONCATENATION", "MAXIMUM", "MINIMUM"):
            # The constant may have been rounded twice: to its own scale, and then to the one that the op shares.
            step = step + largest(finite_magnitude(original)) / quantized_range(tensor.dtype)[1]
        gap, steps = _steps(original, constant.values, step)
        clipped = np.asarray((steps > CONSTANT_LSB) & (np.sign(gap) * constant.end > 0))
        if clipped.any() and tensor == integer_bias(self._model, op):  # It shifts every value of its channel.
            clipped &= np.abs(gap) <= harmless_bias_error(self._model, op)
        elif clipped.any() and not has_forced_scale:
            # Too small a scale looks like clipping, so other nonzero values with that scale must confirm it.
            scales = np.broadcast_to(constant.step, shape)
            clipped &= np.isin(scales, np.unique(scales[~clipped & (constant.values != 0)]))
        steps[clipped] = 0
        at = int(steps.argmax())
        return _Distance(float(steps.flat[at]), at, int(np.count_nonzero(clipped)), place)

    def _unrounded_failure(self, op: Op, tensor: Tensor) -> AuditFailure | None:
        """Returns a failure if no float32 constant of the float model is within the float tolerance of this one."""
        # Converters differ in whether they keep an infinity.
        values = np.nan_to_num(self._read(self._model, op.subgraph, tensor).values.ravel())
        candidates = self._by_size[values.size]
        if not candidates or not values.any() or any(other.dtype != "float32" for _, other in candidates):
            return None
        errors, size = {}, largest(np.abs(values))
        for place in sorted(
            candidates, key=lambda place: op.layer not in candidates[place]
        ):  # The op's own layer first.
            errors[place] = largest_error(np.nan_to_num(self._values(place).ravel()), values) / size
            if errors[place] <= RELATIVE_TOLERANCE:
                return None
        counterpart = self._with_same_weights.get(op)
        own = (place for place in errors if counterpart in self._readers[place])
        error = min(map(errors.__getitem__, own), default=min(errors.values()))
        fact = Fact("wrong_float_constant", tensor=tensor.short_name, index=tensor.index, error=error)
        return AuditFailure("constant", op, fact, error, tensor=tensor)

    def _has_forced_scale(self, op: Op, tensor: Tensor) -> bool:
        """Returns whether a tensor has no scale of its own: it is a half float, or shares a scale within its op."""
        others = [other for other in self._model.tensors_of(op, op.inputs + op.outputs) if other.index != tensor.index]
        return tensor.dtype in HALF_TYPES or any(other.scales == tensor.scales for other in others if other.scales)

    def _failure(self, op: Op, tensor: Tensor, constant: Constant, distance: _Distance) -> AuditFailure:
        original, shape = self._original_values(op, tensor, distance.original), constant.values.shape
        right, stored = float(original.flat[distance.at]), float(constant.values.flat[distance.at])
        fact = Fact(
            "wrong_constant",
            tensor=tensor.short_name,
            index=tensor.index,
            dtype=tensor.dtype,
            steps=distance.steps,
            at=[int(index) for index in np.unravel_index(distance.at, shape)] if shape else [],
            stored=stored,
            right=right,
        )
        error = abs(stored - right) / max(float(np.abs(original).max()), abs(stored))
        if tensor == integer_bias(self._model, op):
            fact = bias_bug(self._model, op) or fact
        return AuditFailure("constant", op, fact, error, tensor=tensor)


def _steps(original: np.ndarray, values: np.ndarray, step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns how far each value is below its original, and the size of that gap in LSBs."""
    with np.errstate(all="ignore"):
        gap = np.where(original == values, 0, original - values)
        steps = np.asarray(np.abs(gap) / (step + CONSTANT_ROUND_OFF / CONSTANT_LSB * np.abs(values)))
    steps[gap == 0] = 0
    steps[np.isnan(steps)] = np.inf
    return gap, steps


def _computing_ops(model: Flatbuffer, rotations: set[Op]) -> list[Op]:
    """Returns the ops of a model, without those that a quantizer inserts, or that `in_float` puts in their place."""

    def converts(op: Op) -> bool:
        if op.code.name == "CAST":
            return all(tensor.dtype == "float32" for tensor in model.tensors_of(op, op.inputs + op.outputs))
        return op.code.name in ("QUANTIZE", "DEQUANTIZE", "DENSIFY")

    return [op for op in model.all_ops() if not converts(op) and op not in rotations]


def _count_weighted_ops(model: Flatbuffer, ops: list[Op]) -> Counter[str]:
    """Counts the ops that read a float or quantized constant, by op type."""
    weights = [
        {
            *rounded_constants(model, graph),
            *(tensor.index for tensor in model.constants(graph).values() if is_inexact(tensor.dtype)),
        }
        for graph in range(model.subgraph_count)
    ]
    names = (op.code.name for op in ops if not weights[op.subgraph].isdisjoint(op.inputs))
    return Counter("GATHER" if name == "EMBEDDING_LOOKUP" else name for name in names)  # Quantizing may rewrite it.
