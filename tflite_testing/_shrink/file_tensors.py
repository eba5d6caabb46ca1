"""Cuts, runs and edits the first subgraph of a TFLite model, addressing its tensors by name."""

import functools
from typing import Any

import numpy as np

from tflite_testing._core.tensors import (
    DEFAULT_SIGNATURE,
    Signature,
    Tensors,
    as_real,
    as_stored,
    is_inexact,
    quantized_range,
)
from tflite_testing._devices.protocol import Device
from tflite_testing._frameworks.candidate import Windows
from tflite_testing._tflite.constants import read_constant, stored_values
from tflite_testing._tflite.cutting import Cutter, can_pass
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor
from tflite_testing._tflite.writing import editable, pack, table

_EDITABLE_TYPES = ("float32", "float16", "int8", "uint8", "int16", "int32", "int64", "bool")


@functools.lru_cache(maxsize=4)
def tensor_indices(model: Flatbuffer) -> dict[str, int]:
    """Returns the index of each tensor in the model's first subgraph, by the tensor's name."""
    return {tensor.name: tensor.index for tensor in model.tensors(0)}


def piece_by_names(cutter: Cutter, ops: list[Op], inputs: list[str], outputs: list[str]) -> Flatbuffer:
    """Returns a model of just `ops`, like `piece`, with its inputs and outputs given as tensor names."""
    indices = tensor_indices(cutter.model)
    return piece(cutter, ops, [indices[key] for key in inputs], [indices[key] for key in outputs])


def piece(cutter: Cutter, ops: list[Op], inputs: list[int], outputs: list[int]) -> Flatbuffer:
    """Returns a model of just `ops`, whose one signature names the inputs x0, x1, ... and the outputs y0, y1, ..."""
    named_inputs = {f"x{number}": index for number, index in enumerate(inputs)}
    named_outputs = {f"y{number}": index for number, index in enumerate(outputs)}
    return Flatbuffer(pack(cutter.part(ops, named_inputs, named_outputs, DEFAULT_SIGNATURE)))


def run_samples(device: Device, model: Flatbuffer, samples: list[Tensors]) -> list[Tensors]:
    """Runs the samples in order on one interpreter, and returns their dequantized outputs. Call it in a worker."""
    loaded = device.load(model)
    ((key, signature),) = loaded.signatures.items()
    rows = (loaded.invoke(key, _stored_inputs(sample, signature)) for sample in samples)
    return [{name: as_real(row[name], spec) for name, spec in signature.outputs.items()} for row in rows]


def _stored_inputs(sample: Tensors, signature: Signature) -> Tensors:
    return {name: as_stored(sample[name], spec) for name, spec in signature.inputs.items()}


def is_editable(constant: Tensor) -> bool:
    """Returns whether the constant has a type and a quantization that `store_values` can write."""
    return constant.dtype in _EDITABLE_TYPES and not constant.has_scale_tensor


def real_values(model: Flatbuffer, name: str) -> np.ndarray:
    """Returns the values of the named constant, dequantized. Raises Unauditable if they cannot be decoded."""
    tensor = model.tensor(0, tensor_indices(model)[name])
    is_real = tensor.is_quantized or is_inexact(tensor.dtype)
    return read_constant(model, 0, tensor).values if is_real else stored_values(model, tensor)


def store_values(model: Flatbuffer, tables: Any, name: str, values: np.ndarray) -> np.ndarray:
    """Writes new values for the named constant into the model's editable `tables`, keeping the constant's scales.

    Returns the values that the constant then has, after rounding.
    """
    tensor = model.tensor(0, tensor_indices(model)[name])
    if not tensor.is_quantized:
        _set_data(tables, tensor.index, stored := values.astype(tensor.dtype))
        return stored.astype(values.dtype)
    old, old_integers = read_constant(model, 0, tensor), stored_values(model, tensor).astype(np.int64)
    low, high = quantized_range(tensor.dtype)
    integers = np.clip(old_integers + np.rint((values - old.values) / old.step), max(low, -high), high)
    _set_data(tables, tensor.index, integers.astype(tensor.dtype))
    return np.asarray(old.values + (integers - old_integers) * old.step, np.float32)


def sliced_tensors(model: Flatbuffer, windows: Windows) -> Flatbuffer:
    """Returns the model with the named inputs and constants sliced. The runtime infers the other tensors' shapes."""
    tables, indices = editable(model), tensor_indices(model)
    for name, window in windows.items():
        if name not in indices:
            continue
        tensor, edited = model.tensor(0, indices[name]), tables.subgraphs[0].tensors[indices[name]]
        sizes = [part.stop - part.start for part in window]
        edited.shape = [1 if old is None else new for old, new in zip(tensor.shape, sizes, strict=False)]
        edited.shapeSignature = [-1 if old is None else new for old, new in zip(tensor.shape, sizes, strict=False)]
        if tensor.index in model.constants(0):
            _set_data(tables, tensor.index, stored_values(model, tensor)[window])
            if len(tensor.scales) > 1:
                quantization = edited.quantization
                channels = window[quantization.quantizedDimension if len(window) > 1 else 0]
                quantization.scale, quantization.zeroPoint = (
                    quantization.scale[channels],
                    quantization.zeroPoint[channels],
                )
            for op in model.ops(0):
                if op.code.name == "DEQUANTIZE" and op.inputs[0] == tensor.index:
                    tables.subgraphs[0].tensors[op.outputs[0]].shape = edited.shape
    return Flatbuffer(pack(tables))


def with_true_shapes(model: Flatbuffer, device: Device, sample: Tensors) -> Flatbuffer:
    """Runs the model on `sample`, and returns a copy whose stored static shapes are the ones that the run gave.

    A runtime that cannot resize tensors relies on the stored shapes. Call this in a worker.
    """
    loaded, tables = device.load(model, keep_tensors=True), editable(model)
    ((key, signature),) = loaded.signatures.items()
    loaded.invoke(key, _stored_inputs(sample, signature))
    for tensor in (output for op in model.ops(0) for output in model.tensors_of(op, op.outputs)):
        if can_pass(tensor) and None not in tensor.shape:
            edited = tables.subgraphs[0].tensors[tensor.index]
            edited.shape, edited.shapeSignature = list(loaded.tensor(0, tensor.index).shape), None
    return Flatbuffer(pack(tables))


def _set_data(tables: Any, index: int, values: np.ndarray) -> None:
    """Stores a constant's values in a new buffer, since its old buffer may be shared with an equal constant."""
    tensor = tables.subgraphs[0].tensors[index]
    old, tensor.buffer = tensor.buffer, len(tables.buffers)
    tables.buffers.append(table("Buffer", data=np.ascontiguousarray(values).reshape(-1).view(np.uint8)))
    if all(other.buffer != old for graph in tables.subgraphs for other in graph.tensors):
        tables.buffers[old] = table("Buffer")
