"""The files that a failing test leaves, none of which replaces a user's, and the command that replays its sample."""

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


def save_failing_sample(request: ModelTestRequest, check: Check, schedule: FixedSchedule) -> str:
    """Gives the line that replays it."""
    name = _file_name(check.device.name if len(find_devices(request.reference.device)) > 1 else "")
    path = failing_sample_path(request, name)
    save_replay(path, schedule)
    # Some faults show only across samples, such as an output that never moves. The seed then brings them all back.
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
    return f"failing_sample{'_' * bool(device)}{Path(device).stem}.npz"


@contextlib.contextmanager
def dropping_earlier_evidence(request: ModelTestRequest) -> Iterator[None]:
    """Once there is a verdict, the failing samples of an earlier one go, unless this run has read them."""
    folder, asked = request.results.report_dir, request.reference
    devices = ("", *DEVICES, *(device.name for device in find_devices(asked.device)))
    paths = [folder / name for name in map(_file_name, devices)] if folder else []
    earlier = {path: path.stat() for path in paths if is_earlier_sample(request, path)}
    yield
    for path, before in earlier.items():
        if path.is_file() and os.path.samestat(before, path.stat()):
            path.unlink()


def _fails_by_itself(check: Check, schedule: FixedSchedule) -> bool:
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
    return not check.comparison.worst_samples  # A failure to run, or the user's own verdict.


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
