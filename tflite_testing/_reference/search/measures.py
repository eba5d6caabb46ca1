"""Computes how far a call is from the goals of one op. A goal is reached only by values that influence an output.

Each function takes the call's trace last, and returns a distance for each goal, which is 0 if it is reached. Where a
result's elements mean different things, as a table's columns do, they are split into `lanes` with goals of their own.
"""

import numpy as np

from tflite_testing._reference.search.influence import CLEARANCE, CallTrace, Distance
from tflite_testing._tflite.flatbuffer import Op

Band = tuple[float, float]  # A range of values, relative to a threshold.

# A threshold that has moved a little shows only near it, but not so near that round-off could explain the result.
NEAR: tuple[Band, ...] = tuple(band for end in (1 / 8, 1 / 200) for band in ((-end, -1e-3), (1e-3, end)))
# A wrong limit or slope shows only well past the point where it starts.
FAR: tuple[Band, ...] = ((-np.inf, -1 / 4), (1 / 4, np.inf))
# A ramp between two clamps, as in a piecewise linear curve, shows only beside them.
BESIDE: tuple[Band, ...] = ((-1 / 2, -1e-2), (1e-2, 1 / 2))
# A count that is off by one, or > in place of >=, shows only at these differences.
STEPS = (-1, 0, 1)


def results(op: Op, lanes: int, trace: CallTrace) -> np.ndarray:
    """Returns how far a comparison is from giving false, and from giving true."""
    is_other = trace.read(op.outputs[0]).ravel() != np.array([[False], [True]])
    return _least(np.where(is_other, trace.to_flip(op).ravel(), 0), op, lanes, trace)


def unanimous(op: Op, trace: CallTrace) -> np.ndarray:
    """Returns how far a comparison is from giving only false, and only true, which a count of its results needs."""
    is_other = trace.read(op.outputs[0]).ravel() != np.array([[False], [True]])
    return np.where(is_other, trace.to_flip(op).ravel(), 0).sum(1) + np.min(
        trace.distance(op.outputs[0]), initial=np.inf
    )


def sides(op: Op, lanes: int, trace: CallTrace) -> np.ndarray:
    """Returns how far the first operand of a minimum or maximum is from being the smaller one, and the larger one."""
    margins = trace.margin(op).ravel() * np.array([[1], [-1]])
    return _least(np.where(margins < 0, 0, margins + CLEARANCE), op, lanes, trace)


def bands(op: Op, wanted: tuple[Band, ...], lanes: int, trace: CallTrace) -> np.ndarray:
    """Returns how far the relative difference of an op's two operands is from each of the `wanted` bands."""
    relative, (low, high) = trace.margin(op), np.transpose(wanted)[..., None]
    if not trace.flow.is_constant(op, 0) and not trace.flow.is_constant(op, 1):
        relative = relative / np.maximum(*(np.abs(trace.read(index)) for index in op.inputs))
    outside = np.fmax(low - relative.ravel(), relative.ravel() - high)
    return _least(np.where(outside <= 0, 0, outside + CLEARANCE), op, lanes, trace)


def steps(op: Op, lanes: int, trace: CallTrace) -> np.ndarray:
    """Returns how far the difference of a comparison's operands is from each of the STEPS, where both are whole."""
    first, second = (trace.read(index).astype(float) for index in op.inputs)
    if not (are_whole := (first == np.rint(first)) & (second == np.rint(second))).any():
        return np.full(len(STEPS) * lanes, np.inf)
    difference = np.where(are_whole, first - second, np.inf).ravel()
    return _least(np.abs(difference - np.array(STEPS)[:, None]), op, lanes, trace)


def ends(op: Op, bounds: list[float], slack: float, trace: CallTrace) -> np.ndarray:
    """Returns how far an activation's values are from its lower bound, and from the upper one if it has one."""
    values, hidden = trace.read(op.outputs[0]), trace.distance(op.outputs[0])
    if not np.ndim(hidden):  # Most values are in large tensors that no gate reads, so spare those the arithmetic.
        values = np.array([values.min(initial=np.inf), values.max(initial=-np.inf)])
    distances = np.array([values.ravel() - bounds[0], *(bound - values.ravel() for bound in bounds[1:])], float)
    return _least(np.maximum(distances - slack, 0), op, 1, trace)


def choices(op: Op, axis: int, count: int, trace: CallTrace) -> np.ndarray:
    """Returns how far an argmax or a top-k is from choosing each of its `count` alternatives."""
    scores = np.moveaxis(trace.read(op.inputs[0]).astype(float), axis, -1).reshape(-1, count)
    if not scores.size:
        return np.full(count, np.inf)
    scores = -scores if op.code.name == "ARG_MIN" else scores
    behind = np.maximum(scores.max(axis=1, keepdims=True) - scores, 0) + CLEARANCE
    np.put_along_axis(behind, trace.read(op.outputs[-1]).reshape(len(scores), -1), 0, 1)
    return (behind + _by_row(trace.distance(op.outputs[-1]), len(scores))[:, None]).min(axis=0)


def given_rows(op: Op, position: int, rows: list[int], trace: CallTrace) -> np.ndarray:
    """Returns how far a lookup, whose indices are its operand at `position`, is from reading each of the `rows`."""
    indices = trace.read(op.inputs[position]).ravel().astype(float)
    hidden = _by_row(trace.distance(op.outputs[0]), indices.size)
    return np.array([(np.abs(indices - row) / max(row, 1) + hidden).min(initial=np.inf) for row in rows])


def rows_read(op: Op, position: int, trace: CallTrace) -> np.ndarray:
    """Returns the numbers of the rows that a lookup has read, instead of distances."""
    indices = trace.read(op.inputs[position]).ravel()
    return np.unique(indices[_by_row(trace.distance(op.outputs[0]), indices.size) <= 0])


def active_channels(op: Op, channels: int, trace: CallTrace) -> np.ndarray:
    """Returns the numbers of the channels in which a ReLU has passed a value on, instead of distances."""
    values, hidden = trace.read(op.outputs[0]), trace.distance(op.outputs[0])
    values = values * (hidden <= 0) if np.any(hidden) else values
    return np.flatnonzero(values.reshape(-1, channels).max(axis=0, initial=0) > 0)


def _least(distances: np.ndarray, op: Op, lanes: int, trace: CallTrace) -> np.ndarray:
    """Returns for each row and lane the least distance of any element, including its distance from an output."""
    total = distances + np.ravel(trace.distance(op.outputs[0]))
    return np.fmin.reduce(total.reshape(len(total), -1, lanes), 1, initial=np.inf).ravel()


def _by_row(distance: Distance, rows: int) -> np.ndarray:
    """Returns the least distance in each of a tensor's first `rows` equal parts."""
    if np.ndim(distance) and np.size(distance):
        return np.reshape(distance, (rows, -1)).min(axis=1)
    return np.full(rows, np.min(distance, initial=np.inf))
