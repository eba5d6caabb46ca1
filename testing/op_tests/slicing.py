"""Reading and updating a slice of a tensor."""

from typing import Any

import tensorflow as tf
from _device_faults import GPU_EMPTY, GPU_UPDATE, MICRO_SIZE
from _movement import QUANTIZED, crossed, is_exported, operand, setting, table, varied

from tflite_testing.op_test import Builtin, Parameters, op_test

BOXES = table(
    "shape begin size",
    ([9], [2], [5]),
    ([4, 5], [1, 2], [2, -1]),
    ([3, 4, 5], [1, 0, 1], [-1, 3, 2]),
    ([2, 4, 3, 4], [1, 1, 0, 2], [1, 2, 3, 2]),
    ([2, 3, 2, 3, 3], [0, 1, 1, 0, 1], [2, -1, 1, 2, 2]),
    ([9], [8], [-1]),
    ([4, 5], [0, 4], [4, 1]),
    ([4, 5], [2, 0], [2, 5]),
    ([3, 4, 5], [2, 3, 4], [1, 1, 1]),
    ([3, 4, 5], [0, 0, 0], [2, 2, 2]),
    ([2, 4, 3, 4], [0, 0, 0, 1], [-1, -1, -1, 2]),
    ([2, 4, 3, 4], [0, 2, 1, 0], [-1, -1, -1, -1]),
)


@op_test(
    "slice",
    BOXES,
    varied(BOXES, fed=[True], dynamic=[True], quantize=QUANTIZED),
    varied(crossed(BOXES, quantize=["int8"]), fed=[True], dynamic=[True]),
    varied(BOXES[:4], dtype=[tf.float16, tf.int8, tf.uint8, tf.uint32, tf.int32, tf.int64, tf.bool, tf.string]),
    crossed(BOXES[:4], index_type=[tf.int64], fed=[False, True]),
    varied(BOXES[2:3], resized=[[5, 3, 4]], saved_model=[True]),
    crossed(table("shape begin size", ([4, 5], [1, 2], [0, 2]), ([4, 5], [4, 0], [-1, 3])), fed=[True]),
    inputs=lambda p: [operand(p), setting(p, p.begin), setting(p, p.size)],
    kernels="SLICE",
    saved_model=is_exported,
)
def slice_box(p: Parameters, x: Any, begin: Any, size: Any) -> Any:
    return tf.slice(x, begin, size)


UPDATES = table(
    "shape update start",
    ([8], [3], [2]),
    ([4, 5], [2, 3], [1, 2]),
    ([3, 4, 3], [1, 2, 3], [2, 1, 0]),
    ([2, 2, 6, 3], [2, 2, 1, 3], [0, 0, 4, 0]),  # One step of a key-value cache.
    ([2, 3, 2, 3, 2], [1, 2, 2, 1, 1], [1, 0, 0, 2, 1]),
    ([4, 5], [4, 5], [0, 0]),
    ([4, 5], [0, 2], [1, 1]),
    # A start that would put the update outside is clamped.
    ([8], [3], [7]),
    ([4, 5], [2, 2], [-3, 9]),
)


@op_test(
    "dynamic_update_slice",
    crossed(UPDATES, fed=[False, True]),
    crossed(UPDATES[:4], fed=[True], dtype=[tf.float16, tf.int8, tf.int16, tf.int32, tf.int64, tf.bool]),
    crossed(UPDATES[:4], fed=[True], index_type=[tf.int64]),
    inputs=lambda p: [operand(p), operand(p, p.update), setting(p, p.start)],
    kernels="DYNAMIC_UPDATE_SLICE",
    # TensorFlow has this op only under XLA, so the expected value comes from a scatter.
    builtin=Builtin("DYNAMIC_UPDATE_SLICE"),
)
def dynamic_update_slice(p: Parameters, x: Any, update: Any, start: Any) -> Any:
    corner = tf.clip_by_value(tf.cast(start, tf.int32), 0, tf.shape(x) - tf.shape(update))
    places = tf.cast(tf.where(tf.ones(p.update, tf.bool)), tf.int32) + corner
    return tf.tensor_scatter_nd_update(x, places, tf.reshape(update, [-1]))


KNOWN_FAILURES = [
    GPU_EMPTY("dynamic_update_slice fed=True update=[0,2]"),
    GPU_UPDATE("dynamic_update_slice dtype=None fed=True index_type=None update=[1,2,3]|[2,2]|[2,3]|[3]"),
    MICRO_SIZE("slice begin=[2]|[0,4]|[1,2]|[2,0]|[4,0]|[0,0,0]|[1,0,1] fed=True"),
    MICRO_SIZE("slice begin=[0,0,0,1]|[0,2,1,0]|[1,1,0,2]|[0,1,1,0,1] fed=True"),
]
