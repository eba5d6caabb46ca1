"""Parameter grids, and the text by which a label names one of their points."""

import itertools
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Grid = list[dict[str, Any]]
Condition = Callable[["Parameters"], Any]


class Parameters:
    """One point of a grid, by attribute. A parameter that only another grid of the set has is None."""

    def __init__(self, values: Mapping[str, Any], seed_text: str = "") -> None:
        self.__dict__.update(values)
        self._seed_text = seed_text
        self._rng: np.random.RandomState | None = None

    @property
    def rng(self) -> np.random.RandomState:
        """The case's own generator. Its stream is the same in every NumPy release."""
        if self._rng is None:
            self._rng = np.random.RandomState(zlib.crc32(self._seed_text.encode()))
        return self._rng

    def __getattr__(self, name: str) -> Any:
        known = ", ".join(key for key in self.__dict__ if not key.startswith("_"))
        raise AttributeError(f"no grid of the set has the parameter {name!r} (they have: {known})")


def grid(where: Condition | None = None, **axes: Sequence[Any]) -> Grid:
    """Every combination of the axes' values for which `where(p)` holds."""
    for name, values in axes.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise TypeError(f"the axis {name} must be a list of at least one value, such as {name}=[{values!r}]")
    points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return [point for point in points if where is None or where(Parameters(point))]


def pairwise(where: Condition | None = None, **axes: Sequence[Any]) -> Grid:
    """A small part of `grid(...)` in which each two values of different axes still meet."""
    points = grid(where, **axes)
    if len(axes) < 3:
        return points
    positions = [{id(value): position for position, value in enumerate(values)} for values in axes.values()]
    sizes = [len(values) for values in axes.values()]
    rows = np.array([[seen[id(v)] for seen, v in zip(positions, point.values(), strict=True)] for point in points])
    # Each pair of values gets a number, and each point a row of the pairs that it holds.
    span = max(sizes)
    pairs = np.stack(
        [
            (number * span + rows[:, first]) * span + rows[:, second]
            for number, (first, second) in enumerate(itertools.combinations(range(len(sizes)), 2))
        ],
        axis=1,
    )
    missing = np.ones(pairs.max() + 1, bool)
    chosen = []
    while (gains := missing[pairs].sum(axis=1)).any():
        chosen.append(int(gains.argmax()))
        missing[pairs[chosen[-1]]] = False
    return [points[index] for index in sorted(chosen)]


def spell(value: Any) -> str:
    """A value as a label has it: its repr without spaces, and without an address, which differs between runs."""
    return re.sub(r"\s+", "", re.sub(r" at 0x[0-9a-f]+", "", repr(value)))


def spell_point(point: Mapping[str, Any]) -> str:
    return ",".join(f"{name}={spell(point[name])}" for name in sorted(point))
