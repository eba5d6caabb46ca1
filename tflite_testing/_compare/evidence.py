"""What a person needs to see of an output's worst sample: its worst values, and a histogram of its errors."""

import numpy as np

from tflite_testing._base.results import Bin, Value
from tflite_testing._compare.closeness import excess
from tflite_testing._compare.values import absolute_error

_WORST_VALUES = 8
_LONGEST_TEXT = 60


def show(value: object) -> str:
    text = repr(value.decode(errors="backslashreplace")) if isinstance(value, bytes) else str(value)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."


def worst_values(
    expected: np.ndarray, actual: np.ndarray, tolerance: np.ndarray | None, places: np.ndarray | None = None
) -> tuple[Value, ...]:
    error = absolute_error(expected, actual).ravel()
    rank = error if tolerance is None else excess(error, tolerance.ravel())
    rank = rank if places is None else np.where(places.ravel(), rank, -1)
    count = min(_WORST_VALUES, error.size)
    candidates = np.sort(np.argpartition(-rank, count - 1)[:count])
    return tuple(
        Value(
            index=tuple(int(i) for i in np.unravel_index(at, expected.shape)) if expected.shape else (),
            expected=show(expected.flat[at]),
            actual=show(actual.flat[at]),
            error=float(error[at]),
            tolerance=None if tolerance is None else float(tolerance.flat[at]),
        )
        for at in candidates[np.argsort(-rank[candidates], kind="stable")]
    )


def histogram(expected: np.ndarray, actual: np.ndarray) -> tuple[Bin, ...]:
    """One bin for each power of ten that the finite errors span."""
    error = absolute_error(expected, actual)
    bins = [Bin(0.0, 0.0, int(np.count_nonzero(error == 0)))]
    exponents = np.ceil(np.log10(error[(error > 0) & np.isfinite(error)])).astype(int).clip(-300, 300)
    if exponents.size:
        lowest = int(exponents.min())
        for offset, count in enumerate(np.bincount(exponents - lowest).tolist()):
            bins.append(Bin(10.0 ** (lowest + offset - 1), 10.0 ** (lowest + offset), count))
    return tuple(bins)
