"""Generates seeded values for one input: random, all-zero, edge-case or nonfinite.

Edge cases and nonfinite values are opt-in, because correct models differ on them. For example, builtin kernels clamp
infinities.
"""

import string
from collections.abc import Callable
from dataclasses import replace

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


def _random_mask(values: np.ndarray, random: Generator) -> np.ndarray:
    return random.random(values.shape) < 0.5


def _pick_from(choices: object, values: np.ndarray, random: Generator) -> np.ndarray:
    return random.choice(np.asarray(choices, values.dtype), values.shape)


def _scaled(factor: float, change: Callable[[np.ndarray], np.ndarray] = np.asarray) -> _Pattern:
    """Returns a pattern that applies `change` and multiplies by `factor`. It skips integers, often used as indices."""
    return lambda values, input_range, _: change(values) * factor if is_inexact(input_range.spec.dtype) else values


# Each pattern turns uniform random values into one edge-case sample.
EDGE_PATTERNS: tuple[_Pattern, ...] = (
    lambda values, _, random: np.where(_random_mask(values, random), 0, values),  # Zeros among other values.
    lambda values, _, random: _pick_from(values.ravel()[:3], values, random),  # Ties.
    lambda values, input_range, random: _pick_from([input_range.low, input_range.high], values, random),
    lambda values, input_range, _: np.full_like(values, input_range.low),
    lambda values, input_range, _: np.full_like(values, input_range.high),
    _scaled(0.5, lambda values: np.round(6 * values)),  # Halves, on which rounding modes disagree.
    _scaled(_LARGE),
    _scaled(_LARGE, np.abs),
    _scaled(-_LARGE, np.abs),
    _scaled(_TINY),
)


def takes_nonfinite(input_range: InputRange) -> bool:
    """Checks whether an input may get NaN, inf and huge values: it is an unquantized float with no user limits."""
    return (
        is_inexact(input_range.spec.dtype)
        and not input_range.bounded
        and input_range.values is None
        and input_range.grid is None
        and not input_range.pattern
    )


def synthesize(input_range: InputRange, shape: tuple[int, ...], kind: str, index: int, random: Generator) -> np.ndarray:
    """Generates one input's value for the `index`-th sample of a kind.

    If the shape looks like an image or audio, every other random sample is a pattern instead of white noise.
    """
    if input_range.values is not None:
        return np.asarray(random.choice(input_range.values, shape), input_range.values.dtype).reshape(shape)
    if input_range.spec.dtype == "string":
        return _strings(shape, kind, random)
    if input_range.pattern:
        return np.asarray(_ids_or_mask(input_range, shape, kind, index, random), numpy_dtype(input_range.spec.dtype))
    values = _numbers(input_range, shape, kind, index, random)
    # Integers other than uint8 and int16 are usually indices, and not images or audio.
    if kind == "random" and input_range.spec.dtype.startswith(("float", "bfloat", "uint8", "int16")):
        fraction = structured(shape, random) if index % 2 and values.size else None
        if fraction is not None or input_range.by_feature:
            low, high = input_range.by_feature or (input_range.low, input_range.high)
            fraction = random.random(shape) if fraction is None else fraction
            values = low * (1 - fraction) + high * fraction
            values = values if is_inexact(input_range.spec.dtype) else np.rint(values)
    if input_range.spec.dtype.startswith("complex"):
        values = values + 1j * _numbers(input_range, shape, "random" if kind == "nonfinite" else kind, index, random)
    if input_range.grid is not None and input_range.grid.quantization is not None:
        values = dequantize(quantize(values, input_range.grid), input_range.grid.quantization)
    return np.asarray(values).astype(numpy_dtype(input_range.spec.dtype), copy=False)


def _numbers(input_range: InputRange, shape: tuple[int, ...], kind: str, index: int, random: Generator) -> np.ndarray:
    """Generates real or integer values of a kind. The all-zero kind gives the value nearest to zero in the range."""
    if is_inexact(input_range.spec.dtype):
        values = draw_reals(random, shape, input_range.low, input_range.high)
    else:
        dtype = np.dtype("uint8" if input_range.spec.dtype == "bool" else input_range.spec.dtype)
        values = draw_integers(random, shape, int(input_range.low), int(input_range.high), dtype)
    if kind == ALL_ZERO:
        return np.full_like(values, min(max(0, input_range.low), input_range.high))
    if kind == "edge" and values.size:
        values = np.asarray(EDGE_PATTERNS[index % len(EDGE_PATTERNS)](values, input_range, random))
        return np.clip(values, input_range.low, input_range.high) if input_range.bounded else values
    if kind == "nonfinite" and values.size and takes_nonfinite(input_range):
        # Put one special value in only a few elements. With more, every output would be NaN.
        special = NONFINITE_VALUES[index % len(NONFINITE_VALUES)]
        if input_range.spec.dtype == "float16" and np.isfinite(special):
            special = np.sign(special) * _FLOAT16_MAX
        values.flat[random.choice(values.size, min(4, 1 + values.size // 8), replace=False)] = special
    return values


def _ids_or_mask(
    input_range: InputRange, shape: tuple[int, ...], kind: str, index: int, random: Generator
) -> np.ndarray:
    """Generates indices, whatever their dtype, or a mask. In turn, a mask keeps a prefix, everything, or any part.

    A mask always keeps the first position, since models do not define attention or pooling over nothing.
    """
    if input_range.pattern == "whole":
        as_integers = replace(input_range, spec=replace(input_range.spec, dtype="int64"), bounded=True)
        ids = _numbers(as_integers, shape, kind, index, random)
        low, high = input_range.by_feature or (input_range.low, input_range.high)
        return low + (ids - low) % (high - low + 1) if input_range.by_feature else ids
    axis = max((axis for axis, size in enumerate(shape) if size > 1), default=None)
    if axis is None:  # A single value is a switch.
        return np.full(shape, kind == ALL_ZERO or index % 4 < 3)
    if kind == ALL_ZERO or index % 3 == 1:
        return np.ones(shape)
    positions = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
    if index % 3 == 0:
        return positions <= random.integers(shape[axis], size=(*shape[:axis], 1, *shape[axis + 1 :]))
    return (positions == 0) | (random.random(shape) < 0.6)


def _strings(shape: tuple[int, ...], kind: str, random: Generator) -> np.ndarray:
    count = int(np.prod(shape))
    if kind == ALL_ZERO:
        return string_array([""] * count, shape)
    if kind == "edge":
        return string_array((_EDGE_STRINGS[i] for i in random.integers(len(_EDGE_STRINGS), size=count)), shape)
    letters = random.choice(np.frombuffer(string.ascii_lowercase.encode(), np.uint8), (count, _LONGEST_WORD))
    lengths = random.integers(1, _LONGEST_WORD, count, endpoint=True)
    return string_array((word[:length].tobytes() for word, length in zip(letters, lengths, strict=True)), shape)
