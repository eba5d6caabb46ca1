"""The samples of one signature, synthetic or recorded, each of which can be had again at any time.

Finds ranges for the float inputs of which the user has said nothing. Calibration and tests both draw from them.
"""

import math
import zlib
from collections.abc import Callable, Mapping

import numpy as np

from tflite_testing._compare.thresholds import CLEARLY_MORE, ENOUGH_VARIATION
from tflite_testing._core.calls import ALL_ZERO
from tflite_testing._core.errors import InputsRejected
from tflite_testing._core.runner import Runner
from tflite_testing._core.tensors import Signature, Tensors, TensorSpec
from tflite_testing._inputs import images
from tflite_testing._inputs.ranges import Guess, settle_range
from tflite_testing._inputs.recorded import Recorded
from tflite_testing._inputs.shapes import Shapes, choose_shapes
from tflite_testing._inputs.synthetic import synthesize
from tflite_testing._options.table import InputOptions


class Samples:
    """`grids` are the converted model's quantized inputs. Set `shapes`, or call `settle_shapes`, before drawing."""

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
        self.pictures = self.recorded.pictures(signature.key) if self.recorded else {}
        self.ranges |= {name: images.pixel_range(self.ranges[name]) for name in self.pictures}
        self.shapes: list[Shapes] = []
        self.guesses: dict[str, Guess] = {}
        self._given = self.ranges
        self._options = options
        self._latest: dict[tuple[str, int, int | None], Tensors] = {}

    def settle_shapes(self, accepts: Callable[[Tensors], bool] | None = None) -> None:
        """`accepts` says whether the reference takes a sample."""

        def accepts_shapes(shapes: Shapes) -> bool:
            # Zeros too, so that a shape is not blamed for a value, such as an index that is out of range.
            return accepts is None or any(accepts(self.draw(kind, 0, shapes)) for kind in ("random", ALL_ZERO))

        self.shapes = choose_shapes(self.signature, self._options, accepts_shapes)

    @property
    def free_inputs(self) -> list[str]:
        """Those whose range is open to a guess."""
        return [name for name, given in self._given.items() if given.is_free and self.recorded is None]

    @property
    def unscaled_pictures(self) -> list[str]:
        return [name for name in self.pictures if self._given[name].why == images.UNSTATED]

    @property
    def coded_inputs(self) -> dict[str, tuple[float, float]]:
        """Those that have the range of their codes, with that range."""
        if self.recorded is not None:
            return {}
        return {name: (one.low, one.high) for name, one in self._given.items() if one.grid and not one.is_free}

    def take_guesses(self, guesses: dict[str, Guess]) -> None:
        self.guesses, self._latest = guesses, {}
        self.ranges = {
            name: one.guessed(guesses[name]) if name in guesses else one for name, one in self._given.items()
        }

    def at_odds_with(self, calibrated: Mapping[str, tuple[float, float]]) -> list[str]:
        """The free inputs for which a model was calibrated on quite another range: they share under half of either."""
        found = []
        for name in (name for name in self.free_inputs if name in calibrated):
            ours, (low, high) = self.ranges[name], calibrated[name]
            own_low, own_high = min(ours.low, 0), max(ours.high, 0)  # A quantized range always holds zero.
            if math.isclose(-low, high, rel_tol=2**-14):  # As in 16 bits, where it is always symmetric.
                own_low, own_high = min(own_low, -own_high), max(own_high, -own_low)
            is_overruled = name in self.guesses and self.guesses[name].dwarfs(low, high)
            if not is_overruled and 2 * (min(high, own_high) - max(low, own_low)) < max(high - low, own_high - own_low):
                found.append(name)
        return found

    def get(self, kind: str, index: int, variant: int | None = None) -> Tensors:
        """By default the samples take the shapes in turn; `variant` picks one."""
        if kind == ALL_ZERO and variant is None:  # At the smallest batch, which every device takes.
            batches = [sum(sum(shape[:1]) for shape in shapes.values()) for shapes in self.shapes]
            variant = batches.index(min(batches))
        # Each is used twice in a row, and a compressed file cannot step back.
        if (key := (kind, index, variant)) not in self._latest:
            shapes = self.shapes[(index if variant is None else variant) % len(self.shapes)]
            values = self.recorded.get(self.signature.key, index) if kind == "recorded" and self.recorded else {}
            values |= {name: images.scaled(values[name], self.ranges[name]) for name in self.pictures if values}
            missing = {name: shape for name, shape in shapes.items() if name not in values}
            self._latest = {key: self.draw(ALL_ZERO if kind == "recorded" else kind, index, missing) | values}
        return self._latest[key]

    def draw(self, kind: str, index: int, shapes: Shapes, stream: str = "test") -> Tensors:
        """Each input has a generator of its own, so that adding an input changes no other."""
        tensors = {}
        for name, shape in shapes.items():
            identity = zlib.crc32(f"{stream}/{kind}/{self.signature.key}/{name}".encode())
            random = np.random.default_rng([self._options.seed, identity, index])
            tensors[name] = synthesize(self.ranges[name], shape, kind, index, random)
        return tensors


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
    if not unknown or (usual := _movement(samples, runner)) >= ENOUGH_VARIATION:
        return
    for low, high in _MAGNITUDES:
        why = f"from -1 to 1 the outputs move by only {usual:.2g} of their size"
        samples.take_guesses(known | dict.fromkeys(unknown, Guess([low], [high], why)))
        if _movement(samples, runner) >= max(ENOUGH_VARIATION, CLEARLY_MORE * usual):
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
