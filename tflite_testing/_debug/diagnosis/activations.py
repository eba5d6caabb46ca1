"""Runs the TFLite model on the failing sample, and keeps what its ops computed. Runs in the runtime's worker."""

import contextlib

import numpy as np

from tflite_testing._base.errors import ModelError
from tflite_testing._base.quantization import as_stored, dequantize
from tflite_testing._base.tensors import Quantization, Tensors
from tflite_testing._debug.diagnosis.case import FailingCase
from tflite_testing._devices.protocol import Device, LoadedModel
from tflite_testing._model.flatbuffer import Op

_WEIGHT_UNPACKERS = ("DEQUANTIZE", "DENSIFY")


class FailingGraph:
    """The subgraph of the failing signature. Inputs and outputs are tensor indices, by the reference's names."""

    def __init__(self, case: FailingCase) -> None:
        self.flatbuffer = case.model
        entry = self.flatbuffer.entries[case.key]
        self.subgraph = entry.subgraph
        self.tensors = self.flatbuffer.tensors(entry.subgraph)
        self.inputs = {name: entry.inputs[case.input_names.get(name, name)] for name in case.inputs}
        self.outputs = {name: entry.outputs[case.output_names.get(name, name)] for name in case.wrong_outputs}
        self.ops: list[Op] = []  # But for those that only unpack weights.
        self.producers: dict[int, Op] = {}
        for op in self.flatbuffer.ops(entry.subgraph):
            if op.code.name not in _WEIGHT_UNPACKERS or self.is_computed(op.inputs[0]):
                self.ops.append(op)
                self.producers.update(dict.fromkeys(op.outputs, op))

    def is_computed(self, tensor: int) -> bool:
        return tensor in self.producers or tensor in self.inputs.values()

    def operands(self, op: Op) -> list[int]:
        """The op's inputs, but for its weights."""
        return [tensor for tensor in op.inputs if self.is_computed(tensor)]

    def stateful_ops(self) -> list[Op]:
        variables = {tensor.index for tensor in self.tensors if tensor.is_variable}
        return [op for op in self.ops if op.code.name == "ASSIGN_VARIABLE" or not variables.isdisjoint(op.inputs)]

    def quantization(self, tensor: int) -> Quantization | None:
        return self.tensors[tensor].spec().quantization

    def real(self, tensor: int, value: np.ndarray) -> np.ndarray:
        quantization = self.quantization(tensor)
        return dequantize(value, quantization) if quantization else value

    def stored(self, tensor: int, value: np.ndarray) -> np.ndarray:
        return as_stored(value, self.tensors[tensor].spec())


def run_fresh(case: FailingCase, device: Device) -> Tensors:
    """The wrong outputs as a new interpreter gives them."""
    graph = FailingGraph(case)
    outputs = _invoke(case, graph, device.load(case.model))
    return {
        name: graph.real(index, outputs[case.output_names.get(name, name)]) for name, index in graph.outputs.items()
    }


def record_activations(case: FailingCase, device: Device) -> dict[int, np.ndarray]:
    """The inputs and every op's outputs, as they are stored."""
    graph, loaded = FailingGraph(case), device.load(case.model, keep_tensors=True)
    _invoke(case, graph, loaded)
    activations = {}
    for tensor in (*graph.inputs.values(), *graph.producers):
        if graph.tensors[tensor].dtype not in ("resource", "variant"):
            with contextlib.suppress(ModelError):  # An op need not fill an output that nothing reads.
                activations[tensor] = loaded.tensor(graph.subgraph, tensor)
    return activations


def _invoke(case: FailingCase, graph: FailingGraph, loaded: LoadedModel) -> Tensors:
    inputs = {case.input_names.get(name, name): graph.stored(i, case.inputs[name]) for name, i in graph.inputs.items()}
    return loaded.invoke(case.key, inputs)
