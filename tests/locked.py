"""Packages that only some tests need, and that are installed when one first does."""

import hashlib
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).absolute().parents[1] / "scripts"


def installed(name, *pip_options):
    """The folder that holds the packages of scripts/NAME.txt."""
    lock = SCRIPTS / f"{name}.txt"
    folder = Path(sys.prefix, f"{name}-{hashlib.sha256(lock.read_bytes()).hexdigest()[:12]}")
    if not folder.exists():  # pip moves them there last.
        pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--no-compile", "--require-hashes"]
        subprocess.run([*pip, *pip_options, f"--target={folder}", "-r", lock], check=True)
    return folder
