"""In TFLite Micro's own Python: its interpreter, which knows tensors only by their place in the first subgraph."""

from typing import Any

import numpy as np
import tflite_micro


def runtime() -> str:
    return f"tflite-micro {tflite_micro.__version__}"


class Model:
    def __init__(self, content: bytes, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._interpreter = tflite_micro.runtime.Interpreter.from_bytes(content, arena_size=settings["arena_bytes"])
        self._interpreter.print_allocations()

    def call(self, key: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        entry, places = self._settings["entries"][key], self._settings["places"]
        for name, index in entry["inputs"].items():
            self._interpreter.set_input(inputs[name], places["inputs"].index(index))
        self._interpreter.invoke()
        return {
            name: np.asarray(self._interpreter.get_output(places["outputs"].index(index)))
            for name, index in entry["outputs"].items()
        }
