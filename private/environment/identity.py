"""Identifies the running Python and its packages. It runs in users' interpreters, so it uses only the standard library.

identity.py describe     prints the identity, and the files and folders to watch for changes
identity.py check LOCK   fails unless the installed packages are those that LOCK pins
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import NoReturn

FORMAT_VERSION = 1
# What differs between two installs of one wheel: scripts contain a path, and installers add metadata.
_NOT_FROM_THE_WHEEL = re.compile(r"^\.\./|\.pyc,|\.dist-info/")
_PIN = re.compile(r"([\w.-]+)\s*(?:\[.*\])?\s*===?\s*([\w.+!-]+)\s*(;.*?)?\s*(?:--hash.*)?")


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _satisfies(version: str, pin: str) -> bool:
    """Returns whether `version` matches the requirement `==pin`.

    2.22 equals 2.22.0, 1.0-RC1 equals 1.0rc1, and a pin without a +local part accepts any.
    """

    def parts(text: str) -> list[object]:
        release, rest = re.fullmatch(r"v?([\d.!]*)(.*)", text.lower()).groups()  # type: ignore[union-attr]
        return [re.sub(r"(\.0+)*\.?$", "", release), *re.findall(r"\d+|[a-z]+", rest)]

    return parts(version if "+" in pin else version.partition("+")[0]) == parts(pin)


def _installed() -> dict[str, metadata.Distribution]:
    """Returns the installed distributions by name. Of two with the same name, it keeps the one that imports find."""
    folders = [*sys.path, *(os.path.join(folder, "tflite_testing_add_ons") for folder in sys.path)]
    found = [distribution for distribution in metadata.distributions(path=folders) if distribution.metadata["Name"]]
    return {_canonical(distribution.metadata["Name"]): distribution for distribution in reversed(found)}


def _build_digest(distribution: metadata.Distribution) -> str:
    """Returns a hash that tells two builds of one version apart, such as a patched and a released TensorFlow."""
    records = (distribution.read_text("RECORD") or "").splitlines()
    files = sorted(record for record in records if not _NOT_FROM_THE_WHEEL.search(record))
    return hashlib.sha256("\n".join(files).encode()).hexdigest()[:16]


def describe() -> None:
    identity = {
        "version": FORMAT_VERSION,
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "os": platform.system(),
        "architecture": platform.machine(),
        "packages": {name: f"{found.version} {_build_digest(found)}" for name, found in _installed().items()},
    }
    folders = [Path(folder) for folder in sys.path if os.path.isdir(folder)]
    records = [record for folder in folders for record in sorted(folder.glob("*.dist-info/RECORD"))]
    places = [str(place) for place in (sys.executable, *folders, *records)]
    sys.stdout.buffer.write(json.dumps({"identity": identity, "places": places}, ensure_ascii=False).encode())


def _pins(lock: str) -> dict[str, dict[str, bool]]:
    """Returns each package's pinned versions, each with whether an environment marker makes the pin conditional."""
    pins: dict[str, dict[str, bool]] = {}
    for requirement in lock.splitlines():
        if requirement.startswith("-") and not requirement.startswith(("-e", "--editable", "-r", "--requirement")):
            continue  # An option such as --index-url, which only says where packages come from.
        pin = _PIN.fullmatch(requirement)
        if pin is None:
            _refuse(f"'{requirement}' names no exact version, so it cannot identify an environment. Pin it with ==")
        pins.setdefault(_canonical(pin[1]), {})[pin[2]] = bool(pin[3])
    if not pins:
        _refuse("it pins no package. Write it with `pip freeze`")
    return pins


def check(lock: Path) -> None:
    installed = _installed()
    differences = []
    for name, versions in _pins(lock.read_text(encoding="utf-8")).items():
        version = installed[name].version if name in installed else None
        meant_for_other_machines = version is None and all(versions.values())
        if not any(version and _satisfies(version, pin) for pin in versions) and not meant_for_other_machines:
            differences.append(f"{name} is {version or 'missing'}, not {' or '.join(versions)}")
    if differences:
        _refuse(f"{'; '.join(differences)}. Install those versions, or correct the requirements")


def _refuse(problem: str) -> NoReturn:
    print(f"error: {sys.executable} does not match its environment's requirements: {problem}.", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    if sys.argv[1] == "describe":
        describe()
    else:
        check(Path(sys.argv[2]))
