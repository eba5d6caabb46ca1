"""Finds ranges for the float inputs of which the user has said nothing. Calibration and tests both draw from them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tflite_testing._compare.thresholds import CLEARLY_MORE, ENOUGH_MOVEMENT
from tflite_testing._core.calls import ALL_ZERO
from tflite_testing._core.tensors import Tensors
from tflite_testing._inputs.ranges import Guess
from tflite_testing._inputs.samples import Samples

_MAGNITUDES = ((0.0, 255.0), (-32768.0, 32767.0))  # Pixels and PCM.
_PROBES = 3

Run = Callable[[Tensors], Tensors | None]
"""Gives the outputs for a sample on fresh state, or None if that is rejected."""


def guess_ranges(samples: Samples, oracle: Any, run: Run) -> None:
    """By what the model does to an input first, or else by what moves its outputs. The shapes must be settled."""
    if samples.unscaled_pictures:
        fronts = oracle.front(samples.signature.key, samples.get("recorded", 0))
        stated = {name: fronts[name] for name in samples.unscaled_pictures if name in fronts}
        samples.take_guesses({name: one for name, one in stated.items() if (*one.low, *one.high) == _MAGNITUDES[0]})
    if not samples.free_inputs and not samples.coded_inputs:
        return
    fronts = oracle.front(samples.signature.key, samples.get(ALL_ZERO, 0))
    known = {name: guess._replace(is_stated=True) for name, guess in fronts.items()}
    overruled = [name for name, grid in samples.coded_inputs.items() if name in known and known[name].dwarfs(*grid)]
    known = {name: guess for name, guess in known.items() if name in (*samples.free_inputs, *overruled)}
    samples.take_guesses(known)
    unknown = [name for name in samples.free_inputs if name not in known]
    if not unknown or (usual := _movement(samples, run)) >= ENOUGH_MOVEMENT:
        return
    for low, high in _MAGNITUDES:
        why = f"from -1 to 1 the outputs move by only {usual:.2g} of their size"
        samples.take_guesses(known | dict.fromkeys(unknown, Guess([low], [high], why)))
        if _movement(samples, run) >= max(ENOUGH_MOVEMENT, CLEARLY_MORE * usual):
            return
    samples.take_guesses(known)


def _movement(samples: Samples, run: Run) -> float:
    """Of the float output that moves most: by what share its values that move at all typically do. NaN if unknown."""
    answers = [run(samples.draw("random", index, samples.shapes[0], "probe")) for index in range(_PROBES)]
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
            values = np.stack([one[name] for one in outputs]).astype(np.float64).reshape(_PROBES, -1)
            values = values[:, np.isfinite(values).all(axis=0)]
            spread, size = np.ptp(values, axis=0), np.abs(values).max(axis=0)
            moves += [float(np.median(spread[spread > 0] / size[spread > 0]))] if spread.any() else []
    return max(moves, default=0.0)
