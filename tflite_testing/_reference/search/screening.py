"""Compares the draws that add no coverage with the reference, if the model is small, and picks those that differ.

Coverage is read from the model's ops, so it misses a bug that shows only in a combination of goals, or where no op has
a goal. A small model can afford hundreds of further calls of the reference. Only the draws that differ clearly are
stored as samples, so that a test of a correct model stays as short as it was.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tflite_testing._compare.thresholds import PERTURBATION
from tflite_testing._compare.values import finite_magnitude, largest, largest_error, without_masks
from tflite_testing._core.tensors import Tensors, dtype_name, is_inexact
from tflite_testing._reference.search.selection import MAX_KEPT_BYTES, Found

# A draw differs clearly if it is off by this fraction of an output's magnitude, or by the second one if the model's
# weights are rounded. Among hundreds of extreme draws, some would exceed the usual tolerance by chance.
_CLEAR_ERROR, _CLEAR_ERROR_IF_ROUNDED = 2e-3, 0.05
_MAX_PICKED = 8
SPARE_DRAWS = 200  # A search adds this many draws for the screening. A model that cannot afford them gets none.


@dataclass(frozen=True)
class Spare:
    """A draw that ran well, with the model's outputs for each of its calls. It is kept only if those are wrong."""

    found: Found
    outputs: list[Tensors]


class Spares:
    """Collects the spare draws of one signature, up to a `budget` for the calls of the reference."""

    def __init__(self, budget: float, usual_cost: float) -> None:
        self._budget = budget if SPARE_DRAWS * usual_cost < budget else 0
        self._spares, self._cost, self._size = list[Spare](), 0.0, 0

    @property
    def has_room(self) -> bool:
        return self._cost < self._budget and self.has_memory

    @property
    def has_memory(self) -> bool:
        return self._size < MAX_KEPT_BYTES

    def affords(self, cost: float) -> bool:
        return SPARE_DRAWS * cost < self._budget

    def make_room(self) -> None:
        """Frees half of the budget, so that a later stage of the search has its share."""
        self._cost = min(self._cost, self._budget / 2)

    def add(self, spare: Spare) -> None:
        self._spares.append(spare)
        self._cost += spare.found.cost
        self._size += spare.found.size + sum(value.nbytes for outputs in spare.outputs for value in outputs.values())

    def other_than(self, kept: Iterable[Found]) -> list[Spare]:
        are_kept = set(kept)
        return [spare for spare in self._spares if spare.found not in are_kept]


def differing(spares: Sequence[Spare], run: Callable[[Found], Iterable[Tensors]], is_rounded: bool) -> list[Found]:
    """Returns the few draws on which the model is furthest from the reference, whose outputs `run` yields."""
    expected = [list(run(spare.found)) for spare in spares]
    magnitudes = [_magnitudes(calls) for calls in expected]
    # An output that is tiny for one draw keeps the round-off of its usual size.
    names = {name for own in magnitudes for name in own}
    usual = {name: float(np.median([own[name] for own in magnitudes if name in own])) for name in names}

    def error(at: int) -> float:
        # A small output may be the difference of values as large as the inputs, and keep their round-off.
        inputs = (value for phase in spares[at].found.phases for value in phase.inputs.values())
        numbers = (largest(finite_magnitude(value)) for value in inputs if value.dtype.kind in "fiu")
        floor = PERTURBATION / _CLEAR_ERROR * max(numbers, default=0)
        scales = {name: max(own, usual[name], floor) for name, own in magnitudes[at].items()}
        errors = (
            (largest_error(value, actual[name]), scales.get(name, 0))
            for outputs, actual in zip(expected[at], spares[at].outputs, strict=False)
            for name, value in outputs.items()
            if name in actual
        )
        return max((min(error / scale, 1) if scale else float(error > 0) for error, scale in errors), default=0)

    errors = [error(at) for at in range(len(spares))]
    worst = sorted(range(len(spares)), key=lambda at: -errors[at])[:_MAX_PICKED]
    return [spares[at].found for at in worst if errors[at] > (_CLEAR_ERROR_IF_ROUNDED if is_rounded else _CLEAR_ERROR)]


def _magnitudes(calls: Sequence[Tensors]) -> dict[str, float]:
    """Returns the largest value of each float output. Other outputs must match exactly, and so have no magnitude."""
    names = [name for outputs in calls[:1] for name, value in outputs.items() if is_inexact(dtype_name(value))]
    return {name: max(largest(finite_magnitude(without_masks(outputs[name]))) for outputs in calls) for name in names}
