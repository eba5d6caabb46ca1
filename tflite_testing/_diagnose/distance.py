"""How far apart two tensors are."""

from collections.abc import Iterable

import numpy as np

from tflite_testing._core.tensors import Tensors, dtype_name, is_inexact

UNRELATED = 1.0
ROUND_OFF = 1e-5
"""Float kernels that are both right seldom differ by more, as `relative_error` measures it."""
BEYOND_ROUNDING = 0.3
"""A quantized tensor whose `noise_ratio` is larger is another tensor, or a wrong one."""

_PEAK_SHARE = 0.01
_VALUES_FOR_A_QUANTILE = 4096


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The root mean square of the elements' relative errors; the layout is ignored.

    Each element is measured against its own size, so large values do not hide small ones, but against no less than
    the lower quartile, so values that happen to lie near zero raise no alarm. A wrong integer, string, NaN or
    infinity counts as an error of 1.
    """
    if actual.size != expected.size:
        return UNRELATED
    if not expected.size:
        return 0.0
    actual, expected = actual.ravel(), expected.ravel()
    if not (is_inexact(dtype_name(actual)) and is_inexact(dtype_name(expected))):
        return _summary(actual != expected)
    actual, expected = widened(actual), widened(expected)
    with np.errstate(all="ignore"):
        errors = np.abs(actual - expected) / np.maximum(np.maximum(np.abs(actual), np.abs(expected)), _floor(expected))
    undefined = ~np.isfinite(errors)
    actual, expected = actual[undefined], expected[undefined]
    errors[undefined] = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
    return _summary(errors)


def output_error(actual: Tensors, expected: Tensors, names: Iterable[str]) -> float:
    """The largest error among some outputs. Unlike a tensor inside the model, an output must keep its shape."""
    return max(
        relative_error(actual[name], expected[name]) if actual[name].shape == expected[name].shape else UNRELATED
        for name in names
    )


def noise_ratio(actual: np.ndarray, expected: np.ndarray) -> float:
    """The size of the difference over the size of the reference, as quantization is measured."""
    if dtype_name(expected) == "string":
        return relative_error(actual, expected)
    actual, expected = widened(actual.ravel()), widened(expected.ravel())
    finite = np.isfinite(expected)
    noise, signal = np.linalg.norm(actual[finite] - expected[finite]), np.linalg.norm(expected[finite])
    if not noise:
        return 0.0
    return float(noise / signal) if signal and np.isfinite(noise) else np.inf


def decibels(ratio: float) -> float:
    with np.errstate(divide="ignore"):
        return float(-20 * np.log10(ratio))


def widened(values: np.ndarray) -> np.ndarray:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _summary(errors: np.ndarray) -> float:
    """One wrong element still shows among millions of right ones."""
    return max(float(np.sqrt(np.mean(np.square(errors, dtype=np.float64)))), _PEAK_SHARE * float(errors.max()))


def _floor(values: np.ndarray) -> float:
    # An odd stride visits every column of the usual, even-sized axes.
    sizes = np.abs(values[:: values.size // _VALUES_FOR_A_QUANTILE | 1])
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.quantile(sizes, 0.25)) if sizes.size else 0.0
