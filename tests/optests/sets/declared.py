"""One small set for each feature of the declarative form."""

import tensorflow as tf

from tflite_testing.op_test import FOLDED, Builtin, Input, Tolerance, grid, op_test

DTYPES = [tf.float16, tf.bfloat16, tf.float64, tf.complex64, tf.string, tf.int64, tf.uint8, tf.bool]


@op_test(
    "dense",
    grid(quantize=[None, "int8", "int16x8", "dynamic", "float16"]),
    inputs=[Input([3, 40]), Input([40, 30], constant=True)],
    kernels="FULLY_CONNECTED",
    absent="RELU",
)
def dense(p, x, weights):
    return tf.nn.relu(x @ weights)


@op_test("ties", grid(quantize=["int8"]), inputs=[Input([40, 10]), Input([10])], kernels="LESS")
def ties(p, x, y):
    return x < y


@op_test(
    "resized",
    grid(saved_model=[False, True]),
    inputs=[Input([3, 5], resized=[0, 5]), None],
    kernels="EXP",
    elementwise=True,
    saved_model=lambda p: p.saved_model,
)
def resized(p, x, left_out):
    assert left_out is None
    return tf.exp(x)


@op_test("parts", grid(quantize=["int8"]), inputs=[Input([12])], kernels="SPLIT")
def parts(p, x):
    return tf.split(x, 6)


@op_test("ranks", grid(rank=[4, 5]), inputs=lambda p: [Input([2] * p.rank)], kernels="NEG")
def ranks(p, x):
    return -x


@op_test("unchanged", grid(dtype=DTYPES), inputs=lambda p: [Input([3], p.dtype)], kernels=FOLDED)
def unchanged(p, x):
    return x


@op_test("loop", inputs=[Input([3])], kernels=["WHILE", "IF"])
def loop(p, x):
    def body(i, x):
        return i + 1, tf.cond(x[0] > 0, lambda: x * -2, lambda: x + 1)

    return tf.while_loop(lambda i, _: i < 4, body, [0, x])


@op_test("counter", inputs=[Input([3])], kernels=["ASSIGN_VARIABLE", "CALL_ONCE"], calls=3)
def counter(p, x):
    return tf.Variable(p.rng.rand(3), dtype=tf.float32).assign_add(x) + 1


@op_test("table", inputs=[Input(values=["b", "zz", "a"])], kernels="HASHTABLE_FIND")
def table(p, words):
    contents = tf.lookup.KeyValueTensorInitializer(["a", "b"], tf.constant([1, 2], tf.int64))
    return tf.lookup.StaticHashTable(contents, -1).lookup(words)


@op_test("noise", inputs=[Input(values=[50, 50])], kernels="RANDOM_UNIFORM", random=True)
def noise(p, shape):
    return tf.random.uniform(shape)


@op_test(
    "hosted",
    grid(op=["Roll", "FlexErf"]),
    inputs=[Input([4]), Input([], tf.int32, range=(1, 3))],
    kernels=lambda p: p.op,
    custom_ops=lambda p: ["Roll"] if p.op == "Roll" else [],
    flex_only=lambda p: p.op == "FlexErf",
)
def hosted(p, x, shift):
    return tf.roll(x, shift, 0) if p.op == "Roll" else tf.math.erf(x)


@op_test(
    "one_op",
    inputs=[
        Input([2, 4]),
        *(Input(shape, constant=True) for shape in ([3, 4], [3, 3], [3])),
        Input([2, 3], state=True),
    ],
    kernels="RNN",
    calls=3,
    builtin=Builtin("RNN", "RNNOptions", fusedActivationFunction=4),
)
def one_op(p, x, weights, recurrent_weights, bias, state):
    return state.assign(tf.tanh(x @ tf.transpose(weights) + state @ tf.transpose(recurrent_weights) + bias))


@op_test(
    "approximate",
    inputs=[Input([9], range=(-0.1, 0.1))],
    kernels="SIN",
    builtin=Builtin("SIN"),
    tolerance=Tolerance("sin(x) is only near x", rtol=2e-3),
)
def approximate(p, x):
    return x


@op_test("gated", inputs=[Input([3])], kernels="NEG|ABS")
def gated(p, x):
    from tensorflow.python.compat import compat

    horizon = compat._FORWARD_COMPATIBILITY_HORIZON
    return tf.abs(x) if tf.compat.forward_compatible(horizon.year, horizon.month, horizon.day) else -x
