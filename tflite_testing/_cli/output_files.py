"""Keeps `convert` and `tune` from overwriting the user's own files."""

import os
from collections.abc import Iterator
from pathlib import Path

from absl.flags import FlagValues

from tflite_testing._cli import flags as flag_tools
from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import caller_path, write_text
from tflite_testing._frameworks.tflite.framework import FloatTflite
from tflite_testing._tflite.flatbuffer import Flatbuffer

_MODEL_SUFFIXES = (".tflite", ".lite", ".fb", ".litertlm")
_TFLITE_IDENTIFIER = b"TFL3"
_LOG_HEADING = "The log of tflite-testing convert\n"


def check_model_output(flags: FlagValues, path: Path) -> None:
    """Raises RequestError if writing a model to `path` would overwrite an input, or a file that is not a model."""
    if _is_file_with_content("output_file", path):
        _check_not_an_input(flags, "output_file", path)
        with path.open("rb") as file:
            is_model = file.read(8)[4:] == _TFLITE_IDENTIFIER or path.suffix.lower() in _MODEL_SUFFIXES
        if not is_model:
            raise RequestError(f"--output_file is {path}, which exists and is not a TFLite model. Name another file.")


def check_log_output(flags: FlagValues, path: Path) -> None:
    """Raises RequestError if writing a log to `path` would overwrite the model, an input, or any file but a log."""
    if (model := flag_tools.path(flags, "output_file")) and model.resolve() == path.resolve():
        raise RequestError(f"--log_file and --output_file are both {path}. Give the log a file of its own.")
    if _is_file_with_content("log_file", path):
        _check_not_an_input(flags, "log_file", path)
        with path.open("rb") as file:
            is_log = file.read(len(_LOG_HEADING)) == _LOG_HEADING.encode() or path.suffix.lower() == ".log"
        if not is_log:
            raise RequestError(f"--log_file is {path}, which exists and is not a log. Name another file.")


def write_log(path: Path, log: str) -> None:
    """Writes the converter's log, under a heading by which a later run recognizes that it may overwrite the file."""
    write_text(path, _LOG_HEADING + log)


def _is_file_with_content(flag: str, path: Path) -> bool:
    if path.is_dir():
        raise RequestError(f"--{flag} is {path}, which is a folder. Name a file.")
    return path.is_file() and path.stat().st_size > 0


def _check_not_an_input(flags: FlagValues, flag: str, output: Path) -> None:
    for word in flag_tools.as_given(flags, without=("output_file", "log_file", "report_dir")):
        name, _, value = word.partition("=")
        if any(read.samefile(output) for given in _existing_paths(value) for read in _with_weight_files(given)):
            raise RequestError(f"--{flag} is {output}, which this command reads as {name}. Name another file.")


def _with_weight_files(path: Path) -> list[Path]:
    """Returns `path` and, if it is a TFLite model, the external files that hold its weights."""
    is_model = path.is_file() and FloatTflite().recognizes(path)
    return [path, *(path.parent / name for name in Flatbuffer.read(path).weight_files)] if is_model else [path]


def _existing_paths(value: str) -> Iterator[Path]:
    """Yields each existing path that a flag's value could name: as one path, a list, or a list of name=path."""
    for text in (value, *value.split(",")):
        for name in filter(None, (text.strip(), text.partition("=")[2].strip())):
            if os.path.exists(path := caller_path(name)):
                yield path
