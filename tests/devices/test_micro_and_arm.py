"""TFLite Micro, and LiteRT for Arm under QEMU."""

import numpy as np
import pytest
from editing import weights

import tflite_testing
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.writing import allows_float16
from tflite_testing._workers.runtimes import install


def test_micro_lists_every_op_that_it_lacks_at_once(lab, tf):
    def model(x):
        smooth = tf.nn.gelu(tf.tanh(x), name="smooth")
        tiled = tf.tile(tf.pow(tf.abs(smooth), 1.5, name="power"), [1, 2], name="twice")
        return {"y": tf.argmax(tf.tanh(tiled), 1), "z": tf.argmax(x, 1, tf.int32)}

    outcome = lab.fails("run", lab.save(model, x=[1, 8]), "--device=micro", diagnose=True)
    (run,) = outcome.report["runs"]
    assert [op["kernel"] for op in run["device"]["refused"]] == ["GELU", "POW", "TILE", "ARG_MAX"]
    assert "POW (layer power): it has no such op" in outcome.out and "ARG_MAX (the output y): Only int32" in outcome.out
    assert (run["diagnosis"]["cause"], run["diagnosis"]["op"]["kernel"]) == ("device", "GELU")


def test_micro_says_which_quantization_it_takes(lab, tf):
    source = lab.save(lambda x: {"y": x @ weights(64, 64)}, x=[1, 64])
    for kind in ("dynamic", "float16"):
        assert "--quantization=int8" in lab.fails("run", source, "--device=micro", f"--quantization={kind}").out


def test_a_wrong_shape_on_micro_is_named_on_its_op(lab, tf):
    def model(x, sizes):
        return {"y": tf.reduce_sum(tf.slice(x, [0, 0], tf.stack([1, sizes[0]])), 1)}

    source = lab.save(model, x=[1, 8], sizes=([1], "int32"))
    out = lab.fails("mismatch", source, "--device=micro", "--input_ranges=sizes=2:5", diagnose=True).out
    assert "TFLite Micro is at fault" in out and " SLICE, from the layer" in out


def test_a_stored_shape_that_is_too_small_for_micro_comes_with_its_workaround(lab, tf):
    source = lab.save(lambda x: {"y": tf.reduce_sum(tf.space_to_batch(x, [2], [[0, 0]]), 0)}, x=[None, 4, 2])
    assert "with input_layer_shape" in lab.fails("mismatch", source, "--device=micro").out
    lab.passes(source, "--device=micro", "--input_layer=x", "--input_layer_shape=1,4,2")


def test_micro_keeps_state_within_an_call_sequence_and_not_beyond(lab, tf):
    module = tf.Module()
    module.total = tf.Variable(tf.zeros([1, 4]))
    source = lab.save(lambda x: {"y": module.total.assign_add(x) * 2}, module, x=[1, 4])
    assert lab.passes(source, "--device=micro").report["runs"][0]["calls"] > 40


def test_micro_refuses_a_second_signature_and_another_shape(lab, tf):
    two = {key: lab.trace(lambda x: {"y": tf.tanh(x)}, x=[None, 4]) for key in ("first", "second")}
    source = lab.save_module(tf.Module(), two)
    assert "first signature, so it cannot run" in lab.fails("run", source, "--device=micro").out
    assert (
        "cannot resize x" in lab.fails("run", source, "--device=micro", "--signatures=first", "--dim_sizes=x=2,4").out
    )


def test_a_slow_device_takes_fewer_samples_and_among_them_two_answers(lab, tf):
    def model(x):
        return {"y": tf.argmax(tf.concat([x, [[0.9]]], 1), 1, tf.int32)}

    samples = np.zeros((30, 1, 1), "float32")
    samples[20] = 1
    result = tflite_testing.diff(
        tensorflow_model=lab.save(model, x=[1, 1]), input_data=samples, devices=["micro"], device_samples=2
    )
    assert result.passed and "only 3 of 30 samples" in str(result), result
    heavy = lab.save(lambda x: {"y": tf.nn.conv2d(x, weights(3, 3, 8, 8), 1, "SAME")}, x=[1, 4, 4, 8])
    assert (
        "ran only 1,500 of 1,600 samples, because it is slow"
        in lab.passes(heavy, "--device=micro", "--num_runs=1600").out
    )


def test_arm_computes_in_float16_where_the_metadata_and_the_core_allow_it(lab, tf):
    source = lab.save(lambda x: {"y": tf.sqrt(tf.square(x @ weights(16, 16)) + 1)}, x=[1, 16])
    converter = tf.lite.TFLiteConverter.from_saved_model(str(source))
    converter.optimizations, converter.target_spec.supported_types = [tf.lite.Optimize.DEFAULT], [tf.float16]
    vars(converter.target_spec)["_experimental_supported_accumulation_type"] = tf.float16
    (model := lab.folder / "half.tflite").write_bytes(converter.convert())
    assert allows_float16(Flatbuffer.read(model))
    flags = ["--device=arm64", "--input_ranges=x=-1000:1000", "--noaudit"]

    (run,) = lab.fails("mismatch", None, *flags, model=model, diagnose=True).report["runs"]
    assert run["device"]["precision"] == run["diagnosis"]["cause"] == "float16"
    assert run["diagnosis"]["op"]["kernel"] == "SQUARE"
    outcome = lab.passes(None, *flags, "--arm_cpu=Cortex-A53", model=model)
    assert "cortex-a53 under QEMU, with floats in float32" in outcome.out and "compared with itself" in outcome.out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--device=gpu16"], "Did you mean gpu"),
        (["--device=xnnpack"], "--delegate=xnnpack"),
        (["--delegate=micro"], "--device=micro"),
        (["--device=arm64", "--arm_cpu=pentium"], "Give --arm_cpu a 64-bit core"),
        (["--device=gpu", "--gpu_driver=nvidia"], "lavapipe"),
        (["--device=gpu", "--device_precision=float16"], "--device=gpu_fp16"),
        (["--device_command=ssh 'board"], "Quote its words"),
    ],
)
def test_a_wrong_request_says_how_to_fix_it(lab, testdata, flags, words):
    assert words in lab.refuses(None, *flags, model=testdata.parent / "tests/inspect/samples/small_conv.tflite")


def test_another_platform_gets_a_message_and_nothing_is_fetched(lab, testdata, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(install, "_this_platform", lambda: "Darwin arm64")
    message = lab.refuses(None, "--device=micro", model=testdata.parent / "tests/inspect/samples/small_conv.tflite")
    assert "exists only for Linux x86_64, and this is Darwin arm64" in message and not (tmp_path / "cache").exists()


def test_weights_that_micro_unpacks_wrongly_are_not_named_on_their_reader(lab, tf):
    # Its DEQUANTIZE takes the first channel's scale for all.
    source = lab.save(lambda x: {"y": x @ (weights(16, 8) * np.arange(1, 9, dtype="f"))}, x=[1, 16])
    flags = ["--quantization_recipe=weight_only_wi8_afp32", "--device=micro"]
    diagnosis = lab.fails("mismatch", source, *flags, diagnose=True).report["runs"][0]["diagnosis"]
    assert (diagnosis["cause"], diagnosis["op"]["kernel"]) == ("device", "DEQUANTIZE")
