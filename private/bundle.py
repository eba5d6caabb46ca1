"""Copies a tool's sources into one folder, with their bytecode: bundle.py FOLDER [SOURCE NAME]...

Runfiles are read-only, so without this every test would compile the library again.
"""

import importlib.util
import py_compile
import shutil
import sys
from pathlib import Path

_NEEDED = {"absl": "absl-py", "ai_edge_litert": "ai-edge-litert", "numpy": "numpy"}


def _check_environment() -> None:
    missing = [package for module, package in _NEEDED.items() if importlib.util.find_spec(module) is None]
    if sys.version_info < (3, 10):  # noqa: UP036
        missing.append("Python 3.10 or newer")
    if missing:
        sys.exit(f"error: To run the tools, the environment of {sys.executable} needs {' and '.join(missing)}.")


def main(folder: str, *pairs: str) -> None:
    _check_environment()
    for source, name in zip(pairs[::2], pairs[1::2], strict=True):
        copy = Path(folder, name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
        if copy.suffix == ".py":
            # No time stamp and no absolute path reaches the bytecode. A syntax error shows at import.
            mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
            py_compile.compile(str(copy), dfile=name, invalidation_mode=mode)


if __name__ == "__main__":
    main(*sys.argv[1:])
