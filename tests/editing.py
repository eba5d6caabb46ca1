"""Seeded weights, and faults to plant in a converted model."""

import numpy as np

from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.writing import editable, pack


def weights(*shape, seed=0):
    return (np.random.default_rng(seed).normal(size=shape) / np.sqrt(np.prod(shape[:-1]))).astype("float32")


def edited(path, kernel, nth, change):
    """Calls change(tables, operator, tensors) for one op, and gives the new file and the op's name."""
    model = Flatbuffer.read(path.read_bytes())
    tables, op = editable(model), [op for op in model.all_ops() if op.code.name == kernel][nth]
    graph = tables.subgraphs[op.subgraph]
    change(tables, graph.operators[op.index], graph.tensors)
    path.with_suffix(".edited").write_bytes(pack(tables))
    return path.with_suffix(".edited"), f"{op.position} {kernel}"


def rescale(factor, position=1):
    def change(tables, operator, tensors):
        tensors[operator.inputs[position]].quantization.scale = (
            tensors[operator.inputs[position]].quantization.scale * factor
        )

    return change


def scale_weights(factor, position=1):
    def change(tables, operator, tensors):
        buffer = tables.buffers[tensors[operator.inputs[position]].buffer]
        buffer.data = (buffer.data.view("float32") * np.float32(factor)).view("uint8")

    return change
