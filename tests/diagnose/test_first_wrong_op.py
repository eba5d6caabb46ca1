import numpy as np
import pytest

from benchmarks.planted_faults import planting
from tflite_testing._tflite.flatbuffer import Flatbuffer

RANDOM = np.random.default_rng(1)
KERNELS = RANDOM.normal(0, 0.5, (3, 8, 8)).astype(np.float32)
BIASES = RANDOM.normal(0, 0.5, (3, 8)).astype(np.float32)
KNOWN_BUGS = [planting.SCALED_WEIGHT, planting.DROPPED_BIAS, planting.WRONG_ACTIVATION]


def perceptron(tf, x, kernels=KERNELS):
    for index, (kernel, bias) in enumerate(zip(kernels, BIASES, strict=True)):
        with tf.name_scope(f"layer{index}"):
            x = tf.nn.relu(tf.nn.bias_add(tf.matmul(x, kernel), bias))
    return x


@pytest.fixture(scope="module")
def sources(bench, tf):
    variables = [tf.Variable(kernel) for kernel in KERNELS]
    layers = [tf.keras.layers.Dense(8, "relu", name=f"layer{index}") for index in range(3)]
    keras_model = tf.keras.Sequential([tf.keras.Input((8,), batch_size=4, name="x"), *layers])
    keras_model.set_weights([weight for pair in zip(KERNELS, BIASES, strict=True) for weight in pair])
    keras_model.save(keras_file := bench.path(".keras"))

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, (4, 8))
        y = perceptron(tf, x, [tf.compat.v1.Variable(kernel, use_resource=False) for kernel in KERNELS])
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.saved_model.simple_save(session, str(version_1 := bench.path("")), {"x": x}, {"y": y})

    paths = {
        "graph_def": bench.graph(lambda x: perceptron(tf, x), (4, 8)),
        "saved_model": bench.saved_model(lambda x: {"y": perceptron(tf, x, variables)}, (4, 8), kernels=variables),
        "version_1": version_1,
        "keras": keras_file,
    }
    return {name: (path, bench.convert(path)) for name, path in paths.items()}


@pytest.mark.parametrize("source", ["graph_def", "saved_model", "version_1", "keras"])
def test_the_op_and_its_layer_are_named_for_each_kind_of_source(bench, sources, source):
    path, sound = sources[source]
    found = bench.diagnose(path, bench.write(planting.plant(sound, planting.SCALED_WEIGHT, 1)))
    assert (found.cause, found.op.index, found.op.kernel) == ("conversion", 1, "FULLY_CONNECTED")
    assert "layer1" in found.op.layer and "PartitionedCall" not in found.op.layer
    assert found.op.error_in < 1e-5 < 1e-3 < found.op.error_out < 0.1
    assert [layer.error > 1e-3 for layer in found.error_by_layer] == [False, True, True]


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("kind", KNOWN_BUGS, ids=lambda kind: kind.name)
def test_an_op_is_named_even_when_it_equals_an_earlier_step(bench, sources, kind, index):
    path, sound = sources["graph_def"]
    assert bench.diagnose(path, bench.write(planting.plant(sound, kind, index))).op.index == index


def test_of_two_bugs_the_first_is_named(bench, sources):
    path, sound = sources["graph_def"]
    twice = planting.plant(planting.plant(sound, planting.SCALED_WEIGHT, 0), planting.SCALED_WEIGHT, 1)
    found = bench.diagnose(path, bench.write(twice))
    assert found.op.index == 0
    assert found.find("op_explains_a_part")


def test_steps_that_the_converter_synthetic_are_not_named(bench, tf):
    source = bench.graph(lambda x: perceptron(tf, tf.nn.softplus(x)), (4, 8))
    sound = bench.convert(source)
    assert [op.code.name for op in Flatbuffer.read(sound).ops(0)][:4] == ["EXP", "ADD", "LOG", "FULLY_CONNECTED"]
    assert bench.diagnose(source, bench.write(planting.plant(sound, planting.SCALED_WEIGHT, 3))).op.index == 3


def test_a_bug_among_synthetic_steps_names_them_all(bench, tf):
    source = bench.graph(lambda x: tf.nn.softplus(x) * 2, (4,))
    found = bench.diagnose(source, bench.convert(source), {"x": np.float32([0, 1, 200, 1000])})
    assert (found.cause, found.op, found.suspects) == ("conversion", None, (0, 1, 2))
    assert found.find("op_list")["ops"] == ((0, "EXP"), (1, "ADD"), (2, "LOG"))
    assert found.find("source_layer")["layer"] == "Softplus"


def test_a_harmless_difference_before_the_bug_is_not_named(bench, tf):
    def model(shift, gain):
        return lambda x: tf.nn.softmax(tf.tanh(x) + shift) * tf.constant([gain, 1, 2, 3], name="gain")

    found = bench.diagnose(bench.graph(model(1.0, 1.0), (2, 4)), bench.convert(bench.graph(model(1.02, 1.5), (2, 4))))
    assert found.op.kernel == "MUL"


def test_a_bug_in_small_values_is_not_hidden_by_large_ones(bench, tf):
    def model(gain):
        return lambda x: tf.reshape(tf.concat([x * 640, tf.sigmoid(x[:, :1]) * gain], 1), [-1])

    found = bench.diagnose(bench.graph(model(0.5), (20, 4)), bench.convert(bench.graph(model(0.505), (20, 4))))
    assert (found.op.kernel, found.op.layer) == ("MUL", "mul_1")


def test_a_wrong_shape_is_named(bench, tf):
    def model(padding):
        return lambda x: tf.reduce_sum(tf.nn.conv2d(x, KERNELS[None], 1, padding), [1, 2])

    shape = (1, 6, 6, 8)
    found = bench.diagnose(bench.graph(model("SAME"), shape), bench.convert(bench.graph(model("VALID"), shape)))
    assert found.op.kernel == "CONV_2D"
    assert found.find("op_has_wrong_shape").figures == {"shape": (1, 6, 4, 8), "right": (1, 6, 6, 8)}


def test_a_bug_in_a_loop_names_the_op_in_its_body(bench, tf):
    def model(gain):
        def body(i, x):
            return i + 1, tf.tanh(x) * gain

        return lambda x: {"y": tf.sin(tf.while_loop(lambda i, _: i < 3, body, (0, tf.cos(x)))[1])}

    source, wrong = (bench.saved_model(model(gain), (8,)) for gain in (2.0, 2.1))
    found = bench.diagnose(source, bench.convert(wrong))
    assert found.op.kernel == "MUL"
    assert found.find("inside_subgraph")["iteration"] == 1


def test_a_wrong_table_is_named(bench, tf):
    def saved(values):
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], np.int64(values)), -1)
        return bench.saved_model(lambda x: {"y": table.lookup(x) * 2}, (2,), "string", table=table)

    found = bench.diagnose(saved([1, 2]), bench.convert(saved([2, 1])), {"x": np.array([b"a", b"b"], object)})
    assert found.op.kernel == "HASHTABLE_FIND"


def test_round_off_that_an_op_amplifies_is_named_on_nothing(bench, tf):
    def model(offset):
        return lambda x: tf.sin((tf.tanh(x) + offset) * 1e5)

    source, nudged = (bench.graph(model(offset), (64,)) for offset in (3.0, 3.0000005))
    found = bench.diagnose(source, bench.convert(nudged))
    assert (found.cause, found.op) == ("unknown", None)
    assert found.find("only_round_off")


def test_an_activation_too_many_is_named_on_its_op_though_another_branch_has_one(bench, tf):
    def model(x):
        x = tf.matmul(x, KERNELS[0], name="trunk")
        return tf.sin(tf.nn.relu(x)) + tf.cos(x)

    source = bench.graph(model, (4, 8))
    found = bench.diagnose(source, bench.write(planting.plant(bench.convert(source), planting.WRONG_ACTIVATION, 0)))
    assert (found.op.index, found.op.layer) == (0, "trunk")


def test_a_step_that_was_never_converted_is_named_on_the_op_that_should_hold_it(bench, tf):
    def model(activation):
        return lambda x: tf.matmul(activation(tf.matmul(x, KERNELS[0])), KERNELS[1])

    found = bench.diagnose(
        bench.graph(model(tf.nn.relu), (4, 8)), bench.convert(bench.graph(model(tf.identity), (4, 8)))
    )
    assert (found.op.index, found.op.layer) == (0, "Relu")
    assert found.find("step_is_missing")


def test_one_wrong_value_among_a_million_is_found(bench, tf):
    def model(corner):
        gains = np.pad(np.float32([[corner]]), (0, 1023), constant_values=2)
        return lambda x: tf.sin(tf.multiply(x + 2, gains, name="gain"))

    source, wrong = (bench.graph(model(corner), (1024, 1024)) for corner in (2, 2.01))
    assert bench.diagnose(source, bench.convert(wrong)).op.layer == "gain"
