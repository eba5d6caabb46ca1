"""Moving blocks between the spatial axes and the batch or the channels."""

from typing import Any

import tensorflow as tf
from _device_faults import MICRO_PADDING, MICRO_SIZE
from _movement import QUANTIZED, crossed, is_exported, operand, setting, table, varied

from tflite_testing.op_test import Parameters, grid, op_test

CROPPED = table(
    "shape block crops",
    ([4, 2, 3, 2], [2, 2], [[0, 0], [0, 0]]),
    ([6, 3, 2, 2], [2, 3], [[1, 2], [0, 1]]),
    ([6, 4, 3], [3], [[2, 1]]),
    ([12, 2, 2, 1], [3, 2], [[0, 3], [1, 0]]),
    ([3, 2, 3, 4], [1, 3], [[1, 0], [4, 2]]),
    ([8, 1, 1, 5], [4, 2], [[0, 0], [0, 1]]),
    ([2, 4, 3, 2], [1, 1], [[1, 1], [0, 2]]),
    ([4, 5, 1], [2], [[0, 0]]),
    ([5, 2, 2], [5], [[6, 0]]),
)


@op_test(
    "batch_to_space_nd",
    CROPPED,
    varied(CROPPED, fed=[True], dynamic=[[0]], quantize=QUANTIZED),
    crossed(CROPPED, fed=[True], quantize=["int8"]),
    varied(CROPPED[:3], dtype=[tf.uint8, tf.int32, tf.int64]),
    varied(CROPPED[1:2], resized=[[12, 2, 3, 2]], saved_model=[True]),
    varied(CROPPED[:3], dtype=[tf.int8, tf.float16]),
    table("shape block crops", ([8, 2, 1, 2, 2], [2, 2, 2], [[0, 1], [0, 0], [1, 1]])),
    inputs=lambda p: [operand(p), setting(p, p.block), setting(p, p.crops)],
    # The converter rewrites the cases that the kernel does not support as reshapes around a transpose.
    kernels=lambda p: "TRANSPOSE" if p.dtype in (tf.int8, tf.float16) or len(p.block) > 2 else "BATCH_TO_SPACE_ND",
    saved_model=is_exported,
)
def batch_to_space(p: Parameters, x: Any, block: Any, crops: Any) -> Any:
    return tf.batch_to_space(x, block, crops)


PADDED = table(
    "shape block paddings",
    ([1, 4, 6, 2], [2, 2], [[0, 0], [0, 0]]),
    ([2, 3, 4, 2], [2, 3], [[1, 2], [0, 2]]),
    ([2, 7, 3], [3], [[2, 0]]),
    ([1, 5, 5, 1], [3, 2], [[0, 1], [3, 0]]),
    ([3, 2, 2, 3], [1, 4], [[1, 0], [1, 1]]),
    ([1, 1, 1, 5], [3, 3], [[1, 1], [2, 0]]),
    ([2, 3, 2, 2], [1, 1], [[0, 2], [1, 0]]),
    ([1, 8, 2], [4], [[0, 0]]),
    ([3, 2, 1], [2], [[3, 5]]),
)


@op_test(
    "space_to_batch_nd",
    PADDED,
    varied(PADDED, fed=[True], dynamic=[[0]], quantize=QUANTIZED),
    crossed(PADDED, fed=[True], quantize=["int8"]),
    varied(PADDED[:3], dtype=[tf.int32, tf.int64]),
    varied(PADDED[1:2], resized=[[1, 5, 7, 2]]),
    # The range is asymmetric so that the zero point, which is the quantized padding, is not 0.
    inputs=lambda p: [operand(p, range=(-2, 9)), setting(p, p.block), setting(p, p.paddings)],
    kernels="SPACE_TO_BATCH_ND",
)
def space_to_batch(p: Parameters, x: Any, block: Any, paddings: Any) -> Any:
    return tf.space_to_batch(x, block, paddings)


# `cells` is the batch, height and width on the side where the blocks are in the channels.
BLOCKS = grid(cells=[[1, 2, 3], [2, 1, 2], [1, 1, 1]], block=[2, 3, 4], channels=[1, 3])


@op_test(
    "depth_to_space",
    BLOCKS,
    varied(BLOCKS[1::3], dynamic=[[0, 1, 2]]),
    varied(BLOCKS, quantize=["int8"]),
    varied(BLOCKS[1:3], dtype=[tf.int8, tf.uint8, tf.int32, tf.int64]),
    varied(BLOCKS[1:2], resized=[[2, 3, 1, 12]]),
    inputs=lambda p: [operand(p, [*p.cells, p.channels * p.block**2])],
    kernels="DEPTH_TO_SPACE",
)
def depth_to_space(p: Parameters, x: Any) -> Any:
    return tf.nn.depth_to_space(x, p.block)


@op_test(
    "space_to_depth",
    BLOCKS,
    varied(BLOCKS[1::3], dynamic=[[0, 1, 2]]),
    varied(BLOCKS, quantize=["int8"]),
    varied(BLOCKS[1:3], dtype=[tf.int32, tf.int64]),
    varied(BLOCKS[1:2], resized=[[2, 6, 2, 3]]),
    inputs=lambda p: [operand(p, [p.cells[0], p.cells[1] * p.block, p.cells[2] * p.block, p.channels])],
    kernels="SPACE_TO_DEPTH",
)
def space_to_depth(p: Parameters, x: Any) -> Any:
    return tf.nn.space_to_depth(x, p.block)


KNOWN_FAILURES = [
    MICRO_PADDING("space_to_batch_nd block=[1,1]|[1,4]|[2,3]|[2]|[3,2]|[3,3]|[3] fed=None quantize=int8"),
    MICRO_SIZE("batch_to_space_nd|space_to_batch_nd fed=True"),
    MICRO_SIZE("depth_to_space cells=[1,1,1] dynamic=[0,1,2]"),
    MICRO_SIZE("space_to_batch_nd block=[2,2]|[3,2]|[3,3]|[4] dynamic=[0]"),
]
