"""Makes a failing specimen smaller, one accepted change at a time: its ops, its samples, its shapes, its weights."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np

from tflite_testing._compare.values import finite_magnitude, largest
from tflite_testing._frameworks.candidate import MOST_SETTINGS, ShrinkCandidate
from tflite_testing._run.session import Session
from tflite_testing._shrink.file_candidate import FileCandidate
from tflite_testing._shrink.trial import FailingCandidate
from tflite_testing._workers.worker import Worker

_MOST_IDLE_TRIES = 60  # Of shapes in a row. Most are no valid model, and cost little.
_ROUNDS = 3

_Axis = tuple[str, int]

_EIGHTHS = np.array([one / 8 for one in range(-8, 9) if one])


class Tester(Protocol):
    @property
    def session(self) -> Session: ...

    def failing(self, candidate: ShrinkCandidate) -> FailingCandidate | None:
        """If it fails in the same way."""


class Shrinker:
    """`on_progress` gets each outcome that is the best so far."""

    def __init__(
        self, bench: Tester, first: FailingCandidate, on_progress: Callable[[FailingCandidate], object] = id
    ) -> None:
        self._bench, self.best, self._on_progress = bench, first, on_progress
        self.tries = 0

    @property
    def _specimen(self) -> ShrinkCandidate:
        return self.best.candidate

    @property
    def _worker(self) -> Worker:
        """Returns the worker that computes the specimen's inner tensors."""
        session, candidate = self._bench.session, self._specimen
        return session.worker_for(candidate.device) if isinstance(candidate, FileCandidate) else session.worker()

    def run(self) -> FailingCandidate:
        self._drop_calls()
        self._trim_ends()
        for _ in range(_ROUNDS):
            before = self._specimen.op_count
            self._drop_ops()
            self._simplify()
            if (self._drop_calls() | self._shrink_shapes()) == 0 or self._specimen.op_count in (1, before):
                break
        self._make_up()
        if isinstance(self._specimen, FileCandidate):
            self._accepts(self._specimen.tidied(self._worker))
        return self.best

    def fewest_ops(self) -> FailingCandidate:
        """With its samples and shapes as they are, which is enough to tell one fault from another."""
        self._simplify()
        self._trim_ends()
        self._drop_ops()
        self._simplify()
        return self.best

    def _simplify(self) -> None:
        while any(map(self._accepts, self._specimen.simpler())):
            pass

    def _failing(self, candidate: ShrinkCandidate | None) -> FailingCandidate | None:
        self.tries += candidate is not None
        return self._bench.failing(candidate) if candidate else None

    def _accepts(self, candidate: ShrinkCandidate | None) -> bool:
        if outcome := self._failing(candidate):
            self.best = outcome
            self._on_progress(outcome)
        return outcome is not None

    def _drop_calls(self) -> bool:
        count = len(self._specimen.calls)
        return any(
            self._accepts(self._specimen.with_calls(range(count - last, count))) for last in (1, 2) if last < count
        )

    def _trim_ends(self) -> None:
        """Bisection finds the shortest head that fails, and then the shortest end of that."""
        for kept in (lambda size, _: range(size), lambda size, count: range(count - size, count)):
            whole, count = self._specimen, self._specimen.op_count

            def fails(size: int, whole: ShrinkCandidate = whole, kept: Callable[[int, int], range] = kept) -> bool:
                return self._accepts(whole.keeping(kept(size, whole.op_count), self._worker))

            bisect.bisect_left(range(1, count), True, key=fails)

    def _drop_ops(self) -> None:
        """In runs that get shorter, down to single ops."""
        length = max(self._specimen.op_count // 2, 1)
        while length:
            start = 0
            while start < (count := self._specimen.op_count) and count > length:
                kept = [index for index in range(count) if not start <= index < start + length]
                start += 0 if self._accepts(self._specimen.keeping(kept, self._worker)) else length
            length = min(length // 2, max(self._specimen.op_count // 2, 1))

    def _shrink_shapes(self) -> bool:
        """Axes of one size shrink together, or a few of them. Those that have just shrunk are tried first."""
        before, refused, idle = self._specimen.value_count, set[tuple[object, ...]](), 0
        latest: tuple[_Axis, ...] = ()
        while idle < _MOST_IDLE_TRIES:
            cuts = [cut for cut in _cuts(self._specimen.shapes()) if cut not in refused]
            if (cut := next((cut for cut in cuts if cut[0] == latest), cuts[0] if cuts else None)) is None:
                break
            if any(map(self._accepts, _cut(self._specimen, *cut))):
                idle, latest = 0, cut[0]
            else:
                refused.add(cut)
                idle += 1
        return self._specimen.value_count < before

    def _make_up(self) -> None:
        """All at once if the fault survives that, and else one by one."""
        floats = [key for key, values in self._specimen.own_weights().items() if values.dtype.kind == "f"]
        keys = [*floats, *(key for key, values in self._specimen.inputs.items() if values[0].dtype.kind == "f")]
        if not any(map(self._accepts, made_up_forms(self._specimen, keys))):
            for key in keys if len(keys) > 1 else ():
                any(map(self._accepts, made_up_forms(self._specimen, [key])))


def _cuts(shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[tuple[_Axis, ...], int, int, int]]:
    """Some axes, their size, and the start and the end of what to keep of them. The largest cuts come first."""
    by_size = defaultdict(list)
    for key, shape in shapes.items():
        for axis, size in enumerate(shape):
            by_size[size].append((key, axis))
    sizes = sorted((size for size in by_size if size > 1), reverse=True)
    groups: Iterable[tuple[int, tuple[_Axis, ...]]] = itertools.chain(
        ((size, tuple(by_size[size])) for size in sizes),
        (
            (size, some)
            for count in (1, 2, 3)
            for size in sizes
            if count < len(by_size[size])
            for some in itertools.islice(itertools.combinations(by_size[size], count), _MOST_IDLE_TRIES)
        ),
    )
    for size, axes in groups:
        half = (size + 1) // 2
        for start, stop in dict.fromkeys([(0, 1), (0, min(2, half)), (0, half), (size - half, size)]):
            yield axes, size, start, stop


def _cut(
    candidate: ShrinkCandidate, axes: tuple[_Axis, ...], size: int, start: int, stop: int
) -> Iterator[ShrinkCandidate]:
    """As it is, and then with the new size in the constants that may be shapes."""
    shapes = candidate.shapes()
    windows = {
        key: tuple(
            slice(start, stop) if (key, axis) in axes else slice(0, whole) for axis, whole in enumerate(shapes[key])
        )
        for key, _ in axes
    }
    yield (sliced := candidate.sliced(windows))
    settings = {
        key: one for key, one in sliced.constants().items() if one.dtype.kind == "i" and one.size <= MOST_SETTINGS
    }
    if changed := {
        key: np.where(one == size, stop - start, one).astype(one.dtype) for key, one in settings.items() if size in one
    }:
        yield sliced.with_constants(changed)


def made_up_forms(candidate: ShrinkCandidate, keys: list[str]) -> Iterator[ShrinkCandidate]:
    """Eighths from -1 to 1, and then with ever more of what a fault may need.

    That is a power of two as large as the values, no negative sign, and the zeros, infinities and NaN in their places.
    Values that keep such a pattern do not count as made up.
    """
    for level in range(4):
        random = np.random.default_rng(level)

        def like(
            values: list[np.ndarray], level: int = level, random: np.random.Generator = random
        ) -> list[np.ndarray]:
            size = max(largest(finite_magnitude(one)) for one in values)
            scale = 2.0 ** np.floor(np.log2(size)) if level and size else 1.0
            made = [random.choice(_EIGHTHS, one.shape) * scale for one in values]
            made = [np.abs(one) for one in made] if level == 2 else made
            if level >= 2:
                made = [
                    np.where(np.isfinite(old) & (old != 0), new, old) for old, new in zip(values, made, strict=True)
                ]
            return [np.asarray(new, old.dtype) for old, new in zip(values, made, strict=True)]

        constants = {key: like([values])[0] for key, values in candidate.constants().items() if key in keys}
        inputs = {key: like(values) if key in keys else values for key, values in candidate.inputs.items()}
        originals = candidate.inputs | {key: [values] for key, values in candidate.constants().items()}
        synthetic = [key for key in keys if level < 2 or not any(map(_has_pattern, originals[key]))]
        yield replace(
            candidate.with_constants(constants), inputs=inputs, synthetic=candidate.synthetic.union(synthetic)
        )


def _has_pattern(values: np.ndarray) -> bool:
    """Says whether the places of the zeros and other special values are information, as in a mask or a drawing."""
    is_plain = np.isfinite(values) & (values != 0)
    return bool(is_plain.any() and not is_plain.all())
