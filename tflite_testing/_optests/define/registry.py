"""The registry of the op test sets in this process, and the loading of the files that define them.

The registry is global, because upstream's authoring interface has no way to pass it along.
"""

import contextvars
import functools
import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tflite_testing._core.converter_log import scrub
from tflite_testing._core.errors import RequestError
from tflite_testing._core.user_code import import_file, module_of
from tflite_testing._optests.archive.cases import KnownFailure

MakeTests = Callable[[Any], Any]

_PACKAGE = Path(__file__).absolute().parents[2]
# TensorFlow's errors quote the Python stack at which an op was created.
_STACKS = re.compile(r"Detected at node .*?^Node: |\nOriginal stack trace for .*", re.DOTALL | re.MULTILINE)
_FIXES = (
    (
        r"not available with Keras 3|tf_keras|legacy_tf_layers",
        "tf.compat.v1.nn.rnn_cell and tf.compat.v1.layers need Keras 2: install the package tf-keras.",
    ),
    (
        r"(tensorflow\.lite|tflite|litert)\.testing|No module named 'tflite'",
        "Import zip_test_utils and generate_examples_lib from tflite_testing.",
    ),
)


@dataclass(frozen=True)
class TestSet:
    """A registered set. `family` is the name of the file that defines it, without `.py`."""

    name: str
    make_tests: MakeTests
    is_declared: bool = False  # True if declared with `op_test`, False if written in upstream's style.
    family: str = ""
    known_failures: tuple[KnownFailure, ...] = ()


_sets: dict[str, TestSet] = {}  # By function name.
_listeners: list[dict[str, TestSet]] = []  # For each file that is being imported, the sets that it has registered.
# The generator's call of a set's function that is in progress, if any. It collects the set's cases.
current_call: contextvars.ContextVar[Any] = contextvars.ContextVar("current_call", default=None)


def register(function_name: str, function: MakeTests, is_declared: bool = False) -> None:
    """Registers `function` as a set. `function_name` has the form `make_<set>_tests`."""
    test_set = TestSet(function_name.removeprefix("make_").removesuffix("_tests"), function, is_declared)
    for listener in _listeners:
        if function_name in listener:
            raise RequestError(f"{function_name} is registered twice. Give each set its own name.")
        listener[function_name] = test_set
    _sets[function_name] = test_set


def registered(function_name: str) -> TestSet | None:
    """Returns the set that is already registered under this function name, or None."""
    return _sets.get(function_name)


def find(function_name: str) -> TestSet | None:
    """Returns the set with this function name, loading the shipped sets if it is not registered. None if unknown."""
    if function_name not in _sets:
        earlier = dict(_sets)
        load(shipped_files())
        _sets.update(earlier)  # A user's set wins over a shipped set of the same name.
    return registered(function_name)


def known_names() -> list[str]:
    return sorted(test_set.name for test_set in _sets.values())


def shipped_files() -> tuple[Path, ...]:
    """Returns the files that define the shipped sets. They are inside the package in a wheel, or else in testing/."""
    folder = _PACKAGE / "_op_sets"
    if not folder.is_dir():
        folder = _PACKAGE.parent / "testing" / "op_tests"
    return tuple(sorted(path for path in folder.glob("*.py") if not path.name.startswith("_")))


def load(files: Sequence[Path]) -> dict[str, TestSet]:
    """Imports the files, and returns the sets that they register, by name."""
    sets: dict[str, TestSet] = {}
    for file in files:
        for test_set in _load_file(file.absolute()):
            if sets.setdefault(test_set.name, test_set) is not test_set:
                raise RequestError(
                    f"The set {test_set.name} is in both {sets[test_set.name].family}.py and {file.name}. Rename one."
                )
    return sets


@functools.cache
def _load_file(file: Path) -> tuple[TestSet, ...]:
    if module_of(file):
        return ()  # Another file has already imported this one, and so owns its sets.
    found: dict[str, TestSet] = {}
    _listeners.append(found)
    try:
        module = import_file(file)
    except RequestError as error:
        raise RequestError(f"{file}: {error}") from None
    except Exception as error:
        raise RequestError(f"Cannot load {file}:\n{explain(error)}") from None
    finally:
        _listeners.pop()
    known_failures = tuple(getattr(module, "KNOWN_FAILURES", ()))
    sets = []
    for function_name, test_set in found.items():
        match = re.fullmatch(r"make_([\w.+-]+)_tests", function_name)
        if not match:
            raise RequestError(
                f"{file} registers {function_name!r}. Name it make_<set>_tests, using letters, digits and _.+- only."
            )
        own_failures = tuple(failure for failure in known_failures if failure.names_set(match[1]))
        sets.append(replace(test_set, family=file.stem, known_failures=own_failures))
        _sets[function_name] = sets[-1]
    for failure in known_failures:
        if not any(failure in test_set.known_failures for test_set in sets):
            raise RequestError(f"{failure} names no set of {file}. Correct or remove it.")
    return tuple(sets)


def explain(error: BaseException) -> str:
    """Formats an exception from a user's file: where in the file it was raised, its message, and any known fix."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [
        frame for frame in frames if not re.search(r"/(site-packages|tflite_testing)/(?!_op_sets)|^<", frame.filename)
    ]
    places = [f"{Path(frame.filename).name}:{frame.lineno}: {frame.line}" for frame in user_frames[-2:]]
    message = scrub(_STACKS.sub("", "".join(traceback.format_exception_only(error)))).strip()
    fixes = [fix for pattern, fix in _FIXES if re.search(pattern, message)]
    return "\n".join([*places, message, *fixes])
