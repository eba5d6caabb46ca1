"""Finds the op that forces a coarse scale on a tensor: it joins small values with far larger ones."""

from dataclasses import dataclass

import numpy as np

from tflite_testing._compare.thresholds import SMALL_SHARE
from tflite_testing._compare.values import largest
from tflite_testing._diagnose.case import FailingGraph
from tflite_testing._diagnose.pairing import Pairing
from tflite_testing._tflite.constants import read_constant, rounded_constants
from tflite_testing._tflite.flatbuffer import Op

# Their result is in the units of each operand, so it must hold the largest.
_JOINING_OPS = (
    *("ADD", "ADD_N", "CONCATENATION", "DYNAMIC_UPDATE_SLICE", "MAXIMUM", "MINIMUM", "PACK", "PADV2"),
    *("SELECT", "SELECT_V2", "SUB"),
)


@dataclass(frozen=True)
class ForcedScale:
    """`large` is the operand that sets it. `magnitudes` are its largest value and that of the smallest operand."""

    op: Op
    large: int
    magnitudes: tuple[float, float]


def find_forced_scale(pairing: Pairing, tensor: int) -> ForcedScale | None:
    model = pairing.model
    sharing, reach = _sharing_a_scale(model, tensor), max(map(abs, model.tensors[tensor].spec().real_range("float64")))
    for op in model.ops:
        if op.code.name in _JOINING_OPS and sharing.intersection(op.outputs):
            sizes = {
                index: _magnitude(pairing, index) for index in op.inputs if index >= 0 and model.quantization(index)
            }
            large, small = max(sizes, key=sizes.__getitem__, default=-1), min(sizes.values(), default=np.inf)
            if small < SMALL_SHARE * reach and sizes[large] > max(reach / 2, small / SMALL_SHARE):
                return ForcedScale(op, large, (sizes[large], small))
    return None


def _sharing_a_scale(model: FailingGraph, tensor: int) -> set[int]:
    """The tensors whose scale is tied to this one's, from op to op."""
    scale, found, size = model.tensors[tensor].scales, {tensor}, 0
    while size < len(found):
        size = len(found)
        for op in model.ops:
            alike = {
                index for index in (*op.inputs, *op.outputs) if index >= 0 and model.tensors[index].scales == scale
            }
            found |= alike if alike & found else set()
    return found


def _magnitude(pairing: Pairing, index: int) -> float:
    """In the reference if it has the tensor, since the model may have rounded it to nothing."""
    model = pairing.model
    if constant := rounded_constants(model.flatbuffer, model.subgraph).get(index):
        values = read_constant(model.flatbuffer, model.subgraph, constant).values
    else:
        values = pairing.trace.arrays[pairing.edges[index]] if index in pairing.edges else pairing.values[index]
    return largest(np.abs(values))
