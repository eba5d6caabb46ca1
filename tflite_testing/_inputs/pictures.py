"""Reads PNG and JPEG files as samples, in the size and layout of an input, and draws a sample as one."""

import contextlib
import importlib.util
import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from tflite_testing._base.errors import RequestError
from tflite_testing._base.files import check_model_file
from tflite_testing._base.tensors import TensorSpec, dtype_name, is_inexact, numpy_dtype
from tflite_testing._inputs.ranges import InputRange

SUFFIXES = (".png", ".jpg", ".jpeg")
UNSTATED = "the default for pictures"
_WHITE = 255
_SHORTEST_SIDE, _THUMBNAIL_SIDE = 8, 128
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_COLOURS = {1: "grey", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Layout:
    """How an input takes one picture. A side that is None stays the file's own."""

    height: int | None
    width: int | None
    channels: int
    channels_first: bool
    rank: int
    has_channel_axis: bool = True

    @classmethod
    def of(cls, spec: TensorSpec) -> "Layout | None":
        shape = spec.shape or ()
        if spec.dtype in ("string", "bool") or len(shape) not in (2, 3, 4):
            return None
        is_one = shape[0] in (1, None)
        if len(shape) == 3 or (len(shape) == 4 and is_one):
            if (last := shape[-1]) in _MODES:
                return cls(shape[-3], shape[-2], last, False, len(shape))
            if (first := shape[-3]) in _MODES:
                return cls(shape[-2], shape[-1], first, True, len(shape))
        # As in [batch, 28, 28], or [28, 28]; but [batch, 784] is no picture.
        return cls(shape[-2], shape[-1], 1, False, len(shape), False) if is_one == (len(shape) == 3) else None

    def describe(self) -> str:
        sides = " by ".join("its own" if side is None else str(side) for side in (self.width, self.height))
        size = "at its own size" if self.width is self.height is None else f"stretched to {sides} (bilinear)"
        return f"as {_COLOURS[self.channels]}{', channels first' * self.channels_first}, {size}"


@dataclass(frozen=True, slots=True)
class Picture:
    path: Path
    layout: Layout
    count: ClassVar[int] = 1

    def check(self, flag: str) -> None:
        """Reads only its header."""
        check_model_file(self.path, f"{flag} file")
        with self._opened():
            pass

    def pixels(self) -> np.ndarray:
        layout = self.layout
        with self._opened() as image:
            if image.mode.startswith("I"):  # Converting would clip its 16 bits, and not scale them.
                image = image.convert("I").point(lambda value: value / 257)
            size = layout.width or image.width, layout.height or image.height
            values = np.atleast_3d(image.convert(_MODES[layout.channels]).resize(size, resample=2))  # Bilinear.
        values = values.transpose(2, 0, 1) if layout.channels_first else values
        values = values if layout.has_channel_axis else values[..., 0]
        return values.reshape((1,) * (layout.rank - values.ndim) + values.shape)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            from PIL import Image
        except ImportError:
            raise RequestError("Reading PNG and JPEG files needs Pillow. Add it to the environment.") from None
        try:
            with Image.open(self.path, formats=("PNG", "JPEG")) as image:
                yield image
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise RequestError(
                f"{self.path} is not a whole PNG or JPEG file ({error}). Replace or remove it."
            ) from None


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def pixel_range(given: InputRange) -> InputRange:
    """What black and white become. It never follows from the tested model, whose calibration may be wrong."""
    spec = given.spec
    if given.bounded:
        return given
    if spec.quantization is not None:
        return InputRange(spec, *spec.real_range(), why="it is quantized to that range")
    if not is_inexact(spec.dtype):
        low = -128 if spec.dtype == "int8" else 0
        return InputRange(spec, low, low + _WHITE, why=f"it is {spec.dtype}")
    return replace(given, low=0.0, high=1.0, grid=None, why=UNSTATED)


def scaled(pixels: np.ndarray, to: InputRange) -> np.ndarray:
    values = to.low + pixels * ((to.high - to.low) / _WHITE)
    return (values if is_inexact(to.spec.dtype) else np.rint(values)).astype(numpy_dtype(to.spec.dtype), order="C")


def thumbnail(values: np.ndarray) -> bytes | None:
    """A small JPEG of a sample's first picture, stretched from black to white. None if it looks like none."""
    shape = (1, *values.shape[1:]) if values.ndim == 4 else values.shape
    layout = Layout.of(TensorSpec("", dtype_name(values), shape)) if values.dtype.kind in "fiu" else None
    if layout is None or not importlib.util.find_spec("PIL"):
        return None
    height, width = layout.height or 0, layout.width or 0
    if not values.size or min(height, width) < _SHORTEST_SIDE or not (layout.has_channel_axis or height == width):
        return None
    from PIL import Image

    picture = values.reshape(-1, layout.channels * height * width)[0].astype(np.float64)
    picture = np.nan_to_num(picture, posinf=0, neginf=0)
    picture = ((picture - picture.min()) * _WHITE / (np.ptp(picture) or 1)).astype(np.uint8)
    if layout.channels_first:
        picture = picture.reshape(-1, height, width).transpose(1, 2, 0)
    image = Image.frombytes(_MODES[layout.channels], (width, height), picture.tobytes()).convert("RGB")
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
