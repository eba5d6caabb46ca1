"""Chooses the range of each input's synthetic values, from the user's options and the input's type."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tflite_testing._compare.thresholds import NARROWEST_CALIBRATION
from tflite_testing._core import tensors
from tflite_testing._core.errors import RequestError
from tflite_testing._core.names import check_names, look_up
from tflite_testing._core.tensors import Signature, TensorSpec, is_inexact, is_integer
from tflite_testing._inputs.array_files import fit_dtype
from tflite_testing._inputs.patterns import is_audio, is_image
from tflite_testing._options.parsing import parse_number
from tflite_testing._options.table import InputOptions

FLOAT_RANGE = (-1.0, 1.0)
INTEGER_RANGE = (0, 100)
_DEFAULT_REASON = "the default"


class Guess(NamedTuple):
    """An inferred range for an input. Each bound is one number, or one for each element of the last axis.

    `why` gives the reason, in words that the result shows. A `pattern` of "whole" asks for whole numbers, and "mask"
    for masks of 0 and 1. `values` replace the bounds; a string among them is its bytes read as Latin-1.
    """

    low: list[float]
    high: list[float]
    why: str
    is_stated: bool = False  # Whether the source's own preprocessing implies the range.
    pattern: str = ""
    values: Sequence[str | float] = ()
    calibration: Sequence[float] = ()  # The calibrated range that the bounds were derived from.

    def is_far_wider_than(self, low: float, high: float) -> bool:
        """Checks whether the source expects a far wider range than the calibrated one, `low` to `high`.

        That means that the calibration was a mistake, as with pixels of 0 to 1 for a model that takes 0 to 255.
        """
        return self.is_stated and high - low < NARROWEST_CALIBRATION * (max(self.high) - min(self.low))


@dataclass(frozen=True)
class InputRange:
    """The values that one input's synthetic samples may take.

    `bounded` means that the user gave the range, so edge cases must stay inside it too. `values` replaces the range
    if the user listed values, and `by_feature` has bounds for each element of the last axis. `why` gives the reason
    for the range, in words that the result shows.

    `grid` is the converted model's quantized input. Samples are rounded to values that it can represent, so that the
    reference and the model get the same input.
    """

    spec: TensorSpec
    low: float
    high: float
    bounded: bool = False
    values: np.ndarray | None = None
    grid: TensorSpec | None = None
    why: str = _DEFAULT_REASON
    by_feature: tuple[np.ndarray, np.ndarray] | None = None
    pattern: str = ""  # As in `Guess`.

    @property
    def is_default(self) -> bool:
        """Whether neither the user nor the model has said anything about the input."""
        return self.why == _DEFAULT_REASON

    @property
    def is_unconstrained(self) -> bool:
        """Whether this is a float input that has only the default range."""
        return self.is_default and self.spec.dtype.startswith(("float", "bfloat"))

    def with_guess(self, guess: Guess) -> "InputRange":
        """Returns a copy with the guessed bounds, and without `grid` if the guess shows it to be miscalibrated."""
        if guess.values:
            words = [value.encode("latin-1") if isinstance(value, str) else value for value in guess.values]
            return replace(self, values=np.array(words, tensors.numpy_dtype(self.spec.dtype)), why=guess.why)
        if is_integer(self.spec.dtype):  # A table may have more rows than the type has values.
            guess = guess._replace(high=[min(high, np.iinfo(self.spec.dtype).max) for high in guess.high])
        by_feature = (np.array(guess.low), np.array(guess.high)) if len(guess.low) > 1 else None
        grid = None if self.grid and guess.is_far_wider_than(*self.grid.real_range()) else self.grid
        bounded = replace(self, low=min(guess.low), high=max(guess.high), by_feature=by_feature)
        return replace(bounded, why=guess.why, grid=grid, pattern=guess.pattern)

    def describe(self) -> str:
        if self.values is not None or self.spec.dtype == "string":
            return "random words" if self.values is None else f"one of {len(self.values):,} values ({self.why})"
        by_feature = ", by feature" if self.by_feature else ""
        if self.pattern:
            return f"{self.low:.0f} {'or' if self.pattern == 'mask' else 'to'} {self.high:.0f}{by_feature} ({self.why})"
        return f"{self.low:.5g} to {self.high:.5g}{by_feature} ({self.why})"


def check_input_names(signatures: Collection[Signature], options: InputOptions) -> None:
    """Raises RequestError if input_ranges, dim_sizes or input_values names an input that no signature has."""
    for flag in ("input_ranges", "dim_sizes", "input_values"):
        check_names(getattr(options, flag), signatures, "inputs", flag)


def settle_range(key: str, spec: TensorSpec, options: InputOptions, grid: TensorSpec | None = None) -> InputRange:
    """Returns an input's range: the user's if there is one, or else a default for its dtype and quantization.

    `key` is the signature's key, and `grid` is the matching input of the converted model, if that is quantized.
    """
    bounds, texts = look_up(options.input_ranges, key, spec), look_up(options.input_values, key, spec)
    if bounds is not None and texts is not None:
        raise RequestError(f"Both input_ranges and input_values name the input {spec.name}. Keep one of them.")
    if texts is not None:
        return InputRange(spec, 0, 0, values=_typed_values(spec, texts), why="input_values")
    if bounds is not None:
        return InputRange(spec, *_checked_bounds(spec, *bounds), bounded=True, why="input_ranges")
    if spec.dtype == "bool":
        return InputRange(spec, 0, 1)
    shape = spec.shape or ()
    if (spec.dtype == "uint8" and is_image(shape)) or (spec.dtype == "int16" and is_audio(shape)):
        limits = np.iinfo(spec.dtype)
        return InputRange(
            spec, limits.min, limits.max, why="its dtype's full range, as it looks like an image or audio"
        )
    if not is_inexact(spec.dtype):
        return InputRange(spec, *INTEGER_RANGE)
    if grid is None or grid.quantization is None:
        return InputRange(spec, *FLOAT_RANGE)
    if grid.dtype == "int16":  # An int16 range is always symmetric, so it says little about the calibration data.
        return InputRange(spec, *FLOAT_RANGE, grid=grid)
    return InputRange(spec, *grid.real_range("float64"), grid=grid, why="it is quantized to that range")


def _typed_values(spec: TensorSpec, texts: tuple[str, ...]) -> np.ndarray:
    """Parses the texts of input_values into an array of the input's dtype."""
    if spec.dtype == "string":
        return tensors.string_array(texts, (len(texts),))
    where = f"input_values for {spec.name}"
    words = ({"true": "1", "false": "0"}.get(text.strip().lower(), text) for text in texts if not text.isspace())
    return fit_dtype(np.array([parse_number(word, where) for word in words]), spec.dtype, where)


def _checked_bounds(spec: TensorSpec, low: float, high: float) -> tuple[float, float]:
    """Checks that the user's bounds fit the input's dtype, and returns them, rounded inwards for integers."""
    where = f"input_ranges for {spec.name}"
    if spec.dtype == "string":
        raise RequestError(f"{where}: a string has no range. Use input_values to list its values.")
    if is_integer(spec.dtype) or spec.dtype == "bool":
        if math.ceil(low) > math.floor(high):
            raise RequestError(f"{where}: {low}:{high} contains no integer, and the input is {spec.dtype}.")
        low, high = math.ceil(low), math.floor(high)
    for bound in (low, high):
        if abs(bound) >= 2**64 and tensors.numpy_dtype(spec.dtype).kind in "iub":
            raise RequestError(
                f"{where}: {bound} does not fit {spec.dtype}. Give values that {spec.dtype} can represent."
            )
        fit_dtype(np.array(float(bound) if is_inexact(spec.dtype) else bound), spec.dtype, where)
    return low, high
