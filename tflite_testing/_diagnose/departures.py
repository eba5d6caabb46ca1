"""Before an op that fails to run: the results that are not the reference's, in shape or in value."""

from dataclasses import dataclass

import numpy as np

from tflite_testing._core.findings import Fact, WrongOp
from tflite_testing._diagnose.case import wrong_shape
from tflite_testing._diagnose.distance import BEYOND_ROUNDING, ROUND_OFF, UNRELATED, noise_ratio, relative_error
from tflite_testing._diagnose.pairing import Pairing
from tflite_testing._tflite.flatbuffer import Op


@dataclass(frozen=True)
class Departure:
    """`right` is the reference's value for the tensor. `suspects` end with the op that gives it."""

    suspects: list[Op]
    tensor: int
    right: np.ndarray
    op: WrongOp
    remarks: list[Fact]


def find_departures(pairing: Pairing, failing: Op, quantized: bool) -> list[Departure]:
    """In the order in which they run. Those that may be a quantization's noise come last."""
    model, arrays, found = pairing.model, pairing.trace.arrays, []
    upstream = model.leading_to(failing, model.ops)
    for op, tensor in ((op, tensor) for op, tensor in pairing.results() if op in upstream):
        value, namesakes = pairing.values[tensor], pairing.namesakes(op, tensor)
        distance = noise_ratio if quantized and value.dtype.kind == "f" else relative_error
        limit = BEYOND_ROUNDING if distance is noise_ratio else ROUND_OFF
        equal = [edge for edge in pairing.nearest(tensor) if distance(value, arrays[edge]) <= limit]
        if len(op.outputs) > 1 and len(namesakes) == len(op.outputs):
            namesakes = [sorted(namesakes)[op.outputs.index(tensor)]]
        edge = max(namesakes, default=None)
        if edge and (edge not in equal or arrays[edge].shape != value.shape):
            is_misshapen = arrays[edge].shape != value.shape
            error = UNRELATED if is_misshapen else relative_error(value, arrays[edge])
            remarks = [wrong_shape(value, arrays[edge])] * is_misshapen
            wrong = model.wrong_op(op, 0.0, error, pairing.layer(op, edge))
            found.append(Departure([*pairing.lead_up(op)[1], op], tensor, arrays[edge], wrong, remarks))
        if equal:
            pairing.edges[tensor] = equal[0]
    return sorted(found, key=lambda one: quantized and one.right.dtype.kind == "f" and not one.remarks)
