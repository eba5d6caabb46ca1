"""Works out which version each op of a model needs, and which runtime release those and its tensor types need.

A file's own word is not enough. ai-edge-quantizer leaves versions at 1, and an old runtime then gives wrong values.
Kernels also often gained a type without a new op version. The tables of types here come from running models of one
op on the builtin kernels of every release from 2.8 to 2.22, on x86-64.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tflite_testing._core.errors import Crash
from tflite_testing._frameworks.tensorflow.importing import TensorFlowMissing, install_advice
from tflite_testing._frameworks.tensorflow.private.native import with_op_versions_raised
from tflite_testing._inspect.model import InspectedModel
from tflite_testing._inspect.op_releases import FIRST_RELEASES
from tflite_testing._options.parsing import Release, parse_release
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, OpCode, Tensor, schema
from tflite_testing._tflite.writing import editable, pack
from tflite_testing._workers.pool import Workers

_TIMEOUT_SECONDS = 300

# By the first release whose schema has the type. A runtime loads no model with a type that it does not know.
_TYPES = {
    "2.4": "float64 complex128",
    "2.5": "uint32 uint64 resource variant",
    "2.9": "uint16",
    "2.11": "int4",
    "2.17": "bfloat16",
    "2.21": "int2 uint4",
    "2.22": "float8_e4m3fn float8_e5m2",
}

_RARE = "float64 uint16 uint64 complex64"
_SELECT = {"2.14": "*,uint32", "2.21": "*,float16 *,uint16 *,uint64", "2.22": "*,float64 *,complex64"}
_REARRANGING = {"2.13": "int16", "2.22": f"{_RARE} float16 uint32 bool"}
_FLOAT16_IN_2_20 = "ATAN2 FLOOR GATHER_ND LESS LOGISTIC MAXIMUM MINIMUM PAD PADV2 REVERSE_V2 ROUND TANH"
# Each word is the types of an op's first inputs, and then of its outputs. `*` is any type. A type with `/channel` or
# `/block` has a scale for each of those.
_KERNELS: dict[str, dict[str, str]] = {
    **{op: {"2.20": "float16"} for op in _FLOAT16_IN_2_20.split()},
    **{op: {"2.21": "float16"} for op in ("EQUAL", "GREATER_EQUAL", "NOT_EQUAL")},
    **{op: {"2.21": "float16 int16"} for op in ("GREATER", "LESS_EQUAL")},
    **{op: {"2.18": "int4"} for op in ("EXPAND_DIMS", "MATRIX_DIAG", "RESHAPE", "SQUEEZE")},
    **dict.fromkeys(("BATCH_TO_SPACE_ND", "MIRROR_PAD", "SPACE_TO_BATCH_ND"), _REARRANGING),
    **dict.fromkeys(("SELECT", "SELECT_V2"), _SELECT),
    "BATCH_MATMUL": {"2.22": "int16,int8"},
    "CAST": {"2.13": "float16 float64 *,float16 *,float64"},
    "CONV_2D": {"2.12": "int8,int4", "2.19": "float32,int4 int16,int4"},
    "DEPTHWISE_CONV_2D": {"2.12": "int16,int4", "2.13": "int8,int4"},
    "DIV": {"2.20": "int8", "2.21": "int16"},
    "DYNAMIC_UPDATE_SLICE": {"2.18": "*,*,int64", "2.22": f"{_RARE} uint8 uint32 complex128"},
    "EMBEDDING_LOOKUP": {
        "2.21": "*,int4,int4 *,float16 *,bfloat16 *,float64 *,int16 *,uint16 *,int32 *,uint32 *,int64 *,uint64 *,bool "
        "*,complex64 *,complex128"
    },
    "EXP": {"2.13": "int8 int16"},
    "FILL": {"2.22": "*,bfloat16 *,float64 *,uint8 *,uint16 *,uint32 *,uint64 *,complex64"},
    "FULLY_CONNECTED": {
        "2.10": "int8,int8/channel",
        "2.13": "int8,int4",
        "2.14": "float32,int4",
        "2.16": "float32,int4/channel",  # 2.14 and 2.15 are right for some shapes only.
        "2.19": "int8,int4/channel int16,int4",
        "2.21": "*,int4/block",
        "2.22": "int16,int16",
    },
    "GATHER": {"2.18": "int4", "2.20": "float16 bfloat16"},
    "GELU": {"2.20": "int16"},
    "NEG": {"2.20": "float16 int8 int16"},
    "PACK": {"2.14": "uint32"},
    "PRELU": {"2.21": "int16"},
    "QUANTIZE": {"2.22": "int8,int16 uint8,int16"},
    "RESIZE_NEAREST_NEIGHBOR": {"2.22": "float16 uint16 int32 uint32 bool"},
    "SCATTER_ND": {"2.10": "*,bool"},
    "SLICE": {"2.22": _RARE},
    "SPLIT": {"2.16": "*,int64"},
    "STRIDED_SLICE": {"2.20": "float16", "2.22": _RARE},
    "TILE": {"2.22": f"{_RARE} float16 int16 uint32"},
    "TRANSPOSE": {"2.20": "int4", "2.22": f"{_RARE} uint32"},
    "TRANSPOSE_CONV": {"2.17": "*,int8/channel,float32", "2.19": "*,int8/tensor,float32"},
}


@dataclass(frozen=True)
class RuntimeNeeds:
    """`codes` have the larger of the stated and the derived version. `doubt` says why none could be derived.

    `by_types` has the releases that tensor types call for, as `_type_needs` gives them.
    """

    codes: dict[Op, OpCode]
    recorded: Release | None
    by_types: dict[Op | None, tuple[Release, str]]
    doubt: str | None = None
    lacks_tensorflow: bool = False  # Then `codes` are as the file states them.

    def require_versions(self, term: str) -> None:
        """Raises a usage error where installing TensorFlow would settle the doubt, which is then no finding."""
        if self.lacks_tensorflow:
            raise TensorFlowMissing(
                f"{term} cannot be checked: this file may understate its ops' versions, and {self.doubt}. "
                f"{install_advice()}"
            )

    @property
    def at_least(self) -> Release | None:
        return max(filter(None, [self.by_versions, *(release for release, _ in self.by_types.values())]), default=None)

    @property
    def by_versions(self) -> Release | None:
        return max(filter(None, [self.recorded, *map(first_release, set(self.codes.values()))]), default=None)

    @property
    def release(self) -> str | None:
        return None if self.doubt else format_release(self.at_least)


def format_release(release: Release | None) -> str | None:
    return None if release is None else ".".join(map(str, release))


def first_release(code: OpCode) -> Release | None:
    """None for a custom op, and for an op or version that TensorFlow has given no release."""
    releases = FIRST_RELEASES.get(code.builtin, "").split()
    return parse_release(releases[code.version - 1]) if 1 <= code.version <= len(releases) else None


def runtime_needs(model: InspectedModel, workers: Workers) -> RuntimeNeeds:
    codes = {op: op.code for op in model.all_ops()}
    stated = RuntimeNeeds(codes, parse_release(model.recorded_runtime), _type_needs(model))
    if all(op.code.custom for op in stated.codes):
        return stated
    with model.reading():
        skeleton = _skeleton(model)
    try:
        raised = workers.worker().call(with_op_versions_raised, skeleton, timeout=_TIMEOUT_SECONDS)
    except Crash as crash:
        return replace(stated, doubt=f"the converter's code for op versions {crash}")
    if raised is None:
        doubt = "this environment has no TensorFlow with the converter's code for op versions"
        return replace(stated, doubt=doubt, lacks_tensorflow=True)
    derived = zip(stated.codes, Flatbuffer(raised).op_codes, strict=True)
    return replace(
        stated, codes={op: replace(op.code, version=max(op.code.version, one.version)) for op, one in derived}
    )


def _skeleton(model: InspectedModel) -> bytes:
    """Without weights, and with an entry in the operator table for each op. A version of 1 would not be written."""
    tables = editable(model)
    codes, tables.operatorCodes = tables.operatorCodes, []
    for operator in (one for graph in tables.subgraphs for one in graph.operators or ()):
        tables.operatorCodes.append(code := copy.copy(codes[operator.opcodeIndex]))
        code.version, operator.opcodeIndex = 0, len(tables.operatorCodes) - 1
    for buffer in tables.buffers:
        buffer.data = None if buffer.data is None else buffer.data[:1]
    return pack(tables)


def _type_needs(model: InspectedModel) -> dict[Op | None, tuple[Release, str]]:
    """Returns for each op the newest release that its tensors call for, and why. None stands for the other tensors."""
    found: dict[Op | None, list[tuple[str, str]]] = {None: []}
    for subgraph in range(model.subgraph_count):
        unused = {tensor.index: tensor for tensor in model.tensors(subgraph)}
        for op in model.ops(subgraph):
            tensors = model.tensors_of(op, op.inputs + op.outputs)
            found[op] = [*_kernel_needs(op, tensors), *_tensor_needs(model, subgraph, tensors)]
            for tensor in tensors:
                unused.pop(tensor.index, None)
        found[None] += _tensor_needs(model, subgraph, list(unused.values()))
    return {
        op: max((parse_release(release) or (0, 0, 0), why) for release, why in needs)
        for op, needs in found.items()
        if needs
    }


def _tensor_needs(model: InspectedModel, subgraph: int, tensors: list[Tensor]) -> Iterator[tuple[str, str]]:
    for tensor in tensors:
        for release, types in _TYPES.items():
            if tensor.dtype in types.split():
                yield release, f"a tensor of {tensor.dtype}"
        if tensor.external_buffer:
            yield "2.21", "weights in another file"
        if tensor.has_scale_tensor:
            layout = model.tables.subgraphs[subgraph].tensors[tensor.index].quantization.detailsType
            is_blockwise = layout == schema.QuantizationDetails.BlockwiseQuantization
            yield ("2.20", "blockwise quantization") if is_blockwise else ("2.22", "quantization along several axes")


def _kernel_needs(op: Op, tensors: list[Tensor]) -> Iterator[tuple[str, str]]:
    for release, words in _KERNELS.get(op.code.builtin, {}).items():
        for types in (word.split(",") for word in words.split()):
            pairs = list(zip(types, tensors, strict=False))
            if len(pairs) == len(types) and all(_has_type(tensor, name) for name, tensor in pairs):
                yield release, " and ".join(_described(name) for name in types if name != "*")


def _has_type(tensor: Tensor, name: str) -> bool:
    scales = "block" if tensor.has_scale_tensor else "channel" if len(tensor.scales) > 1 else "tensor"
    return name in ("*", tensor.dtype, f"{tensor.dtype}/{scales}")


def _described(name: str) -> str:
    dtype, _, scales = name.partition("/")
    return f"per-{scales} {dtype}" if scales else dtype
