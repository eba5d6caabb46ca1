"""A file format for the outputs of calls, which can be read one tensor at a time.

A build action writes the reference's outputs in this format for the tests. Each call's tensors lie end to end, followed
by a JSON line that locates them. After the last call comes a JSON header that locates those lines, and then the
header's own offset as eight bytes.
"""

import functools
import io
import json
import os
import struct
import weakref
from typing import Any, BinaryIO

import numpy as np

from tflite_testing._core.tensors import Tensors, dtype_name, numpy_dtype, pack_strings, unpack_strings

VERSION = 3
_OFFSET = struct.Struct("<Q")
_parse_line = functools.lru_cache(512)(json.loads)  # A test reads each line many times.


class TooLarge(Exception):
    """The outputs have exceeded the writer's size limit."""


class StoreWriter:
    """Writes a store. Call `put` for each call's outputs, and then `finish`."""

    def __init__(self, file: BinaryIO, max_bytes: float) -> None:
        self._file = file
        self._max_bytes = max_bytes
        self._records: dict[str, int] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._records

    def put(self, key: str, tensors: Tensors) -> None:
        """Appends one call's tensors under `key`. Raises TooLarge if the file then exceeds the limit."""
        locations = {}
        for name, array in tensors.items():
            dtype = dtype_name(array)
            content = pack_strings(array) if dtype == "string" else array.tobytes()
            locations[name] = (dtype, array.shape, self._file.tell(), len(content))
            self._file.write(content)
        self._records[key] = self._file.tell()
        self._file.write(f"{json.dumps(locations)}\n".encode())
        if self._file.tell() > self._max_bytes:
            raise TooLarge

    def finish(self, header: dict[str, Any]) -> None:
        """Completes the file by writing the header, to which it adds the version and the index of calls."""
        offset = self._file.tell()
        self._file.write(f"{json.dumps({'version': VERSION, **header, 'records': self._records})}\n".encode())
        self._file.write(_OFFSET.pack(offset))


class StoreReader:
    """Reads a store. `header` is empty if the file is empty or has another version.

    A build action leaves the file empty when the test must compute the reference itself.
    """

    def __init__(self, file: io.BufferedReader | io.BufferedRandom) -> None:
        self._file = file
        weakref.finalize(self, file.raw.close)  # Closing the buffer would move the offset that forks share.
        self.header: dict[str, Any] = {}
        if file.seek(0, os.SEEK_END):
            self._file.seek(-_OFFSET.size, os.SEEK_END)
            file.seek(*_OFFSET.unpack(file.read()))
            header = json.loads(file.readline())
            self.header = header if header["version"] == VERSION else {}

    def get(self, key: str, only: str | None = None) -> Tensors | None:
        """Returns the tensors stored under `key`, or just the one named `only`. Returns None for an unknown key."""
        if key not in self.header["records"]:
            return None
        self._file.seek(self.header["records"][key])
        locations = _parse_line(self._file.readline())
        return {name: self._tensor(*location) for name, location in locations.items() if only in (None, name)}

    def _tensor(self, dtype: str, shape: list[int], offset: int, size: int) -> np.ndarray:
        self._file.seek(offset)
        content = self._file.read(size)
        if dtype == "string":
            return unpack_strings(content, tuple(shape))
        return np.frombuffer(content, numpy_dtype(dtype)).reshape(shape)
