"""Uniform numbers, for model tests and op tests alike.

An archive must have the same bytes under every NumPy, so op tests draw from a RandomState, whose stream is frozen.
"""

import math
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
