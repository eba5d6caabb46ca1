"""Converts between a model's bytes and objects of LiteRT's schema, and inlines weights from external files."""

import copy
import io
import math
import mmap
import os
import struct
import tempfile
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import check_model_file

try:
    import _lent_tflite_schema as schema  # In another runtime's environment, the Worker lends ours.
except ImportError:
    from ai_edge_litert import schema_py_generated as schema

# A flatbuffer is limited to 2 GiB, so larger weights are stored after it, as the converter stores them.
MOST_BYTES_INSIDE = 1_500_000_000
# Up to this size, a model is built in memory. A larger one is written buffer by buffer.
MOST_BYTES_AT_ONCE = 16_000_000
_ALIGNMENT = 16


@dataclass(frozen=True, eq=False)
class DeferredWeights:
    """The float32 data of a buffer, which is computed only when it is written. `parts` yields its values in order."""

    shape: tuple[int, ...]
    parts: Callable[[], Iterable[np.ndarray]]

    def __len__(self) -> int:
        return 4 * math.prod(self.shape)


def table(kind: str, **fields: Any) -> Any:
    """Creates an object of the schema type `kind`, such as "Tensor", with the given fields."""
    instance = getattr(schema, f"{kind}T")()
    vars(instance).update(fields)
    return instance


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
    """A model in a temporary file that lasts as long as this object. Workers map the file, and so share its memory."""

    def __init__(self, model: Any) -> None:
        """Writes `model`, which is either schema objects or a model's bytes."""
        with tempfile.NamedTemporaryFile(prefix="tflite_testing_", suffix=".tflite", delete=False) as file:
            self.path = Path(file.name)
            # This also runs at exit, where a command skips garbage collection.
            weakref.finalize(self, _remove, self.path, os.getpid())
            if isinstance(model, bytes | memoryview):
                file.write(model)
            else:
                _write(model, file)
            file.flush()
            self.content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker has a copy of the object, but does not own the file.
        path.unlink(missing_ok=True)


def pack(tables: Any) -> bytes:
    """Serializes the schema objects of a model as the bytes of a TFLite file."""
    _write(tables, file := io.BytesIO())
    return file.getvalue()


def _write(tables: Any, file: Any) -> None:
    """Writes a model to a file. If its weights are too large for a flatbuffer, they are written after it."""
    sizes = [0 if buffer.data is None else len(buffer.data) for buffer in tables.buffers or ()]
    head = copy.copy(tables)
    if sum(sizes) > MOST_BYTES_INSIDE:
        head.buffers = [table("Buffer", offset=int(size > 0), size=size) for size in sizes]
        _write_weights_outside(head, tables, file)
    elif sum(sizes) > MOST_BYTES_AT_ONCE:
        head.buffers = [table("Buffer", data=np.zeros(1, np.uint8) if size else None) for size in sizes]
        _write_weights_inside(head, tables, file)
    else:
        head.buffers = tables.buffers and list(map(_computed, tables.buffers))
        file.write(_serialize(head, sum(sizes)))


def _parts(buffer: Any) -> Iterable[Any]:
    if not isinstance(buffer.data, DeferredWeights):
        return [bytes(buffer.data) if isinstance(buffer.data, list) else buffer.data]
    return (np.ascontiguousarray(part, np.float32).reshape(-1).view(np.uint8) for part in buffer.data.parts())


def _computed(buffer: Any) -> Any:
    if not isinstance(buffer.data, DeferredWeights):
        return buffer
    return table("Buffer", data=np.frombuffer(b"".join(_parts(buffer)), np.uint8))


def _write_weights_inside(head: Any, tables: Any, file: Any) -> None:
    """Writes `head`, whose buffers hold a placeholder, and points each of them at a vector that is written after it."""
    content = _serialize(head, 0)
    root, end = schema.Model.GetRootAs(content, 0), len(content)
    for index, buffer in enumerate(tables.buffers):
        if head.buffers[index].data is not None:
            placeholder = root.Buffers(index)._tab  # noqa: SLF001
            field = placeholder.Pos + placeholder.Offset(4)
            vector = file.seek(end + -(end + 4) % _ALIGNMENT)  # Its length comes before the aligned data.
            struct.pack_into("<I", content, field, vector - field)
            end = vector + file.write(struct.pack("<I", len(buffer.data))) + sum(map(file.write, _parts(buffer)))
    file.seek(0)
    file.write(content)


def _write_weights_outside(head: Any, tables: Any, file: Any) -> None:
    end = len(_serialize(head, 0))  # An offset takes eight bytes, whatever its value.
    for location, buffer in zip(head.buffers, tables.buffers, strict=True):
        if location.size:
            location.offset = file.seek(end + -end % _ALIGNMENT)
            end = location.offset + sum(map(file.write, _parts(buffer)))
    file.seek(0)
    file.write(_serialize(head, 0))


def _serialize(tables: Any, weight_bytes: int) -> memoryview:
    builder = flatbuffers.Builder(weight_bytes * 21 // 20 + 2**12)
    builder.Finish(tables.Pack(builder), b"TFL3")
    return memoryview(builder.Bytes)[builder.Head() :]


def inline_weights(tables: Any, model: Path | None) -> list[str]:
    """Moves a model's external weights into `tables`, and returns the names of the files that they came from.

    Every runtime and tool can then find the weights. As in LiteRT's CompiledModel, each group of external buffers is a
    file whose path is relative to the folder of `model`.
    """
    external = {buffer.id: buffer for buffer in tables.externalBuffers or ()}
    groups = [os.fsdecode(group.name or b"") for group in tables.externalBufferGroups or ()]
    files: dict[str, np.ndarray] = {}
    buffer_indices: dict[int, int] = {}
    for tensor in (tensor for graph in tables.subgraphs for tensor in graph.tensors or () if tensor.externalBuffer):
        buffer = external.get(tensor.externalBuffer)
        if buffer is None or buffer.group >= len(groups) or not (name := groups[buffer.group]):
            raise RequestError(
                f"{model or 'The model'} is a corrupt TFLite model: it names no file for the external buffer "
                f"{tensor.externalBuffer}. Convert it again."
            )
        if name not in files:
            files[name] = np.memmap(_weights_file(name, model), np.uint8, "r")
        if (end := buffer.offset + buffer.length) > len(files[name]):
            raise RequestError(
                f"The weights file {name} is truncated, or belongs to another model: {model} reads it up to byte "
                f"{end:,}, but it has {len(files[name]):,}. Copy both files again."
            )
        if buffer.id not in buffer_indices:
            buffer_indices[buffer.id] = len(tables.buffers)
            tables.buffers.append(table("Buffer", data=np.asarray(files[name][buffer.offset : end])))
        tensor.buffer, tensor.externalBuffer = buffer_indices[buffer.id], 0
    tables.externalBuffers = tables.externalBufferGroups = None
    return list(files)


def _weights_file(name: str, model: Path | None) -> Path:
    """Returns the path of an external weights file. Raises RequestError unless it is in the model's folder."""
    if model is None:
        raise RequestError(f"The model keeps its weights in the file {name!r}. Give the model's path, not its bytes.")
    # Links are not resolved: Bazel's runfiles and the caches of model hubs consist of them.
    folder = model.absolute().parent
    path = folder / name
    if ".." in Path(name).parts or not path.is_relative_to(folder):
        raise RequestError(
            f"{model} takes its weights from {name!r}, which is not a path within its folder. That file is not read, "
            "since it could end up in a report or a reproducer. Convert the model with its weights beside it."
        )
    if not path.is_file():
        raise RequestError(
            f"{model} keeps its weights in the file {name!r}, which is not beside it. "
            "Copy the file there. Under Bazel, list it in the test's `data`, and give the model as tflite_model_file."
        )
    check_model_file(path, "weights file")
    return path
