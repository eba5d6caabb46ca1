"""Runs a test's samples and further draws on LiteRT, and keeps the draws that reach new goals. Runs in a worker."""

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tflite_testing._core.binding import Link
from tflite_testing._core.calls import Call
from tflite_testing._core.coverage import Coverage
from tflite_testing._core.errors import ModelError
from tflite_testing._core.tensors import Tensors
from tflite_testing._inputs.learning import keys_of_rows, length_hints, lookup_keys
from tflite_testing._inputs.ranges import Guess
from tflite_testing._inputs.schedule import Schedule
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._reference.search.draws import Draws
from tflite_testing._reference.search.goals import GoalGroup, Reached, coverage_of
from tflite_testing._reference.search.probe import CALL_COST, Probe
from tflite_testing._reference.search.saturation import avoid_saturation
from tflite_testing._reference.search.tables import Suspects, is_complete
from tflite_testing._tflite.constants import Unauditable
from tflite_testing._tflite.flatbuffer import Flatbuffer

# Measuring the test's samples, and the search, may each cost this many MACs: a second or so, or 6 calls of a ResNet-18.
_BUDGET = 1.2e10
_MIN_CALLS, _MAX_DRAWS = 3, 600
_LONG_CALL_COST = 2e9
_MAX_WEIGHT_BYTES = 1 << 30
_SEARCHED_COST = 6e9  # The samples that are kept may cost this much on each device.
_MIN_KEPT, _MAX_KEPT, _MAX_KEPT_BYTES = 3, 128, 64 << 20
_MAX_FAILING = 3
# A stateful model gets a few draws for up to this many calls in a row, since changing inputs never fill an accumulator.
_MAX_HELD_ROUNDS, _PLANNED_HELD = 128, 2
# The search ends after this many draws without progress: on the goals that mutation can approach, or else on any.
_PATIENCE, _SHORT_PATIENCE = 100, 10
_BULK_KINDS = ("row", "key", "position", "channel")
_SINGLE_GOAL = 1000  # A goal of another kind, or a suspect row, is worth this many of those.


@dataclass(frozen=True)
class Found:
    """A draw that is worth a run of the reference, with the goals that it reaches, and whether it is extreme.

    A stateful model gets it in `rounds` calls in a row.
    """

    inputs: Tensors
    goals: np.ndarray
    is_extreme: bool = False
    rounds: int = 1


@dataclass
class Exploration:
    """What the test's own samples reach, and what the search adds.

    `guesses` are each signature's ranges, which may have been narrowed. `notable` are the test's own calls that reached
    something new. `is_reached` says for each goal whether one of the test's `calls` that were measured reached it.
    """

    guesses: dict[str, dict[str, Guess]] = field(default_factory=dict)
    found: dict[str, list[Found]] = field(default_factory=dict)
    notable: list[Call] = field(default_factory=list)
    groups: list[GoalGroup] = field(default_factory=list)
    is_reached: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    calls: int = 0
    unmeasured: Literal["size", "run"] | None = None

    def coverage(self, searched: list[Found]) -> Coverage:
        """Returns what the test's own samples reach together with the `searched` ones."""
        if self.unmeasured:
            return Coverage({}, unmeasured=self.unmeasured)
        is_reached = self.is_reached.copy()
        for sample in searched:
            is_reached[sample.goals] = True
        return coverage_of(self.groups, is_reached, self.calls + len(searched))


def explore(
    model: Flatbuffer,
    links: dict[str, Link],
    schedule: Schedule,
    request: ReferenceRequest,
    suspects: Suspects,
    is_safe: Callable[[], bool],
) -> Exploration:
    """Measures what the schedule's samples reach in the model, and searches for more if they are synthetic.

    `is_safe` is called before each draw is run, and returns false for one that crashed an earlier attempt.
    """
    if len(model.content) > _MAX_WEIGHT_BYTES:
        return Exploration(unmeasured="size")
    try:
        probe = Probe(model, links, request)
        result = Exploration(groups=probe.goals.groups, is_reached=np.zeros(probe.goals.count, bool))
        if any(
            probe.is_too_large(call.signature, schedule.inputs(call)) for call in next(schedule.sequences(), [])[:1]
        ):
            return Exploration(unmeasured="size")
        _narrow_ranges(probe, schedule)
        result.guesses = {key: samples.guesses for key, samples in schedule.samples.items()}
        _measure(probe, schedule, result)
    except (ModelError, Unauditable):  # The test itself will report a failure to run.
        return Exploration(unmeasured="run")
    for group in result.groups:
        if group.kind in ("row", "position") and group.op in suspects and is_complete(rows := suspects[group.op]):
            result.is_reached[group.start : group.stop] |= ~np.isin(np.arange(group.stop - group.start), rows)
    for key, samples in schedule.samples.items():
        if samples.recorded is None and samples.ranges and request.run.step_count == 1:
            search = _Search(probe, key, schedule, request, result.is_reached.copy(), is_safe)
            result.found[key] = search.run(suspects)
    return result


def _narrow_ranges(probe: Probe, schedule: Schedule) -> None:
    """Narrows the ranges that follow from a model's calibration, if they saturate it. The user's own ranges stay."""
    for key, samples in schedule.samples.items():
        link = probe.links[key]
        ranges = {name: bounds for name, bounds in link.calibrated_ranges.items() if samples.follows_calibration(name)}
        if probe.is_calibrated and ranges:
            probes = int(np.clip(_BUDGET / 4 / probe.cost(key, samples.get("random", 0)), 2, 32))
            run = functools.partial(link.invoke, probe.loaded.invoke)
            avoid_saturation(samples, ranges, probe.loaded, probe.subgraph(key), run, probes)
            probe.start_sequence()


def _measure(probe: Probe, schedule: Schedule, result: Exploration) -> None:
    """Runs the schedule's normal samples until every goal is reached or the budget is spent, and updates `result`."""
    spent = 0.0
    for sequence in schedule.sequences():
        probe.start_sequence()
        latest: dict[str, Tensors] = {}
        for call in (call for call in sequence if call.ordinary and (not call.again or sequence[-1].depth)):
            if result.calls >= _MIN_CALLS and (spent > _BUDGET / 2 or result.is_reached.all()):
                return
            inputs = schedule.fed_inputs(call, latest)
            try:
                latest[call.signature], reached = probe.run(call.signature, inputs)
            except ModelError:
                if not result.calls:
                    raise
                break
            if not result.is_reached[reached.goals].all() and not call.again:
                result.notable.append(call)
            result.is_reached[reached.goals] = True
            result.calls, spent = result.calls + 1, spent + probe.cost(call.signature, inputs)


class _Search:
    """The search for one signature. `is_reached` says which goals need no further sample."""

    def __init__(
        self,
        probe: Probe,
        key: str,
        schedule: Schedule,
        request: ReferenceRequest,
        is_reached: np.ndarray,
        is_safe: Callable[[], bool],
    ) -> None:
        self._probe, self._key, self._samples, self._is_safe = probe, key, schedule.samples[key], is_safe
        self._has_given_shapes, self._uses = bool(request.inputs.dim_sizes), probe.uses(key)
        # NumPy and JAX accept ids outside a table, so a reference function does not show whether they are valid.
        self._rejects_invalid_ids = not request.models.reference_function
        seed = zlib.crc32(f"{request.inputs.seed}/{key}".encode())
        limits = probe.links[key].calibrated_ranges if probe.is_calibrated else {}
        self._draws, self._random = Draws(self._samples, self._uses, limits, seed), np.random.default_rng(seed)
        self._groups = probe.goals.within(probe.subgraph(key))
        self._weights = np.zeros(probe.goals.count)  # What each goal is still worth.
        for group in self._groups:
            self._weights[group.start : group.stop] = 1 if group.kind in _BULK_KINDS else _SINGLE_GOAL
        self._weights[is_reached] = 0
        self._open = self._weights.copy()
        self._is_decision = np.zeros(probe.goals.count, bool)  # The goals of comparisons and branches.
        for group in (group for group in self._groups if group.kind in (None, "comparison", "branch")):
            self._is_decision[group.start : group.stop] = True
        self._held_rounds = min(schedule.long_rounds, _MAX_HELD_ROUNDS)
        self._planned: list[Found] = []
        self._failing: list[Found] = []
        self._others: list[Found] = []
        self._nearest: dict[int, tuple[float, Tensors]] = {}  # For an open goal, the draw that came nearest to it.
        self._spent, self._runs, self._bytes = 0.0, 0, 0

    def run(self, suspects: Suspects) -> list[Found]:
        """Tries the planned draws, then random and mutated ones, and returns those to keep."""
        for group in (group for group in self._groups if group.kind == "row"):
            rows = [goal for row in suspects.get(group.op, ()) if (goal := group.start + row) < group.stop]
            self._open[rows] = self._weights[rows] = _SINGLE_GOAL * (self._open[rows] > 0)
        for inputs in self._suspect_draws(suspects):
            self._try(inputs, is_planned=True, must_run=True)
        hints = length_hints(self._probe.flow)
        shapes = () if self._has_given_shapes else self._draws.planned_shapes(hints)
        # A long input is costly. It is worth that only if a table has a suspect row, which may be a late position.
        limit = math.inf if any(suspects.values()) else _LONG_CALL_COST
        long_draws = (
            inputs for inputs in map(self._draws.usual, shapes) if self._probe.cost(self._key, inputs) < limit
        )
        planned = itertools.zip_longest(self._draws.planned_values(), long_draws)
        for inputs in filter(None, itertools.chain.from_iterable(planned)):
            if self._runs < _MIN_CALLS or self._spent < _BUDGET:
                self._try(inputs, is_planned=True)
        for inputs in self._draws.beside_tables() if self._rejects_invalid_ids else ():
            if self._has_budget():
                self._try(inputs, is_planned=True, must_run=True, is_unusual=True)
        for inputs in self._draws.beside_boundaries():
            if self._has_budget():
                self._try(inputs, is_planned=True, is_unusual=True)
        for inputs in self._sweeps():
            self._try(inputs)
        fruitless = 0
        while self._open.any() and fruitless < self._patience(suspects) and self._has_budget():
            fruitless = 0 if self._try(self._next_draw()) else fruitless + 1
        if self._held_rounds > 1:
            self._try_held()
        return [*self._chosen(), *self._failing]

    def _try_held(self) -> None:
        """Tries steady draws for many calls each. They have their own budget, since each costs as much as a search."""
        limit = self._spent + _BUDGET / 2
        for number, inputs in enumerate(self._draws.steady()):
            is_planned, cost = number < _PLANNED_HELD, self._held_rounds * self._probe.cost(self._key, inputs)
            if self._spent + cost < limit and (is_planned or self._open.max(initial=0) >= _SINGLE_GOAL):
                self._try(inputs, is_planned, is_unusual=True, rounds=self._held_rounds)

    def _patience(self, suspects: Suspects) -> float:
        """Returns how many draws without progress end the search. It never gives up on a suspect row."""
        tables = (group for group in self._groups if group.kind == "row" and suspects.get(group.op))
        if any(self._open[group.start : group.stop].max() >= _SINGLE_GOAL for group in tables):
            return math.inf
        return _PATIENCE if self._nearest else _SHORT_PATIENCE

    def _has_budget(self) -> bool:
        return self._runs < _MAX_DRAWS and self._spent < _BUDGET and self._bytes < 4 * _MAX_KEPT_BYTES

    def _suspect_draws(self, suspects: Suspects) -> Iterator[Tensors]:
        """Yields a draw that reads each suspect row, for each input that may be that table's index."""
        for op, rows in suspects.items():
            for name, use in self._uses.items():
                if rows and (words := self._samples.ranges[name].values) is not None:
                    keys = (key for key in keys_of_rows(self._probe.flow, op, rows) if key in words.tolist())
                    yield from (self._draws.with_values(name, [key]) for key in itertools.islice(keys, len(rows)))
                # An input that is hashed into the table reads the row of its own number, at least if by a remainder.
                may_index, lookup = op in use.lookups or (use.numbers and not use.is_closed), use.lookups.get(op)
                for row in rows if may_index and self._samples.ranges[name].values is None else ():
                    if self._draws.fits(name, value := row - (lookup.offset if lookup else 0)):
                        yield self._draws.with_values(name, [value], lookup.columns if lookup else None)

    def _sweeps(self) -> Iterator[Tensors]:
        """Yields draws that read the rows and keys that no sample has read yet, while that makes progress."""
        for group, name, values in self._swept_inputs():
            missing = math.inf
            while self._has_budget() and len(self._others) < _MAX_KEPT:
                wanted = [
                    values[at] for at in np.flatnonzero(self._open[group.start : group.stop]).tolist() if at in values
                ]
                if not 0 < len(wanted) < missing:
                    break
                missing = len(wanted)
                # In any order, since a sum over a sample would hide two neighbouring rows that have changed places.
                shuffled, lookup = self._random.permutation(missing), self._uses[name].lookups.get(group.op)
                yield self._draws.with_values(name, [wanted[at] for at in shuffled], lookup.columns if lookup else None)

    def _swept_inputs(self) -> Iterator[tuple[GoalGroup, str, dict[int, int | bytes]]]:
        """Yields each table with an input that indexes it, and that input's valid value for each row or key."""
        for group in (group for group in self._groups if self._open[group.start : group.stop].any()):
            for name, use in self._uses.items():
                given = self._samples.ranges[name]
                if group.kind == "row" and given.values is None and group.op in use.lookups:
                    offset, low = use.lookups[group.op].offset, max(int(given.low), -use.lookups[group.op].offset)
                    high = min(int(given.high), group.stop - group.start - 1 - offset)
                    yield group, name, {value + offset: value for value in range(low, high + 1)}
                elif group.kind == "key" and given.values is not None:
                    known, keys = set(given.values.tolist()), lookup_keys(self._probe.flow, group.op)
                    yield group, name, {at: key for at, key in enumerate(keys) if key in known}

    def _next_draw(self) -> Tensors:
        """Returns a random draw, or a mutation of the one that came nearest to some open goal."""
        if not self._nearest or self._random.random() < 0.4:
            return self._draws.random()
        goal = list(self._nearest)[self._random.integers(len(self._nearest))]
        others = [inputs for _, inputs in self._nearest.values()]
        others += [found.inputs for found in (*self._planned, *self._others)]
        other = others[self._random.integers(len(others))]
        return self._draws.mutated(self._nearest[goal][1], other, may_be_huge=self._is_decision[goal])

    def _try(
        self,
        inputs: Tensors,
        is_planned: bool = False,
        must_run: bool = False,
        is_unusual: bool = False,
        rounds: int = 1,
    ) -> bool:
        """Runs a draw, keeps it if it is planned or reaches an open goal, and returns whether it made progress.

        The model may fail on a draw only if the reference does too, so a few such draws are kept as well. One that
        `is_unusual` counts as extreme, whatever its magnitude.
        """
        probe, is_extreme = self._probe, is_unusual or self._draws.is_extreme(inputs)
        if is_planned and probe.is_too_large(self._key, inputs):
            return False
        self._runs += 1
        try:
            if not self._is_safe():
                raise ModelError("run", "It crashed.")
            outputs, reached = probe.run_held(self._key, inputs, rounds)
        except ModelError:
            self._spent += rounds * CALL_COST + len(probe.model.content)
            if must_run or (not is_extreme and not probe.is_calibrated and len(self._failing) < _MAX_FAILING):
                self._failing.append(Found(inputs, np.empty(0, int)))
            return False
        self._spent += rounds * probe.cost(self._key, inputs)
        # Huge values reach any clamp. Only a decision of the model shows that it was made for them.
        counted = reached.goals[self._is_decision[reached.goals]] if self._draws.is_huge(inputs) else reached.goals
        gain = self._open[counted].sum()
        if is_planned and len(self._failing) < _MAX_FAILING and is_extreme and probe.gave_nan(self._key, outputs):
            self._failing.append(Found(inputs, np.empty(0, int)))
        if (gain or is_planned) and (not is_extreme or probe.is_well_conditioned(self._key, inputs, outputs, rounds)):
            (self._planned if is_planned else self._others).append(Found(inputs, reached.goals, is_extreme, rounds))
            self._open[reached.goals] = 0
            self._bytes += sum(value.nbytes for value in inputs.values())
        else:
            gain = 0
        return self._came_nearer(inputs, reached) or gain >= (_SINGLE_GOAL if self._nearest else 1)

    def _came_nearer(self, inputs: Tensors, reached: Reached) -> bool:
        """Notes for which open goals a draw is the nearest so far, and returns whether it is so by a clear margin."""
        self._nearest = {goal: nearest for goal, nearest in self._nearest.items() if self._open[goal]}
        is_progress = False
        for goal, distance in reached.distances.items() if self._draws.can_steer else ():
            if self._open[goal] and distance < (before := self._nearest.get(goal, (np.inf,))[0]):
                self._nearest[goal] = distance, inputs
                is_progress |= 1e-6 < distance < 0.7 * before
        return is_progress

    def _chosen(self) -> list[Found]:
        """Returns the planned draws, and then greedily those that reach the most, as far as their cost allows."""
        chosen: list[Found] = []
        weights, others, cost, size = self._weights.copy(), list(self._others), 0.0, 0

        def take(found: Found) -> None:
            nonlocal cost, size
            chosen.append(found)
            weights[found.goals] = 0
            cost += found.rounds * self._probe.cost(self._key, found.inputs)
            size += sum(value.nbytes for value in found.inputs.values())

        for found in self._planned:
            if len(chosen) < _MIN_KEPT or cost < _SEARCHED_COST or weights[found.goals].sum() >= _SINGLE_GOAL:
                take(found)
        while others and len(chosen) < _MAX_KEPT and size < _MAX_KEPT_BYTES:
            gains = [weights[found.goals].sum() for found in others]
            if max(gains) < (1 if cost < _SEARCHED_COST else _SINGLE_GOAL):
                break
            take(others.pop(int(np.argmax(gains))))
        return chosen
