"""Rewrites a quantized model so that it computes in float. Its ops and tensors keep their indices."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from tflite_testing._tflite.constants import read_constant, rounded_constants
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, OpCode, Tensor, schema
from tflite_testing._tflite.writing import add_op_code, editable, table

Values = Callable[[Op, int, Tensor], np.ndarray]
"""Gives the float32 values for a rounded constant, by its reader and its position among that op's inputs."""


def readers(model: Flatbuffer, subgraph: int) -> list[Op]:
    """The ops but for those that (de)quantize a constant, after a made-up one that reads the subgraph's outputs."""
    graph, rounded = model.root.Subgraphs(subgraph), rounded_constants(model, subgraph)
    outputs = tuple(map(graph.Outputs, range(graph.OutputsLength())))
    ops = [op for op in model.ops(subgraph) if not (op.outputs and op.outputs[0] in rounded)]
    return [Op(subgraph, len(model.ops(subgraph)), OpCode("OUTPUT", None, 1), outputs, (), ""), *ops]


def in_float(model: Flatbuffer, values: Values | None = None) -> Any:
    """The schema's objects. By default each constant is dequantized. Raises Unauditable."""
    tables = editable(model)
    cast = add_op_code(tables, "CAST")
    for subgraph, graph in enumerate(tables.subgraphs):
        rounded = rounded_constants(model, subgraph)
        for tensor in model.tensors(subgraph):
            if tensor.is_quantized:
                made = graph.tensors[tensor.index]
                made.type, made.quantization, made.buffer = schema.TensorType.FLOAT32, None, 0
        for op in model.ops(subgraph):
            if op.code.name in ("QUANTIZE", "DEQUANTIZE"):
                inputs, outputs = op.inputs, op.outputs
                if outputs[0] in rounded:  # Kernels want their weights constant, so this op is left idle.
                    inputs = (_add_constant(tables, graph, table("Tensor"), np.zeros(1, np.float32)),)
                    outputs = (len(graph.tensors),)
                    graph.tensors.append(table("Tensor", shape=[1]))
                graph.operators[op.index] = table("Operator", opcodeIndex=cast, inputs=inputs, outputs=outputs)
        _fill_constants(model, subgraph, tables, values or _dequantizing(model))
    return tables


def _dequantizing(model: Flatbuffer) -> Values:
    known: dict[tuple[int, int], np.ndarray] = {}

    def values(op: Op, _: int, tensor: Tensor) -> np.ndarray:
        if (key := (op.subgraph, tensor.index)) not in known:
            known[key] = read_constant(model, op.subgraph, tensor).values
        return known[key]

    return values


def _fill_constants(model: Flatbuffer, subgraph: int, tables: Any, values: Values) -> None:
    """Two constants may have rounded to one. A reader that wants other values than the first gets a new tensor."""
    graph, rounded = tables.subgraphs[subgraph], rounded_constants(model, subgraph)
    filled: dict[int, np.ndarray] = {}
    for op in readers(model, subgraph):
        inputs = list(op.inputs)
        for position, index in enumerate(op.inputs):
            if index in rounded:
                wanted = values(op, position, rounded[index])
                if index not in filled:
                    filled[index] = wanted
                    _set_values(tables, graph.tensors[index], wanted)
                elif wanted is not filled[index] and not np.array_equal(wanted, filled[index]):
                    inputs[position] = _add_constant(tables, graph, graph.tensors[index], wanted)
        if tuple(inputs) != op.inputs and op.outputs:
            graph.operators[op.index].inputs = inputs


def _add_constant(tables: Any, graph: Any, like: Any, values: np.ndarray) -> int:
    graph.tensors.append(copy.copy(like))
    _set_values(tables, graph.tensors[-1], values)
    return len(graph.tensors) - 1


def _set_values(tables: Any, tensor: Any, values: np.ndarray) -> None:
    tensor.buffer, tensor.shape, tensor.shapeSignature = len(tables.buffers), list(values.shape), None
    tables.buffers.append(table("Buffer", data=np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint8)))


def with_rounding_alone(model: Flatbuffer, random: np.random.Generator) -> Any:
    """In float, but each activation is rounded to its steps, unclipped, and each constant moves by half a step."""

    def shaken(op: Op, _: int, tensor: Tensor) -> np.ndarray:
        return read_constant(model, op.subgraph, tensor).shaken(random)

    tables = in_float(model, shaken)
    multiply, rounding = add_op_code(tables, "MUL"), add_op_code(tables, "ROUND")
    for subgraph, graph in enumerate(tables.subgraphs):
        operators, graph.operators, rounded = graph.operators or [], [], rounded_constants(model, subgraph)
        for op, operator in zip(model.ops(subgraph), operators, strict=True):
            graph.operators.append(operator)
            for position, one in enumerate(model.tensors_of(op, op.outputs)):
                if (grid := one.spec().quantization) and one.index not in rounded:
                    down, up = (
                        _add_constant(tables, graph, table("Tensor"), np.array(s)) for s in (1 / grid.scale, grid.scale)
                    )
                    exact, scaled, whole = range(len(graph.tensors), len(graph.tensors) + 3)
                    graph.tensors += [graph.tensors[one.index]] * 3
                    operator.outputs = [*operator.outputs[:position], exact, *operator.outputs[position + 1 :]]
                    steps = (
                        (multiply, [exact, down], scaled),
                        (rounding, [scaled], whole),
                        (multiply, [whole, up], one.index),
                    )
                    graph.operators += [table("Operator", opcodeIndex=c, inputs=i, outputs=[o]) for c, i, o in steps]
    return tables
