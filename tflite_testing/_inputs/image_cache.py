"""Keeps resized images on disk, so that a process and its workers decode each one once between them."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable, Hashable
from pathlib import Path

import numpy as np

from tflite_testing._core.files import atomic_write
from tflite_testing._workers.shared_folder import shared_folder

Decoded = tuple[np.ndarray, list[str]]
_FRACTION_OF_FREE_SPACE = 0.25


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
