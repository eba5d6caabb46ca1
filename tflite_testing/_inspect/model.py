"""Reads and validates a whole TFLite file, and measures its sizes and its interface."""

import collections
import functools
from typing import Any

import numpy as np

from tflite_testing._core.tensors import TensorSpec
from tflite_testing._tflite.flatbuffer import (
    Corrupt,
    Flatbuffer,
    Tensor,
    checked_count,
    checked_index,
    decode,
    listed,
    schema,
)


class InspectedModel(Flatbuffer):
    """A model whose tables are all read when it is opened, so that damage anywhere in the file is found first."""

    inlines_weights = False  # Describes the file as stored. A worker that runs the model gets the external weights.

    def check(self) -> None:
        super().check()
        self.tables = _unpack(self)  # The schema's ModelT.
        # The length of each buffer in another file, by id. These count towards the model's size.
        self.external_buffers = {
            buffer.id: buffer.length for buffer in listed(vars(self.tables).get("externalBuffers"))
        }
        for tensor in self.all_tensors():
            if tensor.external_buffer and tensor.external_buffer not in self.external_buffers:
                raise Corrupt(f"it refers to the external buffer {tensor.external_buffer}, and does not list it")
        self.size = len(self.content) + self.other_bytes + sum(self.external_buffers.values())

    def constant_size(self, tensor: Tensor) -> int:
        """Returns the size of a constant tensor's data in bytes, or 0 if the tensor is not a constant."""
        return (
            self.external_buffers[tensor.external_buffer] if tensor.external_buffer else len(self.buffer(tensor.buffer))
        )

    def op_counts(self) -> dict[str, dict[int, int]]:
        """Returns the number of ops by name and then by version, both sorted."""
        counts = collections.Counter((op.code.name, op.code.version) for op in self.all_ops())
        by_name: dict[str, dict[int, int]] = {}
        for (name, version), count in sorted(counts.items()):
            by_name.setdefault(name, {})[version] = count
        return by_name

    def dtype_counts(self) -> dict[str, int]:
        """Returns the number of tensors of each dtype."""
        return dict(sorted(collections.Counter(tensor.dtype for tensor in self.all_tensors()).items()))

    def buffer(self, index: int) -> memoryview:
        """Returns a view of a buffer's bytes, whether they are stored in the flatbuffer or after it."""
        table = self.tables.buffers[index] if self.tables.buffers else None
        if table and table.offset > 1:
            return memoryview(self.content)[table.offset : table.offset + table.size]
        return memoryview(b"" if table is None or table.data is None else table.data)

    @functools.cached_property
    def metadata(self) -> dict[str, int]:
        """The buffer index of each metadata entry, by name."""
        return {decode(entry.name): entry.buffer for entry in listed(self.tables.metadata)}

    @property
    def recorded_runtime(self) -> str | None:
        """The minimum runtime version that the converter recorded in the metadata, if any."""
        if "min_runtime_version" not in self.metadata:
            return None
        padded = bytes(self.buffer(self.metadata["min_runtime_version"])[:64])
        return decode(padded.partition(b"\0")[0]) or None


class _WholeStrings(np.ndarray):
    """The file's bytes, which raise Corrupt if a slice does not end at a NUL.

    The schema's code slices the bytes only to read strings, and would silently shorten a truncated one.
    """

    def __getitem__(self, where: Any) -> Any:
        if where.stop >= len(self) or super().__getitem__(where.stop) != 0:
            raise Corrupt("a name in it has no end")
        return super().__getitem__(where)


def _unpack(flatbuffer: Flatbuffer) -> Any:
    """Reads every table into the schema's ModelT, whose weights are views of the file."""
    root = schema.Model.GetRootAs(np.frombuffer(flatbuffer.content, np.uint8).view(_WholeStrings), 0)
    graphs = [root.Subgraphs(index) for index in range(flatbuffer.subgraph_count)]
    checked_count(sum(graph.TensorsLength() for graph in graphs), "tensors")
    checked_count(root.MetadataLength(), "metadata entries")
    model = schema.ModelT.InitFromObj(root)
    _check_references(model, len(flatbuffer.content))
    return model


def _check_references(model: Any, size: int) -> None:
    """Raises Corrupt if a buffer index, a tensor index or an offset in the schema's ModelT is out of range."""
    buffer_count = len(listed(model.buffers))
    for entry in listed(model.metadata):
        checked_index(entry.buffer, buffer_count, "buffer")
    for graph in model.subgraphs:
        tensors = listed(graph.tensors)
        for index in listed(graph.inputs) + listed(graph.outputs):
            checked_index(index, len(tensors), "tensor")
        for tensor in tensors:
            if tensor.buffer:  # Buffer 0 means "none", even in a model that has no buffers.
                checked_index(tensor.buffer, buffer_count, "buffer")
        for op in listed(graph.operators):
            if op.largeCustomOptionsOffset + op.largeCustomOptionsSize > size:
                raise Corrupt("an op's options lie past its end")


def constant_bytes(model: InspectedModel) -> dict[str, int]:
    """Returns the total size of the model's constants by dtype. A buffer that several tensors share counts once."""
    sizes: collections.Counter[str] = collections.Counter()
    for tensor in {(tensor.buffer, tensor.external_buffer): tensor for tensor in model.all_tensors()}.values():
        sizes[tensor.dtype] += model.constant_size(tensor)
    return dict(sorted((+sizes).items()))


def bytes_by_kind(model: InspectedModel) -> dict[str, int]:
    """Splits the model's size in bytes into constants, metadata, unused buffers, custom options and structure."""
    constants = {tensor.buffer for tensor in model.all_tensors()}
    metadata = set(model.metadata.values()) - constants
    unused = set(range(len(listed(model.tables.buffers)))) - constants - metadata
    sizes = {
        kind: sum(len(model.buffer(index)) for index in buffers)
        for kind, buffers in (("constants", constants), ("metadata", metadata), ("unused_buffers", unused))
    }
    sizes["constants"] += sum(model.external_buffers.values())
    ops = [op for graph in model.tables.subgraphs for op in listed(graph.operators)]
    sizes["custom_options"] = sum(map(_custom_option_bytes, ops))
    return {**sizes, "structure": model.size - sum(sizes.values())}


def format_size(size: float, digits: int = 3) -> str:
    """Formats a number of bytes in powers of 1,000, such as `46.8 MB`, to `digits` significant digits."""
    size = float(f"{size:.{digits}g}")
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(size) >= factor:
            return f"{size / factor:g} {unit}"
    return f"{size:g} bytes"


def _custom_option_bytes(op: Any) -> int:
    return op.largeCustomOptionsSize if op.customOptions is None else len(op.customOptions)


def interface_facts(model: InspectedModel) -> dict[str, str]:
    """Describes the model's signatures, inputs and outputs as pairs of strings, in a fixed order.

    An example is {"serving_default input x": "int8[1,8] scale 0.5 zero point -128"}.
    """
    facts = {}
    for key, signature in sorted(model.signatures().items()):
        entry = model.entries[key]
        graph = model.tables.subgraphs[entry.subgraph]
        facts[key] = "a signature" if model.has_signatures else "no signature; tensors go by their own names"
        for side, specs, indices, order in (
            ("input", signature.inputs, entry.inputs, listed(graph.inputs)),
            ("output", signature.outputs, entry.outputs, listed(graph.outputs)),
        ):
            facts |= {f"{key} {side} {name}": _type_text(spec) for name, spec in sorted(specs.items())}
            # Many apps bind tensors by position, and the converter does not keep positions.
            if len(indices) > 1:
                names = (name for index in dict.fromkeys(order) for name in sorted(indices) if indices[name] == index)
                facts[f"{key} {side}s by position"] = ", ".join(names)
    return facts


def _type_text(spec: TensorSpec) -> str:
    if spec.quantization is None:
        return spec.describe()
    scale = np.format_float_positional(np.float32(spec.quantization.scale), trim="-")
    return f"{spec.describe()} scale {scale} zero point {spec.quantization.zero_point}"
