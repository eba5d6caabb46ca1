"""A model that has been read whole and found sound, as the analyzer and contracts look at it."""

import collections
import functools
from dataclasses import dataclass
from pathlib import Path

from tflite_testing._inspect.analysis.verify import listed, unpack
from tflite_testing._model.flatbuffer import Flatbuffer, Op, OpCode, decode


@dataclass(frozen=True)
class PlacedOp:
    """An op, where it stands, and the source layer that its output is named after."""

    subgraph: int
    op: Op
    layer: str

    @property
    def code(self) -> OpCode:
        return self.op.code

    @property
    def position(self) -> str:
        """As the text format numbers it."""
        return f"Subgraph#{self.subgraph} Op#{self.op.index}" if self.subgraph else f"Op#{self.op.index}"


class InspectedModel:
    """`tables` is the schema's ModelT."""

    def __init__(self, model: Path | bytes) -> None:
        self.flatbuffer = Flatbuffer.read(model)
        self.tables = unpack(self.flatbuffer)
        self.size = len(self.flatbuffer.content)

    @functools.cached_property
    def ops(self) -> list[PlacedOp]:
        return [PlacedOp(subgraph, op, self._layer(subgraph, op)) for subgraph, op in self.flatbuffer.placed_ops()]

    def op_counts(self) -> dict[str, dict[int, int]]:
        """By name, then by version, both sorted."""
        counts = collections.Counter((placed.code.name, placed.code.version) for placed in self.ops)
        by_name: dict[str, dict[int, int]] = {}
        for (name, version), count in sorted(counts.items()):
            by_name.setdefault(name, {})[version] = count
        return by_name

    def dtype_counts(self) -> dict[str, int]:
        return dict(sorted(collections.Counter(tensor.dtype for tensor in self.flatbuffer.all_tensors()).items()))

    def buffer(self, index: int) -> memoryview:
        """A view of the file, wherever in it the bytes are kept."""
        table = self.tables.buffers[index] if self.tables.buffers else None
        if table and table.offset > 1:
            return memoryview(self.flatbuffer.content)[table.offset : table.offset + table.size]
        return memoryview(b"" if table is None or table.data is None else table.data)

    @functools.cached_property
    def metadata(self) -> dict[str, int]:
        """The buffer of each entry, by name."""
        return {decode(entry.name): entry.buffer for entry in listed(self.tables.metadata)}

    @property
    def recorded_runtime(self) -> str | None:
        """The oldest runtime that can load the model, as its converter wrote it down."""
        if "min_runtime_version" not in self.metadata:
            return None
        padded = bytes(self.buffer(self.metadata["min_runtime_version"])[:64])
        return decode(padded.partition(b"\0")[0]) or None

    def _layer(self, subgraph: int, op: Op) -> str:
        # A fused op's output bears the names of all its source ops, joined by semicolons.
        outputs = self.flatbuffer.tensors_at(subgraph, op.outputs)
        return outputs[0].name.partition(";")[0] if outputs else ""
