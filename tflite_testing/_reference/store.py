"""A file of the outputs of calls, read one tensor at a time. A build action writes the reference's for the tests.

Tensors lie end to end, each call's followed by a JSON line that locates them. Then come a JSON header, which locates
those lines, and the header's own offset as eight bytes.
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

VERSION = 2
_OFFSET = struct.Struct("<Q")
_parse_line = functools.lru_cache(512)(json.loads)  # A test reads each many times.


class TooLarge(Exception):
    """The outputs have passed the writer's limit."""


class StoreWriter:
    def __init__(self, file: BinaryIO, max_bytes: float) -> None:
        self._file = file
        self._max_bytes = max_bytes
        self._records: dict[str, int] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._records

    def put(self, key: str, tensors: Tensors) -> None:
        places = {}
        for name, array in tensors.items():
            dtype = dtype_name(array)
            content = pack_strings(array) if dtype == "string" else array.tobytes()
            places[name] = (dtype, array.shape, self._file.tell(), len(content))
            self._file.write(content)
        self._records[key] = self._file.tell()
        self._file.write(f"{json.dumps(places)}\n".encode())
        if self._file.tell() > self._max_bytes:
            raise TooLarge

    def finish(self, header: dict[str, Any]) -> None:
        offset = self._file.tell()
        self._file.write(f"{json.dumps({'version': VERSION, **header, 'records': self._records})}\n".encode())
        self._file.write(_OFFSET.pack(offset))


class StoreReader:
    """`header` is empty if the file is: an action leaves it so when the test must compute the reference itself."""

    def __init__(self, file: io.BufferedReader | io.BufferedRandom) -> None:
        self._file = file
        weakref.finalize(self, file.raw.close)  # Closing the buffer would move the offset, which a fork shares.
        self.header: dict[str, Any] = {}
        if file.seek(0, os.SEEK_END):
            self._file.seek(-_OFFSET.size, os.SEEK_END)
            file.seek(*_OFFSET.unpack(file.read()))
            header = json.loads(file.readline())
            self.header = header if header["version"] == VERSION else {}

    def get(self, key: str, only: str | None = None) -> Tensors | None:
        if key not in self.header["records"]:
            return None
        self._file.seek(self.header["records"][key])
        places = _parse_line(self._file.readline())
        return {name: self._tensor(*place) for name, place in places.items() if only in (None, name)}

    def _tensor(self, dtype: str, shape: list[int], offset: int, size: int) -> np.ndarray:
        self._file.seek(offset)
        content = self._file.read(size)
        if dtype == "string":
            return unpack_strings(content, tuple(shape))
        return np.frombuffer(content, numpy_dtype(dtype)).reshape(shape)
