"""The values that a search may give a numeric input, and how far given ones are from the usual ones."""

import math

import numpy as np

from tflite_testing._core.tensors import dequantize, is_integer, numpy_dtype, quantize
from tflite_testing._inputs.learning import InputUse
from tflite_testing._inputs.ranges import InputRange

MIN_FACTOR, MAX_FACTOR = 1e-3, 30.0  # Floats are scaled by factors in this range.
HUGE_FACTOR = 1e5  # Only a threshold is a reason to scale them this far.
BOUNDARY_FACTORS = (1.5, 4.0)  # Whole inputs are scaled up to these multiples of their largest boundary.
_USUAL_FACTORS = (0.25, 1.001)  # A sample with magnitudes outside these factors is extreme.
_MAX_INTEGER = 1 << 20
_MAX_EXACT = 1 << 53  # Integers are changed as floats, which hold no larger ones exactly.


class Domain:
    """One input that a search may change. It is `limited` if its values must stay in a range, as ids must."""

    def __init__(self, given: InputRange, use: InputUse, limits: tuple[float, float] | None) -> None:
        self.given, self.use, self.is_float = given, use, not is_integer(given.spec.dtype) and not given.pattern
        low, high = given.by_feature or (given.low, given.high)
        self.limits = limits
        if given.bounded or given.grid or (use.is_closed and not self.is_float):
            self.limits = given.low, given.high
        # Values are scaled about 0, unless that is outside their range.
        self.centre = np.where((low <= 0) & (high >= 0), 0, np.add(low, high) / 2)
        self.radius = np.maximum(np.maximum(high - self.centre, self.centre - low), 1e-30)
        self.boundary_factor = max(map(abs, use.boundaries), default=0) / float(np.max(self.radius))
        self.largest_factor = max(MAX_FACTOR, max(BOUNDARY_FACTORS) * self.boundary_factor)

    @staticmethod
    def exists(given: InputRange, use: InputUse) -> bool:
        """Returns whether an input has a wide choice of values, unlike a mask, a size or one with listed values."""
        if given.values is not None or (is_integer(given.spec.dtype) and max(-given.low, given.high) > _MAX_EXACT):
            return False
        if is_integer(given.spec.dtype):
            return not use.is_closed or given.bounded or given.pattern == "whole"
        return given.spec.dtype in ("float32", "float64") and given.pattern != "mask"

    def allows(self, value: float) -> bool:
        low, high = self.limits or (-math.inf, math.inf)
        return low <= value <= high

    def scaled(self, values: np.ndarray, factor: float) -> np.ndarray:
        return self.centre + (values - self.centre) * factor

    def magnitude(self, values: np.ndarray) -> float:
        """Returns how many times larger the values are than the largest usual ones."""
        return float(np.max(np.abs(values - self.centre) / self.radius, initial=0))

    def is_huge(self, values: np.ndarray) -> bool:
        return self.is_float and self.magnitude(values) > 1.01 * self.largest_factor

    def is_extreme(self, values: np.ndarray) -> bool:
        """Returns whether the values are much larger or smaller than those of the random samples."""
        if self.is_float:
            return bool(values.size) and not _USUAL_FACTORS[0] <= self.magnitude(values) <= _USUAL_FACTORS[1]
        return bool(np.any((values < self.given.low) | (values > self.given.high)))

    def stored(self, values: np.ndarray, may_be_huge: bool = False) -> np.ndarray:
        """Returns any real values in the input's type, brought within its limits and rounded to its scale."""
        dtype = numpy_dtype(self.given.spec.dtype)
        return np.asarray(self._floats(values, may_be_huge) if self.is_float else self._integers(values), dtype)

    def _floats(self, values: np.ndarray, may_be_huge: bool) -> np.ndarray:
        if (excess := self.magnitude(values) / max(self.largest_factor, HUGE_FACTOR * may_be_huge)) > 1:
            values = self.scaled(values, 1 / excess)
        if self.limits:  # Reflected and not clipped, which would make values equal.
            low, high = self.limits
            width = high - low
            values = high - np.abs((values - low) % (2 * width) - width) if width else values * 0 + low
        grid = self.given.grid
        if grid and grid.quantization:
            values = dequantize(quantize(np.asarray(values), grid), grid.quantization)
        return values

    def _integers(self, values: np.ndarray) -> np.ndarray:
        if self.limits:
            return np.clip(np.rint(values), *self.given.by_feature or self.limits)
        largest = max([_MAX_INTEGER, *(2 * abs(number) + 1 for number in (*self.use.numbers, *self.use.boundaries))])
        limits = np.iinfo(self.given.spec.dtype if is_integer(self.given.spec.dtype) else "int32")
        return np.rint(np.clip(values, max(limits.min, -largest), min(limits.max, largest)))
