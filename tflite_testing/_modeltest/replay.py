"""Saves a failing test's sample, and writes the command that replays it.

It also chooses the paths for that sample and for the converter's log, so that neither replaces a user's file.
"""

import contextlib
import dataclasses
import functools
import os
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tflite_testing._check.request import ModelTestRequest
from tflite_testing._compare.comparator import OutputComparator
from tflite_testing._compare.profile import profile_of
from tflite_testing._core.tensors import dtype_name
from tflite_testing._devices.table import DEVICES, find_devices
from tflite_testing._inputs.replay import is_replay, save_replay
from tflite_testing._inputs.schedule import FixedSchedule
from tflite_testing._run.session import Check

CONVERSION_LOG = "conversion.log"


def save_failing_sample(request: ModelTestRequest, check: Check, schedule: FixedSchedule) -> str:
    """Saves the inputs of a failing call sequence, and returns the shell command that reproduces the failure."""
    name = _file_name(check.device.name if len(find_devices(request.reference.device)) > 1 else "")
    path = failing_sample_path(request, name)
    save_replay(path, schedule)
    # Some bugs show only across samples, such as an output that never changes. The command then reruns all samples.
    by_itself = _fails_by_itself(check, schedule) and not request.reference.models.expected_outputs
    label = request.build.test_label
    if label is None:
        return request.replay_line(check.device.name, path.absolute() if by_itself else None)
    if not by_itself:
        return f"bazel run {shlex.quote(label)}"
    # Bazel empties a test's outputs before it runs the test again, and may have zipped them.
    repository, _, target = label.lstrip("@").partition("//")
    root = Path("bazel-testlogs", f"external/{repository}" if repository else "")
    outputs = root / target.replace(":", "/").lstrip("/") / "test.outputs"
    loose, zipped = (shlex.quote(str(outputs / file)) for file in (name, "outputs.zip"))
    return f"cp {loose} . 2>/dev/null || unzip -oq {zipped} {name}; bazel run {shlex.quote(label)} -- --replay={name}"


def _file_name(device: str) -> str:
    return f"failing_sample_{Path(device).stem}.npz" if device else "failing_sample.npz"


@contextlib.contextmanager
def removing_stale_samples(request: ModelTestRequest) -> Iterator[None]:
    """Removes the failing samples of earlier runs from the report folder, once the enclosed test has a verdict.

    A sample stays if this run reads it, or has written it anew.
    """
    folder, reference = request.results.report_dir, request.reference
    devices = ("", *DEVICES, *(device.name for device in find_devices(reference.device)))
    paths = [folder / name for name in map(_file_name, devices)] if folder else []
    earlier = {path: path.stat() for path in paths if is_earlier_sample(request, path)}
    yield
    for path, before in earlier.items():
        if path.is_file() and os.path.samestat(before, path.stat()):
            path.unlink()


def _fails_by_itself(check: Check, schedule: FixedSchedule) -> bool:
    """Returns whether the saved call sequence would fail the test without the other samples."""
    if schedule.sequence[-1] == check.audit_call:
        return True
    for slot, worst_sample in check.comparison.worst_samples.items():
        if worst_sample.call == schedule.sequence[-1]:
            profile = profile_of(
                dtype_name(worst_sample.expected), functools.partial(check.reference.series, *slot, schedule)
            )
            alone = OutputComparator(dataclasses.replace(check.comparison.criteria[slot], profile=profile))
            alone.add(worst_sample.call, worst_sample.expected, worst_sample.actual)
            if alone.conclude().verdict == "mismatch":
                return True
    return not check.comparison.worst_samples  # The model failed to run, or the user's compare function failed it.


def sample_paths(request: ModelTestRequest) -> tuple[Path, ...]:
    """Returns the files and folders of the user's test data, calibration data and expected outputs."""
    reference = request.reference
    return (*reference.run.input_data, *reference.inputs.calibration_data, *reference.models.expected_outputs)


def is_test_input(request: ModelTestRequest, path: Path) -> bool:
    """Returns whether the path is one of the test's inputs, or is inside a folder that is."""
    inputs = _paths_in(dataclasses.replace(request, results=dataclasses.replace(request.results, report_dir=None)))
    return any(path.resolve().is_relative_to(given.resolve()) for given in inputs)


def is_earlier_sample(request: ModelTestRequest, path: Path) -> bool:
    """Returns whether the file is a failing sample that an earlier run saved, and that this run does not read."""
    return is_replay(path) and not is_test_input(request, path)


def failing_sample_path(request: ModelTestRequest, name: str) -> Path:
    """Returns where to save a failing sample: in the report folder, or else in a new temporary folder.

    The report folder is not used if the sample would replace a user's file, or land among the test's inputs.
    """
    if folder := request.results.report_dir:
        path = folder / name
        if is_earlier_sample(request, path) or not (path.is_file() or is_test_input(request, path)):
            return path
    return Path(tempfile.mkdtemp(prefix="tflite_testing_replay_"), name)


def conversion_log_path(request: ModelTestRequest) -> Path:
    """Returns where to save the converter's log: in the report folder if its name is free, or in a temporary one."""
    folder = request.results.report_dir
    if folder and not (folder / CONVERSION_LOG).is_file():  # An earlier log was removed with its report.
        return folder / CONVERSION_LOG
    # Another name is used, since a report that mentions CONVERSION_LOG marks the file beside it as ours to remove.
    return Path(tempfile.mkdtemp(prefix="tflite_testing_log_"), "converter.log" if folder else CONVERSION_LOG)


def _paths_in(value: Any) -> Iterator[Path]:
    """Yields every path in nested dataclasses and tuples."""
    if isinstance(value, Path):
        yield value
    elif isinstance(value, tuple) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        for item in value if isinstance(value, tuple) else vars(value).values():
            yield from _paths_in(item)
