"""Changes a draw a little, so that a search can approach a goal step by step."""

import math
from collections.abc import Mapping

import numpy as np

from tflite_testing._core.tensors import Tensors
from tflite_testing._reference.search.domains import Domain
from tflite_testing._reference.search.draws import NEAR


class Mutator:
    """Changes the inputs that have `domains`. It can only swap the others for those of another draw."""

    def __init__(self, domains: Mapping[str, Domain], random: np.random.Generator) -> None:
        self._domains, self._random = domains, random

    def mutated(self, parent: Tensors, other: Tensors, may_be_huge: bool) -> Tensors:
        """Returns `parent` with a part of one input changed, or with all of them changed in the same way."""
        random, names = self._random, list(parent)
        way, strength = int(random.integers(7)), math.exp(random.uniform(math.log(0.01), 0)) * random.choice([-1, 1])
        changes_all, sample = way < 3 and random.random() < 0.4, dict(parent)
        for name in names if changes_all else [names[random.integers(len(names))]]:
            values, others = parent[name], other[name] if other[name].shape == parent[name].shape else parent[name]
            if name not in self._domains or not values.size:
                sample[name] = values if changes_all else others
                continue
            changed = self._changed(self._domains[name], values.astype(float), others.astype(float), way, strength)
            changed = changed if changes_all else np.where(self._part(values.shape), changed, values)
            # An exact value counts only among whole numbers, as in `Draws.on_boundaries`.
            stays_whole = np.array_equal(values, np.rint(values)) and random.random() < 0.7
            sample[name] = self._domains[name].stored(np.rint(changed) if stays_whole else changed, may_be_huge)
        return sample

    def along(self, start: Tensors, end: Tensors, fraction: float, may_be_huge: bool) -> Tensors:
        """Returns the draw at that `fraction` of the way from `start` to `end`, which may be outside the two."""
        return end | {
            name: domain.stored(start[name] + fraction * np.subtract(end[name], start[name], dtype=float), may_be_huge)
            for name, domain in self._domains.items()
            if not np.array_equal(start[name], end[name])
        }

    def _changed(self, domain: Domain, values: np.ndarray, others: np.ndarray, way: int, strength: float) -> np.ndarray:
        """Returns the values scaled, moved towards `others`, noisy, shifted, replaced, on a boundary, or repeating."""
        random = self._random
        step = strength * (np.abs(values - domain.centre).mean() + 0.1 * domain.radius)
        if not domain.is_float:
            step = np.sign(step) * np.ceil(np.abs(step))
        if way == 0:
            return domain.scaled(values, math.exp(strength))
        if way == 1:
            return values + strength * (others - values)
        if way == 2:
            return values + step * random.normal(size=values.shape)
        if way == 4:
            return others
        spread = 1 + domain.is_float * 10 * NEAR * random.normal(size=values.shape)
        if way == 5 and domain.use.boundaries:
            beside = math.exp(strength / 4) if domain.is_float else 1
            return random.choice(domain.use.boundaries) * beside * spread
        return random.choice(values.ravel()) * spread if way == 6 and values.size > 1 else values + step

    def _part(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns a random mask that has, on each axis, everything, a single position, or a run of positions."""
        index = []
        for size in shape:
            start, stop = sorted(self._random.choice(size + 1, 2, replace=False))
            one = self._random.integers(size)
            index.append((slice(None), slice(one, one + 1), slice(start, stop))[self._random.integers(3)])
        mask = np.zeros(shape, bool)
        mask[tuple(index)] = True
        return mask
