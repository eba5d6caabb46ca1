"""The failing sample that a diagnosis starts from, and the helpers that all of the searches share."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from tflite_testing._core.binding import Link
from tflite_testing._core.calls import Call
from tflite_testing._core.errors import ModelError, RequestError
from tflite_testing._core.findings import Fact, Statement, WrongOp
from tflite_testing._core.results import Cause, Diagnosis
from tflite_testing._core.tensors import Quantization, Tensors, as_real, as_stored
from tflite_testing._devices.protocol import Device, LoadedModel
from tflite_testing._diagnose.distance import noise_ratio
from tflite_testing._frameworks.protocol import Edge
from tflite_testing._frameworks.tflite.source import CONTROL_FLOW
from tflite_testing._tflite.cutting import PART, can_pass
from tflite_testing._tflite.flatbuffer import EntryPoint, Flatbuffer, Op
from tflite_testing._tflite.layer_names import layer_of_result
from tflite_testing._tflite.numerics import state_ops

# A model that is rewritten to compute in float has a CAST in place of the other three.
_WEIGHT_UNPACKERS = ("DEQUANTIZE", "DENSIFY", "QUANTIZE", "CAST")

KernelAudit = Literal["none", "passed", "complete"]
TensorValues = dict[int, np.ndarray]  # By the tensor's index in its subgraph.


class CannotTell(RequestError):
    """Ends a search without naming an op. The message finishes the sentence "The first wrong op is unknown: ..."."""


@dataclass(frozen=True)
class Budget:
    """The time and memory that one diagnosis may use."""

    seconds: float = 120.0
    memory_bytes: int = 2 << 30  # For the intermediate tensors of the model and the reference together, not weights.


@dataclass(frozen=True)
class FailingElements:
    """The elements in which a quantized output failed, and the output's constant offset, which is not signal."""

    mask: np.ndarray | bool = True
    offset: np.ndarray | float = 0.0

    def noise_ratio(self, actual: np.ndarray, expected: np.ndarray) -> float:
        """Returns the ratio of noise to signal over these elements, after subtracting the offset."""
        if actual.size != expected.size:
            return np.inf
        expected = np.atleast_1d(expected)
        mask = np.broadcast_to(self.mask, expected.shape)
        return noise_ratio((actual.reshape(expected.shape) - self.offset)[mask], (expected - self.offset)[mask])


@dataclass(frozen=True)
class FailingCase:
    """One sample on which a model is wrong or fails to run.

    Tensors are dequantized, and have the reference's names but the model's types and layouts. If the model failed to
    run, `actual` is empty.
    """

    model: Flatbuffer
    device: Device
    link: Link
    inputs: Tensors
    expected: Tensors
    actual: Tensors
    wrong_outputs: tuple[str, ...]
    quantized: bool = False
    min_sqnr_db: float = 15.0
    """The SQNR that a quantized model's wrong outputs should have reached."""
    failing_elements: dict[str, FailingElements] = field(default_factory=dict)
    constants_are_right: bool = False
    """Whether the audit compared every constant with the float model's, and found no bug."""
    kernel_audit: KernelAudit = "none"
    """Whether the kernels on this device have passed an audit, and whether that covered every op and this failure."""
    call: Call = field(default_factory=Call)
    earlier_calls: tuple[tuple[Link, Tensors], ...] = ()
    """The signature and the inputs of each earlier call on the same interpreter."""
    right_inputs: tuple[Tensors, ...] = ()
    """The inputs of a few calls on which the model is right, if it has inputs that could be swapped."""
    layers: dict[int, str] = field(default_factory=dict)
    """The source's layer name for each op, by the op's index."""
    origins: dict[int, str] = field(default_factory=dict)
    """Where the user can find each of those layers."""
    source_link: Link | None = None
    """The link to the reference's own types and layouts, which `link` leaves out."""
    budget: Budget = Budget()

    @property
    def earlier_inputs(self) -> tuple[Tensors, ...]:
        """The inputs of the earlier calls of this signature."""
        return tuple(inputs for link, inputs in self.earlier_calls if link.model_key == self.link.model_key)


@dataclass(frozen=True)
class DetailedDiagnosis:
    """A diagnosis, with the details that the audit, the workarounds and `tune` need and a report does not show."""

    diagnosis: Diagnosis
    wrong_tensor: int | None = None
    """The index of the first wrong op's output."""
    largest_error: float = np.inf
    """The largest absolute error in that tensor."""
    float_op_sets: tuple[tuple[int, ...], ...] = ()
    """Sets of op indices that may fix a quantized model if they are left in float, in the order in which to try."""
    noise_sources: tuple[tuple[set[int], float], ...] = ()
    """For each source of noise: the ops to leave in float to remove it, and the output SQNR with that noise alone."""
    wrong_edge: Edge | None = None
    """The counterpart of `wrong_tensor` in the reference."""


class OpGraph:
    """The ops of a subgraph in which a search looks for the wrong one.

    `inputs` and `outputs` map the reference's names to tensor indices, and `outputs` has only the wrong outputs. `ops`
    leaves out the ops that only unpack weights. `layers` has the source's layer name for each op, by the op's index.
    """

    def __init__(self, flatbuffer: Flatbuffer, entry: EntryPoint, layers: Mapping[int, str]) -> None:
        self.flatbuffer, self.subgraph, self._layers = flatbuffer, entry.subgraph, layers
        self.origins: Mapping[int, str] = {}
        self.tensors = flatbuffer.tensors(entry.subgraph)
        self.inputs, self.outputs = entry.inputs, entry.outputs
        self.ops: list[Op] = []
        self.producers: dict[int, Op] = {}
        for op in self.flatbuffer.ops(entry.subgraph):
            if op.code.name not in _WEIGHT_UNPACKERS or self.is_activation(op.inputs[0]):
                self.ops.append(op)
                self.producers.update(dict.fromkeys(op.outputs, op))

    def is_activation(self, tensor: int) -> bool:
        """Returns whether the tensor is an input or an op's output, rather than a weight."""
        return tensor in self.producers or tensor in self.inputs.values()

    def layer(self, op: Op, fallback: str | None = None) -> str:
        """Returns the op's layer name in the source, or else `fallback`, or else a name from its output tensor."""
        return self._layers.get(op.index) or fallback or layer_of_result(self.flatbuffer, op) or "(unnamed)"

    def wrong_op(self, op: Op, error_in: float = 0.0, error_out: float = np.inf, layer: str | None = None) -> WrongOp:
        layer, origin = layer or self.layer(op), self.origins.get(op.index, "")
        return WrongOp(op.subgraph, op.index, op.code.name, layer, error_in, error_out, origin)

    def operands(self, op: Op) -> list[int]:
        """Returns the op's input tensors, without its weights."""
        return [tensor for tensor in op.inputs if self.is_activation(tensor)]

    def ancestors(self, last: Op, among: list[Op]) -> list[Op]:
        """Returns the ops in `among` that `last` depends on, directly or through other ops in `among`."""
        wanted, found = set(last.inputs), []
        for op in reversed(among):
            if wanted.intersection(op.outputs):
                wanted.update(op.inputs)
                found.append(op)
        return found[::-1]

    def stateful_ops(self) -> list[Op]:
        return [op for op in state_ops(self.flatbuffer) if op.subgraph == self.subgraph]

    def quantization(self, tensor: int) -> Quantization | None:
        return self.tensors[tensor].spec().quantization

    def as_real(self, tensor: int, value: np.ndarray) -> np.ndarray:
        """Dequantizes `value`, if the tensor is quantized."""
        return as_real(value, self.tensors[tensor].spec())

    def as_stored(self, tensor: int, value: np.ndarray) -> np.ndarray:
        """Quantizes `value`, if the tensor is quantized."""
        return as_stored(value, self.tensors[tensor].spec())

    def stored_inputs(self, inputs: Tensors) -> TensorValues:
        """Returns a sample's inputs by tensor index, quantized where the model needs that."""
        return {tensor: self.as_stored(tensor, inputs[name]) for name, tensor in self.inputs.items()}


class FailingGraph(OpGraph):
    """The subgraph of the failing signature."""

    def __init__(self, case: FailingCase) -> None:
        entry = entry_point(case.model, case.link)
        wrong = {name: entry.outputs[name] for name in case.wrong_outputs}
        super().__init__(case.model, replace(entry, outputs=wrong), case.layers)
        self.origins = case.origins


def entry_point(model: Flatbuffer, link: Link) -> EntryPoint:
    """Returns the model's side of a signature, with the reference's names for its inputs and outputs."""
    entry = model.entries[link.model_key]
    inputs = {name: entry.inputs[spec.name] for name, spec in link.inputs.items()}
    outputs = {name: entry.outputs[spec.name] for name, spec in link.outputs.items()}
    return EntryPoint(entry.subgraph, inputs, outputs)


def wrong_op_diagnosis(cause: Cause, op: WrongOp, suspects: Sequence[Op], remarks: Sequence[Fact] = ()) -> Diagnosis:
    """Returns a diagnosis that names `op` as the first wrong op, or names all the `suspects` if there are several.

    `op` is the last of the suspects.
    """
    is_group = len(suspects) > 1
    last_layer = Fact("source_layer", layer=op.layer, origin=op.origin) if is_group else None
    errors = Fact("op_errors", going_in=op.error_in, coming_out=op.error_out, last_layer=last_layer)
    if is_group:
        among = Fact("first_wrong_op_among", count=len(suspects), subgraph=op.subgraph, ops=op_list(suspects))
        return Diagnosis(cause, (among, errors), suspects=tuple(suspect.index for suspect in suspects))
    inside = [Fact("subgraph_not_compared")] if op.kernel in CONTROL_FLOW else []
    return Diagnosis(cause, (Fact("first_wrong_op", op=op_and_layer(op)), errors, *inside, *remarks), op)


def unknown_cause(reason: Statement) -> Diagnosis:
    """Returns a diagnosis that names no op, and gives the reason."""
    return Diagnosis("unknown", (Fact("cannot_tell", reason=reason),))


def op_and_layer(op: WrongOp) -> Fact:
    """Returns the fact that identifies an op and its layer in a sentence."""
    return Fact(
        "op_and_layer", subgraph=op.subgraph, index=op.index, kernel=op.kernel, layer=op.layer, origin=op.origin
    )


def op_list(ops: Sequence[Op]) -> Fact:
    """Returns the fact that lists ops by index and kernel in a sentence."""
    return Fact("op_list", ops=[(op.index, op.code.name) for op in ops])


def wrong_shape(actual: np.ndarray, expected: np.ndarray) -> Fact:
    """Returns the fact that an op's output has the shape of `actual` instead of the shape of `expected`."""
    return Fact("op_has_wrong_shape", shape=actual.shape, right=expected.shape)


def run_fresh(case: FailingCase, device: Device) -> Tensors:
    """Runs the failing sample on a new interpreter, and returns the model's outputs."""
    return case.link.invoke(device.load(case.model).invoke, case.inputs)


def run_in_sequence(case: FailingCase, device: Device) -> Tensors:
    """Runs the failing sample on a new interpreter, after the earlier calls if the model has state."""
    loaded = device.load(case.model)
    for link, inputs in case.earlier_calls if state_ops(case.model) else ():
        link.invoke(loaded.invoke, inputs)
    return case.link.invoke(loaded.invoke, case.inputs)


def run_cut_model(loaded: LoadedModel, known: TensorValues) -> TensorValues:
    """Runs a model made by `Cutter.cut` on inputs taken from `known`, and returns `known` with its outputs added."""
    results = loaded.invoke(PART, {name: known[int(name)] for name in loaded.signatures[PART].inputs})
    return known | {int(name): value for name, value in results.items()}


def record_activations(case: FailingCase, device: Device) -> TensorValues:
    """Runs the failing sample, and returns the model's inputs and every op's outputs, without dequantizing them."""
    graph, loaded = FailingGraph(case), device.load(case.model, keep_tensors=True)
    case.link.invoke(loaded.invoke, case.inputs)
    activations = {}
    for tensor in (*graph.inputs.values(), *graph.producers):
        if can_pass(graph.tensors[tensor]):
            with contextlib.suppress(ModelError):  # An op need not fill an output that nothing reads.
                activations[tensor] = loaded.tensor(graph.subgraph, tensor)
    return activations
