"""Image resizing. `sampling` says where an output pixel lies in the input."""

from typing import Any

import tensorflow as tf
from _operands import QUANTIZED, operand, through_saved_model

from tflite_testing.op_test import Input, Parameters, grid, op_test

SAMPLINGS = ["legacy", "align_corners", "half_pixel_centers"]
IMAGE = [1, 4, 5, 3]
RESIZES = (
    # Doubling has a specialized kernel. The rest grow, shrink, do both, or leave a side of 1.
    grid(shape=[IMAGE], size=[[8, 10], [7, 9], [2, 3], [3, 11], [1, 1], [4, 7]], sampling=SAMPLINGS),
    # At these ratios, some output pixels lie exactly between two input pixels.
    grid(shape=[[1, 2, 3, 1], [1, 2, 6, 1]], size=[[2, 2], [2, 4], [2, 5], [2, 11], [2, 12]], sampling=SAMPLINGS),
    grid(shape=[[2, 1, 3, 2], [3, 6, 2, 1]], size=[[3, 5]], sampling=SAMPLINGS, variable_size=[False, True]),
    grid(shape=[IMAGE], size=[[8, 10], [7, 9], [3, 2]], sampling=SAMPLINGS, quantize=QUANTIZED),
    grid(shape=[[1, 2, 2, 8]], size=[[16, 16]], sampling=["half_pixel_centers"], quantize=["int8"]),
    grid(shape=[IMAGE], size=[[6, 7]], sampling=["half_pixel_centers"], form=["resized", "saved_model"]),
)


def image_and_size(p: Parameters) -> list[Input]:
    return [operand(p), Input(values=p.size, constant=not p.variable_size)]


def sampling(p: Parameters) -> dict[str, bool]:
    return {name: name == p.sampling for name in SAMPLINGS[1:]}


@op_test("resize_bilinear", *RESIZES, inputs=image_and_size, kernels="RESIZE_BILINEAR", saved_model=through_saved_model)
def resize_bilinear(p: Parameters, x: Any, size: Any) -> Any:
    return tf.raw_ops.ResizeBilinear(images=x, size=size, **sampling(p))


@op_test(
    "resize_nearest_neighbor",
    *RESIZES,
    inputs=image_and_size,
    kernels="RESIZE_NEAREST_NEIGHBOR",
    saved_model=through_saved_model,
)
def resize_nearest_neighbor(p: Parameters, x: Any, size: Any) -> Any:
    return tf.raw_ops.ResizeNearestNeighbor(images=x, size=size, **sampling(p))


UPSAMPLING_KERNELS = {"stack": "PACK|CONCATENATION", "tile": "TILE", "ones": "MUL|BROADCAST_TO"}


@op_test(
    "nearest_upsample",
    grid(shape=[[1, 3, 4, 2], [2, 2, 3, 1]], factors=[(2, 2), (3, 2)], spelling=list(UPSAMPLING_KERNELS)),
    grid(shape=[[1, 3, 4, 2]], factors=[(2, 2), (3, 2)], spelling=["stack"], quantize=["int8"]),
    inputs=lambda p: [operand(p)],
    kernels=lambda p: UPSAMPLING_KERNELS[p.spelling] + "|RESIZE_NEAREST_NEIGHBOR",
)
def nearest_upsample(p: Parameters, x: Any) -> Any:
    """Upsamples by repeating pixels, in one of the ways that models use instead of a resize op."""
    batch, height, width, channels = p.shape
    down, across = p.factors
    if p.spelling == "stack":
        repeated = tf.stack([tf.stack([x] * across, axis=3)] * down, axis=2)
    elif p.spelling == "tile":
        repeated = tf.tile(tf.reshape(x, [batch * height, 1, width, channels]), [1, down, 1, across])
    else:
        repeated = tf.reshape(x, [batch * height, 1, width, 1, channels]) * tf.ones([1, down, 1, across, 1])
    return tf.reshape(repeated, [batch, height * down, width * across, channels])
