"""Turns image files into samples with the size and layout of a model input, and samples into thumbnails."""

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

DEFAULT_REASON = "the default for images"
_MIN_THUMBNAIL_SIDE, _THUMBNAIL_SIDE = 8, 128
_COLOURS = {1: "grey", 3: "RGB", 4: "RGBA"}
_FRACTION_OF_FREE_SPACE = 0.25  # How much of the disk's free space the cache may use.

Decoded = tuple[np.ndarray, list[str]]  # The pixels, and the changes that decoding made.


@dataclass(frozen=True)
class Layout:
    """The shape in which an input takes one image. A height or width of None keeps the image's own."""

    height: int | None
    width: int | None
    channels: int
    channels_first: bool
    rank: int
    has_channel_axis: bool = True

    @classmethod
    def of(cls, spec: TensorSpec) -> "Layout | None":
        """Returns the image layout of a tensor, or None if its shape or dtype cannot hold an image."""
        shape = spec.shape or ()
        if spec.dtype in ("string", "bool") or len(shape) not in (2, 3, 4):
            return None
        may_be_batch = shape[0] in (1, None)
        if len(shape) == 3 or (len(shape) == 4 and may_be_batch):
            if (last := shape[-1]) in MODES:
                return cls(shape[-3], shape[-2], last, False, len(shape))
            if (first := shape[-3]) in MODES:
                return cls(shape[-2], shape[-1], first, True, len(shape))
        # [batch, 28, 28] and [28, 28] are grey images without a channel axis, but [batch, 784] is not an image.
        is_grey = may_be_batch if len(shape) == 3 else not may_be_batch
        return cls(shape[-2], shape[-1], 1, False, len(shape), has_channel_axis=False) if is_grey else None

    def describe(self) -> str:
        sides = " by ".join("its own" if side is None else str(side) for side in (self.width, self.height))
        size = "at its own size" if self.width is self.height is None else f"resized to {sides} (bilinear)"
        order = ", channels first" if self.channels_first else ""
        return f"as {_COLOURS[self.channels]}{order}, {size}"


@dataclass(frozen=True, slots=True)
class ImageSample:
    """An image file, and the layout of the input that it is for."""

    path: Path
    layout: Layout
    count: ClassVar[int] = 1  # The number of samples in the file.


class ImageReader:
    """Reads images through the cache, and remembers the changes that decoding made to each."""

    def __init__(self, flag: str) -> None:
        self._flag, self._cache = flag, ImageCache()
        self._changes: dict[ImageSample, tuple[str, ...]] = {}

    def pixels(self, image: ImageSample) -> np.ndarray:
        """Returns an image's pixels, from 0 to 255, in the shape of its input."""
        layout = image.layout
        size = layout.channels, layout.width, layout.height
        values, changes = self._cache.get(image.path, size, functools.partial(decode, image.path, *size, self._flag))
        self._changes[image] = tuple(changes)
        values = values.transpose(2, 0, 1) if layout.channels_first else values
        values = values if layout.has_channel_axis else values[..., 0]
        return values.reshape((1,) * (layout.rank - values.ndim) + values.shape)

    def changes(self, image: ImageSample) -> tuple[str, ...]:
        """Returns the changes other than resizing that decoding makes to an image, such as rotating it."""
        if image not in self._changes:
            self.pixels(image)
        return self._changes[image]


def pixel_range(input_range: InputRange) -> InputRange:
    """Returns the values that black and white pixels are scaled to for an input.

    The range never comes from the calibration of a model that is tested against a source, since that may be wrong.
    """
    spec = input_range.spec
    if input_range.bounded:
        return input_range
    if spec.quantization is not None:
        return InputRange(spec, *spec.real_range(), why="it is quantized to that range")
    if not is_inexact(spec.dtype):
        low = -128 if spec.dtype == "int8" else 0
        return InputRange(spec, low, low + WHITE, why=f"it is {spec.dtype}")
    return replace(input_range, low=0.0, high=1.0, grid=None, why=DEFAULT_REASON)


def scale_pixels(pixels: np.ndarray, target: InputRange) -> np.ndarray:
    """Maps pixels from 0 to 255 linearly onto an input's range, in that input's dtype."""
    values = target.low + pixels * ((target.high - target.low) / WHITE)
    return (values if is_inexact(target.spec.dtype) else np.rint(values)).astype(
        numpy_dtype(target.spec.dtype), order="C"
    )


def thumbnail(values: np.ndarray) -> bytes | None:
    """Returns a small JPEG of the first image in a tensor, or None if the tensor does not look like an image.

    The lowest value becomes black and the highest white. The result is also None if Pillow is not installed.
    """
    shape = (1, *values.shape[1:]) if values.ndim == 4 else values.shape
    layout = Layout.of(TensorSpec("", dtype_name(values), shape)) if values.dtype.kind in "fiu" else None
    if layout is None or not importlib.util.find_spec("PIL"):
        return None
    height, width = layout.height or 0, layout.width or 0
    if not values.size or min(height, width) < _MIN_THUMBNAIL_SIDE or not (layout.has_channel_axis or height == width):
        return None
    from PIL import Image

    pixels = values.reshape(-1, layout.channels * height * width)[0].astype(np.float64)
    pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
    pixels = ((pixels - pixels.min()) * WHITE / (np.ptp(pixels) or 1)).astype(np.uint8)
    if layout.channels_first:
        pixels = pixels.reshape(-1, height, width).transpose(1, 2, 0)
    image = Image.frombytes(MODES[layout.channels], (width, height), pixels.tobytes()).convert("RGB")
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


class ImageCache:
    """Keeps decoded images in a temporary folder that a command shares with its workers until it exits.

    Once the cache has used its part of the free disk space, further images are decoded each time they are needed.
    """

    def __init__(self) -> None:
        self._room: float | None = None

    def get(self, path: Path, settings: Hashable, decode_file: Callable[[], Decoded]) -> Decoded:
        """Returns the cached pixels for this version of a file and these settings, or else calls `decode_file`."""
        try:
            status = path.stat()
        except OSError:
            return decode_file()  # Decoding raises a clearer error.
        key = str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, settings
        entry = shared_folder() / hashlib.sha256(ascii(key).encode()).hexdigest()
        with contextlib.suppress(OSError), entry.open("rb") as file:
            dtype, shape, changes = json.loads(file.readline())
            return np.frombuffer(file.read(), dtype).reshape(shape), changes
        pixels, changes = decode_file()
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
