"""Imports users' own Python files: `py_srcs`, and files of op tests."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from tflite_testing._core.errors import RequestError, nearest

imported: set[str] = set()  # The modules of the user's that this process has been asked for.


def import_py_srcs(py_srcs: Iterable[Path]) -> dict[Path, ModuleType]:
    """Runs each file once, so that the layers and ops which it registers become known."""
    paths = [Path(os.path.abspath(path)) for path in py_srcs if path.suffix == ".py"]
    for path in paths:
        if not path.is_file():
            raise RequestError(f"py_srcs: {path} does not exist.")
        _make_importable(path)
    modules = {}
    for path in paths:
        try:
            modules[path] = module_of(path) or import_file(path)
        except Exception as error:
            raise RequestError(f"py_srcs: importing {path.name} raised {type(error).__name__}: {error}") from None
    return modules


def find_attribute(reference: str, py_srcs: Iterable[Path], flag: str) -> Any:
    """What `module:attribute` names. The module is one of `py_srcs`, or is installed."""
    module_name, _, attribute = (part.strip() for part in reference.partition(":"))
    if not module_name or not attribute:
        raise RequestError(f"{flag}: write {reference!r} as module:attribute.")
    parts = tuple(module_name.removesuffix(".py").replace("/", ".").split("."))
    imported.add(module_name)
    modules = import_py_srcs(py_srcs)
    own = [modules[path] for path in modules if path.with_suffix("").parts[-len(parts) :] == parts]
    try:
        module = own[0] if own else importlib.import_module(".".join(parts))
    except (ImportError, TypeError) as error:
        raise RequestError(f"{flag}: cannot import {module_name} ({error}). Add its file to py_srcs.") from None
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise RequestError(f"{flag}: {module_name} has no {attribute}. {nearest(attribute, dir(module))}") from None


def module_of(path: Path) -> ModuleType | None:
    """The module that a file has become, also if another file imported it."""
    modules = (module for module in list(sys.modules.values()) if isinstance(module, ModuleType))
    return next((module for module in modules if vars(module).get("__file__") == str(path)), None)


def import_file(path: Path) -> ModuleType:
    """Raises what the file raises. Its module has its own name, unless that would hide another, such as `math`."""
    name = ".".join(path.relative_to(_make_importable(path)).with_suffix("").parts).removesuffix(".__init__")
    other = "." not in name and (name in sys.modules or importlib.util.find_spec(name))
    if other and getattr(other, "origin", None) != str(path):
        name = f"user_file_{name}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None:
        raise RequestError("it is not a Python file. Check the path.")
    imported.add(name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Compiled here, so that no __pycache__ appears among the user's sources.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _make_importable(path: Path) -> Path:
    """Lets a file import its package, its neighbours and the workspace. Gives the folder above its package."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path += [
        folder for folder in dict.fromkeys(map(str, (root, path.parent, Path.cwd()))) if folder not in sys.path
    ]
    return root
