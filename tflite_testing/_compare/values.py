"""Elementwise arithmetic on outputs that may hold NaN, infinities, masks or 64-bit integers."""

import math
from collections.abc import Iterator

import numpy as np

from tflite_testing._compare.thresholds import (
    COARSE_TOLERANCES,
    FILLER_GAP,
    FILLER_MAGNITUDE,
    FILLER_REPEATS,
    MASK_GAP,
    MASK_MAGNITUDE,
    RELATIVE_TOLERANCE,
)
from tflite_testing._core.tensors import dtype_name, format_shape, is_inexact


def relative_tolerance(dtype: str) -> float:
    """Returns the default tolerance for a float dtype, as a fraction of the output's magnitude."""
    return COARSE_TOLERANCES.get(dtype, RELATIVE_TOLERANCE)


def as_float(array: np.ndarray) -> np.ndarray:
    """Returns the array as floats or complex numbers of at least 32 bits, with at least one axis."""
    array = np.atleast_1d(array)
    if dtype_name(array) in COARSE_TOLERANCES:
        return array.astype(np.float32)
    return array if array.dtype.kind in "fc" else array.astype(np.float64)


def structure_difference(expected: np.ndarray, actual: np.ndarray) -> str | None:
    """Returns a phrase that says how `actual` differs from `expected` in shape or dtype, or None if it does not."""
    if expected.shape != actual.shape:
        return f"has shape {format_shape(actual.shape)}, and the reference has {format_shape(expected.shape)}"
    if dtype_name(expected) != dtype_name(actual):
        return f"has dtype {dtype_name(actual)}, and the reference has {dtype_name(expected)}"
    return None


def absolute_error(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Returns |actual - expected| for each element, with at least one axis.

    NaN, infinities, bools and strings give 0 where they match, and infinity where they do not.
    """
    expected, actual = np.atleast_1d(expected, actual)
    if expected.dtype.kind in "iu":
        # The gap between two 64-bit integers always fits in uint64, and often not in a float.
        gap = np.maximum(expected, actual).astype(np.uint64) - np.minimum(expected, actual).astype(np.uint64)
        return gap.astype(np.float64)
    if not is_inexact(dtype_name(expected)):
        return np.where(expected == actual, 0.0, np.inf)
    expected, actual = as_float(expected), as_float(actual)
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.abs(actual - expected)
    if not np.isfinite(error.max(initial=0)):
        same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
        error = np.where(same, 0, np.where(np.isfinite(error), error, np.inf))
    return error


def largest_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Returns the largest absolute error of any element, or infinity if the shapes or dtypes differ."""
    return np.inf if structure_difference(expected, actual) else float(absolute_error(expected, actual).max(initial=0))


def tolerate(expected: np.ndarray, actual: np.ndarray, slack: float | None) -> np.ndarray:
    """Returns `actual`, with the expected value in place of each element that is off by no more than `slack`."""
    if slack is None or structure_difference(expected, actual):
        return actual
    near = absolute_error(as_float(expected), as_float(actual)) <= slack
    return np.where(near.reshape(actual.shape), expected, actual)


def finite_magnitude(array: np.ndarray) -> np.ndarray:
    """Returns |array|, with 0 for NaN and infinities, which must not widen a tolerance."""
    magnitude = np.abs(as_float(array))
    return magnitude if np.isfinite(magnitude.max(initial=0)) else np.where(np.isfinite(magnitude), magnitude, 0)


def without_masks(array: np.ndarray) -> np.ndarray:
    """Returns the array as floats, with NaN for infinities, masks and fillers, which say nothing about its size."""
    values = as_float(array)
    if not np.isfinite(values).all():
        values = np.where(np.isfinite(values), values, np.nan)
    if values.dtype.kind == "c":
        return values
    magnitude = np.abs(values)
    if (top := largest(magnitude)) < FILLER_MAGNITUDE:
        return values
    for masked, gap in _possible_masks(values, magnitude, top):
        # These are masks only if the other values are far smaller, and yet more than round-off.
        if masked.any() and 1 / MASK_GAP < largest(magnitude[~masked]) < float(magnitude[masked].min()) / gap:
            return np.where(masked, np.nan, values)
    is_all_filler = values.size > 1 and top > MASK_MAGNITUDE and _is_round(top) and np.all(values == values.flat[0])
    return np.full_like(values, np.nan) if is_all_filler else values


def _possible_masks(values: np.ndarray, magnitude: np.ndarray, top: float) -> Iterator[tuple[np.ndarray, float]]:
    """Yields each set of elements that may be masks or fillers, with the gap that it needs to the other values.

    Large positive values are often real, such as the peak of a spectrum, so they must look like a chosen constant.
    """
    negative = values < -MASK_MAGNITUDE
    yield negative, MASK_GAP
    highest = largest(values)
    for filler in dict.fromkeys([highest, top]):
        exact = magnitude == filler
        if filler >= FILLER_MAGNITUDE and (_is_round(filler) or np.count_nonzero(exact) >= FILLER_REPEATS):
            yield exact | negative, FILLER_GAP
    if highest > MASK_MAGNITUDE:  # A filler may also be added to the values, as a penalty.
        penalty, large = float(f"{highest:.0e}"), values > MASK_MAGNITUDE
        if np.abs(values[large].astype(np.float64) - penalty).max() <= 2 * largest(magnitude[~large & ~negative]):
            yield large | negative, MASK_GAP


def _is_round(value: float) -> bool:
    """Returns whether a positive value is like 1e6, 9999, 2**31 - 1 or the largest number of a float type."""
    is_short = any(math.isclose(near, float(f"{near:.1e}"), rel_tol=1e-7) for near in (value, value + 1))
    is_power_of_two = any(math.frexp(near)[0] == 0.5 for near in (value, value + 1))
    return is_short or is_power_of_two or value in (float(np.finfo(np.float16).max), float(np.finfo(np.float32).max))


def largest(magnitudes: np.ndarray) -> float:
    """Returns the largest of the non-negative values, ignoring NaN. Returns 0 if there is none."""
    return float(np.fmax.reduce(magnitudes, axis=None, initial=0))


def power(magnitudes: np.ndarray) -> float:
    """Returns the sum of the squared values."""
    return float(np.square(magnitudes, dtype=np.float64).sum())


def decibels(signal: float, noise: float) -> float:
    """Returns the ratio of signal power to noise power in dB, clipped to ±200 so that it is always finite."""
    if noise == 0:
        return 200.0
    return float(np.clip(10 * np.log10(max(signal / noise, 1e-30)), -200, 200))


def top_k_misses(expected: np.ndarray, actual: np.ndarray, k: int) -> np.ndarray:
    """Returns, for each row, whether the k largest scores of `actual` are at other indices than those of `expected`.

    Scores that tie in `expected` are interchangeable. Of scores that tie in `actual` the first is taken, as an app's
    argmax takes it.
    """
    k = min(k, expected.shape[-1])
    chosen = np.argsort(-actual, axis=-1, kind="stable")[..., :k]
    kth_best = -np.partition(-expected, k - 1, axis=-1)[..., k - 1 : k]
    picked = np.take_along_axis(expected, chosen, axis=-1)
    missed = np.sum(expected > kth_best, axis=-1) != np.sum(picked > kth_best, axis=-1)
    return np.atleast_1d(missed | np.any(picked < kth_best, axis=-1))
