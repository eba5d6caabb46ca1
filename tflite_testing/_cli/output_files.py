"""Keeps the files that `convert` and `tune` write from replacing the user's own."""

import os
from collections.abc import Iterator
from pathlib import Path

from absl.flags import FlagValues

from tflite_testing._cli import flags as flag_tools
from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import caller_path, files_below

_MODEL_SUFFIXES = (".tflite", ".lite", ".fb")
_TFLITE_IDENTIFIER = b"TFL3"


def check_model_output(flags: FlagValues, path: Path) -> None:
    """Refuses an --output_file that is an input of the command, or any existing file but a TFLite model."""
    if _is_file_with_content("output_file", path):
        # A model is never read out of a folder of samples or a SavedModel, so an earlier one may lie there.
        _refuse_inputs(flags, "output_file", path, search_folders=False)
        with path.open("rb") as file:
            is_model = file.read(8)[4:] == _TFLITE_IDENTIFIER or path.suffix.lower() in _MODEL_SUFFIXES
        if not is_model:
            raise RequestError(f"--output_file is {path}, which exists and is no TFLite model. Name another file.")


def check_log_output(flags: FlagValues, path: Path) -> None:
    """Refuses a --log_file that is an input of the command, or its --output_file."""
    if (model := flag_tools.path(flags, "output_file")) and model.resolve() == path.resolve():
        raise RequestError(f"--log_file and --output_file are both {path}. Give the log a file of its own.")
    if _is_file_with_content("log_file", path):
        _refuse_inputs(flags, "log_file", path, search_folders=path.suffix != ".log")


def _is_file_with_content(flag: str, path: Path) -> bool:
    if path.is_dir():
        raise RequestError(f"--{flag} is {path}, which is a folder. Name a file.")
    return path.is_file() and path.stat().st_size > 0


def _refuse_inputs(flags: FlagValues, flag: str, output: Path, search_folders: bool) -> None:
    for word in flag_tools.as_given(flags, without=("output_file", "log_file", "report_dir")):
        name, _, value = word.partition("=")
        for given in _existing_paths(value):
            files = files_below(given) if search_folders and given.is_dir() else [given]
            if any(file.exists() and file.samefile(output) for file in files):
                raise RequestError(f"--{flag} is {output}, which this command reads as {name}. Name another file.")


def _existing_paths(value: str) -> Iterator[Path]:
    """Yields what a flag's value may name: as a whole, as a list, or as a list of name=path."""
    for text in (value, *value.split(",")):
        for name in filter(None, (text.strip(), text.partition("=")[2].strip())):
            if os.path.exists(path := caller_path(name)):
                yield path
