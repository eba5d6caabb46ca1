"""Installs locked environments: wheels from PyPI and packages from conda-forge, each verified by its hash.

This module imports only the standard library, because Bazel runs it on a bare Python, and because it runs itself as a
script to drive the conda client.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

_STAMP = ".complete"
_LINES_KEPT = 5


class InstallError(Exception):
    """An installation step failed. `purpose` completes "Could not ...", and `last_lines` is the end of its output."""

    def __init__(self, purpose: str, last_lines: list[str]) -> None:
        super().__init__(purpose, last_lines)
        self.purpose, self.last_lines = purpose, last_lines


class Installer:
    """Runs the steps of one installation, with pip and the conda client in a scratch virtual environment."""

    def __init__(self, scratch: Path, lock: int) -> None:
        self._scratch, self._lock = scratch, lock
        self._python = [str(scratch / "bin/python"), "-I"]
        venv = [sys.executable, "-m", "venv", str(scratch)]
        self.run("create a virtual environment (on Debian, install python3-venv)", *venv)

    def run(self, purpose: str, *command: str, text: str = "") -> None:
        """Runs a command with `text` as its standard input. Raises InstallError with `purpose` if the command fails."""
        # The step inherits the lock, so that no new installation starts while an orphaned step is still writing.
        step = subprocess.run(command, input=text, capture_output=True, errors="replace", pass_fds=[self._lock])
        if step.returncode:
            lines = (step.stdout + step.stderr).strip().splitlines()[-_LINES_KEPT:]
            raise InstallError(purpose, lines or [f"It ended with status {step.returncode}"])

    def pip(self, purpose: str, requirements: str, *flags: str) -> None:
        """Installs exactly the wheels that `requirements` lists with their hashes."""
        pip = [*self._python, "-m", "pip", "install", "--no-deps", "--require-hashes", "-r", "/dev/stdin"]
        # A notice about a newer pip would be printed last, and hide the reason for a failure.
        self.run(purpose, *pip, "--disable-pip-version-check", *flags, text=requirements)

    def conda(self, client_requirements: str, prefixes: Mapping[Path, Mapping[str, str]]) -> None:
        """Installs packages from conda-forge into each prefix. The packages are given as {"subdir/file": sha256}."""
        self.pip("fetch the conda client from PyPI", client_requirements)
        listed = json.dumps({str(prefix): packages for prefix, packages in prefixes.items()})
        self.run("fetch packages from conda-forge", *self._python, __file__, f"{self._scratch}/packages", text=listed)


def install_once(title: str, folder: Path, fill: Callable[[Installer], None]) -> None:
    """Calls `fill` to install into `folder`, unless that is already done. Waits if another process is installing.

    A conda prefix cannot be moved into place, so a stamp file, written last, marks the folder as complete.
    """
    if (folder / _STAMP).exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / _STAMP).exists():
            return
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        print(f"rules_tflite: installing {title} into {folder}, once.", file=sys.stderr, flush=True)
        try:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                fill(Installer(Path(scratch), lock.fileno()))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        (folder / _STAMP).touch()


def _link_conda_packages(prefixes: dict[str, dict[str, str]], cache: Path) -> None:
    import asyncio

    import rattler

    channel = rattler.Channel("conda-forge").base_url

    def record(path: str, sha256: str) -> Any:
        subdir, file = path.split("/")
        package, version, build = file.removesuffix(".conda").removesuffix(".tar.bz2").rsplit("-", 2)
        metadata = rattler.PackageRecord(
            package, version, rattler.BuildString(build), 0, subdir, sha256=bytes.fromhex(sha256)
        )
        return rattler.RepoDataRecord(metadata, file, channel + path, channel)

    async def link() -> None:
        for prefix, packages in prefixes.items():
            records = [record(*package) for package in packages.items()]
            await rattler.install(records, Path(prefix), cache, show_progress=False)

    asyncio.run(link())
    os._exit(0)  # The client's native threads can abort an orderly shutdown.


if __name__ == "__main__":
    _link_conda_packages(json.load(sys.stdin), Path(sys.argv[1]))
