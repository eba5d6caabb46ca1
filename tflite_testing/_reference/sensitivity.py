"""Numerical sensitivity: how far the reference's own outputs change when it runs again, perturbed by round-off.

A difference that the reference shows against itself is no evidence against the model. Every estimate here makes its
calls through `rerun`, in a worker, and differs only in what it perturbs:

  unexplained         Inputs and weights, by a few units in the last place. Decides whether a mismatch counts.
  measure_sensitivity  Inputs, by one unit in the last place. Gives the figure that a diagnosis quotes.
  zero_slack          The all-zero sample, by a fraction of each input's range. Widens the tolerance there.

The recorder's check for randomness uses `rerun` too, and perturbs nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tflite_testing._compare.thresholds import (
    LONG_SUM,
    MOST_DRAWS,
    MOST_ZERO_SHARE,
    NOISE_ALLOWANCE,
    PERTURBATION,
    RELATIVE_TOLERANCE,
)
from tflite_testing._compare.values import (
    absolute_error,
    as_float,
    finite_magnitude,
    largest,
    largest_error,
    structure_difference,
)
from tflite_testing._core.calls import ALL_ZERO, Call
from tflite_testing._core.errors import InputsRejected
from tflite_testing._core.runner import Perturbation, Runner
from tflite_testing._core.tensors import Tensors, dtype_name, is_inexact, is_integer
from tflite_testing._inputs.samples import Samples
from tflite_testing._inputs.schedule import FixedSchedule

_FRUITLESS_TRIES = 1000  # Elements times draws.
_SELF_NOISE_RUNS = 4
_FLOAT_TYPES = (np.float16, np.float32, np.float64)


def rerun(
    runner: Runner, schedule: FixedSchedule, perturb: Perturbation = lambda values: values, weights_too: bool = False
) -> Iterator[tuple[Call, Tensors | None]]:
    """Makes a plan's calls on fresh state with perturbed inputs. Yields each call's outputs, or None if rejected."""
    if weights_too:
        run = runner.with_perturbed_weights(perturb)
    else:
        runner.reset()
        run = runner.run
    latest: dict[str, Tensors] = {}
    for call in schedule.sequence:
        inputs = {name: perturb(value) for name, value in schedule.fed_inputs(call, latest).items()}
        try:
            latest[call.signature] = run(call.signature, inputs)
        except InputsRejected:
            yield call, None
        else:
            yield call, latest[call.signature]


def _last_outputs(calls: Iterator[tuple[Call, Tensors | None]]) -> Tensors | None:
    """Returns the last call's outputs, or None if any call is rejected, as a value at the edge of its domain may be."""
    outputs = None
    for _, outputs in calls:
        if outputs is None:
            break
    return outputs


def unexplained(
    runner: Runner,
    schedule: FixedSchedule,
    name: str,
    sides: tuple[np.ndarray, np.ndarray],
    wrong: np.ndarray,
    is_choice: bool,
) -> np.ndarray:
    """Returns the `wrong` elements of an output that the reference's sensitivity does not explain.

    `sides` are the runner's output for the plan's last call, and the other side's. A rounded value on a boundary, a
    near tie and an ill-conditioned difference are explained. A choice is only if it comes out as on the other side.
    """
    own, other = sides
    error, random = absolute_error(own, other), np.random.default_rng(0)
    left, fruitless = wrong.copy(), 0
    for _ in range(MOST_DRAWS):
        before = np.count_nonzero(left)
        outputs = _last_outputs(rerun(runner, schedule, lambda values: _by_round_off(values, random), weights_too=True))
        drawn = (outputs or {}).get(name)
        if drawn is not None and not structure_difference(own, drawn):
            moved = absolute_error(own, drawn)
            is_near = np.isfinite(moved) & (error <= NOISE_ALLOWANCE * moved) & (not is_choice)
            left &= ~is_near & (absolute_error(other, drawn) > 0)
        remaining = np.count_nonzero(left)
        # Noise explains a good part of what is left with each draw, so many elements that stay wrong need few draws.
        fruitless = fruitless + 1 if remaining > before * (1 - 1 / MOST_DRAWS) else 0
        if not remaining or (fruitless - 1) * remaining >= _FRUITLESS_TRIES:
            break
    return left


def _by_round_off(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Perturbs floats by a tiny random factor. Whole numbers stay: one may be an exponent, a count or a padding."""
    if values.dtype not in (np.float32, np.float64) or np.array_equal(values, np.rint(values)):
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        moved = values + values * (PERTURBATION * (2 * random.random(values.shape, np.float32) - 1))
    return np.asarray(np.where(np.isfinite(moved), moved, values), values.dtype)


@dataclass(frozen=True)
class Sensitivity:
    """`floor` is the largest change of each output. It is empty if no input can be perturbed."""

    random_ops: tuple[str, ...]
    floor: dict[str, float]
    framework: str


def measure_sensitivity(runner: Runner, schedule: FixedSchedule, expected: Tensors, perturb: bool) -> Sensitivity:
    """Measures how far the last call's outputs get from `expected` when the inputs change in their last place."""
    random_ops = tuple(sorted({op for call in schedule.sequence for op in runner.traits(call.signature).random_ops}))
    has_floats = any(
        value.dtype in _FLOAT_TYPES for call in schedule.sequence for value in schedule.inputs(call).values()
    )
    random, errors = np.random.default_rng(0), list[dict[str, float]]()
    for _ in range(_SELF_NOISE_RUNS if perturb and has_floats else 0):
        if (outputs := _last_outputs(rerun(runner, schedule, lambda values: _by_one_ulp(values, random)))) is None:
            errors.clear()
            break
        errors.append({name: largest_error(expected[name], outputs[name]) for name in expected})
    runner.reset()
    floor = {name: max(run[name] for run in errors) for name in expected if errors}
    return Sensitivity(random_ops, floor, runner.title)


def _by_one_ulp(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    if values.dtype not in _FLOAT_TYPES:
        return values
    moved = np.nextafter(values, random.choice(np.array([-np.inf, np.inf], values.dtype), values.shape))
    # Zeros and infinities are exact, not rounded.
    return np.where(np.isfinite(values) & (values != 0), moved, values)


def is_an_answer(output: np.ndarray) -> bool:
    """Says whether an output can be compared. Some infinities are fine, as in masked logits, but a NaN is not."""
    if not is_inexact(dtype_name(output)) or not output.size:
        return True
    return bool(np.isfinite(output).any() and not np.isnan(output).any())


def zero_slack(samples: Samples, runner: Runner) -> dict[str, float]:
    """Returns the error to allow on the all-zero sample, for each output that magnifies round-off there.

    On a constant input, a normalization divides round-off by the root of its epsilon, and two correct implementations
    differ widely. A log divides by its floor too, but there the zeros are exact, and so is the answer.
    """

    def run(inputs: Tensors) -> Tensors | None:
        return _last_outputs(rerun(runner, FixedSchedule({Call(samples.signature.key, ALL_ZERO): inputs}, {})))

    zeros = samples.get(ALL_ZERO, 0)
    has_floats = any(dtype_name(value).startswith("float") for value in zeros.values())
    if (expected := run(zeros)) is None:
        return {}
    moved = _distances(expected, run(_off_zero(samples, zeros, PERTURBATION if has_floats else None)))
    sizes = {name: largest(finite_magnitude(expected[name])) for name in moved}
    # Integer inputs change by a whole step, which says little: only an output that leaps is given any slack.
    least = RELATIVE_TOLERANCE if has_floats else MOST_ZERO_SHARE
    unsteady = [name for name in moved if moved[name] > least * sizes[name]]
    if not has_floats:
        real = [name for name in unsteady if is_inexact(dtype_name(expected[name]))]
        return {name: MOST_ZERO_SHARE * max(sizes[name], moved[name]) for name in real}
    # Any bias absorbs so small a change. If it still reaches an output, nothing on the way rounds.
    exact = _distances(expected, run(_off_zero(samples, zeros, PERTURBATION**2))) if unsteady else {}
    return {
        name: max(NOISE_ALLOWANCE * moved[name], min(LONG_SUM * moved[name], MOST_ZERO_SHARE * sizes[name]))
        for name in unsteady
        if exact.get(name) == 0
    }


def _off_zero(samples: Samples, zeros: Tensors, fraction: float | None) -> Tensors:
    """Perturbs floats by a fraction of their range or, with None, half of the integers by one."""
    random = np.random.default_rng(0)
    perturbed = dict(zeros)
    for name, value in zeros.items():
        given = samples.ranges[name]
        if fraction is not None and given.values is None and given.spec.dtype.startswith("float"):
            noise = random.uniform(-fraction, fraction, value.shape) * max(abs(given.low), abs(given.high))
            perturbed[name] = np.asarray(np.clip(value + noise, given.low, given.high), value.dtype)
        elif fraction is None and given.values is None and is_integer(given.spec.dtype):
            steps = (random.random(value.shape) < 0.5) & (value < given.high)
            perturbed[name] = np.asarray(value + steps, value.dtype)
    return perturbed


def _distances(first: Tensors, second: Tensors | None) -> dict[str, float]:
    """Returns the largest finite difference in each numeric output, and nothing for a rejected sample."""
    if second is None:
        return {}
    with np.errstate(invalid="ignore"):
        return {
            name: largest(finite_magnitude(as_float(value) - as_float(second[name])))
            for name, value in first.items()
            if value.dtype != object and value.shape == second[name].shape
        }
