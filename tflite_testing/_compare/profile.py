"""How large an output's reference is, where, and whether it varies, taken over all the samples."""

import array
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from tflite_testing._compare.thresholds import FEWEST_VALUES, MASK_MAGNITUDE, OWN_SIZE_SLACK, SMALLEST_SHARE
from tflite_testing._compare.values import as_float, finite_magnitude, largest, ordinary_values, relative_tolerance
from tflite_testing._core.calls import ALL_ZERO, Call
from tflite_testing._core.tensors import is_inexact

_MOST_SHAPES = 8
# An output that has moved by this share of its size has shown all that is asked, and costs nothing more.
_CLEAR_SHARE = 0.1

_SMALL_BYTES, _MOST_KEPT = 4096, 256


class Movement:
    def __init__(self) -> None:
        self.clear = False
        self._first: dict[tuple[int, ...], np.ndarray] = {}
        self._furthest: dict[tuple[int, ...], np.ndarray] = {}

    @property
    def measured(self) -> bool:
        """Whether any shape has come twice."""
        return self.clear or bool(self._furthest)

    @property
    def any(self) -> bool:
        return self.clear or any(np.any(moved > 0) for moved in self._furthest.values())

    def add(self, values: np.ndarray) -> None:
        """NaN stands for a value that does not count."""
        if self.clear or not values.size:
            return
        first = self._first.get(values.shape)
        if first is None:
            if len(self._first) < _MOST_SHAPES:
                self._first[values.shape] = values
            return
        with np.errstate(invalid="ignore", over="ignore"):
            moved = self._furthest[values.shape] = np.fmax(self._furthest.get(values.shape, 0), np.abs(values - first))
        self.clear = bool(moved.max() > _CLEAR_SHARE * np.fmax.reduce(np.abs(first), axis=None, initial=0))

    def by_shape(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The first sample of each shape that came twice, and how far each of its elements has moved since."""
        return [(self._first[shape], moved) for shape, moved in self._furthest.items()]


class Extent:
    """Each element's lowest, highest and mean value. An axis whose size changes between samples is folded to size 1."""

    def __init__(self) -> None:
        self.count = 0
        self.low = self.high = self.total = self.zeros = self.seen = self.fractions = np.empty(0)
        self._shape: tuple[int | None, ...] | None = None

    def add(self, values: np.ndarray) -> None:
        if not values.size:
            return
        if values.dtype.kind == "c":
            values = values.real + np.pi * values.imag  # Moves when either part does.
        if not self.count:
            self._shape = values.shape
        elif self._shape is None or len(self._shape) != values.ndim:
            self._shape = None
        else:
            self._shape = tuple(
                size if size == new else None for size, new in zip(self._shape, values.shape, strict=True)
            )
        seen = ~np.isnan(values)
        counted = {"seen": seen, "zeros": values == 0, "fractions": seen & (values != np.rint(values))}
        parts = [("low", np.fmin, values), ("high", np.fmax, values), ("total", np.add, np.where(seen, values, 0.0))]
        for name, combine, new in (*parts, *((name, np.add, new.astype(np.int32)) for name, new in counted.items())):
            new = self._fold(combine, new.astype(np.float64) if name == "total" else new)
            setattr(self, name, combine(self._fold(combine, getattr(self, name)), new) if self.count else new)
        self.count += 1

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether this extent's arrays line up with, and broadcast to, an array of that shape."""
        return (
            self._shape is not None
            and len(self._shape) == len(shape)
            and all(size in (None, other) for size, other in zip(self._shape, shape, strict=True))
        )

    def _fold(self, combine: np.ufunc, values: np.ndarray) -> np.ndarray:
        if self._shape is None:
            return combine.reduce(values, axis=None, keepdims=True).reshape(1)
        axes = tuple(axis for axis, size in enumerate(self._shape) if size is None)
        return combine.reduce(values, axis=axes, keepdims=True) if axes else values


@dataclass(frozen=True)
class Slices:
    """The slices of an output along one axis, such as its columns.

    `share` is each one's size against the largest, by magnitude or by spread, whichever is more: a logit that
    happens to sit near zero still spreads as its neighbours do. It is NaN where the size cannot be trusted.
    """

    axis: int
    share: np.ndarray


class Profile:
    """Feed it every sample twice, through `observe` and then `measure`; `profile_of` does so."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.samples = 0
        self.has_values = False
        self.like_probabilities = is_inexact(dtype)  # Or like their logarithms.
        self.extent = Extent()
        self.movement = Movement()
        self.longest_last_axis = self.values = self.nans = 0
        self._first: np.ndarray | None = None
        self._discrete_varies = False
        self._sample_scales: dict[str, array.array] = defaultdict(lambda: array.array("d"))
        self._scales: dict[str, float] = {}
        self._tolerances: dict[tuple[object, ...], np.ndarray] = {}

    def observe(self, call: Call, expected: np.ndarray) -> None:
        self.has_values |= expected.size > 0
        if not call.ordinary:
            return
        self.samples += not call.again
        self.longest_last_axis = max(self.longest_last_axis, (expected.shape or (1,))[-1])
        if self.dtype != "string":
            values = ordinary_values(expected)
            self.extent.add(values)
            self.movement.add(values)
            self.like_probabilities = self.like_probabilities and _sums_to_one(as_float(expected), self.dtype)
            self.values += expected.size
            self.nans += int(np.count_nonzero(np.isnan(as_float(expected))))
        if not is_inexact(self.dtype) and not self._discrete_varies and expected.size:
            self._first = expected if self._first is None else self._first
            same_shape = expected.shape == self._first.shape
            self._discrete_varies = bool(np.any(expected != (self._first if same_shape else self._first.flat[0])))

    def measure(self, call: Call, expected: np.ndarray) -> None:
        if is_inexact(self.dtype) and call.kind != ALL_ZERO:
            self._sample_scales[_scale_group(call)].append(self._sample_scale(call, expected))

    def tolerance(self, call: Call, expected: np.ndarray) -> np.ndarray:
        """The default float rule: each element's allowed error."""
        if expected.nbytes > _SMALL_BYTES:
            return self._tolerance(call, expected)
        # Each sample is judged several times, and for a small model that is much of a test's cost.
        if (key := (call.kind, expected.shape, expected.tobytes())) not in self._tolerances:
            self._tolerances = self._tolerances if len(self._tolerances) < _MOST_KEPT else {}
            self._tolerances[key] = self._tolerance(call, expected)
        return self._tolerances[key]

    def _tolerance(self, call: Call, expected: np.ndarray) -> np.ndarray:
        magnitude = finite_magnitude(expected)
        scale = max(self._scale(_scale_group(call)), self._sample_scale(call, expected))
        if not call.ordinary or not self.extent.fits(magnitude.shape):
            return relative_tolerance(self.dtype) * np.maximum(magnitude, scale)
        allowed = relative_tolerance(self.dtype) * np.maximum(magnitude, self._own_scale(scale))
        return np.minimum(allowed, self._whole_number_limit)

    def offset(self, shape: tuple[int, ...]) -> np.ndarray:
        """What each element is on average, and so says nothing about a sample. One sample has none."""
        usable = self.samples > 1 and self.varies and self.extent.fits(shape) and not self.dtype.startswith("complex")
        return self._mean if usable else np.zeros(())

    def informative(self, expected: np.ndarray) -> np.ndarray:
        """Which elements carry the signal: not masks, and not those that are the same in every sample."""
        keep = ~np.isnan(ordinary_values(expected))
        return keep & self._moving if self.extent.fits(keep.shape) else keep

    @functools.cached_property
    def varies(self) -> bool:
        """Whether the samples move the reference by more than the float tolerance."""
        if not is_inexact(self.dtype):
            return self._discrete_varies
        if self.movement.measured:
            return self.moves_in_place
        if not self.extent.count:
            return False
        allowed = relative_tolerance(self.dtype) * np.fmax(self._magnitude, self._own_scale(self._scale("ordinary")))
        return bool(np.any(self._spread > allowed))

    @functools.cached_property
    def moves_in_place(self) -> bool:
        """The same among samples of one shape, where what differs by position alone does not count."""
        if self.movement.clear or not is_inexact(self.dtype):
            return self.movement.any
        return any(np.any(moved > self.tolerance(Call(), first)) for first, moved in self.movement.by_shape())

    @functools.cached_property
    def slices(self) -> list[Slices]:
        shape = self.extent.low.shape if self.extent.count and not self.dtype.startswith("complex") else ()
        others = {axis: tuple(other for other in range(len(shape)) if other != axis) for axis in range(len(shape))}
        return [Slices(axis, self._shares(others[axis])) for axis, size in enumerate(shape) if size > 1]

    def _shares(self, folded: tuple[int, ...]) -> np.ndarray:
        """See Slices. Only what moves counts, and padding does not."""
        extent = self.extent
        low, high = (np.where(self._moving, bound, np.nan) for bound in (extent.low, extent.high))
        lows = np.fmin.reduce(low, axis=folded, keepdims=True).astype(np.float64)
        highs = np.fmax.reduce(high, axis=folded, keepdims=True).astype(np.float64)
        magnitude, spread = np.fmax(np.abs(lows), np.abs(highs)), highs - lows
        if not largest(spread):
            return np.full(spread.shape, np.nan)
        trusted = (extent.seen - extent.zeros).sum(axis=folded, keepdims=True) >= FEWEST_VALUES
        return np.where(trusted, np.fmax(magnitude / largest(magnitude), spread / largest(spread)), np.nan)

    @functools.cached_property
    def _mean(self) -> np.ndarray:
        return self.extent.total / np.maximum(self.extent.seen, 1)

    @functools.cached_property
    def _whole_number_limit(self) -> np.ndarray:
        """Labels and counts are exact, however large. Past 2**22, float32 holds little else."""
        is_whole = (self.extent.fractions == 0) & (self._magnitude < 2**22) & (self.dtype in ("float32", "float64"))
        return np.where(is_whole, np.float32(0.5), np.float32(np.inf))

    @functools.cached_property
    def _magnitude(self) -> np.ndarray:
        return np.fmax(np.abs(self.extent.low), np.abs(self.extent.high))

    @functools.cached_property
    def _spread(self) -> np.ndarray:
        return self.extent.high.astype(np.float64) - self.extent.low

    @functools.cached_property
    def _moving(self) -> np.ndarray:
        moving = self._spread > relative_tolerance(self.dtype) * self._magnitude
        return moving if moving.any() else np.ones_like(moving)

    @functools.cached_property
    def _constant_magnitude(self) -> float:
        return largest(self._magnitude[~self._moving & (self._magnitude < MASK_MAGNITUDE)])

    @functools.cached_property
    def _own_size(self) -> np.ndarray:
        """Of each element, or of the smallest slice that holds it. NaN where neither is known."""
        if self.dtype.startswith("complex"):
            return np.full(1, np.nan)
        share = functools.reduce(np.fmin, (slices.share for slices in self.slices), self._shares(()))
        is_constant = (self._spread <= relative_tolerance(self.dtype) * self._magnitude) & (self.extent.count > 1)
        # A unit that is zero in a few samples may be dead by chance.
        is_constant &= (self._magnitude > 0) | (self.extent.seen >= FEWEST_VALUES)
        size = np.where(is_constant, self._magnitude, share * largest(self._magnitude * self._moving))
        return np.clip(OWN_SIZE_SLACK * size, 0, np.finfo(self._magnitude.dtype).max).astype(self._magnitude.dtype)

    def _own_scale(self, scale: float) -> np.ndarray:
        """What each element is held to, so that large neighbours hide no small one."""
        return np.fmin(np.maximum(self._own_size, SMALLEST_SHARE * min(scale, 1.0)), scale)

    def _scale(self, group: str) -> float:
        if group not in self._scales:
            ordered = sorted(self._sample_scales[group])
            self._scales[group] = ordered[len(ordered) // 2] if ordered else 0.0
        return self._scales[group]

    def _sample_scale(self, call: Call, expected: np.ndarray) -> float:
        magnitude = np.abs(ordinary_values(expected))
        if not call.ordinary or not self.extent.fits(magnitude.shape):
            return largest(magnitude)
        moving, constant = largest(magnitude * self._moving), self._constant_magnitude
        # Beside larger constants, such as the 1 of a saturated softmax, what moves is a small slice like any other.
        return max(moving, min(constant, max(OWN_SIZE_SLACK * moving, SMALLEST_SHARE * constant)))


def _sums_to_one(values: np.ndarray, dtype: str) -> bool:
    """Along some axis: the values, or their exponentials."""
    if not values.size or values.dtype.kind == "c":
        return not values.size
    shares = np.exp(values) if values.max() <= 0 else values
    sums = (shares.sum(axis, np.float64) for axis, size in enumerate(shares.shape) if size > 1)
    return bool(shares.min() >= 0) and any(np.abs(one - 1).max() <= relative_tolerance(dtype) for one in sums)


def _scale_group(call: Call) -> str:
    return "ordinary" if call.ordinary or call.kind == ALL_ZERO else call.kind


def profile_of(dtype: str, references: Callable[[], Iterable[tuple[Call, np.ndarray]]]) -> Profile:
    """`references` is called twice, so that the samples need not fit in memory."""
    profile = Profile(dtype)
    for call, expected in references():
        profile.observe(call, expected)
    for call, expected in references() if is_inexact(dtype) else ():
        profile.measure(call, expected)
    return profile
