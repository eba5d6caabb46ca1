"""Generates random values: uniform numbers, and patterns that resemble images and audio.

The patterns exist because a network averages white noise away, and its outputs then hardly vary.

Op tests use the uniform numbers too. Their archives must have the same bytes under every NumPy release, so they pass
a RandomState, whose stream is frozen.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Random = np.random.Generator | np.random.RandomState

_NEAR_ZERO = 0.05  # Nonzero values stay at least this fraction of the largest bound away from zero.
_MIN_IMAGE_SIDE = 8
_MIN_AUDIO_LENGTH = 256
_TONES = 4


def draw_reals(
    random: Random, shape: Any, low: float, high: float, nonzero: bool = False, distinct: bool = False
) -> np.ndarray:
    """Returns uniform float64 values from `low` to `high`.

    `nonzero` leaves a gap around zero. `distinct` spaces the values well apart, so that they stay distinct in a narrow
    dtype.
    """
    count = math.prod(shape)
    fraction = (
        (random.permutation(count) + random.uniform(0.4, 0.6, count)) / max(count, 1)
        if distinct
        else random.random(count)
    )
    gap_scale = max(abs(low), abs(high)) if nonzero else 0
    gap_start, gap_end = np.clip(np.array([-1, 1]) * _NEAR_ZERO * gap_scale, low, high)
    # Computed in halves, since the width of a range may overflow.
    values = 2 * (low / 2 + fraction * (high / 2 - low / 2 - (gap_end - gap_start) / 2))
    return (np.where(values >= gap_start, values + (gap_end - gap_start), values) if nonzero else values).reshape(shape)


def draw_integers(
    random: Random, shape: Any, low: int, high: int, dtype: Any, nonzero: bool = False, distinct: bool = False
) -> np.ndarray:
    """Returns uniform integers from `low` to `high`, both included.

    Raises ValueError if the range has too few values to satisfy `nonzero` or `distinct`.
    """
    count = math.prod(shape)
    skips_zero = nonzero and low <= 0 <= high
    if distinct and count > high - low + (0 if skips_zero else 1):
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


def is_image(shape: Sequence[int | None]) -> bool:
    """Checks whether a shape looks like an image: 1, 3 or 4 channels, first or last, and sides of 8 or more."""
    return _image_axes(shape) is not None


def is_audio(shape: Sequence[int | None]) -> bool:
    """Checks whether a shape looks like audio: one axis of 256 or more, with at most a batch and two channels."""
    return _time_axis(shape) is not None


def structured(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray | None:
    """Returns a random image or audio signal with values from 0 to 1, or None if the shape looks like neither."""
    if (axes := _image_axes(shape)) is not None:
        return _synthetic_image(shape, axes, random)
    return None if (axis := _time_axis(shape)) is None else _synthetic_audio(shape, axis, random)


def _image_axes(shape: Sequence[int | None]) -> tuple[int, int] | None:
    """Returns the height and width axes of a shape, or None if the shape does not look like an image."""
    if len(shape) not in (3, 4):
        return None
    for channels, axes in ((-1, (-3, -2)), (-3, (-2, -1))):
        is_batch = channels == -len(shape) and shape[0] == 1  # [1, steps, features] is a sequence, not an image.
        if (
            shape[channels] in (1, 3, 4)
            and not is_batch
            and all((shape[axis] or _MIN_IMAGE_SIDE) >= _MIN_IMAGE_SIDE for axis in axes)
        ):
            return axes
    return None


def _time_axis(shape: Sequence[int | None]) -> int | None:
    """Returns the time axis of a shape, or None if the shape does not look like audio."""
    axis = min(len(shape) - 1, 1) if shape[-1:] in ((1,), (2,), [1], [2]) else len(shape) - 1
    others = [size for position, size in enumerate(shape) if position not in (0, axis)]
    is_long = 0 < len(shape) <= 3 and (shape[axis] or _MIN_AUDIO_LENGTH) >= _MIN_AUDIO_LENGTH
    return axis if is_long and all(size in (1, 2) for size in others) else None


def _synthetic_image(shape: tuple[int, ...], axes: tuple[int, int], random: np.random.Generator) -> np.ndarray:
    """Returns an image made of randomly coloured patches of every size, down to single pixels."""
    values, cells = np.zeros(shape), 1
    while cells < 2 * max(shape[axis] for axis in axes):
        coarse = list(shape)
        for axis in axes:
            coarse[axis] = min(cells + 1, shape[axis])
        layer = (random.random(coarse) - 0.5) * random.random()
        for axis in axes:
            positions = (np.arange(shape[axis]) * (coarse[axis] - 1) + random.integers(shape[axis])) // shape[axis]
            layer = layer if coarse[axis] == shape[axis] else layer.take(positions, axis)
        values, cells = values + layer, cells * 3
    return np.clip(values + 0.5, 0, 1)


def _synthetic_audio(shape: tuple[int, ...], axis: int, random: np.random.Generator) -> np.ndarray:
    """Returns an audio signal made of a few tones that swell and fade, plus a little noise."""
    time = np.arange(shape[axis]).reshape([-1 if position == axis else 1 for position in range(len(shape))])
    per_channel = [1 if position == axis else size for position, size in enumerate(shape)]
    values = (random.random(shape) - 0.5) * 0.1
    for _ in range(_TONES):
        frequency, envelope_rate = (
            np.pi * random.random(per_channel) ** 3,
            4 * np.pi * random.random(per_channel) / shape[axis],
        )
        envelope = np.sin(envelope_rate * time + 2 * np.pi * random.random(per_channel))
        values += np.sin(frequency * time) * envelope * random.random(per_channel) * 0.9 / _TONES
    return np.clip(values * (0.3 + 0.7 * random.random()) + 0.5, 0, 1)
