"""Provides the samples of one signature by index, and infers ranges for the float inputs that the user gave none for.

Calibration and tests both get their samples and ranges here.
"""

import bisect
import math
import zlib
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from tflite_testing._compare.thresholds import ENOUGH_VARIATION, MIN_VARIATION_GAIN
from tflite_testing._core.calls import ALL_ZERO
from tflite_testing._core.errors import InputsRejected
from tflite_testing._core.runner import Runner
from tflite_testing._core.tensors import Signature, Tensors, TensorSpec, is_integer
from tflite_testing._inputs import images
from tflite_testing._inputs.examples import guesses_from_example
from tflite_testing._inputs.ranges import Guess, settle_range
from tflite_testing._inputs.recorded import Recorded
from tflite_testing._inputs.shapes import Shapes, choose_shapes
from tflite_testing._inputs.synthetic import synthesize
from tflite_testing._options.table import InputOptions

_PIXEL_RANGE = (0.0, 255.0)
_CLIPPED_FRACTION = 0.1  # Samples are kept within a calibrated range if it lacks more than this fraction of theirs.
_PCM_RANGE = (-32768.0, 32767.0)
# These are tried if the outputs hardly vary from -1 to 1. Narrower ones come first: they help only a model that
# saturates, as a trained classifier's softmax does, and that model's outputs would also vary on wider ones.
_OTHER_RANGES = ((0.0, 1.0), (0.25, 0.75), (-0.25, 0.25), (0.0, 0.25), (-0.03, 0.03), _PIXEL_RANGE, _PCM_RANGE)
# How many samples are run to measure how much the outputs vary.
_PROBES, _PROBES_OF_PROBABILITIES = 3, 8


class Samples:
    """The synthetic or recorded samples of one signature, any of which can be fetched again by its index.

    `grids` are the converted model's quantized inputs. Set `shapes`, or call `settle_shapes`, before calling `get`.
    """

    def __init__(
        self,
        signature: Signature,
        options: InputOptions,
        grids: Mapping[str, TensorSpec] | None = None,
        recorded: Recorded | None = None,
    ) -> None:
        self.signature = signature
        self.recorded = recorded if recorded is not None and recorded.names(signature.key) else None
        self.ranges = {
            name: settle_range(signature.key, spec, options, (grids or {}).get(name))
            for name, spec in signature.inputs.items()
        }
        self.image_layouts = self.recorded.image_layouts(signature.key) if self.recorded else {}
        self.ranges |= {name: images.pixel_range(self.ranges[name]) for name in self.image_layouts}
        self.shapes: list[Shapes] = []
        self.guesses: dict[str, Guess] = {}
        self.learned: dict[str, Guess] = {}
        self.searched: list[list[Tensors]] = []  # For each searched sample, the inputs of each of its calls.
        self._initial_ranges = self.ranges
        self._options = options
        self._latest: dict[tuple[str, int, int | None], Tensors] = {}

    def learn(self, guesses: Mapping[str, Guess]) -> None:
        """Takes what the model shows about its inputs, for those that neither the user nor their type has settled."""
        new = {name: guess for name, guess in guesses.items() if self._initial_ranges[name].is_default}
        self.learned |= new
        self._initial_ranges = self._initial_ranges | {
            name: self._initial_ranges[name].with_guess(new[name]) for name in new
        }
        self.apply_guesses(self.guesses)

    def settle_shapes(self, accepts: Callable[[Tensors], bool] | None = None, valid: Iterable[Shapes] = ()) -> None:
        """Chooses the input shapes to test: `valid` or guessed ones, for which `accepts(sample)` is true."""

        def accepts_shapes(shapes: Shapes) -> bool:
            # Also try zeros, so that a shape is not dropped because of a value, such as an index out of range.
            return accepts is None or any(accepts(self.draw(kind, 0, shapes)) for kind in ("random", ALL_ZERO))

        self.shapes = choose_shapes(self.signature, self._options, accepts_shapes, valid)

    @property
    def unconstrained_inputs(self) -> list[str]:
        """The synthetic float inputs that have only the default range, which a guess may replace."""
        return [
            name for name, initial in self._initial_ranges.items() if initial.is_unconstrained and self.recorded is None
        ]

    @property
    def depend_on_analysis(self) -> bool:
        """Whether any range was inferred from the model's graph, calibration or outputs."""
        return bool(self.learned) or not all(guess.is_stated for guess in self.guesses.values())

    @property
    def images_without_range(self) -> list[str]:
        """The image inputs whose pixels are scaled to the default range, 0 to 1."""
        return [name for name in self.image_layouts if self._initial_ranges[name].why == images.DEFAULT_REASON]

    @property
    def quantized_ranges(self) -> dict[str, tuple[float, float]]:
        """The range of each synthetic input that takes its range from the converted model's quantization."""
        if self.recorded is not None:
            return {}
        return {
            name: (initial.low, initial.high)
            for name, initial in self._initial_ranges.items()
            if initial.grid and not initial.is_unconstrained
        }

    def apply_guesses(self, guesses: dict[str, Guess]) -> None:
        """Sets the ranges of the named inputs to the guessed ones, and discards all earlier guesses."""
        self.guesses, self._latest = guesses, {}
        self.ranges = {
            name: initial.with_guess(guesses[name]) if name in guesses else initial
            for name, initial in self._initial_ranges.items()
        }

    def follows_calibration(self, name: str) -> bool:
        """Returns whether a synthetic input's range is only the default one, or comes from the model's calibration."""
        is_stated = name in self.guesses and self.guesses[name].is_stated
        return (name in self.unconstrained_inputs or name in self.quantized_ranges) and not is_stated

    def inputs_calibrated_differently(self, calibrated: Mapping[str, tuple[float, float]]) -> list[str]:
        """Returns the unconstrained inputs whose calibrated range differs a lot from the range of their samples.

        That is so if their overlap is less than half of the wider range, or if the model would clip the samples.
        """
        found = []
        for name in self.unconstrained_inputs:
            if name not in calibrated:
                continue
            low, high = calibrated[name]
            if name in self.guesses and self.guesses[name].is_far_wider_than(low, high):
                continue  # The calibration was a mistake, so the source's range stays.
            if name in self.guesses and list(self.guesses[name].calibration) == [low, high]:
                continue
            # A quantized range always includes zero, and a 16-bit one is also symmetric.
            own_low, own_high = min(self.ranges[name].low, 0), max(self.ranges[name].high, 0)
            if math.isclose(-low, high, rel_tol=2**-14):
                own_low, own_high = min(own_low, -own_high), max(own_high, -own_low)
            overlap = min(high, own_high) - max(low, own_low)
            if 2 * overlap < high - low or overlap < (1 - _CLIPPED_FRACTION) * (own_high - own_low):
                found.append(name)
        return found

    def get(self, kind: str, index: int, variant: int | None = None) -> Tensors:
        """Returns the sample with this kind and index.

        Samples cycle through `shapes`, unless `variant` gives an index into it. An input that a recorded sample lacks
        gets its all-zero value.
        """
        if kind == ALL_ZERO and variant is None:  # Use the smallest batch, which every device supports.
            batches = [sum(sum(shape[:1]) for shape in shapes.values()) for shapes in self.shapes]
            variant = batches.index(min(batches))
        # Cache the last sample: each is used twice in a row, and a compressed file cannot seek backwards.
        if (key := (kind, index, variant)) not in self._latest:
            shapes = self.shapes[(index if variant is None else variant) % len(self.shapes)]
            values = self.recorded.get(self.signature.key, index) if kind == "recorded" and self.recorded else {}
            values |= {
                name: images.scale_pixels(values[name], self.ranges[name]) for name in self.image_layouts if values
            }
            missing = {name: shape for name, shape in shapes.items() if name not in values}
            self._latest = {key: self.draw(ALL_ZERO if kind == "recorded" else kind, index, missing) | values}
        return self._latest[key]

    def draw(self, kind: str, index: int, shapes: Shapes, stream: str = "test") -> Tensors:
        """Generates a synthetic sample with the given shapes. Each `stream` gives different values.

        Each input has its own random generator, so adding an input does not change the values of the others.
        """
        tensors = {}
        for name, shape in shapes.items():
            identity = zlib.crc32(f"{stream}/{kind}/{self.signature.key}/{name}".encode())
            random = np.random.default_rng([self._options.seed, identity, index])
            tensors[name] = synthesize(self.ranges[name], shape, kind, index, random)
        return tensors


def try_sample(runner: Runner, key: str, sample: Tensors) -> Tensors | None:
    """Resets the reference and returns its outputs for a sample, or None if it rejects the sample."""
    runner.reset()
    try:
        return runner.run(key, sample)
    except InputsRejected:
        return None


def choose_accepted_shapes(samples: Samples, runner: Runner) -> None:
    """Chooses sizes for dynamic dimensions that the reference accepts, and for which it computes something if any.

    For example, audio that is too short for one frame is accepted, but gives an output that is empty, or the NaN or
    zero that is the mean or sum of nothing.
    """
    results: dict[str, bool | None] = {}  # By sample: whether it computes something, or None if it is rejected.

    def computes(inputs: Tensors) -> bool | None:
        if (key := str([(value.shape, np.count_nonzero(value)) for value in inputs.values()])) not in results:
            outputs = try_sample(runner, samples.signature.key, inputs)
            results[key] = None if outputs is None else any(map(_has_content, outputs.values()))
        return results[key]

    valid = list(runner.valid_shapes(samples.signature.key))
    samples.settle_shapes(lambda inputs: bool(computes(inputs)), valid)
    if results and not any(results.values()):
        samples.settle_shapes(lambda inputs: computes(inputs) is not None, valid)


def _has_content(output: np.ndarray) -> bool:
    return bool(np.any(np.isfinite(output) & (output != 0)) if output.dtype.kind == "f" else output.size)


def guess_ranges(samples: Samples, runner: Runner) -> None:
    """Infers ranges for the inputs that have none, and sets them on `samples`, whose shapes must be settled.

    The default of -1 to 1 is a black image to a model that takes pixels. So an input gets the range that the source's
    preprocessing implies, or else that of the source's example. If the outputs then hardly vary, it gets the first of a
    few other ranges that makes them vary clearly more.
    """

    def expected_ranges(kind: str) -> dict[str, Guess]:
        found = runner.expected_ranges(samples.signature.key, samples.get(kind, 0))
        return {name: Guess(*bounds) for name, bounds in found.items()}

    example = runner.example(samples.signature.key) if samples.recorded is None else None
    from_example = guesses_from_example(example or {})
    if samples.recorded is None:
        samples.learn({name: guess for name, guess in from_example.items() if guess.pattern == "mask" or guess.values})
        samples.learn(_accepted_integers(samples, runner, example))
        samples.learn({name: guess for name, guess in from_example.items() if guess.pattern})
    if samples.images_without_range:
        expected = expected_ranges("recorded")
        stated = {name: expected[name] for name in samples.images_without_range if name in expected}
        samples.apply_guesses(
            {name: guess for name, guess in stated.items() if (*guess.low, *guess.high) == _PIXEL_RANGE}
        )
    if not samples.unconstrained_inputs and not samples.quantized_ranges:
        return
    expected = expected_ranges(ALL_ZERO)
    known = {name: guess._replace(is_stated=True) for name, guess in expected.items()}
    overruled = [
        name
        for name, calibrated in samples.quantized_ranges.items()
        # One quantized range spans all features, although each may use only a small part of it.
        if name in known and (known[name].is_far_wider_than(*calibrated) or len(known[name].low) > 1)
    ]
    known = {name: guess for name, guess in known.items() if name in (*samples.unconstrained_inputs, *overruled)}
    unknown = [name for name in samples.unconstrained_inputs if name not in known]
    known = {name: from_example[name] for name in unknown if name in from_example} | known
    samples.apply_guesses(known)
    usual = "on the example's range" if from_example.keys() & unknown else "from -1 to 1"
    if not unknown or (default_variation := _output_variation(samples, runner)) >= ENOUGH_VARIATION:
        return
    lack = f"vary by only {default_variation:.2g} of their magnitude" if default_variation else "are constant or NaN"
    why = f"{usual} the outputs {lack}"
    for low, high in _OTHER_RANGES:
        samples.apply_guesses(known | dict.fromkeys(unknown, Guess([low], [high], why)))
        if _output_variation(samples, runner) >= max(ENOUGH_VARIATION, MIN_VARIATION_GAIN * default_variation):
            return
    samples.apply_guesses(known)


def _accepted_integers(samples: Samples, runner: Runner, example: Tensors | None) -> dict[str, Guess]:
    """Finds by bisection the largest value that the reference accepts, for integer inputs whose default is too big."""
    names = [name for name, given in samples.ranges.items() if given.is_default and is_integer(given.spec.dtype)]
    valid = (example or samples.get(ALL_ZERO, 0)) if names else {}

    def accepts(values: Mapping[str, float]) -> bool:
        sample = valid | {name: np.full_like(valid[name], value) for name, value in values.items()}
        return try_sample(runner, samples.signature.key, sample) is not None

    if not names or accepts({name: samples.ranges[name].high for name in names}):
        return {}
    guesses = {}
    for name in names:
        values = range(int(samples.ranges[name].high) + 1)
        accepted = bisect.bisect(values, False, key=lambda value: not accepts({name: value}))
        if 1 < accepted < len(values):
            guesses[name] = Guess([0], [accepted - 1], "the reference rejects larger values", pattern="whole")
    return guesses


def _output_variation(samples: Samples, runner: Runner) -> float:
    """Measures how much the outputs vary between random samples, as a fraction of their magnitude.

    The result is the highest score of any output, or NaN if the reference rejects a sample.
    """
    results: list[Tensors] = []
    for index in range(_PROBES_OF_PROBABILITIES):
        if index == _PROBES and not any(map(_are_probabilities, results[0].values())):
            break
        result = try_sample(runner, samples.signature.key, samples.draw("random", index, samples.shapes[0], "probe"))
        if result is None:
            return np.nan
        results.append(result)
    return max((_variation([result[name] for result in results]) for name in results[0]), default=0.0)


def _variation(outputs: list[np.ndarray]) -> float:
    """Scores how much one output varies: 1 if its shape or its non-float values change, or else a typical change."""
    first = outputs[0]
    if any(output.shape != first.shape for output in outputs):
        return 1.0
    if first.dtype.kind != "f":
        return float(any(np.any(output != first) for output in outputs))
    values: np.ndarray = np.stack(outputs).astype(np.float64).reshape(len(outputs), -1)
    if all(map(_are_probabilities, outputs)):
        # A saturated softmax varies only in probabilities too small to matter, and on a rare sample.
        return float(np.median(np.abs(values - np.median(values, axis=0)).max(axis=1)) / values.max())
    values = values[:, np.isfinite(values).all(axis=0)]
    spread, size = np.ptp(values, axis=0), np.abs(values).max(axis=0)
    return float(np.median(spread[spread > 0] / size[spread > 0])) if spread.any() else 0.0


def _are_probabilities(output: np.ndarray) -> bool:
    """Returns whether an output looks like that of a softmax along its last axis, or of a sigmoid on one value."""
    if output.dtype.kind != "f" or not output.size or not 0 <= output.min() <= output.max() <= 1 or not output.max():
        return False
    return output.shape[-1:] <= (1,) or bool(np.allclose(output.sum(axis=-1, dtype=np.float64), 1, atol=1e-2))
