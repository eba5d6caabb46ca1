"""Finds or installs ai-edge-quantizer and tf-keras, whose requirements conflict with our LiteRT and TensorFlow.

The first requires an older LiteRT and the second TensorFlow's GPU build, though both work with the pinned versions. So
they live in a separate folder that joins `sys.path` only when needed, where they neither slow nor change an import of
TensorFlow. Bazel's default environment includes that folder. The installed command downloads it at first use.
"""

import hashlib
import importlib
import importlib.util
import shlex
import sys
import sysconfig
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import cache_folder
from tflite_testing._workers.installer import Installer, InstallError, install_once

QUANTIZER, KERAS_2 = "ai_edge_quantizer", "tf_keras"
_IN_ENVIRONMENT = "tflite_testing_add_ons"
_LOCK = Path(__file__).with_name("add_ons.txt")  # Absent under Bazel, where an action must not download.
_failed_installs: dict[Path, str] = {}  # The reason by folder. A retry would only wait for pip again.


class NotInEnvironment(RequestError):
    """A Bazel environment lacks the add-on, and downloads are not allowed there."""


def find_add_on(module: str) -> Path | None:
    """Returns the folder with the add-on `module`, installing it if needed, or None if it is already importable.

    Call this in a worker's parent first, so that the user sees any download.
    """
    if importlib.util.find_spec(module):
        return None
    if spec := importlib.util.find_spec(_IN_ENVIRONMENT):
        return Path(next(iter(spec.submodule_search_locations or ())))
    if not _LOCK.exists():
        raise NotInEnvironment(f"This environment lacks {module.replace('_', '-')}. Add it to its requirements.")
    digest = hashlib.sha256(_LOCK.read_bytes()).hexdigest()[:12]
    folder = cache_folder() / f"add-ons-{digest}-{sysconfig.get_config_var('SOABI')}"
    if folder not in _failed_installs:
        _install(folder)
    if folder in _failed_installs:
        command = shlex.join([sys.executable, "-m", "pip", "install", "--no-deps", "-r", str(_LOCK)])
        raise RequestError(
            f"Could not install ai-edge-quantizer and tf-keras: {_failed_installs[folder]}.\n"
            f"To install them yourself, run: {command}"
        )
    return folder


def import_add_on(module: str) -> Any:
    """Imports the add-on `module`, installing it first if needed."""
    if folder := find_add_on(module):
        sys.path.append(str(folder))
    return importlib.import_module(module)


def _install(folder: Path) -> None:
    def fill(installer: Installer) -> None:
        installer.pip("fetch wheels from PyPI", _LOCK.read_text(), f"--target={folder}")

    try:
        install_once("ai-edge-quantizer and tf-keras", folder, fill)
    except OSError as error:
        _failed_installs[folder] = f"{error}. Set XDG_CACHE_HOME to a writable folder"
    except InstallError as error:
        *earlier, last = error.last_lines
        print(*earlier, sep="\n", file=sys.stderr, flush=True)
        _failed_installs[folder] = f"{last.rstrip('.')}. Check that pip can reach PyPI"
