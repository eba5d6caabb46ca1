"""Small functions that convert to Flex ops, each with the inputs to call it on."""

from typing import Any

import numpy as np

from tflite_testing._frameworks.tensorflow.importing import import_tensorflow

tf = import_tensorflow()
ops = tf.raw_ops

Case = tuple[Any, ...]  # The function, then its inputs.

_random = np.random.default_rng(0)


def _floats(*shape: int) -> np.ndarray:
    return _random.uniform(-1, 1, shape).astype("float32")


VECTOR, MATRIX, IMAGE, VOLUME = _floats(6), _floats(4, 4), _floats(2, 6, 5, 3), _floats(1, 4, 5, 4, 2)
POSITIVE_DEFINITE = MATRIX @ MATRIX.T + np.eye(4, dtype="float32")
SIGNAL = _floats(4, 8) + 1j * _floats(4, 8)
INTEGERS = np.array([5, -3, 12, 5, 0, 7], "int32")
SEGMENTS = np.array([0, 0, 1, 3], "int32")
TEXT = np.array([b" Hello, World ", "déjà vu".encode(), b"", b"a,b,,c 42"], object)
PIXELS = (abs(IMAGE[0]) * 255).astype("uint8")
BOXES = np.array([[0, 0, 0.6, 0.6], [0.1, 0.1, 0.6, 0.7], [0.5, 0.4, 1, 1], [0, 0.5, 0.4, 1]], "float32")


def _sparse(x: Any) -> Any:
    return tf.sparse.from_dense(tf.nn.relu(x))


def _parts(sparse: Any) -> tuple[Any, ...]:
    return sparse.indices, sparse.values, sparse.dense_shape


def _running_products(x: Any) -> Any:
    return tf.scan(lambda product, row: product * row, x)


def _list_operations(x: Any) -> Any:
    items = ops.TensorListFromTensor(tensor=x, element_shape=[4])
    items = ops.TensorListPushBack(input_handle=items, tensor=-x[0])
    items, last = ops.TensorListPopBack(input_handle=items, element_shape=[4], element_dtype=tf.float32)
    picked = ops.TensorListGather(input_handle=items, indices=[2, 0], element_shape=[4], element_dtype=tf.float32)
    return last, picked, ops.TensorListLength(input_handle=items)


def _fold_rows(x: Any) -> Any:
    return tf.data.Dataset.from_tensor_slices(x).reduce(tf.zeros([4]), lambda total, row: total * 0.5 + row)


def _mutable_table(words: Any) -> Any:
    table = ops.MutableHashTableV2(key_dtype=tf.string, value_dtype=tf.float32, shared_name="table")
    ops.LookupTableInsertV2(table_handle=table, keys=words[:2], values=[1.5, 2.5])
    return ops.LookupTableFindV2(table_handle=table, keys=words, default_value=-1.0)


def _parse_example(serialized: Any) -> Any:
    return tf.io.parse_example(serialized, {"size": tf.io.FixedLenFeature([2], tf.float32, [8, 9])})["size"]


_SIZE = tf.train.Feature(float_list=tf.train.FloatList(value=[1, 2]))
_EXAMPLE = tf.train.Example(features=tf.train.Features(feature={"size": _SIZE})).SerializeToString()

CASES: dict[str, Case] = {
    "special functions": (lambda x: [f(x) for f in (tf.math.erf, tf.tan, tf.atan, tf.cosh, tf.sinh)], VECTOR),
    "gradients": (lambda x: [ops.EluGrad(gradients=-x, outputs=x), ops.SoftplusGrad(gradients=-x, features=x)], VECTOR),
    "float64": (lambda x: [x + x[::-1], x * x[::-1], tf.exp(x), tf.sqrt(abs(x))], VECTOR.astype("float64")),
    "bits": (
        lambda x: [f(x, x[::-1]) for f in (tf.bitwise.bitwise_and, tf.bitwise.bitwise_or)],
        INTEGERS,
    ),
    "determinant and inverse": (lambda x: [tf.linalg.det(x), tf.linalg.inv(x)], POSITIVE_DEFINITE),
    "triangular": (
        lambda x: [tf.linalg.triangular_solve(tf.linalg.cholesky(x), x), tf.linalg.band_part(x, 1, 0)],
        POSITIVE_DEFINITE,
    ),
    "diagonals": (lambda x: tf.linalg.diag_part(x, k=1), MATRIX),
    "fourier": (lambda x: [f(x) for f in (tf.signal.fft, tf.signal.ifft, tf.signal.fft2d, tf.signal.ifft2d)], SIGNAL),
    "inverse real fourier": (lambda x: [tf.signal.irfft(x), tf.signal.irfft2d(x)], SIGNAL),
    "complex": (lambda x: [tf.math.conj(tf.complex(x, -x)), tf.math.angle(tf.complex(-x, x))], VECTOR),
    "3-d pools": (lambda x: [f(x, [2, 3, 1], 2, "SAME") for f in (tf.nn.avg_pool3d, tf.nn.max_pool3d)], VOLUME),
    "pool with argmax": (lambda x: tf.nn.max_pool_with_argmax(x, 2, [2, 1], "VALID"), IMAGE),
    "patches": (lambda x: tf.image.extract_patches(x, [1, 2, 2, 1], [1, 2, 1, 1], [1, 1, 2, 1], "SAME"), IMAGE),
    "dilation": (lambda x: tf.nn.dilation2d(x, IMAGE[0, :2, :2], [1] * 4, "SAME", "NHWC", [1] * 4), IMAGE),
    "resizing": (lambda x: tf.image.resize(x, (4, 7), "bicubic"), IMAGE),
    "crops": (lambda x: tf.image.crop_and_resize(x, BOXES, [0, 1, 1, 0], [3, 2]), IMAGE),
    "colours": (lambda x: [tf.image.adjust_hue(abs(x), 0.2), tf.image.adjust_contrast(x, 1.5)], IMAGE),
    "png": (lambda x: tf.io.decode_png(tf.io.encode_png(x)), PIXELS),
    "segments": (lambda x: [f(x, SEGMENTS) for f in (tf.math.segment_mean, tf.math.segment_prod)], MATRIX),
    "sparse segments": (lambda x: tf.sparse.segment_sum(x, [3, 0, 1, 1], SEGMENTS), MATRIX),
    "cumulative": (lambda x: [tf.math.cumprod(x, reverse=True), tf.math.cumulative_logsumexp(x)], VECTOR),
    "counts": (lambda x: [tf.math.bincount(abs(x)), *tf.unique_with_counts(x)], INTEGERS),
    "sets": (lambda x: ops.ListDiff(x=x, y=[5, 0]), INTEGERS),
    "partitions": (lambda x: tf.dynamic_partition(x, tf.cast(x > 0, tf.int32), 3), VECTOR),
    "stitching": (lambda x: tf.dynamic_stitch([[2, 0, 4], [1, 5, 3]], [x[:3], x[3:]]), VECTOR),
    "roll": (lambda x, shift: tf.roll(x, shift[:2], [0, 1]), MATRIX, INTEGERS),
    "scatter": (
        lambda x: [f(x, [[1], [3]], x[:2]) for f in (tf.tensor_scatter_nd_max, tf.tensor_scatter_nd_min)],
        MATRIX,
    ),
    "sparse": (lambda x: _parts(tf.sparse.reorder(tf.sparse.reshape(_sparse(x), [2, 8]))), MATRIX),
    "sparse product": (lambda x: tf.sparse.sparse_dense_matmul(_sparse(x), x), MATRIX),
    "sparse rows": (lambda x: _parts(tf.sparse.fill_empty_rows(_sparse(x - 0.5), 9.0)[0]), MATRIX),
    "ragged": (lambda x: tf.ragged.range(abs(x)).to_tensor(-1), INTEGERS),
    "cross entropy": (lambda x: ops.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=SEGMENTS), MATRIX),
    "stateless random": (
        lambda seed: [
            ops.StatelessRandomUniform(shape=[5], seed=seed),
            ops.StatelessRandomNormal(shape=[5], seed=seed),
        ],
        INTEGERS[:2],
    ),
    "seeded random": (lambda x: ops.TruncatedNormal(shape=tf.shape(x), dtype=tf.float32, seed=1, seed2=2), VECTOR),
    "letter case": (lambda x: [tf.strings.lower(x, "utf-8"), tf.strings.strip(x), tf.strings.length(x)], TEXT),
    "patterns": (lambda x: [tf.strings.regex_replace(x, "[aeo]", "_"), tf.strings.regex_full_match(x, ".*2")], TEXT),
    "splitting": (lambda x: ops.StringSplitV2(input=x, sep=","), TEXT),
    "joining": (lambda x: [tf.strings.join([x, x], "+"), tf.strings.reduce_join(x), tf.strings.substr(x, 0, 3)], TEXT),
    "hashes": (lambda x: [tf.strings.to_hash_bucket_fast(x, 997), tf.fingerprint(x)], TEXT),
    "base64": (lambda x: [tf.io.encode_base64(x), tf.io.decode_base64(tf.io.encode_base64(x))], TEXT),
    "unicode": (lambda x: ops.UnicodeDecode(input=x, input_encoding="UTF-8"), TEXT),
    "numbers as text": (lambda x: tf.strings.to_number(tf.strings.as_string(x, precision=2)), VECTOR),
    "examples": (_parse_example, np.array([_EXAMPLE, b""], object)),
    "lists across a loop": (_running_products, MATRIX),
    "list operations": (_list_operations, MATRIX),
    "function attribute": (_fold_rows, MATRIX),
    "table": (_mutable_table, TEXT),
}
