"""LiteRT's real GPU accelerator, on lavapipe."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from editing import edited, rescale, scale_weights, weights

from tflite_testing._devices.gpu import Gpu
from tflite_testing._devices.remote.device import source_of
from tflite_testing._tflite.flatbuffer import Flatbuffer


def only_run(outcome):
    (run,) = outcome.report["runs"]
    return run


def recorded(lab, values):
    np.save(path := lab.folder / "samples.npy", np.asarray(values, "float32"))
    return f"--input_data={path}"


@pytest.mark.parametrize("flags", [[], ["--quantization=int8"]], ids=["float", "int8"])
def test_a_convolutional_network_passes_on_every_device(lab, testdata, flags):
    outcome = lab.passes(testdata / "small_conv.pb", "--device=gpu, GPU-FP16", "--device=arm64,micro", *flags)
    runs = {run["delegate"]: run for run in outcome.report["runs"]}
    assert list(runs) == ["gpu", "gpu_fp16", "arm64", "micro"]
    assert [run["device"]["precision"] for run in runs.values()] == ["float32", "float16", "float32", "float32"]
    assert all(run["delegated_ops"] == run["total_ops"] and not run["device"]["warnings"] for run in runs.values())
    assert "llvmpipe" in runs["gpu"]["device"]["hardware"] and "cortex-a76" in runs["arm64"]["device"]["hardware"]
    assert f"Arena: {runs['micro']['device']['arena_bytes']:,} bytes" in outcome.out
    assert "llvmpipe" in (outcome.reports / "report.html").read_text()
    if flags:
        assert all(run["audit"]["ops"] == 5 and run["audit"]["wiring"] for run in runs.values())
    else:  # The precision is real.
        assert runs["gpu"]["outputs"][0]["largest_error"] < 1e-5 and 35 < runs["gpu_fp16"]["outputs"][0]["sqnr_db"] < 80


def test_a_bug_of_its_own_is_named_on_its_op_and_shrinks(lab, tf, cli):
    def model(x):
        return {"y": tf.math.cumsum(tf.tanh(x), axis=2, reverse=True, name="totals") * 3}

    source = lab.save(model, x=[1, 4, 6, 5])
    outcome = lab.fails("mismatch", source, "--delegate=xnnpack", "--device=gpu,gpu_fp16", diagnose=True)
    host, *on_gpu = outcome.report["runs"]
    assert not host["findings"]
    for run in on_gpu:
        assert run["diagnosis"]["cause"] == "device"
        assert "Op#1 CUMSUM, from the layer totals" in run["diagnosis"]["lines"][1]
        assert f"--device={run['delegate']} --replay" in run["replay"] and "--delegate" not in run["replay"]

    folder = lab.folder / "reproducer"
    shrunk = cli("shrink", f"--tflite_model={lab.convert(source)}", "--device=gpu", f"--output_dir={folder}")
    assert shrunk.status == 0 and "tries: CUMSUM." in shrunk.out and "does not show" not in shrunk.out, shrunk.text
    elsewhere = subprocess.run([sys.executable, folder / "reproduce.py"], env={"DEVICE_PYTHON": "/bin/true"})
    assert elsewhere.returncode == 2  # Without the device, the fault is not gone.


def test_a_bug_in_the_file_is_not_named_on_it(lab, tf):
    source = lab.save(lambda x: {"y": tf.tanh(tf.tanh(x @ weights(8, 8)) @ weights(8, 4))}, x=[1, 8])
    wrong, op = edited(lab.convert(source), "FULLY_CONNECTED", 1, scale_weights(1.2))
    diagnosis = only_run(lab.fails("mismatch", source, "--device=gpu_fp16", model=wrong, diagnose=True))["diagnosis"]
    assert diagnosis["cause"] == "conversion" and op in diagnosis["lines"][0]
    wrong, op = edited(lab.convert(source, "--quantization=int8"), "FULLY_CONNECTED", 0, rescale(1.02))
    assert f"FAIL (mismatch): {op}" in lab.fails("mismatch", source, "--device=gpu", model=wrong).out


def test_ops_left_to_the_cpu_are_listed_and_a_run_without_any_is_vacuous(lab, tf):
    def model(x):
        scores = tf.tanh(x) * 2
        return {"wide": tf.argmax(scores, 1, name="best") + 1, "narrow": tf.argmax(-scores, 1, tf.int32)}

    outcome = lab.passes(lab.save(model, x=[4, 8]), "--device=gpu")
    refused = [op for op in only_run(outcome)["device"]["refused"] if op["kernel"] == "ARG_MAX"]
    assert len(refused) == 1 and "(layer best" in refused[0]["label"]
    assert f"Left to the CPU: {refused[0]['label']}: Tensor type(INT64) is not supported." in outcome.out
    outcome = lab.fails("vacuous", lab.save(lambda x: {"y": tf.argmax(x, 1)}, x=[4, 8]), "--device=gpu", diagnose=True)
    assert "no op was delegated" in outcome.out and "Left to the CPU: Op#0 ARG_MAX" in outcome.out


def test_a_flatten_with_a_dynamic_batch_is_refused_with_its_workaround(lab, tf):
    source = lab.save(lambda x: {"y": tf.tanh(tf.reshape(x, [tf.shape(x)[0], 6]))}, x=[None, 2, 3])
    out = lab.fails("run", source, "--device=gpu", diagnose=True).out
    assert "set fixed shapes with input_layer_shape" in out and " RESHAPE, from the layer" in out
    lab.passes(source, "--device=gpu", "--input_layer=x", "--input_layer_shape=1,2,3")


def test_a_model_that_is_invalid_at_its_stored_shapes_is_refused_with_its_workaround(lab, tf):
    source = lab.save(lambda x: {"y": tf.nn.space_to_depth(x, 2)}, x=[1, None, None, 2])
    assert (
        "Set fixed shapes with input_layer_shape"
        in lab.fails("run", source, "--device=gpu", "--dim_sizes=x=1,4,4,2").out
    )


def test_the_audit_blames_no_op_for_what_reading_its_result_does(lab, tf):
    """The product comes out as zeros once it is an output too."""
    source = lab.save(
        lambda x: {"y": tf.nn.relu((x - weights(1, 8)) * weights(1, 8, seed=1) @ weights(8, 8))}, x=[1, 8]
    )
    for kind in ("float16", "int8"):
        audit = lab.passes(source, "--device=gpu", f"--quantization={kind}").report["runs"][0]["audit"]
        assert audit["ops"] >= 2 and not audit["not_audited"]


def test_one_tensor_may_be_two_outputs(lab, tf):
    lab.passes(lab.save(lambda x: dict.fromkeys(["a", "b"], tf.tanh(x)), x=[1, 4]), "--device=gpu")


def test_a_model_that_it_cannot_load_is_a_finding_with_its_op(lab, tf):
    def normalize(x):
        mean, mean_square = (tf.reduce_mean(one, -1, keepdims=True) for one in (x, x * x))
        return {"y": (x - mean) * tf.math.rsqrt(mean_square - mean * mean + 1e-5)}

    out = lab.fails("run", lab.save(lambda x: {"y": tf.where(x > 0)}, x=[2, 3]), "--device=gpu").out
    assert "dynamic size" in out and "Op#1 WHERE" in out
    out = lab.fails("run", lab.save(normalize, x=[1, 8, 64]), "--device=gpu", diagnose=True).out
    assert "SIGABRT" in out and "The op that fails is Op#" in out and "It fails only together with Op#0" in out


def test_it_resizes_to_the_shapes_that_are_asked_for(lab, tf):
    source = lab.save(lambda x: {"y": tf.tanh(x)}, x=[None, 4])
    guessed, given = (lab.passes(source, "--device=gpu", *flags) for flags in ([], ["--dim_sizes=x=3,4:2,4"]))
    assert "batch size of 1" in guessed.out and only_run(guessed)["calls"] < only_run(given)["calls"] == 21


def test_compiling_shaders_is_no_hang(lab, tf):
    source = lab.save(lambda x: {"y": tf.nn.conv2d(x, weights(3, 3, 8, 24), 1, "SAME")}, x=[1, 9, 9, 8])
    model, sample = lab.convert(source), recorded(lab, np.ones([1, 9, 9, 8]))
    lab.passes(source, "--device=gpu", sample, "--run_timeout=0.05", "--allow_constant_outputs", model=model)


@pytest.mark.parametrize(
    ("function", "values", "words"),
    [
        ("norm", 400, ["overflows is", "the result of Op#0 MUL", "1.6e+05", "65504"]),
        ("mask", 1, ["overflows is", "a constant of Op#2 MUL", "-1e+09", "65504"]),
        ("log", 1e-5, ["underflows is", "the result of Op#1 ADD", "6e-08"]),
    ],
)
def test_what_float16_cannot_hold_is_named(lab, tf, function, values, words):
    model = {
        "norm": lambda x: {"y": x / tf.sqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1)},
        "mask": lambda x: {"y": tf.nn.softmax(x + (1 - tf.round(x)) * -1e9)},
        "log": lambda x: {"y": tf.math.log(x * x + 1e-10)},
    }[function]
    sample = recorded(lab, values * np.linspace(0, 1, 16)[None])
    exact, half = lab.fails(
        "mismatch", lab.save(model, x=[1, 16]), sample, "--device=gpu,gpu_fp16", diagnose=True
    ).report["runs"]
    text = "\n".join(half["diagnosis"]["lines"])
    assert not exact["findings"] and half["diagnosis"]["cause"] == "float16"
    assert all(word in text for word in words), text


def test_a_pass_warns_of_a_near_overflow_and_a_thinned_test_finds_the_one_sample_that_overflows(lab, tf):
    source = lab.save(lambda x: {"y": tf.sqrt(tf.reduce_sum(tf.square(x, "squares"), -1))}, x=[8, 1])
    samples = np.random.default_rng(0).uniform(1, 2, (12, 8, 1))
    flags = ["--device=gpu_fp16", "--device_samples=3"]
    samples[9] = 150
    outcome = lab.passes(source, recorded(lab, samples), *flags)
    assert "(layer squares) reaches 22500, which is within a factor of 4" in outcome.out
    assert "only 4 of 12 samples" in outcome.out and only_run(outcome)["calls"] == 4
    samples[9] = 300
    assert "test sample 9" in lab.fails("mismatch", source, recorded(lab, samples), *flags).out


def test_an_output_that_barely_moves_passes_in_float16_unless_more_than_rounding_is_wrong(lab, tf):
    source = lab.save(lambda x: {"y": tf.tanh(x @ weights(8, 64)) * 0.1 + 10}, x=[1, 8])
    assert "inconclusive" in lab.passes(source, "--device=gpu_fp16").out
    wrong, _ = edited(lab.convert(source), "FULLY_CONNECTED", 0, scale_weights(-1))
    assert "more noise than rounding" in lab.fails("mismatch", source, "--device=gpu_fp16", model=wrong).out


def test_without_a_driver_nothing_passes(lab, testdata, cli):
    command = [
        sys.executable,
        "-m",
        "tflite_testing",
        "diff",
        f"--tflite_model={lab.convert(testdata / 'multi_add.pb')}",
    ]
    words = ["env", "VK_DRIVER_FILES=/nowhere.json", *command, "--device=gpu", "--gpu_driver=Host"]
    ran = subprocess.run(words, capture_output=True, text=True)
    assert ran.returncode == 2 and "Vulkan driver" in ran.stderr, ran.stdout + ran.stderr


@pytest.mark.slow
def test_a_compilation_of_over_two_minutes_is_waited_for(lab, tf):
    """LiteRT gives up a read after 120 seconds. The runtime is stopped for longer than that, while it compiles."""

    def model(x):
        for width in range(9, 40, 3):
            x = tf.tanh(tf.nn.conv2d(x, weights(3, 3, x.shape[-1], width), 1, "SAME"))
        return {"y": x}

    flatbuffer, gpu = Flatbuffer.read(lab.convert(lab.save(model, x=[1, 8, 8, 4]))), Gpu()
    gpu.set_up()
    launch = gpu.launch()
    program = f"""{source_of(launch.backend)}
model = Model(open({str(flatbuffer.path)!r}, "rb").read(), {gpu.settings(flatbuffer)!r})
real_read = _read
def _read(buffer):
    print("reading", flush=True)
    return real_read(buffer)
print(model.call("serving_default", {{"x": np.ones((1, 8, 8, 4), "f")}})["y"].sum())
"""
    environment = {**dict(launch.environment), "MESA_SHADER_CACHE_DISABLE": "true"}
    with subprocess.Popen(
        [*launch.command, "-c", program], env=environment, stdout=subprocess.PIPE, text=True
    ) as child:
        assert child.stdout.readline() == "reading\n"
        time.sleep(0.2)
        child.send_signal(signal.SIGSTOP)
        time.sleep(125)
        child.send_signal(signal.SIGCONT)
        assert float(child.stdout.read().split()[-1]) == pytest.approx(
            float(tf.reduce_sum(model(tf.ones([1, 8, 8, 4]))["y"])), 1e-3
        )


def test_the_stride_of_an_int8_convolution_of_1_by_1_is_ignored_and_float_is_the_workaround(lab, tf):
    def shortcut(x):
        return {"y": tf.tanh(tf.nn.conv2d(x, weights(1, 1, 64, 128), 2, "VALID", name="shortcut"))}

    source, flags = lab.save(shortcut, x=[1, 8, 8, 64]), ["--device=gpu", "--quantization=int8"]
    diagnosis = only_run(lab.fails("mismatch", source, *flags, diagnose=True))["diagnosis"]
    assert (diagnosis["cause"], diagnosis["op"]["kernel"]) == ("device", "CONV_2D")
    lab.passes(source, *flags, "--float_layers=shortcut")
