"""Runs a model on the interpreter of LiteRT or tflite-runtime, with XNNPACK as the default delegate, as an app does."""

from __future__ import annotations

import contextlib
import functools
import importlib
import time
from typing import Any

import numpy as np

_PACKAGES = ("ai_edge_litert", "tflite_runtime")


def _package() -> Any:
    for name in _PACKAGES:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(f"{name}.interpreter")
            return importlib.import_module(name)
    raise ImportError("This Python has neither ai-edge-litert nor tflite-runtime. Install one of them for it.")


def runtime() -> str:
    """Returns the name and version of the runtime."""
    with contextlib.suppress(ImportError):
        importlib.import_module("ml_dtypes")  # Registers bfloat16 with NumPy.
    return f"{_package().__name__.replace('_', '-')} {_package().__version__}"


class Model:
    def __init__(self, content: bytes, settings: dict[str, Any]) -> None:
        self._entries, self._shapes = settings["entries"], None
        self._interpreter = _package().interpreter.Interpreter(model_content=content, num_threads=settings["threads"])

    def call(self, key: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        entry, interpreter = self._entries[key], self._interpreter
        if entry["subgraph"]:
            return interpreter.get_signature_runner(key)(**inputs)
        # Signature runners fail on empty outputs, so they are used only for subgraphs other than the first.
        shapes: Any = {entry["inputs"][name]: value.shape for name, value in inputs.items()}
        if shapes != self._shapes:
            self._shapes = None
            for details in interpreter.get_input_details():
                if tuple(details["shape"]) != shapes.get(details["index"], tuple(details["shape"])):
                    interpreter.resize_tensor_input(details["index"], shapes[details["index"]])
            interpreter.allocate_tensors()
            self._shapes = shapes
        for name, value in inputs.items():
            is_scalar_string = value.dtype == object and not value.ndim  # LiteRT would store the object's pointer.
            interpreter.set_tensor(entry["inputs"][name], np.array(value.item()) if is_scalar_string else value)
        self.invoke(0)
        outputs = {details["index"]: details for details in interpreter.get_output_details()}
        return {name: self._read(outputs[index]) for name, index in entry["outputs"].items()}

    def invoke(self, subgraph: int) -> None:
        self._interpreter.invoke()

    def bare_call(self, subgraph: int) -> Any:
        """Returns a native function that runs a subgraph on its current inputs, and copies no tensor."""
        invoke = self._interpreter._interpreter.Invoke  # noqa: SLF001 (the public method runs only the first subgraph)
        return functools.partial(invoke, subgraph) if subgraph else invoke

    def repeat(self, key: str, settings: dict[str, Any]) -> None:
        """Calls a signature many times on the inputs of its last call, and keeps each call's time in `measured`."""
        call = self.bare_call(self._entries[key]["subgraph"])
        seconds: list[float] = []
        for _ in range(settings["warm_up_calls"]):
            call()
        while len(seconds) < settings["max_calls"]:
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
            if len(seconds) >= settings["min_calls"] and sum(seconds) >= settings["seconds"]:
                break
        self.measured = {"seconds": seconds}

    def _read(self, details: dict[str, Any]) -> np.ndarray:
        if 0 in details["shape"]:
            return np.empty(details["shape"], details["dtype"])
        return np.asarray(self._interpreter.get_tensor(details["index"]))
