"""A red test names its cause: without a source, in a quantized model, and when it fails to run."""

import re
import shlex

import numpy as np
import pytest
from editing import edited, scale_weights, weights

from tflite_testing._diagnose.context import Originals
from tflite_testing._diagnose.diagnose import diagnose
from tflite_testing._tflite import packing, writing
from tflite_testing._tflite.flatbuffer import Flatbuffer, schema

INT8 = "--quantization=int8"


@pytest.fixture
def red(lab):
    """The outcome, with the last run's diagnosis as `found`."""

    def run(kind, source, *flags, model=None):
        outcome = lab.fails(kind, source, *flags, model=model, diagnose=True)
        outcome.found = outcome.report["runs"][-1]["diagnosis"] if outcome.report["runs"] else None
        return outcome

    return run


def dense_net(tf, x):
    for seed in range(3):
        x = tf.nn.relu(tf.matmul(x, weights(32, 32, seed=seed), name=f"dense{seed}"))
    return {"y": tf.nn.softmax(x)}


def boxes_and_scores(tf, x):
    boxes, scores = (tf.sigmoid(x @ weights(16, columns) * 3) for columns in (4, 2))
    return {"y": tf.concat([boxes * 400, scores], 1, name="join")}


def advised(outcome):
    lines = outcome.found["lines"]
    (flags,) = (lines[index + 1] for index, line in enumerate(lines) if "Workaround (tested)" in line)
    return shlex.split(flags)


def test_a_float_file_is_searched_like_a_source(lab, tf, red):
    sound = lab.convert(lab.save(lambda x: dense_net(tf, x), x=[2, 32]))
    wrong, name = edited(sound, "FULLY_CONNECTED", 1, scale_weights(1.05))
    outcome = red("mismatch", None, f"--reference_tflite_model={sound}", model=wrong)
    assert f"The first wrong op is {name}, from the layer dense1" in outcome.out


def test_a_scale_that_the_next_op_undoes_is_not_named(lab, tf, red):
    def source_of(early, late):
        return lab.save(
            lambda x: {"y": tf.nn.relu(x @ (weights(8, 8) * early)) @ (weights(8, 8, seed=1) * late)}, x=[2, 8]
        )

    found = red("mismatch", source_of(1, 4), model=lab.convert(source_of(4, 1.02))).found
    assert (found["op"], found["suspects"]) == (None, [0, 1])


def test_the_right_values_in_a_wrong_shape_are_named_on_the_op_that_shapes_them(lab, tf, red):
    def source_of(shape):
        return lab.save(lambda x: {"y": tf.reshape(tf.nn.softmax(tf.reshape(tf.sin(x), shape)), [24])}, x=[24])

    outcome = red("mismatch", source_of([4, 6]), model=lab.convert(source_of([6, 4])))
    assert outcome.found["op"]["kernel"] == "RESHAPE" and "[6,4], not [4,6]" in outcome.out


def test_weights_behind_the_flatbuffer(lab, tf, red, monkeypatch):
    sound = lab.convert(lab.save(lambda x: dense_net(tf, x), x=[2, 32]))
    with monkeypatch.context() as patch:
        patch.setattr(packing, "MOST_BYTES_INSIDE", 0)
        wrong, name = edited(sound, "FULLY_CONNECTED", 1, scale_weights(1.05))
        sound.write_bytes(writing.pack(writing.editable(Flatbuffer.read(sound.read_bytes()))))
    assert (
        f"The first wrong op is {name}" in red("mismatch", None, f"--reference_tflite_model={sound}", model=wrong).out
    )


def test_tensors_of_four_bits(lab, tf, red):
    def to_int4(tables, operator, tensors):
        tensor, values = tensors[operator.inputs[1]], weights(32, 32, seed=1).T
        codes = np.round(values / (scale := np.abs(values).max() / 7)).astype("int8").view("uint8").ravel()
        tensor.type, tables.buffers[tensor.buffer].data = schema.TensorType.INT4, codes[::2] & 15 | codes[1::2] << 4
        tensor.quantization = writing.table("QuantizationParameters", scale=[scale], zeroPoint=[0])

    source = lab.save(lambda x: dense_net(tf, x), x=[2, 32])
    coarse, name = edited(sound := lab.convert(source), "FULLY_CONNECTED", 1, to_int4)
    for reference in (f"--tensorflow_model={source}", f"--reference_tflite_model={sound}"):
        outcome = red("mismatch", None, reference, "--min_sqnr_db=30", "--delegate=none", model=coarse)
        assert (outcome.found["quantization"], f"Op#{outcome.found['op']['index']} FULLY_CONNECTED") == (
            "weights",
            name,
        )


def test_one_node_of_the_source_gives_a_range_of_ops_and_its_float_model_the_op(bench, tf):
    source = bench.saved_model(lambda x: {"y": tf.nn.softplus(x)}, (8,))
    wrong, _ = edited(sound := bench.convert(source), "ADD", 0, scale_weights(1.05))
    assert bench.diagnose(source, wrong).suspects == (0, 1, 2)
    lead = diagnose(bench.case(source, wrong), bench.session, Originals(None, lambda: Flatbuffer.read(sound)))
    assert lead.diagnosis.op.kernel == "ADD"


def test_a_concatenation_that_forces_a_scale(lab, tf, red):
    source = lab.save(lambda x: boxes_and_scores(tf, x), x=[30, 16])
    outcome = red("mismatch", source, INT8)
    assert (outcome.found["quantization"], outcome.found["op"]["layer"]) == ("forced scale", "join")
    assert int(re.search(r"Worst: .* index \[\d+, (\d)\]", outcome.out)[1]) >= 4
    assert advised(outcome) == ["--float_layers=join"]
    measured = re.search(r"passes at ([\d.]+ dB)", outcome.out)[1]
    assert measured in lab.passes(source, INT8, *advised(outcome)).out

    by_file = red("mismatch", None, f"--reference_tflite_model={lab.convert(source)}", model=lab.convert(source, INT8))
    assert by_file.found["op"]["kernel"] == "CONCATENATION" and "--float_layers" not in by_file.out


def test_advice_keeps_the_layers_that_were_given_and_adds_to_them(lab, tf, red):
    source = lab.save(lambda x: boxes_and_scores(tf, tf.tanh(x, name="first")), x=[30, 16])
    assert advised(red("mismatch", source, INT8, "--float_layers=first")) == ["--float_layers=first,join"]


def test_a_constant_that_forces_a_scale_and_no_advice_to_leave_all_in_float(lab, tf, red):
    def call(x):
        padded = tf.pad(
            tf.nn.conv2d(x, weights(2, 2, 3, 3), 1, "SAME"), [[0, 0], [0, 1], [0, 1], [0, 0]], constant_values=-1e30
        )
        return {"y": tf.nn.max_pool2d(padded, 2, 1, "VALID")}

    outcome = red("mismatch", lab.save(call, x=[1, 6, 6, 3]), INT8)
    assert (outcome.found["quantization"], outcome.found["op"]["kernel"]) == ("forced scale", "PADV2")
    assert not outcome.found["float_layers"] and advised(outcome) == ["--quantization=float16"]


@pytest.mark.parametrize("flags", [[], ["--inference_input_type=int8"]], ids=["float", "int8"])
def test_a_clipped_input(lab, tf, red, tmp_path, flags):
    for name, size in (("narrow", 1), ("wide", 12)):
        np.save(tmp_path / name, np.random.default_rng(0).uniform(0, size, (30, 1, 32)).astype("float32"))
    data = [f"--calibration_data={tmp_path / 'narrow.npy'}", f"--input_data={tmp_path / 'wide.npy'}"]
    outcome = red("mismatch", lab.save(lambda x: {"y": x @ weights(32, 8)}, x=[1, 32]), INT8, *flags, *data)
    assert outcome.found["quantization"] == "clipping" and "Calibrate on" not in outcome.out
    assert re.search(r"The input x is clipped: it was calibrated on 0 to 0.99\d|1, but .* to 1[12]", outcome.out)


def test_the_rounding_of_an_int8_input_gets_no_advice_that_cannot_work(lab, tf, red, tmp_path):
    np.save(tmp_path / "x", (weights(40, 1, 32) * np.float32([9000] + [1] * 31)).astype("float32"))
    source = lab.save(lambda x: dense_net(tf, x * np.float32([0] + [9] * 31)), x=[1, 32])
    data = [f"--{name}={tmp_path / 'x.npy'}" for name in ("calibration_data", "input_data")]
    outcome = red("mismatch", source, INT8, "--inference_input_type=int8", *data)
    assert outcome.found["noisiest_layers"][0]["index"] == -1 and "The input x is rounded" in outcome.out
    assert not outcome.found["float_layers"] and "calibration_data" not in "".join(outcome.found["lines"])


@pytest.mark.parametrize("name", ["dense0", "dense2", "Relu_2", "Softmax"])
def test_float_layers_takes_the_sources_name_for_any_op(lab, tf, name):
    source = lab.save(lambda x: dense_net(tf, x), x=[2, 32])
    kernels = lab.passes(source, INT8, f"--float_layers={name}", "--delegate=none").report["quantized_kernels"]
    assert sum(kernels.values()) == 3 and ("SOFTMAX (int8)" in kernels) == (name != "Softmax")


def test_a_kernel_that_builtin_kernels_get_wrong_too_is_not_xnnpacks(lab, tf, red):
    source = lab.save(lambda x: {"y": tf.divide(tf.sin(x), tf.abs(x @ weights(8, 8)) + 0.01, name="ratio")}, x=[6, 8])
    outcome = red("mismatch", source, INT8, "--delegate=xnnpack")
    assert (outcome.found["cause"], outcome.found["op"]["kernel"]) == ("builtin kernels", "DIV")
    assert "cause is quantization" not in outcome.out and outcome.found["op"]["layer"].startswith("ratio")


def test_a_wrong_shape_from_a_delegate_is_no_round_off(lab, tf, red):
    source = lab.save(lambda x: {"y": tf.nn.leaky_relu(x + np.float32([[0.25]]))}, x=[5])
    outcome = red("mismatch", source, INT8, "--delegate=xnnpack")
    assert (outcome.found["cause"], outcome.found["op"]["kernel"]) == ("xnnpack", "ADD")
    assert "[5], not [1,5]" in outcome.out and not re.search("round-off|comes from rounding", outcome.out)


def test_an_abort_names_its_op_and_the_workaround(lab, tf, red):
    def call(x):
        hidden = x @ weights(8, 8)
        return {"y": tf.nn.relu(tf.add(hidden, tf.sin(x) - 50, name="never")) + hidden}

    source = lab.save(call, x=[1, 8])
    outcome = red("run", source, INT8)
    assert re.search(r"The op that fails is Op#\d ADD, from the layer never", outcome.out)
    assert outcome.found["cause"] == "runtime"
    lab.passes(source, INT8, *advised(outcome))


def test_a_crash_that_only_xnnpack_has(lab, tf, red):
    source = lab.save(lambda x, n: {"y": tf.tanh(x) + tf.cast(tf.equal(n, 0.0), "float32")}, x=[4], n=[4])
    flags = [INT8, "--experimental_new_quantizer=false", "--input_ranges=n=0:0", "--delegate=xnnpack"]
    outcome = red("run", source, *flags)
    assert outcome.found["cause"] == "xnnpack" and "the same ops run on builtin kernels" in outcome.out


def test_a_hang_names_its_loop(lab, tf, red):
    def source_of(step):
        def call(x):
            return {
                "y": tf.cos(tf.while_loop(lambda n, _: n < 3, lambda n, y: (n + step, tf.tanh(y)), (0, tf.sin(x)))[1])
            }

        return lab.save(call, x=[4])

    outcome = red("run", source_of(1), "--run_timeout=1", "--delegate=none", model=lab.convert(source_of(0)))
    assert "The op that fails is Op#1 WHILE" in outcome.out


def test_an_error_after_a_wrong_shape_blames_the_earlier_op(lab, tf, red):
    def other_axis(tables, operator, tensors):
        tables.buffers.append(writing.table("Buffer", data=np.int32([0]).view("uint8")))
        tensors[operator.inputs[1]].buffer = len(tables.buffers) - 1

    source = lab.save(lambda x: {"y": tf.sin(tf.reduce_max(tf.tanh(x), [1])) * weights(1, 3)[0]}, x=[3, 5])
    wrong, name = edited(lab.convert(source), "REDUCE_MAX", 0, other_axis)
    outcome = red("run", source, "--delegate=none", model=wrong)
    assert f"The first wrong op is {name}" in outcome.out and "[5], not [3]" in outcome.out
    assert outcome.found["lines"][-1] == "Workaround (tested): converting the source model again passes."


def test_a_custom_op_is_named_and_with_flex_is_tried(lab, tf, red):
    outcome = red(
        "run", lab.save(lambda x: {"y": tf.sin(tf.math.erf(x))}, x=[3]), "--allow_custom_ops", "--delegate=none"
    )
    assert "Op#0 Erf" in outcome.out and advised(outcome) == ["--conversion_mode=with-flex"]


def test_advice_under_bazel_is_in_a_build_files_words(lab, tf, red):
    in_macro = ("--test_label=//a:b_default", "--test_suffix=default", "--delegate=none")
    erf = red("run", lab.save(lambda x: {"y": tf.math.erf(x)}, x=[3]), "--allow_custom_ops", *in_macro)
    assert erf.found["lines"][-1] == '  conversion_modes = ["with-flex"]'
    joined = red("mismatch", lab.save(lambda x: boxes_and_scores(tf, x), x=[30, 16]), INT8, *in_macro)
    assert "extra_conversion_flags" in joined.out and joined.found["lines"][-1] == '  "--float_layers=join"'


def test_a_failure_on_some_samples_hides_no_mismatch_and_adds_no_vacuous(lab, tf):
    def source_of(rows, gain):
        return lab.save(lambda ids: {"y": tf.gather(np.arange(rows, dtype="float32") * gain, ids)}, ids=([1], "int32"))

    outcome = lab.diff(source_of(101, 1), model=lab.convert(source_of(60, 2)))
    assert outcome.out.rstrip().endswith("FAIL: run, mismatch.")
    lab.fails("run", source_of(101, 0), model=lab.convert(source_of(60, 0)))


def test_a_reference_that_cannot_run_is_said_to_be_the_reference(lab, tf):
    source = lab.save(lambda x: {"y": tf.math.erf(x)}, x=[3])
    custom, flex = (lab.convert(source, flag) for flag in ("--allow_custom_ops", "--conversion_mode=with-flex"))
    assert "The failure is in the reference model" in lab.refuses(
        None, f"--reference_tflite_model={custom}", model=flex
    )
    own = lab.fails("run", None, f"--reference_tflite_model={custom}", model=custom).out
    assert "no kernel for the custom op Erf" in own
    assert "The failure is in the reference model" not in own  # The tested file is the one that cannot run.


def test_keras_3_saved_with_saved_model_save(lab, tf, cli, tmp_path):
    model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(2)])
    tf.saved_model.save(model, str(source := tmp_path / "old"))
    model.export(tmp_path / "new", verbose=False)
    for converted in (None, lab.convert(tmp_path / "new")):
        assert "model.export" in lab.fails("convert", source, model=converted).out
    outcome = cli("convert", f"--tensorflow_model={source}", f"--output_file={tmp_path / 'out.tflite'}")
    assert outcome.status == 1 and "model.export" in outcome.out and not (tmp_path / "out.tflite").exists()


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_layers_in_mixed_precision_are_named(lab, tf, tmp_path, half):
    layers = [
        tf.keras.layers.Conv2D(2, 1, name="halved", dtype=f"mixed_{half}"),
        tf.keras.layers.Dense(2, name="whole"),
    ]
    tf.keras.Sequential([tf.keras.Input((4, 4, 2)), *layers]).save(source := tmp_path / "model.keras")
    first = lab.fails("convert", source).report["findings"][0]["message"].splitlines()[0]
    assert f"mixed precision compute in {half}" in first and "halved" in first and "whole" not in first
