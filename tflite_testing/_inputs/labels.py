"""Finds the ground-truth label of each recorded sample, in an array or in the name of its file's folder."""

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
    """The ground-truth labels of one signature's recorded samples."""

    class_names: Sequence[str] = ()  # In index order. Set only if the labels name every class.
    note = ""  # How the labels were interpreted. It is shown if there were several ways.

    def readings(self) -> Sequence["Labels"]:
        """Returns each possible interpretation of these labels, the most likely first.

        The caller chooses between them by looking at the reference's predictions.
        """
        return [self]

    @abc.abstractmethod
    def get(self, sample: int) -> np.ndarray:
        """Returns the label of the sample with this index."""

    @abc.abstractmethod
    def place(self, sample: int) -> str:
        """Describes where a sample's label is stored, for an error message."""


def find_labels(recorded: Recorded, key: str, name: str | None) -> Labels | None:
    """Returns the labels of a signature's recorded samples, from label arrays or from class folders.

    `name` is the `labels` option. If no labels are found, the result is None, or a RequestError if `name` was given.
    """
    files = recorded.files(key)
    if recorded.label_arrays:
        return _ArrayLabels(recorded.label_arrays, files)
    images = [path for path, _ in files] if recorded.has_file_samples(key) else []
    if readings := [labels for folders in _class_folders(images, recorded.roots) for labels in _numberings(folders)]:
        return _AmbiguousLabels(readings)
    if name is None:
        return None
    if images:
        kind = "image" if recorded.image_layouts(key) else "WAV file"
        raise RequestError(
            f"labels: every {kind} is in {images[0].parent}. Put the {kind}s of each class in a separate folder."
        )
    others = f" Besides the inputs it has {', '.join(recorded.left_out)}." if recorded.left_out else ""
    raise RequestError(f"labels: input_data has no array named {name!r}.{others} Save the labels under that name.")


class _ArrayLabels(Labels):
    """Labels stored in arrays. `files` lists each file of samples with the number of samples in it."""

    def __init__(self, arrays: list[StoredArray], files: list[tuple[Path, int]]) -> None:
        counts, by_file = [count for _, count in files], {array.path: array for array in arrays}
        if any(path in by_file for path, _ in files):
            if missing := [path for path, _ in files if path not in by_file]:
                raise RequestError(f"labels: {missing[0]} has no array {arrays[0].name}. Give labels for every sample.")
            arrays = [by_file[path] for path, _ in files]
        elif len(arrays) == 1:
            counts = [sum(counts)]
        elif len(arrays) != len(files):
            raise RequestError(
                f"labels: there are {counted(len(arrays), 'file')} of labels, such as {arrays[0].path}, and "
                f"{counted(len(files), 'file')} of samples. Give one for each file of samples, or one for all."
            )
        for array, count in zip(arrays, counts, strict=True):
            array.reject_objects()
            if count != 1 and array.shape[:1] != (count,):
                raise RequestError(
                    f"labels: {array.describe()} has shape {format_shape(array.shape)}, and is for "
                    f"{counted(count, 'sample')}. Give one row for each sample."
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
        """Returns the array with a sample's label, and the label's row, or None if the whole array is the label."""
        position = bisect.bisect_right(self._starts, sample) - 1
        return self._arrays[position], None if self._counts[position] == 1 else sample - self._starts[position]


class _FolderLabels(Labels):
    """Labels given by folder names. `folders` has each image's class folder, or the image itself if it has none."""

    def __init__(self, folders: list[Path], classes: dict[str, int], class_names: Sequence[str], note: str) -> None:
        self._folders, self._classes, self.class_names, self.note = folders, classes, class_names, note

    def get(self, sample: int) -> np.ndarray:
        if not (folder := self._folders[sample]).is_dir():
            raise RequestError(f"labels: {folder} is not in a class's folder. Move it into one, or remove it.")
        return np.array(self._classes[folder.name])

    def place(self, sample: int) -> str:
        return f"the folder {self._folders[sample]}"


class _AmbiguousLabels(Labels):
    """Folder labels with one or more possible interpretations. Until one is chosen, the first applies."""

    def __init__(self, readings: list[_FolderLabels]) -> None:
        self._readings, self.class_names = readings, readings[0].class_names

    def readings(self) -> Sequence[Labels]:
        return self._readings

    def get(self, sample: int) -> np.ndarray:
        return self._readings[0].get(sample)

    def place(self, sample: int) -> str:
        return self._readings[0].place(sample)


def _class_folders(images: list[Path], roots: Mapping[Path, Path]) -> list[list[Path]]:
    """Returns the possible ways to assign each image to a class folder, the most likely first.

    A class folder is the first folder below the dataset's root, but the user's paths may leave that root open.
    `roots` maps each file to the folder that the user gave for it.
    """
    if len({path.parent for path in images}) < 2:
        return []
    common, given_roots = common_folder(images), {roots.get(path) for path in images}
    choices = [[_first_below(common, path) for path in images]]
    if len(given_roots) > 1:  # Each folder that the user gave may be a class, or may contain classes.
        under_roots = [_first_below(roots.get(path, common), path) for path in images]
        has_loose_image = any(folder in roots for folder in under_roots)  # An image lies directly in a root.
        choices.insert(1 if has_loose_image else 0, under_roots)
    # Files that are listed one by one, as Bazel does, may come from several roots.
    if len(given_roots) > 1 or None in given_roots:
        choices.append([path.parent for path in images])
    by_names: dict[tuple[str, ...], list[Path]] = {}
    for folders in choices:
        by_names.setdefault(tuple(folder.name for folder in folders), folders)
    return [folders for names, folders in by_names.items() if len(set(names)) > 1]


def _first_below(top: Path, image: Path) -> Path:
    """Returns the direct child of the folder `top` that contains the image, or that is the image itself."""
    first = top / Path(os.path.relpath(image, top)).parts[0]
    return next((path for path in (image, *image.parents) if os.path.abspath(path) == os.path.abspath(first)), first)


def _numberings(folders: list[Path]) -> list[_FolderLabels]:
    """Returns each distinct way to turn the names of the class folders into class indices."""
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
    return [_FolderLabels(folders, *numbering) for numbering in numberings]
