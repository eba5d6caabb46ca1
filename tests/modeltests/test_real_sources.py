"""`diff` on the kinds of model that people have, converted by us or by themselves."""

import numpy as np
import pytest

RUNS = "--num_runs_per_pass=6"


@pytest.fixture(scope="module")
def keras(tf):
    import keras

    keras.utils.set_random_seed(0)
    return keras


@pytest.fixture
def diff(cli, tmp_path):
    """Tests `source`: as we convert it, or against the bytes of a `flatbuffer`."""

    def run(source, *flags, flatbuffer=None):
        if flatbuffer is not None:
            (tmp_path / "given.tflite").write_bytes(flatbuffer)
            flags = (*flags, f"--tflite_model={tmp_path / 'given.tflite'}")
        return cli("diff", f"--tensorflow_model={source}", RUNS, "--nodiagnose", *flags)

    return run


@pytest.fixture
def saved(tf, tmp_path):
    """Saves `module` with a signature for each function of one float input, and gives the folder."""

    def save(name, module, shape, **functions):
        spec = [tf.TensorSpec(shape, name="x")]
        signatures = {key: tf.function(f, input_signature=spec, autograph=False) for key, f in functions.items()}
        tf.saved_model.save(module, str(tmp_path / name), signatures)
        return tmp_path / name

    return save


def from_saved_model(tf, folder):
    return tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert()


def from_keras_model(tf, model):
    return tf.lite.TFLiteConverter.from_keras_model(model).convert()


def assert_passes(outcome):
    assert outcome.status == 0, outcome.text


def assert_differs(outcome, name):
    assert outcome.status == 1, outcome.text
    assert "mismatch" in outcome.out
    assert name in outcome.out


def test_a_keras_lstm_with_batch_1(keras, diff, tmp_path):
    layers = [keras.Input([5, 3], batch_size=1), keras.layers.LSTM(4), keras.layers.Dense(2)]
    keras.Sequential(layers).save(tmp_path / "lstm.keras")
    assert_passes(diff(tmp_path / "lstm.keras"))


def test_twelve_outputs_of_one_shape(tf, keras, diff, tmp_path):
    x = keras.Input([4], name="x")
    heads = [keras.layers.Dense(3, name=f"head_{index}")(x) for index in range(12)]
    model = keras.Model(x, heads)
    model.save(tmp_path / "heads.keras")
    assert_passes(diff(tmp_path / "heads.keras"))
    own = from_keras_model(tf, model)
    assert_passes(diff(tmp_path / "heads.keras", flatbuffer=own))
    assert_passes(diff(tmp_path / "heads.keras", "--output_layer=head_10", flatbuffer=own))
    heads[2], heads[10] = heads[10], heads[2]
    assert_differs(diff(tmp_path / "heads.keras", flatbuffer=from_keras_model(tf, keras.Model(x, heads))), "output_10")


def test_two_signatures_and_no_serving_default(tf, diff, saved):
    source = saved("source", tf.Module(), [None, 3], first=tf.sin, second=tf.tanh)
    outcome = diff(source)
    assert_passes(outcome)
    assert_passes(diff(source, flatbuffer=from_saved_model(tf, source)))
    wrong = saved("wrong", tf.Module(), [None, 3], first=tf.sin, second=tf.sin)
    assert_differs(diff(source, flatbuffer=from_saved_model(tf, wrong)), "second")


def test_a_stateful_model(tf, diff, saved):
    def smoother(name, decay):
        module = tf.Module()
        module.level = tf.Variable(tf.zeros([3]))
        return saved(name, module, [3], step=lambda x: {"level": module.level.assign(decay * module.level + x)})

    source = smoother("source", 0.9)
    assert_passes(diff(source))
    # From a fresh state the two agree, so only a second call on one interpreter tells them apart.
    assert_differs(diff(source, flatbuffer=from_saved_model(tf, smoother("wrong", 0.8))), "level")


def test_outputs_of_scale_1e_6_beside_outputs_of_scale_640(tf, diff, saved):
    weights = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32)

    def detector(name, small):
        def serve(x):
            return {"tiny": small * tf.tanh(x @ weights), "boxes": 640 * tf.sigmoid(x @ weights.T)}

        return saved(name, tf.Module(), [1, 16], serving_default=serve)

    source = detector("source", 1e-6)
    assert_passes(diff(source))
    assert_differs(diff(source, flatbuffer=from_saved_model(tf, detector("wrong", 1.01e-6))), "tiny")


def test_an_untrained_mobilenet_is_vacuous(keras, diff, tmp_path):
    keras.applications.MobileNetV2((32, 32, 3), alpha=0.35, weights=None).save(tmp_path / "mobilenet.keras")
    outcome = diff(tmp_path / "mobilenet.keras", "--delegate=none")
    assert outcome.status == 1
    assert "vacuous" in outcome.out


def test_unnamed_keras_inputs_bind_however_the_user_converted(tf, keras, diff, tmp_path):
    """In memory they are keras_tensor_N, and in the file input_layer_M. Neither counts in the model's order."""
    made_first, made_second = keras.Input([3]), keras.Input([3])
    model = keras.Model([made_second, made_first], keras.layers.Dense(2)(made_first - 3 * made_second))
    model.save(tmp_path / "pair.keras")
    model.export(tmp_path / "export", verbose=False)
    exported = from_saved_model(tf, tmp_path / "export")
    assert_passes(diff(tmp_path / "pair.keras", flatbuffer=from_keras_model(tf, model)))
    assert_passes(diff(tmp_path / "pair.keras", flatbuffer=exported))
    assert_passes(diff(tmp_path / "export", flatbuffer=exported))


def test_a_sequential_h5_file_and_its_users_flatbuffer(tf, keras, diff, tmp_path):
    model = keras.Sequential([keras.Input([3], batch_size=2), keras.layers.Dense(4), keras.layers.Softmax()])
    model.save(tmp_path / "model.h5")
    model.export(tmp_path / "export", verbose=False)  # An export's batch is dynamic, whatever the model's.
    assert_passes(diff(tmp_path / "model.h5", flatbuffer=from_saved_model(tf, tmp_path / "export")))
    assert_passes(diff(tmp_path / "export", flatbuffer=from_keras_model(tf, model)))


def test_a_signature_that_tensorflows_converter_dropped_is_missed(tf, keras, diff, tmp_path):
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", lambda x: model(x), [tf.TensorSpec([1, 3], name="x")])
    archive.add_endpoint("score", lambda x: tf.sigmoid(model(x)), [tf.TensorSpec([1, 3], name="x")])
    archive.write_out(str(tmp_path / "export"), verbose=False)
    assert_passes(diff(tmp_path / "export"))
    outcome = diff(tmp_path / "export", flatbuffer=from_saved_model(tf, tmp_path / "export"))
    assert outcome.status != 0
    assert "score" in outcome.text


def test_a_flatbuffer_from_tensorflow_1s_converter(tf, diff, saved):
    """It has no signature, only the names of the graph's tensors."""
    source = saved("source", tf.Module(), [2], serving_default=lambda x: {"b": tf.sin(x), "a": tf.cos(x)})
    assert_passes(diff(source, flatbuffer=tf.compat.v1.lite.TFLiteConverter.from_saved_model(str(source)).convert()))


def test_a_concrete_functions_flatbuffer(tf, diff, saved):
    def serve(x):
        return {"b": tf.sin(x), "a": tf.cos(x)}

    function = tf.function(serve, autograph=False).get_concrete_function(tf.TensorSpec([2], name="x"))
    flatbuffer = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module()).convert()
    assert_passes(diff(saved("source", tf.Module(), [2], predict=serve), flatbuffer=flatbuffer))
