"""The baseline file: a checked-in record of quality and accuracy, by model, test and output."""

import contextlib
import fcntl
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import write_text

VERSION = 3
_UNNAMED = ""  # Versions 1 and 2 do not say which model they are for.

Figures = dict[str, dict[str, float]]  # By signature/output, then by the figure's name.
Tests = dict[str, Figures]


class Baseline:
    """The entries of one model. `how_to_update` finishes the sentence "To record it, ...".

    If the file has no entry under the model's name, and only one model, that is taken for an earlier name of the same
    model: always if the file does not name it, and else only with `may_be_renamed`.
    """

    def __init__(self, path: Path, model: str, may_be_renamed: bool, how_to_update: str) -> None:
        self.path, self.model, self.how_to_update = path, model, how_to_update
        self._may_be_renamed = may_be_renamed
        self.models: dict[str, Tests] = {}
        self._plain_tests: set[str] = set()  # Of the first model.
        self._read()

    @property
    def recorded_name(self) -> str | None:
        """The name of the entry that the model is compared with."""
        if self.model in self.models:
            return self.model
        if _UNNAMED in self.models:
            return _UNNAMED
        return next(iter(self.models)) if len(self.models) == 1 and self._may_be_renamed else None

    def figures(self, test: str) -> Figures:
        name = self.recorded_name
        return {} if name is None else self.models[name].get(test, {})

    def is_of_version_1(self, test: str) -> bool:
        """Tells whether a test was recorded as in version 1: on other synthetic samples, with the offset as signal."""
        return test in self._plain_tests and self.recorded_name == next(iter(self.models), None)

    def update(self, tests: Tests) -> Tests:
        """Records the tests, keeps every other entry, and returns what the tests were compared with before."""
        path = self.path.resolve()
        with _locked(path.parent):
            self._read()  # Another process may have written since.
            before = {test: self.figures(test) for test in tests}
            if self.recorded_name == _UNNAMED and _has_same_figures(before, tests):
                self.models = {name or self.model: entry for name, entry in self.models.items()}
            if self.model == next(iter(self.models), None):
                self._plain_tests -= set(tests)
            merged = self.models.get(self.model, {}) | tests
            self.models[self.model] = {test: merged[test] for test in sorted(merged) if merged[test]}
            write_text(path, json.dumps(self._stored(), indent=2) + "\n")
        return before

    def _stored(self) -> dict[str, Any]:
        (first, tests), *others = [entry for entry in self.models.items() if entry[1]] or [(self.model, {})]
        optional = {"plain_tests": sorted(self._plain_tests), "other_models": dict(sorted(others))}
        return {"version": VERSION, "model": first, "tests": tests} | {key: one for key, one in optional.items() if one}

    def _read(self) -> None:
        text = self.path.read_bytes().strip() if self.path.exists() else b""
        try:
            stored: Any = _checked(json.loads(text), dict) if text else {"version": VERSION, "tests": {}}
            if _checked(stored["version"], int) > VERSION:
                raise RequestError(
                    f"The baseline {self.path} is from a later release of rules_tflite. Upgrade to read it."
                )
            if stored["version"] < 1:
                raise ValueError(f"there is no version {stored['version']}")
            first = {_checked(stored.get("model", _UNNAMED), str): stored["tests"]}
            entries = first | _checked(stored.get("other_models", {}), dict)
            self.models = {name: tests for name, entry in entries.items() if (tests := _read_tests(entry))}
            plain = list(stored["tests"]) if stored["version"] == 1 else stored.get("plain_tests", [])
            self._plain_tests = {_checked(test, str) for test in _checked(plain, list)}
        except (ValueError, KeyError, OverflowError, RecursionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise RequestError(
                f"{self.path} is not a baseline: {problem}. Repair it, or empty it and {self.how_to_update}."
            ) from None


def _read_tests(tests: Any) -> Tests:
    return {
        test: {
            output: {name: float(_checked(value, int, float)) for name, value in _checked(figures, dict).items()}
            for output, figures in _checked(outputs, dict).items()
        }
        for test, outputs in _checked(tests, dict).items()
    }


def _checked(value: Any, *types: type) -> Any:
    if type(value) not in types or (isinstance(value, float) and not math.isfinite(value)):
        wanted = {dict: "an object", list: "a list", str: "a string", int: "a version", float: "a finite number"}
        raise ValueError(f"{json.dumps(value)[:40]} stands where {wanted[types[-1]]} belongs")
    return value


def _has_same_figures(old: Tests, new: Tests) -> bool:
    """Tells whether the new entries could be the same model's: they give a new value for each of the old figures."""
    old_names, new_names = (
        {(test, output, name) for test, figures in tests.items() for output in figures for name in figures[output]}
        for tests in (old, new)
    )
    return bool(old_names) and old_names <= new_names


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder, since the file itself is replaced, and a lock file would be left in the source tree."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
