"""How much of the reference's answer to the all-zero sample can be trusted.

On a constant input, a normalization divides round-off by the root of its epsilon, and two sound implementations part
widely. A log divides by its floor too, but there the zeros are exact, and so is the answer.
"""

from collections.abc import Callable

import numpy as np

from tflite_testing._compare.thresholds import LONG_SUM, MOST_ZERO_SHARE, NOISE_ALLOWANCE, NUDGE, RELATIVE_TOLERANCE
from tflite_testing._compare.values import as_float, finite_magnitude, largest
from tflite_testing._core.calls import ALL_ZERO
from tflite_testing._core.errors import InputsRejected
from tflite_testing._core.tensors import Tensors, dtype_name, is_inexact, is_integer
from tflite_testing._inputs.samples import Samples


def is_an_answer(output: np.ndarray) -> bool:
    """Some infinities are fine, as in banned logits. After a NaN, even the integer outputs are arbitrary."""
    if not is_inexact(dtype_name(output)) or not output.size:
        return True
    return bool(np.isfinite(output).any() and not np.isnan(output).any())


def zero_slack(samples: Samples, run_fresh: Callable[[Tensors], Tensors]) -> dict[str, float]:
    """The error to allow on the all-zero sample, for each output that magnifies round-off there."""
    zeros = samples.get(ALL_ZERO, 0)
    has_floats = any(dtype_name(value).startswith("float") for value in zeros.values())
    try:
        expected = run_fresh(zeros)
        moved = _distances(expected, run_fresh(_disturbed(samples, zeros, NUDGE if has_floats else None)))
        sizes = {name: largest(finite_magnitude(expected[name])) for name in moved}
        # Integer inputs move by a whole step, which says little: only an output that leaps is given any slack.
        least = RELATIVE_TOLERANCE if has_floats else MOST_ZERO_SHARE
        unsteady = [name for name in moved if moved[name] > least * sizes[name]]
        if not has_floats:
            real = [name for name in unsteady if is_inexact(dtype_name(expected[name]))]
            return {name: MOST_ZERO_SHARE * max(sizes[name], moved[name]) for name in real}
        # Any bias swallows this nudge whole. If it still moves an output, nothing on the way rounds.
        exact = _distances(expected, run_fresh(_disturbed(samples, zeros, NUDGE**2))) if unsteady else {}
    except InputsRejected:
        return {}
    return {
        name: max(NOISE_ALLOWANCE * moved[name], min(LONG_SUM * moved[name], MOST_ZERO_SHARE * sizes[name]))
        for name in unsteady
        if exact.get(name) == 0
    }


def _disturbed(samples: Samples, zeros: Tensors, share: float | None) -> Tensors:
    """Floats moved by a share of their range or, with None, half of the integers by one."""
    random = np.random.default_rng(0)
    disturbed = dict(zeros)
    for name, value in zeros.items():
        given = samples.ranges[name]
        if share is not None and given.values is None and given.spec.dtype.startswith("float"):
            noise = random.uniform(-share, share, value.shape) * max(abs(given.low), abs(given.high))
            disturbed[name] = np.asarray(np.clip(value + noise, given.low, given.high), value.dtype)
        elif share is None and given.values is None and is_integer(given.spec.dtype):
            disturbed[name] = np.asarray(
                value + ((random.random(value.shape) < 0.5) & (value < given.high)), value.dtype
            )
    return disturbed


def _distances(first: Tensors, second: Tensors) -> dict[str, float]:
    with np.errstate(invalid="ignore"):
        return {
            name: largest(finite_magnitude(as_float(value) - as_float(second[name])))
            for name, value in first.items()
            if value.dtype != object and value.shape == second[name].shape
        }
