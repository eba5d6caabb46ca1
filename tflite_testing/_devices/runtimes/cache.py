"""Finds a runtime: where Bazel has put it, or else in the user's cache, into which it is installed at first use."""

import fcntl
import shutil
from pathlib import Path

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import cache_folder
from tflite_testing._devices.runtimes.install import InstallError, check_platform, identity, install
from tflite_testing._options.table import TargetOptions

REINSTALL = "If its runtime is damaged, delete {} to have it installed again."
_STAMP = ".complete"


def runtime_folder(name: str, options: TargetOptions) -> Path:
    return _from_bazel(name, options) or cache_folder() / identity(name)


def set_up_runtime(name: str, options: TargetOptions) -> None:
    try:
        check_platform(name)
        if (folder := _from_bazel(name, options)) is None:
            _install_once(name, runtime_folder(name, options))
        elif not folder.is_dir():
            raise RequestError(
                f"The {name} runtime is out of this test's reach. It lies on the machine that runs Bazel, which remote "
                "workers and the hermetic Linux sandbox cannot see. If it was deleted, run `bazel clean --expunge`."
            )
    except InstallError as error:
        raise RequestError(str(error)) from None
    except OSError as error:
        raise RequestError(
            f"Cannot install the {name} runtime: {error}. Set XDG_CACHE_HOME to a writable folder with 1 GB free."
        ) from None


def _from_bazel(name: str, options: TargetOptions) -> Path | None:
    """A test's input is one marker file, and the runtime lies beside its real path."""
    return next((marker.resolve().parent / name for marker in options.device_runtimes if marker.stem == name), None)


def _install_once(name: str, folder: Path) -> None:
    """A conda prefix cannot be moved into place, so a stamp written last says that it is whole."""
    if (folder / _STAMP).exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / _STAMP).exists():
            shutil.rmtree(folder, ignore_errors=True)
            install(name, folder, (lock.fileno(),))  # So nobody starts afresh while an orphaned step still writes.
            (folder / _STAMP).touch()
