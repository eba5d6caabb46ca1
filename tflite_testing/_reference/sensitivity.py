"""Measures numerical sensitivity: how much the reference's outputs change when it is perturbed by round-off.

A difference that the reference shows against itself is not evidence of a bug in the model. Every estimate here makes
its calls through `rerun`, in a worker. They differ only in what they perturb:

  unexplained          Inputs and weights, by a few units in the last place. Decides whether a mismatch counts.
  measure_sensitivity  Inputs, by one unit in the last place. Gives the figure that a diagnosis quotes.
  zero_slack           The all-zero sample, by a fraction of each input's range. Widens the tolerance on that sample.

The recorder's check for randomness uses `rerun` too, and perturbs nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tflite_testing._compare.thresholds import (
    LONG_SUM_FACTOR,
    MAX_ALL_ZERO_SLACK,
    MAX_PERTURBED_RUNS,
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
from tflite_testing._inputs.ranges import InputRange
from tflite_testing._inputs.samples import Samples
from tflite_testing._inputs.schedule import FixedSchedule

_MAX_STALLED_WORK = 1000  # `unexplained` gives up after this many elements times runs without progress.
_CALLS_IN_A_RUN = 8  # A longer sequence of calls counts as several runs.
_SENSITIVITY_RUNS = 4
_FLOAT_TYPES = (np.float16, np.float32, np.float64)


def rerun(
    runner: Runner, schedule: FixedSchedule, perturb: Perturbation = lambda values: values, weights_too: bool = False
) -> Iterator[tuple[Call, Tensors | None]]:
    """Resets the runner, makes a schedule's calls with perturbed inputs, and yields each call with its outputs.

    The outputs are None if the runner rejects the call.
    """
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
    """Returns the last call's outputs, or None if any call is rejected, as a perturbed boundary value may be."""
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
    """Returns the mask of the `wrong` elements of the output `name` that the runner's sensitivity does not explain.

    `sides` holds the runner's own output for the schedule's last call, and the output that it is compared with. An
    element is explained if round-off changes it about as much as the two differ. That covers a value on a rounding
    boundary, a near tie and an ill-conditioned difference. If the output `is_choice`, such as an index, an element is
    explained only if a perturbed run gives exactly the other side's value.
    """
    own, other = sides
    error, random = absolute_error(own, other), np.random.default_rng(0)
    still_wrong, stalled_runs, length = wrong.copy(), 0, max(len(schedule.sequence) / _CALLS_IN_A_RUN, 1)
    for _ in range(MAX_PERTURBED_RUNS):
        before = np.count_nonzero(still_wrong)
        outputs = _last_outputs(
            rerun(runner, schedule, lambda values: _perturb_by_round_off(values, random), weights_too=True)
        )
        perturbed = (outputs or {}).get(name)
        if perturbed is not None and not structure_difference(own, perturbed):
            change = absolute_error(own, perturbed)
            is_near = np.isfinite(change) & (error <= NOISE_ALLOWANCE * change) & (not is_choice)
            still_wrong &= ~is_near & (absolute_error(other, perturbed) > 0)
        remaining = np.count_nonzero(still_wrong)
        # If round-off is the cause, each run explains a good fraction of the rest, so stop early when many stay wrong.
        stalled_runs = stalled_runs + 1 if remaining > before * (1 - 1 / MAX_PERTURBED_RUNS) else 0
        if not remaining or (stalled_runs - 1) * remaining * length >= _MAX_STALLED_WORK:
            break
    return still_wrong


def _perturb_by_round_off(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Multiplies floats by random factors very close to 1.

    An array of whole numbers stays unchanged, since it may hold an exponent, a count or a padding.
    """
    if values.dtype not in (np.float32, np.float64) or np.array_equal(values, np.rint(values)):
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        perturbed = values + values * (PERTURBATION * (2 * random.random(values.shape, np.float32) - 1))
    return np.asarray(np.where(np.isfinite(perturbed), perturbed, values), values.dtype)


@dataclass(frozen=True)
class Sensitivity:
    """How much the reference's outputs change when its inputs change by one unit in the last place.

    `floor` holds the largest change of each output, and is empty if the inputs could not be perturbed.
    """

    random_ops: tuple[str, ...]
    floor: dict[str, float]
    framework: str


def measure_sensitivity(runner: Runner, schedule: FixedSchedule, expected: Tensors, perturb: bool) -> Sensitivity:
    """Measures how far the last call's outputs get from `expected` when the inputs change in their last bit.

    Without `perturb`, it runs nothing, and reports only the runner's random ops.
    """
    random_ops = tuple(sorted({op for call in schedule.sequence for op in runner.traits(call.signature).random_ops}))
    has_floats = any(
        value.dtype in _FLOAT_TYPES for call in schedule.sequence for value in schedule.inputs(call).values()
    )
    random, errors = np.random.default_rng(0), list[dict[str, float]]()
    for _ in range(_SENSITIVITY_RUNS if perturb and has_floats else 0):
        if (
            outputs := _last_outputs(rerun(runner, schedule, lambda values: _perturb_by_one_ulp(values, random)))
        ) is None:
            errors.clear()
            break
        errors.append({name: largest_error(expected[name], outputs[name]) for name in expected})
    runner.reset()
    floor = {name: max(run[name] for run in errors) for name in expected if errors}
    return Sensitivity(random_ops, floor, runner.title)


def _perturb_by_one_ulp(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    if values.dtype not in _FLOAT_TYPES or np.array_equal(values, np.rint(values)):  # As in the verdict.
        return values
    perturbed = np.nextafter(values, random.choice(np.array([-np.inf, np.inf], values.dtype), values.shape))
    # Zeros and infinities are exact, not rounded.
    return np.where(np.isfinite(values) & (values != 0), perturbed, values)


def is_comparable(output: np.ndarray) -> bool:
    """Says whether an output can be compared. Some infinities are fine, as in masked logits, but a NaN is not."""
    if not is_inexact(dtype_name(output)) or not output.size:
        return True
    return bool(np.isfinite(output).any() and not np.isnan(output).any())


def zero_slack(samples: Samples, runner: Runner) -> dict[str, float]:
    """Returns the error to allow on the all-zero sample, for each output that magnifies round-off there.

    On a constant input, a normalization divides round-off by the square root of its epsilon, so two correct
    implementations can differ widely. A logarithm with an epsilon magnifies changes too, but it receives exact zeros,
    so its output is exact and gets no slack.
    """

    def run(inputs: Tensors) -> Tensors | None:
        return _last_outputs(rerun(runner, FixedSchedule({Call(samples.signature.key, ALL_ZERO): inputs}, {})))

    zeros = samples.get(ALL_ZERO, 0)
    has_floats = any(dtype_name(value).startswith("float") for value in zeros.values())
    if (expected := run(zeros)) is None:
        return {}
    change = _distances(expected, run(_perturb_zeros(samples, zeros, PERTURBATION if has_floats else None)))
    sizes = {name: largest(finite_magnitude(expected[name])) for name in change}
    # An integer input changes by at least 1, which is not small, so only an output that jumps gets any slack.
    threshold = RELATIVE_TOLERANCE if has_floats else MAX_ALL_ZERO_SLACK
    unstable = [name for name in change if change[name] > threshold * sizes[name]]
    if not has_floats:
        float_outputs = [name for name in unstable if is_inexact(dtype_name(expected[name]))]
        return {name: MAX_ALL_ZERO_SLACK * max(sizes[name], change[name]) for name in float_outputs}
    # Any bias absorbs a change this tiny. An output that still changes is computed exactly, and gets no slack.
    tiny_change = _distances(expected, run(_perturb_zeros(samples, zeros, PERTURBATION**2))) if unstable else {}
    return {
        name: max(NOISE_ALLOWANCE * change[name], min(LONG_SUM_FACTOR * change[name], MAX_ALL_ZERO_SLACK * sizes[name]))
        for name in unstable
        if tiny_change.get(name) == 0
    }


def _perturb_zeros(samples: Samples, zeros: Tensors, fraction: float | None) -> Tensors:
    """Perturbs float inputs by a `fraction` of their range. With None, adds 1 to half of the integers instead."""
    random = np.random.default_rng(0)
    perturbed = dict(zeros)
    for name, value in zeros.items():
        given = samples.ranges[name]
        if fraction is not None and given.values is None and given.spec.dtype.startswith("float"):
            noise = random.uniform(-fraction, fraction, value.shape) * max(abs(given.low), abs(given.high))
            perturbed[name] = np.asarray(np.clip(value + noise, given.low, given.high), value.dtype)
        elif fraction is None and given.values is None and is_integer(given.spec.dtype) and not _holds_ids(given):
            steps = (random.random(value.shape) < 0.5) & (value < given.high)
            perturbed[name] = np.asarray(value + steps, value.dtype)
    return perturbed


def _holds_ids(given: InputRange) -> bool:
    """Says whether the next integer is no nearer than any other, as for wide integers whose range the model sets."""
    is_learned = not given.is_default and not given.bounded
    return is_learned and given.pattern != "mask" and given.spec.dtype in ("int32", "int64")


def _distances(first: Tensors, second: Tensors | None) -> dict[str, float]:
    """Returns the largest finite difference in each numeric output. The result is empty if `second` is None."""
    if second is None:
        return {}
    with np.errstate(invalid="ignore"):
        return {
            name: largest(finite_magnitude(as_float(value) - as_float(second[name])))
            for name, value in first.items()
            if value.dtype != object and value.shape == second[name].shape
        }
