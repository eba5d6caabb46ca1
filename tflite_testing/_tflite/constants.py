"""Reads the real values of a model's constants, whether they are float, half precision, quantized or sparse."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tflite_testing._core.tensors import numpy_dtype, quantized_range
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor, schema

HALF_TYPES = ("float16", "bfloat16")
_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
_PART_SIZE = 2**16  # This many values stay in the CPU's cache.
# The positions of the activation, the weights and the bias among an op's inputs.
BIAS_OPERANDS = dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), (0, 1, 2)) | {
    "TRANSPOSE_CONV": (2, 1, 3)
}


class Unauditable(Exception):
    """A model or a part of it cannot be audited. The message completes "Not audited: the model, since ..."."""


@dataclass(frozen=True)
class Constant:
    """The real values of a constant, and the precision with which they are stored.

    `step` is the distance between neighbouring representable values (0 for float32), and broadcasts to `values`. `end`
    is 1 where a value is the highest that can be stored, -1 where it is the lowest, and 0 elsewhere.
    """

    values: np.ndarray
    step: np.ndarray
    end: np.ndarray

    def with_rounding_noise(self, random: np.random.Generator) -> np.ndarray:
        """Returns the values, each moved randomly up or down by half a step, which is the largest rounding error."""
        return self.values + self.step * (random.integers(2, size=self.values.shape, dtype=np.int8) - np.float32(0.5))


class _QuantizedAtRunTime(Tensor):
    """The output of a QUANTIZE op on a float32 constant. Its buffer is that of the float32 constant."""


def is_rounded_tensor(model: Flatbuffer, tensor: Tensor) -> bool:
    """Returns whether the tensor is float32 in the float model, and has a coarser type here."""
    return tensor.is_quantized or (tensor.dtype == "float16" and model.is_narrowed_to_half)


def rounded_constants(model: Flatbuffer, subgraph: int) -> dict[int, Tensor]:
    """Finds the quantized constants and the outputs of ops that quantize, dequantize or densify a constant.

    Returns a dict from the index of each to the tensor that stores its values.
    """
    stored = model.constants(subgraph)
    found = {index: tensor for index, tensor in stored.items() if is_rounded_tensor(model, tensor)}
    for op in model.ops(subgraph):
        if op.code.name in ("DEQUANTIZE", "DENSIFY") and (
            operand := found.get(op.inputs[0]) or stored.get(op.inputs[0])
        ):
            found[op.outputs[0]] = operand
        elif op.code.name == "QUANTIZE" and (operand := stored.get(op.inputs[0])) and operand.dtype == "float32":
            result = replace(model.tensor(subgraph, op.outputs[0]), buffer=operand.buffer, shape=operand.shape)
            found[op.outputs[0]] = _QuantizedAtRunTime(**vars(result))
    return found


def integer_bias(model: Flatbuffer, op: Op) -> Tensor | None:
    """Returns the constant bias of an op that computes in integers, or None if it has no such bias."""
    if op.code.name not in BIAS_OPERANDS or len(op.inputs) <= (position := BIAS_OPERANDS[op.code.name][2]):
        return None
    bias = model.constants(op.subgraph).get(op.inputs[position])
    tensors = model.tensors_of(op, [*(op.inputs[position] for position in BIAS_OPERANDS[op.code.name]), *op.outputs])
    return bias if bias and bias.dtype in ("int32", "int64") and all(tensor.scales for tensor in tensors) else None


def block_scales(model: Flatbuffer, subgraph: int, tensor: Tensor) -> Tensor | None:
    """Returns the tensor with the scales of a constant that is quantized in blocks, or None for any other tensor."""
    if not tensor.has_scale_tensor:
        return None
    table = model.root.Subgraphs(subgraph).Tensors(tensor.index).Quantization()
    parameters = schema.QuantizationParametersT.InitFromObj(table)
    is_blockwise = parameters.detailsType == schema.QuantizationDetails.BlockwiseQuantization
    return model.tensor(subgraph, parameters.details.scales) if is_blockwise else None


def stored_values(model: Flatbuffer, tensor: Tensor, subgraph: int | None = None) -> np.ndarray:
    """Returns a constant's values as stored, without dequantizing them. Types narrower than 8 bits become int8.

    A sparse constant is made dense, which needs its `subgraph`. Raises Unauditable if the constant cannot be read.
    """
    data, shape = model.data(tensor.buffer), tuple(size or 0 for size in tensor.shape)
    if bits := _PACKED_BITS.get(tensor.dtype):
        shifted = ((data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) << (8 - bits)).ravel()[: math.prod(shape)]
        values = (shifted >> (8 - bits) if tensor.dtype == "uint4" else shifted.view(np.int8) >> (8 - bits)).view(
            np.int8
        )
    elif tensor.dtype.startswith(("float8", "string", "type_")):
        raise Unauditable(f"a constant has the type {tensor.dtype}")
    else:
        values = data.view(numpy_dtype(tensor.dtype))
    if subgraph is not None and (sparsity := model.root.Subgraphs(subgraph).Tensors(tensor.index).Sparsity()):
        try:
            return _dense(values, shape, schema.SparsityParametersT.InitFromObj(sparsity))
        except (ValueError, IndexError, KeyError, TypeError, AttributeError):
            raise Unauditable("a sparse constant's indices do not fit its values") from None
    if values.size != math.prod(shape):
        raise Unauditable("a constant's data does not fit its shape")
    return values.reshape(shape)


def _dense(values: np.ndarray, shape: tuple[int, ...], sparsity: Any) -> np.ndarray:
    """Returns a sparse constant's values at their places in an array of zeros.

    The values are the leaves of a tree. It has a level for each axis, and then for each axis within a block. A level
    is either dense, or lists the children of each node as compressed sparse rows do.
    """
    count, indices = 1, dict[int, np.ndarray]()  # For each axis, the index of each node of the current level.
    for axis, level in zip(sparsity.traversalOrder, sparsity.dimMetadata, strict=True):
        if level.format == schema.DimensionType.DENSE:
            children, own = np.full(count, level.denseSize), np.tile(np.arange(level.denseSize), count)
        else:
            children = np.diff(np.asarray(level.arraySegments.values, np.int64))
            own = np.asarray(level.arrayIndices.values, np.int64)
        count, indices = own.size, {other: np.repeat(index, children) for other, index in indices.items()}
        if axis < len(shape):
            indices[axis] = own
        else:
            blocked = sparsity.blockMap[axis - len(shape)]
            indices[blocked] = indices[blocked] * level.denseSize + own
    dense = np.zeros(shape, values.dtype)
    dense[tuple(indices[axis] for axis in range(len(shape)))] = values[:count]
    return dense


def with_perturbed_weights(model: Flatbuffer, perturb: Callable[[np.ndarray], np.ndarray], *dtypes: str) -> Flatbuffer:
    """Returns a copy of the model in which `perturb` has changed every constant that has one of the `dtypes`."""
    changed = Flatbuffer(bytearray(model.content))
    constants = (tensor for graph in range(model.subgraph_count) for tensor in model.constants(graph).values())
    for buffer, dtype in sorted({(tensor.buffer, tensor.dtype) for tensor in constants if tensor.dtype in dtypes}):
        weights = changed.data(buffer).view(dtype)
        weights[:] = perturb(weights)
    return Flatbuffer(bytes(changed.content))


def read_constant(model: Flatbuffer, subgraph: int, tensor: Tensor) -> Constant:
    """Returns the dequantized values of a constant, with their precision. Raises Unauditable if it cannot be read."""
    is_stored_in_float = isinstance(tensor, _QuantizedAtRunTime)
    stored = stored_values(model, replace(tensor, dtype="float32") if is_stored_in_float else tensor, subgraph)
    if tensor.dtype == "float32":
        return Constant(stored, np.zeros(()), np.zeros((), np.int8))
    if tensor.dtype in HALF_TYPES:
        magnitude = np.abs(stored)
        next_larger = (magnitude.view(np.uint16) + np.uint16(1)).view(stored.dtype).astype(np.float32)
        values, at_end = stored.astype(np.float32), ~np.isfinite(next_larger)
        step = np.where(at_end, 1, next_larger - np.where(at_end, 0, np.abs(values)))
        return Constant(values, step, (np.sign(np.nan_to_num(values)) * at_end).astype(np.int8))
    grouped, scale, zero_point = _with_scales(model, subgraph, tensor, stored)
    if is_stored_in_float:
        rounded = np.trunc(grouped / scale + np.copysign(0.5, grouped)) + zero_point
        grouped = np.clip(rounded, *quantized_range(tensor.dtype)).astype(np.int32)
    constant = _dequantized(grouped, scale, zero_point, tensor.dtype)
    if not tensor.has_scale_tensor:
        return constant
    fields = (constant.values, np.broadcast_to(scale, grouped.shape), constant.end)
    return Constant(*(field.reshape(stored.shape) for field in fields))


def read_in_parts(model: Flatbuffer, subgraph: int, tensor: Tensor) -> Iterator[Constant]:
    """Yields what `read_constant` returns, in consecutive parts of any shape, which take little memory."""
    if not tensor.is_quantized or isinstance(tensor, _QuantizedAtRunTime) or tensor.stored_size <= _PART_SIZE:
        yield read_constant(model, subgraph, tensor)
        return
    grouped, scale, zero_point = _with_scales(model, subgraph, tensor, stored_values(model, tensor, subgraph))
    count = max(_PART_SIZE * len(grouped) // grouped.size, 1)
    for start in range(0, len(grouped), count):
        rows = slice(start, start + count)
        parameters = (
            values[rows] if values.shape[:1] == grouped.shape[:1] else values for values in (scale, zero_point)
        )
        yield _dequantized(grouped[rows], next(parameters), next(parameters), tensor.dtype)


def storage_key(model: Flatbuffer, subgraph: int, tensor: Tensor) -> tuple[Any, ...]:
    """Returns a key that two constants share only if their real values are the same, as in two signatures."""
    table = model.root.Subgraphs(subgraph).Tensors(tensor.index)
    if table.Sparsity():
        return subgraph, tensor.index
    quantization, blocks = table.Quantization(), None
    if scales := block_scales(model, subgraph, tensor):
        zero_points = schema.QuantizationParametersT.InitFromObj(quantization).details.zeroPoints
        blocks = scales.buffer, zero_points > 0 and model.tensor(subgraph, zero_points).buffer
    axis = quantization and quantization.QuantizedDimension()
    return tensor.buffer, tensor.dtype, tensor.shape, tensor.scales, tensor.zero_points, axis, blocks


def _dequantized(stored: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, dtype: str) -> Constant:
    low, high = quantized_range(dtype)
    # Weights do not use the lowest quantized value, so that their range is symmetric.
    end = (stored >= high).astype(np.int8) - (stored <= low + 1)
    exact_dtype = np.float32 if stored.itemsize <= 2 else np.float64
    with np.errstate(all="ignore"):  # A mask that contains the lowest float gets a scale that overflows.
        return Constant(np.asarray((stored - zero_point.astype(exact_dtype)) * scale, np.float32), scale, end)


def _with_scales(
    model: Flatbuffer, subgraph: int, tensor: Tensor, stored: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns a quantized constant's values, with a row for each block if it has blocks, its scales and zero points.

    The three arrays broadcast together.
    """
    shape = stored.shape
    parameters = schema.QuantizationParametersT.InitFromObj(
        model.root.Subgraphs(subgraph).Tensors(tensor.index).Quantization()
    )
    if not tensor.has_scale_tensor:
        axis = parameters.quantizedDimension if len(shape) > 1 else 0
        if len(tensor.scales) > 1 and shape[axis : axis + 1] != (len(tensor.scales),):
            raise Unauditable("a constant's scales fit none of its axes")
        broadcast_shape = [-1 if position == axis else 1 for position in range(len(shape))]
        scales, zero_points = np.array(tensor.scales, np.float32), np.array(tensor.zero_points or [0])
        return stored, scales.reshape(broadcast_shape), zero_points.reshape(broadcast_shape)
    details: Any = parameters.details
    if parameters.detailsType != schema.QuantizationDetails.BlockwiseQuantization or not details.blockSize:
        raise Unauditable("a constant's blocks span several axes")

    def per_block(index: int) -> np.ndarray:
        blocks = stored_values(model, model.tensor(subgraph, index)).astype(np.float32)
        if blocks.size * details.blockSize != math.prod(shape):
            raise Unauditable("a constant's blocks differ in size")
        return blocks.reshape(-1, 1)

    scales = per_block(details.scales)
    zero_points = per_block(details.zeroPoints) if details.zeroPoints > 0 else np.zeros(())
    return stored.reshape(-1, details.blockSize), scales, zero_points
