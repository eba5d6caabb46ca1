"""Chooses among the draws that reached new goals those that become samples, as far as their cost allows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tflite_testing._reference.search.probe import SEQUENCE_BUDGET
from tflite_testing._reference.search.sequences import LONG_ROUNDS, Phases

SINGLE_GOAL = 1000  # A row, key, position or channel is worth 1, and any other goal this much.
MAX_KEPT, MAX_KEPT_BYTES = 128, 64 << 20
_MIN_KEPT = 3
_SEARCHED_COST = 6e9  # The samples that are kept may cost this much on each device.


@dataclass(frozen=True, eq=False)
class Found:
    """A draw that is worth a run of the reference, with the goals that it reaches, and whether it is extreme."""

    phases: Phases
    goals: np.ndarray
    is_extreme: bool = False
    cost: float = 0

    @property
    def size(self) -> int:
        """The bytes of its inputs."""
        return sum(value.nbytes for phase in self.phases for value in phase.inputs.values())


def chosen(planned: Sequence[Found], others: Sequence[Found], worth: np.ndarray, effort: int) -> list[Found]:
    """Returns the `planned` draws, and then greedily those that reach the most, by each goal's `worth`.

    The planned ones may cost `effort` times as much as usual.
    """
    taken: list[Found] = []
    worth, left, cost, size = worth.copy(), list(others), 0.0, 0

    def take(found: Found) -> None:
        nonlocal cost, size
        taken.append(found)
        worth[found.goals] = 0
        cost, size = cost + found.cost, size + found.size

    for found in planned:
        is_long = sum(phase.rounds for phase in found.phases) >= LONG_ROUNDS
        limit = effort * _SEARCHED_COST + (SEQUENCE_BUDGET / 2 if is_long else 0)
        if len(taken) < _MIN_KEPT or cost < limit or worth[found.goals].sum() >= SINGLE_GOAL:
            take(found)
    most = max(MAX_KEPT, len(taken) + MAX_KEPT // 2)
    while left and len(taken) < most and size < MAX_KEPT_BYTES:
        gains = [worth[found.goals].sum() for found in left]
        if max(gains) < (1 if cost < _SEARCHED_COST else SINGLE_GOAL):
            break
        take(left.pop(int(np.argmax(gains))))
    return taken
