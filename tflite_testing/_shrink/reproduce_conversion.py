"""Reproduces the bug that README.md describes. Needs only the packages that are named there.

Exit status: 1 if the bug reproduces, 0 if it does not, and 2 if the test cannot run on this machine.
"""

import atexit  # noqa: F401
import gc  # noqa: F401
import os  # noqa: F401
import subprocess  # noqa: F401
import sys
from pathlib import Path  # noqa: F401
from typing import Any

import numpy as np

from tflite_testing._shrink.reproduce import CANNOT_RUN, STARTED, Tensors, delegates, differ, load, main, samples

run_source: Any = None
convert: Any = None

SETTINGS: dict[str, Any] = {}


def on_litert(model: bytes, calls: list[Tensors]) -> list[dict[int, np.ndarray]]:
    """Makes the calls on one interpreter. The converter may have changed names and types, and moved channels last."""
    run, results = load(model, SETTINGS["delegate"]).get_signature_runner(), []
    for call in calls:
        inputs = {}
        for own, (name, is_moved) in SETTINGS["model_inputs"].items():
            value = np.moveaxis(call[own], 1, -1) if is_moved else call[own]
            inputs[name] = np.array(value, run.get_input_details()[name]["dtype"], order="C")
        by_name, outputs = run(**inputs), {}
        for index, (name, is_moved) in SETTINGS["model_outputs"].items():
            outputs[index] = np.moveaxis(by_name[name], -1, 1) if is_moved else by_name[name]
        results.append(outputs)
    return results


def bug_reproduces() -> bool:
    expected = run_source(samples())
    delegates(SETTINGS["delegate"])  # Fail early, so that a missing LiteRT or library is not mistaken for the bug.
    print(STARTED, flush=True)
    step = "convert"
    try:
        model, step = convert(), "run"
        if SETTINGS["failure"] == "convert":
            return False
        actual = on_litert(model, samples())
    except Exception as error:
        print(f"{type(error).__name__}: {error}"[:2000])
        if isinstance(error, ImportError) or step != SETTINGS["failure"]:
            print("That is not the bug that README.md describes.")
            sys.exit(CANNOT_RUN)
        return True
    return any(
        differ(f"Output {index} of call {call}", expected[call][index], actual[call][index], tolerance)
        for call in range(len(expected))
        for index, tolerance in SETTINGS["tolerances"].items()
    )


if __name__ == "__main__":
    sys.exit(main())
