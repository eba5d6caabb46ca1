"""A tensor's values as an archive's text has them: flattened, and joined by commas."""

import re

import numpy as np

from tflite_testing._core.tensors import dtype_name, is_inexact, numpy_dtype, pack_strings, unpack_strings

# The fewest digits that always give the value back.
_FORMATS = {"float64": "%.17g,", "complex64": "%.9g%+.9gj,", "complex128": "%.17g%+.17gj,"}
_ZERO_DECIMALS = re.compile(r"\.0*(?=\s*(,|$))")


def format_values(array: np.ndarray) -> str:
    dtype = dtype_name(array)
    if dtype == "string":
        return pack_strings(array).hex()
    flat = array.ravel()
    if dtype.startswith("complex"):
        flat = np.stack([flat.real, flat.imag], axis=1).ravel()
    one_value = _FORMATS.get(dtype, "%.9g," if is_inexact(dtype) else "%d,")
    # One formatting call for the whole tensor is several times faster than one for each value.
    return (one_value * array.size % tuple(flat.tolist()))[:-1]


def parse_values(text: str, dtype: str) -> np.ndarray:
    """A flat array of `dtype`, or of float64 for numbers that the integer or boolean `dtype` cannot hold.

    Raises ValueError for text that is not such a list.
    """
    if dtype == "string":
        return unpack_strings(bytes.fromhex(text))
    if not text.strip():
        return np.empty(0, numpy_dtype(dtype))
    if dtype.startswith("complex"):
        return np.array([complex(word) for word in text.split(",")], dtype)
    if is_inexact(dtype):
        with np.errstate(over="ignore"):
            return np.array(text.split(","), np.float64).astype(numpy_dtype(dtype))
    integers = _parse_integers(text)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if integers is None or min(integers) < low or max(integers) > high:
        return np.array(text.split(","), np.float64)
    return np.array(integers, dtype)


def _parse_integers(text: str) -> list[int] | None:
    """Never by way of a float, which would lose the last digits of a 64-bit value."""
    try:
        return list(map(int, _ZERO_DECIMALS.sub("", text).split(",")))
    except ValueError:
        return None


def format_sizes(shape: tuple[int, ...]) -> str:
    return ",".join(map(str, shape))


def parse_sizes(text: str) -> tuple[int, ...]:
    sizes = tuple(int(word) for word in text.split(",")) if text.strip() else ()
    if any(size < 0 for size in sizes):
        raise ValueError(f"the shape {text} has a negative size")
    return sizes
