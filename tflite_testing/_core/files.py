"""Resolves and checks the paths that users give, and writes files atomically."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tflite_testing._core.errors import RequestError

_LFS_POINTER = b"version https://git-lfs"


def caller_path(text: str) -> Path:
    """Resolves a path from the command line against the folder in which the user ran the command.

    `bazel run` starts a tool in its runfiles, not in that folder. Symlinks are not resolved, since following one out of
    a sandbox would reach files that were never declared.
    """
    path = Path(text)
    in_test = "TEST_SRCDIR" in os.environ  # A test under `bazel run` still has paths relative to its runfiles.
    caller_folder = os.environ.get("BUILD_WORKING_DIRECTORY")
    if caller_folder is None or (in_test and path.exists()):
        return path
    return caller_folder / path


def cache_folder() -> Path:
    """Returns the folder in which the installed command caches its downloads."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "rules_tflite"


def files_below(folder: Path, hidden: bool = True, _ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields every file under `folder` in sorted order, following symlinks unless they form a cycle.

    If `hidden` is false, files and folders whose names start with a dot are skipped.
    """
    if (real := folder.resolve()) not in _ancestors:
        for path in sorted(path for path in folder.iterdir() if hidden or not path.name.startswith(".")):
            yield from files_below(path, hidden, (*_ancestors, real)) if path.is_dir() else [path]


def check_model_file(path: Path, role: str) -> None:
    """Raises RequestError if the file is unreadable, empty or a Git LFS pointer.

    `role` names the file in the message, as in "TFLite model".
    """
    try:
        with path.open("rb") as file:
            head = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise RequestError(f"Cannot read the {role} {path}: {error.strerror}. Check the path.") from None
    if not head:
        raise RequestError(f"The {role} {path} is empty. Write or fetch it again.")
    if head == _LFS_POINTER:
        raise RequestError(f"The {role} {path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file for writing, and renames it to `path` if the block ends without an error."""
    if path.exists() and not path.is_file():  # A pipe or /dev/null is written to, never replaced.
        with path.open("wb") as file:
            yield file
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:200]}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        partial.unlink(missing_ok=True)


def not_saved(what: str, error: OSError) -> str:
    """Returns a sentence that says that `what` could not be saved, with the path and the reason from `error`."""
    return f"{what} could not be saved as {error.filename}: {error.strerror}."


def write_bytes(path: Path, content: bytes) -> None:
    """Writes a file atomically, creating its folder if needed."""
    with atomic_write(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 file atomically. Characters that cannot be encoded are escaped."""
    write_bytes(path, text.encode(errors="backslashreplace"))
