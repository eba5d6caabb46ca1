"""Reads .npy and .npz files one sample at a time, without unpickling, and converts arrays to a model's dtypes."""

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
_BAND_BYTES = 8 << 20  # How much of a Fortran-order array is in memory at once.
_STORED_BFLOAT16 = np.dtype("V2")  # The .npy format has no name for bfloat16, so NumPy writes this.


@dataclass(frozen=True, slots=True)
class StoredArray:
    """The location and header of an array on disk.

    `member` is the array's file name within an .npz, or None for an .npy. `start` is the offset of its first value.
    """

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

    def reject_objects(self) -> None:
        """Raises RequestError if the array holds Python objects, which only unpickling could load."""
        if self.dtype.hasobject:
            raise RequestError(
                f"{self.describe()} holds Python objects, which only unpickling could load. Save numbers as a numeric "
                "array, text as a str or bytes array, and samples of different shapes in files of their own."
            )


def holds_arrays(path: Path) -> bool:
    """Checks whether a file is an .npy or .npz file, by its content and not by its suffix."""
    with contextlib.suppress(zipfile.BadZipFile), path.open("rb") as file:
        return file.peek().startswith(npy.MAGIC_PREFIX) or all(
            name.endswith(".npy") for name in zipfile.ZipFile(file).namelist()
        )
    return False


def list_arrays(path: Path, flag: str) -> list[StoredArray]:
    """Returns the header of each array in an .npy or .npz file. `flag` names the option in errors."""
    check_model_file(path, f"{flag} file")
    with _reading(path), path.open("rb") as file:
        if file.peek().startswith(npy.MAGIC_PREFIX):
            return [_read_header(file, path, None, path.stat().st_size)]
        with zipfile.ZipFile(file) as archive:
            return [
                _read_header(archive.open(member), path, member.filename, member.file_size)
                for member in archive.infolist()
            ]


class ArrayReader:
    """Reads stored arrays. It keeps the last file open, since a compressed .npz can only be read from the start."""

    def __init__(self) -> None:
        self._array: StoredArray | None = None
        self._file: IO[bytes] | None = None
        self._row_major: _RowMajorCopy | None = None

    def read(self, array: StoredArray, rows: range | None = None) -> np.ndarray:
        """Reads the given rows of an array's first axis, or the whole array if `rows` is None."""
        array.reject_objects()
        with _reading(array.path):
            file = self._open(array)
            if array.column_major and rows is not None:
                self._row_major = self._row_major or _RowMajorCopy(array, file)
                return self._row_major.read(rows)
            shape = array.shape if rows is None else (len(rows), *array.shape[1:])
            first_row, row_bytes = rows.start if rows else 0, math.prod(shape[1:]) * array.dtype.itemsize
            file.seek(array.start + first_row * row_bytes)
            values = np.frombuffer(file.read(math.prod(shape) * array.dtype.itemsize), array.dtype, math.prod(shape))
            return values.reshape(shape, order="F" if array.column_major else "C")

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        if self._row_major is not None:
            self._row_major.close()
        self._array = self._file = self._row_major = None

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
    """A temporary row-major copy of a Fortran-order array, so that one row can be read without reading them all.

    The copy is made in one pass. Columns are taken in bands that fit in memory, and each band is stored row by row.
    """

    def __init__(self, array: StoredArray, file: IO[bytes]) -> None:
        self._array, row_count, item_bytes = array, array.shape[0], array.dtype.itemsize
        columns, width = math.prod(array.shape[1:]), max(_BAND_BYTES // max(row_count * item_bytes, 1), 1)
        self._bands = [range(columns)[start : start + width] for start in range(0, columns, width)]
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        file.seek(array.start)
        for band in self._bands:
            values = np.frombuffer(file.read(len(band) * row_count * item_bytes), array.dtype)
            self._file.write(values.reshape(len(band), row_count).T.tobytes())

    def read(self, rows: range) -> np.ndarray:
        (row_count, *shape), dtype = self._array.shape, self._array.dtype
        values = np.empty((len(rows), math.prod(shape)), dtype)
        for band in self._bands:
            self._file.seek((band.start * row_count + rows.start * len(band)) * dtype.itemsize)
            content = self._file.read(len(rows) * len(band) * dtype.itemsize)
            values[:, band.start : band.stop] = np.frombuffer(content, dtype).reshape(len(rows), len(band))
        return np.ascontiguousarray(values.reshape((len(rows), *shape), order="F"))

    def close(self) -> None:
        self._file.close()


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns the errors that come from reading a damaged array file into a RequestError."""
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except Exception as error:  # One flipped bit makes zipfile and NumPy raise almost any type.
        if isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC):
            raise
        raise RequestError(
            f"{path} is not a valid .npy or .npz file. Save it again with numpy.save or numpy.savez."
        ) from None


def _read_header(file: IO[bytes], path: Path, member: str | None, size: int) -> StoredArray:
    """Reads an array's header, and checks that the array fills exactly the `size` bytes of its file."""
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, column_major, dtype = read(file)
    dtype = numpy_dtype("bfloat16") if dtype == _STORED_BFLOAT16 else dtype
    array = StoredArray(path, member, shape, dtype, column_major, file.tell())
    if not dtype.hasobject and (end := array.start + math.prod(shape) * dtype.itemsize) != size:
        file.seek(end)
        npy.read_magic(file)  # Raises if no further array follows, which means that the file is damaged.
        raise RequestError(
            f"{array.describe()} holds several arrays, one after another. Save each in a file of its own, or stack "
            "them along a new first axis."
        )
    return array


def fit_dtype(array: np.ndarray, dtype: str, where: str) -> np.ndarray:
    """Converts an array to `dtype`, or raises RequestError if that would change a value by more than rounding.

    Floats may round, as from float64 to float32. No value may overflow, or lose its fraction or its imaginary part.
    `where` names the array in errors.
    """
    given, target = dtype_name(array), numpy_dtype(dtype)
    if given == dtype == "string":
        return string_array(array.flat, array.shape)
    if array.dtype == target:
        return array
    if given == "bfloat16":
        array = array.astype(np.float32)
    if dtype == "string" or array.dtype.kind not in "biufc" or (array.dtype.kind == "c" and target.kind != "c"):
        raise RequestError(f"{where}: the values are {given}, and the model expects {dtype}. Save them as {dtype}.")
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype(target)
        if is_inexact(dtype):
            changed = np.isfinite(array) & ~np.isfinite(converted)
        else:
            changed = (converted.astype(array.dtype) != array) | ((converted < 0) != (array < 0))
    if changed.any():
        advice = f"Give values that {dtype} can represent."
        if (given, dtype) == ("int64", "int32"):
            advice += " If the source takes int64, its converter narrowed the input, and the model cannot take these."
        raise RequestError(f"{where}: {array[changed].flat[0]} does not fit {dtype}. {advice}")
    return converted
