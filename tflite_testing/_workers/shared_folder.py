"""A temporary folder that a process shares with its workers."""

import multiprocessing.util
import shutil
import tempfile
import uuid
from pathlib import Path

_folder: Path | None = None


def shared_folder() -> Path:
    """Returns the folder's path. Its first user creates it, and the parent process removes it at exit."""
    global _folder
    if _folder is None:
        _folder = Path(tempfile.gettempdir(), f"tflite_testing_shared_{uuid.uuid4().hex}").absolute()
        # Unlike atexit, this also runs in a pool's process. The low priority lets the workers end first.
        multiprocessing.util.Finalize(None, shutil.rmtree, (_folder, True), exitpriority=-1)
    return _folder


def use_shared_folder(folder: Path) -> None:
    """Makes a worker use its parent's folder."""
    global _folder
    _folder = folder
