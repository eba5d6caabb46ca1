"""In the GPU's own Python: LiteRT's CompiledModel, with the CPU for the ops that the accelerator leaves."""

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
_MOST_COMPILED = 8
_READ_GIVES_UP_SECONDS = 110  # After 120 it does, though the driver is still compiling shaders.


def runtime() -> str:
    ctypes.CDLL(str(_FOLDER / "libLiteRtWebGpuAccelerator.so"))  # Once, and not in each model's process.
    return f"ai-edge-litert {ai_edge_litert.__version__}"


@functools.cache
def _environment() -> Any:
    return compiled_model.Environment.create(runtime_path=str(_FOLDER))


class Model:
    """A resize compiles it anew, so there is a copy for each shape, unless that would split its state."""

    def __init__(self, content: bytes, settings: dict[str, Any]) -> None:
        self._content, self._settings = content, settings
        self._unused: _Compiled | None = _Compiled(content, settings)
        self._copies: dict[Any, _Compiled] = {}

    def call(self, key: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        shapes = None if self._settings["keeps_state"] else (key, *(value.shape for value in inputs.values()))
        if shapes in self._copies:
            return self._copies[shapes].call(key, inputs)
        if len(self._copies) == _MOST_COMPILED:
            self._copies.popitem()
        while True:  # A read that has given up leaves its buffer locked. A new copy finds the shaders compiled so far.
            self._copies[shapes], self._unused = self._unused or _Compiled(self._content, self._settings), None
            start = time.monotonic()
            try:
                return self._copies[shapes].call(key, inputs)
            except RuntimeError:
                if time.monotonic() - start < _READ_GIVES_UP_SECONDS:
                    raise


class _Compiled:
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
        for place, (name, value) in enumerate(zip(names["inputs"], values, strict=True)):
            if list(value.shape) != shapes[name]:
                model.resize_input_tensor(place, value.shape, number, strict=False)
                shapes[name] = list(value.shape)
                self._buffers.pop(key, None)
        if key not in self._buffers:
            self._buffers[key] = model.create_input_buffers(number), model.create_output_buffers(number)
        fed, given = self._buffers[key]
        for buffer, value in zip(fed, values, strict=True):
            buffer.write(value)
        model.run_by_index(number, fed, given)
        tensors = self._settings["entries"][key]["outputs"]  # Of two names for one tensor, LiteRT keeps only one.
        results = {tensors[name]: _read(buffer) for name, buffer in zip(names["outputs"], given, strict=True)}
        return {name: results[index] for name, index in tensors.items()}


def _read(buffer: Any) -> np.ndarray:
    details = buffer.get_tensor_details()
    return buffer.read(math.prod(details["shape"]), details["dtype"]).reshape(details["shape"])
