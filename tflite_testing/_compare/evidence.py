"""What a person needs to see of an output: the error of each sample, and the worst one's values and histogram."""

import array
import heapq
import math

import numpy as np

from tflite_testing._compare.rules import excess
from tflite_testing._compare.values import absolute_error
from tflite_testing._core.results import Bin, SampleError, Value

_WORST_VALUES = 8
_LONGEST_TEXT = 60
_PLOTTED_SAMPLES, _WORST_SAMPLES = 100, 6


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


class SampleErrors:
    """The error of each sample, in 16 bytes."""

    def __init__(self) -> None:
        self._indices, self._noises, self._signals = array.array("q"), array.array("d"), 0.0

    def add(self, index: int, signal_power: float, noise_power: float, values: int) -> None:
        self._indices.append(index)
        self._noises.append(noise_power / values)
        self._signals += signal_power / values

    def in_order(self) -> tuple[SampleError, ...]:
        if not any(self._noises):
            return ()
        stretches = np.array_split(np.arange(len(self._noises)), min(len(self._noises), _PLOTTED_SAMPLES))
        return tuple(self._error(max(stretch.tolist(), key=self._noises.__getitem__)) for stretch in stretches)

    def worst(self) -> tuple[SampleError, ...]:
        places = heapq.nlargest(_WORST_SAMPLES, range(len(self._noises)), key=self._noises.__getitem__)
        return tuple(self._error(place) for place in places if self._noises[place])

    def _error(self, place: int) -> SampleError:
        usual = self._signals / len(self._noises)
        return SampleError(self._indices[place], math.sqrt(self._noises[place] / (usual or 1)))
