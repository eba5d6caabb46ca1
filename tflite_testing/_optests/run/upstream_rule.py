"""The tolerances of TensorFlow's `lite/testing`. Unlike there, plain integers are exact, and NaN and inf must match."""

import numpy as np

from tflite_testing._compare.values import absolute_error, finite_magnitude
from tflite_testing._core.tensors import Tensors, TensorSpec, dequantize, dtype_name, is_inexact

_STEPS = {"int8": 4, "int16": 4 * 255}
_LAST_DECIMAL = 1e-9


def holds_real_values(spec: TensorSpec) -> bool:
    """Whether an archive states the real values of that output. Of uint8 it states the codes."""
    return spec.quantization is not None and spec.dtype in _STEPS


def within_last_decimal(inputs: Tensors) -> list[Tensors]:
    """The lowest and the highest inputs that upstream would have written as these. Zeros are exact."""

    def moved(values: np.ndarray, by: float) -> np.ndarray:
        return np.asarray(values + by * (values != 0), values.dtype) if values.dtype.kind == "f" else values

    return [{name: moved(inputs[name], side * _LAST_DECIMAL) for name in inputs} for side in (-0.5, 0.5)]


def wrong_values(
    expected: np.ndarray, stored: np.ndarray, spec: TensorSpec, label: str, at_least: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Which of the model's values are wrong, and all of them in the terms of `expected`."""
    dtype, actual = dtype_name(stored), stored
    allowed: np.ndarray | float = 0.0
    if spec.quantization and holds_real_values(spec):
        actual, allowed = dequantize(stored, spec.quantization), _STEPS[dtype] * spec.quantization.scale
    elif is_inexact(dtype) or spec.quantization:
        magnitude = finite_magnitude(expected)
        allowed = np.maximum(1e-4, 0.01 * magnitude)
        if "fully_quantize=True" in label:
            allowed = np.where(magnitude < 0.2, 0.1, 0.2 * magnitude)
    elif dtype.startswith(("int", "uint")):  # Upstream writes an integer by way of a float64.
        allowed = np.floor(finite_magnitude(expected) * 2.0**-53)
    return absolute_error(expected, actual.astype(expected.dtype)) > np.maximum(allowed, at_least), actual
