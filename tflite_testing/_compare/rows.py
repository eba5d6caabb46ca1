"""Matches the rows of a quantized top-k with the reference's, before the outputs are compared.

Rounding makes rows with close scores change places, and pushes a few off the end. A row spans all outputs of the same
op, such as a box, its score and its class, so these are matched together and must move together.

Matching must not hide a bug. The model's scores must be sorted like the reference's, and over all samples most rows
must be found, and most pairs of rows must be in order. If not, the outputs are compared by position.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from tflite_testing._compare.thresholds import NOISE_ALLOWANCE, QUANTIZED_DISAGREEMENT, SAME_ROW_DISTANCE
from tflite_testing._compare.values import structure_difference
from tflite_testing._core.calls import Call
from tflite_testing._core.tensors import Tensors
from tflite_testing._tflite.numerics import Ranking

_MAX_ROWS = 2048  # Matching takes time and memory in the square of the number of rows.
_MAX_ROUNDS = 8
_MIN_SORTED_ROWS = 8  # With fewer rows, any column may descend by chance.
_TIE_BREAK = 1e-9  # Of equal rows, such as padding, those at the nearest positions are matched.


@dataclass(frozen=True)
class _Match:
    """For each row of the reference, the position of the model's row, and whether the model has `dropped` the row."""

    positions: np.ndarray
    dropped: np.ndarray


class RowMatcher:
    """Matches the rows in the outputs `names`, which come from one `ranking` op.

    Pass every call to `add`, and then to `aligned`. A dropped row stays wrong in the outputs that are `choices`, since
    their own rule allows some disagreement. `rows`, `moved` and `dropped` count the rows, without padding.
    """

    def __init__(self, ranking: Ranking, names: Collection[str], choices: Collection[str] = ()) -> None:
        self._ranking, self.names, self._choices = ranking, names, choices
        self._matches: dict[Call, list[_Match]] = {}
        self.rows = self.moved = self.dropped = 0
        self._missing = self._pairs = self._inversions = 0

    @property
    def is_rounding(self) -> bool:
        """Whether rows have moved or dropped out, and few enough of them for rounding to be the cause."""
        return (
            self.moved + self.dropped > 0
            and self._missing <= QUANTIZED_DISAGREEMENT * self.rows
            and self._inversions <= QUANTIZED_DISAGREEMENT * self._pairs
        )

    def add(self, call: Call, expected: Tensors, actual: Tensors) -> None:
        """Matches the rows of one call. Only normal samples count towards the totals, since edge cases produce ties."""
        if not (axes := self._row_axes(expected, actual)):
            return
        right, found = (
            np.concatenate([self._as_rows(side[name], axis) for name, axis in axes.items()], 2, dtype=np.float64)
            for side in (expected, actual)
        )
        if np.isfinite(right).all() and np.isfinite(found).all():
            self._matches[call] = [self._match(*pair, counts=call.ordinary) for pair in zip(right, found, strict=True)]

    def aligned(self, call: Call, expected: Tensors, actual: Tensors) -> Tensors:
        """Returns `actual` with its rows in the reference's order, and the reference's rows for those it dropped."""
        if call not in self._matches or not self.is_rounding:
            return actual
        positions = np.stack([match.positions for match in self._matches[call]])[..., None]
        dropped = np.stack([match.dropped for match in self._matches[call]])[..., None]
        aligned, first = dict(actual), self._ranking.batch_axes
        for name, axis in self._row_axes(expected, actual).items():
            rows = np.take_along_axis(self._as_rows(actual[name], axis), positions, 1)
            if name not in self._choices:
                rows = np.where(dropped, self._as_rows(expected[name], axis), rows)
            aligned[name] = np.moveaxis(rows.reshape(np.moveaxis(actual[name], axis, first).shape), first, axis)
        return aligned

    def _row_axes(self, expected: Tensors, actual: Tensors) -> dict[str, int]:
        """Returns the axis along which each output lists the rows, omitting outputs such as a count."""
        axes, first, rows, batch = {}, self._ranking.batch_axes, self._ranking.rows, None
        for name in self.names:
            if name not in expected or structure_difference(expected[name], actual[name]):
                return {}
            shape, is_real = expected[name].shape, expected[name].dtype.kind in "biuf" and expected[name].size
            fitting = (axis for axis in range(first, len(shape)) if 1 < shape[axis] == (rows or shape[axis]))
            if is_real and (axis := next(fitting, None)) is not None and batch in (None, shape[:first]):
                axes[name], rows, batch = axis, shape[axis], shape[:first]
        return axes if (rows or 0) <= _MAX_ROWS else {}

    def _as_rows(self, array: np.ndarray, axis: int) -> np.ndarray:
        """Returns an output with three axes: the batch, the rows and the columns."""
        first = self._ranking.batch_axes
        return np.moveaxis(array, axis, first).reshape(math.prod(array.shape[:first]), array.shape[axis], -1)

    def _match(self, expected: np.ndarray, actual: np.ndarray, counts: bool) -> _Match:
        """Matches two tables of rows. With `counts`, it adds the outcome to the totals."""
        order, is_row = np.arange(len(expected)), expected.any(1) | actual.any(1)
        positions, scores = _nearest_rows(expected, actual), _score_column(expected, actual)
        found = positions >= 0
        positions[~found] = np.setdiff1d(order, positions[found])
        dropped = ~found & (self._ranking.suppresses | _is_near_the_end(expected, actual, positions, found, scores))
        if counts:
            kept = found & is_row
            is_pair = order[kept, None] < order[kept]
            if scores is not None:  # Rows that tie on either side may come in any order.
                for values in (expected[kept, scores], actual[positions[kept], scores]):
                    is_pair &= values[:, None] != values
            self._pairs += int(is_pair.sum())
            self._inversions += int((is_pair & (positions[kept, None] > positions[kept])).sum())
            self.rows += int(is_row.sum())
            self.moved += int((kept & (positions != order)).sum())
            self.dropped += int(dropped.sum())
            self._missing += int((~found).sum())
        return _Match(positions, dropped)


def _nearest_rows(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Returns the position in `actual` of each row of `expected`, or -1. The closest pairs are matched first.

    If `actual` is not sorted by any column that `expected` is sorted by, no row is matched.
    """
    order, positions = np.arange(len(expected)), np.full(len(expected), -1)
    has_scores = np.count_nonzero(expected.any(1)) >= _MIN_SORTED_ROWS and _is_sorted(expected).any()
    if has_scores and _score_column(expected, actual) is None:
        return positions
    # A column that hardly varies, such as saturated scores, would otherwise count its rounding as a large distance.
    spread = np.maximum(expected.std(0), SAME_ROW_DISTANCE * np.abs(expected).max(0))
    left, right = ((side - expected.mean(0)) / np.where(spread > 0, spread, 1) for side in (expected, actual))
    distances = ((left**2).sum(1)[:, None] + (right**2).sum(1) - 2 * left @ right.T) / expected.shape[1]
    distances[distances > SAME_ROW_DISTANCE**2] = np.inf
    distances += _TIE_BREAK * np.abs(order[:, None] - order) / len(order)
    for _ in range(_MAX_ROUNDS):
        nearest = distances.argmin(1)
        mutual = (distances.argmin(0)[nearest] == order) & np.isfinite(distances[order, nearest])
        if not mutual.any():
            break
        positions[mutual] = nearest[mutual]
        distances[mutual] = distances[:, nearest[mutual]] = np.inf
    return positions


def _is_sorted(rows: np.ndarray) -> np.ndarray:
    """Returns whether each column descends. A constant column does not count."""
    return (np.diff(rows, axis=0) <= 0).all(0) & (rows[0] > rows[-1])


def _score_column(expected: np.ndarray, actual: np.ndarray) -> int | None:
    """Returns the column that holds the scores, by which both tables are sorted, or None if there is none."""
    columns = np.flatnonzero(_is_sorted(expected) & (np.diff(actual, axis=0) <= 0).all(0))
    return max(map(int, columns), key=lambda column: np.unique(expected[:, column]).size, default=None)


def _is_near_the_end(
    expected: np.ndarray, actual: np.ndarray, positions: np.ndarray, found: np.ndarray, scores: int | None
) -> np.ndarray:
    """Returns which rows rounding could push off the end: by their scores if those are known, or else by position."""
    if scores is None:
        return np.arange(len(expected)) >= int((1 - QUANTIZED_DISAGREEMENT) * len(expected))
    right, given = expected[:, scores], actual[positions, scores]
    allowed = NOISE_ALLOWANCE * np.abs(right - given)[found].max(initial=0)
    return (right - right[-1] <= allowed) & (np.abs(given - right[-1]) <= 2 * allowed)
