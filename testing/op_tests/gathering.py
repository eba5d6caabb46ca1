"""Reading elements and slices by index."""

from typing import Any

import numpy as np
import tensorflow as tf
from _device_faults import GPU_EMBEDDING, GPU_EMPTY, GPU_GATHER
from _movement import QUANTIZED, crossed, is_exported, operand, table, varied

from tflite_testing.op_test import FOLDED, Builtin, Input, Parameters, grid, op_test

DTYPES = [tf.int8, tf.uint8, tf.int16, tf.int32, tf.int64, tf.bool]
GATHERS = table(
    "shape indices axis batch_dims",
    ([7], [5], 0, 0),
    ([4, 5], [2, 3], -1, 0),
    ([3, 5, 2], [3, 4], 1, 1),
    ([7], [], 0, 0),
    ([7], [2, 2, 3], -1, 0),
    ([5, 3], [6], 0, 0),
    ([5, 3], [], 1, 0),
    ([3, 4, 2], [5], 1, 0),
    ([3, 4, 2], [2, 2], -3, 0),
    ([2, 3, 2, 4], [5], 3, 0),
    ([2, 2, 4, 2, 2], [3], 2, 0),
    ([4, 5], [4], 1, 1),
    ([2, 3, 5], [2, 4], 2, 1),
    ([2, 3, 5], [2, 3, 2], -1, 2),
    ([2, 3, 4, 2], [2, 3, 2], 2, -1),
)


def positions(p: Parameters, **options: Any) -> Input:
    return Input(p.indices, p.index_type or tf.int32, range=(0, p.shape[p.axis] - 1), **options)


@op_test(
    "gather",
    crossed(GATHERS, index_type=[tf.int32, tf.int64]),
    varied(GATHERS, dynamic=[True], quantize=QUANTIZED),
    varied(GATHERS[:3], dtype=DTYPES, index_type=[tf.int16]),
    varied([GATHERS[0], GATHERS[3], GATHERS[4]], dtype=[tf.string]),
    varied(GATHERS[1:2], resized=[[2, 8], [0, 5]], saved_model=[True]),
    crossed(GATHERS, index_type=[tf.int64], quantize=["int8"]),
    crossed(GATHERS[1:2], indices=[[0]], dynamic=[True]),
    inputs=lambda p: [operand(p), positions(p)],
    kernels="GATHER",
    saved_model=is_exported,
)
def gather(p: Parameters, x: Any, indices: Any) -> Any:
    return tf.raw_ops.GatherV2(params=x, indices=indices, axis=p.axis, batch_dims=p.batch_dims)


@op_test(
    "gather_with_constant",
    crossed(GATHERS, constant=["data", "indices"]),
    crossed(GATHERS[:6], constant=["indices"], quantize=["int8"]),
    crossed(GATHERS[:3], constant=["both"]),
    crossed(GATHERS[:1], constant=["data"], dtype=[tf.int32, tf.string], index_type=[tf.int64]),
    inputs=lambda p: [operand(p, constant=p.constant != "indices"), positions(p, constant=p.constant != "data")],
    kernels=lambda p: FOLDED if p.constant == "both" else "GATHER",
)
def gather_with_constant(p: Parameters, x: Any, indices: Any) -> Any:
    return gather(p, x, indices)


# `depth` is how many axes one index addresses.
COORDINATES = table(
    "shape indices depth",
    ([4, 5], [6], 2),
    ([3, 4, 2], [2, 3], 1),
    ([3, 4, 2], [5], 2),
    ([7], [4], 1),
    ([4, 5], [], 2),
    ([4, 5], [], 1),
    ([3, 4, 2], [2, 1, 3], 3),
    ([2, 3, 2, 3], [4], 3),
    ([2, 2, 3, 2, 2], [2, 2], 4),
)


def coordinates(p: Parameters) -> Input:
    return Input(
        [*p.indices, p.depth],
        p.index_type or tf.int32,
        values=lambda rng, shape: rng.randint(0, p.shape[: p.depth], shape),
        constant=p.constant == "indices",
    )


@op_test(
    "gather_nd",
    crossed(COORDINATES, index_type=[tf.int32, tf.int64]),
    varied(COORDINATES, constant=["data", "indices"], dynamic=[True], quantize=["int8"]),
    varied(COORDINATES[:2], dtype=[*DTYPES, tf.string], index_type=[tf.int16], quantize=["int16x8"]),
    crossed(COORDINATES[1:3], indices=[[0]], dynamic=[True]),
    inputs=lambda p: [operand(p, constant=p.constant == "data"), coordinates(p)],
    kernels="GATHER_ND",
)
def gather_nd(p: Parameters, x: Any, indices: Any) -> Any:
    return tf.gather_nd(x, indices)


def embeddings(p: Parameters) -> list[Input]:
    return [Input(p.ids, tf.int32, range=(0, p.shape[0] - 1), resized=p.more_ids), operand(p, constant=not p.fed)]


@op_test(
    "embedding_lookup",
    grid(shape=[[10, 4], [6, 2, 3]], ids=[[], [5], [2, 3]], fed=[False, True]),
    grid(shape=[[40, 32]], ids=[[4], [2, 3]], quantize=["dynamic", "float16"]),
    grid(shape=[[10, 4]], ids=[[2, 3]], more_ids=[[1, 7]]),
    grid(shape=[[10, 4]], ids=[[6]], max_norm=[4.0]),
    inputs=embeddings,
    kernels="GATHER",
)
def embedding_lookup(p: Parameters, ids: Any, rows: Any) -> Any:
    return tf.nn.embedding_lookup(rows, ids, max_norm=p.max_norm)


@op_test(
    "embedding_lookup_kernel",
    grid(shape=[[10, 4], [6, 2, 3], [5, 1], [4, 2, 2, 3]], ids=[[1], [7]], fed=[False, True]),
    grid(shape=[[10, 4]], ids=[[7]], dtype=[tf.int8, tf.uint8, tf.int32]),
    grid(shape=[[10, 4]], ids=[[3]], more_ids=[[8]]),
    inputs=embeddings,
    kernels="EMBEDDING_LOOKUP",
    builtin=Builtin("EMBEDDING_LOOKUP"),
)
def embedding_lookup_kernel(p: Parameters, ids: Any, rows: Any) -> Any:
    return tf.gather(rows, ids)


COMBINERS = ["sum", "mean", "sqrtn"]  # In the order of the schema's CombinerType.


def sparse_ids(p: Parameters) -> list[Input]:
    places = [[row, column] for row, count in enumerate(p.ids_per_row) for column in range(count)]
    return [
        Input([len(places)], tf.int32, range=(0, p.shape[0] - 1)),
        Input(values=np.array(places, np.int32)),
        Input(values=[len(p.ids_per_row), max(p.ids_per_row)]),
        Input([len(places)], range=(0.5, 3)),
        Input(p.shape, constant=True),
    ]


@op_test(
    "embedding_lookup_sparse",
    grid(shape=[[8, 3], [6, 2, 2]], ids_per_row=[[4], [2, 1, 3], [1, 0, 4]], combiner=COMBINERS),
    inputs=sparse_ids,
    kernels="EMBEDDING_LOOKUP_SPARSE",
    builtin=lambda p: Builtin(
        "EMBEDDING_LOOKUP_SPARSE", "EmbeddingLookupSparseOptions", combiner=COMBINERS.index(p.combiner)
    ),
)
def embedding_lookup_sparse(p: Parameters, ids: Any, places: Any, dense_shape: Any, weights: Any, rows: Any) -> Any:
    def sparse(values: Any) -> Any:
        return tf.SparseTensor(tf.cast(places, tf.int64), values, tf.cast(dense_shape, tf.int64))

    return tf.nn.embedding_lookup_sparse(rows, sparse(ids), sparse(weights), combiner=p.combiner)


KNOWN_FAILURES = [
    GPU_EMBEDDING("embedding_lookup_kernel fed=False shape=[4,2,2,3]|[6,2,3]"),
    GPU_EMPTY("gather indices=[0]"),
    GPU_GATHER("gather index_type=tf.int32 indices=[4]"),
    GPU_GATHER("gather_with_constant indices=[4]"),
]
