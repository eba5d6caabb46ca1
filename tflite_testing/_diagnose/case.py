"""What a diagnosis starts from: one sample on which the model is wrong, and what its ops compute on that sample."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tflite_testing._core.calls import Call
from tflite_testing._core.errors import ModelError, RequestError
from tflite_testing._core.findings import Fact, Statement, WrongOp
from tflite_testing._core.results import Cause, Diagnosis
from tflite_testing._core.tensors import Quantization, Tensors, as_real, as_stored
from tflite_testing._devices.protocol import Device
from tflite_testing._diagnose.distance import noise_ratio
from tflite_testing._reference.binding import Link
from tflite_testing._tflite.cutting import can_pass
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import layer_of_tensor
from tflite_testing._tflite.numerics import state_ops

# A model that is rewritten to compute in float has a CAST for the others.
_WEIGHT_UNPACKERS = ("DEQUANTIZE", "DENSIFY", "QUANTIZE", "CAST")
_CONTROL_FLOW = ("WHILE", "IF", "STABLEHLO_COMPOSITE", "STABLEHLO_WHILE")


class CannotTell(RequestError):
    """Ends a diagnosis without blame. The message finishes the sentence "The first wrong op is unknown: ..."."""


@dataclass(frozen=True)
class Budget:
    seconds: float = 120.0
    memory_bytes: int = 2 << 30
    """For the intermediate tensors of both sides together; weights do not count."""


@dataclass(frozen=True)
class Part:
    """Of a quantized output: the places where it failed, and its offset, which is no signal."""

    places: np.ndarray | bool = True
    offset: np.ndarray | float = 0.0

    def noise_ratio(self, actual: np.ndarray, expected: np.ndarray) -> float:
        if actual.size != expected.size:
            return np.inf
        expected = np.atleast_1d(expected)
        places = np.broadcast_to(self.places, expected.shape)
        return noise_ratio((actual.reshape(expected.shape) - self.offset)[places], (expected - self.offset)[places])


@dataclass(frozen=True)
class FailingCase:
    """Tensors are real-valued (not quantized), and go by the reference's names. A failure to run has no outputs."""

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
    parts: dict[str, Part] = field(default_factory=dict)
    call: Call = field(default_factory=Call)
    earlier: tuple[Tensors, ...] = ()
    """The inputs of the signature's calls before it on the same interpreter."""
    layers: dict[int, str] = field(default_factory=dict)
    """The source's name for an op, by its index."""
    budget: Budget = Budget()


@dataclass(frozen=True)
class Lead:
    """A diagnosis, with what others make more of.

    `tensor` is the wrong op's result, which is up to `distance` off. `float_ops` are sets of ops that may cure a
    quantization when left in float, as indices, the likeliest first. `noisy_ops` are those that must be in float to
    remove each noise, with the dB that the outputs have under that noise alone.
    """

    diagnosis: Diagnosis
    tensor: int | None = None
    distance: float = np.inf
    float_ops: tuple[tuple[int, ...], ...] = ()
    noisy_ops: tuple[tuple[set[int], float], ...] = ()


class FailingGraph:
    """The subgraph of the failing signature. Inputs and outputs are tensor indices, by the reference's names."""

    def __init__(self, case: FailingCase) -> None:
        self.flatbuffer, link = case.model, case.link
        entry = self.flatbuffer.entries[link.model_key]
        self.subgraph, self._layers = entry.subgraph, case.layers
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

    def layer(self, op: Op, otherwise: str | None = None) -> str:
        own = layer_of_tensor(self.tensors[op.outputs[0]].name, op.code.name) if op.outputs else "(unnamed)"
        return self._layers.get(op.index) or otherwise or own

    def wrong_op(self, op: Op, error_in: float = 0.0, error_out: float = np.inf, layer: str | None = None) -> WrongOp:
        return WrongOp(op.subgraph, op.index, op.code.name, layer or self.layer(op), error_in, error_out)

    def operands(self, op: Op) -> list[int]:
        """The op's inputs, but for its weights."""
        return [tensor for tensor in op.inputs if self.is_computed(tensor)]

    def leading_to(self, last: Op, ops: list[Op]) -> list[Op]:
        """Those of `ops` on whose results it depends, through no others."""
        wanted, found = set(last.inputs), []
        for op in reversed(ops):
            if wanted.intersection(op.outputs):
                wanted.update(op.inputs)
                found.append(op)
        return found[::-1]

    def stateful_ops(self) -> list[Op]:
        return [op for op in state_ops(self.flatbuffer) if op.subgraph == self.subgraph]

    def quantization(self, tensor: int) -> Quantization | None:
        return self.tensors[tensor].spec().quantization

    def real(self, tensor: int, value: np.ndarray) -> np.ndarray:
        return as_real(value, self.tensors[tensor].spec())

    def stored_inputs(self, inputs: Tensors) -> dict[int, np.ndarray]:
        return {tensor: self.stored(tensor, inputs[name]) for name, tensor in self.inputs.items()}

    def stored(self, tensor: int, value: np.ndarray) -> np.ndarray:
        return as_stored(value, self.tensors[tensor].spec())


def blame(cause: Cause, op: WrongOp, suspects: Sequence[Op], remarks: Sequence[Fact] = ()) -> Diagnosis:
    """Returns a diagnosis that names `op`, or with several `suspects`, of which `op` is the last, names them all."""
    is_group = len(suspects) > 1
    errors = Fact("op_errors", going_in=op.error_in, coming_out=op.error_out, last_layer=op.layer if is_group else None)
    if is_group:
        among = Fact("first_wrong_op_among", count=len(suspects), ops=op_list(suspects))
        return Diagnosis(cause, (among, errors), suspects=tuple(one.index for one in suspects))
    inside = [Fact("subgraph_not_compared")] if op.kernel in _CONTROL_FLOW else []
    return Diagnosis(cause, (Fact("first_wrong_op", op=op_and_layer(op)), errors, *inside, *remarks), op)


def no_blame(reason: Statement) -> Diagnosis:
    return Diagnosis("unknown", (Fact("cannot_tell", reason=reason),))


def op_and_layer(op: WrongOp) -> Fact:
    return Fact("op_and_layer", subgraph=op.subgraph, index=op.index, kernel=op.kernel, layer=op.layer)


def op_list(ops: Sequence[Op]) -> Fact:
    return Fact("op_list", ops=[(op.index, op.code.name) for op in ops])


def wrong_shape(value: np.ndarray, right: np.ndarray) -> Fact:
    return Fact("op_has_wrong_shape", shape=value.shape, right=right.shape)


def run_fresh(case: FailingCase, device: Device) -> Tensors:
    return case.link.invoke(device.load(case.model).invoke, case.inputs)


def record_activations(case: FailingCase, device: Device) -> dict[int, np.ndarray]:
    """The inputs and every op's outputs, as they are stored."""
    graph, loaded = FailingGraph(case), device.load(case.model, keep_tensors=True)
    case.link.invoke(loaded.invoke, case.inputs)
    activations = {}
    for tensor in (*graph.inputs.values(), *graph.producers):
        if can_pass(graph.tensors[tensor]):
            with contextlib.suppress(ModelError):  # An op need not fill an output that nothing reads.
                activations[tensor] = loaded.tensor(graph.subgraph, tensor)
    return activations
