"""Sentences that several kinds of diagnosis share."""

from collections.abc import Sequence

from tflite_testing._base.results import WrongOp
from tflite_testing._model.flatbuffer import Op

_CONTROL_FLOW = ("WHILE", "IF", "STABLEHLO_COMPOSITE", "STABLEHLO_WHILE")
_MAX_LISTED_OPS = 6


def cannot_tell(reason: str) -> str:
    return f"The first wrong op is unknown: {reason}."


def first_wrong_op(op: WrongOp) -> list[str]:
    place = f" of subgraph {op.subgraph}" if op.subgraph else ""
    lines = [
        f"The first wrong op is Op#{op.index} {op.kernel}{place}, from the layer {op.layer}.",
        f"Its relative error is {op.error_in:.2g} going in and {op.error_out:.2g} coming out.",
    ]
    if op.kernel in _CONTROL_FLOW:
        lines.append("The fault is in the subgraph that it calls, whose ops were not compared.")
    return lines


def accomplices(ops: Sequence[Op]) -> list[str]:
    if not ops:
        return []
    return [f"The fault may also lie in an op before it that has no counterpart in TensorFlow: {list_ops(ops)}."]


def list_ops(ops: Sequence[Op]) -> str:
    listed = ", ".join(f"Op#{op.index} {op.code.name}" for op in ops[:_MAX_LISTED_OPS])
    return listed if len(ops) <= _MAX_LISTED_OPS else f"{listed} and {len(ops) - _MAX_LISTED_OPS} more"
