"""What a failing test says and offers is true, and each command that it prints works."""

import re
import shlex

import numpy as np
import pytest
from editing import edited, scale_weights, weights

INT8 = "--quantization=int8"


@pytest.fixture
def dense(lab, tf):
    return lab.save(lambda x: {"y": tf.tanh(x @ weights(16, 16)) @ weights(16, 4, seed=1)}, x=[1, 16])


@pytest.fixture
def classifier(tf, tmp_path):
    """Trained on colours from 0 to 1 until it is sure of them, so that -1 to 1 saturates its softmax."""
    import keras

    keras.utils.set_random_seed(0)
    labels = np.arange(300) % 3
    colours = np.float32([[0.8, 0.6, 0.3], [0.7, 0.7, 0.7], [0.5, 0.5, 0.55]])
    images = colours[labels][:, None, None] + np.random.default_rng(0).normal(0, 0.08, (300, 8, 8, 3))
    layers = [
        keras.layers.Conv2D(8, 3, activation="relu"),
        keras.layers.BatchNormalization(momentum=0.7),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(3, activation="softmax", name="probs"),
    ]
    model = keras.Sequential([keras.Input((8, 8, 3)), *layers])
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    model.fit(images, labels, epochs=6, verbose=0)
    model.save(tmp_path / "classifier.keras")
    return tmp_path / "classifier.keras"


def test_a_trained_classifier_passes_without_data_under_its_layers_name(lab, classifier):
    assert "ok   output_0 (probs) float32[?,3]" in lab.passes(classifier).out
    out = lab.passes(classifier, INT8, "--inference_output_type=int8").out
    assert "output_0 (probs) int8[?,3]" in out and "float32[?,3]" not in out


def test_a_saturated_softmax_gets_a_narrower_range(lab, tf):
    source = lab.save(lambda x: {"y": tf.nn.softmax((x - 0.5) @ np.abs(weights(64, 3)) * [40, 20, 10])}, x=[1, 64])
    assert lab.passes(source).report["ranges"]["x"].startswith("0 to 1 (from -1 to 1")


def test_no_tolerance_is_offered_for_a_wrong_model(lab, dense):
    wrong, _ = edited(lab.convert(dense), "FULLY_CONNECTED", 0, scale_weights(1.5))
    out = lab.fails("mismatch", dense, model=wrong, diagnose=True).out
    assert "atol" not in out and "the file may be stale" in out and "converting the source model again passes" in out
    assert (
        out.index("FAIL (mismatch)") < out.index("The first wrong op") < out.index("Replay:") < out.index("Shrink it")
    )


def test_the_tolerance_that_is_offered_for_round_off_passes(lab, tf):
    source = lab.save(lambda x: {"y": tf.reduce_sum((x + 100) @ weights(64, 8), 1)}, x=[4, 64])
    outcome = lab.fails("mismatch", source, "--atol=1e-9", diagnose=True)
    assert outcome.report["shrink"] is None
    lab.passes(source, re.findall(r"--atol=y=[\d.e-]*\d", outcome.out)[-1])  # A later device's is larger.


def test_quantization_loss_is_not_offered_or_written_as_a_bug_report(lab, tf, cli, tmp_path):
    source = lab.save(lambda x: {"y": tf.math.log(tf.exp(9 * tf.reduce_sum(x, 1)) + 1e-9) * tf.cos(x[:, 0])}, x=[1, 4])
    for diagnose in (False, True):
        assert lab.fails("mismatch", source, INT8, diagnose=diagnose).report["shrink"] is None
    outcome = cli("shrink", f"--model={source}", INT8, "--num_runs=10", f"--output_dir={tmp_path / 'small'}")
    for text in (outcome.out, (tmp_path / "small/README.md").read_text()):
        assert "ordinary quantization loss" in text and "github.com" not in text


def test_shrink_is_offered_only_where_it_works(lab, cli, dense, tmp_path, monkeypatch):
    model = lab.convert(dense)
    (tmp_path / "own.py").write_text("def ones(inputs):\n    return inputs['x'][:, :4] + 1\n")
    own_reference = [f"--py_srcs={tmp_path / 'own.py'}", "--reference_function=own:ones"]
    assert lab.fails("mismatch", None, *own_reference, model=model, diagnose=True).report["shrink"] is None
    wrong, _ = edited(model, "FULLY_CONNECTED", 0, scale_weights(1.5))
    words = shlex.split(lab.fails("mismatch", dense, model=wrong, diagnose=True).report["shrink"])
    monkeypatch.chdir(tmp_path)
    assert cli(*words[words.index("shrink") :]).status == 0


def test_calibration_data_of_another_scale_is_named(lab, dense, tmp_path):
    samples = np.random.default_rng(0).uniform(-1, 1, (40, 1, 16)).astype("float32")
    np.save(tmp_path / "test.npy", samples)
    np.save(tmp_path / "wide.npy", 100 * samples)
    flags = [INT8, "--delegate=none", f"--input_data={tmp_path / 'test.npy'}"]
    words = "but the test data spans only"
    assert words in lab.fails("mismatch", dense, *flags, f"--calibration_data={tmp_path / 'wide.npy'}").out
    assert words not in lab.fails("mismatch", dense, *flags, "--min_sqnr_db=70").out


def test_the_page_names_one_noisiest_op_and_lists_the_worst_sample_first(lab, tf):
    source = lab.save(lambda x: {"y": tf.concat([300 * x, tf.tanh(x @ weights(8, 8)) / 9], 1)}, x=[1, 8])
    outcome = lab.fails("mismatch", source, INT8, "--delegate=none", diagnose=True)
    (run,) = outcome.report["runs"]
    noisiest, (output,) = run["diagnosis"]["noisiest_layers"][0], run["outputs"]
    marked = re.findall(r"noisiest op at the outputs: (Op#\d+ \w+)", (outcome.reports / "report.html").read_text())
    assert set(marked) == {f"Op#{noisiest['index']} {noisiest['kernel']}"}
    assert output["worst_sample"].startswith(f"random sample {output['worst_samples'][0]['index']}")
