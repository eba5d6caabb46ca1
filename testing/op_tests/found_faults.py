"""Bugs that random graphs have found, each under its name in docs/generated/known_bugs.md.

Each bug has a case with the `form` "as_written", which fails. If its workaround can be written in TensorFlow, it also
has a case with the form "workaround", which passes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from _faults import also_on_micro, known, on_device

from tflite_testing.op_test import Input, KnownFailure, grid, op_test

raw = tf.raw_ops


class Example(NamedTuple):
    inputs: list[Input]
    kernels: str
    as_written: Callable[..., Any]
    workaround: Callable[..., Any] | None = None
    symptom: str = "mismatch"
    where: dict[str, str] = {}  # noqa: RUF012  # Nothing changes it.


def ramp(*shape: int) -> np.ndarray:
    return np.linspace(-1, 2, np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def gelu(x: Any, half: Any) -> Any:
    return x * half * (1 + tf.tanh((x + tf.pow(x, 3.0) * 0.044715) * 0.7978846))


def prelu(x: Any) -> Any:
    return tf.nn.relu(x) + tf.nn.relu(-x) * ramp(*[1] * (len(x.shape) - 2), 3)


def upsampled(x: Any) -> Any:
    return tf.nn.conv2d_transpose(x, ramp(2, 2, 3, 2), [1, 4, 4, 3], 2, "VALID")


def causal_by_batches(x: Any) -> Any:
    spread = tf.space_to_batch_nd(x, [2, 2], [[4, 0], [4, 0]])
    return raw.BatchToSpaceND(
        input=tf.nn.conv2d(spread, ramp(3, 3, 2, 2), 1, "VALID"), block_shape=[2, 2], crops=[[0, 0], [0, 0]]
    )


def read_after_reshape(x: Any, y: Any, z: Any, is_kept: bool) -> Any:
    shared = x * y + y
    result = tf.reshape(tf.reshape(shared, [6]) * z, [2, 3]) - shared
    return [result, shared] if is_kept else result


MATRIX, ROWS, NEAR_ZERO = Input([2, 3]), Input([2, 3], resized=[4, 3]), Input([41], range=(-2e-7, -1e-7))

OF_THE_CONVERTER = {
    "constant-minus-transpose": Example([MATRIX], "SUB", lambda x: 1 - tf.transpose(x), lambda x: tf.transpose(1 - x)),
    "activation-after-product-lost": Example(
        [MATRIX, Input([3, 4])],
        "BATCH_MATMUL|FULLY_CONNECTED",
        lambda x, y: tf.nn.relu(x @ y),
        lambda x, y: tf.nn.relu(x[None] @ y[None])[0],
    ),
    "activation-after-zeros-lost": Example(
        [MATRIX], "ADD|MUL|RELU", lambda x: tf.nn.relu(x + raw.ZerosLike(x=x)) * 2, lambda x: tf.nn.relu(x) * 2
    ),
    "dynamic-times-zero": Example(
        [ROWS], "TANH", lambda x: [x * 0, tf.tanh(x)], lambda x: [tf.zeros_like(x), tf.tanh(x)], "mismatch|convert"
    ),
    "dynamic-tile-dropped": Example([ROWS], "ADD", lambda x: tf.tile(x, [2, 1]) + 1, lambda x: tf.tile(x + 1, [2, 1])),
    "sum-before-broadcast": Example(
        [Input([3])],
        "SUM",
        lambda x: tf.reduce_sum(tf.broadcast_to(x, [4, 3]), 0),
        lambda x: tf.reduce_sum(tf.broadcast_to(tf.reshape(x, [1, 3]), [4, 3]), 0),
    ),
    "row-select-becomes-column-select": Example(
        [Input(values=[True, False, False]), Input([3, 3])],
        "SELECT|SELECT_V2",
        lambda rows, x: raw.Select(condition=rows, x=x, y=np.ones([3, 3], np.float32)),
        lambda rows, x: tf.where(rows[:, None], x, 1.0),
    ),
    "dilated-convolution-padding": Example(
        [Input([1, 6, 6, 2])],
        "CONV_2D",
        causal_by_batches,
        lambda x: tf.nn.conv2d(tf.pad(x, [[0, 0], [4, 0], [4, 0], [0, 0]]), ramp(3, 3, 2, 2), 1, "VALID", dilations=2),
    ),
    "transposed-convolution-scalar-bias": Example(
        [Input([1, 2, 2, 2])],
        "TRANSPOSE_CONV",
        lambda x: upsampled(x) + 5,
        lambda x: upsampled(x) + np.full(3, 5, np.float32),
        "run|mismatch",
    ),
    "cast-bool-compared-with-zero": Example(
        [MATRIX],
        "GREATER",
        lambda x: [tf.cast(x > 0, tf.float32) < 0, x > 1],
        lambda x: [tf.cast(x > 0, tf.float32) < -0.5, x > 1],
        "convert",
    ),
    "function-drops-broadcast": Example(
        [Input([3])],
        "GELU|TANH",
        lambda x: gelu(x, np.full([1, 3], 0.5, np.float32)),
        lambda x: gelu(x, 0.5)[None],
        "convert",
    ),
    "mean-drops-axes": Example(
        [MATRIX],
        "MEAN|SUM",
        lambda x: tf.reduce_sum(x, 1) / np.full([1, 1, 1], 3, np.float32),
        lambda x: tf.reshape(tf.reduce_sum(x, 1) / 3, [1, 1, 2]),
    ),
    "product-drops-axes": Example(
        [MATRIX],
        "FULLY_CONNECTED|BATCH_MATMUL",
        lambda x: (x * np.full([1, 1, 1], 2, np.float32)) @ ramp(3, 4),
        lambda x: (tf.reshape(x, [1, 2, 3]) * 2) @ ramp(3, 4),
        "mismatch|convert",
    ),
    "five-axes-refused": Example(
        [Input([1, 2, 2, 2, 3])],
        "PRELU",
        prelu,
        lambda x: tf.reshape(prelu(tf.reshape(x, [2, 2, 2, 3])), x.shape),
        "convert",
    ),
    "einsum-drops-transpose": Example(
        [Input([1, 1, 3, 3]), Input([2, 4, 3])],
        "FULLY_CONNECTED|BATCH_MATMUL",
        lambda x, y: tf.einsum("abcd,zyc->abdzy", x, y),
        lambda x, y: tf.tensordot(tf.transpose(x, [0, 1, 3, 2]), y, [[3], [2]]),
    ),
    "uniform-bias-widens-product": Example(
        [MATRIX],
        "FULLY_CONNECTED",
        lambda x: x @ ramp(3, 1) + np.full(4, 2, np.float32),
        lambda x: tf.tile(x @ ramp(3, 1) + 2, [1, 4]),
        "convert",
    ),
    "bias-drops-axes": Example(
        [MATRIX],
        "FULLY_CONNECTED",
        lambda x: [tf.tanh(y := x @ ramp(3, 4)), y + ramp(1, 1, 4)],
        lambda x: [tf.tanh(y := x @ ramp(3, 4)), tf.reshape(y + ramp(4), [1, 2, 4])],
    ),
    "no-nan-product-loses-shape": Example(
        [MATRIX],
        "TANH",
        lambda x: [tf.math.multiply_no_nan(x, np.zeros([1, 3], np.float32)), tf.tanh(x)],
        lambda x: [tf.zeros_like(x), tf.tanh(x)],
        "mismatch|convert",
    ),
    "constant-select-drops-broadcast": Example(
        [ROWS, ROWS],
        "STRIDED_SLICE",
        lambda x, y: tf.where([True], x[:1], y),
        lambda x, y: tf.where([True], tf.broadcast_to(x[:1], tf.shape(y)), y),
    ),
    "concat-of-scaled-column": Example(
        [Input([4, 1])] * 2,
        "CONCATENATION",
        lambda x, y: tf.concat([x * 2, y, y], 1),
        lambda x, y: tf.concat([tf.concat([x * 2, y], 1), y], 1),
        "convert",
    ),
    "squeeze-of-dynamic-transpose": Example(
        [Input([3, 1], resized=[4, 1])],
        "RESHAPE|SQUEEZE|TRANSPOSE",
        lambda x: tf.squeeze(tf.squeeze(tf.transpose(x))),
        lambda x: tf.squeeze(tf.transpose(x), [0]),
        "convert",
    ),
    "add-n-of-dynamic-and-single-row": Example(
        [Input([1, 3], "int64", dynamic=[0]), Input([1, 3], "int64")],
        "ADD",
        lambda x, y: tf.add_n([y, x, x, x]),
        lambda x, y: y + x + x + x,
        "convert",
    ),
    "atan2-does-not-broadcast": Example(
        [MATRIX, Input([3])], "ATAN2", tf.atan2, lambda x, y: tf.atan2(x, tf.broadcast_to(y, [2, 3])), "convert"
    ),
    "log1p-loses-digits": Example(
        [NEAR_ZERO], "LOG", tf.math.log1p, lambda x: tf.where(tf.abs(x) < 1e-4, x, tf.math.log1p(x))
    ),
}

OF_KERNELS = {
    "overwritten-through-reshape": Example(
        [MATRIX, MATRIX, Input([6])],
        "RESHAPE",
        lambda x, y, z: read_after_reshape(x, y, z, is_kept=False),
        lambda x, y, z: read_after_reshape(x, y, z, is_kept=True),
        where={"delegate": "none"},
    ),
    "xnnpack-exp-overflows-early": Example(
        [Input([8], range=(88.45, 88.7))],
        "EXP",
        tf.exp,
        lambda x: tf.exp(tf.minimum(x, 88.0)),
        where={"delegate": "xnnpack"},
    ),
    "lrn-after-large-channel": Example(
        [Input(values=[[[[5000.0, 1.0, 1.5, 1.0]]]])],
        "LOCAL_RESPONSE_NORMALIZATION|RSQRT",
        lambda x: tf.nn.lrn(x, 1),
        lambda x: x * tf.math.rsqrt(1 + (x * x) @ np.tril(np.triu(np.ones([4, 4], np.float32), -1), 1)),
    ),
    "floor-division-by-zero": Example(
        [Input([2], range=(1, 4)), Input(values=[2.0, 0.0])], "FLOOR_DIV", lambda x, y: x // y, symptom="run"
    ),
    "segment-sum-skipped-id": Example(
        [MATRIX],
        "SEGMENT_SUM|UNSORTED_SEGMENT_SUM",
        lambda x: tf.math.segment_sum(x, [0, 2]),
        lambda x: tf.math.unsorted_segment_sum(x, [0, 2], 3),
        "run",
    ),
    "reverse-separate-axes": Example(
        [Input([2, 3, 2])],
        "REVERSE_V2",
        lambda x: tf.reverse(x, [0, 2]),
        lambda x: tf.reverse(tf.reverse(x, [0]), [2]),
        "run",
    ),
    "reverse-no-axes": Example(
        [MATRIX], "TANH", lambda x: tf.reverse(tf.tanh(x), np.zeros([0], np.int32)), tf.tanh, "crash|run|mismatch"
    ),
}

IN_INT8 = {
    "int8-diagonal-fills-code-zero": Example(
        [Input([2, 3], range=(1, 4))], "MATRIX_DIAG", lambda x: raw.MatrixDiag(diagonal=x)
    ),
    "int8-codes-copied-between-scales": Example(
        [Input([2, 3, 3]), Input([2, 3], range=(10, 20))],
        "MATRIX_SET_DIAG",
        lambda x, y: raw.MatrixSetDiag(input=x, diagonal=y),
    ),
    "int8-computed-filter": Example(
        [Input([1, 3, 3, 2]), Input([2, 2, 2, 1], range=(1, 4))],
        "DEPTHWISE_CONV_2D",
        lambda x, y: tf.nn.depthwise_conv2d(x, y, [1] * 4, "VALID"),
    ),
    "int8-division-by-small-number": Example(
        [Input(values=[1.0, 2.0]), Input(values=[0.1, 4.0])], "DIV", lambda x, y: x / (y * y), symptom="run"
    ),
    "int8-division-overflows": Example(
        [Input(values=[0.01, 4.0, 0.02]), Input(values=[1.0, 0.01, 0.9])], "DIV", tf.divide
    ),
    "int8-comparison-scale": Example([Input(values=[1.0, 200.0, 350.0, 440.0])], "LESS", lambda x: x < 3.0),
    "int8-product-of-one-value": Example(
        [Input([4, 2])],
        "REDUCE_PROD",
        lambda x: tf.reduce_prod(tf.reduce_min(x, 1, keepdims=True), 1),
    ),
    "int8-product-of-many-values": Example([Input(values=[0.05, 0.05, *[4.0] * 10])], "REDUCE_PROD", tf.reduce_prod),
    "int8-concat-after-lrn": Example(
        [Input([1, 1, 2, 3], dynamic=[3]), Input([1, 1, 2, 2])],
        "CONCATENATION",
        lambda x, y: tf.concat([tf.nn.lrn(x, 1), y], -1),
        symptom="convert",
    ),
    "int8-result-without-range": Example(
        [Input(values=[1.0, 4.0]), Input(values=[1.0, 4.0])],
        "SQUARED_DIFFERENCE",
        tf.math.squared_difference,
        symptom="crash",
    ),
    "xnnpack-int8-constant-adds-axes": Example(
        [Input([3])],
        "ADD",
        lambda x: tf.nn.relu(x + ramp(1, 1)),
        lambda x: tf.reshape(tf.nn.relu(x + ramp(1)[0]), [1, 3]),
        where={"delegate": "xnnpack"},
    ),
    "int8-reverse-sequence": Example(
        [MATRIX], "REVERSE_SEQUENCE", lambda x: tf.reverse_sequence(x, [2, 3], 1), symptom="run"
    ),
}

IMAGE, STEPS = Input([1, 2, 2, 4]), np.arange(2, 6, dtype=np.int32)
CORNER = [[0, 0], [1, 0], [1, 0], [0, 0]]


def whole(x: Any) -> Any:
    return tf.cast(x, tf.int32)


def real(x: Any) -> Any:
    return tf.cast(x, tf.float32)


def pointwise(x: Any, weights: Any = None) -> Any:
    return tf.nn.conv2d(x, ramp(1, 1, 4, 4) if weights is None else weights, 1, "SAME")


ON_THE_GPU = {
    "gpu-input-as-output": Example(
        [MATRIX], "TANH", lambda x: [tf.tanh(x), x], lambda x: [tf.tanh(x), tf.maximum(x, -1e9)]
    ),
    "gpu-integer-constant": Example(
        [IMAGE], "MUL", lambda x: real(whole(x) * STEPS), lambda x: real(whole(x) * np.tile(STEPS, [1, 2, 2, 1]))
    ),
    "gpu-constant-adds-axes": Example(
        [MATRIX], "ADD", lambda x: x + ramp(1, 1, 3), lambda x: tf.reshape(x + ramp(3), [1, 2, 3])
    ),
    "gpu-padding-turns-to-nan": Example(
        [Input([1, 3], range=(1, 4)), Input([1, 4], range=(1, 4))],
        "DIV",
        lambda three, four: [tf.reduce_sum(1 / three, -1), tf.tanh(four)],
        lambda three, four: [tf.reduce_sum(1 / four, -1), tf.tanh(three)],
    ),
    "gpu-computed-grouped-filter": Example(
        [Input([1, 2, 2, 6]), Input([1, 1, 3, 2])],
        "CONV_2D",
        pointwise,
        lambda x, y: tf.concat([pointwise(x[..., :3], y[..., :1]), pointwise(x[..., 3:], y[..., 1:])], 3),
    ),
    "gpu-pad-value-before-convolution": Example(
        [IMAGE],
        "CONV_2D",
        lambda x: pointwise(tf.pad(x, CORNER, constant_values=2.0)),
        lambda x: pointwise(tf.pad(x - 2, CORNER) + 2),
    ),
    "gpu-pad-first-axis": Example(
        [IMAGE],
        "PAD",
        lambda x: tf.pad(x, [[1, 0], [0, 1], [0, 0], [0, 0]]),
        lambda x: tf.pad(tf.concat([x * 0, x], 0), [[0, 0], [0, 1], [0, 0], [0, 0]]),
    ),
    "gpu-sum-with-two-readers": Example(
        [Input([1, 2, 4])],
        "CONV_2D",
        lambda x: [shared := x + ramp(4), pointwise(tf.expand_dims(shared, 1))],
        lambda x: [x + ramp(4), pointwise(tf.expand_dims(x, 1)) + pointwise(ramp(1, 1, 1, 4))],
    ),
    "gpu-pad-integers": Example(
        [IMAGE], "PAD", lambda x: real(tf.pad(whole(x), CORNER)), lambda x: tf.pad(real(whole(x)), CORNER)
    ),
    "gpu-cast-to-unsigned": Example(
        [IMAGE], "CAST", lambda x: tf.cast(whole(x), tf.uint8), lambda x: tf.cast(whole(x) % 256, tf.uint8)
    ),
    "gpu-split-dynamic-batch": Example(
        [Input([3], resized=[4])], "SPLIT_V", lambda x: tf.split(x, [-1, 1])[1], symptom="run"
    ),
    "gpu-computed-weights-lose-bias": Example(
        [Input([1, 4]), Input([3, 4])],
        "FULLY_CONNECTED|BATCH_MATMUL",
        lambda x, y: tf.matmul(x, y, transpose_b=True) + ramp(3),
        lambda x, y: tf.matmul(x[None], y[None], transpose_b=True) + ramp(3),
    ),
    "gpu-arg-max": Example(
        [Input([1, 3], range=(-4, -1))],
        "ARG_MAX",
        lambda x: tf.argmax(x, 1, tf.int32),
        lambda x: tf.argmax(tf.concat([x, [[-1e9]]], 1), 1, tf.int32),
    ),
}


def register(name: str, examples: dict[str, Example], **more: list[str]) -> list[KnownFailure]:
    """Registers the examples as the set `name`, and returns the known failure of each."""

    @op_test(
        name,
        grid(
            fault=list(examples),
            form=["as_written", "workaround"],
            where=lambda p: getattr(examples[p.fault], p.form) is not None,
            **more,
        ),
        inputs=lambda p: examples[p.fault].inputs,
        kernels=lambda p: examples[p.fault].kernels,
        elementwise=lambda p: p.fault.endswith("loses-digits"),
        # The old quantizer does not support these ops.
        converter={"experimental_new_quantizer": True} if more else None,
    )
    def example(p: Any, *tensors: Any) -> Any:
        return getattr(examples[p.fault], p.form)(*tensors)

    failures = []
    for bug, case in examples.items():
        pattern = f"{name} fault={bug} form=as_written"
        if examples is ON_THE_GPU:
            failures.append(on_device(bug, case.symptom)(pattern))
        else:
            failures.append(known(bug, pattern, case.symptom, **case.where))
    return failures


KNOWN_FAILURES = [
    *register("faults_of_the_converter", OF_THE_CONVERTER),
    *register("faults_of_kernels", OF_KERNELS),
    *register("faults_in_int8", IN_INT8, quantize=["int8"]),
    *register("faults_on_the_gpu", ON_THE_GPU),
    also_on_micro("reverse-no-axes", "faults_of_kernels fault=reverse-no-axes form=as_written", "crash|mismatch"),
    also_on_micro("int8-division-by-small-number", "faults_in_int8 fault=int8-division-by-small-number"),
    also_on_micro("int8-comparison-scale", "faults_in_int8 fault=int8-comparison-scale", "crash|mismatch"),
    also_on_micro("int8-division-overflows", "faults_in_int8 fault=int8-division-overflows"),
]
