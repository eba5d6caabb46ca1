"""What the stages hand to each other: tensors by name, their descriptions, and their codes if they are quantized."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

Tensors = dict[str, np.ndarray]

DEFAULT_SIGNATURE = "serving_default"
_name_of = functools.cache(lambda dtype: dtype.name)  # NumPy works it out anew each time.


@dataclass(frozen=True)
class Quantization:
    """real = scale * (code - zero_point)."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. `dtype` is NumPy's name or "string"; a shape of None has unknown rank."""

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None
    quantization: Quantization | None = None
    aliases: tuple[str, ...] = ()
    quantized_dtype: str | None = None  # The stored type of a quantized tensor that is described by its real values.
    calibrated_range: tuple[float, float] | None = field(default=None, compare=False)  # Of a float input.

    def describe(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}"

    def real_range(self, dtype: str = "float32") -> tuple[float, float]:
        """Of a quantized tensor: what its lowest and its highest code stand for."""
        assert self.quantization is not None
        low, high = dequantize(
            np.array(quantized_range(self.quantized_dtype or self.dtype)), self.quantization, dtype
        ).tolist()
        return low, high


@dataclass(frozen=True)
class Signature:
    key: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]


def format_shape(shape: Iterable[int | None] | None) -> str:
    return "[...]" if shape is None else f"[{','.join('?' if size is None else str(size) for size in shape)}]"


def shapes_conflict(first: Sequence[int | None], second: Sequence[int | None]) -> bool:
    """Whether no tensor could have both shapes."""
    return len(first) != len(second) or any(
        None not in pair and pair[0] != pair[1] for pair in zip(first, second, strict=True)
    )


def numpy_dtype(name: str) -> np.dtype:
    """Strings are object arrays of bytes: NumPy's own string types drop trailing zero bytes."""
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(object if name == "string" else name)


def dtype_name(array: np.ndarray) -> str:
    return "string" if array.dtype.kind in "OSU" else _name_of(array.dtype)


def is_inexact(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat", "complex"))


def is_integer(dtype: str) -> bool:
    return dtype.startswith(("int", "uint"))


def string_array(values: Iterable[bytes | str], shape: tuple[int, ...]) -> np.ndarray:
    encoded = [value.encode() if isinstance(value, str) else bytes(value) for value in values]
    return np.array(encoded, dtype=object).reshape(shape)


def pack_strings(array: np.ndarray) -> bytes:
    """TFLite's layout of a string tensor: an int32 count, count + 1 int32 offsets from the start, the bytes."""
    values = string_array(array.flat, (array.size,))
    offsets = itertools.accumulate(map(len, values), initial=4 * (len(values) + 2))
    return np.array([len(values), *offsets], "<i4").tobytes() + b"".join(values)


def unpack_strings(packed: bytes, shape: tuple[int, ...] = (-1,)) -> np.ndarray:
    """The inverse of pack_strings. Raises ValueError if the bytes are not in that layout."""
    count = int(np.frombuffer(packed, "<u4", 1)[0])
    offsets = np.frombuffer(packed, "<u4", count + 1, offset=4).tolist()
    if offsets != sorted(offsets) or offsets[-1] > len(packed):
        raise ValueError("a string tensor's offsets lie outside its bytes")
    return string_array((packed[start:end] for start, end in itertools.pairwise(offsets)), shape)


def quantized_range(dtype: str) -> tuple[int, int]:
    bits = int(dtype.removeprefix("u").removeprefix("int"))
    return (0, 2**bits - 1) if dtype.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def quantize(values: np.ndarray, spec: TensorSpec) -> np.ndarray:
    assert spec.quantization is not None
    codes = np.rint(np.nan_to_num(values.astype(np.float64)) / spec.quantization.scale) + spec.quantization.zero_point
    return np.asarray(np.clip(codes, *quantized_range(spec.dtype))).astype(spec.dtype)


def as_stored(values: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Real values as a tensor holds them: as codes if it is quantized."""
    return quantize(values, spec) if spec.quantization and values.dtype.kind == "f" else values


def as_real(stored: np.ndarray, spec: TensorSpec) -> np.ndarray:
    return dequantize(stored, spec.quantization) if spec.quantization else stored


def dequantize(codes: np.ndarray, quantization: Quantization, dtype: str = "float32") -> np.ndarray:
    return np.asarray((codes.astype(np.float64) - quantization.zero_point) * quantization.scale).astype(
        numpy_dtype(dtype)
    )
