"""Builds and edits models as objects of LiteRT's schema."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.packing import ScratchFile, pack, schema, table, unpack

# The metadata with which a model allows XNNPACK to compute in float16, on a CPU that supports it.
_PRECISION_METADATA = b"reduced_precision_support"
_FLOAT16 = b"fp16accfp16"  # The types allowed for inference, followed by the accumulation type.


def editable(model: Flatbuffer) -> Any:
    """Returns mutable schema objects for a whole model, including any data that is stored after its flatbuffer."""
    with model.reading():
        return unpack(model.content)


def _op_code(builtin: int, version: int = 1, custom: str | None = None) -> Any:
    short = min(builtin, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return table("OperatorCode", builtinCode=builtin, deprecatedBuiltinCode=short, customCode=custom, version=version)


def add_op_code(tables: Any, name: str) -> int:
    """Appends the builtin op `name` to the model's operator table, and returns the index of the new entry."""
    tables.operatorCodes.append(_op_code(getattr(schema.BuiltinOperator, name)))
    return len(tables.operatorCodes) - 1


def pack_used(tables: Any) -> Flatbuffer:
    """Packs schema objects into a model in a temporary file, without the metadata and the data of unused buffers."""
    tables = copy.copy(tables)
    used = {tensor.buffer for graph in tables.subgraphs for tensor in graph.tensors or ()}
    tables.buffers = [buffer if index in used else table("Buffer") for index, buffer in enumerate(tables.buffers)]
    tables.metadata = tables.metadataBuffer = None
    scratch = ScratchFile(tables)
    model = Flatbuffer(scratch.content, scratch.path)
    model.scratch = scratch
    return model


def signature_def(key: str, inputs: Mapping[str, int], outputs: Mapping[str, int], subgraph: int = 0) -> Any:
    """Builds a SignatureDef. `inputs` and `outputs` map each name to a tensor index."""
    input_maps, output_maps = (
        [table("TensorMap", name=name, tensorIndex=int(side[name])) for name in side] for side in (inputs, outputs)
    )
    return table("SignatureDef", signatureKey=key, subgraphIndex=subgraph, inputs=input_maps, outputs=output_maps)


def single_opcode_model(
    builtin: int,
    version: int,
    custom: str | None = None,
    *,
    buffers: Sequence[Any] = (),
    signature: Any = None,
    **subgraph: Any,
) -> bytes:
    """Builds a model with one subgraph and one op code, and returns its bytes.

    `subgraph` gives the fields of the subgraph. `buffers` are numbered from 1, since buffer 0 is always empty.
    """
    code = _op_code(builtin, version, custom)
    graph = table("SubGraph", **{"tensors": [], "inputs": [], "outputs": [], "operators": [], **subgraph})
    model = table("Model", version=3, operatorCodes=[code], subgraphs=[graph], signatureDefs=signature and [signature])
    model.buffers = [table("Buffer"), *(table("Buffer", data=data) for data in buffers)]
    return pack(model)


def allows_float16(model: Flatbuffer) -> bool:
    """Returns whether the model's metadata allows XNNPACK to compute in float16."""
    entries = map(model.root.Metadata, range(model.root.MetadataLength()))
    texts = [
        model.data(entry.Buffer()).tobytes().rstrip(b"\0") for entry in entries if entry.Name() == _PRECISION_METADATA
    ]
    return any(b"fp16" in text.partition(b"acc")[0] and text.endswith(b"accfp16") for text in texts)


def with_float16_allowed(model: Flatbuffer, allowed: bool) -> Flatbuffer:
    """Returns the model with its metadata set to allow, or not to allow, XNNPACK to compute in float16."""
    if allows_float16(model) == allowed:
        return model
    tables = editable(model)
    tables.metadata = [entry for entry in tables.metadata or () if entry.name != _PRECISION_METADATA]
    if allowed:
        tables.metadata.append(table("Metadata", name=_PRECISION_METADATA, buffer=len(tables.buffers)))
        tables.buffers.append(table("Buffer", data=np.frombuffer(_FLOAT16, np.uint8)))
    return Flatbuffer(pack(tables))
