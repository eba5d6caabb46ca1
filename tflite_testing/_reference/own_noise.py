"""Whether the reference's own noise explains a difference: how far each place moves when its weights and inputs do.

A rounded value on a boundary, a near tie and an ill-conditioned difference all show there. This runs in a worker.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tflite_testing._compare.thresholds import MOST_DRAWS, NOISE_ALLOWANCE, NUDGE
from tflite_testing._compare.values import absolute_error, structure_difference
from tflite_testing._core.errors import InputsRejected
from tflite_testing._core.tensors import Tensors
from tflite_testing._inputs.plan import FixedPlan

_FRUITLESS_TRIES = 1000  # Places times draws.

Nudge = Callable[[np.ndarray], np.ndarray]


def unexplained(
    oracle: Any, plan: FixedPlan, name: str, sides: tuple[np.ndarray, np.ndarray], wrong: np.ndarray, is_choice: bool
) -> np.ndarray:
    """`sides` are the oracle's output for the plan's last call, and the other. A choice must come out as the other."""
    own, other = sides
    error, random = absolute_error(own, other), np.random.default_rng(0)
    left, fruitless = wrong.copy(), 0
    for _ in range(MOST_DRAWS):
        before = np.count_nonzero(left)
        drawn = _last_outputs(oracle, plan, lambda values: _nudged(values, random)).get(name)
        if drawn is not None and not structure_difference(own, drawn):
            moved = absolute_error(own, drawn)
            is_near = np.isfinite(moved) & (error <= NOISE_ALLOWANCE * moved) & (not is_choice)
            left &= ~is_near & (absolute_error(other, drawn) > 0)
        remaining = np.count_nonzero(left)
        # Noise explains a good part of what is left with each draw, so many places that stay wrong need few draws.
        fruitless = fruitless + 1 if remaining > before * (1 - 1 / MOST_DRAWS) else 0
        if not remaining or (fruitless - 1) * remaining >= _FRUITLESS_TRIES:
            break
    return left


def _last_outputs(oracle: Any, plan: FixedPlan, nudge: Nudge) -> Tensors:
    try:
        return plan.last_outputs(oracle.nudged(nudge), nudge)
    except InputsRejected:  # A value at the very edge of what it takes.
        return {}


def _nudged(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Whole numbers are exact: one may be an exponent, a count or a padding."""
    if values.dtype not in (np.float32, np.float64) or np.array_equal(values, np.rint(values)):
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        moved = values + values * (NUDGE * (2 * random.random(values.shape, np.float32) - 1))
    return np.asarray(np.where(np.isfinite(moved), moved, values), values.dtype)
