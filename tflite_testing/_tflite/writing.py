"""Builds objects of LiteRT's schema, and packs a model of them into bytes.

The metadata with which a model allows XNNPACK to compute in float16, on a CPU that can.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.packing import ScratchFile, pack, schema, table, unpack


def editable(model: Flatbuffer) -> Any:
    """The schema's objects for a whole model, with all that lies behind its flatbuffer."""
    with model.reading():
        return unpack(model.content)


def _op_code(builtin: int, version: int = 1, custom: str | None = None) -> Any:
    short = min(builtin, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return table("OperatorCode", builtinCode=builtin, deprecatedBuiltinCode=short, customCode=custom, version=version)


def add_op_code(tables: Any, name: str) -> int:
    tables.operatorCodes.append(_op_code(getattr(schema.BuiltinOperator, name)))
    return len(tables.operatorCodes) - 1


def pack_used(tables: Any) -> Flatbuffer:
    """Leaves out the metadata, and the bytes of buffers that no tensor has."""
    tables = copy.copy(tables)
    used = {tensor.buffer for graph in tables.subgraphs for tensor in graph.tensors or ()}
    tables.buffers = [buffer if index in used else table("Buffer") for index, buffer in enumerate(tables.buffers)]
    tables.metadata = tables.metadataBuffer = None
    scratch = ScratchFile(tables)
    model = Flatbuffer(scratch.content, scratch.path)
    model.scratch = scratch
    return model


def signature_def(key: str, inputs: Mapping[str, int], outputs: Mapping[str, int], subgraph: int = 0) -> Any:
    """`inputs` and `outputs` give a tensor's index for each name."""
    fed, given = (
        [table("TensorMap", name=name, tensorIndex=int(side[name])) for name in side] for side in (inputs, outputs)
    )
    return table("SignatureDef", signatureKey=key, subgraphIndex=subgraph, inputs=fed, outputs=given)


def one_code_model(
    builtin: int,
    version: int,
    custom: str | None = None,
    *,
    buffers: Sequence[Any] = (),
    signature: Any = None,
    **subgraph: Any,
) -> bytes:
    """A model of one subgraph, whose operator table has one entry. `buffers` follow the empty buffer 0."""
    code = _op_code(builtin, version, custom)
    graph = table("SubGraph", **{"tensors": [], "inputs": [], "outputs": [], "operators": [], **subgraph})
    model = table("Model", version=3, operatorCodes=[code], subgraphs=[graph], signatureDefs=signature and [signature])
    model.buffers = [table("Buffer"), *(table("Buffer", data=data) for data in buffers)]
    return pack(model)


_NAME = b"reduced_precision_support"
_FLOAT16 = b"fp16accfp16"  # The types allowed for inference, and then the one to accumulate in.


def allows_float16(model: Flatbuffer) -> bool:
    entries = map(model.root.Metadata, range(model.root.MetadataLength()))
    texts = [model.data(entry.Buffer()).tobytes().rstrip(b"\0") for entry in entries if entry.Name() == _NAME]
    return any(b"fp16" in text.partition(b"acc")[0] and text.endswith(b"accfp16") for text in texts)


def with_float16_allowed(model: Flatbuffer, allowed: bool) -> Flatbuffer:
    if allows_float16(model) == allowed:
        return model
    tables = editable(model)
    tables.metadata = [entry for entry in tables.metadata or () if entry.name != _NAME]
    if allowed:
        tables.metadata.append(table("Metadata", name=_NAME, buffer=len(tables.buffers)))
        tables.buffers.append(table("Buffer", data=np.frombuffer(_FLOAT16, np.uint8)))
    return Flatbuffer(pack(tables))
