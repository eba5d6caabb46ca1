"""An output's quality is unmeasured only if rounding does drown its movement. A fault must not excuse itself."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tflite_testing._compare.thresholds import LEAST_UNAUDITED_DB, PART_SLACK_DB
from tflite_testing._compare.values import absolute_error, decibels, finite_magnitude, power
from tflite_testing._core.calls import Call
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._core.results import OutputResult
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import on_host_for
from tflite_testing._inputs.schedule import ChosenSequences, Schedule, SomeSequences
from tflite_testing._reference.reference import Reference
from tflite_testing._run.running import DeviceRun
from tflite_testing._tflite.constants import Unauditable, with_perturbed_weights
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.float_model import in_float, with_rounding_alone
from tflite_testing._tflite.numerics import is_rounded
from tflite_testing._tflite.writing import pack_used

_EPISODES = 5
_DRAWS = 8  # In one, the shifts of the weights may happen to cancel.
_FLOAT16_DB = -20 * np.log10(float(np.finfo(np.float16).eps) / 2)

Run = Callable[[Device, Flatbuffer, Reference], DeviceRun]
_Side = Callable[[Call], Tensors | None]
_Pairs = Iterator[tuple[DeviceRun, DeviceRun]]  # Two runs that differ by rounding alone.


def confirmed(
    outputs: Sequence[OutputResult],
    model: Flatbuffer,
    device_run: DeviceRun,
    reference: Reference,
    device: Device,
    run: Run,
) -> list[OutputResult]:
    """The outputs again. One that is far noisier than rounding can make it is a mismatch after all."""
    reference = reference.narrowed(reference.binding.links, SomeSequences(reference.schedule, _EPISODES))
    power_between = functools.partial(_power_between, reference)
    noises = {one: power_between(one, reference.expected, device_run.outputs) for one in outputs if one.unmeasured}
    if device.precision:  # The output itself is rounded too.
        noises = {one: noise for one, noise in noises.items() if _whole_db(one) < _FLOAT16_DB - PART_SLACK_DB}
    pairs = itertools.chain(
        _by_quantization(model, reference, on_host_for(device), run)
        if is_rounded(model) or not device.precision
        else (),
        _by_precision(model, device_run, reference, device, run) if device.precision else (),
    )
    try:
        for first, second in pairs if noises else ():
            if first.failure or second.failure:
                return list(outputs)
            noises = {
                one: noise
                for one, noise in noises.items()
                if noise and decibels(noise, power_between(one, first.outputs, second.outputs)) > PART_SLACK_DB
            }
            if not noises:
                break
    except Unauditable:
        return list(outputs)
    return [_too_noisy(one) if one in noises else one for one in outputs]


def unverified(outputs: Sequence[OutputResult]) -> list[Finding]:
    """Returns a finding for each output that only an audit of the graph could verify, for a model that had none."""
    return [
        Finding("vacuous", "audit", Fact("not_verified", output=output.name, db=output.sqnr_db), (output.key,))
        for output in outputs
        if output.unmeasured and output.verdict == "match" and (output.sqnr_db or 0) < LEAST_UNAUDITED_DB
    ]


def _by_quantization(model: Flatbuffer, reference: Reference, device: Device, run: Run) -> _Pairs:
    reference, random = reference.for_float_model(_EPISODES), np.random.default_rng(0)
    exact = run(device, pack_used(in_float(model)), reference)
    for _ in range(_DRAWS):
        yield exact, run(device, pack_used(with_rounding_alone(model, random)), reference)


def _by_precision(model: Flatbuffer, device_run: DeviceRun, reference: Reference, device: Device, run: Run) -> _Pairs:
    """When weights and inputs move by a unit in the last place of float16, the device rounds everything anew."""
    random = np.random.default_rng(0)

    def nudge(values: np.ndarray) -> np.ndarray:
        if values.dtype.kind != "f":
            return values
        with np.errstate(over="ignore"):
            moved = np.asarray(
                values * (1 + np.finfo(np.float16).eps * random.choice([-1, 1], values.shape)), values.dtype
            )
        return np.where(
            (values == np.rint(values)) | ~np.isfinite(moved), values, moved
        )  # Whole numbers may be indices.

    for _ in range(_DRAWS):
        nudged = reference.narrowed(reference.binding.links, _Nudged(reference.schedule, nudge))
        yield device_run, run(device, with_perturbed_weights(model, nudge, "float32", "float16"), nudged)


class _Nudged(ChosenSequences):
    def __init__(self, schedule: Schedule, nudge: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(schedule, schedule.sequences())
        self._nudge = nudge

    def inputs(self, call: Call) -> Tensors:
        return {name: self._nudge(value) for name, value in super().inputs(call).items()}


def _power_between(reference: Reference, output: OutputResult, first: _Side, second: _Side) -> float:
    """Of the difference, at the places that carry the signal."""
    key, name, total = output.signature, output.name, 0.0
    profile = reference.profile(key, reference.binding.signatures[key].outputs[name])
    for call, expected in reference.series(key, name):
        one, other = first(call), second(call)
        if one and other and one[name].shape == other[name].shape == expected.shape:
            total += power(finite_magnitude(absolute_error(one[name], other[name])) * profile.informative(expected))
    return total


def _whole_db(output: OutputResult) -> float:
    """With its offset as signal."""
    return (output.sqnr_db or 0) + (output.constant_guess_db or 0)


def _too_noisy(output: OutputResult) -> OutputResult:
    noisy = Fact("noisier_than_rounding", db=output.sqnr_db, minimum=output.min_sqnr_db)
    return output.judged(False, noisy, unmeasured=False)
