"""A model that has been read whole and found sound, as the analyzer and contracts look at it."""

import collections
import functools

from tflite_testing._inspect.analysis.verify import unpack
from tflite_testing._tflite.flatbuffer import Corrupt, Flatbuffer, Tensor, decode, listed


class InspectedModel(Flatbuffer):
    inlines_weights = False  # It describes the file as it is. A worker that runs it gets the weights.

    def check(self) -> None:
        super().check()
        self.tables = unpack(self)  # The schema's ModelT.
        # The length of each, by id. They lie in other files, and count as the model's own.
        self.external_buffers = {one.id: one.length for one in listed(vars(self.tables).get("externalBuffers"))}
        for tensor in self.all_tensors():
            if tensor.external_buffer and tensor.external_buffer not in self.external_buffers:
                raise Corrupt(f"it refers to the external buffer {tensor.external_buffer}, and does not list it")
        self.size = len(self.content) + sum(self.external_buffers.values())

    def constant_size(self, tensor: Tensor) -> int:
        """In bytes. It is 0 for a tensor that is no constant."""
        return (
            self.external_buffers[tensor.external_buffer] if tensor.external_buffer else len(self.buffer(tensor.buffer))
        )

    def op_counts(self) -> dict[str, dict[int, int]]:
        """By name, then by version, both sorted."""
        counts = collections.Counter((op.code.name, op.code.version) for op in self.all_ops())
        by_name: dict[str, dict[int, int]] = {}
        for (name, version), count in sorted(counts.items()):
            by_name.setdefault(name, {})[version] = count
        return by_name

    def dtype_counts(self) -> dict[str, int]:
        return dict(sorted(collections.Counter(tensor.dtype for tensor in self.all_tensors()).items()))

    def buffer(self, index: int) -> memoryview:
        """A view of the file, wherever in it the bytes are kept."""
        table = self.tables.buffers[index] if self.tables.buffers else None
        if table and table.offset > 1:
            return memoryview(self.content)[table.offset : table.offset + table.size]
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
