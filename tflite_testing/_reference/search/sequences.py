"""Strings draws together into sequences of calls, which fill, drain and reset the state of a model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tflite_testing._core.tensors import Tensors
from tflite_testing._reference.search.draws import Draws

_USUAL_ROUNDS = 2  # Usual calls end each sequence, since a wrong state shows only in later outputs.
LONG_ROUNDS, _MAX_PHASES, _MAX_HELD_DRAWS, _MAX_VISITS = 64, 4, 6, 24
_MAX_PULSED_DRAWS = 3
_QUIET, _USUAL, _LOUD = 1e-3, 0.9, 5.0


class Phase(NamedTuple):
    """Inputs that a model gets in `rounds` calls in a row."""

    inputs: Tensors
    rounds: int = 1


Phases = tuple[Phase, ...]
"""The calls of one searched sample, from a fresh state on. A model without state gets a single call."""


def inputs_by_call(phases: Sequence[Phase]) -> list[Tensors]:
    return [phase.inputs for phase in phases for _ in range(phase.rounds)]


class Sequences:
    """Generates sequences whose phases have up to `longest` rounds. That is 0 for a model without state."""

    def __init__(self, draws: Draws, longest: int, random: np.random.Generator) -> None:
        self._draws, self.longest, self._random = draws, longest, random
        self._end = (Phase(draws.usual(), _USUAL_ROUNDS),) if longest else ()

    def single(self, inputs: Tensors) -> Phases:
        """Returns the shortest sequence that shows what a draw does."""
        return (Phase(inputs), *self._end)

    def planned(self, telling: Sequence[Tensors], thresholds: Sequence[float]) -> Iterator[Phases]:
        """Yields long steady signals, since changing ones never fill an accumulator or count up a streak.

        Among them are the `telling` draws, which each made the model decide something new, and signals that add up to
        the given `thresholds`. A telling draw is also repeated as a pulse, for a model that counts edges, and then
        stays away, so that timers run out.
        """
        steady, rounds = self._draws.steady, min(self.longest, LONG_ROUNDS)
        for factor in (_USUAL, -_USUAL):
            yield Phase(steady(factor), self.longest), *self._end
        yield Phase(steady(_LOUD), rounds // 8), Phase(steady(_QUIET), self.longest), *self._end
        for inputs in telling[:_MAX_HELD_DRAWS]:
            yield *self._end, Phase(inputs, rounds), *self._end
        for inputs in telling[:_MAX_PULSED_DRAWS]:
            pause = self._draws.usual()
            yield *[Phase(inputs), Phase(pause)] * (rounds // 4), Phase(pause, rounds), *self._end
        largest = max([_LOUD, *(abs(threshold) / 8 for threshold in thresholds)])
        for factor in (largest, -largest):
            yield Phase(steady(factor), rounds), Phase(steady(-factor), rounds // 4), *self._end

    def tours(self, telling: Sequence[Tensors], visited: Sequence[Tensors]) -> Iterator[Phases]:
        """Yields sequences that try the `visited` draws in the state that each `telling` one leads to.

        That reaches a reset after an alarm, or the second threshold of a latch.
        """
        for home in telling[:_MAX_HELD_DRAWS]:
            visits = (Phase(inputs) for visit in visited[:_MAX_VISITS] for inputs in (visit, home))
            yield Phase(home, LONG_ROUNDS // 4), *visits, *self._end

    def up_to(self, phases: Phases, call: int) -> Phases:
        """Returns a sequence without the calls after the given one, except for the usual ones at its end."""
        kept, left = [], call + 1
        for inputs, rounds in phases[:-1]:
            if left > 0:
                kept.append(Phase(inputs, min(rounds, left)))
            left -= rounds
        return (*kept, *self._end) if kept else phases

    def random(self, known: Sequence[Tensors]) -> Phases:
        """Returns a few phases, each with one of the `known` draws or a new one."""
        return (*(self._phase(known) for _ in range(self._random.integers(1, _MAX_PHASES))), *self._end)

    def long(self, telling: Sequence[Tensors], known: Sequence[Tensors]) -> Phases:
        """Returns a few phases of which many last as long as they may, so that timers run out and periods repeat."""
        random, phases = self._random, []
        for _ in range(random.integers(2, _MAX_PHASES + 2)):
            rounds = self.longest if random.random() < 0.3 else round(self.longest ** random.random())
            phases.append(Phase(self._phase(telling if random.random() < 0.3 else known).inputs, rounds))
        return (*phases, *self._end)

    def rearranged(self, phases: Phases, known: Sequence[Tensors]) -> Phases:
        """Returns the sequence with one phase made longer, replaced or added."""
        changed, way = list(phases[:-1]), self._random.integers(3)
        at = self._random.integers(len(changed))
        if way == 0:
            changed[at] = Phase(changed[at].inputs, min(4 * changed[at].rounds, self.longest))
        elif way == 1 or len(changed) >= _MAX_PHASES:
            changed[at] = self._phase(known)
        else:
            changed.insert(at + self._random.integers(2), self._phase(known))
        return (*changed, *self._end)

    def _phase(self, known: Sequence[Tensors]) -> Phase:
        random = self._random
        inputs = known[int(random.integers(len(known)))] if known and random.random() < 0.6 else self._draws.random()
        return Phase(inputs, round(min(self.longest, LONG_ROUNDS) ** random.random()))
