"""Approaches open goals, by mutating for each the draw that has come nearest to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tflite_testing._core.tensors import Tensors
from tflite_testing._reference.search.goals import Reached
from tflite_testing._reference.search.mutations import Mutator
from tflite_testing._reference.search.sequences import Phase, Phases, Sequences

_CLEARLY_NEARER, _ROUND_OFF = 0.7, 1e-6
_MAIN_PRIORITY = 4
_SECANT_STEPS, _MAX_STRETCH = 3, 1e4
_STUCK_ATTEMPTS = 3  # An attempt that does not change the distance at all counts as this many more.


@dataclass
class _Nearest:
    distance: float
    phases: Phases
    attempts: int = 0  # Since it last came clearly nearer.


class Steering:
    """The nearest draw for each open goal. The masks say which goals come first, and which may need huge values."""

    def __init__(
        self,
        mutator: Mutator,
        sequences: Sequences,
        is_main: np.ndarray,
        may_be_huge: np.ndarray,
        random: np.random.Generator,
    ) -> None:
        self._mutator, self._is_main, self._may_be_huge, self._random = mutator, is_main, may_be_huge, random
        self._sequences = sequences
        self._nearest: dict[int, _Nearest] = {}

    @property
    def has_goals(self) -> bool:
        return bool(self._nearest)

    def note(self, phases: Phases, reached: Reached, is_open: np.ndarray) -> bool:
        """Notes for which open goals a draw is the nearest so far, and returns whether it is so by a clear margin."""
        self._nearest = {goal: nearest for goal, nearest in self._nearest.items() if is_open[goal]}
        is_progress = False
        for goal, distance in reached.distances.items():
            before = self._nearest.get(goal) or _Nearest(np.inf, phases)
            if is_open[goal] and distance < before.distance:
                is_clear = _ROUND_OFF < distance < _CLEARLY_NEARER * before.distance
                needed = self._sequences.up_to(phases, reached.calls[goal])
                self._nearest[goal] = _Nearest(distance, needed, 0 if is_clear else before.attempts)
                is_progress |= is_clear
        return is_progress

    def promising(self) -> Phases:
        """Returns the nearest draw of some goal."""
        return self._nearest[self._next_goal()].phases

    def approach(self, known: Sequence[Tensors], attempt: Callable[[Phases], Reached]) -> None:
        """Mutates the nearest draw of some goal, and follows that direction to where the goal's distance would be 0.

        Most distances are linear in pieces, so this secant method takes few steps however narrow the goal is.
        """
        goal, random = self._next_goal(), self._random
        phases, before, may_be_huge = self._nearest[goal].phases, self._nearest[goal].distance, self._may_be_huge[goal]
        others = [*known, *(nearest.phases[0].inputs for nearest in self._nearest.values())]
        last = max(len(phases) - 2, 0)  # The phase that came nearest.
        at = last if random.random() < 0.7 else random.integers(last + 1)
        start = phases[at].inputs
        end = self._mutator.mutated(start, others[random.integers(len(others))], may_be_huge)
        for _ in range(1 + _SECANT_STEPS):
            reached = attempt((*phases[:at], Phase(end, phases[at].rounds), *phases[at + 1 :]))
            after = reached.distances.get(goal, before)
            if goal not in self._nearest:
                return
            if abs(before - after) * _MAX_STRETCH < before:
                self._nearest[goal].attempts += _STUCK_ATTEMPTS
                return
            following = self._mutator.along(start, end, before / (before - after), may_be_huge)
            if after < before:
                start, before = end, after
            end = following

    def _next_goal(self) -> int:
        """Picks a goal, preferably a main one that has not resisted for long."""
        goals = list(self._nearest)
        priorities = np.where(self._is_main[goals], _MAIN_PRIORITY, 1) / [
            1 + nearest.attempts for nearest in self._nearest.values()
        ]
        goal = goals[self._random.choice(len(goals), p=priorities / priorities.sum())]
        self._nearest[goal].attempts += 1
        return goal
