"""Helpers that define the models of the `rare` part: their inputs, their bugs and the calls that show them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, RareModel, WeightEdit, tf


def rare_in(
    models: dict[str, RareModel], /, *bugs: Bug, quantization: str | None = None, **inputs: Any
) -> Callable[[Any], None]:
    def register(function: Any) -> None:
        models[function.__name__] = RareModel(function, inputs, bugs, quantization)

    return register


def floats(*shape: int | None) -> Any:
    return tf.TensorSpec(shape, tf.float32)


def ints(*shape: int | None) -> Any:
    return tf.TensorSpec(shape, tf.int32)


def once(**inputs: Any) -> list[Call]:
    return [inputs]


def wave(*shape: int, phase: float = 0) -> np.ndarray:
    return np.sin(0.7 * np.arange(np.prod(shape)) + phase).reshape(shape)


def frames(count: int, width: int, gain: float = 1, offset: float = 0) -> list[Call]:
    return [{"x": gain * wave(1, width, phase=step) + offset} for step in range(count)]


def scaled(index: Any, factor: float) -> WeightEdit:
    def edit(values: np.ndarray) -> None:
        values[index] *= factor

    return edit


def swapped(first: int, second: int) -> WeightEdit:
    def edit(values: np.ndarray) -> None:
        values[[first, second]] = values[[second, first]]

    return edit


def as_float(x: Any) -> Any:
    return tf.cast(x, tf.float32)


def clamp(x: Any, low: Any, high: Any) -> Any:
    return tf.minimum(tf.maximum(x, low), high)
