"""Concatenating, stacking, splitting and repeating tensors."""

from typing import Any

import tensorflow as tf
from _device_faults import GPU_EMPTY
from _movement import Cases, crossed, is_exported, operand, setting, table, varied

from tflite_testing.op_test import Input, Parameters, grid, op_test

SMALL_INTEGERS = [tf.int8, tf.uint8, tf.int16, tf.int32]


def along_each_axis(*shapes: list[int], extra_axes: int = 0) -> Cases:
    """Returns a case for every axis of each shape, alternating between positive and negative axis numbers."""
    ranks = [len(shape) + extra_axes for shape in shapes]
    return [
        {"shape": shape, "axis": axis - rank * ((axis + rank) % 2)}
        for shape, rank in zip(shapes, ranks, strict=True)
        for axis in range(rank)
    ]


def with_size(shape: list[int], axis: int, size: int) -> list[int]:
    return [size if index == axis % len(shape) else old for index, old in enumerate(shape)]


def part(p: Parameters, shape: list[int], number: int) -> Input:
    # Each part has its own range, so that the quantized op must rescale them.
    bounds = (-1.0 - number, 2.0 + 3 * number) if p.quantize else None
    return operand(p, shape, range=bounds, constant=number == p.constant_part)


AXES = along_each_axis([3], [2, 3], [2, 3, 2], [2, 2, 3, 2], [2, 1, 2, 2, 2])
SOME_AXES = [AXES[index] for index in (0, 2, 4, 9)]


@op_test(
    "concat",
    crossed(AXES, sizes=[[2, 3], [1, 4, 2]]),
    varied(crossed(AXES, sizes=[[3, 1]]), quantize=["int8"], dynamic=[True]),
    crossed(SOME_AXES, sizes=[[1, 2, 1, 3], [2, 1, 1, 2, 1], [1] * 7], quantize=[None, "int8"]),
    varied(
        crossed(SOME_AXES, sizes=[[2, 1, 3]]),
        dtype=[*SMALL_INTEGERS, tf.uint32, tf.int64, tf.float16, tf.bool],
        quantize=["int16x8"],
        constant_part=[0, 1],
    ),
    crossed(SOME_AXES, sizes=[[2, 0, 3], [0, 2, 1]]),
    crossed(SOME_AXES, sizes=[[2, 3]], constant_part=[1], quantize=["int8"]),
    crossed(AXES[4:5], sizes=[[2, 3]], saved_model=[True]),
    inputs=lambda p: [part(p, with_size(p.shape, p.axis, size), number) for number, size in enumerate(p.sizes)],
    kernels="CONCATENATION",
    saved_model=is_exported,
)
def concat(p: Parameters, *parts: Any) -> Any:
    return tf.concat(parts, p.axis)


NEW_AXES = along_each_axis([], [3], [2, 3], [2, 3, 2], [2, 1, 3, 2], extra_axes=1)


@op_test(
    "pack",
    crossed(NEW_AXES, count=[2, 4]),
    varied(crossed(NEW_AXES, count=[2, 3]), quantize=["int8"]),
    varied(
        crossed(NEW_AXES[::4], count=[3]),
        dtype=[*SMALL_INTEGERS, tf.uint32, tf.int64, tf.float16, tf.bool],
        quantize=["int16x8"],
        constant_part=[1],
        dynamic=[True],
        count=[1],
    ),
    grid(shape=[[2, 3]], axis=[0, -1], count=[2], resized=[[4, 1]]),
    grid(shape=[[2, 3]], axis=[1], count=[2], resized=[[0, 3]]),
    inputs=lambda p: [part(p, p.shape, number) for number in range(p.count)],
    kernels=lambda p: "RESHAPE" if p.count == 1 else "CONCATENATION" if p.dtype in (tf.float16, tf.bool) else "PACK",
)
def pack(p: Parameters, *parts: Any) -> Any:
    return tf.stack(parts, p.axis)


@op_test(
    "unpack",
    AXES,
    varied(AXES, quantize=["int8"]),
    varied(SOME_AXES, dtype=[*SMALL_INTEGERS, tf.float16, tf.bool], quantize=["int16x8"], dynamic=[True], used=[1]),
    grid(shape=[[2, 3, 4]], axis=[1], resized=[[5, 3, 1]]),  # The kernel rejects an empty tensor.
    grid(shape=[[9, 2]], axis=[0]),
    inputs=lambda p: [operand(p)],
    kernels=lambda p: "UNPACK|RESHAPE" if p.shape[p.axis] == 1 else "UNPACK",
)
def unpack(p: Parameters, x: Any) -> Any:
    slices = tf.unstack(x, num=p.shape[p.axis], axis=p.axis)
    return slices if p.used is None else slices[p.used]


@op_test(
    "split",
    crossed(AXES, count=[2, 3], size=[2]),
    varied(crossed(AXES, count=[4], size=[1]), quantize=["int8"]),
    varied(
        crossed(SOME_AXES, count=[2], size=[3]),
        dtype=SMALL_INTEGERS,
        quantize=["int16x8"],
        fed=[True],
        dynamic=[True],
        count=[5],
    ),
    grid(shape=[[2, 3]], axis=[1], count=[3], size=[1], resized=[[4, 9], [0, 3]]),
    inputs=lambda p: [operand(p, with_size(p.shape, p.axis, p.count * p.size)), setting(p, p.axis)],
    kernels="SPLIT",
)
def split(p: Parameters, x: Any, axis: Any) -> Any:
    return tf.split(x, p.count, axis)


@op_test(
    "splitv",
    crossed(AXES, sizes=[[2, 4], [1, -1, 2]]),
    varied(crossed(AXES, sizes=[[3, 1, 2]]), quantize=["int8"]),
    varied(
        crossed(SOME_AXES, sizes=[[-1, 2]]),
        dtype=[*SMALL_INTEGERS, tf.int64],
        quantize=["int16x8"],
        fed=[True],
        dynamic=[True],
        sizes=[[2, 0, 4], [6, -1]],
    ),
    grid(shape=[[2, 3]], axis=[1], sizes=[[2, -1]], resized=[[4, 9]]),
    inputs=lambda p: [operand(p, with_size(p.shape, p.axis, 6)), setting(p, p.sizes), setting(p, p.axis)],
    kernels="SPLIT_V",
)
def split_by_sizes(p: Parameters, x: Any, sizes: Any, axis: Any) -> Any:
    return tf.split(x, sizes, axis, num=len(p.sizes))


TILINGS = table(
    "shape multiples",
    ([3], [4]),
    ([2, 3], [3, 2]),
    ([2, 3, 2], [1, 3, 1]),
    ([2, 3], [1, 4]),
    ([2, 3], [4, 1]),
    ([1, 3, 1], [2, 2, 5]),
    ([2, 1, 2, 3], [2, 3, 1, 2]),
    ([2, 1, 2, 1, 2], [1, 2, 2, 3, 2]),
)


@op_test(
    "tile",
    TILINGS,
    varied(TILINGS, fed=[True], dynamic=[True], quantize=["int8"]),
    crossed(TILINGS, fed=[True], quantize=["int8"]),
    varied(TILINGS[:3], dtype=[tf.uint8, tf.int32, tf.int64, tf.bool, tf.string]),
    crossed(TILINGS[:3], index_type=[tf.int64], fed=[False, True]),
    varied(TILINGS[1:2], resized=[[4, 1]]),
    crossed(table("shape multiples", ([2, 3], [0, 2]), ([0, 3], [2, 2])), fed=[True]),
    inputs=lambda p: [operand(p), setting(p, p.multiples)],
    kernels="TILE",
)
def tile(p: Parameters, x: Any, multiples: Any) -> Any:
    return tf.tile(x, multiples)


KNOWN_FAILURES = [
    GPU_EMPTY("pack|split resized=[0,3]"),
    GPU_EMPTY("splitv sizes=[2,0,4]|[6,-1]"),
]
