"""`tflite_testing.diff`, the Python form of the `diff` command.

Its keyword arguments are turned into the command's flags, so that both build a request in the same way.
"""

import contextlib
import functools
import json
import multiprocessing.forkserver
import multiprocessing.util
import numbers
import os
import shlex
import sys
import sysconfig
import tempfile
import threading
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from absl.flags import FlagValues

from tflite_testing._check.request import ModelTestRequest
from tflite_testing._cli import diff as command
from tflite_testing._cli import flags as flag_tools
from tflite_testing._cli import option_flags
from tflite_testing._cli.python_sources import refuse_example, source_in_memory
from tflite_testing._core.errors import RequestError, sys_exit_error
from tflite_testing._core.files import caller_path
from tflite_testing._devices.table import flag_for
from tflite_testing._modeltest.model_test import run_model_test
from tflite_testing._options.parsing import parse_choice
from tflite_testing._options.table import PRIVATE, Limits, SourceOptions
from tflite_testing._report import terminal
from tflite_testing._report.files import awaiting_verdict, write_reports
from tflite_testing._report.private_samples import SAMPLE_FLAGS
from tflite_testing._run.session import Session

_TFLITE_MODELS = ("tflite_model", "reference_tflite_model")
_SOURCES = ("model", "tensorflow_model")
_FUNCTIONS = ("compare", "metric")


@dataclass(frozen=True, repr=False)
class DiffResult:
    """The result of `diff`. It is truthy only if the test passed, and prints as the command's output."""

    passed: bool
    _text: str

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self._text


def diff(**keywords: Any) -> DiffResult:
    """Runs a TFLite model and its reference on the same samples, and checks that their outputs match.

    The keyword arguments are the flags of `tflite-testing diff`, with lists and dicts written as for
    `tflite_model_test`. Worker processes are kept for the next call. Some arguments also accept objects:

    - `model` (or `tensorflow_model`): a Keras model, a `torch.export.ExportedProgram`, an `onnx.ModelProto`, bytes, or
      a `torch.nn.Module` with `example_inputs`, which are a tensor, a tuple of arguments or a dict of keywords.
    - `tflite_model` and `reference_tflite_model`: bytes.
    - Samples, such as `input_data`: arrays, or dicts of arrays.
    - `compare` and `metric`: functions.

    Returns:
      A result with a `passed` attribute. Its `str` is what the command prints.

    Raises:
      ValueError: An argument is invalid. The message says how to fix it.
    """
    given = {name: value for name, value in keywords.items() if value is not None}
    report_dir = caller_path(_text(given["report_dir"])) if given.get("report_dir") else None
    with tempfile.TemporaryDirectory(prefix="tflite_testing_") as scratch:
        try:
            with awaiting_verdict(report_dir, None, () if given.get("report_samples") else _sample_paths(given)):
                is_verbose, loads_user_code = bool(given.get("verbose")), _loads_user_code(given)
                with _locked_session(is_verbose) as session, _unloading_user_code(loads_user_code, session):
                    request = _read_request(given, Path(scratch))
                    result = run_model_test(request, session)
                write_reports(result, report_dir, None, request)
        except SystemExit as exit:
            raise ValueError(str(sys_exit_error(exit))) from None
        except (RequestError, FileExistsError, FileNotFoundError, NotADirectoryError, PermissionError) as error:
            raise ValueError(str(error).replace(f"{scratch}/", "")) from None
    return DiffResult(result.passed, terminal.render(result).replace(f"{scratch}/", ""))


def _sample_paths(given: dict[str, Any]) -> list[Path]:
    values = [given.get(name) for name in SAMPLE_FLAGS]
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [caller_path(os.fsdecode(item)) for item in items if _is_path(item) and item]


def _loads_user_code(given: dict[str, Any]) -> bool:
    """Returns whether the arguments make the test import the user's Python code or load a delegate library."""
    has_library = _is_path(given.get("delegate")) and os.path.isfile(given["delegate"])
    names_function = any(isinstance(given.get(name), str) and ":" in given[name] for name in _FUNCTIONS)
    return has_library or names_function or not {"py_srcs", "custom_objects", "reference_function"}.isdisjoint(given)


def _read_request(given: dict[str, Any], scratch: Path) -> ModelTestRequest:
    """Builds the test request from the keyword arguments. In-memory samples and models are saved in `scratch`."""
    for name in (*_TFLITE_MODELS, *SAMPLE_FLAGS):
        if isinstance(given.get(name), list | tuple | str | bytes | dict) and not given[name]:
            raise RequestError(f"{name} is empty. To test without it, leave it out.")
    overrides: dict[str, Any] = {name: bytes(given.pop(name)) for name in _TFLITE_MODELS if _is_bytes(given.get(name))}
    in_memory = {name: given.pop(name) for name in _SOURCES if not _is_path(given.get(name, ""))}
    if len({bytes(model) if _is_bytes(model) else id(model) for model in in_memory.values()}) > 1:
        raise RequestError("model and tensorflow_model are different models. Keep one.")
    for name in (name for name in _FUNCTIONS if callable(given.get(name))):
        function = given.pop(name)
        overrides |= {name: getattr(function, "__name__", name), f"{name}_function": function}
    if not isinstance(given.get("labels", ""), str):
        raise RequestError('labels is the name of an array. Give input_data={"x": ..., "y": ...} and labels="y".')
    given |= {name: list(_sample_files(given[name], scratch / name)) for name in SAMPLE_FLAGS if name in given}
    example, flags = given.pop("example_inputs", None), _as_flags(given)
    if in_memory:
        options = option_flags.read(flags, SourceOptions)
        overrides["source"] = source_in_memory(*in_memory.popitem(), example, options, scratch)
    else:
        refuse_example(example)
    return command.read_request(flags, replay_line=_replay_line, shrink_line=_shrink_line, **overrides)


def _as_flags(given: dict[str, Any]) -> FlagValues:
    """Returns the flags of the `diff` command, set from the keyword arguments."""
    flags = flag_tools.new_flags()
    command.define_flags(flags)
    known = [name for name in flags if flags[name].help != PRIVATE]
    words = []
    for name, value in given.items():
        parse_choice(name, known, "There is no argument")
        texts = list(_flag_values(name, value))
        if len(texts) > 1 and name in ("delegate", *_TFLITE_MODELS):
            raise RequestError(f"{name} takes one value. Call diff once for each.")
        if len(texts) > 1 and name in option_flags.options_of(Limits) and not isinstance(value, Mapping):
            raise RequestError(f"{name} takes one value, or a dict by output name.")
        if len(texts) > 1 and not isinstance(flags[name].default, list):
            texts = [",".join(texts)]
        words += [f"--{name}={text}" for text in texts]
    flag_tools.parse(flags, words)
    return flags


def _flag_values(name: str, value: Any) -> Iterator[str]:
    """Yields the flag text for a keyword argument's value, once for each time that the flag must be given."""
    if isinstance(value, Mapping):
        for key, entry in value.items():
            listed = name == "input_values" and not _is_path(entry)
            yield f"{key}={json.dumps(list(map(_text, np.ravel(entry)))) if listed else _text(entry)}"
    elif isinstance(value, list | tuple) and name == "device_command":
        yield shlex.join(map(_text, value))
    elif isinstance(value, list | tuple | set) and name != "input_layer_shape":
        yield from map(_text, value)
    else:
        yield _text(value)


def _text(value: Any) -> str:
    """Formats a value as flag text. A range or a shape is joined with commas, and a list of shapes with colons."""
    if isinstance(value, list | tuple | np.ndarray):
        nested = any(isinstance(item, str | list | tuple | np.ndarray) for item in value)
        return (":" if nested else ",").join(map(_text, value))
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "as_numpy_dtype") or (isinstance(value, type) and issubclass(value, np.generic)):
        return getattr(value, "name", None) or np.dtype(value).name
    return f"{value.__module__}:{value.__qualname__}" if hasattr(value, "__qualname__") else str(value)


def _sample_files(value: Any, folder: Path) -> Iterator[Any]:
    """Yields a path for each item of a samples argument, first saving any array or dict of arrays in `folder`."""
    folder.mkdir()
    for index, item in enumerate(value if isinstance(value, list | tuple) else [value]):
        if _is_path(item):
            yield item
        elif isinstance(item, Mapping):
            with zipfile.ZipFile(path := folder / f"dict {index}.npz", "w") as archive:
                for name, array in item.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                        np.save(file, _as_array(array, folder.name))
            yield path
        else:
            np.save(path := folder / f"unnamed array {index}.npy", _as_array(item, folder.name))
            yield path


def _as_array(value: Any, keyword: str) -> np.ndarray:
    if not hasattr(value, "__array__") and not isinstance(value, list | tuple | numbers.Number | str | bytes):
        raise RequestError(
            f"{keyword} holds a {type(value).__name__}. Give an array with a row for each sample, or a dict of them."
        )
    array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    return np.array(array.tolist()) if array.dtype == object else array  # Strings, as TensorFlow gives them.


def _replay_line(device: str, sample: Path | None) -> str:
    where = f", {flag}={device!r}" if (flag := flag_for(device)) else ""
    return f"tflite_testing.diff(...{where}{f', replay={str(sample)!r}' if sample else ''})"


def _shrink_line(_: str | None) -> str:
    return "tflite-testing shrink --output_dir=reproducer, with the same arguments as flags"


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_bytes(value: Any) -> bool:
    return isinstance(value, bytes | bytearray | memoryview)


@contextlib.contextmanager
def _locked_session(verbose: bool) -> Iterator[Session]:
    """Yields the session that all calls share, and keeps other threads out of it meanwhile."""
    session, lock = _shared_session(verbose)
    with lock:
        yield session


@contextlib.contextmanager
def _unloading_user_code(loads_user_code: bool, session: Session) -> Iterator[None]:
    """Stops the workers and forgets the user's modules after the block, if `loads_user_code`.

    The user may edit that code before the next call, and what it registers or loads ends only with its worker.
    """
    modules, path = set(sys.modules), list(sys.path)
    try:
        yield
    finally:
        if loads_user_code:
            session.__exit__()
            sys.path[:] = path
            for name in set(sys.modules) - modules:
                file = vars(sys.modules[name]).get("__file__")
                is_installed = not file or file.startswith(sysconfig.get_path("stdlib")) or "-packages/" in file
                if not is_installed and not name.startswith("tflite_testing"):
                    del sys.modules[name]


@functools.cache
def _shared_session(verbose: bool) -> tuple[Session, threading.Lock]:
    """Returns the session that all calls share, and its lock.

    Its workers are never forked from the caller, which may have threads and any framework loaded.
    """
    session = Session(share_tensorflow=True, echo_logs=verbose)
    multiprocessing.util.Finalize(None, session.__exit__, exitpriority=0)  # Unlike atexit, this runs in a pool too.
    return session, threading.Lock()


def _reset_after_fork() -> None:
    """Drops the parent's workers and fork server in a forked child, such as a pool's process, which cannot use them.

    multiprocessing has no public API for this. `_fork_server` in `_workers/worker.py` says why the server is used.
    """
    _shared_session.cache_clear()
    vars(multiprocessing.forkserver)["_forkserver"].__init__()


os.register_at_fork(after_in_child=_reset_after_fork)
