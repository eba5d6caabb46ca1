"""Measures of the difference between two tensors."""

from collections.abc import Iterable

import numpy as np

from tflite_testing._core.tensors import Tensors, dtype_name, in_parts, is_inexact

UNRELATED = 1.0
"""The relative error of tensors that cannot be compared, because their sizes or shapes differ."""
ROUND_OFF = 1e-5
"""Two correct float kernels seldom differ by a larger `relative_error`."""
MAX_CORRECT_FLOAT_ERROR = 100 * ROUND_OFF
"""The outputs of a whole float model count as correct up to this `relative_error`."""
BEYOND_ROUNDING = 0.3
"""A larger `noise_ratio` is not quantization noise: the tensor is wrong, or is being compared with the wrong one."""

_WEIGHT_OF_LARGEST_ERROR = 0.01
_VALUES_FOR_A_QUANTILE = 4096


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the RMS of the elements' relative errors, or a hundredth of the largest one if that is more.

    Both tensors are flattened first. Each error is divided by the element's own magnitude, so large values do not hide
    small ones, but by at least the lower quartile of the magnitudes, so values near zero cause no false alarm. A wrong
    integer, string, NaN or infinity counts as an error of 1.
    """
    if actual.size != expected.size:
        return UNRELATED
    if not expected.size:
        return 0.0
    actual, expected = actual.ravel(), expected.ravel()
    if not (is_inexact(dtype_name(actual)) and is_inexact(dtype_name(expected))):
        return _overall_error([actual != expected])
    floor = _lower_quartile(expected)
    return _overall_error(
        _relative_errors(*parts, floor) for parts in zip(in_parts(actual), in_parts(expected), strict=True)
    )


def _relative_errors(actual: np.ndarray, expected: np.ndarray, floor: float) -> np.ndarray:
    is_equal = actual == expected
    if is_equal.all():
        return ~is_equal
    actual, expected = widened(actual), widened(expected)
    with np.errstate(all="ignore"):
        errors = np.abs(actual - expected) / np.maximum(np.maximum(np.abs(actual), np.abs(expected)), floor)
    undefined = ~np.isfinite(errors)
    errors[undefined] = ~is_equal[undefined] & ~(np.isnan(actual[undefined]) & np.isnan(expected[undefined]))
    return errors


def output_error(actual: Tensors, expected: Tensors, names: Iterable[str]) -> float:
    """Returns the largest relative error among the named outputs. An output of the wrong shape counts as UNRELATED."""
    return max(
        relative_error(actual[name], expected[name]) if actual[name].shape == expected[name].shape else UNRELATED
        for name in names
    )


def noise_ratio(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the L2 norm of the difference divided by that of `expected`, which is how quantization is measured."""
    if dtype_name(expected) == "string":
        return relative_error(actual, expected)
    actual, expected = widened(actual.ravel()), widened(expected.ravel())
    finite = np.isfinite(expected)
    noise, signal = np.linalg.norm(actual[finite] - expected[finite]), np.linalg.norm(expected[finite])
    if not noise:
        return 0.0
    return float(noise / signal) if signal and np.isfinite(noise) else np.inf


def decibels(ratio: float) -> float:
    """Converts a noise ratio to an SQNR in dB."""
    with np.errstate(divide="ignore"):
        return float(-20 * np.log10(ratio))


def widened(values: np.ndarray) -> np.ndarray:
    """Returns the values as float64, or as complex128 if they are complex."""
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _overall_error(parts: Iterable[np.ndarray]) -> float:
    """Combines the elements' errors into one figure, in which one wrong element still shows among millions."""
    squares, largest, counts = np.transpose([(np.square(part).sum(), part.max(), part.size) for part in parts])
    return float(max(np.sqrt(squares.sum() / counts.sum()), _WEIGHT_OF_LARGEST_ERROR * largest.max()))


def _lower_quartile(values: np.ndarray) -> float:
    """Estimates the lower quartile of the magnitudes of the finite, nonzero values."""
    # An odd stride visits every column of the usual, even-sized axes.
    sizes = np.abs(widened(values[:: values.size // _VALUES_FOR_A_QUANTILE | 1]))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.quantile(sizes, 0.25)) if sizes.size else 0.0
