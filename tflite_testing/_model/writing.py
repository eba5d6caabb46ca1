"""Builds objects of LiteRT's schema, and packs a model of them into bytes."""

import copy
import io
import mmap
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np

from tflite_testing._model.flatbuffer import Flatbuffer, schema

# A flatbuffer ends at 2 GiB, so more weights than this go behind it, as the converter puts them.
MOST_BYTES_INSIDE = 1_500_000_000
_ALIGNMENT = 16


def table(kind: str, **fields: Any) -> Any:
    """An object of the schema, such as table("Tensor", name="x")."""
    made = getattr(schema, f"{kind}T")()
    vars(made).update(fields)
    return made


def editable(model: Flatbuffer) -> Any:
    """The schema's objects for a whole model, with all that lies behind its flatbuffer."""
    tables = schema.ModelT.InitFromObj(model.root)
    tables.buffers = [
        table("Buffer", data=data if len(data) else None) for data in map(model.data, range(len(tables.buffers or ())))
    ]
    for op in (op for graph in tables.subgraphs for op in graph.operators or () if op.largeCustomOptionsOffset > 1):
        op.customOptions = np.frombuffer(
            model.content, np.uint8, op.largeCustomOptionsSize, op.largeCustomOptionsOffset
        )
        op.largeCustomOptionsOffset = op.largeCustomOptionsSize = 0
    return tables


def _op_code(builtin: int, version: int = 1, custom: str | None = None) -> Any:
    short = min(builtin, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return table("OperatorCode", builtinCode=builtin, deprecatedBuiltinCode=short, customCode=custom, version=version)


def add_op_code(tables: Any, name: str) -> int:
    tables.operatorCodes.append(_op_code(getattr(schema.BuiltinOperator, name)))
    return len(tables.operatorCodes) - 1


class _Scratch(Flatbuffer):
    """In a file that lasts as long as this object. Workers map it, and so share its memory."""

    def __init__(self, tables: Any) -> None:
        file = tempfile.NamedTemporaryFile(prefix="tflite_testing_", suffix=".tflite")  # noqa: SIM115
        weakref.finalize(self, file.close)  # Also at exit, where a command collects no garbage.
        _write(tables, file)
        file.flush()
        super().__init__(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), Path(file.name))


def pack_used(tables: Any) -> Flatbuffer:
    """Leaves out the metadata, and the bytes of buffers that no tensor has."""
    tables = copy.copy(tables)
    used = {tensor.buffer for graph in tables.subgraphs for tensor in graph.tensors or ()}
    tables.buffers = [buffer if index in used else table("Buffer") for index, buffer in enumerate(tables.buffers)]
    tables.metadata = tables.metadataBuffer = None
    return _Scratch(tables)


def pack(tables: Any) -> bytes:
    _write(tables, file := io.BytesIO())
    return file.getvalue()


def _write(tables: Any, file: Any) -> None:
    sizes = [0 if buffer.data is None else len(buffer.data) for buffer in tables.buffers or ()]
    if sum(sizes) <= MOST_BYTES_INSIDE:
        file.write(_built(tables, sum(sizes)))
        return
    head = copy.copy(tables)
    head.buffers = [table("Buffer", offset=int(size > 0), size=size) for size in sizes]
    end = len(_built(head, 0))  # An offset takes eight bytes, whatever its value.
    for place, buffer in zip(head.buffers, tables.buffers, strict=True):
        if place.size:
            place.offset = file.seek(end + -end % _ALIGNMENT)
            end = place.offset + file.write(buffer.data)
    file.seek(0)
    file.write(_built(head, 0))


def _built(tables: Any, weight_bytes: int) -> memoryview:
    builder = flatbuffers.Builder(weight_bytes * 21 // 20 + 2**12)
    builder.Finish(tables.Pack(builder), b"TFL3")
    return memoryview(builder.Bytes)[builder.Head() :]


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
