"""The multiply-accumulates of one op: those of convolutions, matrix products and recurrent layers."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, schema

Shape = tuple[int, ...]
Shapes = Callable[[int], Shape]
"""Gives the shape of a tensor of the op's subgraph, by its index."""

# The axes of the weights over which one output value sums. A grouped filter holds only its group's channels.
_SUMMED_AXES = {
    "CONV_2D": slice(1, None),
    "CONV_3D": slice(-1),
    "DEPTHWISE_CONV_2D": slice(-1),
    "FULLY_CONNECTED": slice(-1, None),
}
_TRANSPOSED = ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
_LSTM = (*range(1, 9), 16)  # Four gates on the input, four on the state, and the projection.
_BASIC_LSTM_INPUTS, _BASIC_LSTM = 5, (2,)  # That kernel joins them all in one matrix.
# Where a recurrent op's matrices are among its inputs. Each step of each sequence meets each of them once.
_MATRICES = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": (*_LSTM, *(17 + place for place in _LSTM), *range(40, 48)),
    "BIDIRECTIONAL_SEQUENCE_RNN": (1, 2, 5, 6, 10, 11),
    "LSTM": _LSTM,
    "RNN": (1, 2),
    "SVDF": (1, 2),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _LSTM,
    "UNIDIRECTIONAL_SEQUENCE_RNN": (1, 2),
}
MULTIPLYING_OPS = frozenset((*_SUMMED_AXES, *_TRANSPOSED, *_MATRICES, "BATCH_MATMUL"))


def op_macs(model: Flatbuffer, op: Op, shape_of: Shapes) -> int:
    """Of one op itself, without any subgraph that it calls. Raises LookupError if it lacks an operand."""

    def shape(place: int) -> Shape:
        return shape_of(op.inputs[place])

    name = op.code.builtin
    if name in _SUMMED_AXES:
        return math.prod(shape_of(op.outputs[0])) * math.prod(shape(1)[_SUMMED_AXES[name]])
    if name in _TRANSPOSED:  # Each input value meets a whole filter.
        return math.prod(shape(2)) * math.prod(shape(1)[:-1])
    if name == "BATCH_MATMUL":
        is_adjoint = getattr(op_options(model, op), "adjX", False)
        return math.prod(shape_of(op.outputs[0])) * shape(0)[-2 if is_adjoint else -1]
    if name in _MATRICES:
        places = _BASIC_LSTM if name == "LSTM" and len(op.inputs) == _BASIC_LSTM_INPUTS else _MATRICES[name]
        matrices = [shape_of(index) for place, index in enumerate(op.inputs) if place in places and index != -1]
        return math.prod(shape(0)[:-1]) * sum(map(math.prod, matrices))
    return 0


def op_options(model: Flatbuffer, op: Op) -> Any:
    """The schema's object, or None."""
    operator = schema.OperatorT.InitFromObj(model.root.Subgraphs(op.subgraph).Operators(op.index))
    return operator.builtinOptions or operator.builtinOptions2


def stored_macs(model: Flatbuffer, op: Op) -> int:
    """At the shapes that the file holds."""
    shapes = {one.index: one.stored_shape for one in model.tensors_of(op, op.inputs + op.outputs)}
    with contextlib.suppress(LookupError):  # A tensor of unknown rank is stored with no axis.
        return op_macs(model, op, shapes.__getitem__)
    return 0


def rough_macs(model: Flatbuffer) -> int:
    """A measure of a call's work: every op once, at its stored shapes, and one more for each value that it gives."""
    with model.reading():
        values = sum(one.stored_size for op in model.all_ops() for one in model.tensors_of(op, op.outputs))
        return values + sum(stored_macs(model, op) for op in model.all_ops())
