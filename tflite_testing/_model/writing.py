"""Builds objects of LiteRT's schema, and packs a model of them into bytes."""

from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers

from tflite_testing._model.flatbuffer import schema


def table(kind: str, **fields: Any) -> Any:
    """An object of the schema, such as table("Tensor", name="x")."""
    made = getattr(schema, f"{kind}T")()
    vars(made).update(fields)
    return made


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
    short_code = min(builtin, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    code = table(
        "OperatorCode", builtinCode=builtin, deprecatedBuiltinCode=short_code, customCode=custom, version=version
    )
    graph = table("SubGraph", **{"tensors": [], "inputs": [], "outputs": [], "operators": [], **subgraph})
    model = table("Model", version=3, operatorCodes=[code], subgraphs=[graph], signatureDefs=signature and [signature])
    model.buffers = [table("Buffer"), *(table("Buffer", data=data) for data in buffers)]
    return pack(model)
