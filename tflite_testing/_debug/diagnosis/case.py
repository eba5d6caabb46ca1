"""What a diagnosis starts from: one sample on which the model is wrong, and what its ops compute on that sample."""

import contextlib
from dataclasses import dataclass

import numpy as np

from tflite_testing._base.errors import ModelError, RequestError
from tflite_testing._base.tensors import Quantization, Tensors, as_stored, dequantize
from tflite_testing._devices.protocol import Device
from tflite_testing._model.flatbuffer import Flatbuffer, Op
from tflite_testing._model.numerics import state_ops
from tflite_testing._reference.binding import Link

_WEIGHT_UNPACKERS = ("DEQUANTIZE", "DENSIFY")


class CannotTell(RequestError):
    """Ends a diagnosis without blame. The message finishes the sentence "The first wrong op is unknown: ..."."""


@dataclass(frozen=True)
class Budget:
    seconds: float = 120.0
    memory_bytes: int = 2 << 30
    """For the intermediate tensors of both sides together; weights do not count."""


@dataclass(frozen=True)
class FailingCase:
    """Tensors are real-valued (not quantized), and go by the reference's names."""

    model: Flatbuffer
    device: Device
    link: Link
    inputs: Tensors
    expected: Tensors
    actual: Tensors
    wrong_outputs: tuple[str, ...]
    quantized: bool = False
    min_sqnr_db: float = 15.0
    """The floor that a quantized model's wrong outputs should reach."""
    right_when_fresh: bool = False
    """The sample passed on a new interpreter, and failed only after an earlier call."""
    budget: Budget = Budget()


class FailingGraph:
    """The subgraph of the failing signature. Inputs and outputs are tensor indices, by the reference's names."""

    def __init__(self, case: FailingCase) -> None:
        self.flatbuffer, link = case.model, case.link
        entry = self.flatbuffer.entries[link.model_key]
        self.subgraph = entry.subgraph
        self.tensors = self.flatbuffer.tensors(entry.subgraph)
        self.inputs = {name: entry.inputs[spec.name] for name, spec in link.inputs.items()}
        self.outputs = {name: entry.outputs[link.outputs[name].name] for name in case.wrong_outputs}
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
        return [op for op in state_ops(self.flatbuffer) if op.subgraph == self.subgraph]

    def quantization(self, tensor: int) -> Quantization | None:
        return self.tensors[tensor].spec().quantization

    def real(self, tensor: int, value: np.ndarray) -> np.ndarray:
        quantization = self.quantization(tensor)
        return dequantize(value, quantization) if quantization else value

    def stored(self, tensor: int, value: np.ndarray) -> np.ndarray:
        return as_stored(value, self.tensors[tensor].spec())


def run_fresh(case: FailingCase, device: Device) -> Tensors:
    return case.link.invoke(device.load(case.model).invoke, case.inputs)


def record_activations(case: FailingCase, device: Device) -> dict[int, np.ndarray]:
    """The inputs and every op's outputs, as they are stored."""
    graph, loaded = FailingGraph(case), device.load(case.model, keep_tensors=True)
    case.link.invoke(loaded.invoke, case.inputs)
    activations = {}
    for tensor in (*graph.inputs.values(), *graph.producers):
        if graph.tensors[tensor].dtype not in ("resource", "variant"):
            with contextlib.suppress(ModelError):  # An op need not fill an output that nothing reads.
                activations[tensor] = loaded.tensor(graph.subgraph, tensor)
    return activations
