"""The samples of one signature, synthetic or recorded, each of which can be had again at any time."""

import math
import zlib
from collections.abc import Callable, Mapping

import numpy as np

from tflite_testing._core.calls import ALL_ZERO
from tflite_testing._core.tensors import Signature, Tensors, TensorSpec
from tflite_testing._inputs import pictures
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
        self.ranges |= {name: pictures.pixel_range(self.ranges[name]) for name in self.pictures}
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
        return [name for name in self.pictures if self._given[name].why == pictures.UNSTATED]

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
            values |= {name: pictures.scaled(values[name], self.ranges[name]) for name in self.pictures if values}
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
