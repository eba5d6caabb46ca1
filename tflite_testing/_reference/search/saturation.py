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
# A range for each feature is fitted only for a small model, which can afford this many probes, with few features.
_MIN_PROBES_BY_FEATURE, _MAX_FEATURES = 32, 64
_ROUNDS, _DRAWS, _BEST_FRACTION = 20, 40, 0.25
_WIDTHS = (1.7, 1.2, 0.8)  # The half widths of the fitted ranges to try, in standard deviations.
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

    def saturated_values(inputs: Tensors) -> float:
        run(inputs)
        return sum(_sums(tensor, loaded.tensor(subgraph, tensor.index))[1] for tensor in tensors)

    best, (clipping, rounding) = widest, noise(widest) if tensors else (0, 1)
    least = (clipping + rounding) / _CLEAR_GAIN
    for guesses in _narrower(ranges):
        if clipping < rounding / 2:  # Narrower ranges would only add rounding noise.
            break
        clipping, rounding = noise(widest | guesses)
        if clipping + rounding < least:
            best, least = widest | guesses, clipping + rounding
    if tensors and probes >= _MIN_PROBES_BY_FEATURE and clipping > rounding / 2:
        samples.apply_guesses(widest)
        for guesses in _by_feature(samples, ranges, saturated_values):
            if (total := sum(noise(widest | guesses))) < least / _CLEAR_GAIN:
                best, least = widest | guesses, total * _CLEAR_GAIN
    samples.apply_guesses(best)


def _by_feature(
    samples: Samples, ranges: dict[str, tuple[float, float]], saturated_values: Callable[[Tensors], float]
) -> Iterator[dict[str, Guess]]:
    """Yields ranges for each feature, since a table's columns share one calibrated range but each uses a part of it.

    Each round draws a value for each feature, and fits the next round to the draws that saturate the fewest values.
    """
    sample, random = samples.draw("random", 0, samples.shapes[0], "probe"), np.random.default_rng(0)
    counts = {name: (samples.signature.inputs[name].shape or (None,))[-1] or 1 for name in ranges}
    if not 1 < sum(counts.values()) <= _MAX_FEATURES:
        return
    low, high = (np.repeat([bounds[side] for bounds in ranges.values()], list(counts.values())) for side in (0, 1))

    def by_input(features: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(counts, np.split(features, np.cumsum(list(counts.values()))[:-1]), strict=True))

    def inputs(features: np.ndarray) -> Tensors:
        return sample | {
            name: np.resize(part, sample[name].shape).astype(sample[name].dtype)
            for name, part in by_input(features).items()
        }

    mean, deviation = (low + high) / 2, (high - low) / 3
    for _ in range(_ROUNDS):
        draws = np.clip(random.normal(mean, deviation, (_DRAWS, len(mean))), low, high)
        saturated = np.array([saturated_values(inputs(features)) for features in draws])
        best = draws[saturated <= np.quantile(saturated, _BEST_FRACTION)]
        mean, deviation = best.mean(axis=0), (best.std(axis=0) + deviation / 3) * 0.8
        if np.median(saturated) == 0:
            break
    for width in _WIDTHS:
        lows, highs = (by_input(np.clip(mean + side * width * deviation, low, high)) for side in (-1, 1))
        yield {name: _narrowed(lows[name].tolist(), highs[name].tolist(), ranges[name]) for name in ranges}


def _narrowed(low: list[float], high: list[float], calibration: tuple[float, float]) -> Guess:
    why = "the model was calibrated on {:.3g} to {:.3g}, and uniform samples that wide saturate it".format(*calibration)
    return Guess(low, high, why, calibration=calibration)


def _narrower(ranges: dict[str, tuple[float, float]]) -> Iterator[dict[str, Guess]]:
    """Yields ever narrower ranges, about the middle of each or about zero, where most real values lie."""
    is_centred = all(low < 0 < high for low, high in ranges.values())
    for factor in _FACTORS:
        for about_zero in (True,) if is_centred else (False, True):
            guesses = {}
            for name, (low, high) in ranges.items():
                centre = min(max(0, low), high) if about_zero or low < 0 < high else (low + high) / 2
                first, last = (centre + factor * (end - centre) for end in (low, high))
                guesses[name] = _narrowed([first], [last], (low, high))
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
