"""Runs a model on TFLite Micro's interpreter, which addresses the first subgraph's inputs and outputs by position."""

from typing import Any

import numpy as np
import tflite_micro


def runtime() -> str:
    """Returns the name and version of the runtime."""
    return f"tflite-micro {tflite_micro.__version__}"


class Model:
    def __init__(self, content: bytes, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._interpreter = tflite_micro.runtime.Interpreter.from_bytes(content, arena_size=settings["arena_bytes"])
        self._interpreter.print_allocations()

    def call(self, key: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        entry, positions = self._settings["entries"][key], self._settings["positions"]
        for name, index in entry["inputs"].items():
            self._interpreter.set_input(inputs[name], positions["inputs"].index(index))
        self._interpreter.invoke()
        return {
            name: np.asarray(self._interpreter.get_output(positions["outputs"].index(index)))
            for name, index in entry["outputs"].items()
        }
