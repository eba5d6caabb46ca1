"""Compares a model's lookup tables with the reference's weights, to find the few rows that are worth a sample.

A table may have far more rows than a test has ids. A row that equals the reference's needs no sample, and one that does
not gets its own. Only the outputs for that sample decide whether the model is wrong.
"""

from collections.abc import Iterable

import numpy as np

from tflite_testing._core.runner import Runner
from tflite_testing._inputs.learning import is_table_slice
from tflite_testing._reference.search.goals import table_rows
from tflite_testing._tflite.dataflow import LOOKUP_OPS, Dataflow
from tflite_testing._tflite.flatbuffer import Op

_MAX_SUSPECTS = 8
_PROBED_ROWS = 32
_SAME_TABLE_ERROR = 0.2  # Two tables are the same one if most rows differ by less than this fraction, as int4 does.
_OUTLIER_FACTOR = 8  # A row is a suspect if its error is this many times the median, which is that of any rounding.
_ROUND_OFF = 1e-5

Suspects = dict[Op, list[int]]
"""For each lookup whose table the reference also has: the rows that differ most, if any do."""


def suspect_rows(runner: Runner, flow: Dataflow) -> Suspects:
    """Compares each table that the model looks up rows in with the reference's. A row that the model lacks differs."""
    suspects: Suspects = {}
    for op in flow.model.all_ops():
        table = _table(flow, op)
        if table is None or table.dtype.kind not in "fiu" or not table.size:
            continue
        if original := _original(table, runner.weights_with_rows(len(table), table.shape[1:])):
            weights, factor = original
            errors = np.nan_to_num(_row_errors(table, weights[: len(table)], factor), nan=np.inf)
            limit = max(_OUTLIER_FACTOR * np.median(errors), _ROUND_OFF * np.median(_row_errors(table[:_PROBED_ROWS])))
            rows = [row for row in np.argsort(-errors)[: _MAX_SUSPECTS + 1].tolist() if errors[row] > limit]
            suspects[op] = rows + ([len(weights) - 1] if len(weights) > len(table) else [])
    return suspects


def suspect_numbers(flow: Dataflow, suspects: Suspects) -> list[float]:
    """Returns the suspect rows that are a single float, which may be a threshold, as in a decision tree."""
    tables = ((_table(flow, op), rows) for op, rows in suspects.items() if rows)
    lists = ((table, rows) for table, rows in tables if table is not None and table.size == len(table))
    return [table[row].item() for table, rows in lists for row in rows if row < len(table) and table.dtype.kind == "f"]


def _table(flow: Dataflow, op: Op) -> np.ndarray | None:
    """Returns the constant from which an op looks up or slices rows, without the leading axes of size 1."""
    if table_rows(flow, op):
        return flow.constant(op, LOOKUP_OPS[op.code.name][0])
    if not is_table_slice(flow, op) or (values := flow.constant(op, 0)) is None:
        return None
    axis = flow.result(op).shape.index(None)
    is_by_row = values.ndim == len(flow.result(op).shape) and set(values.shape[:axis]) <= {1}
    return values.reshape(values.shape[axis:]) if is_by_row else None


def is_complete(rows: list[int]) -> bool:
    """Returns whether these suspects are all the rows of their table that differ."""
    return len(rows) <= _MAX_SUSPECTS


def _original(table: np.ndarray, candidates: Iterable[np.ndarray]) -> tuple[np.ndarray, float] | None:
    """Returns the candidate that the table was made from, with any factor that the converter folded into it."""
    rows = np.linspace(0, len(table) - 1, min(len(table), _PROBED_ROWS)).astype(int)
    best, least = None, _SAME_TABLE_ERROR
    for weights in (weights for weights in candidates if weights.dtype.kind not in "OSU"):
        ours, theirs = (side[rows].reshape(len(rows), -1).astype(np.float64) for side in (table, weights))
        with np.errstate(all="ignore"):
            factors = (ours * theirs).sum(axis=1) / np.square(theirs).sum(axis=1)
            factor = float(np.median(factors[np.isfinite(factors)])) if np.isfinite(factors).any() else 1.0
            error = np.median(_row_errors(ours, theirs, factor)) / np.median(_row_errors(ours))
        if error < least:
            best, least = (weights, factor), error
    return best


def _row_errors(table: np.ndarray, other: np.ndarray | None = None, factor: float = 1.0) -> np.ndarray:
    """Returns the largest difference in each row between the table and `other` times `factor`, or else zeros."""
    with np.errstate(all="ignore"):
        difference = table.astype(np.float32) if other is None else table - other * np.float32(factor)
        return np.abs(difference).reshape(len(table), -1).max(axis=1)
