"""Paths that users give, and files that are written whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tflite_testing._core.errors import RequestError

_LFS_POINTER = b"version https://git-lfs"


def caller_path(text: str) -> Path:
    """The path that the user means: `bazel run` starts a tool in its runfiles, away from the caller's folder.

    Links are left alone, since following one out of a sandbox would reach files that were never declared.
    """
    path = Path(text)
    in_test = "TEST_SRCDIR" in os.environ  # A test under `bazel run` still names its runfiles.
    caller = os.environ.get("BUILD_WORKING_DIRECTORY")
    if caller is None or (in_test and path.exists()):
        return path
    return caller / path


def cache_folder() -> Path:
    """For what the installed command fetches."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "rules_tflite"


def files_below(folder: Path, hidden: bool = True, _above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Through links too, but for one that leads back up."""
    if (real := folder.resolve()) not in _above:
        for path in sorted(path for path in folder.iterdir() if hidden or not path.name.startswith(".")):
            yield from files_below(path, hidden, (*_above, real)) if path.is_dir() else [path]


def check_model_file(path: Path, role: str) -> None:
    """Refuses the files that are no model in any format. `role` says what the file was given as."""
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
    """A file that takes the name `path` only once the block has ended without an error."""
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
    return f"{what} could not be saved as {error.filename}: {error.strerror}."


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))
