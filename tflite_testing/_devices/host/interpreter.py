"""Finds the TFLite runtime of this Python environment, reports which ops it lacks, and drives one interpreter."""

import ctypes
import functools
import importlib
import importlib.util
import json
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tflite_testing._core.errors import RequestError
from tflite_testing._core.tensors import Tensors, dtype_name, numpy_dtype
from tflite_testing._devices.host import c_api
from tflite_testing._devices.host.c_api import Subgraph, require_known_abi
from tflite_testing._tflite.flatbuffer import EntryPoint, Flatbuffer, Op, OpCode, schema
from tflite_testing._tflite.writing import single_opcode_model

_V1_CONTROL_FLOW = ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")
_STANDALONE_PACKAGES = ("ai_edge_litert", "tflite_runtime")

# These dtypes are copied through the C interface. The Python API stores a pointer in place of a scalar string, and
# supports bfloat16 only in some releases.
COPIED_DIRECTLY = {"string", "bfloat16"}


@dataclass(frozen=True)
class Backend:
    """An installed TFLite runtime.

    `name` includes the version, as in "ai-edge-litert 2.4.1". `module` has Interpreter, OpResolverType and
    load_delegate.
    """

    name: str
    module: Any


@functools.cache
def find_backend() -> Backend:
    """Returns the first installed runtime out of ai-edge-litert, tflite-runtime and TensorFlow."""
    for package in _STANDALONE_PACKAGES:
        if importlib.util.find_spec(package):
            name = f"{package.replace('_', '-')} {importlib.import_module(package).__version__}"
            return Backend(name, importlib.import_module(f"{package}.interpreter"))
    if not importlib.util.find_spec("tensorflow"):
        raise RequestError(
            "The runtime's Python environment has no TFLite runtime. "
            "Add ai-edge-litert, tflite-runtime or tensorflow to it."
        )
    from tflite_testing._frameworks.tensorflow.private.private import private, tf

    return Backend(f"tensorflow {tf.__version__}", private("running a model", "lite.python.interpreter"))


def v1_control_flow(custom_codes: Iterable[str]) -> str | None:
    """Returns an error message if any of the custom codes is a TensorFlow v1 control flow op, or else None."""
    names = sorted({code for code in custom_codes if code.removeprefix("Flex").removeprefix("Ref") in _V1_CONTROL_FLOW})
    if not names:
        return None
    return (
        f"The model contains v1 control flow ({', '.join(names)}), which is unsupported: it cannot run as Flex or "
        "custom ops. Build the graph with control flow v2 (tf.cond and tf.while_loop in a tf.function), and convert it "
        "again."
    )


def missing_builtins_message(backend: Backend, flatbuffer: Flatbuffer) -> str | None:
    """Returns a message that lists the model's builtin ops that the runtime lacks, or None if it lacks none.

    Each op is tried separately, since the runtime's own error stops at the first, and cannot name an op that is newer
    than the runtime.
    """
    lacking = []
    for code in flatbuffer.op_codes:
        if code.custom is not None or _supports(backend, code, code.version):
            continue
        newest = next(
            (version for version in range(min(code.version, 64), 0, -1) if _supports(backend, code, version)), 0
        )
        supported = f"it has versions up to {newest}" if newest else "it has no version of this op"
        lacking.append(f"{code.name} version {code.version} ({supported})")
    if not lacking:
        return None
    return (
        f"{backend.name} lacks {', '.join(lacking)}. "
        "Use a newer runtime, or convert with an older TensorFlow or without the layers that need those ops."
    )


def unresolved_custom_op_message(backend: Backend, name: str, host_custom_ops: Iterable[str]) -> str:
    """Returns the error message for a custom op that has no kernel, with the flags that would run it."""
    names = [*sorted(host_custom_ops), name]
    return (
        f"{backend.name} has no kernel for the custom op {name}. If TensorFlow has an op of that name, run it on "
        f"TensorFlow's kernel with host_custom_ops = {json.dumps(names)} (--host_custom_ops={','.join(names)}). "
        "Otherwise give the external delegate that implements it (--delegate=<library>)."
    )


def xnnpack_only_op_message(backend: Backend, name: str) -> str:
    """Returns the error message for a custom op that has no kernel, but that XNNPACK implements."""
    return (
        f"Only XNNPACK implements the custom op {name}: {backend.name} has no kernel for it. The model runs in a "
        "default interpreter, and fails wherever XNNPACK is off. To test it on XNNPACK alone, pass --delegate=xnnpack, "
        "with its source model or expected_outputs as the reference."
    )


def _supports(backend: Backend, code: OpCode, version: int) -> bool:
    """Checks whether the runtime has a version of a builtin op, by loading a model that lists only that op."""
    number = getattr(schema.BuiltinOperator, code.builtin, None)
    if number is None:
        return False
    try:
        backend.module.Interpreter(model_content=single_opcode_model(number, version))
    except ValueError:
        return False
    return True


class Observer:
    """A delegate that replaces no op, but gives access to every subgraph. The Python API shows only the first.

    Apply it after the Flex delegate, and before the delegate whose ops are to be counted.
    """

    def __init__(self) -> None:
        self._subgraphs: dict[int, Subgraph] = {}
        self._plans_before: dict[int, list[int]] = {}
        self._struct = c_api.new_delegate(self._prepare)

    def _get_native_delegate_pointer(self) -> int:
        return ctypes.addressof(self._struct)

    def _prepare(self, context: int, delegate: int) -> int:
        subgraph = self._subgraphs[context] = Subgraph(context)
        self._plans_before[context] = subgraph.execution_plan()
        return c_api.OK

    @property
    def subgraphs(self) -> list[Subgraph]:
        return list(self._subgraphs.values())

    def delegated_ops(self, model: Flatbuffer) -> set[Op]:
        """Returns the model's ops that later delegates have removed from the execution plans."""
        replaced = [
            set(self._plans_before[subgraph.address]).difference(subgraph.execution_plan())
            for subgraph in self.subgraphs
        ]
        return {op for number, nodes in enumerate(replaced) for op in model.ops(number) if op.index in nodes}


class LiveInterpreter:
    """One TFLite interpreter, addressed by subgraph and tensor index. The runtime's exceptions pass through.

    With `observed`, `observer` gives access to every subgraph.
    """

    def __init__(self, model: Flatbuffer, settings: dict[str, Any], flex_delegate: Any, observed: bool) -> None:
        """Creates the interpreter with the keyword arguments `settings`, applying the Flex delegate before theirs."""
        interpreter_class = find_backend().module.Interpreter
        self.observer = Observer() if observed else None
        if observed:
            require_known_abi(interpreter_class)
        delegates = [*filter(None, (flex_delegate, self.observer)), *settings.pop("experimental_delegates")]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._interpreter = interpreter_class(
                **model.as_model_arguments(), **settings, experimental_delegates=delegates
            )
        self._allocated: dict[int, dict[int, tuple[int, ...]]] = {}

    @property
    def _native(self) -> Any:
        # Signature runners fail on empty outputs, and the other public methods reach only the first subgraph.
        return self._interpreter._interpreter

    def allocate(self, entry: EntryPoint, inputs: Tensors) -> bool:
        """Resizes and allocates a subgraph for these inputs, and returns False if it was already allocated for them.

        Inputs that are not given keep their shapes.
        """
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
                # NumPy has two types named int64, and the runtime accepts only one of them.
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
