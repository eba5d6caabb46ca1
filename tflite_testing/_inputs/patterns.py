"""Samples with the structure of images and audio. A network averages white noise away, and then hardly moves.

Uniform numbers, for model tests and op tests alike.

An archive must have the same bytes under every NumPy, so op tests draw from a RandomState, whose stream is frozen.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Random = np.random.Generator | np.random.RandomState
_NEAR_ZERO = 0.05


def draw_reals(
    random: Random, shape: Any, low: float, high: float, nonzero: bool = False, distinct: bool = False
) -> np.ndarray:
    """In float64. Distinct values are also well apart, so that they stay distinct in a narrow type."""
    count = math.prod(shape)
    share = (
        (random.permutation(count) + random.uniform(0.4, 0.6, count)) / max(count, 1)
        if distinct
        else random.random(count)
    )
    gap_start, gap_end = np.clip(np.array([-1, 1]) * _NEAR_ZERO * max(abs(low), abs(high)) * nonzero, low, high)
    # In halves, since the width of a range may overflow.
    values = 2 * (low / 2 + share * (high / 2 - low / 2 - (gap_end - gap_start) / 2))
    return (np.where(values >= gap_start, values + (gap_end - gap_start), values) if nonzero else values).reshape(shape)


def draw_integers(
    random: Random, shape: Any, low: int, high: int, dtype: Any, nonzero: bool = False, distinct: bool = False
) -> np.ndarray:
    """Both bounds are included. Raises ValueError if the range has too few values."""
    count = math.prod(shape)
    if distinct and count > high - low + (not (nonzero and low <= 0 <= high)):
        raise ValueError(f"the range {low, high} has fewer than {count} distinct values")
    if nonzero and low == high == 0:
        raise ValueError("the range (0, 0) has no nonzero value")
    draw: Any = random.integers if isinstance(random, np.random.Generator) else random.randint
    values = np.empty(0, dtype)
    while len(values) < count:
        values = np.append(values, draw(low, high + 1, count, dtype))
        if nonzero:
            values = values[values != 0]
        if distinct:
            values = values[np.sort(np.unique(values, return_index=True)[1])]
    return values[:count].reshape(shape)


_SMALLEST_IMAGE = 8
_SHORTEST_AUDIO = 256
_TONES = 4


def is_image(shape: Sequence[int | None]) -> bool:
    return _image_axes(shape) is not None


def is_audio(shape: Sequence[int | None]) -> bool:
    """One long axis, beside a batch and one or two channels."""
    return _time_axis(shape) is not None


def structured(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray | None:
    """Values from 0 to 1, or None for a shape of neither kind."""
    if (axes := _image_axes(shape)) is not None:
        return _picture(shape, axes, random)
    return None if (axis := _time_axis(shape)) is None else _sound(shape, axis, random)


def _image_axes(shape: Sequence[int | None]) -> tuple[int, int] | None:
    for channels, axes in ((-1, (-3, -2)), (-3, (-2, -1))) if len(shape) in (3, 4) else ():
        is_batch = channels == -len(shape) and shape[0] == 1  # Of one sequence.
        if (
            shape[channels] in (1, 3, 4)
            and not is_batch
            and all((shape[axis] or _SMALLEST_IMAGE) >= _SMALLEST_IMAGE for axis in axes)
        ):
            return axes
    return None


def _time_axis(shape: Sequence[int | None]) -> int | None:
    axis = min(len(shape) - 1, 1) if shape[-1:] in ((1,), (2,), [1], [2]) else len(shape) - 1
    others = [size for position, size in enumerate(shape) if position not in (0, axis)]
    is_long = 0 < len(shape) <= 3 and (shape[axis] or _SHORTEST_AUDIO) >= _SHORTEST_AUDIO
    return axis if is_long and all(size in (1, 2) for size in others) else None


def _picture(shape: tuple[int, ...], axes: tuple[int, int], random: np.random.Generator) -> np.ndarray:
    """Patches of every size, each with its own colour, down to the grain of single pixels."""
    values, cells = np.zeros(shape), 1
    while cells < 2 * max(shape[axis] for axis in axes):
        coarse = list(shape)
        for axis in axes:
            coarse[axis] = min(cells + 1, shape[axis])
        layer = (random.random(coarse) - 0.5) * random.random()
        for axis in axes:
            places = (np.arange(shape[axis]) * (coarse[axis] - 1) + random.integers(shape[axis])) // shape[axis]
            layer = layer if coarse[axis] == shape[axis] else layer.take(places, axis)
        values, cells = values + layer, cells * 3
    return np.clip(values + 0.5, 0, 1)


def _sound(shape: tuple[int, ...], axis: int, random: np.random.Generator) -> np.ndarray:
    """Tones that swell and fade, over a little noise."""
    time = np.arange(shape[axis]).reshape([-1 if position == axis else 1 for position in range(len(shape))])
    single = [1 if position == axis else size for position, size in enumerate(shape)]
    values = (random.random(shape) - 0.5) * 0.1
    for _ in range(_TONES):
        pitch, pace = np.pi * random.random(single) ** 3, 4 * np.pi * random.random(single) / shape[axis]
        swell = np.sin(pace * time + 2 * np.pi * random.random(single))
        values += np.sin(pitch * time) * swell * random.random(single) * 0.9 / _TONES
    return np.clip(values * (0.3 + 0.7 * random.random()) + 0.5, 0, 1)
