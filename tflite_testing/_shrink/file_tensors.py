"""Cuts, runs and edits a flatbuffer's first subgraph by its tensors' names."""

import functools
from typing import Any

import numpy as np

from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Tensors, as_real, as_stored, is_inexact, quantized_range
from tflite_testing._devices.protocol import Device
from tflite_testing._frameworks.candidate import Windows
from tflite_testing._tflite.constants import read_constant, stored_values
from tflite_testing._tflite.cutting import Cutter, can_pass
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor
from tflite_testing._tflite.writing import editable, pack, table

_EDITABLE_TYPES = ("float32", "float16", "int8", "uint8", "int16", "int32", "int64", "bool")


@functools.lru_cache(maxsize=4)
def tensor_indices(model: Flatbuffer) -> dict[str, int]:
    return {tensor.name: tensor.index for tensor in model.tensors(0)}


def piece_by_names(cutter: Cutter, ops: list[Op], inputs: list[str], outputs: list[str]) -> Flatbuffer:
    indices = tensor_indices(cutter.model)
    return piece(cutter, ops, [indices[key] for key in inputs], [indices[key] for key in outputs])


def piece(cutter: Cutter, ops: list[Op], inputs: list[int], outputs: list[int]) -> Flatbuffer:
    fed, given = (
        {f"{letter}{number}": index for number, index in enumerate(side)}
        for letter, side in (("x", inputs), ("y", outputs))
    )
    return Flatbuffer(pack(cutter.part(ops, fed, given, DEFAULT_SIGNATURE)))


def run_samples(device: Device, model: Flatbuffer, samples: list[Tensors]) -> list[Tensors]:
    """In the device's worker, on one interpreter. Inputs and outputs are real values."""
    loaded = device.load(model)
    ((key, signature),) = loaded.signatures.items()
    rows = (
        loaded.invoke(key, {name: as_stored(one[name], spec) for name, spec in signature.inputs.items()})
        for one in samples
    )
    return [{name: as_real(row[name], spec) for name, spec in signature.outputs.items()} for row in rows]


def is_editable(constant: Tensor) -> bool:
    return constant.dtype in _EDITABLE_TYPES and not constant.has_scale_tensor


def real_values(model: Flatbuffer, name: str) -> np.ndarray:
    """Of a constant. Raises Unauditable."""
    tensor = model.tensor(0, tensor_indices(model)[name])
    is_real = tensor.is_quantized or is_inexact(tensor.dtype)
    return read_constant(model, 0, tensor).values if is_real else stored_values(model, tensor)


def store_values(model: Flatbuffer, tables: Any, name: str, values: np.ndarray) -> np.ndarray:
    """Writes a constant into the model's `tables`, with the scales that it has. Gives what it then stands for."""
    tensor = model.tensor(0, tensor_indices(model)[name])
    if not tensor.is_quantized:
        _set_data(tables, tensor.index, stored := values.astype(tensor.dtype))
        return stored.astype(values.dtype)
    old, codes = read_constant(model, 0, tensor), stored_values(model, tensor).astype(np.int64)
    low, high = quantized_range(tensor.dtype)
    new = np.clip(codes + np.rint((values - old.values) / old.step), max(low, -high), high)
    _set_data(tables, tensor.index, new.astype(tensor.dtype))
    return np.asarray(old.values + (new - codes) * old.step, np.float32)


def sliced_tensors(model: Flatbuffer, windows: Windows) -> Flatbuffer:
    """Of inputs and constants. The runtime works out the other tensors' shapes."""
    tables, indices = editable(model), tensor_indices(model)
    for name, window in ((name, window) for name, window in windows.items() if name in indices):
        tensor, made = model.tensor(0, indices[name]), tables.subgraphs[0].tensors[indices[name]]
        sizes = [part.stop - part.start for part in window]
        made.shape = [1 if old is None else new for old, new in zip(tensor.shape, sizes, strict=False)]
        made.shapeSignature = [-1 if old is None else new for old, new in zip(tensor.shape, sizes, strict=False)]
        if tensor.index in model.constants(0):
            _set_data(tables, tensor.index, stored_values(model, tensor)[window])
            if len(tensor.scales) > 1:
                grid = made.quantization
                along = window[grid.quantizedDimension if len(window) > 1 else 0]
                grid.scale, grid.zeroPoint = grid.scale[along], grid.zeroPoint[along]
            for op in (op for op in model.ops(0) if op.code.name == "DEQUANTIZE" and op.inputs[0] == tensor.index):
                tables.subgraphs[0].tensors[op.outputs[0]].shape = made.shape
    return Flatbuffer(pack(tables))


def with_true_shapes(model: Flatbuffer, device: Device, sample: Tensors) -> Flatbuffer:
    """In the device's worker. A runtime that cannot resize takes the stored shapes for the truth."""
    loaded, tables = device.load(model, keep_tensors=True), editable(model)
    ((key, signature),) = loaded.signatures.items()
    loaded.invoke(key, {name: as_stored(sample[name], spec) for name, spec in signature.inputs.items()})
    for tensor in (one for op in model.ops(0) for one in model.tensors_of(op, op.outputs)):
        if can_pass(tensor) and None not in tensor.shape:
            made = tables.subgraphs[0].tensors[tensor.index]
            made.shape, made.shapeSignature = list(loaded.tensor(0, tensor.index).shape), None
    return Flatbuffer(pack(tables))


def _set_data(tables: Any, index: int, values: np.ndarray) -> None:
    """In a buffer of its own, since equal constants may share one."""
    tensor = tables.subgraphs[0].tensors[index]
    old, tensor.buffer = tensor.buffer, len(tables.buffers)
    tables.buffers.append(table("Buffer", data=np.ascontiguousarray(values).reshape(-1).view(np.uint8)))
    if all(one.buffer != old for graph in tables.subgraphs for one in graph.tensors):
        tables.buffers[old] = table("Buffer")
