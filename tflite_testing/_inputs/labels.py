"""The true answer for each recorded sample: from an array, or from the folder that holds a picture."""

import abc
import bisect
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tflite_testing._base.errors import RequestError
from tflite_testing._base.prose import counted
from tflite_testing._base.tensors import format_shape
from tflite_testing._inputs.array_files import ArrayReader, StoredArray
from tflite_testing._inputs.recorded import Recorded


class Labels(abc.ABC):
    class_names: Sequence[str] = ()  # By index, if the labels give them and so claim to be all.

    @abc.abstractmethod
    def get(self, sample: int) -> np.ndarray: ...

    @abc.abstractmethod
    def place(self, sample: int) -> str:
        """Where that label is stored, for an error."""


def find_labels(recorded: Recorded, key: str, name: str | None) -> Labels | None:
    files = recorded.files(key)
    if recorded.label_arrays:
        return _InArrays(recorded.label_arrays, files)
    folders = [path.parent for path, _ in files] if recorded.pictures(key) else []
    if len({folder.name for folder in folders}) > 1:
        return _ByFolder(folders)
    if name is None:
        return None
    if folders:
        raise RequestError(f"labels: every picture is in {folders[0]}. Put those of each class in a folder of its own.")
    others = f" Besides the inputs it has {', '.join(recorded.left_out)}." if recorded.left_out else ""
    raise RequestError(
        f"labels: input_data has no array named {name!r}.{others} Save the true answers under that name."
    )


class _InArrays(Labels):
    """`files` are those of the samples, each with how many it holds."""

    def __init__(self, arrays: list[StoredArray], files: list[tuple[Path, int]]) -> None:
        counts, beside = [count for _, count in files], {array.path: array for array in arrays}
        if any(path in beside for path, _ in files):
            for path in (path for path, _ in files if path not in beside):
                raise RequestError(f"labels: {path} has no array {arrays[0].name}. Give labels for every sample.")
            arrays = [beside[path] for path, _ in files]
        elif len(arrays) == 1:
            counts = [sum(counts)]
        elif len(arrays) != len(files):
            raise RequestError(
                f"labels: there are {counted(len(arrays), 'file')} of them, such as {arrays[0].path}, and "
                f"{counted(len(files), 'file')} of samples. Give one for each, or one for all."
            )
        for array, count in zip(arrays, counts, strict=True):
            array.require_plain()
            if count != 1 and array.shape[:1] != (count,):
                raise RequestError(
                    f"labels: {array.describe()} has shape {format_shape(array.shape)}, and is for "
                    f"{counted(count, 'sample')}. Give a row for each."
                )
        self._arrays, self._counts, self._reader = arrays, counts, ArrayReader()
        self._starts = [0, *itertools.accumulate(counts)]

    def get(self, sample: int) -> np.ndarray:
        array, row = self._locate(sample)
        return self._reader.read(array) if row is None else self._reader.read(array, range(row, row + 1))[0, ...]

    def place(self, sample: int) -> str:
        array, row = self._locate(sample)
        return array.describe() if row is None else f"row {row} of {array.describe()}"

    def _locate(self, sample: int) -> tuple[StoredArray, int | None]:
        position = bisect.bisect_right(self._starts, sample) - 1
        return self._arrays[position], None if self._counts[position] == 1 else sample - self._starts[position]


class _ByFolder(Labels):
    """A name that is a number is the class. Other names count in sorted order, as in Keras and torchvision."""

    def __init__(self, folders: list[Path]) -> None:
        names = sorted({folder.name for folder in folders})
        are_numbers = all(name.isascii() and name.isdecimal() for name in names)
        self._classes = {name: int(name) if are_numbers else index for index, name in enumerate(names)}
        self._folders, self.class_names = folders, () if are_numbers else names

    def get(self, sample: int) -> np.ndarray:
        return np.array(self._classes[self._folders[sample].name])

    def place(self, sample: int) -> str:
        return f"the folder {self._folders[sample]}"
