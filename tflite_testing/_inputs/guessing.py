"""Finds ranges for the float inputs of which the user has said nothing. Calibration and tests both draw from them."""

import numpy as np

from tflite_testing._compare.thresholds import CLEARLY_MORE, ENOUGH_MOVEMENT
from tflite_testing._core.calls import ALL_ZERO
from tflite_testing._core.errors import InputsRejected
from tflite_testing._core.runner import Runner
from tflite_testing._core.tensors import Tensors
from tflite_testing._inputs.ranges import Guess
from tflite_testing._inputs.samples import Samples

_MAGNITUDES = ((0.0, 255.0), (-32768.0, 32767.0))  # Pixels and PCM.
_PROBES = 3


def try_sample(runner: Runner, key: str, sample: Tensors) -> Tensors | None:
    """Returns the outputs for a sample on fresh state, or None if it is rejected."""
    runner.reset()
    try:
        return runner.run(key, sample)
    except InputsRejected:
        return None


def guess_ranges(samples: Samples, runner: Runner) -> None:
    """Sets the ranges that the model expects, or else ones that make its outputs vary. The shapes must be settled."""

    def expected_ranges(kind: str) -> dict[str, Guess]:
        found = runner.expected_ranges(samples.signature.key, samples.get(kind, 0))
        return {name: Guess(*bounds) for name, bounds in found.items()}

    if samples.unscaled_pictures:
        fronts = expected_ranges("recorded")
        stated = {name: fronts[name] for name in samples.unscaled_pictures if name in fronts}
        samples.take_guesses({name: one for name, one in stated.items() if (*one.low, *one.high) == _MAGNITUDES[0]})
    if not samples.free_inputs and not samples.coded_inputs:
        return
    fronts = expected_ranges(ALL_ZERO)
    known = {name: guess._replace(is_stated=True) for name, guess in fronts.items()}
    overruled = [name for name, grid in samples.coded_inputs.items() if name in known and known[name].dwarfs(*grid)]
    known = {name: guess for name, guess in known.items() if name in (*samples.free_inputs, *overruled)}
    samples.take_guesses(known)
    unknown = [name for name in samples.free_inputs if name not in known]
    if not unknown or (usual := _movement(samples, runner)) >= ENOUGH_MOVEMENT:
        return
    for low, high in _MAGNITUDES:
        why = f"from -1 to 1 the outputs move by only {usual:.2g} of their size"
        samples.take_guesses(known | dict.fromkeys(unknown, Guess([low], [high], why)))
        if _movement(samples, runner) >= max(ENOUGH_MOVEMENT, CLEARLY_MORE * usual):
            return
    samples.take_guesses(known)


def _movement(samples: Samples, runner: Runner) -> float:
    """Of the float output that moves most: by what share its values that move at all typically do. NaN if unknown."""
    probes = (samples.draw("random", index, samples.shapes[0], "probe") for index in range(_PROBES))
    answers = [try_sample(runner, samples.signature.key, probe) for probe in probes]
    outputs = [one for one in answers if one is not None]
    if len(outputs) < _PROBES:
        return np.nan
    moves = []
    for name, first in outputs[0].items():
        if any(one[name].shape != first.shape for one in outputs):
            moves.append(1.0)
        elif first.dtype.kind != "f":
            moves += [1.0] * any(np.any(one[name] != first) for one in outputs)
        else:
            values: np.ndarray = np.stack([one[name] for one in outputs]).astype(np.float64).reshape(_PROBES, -1)
            values = values[:, np.isfinite(values).all(axis=0)]
            spread, size = np.ptp(values, axis=0), np.abs(values).max(axis=0)
            moves += [float(np.median(spread[spread > 0] / size[spread > 0]))] if spread.any() else []
    return max(moves, default=0.0)
