"""Counts the multiply-accumulates (MACs) of convolutions, matrix products and recurrent layers."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, schema

Shape = tuple[int, ...]
Shapes = Callable[[int], Shape]
"""Returns the shape of a tensor of the op's subgraph, by its index."""

# The axes of the weights over which one output value sums. A grouped filter has only its group's channels.
_SUMMED_AXES = {
    "CONV_2D": slice(1, None),
    "CONV_3D": slice(-1),
    "DEPTHWISE_CONV_2D": slice(-1),
    "FULLY_CONNECTED": slice(-1, None),
}
_TRANSPOSED = ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
_LSTM = (*range(1, 9), 16)  # Four gates on the input, four on the state, and the projection.
_BASIC_LSTM_INPUTS, _BASIC_LSTM = 5, (2,)  # The basic kernel has all its weights in one matrix.
# The input positions of a recurrent op's matrices. Each is applied once in each step of each sequence.
_MATRICES = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": (*_LSTM, *(17 + position for position in _LSTM), *range(40, 48)),
    "BIDIRECTIONAL_SEQUENCE_RNN": (1, 2, 5, 6, 10, 11),
    "LSTM": _LSTM,
    "RNN": (1, 2),
    "SVDF": (1, 2),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _LSTM,
    "UNIDIRECTIONAL_SEQUENCE_RNN": (1, 2),
}
MULTIPLYING_OPS = frozenset((*_SUMMED_AXES, *_TRANSPOSED, *_MATRICES, "BATCH_MATMUL"))


def op_macs(model: Flatbuffer, op: Op, shape_of: Shapes) -> int:
    """Returns the MACs of one op, without any subgraph that it calls. Raises LookupError if an operand is missing."""

    def shape(position: int) -> Shape:
        return shape_of(op.inputs[position])

    name = op.code.builtin
    if name in _SUMMED_AXES:
        return math.prod(shape_of(op.outputs[0])) * math.prod(shape(1)[_SUMMED_AXES[name]])
    if name in _TRANSPOSED:  # Each input value is multiplied by a whole filter.
        return math.prod(shape(2)) * math.prod(shape(1)[:-1])
    if name == "BATCH_MATMUL":
        is_adjoint = getattr(op_options(model, op), "adjX", False)
        return math.prod(shape_of(op.outputs[0])) * shape(0)[-2 if is_adjoint else -1]
    if name in _MATRICES:
        positions = _BASIC_LSTM if name == "LSTM" and len(op.inputs) == _BASIC_LSTM_INPUTS else _MATRICES[name]
        matrices = [
            shape_of(index) for position, index in enumerate(op.inputs) if position in positions and index != -1
        ]
        return math.prod(shape(0)[:-1]) * sum(map(math.prod, matrices))
    return 0


def op_options(model: Flatbuffer, op: Op) -> Any:
    """Returns an op's builtin options as a schema object, or None if it has none."""
    operator = schema.OperatorT.InitFromObj(model.root.Subgraphs(op.subgraph).Operators(op.index))
    return operator.builtinOptions or operator.builtinOptions2


def stored_macs(model: Flatbuffer, op: Op) -> int:
    """Returns the MACs of one op at the shapes stored in the file, or 0 if those shapes are incomplete."""
    shapes = {tensor.index: tensor.stored_shape for tensor in model.tensors_of(op, op.inputs + op.outputs)}
    with contextlib.suppress(LookupError):  # A tensor of unknown rank is stored with an empty shape.
        return op_macs(model, op, shapes.__getitem__)
    return 0


def rough_macs(model: Flatbuffer) -> int:
    """Estimates the cost of one call: the MACs of every op at its stored shapes, plus one for each output element."""
    with model.reading():
        values = sum(tensor.stored_size for op in model.all_ops() for tensor in model.tensors_of(op, op.outputs))
        return values + sum(stored_macs(model, op) for op in model.all_ops())
