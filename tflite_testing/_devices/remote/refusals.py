"""Finds the ops that a device refuses by trying each alone: a runtime names only the first, or only their kinds."""

from collections.abc import Callable, Iterable
from typing import Any

from tflite_testing._core.results import RefusedOp
from tflite_testing._tflite.cutting import Cutter
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import label_with_layer

_MOST_TELLING_BYTES = 256  # A larger constant holds weights, whose values decide nothing.


def refused_op(model: Flatbuffer, op: Op, reason: str) -> RefusedOp:
    return RefusedOp(op.subgraph, op.index, op.code.name, label_with_layer(model, op), reason)


def try_each(
    model: Flatbuffer, ops: Iterable[Op], objection: Callable[[Flatbuffer, Op], str | None]
) -> list[RefusedOp]:
    """`objection` takes a model of one op, with what unpacks its weights, and gives the reason if it is refused."""
    cutters: dict[int, Cutter] = {}
    reasons: dict[Any, str | None] = {}
    found = []
    for op in ops:
        if op.subgraph not in cutters:
            cutters[op.subgraph] = Cutter(model, op.subgraph)
        cutter = cutters[op.subgraph]
        if (form := _form(cutter, op)) not in reasons:
            reasons[form] = objection(cutter.cut([op], op.outputs), op)
        if reason := reasons[form]:
            found.append(refused_op(model, op, reason))
    return found


def _form(cutter: Cutter, op: Op) -> tuple[Any, ...]:
    """Equal for ops that any device treats alike."""
    model, operator = cutter.model, cutter.tables.subgraphs[op.subgraph].operators[op.index]
    options = operator.builtinOptions or operator.builtinOptions2
    form: list[Any] = [op.code, repr(options and vars(options))]
    for one in model.tensors_of(op, op.inputs + op.outputs):
        data = model.data(one.buffer)
        values = data.tobytes() if len(data) <= _MOST_TELLING_BYTES else None
        form += [one.dtype, one.shape, one.is_quantized, one.index in cutter.weights, values]
    return tuple(form)
