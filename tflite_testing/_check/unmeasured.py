"""An output's quality is unmeasured only if rounding does drown its movement. A fault must not excuse itself."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tflite_testing._base.calls import Call
from tflite_testing._base.results import OutputResult
from tflite_testing._base.tensors import Tensors
from tflite_testing._check.running import Recording
from tflite_testing._compare.thresholds import PART_SLACK_DB
from tflite_testing._compare.values import absolute_error, decibels, finite_magnitude, power
from tflite_testing._model.constants import Unauditable
from tflite_testing._model.flatbuffer import Flatbuffer
from tflite_testing._model.in_float import in_float, with_rounding_alone
from tflite_testing._model.writing import pack_used
from tflite_testing._reference.reference import Reference

_EPISODES = 5
_DRAWS = 8  # In one, the shifts of the weights may happen to cancel.

Run = Callable[[Flatbuffer, Reference], Recording]
_Side = Callable[[Call], Tensors | None]


def confirmed(
    outputs: Sequence[OutputResult], model: Flatbuffer, recording: Recording, reference: Reference, run: Run
) -> list[OutputResult]:
    """The outputs again. One that is far noisier than the model's rounding can make it is a mismatch after all."""
    reference, random = reference.for_float_model(_EPISODES), np.random.default_rng(0)
    power_between = functools.partial(_power_between, reference)
    noises = {one: power_between(one, reference.expected, recording.outputs) for one in outputs if one.unmeasured}
    try:
        exact = run(pack_used(in_float(model)), reference)
    except Unauditable:
        return list(outputs)
    for _ in range(_DRAWS):
        rounded = run(pack_used(with_rounding_alone(model, random)), reference)
        if exact.failure or rounded.failure:
            return list(outputs)
        noises = {
            one: noise
            for one, noise in noises.items()
            if noise and decibels(noise, power_between(one, exact.outputs, rounded.outputs)) > PART_SLACK_DB
        }
        if not noises:
            break
    return [_too_noisy(one) if one in noises else one for one in outputs]


def _power_between(reference: Reference, output: OutputResult, first: _Side, second: _Side) -> float:
    """Of the difference, at the places that carry the signal."""
    key, name, total = output.signature, output.name, 0.0
    profile = reference.profile(key, reference.binding.signatures[key].outputs[name])
    for call, expected in reference.series(key, name):
        one, other = first(call), second(call)
        if one and other and one[name].shape == other[name].shape == expected.shape:
            total += power(finite_magnitude(absolute_error(one[name], other[name])) * profile.informative(expected))
    return total


def _too_noisy(output: OutputResult) -> OutputResult:
    figures = f"{output.sqnr_db:.1f} dB against a floor of {output.min_sqnr_db:g} dB"
    return output.judged(False, f"has only {figures}, with more noise than its rounding explains", unmeasured=False)
