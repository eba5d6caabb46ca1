"""Searches for the samples that reach the open goals of one signature."""

import contextlib
import dataclasses
import enum
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tflite_testing._core.errors import ModelError
from tflite_testing._core.runner import SpecialValues
from tflite_testing._core.tensors import Tensors
from tflite_testing._inputs.learning import InputUse, has_costly_lengths, keys_of_rows, length_hints, lookup_keys
from tflite_testing._inputs.schedule import Schedule
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._reference.search.draws import Draws
from tflite_testing._reference.search.goals import GoalGroup, Reached, table_rows
from tflite_testing._reference.search.mutations import Mutator
from tflite_testing._reference.search.probe import BUDGET, CALL_COST, MIN_CALLS, SEQUENCE_BUDGET, Probe
from tflite_testing._reference.search.screening import SPARE_DRAWS, Spare, Spares
from tflite_testing._reference.search.selection import MAX_KEPT, MAX_KEPT_BYTES, SINGLE_GOAL, Found, chosen
from tflite_testing._reference.search.sequences import LONG_ROUNDS, Phases, Sequences
from tflite_testing._reference.search.steering import Steering
from tflite_testing._reference.search.tables import suspect_numbers

_MAX_DRAWS = 1000
_LONG_CALL_COST = 2e9
_LONGEST, _LONGEST_IF_COSTLY = 50_000, 1100
_MAX_FAILING = 3
# One phase of a sequence may cost a tenth of their budget, and has at most this many rounds.
_MAX_ROUNDS = 512
_SPARE_CALLS = 5000  # A small model gets this many more calls in sequences, for the screening.
# The search ends after this many draws without progress: on the goals that mutation can approach, or else on any.
_PATIENCE, _SHORT_PATIENCE = 150, 30
_BULK_KINDS = ("row", "key", "position", "channel")
# The model does not show which inputs reach a threshold that it has lost. So all these scales are tried, on a budget
# that is this many times larger. A model with a suspect row gets that budget too.
_EFFORT_IF_LOST = 4
_SCALES = (1, 10, 0.1, 0.01, 100, 1e3, 1e4, 1e5)


class _Keep(enum.IntEnum):
    """When a draw is kept. One that is extreme is kept only if its outputs are well-conditioned."""

    IF_NEW = 0  # If it reaches an open goal.
    IF_IT_RUNS = 1
    EVEN_IF_IT_FAILS = 2  # The model may fail on a draw only if the reference does too.


class InputSearch:
    """The search for one signature. `is_reached` says which goals need no further sample.

    `lost` are the reference's special values that the model lacks. `is_safe` is called before each draw is run, and
    returns false for one that crashed an earlier attempt.
    """

    def __init__(
        self,
        probe: Probe,
        key: str,
        schedule: Schedule,
        request: ReferenceRequest,
        is_reached: np.ndarray,
        lost: SpecialValues,
        is_safe: Callable[[], bool],
    ) -> None:
        self._probe, self._key, self._samples, self._request = probe, key, schedule.samples[key], request
        self._lost, self._is_safe = lost, is_safe
        thresholds = (*lost.thresholds, *suspect_numbers(probe.flow, probe.suspects))
        self._uses = {name: _with_thresholds(use, thresholds) for name, use in probe.uses(key).items()}
        seed = zlib.crc32(f"{request.inputs.seed}/{key}".encode())
        limits = probe.links[key].calibrated_ranges if probe.is_calibrated else {}
        self._draws, self._random = Draws(self._samples, self._uses, limits, seed), np.random.default_rng(seed)
        usual_cost = probe.cost(key, self._draws.usual())
        affordable = np.clip(SEQUENCE_BUDGET / 10 / usual_cost, LONG_ROUNDS, _MAX_ROUNDS)
        self._sequences = Sequences(self._draws, min(schedule.long_rounds, int(affordable)), self._random)
        self._groups = probe.goals.within(probe.subgraph(key))
        self._weights = self._by_goal(lambda group: 1 if group.kind in _BULK_KINDS else SINGLE_GOAL) * ~is_reached
        self._open = self._weights.copy()  # What each goal is still worth.
        self._is_decision = self._by_goal(lambda group: group.is_decision) > 0
        self._is_suspect = self._by_goal(lambda group: group.kind == "suspect") > 0
        self._is_main = self._by_goal(lambda group: group.kind != "detail") > 0
        # A report needs all of its goals for each sample. The others are measured only while they are open.
        self._is_counted = self._by_goal(lambda group: group.is_reported) * self._weights > 0
        self._mutator = Mutator(self._draws.domains, self._random)
        self._steering = Steering(self._mutator, self._sequences, self._is_main, self._is_decision, self._random)
        self._planned: list[Found] = []
        self._failing: list[Found] = []
        self._others: list[Found] = []
        self._telling: list[Tensors] = []  # The draws that were the first to reach a result or a branch.
        self._detailed: list[Tensors] = []  # Those that were the first to reach any other goal of a decision.
        self._effort = _EFFORT_IF_LOST if lost.thresholds or any(probe.suspects.values()) else 1
        # Rounding makes a calibrated model differ on every draw. Its audit compares the constants instead.
        self._spares = Spares(0 if probe.is_calibrated else self._effort * BUDGET, usual_cost)
        self._budget, self._spent, self._runs, self._fruitless, self._bytes = self._effort * BUDGET, 0.0, 0, 0, 0

    def run(self) -> tuple[list[Found], list[Spare]]:
        """Tries the planned draws, then random and mutated ones, then sequences. Returns those to keep or screen."""
        draws, single = self._draws, self._sequences.single
        for inputs in self._suspect_draws():
            self._try(single(inputs), _Keep.EVEN_IF_IT_FAILS)
        self._try_each(draws.with_words([word for word, _ in self._lost.vocabulary]), _Keep.IF_IT_RUNS)
        for inputs in filter(None, itertools.chain(*itertools.zip_longest(draws.planned_values(), self._lengths()))):
            if self._runs < MIN_CALLS or self._spent < BUDGET:
                self._try(single(inputs), _Keep.IF_IT_RUNS)
        # NumPy and JAX accept ids outside a table, so a reference function does not show whether they are valid.
        if not self._request.models.reference_function:
            self._try_each(draws.beside_tables(), _Keep.EVEN_IF_IT_FAILS)
        self._try_each(draws.beside_boundaries(), _Keep.IF_IT_RUNS)
        if not self._probe.may_break_ties:
            self._try_each(draws.on_boundaries(), _Keep.IF_IT_RUNS if self._lost.thresholds else _Keep.IF_NEW)
        self._try_each(self._on_every_scale(), _Keep.IF_IT_RUNS)
        self._try_each(self._peaks(), _Keep.IF_NEW)
        for inputs in self._sweeps():
            self._try(single(inputs))
        self._steer(self._step)
        self._wander()
        if self._sequences.longest:
            self._search_sequences()
        kept = [*chosen(self._planned, self._others, self._weights, self._effort), *self._failing]
        return kept, self._spares.other_than(kept)

    def _wander(self) -> None:
        """Tries draws that aim at no goal: new ones of any length, and variations of those that were worth keeping."""
        self._spares.make_room()
        known, draws, random, filters = self._known(), self._draws, self._random, self._probe.filters(self._key)
        for _ in itertools.takewhile(lambda _: self._spares.has_room, range(self._effort * SPARE_DRAWS)):
            shapes = None if self._request.inputs.dim_sizes else draws.random_shapes()
            inputs = draws.like_filters(filters) if filters and random.random() < 0.4 else draws.random(shapes)
            if known and random.random() < 0.5:
                parent, other = (known[at] for at in random.integers(len(known), size=2))
                inputs = self._mutator.mutated(parent, other if random.random() < 0.5 else inputs, may_be_huge=False)
            if self._spares.affords(self._probe.cost(self._key, inputs)):
                self._try(self._sequences.single(inputs), is_unusual=True)

    def _search_sequences(self) -> None:
        """Tries sequences of many calls. They have their own budget, since each costs as much as many draws."""
        telling, visited = self._telling[:], [*self._telling, *self._detailed]
        self._budget, self._spent, self._runs = SEQUENCE_BUDGET, 0.0, 0
        self._spares.make_room()
        for phases in self._sequences.planned(telling, self._lost.thresholds):
            if self._spent + self._cost(phases) < self._budget / 2:
                self._try(phases, _Keep.IF_IT_RUNS, is_unusual=True)
        for phases in self._sequences.tours(telling, visited):
            if self._steering.has_goals and self._spent + self._cost(phases) < self._budget * 3 / 4:
                self._try(phases, is_unusual=True)
        if self._steering.has_goals and self._spent:
            self._steer(self._step_in_sequences)
        self._wander_in_sequences(telling, visited)

    def _wander_in_sequences(self, telling: list[Tensors], visited: list[Tensors]) -> None:
        """Tries tours and long sequences for the screening alone. They are not measured, and so cost far less."""
        if not self._spares.affords(0):
            return
        sequences, left = self._sequences, self._effort * _SPARE_CALLS
        long = (sequences.long(telling, visited or self._known()) for _ in itertools.count())
        for phases in itertools.chain(sequences.tours(telling, visited), long):
            if (left := left - sum(phase.rounds for phase in phases)) < 0 or not self._spares.has_memory:
                break
            with contextlib.suppress(ModelError):
                if self._is_safe():
                    run = self._probe.run_phases(self._key, phases, np.zeros(self._probe.goals.count, bool))
                    if self._probe.is_well_conditioned(self._key, phases, run):
                        self._spares.add(Spare(Found(phases, run.reached.goals, is_extreme=True), run.outputs))

    def _steer(self, step: Callable[[], object]) -> None:
        """Takes steps until the goals are reached or no longer come nearer. It never gives up on a suspect row."""
        self._fruitless = 0
        while self._open.any() and self._has_budget():
            patience = _PATIENCE if self._steering.has_goals else _SHORT_PATIENCE
            if self._fruitless >= patience and not self._open[self._is_suspect].any():
                break
            step()

    def _step(self) -> None:
        if self._steering.has_goals and self._random.random() < 0.55:
            self._steering.approach(self._known(), self._try)
        elif self._telling and self._random.random() < 0.4:  # Behind a rare decision there is more to reach.
            parent = self._telling[self._random.integers(len(self._telling))]
            self._try(self._sequences.single(self._mutator.mutated(parent, self._draws.random(), may_be_huge=False)))
        else:
            self._try(self._sequences.single(self._draws.random()))

    def _step_in_sequences(self) -> None:
        def attempt(phases: Phases) -> Reached:
            return self._try(phases, is_unusual=True)

        way = self._random.integers(3) if self._steering.has_goals else 0
        if way == 0:
            attempt(self._sequences.random(self._telling or self._known()))
        elif way == 1:
            attempt(self._sequences.rearranged(self._steering.promising(), self._telling or self._known()))
        else:
            self._steering.approach(self._known(), attempt)

    def _known(self) -> list[Tensors]:
        return [phase.inputs for found in (*self._planned, *self._others) for phase in found.phases]

    def _by_goal(self, value: Callable[[GoalGroup], float]) -> np.ndarray:
        """Returns an array with the `value` of each goal's group, and 0 for the goals of other signatures."""
        values = np.zeros(self._probe.goals.count)
        for group in self._groups:
            values[group.start : group.stop] = value(group)
        return values

    def _has_budget(self) -> bool:
        return self._runs < _MAX_DRAWS and self._spent < self._budget and self._bytes < 4 * MAX_KEPT_BYTES

    def _cost(self, phases: Phases) -> float:
        return sum(phase.rounds * self._probe.cost(self._key, phase.inputs) for phase in phases)

    def _lengths(self) -> Iterator[Tensors]:
        """Yields draws of other lengths, unless the user gave the shapes."""
        flow = self._probe.flow
        longest = _LONGEST_IF_COSTLY if has_costly_lengths(flow) else _LONGEST
        # A long input is costly. It is worth that only if a table has a suspect row, which may be a late position.
        limit = math.inf if any(self._probe.suspects.values()) else _LONG_CALL_COST
        if not self._request.inputs.dim_sizes:
            shapes = self._draws.planned_shapes(length_hints(flow, self._lost.thresholds), longest)
            small = (each for each in shapes if sum(map(math.prod, each.values())) < MAX_KEPT_BYTES / 4)
            yield from (each for each in map(self._draws.usual, small) if self._probe.cost(self._key, each) < limit)

    def _on_every_scale(self) -> Iterator[Tensors]:
        """Yields draws of many magnitudes if the model seems to be wrong. An integer may be a float's bucket."""
        for factor in _SCALES if self._effort > 1 else ():
            yield from self._draws.on_scale(factor)

    def _peaks(self) -> Iterator[Tensors]:
        """Yields draws that read each suspect row if an argmax of an input is the index of its table."""
        for op, rows in self._probe.suspects.items():
            if count := table_rows(self._probe.flow, op):
                for inputs in itertools.chain.from_iterable(self._draws.with_peak(row, count) for row in rows):
                    if self._open[self._is_suspect].any():
                        yield inputs

    def _suspect_draws(self) -> Iterator[Tensors]:
        """Yields a draw that reads each suspect row, for each input that may be that table's index."""
        for op, rows in self._probe.suspects.items():
            for name, use in self._uses.items():
                if rows and (words := self._samples.ranges[name].values) is not None:
                    keys = (key for key in keys_of_rows(self._probe.flow, op, rows) if key in words.tolist())
                    yield from (self._draws.with_values(name, [key]) for key in itertools.islice(keys, len(rows)))
                # An input that is hashed into the table reads the row of its own number, at least if by a remainder.
                may_index, lookup = op in use.lookups or (use.numbers and not use.is_closed), use.lookups.get(op)
                for row in rows if may_index and self._samples.ranges[name].values is None else ():
                    if self._draws.fits(name, value := row - (lookup.offset if lookup else 0)):
                        yield self._draws.with_values(name, [value], lookup.columns if lookup else None)
                        yield from self._draws.with_value_once(name, value, lookup.columns if lookup else None)

    def _sweeps(self) -> Iterator[Tensors]:
        """Yields draws that read the rows and keys that no sample has read yet, while that makes progress."""
        for group, name, values in self._swept_inputs():
            missing = math.inf
            while self._has_budget() and len(self._others) < MAX_KEPT:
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

    def _try_each(self, draws: Iterable[Tensors], keep: _Keep) -> None:
        """Tries unusual draws, as far as the budget allows."""
        for inputs in itertools.takewhile(lambda _: self._has_budget(), draws):
            self._try(self._sequences.single(inputs), keep, is_unusual=True)

    def _try(self, phases: Phases, keep: _Keep = _Keep.IF_NEW, is_unusual: bool = False) -> Reached:
        """Runs a draw, keeps it if it deserves that, and returns what it reached.

        One that `is_unusual` counts as extreme, whatever its magnitude.
        """
        probe, drawn = self._probe, phases[:-1] or phases  # A sequence ends with usual calls.
        is_extreme = is_unusual or any(self._draws.is_extreme(phase.inputs) for phase in drawn)
        self._runs, self._fruitless = self._runs + 1, self._fruitless + 1
        if keep and any(probe.is_too_large(self._key, phase.inputs) for phase in drawn):
            return Reached()
        try:
            if not self._is_safe():
                raise ModelError("run", "It crashed.")
            run = probe.run_phases(self._key, phases, self._is_counted | (self._open > 0))
        except ModelError:
            self._spent += sum(phase.rounds for phase in phases) * CALL_COST + len(probe.model.content)
            is_valid = not is_extreme and not probe.is_calibrated and len(self._failing) < _MAX_FAILING
            if is_valid or keep == _Keep.EVEN_IF_IT_FAILS:
                self._failing.append(Found(phases, np.empty(0, int)))
            return Reached()
        self._spent += (cost := self._cost(phases))
        if keep and is_extreme and len(self._failing) < _MAX_FAILING and probe.gave_nan(self._key, run.outputs[-1]):
            self._failing.append(Found(phases, np.empty(0, int)))
        goals, is_huge = run.reached.goals, any(self._draws.is_huge(phase.inputs) for phase in drawn)
        goals = goals[self._steering.may_need_huge(goals)] if is_huge else goals
        new = goals[self._open[goals] > 0]
        found, is_spare = Found(phases, goals, is_extreme, cost), self._spares.has_room and not is_huge
        is_wanted = new.size or keep or is_spare
        is_sound = is_wanted and (not is_extreme or probe.is_well_conditioned(self._key, phases, run))
        if is_sound and is_spare:
            self._spares.add(Spare(found, run.outputs))
        if is_sound and (new.size or keep):
            if self._open[new].sum() >= (SINGLE_GOAL if self._steering.has_goals else 1):
                self._fruitless = 0
            if (decisions := new[self._is_decision[new]]).size:
                (self._telling if self._is_main[decisions].any() else self._detailed).append(drawn[-1].inputs)
            (self._planned if keep else self._others).append(found)
            self._open[goals] = 0
            self._bytes += found.size
        if self._draws.domains and self._steering.note(phases, run.reached, self._open, is_huge):
            self._fruitless = 0
        return run.reached


def _with_thresholds(use: InputUse, thresholds: tuple[float, ...]) -> InputUse:
    """Returns an input's use with thresholds added that it may be compared with."""
    whole = (float(threshold) for threshold in thresholds if isinstance(threshold, float) and threshold.is_integer())
    return dataclasses.replace(use, boundaries=(*thresholds, *use.boundaries), exact_values=(*whole, *use.exact_values))
