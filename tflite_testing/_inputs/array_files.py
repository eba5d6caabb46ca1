"""Reads .npy and .npz files one sample at a time. Nothing is unpickled.

Brings a user's array to the dtype that the model takes, where no value is harmed by it.
"""

import contextlib
import errno
import math
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import check_model_file
from tflite_testing._core.tensors import dtype_name, is_inexact, numpy_dtype, string_array

SUFFIXES = (".npy", ".npz")
_BAND_BYTES = 8 << 20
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


def holds_arrays(path: Path) -> bool:
    """Says by its content whether a file is an .npy or .npz file."""
    with contextlib.suppress(zipfile.BadZipFile), path.open("rb") as file:
        return file.peek().startswith(npy.MAGIC_PREFIX) or all(
            name.endswith(".npy") for name in zipfile.ZipFile(file).namelist()
        )
    return False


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
        self._by_rows: _RowMajorCopy | None = None

    def read(self, array: StoredArray, rows: range | None = None) -> np.ndarray:
        """Some rows of the leading axis, or with None the whole array."""
        array.require_plain()
        with _reading(array.path):
            file = self._open(array)
            if array.column_major and rows is not None:
                self._by_rows = self._by_rows or _RowMajorCopy(array, file)
                return self._by_rows.read(rows)
            shape = array.shape if rows is None else (len(rows), *array.shape[1:])
            file.seek(array.start + (rows.start if rows else 0) * math.prod(shape[1:]) * array.dtype.itemsize)
            values = np.frombuffer(file.read(math.prod(shape) * array.dtype.itemsize), array.dtype, math.prod(shape))
            return values.reshape(shape, order="F" if array.column_major else "C")

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        if self._by_rows is not None:
            self._by_rows.close()
        self._array = self._file = self._by_rows = None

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


class _RowMajorCopy:
    """A temporary copy of a Fortran-order array, in which reading one row does not mean reading them all.

    It is made in one pass: each band of columns that fits in memory is stored row by row.
    """

    def __init__(self, array: StoredArray, file: IO[bytes]) -> None:
        self._array, length, size = array, array.shape[0], array.dtype.itemsize
        columns, width = math.prod(array.shape[1:]), max(_BAND_BYTES // max(length * size, 1), 1)
        self._bands = [range(columns)[start : start + width] for start in range(0, columns, width)]
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        file.seek(array.start)
        for band in self._bands:
            values = np.frombuffer(file.read(len(band) * length * size), array.dtype)
            self._file.write(values.reshape(len(band), length).T.tobytes())

    def read(self, rows: range) -> np.ndarray:
        (length, *shape), dtype = self._array.shape, self._array.dtype
        values = np.empty((len(rows), math.prod(shape)), dtype)
        for band in self._bands:
            self._file.seek((band.start * length + rows.start * len(band)) * dtype.itemsize)
            content = self._file.read(len(rows) * len(band) * dtype.itemsize)
            values[:, band.start : band.stop] = np.frombuffer(content, dtype).reshape(len(rows), len(band))
        return np.ascontiguousarray(values.reshape((len(rows), *shape), order="F"))

    def close(self) -> None:
        self._file.close()


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except Exception as error:  # One flipped bit makes zipfile and NumPy raise almost any type.
        if isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC):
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


def fit_dtype(array: np.ndarray, dtype: str, where: str) -> np.ndarray:
    """Floats may round, as float64 does to float32. Nothing may overflow, or lose a fraction or an imaginary part."""
    given, target = dtype_name(array), numpy_dtype(dtype)
    if given == dtype == "string":
        return string_array(array.flat, array.shape)
    if array.dtype == target:
        return array
    if given == "bfloat16":
        array = array.astype(np.float32)
    if dtype == "string" or array.dtype.kind not in "biufc" or (array.dtype.kind == "c" and target.kind != "c"):
        raise RequestError(f"{where}: the values are {given}, and the model has {dtype}. Save them as {dtype}.")
    with np.errstate(invalid="ignore", over="ignore"):
        fitted = array.astype(target)
        if is_inexact(dtype):
            harmed = np.isfinite(array) & ~np.isfinite(fitted)
        else:
            harmed = (fitted.astype(array.dtype) != array) | ((fitted < 0) != (array < 0))
    if harmed.any():
        raise RequestError(f"{where}: {array[harmed].flat[0]} does not fit {dtype}. Give values that do.")
    return fitted
