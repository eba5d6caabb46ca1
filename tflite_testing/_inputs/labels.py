"""The true answer for each recorded sample: from an array, or from the folder that holds a picture."""

import abc
import bisect
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tflite_testing._core.errors import RequestError
from tflite_testing._core.prose import counted, first_few
from tflite_testing._core.tensors import format_shape
from tflite_testing._inputs.array_files import ArrayReader, StoredArray
from tflite_testing._inputs.recorded import Recorded
from tflite_testing._inputs.sample_files import common_folder, natural_order


class Labels(abc.ABC):
    class_names: Sequence[str] = ()  # By index, if the labels give them and so claim to be all.
    note = ""  # How they were read, to be said if there was a choice.

    def readings(self) -> Sequence["Labels"]:
        """Returns each way to read these labels, the plainest first. The reference's answers decide between them."""
        return [self]

    @abc.abstractmethod
    def get(self, sample: int) -> np.ndarray: ...

    @abc.abstractmethod
    def place(self, sample: int) -> str:
        """Where that label is stored, for an error."""


def find_labels(recorded: Recorded, key: str, name: str | None) -> Labels | None:
    files = recorded.files(key)
    if recorded.label_arrays:
        return _InArrays(recorded.label_arrays, files)
    images = [path for path, _ in files] if recorded.pictures(key) else []
    if readings := [labels for folders in _class_folders(images, recorded.roots) for labels in _numberings(folders)]:
        return _Ambiguous(readings)
    if name is None:
        return None
    if images:
        raise RequestError(
            f"labels: every image is in {images[0].parent}. Put those of each class in a folder of its own."
        )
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
    """`folders` holds each image's class folder, or the image itself if it is in none."""

    def __init__(self, folders: list[Path], classes: dict[str, int], class_names: Sequence[str], note: str) -> None:
        self._folders, self._classes, self.class_names, self.note = folders, classes, class_names, note

    def get(self, sample: int) -> np.ndarray:
        if not (folder := self._folders[sample]).is_dir():
            raise RequestError(f"labels: {folder} is not in a class's folder. Move it into one, or remove it.")
        return np.array(self._classes[folder.name])

    def place(self, sample: int) -> str:
        return f"the folder {self._folders[sample]}"


class _Ambiguous(Labels):
    """Labels that may have several readings. Until one is chosen, they are the first."""

    def __init__(self, readings: list[_ByFolder]) -> None:
        self._readings, self.class_names = readings, readings[0].class_names

    def readings(self) -> Sequence[Labels]:
        return self._readings

    def get(self, sample: int) -> np.ndarray:
        return self._readings[0].get(sample)

    def place(self, sample: int) -> str:
        return self._readings[0].place(sample)


def _class_folders(images: list[Path], roots: Mapping[Path, Path]) -> list[list[Path]]:
    """Returns each image's class folder, which is the first folder under the root, for each possible root."""
    if len({path.parent for path in images}) < 2:
        return []
    common, given = common_folder(images), {roots.get(path) for path in images}
    choices = [[_first_below(common, path) for path in images]]
    if len(given) > 1:  # Each folder that was given may be a class, or hold classes.
        under_roots = [_first_below(roots.get(path, common), path) for path in images]
        choices.insert(int(any(folder in roots for folder in under_roots)), under_roots)
    if len(given) > 1 or None in given:  # Files that are named one by one, as by Bazel, may have several roots.
        choices.append([path.parent for path in images])
    by_names: dict[tuple[str, ...], list[Path]] = {}
    for folders in choices:
        by_names.setdefault(tuple(folder.name for folder in folders), folders)
    return [folders for names, folders in by_names.items() if len(set(names)) > 1]


def _first_below(top: Path, image: Path) -> Path:
    """Returns the entry of the folder `top` that leads to the image, which may be the image itself."""
    first = top / Path(os.path.relpath(image, top)).parts[0]
    return next((path for path in (image, *image.parents) if os.path.abspath(path) == os.path.abspath(first)), first)


def _numberings(folders: list[Path]) -> list[_ByFolder]:
    """Returns each distinct way to turn the folders' names into the indices of classes."""
    names = sorted({folder.name for folder in set(folders) if folder.is_dir()})
    numberings: list[tuple[dict[str, int], Sequence[str], str]] = []
    if all(name.isascii() and name.isdecimal() for name in names):
        note = f"Each class folder's number is taken as its index ({first_few(sorted(names, key=int), 5)})"
        numberings.append(({name: int(name) for name in names}, (), note))
    for order, how in (
        (names, "as text, as in Keras and torchvision"),
        (sorted(names, key=natural_order), "by number"),
    ):
        classes = {name: index for index, name in enumerate(order)}
        if all(classes != other for other, _, _ in numberings):
            numberings.append((classes, order, f"The class folders are sorted {how} ({first_few(order, 5)})"))
    return [_ByFolder(folders, *numbering) for numbering in numberings]
