"""Holds each quantized op, as a device ran it, to the float op on the same inputs. This runs in the device's worker.

The two models with which ops are audited: one shows every op's tensors, and one holds each op alone, in float.
"""

import contextlib
import copy
import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tflite_testing._compare.thresholds import KERNEL_LSB, MOST_DRAWS, NOISE_ALLOWANCE
from tflite_testing._compare.values import absolute_error, finite_magnitude, largest, relative_tolerance
from tflite_testing._core.calls import Call
from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.findings import Fact
from tflite_testing._core.tensors import Tensors, as_real
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.protocol import Device, LoadedModel
from tflite_testing._inputs.schedule import FixedSchedule
from tflite_testing._reference.binding import Link
from tflite_testing._run.session import AuditFailure
from tflite_testing._tflite.constants import Unauditable, read_constant, rounded_constants, stored_values
from tflite_testing._tflite.cutting import PART, Cutter
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor, listed
from tflite_testing._tflite.float_model import in_float, readers
from tflite_testing._tflite.numerics import state_ops
from tflite_testing._tflite.writing import editable, pack_used, signature_def, table

# For each op that calls subgraphs: the options that name them.
CALLEES = {
    "WHILE": ("condSubgraphIndex", "bodySubgraphIndex"),
    "IF": ("thenSubgraphIndex", "elseSubgraphIndex"),
    "STABLEHLO_COMPOSITE": ("decompositionSubgraphIndex",),
}
_OPAQUE_TYPES = ("resource", "variant")


@dataclass(frozen=True)
class OpModels:
    """In both, a tensor's name is `tensor_key` of its index in `model`, but for the inputs of its own signatures.

    `shown` has the model's own signatures, with more outputs, and one for each subgraph that an op calls. `alone` has
    one for each op in `ops`, whose key is the op's position.
    """

    model: Flatbuffer
    shown: Flatbuffer
    alone: Flatbuffer
    ops: list[Op]
    callees: dict[Op, list[int]]
    omissions: dict[Op, str]


def tensor_key(index: int) -> str:
    return f"T#{index}"


def subgraph_key(index: int) -> str:
    return f"Subgraph#{index}"


def make_op_models(model: Flatbuffer) -> OpModels:
    """Raises Unauditable."""
    stateful, ops, omissions = set(state_ops(model)), [], {}
    for subgraph in range(model.subgraph_count):
        rounded = rounded_constants(model, subgraph)
        for op in readers(model, subgraph)[1:]:
            tensors = model.tensors_of(op, op.inputs + op.outputs)
            if op.code.name in CALLEES or not any(one.is_quantized or one.index in rounded for one in tensors):
                continue
            if op in stateful or any(one.dtype in _OPAQUE_TYPES for one in tensors):
                omissions[op] = "that works on state"
            elif op.code.custom:
                omissions[op] = "a custom op has no float form"
            elif any(one.is_quantized and not one.spec().quantization and one.index not in rounded for one in tensors):
                omissions[op] = "an activation has several scales"
            else:
                ops.append(op)
    tables = editable(model)
    callees = {op: _callees(model, tables, op) for op in model.all_ops() if op.code.name in CALLEES}
    callees = {op: called for op, called in callees.items() if called}
    return OpModels(
        model, _shown(model, tables, [*ops, *callees], callees), _alone(model, ops), ops, callees, omissions
    )


def _constants(model: Flatbuffer) -> list[set[int]]:
    """By subgraph, with the index of an input that is left out."""
    return [{-1, *model.constants(one), *rounded_constants(model, one)} for one in range(model.subgraph_count)]


def _callees(model: Flatbuffer, tables: Any, op: Op) -> list[int]:
    """None that take what cannot be handed from one call to another."""
    if any(one.dtype in _OPAQUE_TYPES for one in model.tensors_of(op, op.inputs + op.outputs)):
        return []
    operator = tables.subgraphs[op.subgraph].operators[op.index]
    return [getattr(operator.builtinOptions or operator.builtinOptions2, name) for name in CALLEES[op.code.name]]


def _shown(model: Flatbuffer, tables: Any, ops: list[Op], callees: dict[Op, list[int]]) -> Flatbuffer:
    def show(subgraph: int, graph: Any) -> dict[str, int]:
        wanted = tuple(index for op in ops if op.subgraph == subgraph for index in op.inputs + op.outputs)
        inputs = set(listed(graph.inputs))
        inner = [index for index in wanted if index not in inputs and index not in constants[subgraph]]
        graph.outputs = list(dict.fromkeys([*listed(graph.outputs), *inner]))
        return {tensor_key(index): index for index in graph.outputs}

    tables.signatureDefs, constants = [], _constants(model)
    # The caller keeps its own, since it counts the outputs.
    for subgraph in sorted({one for called in callees.values() for one in called}):
        tables.subgraphs.append(graph := copy.copy(tables.subgraphs[subgraph]))
        inputs = {tensor_key(index): index for index in listed(graph.inputs)}
        key, place = subgraph_key(subgraph), len(tables.subgraphs) - 1
        tables.signatureDefs.append(signature_def(key, inputs, show(subgraph, graph), place))
    for key, entry in model.entries.items():
        outputs = show(entry.subgraph, tables.subgraphs[entry.subgraph])
        tables.signatureDefs.append(signature_def(key, entry.inputs, outputs, entry.subgraph))
    return pack_used(tables)


def _alone(model: Flatbuffer, ops: list[Op]) -> Flatbuffer:
    tables, constants = in_float(model), _constants(model)
    whole, tables.subgraphs, tables.signatureDefs = tables.subgraphs, [], []
    for op in ops:
        operator = copy.copy(whole[op.subgraph].operators[op.index])
        used = [index for index in dict.fromkeys(op.inputs + op.outputs) if index >= 0]
        places = {index: place for place, index in enumerate(used)} | {-1: -1}
        operator.inputs, operator.outputs = ([places[index] for index in side] for side in (op.inputs, op.outputs))
        operator.intermediates = None
        inputs, outputs = (
            {tensor_key(index): places[index] for index in side if index not in constants[op.subgraph]}
            for side in (op.inputs, op.outputs)
        )
        tables.signatureDefs.append(signature_def(op.position, inputs, outputs, len(tables.subgraphs)))
        tensors = [whole[op.subgraph].tensors[index] for index in used]
        sides = {"inputs": list(inputs.values()), "outputs": list(outputs.values())}
        tables.subgraphs.append(table("SubGraph", tensors=tensors, operators=[operator], **sides))
    return pack_used(tables)


# In 16 bits these interpolate, in a table of 512 entries or with weights of 10 bits, and are no finer than in 8.
_INTERPOLATING = (
    *("COS", "ELU", "EXP", "GELU", "HARD_SWISH", "LOG", "LOGISTIC", "LOG_SOFTMAX", "RESIZE_BILINEAR"),
    *("RSQRT", "SIN", "SOFTMAX", "SQRT", "TANH"),
)
_LOOP_ROUNDS = 4


@dataclass
class KernelFindings:
    audited: set[Op] = field(default_factory=set)
    worst_steps: float = 0.0
    calls: int = 0
    faults: dict[Op, AuditFailure] = field(default_factory=dict)
    omissions: dict[Op, str] = field(default_factory=dict)


def audit_kernels(
    device: Device, models: OpModels, links: dict[str, Link], plans: list[FixedSchedule]
) -> KernelFindings:
    audit = _KernelAudit(device, models)
    for number, schedule in enumerate(plans):
        if number:
            audit.shown.reset()
        latest: dict[str, Tensors] = {}
        for audit.call in schedule.sequence:
            key = audit.call.signature
            latest[key] = links[key].invoke(audit.invoke, schedule.fed_inputs(audit.call, latest))
    return audit.found


class _KernelAudit:
    call: Call

    def __init__(self, device: Device, models: OpModels) -> None:
        self._models, self._model, self.found = models, models.model, KernelFindings()
        # A long sum in float16 is off by several steps, so the same kernels are audited without that.
        self._device = device.in_float32() or device
        self._witnesses = {one.precision: one for one in (self._device, device) if device.minds_outputs}.values()
        self.shown, self._alone = self._device.load(models.shown), BuiltinKernels(device.options).load(models.alone)
        self._cutter = functools.cache(functools.partial(Cutter, self._model))
        self._parts: dict[tuple[Device, Op], LoadedModel] = {}
        self._random = np.random.default_rng(0)
        self._ops: dict[int, list[Op]] = defaultdict(list)
        for op in (*models.ops, *models.callees):
            self._ops[op.subgraph].append(op)

    def invoke(self, key: str, inputs: Tensors) -> Tensors:
        entry, outputs = self._model.entries[key], self.shown.invoke(key, inputs)
        self.found.calls += 1
        self._audit(entry.subgraph, {tensor_key(entry.inputs[name]): inputs[name] for name in inputs} | outputs)
        return {name: outputs[tensor_key(index)] for name, index in entry.outputs.items()}

    def _audit(self, subgraph: int, tensors: Tensors) -> None:
        for op in self._ops[subgraph]:
            if op in self._models.callees:
                with contextlib.suppress(ModelError, Unauditable):  # Its ops then count as never reached.
                    self._follow(op, tensors)
            elif op not in self.found.faults and op not in self.found.omissions:
                try:
                    self._judge(op, tensors)
                    self.found.audited.add(op)
                except Unauditable as why:
                    self.found.omissions[op] = str(why)
                except ModelError:
                    self.found.omissions[op] = "the float kernel does not run on these inputs"

    def _follow(self, op: Op, tensors: Tensors) -> None:
        """Runs what a control-flow op ran, through the copies that show their tensors."""
        values = [tensors[key] if (key := tensor_key(one)) in tensors else self._constant(op, one) for one in op.inputs]
        first, last = self._models.callees[op][0], self._models.callees[op][-1]
        if op.code.name == "WHILE":
            for _ in range(_LOOP_ROUNDS):
                if not self._call(first, values)[0].all():
                    return
                values = self._call(last, values)
        elif op.code.name == "IF":
            self._call(first if values[0].all() else last, values[1:])
        else:
            self._call(first, values)

    def _constant(self, op: Op, index: int) -> np.ndarray:
        stored = rounded_constants(self._model, op.subgraph).get(index)
        if stored and stored.index != index:
            return read_constant(self._model, op.subgraph, stored).values
        return stored_values(self._model, self._model.tensor(op.subgraph, index))

    def _call(self, subgraph: int, values: list[np.ndarray]) -> list[np.ndarray]:
        graph = self._model.root.Subgraphs(subgraph)
        inputs = {tensor_key(graph.Inputs(position)): value for position, value in enumerate(values)}
        tensors = inputs | self.shown.invoke(subgraph_key(subgraph), inputs)
        self._audit(subgraph, tensors)
        return [tensors[tensor_key(graph.Outputs(position))] for position in range(graph.OutputsLength())]

    def _judge(self, op: Op, tensors: Tensors) -> None:
        """Where showing a result may have spoilt it, the op must go wrong by itself too, in each precision."""
        fault, steps = self._measure(op, tensors, self._device)
        for device in self._witnesses:
            if fault:
                results = self._by_itself(op, tensors, device)
                fault, steps = self._measure(op, tensors | results, device)
                if device is self._device:  # What the ops after it have really read.
                    tensors |= results
        self.found.worst_steps = max(self.found.worst_steps, steps)
        if fault and (earlier := self._unpacking_fault(op)):
            self.found.faults[earlier.op] = earlier
            raise Unauditable("its weights are unpacked wrongly")
        if fault:
            self.found.faults[op] = fault

    def _unpacking_fault(self, reader: Op) -> AuditFailure | None:
        """An op is run with those that unpack its weights, so the fault may be theirs."""
        for op in (one for one in self._cutter(reader.subgraph).supported([reader]) if one.code.name == "DEQUANTIZE"):
            with contextlib.suppress(Unauditable):
                if op is not reader and op.outputs[0] in rounded_constants(self._model, op.subgraph):
                    (actual,), expected = (
                        self._by_itself(op, {}, self._device).values(),
                        self._constant(op, *op.outputs),
                    )
                    error = absolute_error(expected, actual.reshape(expected.shape))
                    allowed = np.full_like(error, relative_tolerance("float32") * largest(finite_magnitude(expected)))
                    if (error > allowed).any():
                        tensor = self._model.tensor(op.subgraph, *op.outputs)
                        return self._fault(op, tensor, expected, actual.reshape(expected.shape), error, allowed)
        return None

    def _by_itself(self, op: Op, tensors: Tensors, device: Device) -> Tensors:
        try:
            if (device, op) not in self._parts:
                self._parts[device, op] = device.load(self._cutter(op.subgraph).cut([op], op.outputs))
            part = self._parts[device, op]
            inputs = {name: tensors[tensor_key(int(name))] for name in part.signatures[PART].inputs}
            return {tensor_key(int(name)): value for name, value in part.invoke(PART, inputs).items()}
        except (ModelError, Crash):
            raise Unauditable(f"{device.phrase} does not run it by itself") from None

    def _measure(self, op: Op, tensors: Tensors, device: Device) -> tuple[AuditFailure | None, float]:
        """Also gives its largest error, in steps."""
        entry, round_off = self._alone.signatures[op.position], relative_tolerance(device.precision or "float32")
        fault, steps = None, 0.0
        operands = {tensor_key(one.index): one for one in self._model.tensors_of(op, op.inputs)}
        inputs = {key: as_real(tensors[key], operands[key].spec()) for key in entry.inputs}
        run = functools.partial(self._alone.invoke, op.position)
        for key, exact in run(inputs).items():
            tensor = self._model.tensor(op.subgraph, int(key.removeprefix("T#")))
            if tensors[key].shape != exact.shape:
                fact = Fact(
                    "wrong_kernel_shape",
                    tensor=tensor.name,
                    index=tensor.index,
                    shape=tensors[key].shape,
                    right=exact.shape,
                )
                return AuditFailure("kernel", op, fact, np.inf, self.call), steps
            expected, actual = _clipped(tensor, exact), as_real(tensors[key], tensor.spec())
            error = absolute_error(expected, actual)
            # Integers cannot hold NaN, so whatever they hold instead is right.
            error = np.where(np.isnan(expected), 0, error) if tensor.is_quantized else error
            size = largest(finite_magnitude(expected)) if expected.dtype.kind == "f" else 0.0
            step = _step(op, tensor) if tensor.is_quantized else round_off * size
            allowed = np.zeros_like(error) + KERNEL_LSB * step
            if op.code.name in ("EQUAL", "NOT_EQUAL"):
                allowed = np.where(self._within_a_step(op, inputs), np.inf, allowed)
            # Inside, a kernel may round its inputs anew. What that can do is measured, until it explains the error.
            for _ in range(MOST_DRAWS):
                if (error <= allowed).all():
                    break
                nudged = {name: self._nudged(op, operands[name], value, round_off) for name, value in inputs.items()}
                moved = absolute_error(expected, _clipped(tensor, run(nudged)[key]))
                moved = np.where(np.isfinite(moved) | (expected.dtype.kind != "f"), moved, 0)
                moved = moved if tensor.is_quantized or expected.dtype.kind != "f" else moved.max(keepdims=True)
                allowed = np.maximum(allowed, KERNEL_LSB * step + NOISE_ALLOWANCE * moved)
            if (error > allowed).any():
                fault = self._fault(op, tensor, expected, actual, error, allowed)
            if tensor.is_quantized:
                steps = max(steps, largest(error) / tensor.scales[0])
        return fault, steps

    def _within_a_step(self, op: Op, inputs: Tensors) -> np.ndarray | bool:
        """Where its operands may be rounded to one value. No nudge makes them equal, as that does."""
        operands = self._model.tensors_of(op, op.inputs)
        if not all(one.is_quantized for one in operands):
            return False
        left, right = (
            inputs[key]
            if (key := tensor_key(one.index)) in inputs
            else as_real(self._constant(op, one.index), one.spec())
            for one in operands
        )
        apart = np.abs(left - right)
        return (apart > 0) & (apart < 0.99 * max(one.scales[0] for one in operands))

    def _nudged(self, op: Op, tensor: Tensor, values: np.ndarray, round_off: float) -> np.ndarray:
        """Within half a step. An op with integer weights quantizes a float input to 8 bits by its largest value."""
        if values.dtype.kind != "f":
            return values
        is_hybrid = any(one.is_quantized for one in self._model.tensors_of(op, op.inputs))
        share = 1 / np.iinfo(np.int8).max if is_hybrid else round_off
        step = _step(op, tensor) if tensor.is_quantized else share * largest(finite_magnitude(values))
        return np.asarray(values + step * (self._random.random(values.shape, np.float32) - 0.5), values.dtype)

    def _fault(self, op: Op, tensor: Tensor, *arrays: np.ndarray) -> AuditFailure:
        expected, actual, error, allowed = map(np.atleast_1d, arrays)
        at = np.unravel_index(np.where(error > allowed, error, 0).argmax(), error.shape)
        unit = tensor.scales[0] if tensor.is_quantized else 1.0
        sample, place = self.call.describe(), [int(one) for one in at]
        fact = Fact(
            "wrong_kernel",
            tensor=tensor.name,
            index=tensor.index,
            error=float(error[at] / unit),
            allowed=float(allowed[at] / unit),
            in_steps=tensor.is_quantized,
            example=Fact("kernel_example", sample=sample, at=place, actual=str(actual[at]), expected=str(expected[at])),
        )
        size = largest(finite_magnitude(expected)) or 1
        return AuditFailure("kernel", op, fact, float(error[at]) / size, self.call)


def _step(op: Op, tensor: Tensor) -> float:
    """As fine as the op resolves it."""
    return tensor.scales[0] * (2**8 if tensor.dtype == "int16" and op.code.name in _INTERPOLATING else 1)


def _clipped(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    return np.asarray(np.clip(values, *tensor.spec().real_range())) if tensor.is_quantized else values
