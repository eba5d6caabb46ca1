"""Sets that go wrong, each in its own way. `Builtin` puts another op in the model than the function computes."""

import tensorflow as tf

from tflite_testing.op_test import FOLDED, Builtin, Input, KnownFailure, grid, op_test

LOWEST = -(2**31)

op_test("other_kernel", inputs=[Input([3])], kernels="ABS")(lambda p, x: -x)
op_test("unfused", inputs=[Input([3])], kernels="NEG", absent="RELU")(lambda p, x: tf.nn.relu(-x))
op_test("unfolded", inputs=[Input([3])], kernels=FOLDED)(lambda p, x: -x)
op_test("small_weights", grid(quantize=["dynamic"]), inputs=[Input([2, 3])], kernels="FULLY_CONNECTED")(
    lambda p, x: x @ p.rng.rand(3, 4).astype("float32")
)
op_test("rejected", grid(size=[2, 3]), inputs=lambda p: [Input([p.size])], kernels="ADD")(lambda p, x: x + [1.0, 2.0])  # noqa: RUF005


def sine_or(name, **options):
    """A set whose model is SIN in the case op=SIN, and wrong in the case op=COS."""
    op_test(
        name, grid(op=["SIN", "COS"]), inputs=[Input([5])], kernels=lambda p: p.op, builtin=lambda p: Builtin(p.op)
    )(lambda p, x: tf.sin(x))


for name in ("known", "stale", "other_symptom", "one_delegate", "one_mode", "other_release", "unmatched"):
    sine_or(name)

for name in ("unconvertible", "known_unconvertible"):
    op_test(name, grid(op=["erf", "abs"]), inputs=[Input([3])], kernels="ABS")(lambda p, x: getattr(tf.math, p.op)(x))


@op_test(
    "crashing",
    grid(top=[7, LOWEST, 9]),
    inputs=lambda p: [Input(values=[p.top]), Input(values=[-1])],
    kernels="FLOOR_MOD",
    builtin=Builtin("FLOOR_MOD"),
)
def crashing(p, x, y):
    """The lowest int32 modulo -1 traps on x86."""
    return tf.zeros_like(x)


KNOWN_FAILURES = [
    KnownFailure("known op=COS", "mismatch", "cosine is not sine"),
    KnownFailure("stale op=*", "mismatch", "too wide"),
    KnownFailure("other_symptom op=COS", "crash|run", "it does neither"),
    KnownFailure("one_delegate op=COS", "mismatch", "under XNNPACK", delegate="xnnpack"),
    KnownFailure("one_mode op=COS", "mismatch", "with Flex", mode="with-flex"),
    KnownFailure("other_release op=COS", "mismatch", "long ago", runtime="ai-edge-litert 0.*"),
    KnownFailure("unmatched op=TAN", "mismatch", "no such case"),
    KnownFailure("known_unconvertible op=erf", "convert", "no builtin Erf"),
]
