"""How large an output's reference is, where, and whether it varies, taken over all the samples."""

import array
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from tflite_testing._base.calls import ALL_ZERO, Call
from tflite_testing._base.tensors import is_inexact
from tflite_testing._compare.movement import Movement
from tflite_testing._compare.values import (
    MASK_MAGNITUDE,
    as_float,
    finite_magnitude,
    largest,
    ordinary_values,
    relative_tolerance,
)

# A small slice is held to this many times its own size, since it inherits some round-off from its larger neighbours.
_SLICE_SLACK = 4
# The least share of the output's scale that a slice is held to: at 1e-4, four units in the last place of float32.
_SMALLEST_SHARE = 5e-3
# A slice below this share of the output may be nothing but the round-off of a cancellation.
_DUST = 1e-5
_DUST_SHARE = 0.1
# With fewer values than this, or more zeros, a slice may be small by chance.
_FEWEST_VALUES = 6
_MOST_ZEROS = 0.25


class Extent:
    """Each element's lowest and highest value. An axis whose size changes between samples is folded to size 1."""

    def __init__(self) -> None:
        self.count = 0
        self.low = self.high = self.zeros = self.seen = np.empty(0)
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
        parts = (("low", np.fmin, values), ("high", np.fmax, values), ("zeros", np.add, values == 0))
        for name, combine, new in (*parts, ("seen", np.add, ~np.isnan(values))):
            new = self._fold(combine, new.astype(np.int32) if combine is np.add else new)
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

    @property
    def dust(self) -> np.ndarray:
        return self.share < _DUST


class Profile:
    """Feed it every sample twice, through `observe` and then `measure`; `profile_of` does so."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.samples = 0
        self.has_values = False
        self.extent = Extent()
        self.movement = Movement()
        self.longest_last_axis = self.values = self.nans = 0
        self._first: np.ndarray | None = None
        self._discrete_varies = False
        self._sample_scales: dict[str, array.array] = defaultdict(lambda: array.array("d"))
        self._scales: dict[str, float] = {}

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
        magnitude = finite_magnitude(expected)
        scale = max(self._scale(_scale_group(call)), self._sample_scale(call, expected))
        local = self._local_share if call.ordinary and self.extent.fits(magnitude.shape) else 1.0
        return relative_tolerance(self.dtype) * np.maximum(magnitude, scale * local)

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
        allowed = relative_tolerance(self.dtype) * np.fmax(self._magnitude, self._scale("ordinary") * self._local_share)
        return bool(np.any(self._spread > allowed))

    @functools.cached_property
    def moves_in_place(self) -> bool:
        """The same among samples of one shape, where what differs by position alone does not count."""
        if self.movement.clear or not is_inexact(self.dtype):
            return self.movement.any
        return any(np.any(moved > self.tolerance(Call(), first)) for first, moved in self.movement.by_shape())

    @property
    def like_probabilities(self) -> bool:
        """Or like their logarithms."""
        low, high = self.extent.low, self.extent.high
        return not np.any(high > 1e-6) or not (np.any(low < 0) or np.any(high > 1 + 1e-6))

    @functools.cached_property
    def slices(self) -> list[Slices]:
        extent = self.extent
        if not extent.count or self.dtype.startswith("complex"):
            return []
        low, high = (np.where(self._moving, bound, np.nan) for bound in (extent.low, extent.high))
        found = []
        for axis in (axis for axis, size in enumerate(low.shape) if size > 1):
            others = tuple(other for other in range(low.ndim) if other != axis)
            lows = np.fmin.reduce(low, axis=others, keepdims=True).astype(np.float64)
            highs = np.fmax.reduce(high, axis=others, keepdims=True).astype(np.float64)
            magnitude, spread = np.fmax(np.abs(lows), np.abs(highs)), highs - lows
            if largest(spread) > 0:
                seen = extent.seen.sum(axis=others, keepdims=True)
                trusted = (seen >= _FEWEST_VALUES) & (
                    extent.zeros.sum(axis=others, keepdims=True) <= _MOST_ZEROS * seen
                )
                share = np.fmax(magnitude / largest(magnitude), spread / largest(spread))
                found.append(Slices(axis, np.where(trusted, share, np.nan)))
        return found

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
    def _local_share(self) -> np.ndarray:
        """The share of the output's scale that each element is held to, so that large columns hide no small ones."""
        local = np.ones((1,) * self.extent.low.ndim, np.float32)
        for slices in self.slices:
            share = np.where(slices.dust, _DUST_SHARE, np.maximum(_SLICE_SLACK * slices.share, _SMALLEST_SHARE))
            local = np.fmin(local, share.astype(np.float32))
        return local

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
        return max(moving, min(constant, max(_SLICE_SLACK * moving, _SMALLEST_SHARE * constant)))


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
