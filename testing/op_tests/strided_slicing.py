"""Strided slices, with every mask and as Python's indexing writes them."""

from typing import Any

import tensorflow as tf
from _device_faults import GPU_CONSTANT, GPU_EMPTY
from _faults import also_on_micro, known
from _movement import QUANTIZED, crossed, is_exported, operand, setting, table, varied

from tflite_testing.op_test import FOLDED, Parameters, grid, op_test, pairwise

RANGES = table(
    "shape begin end strides",
    ([9], [1], [8], [3]),
    ([5, 6], [3, 1], [0, -1], [-1, 2]),
    ([4, 5, 4], [1, -2, 1], [3, 0, 3], [1, -2, 1]),
    ([3, 4, 3, 4], [1, 1, 1, 2], [2, 9, 3, -9], [1, 2, 1, -1]),
    ([2, 3, 2, 3, 4], [0, 1, 1, 2, 1], [2, 3, 2, 0, 4], [1, 1, 1, -1, 2]),
    ([4, 5, 4], [1, 1, 2], [3, 4, 3], [1, 1, 1]),
    ([4, 5, 4], [1, 4], [4, 1], [2, -1]),  # The last axis is left out.
)
MASKS = pairwise(
    begin_mask=[0, 1, 2, 7],
    end_mask=[0, 1, 6, 5],
    shrink_mask=[0, 1, 4, 5],
    where=lambda p: not p.begin_mask & p.shrink_mask,
)
# Unit strides may become a plain slice.
KERNELS = "STRIDED_SLICE|SLICE"


@op_test(
    "strided_slice",
    RANGES,
    varied(RANGES, fed=[True], dynamic=[True], quantize=QUANTIZED),
    varied(
        RANGES[:3],
        dtype=[tf.float16, tf.int8, tf.uint8, tf.int16, tf.uint32, tf.int32, tf.int64, tf.bool, tf.string],
        index_type=[tf.int64],
    ),
    [case | masks for case in (RANGES[2], RANGES[3], RANGES[5]) for masks in MASKS],
    varied([RANGES[2] | masks for masks in MASKS], fed=[True], quantize=["int8"]),
    varied(RANGES[2:3], resized=[[3, 7, 5]], saved_model=[True]),
    crossed(RANGES[2:3], begin_mask=[1], shrink_mask=[1], fed=[False, True]),
    inputs=lambda p: [operand(p), setting(p, p.begin), setting(p, p.end), setting(p, p.strides)],
    kernels=lambda p: KERNELS if set(p.strides) == {1} else "STRIDED_SLICE",
    saved_model=is_exported,
)
def strided_slice(p: Parameters, x: Any, begin: Any, end: Any, strides: Any) -> Any:
    return tf.strided_slice(x, begin, end, strides, p.begin_mask, p.end_mask, shrink_axis_mask=p.shrink_mask)


# For a vector of 4: omitted, before the start, at the start, inside (negative and positive), at the end, and past it.
BOUNDS = [None, -6, -4, -1, 0, 2, 4, 5]


def vector_kernels(p: Parameters) -> str:
    takes_nothing = not range(4)[p.begin : p.end : p.stride]
    plainly_takes_all = p.begin == 0 and p.end in (4, 5)
    return FOLDED if not p.dynamic and (takes_nothing or plainly_takes_all) else KERNELS


@op_test(
    "strided_slice_1d_exhaustive",
    grid(begin=BOUNDS, end=BOUNDS, stride=[1, 3, -1, -2], dynamic=[True]),
    grid(begin=BOUNDS, end=BOUNDS, stride=[1], dynamic=[False]),
    inputs=lambda p: [operand(p, [4])],
    kernels=vector_kernels,
)
def strided_slice_of_vector(p: Parameters, x: Any) -> Any:
    return tf.strided_slice(x, [p.begin or 0], [p.end or 0], [p.stride], int(p.begin is None), int(p.end is None))


def parse_index(text: str) -> tuple[Any, ...]:
    """Returns the index tuple that Python would pass for `x[text]`."""

    def parse_item(item: str) -> Any:
        if ":" in item:
            return slice(*(int(bound) if bound else None for bound in item.split(":")))
        return Ellipsis if item == "..." else None if item == "None" else int(item)

    return tuple(parse_item(item) for item in text.split(","))


INDEXINGS = grid(
    shape=[[3, 4, 5]],
    index=[
        "1",
        "-1,2,-3",
        "...,1",
        "1:,...,::2",
        "None,1:3",
        ":,None,::-1",
        "...,None,1:4",
        "0,...,None",
        "None,-2,None,1:,3",
        "::-1,::-2,::-3",
        "2,...,1,4",
        ":,-1,:-1",
        "None,...,2:,None",
        "1:2,3:0:-1",
    ],
)


@op_test(
    "strided_slice_np_style",
    INDEXINGS,
    # TFLite adds an axis by a reshape, which allows one unknown size.
    [case | {"dynamic": True} for case in INDEXINGS if "None" not in case["index"]],
    varied(INDEXINGS, dynamic=[[0]], quantize=["int8"], shape=[[3, 4, 5, 5]]),
    varied(INDEXINGS[2:6], dtype=[tf.int32, tf.string]),
    inputs=lambda p: [operand(p)],
    kernels="STRIDED_SLICE",
)
def numpy_style_slice(p: Parameters, x: Any) -> Any:
    return x[parse_index(p.index)]


SHAPE_INDICES = ["0", "-1", "1:3", "::-1", "::2", "1:"]


@op_test(
    "shape_to_strided_slice",
    grid(index=SHAPE_INDICES, resized=[None, [5, 3, 2, 2], [1, 2, 6, 3]]),
    inputs=lambda p: [operand(p, [2, 3, 4, 5])],
    kernels=lambda p: ["SHAPE", KERNELS] if p.resized else FOLDED,
)
def slice_of_shape(p: Parameters, x: Any) -> Any:
    return tf.shape(x)[parse_index(p.index)]


@op_test(
    "resolve_constant_strided_slice",
    crossed(INDEXINGS, dtype=[tf.float32, tf.int32]),
    inputs=lambda p: [operand(p, constant=True), operand(p, [])],
    kernels="ADD",
    absent="STRIDED_SLICE",
)
def slice_of_constant(p: Parameters, constant: Any, x: Any) -> Any:
    return x + constant[parse_index(p.index)]


DYNAMIC_VECTOR = "strided_slice_1d_exhaustive stride=1 dynamic=True"
KNOWN_FAILURES = [
    known("slice-masked-index", "strided_slice begin_mask=1 shrink_mask=1"),
    known("slice-past-the-end", "strided_slice_1d_exhaustive begin=2 end=5 stride=1 dynamic=False", "convert"),
    known("slice-past-the-end", f"{DYNAMIC_VECTOR} begin=0|2|4 end=5", "run", delegate="none"),
    known("slice-past-the-end", f"{DYNAMIC_VECTOR} begin=5 end=5", "run"),
    known("xnnpack-empty-slice", f"{DYNAMIC_VECTOR} begin=None|-6|-4|-1|2 end=0", delegate="xnnpack"),
    GPU_CONSTANT("resolve_constant_strided_slice dtype=tf.float32 index=1|...,*|1:,*|:,*|::-1,*|0,*"),
    GPU_EMPTY("strided_slice_1d_exhaustive begin=-1|0|4|5|None end=-1|0 stride=3"),
    GPU_EMPTY("strided_slice_1d_exhaustive begin=-1|-6|0|None end=-6 stride=3"),
    GPU_EMPTY("strided_slice_1d_exhaustive begin=-1|None dynamic=True end=-1|0 stride=1"),
    GPU_EMPTY("strided_slice_1d_exhaustive begin=2 end=-4|2 stride=3"),
    GPU_EMPTY("strided_slice_1d_exhaustive begin=5 end=5|None stride=3"),
    GPU_EMPTY("strided_slice_1d_exhaustive begin=-4 dynamic=True end=-4 stride=1|3"),
    GPU_EMPTY("strided_slice_1d_exhaustive begin=4 end=4 stride=3"),
    GPU_EMPTY("strided_slice_1d_exhaustive begin=0 dynamic=True end=-1 stride=1"),
    GPU_EMPTY("strided_slice_1d_exhaustive begin=-6 dynamic=True end=-6 stride=1"),
    GPU_EMPTY("strided_slice_np_style dynamic=True|[0] index=1:,...,::2"),
    also_on_micro("slice-masked-index", "strided_slice begin_mask=1 shrink_mask=1 fed=False"),
]
