"""Works out the version that each op of a model needs, and the oldest runtime release that can run the model.

The versions in a file cannot be trusted. ai-edge-quantizer leaves them at 1, and an old runtime then gives wrong
values. Kernels have also often gained a tensor type without a new op version. The tables of types here come from
running single-op models on the builtin kernels of every release from 2.8 to 2.22, on x86-64.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tflite_testing._core.errors import Crash
from tflite_testing._frameworks.tensorflow.importing import TensorFlowMissing, install_advice
from tflite_testing._frameworks.tensorflow.private.native import with_op_versions_raised
from tflite_testing._inspect.model import InspectedModel
from tflite_testing._options.parsing import Release, parse_release
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, OpCode, Tensor, schema
from tflite_testing._tflite.writing import editable, pack
from tflite_testing._workers.pool import Workers

# The runtime release that first had each version of each builtin op, according to TensorFlow 2.22's converter.
# The n-th word is for version n. A test checks this table against the installed TensorFlow.
FIRST_RELEASES = {
    "ABS": "1.13 2.4 2.5 2.6 2.12",
    "ADD": "1.5 1.14 2.4 2.6 2.13 2.23",
    "ADD_N": "1.14",
    "ARG_MAX": "1.9 1.14 2.9",
    "ARG_MIN": "1.9 1.14 2.9",
    "ASSIGN_VARIABLE": "2.6",
    "ATAN2": "2.10",
    "AVERAGE_POOL_2D": "1.5 1.14 2.3",
    "BATCH_MATMUL": "2.3 2.3 2.4 2.5",
    "BATCH_TO_SPACE_ND": "1.6 1.14 2.3 2.12",
    "BIDIRECTIONAL_SEQUENCE_LSTM": "1.14 1.14 1.14",
    "BIDIRECTIONAL_SEQUENCE_RNN": "1.14 1.14 2.3",
    "BITCAST": "2.13",
    "BITWISE_XOR": "2.13",
    "BROADCAST_ARGS": "2.6",
    "BROADCAST_TO": "- 2.5 2.5 2.23",
    "BUCKETIZE": "2.8",
    "CALL_ONCE": "2.5",
    "CAST": "1.5 2.7 2.8 2.9 2.12 2.15 2.17 2.21 2.23",
    "CEIL": "1.14",
    "COMPLEX_ABS": "2.5",
    "CONCATENATION": "1.5 1.14 2.3 2.14 2.21 2.23 2.23",
    "CONV_2D": "1.5 1.14 1.14 2.3 2.4 2.9 2.11 2.15",
    "CONV_3D": "2.5",
    "CONV_3D_TRANSPOSE": "2.6",
    "COS": "1.14 2.23",
    "CUMSUM": "2.4",
    "DENSIFY": "2.2",
    "DEPTHWISE_CONV_2D": "1.5 1.12 1.14 2.2 2.3 2.3 2.11",
    "DEPTH_TO_SPACE": "2.1 2.5",
    "DEQUANTIZE": "1.13.1 1.14 1.15 2.2 2.7 2.18 2.21 2.22 2.23",
    "DILATE": "2.15",
    "DIV": "1.6 2.3",
    "DYNAMIC_UPDATE_SLICE": "2.9 2.17 2.19 2.20 2.21 2.22",
    "ELU": "1.14",
    "EMBEDDING_LOOKUP": "1.13 1.14 1.14 2.18 2.21",
    "EMBEDDING_LOOKUP_SPARSE": "1.5",
    "EQUAL": "1.14 1.14 2.3 2.13 2.21",
    "EXP": "1.7 2.12",
    "EXPAND_DIMS": "1.10",
    "FAKE_QUANT": "1.5 1.10",
    "FILL": "1.13 2.3 2.5 2.12 2.23",
    "FLOOR": "1.9",
    "FLOOR_DIV": "1.14 1.14 2.13",
    "FLOOR_MOD": "1.13 2.13",
    "FULLY_CONNECTED": "1.5 1.10 1.14 1.14 2.0 2.1 2.3 2.3 2.3 2.11 2.15 2.17 2.18 2.21",
    "GATHER": "1.6 1.14 1.15 2.4 2.5 2.13 2.15 2.23",
    "GATHER_ND": "1.14 2.3 2.5 2.13 2.16 2.23",
    "GELU": "2.9 2.9 2.23",
    "GREATER": "1.14 1.14",
    "GREATER_EQUAL": "1.14 1.14 2.13",
    "HARD_SWISH": "1.15",
    "HASHTABLE": "2.5",
    "HASHTABLE_FIND": "2.5",
    "HASHTABLE_IMPORT": "2.5",
    "HASHTABLE_LOOKUP": "1.5",
    "HASHTABLE_SIZE": "2.5",
    "IF": "1.15",
    "IMAG": "2.5",
    "L2_NORMALIZATION": "1.5 1.14",
    "L2_POOL_2D": "1.5",
    "LEAKY_RELU": "1.13.1 2.3",
    "LESS": "1.14 1.14 2.13",
    "LESS_EQUAL": "1.14 1.14",
    "LOCAL_RESPONSE_NORMALIZATION": "1.5",
    "LOG": "1.14 2.15",
    "LOGICAL_AND": "1.11",
    "LOGICAL_NOT": "1.11",
    "LOGICAL_OR": "1.11",
    "LOGISTIC": "1.14 1.14 2.3",
    "LOG_SOFTMAX": "1.14 1.14",
    "LSH_PROJECTION": "1.5",
    "LSTM": "1.7 1.10 1.14 2.3",
    "MATRIX_DIAG": "1.14",
    "MATRIX_SET_DIAG": "1.14",
    "MAXIMUM": "1.14 1.14 2.3 2.3",
    "MAX_POOL_2D": "1.5 1.14 2.3",
    "MEAN": "1.6 1.14 2.4",
    "MINIMUM": "1.14 1.14 2.3 2.3",
    "MIRROR_PAD": "1.13.1 2.3 2.12",
    "MUL": "1.5 1.14 1.15 2.3 2.6 2.11 2.13 2.23",
    "MULTINOMIAL": "2.8",
    "NEG": "1.9",
    "NON_MAX_SUPPRESSION_V4": "2.1",
    "NON_MAX_SUPPRESSION_V5": "2.1",
    "NOT_EQUAL": "1.14 1.14 2.3 2.21",
    "ONE_HOT": "1.11",
    "PACK": "1.11 1.14 2.3 2.13 2.23",
    "PAD": "1.5 1.14 2.4 2.6 2.20 2.23",
    "PADV2": "1.9 1.14 2.4 2.6 2.20 2.23",
    "POW": "1.10",
    "PRELU": "1.8",
    "QUANTIZE": "1.14 1.15 2.7 2.21 2.21 2.21",
    "RANDOM_STANDARD_NORMAL": "2.8",
    "RANDOM_UNIFORM": "2.8",
    "RANGE": "1.13 2.14",
    "RANK": "1.14",
    "READ_VARIABLE": "2.6",
    "REAL": "2.5",
    "REDUCE_ALL": "2.6",
    "REDUCE_ANY": "1.11",
    "REDUCE_MAX": "1.11 1.14 2.5",
    "REDUCE_MIN": "1.11 1.14 2.5",
    "REDUCE_PROD": "1.11 2.6",
    "REDUCE_WINDOW": "2.15",
    "RELU": "1.5 2.1 2.5",
    "RELU6": "1.5 1.14 2.5",
    "RELU_0_TO_1": "2.10",
    "RELU_N1_TO_1": "1.5",
    "RESHAPE": "1.5",
    "RESIZE_BILINEAR": "1.7 1.14 2.2 2.5",
    "RESIZE_NEAREST_NEIGHBOR": "1.13.1 1.14 2.3 2.4",
    "REVERSE_SEQUENCE": "1.14",
    "REVERSE_V2": "1.14 2.2 2.5 2.23",
    "RFFT2D": "2.5",
    "RIGHT_SHIFT": "2.13",
    "RNN": "1.5 1.14 2.3",
    "ROUND": "1.14",
    "RSQRT": "1.10 2.5 2.15",
    "SCATTER_ND": "2.1",
    "SEGMENT_SUM": "2.2",
    "SELECT": "1.14 1.14 2.12 2.12",
    "SELECT_V2": "2.2 2.12",
    "SHAPE": "1.10",
    "SIGN": "2.11 2.12",
    "SIN": "1.9 2.23",
    "SKIP_GRAM": "1.5",
    "SLICE": "1.14 1.14 1.14 2.4 2.5 2.14 2.21 2.23",
    "SOFTMAX": "1.5 1.14 2.3 2.23",
    "SPACE_TO_BATCH_ND": "1.6 1.14 2.3 2.12",
    "SPACE_TO_DEPTH": "1.5 1.14",
    "SPARSE_TO_DENSE": "1.9 1.14 1.15",
    "SPLIT": "1.5 1.14 1.14 2.3 2.23",
    "SPLIT_V": "1.13.1 2.3 2.23",
    "SQRT": "1.10 2.21",
    "SQUARE": "1.12",
    "SQUARED_DIFFERENCE": "1.13.1 2.5",
    "SQUEEZE": "1.6 2.5",
    "STABLEHLO_ADD": "2.16",
    "STABLEHLO_AND": "2.17",
    "STABLEHLO_CASE": "2.17",
    "STABLEHLO_CBRT": "2.17",
    "STABLEHLO_COMPOSITE": "2.17",
    "STABLEHLO_GATHER": "2.16",
    "STABLEHLO_MAXIMUM": "2.16",
    "STABLEHLO_MINIMUM": "2.16",
    "STABLEHLO_MULTIPLY": "2.16",
    "STABLEHLO_PAD": "2.16",
    "STABLEHLO_REDUCE_WINDOW": "2.16",
    "STABLEHLO_RNG_BIT_GENERATOR": "2.15",
    "STABLEHLO_SCATTER": "2.15",
    "STABLEHLO_SHIFT_LEFT": "2.17",
    "STRIDED_SLICE": "1.6 1.14 2.1 2.2 2.5 2.6 2.14 2.14",
    "SUB": "1.6 1.14 2.3 2.4 2.4",
    "SUM": "1.10 1.15",
    "SVDF": "1.5 1.14 2.2 2.3",
    "TANH": "1.14 1.14 2.3",
    "TILE": "1.10.1 2.2 2.8",
    "TOPK_V2": "1.7 1.14 2.13",
    "TRANSPOSE": "1.6 1.14 1.15 2.3 2.4 2.12 2.14.4 2.22 2.23",
    "TRANSPOSE_CONV": "1.9 2.2 2.3 2.13 2.15",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "1.13.1 1.14 2.3 2.12",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "1.14 1.14 2.3",
    "UNIQUE": "1.14",
    "UNPACK": "1.11 1.14 2.2 2.3 2.22 2.23",
    "UNSORTED_SEGMENT_MAX": "2.10",
    "UNSORTED_SEGMENT_MIN": "2.11",
    "UNSORTED_SEGMENT_PROD": "2.10",
    "UNSORTED_SEGMENT_SUM": "2.10",
    "VAR_HANDLE": "2.6",
    "WHERE": "1.14 2.8",
    "WHILE": "1.15",
    "ZEROS_LIKE": "1.12",
}

_TIMEOUT_SECONDS = 300

# Tensor types, by the first release whose schema has them. A runtime cannot load a model with an unknown type.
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
# For each op, the type combinations that its kernel gained in each release. A combination lists the types of the op's
# inputs and then outputs, as far as they matter. `*` is any type. `/tensor`, `/channel` or `/block` after a type says
# how it is quantized.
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
    """What a model needs from a runtime.

    Attributes:
      codes: Each op's code, with the higher of the version in the file and the version derived from its operands.
      recorded: The minimum runtime version in the model's metadata.
      by_types: The release that each op's tensor types need, and why. The key None is for unused tensors.
      unknown_reason: Why the op versions could not be derived, if they could not. `codes` is then as in the file.
      lacks_tensorflow: Whether that reason is a missing TensorFlow.
    """

    codes: dict[Op, OpCode]
    recorded: Release | None
    by_types: dict[Op | None, tuple[Release, str]]
    unknown_reason: str | None = None
    lacks_tensorflow: bool = False

    def require_versions(self, check_name: str) -> None:
        """Raises TensorFlowMissing, a usage error, if the op versions are unknown for lack of TensorFlow."""
        if self.lacks_tensorflow:
            raise TensorFlowMissing(
                f"{check_name} cannot be checked: this file may understate its ops' versions, "
                f"and {self.unknown_reason}. {install_advice()}"
            )

    @property
    def at_least(self) -> Release | None:
        """The oldest release that meets the model's known needs."""
        return max(filter(None, [self.by_versions, *(release for release, _ in self.by_types.values())]), default=None)

    @property
    def by_versions(self) -> Release | None:
        return max(filter(None, [self.recorded, *map(first_release, set(self.codes.values()))]), default=None)

    @property
    def release(self) -> str | None:
        """The minimum runtime version as text, or None if it is unknown or nothing sets one."""
        return None if self.unknown_reason else format_release(self.at_least)


def format_release(release: Release | None) -> str | None:
    return None if release is None else ".".join(map(str, release))


def first_release(code: OpCode) -> Release | None:
    """Returns the first runtime release that has this version of an op, or None for a custom or unlisted one."""
    releases = FIRST_RELEASES.get(code.builtin, "").split()
    return parse_release(releases[code.version - 1]) if 1 <= code.version <= len(releases) else None


def runtime_needs(model: InspectedModel, workers: Workers) -> RuntimeNeeds:
    """Returns the op versions and the runtime release that a model needs. Derives the versions in a worker."""
    codes = {op: op.code for op in model.all_ops()}
    stated = RuntimeNeeds(codes, parse_release(model.recorded_runtime), _type_needs(model))
    if all(op.code.custom for op in stated.codes):
        return stated
    with model.reading():
        skeleton = _skeleton(model)
    try:
        raised = workers.worker().call(with_op_versions_raised, skeleton, timeout=_TIMEOUT_SECONDS)
    except Crash as crash:
        return replace(stated, unknown_reason=f"the converter's code for op versions {crash}")
    if raised is None:
        unknown_reason = "this environment has no TensorFlow with the converter's code for op versions"
        return replace(stated, unknown_reason=unknown_reason, lacks_tensorflow=True)
    derived = zip(stated.codes, Flatbuffer(raised).op_codes, strict=True)
    return replace(
        stated, codes={op: replace(op.code, version=max(op.code.version, code.version)) for op, code in derived}
    )


def _skeleton(model: InspectedModel) -> bytes:
    """Returns a copy of the model without its weights, from which the converter's code can derive op versions.

    Each op gets its own entry in the operator table, at version 0, since the default of 1 would not be serialized.
    """
    tables = editable(model)
    codes, tables.operatorCodes = tables.operatorCodes, []
    for operator in (op for graph in tables.subgraphs for op in graph.operators or ()):
        tables.operatorCodes.append(code := copy.copy(codes[operator.opcodeIndex]))
        code.version, operator.opcodeIndex = 0, len(tables.operatorCodes) - 1
    for buffer in tables.buffers:
        buffer.data = None if buffer.data is None else buffer.data[:1]
    return pack(tables)


def _type_needs(model: InspectedModel) -> dict[Op | None, tuple[Release, str]]:
    """Returns the release that each op's tensors need, and why. The key None is for tensors that no op uses."""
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
    """Yields (release, reason) for each type or storage format of these tensors that old runtimes cannot load."""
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
    """Yields (release, reason) for each entry of `_KERNELS` that matches the types of the op's tensors."""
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
