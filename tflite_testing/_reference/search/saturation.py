"""Narrows the random samples of a calibrated model until they no longer saturate its integer activations.

A calibrated range spans the extremes of real data, which is mostly bell-shaped. Samples that are uniform over that
range are much stronger than any real one, and a correct model clips them in every layer.
"""

from collections.abc import Callable, Iterator

import numpy as np

from tflite_testing._core.tensors import Tensors, quantized_range
from tflite_testing._devices.protocol import LoadedModel
from tflite_testing._inputs.ranges import Guess
from tflite_testing._inputs.samples import Samples
from tflite_testing._tflite.flatbuffer import Flatbuffer, Tensor

# Narrower samples than the last would use too few of the input's quantized values.
_FACTORS = (0.7, 0.5, 0.35, 0.25)
# This many of a tensor's values may lie at the ends of its range by chance. The noise of the others, relative to the
# tensor's variance, is their fraction times this factor: a bell-shaped tail overshoots by a third of its deviation.
_CHANCE_VALUES, _CLIPPING_NOISE = 2, 0.2
_ROUNDING_NOISE = 1 / 12  # In squared LSBs.
_MAX_ROUNDING_NOISE = 0.01  # Relative to its variance. A tensor that hardly varies is noisy on any range.
_CLEAR_GAIN = 1.5  # A narrower range must lower the estimated noise by this factor.
# The outputs of these ops reach the ends of their range by design.
_BOUNDED_OPS = ("L2_NORMALIZATION", "LOGISTIC", "LOG_SOFTMAX", "QUANTIZE", "SOFTMAX", "TANH")


def avoid_saturation(
    samples: Samples,
    ranges: dict[str, tuple[float, float]],
    loaded: LoadedModel,
    subgraph: int,
    run: Callable[[Tensors], object],
    probes: int,
) -> None:
    """Gives inputs the part of their calibrated `ranges` on which the model has the least clipping and rounding noise.

    `run` calls the `loaded` model, which keeps its tensors. Each candidate range is measured on `probes` samples.
    """
    tensors, widest = list(_activations(loaded.model, subgraph)), samples.guesses

    def noise(guesses: dict[str, Guess]) -> tuple[float, float]:
        """Estimates the noise from clipping and from rounding, relative to the signal and summed over the tensors."""
        samples.apply_guesses(guesses)
        totals = np.zeros((4, len(tensors)))
        for index in range(probes):
            run(samples.draw("random", index, samples.shapes[index % len(samples.shapes)], "probe"))
            totals += np.transpose([_sums(tensor, loaded.tensor(subgraph, tensor.index)) for tensor in tensors])
        count, saturated, total, squares = np.maximum(totals[0], 1), *totals[1:]
        rounding = _ROUNDING_NOISE / np.maximum(squares / count - (total / count) ** 2, 1e-9)
        clipping = _CLIPPING_NOISE * np.maximum(saturated - _CHANCE_VALUES, 0) / count
        return float(clipping.sum()), float(np.minimum(rounding, _MAX_ROUNDING_NOISE).sum())

    best, (clipping, rounding) = widest, noise(widest) if tensors else (0, 1)
    least = (clipping + rounding) / _CLEAR_GAIN
    for guesses in _narrower(ranges):
        if clipping < rounding / 2:  # Narrower ranges would only add rounding noise.
            break
        clipping, rounding = noise(widest | guesses)
        if clipping + rounding < least:
            best, least = widest | guesses, clipping + rounding
    samples.apply_guesses(best)


def _narrower(ranges: dict[str, tuple[float, float]]) -> Iterator[dict[str, Guess]]:
    """Yields ever narrower ranges, about the middle of each or about zero, where most real values lie."""
    is_centred = all(low < 0 < high for low, high in ranges.values())
    for factor in _FACTORS:
        for about_zero in (True,) if is_centred else (False, True):
            guesses = {}
            for name, (low, high) in ranges.items():
                centre = min(max(0, low), high) if about_zero or low < 0 < high else (low + high) / 2
                why = f"the model was calibrated on {low:.3g} to {high:.3g}, and uniform samples that wide saturate it"
                guesses[name] = Guess(
                    [centre + factor * (low - centre)],
                    [centre + factor * (high - centre)],
                    why,
                    calibration=(low, high),
                )
            yield guesses


def _activations(model: Flatbuffer, subgraph: int) -> Iterator[Tensor]:
    """Yields the quantized activations whose range comes from calibration, and not from their op or from an operand."""
    for op in model.ops(subgraph):
        inherited = [tensor.scales for tensor in model.tensors_of(op, op.inputs)]
        for tensor in model.tensors_of(op, op.outputs):
            is_own = tensor.spec().quantization and tensor.scales not in inherited and op.code.name not in _BOUNDED_OPS
            if is_own and not np.isclose(tensor.spec().real_range()[1], 6, rtol=1e-3):  # A ReLU6 clips in float too.
                yield tensor


def _sums(tensor: Tensor, values: np.ndarray) -> tuple[float, ...]:
    """Returns the number of a tensor's quantized values and of its saturated ones, their sum, and their sum of squares.

    The lowest value does not count as saturated if it stands for zero, as after a ReLU.
    """
    low, high = quantized_range(tensor.dtype)
    at_low = np.count_nonzero(values == low) if tensor.zero_points[:1] != (low,) else 0
    flat = values.ravel().astype(np.float32)
    return values.size, float(at_low + np.count_nonzero(values == high)), float(flat.sum()), float(flat @ flat)
