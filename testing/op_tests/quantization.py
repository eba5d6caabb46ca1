"""Fake quantization in the source graph, as after quantization-aware training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from _faults import known
from _operands import weights

from tflite_testing.op_test import Builtin, Input, Parameters, grid, op_test

BOUNDS = [(0.0, 6.0), (-3.0, 0.5), (-0.75, 2.0)]
# Here zero lies halfway between two levels, and the range must shift by half a step.
SYMMETRIC = (-1.0, 1.0)


def near_levels(p: Parameters) -> list[Input]:
    """Returns values within 0.4 steps of a quantization level, so that rounding has no ties. Some are out of range."""
    low, high = p.bounds
    steps = 2**p.bits - 1 - p.narrow
    step = (high - low) / steps

    def draw(rng: Any, shape: Sequence[int]) -> Any:
        levels = np.round(rng.uniform(-0.2, 1.2, shape) * steps + low / step)
        return (levels + rng.uniform(-0.4, 0.4, shape)) * step

    return [Input(p.shape, values=draw)]


def fake_quantize(p: Parameters, x: Any) -> Any:
    return tf.quantization.fake_quant_with_min_max_args(x, *p.bounds, num_bits=p.bits, narrow_range=p.narrow)


@op_test(
    "quantize_dequantize",
    grid(shape=[[67], [2, 3, 4, 5]], bounds=BOUNDS, bits=[8, 4], narrow=[False]),
    grid(shape=[[67]], bounds=[SYMMETRIC], bits=[8], narrow=[False, True]),
    inputs=near_levels,
    kernels=["QUANTIZE", "DEQUANTIZE"],
)
def quantize_dequantize(p: Parameters, x: Any) -> Any:
    return fake_quantize(p, x)


@op_test(
    "fake_quant",
    grid(shape=[[3, 23]], bounds=[*BOUNDS, SYMMETRIC], bits=[2, 4, 8, 12], narrow=[False]),
    inputs=near_levels,
    kernels="FAKE_QUANT",
    builtin=lambda p: Builtin("FAKE_QUANT", "FakeQuantOptions", min=p.bounds[0], max=p.bounds[1], numBits=p.bits),
)
def fake_quant(p: Parameters, x: Any) -> Any:
    return fake_quantize(p, x)


@op_test(
    "fake_quant_weights",
    grid(layer=["CONV_2D", "DEPTHWISE_CONV_2D"], per_channel=[False, True], narrow=[False, True], bits=[8]),
    grid(layer=["CONV_2D"], per_channel=[False], narrow=[True], bits=[5]),
    inputs=lambda p: [Input([1, 5, 4, 3]), weights([2, 3, 3, 1 if p.layer == "DEPTHWISE_CONV_2D" else 4])],
    kernels=lambda p: p.layer,
)
def fake_quant_weights(p: Parameters, x: Any, filters: Any) -> Any:
    options = {"num_bits": p.bits, "narrow_range": p.narrow}
    low, high = (-0.8, 0.8) if p.narrow else (-0.4, 0.8)
    if p.per_channel:
        scales = np.linspace(1.0, 0.5, filters.shape[-1], dtype=np.float32)
        filters = tf.quantization.fake_quant_with_min_max_vars_per_channel(
            filters, low * scales, high * scales, **options
        )
    else:
        filters = tf.quantization.fake_quant_with_min_max_vars(filters, low, high, **options)
    convolve = tf.nn.conv2d if p.layer == "CONV_2D" else tf.nn.depthwise_conv2d
    return convolve(x, filters, [1, 1, 1, 1], "SAME")


KNOWN_FAILURES = [
    known("fake-quant-zero-point", "quantize_dequantize bounds=(-1.0,1.0) narrow=False"),
    known("fake-quant-narrow-range", "quantize_dequantize narrow=True"),
    known("fake-quant-weights-rounded-twice", "fake_quant_weights bits=5"),
]
