"""Counts multiply-accumulates: those of convolutions, matrix products and recurrent layers."""

import math
from collections.abc import Callable

from tflite_testing._model.flatbuffer import Flatbuffer, Op, schema

Shape = tuple[int, ...]
Shapes = Callable[[int], Shape]
"""Gives the shape of a tensor of the op's subgraph, by its index."""

_RECURRENT = ("LSTM", "RNN", "SVDF")


def op_macs(model: Flatbuffer, op: Op, shape_of: Shapes) -> int:
    """Of one op itself, without any subgraph that it calls."""

    def shape(position: int) -> Shape:
        return shape_of(op.inputs[position])

    name = op.code.builtin
    if name in ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE"):  # Each input value meets a whole filter.
        return math.prod(shape(2)) * math.prod(shape(1)[:-1])
    if name.endswith(_RECURRENT):  # Each step of each sequence meets every matrix once.
        constants = model.constants(op.subgraph).keys() | _unpacked(model, op)
        matrices = [one for index in op.inputs[1:] if index in constants and len(one := shape_of(index)) == 2]
        return math.prod(shape(0)[:-1]) * sum(map(math.prod, matrices))
    terms = {
        "CONV_2D": lambda: shape(1)[1:],
        "DEPTHWISE_CONV_2D": lambda: shape(1)[:-1],
        "CONV_3D": lambda: shape(1)[:-1],
        "FULLY_CONNECTED": lambda: shape(1)[-1:],
        "BATCH_MATMUL": lambda: shape(0)[-2:-1] if _transposes_first(model, op) else shape(0)[-1:],
    }.get(name)
    return math.prod(shape_of(op.outputs[0])) * math.prod(terms()) if terms else 0


def rough_macs(model: Flatbuffer) -> int:
    """A measure of a call's work: every op once, at its stored shapes, and one more for each value that it gives."""
    total = 0
    with model.reading():
        for op in model.all_ops():
            tensors = {one.index: one for one in model.tensors_of(op, op.inputs + op.outputs)}
            total += op_macs(model, op, {index: one.stored_shape for index, one in tensors.items()}.__getitem__)
            total += sum(tensors[index].stored_size for index in op.outputs if index in tensors)
    return total


def _unpacked(model: Flatbuffer, reader: Op) -> set[int]:
    earlier = model.ops(reader.subgraph)[: reader.index]
    return {op.outputs[0] for op in earlier if op.code.name in ("DEQUANTIZE", "DENSIFY")}


def _transposes_first(model: Flatbuffer, op: Op) -> bool:
    operator = schema.OperatorT.InitFromObj(model.root.Subgraphs(op.subgraph).Operators(op.index))
    return bool(operator.builtinOptions and operator.builtinOptions.adjX)
