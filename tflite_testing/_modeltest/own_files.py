"""Which files a model test reads, and where it can save evidence without replacing a file of the user's."""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tflite_testing._inputs.replay import is_replay
from tflite_testing._modeltest.request import ModelTestRequest

CONVERSION_LOG = "conversion.log"


def sample_paths(request: ModelTestRequest) -> tuple[Path, ...]:
    """Returns the files and folders of real samples."""
    asked = request.reference
    return (*asked.run.input_data, *asked.inputs.calibration_data, *asked.models.expected_outputs)


def is_read(request: ModelTestRequest, path: Path) -> bool:
    """Says whether the path is one of the test's inputs, or lies in a folder that is."""
    inputs = _paths_in(dataclasses.replace(request, results=dataclasses.replace(request.results, report_dir=None)))
    return any(path.resolve().is_relative_to(given.resolve()) for given in inputs)


def is_earlier_sample(request: ModelTestRequest, path: Path) -> bool:
    """Says whether the file is a failing sample that an earlier test saved, and that this one does not read."""
    return is_replay(path) and not is_read(request, path)


def failing_sample_path(request: ModelTestRequest, name: str) -> Path:
    """Returns a path in the report folder, or in a temporary one if that would replace or join the user's files."""
    if folder := request.results.report_dir:
        path = folder / name
        if is_earlier_sample(request, path) or not (path.is_file() or is_read(request, path)):
            return path
    return Path(tempfile.mkdtemp(prefix="tflite_testing_replay_"), name)


def conversion_log_path(request: ModelTestRequest) -> Path:
    """Returns a path in the report folder, or in a temporary one if the user has a file of that name."""
    folder = request.results.report_dir
    if folder and not (folder / CONVERSION_LOG).is_file():  # An earlier test's has gone with its report.
        return folder / CONVERSION_LOG
    # A report that names CONVERSION_LOG says that the one beside it is ours.
    return Path(tempfile.mkdtemp(prefix="tflite_testing_log_"), "converter.log" if folder else CONVERSION_LOG)


def _paths_in(value: Any) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif isinstance(value, tuple) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        for item in value if isinstance(value, tuple) else vars(value).values():
            yield from _paths_in(item)
