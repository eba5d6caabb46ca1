"""Saves a failing sample as an .npz file, and loads it as a schedule that repeats the failure.

The failing call's inputs are stored under their own names, so the file also works as input_data. The array named
REPLAY_PREFIX holds JSON with the format's `version` and all the `calls` made on that interpreter. The inputs of the
n-th earlier call are stored under REPLAY_PREFIX/n/.
"""

import dataclasses
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from tflite_testing._core.calls import Call
from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import atomic_write
from tflite_testing._core.tensors import Signature, Tensors, dtype_name
from tflite_testing._inputs.array_files import ArrayReader, fit_dtype, list_arrays
from tflite_testing._inputs.recorded import REPLAY_PREFIX
from tflite_testing._inputs.schedule import FixedSchedule, resolve_feedback
from tflite_testing._options.table import RunOptions

_VERSION = 1


def save_replay(path: Path, schedule: FixedSchedule) -> None:
    """Writes the calls and inputs of a schedule, whose last call is the failing one, to an .npz file."""
    calls = schedule.sequence
    description = {"version": _VERSION, "calls": [dataclasses.asdict(call) for call in calls]}
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:

        def put(name: str, array: np.ndarray) -> None:
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)

        put(REPLAY_PREFIX, np.array(json.dumps(description)))
        for position, call in enumerate(calls):
            for name, array in schedule.inputs(call).items():
                portable = {"string": "S", "bfloat16": "float32"}.get(dtype_name(array))
                put(_member(name, position, len(calls)), array.astype(portable) if portable else array)


def is_replay(path: Path) -> bool:
    """Checks whether a file is a failing sample that `save_replay` wrote."""
    if not path.is_file():
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{REPLAY_PREFIX}.npy" in archive.namelist()
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False


def load_replay(path: Path, signatures: Mapping[str, Signature], run: RunOptions) -> FixedSchedule:
    """Reads a saved failing sample, and returns the schedule that makes its calls again."""
    stored = {array.name: array for array in list_arrays(path, "replay")}
    reader = ArrayReader()
    inputs: dict[Call, Tensors] = {}
    try:
        description = json.loads(str(reader.read(stored[REPLAY_PREFIX])))
        if description["version"] > _VERSION:
            raise RequestError(f"{path} was written by a newer release of rules_tflite. Upgrade to replay it.")
        calls = [Call(**call) for call in description["calls"]]
        for position, call in enumerate(calls):
            inputs[call] = {
                name: fit_dtype(reader.read(stored[_member(name, position, len(calls))]), spec.dtype, name)
                for name, spec in signatures[call.signature].inputs.items()
            }
    except (KeyError, TypeError, ValueError):
        raise RequestError(
            f"{path} is not a failing sample saved by a test of this model. To run other data, use input_data."
        ) from None
    return FixedSchedule(inputs, resolve_feedback(run.feedback, signatures))


def _member(name: str, position: int, count: int) -> str:
    """Returns the name under which an input of call number `position`, out of `count` calls, is stored."""
    return name if position == count - 1 else f"{REPLAY_PREFIX}/{position}/{name}"
