"""Seeded values for one input: random ones, zeros, and the hard kinds."""

import string
from collections.abc import Callable

import numpy as np

from tflite_testing._core.calls import ALL_ZERO
from tflite_testing._core.tensors import dequantize, is_inexact, numpy_dtype, quantize, string_array
from tflite_testing._inputs.patterns import draw_integers, draw_reals, structured
from tflite_testing._inputs.ranges import InputRange

Generator = np.random.Generator
_Pattern = Callable[[np.ndarray, InputRange, Generator], np.ndarray]

_LARGE, _TINY = 1000.0, 1e-6
_LONGEST_WORD = 8
_EDGE_STRINGS = ("", " ", "a b  c", "Ünïcode 文字", "0", "a" * 300)
_FLOAT16_MAX = 65504.0
NONFINITE_VALUES = (1e30, -1e30, np.inf, -np.inf, np.nan)


def _half(values: np.ndarray, random: Generator) -> np.ndarray:
    return random.random(values.shape) < 0.5


def _picked(choices: object, values: np.ndarray, random: Generator) -> np.ndarray:
    return random.choice(np.asarray(choices, values.dtype), values.shape)


def _scaled(factor: float, change: Callable[[np.ndarray], np.ndarray] = np.asarray) -> _Pattern:
    """Integers keep their range: they are often indices."""
    return lambda values, given, _: change(values) * factor if is_inexact(given.spec.dtype) else values


EDGE_PATTERNS: tuple[_Pattern, ...] = (
    lambda values, _, random: np.where(_half(values, random), 0, values),
    lambda values, _, random: _picked(values.ravel()[:3], values, random),  # Ties.
    lambda values, given, random: _picked([given.low, given.high], values, random),
    lambda values, given, _: np.full_like(values, given.low),
    lambda values, given, _: np.full_like(values, given.high),
    _scaled(0.5, lambda values: np.round(6 * values)),  # Halves, where rounding rules part.
    _scaled(_LARGE),
    _scaled(_LARGE, np.abs),
    _scaled(-_LARGE, np.abs),
    _scaled(_TINY),
)


def takes_nonfinite(given: InputRange) -> bool:
    return is_inexact(given.spec.dtype) and not given.bounded and given.values is None and given.grid is None


def synthesize(given: InputRange, shape: tuple[int, ...], kind: str, index: int, random: Generator) -> np.ndarray:
    """The `index`-th sample of a kind. Every other random image or sound has structure."""
    if given.values is not None:
        return np.asarray(random.choice(given.values, shape), given.values.dtype).reshape(shape)
    if given.spec.dtype == "string":
        return _strings(shape, kind, random)
    values = _reals(given, shape, kind, index, random)
    # Other integers are more often indices.
    if kind == "random" and given.spec.dtype.startswith(("float", "bfloat", "uint8", "int16")):
        share = structured(shape, random) if index % 2 and values.size else None
        if share is not None or given.by_feature:
            low, high = given.by_feature or (given.low, given.high)
            share = random.random(shape) if share is None else share
            values = low * (1 - share) + high * share
            values = values if is_inexact(given.spec.dtype) else np.rint(values)
    if given.spec.dtype.startswith("complex"):
        values = values + 1j * _reals(given, shape, "random" if kind == "nonfinite" else kind, index, random)
    if given.grid is not None and given.grid.quantization is not None:
        values = dequantize(quantize(values, given.grid), given.grid.quantization)
    return np.asarray(values).astype(numpy_dtype(given.spec.dtype), copy=False)


def _reals(given: InputRange, shape: tuple[int, ...], kind: str, index: int, random: Generator) -> np.ndarray:
    if is_inexact(given.spec.dtype):
        values = draw_reals(random, shape, given.low, given.high)
    else:
        dtype = np.dtype("uint8" if given.spec.dtype == "bool" else given.spec.dtype)
        values = draw_integers(random, shape, int(given.low), int(given.high), dtype)
    if kind == ALL_ZERO:
        return np.full_like(values, min(max(0, given.low), given.high))
    if kind == "edge" and values.size:
        values = np.asarray(EDGE_PATTERNS[index % len(EDGE_PATTERNS)](values, given, random))
        return np.clip(values, given.low, given.high) if given.bounded else values
    if kind == "nonfinite" and values.size and takes_nonfinite(given):
        # One special value to a sample, in a few places: any more, and every output would be NaN.
        special = NONFINITE_VALUES[index % len(NONFINITE_VALUES)]
        if given.spec.dtype == "float16" and np.isfinite(special):
            special = np.sign(special) * _FLOAT16_MAX
        values.flat[random.choice(values.size, min(4, 1 + values.size // 8), replace=False)] = special
    return values


def _strings(shape: tuple[int, ...], kind: str, random: Generator) -> np.ndarray:
    count = int(np.prod(shape))
    if kind == ALL_ZERO:
        return string_array([""] * count, shape)
    if kind == "edge":
        return string_array((_EDGE_STRINGS[i] for i in random.integers(len(_EDGE_STRINGS), size=count)), shape)
    letters = random.choice(np.frombuffer(string.ascii_lowercase.encode(), np.uint8), (count, _LONGEST_WORD))
    lengths = random.integers(1, _LONGEST_WORD, count, endpoint=True)
    return string_array((word[:length].tobytes() for word, length in zip(letters, lengths, strict=True)), shape)
