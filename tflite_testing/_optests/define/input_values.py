"""The type, shape and values of a declared case's inputs."""

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._inputs.drawing import draw_integers, draw_reals
from tflite_testing._optests.define.declaration import Input
from tflite_testing._optests.define.saved_graph import as_array

_FLOAT_RANGE = (-4.0, 4.0)
_INTEGER_RANGE = (-100, 100)
_PLAIN_NUMBERS = {"f": tf.float32, "i": tf.int32, "c": tf.complex64}


def dtype_of(spec: Input) -> Any:
    if spec.dtype is not None:
        return tf.as_dtype(spec.dtype)
    if spec.values is None or callable(spec.values):
        return tf.float32
    found = np.asarray(spec.values).dtype
    if found.kind in "OSU":
        return tf.string
    return tf.as_dtype(found) if hasattr(spec.values, "dtype") else _PLAIN_NUMBERS.get(found.kind, tf.bool)


def shape_of(spec: Input, call: int = 0) -> tuple[int, ...]:
    if call and spec.resized is not None:
        return tuple(spec.resized)
    if spec.shape is None and (spec.values is None or callable(spec.values)):
        raise ValueError("an Input needs a shape, or an array of values")
    return np.shape(spec.values) if spec.shape is None else tuple(spec.shape)


def graph_shape(spec: Input) -> list[int | None]:
    first, later = shape_of(spec), shape_of(spec, 1)
    axes = range(len(first)) if spec.dynamic is True else spec.dynamic or ()
    dynamic = {axis % len(first) for axis in axes}
    return [None if axis in dynamic or size != later[axis] else size for axis, size in enumerate(first)]


def draw(spec: Input, rng: np.random.RandomState, call: int = 0) -> np.ndarray:
    dtype, shape = dtype_of(spec), shape_of(spec, call)
    if spec.state:
        return np.zeros(shape, dtype.as_numpy_dtype)
    if callable(spec.values):
        return as_array(spec.values(rng, shape), dtype).reshape(shape)
    if spec.values is not None:
        return np.resize(as_array(spec.values, dtype), shape)
    values: Any
    if dtype == tf.string:
        values = ["".join(rng.choice(list(string.ascii_letters), rng.randint(7))) for _ in range(math.prod(shape))]
    elif dtype.is_bool:
        values = rng.randint(2, size=shape)
    elif dtype.is_integer:
        values = _integers(spec, dtype, rng, shape)
    elif dtype.is_complex:
        values = _reals(spec, rng, shape) + 1j * _reals(spec, rng, shape)
    else:
        values = _reals(spec, rng, shape)
    return as_array(values, dtype).reshape(shape)


def _integers(spec: Input, dtype: Any, rng: np.random.RandomState, shape: tuple[int, ...]) -> np.ndarray:
    low, high = map(int, spec.range or (max(_INTEGER_RANGE[0], dtype.min), _INTEGER_RANGE[1]))
    if low < dtype.min or high > dtype.max:
        raise ValueError(f"the range {spec.range} does not fit in {dtype.name}")
    wide = np.uint64 if dtype.is_unsigned else np.int64
    return draw_integers(rng, shape, low, high, wide, spec.nonzero, spec.distinct)


def _reals(spec: Input, rng: np.random.RandomState, shape: tuple[int, ...]) -> np.ndarray:
    """Distinct values are drawn even if they are not used, or every archive's bytes would change."""
    draw_all = functools.partial(draw_reals, rng, shape, *(spec.range or _FLOAT_RANGE), spec.nonzero)
    distinct = draw_all(distinct=True)
    return distinct if spec.distinct else draw_all()


def snap_to_int8(samples: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The samples of one input, moved onto the int8 grid that calibration on them all gives."""
    low = min(float(sample.min(initial=0)) for sample in samples)
    high = max(float(sample.max(initial=0)) for sample in samples)
    if not 0 < high - low < math.inf:
        return list(samples)
    step = (high - low) / 255
    lowest = round(low / step)
    return [np.asarray(np.clip(np.round(sample / step), lowest, lowest + 255) * step, np.float32) for sample in samples]
