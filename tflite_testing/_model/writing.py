"""Builds objects of LiteRT's schema, and packs a model of them into bytes."""

from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers

from tflite_testing._model.flatbuffer import Flatbuffer, schema


def table(kind: str, **fields: Any) -> Any:
    """An object of the schema, such as table("Tensor", name="x")."""
    made = getattr(schema, f"{kind}T")()
    vars(made).update(fields)
    return made


def editable(model: Flatbuffer) -> Any:
    """The schema's objects for a whole model. Weights that lie behind the flatbuffer move into it."""
    tables = schema.ModelT.InitFromObj(model.root)
    tables.buffers = [
        table("Buffer", data=data if len(data) else None) for data in map(model.data, range(len(tables.buffers or ())))
    ]
    return tables


def _op_code(builtin: int, version: int = 1, custom: str | None = None) -> Any:
    short = min(builtin, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return table("OperatorCode", builtinCode=builtin, deprecatedBuiltinCode=short, customCode=custom, version=version)


def add_op_code(tables: Any, name: str) -> int:
    tables.operatorCodes.append(_op_code(getattr(schema.BuiltinOperator, name)))
    return len(tables.operatorCodes) - 1


def pack_used(tables: Any) -> Flatbuffer:
    """Leaves out the metadata, and the bytes of buffers that no tensor has."""
    used = {tensor.buffer for graph in tables.subgraphs for tensor in graph.tensors or ()}
    tables.buffers = [buffer if index in used else table("Buffer") for index, buffer in enumerate(tables.buffers)]
    tables.metadata = tables.metadataBuffer = None
    size = sum(len(buffer.data) for buffer in tables.buffers if buffer.data is not None)
    return Flatbuffer(pack(tables, min(size * 21 // 20 + 2**16, 2**31 - 1)))


def pack(model: Any, expected_size: int = 1024) -> bytes:
    builder = flatbuffers.Builder(expected_size)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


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
