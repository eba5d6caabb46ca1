"""Works out from a TFLite file how each output is computed: in what precision, and whether from floats.

The comparison rule for an output depends on the file and not on the flags. An output that depends on no quantized
tensor therefore gets the strict float rule in every mode.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tflite_testing._core.calls import Slot
from tflite_testing._core.tensors import is_inexact
from tflite_testing._tflite.constants import HALF_TYPES, is_rounded_tensor, rounded_constants
from tflite_testing._tflite.flatbuffer import EntryPoint, Flatbuffer, Op, Tensor

_NATIVE_HALF = "native half"
_FINEST_TO_COARSEST = (None, _NATIVE_HALF, "float16", "dynamic", "int16x8", "int8")
_RANDOM_STREAM_OPS = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
SHAPE_OPS = ("SHAPE", "RANK")
# The output of these ops is in the same units as each operand, so its range must cover the largest operand.
JOINING_OPS = (
    *("ADD", "ADD_N", "CONCATENATION", "DYNAMIC_UPDATE_SLICE", "MAXIMUM", "MINIMUM", "PACK", "PADV2"),
    *("SELECT", "SELECT_V2", "SUB"),
)
_CALLING_OPS = ("WHILE", "IF", "STABLEHLO_WHILE", "STABLEHLO_COMPOSITE", "STABLEHLO_CASE")
_DATA_MOVEMENT_OPS = (
    "CAST",
    "DEPTH_TO_SPACE",
    "EXPAND_DIMS",
    "RESHAPE",
    "SLICE",
    "SQUEEZE",
    "STRIDED_SLICE",
    "TRANSPOSE",
)
_TOP_K_OPS = ("TOPK_V2", "FlexTopKV2")
# The ops for non-maximum suppression, each with the number of batch axes before its rows.
_SUPPRESSING_OPS = {
    **dict.fromkeys(("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"), 0),
    **{f"FlexNonMaxSuppression{version}": 0 for version in ("V2", "V3", "V4", "V5")},
    **dict.fromkeys(("TFLite_Detection_PostProcess", "FlexCombinedNonMaxSuppression"), 1),
}
_STATE_OPS = ("ASSIGN_VARIABLE", "FlexAssignVariableOp", "FlexAssignAddVariableOp")
_VALUE_KEEPING_OPS = (*_DATA_MOVEMENT_OPS, "CONCATENATION", "MAXIMUM", "MINIMUM", "PACK")


@dataclass(frozen=True)
class Ranking:
    """An op that selects rows and sorts them by score: a top-k, or a non-maximum suppression if it `suppresses`.

    `op` is its index. It gives `rows` rows, if that number is fixed, for each element of the first `batch_axes` axes.
    """

    op: int
    rows: int | None
    batch_axes: int = 0
    suppresses: bool = False


@dataclass(frozen=True)
class Numerics:
    """How the converted model computes an output.

    `quantization` is None, float16, dynamic (integer weights), int16x8 or int8.

    `from_floats` says how an output of whole numbers depends on floats: None, "choice" (an argmax or a comparison),
    "rounding" (a cast is its last step) or "arithmetic" (integer ops follow a cast).

    `random` means that it depends on random numbers. With a seed, those match TensorFlow's in the first call only.

    `ranking` is the last op before the output that sorts rows by score.

    `is_cache` means that it is a decoder's cache, and `beside_cache` that its signature has one.
    """

    quantization: str | None = None
    from_floats: str | None = None
    random: bool = False
    ranking: Ranking | None = None
    is_cache: bool = False
    beside_cache: bool = False

    @property
    def calibrated(self) -> bool:
        """Whether the output depends on integer activations, which saturate outside their calibrated range."""
        return self.quantization in ("int8", "int16x8")


def output_numerics(
    model: Flatbuffer, device_precision: str | None = None, exact_weights: bool = False
) -> dict[str, dict[str, Numerics]]:
    """Returns how each output is computed, by signature key and output name.

    `device_precision` is that of a device that computes floats in less than float32, and limits every output that
    depends on floats. `exact_weights` means that the reference has the same rounded weights, and that the model rounds
    nothing else, so its quantization is ignored.
    """
    tensors = [model.tensors(subgraph) for subgraph in range(model.subgraph_count)]
    device_precision = device_precision or ("float16" if model.is_narrowed_to_half else None)
    entry_graphs = {entry.subgraph for entry in model.entries.values()}
    # Subgraph calls and variables are not traced exactly. They get the coarsest precision that any of them may have.
    called = _coarsest(
        numerics.quantization
        for index, graph in enumerate(tensors)
        if index not in entry_graphs or any(op.code.name == "ASSIGN_VARIABLE" for op in model.ops(index))
        for numerics in _trace(model.ops(index), graph, set())
    )
    by_key = {}
    for key, entry in model.entries.items():
        graph = tensors[entry.subgraph]
        traced = _trace(model.ops(entry.subgraph), graph, set(entry.inputs.values()), called)
        if exact_weights:
            traced = [replace(numerics, quantization=None) for numerics in traced]
        by_key[key] = {
            name: _for_output(traced[index], graph[index], device_precision) for name, index in entry.outputs.items()
        }
        if caches := _caches(model, entry):
            by_key[key] = {
                name: replace(numerics, is_cache=name in caches, beside_cache=True)
                for name, numerics in by_key[key].items()
            }
    return by_key


def _caches(model: Flatbuffer, entry: EntryPoint) -> set[str]:
    """Returns the outputs that are an input with new positions written into it, in a signature that has attention."""
    ops, inputs = model.ops(entry.subgraph), set(entry.inputs.values())
    if not any(op.code.name in ("SOFTMAX", "STABLEHLO_COMPOSITE") for op in ops):
        return set()
    updated = {op.outputs[0] for op in ops if op.code.name == "DYNAMIC_UPDATE_SLICE" and op.inputs[0] in inputs}
    # A composite op hides the update, but its exporter gives the input and the output one name.
    return {
        name for name, index in entry.outputs.items() if index in updated or ("cache" in name and name in entry.inputs)
    }


def state_ops(model: Flatbuffer) -> list[Op]:
    """Returns the ops that write state that lasts until the next call."""
    return [
        op
        for op in model.all_ops()
        if op.code.name in _STATE_OPS or any(tensor.is_variable for tensor in model.tensors_of(op, op.inputs))
    ]


def keeps_state(model: Flatbuffer) -> bool:
    """Returns whether a call may depend on earlier calls, through variables, random numbers or a custom op."""
    names = [code.name for code in model.op_codes]
    has_custom_ops = any(code.custom for code in model.op_codes)
    return (
        has_custom_ops or bool(state_ops(model)) or any(name in (*_RANDOM_STREAM_OPS, "MULTINOMIAL") for name in names)
    )


def have_same_weight_rounding(model: Flatbuffer, other: Flatbuffer) -> bool:
    """Returns whether both models compute in float, on weights that are rounded to the same types and granularity."""

    def weight_formats(flatbuffer: Flatbuffer) -> list[tuple[object, ...]] | None:
        """Returns the type, shape and granularity of each rounded constant, or None if any op computes in integers."""
        in_integers = any(not kernel.startswith("DEQUANTIZE") for kernel in count_kernels(flatbuffer)[1])
        if in_integers or any(code.name == "QUANTIZE" for code in flatbuffer.op_codes):
            return None
        stored = {
            tensor
            for graph in range(flatbuffer.subgraph_count)
            for tensor in rounded_constants(flatbuffer, graph).values()
        }
        return sorted((tensor.dtype, tensor.shape, len(tensor.scales), tensor.has_scale_tensor) for tensor in stored)

    return bool(weight_formats(model)) and weight_formats(model) == weight_formats(other)


def is_fake_quantizing(kernel: str) -> bool:
    """Returns whether the op type simulates quantization on float values, as FakeQuant does."""
    return "FAKE_QUANT" in kernel or kernel.startswith(("FlexFakeQuant", "FlexQuantizeAndDequantize"))


def is_rounded(model: Flatbuffer) -> bool:
    """Returns whether the model is quantized in any way: it has a quantized tensor or half-precision weights."""
    return any(code.name == "DEQUANTIZE" for code in model.op_codes) or any(
        is_rounded_tensor(model, tensor) for tensor in model.all_tensors()
    )


def outputs_reached(model: Flatbuffer, op: Op) -> set[Slot]:
    """Returns the (signature key, output name) of every model output that the op may affect."""
    entries = {key: entry for key, entry in model.entries.items() if entry.subgraph == op.subgraph}
    reached = set(op.outputs or op.inputs)
    for later in model.ops(op.subgraph)[op.index :]:
        if reached.intersection(later.inputs):
            reached.update(later.outputs)
            entries = entries if later.outputs else {}  # An op without outputs writes state, which any output may read.
    if not entries:
        return {(key, name) for key, entry in model.entries.items() for name in entry.outputs}
    return {(key, name) for key, entry in entries.items() for name, index in entry.outputs.items() if index in reached}


def count_kernels(model: Flatbuffer) -> tuple[dict[str, int], dict[str, int]]:
    """Returns two counts by op type: of all ops, and of those on quantized tensors, keyed like "CONV_2D (int8)"."""
    quantized: Counter[str] = Counter()
    for op in model.all_ops():
        inputs = model.tensors_of(op, op.inputs)
        quantized_inputs = [tensor for tensor in inputs if tensor.is_quantized]
        if op.code.name == "DEQUANTIZE" and (inputs[0].dtype in HALF_TYPES or len(model.data(inputs[0].buffer))):
            quantized[f"DEQUANTIZE ({inputs[0].dtype} weights)"] += 1
        elif quantized_inputs and op.code.name not in ("QUANTIZE", "DEQUANTIZE"):
            hybrid = any(is_inexact(tensor.dtype) for tensor in model.tensors_of(op, op.outputs))
            quantized[f"{op.code.name} ({quantized_inputs[0].dtype}{' weights' if hybrid else ''})"] += 1
    return dict(Counter(op.code.name for op in model.all_ops()).most_common()), dict(quantized.most_common())


def _trace(ops: list[Op], tensors: list[Tensor], graph_inputs: set[int], called: str | None = None) -> list[Numerics]:
    """Propagates numerics through a subgraph, and returns those of every tensor, by index.

    `called` is the precision to assume for the results of subgraph calls and variable reads.
    """
    computed = graph_inputs | {index for op in ops for index in op.outputs}
    traced = [Numerics(_own_quantization(tensor, tensor.index in computed)) for tensor in tensors]
    for op in ops:
        inputs = [] if op.code.name in SHAPE_OPS else [index for index in op.inputs if index >= 0]
        kinds = [traced[index].quantization for index in inputs]
        if op.code.name in (*_CALLING_OPS, "READ_VARIABLE"):
            kinds.append(called)
        if is_fake_quantizing(op.code.name):
            kinds.append("int8")
        if op.code.name == "DEQUANTIZE" and tensors[inputs[0]].dtype in HALF_TYPES:
            kinds.append("float16")
        operands = [traced[index] for index in inputs]
        origin = _integer_origin(op, [tensors[index] for index in inputs], operands)
        random = op.code.name in _RANDOM_STREAM_OPS or any(operand.random for operand in operands)
        ranking = _ranking(op, tensors, operands)
        for index in op.outputs:
            half = _NATIVE_HALF if tensors[index].dtype in HALF_TYPES else None
            quantization = _coarsest([*kinds, traced[index].quantization, half])
            from_floats = _float_origin(op, operands) if is_inexact(tensors[index].dtype) else origin
            traced[index] = Numerics(quantization, from_floats, random, ranking)
    return traced


def _ranking(op: Op, tensors: list[Tensor], operands: list[Numerics]) -> Ranking | None:
    """Returns `Numerics.ranking` for an op's outputs."""
    if op.code.name in _TOP_K_OPS:
        *batch, rows = tensors[op.outputs[0]].shape or (None,)
        return Ranking(op.index, rows, 0 if set(batch) <= {1} else len(batch))
    if (batch_axes := _SUPPRESSING_OPS.get(op.code.name)) is not None:
        return Ranking(op.index, None, batch_axes, suppresses=True)
    rankings = (operand.ranking for operand in operands if operand.ranking)
    return max(rankings, key=lambda ranking: ranking.op, default=None)


def _integer_origin(op: Op, inputs: list[Tensor], operands: list[Numerics]) -> str | None:
    """Returns `Numerics.from_floats` for an op's outputs that are not floats."""
    if any(is_inexact(tensor.dtype) or tensor.is_quantized for tensor in inputs):
        return "rounding" if op.code.name in ("CAST", "QUANTIZE") else "choice"
    origins = {operand.from_floats for operand in operands} - {None}
    if not origins:
        return None
    if "choice" in origins:
        return "choice"
    return "rounding" if origins == {"rounding"} and op.code.name in _VALUE_KEEPING_OPS else "arithmetic"


def _float_origin(op: Op, operands: list[Numerics]) -> str | None:
    """Returns `Numerics.from_floats` for an op's float outputs.

    Labels, masks and rounded values can flip like integers, even when they are stored as floats.
    """
    if op.code.name in ("ROUND", "FLOOR", "CEIL"):
        return "rounding"
    return operands[0].from_floats if operands and op.code.name in _DATA_MOVEMENT_OPS else None


def _for_output(traced: Numerics, output: Tensor, device_precision: str | None) -> Numerics:
    """Adjusts the traced numerics of a model output for its own type and for the device's precision."""
    quantization = traced.quantization
    if quantization == _NATIVE_HALF:  # The source uses half precision too, and a half output has its own tolerance.
        quantization = None if output.dtype in HALF_TYPES else "float16"
    if is_inexact(output.dtype) or traced.from_floats:
        quantization = _coarsest([quantization, device_precision])
    from_floats = "rounding" if output.is_quantized else traced.from_floats
    return replace(traced, quantization=quantization, from_floats=from_floats)


def _own_quantization(tensor: Tensor, is_activation: bool) -> str | None:
    if not tensor.is_quantized:
        return None
    if not is_activation:
        return "dynamic"
    return "int16x8" if tensor.dtype == "int16" else "int8"


def _coarsest(kinds: Iterable[str | None]) -> str | None:
    return max(kinds, key=_FINEST_TO_COARSEST.index, default=None)
