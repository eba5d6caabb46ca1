"""The real values that a model's constants stand for, however they are stored."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tflite_testing._core.tensors import numpy_dtype, quantized_range
from tflite_testing._tflite.flatbuffer import Flatbuffer, Tensor, schema

HALF_TYPES = ("float16", "bfloat16")
_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}


class Unauditable(Exception):
    """The message finishes the sentence "Not audited: the model, since ..."."""


@dataclass(frozen=True)
class Constant:
    """`step` is the distance between neighbouring codes, and broadcasts to `values`. It is 0 for float32.

    `end` is 1 where a value has the highest code, and -1 where it has the lowest.
    """

    values: np.ndarray
    step: np.ndarray
    end: np.ndarray

    def shaken(self, random: np.random.Generator) -> np.ndarray:
        """Each value half a step up or down: as far as rounding can have moved it."""
        return self.values + self.step * (random.integers(2, size=self.values.shape, dtype=np.int8) - np.float32(0.5))


class _Unrounded(Tensor):
    """The result of quantizing a float32 constant as the model runs. Its buffer is that constant's."""


def rounded_constants(model: Flatbuffer, subgraph: int) -> dict[int, Tensor]:
    """The stored tensor behind each quantized constant, and behind each result of (de)quantizing a constant."""
    stored = model.constants(subgraph)
    found = {index: tensor for index, tensor in stored.items() if tensor.is_quantized}
    for op in model.ops(subgraph):
        if op.code.name == "DEQUANTIZE" and (operand := found.get(op.inputs[0]) or stored.get(op.inputs[0])):
            found[op.outputs[0]] = operand
        elif op.code.name == "QUANTIZE" and (operand := stored.get(op.inputs[0])) and operand.dtype == "float32":
            result = replace(model.tensor(subgraph, op.outputs[0]), buffer=operand.buffer, shape=operand.shape)
            found[op.outputs[0]] = _Unrounded(**vars(result))
    return found


def stored_values(model: Flatbuffer, tensor: Tensor) -> np.ndarray:
    """Values of under 8 bits come as int8."""
    data, shape = model.data(tensor.buffer), tuple(size or 0 for size in tensor.shape)
    if bits := _PACKED_BITS.get(tensor.dtype):
        codes = ((data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) << (8 - bits)).ravel()[: math.prod(shape)]
        values = (codes >> (8 - bits) if tensor.dtype == "uint4" else codes.view(np.int8) >> (8 - bits)).view(np.int8)
    elif tensor.dtype.startswith(("float8", "string", "type_")):
        raise Unauditable(f"a constant holds {tensor.dtype}")
    else:
        values = data.view(numpy_dtype(tensor.dtype))
    if values.size != math.prod(shape):
        raise Unauditable("a constant is stored sparsely")
    return values.reshape(shape)


def with_perturbed_weights(model: Flatbuffer, nudge: Callable[[np.ndarray], np.ndarray], *dtypes: str) -> Flatbuffer:
    """A copy, in which `nudge` has changed each constant of those types."""
    changed = Flatbuffer(bytearray(model.content))
    constants = (one for graph in range(model.subgraph_count) for one in model.constants(graph).values())
    for buffer, dtype in sorted({(one.buffer, one.dtype) for one in constants if one.dtype in dtypes}):
        weights = changed.data(buffer).view(dtype)
        weights[:] = nudge(weights)
    return Flatbuffer(bytes(changed.content))


def read_constant(model: Flatbuffer, subgraph: int, tensor: Tensor) -> Constant:
    is_unrounded = isinstance(tensor, _Unrounded)
    stored = stored_values(model, replace(tensor, dtype="float32") if is_unrounded else tensor)
    if tensor.dtype == "float32":
        return Constant(stored, np.zeros(()), np.zeros((), np.int8))
    if tensor.dtype in HALF_TYPES:
        magnitude = np.abs(stored)
        above = (magnitude.view(np.uint16) + np.uint16(1)).view(stored.dtype).astype(np.float32)
        values, at_end = stored.astype(np.float32), ~np.isfinite(above)
        step = np.where(at_end, 1, above - np.where(at_end, 0, np.abs(values)))
        return Constant(values, step, (np.sign(np.nan_to_num(values)) * at_end).astype(np.int8))
    scale, zero_point = _scales(model, subgraph, tensor, stored.shape)
    low, high = quantized_range(tensor.dtype)
    if is_unrounded:
        stored = np.clip(np.trunc(stored / scale + np.copysign(0.5, stored)) + zero_point, low, high).astype(np.int32)
    # Weights leave the lowest code out, so that their range is symmetric.
    end = (stored >= high).astype(np.int8) - (stored <= low + 1)
    exact = np.float32 if stored.itemsize <= 2 else np.float64
    with np.errstate(all="ignore"):  # A mask of the lowest float gets a scale that overflows.
        return Constant(np.asarray((stored - zero_point.astype(exact)) * scale, np.float32), scale, end)


def _scales(model: Flatbuffer, subgraph: int, tensor: Tensor, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """And zero points. Both broadcast to the shape."""
    parameters = schema.QuantizationParametersT.InitFromObj(
        model.root.Subgraphs(subgraph).Tensors(tensor.index).Quantization()
    )
    if not tensor.has_scale_tensor:
        axis = parameters.quantizedDimension if len(shape) > 1 else 0
        if len(tensor.scales) > 1 and shape[axis : axis + 1] != (len(tensor.scales),):
            raise Unauditable("a constant's scales fit none of its axes")
        along = [-1 if position == axis else 1 for position in range(len(shape))]
        return np.array(tensor.scales, np.float32).reshape(along), np.array(tensor.zero_points or [0]).reshape(along)
    details: Any = parameters.details
    if parameters.detailsType != schema.QuantizationDetails.BlockwiseQuantization or not details.blockSize:
        raise Unauditable("a constant's blocks span several axes")

    def by_value(index: int) -> np.ndarray:
        blocks = stored_values(model, model.tensor(subgraph, index)).astype(np.float32)
        if blocks.size * details.blockSize != math.prod(shape):
            raise Unauditable("a constant's blocks are not of one size")
        return np.repeat(blocks.ravel(), details.blockSize).reshape(shape)

    return by_value(details.scales), by_value(details.zeroPoints) if details.zeroPoints > 0 else np.zeros(())
