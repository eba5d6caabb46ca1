"""Decides what becomes of an output whose SQNR is inconclusive (`unmeasured`).

Synthetic samples may vary an output so little that rounding hides the variation. But a bug also adds noise, and must
not pass for that reason. So the SQNR stays inconclusive only if simulated rounding is about as noisy as the model.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tflite_testing._compare.thresholds import MIN_UNAUDITED_DB, PART_SLACK_DB
from tflite_testing._compare.values import absolute_error, decibels, finite_magnitude, power
from tflite_testing._core.calls import Call
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._core.results import OutputResult
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import on_host_for
from tflite_testing._inputs.schedule import ChosenSequences, FirstSequences, Schedule
from tflite_testing._reference.reference import Reference
from tflite_testing._run.running import DeviceRun
from tflite_testing._tflite.constants import Unauditable, with_perturbed_weights
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.float_model import in_float, with_simulated_rounding
from tflite_testing._tflite.numerics import is_rounded
from tflite_testing._tflite.writing import pack_used

_SEQUENCES = 5
_SIMULATIONS = 8  # In a single simulation, the perturbations of the weights may happen to cancel.
_FLOAT16_DB = -20 * np.log10(float(np.finfo(np.float16).eps) / 2)  # The SQNR of one rounding to float16.

Run = Callable[[Device, Flatbuffer, Reference], DeviceRun]
_OutputsByCall = Callable[[Call], Tensors | None]
_Pairs = Iterator[tuple[DeviceRun, DeviceRun]]  # Two runs that differ by rounding alone.


def confirm_inconclusive(
    outputs: Sequence[OutputResult],
    model: Flatbuffer,
    device_run: DeviceRun,
    reference: Reference,
    device: Device,
    run: Run,
) -> list[OutputResult]:
    """Returns the outputs, with each inconclusive one made a mismatch if it is far noisier than rounding explains.

    If the rounding cannot be simulated, the outputs are returned as they are.
    """
    reference = reference.narrowed(reference.binding.links, FirstSequences(reference.schedule, _SEQUENCES))
    power_between = functools.partial(_power_between, reference)
    unexplained = {
        output: power_between(output, reference.expected, device_run.outputs)
        for output in outputs
        # A saturated softmax is left to the audit: its noise comes from rare ties, which a few simulations miss.
        if isinstance(output.summary, Fact) and output.summary.name == "unmeasured"
    }
    if device.precision:  # The device also rounds the output itself, so an error near that size is explained.
        unexplained = {
            output: noise
            for output, noise in unexplained.items()
            if _sqnr_with_offset(output) < _FLOAT16_DB - PART_SLACK_DB
        }
    if not unexplained:
        return list(outputs)
    simulations = []
    if is_rounded(model) or not device.precision:
        simulations.append(_simulate_quantization(model, reference, on_host_for(device), run))
    if device.precision:
        simulations.append(_simulate_float16(model, device_run, reference, device, run))
    try:
        for first, second in itertools.chain(*simulations):
            if first.failure or second.failure:
                return list(outputs)
            unexplained = {
                output: noise
                for output, noise in unexplained.items()
                if noise and decibels(noise, power_between(output, first.outputs, second.outputs)) > PART_SLACK_DB
            }
            if not unexplained:
                break
    except Unauditable:
        return list(outputs)
    return [_too_noisy(output) if output in unexplained else output for output in outputs]


def unverified_findings(outputs: Sequence[OutputResult]) -> list[Finding]:
    """Returns a vacuous finding for each inconclusive output whose SQNR is too low to pass without an audit.

    Call it when the model's graph structure was not audited.
    """
    return [
        Finding("vacuous", "audit", Fact("not_verified", output=output.label, db=output.sqnr_db), (output.key,))
        for output in outputs
        if output.unmeasured and output.verdict == "match" and (output.sqnr_db or 0) < MIN_UNAUDITED_DB
    ]


def _simulate_quantization(model: Flatbuffer, reference: Reference, device: Device, run: Run) -> _Pairs:
    """Yields pairs of runs of the model in float: one exact, and one with simulated quantization noise."""
    reference, random = reference.for_float_model(_SEQUENCES), np.random.default_rng(0)
    exact = run(device, pack_used(in_float(model)), reference)
    for _ in range(_SIMULATIONS):
        yield exact, run(device, pack_used(with_simulated_rounding(model, random)), reference)


def _simulate_float16(
    model: Flatbuffer, device_run: DeviceRun, reference: Reference, device: Device, run: Run
) -> _Pairs:
    """Yields the float16 device's run, paired with runs on slightly perturbed weights and inputs.

    A change of one unit in the last place of float16 makes the device round everything differently.
    """
    random = np.random.default_rng(0)

    def perturb(values: np.ndarray) -> np.ndarray:
        if values.dtype.kind != "f":
            return values
        with np.errstate(over="ignore"):
            perturbed = np.asarray(
                values * (1 + np.finfo(np.float16).eps * random.choice([-1, 1], values.shape)), values.dtype
            )
        # Whole numbers stay, since they may be indices.
        return np.where((values == np.rint(values)) | ~np.isfinite(perturbed), values, perturbed)

    for _ in range(_SIMULATIONS):
        perturbed_reference = reference.narrowed(
            reference.binding.links, _PerturbedSchedule(reference.schedule, perturb)
        )
        yield device_run, run(device, with_perturbed_weights(model, perturb, "float32", "float16"), perturbed_reference)


class _PerturbedSchedule(ChosenSequences):
    """The calls of another schedule, with perturbed inputs."""

    def __init__(self, schedule: Schedule, perturb: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(schedule, schedule.sequences())
        self._perturb = perturb

    def inputs(self, call: Call) -> Tensors:
        return {name: self._perturb(value) for name, value in super().inputs(call).items()}


def _power_between(reference: Reference, output: OutputResult, first: _OutputsByCall, second: _OutputsByCall) -> float:
    """Sums an output's squared differences between two runs, over the elements that vary and are not masked."""
    key, name, total = output.signature, output.name, 0.0
    profile = reference.profile(key, reference.binding.signatures[key].outputs[name])
    for call, expected in reference.series(key, name):
        left, right = first(call), second(call)
        if left and right and left[name].shape == right[name].shape == expected.shape:
            total += power(finite_magnitude(absolute_error(left[name], right[name])) * profile.informative(expected))
    return total


def _sqnr_with_offset(output: OutputResult) -> float:
    """Returns an output's SQNR with its offset counted as signal."""
    return (output.sqnr_db or 0) + (output.constant_guess_db or 0)


def _too_noisy(output: OutputResult) -> OutputResult:
    noisy = Fact("noisier_than_rounding", db=output.sqnr_db, minimum=output.min_sqnr_db)
    return output.judged(False, noisy, unmeasured=False)
