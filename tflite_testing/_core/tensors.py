"""Named tensors and their specs, and conversions between real, quantized and string representations."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

Tensors = dict[str, np.ndarray]

DEFAULT_SIGNATURE = "serving_default"
_PART_SIZE = 2**15
_name_of = functools.cache(lambda dtype: dtype.name)  # NumPy recomputes the name on every access.


@dataclass(frozen=True)
class Quantization:
    """Per-tensor quantization parameters: real = scale * (quantized - zero_point)."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class TensorSpec:
    """Describes an input or output. `dtype` is a NumPy name or "string". A shape of None has unknown rank.

    `adaptation` is for a source whose converter changes its interface. It allows a converted model to have a narrower
    type, and to have the channels last or, with "channels last", requires that. `position` is the tensor's place in
    the converted model, if the user stated it. `is_narrowed` marks a converted model's float16 tensor that stands for
    a float32 one, as a quantized tensor does.
    """

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None
    quantization: Quantization | None = None
    aliases: tuple[str, ...] = ()
    quantized_dtype: str | None = None  # The stored integer type, if `dtype` describes the dequantized values.
    calibrated_range: tuple[float, float] | None = field(default=None, compare=False)  # Only for a float input.
    adaptation: Literal["none", "allowed", "channels last"] = "none"
    position: int | None = None
    is_narrowed: bool = False

    def describe(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}"

    def real_range(self, dtype: str = "float32") -> tuple[float, float]:
        """Returns the real values that the lowest and the highest quantized value of this tensor represent."""
        assert self.quantization is not None
        limits = np.array(quantized_range(self.quantized_dtype or self.dtype))
        low, high = dequantize(limits, self.quantization, dtype).tolist()
        return low, high


@dataclass(frozen=True)
class Signature:
    """One entry point of a model, with its inputs and outputs by name."""

    key: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]


def format_shape(shape: Iterable[int | None] | None) -> str:
    """Formats a shape as "[1,?,3]", or as "[...]" if its rank is unknown."""
    return "[...]" if shape is None else f"[{','.join('?' if size is None else str(size) for size in shape)}]"


def shapes_conflict(first: Sequence[int | None], second: Sequence[int | None]) -> bool:
    """Returns whether the shapes differ in rank or in a fixed dimension. None matches any size."""
    return len(first) != len(second) or any(
        None not in pair and pair[0] != pair[1] for pair in zip(first, second, strict=True)
    )


def numpy_dtype(name: str) -> np.dtype:
    """Returns the NumPy dtype for a type name.

    Strings are object arrays of bytes, since NumPy's own string types drop trailing zero bytes.
    """
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(object if name == "string" else name)


def dtype_name(array: np.ndarray) -> str:
    return "string" if array.dtype.kind in "OSU" else _name_of(array.dtype)


def is_inexact(dtype: str) -> bool:
    """Returns whether the type is floating-point or complex."""
    return dtype.startswith(("float", "bfloat", "complex"))


def is_integer(dtype: str) -> bool:
    return dtype.startswith(("int", "uint"))


def moments(array: np.ndarray) -> np.ndarray:
    """Summarizes a tensor by a few statistics in its own unit, none of which depends on the order of its elements."""
    if not array.size or dtype_name(array) == "string":
        return np.zeros(5)
    rows = []
    for part in in_parts(array.real.ravel("K")):
        values = part.astype(np.float32, copy=False).astype(np.float64)
        values[~np.isfinite(values)] = 0
        rows.append([values.sum(), np.abs(values).sum(), np.square(values).sum(), values.min(), values.max()])
    sums, magnitudes, squares, lows, highs = np.transpose(rows)
    means = np.array([sums.sum(), magnitudes.sum(), squares.sum()]) / array.size
    return np.array([*means[:2], np.sqrt(means[2]), lows.min(), highs.max()])


def in_parts(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yields a flat array in parts that fit the CPU's cache, on which arithmetic is several times faster."""
    return (values[start : start + _PART_SIZE] for start in range(0, values.size, _PART_SIZE))


def string_array(values: Iterable[bytes | str], shape: tuple[int, ...]) -> np.ndarray:
    """Returns an object array of bytes with the given shape. Text is encoded as UTF-8."""
    encoded = [value.encode() if isinstance(value, str) else bytes(value) for value in values]
    return np.array(encoded, dtype=object).reshape(shape)


def pack_strings(array: np.ndarray) -> bytes:
    """Serializes strings in TFLite's layout: an int32 count, count + 1 int32 offsets from the start, the bytes."""
    values = string_array(array.flat, (array.size,))
    offsets = itertools.accumulate(map(len, values), initial=4 * (len(values) + 2))
    return np.array([len(values), *offsets], "<i4").tobytes() + b"".join(values)


def unpack_strings(packed: bytes, shape: tuple[int, ...] = (-1,)) -> np.ndarray:
    """Parses a string tensor in TFLite's layout. Raises ValueError if the bytes are not in that layout."""
    count = int(np.frombuffer(packed, "<u4", 1)[0])
    offsets = np.frombuffer(packed, "<u4", count + 1, offset=4).tolist()
    if offsets != sorted(offsets) or offsets[-1] > len(packed):
        raise ValueError("a string tensor's offsets lie outside its bytes")
    return string_array((packed[start:end] for start, end in itertools.pairwise(offsets)), shape)


def quantized_range(dtype: str) -> tuple[int, int]:
    """Returns the lowest and the highest value of an integer type, such as "int4" or "uint8"."""
    bits = int(dtype.removeprefix("u").removeprefix("int"))
    return (0, 2**bits - 1) if dtype.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def quantize(values: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Converts real values to the quantized type of `spec`, by rounding and clipping. NaN is treated as 0."""
    assert spec.quantization is not None
    rounded = np.rint(np.nan_to_num(values.astype(np.float64)) / spec.quantization.scale) + spec.quantization.zero_point
    return np.asarray(np.clip(rounded, *quantized_range(spec.dtype))).astype(spec.dtype)


def as_stored(values: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Quantizes float values if `spec` is quantized, and otherwise returns them unchanged."""
    return quantize(values, spec) if spec.quantization and values.dtype.kind == "f" else values


def as_real(stored: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Dequantizes a tensor's values if `spec` is quantized, and otherwise returns them unchanged."""
    return dequantize(stored, spec.quantization) if spec.quantization else stored


def dequantize(quantized: np.ndarray, quantization: Quantization, dtype: str = "float32") -> np.ndarray:
    real = (quantized.astype(np.float64) - quantization.zero_point) * quantization.scale
    return np.asarray(real).astype(numpy_dtype(dtype))
