"""Finds a runtime in a Bazel repository, or else in the user's cache, where it is installed on first use.

Each runtime is pinned by hash, comes from conda-forge and PyPI, and needs no root. Its folder has a conda prefix
`python`, which also holds the wheels. For arm64 it also has `qemu`, and `binutils` to build the instruction counter.

Bazel runs `install_for_bazel` on a bare Python, so this module and its imports may use only the standard library.
"""

import hashlib
import json
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import cache_folder
from tflite_testing._workers.installer import Installer, InstallError, install_once

DEFAULT_ARM_CPU = "cortex-a76"
REINSTALL = "If its runtime is damaged, delete {} to have it installed again."
_PLATFORM = "Linux x86_64"
_OWN_DEVICE = "Run this test on such a machine, or reach real hardware with tflite_device (--device_command)."
_HERE = Path(__file__).absolute().parent
_COUNTER_SOURCE, _COUNTER = _HERE / "instruction_counter.s", "instruction_counter.so"


def runtime_folder(name: str, markers: Sequence[Path] = ()) -> Path:
    """Returns the folder in which a runtime is, or will be, installed.

    `markers` are the files through which Bazel passes its runtimes to a test.
    """
    return _from_bazel(name, markers) or cache_folder() / _identity(name)


def is_supported() -> bool:
    """Says whether the runtimes exist for this platform."""
    return _this_platform() == _PLATFORM


def can_provide(name: str, markers: Sequence[Path] = ()) -> bool:
    """Says whether Bazel passed a runtime, or it may be installed. Bazel's tools lack a framework's lock file."""
    return _from_bazel(name, markers) is not None or (_HERE / f"{name}.json").exists()


def set_up_runtime(name: str, markers: Sequence[Path] = (), otherwise: str = _OWN_DEVICE) -> None:
    """Installs a runtime unless it is cached or Bazel provides it. Raises RequestError if it is unavailable.

    `otherwise` says what a user on another platform can do.
    """
    if not is_supported():
        raise RequestError(
            f"The {name} runtime exists only for {_PLATFORM}, and this is {_this_platform()}. {otherwise}"
        )
    try:
        if (folder := _from_bazel(name, markers)) is None:
            _install(name, runtime_folder(name))
        elif not folder.is_dir():
            raise RequestError(
                f"The {name} runtime is not visible to this test. It is installed on the machine that runs Bazel, "
                "where remote workers and the hermetic Linux sandbox cannot see it. If it was deleted, run "
                "`bazel clean --expunge`."
            )
    except OSError as error:
        raise RequestError(
            f"Cannot install the {name} runtime: {error}. Set XDG_CACHE_HOME to a writable folder with 3 GB free."
        ) from None


def install_for_bazel(name: str, folder: str, marker: str) -> None:
    """Installs a runtime into a Bazel repository, and then writes the marker file that tests depend on."""
    try:
        if is_supported():  # On other platforms only the test fails, and not the whole build.
            _install(name, Path(folder))
    except RequestError as error:
        sys.exit(str(error))
    Path(marker).write_text(f"{_identity(name)} on {_this_platform()}\n")


def runtime_python(name: str, markers: Sequence[Path] = (), otherwise: str = _OWN_DEVICE) -> Path:
    """Sets up a runtime for this machine's own CPU, as `set_up_runtime` does, and returns its Python."""
    set_up_runtime(name, markers, otherwise)
    return Path(python_command(runtime_folder(name, markers))[0])


def python_command(folder: Path, arm_cpu: str = DEFAULT_ARM_CPU) -> list[str]:
    """Returns the command that starts the Python of the runtime in `folder`, under QEMU if the runtime has it."""
    python = [str(folder / "python/bin/python3"), "-I"]
    if not (qemu := folder / "qemu").exists():
        return python
    sysroot = qemu / "aarch64-conda-linux-gnu/sysroot"
    # OPENBLAS_CORETYPE names a core of the host, which would make the emulated OpenBLAS fail.
    flags = ["-cpu", arm_cpu, "-L", str(sysroot), "-U", "OPENBLAS_CORETYPE"]
    flags += ["-plugin", f"file={str(folder / _COUNTER).replace(',', ',,')}"]  # A single comma would end the path.
    return [str(qemu / "bin/qemu-execve-aarch64"), *flags, *python]


def _from_bazel(name: str, markers: Sequence[Path]) -> Path | None:
    """Returns the runtime's folder, next to its marker's real path, or None if Bazel passed no marker for it."""
    return next((marker.resolve().parent / name for marker in markers if marker.stem == name), None)


def _identity(name: str) -> str:
    """Returns the runtime's name with a hash of its sources, so that it changes whenever a package does."""
    sources = [_HERE / f"{name}.json", *([_COUNTER_SOURCE] if name == "arm64" else [])]
    return f"{name}-{hashlib.sha256(b''.join(path.read_bytes() for path in sources)).hexdigest()[:12]}"


def _this_platform() -> str:
    return f"{platform.system()} {platform.machine()}"


def _install(name: str, folder: Path) -> None:
    lock = json.loads((_HERE / f"{name}.json").read_bytes())

    def fill(installer: Installer) -> None:
        prefixes = {folder / prefix: packages for prefix, packages in lock["prefixes"].items()}
        installer.conda((_HERE / "client.txt").read_text(), prefixes)
        target = [f"--target={folder}/python/lib/python{lock['python']}/site-packages", "--no-compile"]
        target += [f"--python-version={lock['python']}", "--only-binary=:all:", "--ignore-requires-python"]
        target += [f"--platform={tag}" for tag in lock["wheel_platforms"]]
        installer.pip("fetch wheels from PyPI", "\n".join(lock["wheels"]), *target)
        if "binutils" in lock["prefixes"]:
            tool, built = f"{folder}/binutils/bin/x86_64-conda-linux-gnu-", folder / _COUNTER
            installer.run("assemble the instruction counter", f"{tool}as", str(_COUNTER_SOURCE), "-o", f"{built}.o")
            installer.run("link the instruction counter", f"{tool}ld", "-shared", f"{built}.o", "-o", str(built))
        # This also writes the bytecode, without which an emulated Python starts four times as slowly.
        program = f"import json, select, signal, {lock['module']}"
        installer.run("start its Python", *python_command(folder), "-c", program)

    try:
        install_once(lock["title"], folder, fill)
    except InstallError as error:
        lines = [f"Could not {error.purpose}, for the {name} runtime:", *error.last_lines]
        raise RequestError("\n".join(lines)) from None
