"""Collects what the reports show of an output: each sample's error, and the worst sample's values and histogram."""

import array
import heapq
import math

import numpy as np

from tflite_testing._compare.rules import excess
from tflite_testing._compare.values import absolute_error
from tflite_testing._core.calls import Call
from tflite_testing._core.results import Bin, SampleError, Value

_WORST_VALUES = 8
_MAX_TEXT_LENGTH = 60
_PLOTTED_SAMPLES, _WORST_SAMPLES = 100, 6


def _format_value(value: object) -> str:
    text = repr(value.decode(errors="backslashreplace")) if isinstance(value, bytes) else str(value)
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}..."


def worst_values(
    expected: np.ndarray, actual: np.ndarray, tolerance: np.ndarray | None, places: np.ndarray | None = None
) -> tuple[Value, ...]:
    """Returns the few elements that are furthest past their tolerance, worst first.

    Without a `tolerance`, the elements are ranked by absolute error. Those in the boolean array `places` come first.
    """
    error = absolute_error(expected, actual).ravel()
    rank = error if tolerance is None else excess(error, tolerance.ravel())
    rank = rank if places is None else np.where(places.ravel(), rank, -1)
    count = min(_WORST_VALUES, error.size)
    candidates = np.sort(np.argpartition(-rank, count - 1)[:count])
    return tuple(
        Value(
            index=tuple(int(i) for i in np.unravel_index(at, expected.shape)) if expected.shape else (),
            expected=_format_value(expected.flat[at]),
            actual=_format_value(actual.flat[at]),
            error=float(error[at]),
            tolerance=None if tolerance is None else float(tolerance.flat[at]),
        )
        for at in candidates[np.argsort(-rank[candidates], kind="stable")]
    )


def histogram(expected: np.ndarray, actual: np.ndarray) -> tuple[Bin, ...]:
    """Returns a histogram of the finite absolute errors: a bin for 0, and one for each power of ten they span."""
    error = absolute_error(expected, actual)
    bins = [Bin(0.0, 0.0, int(np.count_nonzero(error == 0)))]
    exponents = np.ceil(np.log10(error[(error > 0) & np.isfinite(error)])).astype(int).clip(-300, 300)
    if exponents.size:
        lowest = int(exponents.min())
        for offset, count in enumerate(np.bincount(exponents - lowest).tolist()):
            bins.append(Bin(10.0 ** (lowest + offset - 1), 10.0 ** (lowest + offset), count))
    return tuple(bins)


class SampleErrors:
    """The RMS error of each normal sample, relative to the RMS of the reference over all of them."""

    def __init__(self) -> None:
        self._indices, self._noise_powers, self._total_signal_power = array.array("q"), array.array("d"), 0.0
        self._kinds: list[str] = []

    def add(self, call: Call, signal_power: float, noise_power: float, values: int) -> None:
        self._indices.append(call.sample)
        self._kinds.append(call.kind)
        self._noise_powers.append(noise_power / values)
        self._total_signal_power += signal_power / values

    def in_order(self) -> tuple[SampleError, ...]:
        """Returns the errors in sample order, for a plot. Of many samples, it keeps the worst of each stretch."""
        if not any(self._noise_powers):
            return ()
        stretches = np.array_split(np.arange(len(self._noise_powers)), min(len(self._noise_powers), _PLOTTED_SAMPLES))
        return tuple(self._error_at(max(stretch.tolist(), key=self._noise_powers.__getitem__)) for stretch in stretches)

    def worst(self, first: Call, noise_power: float) -> tuple[SampleError, ...]:
        """Returns the error of `first`, which the output's rule finds worst, and then the few largest other errors.

        `noise_power` is the mean squared error of `first`, which need not be a normal sample.
        """
        if not noise_power or not self._noise_powers:
            return ()
        positions = heapq.nlargest(_WORST_SAMPLES, range(len(self._noise_powers)), key=self._noise_powers.__getitem__)
        errors = (self._error_at(position) for position in positions if self._noise_powers[position])
        others = [error for error in errors if (error.kind, error.index) != (first.kind, first.sample)]
        return (self._error(first.kind, first.sample, noise_power), *others[: _WORST_SAMPLES - 1])

    def _error_at(self, position: int) -> SampleError:
        return self._error(self._kinds[position], self._indices[position], self._noise_powers[position])

    def _error(self, kind: str, index: int, noise_power: float) -> SampleError:
        mean_signal_power = self._total_signal_power / len(self._noise_powers)
        return SampleError(index, math.sqrt(noise_power / (mean_signal_power or 1)), kind)
