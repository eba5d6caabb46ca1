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
# A tensor is saturated if more than this fraction of its values, and more than this many, lie at an end of its range.
_SATURATED_FRACTION, _CHANCE_VALUES = 0.01, 2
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
    """Gives inputs the widest parts of their calibrated `ranges` that saturate the model no more than narrower ones.

    `run` calls the `loaded` model, which keeps its tensors. Each candidate range is measured on `probes` samples.
    """
    tensors, widest = list(_activations(loaded.model, subgraph)), samples.guesses
    if not tensors:
        return

    def saturation(guesses: dict[str, Guess]) -> np.ndarray:
        """Returns how many values of each tensor are saturated, as a multiple of the number that is acceptable."""
        samples.apply_guesses(guesses)
        counts = np.zeros((2, len(tensors)))
        for index in range(probes):
            run(samples.draw("random", index, samples.shapes[index % len(samples.shapes)], "probe"))
            counts += np.transpose([_count(tensor, loaded.tensor(subgraph, tensor.index)) for tensor in tensors])
        return counts[0] / np.maximum(_SATURATED_FRACTION * counts[1], _CHANCE_VALUES)

    candidates, measured = [widest], [saturation(widest)]
    for guesses in _narrower(ranges):
        if measured[-1].max() <= 1:
            break
        candidates.append(widest | guesses)
        measured.append(saturation(candidates[-1]))
    # Some tensors saturate whatever the input, as a mask does.
    excess = (measured - np.min(measured, axis=0)).max(axis=1)
    samples.apply_guesses(candidates[int(np.maximum(excess, 1).argmin())])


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


def _count(tensor: Tensor, values: np.ndarray) -> tuple[int, int]:
    """Counts a tensor's saturated values, and all of them. The lowest value does not count if it stands for zero."""
    low, high = quantized_range(tensor.dtype)
    at_low = np.count_nonzero(values == low) if tensor.zero_points[:1] != (low,) else 0
    return int(at_low + np.count_nonzero(values == high)), values.size
