"""Audits kernels: compares each quantized op, as a device ran it, with the float op on the same inputs.

`make_op_models` builds the models for that, and `audit_kernels` runs them in the device's worker. To expose
intermediate tensors, each is made an output of the model. A delegate then fuses fewer ops, so a bug that needs such a
fusion shows only in the graph structure or the SQNR.
"""

import contextlib
import copy
import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tflite_testing._compare.thresholds import KERNEL_LSB, MAX_PERTURBED_RUNS, NOISE_ALLOWANCE
from tflite_testing._compare.values import absolute_error, finite_magnitude, largest, relative_tolerance
from tflite_testing._core.binding import Link
from tflite_testing._core.calls import Call
from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.findings import Fact
from tflite_testing._core.tensors import Tensors, as_real
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.protocol import Device, LoadedModel
from tflite_testing._inputs.schedule import FixedSchedule
from tflite_testing._run.session import AuditFailure
from tflite_testing._tflite.constants import Unauditable, read_constant, rounded_constants, stored_values
from tflite_testing._tflite.cutting import PART, Cutter
from tflite_testing._tflite.dataflow import COMPARISONS
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor, listed
from tflite_testing._tflite.float_model import in_float, readers
from tflite_testing._tflite.numerics import state_ops
from tflite_testing._tflite.writing import editable, pack_used, signature_def, table

# For each op that calls subgraphs, the names of the options that hold their indices.
CALLEES = {
    "WHILE": ("condSubgraphIndex", "bodySubgraphIndex"),
    "IF": ("thenSubgraphIndex", "elseSubgraphIndex"),
    "STABLEHLO_COMPOSITE": ("decompositionSubgraphIndex",),
}
_OPAQUE_TYPES = ("resource", "variant")  # Variables and tensor lists, which cannot be passed from call to call.
# These int16 kernels interpolate, in a table of 512 entries or with 10-bit weights, so they get the tolerance of int8.
_INTERPOLATING = (
    *("COS", "ELU", "EXP", "GELU", "HARD_SWISH", "LOG", "LOGISTIC", "LOG_SOFTMAX", "RESIZE_BILINEAR"),
    *("RSQRT", "SIN", "SOFTMAX", "SQRT", "TANH"),
)
_LOOP_ROUNDS = 4  # How many iterations of each WHILE loop are audited.


@dataclass(frozen=True)
class OpModels:
    """The two helper models with which the `ops` of `model` are audited.

    `exposed` has the model's own signatures, with the ops' tensors as extra outputs, and a signature for each subgraph
    that an op calls. `single_ops` has a signature for each audited op, which runs that op alone in float, and whose key
    is the op's position. In both, a tensor is named by the `tensor_key` of its index in `model`; only the inputs of the
    model's own signatures keep their names.

    `callees` has the subgraphs that each control-flow op calls. `omissions` says why an op cannot be audited.
    """

    model: Flatbuffer
    exposed: Flatbuffer
    single_ops: Flatbuffer
    ops: list[Op]
    callees: dict[Op, list[int]]
    omissions: dict[Op, str]


def tensor_key(index: int) -> str:
    return f"T#{index}"


def subgraph_key(index: int) -> str:
    return f"Subgraph#{index}"


def make_op_models(model: Flatbuffer, every_op: bool = False) -> OpModels:
    """Returns the helper models for auditing a model's quantized ops, or its other ops too with `every_op`.

    Raises Unauditable if they cannot be built.
    """
    stateful, ops, omissions = set(state_ops(model)), [], {}
    for subgraph in range(model.subgraph_count):
        rounded = rounded_constants(model, subgraph)
        for op in readers(model, subgraph)[1:]:
            tensors = model.tensors_of(op, op.inputs + op.outputs)
            is_quantized = any(tensor.is_quantized or tensor.index in rounded for tensor in tensors)
            if op.code.name in CALLEES or not (is_quantized or every_op):
                continue
            if op in stateful or any(tensor.dtype in _OPAQUE_TYPES for tensor in tensors):
                omissions[op] = "stateful ops cannot be run alone"
            elif model.is_narrowed_to_half:
                omissions[op] = "the rounding of a kernel that computes in float16 has no fixed bound"
            elif op.code.custom:
                omissions[op] = "a custom op has no float version to compare with"
            elif any(
                tensor.is_quantized and not tensor.spec().quantization and tensor.index not in rounded
                for tensor in tensors
            ):
                omissions[op] = "an activation has several scales"
            else:
                ops.append(op)
    tables = editable(model)
    callees = {op: _callees(model, tables, op) for op in model.all_ops() if op.code.name in CALLEES}
    callees = {op: called for op, called in callees.items() if called}
    return OpModels(
        model,
        _exposed_model(model, tables, [*ops, *callees], callees),
        _single_op_model(model, ops),
        ops,
        callees,
        omissions,
    )


def with_tensors_exposed(model: Flatbuffer, ops: list[Op]) -> Flatbuffer:
    """Returns a copy of the model whose signatures also return the tensors of `ops`, each under its `tensor_key`."""
    return _exposed_model(model, editable(model), ops, {})


def _constants(model: Flatbuffer) -> list[set[int]]:
    """Returns the tensor indices of each subgraph's constants, including -1, which marks an absent optional input."""
    return [
        {-1, *model.constants(subgraph), *rounded_constants(model, subgraph)}
        for subgraph in range(model.subgraph_count)
    ]


def _callees(model: Flatbuffer, tables: Any, op: Op) -> list[int]:
    """Returns the subgraphs that a control-flow op calls, or none if the op passes a variable or a tensor list."""
    if any(tensor.dtype in _OPAQUE_TYPES for tensor in model.tensors_of(op, op.inputs + op.outputs)):
        return []
    operator = tables.subgraphs[op.subgraph].operators[op.index]
    return [getattr(operator.builtinOptions or operator.builtinOptions2, name) for name in CALLEES[op.code.name]]


def _exposed_model(model: Flatbuffer, tables: Any, ops: list[Op], callees: dict[Op, list[int]]) -> Flatbuffer:
    """Returns `OpModels.exposed`, built by editing `tables`."""

    def expose(subgraph: int, graph: Any) -> dict[str, int]:
        wanted = tuple(index for op in ops if op.subgraph == subgraph for index in op.inputs + op.outputs)
        inputs = set(listed(graph.inputs))
        inner = [index for index in wanted if index not in inputs and index not in constants[subgraph]]
        graph.outputs = list(dict.fromkeys([*listed(graph.outputs), *inner]))
        return {tensor_key(index): index for index in graph.outputs}

    tables.signatureDefs, constants = [], _constants(model)
    # Each called subgraph is copied, since the op that calls the original expects a fixed number of outputs.
    for subgraph in sorted({callee for called in callees.values() for callee in called}):
        tables.subgraphs.append(graph := copy.copy(tables.subgraphs[subgraph]))
        inputs = {tensor_key(index): index for index in listed(graph.inputs)}
        key, position = subgraph_key(subgraph), len(tables.subgraphs) - 1
        tables.signatureDefs.append(signature_def(key, inputs, expose(subgraph, graph), position))
    for key, entry in model.entries.items():
        outputs = expose(entry.subgraph, tables.subgraphs[entry.subgraph])
        tables.signatureDefs.append(signature_def(key, entry.inputs, outputs, entry.subgraph))
    return pack_used(tables)


def _single_op_model(model: Flatbuffer, ops: list[Op]) -> Flatbuffer:
    """Returns `OpModels.single_ops`."""
    tables, constants = in_float(model), _constants(model)
    whole, tables.subgraphs, tables.signatureDefs = tables.subgraphs, [], []
    for op in ops:
        operator = copy.copy(whole[op.subgraph].operators[op.index])
        used = [index for index in dict.fromkeys(op.inputs + op.outputs) if index >= 0]
        new_index = {index: position for position, index in enumerate(used)} | {-1: -1}
        operator.inputs, operator.outputs = ([new_index[index] for index in side] for side in (op.inputs, op.outputs))
        operator.intermediates = None
        inputs, outputs = (
            {tensor_key(index): new_index[index] for index in side if index not in constants[op.subgraph]}
            for side in (op.inputs, op.outputs)
        )
        tables.signatureDefs.append(signature_def(op.position, inputs, outputs, len(tables.subgraphs)))
        tensors = [whole[op.subgraph].tensors[index] for index in used]
        sides = {"inputs": list(inputs.values()), "outputs": list(outputs.values())}
        tables.subgraphs.append(table("SubGraph", tensors=tensors, operators=[operator], **sides))
    return pack_used(tables)


@dataclass
class KernelFindings:
    """What the audit of the kernels found. `worst_steps` is the largest error of any op, in LSBs.

    `outputs` has the model's outputs in each call, if they were asked for.
    """

    audited: set[Op] = field(default_factory=set)
    worst_steps: float = 0.0
    calls: int = 0
    failures: dict[Op, AuditFailure] = field(default_factory=dict)
    omissions: dict[Op, str] = field(default_factory=dict)
    outputs: dict[Call, Tensors] = field(default_factory=dict)


def audit_kernels(
    device: Device, models: OpModels, links: dict[str, Link], schedules: list[FixedSchedule], keeps_outputs: bool
) -> KernelFindings:
    """Runs the schedules on a device, and checks each quantized op against the float op on the same inputs.

    A sample that is not a normal input is skipped if the model rejects it.
    """
    audit = KernelAudit(device, models)
    for number, schedule in enumerate(schedules):
        if number:
            audit.exposed.reset()
        latest: dict[str, Tensors] = {}
        for call in schedule.sequence:
            audit.call, key = call, call.signature
            try:
                latest[key] = links[key].invoke(audit.invoke, schedule.fed_inputs(call, latest))
            except ModelError:
                if call.ordinary:
                    raise
                break
            if keeps_outputs:
                audit.found.outputs[call] = latest[key]
    return audit.found


class KernelAudit:
    """Runs a model on a device call by call, and collects in `found` what its ops get wrong."""

    call: Call  # The current call.

    def __init__(self, device: Device, models: OpModels) -> None:
        self._models, self._model, self.found = models, models.model, KernelFindings()
        # A long sum in float16 is off by several LSBs, so the same kernels are audited in float32 if possible.
        self._device = device.in_float32() or device
        by_precision = {variant.precision: variant for variant in (self._device, device)}
        self._confirming_devices = list(by_precision.values()) if device.sensitive_to_extra_outputs else []
        self.exposed = self._device.load(models.exposed)
        self._single_ops = BuiltinKernels(device.options).load(models.single_ops)
        self._cutter = functools.cache(functools.partial(Cutter, self._model))
        self._isolated_ops: dict[tuple[Device, Op], LoadedModel] = {}
        self._random = np.random.default_rng(0)
        self._ops: dict[int, list[Op]] = defaultdict(list)
        for op in (*models.ops, *models.callees):
            self._ops[op.subgraph].append(op)

    def invoke(self, key: str, inputs: Tensors) -> Tensors:
        """Runs one signature, audits the ops that it ran, and returns the model's own outputs."""
        entry, outputs = self._model.entries[key], self.exposed.invoke(key, inputs)
        self.found.calls += 1
        self._audit_subgraph(
            entry.subgraph, {tensor_key(entry.inputs[name]): inputs[name] for name in inputs} | outputs
        )
        return {name: outputs[tensor_key(index)] for name, index in entry.outputs.items()}

    def _audit_subgraph(self, subgraph: int, tensors: Tensors) -> None:
        for op in self._ops[subgraph]:
            if op in self._models.callees:
                with contextlib.suppress(ModelError, Unauditable):  # Its ops then count as never reached.
                    self._audit_callees(op, tensors)
            elif op not in self.found.failures and op not in self.found.omissions:
                try:
                    self._audit_op(op, tensors)
                    self.found.audited.add(op)
                except Unauditable as why:
                    self.found.omissions[op] = str(why)
                except ModelError:
                    if self.call.ordinary:
                        self.found.omissions[op] = "the float kernel does not run on these inputs"

    def _audit_callees(self, op: Op, tensors: Tensors) -> None:
        """Audits the subgraphs that a control-flow op ran, by running their copies with exposed tensors."""
        values = [
            tensors[key] if (key := tensor_key(index)) in tensors else self._constant(op, index) for index in op.inputs
        ]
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
        return stored_values(self._model, self._model.tensor(op.subgraph, index), op.subgraph)

    def _call(self, subgraph: int, values: list[np.ndarray]) -> list[np.ndarray]:
        """Runs and audits a called subgraph, and returns its outputs."""
        graph = self._model.root.Subgraphs(subgraph)
        inputs = {tensor_key(graph.Inputs(position)): value for position, value in enumerate(values)}
        tensors = inputs | self.exposed.invoke(subgraph_key(subgraph), inputs)
        self._audit_subgraph(subgraph, tensors)
        return [tensors[tensor_key(graph.Outputs(position))] for position in range(graph.OutputsLength())]

    def _audit_op(self, op: Op, tensors: Tensors) -> None:
        """Audits one op on one call, and records its error and any failure.

        On some devices, exposing a tensor can itself corrupt it. There, a failure counts only if the op also fails when
        it runs in isolation, in each precision.
        """
        failure, steps = self._measure(op, tensors, self._device)
        for device in self._confirming_devices:
            if failure:
                results = self._run_in_isolation(op, tensors, device)
                failure, steps = self._measure(op, tensors | results, device)
                if device is self._device:  # These are the values that the later ops really read.
                    tensors |= results
        self.found.worst_steps = max(self.found.worst_steps, steps)
        if failure and (upstream := self._dequantize_failure(op)):
            self.found.failures[upstream.op] = upstream
            raise Unauditable("its weights are dequantized wrongly")
        if failure:
            self.found.failures[op] = failure

    def _dequantize_failure(self, reader: Op) -> AuditFailure | None:
        """Returns the failure of a DEQUANTIZE op that feeds weights to `reader`, since that would be the real cause."""
        for op in (
            support
            for support in self._cutter(reader.subgraph).supported([reader])
            if support.code.name == "DEQUANTIZE"
        ):
            with contextlib.suppress(Unauditable):
                if op is not reader and op.outputs[0] in rounded_constants(self._model, op.subgraph):
                    (actual,) = self._run_in_isolation(op, {}, self._device).values()
                    expected = self._constant(op, *op.outputs)
                    error = absolute_error(expected, actual.reshape(expected.shape))
                    allowed = np.full_like(error, relative_tolerance("float32") * largest(finite_magnitude(expected)))
                    if (error > allowed).any():
                        tensor = self._model.tensor(op.subgraph, *op.outputs)
                        return self._failure(op, tensor, expected, actual.reshape(expected.shape), error, allowed)
        return None

    def _run_in_isolation(self, op: Op, tensors: Tensors, device: Device) -> Tensors:
        """Runs an op in isolation on a device, and returns its outputs."""
        try:
            if (device, op) not in self._isolated_ops:
                self._isolated_ops[device, op] = device.load(self._cutter(op.subgraph).cut([op], op.outputs))
            part = self._isolated_ops[device, op]
            inputs = {name: tensors[tensor_key(int(name))] for name in part.signatures[PART].inputs}
            return {tensor_key(int(name)): value for name, value in part.invoke(PART, inputs).items()}
        except (ModelError, Crash):
            raise Unauditable(f"{device.phrase} cannot run it in isolation") from None

    def _measure(self, op: Op, tensors: Tensors, device: Device) -> tuple[AuditFailure | None, float]:
        """Compares an op's outputs with the float op's. Returns the failure, if any, and the largest error in LSBs.

        An op may be off by one LSB, plus twice the change that perturbing its inputs within half an LSB causes. So the
        worst op of a passing audit can be many LSBs off.
        """
        entry, round_off = self._single_ops.signatures[op.position], relative_tolerance(device.precision or "float32")
        failure, steps = None, 0.0
        operands = {tensor_key(operand.index): operand for operand in self._model.tensors_of(op, op.inputs)}
        inputs = {key: as_real(tensors[key], operands[key].spec()) for key in entry.inputs}
        run = functools.partial(self._single_ops.invoke, op.position)
        if not self.call.ordinary and not all(map(_is_finite, inputs.values())):
            return None, steps  # A dynamic-range op cannot quantize such an input.
        for key, exact in run(inputs).items():
            tensor = self._model.tensor(op.subgraph, int(key.removeprefix("T#")))
            if tensors[key].shape != exact.shape:
                fact = Fact(
                    "wrong_kernel_shape",
                    tensor=tensor.short_name,
                    index=tensor.index,
                    shape=tensors[key].shape,
                    right=exact.shape,
                )
                return AuditFailure("kernel", op, fact, np.inf, self.call), steps
            expected, actual = _clipped(tensor, exact), as_real(tensors[key], tensor.spec())
            error = absolute_error(expected, actual)
            # Integers cannot represent NaN, so any value is accepted there.
            error = np.where(np.isnan(expected), 0, error) if tensor.is_quantized else error
            if not self.call.ordinary and expected.dtype.kind == "f":  # Kernels differ in how they overflow.
                error = np.where(np.isfinite(expected), error, 0)
            size = largest(finite_magnitude(expected)) if expected.dtype.kind == "f" else 0.0
            step = _lsb(op, tensor) if tensor.is_quantized else round_off * size
            allowed = np.zeros_like(error) + KERNEL_LSB * step
            if op.code.name in COMPARISONS:
                allowed = np.where(self._within_one_lsb(op, inputs), np.inf, allowed)
            # A kernel may requantize its inputs. Perturbed runs measure the effect, until that explains the error.
            for _ in range(MAX_PERTURBED_RUNS):
                if (error <= allowed).all():
                    break
                perturbed = {
                    name: self._perturbed(op, operands[name], value, round_off) for name, value in inputs.items()
                }
                change = absolute_error(expected, _clipped(tensor, run(perturbed)[key]))
                change = np.where(np.isfinite(change) | (expected.dtype.kind != "f"), change, 0)
                if expected.dtype.kind == "f" and not tensor.is_quantized:
                    change = change.max(keepdims=True)
                allowed = np.maximum(allowed, KERNEL_LSB * step + NOISE_ALLOWANCE * change)
            if (error > allowed).any():
                failure = self._failure(op, tensor, expected, actual, error, allowed)
            if tensor.is_quantized:
                steps = max(steps, largest(error) / tensor.scales[0])
        return failure, steps

    def _within_one_lsb(self, op: Op, inputs: Tensors) -> np.ndarray | bool:
        """Returns where the two operands of a comparison differ by less than one LSB, and so may round to one value.

        Random perturbation would never make them exactly equal, so this case needs its own allowance.
        """
        operands = self._model.tensors_of(op, op.inputs)
        if not all(operand.is_quantized for operand in operands):
            return False
        left, right = (
            inputs[key]
            if (key := tensor_key(operand.index)) in inputs
            else as_real(self._constant(op, operand.index), operand.spec())
            for operand in operands
        )
        apart = np.abs(left - right)
        return (apart > 0) & (apart < 0.99 * max(operand.scales[0] for operand in operands))

    def _perturbed(self, op: Op, tensor: Tensor, values: np.ndarray, round_off: float) -> np.ndarray:
        """Returns an op's input values, randomly perturbed by up to half an LSB.

        For the float input of a dynamic-range op, which quantizes it to 8 bits as it runs, the largest value sets the
        LSB. Any other float input is perturbed by round-off.
        """
        if values.dtype.kind != "f":
            return values
        is_hybrid = any(operand.is_quantized for operand in self._model.tensors_of(op, op.inputs))
        fraction = 1 / np.iinfo(np.int8).max if is_hybrid else round_off
        step = _lsb(op, tensor) if tensor.is_quantized else fraction * largest(finite_magnitude(values))
        return np.asarray(values + step * (self._random.random(values.shape, np.float32) - 0.5), values.dtype)

    def _failure(
        self, op: Op, tensor: Tensor, expected: np.ndarray, actual: np.ndarray, error: np.ndarray, allowed: np.ndarray
    ) -> AuditFailure:
        expected, actual, error, allowed = map(np.atleast_1d, (expected, actual, error, allowed))
        at = np.unravel_index(np.where(error > allowed, error, 0).argmax(), error.shape)
        unit = tensor.scales[0] if tensor.is_quantized else 1.0
        sample, indices = self.call.describe(), [int(index) for index in at]
        fact = Fact(
            "wrong_kernel",
            tensor=tensor.short_name,
            index=tensor.index,
            error=float(error[at] / unit),
            allowed=float(allowed[at] / unit),
            in_steps=tensor.is_quantized,
            example=Fact(
                "kernel_example", sample=sample, at=indices, actual=str(actual[at]), expected=str(expected[at])
            ),
        )
        size = largest(finite_magnitude(expected)) or 1
        return AuditFailure("kernel", op, fact, float(error[at]) / size, self.call)


def _lsb(op: Op, tensor: Tensor) -> float:
    """Returns the LSB to which an op resolves a tensor: its scale, or 256 times that in an interpolating int16 op."""
    return tensor.scales[0] * (2**8 if tensor.dtype == "int16" and op.code.name in _INTERPOLATING else 1)


def _is_finite(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())


def _clipped(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    return np.asarray(np.clip(values, *tensor.spec().real_range())) if tensor.is_quantized else values
