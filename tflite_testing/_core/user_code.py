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

imported: set[str] = set()  # The names of the user's modules that this process was asked to import.


def import_py_srcs(py_srcs: Iterable[Path]) -> dict[Path, ModuleType]:
    """Imports each Python file once, so that its layers and ops get registered, and returns the modules by path."""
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
    """Returns the object that a `module:attribute` string names. The module is in `py_srcs`, or is installed."""
    module_name, _, attribute = (part.strip() for part in reference.partition(":"))
    if not module_name or not attribute:
        raise RequestError(f"{flag}: write {reference!r} as module:attribute.")
    parts = tuple(module_name.removesuffix(".py").replace("/", ".").split("."))
    imported.add(module_name)
    modules = import_py_srcs(py_srcs)
    matching = [modules[path] for path in modules if path.with_suffix("").parts[-len(parts) :] == parts]
    try:
        module = matching[0] if matching else importlib.import_module(".".join(parts))
    except (ImportError, TypeError) as error:
        raise RequestError(f"{flag}: cannot import {module_name} ({error}). Add its file to py_srcs.") from None
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise RequestError(f"{flag}: {module_name} has no {attribute}. {nearest(attribute, dir(module))}") from None


def module_of(path: Path) -> ModuleType | None:
    """Returns the module that was imported from `path`, by us or by another file, or None."""
    modules = (module for module in list(sys.modules.values()) if isinstance(module, ModuleType))
    return next((module for module in modules if vars(module).get("__file__") == str(path)), None)


def import_file(path: Path) -> ModuleType:
    """Imports a Python file by its path, and lets its exceptions propagate.

    The module is named after the file, with a prefix if that name would shadow another module, such as `math`.
    """
    name = ".".join(path.relative_to(_make_importable(path)).with_suffix("").parts).removesuffix(".__init__")
    existing = "." not in name and (name in sys.modules or importlib.util.find_spec(name))
    if existing and getattr(existing, "origin", None) != str(path):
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
    """Adds the file's package root, its folder and the working directory to `sys.path`, and returns the root."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    for folder in map(str, (root, path.parent, Path.cwd())):
        if folder not in sys.path:
            sys.path.append(folder)
    return root
