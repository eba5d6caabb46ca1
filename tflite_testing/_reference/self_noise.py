"""Measures how far TensorFlow's outputs change when its inputs change by one unit in the last place."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tflite_testing._compare.values import largest_error
from tflite_testing._core.errors import InputsRejected
from tflite_testing._core.tensors import Tensors
from tflite_testing._inputs.plan import FixedPlan

_NUDGED_RUNS = 4
_NUDGEABLE = (np.float16, np.float32, np.float64)


@dataclass(frozen=True)
class SelfNoise:
    """By output name. `floor` is empty if no input can be nudged."""

    random_ops: tuple[str, ...]
    floor: dict[str, float]


def measure_self_noise(source: Any, plan: FixedPlan, expected: Tensors, nudge: bool) -> SelfNoise:
    """Runs in a worker. `expected` is what the episode's last call gave before."""
    random = np.random.default_rng(0)

    def distances() -> dict[str, float]:
        source.reset()
        outputs = plan.last_outputs(source.run, lambda value: _nudge(value, random))
        return {name: largest_error(expected[name], outputs[name]) for name in expected}

    random_ops = tuple(sorted({op for call in plan.episode for op in source.traits(call.signature).random_ops}))
    has_floats = any(value.dtype in _NUDGEABLE for call in plan.episode for value in plan.inputs(call).values())
    try:
        nudged = [distances() for _ in range(_NUDGED_RUNS if nudge and has_floats else 0)]
    except InputsRejected:  # A value at the very edge of what it takes.
        nudged = []
    source.reset()
    return SelfNoise(random_ops, {name: max(run[name] for run in nudged) for name in expected if nudged})


def _nudge(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    if values.dtype not in _NUDGEABLE:
        return values
    moved = np.nextafter(values, random.choice(np.array([-np.inf, np.inf], values.dtype), values.shape))
    # Zeros and infinities are exact, not rounded.
    return np.where(np.isfinite(values) & (values != 0), moved, values)
