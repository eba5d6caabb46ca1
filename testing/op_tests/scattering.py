"""Writing elements by index, and reducing by segment."""

from typing import Any

import numpy as np
import tensorflow as tf
from _device_faults import GPU_ONE_HOT
from _faults import known
from _movement import crossed, is_exported, operand, setting, table, varied

from tflite_testing.op_test import Input, Parameters, op_test

# `indices` is the shape of the list of indices, and `depth` is how many axes one index addresses.
SCATTERS = table(
    "shape indices depth",
    ([9], [4], 1),
    ([4, 5], [6], 2),
    ([5, 2, 3], [3], 1),
    ([3, 4, 2], [2, 3], 2),
    ([2, 3, 2, 3], [5], 3),
    ([4, 5], [1], 1),
)


def places(p: Parameters, repeated: bool) -> Input:
    """Returns indices in random order. With `repeated`, the last index equals the first."""

    def draw(rng: np.random.RandomState, shape: list[int]) -> Any:
        addressed = p.shape[: p.depth]
        flat = rng.permutation(int(np.prod(addressed)))[: int(np.prod(p.indices))]
        if repeated:
            flat[-1] = flat[0]
        return np.stack(np.unravel_index(flat, addressed), -1).reshape(shape)

    return Input([*p.indices, p.depth], tf.int32, values=draw, constant=bool(p.constant_indices))


def updates(p: Parameters) -> Input:
    shape = [*p.indices, *p.shape[p.depth :]]
    if p.quantize:
        # The lowest value decides the zero point.
        return operand(p, shape, values=lambda rng, _: rng.permutation(np.linspace(p.lowest, 4, np.prod(shape))))
    # Small enough that the sum of two fits any dtype.
    return operand(p, shape, range=(1, 60) if p.dtype else None)


@op_test(
    "scatter_nd",
    SCATTERS,
    varied(SCATTERS, fed=[True], constant_indices=[True], repeated=[True]),
    crossed(SCATTERS, quantize=["int8"], lowest=[-4]),
    crossed(SCATTERS[:2], quantize=["int8"], lowest=[1]),
    varied(SCATTERS[1:3], dtype=[tf.int8, tf.uint8, tf.int32, tf.int64, tf.bool], saved_model=[True], indices=[[0]]),
    inputs=lambda p: [places(p, p.repeated), updates(p), setting(p, p.shape)],
    kernels="SCATTER_ND",
    saved_model=is_exported,
    calls=2,
)
def scatter_nd(p: Parameters, indices: Any, values: Any, shape: Any) -> Any:
    return tf.scatter_nd(indices, values, shape)


INTO_A_TENSOR = (SCATTERS, varied(SCATTERS, constant_indices=[True], dtype=[tf.int32, tf.int64], dynamic=[[0]]))


@op_test(
    "tensor_scatter_update",
    *INTO_A_TENSOR,
    varied(SCATTERS[:2], dtype=[tf.bool]),
    inputs=lambda p: [operand(p), places(p, repeated=False), updates(p)],
    kernels="SCATTER_ND",
)
def tensor_scatter_update(p: Parameters, x: Any, indices: Any, values: Any) -> Any:
    return tf.tensor_scatter_nd_update(x, indices, values)


@op_test(
    "tensor_scatter_add",
    *INTO_A_TENSOR,
    varied(SCATTERS[:3], repeated=[True]),
    inputs=lambda p: [operand(p), places(p, p.repeated), updates(p)],
    kernels=["SCATTER_ND", "ADD"],
)
def tensor_scatter_add(p: Parameters, x: Any, indices: Any, values: Any) -> Any:
    return tf.tensor_scatter_nd_add(x, indices, values)


SPARSE = table(
    "shape indices",
    ([7], [1, 4, 6]),
    ([3, 4], [[0, 2], [1, 0], [2, 3]]),
    ([7], [[0], [5]]),
    ([2, 3, 2], [[0, 1, 1], [1, 2, 0]]),
    ([2, 2, 3, 2], [[0, 0, 2, 1], [0, 1, 0, 0], [1, 1, 1, 1]]),
)


@op_test(
    "sparse_to_dense",
    crossed(SPARSE, one_value=[False, True], fed=[False, True]),
    varied(SPARSE[:2], dtype=[tf.int8, tf.uint8, tf.int32, tf.int64], index_type=[tf.int64]),
    table("shape indices one_value", ([5], 3, True)),
    inputs=lambda p: [
        Input(dtype=p.index_type, values=p.indices),
        setting(p, p.shape),
        operand(p, [] if p.one_value else [len(p.indices)]),
        operand(p, [], constant=not p.fed),
    ],
    kernels="SPARSE_TO_DENSE",
)
def sparse_to_dense(p: Parameters, indices: Any, shape: Any, values: Any, default: Any) -> Any:
    return tf.raw_ops.SparseToDense(
        sparse_indices=indices, output_shape=shape, sparse_values=values, default_value=default
    )


HOT_AXES = table("shape axis", ([8], -1), ([3, 4], 1), ([8], 0), ([], -1), ([3, 4], 0), ([3, 4], 2), ([2, 3, 2], 2))


def hot_inputs(p: Parameters) -> list[Input]:
    on, off = (True, False) if p.dtype == tf.bool else (9, 2) if p.dtype or p.fed else (1, 0)
    return [
        # An index outside the depth gives a row of off values.
        Input(
            p.shape, p.index_type or tf.int32, range=(-1, p.depth) if p.shape else (0, p.depth - 1), resized=p.resized
        ),
        Input(values=p.depth, constant=not p.fed),
        *(Input([], p.dtype or tf.float32, values=value, constant=not p.fed) for value in (on, off)),
    ]


@op_test(
    "one_hot",
    crossed(HOT_AXES, depth=[1, 5], fed=[False, True]),
    varied(crossed(HOT_AXES, depth=[4]), index_type=[tf.int64]),
    varied(crossed(HOT_AXES[:2], depth=[4]), dtype=[tf.int8, tf.uint8, tf.int32, tf.int64, tf.bool]),
    crossed(HOT_AXES[1:2], depth=[4], resized=[[2, 5], [0, 2]]),
    inputs=hot_inputs,
    kernels="ONE_HOT",
)
def one_hot(p: Parameters, indices: Any, depth: Any, on: Any, off: Any) -> Any:
    return tf.one_hot(indices, depth, on, off, p.axis)


SORTED_SEGMENTS = table(
    "shape ids",
    ([6], [0, 0, 1, 2, 2, 2]),
    ([5, 3], [0, 1, 1, 1, 2]),
    ([4, 2, 3], [0, 0, 0, 0]),
    ([3, 2, 2, 2], [0, 1, 2]),
    ([1, 4], [0]),
)


@op_test(
    "segment_sum",
    crossed(SORTED_SEGMENTS, dtype=[tf.float32, tf.int32], fed=[False, True]),
    varied(SORTED_SEGMENTS[:2], dynamic=[True]),
    inputs=lambda p: [operand(p), setting(p, p.ids)],
    kernels="SEGMENT_SUM",
)
def segment_sum(p: Parameters, x: Any, ids: Any) -> Any:
    return tf.math.segment_sum(x, ids)


UNSORTED_SEGMENTS = table(
    "shape ids segments",
    ([7], [2, 0, 1, 0, 2, 2, 1], 3),
    ([5, 3], [1, -1, 0, 1, 0], 2),  # A negative id drops its row.
    ([4, 2, 2], [3, 0, 3, 0], 5),  # Empty segments hold the reduction's identity.
    ([2, 3, 2], [[0, 1, 0], [1, 1, 2]], 3),
    ([2, 2], [[1, 0], [0, 1]], 2),
)


def unsorted_segment_set(reduction: str) -> None:
    @op_test(
        f"unsorted_segment_{reduction}",
        crossed(UNSORTED_SEGMENTS, dtype=[tf.float32, tf.int32], fed=[False, True]),
        varied(UNSORTED_SEGMENTS[:2], dynamic=[True]),
        inputs=lambda p: [operand(p, nonzero=True), setting(p, p.ids), setting(p, p.segments)],
        kernels=f"UNSORTED_SEGMENT_{reduction.upper()}",
        # The identity of max and min is the largest float, so a tolerance by scale would accept any error.
        elementwise=reduction != "sum",
    )
    def reduce_segments(p: Parameters, x: Any, ids: Any, segments: Any) -> Any:
        return getattr(tf.math, f"unsorted_segment_{reduction}")(x, ids, segments)


for name in ("max", "min", "prod", "sum"):
    unsorted_segment_set(name)


KNOWN_FAILURES = [
    known("int8-scatter-fills-code-zero", "scatter_nd quantize=int8 lowest=1"),
    GPU_ONE_HOT("one_hot resized=[0,2]|[2,5]"),
    GPU_ONE_HOT("one_hot fed=False shape=[2,3,2]"),
    GPU_ONE_HOT("one_hot depth=5 fed=False shape=[]"),
]
