"""Sentences that several kinds of diagnosis share."""

from collections.abc import Sequence

from tflite_testing._core.findings import WrongOp
from tflite_testing._core.results import Cause, Diagnosis
from tflite_testing._core.tensors import format_shape
from tflite_testing._tflite.flatbuffer import Op

_CONTROL_FLOW = ("WHILE", "IF", "STABLEHLO_COMPOSITE", "STABLEHLO_WHILE")
_MAX_LISTED_OPS = 6


def cannot_tell(reason: str) -> str:
    return f"The first wrong op is unknown: {reason}."


def name(op: WrongOp) -> str:
    place = f" of subgraph {op.subgraph}" if op.subgraph else ""
    return f"Op#{op.index} {op.kernel}{place}, from the layer {op.layer}"


def blame(cause: Cause, op: WrongOp, suspects: Sequence[Op], remarks: Sequence[str] = ()) -> Diagnosis:
    """With several `suspects`, of which `op` is the last, none is named as the wrong one."""
    errors = f"relative error is {op.error_in:.2g} going in and {op.error_out:.2g} coming out."
    if len(suspects) > 1:
        lines = [
            f"The first wrong op is one of {len(suspects)}: {list_ops(suspects)}.",
            f"They end in the layer {op.layer}. Their {errors}",
        ]
        return Diagnosis(cause, tuple(lines), suspects=tuple(one.index for one in suspects))
    lines = [f"The first wrong op is {name(op)}.", f"Its {errors}"]
    if op.kernel in _CONTROL_FLOW:
        lines.append("The fault is in its operands or in the subgraph that it calls, whose ops were not compared.")
    return Diagnosis(cause, (*lines, *remarks), op)


def wrong_shape(shape: tuple[int, ...], right: tuple[int, ...]) -> str:
    return f"Its output has the shape {format_shape(shape)}, not {format_shape(right)}."


def list_ops(ops: Sequence[Op]) -> str:
    names = [f"Op#{op.index} {op.code.name}" for op in ops]
    return ", ".join(names if len(names) <= _MAX_LISTED_OPS else [*names[: _MAX_LISTED_OPS - 1], "...", names[-1]])
