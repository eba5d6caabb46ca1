"""The shrinker and its passes: fewer calls, fewer ops, smaller shapes, and synthetic weights and inputs."""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from tflite_testing._compare.values import finite_magnitude, largest
from tflite_testing._frameworks.candidate import ShrinkCandidate
from tflite_testing._run.session import Session
from tflite_testing._shrink.file_candidate import FileCandidate
from tflite_testing._shrink.trial import FailingCandidate
from tflite_testing._workers.worker import Worker

# The shape pass stops after this many rejected cuts in a row. Most give an invalid model, which costs little to try.
_MAX_REJECTED_CUTS = 60
_MAX_ROUNDS = 3
_EIGHTHS = np.array([numerator / 8 for numerator in range(-8, 9) if numerator])

_Axis = tuple[str, int]  # The key of an input or a constant, and one of its axes.


class Tester(Protocol):
    """An interestingness test, as the shrinker uses it."""

    @property
    def session(self) -> Session: ...

    def try_candidate(self, candidate: ShrinkCandidate) -> FailingCandidate | None:
        """Returns the candidate with its failure if it fails in the same way as the original, and otherwise None."""


class Shrinker:
    """Greedily shrinks a failing candidate. `on_progress` is called with each new `best`."""

    def __init__(
        self, test: Tester, initial: FailingCandidate, on_progress: Callable[[FailingCandidate], object] = id
    ) -> None:
        self._test, self.best, self._on_progress = test, initial, on_progress
        self.tries = 0

    @property
    def _current(self) -> ShrinkCandidate:
        return self.best.candidate

    @property
    def _worker(self) -> Worker:
        """The worker that computes the candidate's intermediate tensors."""
        session, candidate = self._test.session, self._current
        return session.worker_for(candidate.device) if isinstance(candidate, FileCandidate) else session.worker()

    def run(self) -> FailingCandidate:
        """Runs all the passes, and returns the smallest failing candidate that they found."""
        self._drop_calls()
        self._trim_ends()
        for _ in range(_MAX_ROUNDS):
            ops_before = self._current.op_count
            self._drop_ops()
            self._simplify()
            has_fewer_calls = self._drop_calls()
            has_smaller_shapes = self._shrink_shapes()
            if not (has_fewer_calls or has_smaller_shapes) or self._current.op_count in (1, ops_before):
                break
        self._use_synthetic_values()
        if isinstance(self._current, FileCandidate):
            self._consider(self._current.tidied(self._worker))
        return self.best

    def fewest_ops(self) -> FailingCandidate:
        """Shrinks only the ops, not the samples or shapes, which is enough to tell one bug from another."""
        self._simplify()
        self._trim_ends()
        self._drop_ops()
        self._simplify()
        return self.best

    def _consider(self, candidate: ShrinkCandidate | None) -> bool:
        """Tests the candidate, makes it the best if it is interesting, and returns whether it was."""
        if candidate is None:
            return False
        self.tries += 1
        if outcome := self._test.try_candidate(candidate):
            self.best = outcome
            self._on_progress(outcome)
        return outcome is not None

    def _consider_each(self, candidates: Iterable[ShrinkCandidate]) -> bool:
        """Tests the candidates until one is interesting, and returns whether one was."""
        return any(map(self._consider, candidates))

    def _simplify(self) -> None:
        while self._consider_each(self._current.simpler()):
            pass

    def _drop_calls(self) -> bool:
        """Keeps only the last call, or else the last two. Returns whether any calls were dropped."""
        count = len(self._current.calls)
        return self._consider_each(
            self._current.with_calls(range(count - kept, count)) for kept in (1, 2) if kept < count
        )

    def _trim_ends(self) -> None:
        """Finds, by bisection, the shortest prefix of the ops that fails, and then the shortest suffix of that."""

        def fails(whole: ShrinkCandidate, keeps_suffix: bool, size: int) -> bool:
            start = whole.op_count - size if keeps_suffix else 0
            return self._consider(whole.with_only_ops(range(start, start + size), self._worker))

        for keeps_suffix in (False, True):
            sizes = range(1, self._current.op_count)
            bisect.bisect_left(sizes, True, key=functools.partial(fails, self._current, keeps_suffix))

    def _drop_ops(self) -> None:
        """Drops runs of consecutive ops, starting with half of the model and ending with single ops."""
        length = max(self._current.op_count // 2, 1)
        while length:
            start = 0
            while start < (count := self._current.op_count) and count > length:
                kept = [index for index in range(count) if not start <= index < start + length]
                if not self._consider(self._current.with_only_ops(kept, self._worker)):
                    start += length
            length = min(length // 2, max(self._current.op_count // 2, 1))

    def _shrink_shapes(self) -> bool:
        """Cuts axes of inputs and constants, first retrying those that just shrank. Returns whether any were cut."""
        values_before, rejected, rejected_in_a_row = self._current.value_count, set[_Cut](), 0
        last_axes: tuple[_Axis, ...] = ()
        while rejected_in_a_row < _MAX_REJECTED_CUTS:
            cuts = [cut for cut in _cuts(self._current.shapes()) if cut not in rejected]
            if not cuts:
                break
            cut = next((cut for cut in cuts if cut.axes == last_axes), cuts[0])
            if self._consider_each(_apply_cut(self._current, cut)):
                rejected_in_a_row, last_axes = 0, cut.axes
            else:
                rejected.add(cut)
                rejected_in_a_row += 1
        return self._current.value_count < values_before

    def _use_synthetic_values(self) -> None:
        """Replaces the user's float weights and inputs: all at once if the bug remains, and otherwise one by one."""
        keys = [key for key, values in self._current.user_weights().items() if values.dtype.kind == "f"]
        keys += [key for key, values in self._current.inputs.items() if values[0].dtype.kind == "f"]
        if not self._consider_each(synthetic_variants(self._current, keys)) and len(keys) > 1:
            for key in keys:
                self._consider_each(synthetic_variants(self._current, [key]))


class _Cut(NamedTuple):
    """Some axes that all have the same `size`, of which only [start:stop] is kept."""

    axes: tuple[_Axis, ...]
    size: int
    start: int
    stop: int


def _cuts(shapes: dict[str, tuple[int, ...]]) -> Iterator[_Cut]:
    """Yields the cuts to try, largest first: of all axes of one size together, and then of up to three of them."""
    by_size = defaultdict(list)
    for key, shape in shapes.items():
        for axis, size in enumerate(shape):
            by_size[size].append((key, axis))
    sizes = sorted((size for size in by_size if size > 1), reverse=True)
    groups = [(size, tuple(by_size[size])) for size in sizes]
    for count, size in itertools.product((1, 2, 3), sizes):
        if count < len(by_size[size]):
            subsets = itertools.combinations(by_size[size], count)
            groups += [(size, axes) for axes in itertools.islice(subsets, _MAX_REJECTED_CUTS)]
    for size, axes in groups:
        half = (size + 1) // 2
        for start, stop in dict.fromkeys([(0, 1), (0, min(2, half)), (0, half), (size - half, size)]):
            yield _Cut(axes, size, start, stop)


def _apply_cut(candidate: ShrinkCandidate, cut: _Cut) -> Iterator[ShrinkCandidate]:
    """Yields the sliced candidate, and then a copy with the new size in any setting that had the old."""
    shapes = candidate.shapes()
    windows = {
        key: tuple(
            slice(cut.start, cut.stop) if (key, axis) in cut.axes else slice(0, size)
            for axis, size in enumerate(shapes[key])
        )
        for key, _ in cut.axes
    }
    sliced = candidate.sliced(windows)
    yield sliced
    if resized := sliced.resized(cut.size, cut.stop - cut.start):
        yield resized


def synthetic_variants(candidate: ShrinkCandidate, keys: list[str]) -> Iterator[ShrinkCandidate]:
    """Yields copies of the candidate with synthetic values in the inputs and constants named by `keys`.

    The copies keep more or less of the original values, since the bug may depend on them:

    0. Random eighths from -1 to 1.
    1. The same, scaled by a power of two to the original's order of magnitude.
    2. Like 1 but positive, and with the original's zeros, infinities and NaNs where they were.
    3. Like 2, with both signs.

    A tensor that keeps a pattern of such special values is not marked as synthetic.
    """
    originals = candidate.inputs | {key: [values] for key, values in candidate.constants().items()}
    for level in range(4):
        random = np.random.default_rng(level)
        constants = {
            key: _synthetic_like([values], level, random)[0]
            for key, values in candidate.constants().items()
            if key in keys
        }
        inputs = {
            key: _synthetic_like(values, level, random) if key in keys else values
            for key, values in candidate.inputs.items()
        }
        synthetic = [key for key in keys if level < 2 or not any(map(_has_pattern, originals[key]))]
        yield replace(
            candidate.with_constants(constants), inputs=inputs, synthetic=candidate.synthetic.union(synthetic)
        )


def _synthetic_like(originals: list[np.ndarray], level: int, random: np.random.Generator) -> list[np.ndarray]:
    """Returns a synthetic array of the same shape and type for each original, at one of the four levels above."""
    magnitude = max(largest(finite_magnitude(original)) for original in originals)
    scale = 2.0 ** np.floor(np.log2(magnitude)) if level and magnitude else 1.0
    arrays = []
    for original in originals:
        values = random.choice(_EIGHTHS, original.shape) * scale
        if level == 2:
            values = np.abs(values)
        if level >= 2:
            values = np.where(_is_plain(original), values, original)
        arrays.append(np.asarray(values, original.dtype))
    return arrays


def _is_plain(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (values != 0)


def _has_pattern(values: np.ndarray) -> bool:
    """Returns whether the positions of zeros, infinities and NaNs carry information, as in a mask or a drawing."""
    is_plain = _is_plain(values)
    return bool(is_plain.any() and not is_plain.all())
