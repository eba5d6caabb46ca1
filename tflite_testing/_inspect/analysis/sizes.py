"""What a model's bytes are spent on."""

import collections
from typing import Any

from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._tflite.flatbuffer import listed


def constant_bytes(model: InspectedModel) -> dict[str, int]:
    """By dtype. A buffer that several tensors share counts once."""
    sizes: collections.Counter[str] = collections.Counter()
    for tensor in {(tensor.buffer, tensor.external_buffer): tensor for tensor in model.all_tensors()}.values():
        sizes[tensor.dtype] += model.constant_size(tensor)
    return dict(sorted((+sizes).items()))


def bytes_by_kind(model: InspectedModel) -> dict[str, int]:
    """The parts add up to the model's size."""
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
    """Such as `46.8 MB`, in powers of 1,000."""
    size = float(f"{size:.{digits}g}")
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(size) >= factor:
            return f"{size / factor:g} {unit}"
    return f"{size:g} bytes"


def _custom_option_bytes(op: Any) -> int:
    return op.largeCustomOptionsSize if op.customOptions is None else len(op.customOptions)
