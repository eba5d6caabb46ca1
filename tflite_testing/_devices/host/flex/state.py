"""The Flex delegate's state for one interpreter: tensor values, resources, and subgraphs wrapped as functions."""

import functools
import itertools
import struct
import threading
import uuid
import weakref
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from tflite_testing._devices.host import c_api
from tflite_testing._devices.host.c_api import HANDLE_TYPES, Subgraph
from tflite_testing._frameworks.tensorflow.private import eager
from tflite_testing._tflite.flatbuffer import Flatbuffer

_HANDLE = struct.Struct("q")
_HANDLES_BETWEEN_SWEEPS = 16

# TensorFlow frees these ops' resources at the end of a step. An eager call has no steps, so we free them ourselves.
_PER_STEP_OPS = ("TensorArrayV3", "StackV2")


class Caller:
    """A weak reference to the interpreter that is being constructed, and its model.

    LiteRT tells a delegate nothing about its interpreter, so this finds the constructor's frame on the call stack.
    """

    def __init__(self, frame: FrameType | None) -> None:
        while frame and not (frame.f_code.co_name == "__init__" and "experimental_delegates" in frame.f_locals):
            frame = frame.f_back
        if frame is None or "Interpreter" not in frame.f_globals:
            raise RuntimeError("Give the Flex delegate to Interpreter(experimental_delegates=[...]).")
        arguments = frame.f_locals
        self.interpreter_class: type = frame.f_globals["Interpreter"]
        self._interpreter = weakref.ref(arguments["self"])
        self._model = arguments["model_content"] or Path(arguments["model_path"]).absolute()

    @property
    def interpreter(self) -> Any:
        interpreter = self._interpreter()
        if interpreter is None:
            raise RuntimeError("the interpreter has been deleted")
        return interpreter

    @functools.cached_property
    def flatbuffer(self) -> Flatbuffer:
        return Flatbuffer.read(self._model)


class Values:
    """Copies values between LiteRT's tensors and TensorFlow's.

    A resource or a variant, such as a tensor list, has no bytes to copy. It stays in this object, and LiteRT's tensor
    holds a handle number for it, which WHILE and IF copy like any other data.
    """

    def __init__(self, subgraphs: list[Subgraph]) -> None:
        self._subgraphs = subgraphs
        self._constants: dict[tuple[int, int, Any], Any] = {}
        self._by_handle: dict[bytes, Any] = {}
        self._handle_numbers = itertools.count(1)
        self._sweep_at = _HANDLES_BETWEEN_SWEEPS
        self._handle_tensors: list[tuple[Subgraph, int]] | None = None

    def read(self, number: int, index: int, dtype: Any) -> Any:
        """Returns tensor `index` of subgraph `number` as a TensorFlow tensor."""
        if (constant := self._constants.get((number, index, dtype))) is not None:
            return constant
        subgraph = self._subgraphs[number]
        _check_type(subgraph, index, dtype)
        if dtype.name in HANDLE_TYPES:
            value = self._by_handle.get(subgraph.read_bytes(index))
            if value is None:
                raise ValueError(f"its input, tensor {index}, is a {dtype.name} that no Flex op has created.")
            return value
        array = subgraph.read(index)
        value = eager.eager_tensor(array)
        if dtype.is_quantized:
            value = tf.bitcast(value, dtype)
        if subgraph.tensor(index).allocation_type == c_api.READ_ONLY:
            self._constants[number, index, dtype] = value
        return value

    def write(self, number: int, index: int, value: Any) -> None:
        """Writes a TensorFlow tensor to tensor `index` of subgraph `number`, which is dynamic or has that shape."""
        subgraph, dtype = self._subgraphs[number], value.dtype
        _check_type(subgraph, index, dtype)
        subgraph.resize(index, value.shape.as_list())
        if dtype.name in HANDLE_TYPES:
            handle = _HANDLE.pack(next(self._handle_numbers))
            subgraph.write_bytes(index, handle)
            self._by_handle[handle] = value
        elif dtype.is_quantized:
            subgraph.write(index, np.asarray(tf.bitcast(value, _storage_name(dtype))))
        else:
            subgraph.write(index, np.asarray(value.numpy(), object if dtype == tf.string else None))

    def sweep(self) -> None:
        """Frees the resources and variants whose handles no tensor holds, once enough of them have accumulated."""
        if len(self._by_handle) < self._sweep_at:
            return
        if self._handle_tensors is None:
            self._handle_tensors = [
                (subgraph, index)
                for subgraph in self._subgraphs
                for index in range(subgraph.tensor_count)
                if subgraph.dtype(index) in HANDLE_TYPES
            ]
        live = {
            subgraph.read_bytes(index)
            for subgraph, index in self._handle_tensors
            if subgraph.tensor(index).allocation_type == c_api.DYNAMIC
        }
        for handle in self._by_handle.keys() - live:
            del self._by_handle[handle]
        self._sweep_at = 2 * len(self._by_handle) + _HANDLES_BETWEEN_SWEEPS


def _storage_name(dtype: Any) -> str:
    return dtype.name.removeprefix("q")


def _check_type(subgraph: Subgraph, index: int, dtype: Any) -> None:
    if subgraph.dtype(index) != _storage_name(dtype):
        raise ValueError(f"tensor {index} is {subgraph.dtype(index)}, where its attributes say {dtype.name}.")


class Resources:
    """Keeps one interpreter's variables and tables separate from those of other interpreters and of the user."""

    def __init__(self) -> None:
        self._container = f"tflite-flex-{uuid.uuid4().hex}/".encode()
        self._handles: dict[object, list[Any]] = {}

    def isolate(self, node_def: Any) -> None:
        """Moves a node's resource into this interpreter's own container.

        TensorFlow looks up resources by container and name, in one table for the whole process.
        """
        if "container" in node_def.attr:
            node_def.attr["container"].s = self._container + node_def.attr["container"].s

    def own(self, node: object, node_def: Any, outputs: list[Any]) -> None:
        """Records the resources in a node's outputs, for `destroy` to free. Call it each time the node has run."""
        per_step = node_def.op in _PER_STEP_OPS
        if per_step:
            _destroy(self._handles.get(node, ()))
        if per_step or "container" in node_def.attr:
            self._handles[node] = [output for output in outputs if output.dtype == tf.resource]

    def destroy(self) -> None:
        with eager.eager_mode():
            _destroy(itertools.chain.from_iterable(self._handles.values()))


def _destroy(handles: Iterable[Any]) -> None:
    for handle in handles:
        tf.raw_ops.DestroyResourceOp(resource=handle, ignore_lookup_error=True)


class SubgraphFunctions:
    """Implements function attributes, as in tf.data ops.

    The converter turned each function into a subgraph, so TensorFlow has to call back into LiteRT to run it.
    """

    def __init__(self, caller: Caller, subgraphs: list[Subgraph], values: Values) -> None:
        self._caller = caller
        self._subgraphs = subgraphs
        self._values = values
        self._functions: dict[str, Any] = {}
        self._failure: str | None = None

    def bind(self, node_def: Any) -> None:
        """Points a node's function attributes at TensorFlow functions that run the subgraphs of those names."""
        for value in node_def.attr.values():
            for function in [value.func] if value.HasField("func") else value.list.func:
                if function.name not in self._functions:
                    self._functions[function.name] = self._define(function.name)
                function.name = self._functions[function.name].name.decode()

    def take_failure(self) -> str | None:
        """Returns and clears the reason why a subgraph failed, which TensorFlow's own error buries in a traceback."""
        failure, self._failure = self._failure, None
        return failure

    def _define(self, name: str) -> Any:
        flatbuffer = self._caller.flatbuffer
        graphs = [flatbuffer.root.Subgraphs(number) for number in range(flatbuffer.subgraph_count)]
        number = next((number for number, graph in enumerate(graphs) if graph.Name() == name.encode()), None)
        if number is None:
            raise ValueError(f"it calls the function {name}, and the model has no subgraph of that name.")
        graph = graphs[number]
        inputs = [graph.Inputs(position) for position in range(graph.InputsLength())]
        outputs = [graph.Outputs(position) for position in range(graph.OutputsLength())]
        types = {index: tf.as_dtype(flatbuffer.tensor(number, index).dtype) for index in (*inputs, *outputs)}
        one_call_at_a_time = threading.Lock()

        def run(*arguments: Any) -> list[Any]:
            with one_call_at_a_time:
                try:
                    self._invoke(number, dict(zip(inputs, arguments, strict=True)))
                    return [self._values.read(number, index, types[index]) for index in outputs]
                except (RuntimeError, ValueError) as error:
                    self._failure = f"in its function {name}: {' '.join(str(error).split())}"
                    raise

        @tf.function(autograph=False)
        def call(*arguments: Any) -> list[Any]:
            results = tf.py_function(run, arguments, [types[index] for index in outputs])
            return results if outputs else []

        function = call.get_concrete_function(*(tf.TensorSpec(None, types[index]) for index in inputs))
        function.add_to_graph()
        return function

    def _invoke(self, number: int, arguments: dict[int, Any]) -> None:
        # Keep the native interpreter out of locals: a traceback would keep it alive, and LiteRT counts its references.
        interpreter = self._caller.interpreter
        for index, value in arguments.items():
            interpreter._interpreter.ResizeInputTensor(index, np.array(value.shape, np.int32), False, number)
        interpreter._interpreter.AllocateTensors(number)
        for index, value in arguments.items():
            self._values.write(number, index, value)
        interpreter._interpreter.Invoke(number)
