"""Installs a runtime from its lock: install.py NAME FOLDER MARKER. Bazel runs it too, so it needs only Python.

The folder gets a conda prefix `python`, which holds the wheels, and for arm64 another, `qemu`.
"""

import hashlib
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

PYTHON_VERSION = "3.11"
DEFAULT_ARM_CPU = "cortex-a76"
_PLATFORM = "Linux x86_64"
_HERE = Path(__file__).absolute().parent


class InstallError(Exception):
    pass


def read_lock(name: str) -> dict[str, Any]:
    return json.loads((_HERE / f"{name}.json").read_bytes())


def identity(name: str) -> str:
    """Changes with anything that is installed."""
    return f"{name}-{hashlib.sha256((_HERE / f'{name}.json').read_bytes()).hexdigest()[:12]}"


def this_platform() -> str:
    return f"{platform.system()} {platform.machine()}"


def check_platform(name: str) -> None:
    if this_platform() != _PLATFORM:
        raise InstallError(
            f"The {name} runtime exists for {_PLATFORM}, and this is {this_platform()}. Run this test on such a "
            "machine, or reach real hardware with tflite_device (--device_command)."
        )


def python_command(folder: Path, arm_cpu: str = DEFAULT_ARM_CPU) -> list[str]:
    python = [str(folder / f"python/bin/python{PYTHON_VERSION}"), "-I"]
    if not (qemu := folder / "qemu").exists():
        return python
    sysroot = qemu / "aarch64-conda-linux-gnu/sysroot"
    # That variable names a core of the host, on which the guest's OpenBLAS would fail.
    flags = ["-cpu", arm_cpu, "-L", str(sysroot), "-U", "OPENBLAS_CORETYPE"]
    return [str(qemu / "bin/qemu-execve-aarch64"), *flags, *python]


def install(name: str, folder: Path, keep_open: tuple[int, ...] = ()) -> None:
    """Into a new folder, from which it cannot be moved. Every step inherits the descriptors in `keep_open`."""
    lock = read_lock(name)
    folder.mkdir()
    print(f"rules_tflite: installing {lock['title']} into {folder}, once.", file=sys.stderr, flush=True)

    def run(purpose: str, *command: str | Path, text: str = "") -> None:
        step = subprocess.run(command, input=text, capture_output=True, text=True, pass_fds=keep_open)
        if step.returncode:
            last_lines = "\n".join((step.stdout + step.stderr).splitlines()[-5:])
            raise InstallError(f"Could not {purpose}, for the {name} runtime:\n{last_lines}")

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        python = Path(scratch, "bin/python")
        pip = [str(python), "-I", "-m", "pip", "install", "--no-deps", "--require-hashes", "-r", "/dev/stdin"]
        run("create a virtual environment (on Debian, install python3-venv)", sys.executable, "-m", "venv", scratch)
        run("fetch the conda client from PyPI", *pip, text=(_HERE / "client.txt").read_text())
        run("fetch packages from conda-forge", python, "-I", __file__, "--conda", name, folder, f"{scratch}/packages")
        target = [f"--target={folder}/python/lib/python{PYTHON_VERSION}/site-packages", "--no-compile"]
        target += [f"--python-version={PYTHON_VERSION}", "--only-binary=:all:"]
        target += [f"--platform={tag}" for tag in lock["wheel_platforms"]]
        run("fetch wheels from PyPI", *pip, *target, text="\n".join(lock["wheels"]))
    # This also writes the bytecode, without which an emulated Python starts four times as slowly.
    run("start its Python", *python_command(folder), "-c", f"import json, select, signal, {lock['module']}")


def _link_conda_packages(name: str, folder: str, cache: str) -> None:
    import asyncio

    import rattler

    channel = rattler.Channel("conda-forge").base_url

    def record(path: str, sha256: str) -> Any:
        subdir, file = path.split("/")
        package, version, build = file.removesuffix(".conda").removesuffix(".tar.bz2").rsplit("-", 2)
        about = rattler.PackageRecord(
            package, version, rattler.BuildString(build), 0, subdir, sha256=bytes.fromhex(sha256)
        )
        return rattler.RepoDataRecord(about, file, channel + path, channel)

    async def link() -> None:
        for prefix, packages in read_lock(name)["prefixes"].items():
            records = [record(*package) for package in packages.items()]
            await rattler.install(records, Path(folder, prefix), Path(cache), show_progress=False)

    asyncio.run(link())
    os._exit(0)  # The client's native threads can abort an orderly shutdown.


if __name__ == "__main__":
    if sys.argv[1] == "--conda":
        _link_conda_packages(*sys.argv[2:])
    try:
        if this_platform() == _PLATFORM:  # Elsewhere the test says so, and the rest of the build goes on.
            install(sys.argv[1], Path(sys.argv[2]))
    except InstallError as error:
        sys.exit(str(error))
    Path(sys.argv[3]).write_text(f"{identity(sys.argv[1])} on {this_platform()}\n")
