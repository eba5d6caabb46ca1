"""Generates the candidate samples of a search: other magnitudes, integers and lengths than the random samples have."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from tflite_testing._core.tensors import Tensors, dequantize, is_integer, numpy_dtype, quantize
from tflite_testing._inputs.learning import InputUse
from tflite_testing._inputs.ranges import InputRange
from tflite_testing._inputs.samples import Samples
from tflite_testing._inputs.shapes import Shapes

# Floats are scaled by factors in this range. Every search tries the listed ones, the most telling first.
_MIN_FACTOR, _MAX_FACTOR = 1e-3, 30.0
_HUGE_FACTOR = 1e4  # A mutation that approaches a threshold may scale them this far.
_STEADY_FACTORS, _RANDOM_STEADY_DRAWS = (0.9, -0.9, 5.0, -5.0), 8
_PLANNED_FACTORS = (5.0, 1e-3, 25.0, 0.05, 2.0)
_USUAL_FACTORS = (0.25, 1.001)  # A sample with magnitudes outside these factors is extreme.
_PLANNED_LENGTHS = (33, 130)
_MAX_LENGTH = 1100  # Attention takes memory by the square of the length. Longer ones must be near a usual length.
_UNTIED_DRAWS = 6
# Floats are tried this near to each side of a boundary, relative to its size, and at this multiple of it.
_NEAR, _BEYOND = 1e-3, 1.3
_BOUNDARY_FACTORS = (1.5, 4.0)  # Whole inputs are scaled up to these multiples of their largest boundary.
_FEW_VALUES = 64  # A larger input gets a chosen value in only half of its elements.
_MAX_INTEGER = 1 << 20


class Draws:
    """Generates candidate samples for one signature.

    `uses` says what the model does with each input. `limits` are ranges that float inputs must not leave, besides
    those that the user gave. No two floats of a draw are equal, since correct kernels break ties differently.
    """

    def __init__(
        self, samples: Samples, uses: Mapping[str, InputUse], limits: Mapping[str, tuple[float, float]], seed: int
    ) -> None:
        self._samples, self._uses, self._random = samples, uses, np.random.default_rng(seed)
        self._numbers = itertools.count()
        ranges = {name: given for name, given in samples.ranges.items() if given.values is None and not given.pattern}
        self._floats = {name: given for name, given in ranges.items() if given.spec.dtype in ("float32", "float64")}
        self._limits = dict(limits) | {
            name: (given.low, given.high) for name, given in self._floats.items() if given.bounded or given.grid
        }
        self._integers = {
            name: given
            for name, given in samples.ranges.items()
            if is_integer(given.spec.dtype) and given.values is None and not given.bounded and not uses[name].is_closed
        }
        self._shapes = min(samples.shapes, key=lambda shapes: (not _has_several(shapes, samples), _size(shapes)))

    @property
    def can_steer(self) -> bool:
        """Whether any input has a wide choice of values, so that mutating a draw can bring it nearer to a goal."""
        return bool(self._floats or self._integers)

    def usual(self, shapes: Shapes | None = None) -> Tensors:
        """Returns a new sample like the test's random ones."""
        return self._samples.draw("random", next(self._numbers), shapes or self._shapes, "search")

    def planned_values(self) -> Iterator[Tensors]:
        """Yields a draw for each of a few magnitudes. A bug may have removed the very op that would ask for one."""
        for factor, integer in itertools.zip_longest(_PLANNED_FACTORS, (100_000, 2000)):
            sample = self.usual()
            floats = [name for name in self._floats if factor < 1 or name not in self._limits]
            integers = list(self._integers) if integer else []
            sample |= {name: self._stored(name, self._scaled(name, sample[name], factor)) for name in floats}
            sample |= {
                name: self._whole(name, self._random.uniform(0, integer, sample[name].shape)) for name in integers
            }
            if floats or integers:
                yield sample

    def planned_shapes(self, hints: Sequence[int]) -> Iterator[Shapes]:
        """Yields longer shapes, among them the lengths in `hints`, and shapes in which the inputs' lengths differ."""
        axes = _length_axes(self._samples)
        if not axes:
            return
        usual = max(shapes[name][axis] for shapes in self._samples.shapes for name in axes for axis in axes[name])
        is_batch = all(listed == [0] for listed in axes.values())
        lengths = [*sorted(hints, reverse=True)[:4], *_PLANNED_LENGTHS[: 1 if is_batch else None]]
        for length in dict.fromkeys([*lengths, *([] if is_batch else [3 * usual])]):
            if usual < length <= max(_MAX_LENGTH, 4 * usual):
                yield self._with_lengths(axes, dict.fromkeys(axes, length))
        for _ in range(_UNTIED_DRAWS if len(axes) > 1 else 0):
            # Neither length is 1, which would broadcast.
            pair = self._random.choice(np.arange(2, 10), 2, replace=False) * max(usual // 16, 1)
            is_second = self._random.permutation(len(axes)) < self._random.integers(1, len(axes))
            yield self._with_lengths(axes, dict(zip(axes, pair[is_second.astype(int)].tolist(), strict=True)))

    def beside_boundaries(self) -> Iterator[Tensors]:
        """Yields draws on the scale of each input's boundaries, and draws just below and above each of them."""
        for name in self._floats:
            for factor in (factor * self._boundary_factor(name) for factor in _BOUNDARY_FACTORS):
                if factor > max(_PLANNED_FACTORS) and name not in self._limits:
                    sample = self.usual()
                    yield sample | {name: self._stored(name, self._scaled(name, sample[name], factor))}
        for name in self._floats:
            low, high = self._limits.get(name, (-math.inf, math.inf))
            for value in np.outer(self._uses[name].boundaries, (1 - _NEAR, 1 + _NEAR, _BEYOND)).flat:
                if value and low < value < high:
                    spread = 1 + _NEAR / 2 * self._random.uniform(-1, 1, self._shapes[name])
                    yield self._partly(name, self._stored(name, value * spread))
        for name in self._integers:
            yield from self._with_each(name, _whole_neighbours(self._uses[name].boundaries))

    def beside_tables(self) -> Iterator[Tensors]:
        """Yields draws with ids just outside each table, which a model may clamp or treat as padding or as unknown."""
        for name, use in self._uses.items():
            given = self._samples.ranges[name]
            if use.lookups and given.pattern and not given.bounded:
                ends = [int(given.low) - 1, int(given.high) + 1, 2 * int(given.high) + 2]
                yield from self._with_each(name, dict.fromkeys([*ends, *_whole_neighbours(use.boundaries)]))

    def steady(self) -> Iterator[Tensors]:
        """Yields draws to hold for many calls: first with all floats near one end of a range, then random ones."""
        for factor in _STEADY_FACTORS if self._floats else ():
            sample = self.usual()
            for name in self._floats:
                unit = factor * self._random.uniform(0.8, 1.1, sample[name].shape)
                sample[name] = self._stored(name, self._centre(name) + unit * self._radius(name))
            yield sample
        yield from (self.random() for _ in range(_RANDOM_STEADY_DRAWS))

    def with_values(self, name: str, values: Sequence[int | bytes], columns: Sequence[int] | None = None) -> Tensors:
        """Returns a usual sample in which the input `name` cycles through the given values, in some or all columns."""
        sample = self.usual(max(self._samples.shapes, key=_size) if len(values) > 1 else None)
        changed, part = sample[name].copy(), (..., list(columns)) if columns else ...
        changed[part] = np.resize(np.array(values, changed.dtype), changed[part].shape)
        return sample | {name: changed}

    def fits(self, name: str, value: int) -> bool:
        """Returns whether an input may have an integer value, given its type and any range that the user gave."""
        given = self._samples.ranges[name]
        if given.bounded or not is_integer(given.spec.dtype):
            return not given.bounded or given.low <= value <= given.high
        return np.iinfo(given.spec.dtype).min <= value <= np.iinfo(given.spec.dtype).max

    def random(self) -> Tensors:
        """Returns a draw in which most inputs have a random magnitude and distribution."""
        sample, random = self.usual(), self._random
        factor = self._factor()
        for name in self._floats:
            if random.random() < 0.8:
                values = self._reshaped_distribution(name, sample[name])
                own = factor if random.random() < 0.6 else self._factor(self._largest_factor(name))
                sample[name] = self._stored(name, self._scaled(name, values, own))
        for name in self._integers:
            if random.random() < 0.6:
                sample[name] = self._whole(name, self._random_integers(name, sample[name].shape))
        return sample

    def mutated(self, parent: Tensors, other: Tensors, may_be_huge: bool) -> Tensors:
        """Returns a draw near `parent`: rescaled, with noise added, or moved towards or away from `other`."""
        random, sample = self._random, dict(parent)
        way, strength = random.integers(3), math.exp(random.uniform(math.log(0.01), 0)) * random.choice([-1, 1])
        for name in (*self._floats, *self._integers):
            values = parent[name].astype(np.float64)
            if way == 0:
                values = self._scaled(name, values, math.exp(strength))
            elif way == 1 and other[name].shape == values.shape and other is not parent:
                values = values + strength * (other[name] - values)
            elif values.size:
                spread = np.abs(values - self._centre(name)).mean() + (name in self._integers)
                values = values + strength * spread * random.normal(size=values.shape)
            sample[name] = (
                self._stored(name, values, may_be_huge) if name in self._floats else self._whole(name, values)
            )
        return sample

    def is_huge(self, sample: Tensors) -> bool:
        """Returns whether a draw has larger floats than any that is not a mutation."""
        return any(
            self._relative_magnitude(name, sample[name]) > 1.01 * self._largest_factor(name) for name in self._floats
        )

    def is_extreme(self, sample: Tensors) -> bool:
        """Returns whether any number in a draw is much larger or smaller than those of the random samples."""
        magnitudes = (self._relative_magnitude(name, sample[name]) for name in self._floats if sample[name].size > 0)
        return any(not _USUAL_FACTORS[0] <= factor <= _USUAL_FACTORS[1] for factor in magnitudes) or any(
            np.any((sample[name] < given.low) | (sample[name] > given.high)) for name, given in self._integers.items()
        )

    def _with_each(self, name: str, values: Iterable[int]) -> Iterator[Tensors]:
        dtype = numpy_dtype(self._samples.ranges[name].spec.dtype)
        for value in (value for value in values if self.fits(name, value)):
            yield self._partly(name, np.full(self._shapes[name], value, dtype))

    def _partly(self, name: str, values: np.ndarray) -> Tensors:
        """Returns a usual sample in which an input has the given values, or half of them if they are many."""
        sample = self.usual()
        is_given = self._random.random(values.shape) < (1 if values.size <= _FEW_VALUES else 0.5)
        return sample | {name: np.where(is_given, values, sample[name])}

    def _boundary_factor(self, name: str) -> float:
        """Returns how many times larger than its usual values an input's largest boundary is."""
        return max(map(abs, self._uses[name].boundaries), default=0) / float(np.max(self._radius(name)))

    def _largest_factor(self, name: str) -> float:
        return max(_MAX_FACTOR, max(_BOUNDARY_FACTORS) * self._boundary_factor(name))

    def _factor(self, largest: float = _MAX_FACTOR) -> float:
        # Large values reach more than small ones, so most factors are above 1.
        low = _MIN_FACTOR if self._random.random() < 0.25 else 0.5
        return math.exp(self._random.uniform(math.log(low), math.log(largest)))

    def _centre(self, name: str) -> np.ndarray | float:
        """Returns the value that an input is scaled about: 0, unless that is outside its range."""
        given = self._samples.ranges[name]
        low, high = given.by_feature or (given.low, given.high)
        return np.where((low <= 0) & (high >= 0), 0, np.add(low, high) / 2)

    def _radius(self, name: str) -> np.ndarray | float:
        given = self._samples.ranges[name]
        low, high = given.by_feature or (given.low, given.high)
        return np.maximum(np.maximum(high - self._centre(name), self._centre(name) - low), 1e-30)

    def _relative_magnitude(self, name: str, values: np.ndarray) -> float:
        return float(np.max(np.abs(values - self._centre(name)) / self._radius(name), initial=0))

    def _scaled(self, name: str, values: np.ndarray, factor: float) -> np.ndarray:
        return self._centre(name) + (values - self._centre(name)) * factor

    def _reshaped_distribution(self, name: str, values: np.ndarray) -> np.ndarray:
        """Returns usual values, often changed in one way.

        They are shifted, near the range's ends, mostly small, scaled by feature, fading, or in rows that nearly repeat.
        """
        random, centre = self._random, self._centre(name)
        unit, way = (values - centre) / self._radius(name), random.integers(7)
        if way == 0:
            unit = 0.2 * unit + 0.8 * random.choice(np.ravel(unit) if unit.size else [0])
        elif way == 1:
            unit = np.sign(unit) * np.abs(unit) ** 0.1
        elif way == 2:
            unit = unit * np.where(random.random(unit.shape) < 0.1, 1, 0.02)
        elif way == 3:
            unit = unit * random.random(unit.shape[-1:]) ** 3
        elif way == 4:
            unit = unit * np.logspace(0, -5, unit.size).reshape(unit.shape)
        elif way == 5 and unit.ndim > 1 and unit.size:
            unit = 0.05 * unit + 0.95 * unit.reshape(-1, unit.shape[-1])[0]
        return centre + unit * self._radius(name)

    def _stored(self, name: str, values: np.ndarray, may_be_huge: bool = False) -> np.ndarray:
        """Returns float values in the input's type, scaled down as far as its limits need, and rounded to its scale."""
        given: InputRange = self._floats[name]
        largest = max(self._largest_factor(name), _HUGE_FACTOR * may_be_huge)
        if (excess := self._relative_magnitude(name, values) / largest) > 1:
            values = self._scaled(name, values, 1 / excess)
        if name in self._limits:  # Reflected and not clipped, which would make values equal.
            low, high = self._limits[name]
            values = (
                high - np.abs((values - low) % (2 * (high - low)) - (high - low)) if high > low else values * 0 + low
            )
        if given.grid and given.grid.quantization:
            values = dequantize(quantize(np.asarray(values), given.grid), given.grid.quantization)
        return np.asarray(values, numpy_dtype(given.spec.dtype))

    def _random_integers(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Returns integers beside the model's own constants, or else up to a random power of two."""
        numbers, random = self._uses[name].numbers, self._random
        if numbers and random.random() < 0.5:
            return random.choice(numbers, shape) * random.integers(1, 3) + random.integers(-1, 2, shape)
        limit = 2.0 ** random.integers(1, 21)
        return random.uniform(-limit if random.random() < 0.2 else 0, limit, shape)

    def _whole(self, name: str, values: np.ndarray) -> np.ndarray:
        limits = np.iinfo(self._integers[name].spec.dtype)
        largest = max([_MAX_INTEGER, *(2 * abs(number) + 1 for number in self._uses[name].numbers)])
        return np.asarray(np.clip(np.rint(values), max(limits.min, -largest), min(limits.max, largest)), limits.dtype)

    def _with_lengths(self, axes: Mapping[str, list[int]], lengths: Mapping[str, int]) -> Shapes:
        shapes = {name: list(shape) for name, shape in min(self._samples.shapes, key=_size).items()}
        for name, listed in axes.items():
            for axis in listed:
                shapes[name][axis] = lengths[name]
        return {name: tuple(shape) for name, shape in shapes.items()}


def _whole_neighbours(boundaries: Sequence[float]) -> list[int]:
    return sorted({round(boundary) + step for boundary in boundaries for step in (-1, 0, 1)})


def _length_axes(samples: Samples) -> dict[str, list[int]]:
    """Returns each input's dynamic axes that may be lengths. The first axis is a batch, if there is any other kind."""
    dynamic = {
        name: [axis for axis, size in enumerate(spec.shape or ()) if size is None]
        for name, spec in samples.signature.inputs.items()
    }
    is_batched = any(
        len(spec.shape or ()) > 2 or dynamic[name][-1:] > [0] for name, spec in samples.signature.inputs.items()
    )
    axes = {name: [axis for axis in listed if axis or not is_batched] for name, listed in dynamic.items()}
    return {name: listed for name, listed in axes.items() if listed}


def _has_several(shapes: Shapes, samples: Samples) -> bool:
    """Returns whether every length in the shapes is above 1, since a length of 1 hides bugs."""
    with contextlib.suppress(IndexError):
        return all(shapes[name][axis] > 1 for name, listed in _length_axes(samples).items() for axis in listed)
    return False


def _size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))
