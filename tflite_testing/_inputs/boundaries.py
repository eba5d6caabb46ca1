"""Finds the values of an input at which a model changes its behaviour, such as the 45 in `relu(celsius - 45)`.

If a conversion has moved such a boundary, the model and its source differ right beside it. Boundaries also show the
scale of real inputs, which may be far from the default range.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from tflite_testing._core.runner import MAX_THRESHOLD_SIZE
from tflite_testing._core.tensors import is_integer
from tflite_testing._tflite.dataflow import COMPARISONS, PASSING_OPS, Dataflow, Place, Read
from tflite_testing._tflite.flatbuffer import listed
from tflite_testing._tflite.macs import op_options

_THRESHOLD_OPS = (*COMPARISONS, "MAXIMUM", "MINIMUM")
_MAX_BOUNDARIES = 16
_INEXACT = 1 + 1e-9  # A scale that no boundary is exact with.


def boundaries_of(flow: Dataflow, place: Place, limit: float) -> tuple[float, ...]:
    """Returns the boundaries of the input at `place` that are under `limit` in magnitude, or some of them if many."""
    with np.errstate(all="ignore"):
        found = _joined(values for values, _ in _all_boundaries(flow, place))
    return _some(found[np.abs(found) < limit])


def exact_values_of(flow: Dataflow, place: Place, limit: float) -> tuple[float, ...]:
    """Returns the whole numbers under `limit` with which an input is compared, without being scaled first."""
    with np.errstate(all="ignore"):
        found = _joined(values for values, is_exact in _all_boundaries(flow, place) if is_exact)
    return _some(found[(np.abs(found) < limit) & (found == np.rint(found))] + 0.0)


def thresholds_of(flow: Dataflow) -> tuple[float, ...]:
    """Returns the constants that a model compares with, clamps to or adds before a ReLU. Those of integers are ints."""
    found: list[float] = []
    for op in (op for op in flow.model.all_ops() if op.outputs):
        name, bounds = op.code.name, flow.clamp_of(op) or ()
        found += [float(bound) for bound in bounds]
        if name == "BUCKETIZE":
            found += listed(op_options(flow.model, op).boundaries)
        is_offset = name in ("ADD", "SUB") and bool(bounds)
        for position in (0, 1) if is_offset or name in _THRESHOLD_OPS else ():
            constant = _other_constant(flow, Read(op, position))
            if constant is not None and (constant.size == 1 or not is_offset):
                operand = flow.operand(op, position)
                is_whole = is_integer(operand.dtype) and not operand.is_quantized
                found += [int(value) if is_whole else value for value in constant.tolist()]
    return tuple(dict.fromkeys(found))


def _joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate([np.empty(0), *map(np.ravel, parts)]))


def _some(values: np.ndarray) -> tuple[float, ...]:
    return tuple(values[np.linspace(0, len(values) - 1, min(len(values), _MAX_BOUNDARIES)).astype(int)].tolist())


def _all_boundaries(flow: Dataflow, start: Place) -> Iterator[tuple[np.ndarray, bool]]:
    """Yields boundaries, by following the tensors that are the input times a constant `scale` plus an `offset`.

    Each comes with whether it is that of a comparison, and is free of round-off.
    """
    pending, seen = [(start, np.ones(1), np.zeros(1))], {start}
    while pending:
        place, scale, offset = pending.pop()
        is_exact = bool(np.all(np.abs(scale) == 1) and np.all(offset == np.rint(offset)))
        for read in flow.reads(place):
            op, name, constant = read.op, read.op.code.name, _other_constant(flow, read)
            if constant is not None and len({1, constant.size, scale.size, offset.size}) > 2:
                continue  # They apply to different axes.
            if constant is not None and name in _THRESHOLD_OPS:
                yield (constant - offset) / scale, is_exact and name in COMPARISONS
            elif name in COMPARISONS and is_exact:  # With another computed value, which it ties with at any number.
                yield np.ones(1), True
            if name == "BUCKETIZE" and scale.size == offset.size == 1:
                yield (np.asarray(op_options(flow.model, op).boundaries) - offset) / scale, is_exact
            if affine := _affine_result(read, constant, scale, offset):
                yield from (((bound - affine[1]) / affine[0], False) for bound in flow.clamp_of(op) or ())
                results = sorted({(op.subgraph, index) for index in op.outputs} - seen)
                seen.update(results)
                pending += [(result, *affine) for result in results]


def _other_constant(flow: Dataflow, read: Read) -> np.ndarray | None:
    """Returns the other operand of a binary op as a flat array, if that is a small real constant."""
    if len(read.op.inputs) != 2 or not 0 < flow.operand(read.op, 1 - read.position).stored_size <= MAX_THRESHOLD_SIZE:
        return None
    values = flow.constant(read.op, 1 - read.position)
    return values.ravel().astype(float) if values is not None and values.dtype.kind in "fiu" else None


def _affine_result(
    read: Read, constant: np.ndarray | None, scale: np.ndarray, offset: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the scale and offset of an op's result, given its operand's, or None if it is not affine in that."""
    name = read.op.code.name
    if read.position in PASSING_OPS.get(name, ()) or name in ("ABS", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"):
        return scale, offset
    if name == "NEG":
        return -scale, -offset
    if constant is None:  # A computed divisor is often a correction near 1, so the boundaries after it show the scale.
        return (scale * _INEXACT, offset) if (name, read.position) == ("DIV", 0) else None
    if name in ("ADD", "SUB"):
        sign = -1 if (name, read.position) == ("SUB", 1) else 1
        return sign * scale, sign * offset + (-constant if (name, read.position) == ("SUB", 0) else constant)
    if name == "MUL" or (name, read.position) == ("DIV", 0):
        factor = constant if name == "MUL" else 1 / constant
        return scale * factor, offset * factor
    return None
