"""A float .tflite as the source, and the two names of the source's flag."""

import os
import subprocess
import sys

import numpy as np
import pytest
from editing import weights

import tflite_testing
from tflite_testing._tflite.flatbuffer import Flatbuffer


@pytest.fixture
def float_file(lab, testdata):
    """It comes from a GraphDef, so it has no signature."""
    return lab.convert(testdata / "small_conv.pb")


@pytest.fixture
def two_signatures(lab, tf):
    first = lab.trace(lambda x: {"y": tf.tanh(tf.matmul(x, weights(8, 4))), "z": tf.sin(x)}, x=[None, 8])
    second = lab.trace(lambda a: {"b": tf.matmul(a, weights(6, 4))}, a=[1, 6])
    return lab.convert(lab.save_module(tf.Module(), {"first": first, "second": second}))


def test_without_quantization_the_bytes_stay_and_a_note_says_so(convert, float_file):
    model = convert(float_file)
    assert model.has_bytes_of(float_file) and "Nothing was converted" in model.printed


def test_a_pass_against_its_own_bytes_says_so_in_the_verdict(lab, float_file):
    for flags in ([], [f"--tflite_model={float_file}"], [f"--reference_tflite_model={float_file}"]):
        assert "compared with itself" in lab.passes(float_file, *flags).out.splitlines()[-1]
    assert "compared with itself" not in lab.passes(float_file, "--quantization=int8").out


def test_a_wrong_input_layer_type_is_refused(lab, float_file):
    assert "in the model it is float32" in lab.refuses(float_file, "--input_layer_type=int32")
    lab.passes(float_file, "--input_layer_type=float")


def test_a_file_without_signatures_keeps_its_names(lab, float_file):
    model = lab.convert(float_file, "--conversion_mode=mlir-quant")
    ((before,), (after,)) = (Flatbuffer.read(path).signatures().values() for path in (float_file, model))
    assert (list(before.inputs), list(before.outputs)) == (list(after.inputs), list(after.outputs))
    assert "CONV_2D (int8)" in lab.passes(float_file, model=model).report["quantized_kernels"]


def test_signatures_that_are_not_tested_are_calibrated_too(lab, two_signatures):
    outcome = lab.passes(two_signatures, "--quantization=int8", "--signatures=first", "--output_layer=y")
    assert outcome.report["quantized_kernels"]["FULLY_CONNECTED (int8)"] == 2 and "whole interface" in outcome.out
    assert [output["name"] for output in outcome.report["runs"][0]["outputs"]] == ["y"]


def test_integer_ops_alone_allow_no_float_op(try_convert, two_signatures):
    outcome = try_convert(two_signatures, "--target_ops=TFLITE_BUILTINS_INT8")
    assert outcome.status == 1 and "cannot quantize SIN to int8" in outcome.out


@pytest.mark.parametrize("quantization", ["dynamic", "float16", "int8"])
def test_a_loop_is_quantized(lab, tf, quantization):
    def model(x):
        hidden = tf.matmul(x, weights(64, 32))
        return {"y": tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, tf.tanh(h) + h), (0, hidden))[1]}

    float_file = lab.convert(lab.save(model, x=[1, 64]))
    assert lab.passes(float_file, f"--quantization={quantization}").report["quantized_kernels"]


def test_an_output_that_other_ops_read_is_quantized(lab, tf):
    def model(x):
        features = tf.tanh(tf.matmul(x, weights(16, 8)))
        joined = tf.concat([features, x], 1)
        return {"features": features, "scores": tf.matmul(features, weights(8, 4)), "joined": joined}

    report = lab.passes(lab.convert(lab.save(model, x=[1, 16])), "--quantization=int8").report
    assert report["quantized_kernels"]["FULLY_CONNECTED (int8)"] == 2 and "CAST" not in report["kernels"]


def test_a_model_with_state_is_quantized(lab, tf):
    module = tf.Module()
    module.total = tf.Variable(tf.zeros([1, 32]))

    def model(x):
        return {"y": module.total.assign(0.5 * module.total + tf.matmul(x, weights(64, 32)))}

    float_file = lab.convert(lab.save(model, module, x=[1, 64]))
    assert "ASSIGN_VARIABLE" in lab.passes(float_file, "--quantization=dynamic").report["kernels"]
    assert lab.convert(float_file, "--quantization=int8").stat().st_size < float_file.stat().st_size


@pytest.mark.parametrize("quantization", ["float16", "int8"])
def test_a_quantized_file_is_no_source(lab, testdata, quantization):
    model = lab.convert(testdata / "small_conv.pb", f"--quantization={quantization}")
    assert "quantized already" in lab.refuses(None, f"--model={model}", "--quantization=dynamic")


def test_a_truncated_file_is_refused(refused, float_file):
    float_file.write_bytes(float_file.read_bytes()[:200])
    assert "truncated or corrupt" in refused(float_file, "--quantization=dynamic")


def test_stated_ranges_are_refused(refused, float_file):
    flags = "--inference_type=uint8", "--mean_values=128", "--std_dev_values=128"
    assert "only with a TensorFlow source" in refused(float_file, *flags)


def test_the_two_flags_must_agree(lab, cli, float_file, testdata):
    assert "different models" in lab.refuses(float_file, f"--model={testdata / 'small_conv.pb'}")
    lab.passes(float_file, f"--model={float_file}")
    listed = [line.split()[0] for line in cli("diff", "--help").out.splitlines() if line.startswith("  --")]
    assert (listed.count("--model"), listed.count("--tensorflow_model")) == (1, 1)


def test_the_keyword_takes_what_tensorflow_model_takes(float_file, testdata):
    import keras

    graph, in_keras = testdata / "multi_add.pb", keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    for model in (graph, graph.read_bytes(), in_keras, float_file.read_bytes()):
        assert tflite_testing.diff(model=model, num_runs=4, delegate="none")
    assert tflite_testing.diff(model=graph.read_bytes(), tensorflow_model=graph.read_bytes(), num_runs=4)
    for model, other in ((in_keras, graph), (graph, in_keras), (in_keras, graph.read_bytes()), (graph, float_file)):
        with pytest.raises(ValueError, match="Keep one"):
            tflite_testing.diff(model=model, tensorflow_model=other)


def test_it_is_quantized_and_audited_without_tensorflow(float_file, tmp_path):
    (blocked := tmp_path / "blocked").mkdir()
    (blocked / "sitecustomize.py").write_text("import sys\nsys.modules.update(tensorflow=None, keras=None, h5py=None)")
    (signature,) = Flatbuffer.read(float_file).signatures().values()
    (spec,) = signature.inputs.values()
    np.save(tmp_path / "x.npy", np.random.default_rng(0).uniform(-1, 1, (50, 1, *spec.shape[1:])).astype("float32"))
    flags = f"--model={float_file}", "--quantization=int8", f"--calibration_data={tmp_path / 'x.npy'}", "--num_runs=10"
    environment = os.environ | {"PYTHONPATH": f"{blocked}{os.pathsep}{os.environ['PYTHONPATH']}"}
    run = subprocess.run(
        [sys.executable, "-m", "tflite_testing", "diff", *flags], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0 and "audit" in run.stdout.lower(), run.stdout + run.stderr


def test_shrink_cuts_the_file(lab, cli, float_file):
    flags = "--quantization=int8", "--min_sqnr_db=90", "--num_runs=4", "--delegate=none"
    outcome = cli("shrink", f"--model={float_file}", *flags, f"--output_dir={lab.folder / 'reproducer'}")
    assert (lab.folder / "reproducer/model.tflite").exists(), outcome.text
