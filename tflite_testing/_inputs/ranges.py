"""Settles, for each input, what its synthetic values are drawn from."""

import math
from collections.abc import Collection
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

_FLOAT_RANGE = (-1.0, 1.0)
_INTEGER_RANGE = (0, 100)
_DEFAULT = "the default"


class Guess(NamedTuple):
    """A range that the user did not give. Its bounds are one number, or one for each place of the last axis."""

    low: list[float]
    high: list[float]
    why: str
    is_stated: bool = False  # By the source's front.

    def dwarfs(self, low: float, high: float) -> bool:
        """Whether a file that was calibrated on that range was calibrated wrongly."""
        return self.is_stated and high - low < NARROWEST_CALIBRATION * (max(self.high) - min(self.low))


@dataclass(frozen=True)
class InputRange:
    """`bounded` says that the user gave the range, so hard inputs must stay inside it too.

    `grid` is the quantized input behind this one: values are moved onto its steps, so that both sides get the same.
    """

    spec: TensorSpec
    low: float
    high: float
    bounded: bool = False
    values: np.ndarray | None = None
    grid: TensorSpec | None = None
    why: str = _DEFAULT
    by_feature: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def is_free(self) -> bool:
        """Whether it is a float input of which nothing is known."""
        return self.why == _DEFAULT and self.spec.dtype.startswith(("float", "bfloat"))

    def guessed(self, guess: Guess) -> "InputRange":
        by_feature = (np.array(guess.low), np.array(guess.high)) if len(guess.low) > 1 else None
        grid = None if self.grid and guess.dwarfs(*self.grid.real_range()) else self.grid
        return replace(self, low=min(guess.low), high=max(guess.high), why=guess.why, by_feature=by_feature, grid=grid)

    def describe(self) -> str:
        if self.values is not None or self.spec.dtype == "string":
            return "random words" if self.values is None else f"one of {len(self.values):,} values (input_values)"
        return f"{self.low:.5g} to {self.high:.5g}{', by feature' * bool(self.by_feature)} ({self.why})"


def check_input_names(signatures: Collection[Signature], options: InputOptions) -> None:
    for flag in ("input_ranges", "dim_sizes", "input_values"):
        check_names(getattr(options, flag), signatures, "inputs", flag)


def settle_range(key: str, spec: TensorSpec, options: InputOptions, grid: TensorSpec | None = None) -> InputRange:
    bounds, texts = look_up(options.input_ranges, key, spec), look_up(options.input_values, key, spec)
    if bounds is not None and texts is not None:
        raise RequestError(f"Both input_ranges and input_values name the input {spec.name}. Keep one of them.")
    if texts is not None:
        return InputRange(spec, 0, 0, values=_typed_values(spec, texts))
    if bounds is not None:
        return InputRange(spec, *_checked_bounds(spec, *bounds), bounded=True, why="input_ranges")
    if spec.dtype == "bool":
        return InputRange(spec, 0, 1)
    if {"uint8": is_image, "int16": is_audio}.get(spec.dtype, lambda _: False)(spec.shape or ()):
        limits = np.iinfo(spec.dtype)
        return InputRange(spec, limits.min, limits.max, why="all of its type, as it looks like an image or audio")
    if not is_inexact(spec.dtype):
        return InputRange(spec, *_INTEGER_RANGE)
    if grid is None or grid.quantization is None:
        return InputRange(spec, *_FLOAT_RANGE)
    if grid.dtype == "int16":  # Its range is symmetric, whatever it was calibrated on.
        return InputRange(spec, *_FLOAT_RANGE, grid=grid)
    return InputRange(spec, *grid.real_range("float64"), grid=grid, why="it is quantized to that range")


def _typed_values(spec: TensorSpec, texts: tuple[str, ...]) -> np.ndarray:
    if spec.dtype == "string":
        return tensors.string_array(texts, (len(texts),))
    where = f"input_values for {spec.name}"
    words = ({"true": "1", "false": "0"}.get(text.strip().lower(), text) for text in texts if not text.isspace())
    return fit_dtype(np.array([parse_number(word, where) for word in words]), spec.dtype, where)


def _checked_bounds(spec: TensorSpec, low: float, high: float) -> tuple[float, float]:
    where = f"input_ranges for {spec.name}"
    if spec.dtype == "string":
        raise RequestError(f"{where}: a string has no range. Use input_values to list its values.")
    if is_integer(spec.dtype) or spec.dtype == "bool":
        if math.ceil(low) > math.floor(high):
            raise RequestError(f"{where}: {low}:{high} holds no whole number, and the input is {spec.dtype}.")
        low, high = math.ceil(low), math.floor(high)
    for bound in (low, high):
        if abs(bound) >= 2**64 and tensors.numpy_dtype(spec.dtype).kind in "iub":
            raise RequestError(f"{where}: {bound} does not fit {spec.dtype}. Give values that do.")
        fit_dtype(np.array(float(bound) if is_inexact(spec.dtype) else bound), spec.dtype, where)
    return low, high
