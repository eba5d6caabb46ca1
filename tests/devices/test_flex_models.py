"""Whole models that need Flex, through `tflite-testing`."""

import keras
import numpy as np
import pytest
from flatbuffers import flexbuffers
from runtime_models import convert, edited, floats, spec, tf

QUICK = "--num_runs_per_pass=4"


def save_function(folder, function, *specs):
    tf.saved_model.save(tf.Module(), str(folder), signatures=tf.function(function).get_concrete_function(*specs))
    return folder


def recurrent(make_layer):
    def save(folder):
        keras.utils.set_random_seed(0)
        steps = keras.Input((None, 3), name="steps")
        keras.Model(steps, keras.layers.Dense(2)(make_layer()(steps))).save(folder / "model.keras")
        return folder / "model.keras"

    return save


def transformer(folder):
    """Attention within a window, which the band of a matrix of changing size gives."""
    query, key, value, output = (floats(8, 8, seed=seed) for seed in range(4))

    def attend(x):
        scores = tf.matmul(x @ query, x @ key, transpose_b=True) / np.sqrt(8)
        length = tf.shape(x)[1]
        mask = tf.linalg.LinearOperatorLowerTriangular(tf.ones((length, length))).to_dense()
        mask -= tf.roll(mask, 3, axis=0) * tf.cast(tf.range(length) >= 3, tf.float32)[:, None]
        attended = x + tf.nn.softmax(scores - 1e4 * (1 - mask)) @ (x @ value)
        return {"y": attended + tf.nn.gelu(attended @ output)}

    return save_function(folder, attend, spec([None, None, 8]))


def text_model(folder):
    def embed(x):
        cleaned = tf.strings.regex_replace(tf.strings.lower(x), "[^a-z ]", "")
        buckets = tf.strings.to_hash_bucket_fast(tf.strings.bytes_split(cleaned), 16)
        return {"cleaned": cleaned, "y": tf.reduce_sum(tf.gather(floats(16, 4), buckets), axis=1)}

    return save_function(folder, embed, spec([None], "string"))


MODELS = {
    "lstm": (recurrent(lambda: keras.layers.LSTM(4)), "FlexTensorListReserve"),
    "gru": (recurrent(lambda: keras.layers.GRU(4, return_sequences=True)), "FlexTensorListReserve"),
    "bidirectional": (recurrent(lambda: keras.layers.Bidirectional(keras.layers.LSTM(4))), "FlexTensorListReserve"),
    "transformer": (transformer, "FlexRoll"),
    "strings": (text_model, "FlexStringLower"),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_passes_with_flex_and_is_sent_there_without(cli, tmp_path, name):
    save, flex_op = MODELS[name]
    command = ["diff", f"--tensorflow_model={save(tmp_path)}", QUICK]
    with_flex = cli(*command, "--conversion_mode=with-flex")
    assert with_flex.status == 0, with_flex.text
    for words in (flex_op, "host's TensorFlow", "XNNPACK"):
        assert words in with_flex.out
    default = cli(*command)
    assert default.status == 1, default.text
    assert "with-flex" in default.text


def change_attribute(tree):
    (node,) = (op for op in tree.subgraphs[0].operators if op.customOptions is not None)
    name, stored = flexbuffers.GetRoot(bytes(node.customOptions)).AsVector
    node_def = tf.compat.v1.NodeDef.FromString(bytes(stored.AsStringBytes))
    node_def.attr["reverse"].b = True
    node.customOptions = list(flexbuffers.Dumps([name.AsString, node_def.SerializeToString().decode()]))


def change_weight(tree):
    weights = max((buffer for buffer in tree.buffers if buffer.data is not None), key=lambda buffer: len(buffer.data))
    weights.data = (weights.data.view("float32") * np.float32(1.01)).view("uint8")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    def function(x):
        return {"y": tf.math.cumprod(x @ floats(8, 8), axis=1)}

    return save_function(tmp_path_factory.mktemp("products"), function, spec([None, 8]))


@pytest.mark.parametrize(("edit", "status"), [(lambda tree: None, 0), (change_attribute, 1), (change_weight, 1)])
def test_a_change_inside_or_beside_a_flex_node_fails(cli, source, tmp_path, edit, status):
    model = tmp_path / "model.tflite"
    converted = cli("convert", f"--tensorflow_model={source}", "--conversion_mode=with-flex", f"--output_file={model}")
    assert converted.status == 0, converted.text
    model.write_bytes(edited(model.read_bytes(), edit))
    outcome = cli("diff", f"--tensorflow_model={source}", f"--tflite_model={model}", QUICK)
    assert outcome.status == status, outcome.text
    assert "FlexCumprod" in outcome.out
    assert ("mismatch" in outcome.out) == bool(status)


def test_a_custom_op_needs_host_custom_ops(cli, source):
    command = ["diff", f"--tensorflow_model={source}", "--allow_custom_ops", QUICK]
    unresolved = cli(*command)
    assert unresolved.status == 1
    assert "--host_custom_ops=Cumprod" in unresolved.out
    on_host = cli(*command, "--host_custom_ops=Cumprod")
    assert on_host.status == 0, on_host.text
    assert "not a device's kernel" in on_host.out


@pytest.mark.parametrize(
    ("sample", "status", "words"),
    [("multi_add", 0, "FlexAddV2"), ("softplus", 0, "FlexSoftplus"), ("double", 1, "no op named Double")],
)
def test_litert_samples(cli, shared_samples, sample, status, words):
    model = shared_samples / "litert_testdata" / f"{sample}_flex.bin"
    outcome = cli("diff", f"--reference_tflite_model={model}", f"--tflite_model={model}", QUICK)
    assert (outcome.status, words in outcome.out) == (status, True), outcome.text


def test_a_reference_that_cannot_run_is_the_requests_bug(cli, tmp_path):
    for name, settings in (("reference", {"flex": False, "allow_custom_ops": True}), ("model", {})):
        (tmp_path / name).write_bytes(convert(lambda x: {"y": tf.math.erf(x)}, spec([2]), **settings))
    outcome = cli("diff", f"--reference_tflite_model={tmp_path}/reference", f"--tflite_model={tmp_path}/model")
    assert outcome.status == 2
    assert "reference_tflite_model cannot be run" in outcome.err
    assert "--host_custom_ops=Erf" in outcome.err
