"""One interpreter: sets its inputs, runs a subgraph and reads its outputs."""

import ctypes
import warnings
from typing import Any

import numpy as np

from tflite_testing._core.tensors import Tensors, dtype_name, numpy_dtype
from tflite_testing._devices.host import c_api
from tflite_testing._devices.host.abi_guard import require_known_abi
from tflite_testing._devices.host.backend import find_backend
from tflite_testing._devices.host.subgraph import Subgraph
from tflite_testing._tflite.flatbuffer import EntryPoint, Flatbuffer, Op

# Python's interface stores a pointer in place of a scalar string, and knows bfloat16 in some releases only.
COPIED_DIRECTLY = {"string", "bfloat16"}


class Observer:
    """A delegate that takes no op. It opens every subgraph to us, where Python's interface shows the first alone.

    Apply it after the Flex delegate, and before the one whose ops are to be counted.
    """

    def __init__(self) -> None:
        self._subgraphs: dict[int, Subgraph] = {}
        self._plans_before: dict[int, list[int]] = {}
        self._struct = c_api.new_delegate(self._prepare)

    def _get_native_delegate_pointer(self) -> int:
        return ctypes.addressof(self._struct)

    def _prepare(self, context: int, delegate: int) -> int:
        subgraph = self._subgraphs[context] = Subgraph(context)
        self._plans_before[context] = subgraph.plan()
        return c_api.OK

    @property
    def subgraphs(self) -> list[Subgraph]:
        return list(self._subgraphs.values())

    def delegated_ops(self, model: Flatbuffer) -> set[Op]:
        """The model's own ops that have left the plans."""
        gone = [set(self._plans_before[subgraph.address]).difference(subgraph.plan()) for subgraph in self.subgraphs]
        return {op for number, nodes in enumerate(gone) for op in model.ops(number) if op.index in nodes}


class Instance:
    """Raises what the runtime raises. With `observed`, `observer` sees every subgraph."""

    def __init__(self, model: Flatbuffer, settings: dict[str, Any], flex_delegate: Any, observed: bool) -> None:
        """`settings` are keywords of the interpreter. Their delegates get the ops that Flex leaves."""
        interpreter_class = find_backend().module.Interpreter
        self.observer = Observer() if observed else None
        if observed:
            require_known_abi(interpreter_class)
        delegates = [*filter(None, (flex_delegate, self.observer)), *settings.pop("experimental_delegates")]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._interpreter = interpreter_class(**model.as_keywords(), **settings, experimental_delegates=delegates)
        self._allocated: dict[int, dict[int, tuple[int, ...]]] = {}

    @property
    def _native(self) -> Any:
        # Signature runners fail on empty outputs, and the public methods beside them reach the first subgraph only.
        return self._interpreter._interpreter

    def allocate(self, entry: EntryPoint, inputs: Tensors) -> bool:
        """Sizes the subgraph for these inputs, and says whether that changed anything. Others keep their shapes."""
        shapes = {entry.inputs[name]: value.shape for name, value in inputs.items()}
        if self._allocated.get(entry.subgraph) == shapes:
            return False
        self._allocated.pop(entry.subgraph, None)
        for index, shape in shapes.items():
            if shape != self._shape(entry.subgraph, index):  # Some releases crash on any resize to a scalar.
                self._native.ResizeInputTensor(index, np.array(shape, np.int32), False, entry.subgraph)
        if entry.subgraph == 0:
            self._interpreter.allocate_tensors()
        else:
            self._native.AllocateTensors(entry.subgraph)
        self._allocated[entry.subgraph] = shapes
        return True

    def run(self, entry: EntryPoint, inputs: Tensors) -> None:
        for name, value in inputs.items():
            dtype = dtype_name(value)
            if dtype in COPIED_DIRECTLY and self.observer:
                self.observer.subgraphs[entry.subgraph].write(entry.inputs[name], value)
            else:
                # NumPy has two types named int64, and the runtime knows one of them.
                native_value = value.astype(numpy_dtype(dtype), copy=False).view(numpy_dtype(dtype))
                self._native.SetTensor(entry.inputs[name], native_value, entry.subgraph)
        self._native.Invoke(entry.subgraph)

    def read(self, subgraph: int, index: int, dtype: str) -> np.ndarray:
        if dtype in COPIED_DIRECTLY and self.observer:
            return self.observer.subgraphs[subgraph].read(index).copy()
        shape = self._shape(subgraph, index)
        if 0 in shape:
            return np.empty(shape, numpy_dtype(dtype))
        return np.asarray(self._native.GetTensor(index, subgraph))

    def _shape(self, subgraph: int, index: int) -> tuple[int, ...]:
        return tuple(self._native.TensorSize(index, subgraph))
