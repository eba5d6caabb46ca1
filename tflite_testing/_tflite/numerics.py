"""Reads from a converted model how it computes each output: in what precision, and whether from floats.

The rule for an output follows from the file and not from the flags, so an output that no quantized tensor reaches is
held to the strict float rule in every mode.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tflite_testing._core.calls import Slot
from tflite_testing._core.tensors import is_inexact
from tflite_testing._tflite.constants import HALF_TYPES, rounded_constants
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor

_NATIVE_HALF = "native half"
_FINEST_TO_COARSEST = (None, _NATIVE_HALF, "float16", "dynamic", "int16x8", "int8")
_STREAM_OPS = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
_SHAPE_OPS = ("SHAPE", "RANK")
_CALLING_OPS = ("WHILE", "IF", "STABLEHLO_WHILE", "STABLEHLO_COMPOSITE", "STABLEHLO_CASE")
_MOVING_OPS = ("CAST", "DEPTH_TO_SPACE", "EXPAND_DIMS", "RESHAPE", "SLICE", "SQUEEZE", "STRIDED_SLICE", "TRANSPOSE")
_STATE_OPS = ("ASSIGN_VARIABLE", "FlexAssignVariableOp", "FlexAssignAddVariableOp")
_VALUE_KEEPING_OPS = (*_MOVING_OPS, "CONCATENATION", "MAXIMUM", "MINIMUM", "PACK")


@dataclass(frozen=True)
class Numerics:
    """How the converted model arrives at an output.

    `quantization` is None, float16, dynamic (integer weights), int16x8 or int8.
    `from_floats` says how an output of whole numbers depends on floats: None, "choice" (an argmax, a comparison),
    "rounding" (a cast is its last step) or "arithmetic" (integer ops follow a cast).
    `random` says that it holds random numbers: with a seed, the first call's are TensorFlow's, and later ones are not.
    """

    quantization: str | None = None
    from_floats: str | None = None
    random: bool = False

    @property
    def calibrated(self) -> bool:
        """Integer activations saturate outside the range that they were calibrated on, by design."""
        return self.quantization in ("int8", "int16x8")


def output_numerics(
    model: Flatbuffer, device_precision: str | None = None, exact_weights: bool = False
) -> dict[str, dict[str, Numerics]]:
    """By signature key and output name. A device that computes floats in less than float32 coarsens them all.

    With `exact_weights` the reference has the same rounded weights, and the model rounds nothing else.
    """
    tensors = [model.tensors(subgraph) for subgraph in range(model.subgraph_count)]
    entry_graphs = {entry.subgraph for entry in model.entries.values()}
    inner = [_trace(model.ops(index), graph, set()) for index, graph in enumerate(tensors) if index not in entry_graphs]
    # Which subgraph an op calls, or what was stored in a variable, is not followed: any of them might be.
    called = _coarsest(one.quantization for traced in inner for one in traced)
    assigning = [index for index in entry_graphs if any(op.code.name == "ASSIGN_VARIABLE" for op in model.ops(index))]
    stored = (one.quantization for index in assigning for one in _trace(model.ops(index), tensors[index], set()))
    called = _coarsest([called, *stored])
    by_key = {}
    for key, entry in model.entries.items():
        graph = tensors[entry.subgraph]
        traced = _trace(model.ops(entry.subgraph), graph, set(entry.inputs.values()), called)
        traced = [replace(one, quantization=None) for one in traced] if exact_weights else traced
        by_key[key] = {
            name: _final(traced[index], graph[index], device_precision) for name, index in entry.outputs.items()
        }
    return by_key


def state_ops(model: Flatbuffer) -> list[Op]:
    """Those that leave something behind for the next call."""
    return [
        op
        for op in model.all_ops()
        if op.code.name in _STATE_OPS or any(one.is_variable for one in model.tensors_of(op, op.inputs))
    ]


def keeps_state(model: Flatbuffer) -> bool:
    """Whether a call may depend on those before it, also through random numbers or a custom op."""
    names = [code.name for code in model.op_codes]
    is_opaque = any(code.custom for code in model.op_codes)
    return is_opaque or bool(state_ops(model)) or any(name in (*_STREAM_OPS, "MULTINOMIAL") for name in names)


def rounds_alike(model: Flatbuffer, other: Flatbuffer) -> bool:
    """Whether both compute in float, on weights that are rounded to the same grids."""

    def grids(one: Flatbuffer) -> list[tuple[object, ...]] | None:
        in_integers = any(not kernel.startswith("DEQUANTIZE") for kernel in count_kernels(one)[1])
        if in_integers or any(code.name == "QUANTIZE" for code in one.op_codes):
            return None
        stored = {tensor for graph in range(one.subgraph_count) for tensor in rounded_constants(one, graph).values()}
        return sorted((tensor.dtype, tensor.shape, len(tensor.scales), tensor.has_scale_tensor) for tensor in stored)

    return bool(grids(model)) and grids(model) == grids(other)


def is_fake_quantizing(kernel: str) -> bool:
    return "FAKE_QUANT" in kernel or kernel.startswith(("FlexFakeQuant", "FlexQuantizeAndDequantize"))


def is_rounded(model: Flatbuffer) -> bool:
    """Whether it has a quantized tensor, or weights of half precision."""
    return any(code.name == "DEQUANTIZE" for code in model.op_codes) or any(
        one.is_quantized for one in model.all_tensors()
    )


def outputs_reached(model: Flatbuffer, op: Op) -> set[Slot]:
    """The signatures' outputs on which an op may have an effect."""
    entries = {key: entry for key, entry in model.entries.items() if entry.subgraph == op.subgraph}
    reached = set(op.outputs or op.inputs)
    for later in model.ops(op.subgraph)[op.index :]:
        if reached.intersection(later.inputs):
            reached.update(later.outputs)
            entries = entries if later.outputs else {}  # It leaves state behind.
    if not entries:
        return {(key, name) for key, entry in model.entries.items() for name in entry.outputs}
    return {(key, name) for key, entry in entries.items() for name, index in entry.outputs.items() if index in reached}


def count_kernels(model: Flatbuffer) -> tuple[dict[str, int], dict[str, int]]:
    """How often each op occurs, and each that computes on quantized tensors, as "CONV_2D (int8)"."""
    quantized: Counter[str] = Counter()
    for op in model.all_ops():
        inputs = model.tensors_of(op, op.inputs)
        coded = [tensor for tensor in inputs if tensor.is_quantized]
        if op.code.name == "DEQUANTIZE" and (inputs[0].dtype in HALF_TYPES or len(model.data(inputs[0].buffer))):
            quantized[f"DEQUANTIZE ({inputs[0].dtype} weights)"] += 1
        elif coded and op.code.name not in ("QUANTIZE", "DEQUANTIZE"):
            hybrid = any(is_inexact(tensor.dtype) for tensor in model.tensors_of(op, op.outputs))
            quantized[f"{op.code.name} ({coded[0].dtype}{' weights' if hybrid else ''})"] += 1
    return dict(Counter(op.code.name for op in model.all_ops()).most_common()), dict(quantized.most_common())


def _trace(ops: list[Op], tensors: list[Tensor], graph_inputs: set[int], called: str | None = None) -> list[Numerics]:
    computed = graph_inputs | {index for op in ops for index in op.outputs}
    traced = [Numerics(_own_quantization(tensor, tensor.index in computed)) for tensor in tensors]
    for op in ops:
        inputs = [] if op.code.name in _SHAPE_OPS else [index for index in op.inputs if index >= 0]
        kinds = [traced[index].quantization for index in inputs]
        if op.code.name in (*_CALLING_OPS, "READ_VARIABLE"):
            kinds.append(called)
        if is_fake_quantizing(op.code.name):
            kinds.append("int8")
        if op.code.name == "DEQUANTIZE" and tensors[inputs[0]].dtype in HALF_TYPES:
            kinds.append("float16")
        operands = [traced[index] for index in inputs]
        origin = _origin(op, [tensors[index] for index in inputs], operands)
        random = op.code.name in _STREAM_OPS or any(one.random for one in operands)
        for index in op.outputs:
            half = _NATIVE_HALF if tensors[index].dtype in HALF_TYPES else None
            quantization = _coarsest([*kinds, traced[index].quantization, half])
            traced[index] = Numerics(
                quantization, _float_origin(op, operands) if is_inexact(tensors[index].dtype) else origin, random
            )
    return traced


def _origin(op: Op, inputs: list[Tensor], operands: list[Numerics]) -> str | None:
    if any(is_inexact(tensor.dtype) or tensor.is_quantized for tensor in inputs):
        return "rounding" if op.code.name in ("CAST", "QUANTIZE") else "choice"
    origins = {one.from_floats for one in operands} - {None}
    if "choice" in origins or not origins:
        return "choice" if origins else None
    return "rounding" if origins == {"rounding"} and op.code.name in _VALUE_KEEPING_OPS else "arithmetic"


def _float_origin(op: Op, operands: list[Numerics]) -> str | None:
    """Labels, masks and rounded values that are stored as floats flip as integers do."""
    if op.code.name in ("ROUND", "FLOOR", "CEIL"):
        return "rounding"
    return operands[0].from_floats if operands and op.code.name in _MOVING_OPS else None


def _final(traced: Numerics, output: Tensor, device_precision: str | None) -> Numerics:
    quantization = traced.quantization
    if quantization == _NATIVE_HALF:  # The source computes in it too. A half output has a float tolerance of its own.
        quantization = None if output.dtype in HALF_TYPES else "float16"
    if is_inexact(output.dtype) or traced.from_floats:
        quantization = _coarsest([quantization, device_precision])
    return Numerics(quantization, "rounding" if output.is_quantized else traced.from_floats, traced.random)


def _own_quantization(tensor: Tensor, is_activation: bool) -> str | None:
    if not tensor.is_quantized:
        return None
    if not is_activation:
        return "dynamic"
    return "int16x8" if tensor.dtype == "int16" else "int8"


def _coarsest(kinds: Iterable[str | None]) -> str | None:
    return max(kinds, key=_FINEST_TO_COARSEST.index, default=None)
