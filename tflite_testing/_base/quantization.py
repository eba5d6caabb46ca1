"""Real values to integer codes and back, at the boundary of a quantized model."""

import numpy as np

from tflite_testing._base.tensors import Quantization, TensorSpec, numpy_dtype


def quantize(values: np.ndarray, spec: TensorSpec) -> np.ndarray:
    assert spec.quantization is not None
    limits = np.iinfo(spec.dtype)
    codes = np.rint(np.nan_to_num(values.astype(np.float64)) / spec.quantization.scale) + spec.quantization.zero_point
    return np.asarray(np.clip(codes, limits.min, limits.max)).astype(spec.dtype)


def as_stored(values: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Real values as a tensor holds them: as codes if it is quantized."""
    return quantize(values, spec) if spec.quantization and values.dtype.kind == "f" else values


def dequantize(codes: np.ndarray, quantization: Quantization, dtype: str = "float32") -> np.ndarray:
    return np.asarray((codes.astype(np.float64) - quantization.zero_point) * quantization.scale).astype(
        numpy_dtype(dtype)
    )


def representable_range(spec: TensorSpec) -> tuple[float, float]:
    assert spec.quantization is not None
    limits = np.iinfo(spec.dtype)
    low, high = dequantize(np.array([limits.min, limits.max]), spec.quantization, "float64")
    return float(low), float(high)
