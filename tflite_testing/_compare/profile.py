"""Profiles one output of the reference over all samples: how large each element is, and whether it varies.

The profile gives the default tolerance for floats, and tells the SQNR rule which elements are signal.
"""

import array
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from tflite_testing._compare.thresholds import (
    MASK_MAGNITUDE,
    MIN_NONZERO_VALUES,
    OWN_SIZE_SLACK,
    SEARCHED_SLACK,
    SMALLEST_SHARE,
)
from tflite_testing._compare.values import (
    as_float,
    finite_magnitude,
    largest,
    largest_error,
    relative_tolerance,
    without_masks,
)
from tflite_testing._core.calls import ALL_ZERO, SEARCHED, Call
from tflite_testing._core.tensors import dtype_name, is_inexact

_MAX_SHAPES = 8
# Once an output has changed by this fraction of its magnitude, it clearly varies, and is not tracked any further.
_CLEAR_VARIATION = 0.1
# Tolerances are cached for samples of up to this many bytes, and for up to this many samples.
_MAX_CACHED_BYTES, _MAX_CACHED_SAMPLES = 4096, 256


class Variation:
    """Tracks how far each element of an output gets from the first sample of the same shape."""

    def __init__(self) -> None:
        self.clear = False
        self._first: dict[tuple[int, ...], np.ndarray] = {}
        self._largest_change: dict[tuple[int, ...], np.ndarray] = {}

    @property
    def measured(self) -> bool:
        """Whether two samples have had the same shape, so that a change could show."""
        return self.clear or bool(self._largest_change)

    @property
    def any(self) -> bool:
        """Whether any element has changed."""
        return self.clear or any(np.any(change > 0) for change in self._largest_change.values())

    def add(self, values: np.ndarray) -> None:
        """Adds one sample, in which NaN marks the values to ignore."""
        if self.clear or not values.size:
            return
        first = self._first.get(values.shape)
        if first is None:
            if len(self._first) < _MAX_SHAPES:
                self._first[values.shape] = values
            return
        with np.errstate(invalid="ignore", over="ignore"):
            change = self._largest_change[values.shape] = np.fmax(
                self._largest_change.get(values.shape, 0), np.abs(values - first)
            )
        self.clear = bool(change.max() > _CLEAR_VARIATION * np.fmax.reduce(np.abs(first), axis=None, initial=0))

    def by_shape(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns, for each shape that came twice, its first sample and each element's largest change from that."""
        return [(self._first[shape], change) for shape, change in self._largest_change.items()]


class ElementStats:
    """Running statistics of each element of an output, over the samples.

    `low`, `high` and `total` are the minimum, maximum and sum. `seen`, `zeros` and `fractions` count the values that
    are not NaN, that are zero, and that are not whole numbers. An axis whose size changes between samples is reduced to
    size 1. If the rank changes, all axes are reduced to one element.
    """

    def __init__(self) -> None:
        self.count = 0
        self.low = self.high = self.total = self.zeros = self.seen = self.fractions = np.empty(0)
        self._shape: tuple[int | None, ...] | None = None

    def add(self, values: np.ndarray) -> None:
        if not values.size:
            return
        if values.dtype.kind == "c":
            values = values.real + np.pi * values.imag  # One real number that changes when either part does.
        if not self.count:
            self._shape = values.shape
        elif self._shape is None or len(self._shape) != values.ndim:
            self._shape = None
        else:
            self._shape = tuple(
                size if size == new else None for size, new in zip(self._shape, values.shape, strict=True)
            )
        seen = ~np.isnan(values)
        self.low = self._merge(np.fmin, self.low, values)
        self.high = self._merge(np.fmax, self.high, values)
        self.total = self._merge(np.add, self.total, np.where(seen, values, 0.0).astype(np.float64))
        self.seen = self._merge(np.add, self.seen, seen.astype(np.int32))
        self.zeros = self._merge(np.add, self.zeros, (values == 0).astype(np.int32))
        self.fractions = self._merge(np.add, self.fractions, (seen & (values != np.rint(values))).astype(np.int32))
        self.count += 1

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Returns whether these statistics describe the elements of an array of that shape, and broadcast to it."""
        return (
            self._shape is not None
            and len(self._shape) == len(shape)
            and all(size in (None, other) for size, other in zip(self._shape, shape, strict=True))
        )

    def _merge(self, combine: np.ufunc, so_far: np.ndarray, new: np.ndarray) -> np.ndarray:
        new = self._fold(combine, new)
        return combine(self._fold(combine, so_far), new) if self.count else new

    def _fold(self, combine: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Reduces the axes whose size changes between samples."""
        if self._shape is None:
            return combine.reduce(values, axis=None, keepdims=True).reshape(1)
        axes = tuple(axis for axis, size in enumerate(self._shape) if size is None)
        return combine.reduce(values, axis=axes, keepdims=True) if axes else values


@dataclass(frozen=True)
class Slices:
    """The slices of an output along one axis, such as its columns.

    `relative_size` compares each slice with the largest, by magnitude or by spread, whichever gives more: a logit that
    happens to be near zero still spreads as widely as its neighbours. It is NaN for a slice that is constant, or that
    has too few nonzero values to tell.
    """

    axis: int
    relative_size: np.ndarray


class Profile:
    """What one output of the reference is like over all samples: its magnitude, and which elements vary.

    It takes two passes over the samples, first through `observe` and then through `measure`. `profile_of` does both.
    """

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.samples = 0
        self.has_values = False
        self.like_probabilities = is_inexact(dtype)  # Whether its values, or their exponentials, sum to 1.
        self._stats = ElementStats()
        self._variation = Variation()
        self.longest_last_axis = self.values = self.nans = 0
        self.varies_on_searched = False  # Whether a searched sample gives a clearly different value than a normal one.
        self._first: np.ndarray | None = None
        self._last: np.ndarray | None = None
        self._discrete_varies = False
        self._sample_scales: dict[str, array.array] = defaultdict(lambda: array.array("d"))
        self._scales: dict[str, float] = {}
        self._tolerances: dict[tuple[object, ...], np.ndarray] = {}

    def observe(self, call: Call, expected: np.ndarray) -> None:
        """Widens each element's known range by one call's reference output. Call it on all samples, then `measure`."""
        self.has_values |= expected.size > 0
        if call.kind == SEARCHED and not self.varies_on_searched:
            self.varies_on_searched = _differ_clearly(self._last, expected)
        if not call.ordinary:
            return
        self._last = expected
        self.samples += not call.again
        self.longest_last_axis = max(self.longest_last_axis, (expected.shape or (1,))[-1])
        if self.dtype != "string":
            values = without_masks(expected)
            self._stats.add(values)
            self._variation.add(values)
            self.like_probabilities = self.like_probabilities and _sums_to_one(as_float(expected), self.dtype)
            self.values += expected.size
            self.nans += int(np.count_nonzero(np.isnan(as_float(expected))))
        if not is_inexact(self.dtype) and not self._discrete_varies and expected.size:
            self._first = expected if self._first is None else self._first
            same_shape = expected.shape == self._first.shape
            self._discrete_varies = bool(np.any(expected != (self._first if same_shape else self._first.flat[0])))

    def measure(self, call: Call, expected: np.ndarray) -> None:
        """Notes the magnitude of one call's reference output. The median of those sets the tolerance."""
        if is_inexact(self.dtype) and call.kind not in (ALL_ZERO, SEARCHED):
            self._sample_scales[_scale_group(call)].append(self._sample_scale(call, expected))

    def tolerance(self, call: Call, expected: np.ndarray) -> np.ndarray:
        """Returns each element's allowed error under the default rule for floats.

        The tolerance is a fraction of the output's magnitude, so outputs of any size are treated alike, and a value
        that happens to be near zero raises no alarm. That magnitude is the median, over the samples, of each sample's
        largest value, or this sample's largest value if that is greater. Masks do not count. Each kind of edge case has
        its own median.

        One output may mix sizes, such as scores beside boxes in pixels. So that large elements hide no error in small
        ones, the tolerance on normal samples is tighter for an element that is always small, constant or a whole
        number.
        """
        if expected.nbytes > _MAX_CACHED_BYTES:
            return self._tolerance(call, expected)
        # Each sample is compared several times, and for a small model the tolerance is much of a test's cost.
        if (key := (call.kind, expected.shape, expected.tobytes())) not in self._tolerances:
            if len(self._tolerances) >= _MAX_CACHED_SAMPLES:
                self._tolerances = {}
            self._tolerances[key] = self._tolerance(call, expected)
        return self._tolerances[key]

    def _tolerance(self, call: Call, expected: np.ndarray) -> np.ndarray:
        magnitude = finite_magnitude(expected)
        scale = max(self._scale(_scale_group(call)), self._sample_scale(call, expected))
        if call.kind == SEARCHED and self._stats.fits(magnitude.shape):
            # A small element gets no slack beyond the usual tolerance of the largest one.
            own = np.maximum(self._own_scale(self._scale("ordinary")) * self.growth(expected), scale / SEARCHED_SLACK)
            return SEARCHED_SLACK * relative_tolerance(self.dtype) * np.maximum(magnitude, np.minimum(own, scale))
        if not call.ordinary or not self._stats.fits(magnitude.shape):
            slack = SEARCHED_SLACK if call.kind == SEARCHED else 1
            return slack * relative_tolerance(self.dtype) * np.maximum(magnitude, scale)
        allowed = relative_tolerance(self.dtype) * np.maximum(magnitude, self._own_scale(scale))
        return np.minimum(allowed, self._whole_number_limit)

    def growth(self, expected: np.ndarray) -> float:
        """Returns how many times larger a value of the output is than those of normal samples, and at least 1."""
        usual = self._scale("ordinary")
        return max(largest(np.abs(without_masks(expected))) / usual, 1.0) if usual else 1.0

    def offset(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns each element's mean over the samples, which SQNR does not count as signal.

        Returns 0 if the mean is of no use: for one sample, a constant or complex output, or another shape.
        """
        usable = self.samples > 1 and self.varies and self._stats.fits(shape) and not self.dtype.startswith("complex")
        return self._mean if usable else np.zeros(())

    def informative(self, expected: np.ndarray) -> np.ndarray:
        """Returns which elements count as signal: those that vary between samples, and are finite and not masks."""
        keep = ~np.isnan(without_masks(expected))
        return keep & self._varying if self._stats.fits(keep.shape) else keep

    @functools.cached_property
    def varies(self) -> bool:
        """Whether the output changes between samples; a float output must change by more than its tolerance."""
        if not is_inexact(self.dtype):
            return self._discrete_varies
        if self._variation.measured:
            return self.varies_within_shape
        if not self._stats.count:
            return False
        allowed = relative_tolerance(self.dtype) * np.fmax(self._magnitude, self._own_scale(self._scale("ordinary")))
        return bool(np.any(self._spread > allowed))

    @functools.cached_property
    def varies_within_shape(self) -> bool:
        """Like `varies`, but only between samples of one shape, so that differences by position alone do not count."""
        if self._variation.clear or not is_inexact(self.dtype):
            return self._variation.any
        return any(np.any(change > self.tolerance(Call(), first)) for first, change in self._variation.by_shape())

    @functools.cached_property
    def slices(self) -> list[Slices]:
        """The relative sizes of the output's slices, along each axis that is longer than 1."""
        shape = self._stats.low.shape if self._stats.count and not self.dtype.startswith("complex") else ()
        others = {axis: tuple(other for other in range(len(shape)) if other != axis) for axis in range(len(shape))}
        return [Slices(axis, self._relative_sizes(others[axis])) for axis, size in enumerate(shape) if size > 1]

    def _relative_sizes(self, axes: tuple[int, ...]) -> np.ndarray:
        """Returns the size of each slice of the output as a fraction of the largest slice's size.

        A slice spans the given `axes`. Constants and zero padding do not count.
        """
        stats = self._stats
        low, high = (np.where(self._varying, bound, np.nan) for bound in (stats.low, stats.high))
        lows = np.fmin.reduce(low, axis=axes, keepdims=True).astype(np.float64)
        highs = np.fmax.reduce(high, axis=axes, keepdims=True).astype(np.float64)
        magnitude, spread = np.fmax(np.abs(lows), np.abs(highs)), highs - lows
        if not largest(spread):
            return np.full(spread.shape, np.nan)
        trusted = (stats.seen - stats.zeros).sum(axis=axes, keepdims=True) >= MIN_NONZERO_VALUES
        return np.where(trusted, np.fmax(magnitude / largest(magnitude), spread / largest(spread)), np.nan)

    @functools.cached_property
    def _mean(self) -> np.ndarray:
        return self._stats.total / np.maximum(self._stats.seen, 1)

    @functools.cached_property
    def _whole_number_limit(self) -> np.ndarray:
        """A cap of 0.5 on the tolerance of each element that is always a whole number, and infinity elsewhere.

        Labels and counts must be exact, however large. Past 2**22 there is no cap, since most float32 values are whole.
        """
        is_whole = (self._stats.fractions == 0) & (self._magnitude < 2**22) & (self.dtype in ("float32", "float64"))
        return np.where(is_whole, np.float32(0.5), np.float32(np.inf))

    @functools.cached_property
    def _magnitude(self) -> np.ndarray:
        return np.fmax(np.abs(self._stats.low), np.abs(self._stats.high))

    @functools.cached_property
    def _spread(self) -> np.ndarray:
        return self._stats.high.astype(np.float64) - self._stats.low

    @functools.cached_property
    def _varying(self) -> np.ndarray:
        """Which elements vary by more than round-off. If none does, all count."""
        varying = self._spread > relative_tolerance(self.dtype) * self._magnitude
        return varying if varying.any() else np.ones_like(varying)

    @functools.cached_property
    def _constant_magnitude(self) -> float:
        return largest(self._magnitude[~self._varying & (self._magnitude < MASK_MAGNITUDE)])

    @functools.cached_property
    def _own_size(self) -> np.ndarray:
        """Each element's size, with slack: its value if it is constant, or else the size of its smallest slice.

        It is NaN where the size is not known.
        """
        if self.dtype.startswith("complex"):
            return np.full(1, np.nan)
        relative_size = functools.reduce(
            np.fmin, (slices.relative_size for slices in self.slices), self._relative_sizes(())
        )
        is_constant = (self._spread <= relative_tolerance(self.dtype) * self._magnitude) & (self._stats.count > 1)
        # With few samples, an element may be zero in all of them by chance.
        is_constant &= (self._magnitude > 0) | (self._stats.seen >= MIN_NONZERO_VALUES)
        size = np.where(is_constant, self._magnitude, relative_size * largest(self._magnitude * self._varying))
        return np.clip(OWN_SIZE_SLACK * size, 0, np.finfo(self._magnitude.dtype).max).astype(self._magnitude.dtype)

    def _own_scale(self, scale: float) -> np.ndarray:
        """Returns the magnitude on which each element's tolerance is based, given the whole output's `scale`."""
        return np.fmin(np.maximum(self._own_size, SMALLEST_SHARE * min(scale, 1.0)), scale)

    def _scale(self, group: str) -> float:
        """Returns the median magnitude of a group of samples."""
        if group not in self._scales:
            ordered = sorted(self._sample_scales[group])
            self._scales[group] = ordered[len(ordered) // 2] if ordered else 0.0
        return self._scales[group]

    def _sample_scale(self, call: Call, expected: np.ndarray) -> float:
        """Returns the magnitude of one sample: in general, its largest varying element that is not a mask."""
        magnitude = np.abs(without_masks(expected))
        if not call.ordinary or not self._stats.fits(magnitude.shape):
            return largest(magnitude)
        varying, constant = largest(magnitude * self._varying), self._constant_magnitude
        # Beside larger constants, such as the 1 of a saturated softmax, the varying elements count as a small slice.
        return max(varying, min(constant, max(OWN_SIZE_SLACK * varying, SMALLEST_SHARE * constant)))


def _sums_to_one(values: np.ndarray, dtype: str) -> bool:
    """Returns whether the values, or their exponentials, are probabilities that sum to 1 along some axis."""
    if not values.size or values.dtype.kind == "c":
        return not values.size
    probabilities = np.exp(values) if values.max() <= 0 else values
    sums = (probabilities.sum(axis, np.float64) for axis, size in enumerate(probabilities.shape) if size > 1)
    return bool(probabilities.min() >= 0) and any(
        np.abs(total - 1).max() <= relative_tolerance(dtype) for total in sums
    )


def _differ_clearly(first: np.ndarray | None, second: np.ndarray) -> bool:
    if first is None or first.shape != second.shape:
        return False
    margin = _CLEAR_VARIATION * largest(finite_magnitude(first)) if is_inexact(dtype_name(first)) else 0
    return largest_error(first, second) > margin


def _scale_group(call: Call) -> str:
    return "ordinary" if call.ordinary or call.kind in (ALL_ZERO, SEARCHED) else call.kind


def profile_of(dtype: str, references: Callable[[], Iterable[tuple[Call, np.ndarray]]]) -> Profile:
    """Returns the profile of one output, given a function that yields each call with the reference's value.

    `references` is called twice, so that the samples need not fit in memory.
    """
    profile = Profile(dtype)
    for call, expected in references():
        profile.observe(call, expected)
    if is_inexact(dtype):
        for call, expected in references():
            profile.measure(call, expected)
    return profile
