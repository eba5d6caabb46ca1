"""Approaches open goals, by mutating for each the draw that has come nearest to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from tflite_testing._core.tensors import Tensors
from tflite_testing._reference.search.goals import Reached
from tflite_testing._reference.search.mutations import Mutator
from tflite_testing._reference.search.sequences import Phase, Phases, Sequences

_CLEARLY_NEARER, _ROUND_OFF = 0.7, 1e-6
_MAIN_PRIORITY, _PICKS_BEFORE_HUGE, _ATTEMPTS_BEFORE_LEAPS = 4, 3, 8
_SECANT_STEPS, _MAX_STRETCH = 3, 1e4
_STUCK_ATTEMPTS = 3  # An attempt that does not change the distance at all counts as this many more.


@dataclass
class _Nearest:
    distance: float
    phases: Phases
    attempts: int = 0  # Since it last came clearly nearer.


class Steering:
    """The nearest draw for each open goal. The masks say which goals come first, and which are decisions."""

    def __init__(
        self,
        mutator: Mutator,
        sequences: Sequences,
        is_main: np.ndarray,
        is_decision: np.ndarray,
        random: np.random.Generator,
    ) -> None:
        self._mutator, self._is_main, self._is_decision, self._random = mutator, is_main, is_decision, random
        self._sequences = sequences
        self._picks = np.zeros(len(is_main), int)
        self._nearest: dict[int, _Nearest] = {}

    @property
    def has_goals(self) -> bool:
        return bool(self._nearest)

    def may_need_huge(self, goals: np.ndarray | int) -> np.ndarray:
        """Returns which goals are decisions that smaller values have failed to reach.

        Huge values come last, since they reach any clamp, and their round-off hides a small error.
        """
        return self._is_decision[goals] & (self._picks[goals] > _PICKS_BEFORE_HUGE)

    def note(self, phases: Phases, reached: Reached, is_open: np.ndarray, is_huge: bool) -> bool:
        """Notes for which open goals a draw is the nearest so far, and returns whether it is so by a clear margin."""
        self._nearest = {goal: nearest for goal, nearest in self._nearest.items() if is_open[goal]}
        is_progress = False
        for goal, distance in reached.distances.items():
            before = self._nearest.get(goal) or _Nearest(np.inf, phases)
            if is_open[goal] and distance < before.distance and (not is_huge or self.may_need_huge(goal)):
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
        nearest, may_be_huge = self._nearest[goal], bool(self.may_need_huge(goal))
        phases, others = nearest.phases, [*known, *(each.phases[0].inputs for each in self._nearest.values())]
        last = max(len(phases) - 2, 0)  # The phase that came nearest.
        at = last if random.random() < 0.7 else random.integers(last + 1)

        def mutated(inputs: Tensors) -> Tensors:
            return self._mutator.mutated(inputs, others[random.integers(len(others))], may_be_huge)

        def distance(inputs: Tensors) -> float | None:
            reached = attempt((*phases[:at], Phase(inputs, phases[at].rounds), *phases[at + 1 :]))
            return reached.distances.get(goal) if goal in self._nearest else None

        start, before = phases[at].inputs, cast(float | None, nearest.distance)
        if nearest.attempts > _ATTEMPTS_BEFORE_LEAPS and random.random() < 0.4:  # It may be in a local minimum.
            before = distance(start := mutated(start))
        end = mutated(start)
        for _ in range(1 + _SECANT_STEPS):
            if before is None or (after := distance(end)) is None:
                return
            if abs(before - after) * _MAX_STRETCH < before:
                nearest.attempts += _STUCK_ATTEMPTS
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
        self._picks[goal] += 1
        return goal
