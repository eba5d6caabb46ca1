"""Classifies the files that a user gives as samples into arrays, images, WAV files and other files."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import check_model_file, files_below
from tflite_testing._core.prose import first_few
from tflite_testing._inputs.array_files import SUFFIXES, holds_arrays
from tflite_testing._inputs.audio import is_wav
from tflite_testing._inputs.image_files import is_image


@dataclass
class SampleFiles:
    """The user's files by kind. `roots` maps each file that was found in a folder to the folder that the user gave."""

    arrays: list[Path] = field(default_factory=list)
    images: list[Path] = field(default_factory=list)
    clips: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    roots: dict[Path, Path] = field(default_factory=dict)

    @property
    def count(self) -> int:
        """The number of files that may hold samples."""
        return len(self.arrays) + len(self.images) + len(self.clips)

    def add_by_kind(self, path: Path) -> None:
        """Adds a file that holds no arrays."""
        (self.clips if is_wav(path) else self.images if is_image(path) else self.others).append(path)


def find_files(paths: Iterable[Path], flag: str) -> SampleFiles:
    """Classifies the given files, and all files below the given folders. In a folder, 2.npz comes before 10.npz.

    Bazel lists each file of a folder separately, so listed files are classified by the same rules as a folder's.
    `flag` names the option in errors.
    """
    paths, found = list(paths), SampleFiles()
    named = [path for path in paths if not path.is_dir()]
    common = common_folder(named) if len(named) > 1 else None
    for path in paths:
        if path.is_dir():
            _add_folder(found, path, flag)
        elif common and path.exists() and _is_hidden_among_named(path, common):
            found.others.append(path)
        elif path.suffix.lower() in SUFFIXES or not path.exists() or holds_arrays(path):
            found.arrays.append(path)
        else:
            found.add_by_kind(path)
    if found.others and not found.count:
        check_model_file(found.others[0], f"{flag} file")
        raise RequestError(
            f"{flag}: {found.others[0]} is not a valid .npy or .npz file, nor an image or a WAV file. "
            "Save samples with numpy.savez."
        )
    return found


def _add_folder(found: SampleFiles, folder: Path, flag: str) -> None:
    files, count_before = sorted(files_below(folder), key=natural_order), found.count
    for path in files:
        found.roots[path] = folder
        if _is_hidden(path.relative_to(folder)):
            found.others.append(path)
        elif not path.suffix and not path.exists():
            raise RequestError(f"{flag}: the symlink {path} is broken, so samples may be missing. Fix or remove it.")
        elif path.suffix.lower() in SUFFIXES:
            found.arrays.append(path)
        else:
            found.add_by_kind(path)
    if count_before == found.count:
        others = f" It has only {first_few([path.name for path in files], 3)}." if files else ""
        raise RequestError(
            f"{flag}: the folder {folder} holds no .npy or .npz file, and no image or WAV file.{others} "
            "Save samples with numpy.savez."
        )


def _is_hidden(relative: Path) -> bool:
    return any(part.startswith(".") for part in relative.parts)


def _is_hidden_among_named(path: Path, common: Path) -> bool:
    """Checks whether a file that the user listed counts as hidden, looking only below the folder `common`.

    Users keep arrays in hidden folders such as ~/.keras, so an array counts as hidden only by its own name.
    """
    if path.suffix.lower() in SUFFIXES:
        return path.name.startswith(".")
    return _is_hidden(Path(os.path.abspath(path)).relative_to(common))


def common_folder(files: Iterable[Path]) -> Path:
    """Returns the innermost folder that holds all the files, as an absolute path."""
    return Path(os.path.commonpath({os.path.abspath(path.parent) for path in files}))


def natural_order(path: Path | str) -> list[str | int]:
    """Returns a sort key that compares runs of digits as numbers, so that 2 comes before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]
