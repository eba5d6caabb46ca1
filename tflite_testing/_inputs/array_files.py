"""Reads .npy and .npz files one sample at a time. Nothing is unpickled."""

import contextlib
import math
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from tflite_testing._base.errors import RequestError
from tflite_testing._base.files import check_model_file, files_below
from tflite_testing._base.tensors import numpy_dtype

_SUFFIXES = (".npy", ".npz")
_UNNAMED_PAIRS = np.dtype("V2")  # The format has no name for bfloat16, and this is what NumPy writes.


@dataclass(frozen=True, slots=True)
class StoredArray:
    """An array's place and header. `member` is its file within an .npz."""

    path: Path
    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype
    column_major: bool
    start: int

    @property
    def name(self) -> str:
        return self.path.stem if self.member is None else self.member.removesuffix(".npy")

    def describe(self) -> str:
        return str(self.path) if self.member is None else f"{self.name} in {self.path}"

    def require_plain(self) -> None:
        if self.dtype.hasobject:
            raise RequestError(
                f"{self.describe()} holds Python objects, which only unpickling could load. Save numbers as a numeric "
                "array, text as a str or bytes array, and samples of different shapes in files of their own."
            )


def find_files(paths: Iterable[Path], flag: str, or_else: tuple[str, ...] = ()) -> list[Path]:
    """The array files among and below `paths`; in a folder without any, those with the suffixes `or_else`.

    In a folder, 2.npz comes before 10.npz.
    """
    files = []
    for path in paths:
        if path.is_dir():
            below = list(files_below(path, hidden=False))
            for link in (one for one in below if not one.suffix and not one.exists()):
                raise RequestError(
                    f"{flag}: the link {link} leads nowhere, so samples may be missing. Mend or remove it."
                )
            if not (found := _of_kind(below, _SUFFIXES) or _of_kind(below, or_else)):
                pictures = ", nor a PNG or JPEG file" * bool(or_else)
                raise RequestError(
                    f"{flag}: the folder {path} holds no .npy or .npz file{pictures}. Save samples with numpy.savez."
                )
            files += sorted(found, key=natural_order)
        else:
            files.append(path)
    return files


def _of_kind(files: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]


def natural_order(path: Path) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]


def list_arrays(path: Path, flag: str) -> list[StoredArray]:
    check_model_file(path, f"{flag} file")
    with _reading(path), path.open("rb") as file:
        if file.peek().startswith(npy.MAGIC_PREFIX):
            return [_read_header(file, path, None, path.stat().st_size)]
        with zipfile.ZipFile(file) as archive:
            return [_read_header(archive.open(one), path, one.filename, one.file_size) for one in archive.infolist()]


class ArrayReader:
    """Keeps its last file open, since a compressed member can only be read from its start."""

    def __init__(self) -> None:
        self._array: StoredArray | None = None
        self._file: IO[bytes] | None = None

    def read(self, array: StoredArray, rows: range | None = None) -> np.ndarray:
        """Some rows of the leading axis, or with None the whole array."""
        array.require_plain()
        with _reading(array.path):
            if array.column_major and rows is not None:  # Its rows are not contiguous.
                return np.array(self.read(array)[rows.start : rows.stop], order="C")
            shape = array.shape if rows is None else (len(rows), *array.shape[1:])
            file = self._open(array)
            file.seek(array.start + (rows.start if rows else 0) * math.prod(shape[1:]) * array.dtype.itemsize)
            values = np.frombuffer(file.read(math.prod(shape) * array.dtype.itemsize), array.dtype, math.prod(shape))
            return values.reshape(shape, order="F" if array.column_major else "C")

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._array = self._file = None

    __del__ = close

    def _open(self, array: StoredArray) -> IO[bytes]:
        if self._file is None or array is not self._array:
            self.close()
            if array.member is None:
                self._file = array.path.open("rb")
            else:
                with zipfile.ZipFile(array.path) as archive:
                    self._file = archive.open(array.member)
            self._array = array
        return self._file


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except Exception as error:  # One flipped bit makes zipfile and NumPy raise almost any type.
        if isinstance(error, OSError) and error.filename:
            raise
        raise RequestError(
            f"{path} is not a whole .npy or .npz file. Save it again with numpy.save or numpy.savez."
        ) from None


def _read_header(file: IO[bytes], path: Path, member: str | None, size: int) -> StoredArray:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, column_major, dtype = read(file)
    dtype = numpy_dtype("bfloat16") if dtype == _UNNAMED_PAIRS else dtype
    array = StoredArray(path, member, shape, dtype, column_major, file.tell())
    if not dtype.hasobject and (end := array.start + math.prod(shape) * dtype.itemsize) != size:
        file.seek(end)
        npy.read_magic(file)  # Unless another array follows, it is damaged.
        raise RequestError(
            f"{array.describe()} holds several arrays, one after another. Save each in a file of its own, or stack "
            "them along a new first axis."
        )
    return array
