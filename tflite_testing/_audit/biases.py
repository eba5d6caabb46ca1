"""Recognizes two bugs in the integer bias of a quantized op, which would otherwise look like a wrong kernel.

A kernel adds the stored bias to its sum of products. It therefore reads the bias in the scale of the input times that
of the weights, whatever scale the file gives, and overflows if the bias is at the limit of its type.
"""

import numpy as np

from tflite_testing._compare.thresholds import CONSTANT_LSB
from tflite_testing._core.findings import Fact
from tflite_testing._tflite.constants import BIAS_OPERANDS, integer_bias, stored_values
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op


def harmless_bias_error(model: Flatbuffer, op: Op) -> float:
    """Returns the largest error in an op's integer bias that is lost in the rounding of the op's output."""
    return CONSTANT_LSB * model.tensor(op.subgraph, op.outputs[0]).scales[0]


def bias_bug(model: Flatbuffer, op: Op) -> Fact | None:
    """Returns a fact if the op's integer bias is in another scale than a kernel assumes, or is saturated."""
    if (bias := integer_bias(model, op)) is None:
        return None
    activation, weights, _ = (
        model.tensor(op.subgraph, op.inputs[position]) for position in BIAS_OPERANDS[op.code.name]
    )
    stored = stored_values(model, bias, op.subgraph).ravel().astype(np.float64)
    if not {len(bias.scales), len(weights.scales)} <= {1, stored.size}:
        return None
    if saturated := np.count_nonzero(np.abs(stored) >= np.iinfo(bias.dtype).max):
        return Fact("saturated_bias", tensor=bias.short_name, index=bias.index, dtype=bias.dtype, count=int(saturated))
    stated = np.broadcast_to(bias.scales, stored.shape)
    assumed = np.broadcast_to(activation.scales[0] * np.array(weights.scales), stored.shape)
    errors = np.abs(stored * (assumed - stated))
    if errors[at := errors.argmax()] <= harmless_bias_error(model, op):
        return None
    return Fact(
        "bias_in_wrong_scale",
        tensor=bias.short_name,
        index=bias.index,
        scale=float(stated[at]),
        right=float(assumed[at]),
    )
