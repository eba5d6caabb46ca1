"""Reads image files as samples, in the size and layout of an input, and draws a sample as one."""

import contextlib
import functools
import hashlib
import importlib.util
import io
import json
import shutil
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from tflite_testing._core.files import atomic_write
from tflite_testing._core.tensors import TensorSpec, dtype_name, is_inexact, numpy_dtype
from tflite_testing._inputs.image_files import MODES, WHITE, decode
from tflite_testing._inputs.ranges import InputRange
from tflite_testing._workers.child import shared_folder

UNSTATED = "the default for pictures"
_SHORTEST_SIDE, _THUMBNAIL_SIDE = 8, 128
_COLOURS = {1: "grey", 3: "RGB", 4: "RGBA"}

Decoded = tuple[np.ndarray, list[str]]
_FRACTION_OF_FREE_SPACE = 0.25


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
            if (last := shape[-1]) in MODES:
                return cls(shape[-3], shape[-2], last, False, len(shape))
            if (first := shape[-3]) in MODES:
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


class PictureReader:
    """Reads images through the cache, and remembers what decoding did to each."""

    def __init__(self, flag: str) -> None:
        self._flag, self._cache = flag, ImageCache()
        self._changes: dict[Picture, tuple[str, ...]] = {}

    def pixels(self, picture: Picture) -> np.ndarray:
        layout = picture.layout
        size = layout.channels, layout.width, layout.height
        values, changes = self._cache.get(
            picture.path, size, functools.partial(decode, picture.path, *size, self._flag)
        )
        self._changes[picture] = tuple(changes)
        values = values.transpose(2, 0, 1) if layout.channels_first else values
        values = values if layout.has_channel_axis else values[..., 0]
        return values.reshape((1,) * (layout.rank - values.ndim) + values.shape)

    def changes(self, picture: Picture) -> tuple[str, ...]:
        if picture not in self._changes:
            self.pixels(picture)
        return self._changes[picture]


def pixel_range(given: InputRange) -> InputRange:
    """What black and white become. It never follows from the tested model, whose calibration may be wrong."""
    spec = given.spec
    if given.bounded:
        return given
    if spec.quantization is not None:
        return InputRange(spec, *spec.real_range(), why="it is quantized to that range")
    if not is_inexact(spec.dtype):
        low = -128 if spec.dtype == "int8" else 0
        return InputRange(spec, low, low + WHITE, why=f"it is {spec.dtype}")
    return replace(given, low=0.0, high=1.0, grid=None, why=UNSTATED)


def scaled(pixels: np.ndarray, to: InputRange) -> np.ndarray:
    values = to.low + pixels * ((to.high - to.low) / WHITE)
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
    picture = ((picture - picture.min()) * WHITE / (np.ptp(picture) or 1)).astype(np.uint8)
    if layout.channels_first:
        picture = picture.reshape(-1, height, width).transpose(1, 2, 0)
    image = Image.frombytes(MODES[layout.channels], (width, height), picture.tobytes()).convert("RGB")
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


class ImageCache:
    """An image for which the disk has no room is decoded whenever it is needed."""

    def __init__(self) -> None:
        self._room: float | None = None

    def get(self, path: Path, settings: Hashable, decode: Callable[[], Decoded]) -> Decoded:
        """Returns what `decode` gives for this version of the file and these settings."""
        try:
            status = path.stat()
        except OSError:
            return decode()  # It has the better message.
        key = str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, settings
        entry = shared_folder() / hashlib.sha256(ascii(key).encode()).hexdigest()
        with contextlib.suppress(OSError), entry.open("rb") as file:
            dtype, shape, changes = json.loads(file.readline())
            return np.frombuffer(file.read(), dtype).reshape(shape), changes
        pixels, changes = decode()
        with contextlib.suppress(OSError):
            self._store(entry, pixels, changes)
        return pixels, changes

    def _store(self, entry: Path, pixels: np.ndarray, changes: list[str]) -> None:
        entry.parent.mkdir(mode=0o700, exist_ok=True)
        if self._room is None:
            self._room = shutil.disk_usage(entry.parent).free * _FRACTION_OF_FREE_SPACE
        self._room -= pixels.nbytes
        if self._room >= 0:
            with atomic_write(entry) as file:
                file.write(f"{json.dumps([pixels.dtype.name, pixels.shape, changes])}\n".encode())
                file.write(pixels.tobytes())
