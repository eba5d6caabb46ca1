"""Function attributes. The converter has made each function a subgraph, so TensorFlow must call back into LiteRT."""

import threading
from typing import Any

import numpy as np
import tensorflow as tf

from tflite_testing._devices.host.flex.caller import Caller
from tflite_testing._devices.host.flex.values import Values
from tflite_testing._devices.host.subgraph import Subgraph


class SubgraphFunctions:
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
        """Why a subgraph failed. TensorFlow's version of it is buried in a traceback."""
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
        # No name is bound to the native interpreter: a traceback would keep it, and LiteRT counts its references.
        interpreter = self._caller.interpreter
        for index, value in arguments.items():
            interpreter._interpreter.ResizeInputTensor(index, np.array(value.shape, np.int32), False, number)
        interpreter._interpreter.AllocateTensors(number)
        for index, value in arguments.items():
            self._values.write(number, index, value)
        interpreter._interpreter.Invoke(number)
