"""Rewrites a quantized model so that it computes in float. Its ops and tensors keep their indices."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from tflite_testing._tflite.constants import (
    is_rounded_tensor,
    read_constant,
    read_in_parts,
    rounded_constants,
    storage_key,
)
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, OpCode, Tensor, schema
from tflite_testing._tflite.packing import DeferredWeights
from tflite_testing._tflite.writing import add_op_code, editable, table

Weights = np.ndarray | DeferredWeights
Values = Callable[[Op, int, Tensor], Weights]
"""Returns the float32 values of a rounded constant, given the op that reads it and its position in that op's inputs."""


def readers(model: Flatbuffer, subgraph: int) -> list[Op]:
    """Returns the ops that may read constants, without those that only quantize or unpack a constant.

    The list starts with a placeholder OUTPUT op, whose inputs are the outputs of the subgraph.
    """
    graph, rounded = model.root.Subgraphs(subgraph), rounded_constants(model, subgraph)
    outputs = tuple(map(graph.Outputs, range(graph.OutputsLength())))
    ops = [op for op in model.ops(subgraph) if not (op.outputs and op.outputs[0] in rounded)]
    return [Op(subgraph, len(model.ops(subgraph)), OpCode("OUTPUT", None, 1), outputs, (), ""), *ops]


def in_float(model: Flatbuffer, values: Values | None = None) -> Any:
    """Returns the schema objects of a copy of the model that computes in float.

    `values` supplies the new values of rounded constants, which by default are dequantized. Raises Unauditable.
    """
    tables = editable(model)
    cast, values, buffers = add_op_code(tables, "CAST"), values or _dequantizing(model), dict[Any, int]()
    for subgraph, graph in enumerate(tables.subgraphs):
        rounded = rounded_constants(model, subgraph)
        for tensor in model.tensors(subgraph):
            if is_rounded_tensor(model, tensor):
                rewritten = graph.tensors[tensor.index]
                rewritten.type, rewritten.quantization, rewritten.buffer = schema.TensorType.FLOAT32, None, 0
                rewritten.sparsity = None
        for op in model.ops(subgraph):
            if op.code.name in ("QUANTIZE", "DEQUANTIZE") or (op.code.name == "DENSIFY" and op.outputs[0] in rounded):
                inputs, outputs = op.inputs, op.outputs
                if outputs[0] in rounded:  # Kernels need constant weights, so this op gets dummy tensors instead.
                    inputs = (_add_constant(tables, graph, table("Tensor"), np.zeros(1, np.float32)),)
                    outputs = (len(graph.tensors),)
                    graph.tensors.append(table("Tensor", shape=[1]))
                graph.operators[op.index] = table("Operator", opcodeIndex=cast, inputs=inputs, outputs=outputs)
        _fill_constants(model, subgraph, tables, values, buffers)
    return tables


def _dequantizing(model: Flatbuffer) -> Values:
    """Returns a `Values` function that dequantizes each constant only when the model is written."""
    known: dict[Any, DeferredWeights] = {}

    def values(op: Op, _: int, tensor: Tensor) -> DeferredWeights:
        shape = tuple(size or 0 for size in tensor.shape)
        weights = DeferredWeights(shape, lambda: (part.values for part in read_in_parts(model, op.subgraph, tensor)))
        return known.setdefault(storage_key(model, op.subgraph, tensor), weights)

    return values


def _fill_constants(model: Flatbuffer, subgraph: int, tables: Any, values: Values, buffers: dict[Any, int]) -> None:
    """Stores the float values from `values` in the rounded constants of a subgraph.

    Two constants may have been merged because they rounded to the same values. An op that needs other values than the
    first reader therefore gets a new tensor. Through `buffers`, signatures that share weights keep sharing them.
    """
    graph, rounded = tables.subgraphs[subgraph], rounded_constants(model, subgraph)
    filled: dict[int, Weights] = {}
    for op in readers(model, subgraph):
        inputs = list(op.inputs)
        for position, index in enumerate(op.inputs):
            if index in rounded:
                wanted = values(op, position, rounded[index])
                if index not in filled:
                    filled[index] = wanted
                    _set_values(tables, graph.tensors[index], wanted, buffers)
                elif not _are_equal(wanted, filled[index]):
                    inputs[position] = _add_constant(tables, graph, graph.tensors[index], wanted)
        if tuple(inputs) != op.inputs and op.outputs:
            graph.operators[op.index].inputs = inputs


def _are_equal(first: Weights, second: Weights) -> bool:
    if isinstance(first, DeferredWeights) or isinstance(second, DeferredWeights):
        return first is second
    return first is second or np.array_equal(first, second)


def _add_constant(tables: Any, graph: Any, like: Any, values: Weights) -> int:
    graph.tensors.append(copy.copy(like))
    _set_values(tables, graph.tensors[-1], values, {})
    return len(graph.tensors) - 1


def _set_values(tables: Any, tensor: Any, values: Weights, buffers: dict[Any, int]) -> None:
    data: Any = values
    key: Any = values
    if not isinstance(values, DeferredWeights):
        data = np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint8)
        key = data.ctypes.data, data.size  # The buffer keeps this memory alive.
    if key not in buffers:
        buffers[key] = len(tables.buffers)
        tables.buffers.append(table("Buffer", data=data))
    tensor.buffer, tensor.shape, tensor.shapeSignature = buffers[key], list(values.shape), None


def with_simulated_rounding(model: Flatbuffer, random: np.random.Generator) -> Any:
    """Returns the schema objects of a float copy of the model that simulates only the rounding of quantization.

    Each activation is rounded to a multiple of its scale, without clipping. Each constant moves randomly by half a
    step.
    """

    def perturbed(op: Op, _: int, tensor: Tensor) -> np.ndarray:
        return read_constant(model, op.subgraph, tensor).with_rounding_noise(random)

    tables = in_float(model, perturbed)
    multiply, rounding = add_op_code(tables, "MUL"), add_op_code(tables, "ROUND")
    for subgraph, graph in enumerate(tables.subgraphs):
        operators, graph.operators, rounded = graph.operators or [], [], rounded_constants(model, subgraph)
        for op, operator in zip(model.ops(subgraph), operators, strict=True):
            graph.operators.append(operator)
            for position, tensor in enumerate(model.tensors_of(op, op.outputs)):
                if (quantization := tensor.spec().quantization) and tensor.index not in rounded:
                    inverse_scale = _add_constant(tables, graph, table("Tensor"), np.array(1 / quantization.scale))
                    scale = _add_constant(tables, graph, table("Tensor"), np.array(quantization.scale))
                    exact, scaled, whole = range(len(graph.tensors), len(graph.tensors) + 3)
                    graph.tensors += [graph.tensors[tensor.index]] * 3
                    operator.outputs = [*operator.outputs[:position], exact, *operator.outputs[position + 1 :]]
                    graph.operators += [
                        table("Operator", opcodeIndex=multiply, inputs=[exact, inverse_scale], outputs=[scaled]),
                        table("Operator", opcodeIndex=rounding, inputs=[scaled], outputs=[whole]),
                        table("Operator", opcodeIndex=multiply, inputs=[whole, scale], outputs=[tensor.index]),
                    ]
    return tables
