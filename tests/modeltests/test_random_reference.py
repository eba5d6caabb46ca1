"""A reference that differs from itself fails the test and is named as the cause. One that repeats does not."""

import numpy as np
import pytest
from editing import weights

FUNCTIONS = """
import numpy as np

np.random.seed(0)
WEIGHTS = np.load(__file__.replace(".py", ".npy"))
BUFFER = np.zeros((1, 10), "float32")

def dropout(inputs):
    return inputs["x"] * (np.random.rand(1, 32) > 0.5) * 2 @ WEIGHTS

def slight_noise(inputs):
    return inputs["x"] @ WEIGHTS * np.random.normal(1, 0.003, 10)

def few_samples(inputs):
    return dropout(inputs) if inputs["x"][0, 0] > 0.7 else inputs["x"] @ WEIGHTS

def same_buffer(inputs):
    BUFFER[:] = dropout(inputs)
    return BUFFER

def any_order(inputs):
    order = np.random.permutation(32)
    return sum(inputs["x"][:, [row]] * WEIGHTS[row] for row in order)
"""


def assert_blames_the_reference(outcome, *words):
    (finding,) = outcome.report["findings"]
    assert all(word in finding["message"] for word in ("The reference is not deterministic", *words)), outcome.out
    assert "numerical sensitivity" not in outcome.out and not any(run["diagnosis"] for run in outcome.report["runs"])


@pytest.fixture
def dense(lab):
    def convert(gain, *flags):
        return lab.convert(lab.save(lambda x: {"y": x @ (weights(32, 10) * gain)}, x=[1, 32]), *flags)

    return convert


@pytest.mark.parametrize("seed", [None, 7])
def test_dropout_in_the_source_is_named(lab, tf, dense, seed):
    tf.random.set_seed(seed)
    source = lab.save(lambda x: {"y": tf.nn.dropout(x, 0.5, name="drop") @ weights(32, 10)}, x=[1, 32])
    tf.random.set_seed(None)
    for model in (dense(1.5), dense(1, "--quantization=float16")):
        outcome = lab.fails("mismatch", source, model=model, diagnose=True)
        assert_blames_the_reference(outcome, "RandomUniform (layer drop/", "training mode")


def test_dropout_that_keras_seeds_from_a_variable_is_named(lab, tf):
    import keras

    x = keras.Input([32], batch_size=1, name="x")
    dense = keras.layers.Dense(10)
    keras.Model(x, dense(x)).save(twin := lab.folder / "twin.keras")
    dropped = keras.Model(x, dense(keras.layers.Dropout(0.5, name="drop")(x)))
    module = tf.Module()
    module.kept = [variable.value for variable in dropped.variables]
    source = lab.save(lambda x: {"output_0": dropped(x, training=True)}, module, x=[1, 32])
    assert_blames_the_reference(lab.fails("mismatch", source, model=lab.convert(twin), diagnose=True), "/drop")


def test_a_cached_reference_remembers_it_and_other_outputs_can_be_tested(lab, tf, cli):
    def save(rate, gain):
        return lab.save(lambda x: {"y": tf.nn.dropout(x, rate), "clean": x @ weights(32, 10) * gain}, x=[1, 32])

    tf.random.set_seed(None)
    source, model, cache = save(0.5, 1), lab.convert(save(0, 1)), lab.folder / "reference"
    flags = [f"--tensorflow_model={source}", f"--tflite_model={model}", "--num_runs_per_pass=20"]
    assert cli("reference", *flags, f"--output_file={cache}").status == 0 and cache.stat().st_size
    cached = [lab.fails("mismatch", source, f"--reference_cache={cache}", model=model) for _ in range(2)]
    assert_blames_the_reference(cached[0], 'ignore_outputs = ["y"]')
    assert cached[0].report["findings"] == cached[1].report["findings"]
    lab.passes(source, f"--reference_cache={cache}", "--ignore_outputs=y", model=model)
    assert "clean differs" in lab.fails("mismatch", source, "--ignore_outputs=y", model=lab.convert(save(0, 1.5))).out


def test_a_random_tflite_reference_is_named(lab, tf, dense):
    tf.random.set_seed(None)
    random = lab.convert(lab.save(lambda x: {"y": tf.nn.dropout(x, 0.5) @ weights(32, 10)}, x=[1, 32]))
    outcome = lab.fails("mismatch", None, f"--reference_tflite_model={random}", model=dense(1.5), diagnose=True)
    assert_blames_the_reference(outcome, "RANDOM_UNIFORM")


def test_a_random_file_does_not_tolerate_itself_against_recorded_outputs(lab, tf):
    tf.random.set_seed(None)
    random = lab.save(lambda x: {"y": tf.cond(x[0, 0] > -9, lambda: tf.nn.dropout(x, 0.5), lambda: x)}, x=[1, 32])
    np.save(samples := lab.folder / "x.npy", weights(5, 1, 32))
    lab.fails("mismatch", None, f"--input_data={samples}", f"--expected_outputs={samples}", model=lab.convert(random))


@pytest.fixture
def function(lab):
    (lab.folder / "original.py").write_text(FUNCTIONS)
    np.save(lab.folder / "original.npy", weights(32, 10))
    flags = [f"--py_srcs={lab.folder / 'original.py'}", "--input_ranges=x=-1:1"]
    return lambda name: [*flags, f"--reference_function=original:{name}"]


@pytest.mark.parametrize("name", ["dropout", "slight_noise", "few_samples", "same_buffer"])
def test_a_random_function_fails_even_a_quantized_file(lab, dense, function, name):
    outcome = lab.fails("mismatch", None, *function(name), model=dense(1, "--quantization=float16"), diagnose=True)
    assert_blames_the_reference(outcome, f"original:{name}", "model.eval()")


def test_round_off_that_changes_from_run_to_run_passes(lab, dense, function):
    lab.passes(None, *function("any_order"), model=dense(1))
    assert "is not deterministic" not in lab.fails("mismatch", None, *function("any_order"), model=dense(1.01)).out
