"""Sets that devices run, refuse and get wrong. `Builtin` puts another op in the model than the function computes."""

import tensorflow as tf

from tflite_testing.op_test import Builtin, Input, KnownFailure, grid, op_test


@op_test("dense", grid(quantize=[None, "int8", "dynamic"]), inputs=[Input([2, 40])], kernels="FULLY_CONNECTED")
def dense(p, x):
    return x @ p.rng.randn(40, 30).astype("float32")


for name in ("diagonal", "no_diagonal"):  # A GPU takes the TANH alone.
    op_test(name, inputs=[Input([1, 6])], kernels="MATRIX_DIAG")(lambda p, x: tf.linalg.diag(tf.tanh(x)))

AS_NAMED = {"kernels": lambda p: p.op, "builtin": lambda p: Builtin(p.op)}
for name in ("wrong_on_micro", "stale_on_micro", "wrong_on_host"):
    op_test(name, grid(op=["SIN", "COS"]), inputs=[Input([5])], **AS_NAMED)(lambda p, x: tf.sin(x))

KNOWN_FAILURES = [
    KnownFailure("no_diagonal", "refused", "it has no MATRIX_DIAG", device="gpu|micro"),
    KnownFailure("wrong_on_micro op=COS", "mismatch", "cosine is not sine", device="micro"),
    KnownFailure("stale_on_micro op=*", "mismatch", "too wide", device="micro"),
    KnownFailure("wrong_on_host op=*", "mismatch", "a device need not share it"),
]
