"""The `json` format of the analyzer, as plain data. docs/formats.md lists each field."""

import collections
import os
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._core.strict_json import plain
from tflite_testing._inspect.macs import MacCount, count_macs, describe_macs
from tflite_testing._inspect.model import InspectedModel, bytes_by_kind, constant_bytes
from tflite_testing._inspect.runtime_versions import RuntimeNeeds, first_release, format_release, runtime_needs
from tflite_testing._tflite.flatbuffer import Tensor, decode, listed
from tflite_testing._workers.pool import Workers

FORMAT = "tflite-testing analysis"
VERSION = 1


def analyze(path_or_bytes: str | os.PathLike[str] | bytes | bytearray | memoryview) -> dict[str, Any]:
    """Returns the data that `tflite-testing analyze --format=json` prints, as a dict. Does not import TensorFlow.

    Raises ValueError, with the cause, if the file cannot be read or is not a valid TFLite model.
    """
    source = Path(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else path_or_bytes
    try:
        model = InspectedModel.read(bytes(source) if isinstance(source, bytearray | memoryview) else source)
        with Workers() as workers:
            return describe(model, workers)
    except RequestError as error:
        raise ValueError(str(error)) from None


def describe(model: InspectedModel, workers: Workers) -> dict[str, Any]:
    """Returns the model's ops, tensors, signatures, sizes and costs, as the data of `analyze --format=json`."""
    macs, needs = count_macs(model, workers), runtime_needs(model, workers)
    return {
        "format": FORMAT,
        "version": VERSION,
        "schema_version": model.tables.version,
        "description": decode(model.tables.description),
        "min_runtime_version": needs.release,
        "recorded_min_runtime_version": model.recorded_runtime,
        "size_bytes": model.size,
        "external_bytes": sum(model.external_buffers.values()),
        "bytes_by_kind": bytes_by_kind(model),
        "constant_bytes_by_dtype": constant_bytes(model),
        "metadata_bytes": {name: len(model.buffer(index)) for name, index in model.metadata.items()},
        "macs": describe_macs(model, macs),
        "operator_codes": _operator_codes(model),
        "signatures": _signatures(model),
        "subgraphs": [_subgraph(model, index, macs, needs) for index in range(model.subgraph_count)],
    }


def _operator_codes(model: InspectedModel) -> list[dict[str, Any]]:
    uses = collections.Counter(op.opcodeIndex for graph in model.tables.subgraphs for op in listed(graph.operators))
    codes = zip(model.op_codes, listed(model.tables.operatorCodes), strict=True)
    return [
        {
            "index": index,
            "name": code.name,
            "builtin_code": max(table.builtinCode, table.deprecatedBuiltinCode),
            "custom_code": code.custom,
            "version": code.version,
            "flex": code.is_flex,
            "uses": uses[index],
            "min_runtime_version": format_release(first_release(code)),
        }
        for index, (code, table) in enumerate(codes)
    ]


def _signatures(model: InspectedModel) -> list[dict[str, Any]]:
    def side(subgraph: int, indices: dict[str, int]) -> dict[str, Any]:
        tensors = {name: model.tensor(subgraph, index) for name, index in indices.items()}
        return {
            name: {"tensor": tensor.index, **_type_fields(model, subgraph, tensor)} for name, tensor in tensors.items()
        }

    return [
        {
            "key": key,
            "subgraph": entry.subgraph,
            "inputs": side(entry.subgraph, entry.inputs),
            "outputs": side(entry.subgraph, entry.outputs),
        }
        for key, entry in model.entries.items()
        if model.has_signatures
    ]


def _subgraph(model: InspectedModel, index: int, macs: MacCount, needs: RuntimeNeeds) -> dict[str, Any]:
    graph = model.tables.subgraphs[index]
    return {
        "index": index,
        "name": decode(graph.name),
        "inputs": listed(graph.inputs),
        "outputs": listed(graph.outputs),
        "ops": [
            {
                "index": op.index,
                "name": op.code.name,
                "opcode_index": graph.operators[op.index].opcodeIndex,
                "needed_version": None if needs.unknown_reason else needs.codes[op].version,
                "inputs": list(op.inputs),
                "outputs": list(op.outputs),
                "layer": op.layer,
                "macs": macs.by_op.get(op),
            }
            for op in model.ops(index)
        ],
        "tensors": [
            {
                "index": tensor.index,
                "name": tensor.name,
                **_type_fields(model, index, tensor),
                "buffer": tensor.buffer,
                "constant_bytes": model.constant_size(tensor),
                "variable": tensor.is_variable,
                "sparse": graph.tensors[tensor.index].sparsity is not None,
            }
            for tensor in model.tensors(index)
        ],
    }


def _type_fields(model: InspectedModel, subgraph: int, tensor: Tensor) -> dict[str, Any]:
    table = model.tables.subgraphs[subgraph].tensors[tensor.index].quantization
    block_size = getattr(table and table.details, "blockSize", None)
    quantization = None
    if tensor.scales or block_size:
        quantization = {
            "scales": plain(tensor.scales),
            "zero_points": list(tensor.zero_points),
            "dimension": table.quantizedDimension,
            "block_size": block_size,
        }
    return {
        "dtype": tensor.dtype,
        "shape": list(tensor.shape),
        "has_rank": tensor.has_rank,
        "quantization": quantization,
    }
