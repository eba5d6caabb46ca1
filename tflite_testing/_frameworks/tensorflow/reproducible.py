"""Settles on one order for what the converter writes in another order in each process."""

import itertools
from typing import Any

from flatbuffers import flexbuffers

from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.writing import editable, pack


def with_sorted_attributes(model: bytes) -> bytes:
    """Of the NodeDef that each Flex op holds."""
    if b"Flex" not in model:
        return bytes(model)
    content = bytearray(model)
    flatbuffer = Flatbuffer(content)
    for op in flatbuffer.all_ops():
        if op.code.is_flex:
            view = flatbuffer.root.Subgraphs(op.subgraph).Operators(op.index).CustomOptionsAsNumpy()
            written = flexbuffers.GetRoot(view.tobytes()).AsVector[1].AsStringBytes
            ordered = tf.compat.v1.NodeDef.FromString(bytes(written)).SerializeToString(deterministic=True)
            if len(ordered) == len(written):
                view.data[:] = view.tobytes().replace(written, ordered)
    return bytes(content)


def with_ordered_dequantize_ops(model: bytes) -> bytes:
    """Those by which the MLIR quantizer dequantizes the outputs of one op."""
    flatbuffer = Flatbuffer.read(model)
    if all(len(op.outputs) < 2 for op in flatbuffer.all_ops()):
        return model
    tables = editable(flatbuffer)
    for number, graph in enumerate(tables.subgraphs):
        moves: dict[int, int] = {}
        operators, graph.operators = graph.operators or [], []
        for name, run in itertools.groupby(operators, key=lambda op: flatbuffer.op_codes[op.opcodeIndex].name):
            ops = list(run)
            if name == "DEQUANTIZE":
                places = [int(op.outputs[0]) for op in ops]
                ops.sort(key=lambda op: op.inputs[0])
                moves.update(zip((int(op.outputs[0]) for op in ops), places, strict=True))
            graph.operators += ops
        _move_tensors(graph, [entry for entry in tables.signatureDefs or () if entry.subgraphIndex == number], moves)
    return pack(tables)


def _move_tensors(graph: Any, signatures: list[Any], moves: dict[int, int]) -> None:
    """The tensors are results, so their buffers are empty, and stay with their places."""
    moved = [(new, graph.tensors[old], graph.tensors[new].buffer) for old, new in moves.items()]
    for place, tensor, buffer in moved:
        graph.tensors[place], tensor.buffer = tensor, buffer
    for user in (graph, *graph.operators):
        user.inputs, user.outputs = (
            side if side is None else [moves.get(int(index), int(index)) for index in side]
            for side in (user.inputs, user.outputs)
        )
    for output in (output for signature in signatures for output in signature.outputs):
        output.tensorIndex = moves.get(output.tensorIndex, output.tensorIndex)
