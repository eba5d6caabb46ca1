"""Runs a model with LiteRT's CompiledModel on the GPU. Ops that the accelerator does not support run on the CPU."""

import copy
import ctypes
import functools
import math
import time
from pathlib import Path
from typing import Any

import ai_edge_litert
import numpy as np
from ai_edge_litert import compiled_model

_FOLDER = Path(ai_edge_litert.__file__).parent
_MAX_COPIES = 8
_READ_TIMEOUT_SECONDS = 110  # LiteRT abandons a read after 120 seconds, even while shaders are still compiling.


def runtime() -> str:
    """Returns the name and version of the runtime."""
    ctypes.CDLL(str(_FOLDER / "libLiteRtWebGpuAccelerator.so"))  # Load it once, not in each child process.
    return f"ai-edge-litert {ai_edge_litert.__version__}"


@functools.cache
def _environment() -> Any:
    return compiled_model.Environment.create(runtime_path=str(_FOLDER))


class Model:
    """A model on the GPU.

    Resizing compiles the model again, so one compiled copy is kept for each set of input shapes. A stateful model has
    a single copy, since several would split its state.
    """

    def __init__(self, content: bytes, settings: dict[str, Any]) -> None:
        self._content, self._settings = content, settings
        self._unused: _Compiled | None = _Compiled(content, settings)
        self._copies: dict[Any, _Compiled] = {}

    def call(self, key: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        shapes = None if self._settings["keeps_state"] else (key, *(value.shape for value in inputs.values()))
        if shapes in self._copies:
            return self._copies[shapes].call(key, inputs)
        if len(self._copies) == _MAX_COPIES:
            self._copies.popitem()
        # A read that timed out leaves its buffer locked, so retry on a new copy, which reuses the compiled shaders.
        while True:
            self._copies[shapes], self._unused = self._unused or _Compiled(self._content, self._settings), None
            start = time.monotonic()
            try:
                return self._copies[shapes].call(key, inputs)
            except RuntimeError:
                if time.monotonic() - start < _READ_TIMEOUT_SECONDS:
                    raise


class _Compiled:
    """One compiled copy of a model, with its input and output buffers."""

    def __init__(self, content: bytes, settings: dict[str, Any]) -> None:
        accelerators = compiled_model.HardwareAccelerator
        options = compiled_model.Options(accelerators.GPU | accelerators.CPU)
        options.gpu_options.enforce_f32 = settings["in_float32"]
        options.cpu_options.num_threads = settings["threads"] or 1
        self._model = compiled_model.CompiledModel.from_buffer(content, environment=_environment(), options=options)
        self._settings, self._shapes = settings, copy.deepcopy(settings["shapes"])
        self._buffers: dict[str, tuple[list[Any], list[Any]]] = {}

    def call(self, key: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        model, has_signatures = self._model, self._settings["has_signatures"]
        number = model.get_signature_index(key) if has_signatures else 0
        names = model.get_signature_by_index(number) if has_signatures else self._settings["entries"][key]
        values, shapes = [inputs[name] for name in names["inputs"]], self._shapes[key]
        for position, (name, value) in enumerate(zip(names["inputs"], values, strict=True)):
            if list(value.shape) != shapes[name]:
                model.resize_input_tensor(position, value.shape, number, strict=False)
                shapes[name] = list(value.shape)
                self._buffers.pop(key, None)
        if key not in self._buffers:
            self._buffers[key] = model.create_input_buffers(number), model.create_output_buffers(number)
        input_buffers, output_buffers = self._buffers[key]
        for buffer, value in zip(input_buffers, values, strict=True):
            buffer.write(value)
        model.run_by_index(number, input_buffers, output_buffers)
        tensors = self._settings["entries"][key]["outputs"]  # If a tensor has two names, LiteRT keeps only one.
        results = {tensors[name]: _read(buffer) for name, buffer in zip(names["outputs"], output_buffers, strict=True)}
        return {name: results[index] for name, index in tensors.items()}


def _read(buffer: Any) -> np.ndarray:
    details = buffer.get_tensor_details()
    return buffer.read(math.prod(details["shape"]), details["dtype"]).reshape(details["shape"])
