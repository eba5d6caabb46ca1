"""Generates the candidate samples of a search: other magnitudes, integers and lengths than the random samples have."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from tflite_testing._core.tensors import Tensors, is_integer, numpy_dtype
from tflite_testing._inputs.learning import InputUse
from tflite_testing._inputs.samples import Samples
from tflite_testing._inputs.shapes import Shapes
from tflite_testing._reference.search.domains import BOUNDARY_FACTORS, MAX_FACTOR, MIN_FACTOR, Domain

# Every search scales floats by these factors, the most telling first, and tries integers up to these.
_PLANNED_FACTORS, _PLANNED_INTEGERS = (5.0, 1e-3, 25.0, 0.05, 2.0), (100_000, 2000, -100, -100_000)
_PLANNED_LENGTHS, _MAX_HINTS, _UNTIED_DRAWS = (33, 130), 12, 6
# Floats are tried this near to each side of a boundary, relative to its size, and at this multiple of it.
NEAR, _BEYOND = 1e-3, 1.3
_FEW_VALUES = 64  # A larger input gets a chosen value in only half of its elements.
_MAX_WORD_DRAWS = 32
_MAX_STRETCH = 16.0  # A random length is at most this many times a usual one.


class Draws:
    """Generates candidate samples for one signature.

    `uses` says what the model does with each input. `limits` are ranges that float inputs must not leave, besides
    those that the user gave. Floats are equal only in `on_boundaries`, since correct kernels break ties differently.
    """

    def __init__(
        self, samples: Samples, uses: Mapping[str, InputUse], limits: Mapping[str, tuple[float, float]], seed: int
    ) -> None:
        self._samples, self._uses, self._random = samples, uses, np.random.default_rng(seed)
        self._numbers = itertools.count()
        self.domains = {
            name: Domain(given, uses[name], limits.get(name))
            for name, given in samples.ranges.items()
            if Domain.exists(given, uses[name])
        }
        self._floats = {name: domain for name, domain in self.domains.items() if domain.is_float}
        self._integers = {
            name: domain for name, domain in self.domains.items() if not domain.is_float and not domain.limits
        }
        self._shapes = min(samples.shapes, key=lambda shapes: (not _has_several(shapes, samples), _size(shapes)))

    def usual(self, shapes: Shapes | None = None) -> Tensors:
        """Returns a new sample like the test's random ones."""
        return self._samples.draw("random", next(self._numbers), shapes or self._shapes, "search")

    def planned_values(self) -> Iterator[Tensors]:
        """Yields a draw for each of a few magnitudes. A bug may have removed the very op that would ask for one."""
        for factor, integer in itertools.zip_longest(_PLANNED_FACTORS, _PLANNED_INTEGERS):
            sample = self.usual()
            changed = {
                name: domain.stored(domain.scaled(sample[name], factor))
                for name, domain in self._floats.items()
                if factor < 1 or not domain.limits
            }
            changed |= {
                name: domain.stored(integer * self._random.random(sample[name].shape))
                for name, domain in self._integers.items()
                if integer and self.fits(name, -(integer < 0))  # The type limits the magnitude.
            }
            if changed:
                yield sample | changed

    def planned_shapes(self, hints: Sequence[int], longest: int) -> Iterator[Shapes]:
        """Yields other lengths up to about `longest`, first those in `hints`, and inputs whose lengths differ."""
        axes = _length_axes(self._samples)
        if not axes:
            return
        usual = {shapes[name][axis] for shapes in self._samples.shapes for name in axes for axis in axes[name]}
        is_batch = all(listed == [0] for listed in axes.values())
        others = _PLANNED_LENGTHS[:1] if is_batch else (*_PLANNED_LENGTHS, 3 * max(usual))
        hints = [hint for hint in sorted(hints, reverse=True) if 0 < hint <= max(longest, 4 * max(usual))]
        for length in dict.fromkeys([*hints[:4], *others, *hints[4:_MAX_HINTS]]):
            if length not in usual and (length in hints or length > max(usual)):
                yield self._with_lengths(axes, dict.fromkeys(axes, length))
        for _ in range(_UNTIED_DRAWS if len(axes) > 1 else 0):
            # Neither length is 1, which would broadcast.
            pair = self._random.choice(np.arange(2, 10), 2, replace=False) * max(max(usual) // 16, 1)
            is_second = self._random.permutation(len(axes)) < self._random.integers(1, len(axes))
            yield self._with_lengths(axes, dict(zip(axes, pair[is_second.astype(int)].tolist(), strict=True)))

    def beside_boundaries(self) -> Iterator[Tensors]:
        """Yields draws on the scale of each input's boundaries, and draws just below and above each of them."""
        for name, domain in self._floats.items():
            for factor in (factor * domain.boundary_factor for factor in BOUNDARY_FACTORS):
                if factor > max(_PLANNED_FACTORS) and not domain.limits:
                    sample = self.usual()
                    yield sample | {name: domain.stored(domain.scaled(sample[name], factor))}
        for name, domain in self._floats.items():
            for value in np.outer(domain.use.boundaries, (1 - NEAR, 1 + NEAR, _BEYOND)).flat:
                if value and domain.allows(value):
                    spread = 1 + NEAR / 2 * self._random.uniform(-1, 1, self._shapes[name])
                    yield self._partly(name, domain.stored(value * spread))
        for name, use in self._uses.items():
            if use.is_closed and not use.lookups and name not in self.domains:  # A size, such as a loop's length.
                yield from self._with_each(name, (size for size in _whole_neighbours(use.boundaries) if size > 0))
        for name, domain in self.domains.items():
            if not domain.is_float and domain.use.boundaries:
                values = [*_whole_neighbours(domain.use.boundaries), round(2 * max(domain.use.boundaries, key=abs))]
                yield from self._with_each(name, filter(domain.allows, values))

    def on_boundaries(self) -> Iterator[Tensors]:
        """Yields draws in which a float input has exactly a value that it is compared with, such as a marker of -999.

        All their floats are whole numbers, so that round-off cannot explain a difference. Each half of the input gets
        the value in turn, since a normalization magnifies the round-off of a constant input.
        """
        floats = {name: domain for name, domain in self._floats.items() if not domain.given.grid}
        for name, domain in floats.items():
            for value in filter(domain.allows, domain.use.exact_values):
                halves = self._random.permutation(math.prod(self._shapes[name])).reshape(self._shapes[name]) % 2
                for half in np.unique(halves):
                    sample = self.usual()
                    for other in floats:
                        whole = np.asarray(np.rint(sample[other]) + 0.0, sample[other].dtype)  # Without any -0.
                        if all(map(floats[other].allows, (whole.min(initial=np.inf), whole.max(initial=-np.inf)))):
                            sample[other] = whole
                    yield sample | {name: np.where(halves == half, value, sample[name])}

    def beside_tables(self) -> Iterator[Tensors]:
        """Yields draws with ids just outside each table, which a model may clamp or treat as padding or as unknown."""
        for name, use in self._uses.items():
            given = self._samples.ranges[name]
            if use.lookups and given.pattern and not given.bounded:
                ends = [int(given.low) - 1, int(given.high) + 1, 2 * int(given.high) + 2]
                values = dict.fromkeys([*ends, *_whole_neighbours(use.boundaries)])
                yield from self._with_each(name, (value for value in values if not given.low <= value <= given.high))

    def steady(self, factor: float) -> Tensors:
        """Returns a draw with all floats near `factor` times one end of their range, as far as their limits allow."""
        sample = self.usual()
        for name, domain in self._floats.items():
            own = np.clip(factor, -0.9, 0.9) if domain.limits else factor
            unit = own * self._random.uniform(0.8, 1.1, sample[name].shape)
            sample[name] = domain.stored(domain.centre + unit * domain.radius, may_be_huge=True)
        return sample

    def on_scale(self, factor: float) -> Iterator[Tensors]:
        """Yields draws with floats of about `factor` times the usual size: of both signs, positive, and negative."""
        floats = {name: domain for name, domain in self._floats.items() if factor <= 1 or not domain.limits}
        if floats:
            sample = self.usual()
            yield sample | {
                name: domain.stored(domain.scaled(sample[name], factor), may_be_huge=True)
                for name, domain in floats.items()
            }
            yield from map(self.steady, (factor, -factor))

    def with_peak(self, position: int, count: int) -> Iterator[Tensors]:
        """Yields draws whose argmax or argmin over `count` values is at `position`, for each way to split an input."""
        for name, domain in self._floats.items():
            shape = self._shapes[name]
            for stride in sorted({math.prod(shape[axis:]) for axis in range(1, len(shape) + 1)}):
                for height in (0.9, 5.0, -0.9) if math.prod(shape) % (stride * count) == 0 else ():
                    sample = self.usual()
                    is_peak = (np.arange(math.prod(shape)) // stride % count == position).reshape(shape)
                    values = domain.scaled(sample[name], 0.1) + is_peak * height * domain.radius
                    yield sample | {name: domain.stored(values)}

    def like_filters(self, filters: Mapping[str, np.ndarray]) -> Tensors:
        """Returns a draw that is the sum of a few rows of each input's `filters`, as two tones are of a Fourier basis.

        Random values of many features never excite one channel alone.
        """
        sample, random = self.random(), self._random
        for name, domain in self._floats.items():
            if name in filters and sample[name].shape[-1:] == filters[name].shape[1:]:
                rows = filters[name][random.integers(len(filters[name]), size=random.integers(1, 4))]
                pattern = random.uniform(0.3, 1, len(rows)) * random.choice([1, 1, -1], len(rows)) @ rows
                unit = pattern / (np.abs(pattern).max() or 1) + random.uniform(-0.02, 0.02, sample[name].shape)
                sample[name] = domain.stored(domain.centre + unit * domain.radius * self._factor())
        return sample

    def with_words(self, words: Sequence[bytes | int]) -> Iterator[Tensors]:
        """Yields draws with the given words, for each input that takes such words and whose values are not given."""
        for name, given in self._samples.ranges.items():
            if given.values is not None and name not in self._samples.learned:
                continue
            if given.spec.dtype == "string":
                own: list[bytes | int] = [word for word in words if isinstance(word, bytes)]
            else:
                is_key = is_integer(given.spec.dtype) and (given.values is not None or name in self.domains)
                own = [word for word in words if is_key and isinstance(word, int) and self.fits(name, word)]
            size = 1 if len(own) <= _MAX_WORD_DRAWS else max(math.prod(self._shapes[name]), 1)
            for start in range(0, len(own), size)[:_MAX_WORD_DRAWS]:
                yield self.with_values(name, own[start : start + size])

    def with_value_once(self, name: str, value: int, columns: Sequence[int] | None = None) -> Iterator[Tensors]:
        """Yields a usual sample with the value in one element, if it has several. Equal elements may cancel out."""
        sample = self.usual()
        if sample[name].size > 1:
            changed = sample[name].copy()
            changed[(0,) * (changed.ndim - 1) + (columns[0] if columns else 0,)] = value
            yield sample | {name: changed}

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

    def random_shapes(self) -> Shapes:
        """Returns shapes with other lengths. Most often, all inputs have the same first length, and so on."""
        axes, shapes = _length_axes(self._samples), {name: list(shape) for name, shape in self._shapes.items()}
        are_tied, factors = self._random.random() < 0.75, dict[tuple[str, int], float]()
        for name, listed in axes.items() if self._random.random() < 0.7 else ():
            for number, axis in enumerate(listed):
                factor = factors.setdefault(
                    ("" if are_tied else name, number), _MAX_STRETCH ** self._random.uniform(-0.5, 1)
                )
                shapes[name][axis] = math.ceil(shapes[name][axis] * factor)
        return {name: tuple(shape) for name, shape in shapes.items()}

    def random(self, shapes: Shapes | None = None) -> Tensors:
        """Returns a draw in which most inputs have a random magnitude and distribution."""
        sample, random = self.usual(shapes), self._random
        factor = self._factor()
        for name, domain in self._floats.items():
            if random.random() < 0.8:
                values = self._reshaped_distribution(domain, sample[name])
                own = factor if random.random() < 0.6 else self._factor(domain.largest_factor)
                sample[name] = domain.stored(domain.scaled(values, own))
        for name, domain in self._integers.items():
            if random.random() < 0.6:
                sample[name] = domain.stored(self._random_integers(name, sample[name].shape))
        return sample

    def is_huge(self, sample: Tensors) -> bool:
        """Returns whether a draw has larger floats than any that a search tries without a reason."""
        return any(domain.is_huge(sample[name]) for name, domain in self.domains.items())

    def is_extreme(self, sample: Tensors) -> bool:
        """Returns whether any number in a draw is much larger or smaller than those of the random samples."""
        return any(domain.is_extreme(sample[name]) for name, domain in self.domains.items())

    def _with_each(self, name: str, values: Iterable[int]) -> Iterator[Tensors]:
        """Yields for each value a draw that is filled with it, and one that has it among usual values."""
        dtype, size = numpy_dtype(self._samples.ranges[name].spec.dtype), math.prod(self._shapes[name])
        for value in (value for value in values if self.fits(name, value)):
            for fraction in (1, 0.4) if 1 < size <= _FEW_VALUES else (1,):
                yield self._partly(name, np.full(self._shapes[name], value, dtype), fraction)

    def _partly(self, name: str, values: np.ndarray, fraction: float = 1) -> Tensors:
        """Returns a usual sample with a `fraction` of an input from `values`, or at most half if they are many."""
        sample = self.usual()
        count = math.ceil(values.size * (fraction if values.size <= _FEW_VALUES else min(fraction, 0.5)))
        is_given = self._random.permutation(values.size).reshape(values.shape) < count
        return sample | {name: np.where(is_given, values, sample[name])}

    def _factor(self, largest: float = MAX_FACTOR) -> float:
        # Large values reach more than small ones, so most factors are above 1.
        low = MIN_FACTOR if self._random.random() < 0.25 else 0.5
        return math.exp(self._random.uniform(math.log(low), math.log(largest)))

    def _reshaped_distribution(self, domain: Domain, values: np.ndarray) -> np.ndarray:
        """Returns usual values, often changed in one way.

        They are shifted, near the range's ends, mostly small, scaled by feature, fading, or in rows that nearly repeat.
        """
        random, centre = self._random, domain.centre
        unit, way = (values - centre) / domain.radius, random.integers(7)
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
        return centre + unit * domain.radius

    def _random_integers(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Returns integers beside the model's own constants, or else up to a random power of two."""
        numbers, random = self._uses[name].numbers, self._random
        if numbers and random.random() < 0.5:
            return random.choice(numbers, shape) * random.integers(1, 3) + random.integers(-1, 2, shape)
        limit = 2.0 ** random.integers(1, 21)
        return random.uniform(-limit if random.random() < 0.2 else 0, limit, shape)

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
