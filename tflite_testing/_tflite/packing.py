"""Turns a model's bytes into objects of LiteRT's schema, and back."""

import copy
import io
import mmap
import tempfile
import weakref
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np

try:
    import _lent_tflite_schema as schema  # In another runtime's environment, the Worker lends ours.
except ImportError:
    from ai_edge_litert import schema_py_generated as schema

# A flatbuffer ends at 2 GiB, so more weights than this go behind it, as the converter puts them.
MOST_BYTES_INSIDE = 1_500_000_000
_ALIGNMENT = 16


def table(kind: str, **fields: Any) -> Any:
    """An object of the schema, such as table("Tensor", name="x")."""
    made = getattr(schema, f"{kind}T")()
    vars(made).update(fields)
    return made


def unpack(content: Any) -> Any:
    """Returns the schema's objects for a model. Its weights and custom options are views of `content`."""
    tables = schema.ModelT.InitFromPackedBuf(content, 0)
    buffers, tables.buffers = tables.buffers or (), []
    for buffer in buffers:
        data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset) if buffer.offset > 1 else buffer.data
        tables.buffers.append(table("Buffer", data=data if data is not None and len(data) else None))
    for op in (op for graph in tables.subgraphs for op in graph.operators or () if op.largeCustomOptionsOffset > 1):
        op.customOptions = np.frombuffer(content, np.uint8, op.largeCustomOptionsSize, op.largeCustomOptionsOffset)
        op.largeCustomOptionsOffset = op.largeCustomOptionsSize = 0
    return tables


class ScratchFile:
    """A model in a file that lasts as long as this object. Workers map it, and so share its memory."""

    def __init__(self, tables: Any) -> None:
        file = tempfile.NamedTemporaryFile(prefix="tflite_testing_", suffix=".tflite")  # noqa: SIM115
        weakref.finalize(self, file.close)  # Also at exit, where a command collects no garbage.
        _write(tables, file)
        file.flush()
        self.content, self.path = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), Path(file.name)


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
