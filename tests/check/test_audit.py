"""The audit passes what differs by rounding alone, and names the op of anything else."""

import re

import numpy as np
import pytest
from editing import edited, rescale, weights

from tflite_testing._tflite.flatbuffer import Flatbuffer, schema
from tflite_testing._tflite.writing import table

INT8 = "--quantization=int8"


@pytest.fixture
def net(lab, tf):
    """Its residual branch is faint, so that a fault there costs no decibel."""

    def call(x):
        x = tf.nn.relu(tf.nn.conv2d(x, weights(3, 3, 3, 16), 1, "SAME") + weights(1, 16)[0] / 9)
        x = x + tf.nn.relu(tf.nn.conv2d(x, weights(3, 3, 16, 16, seed=1) / 20, 1, "SAME"))
        return {"y": tf.reshape(x, [1, 576]) @ weights(576, 5), "z": tf.reduce_max(x, [1, 2])}

    return lab.save(call, x=[1, 6, 6, 3])


def flip_one_byte(position):
    def change(tables, operator, tensors):
        buffer = tables.buffers[tensors[operator.inputs[position]].buffer]
        buffer.data = buffer.data.copy()
        buffer.data[8] ^= 2

    return change


def halve_first_weight(tables, operator, tensors):
    buffer = tables.buffers[tensors[operator.inputs[0]].buffer]
    buffer.data = (buffer.data.view("float32") * np.float32([0.5] + [1] * 255)).view("uint8")


def drop_activation(tables, operator, tensors):
    operator.builtinOptions.fusedActivationFunction = schema.ActivationFunctionType.NONE
    if (grid := tensors[operator.outputs[0]].quantization) and grid.zeroPoint is not None:
        grid.zeroPoint = grid.zeroPoint + 20  # Or else its range would do the same.


def audits(outcome):
    return [run["audit"] for run in outcome.report["runs"]]


def assert_whole(outcome):
    for audit in audits(outcome):
        assert audit["constants"] and audit["wiring"] and audit["ops"] and not audit["not_audited"], outcome.out


@pytest.mark.parametrize(
    "flags",
    [
        [INT8],
        [INT8, "--inference_input_type=uint8", "--inference_output_type=int8"],
        ["--quantization=int16x8"],
        ["--quantization=float16"],
        ["--quantization=dynamic"],
    ],
    ids=" ".join,
)
def test_a_correct_conversion_is_audited_whole(lab, net, flags):
    outcome = lab.passes(net, *flags)
    assert_whole(outcome)
    assert re.search(r"Audited: \d+ constants \(worst error 0.50 LSB\), the graph structure, \d+ ops on", outcome.out)


def test_a_float_model_needs_none(lab, net):
    assert audits(lab.passes(net)) == [None, None]


@pytest.mark.parametrize("quantization", ["int8", "int16x8", "dynamic"])
@pytest.mark.parametrize("change", [rescale(1.01), rescale(0.99), flip_one_byte(1)], ids=["up", "down", "code"])
def test_a_wrong_constant_names_its_op_and_the_workaround(lab, net, quantization, change):
    model, name = edited(lab.convert(net, f"--quantization={quantization}"), "CONV_2D", 1, change)
    outcome = lab.fails("mismatch", net, "--delegate=none", model=model, diagnose=True)
    assert re.search(f"{name}, .* has a wrong constant: .* by [0-9.]+ LSB (?s:.*)audit = False", outcome.out)
    assert outcome.report["runs"][0]["diagnosis"]["op"]["index"] == int(name.split()[0][3:])
    lab.passes(net, "--delegate=none", "--noaudit", model=model)


def test_a_wrong_bias_that_stays_in_float_is_found_though_it_hardly_moves_the_output(lab, tf):
    def source_of(bias):
        return lab.save(lambda x: {"y": tf.sigmoid(x @ weights(40, 30) + np.float32([bias] * 30))}, x=[1, 40])

    model = lab.convert(source_of(0.00101), "--quantization=dynamic")
    assert (
        "float32) differs from the float model's by 0.0099" in lab.fails("mismatch", source_of(0.001), model=model).out
    )


def test_a_wrong_half_weight_is_found_too(lab, net):
    model, _ = edited(lab.convert(net, "--quantization=float16"), "DEQUANTIZE", -1, flip_one_byte(0))
    outcome = lab.fails("mismatch", net, model=model)
    assert "wrong constant" in outcome.out and 1.5 <= audits(outcome)[0]["worst_constant"] <= 2.5


@pytest.mark.parametrize("quantization", ["float16", "dynamic", "int8"])
def test_wrong_graph_structure_names_its_op(lab, net, quantization):
    model, name = edited(lab.convert(net, f"--quantization={quantization}"), "CONV_2D", 1, drop_activation)
    assert re.search(f"{name}, .* has the wrong graph structure", lab.fails("mismatch", net, model=model).out)
    lab.passes(net, "--noaudit", "--min_sqnr_db=15", model=model)


def test_a_relu_that_its_range_implies_may_be_left_out(lab, net):
    def drop(tables, operator, tensors):
        operator.builtinOptions.fusedActivationFunction = schema.ActivationFunctionType.NONE

    assert_whole(lab.passes(net, model=edited(lab.convert(net, INT8), "CONV_2D", 1, drop)[0]))


def test_a_tolerance_for_quantization_noise_does_not_blind_the_graph_structure(lab, tf):
    source, other = (
        lab.save(lambda x, f=f: {"y": f(x @ weights(32, 16))}, x=[1, 32]) for f in (tf.nn.gelu, tf.nn.silu)
    )
    assert "Op#2 LOGISTIC" in lab.fails("mismatch", source, "--atol=0.25", model=lab.convert(other, INT8)).out


def test_a_kernel_that_ignores_a_scale_is_wrong_on_each_device(lab, tf):
    def widen_output(tables, operator, tensors):
        tensors[operator.outputs[0]].quantization.scale = tensors[operator.outputs[0]].quantization.scale * 1.05

    source = lab.save(lambda x: {"y": tf.transpose(tf.tanh(x))}, x=[4, 9])
    model, name = edited(lab.convert(source, INT8), "TRANSPOSE", 0, widen_output)
    outcome = lab.fails("mismatch", source, "--delegate=none", model=model, diagnose=True)
    assert re.search(f"{name}, .* computes a wrong result: .* by [4-7].* LSB", outcome.out)
    assert audits(outcome)[0]["wiring"] and outcome.report["runs"][0]["diagnosis"]["cause"] == "builtin kernels"


def test_too_small_a_scale_of_one_number_is_no_clipping(lab, tf):
    source = lab.save(lambda x: {"y": tf.tanh(x) * 3.0}, x=[50])
    model, _ = edited(lab.convert(source, INT8), "MUL", 0, rescale(0.95))
    assert "wrong constant" in lab.fails("mismatch", source, model=model).out


def test_too_small_a_scale_of_one_channel_is_no_clipping(lab, tf):
    source = lab.save(lambda x: {"y": tf.nn.depthwise_conv2d(x, weights(1, 1, 4, 1), [1] * 4, "SAME")}, x=[1, 3, 3, 4])
    model, _ = edited(lab.convert(source, INT8), "DEPTHWISE_CONV_2D", 0, rescale(np.float32([0.95, 1, 1, 1])))
    assert "wrong constant" in lab.fails("mismatch", source, model=model).out


def test_a_constant_that_the_old_quantizer_rounds_twice_for_a_concatenation(lab, tf):
    source = lab.save(lambda x: {"y": tf.concat([x @ weights(9, 9), weights(1, 500)], 1)}, x=[1, 9])
    assert_whole(lab.passes(source, INT8, "--experimental_new_quantizer=false"))


@pytest.mark.parametrize(("op", "sign"), [("minimum", 1), ("maximum", -1)])
def test_a_constant_that_it_rounds_twice_for_a_clamp(lab, tf, op, sign):
    limits = np.append(np.linspace(0.1, 0.9, 30, dtype="float32"), np.float32(9)) * sign
    source = lab.save(lambda x: {"y": getattr(tf, op)(x, limits)}, x=[1, 31])
    assert_whole(lab.passes(source, "--quantization=int16x8", "--experimental_new_quantizer=false"))


def test_an_op_without_weights_that_only_one_model_has_tolerates_no_constant(lab, tf):
    source = lab.save(lambda x: {"y": tf.tanh(x @ weights(40, 30))}, x=[1, 40])
    other = lab.save(lambda x: {"y": tf.tanh(tf.maximum(y := x @ weights(40, 30), y))}, x=[1, 40])
    sound = lab.convert(other, INT8)
    assert "MAXIMUM" in lab.passes(source, model=sound).out
    assert (
        "wrong constant"
        in lab.fails("mismatch", source, model=edited(sound, "FULLY_CONNECTED", 0, rescale(1.01))[0]).out
    )


def test_clipped_constants_are_counted(lab, tf):
    table_of = np.linspace(-1, 1, 2000, dtype="float32").reshape(200, 10)
    table_of[199, 9] = 1.5

    def clip_the_last(tables, operator, tensors):
        tensor = tensors[operator.inputs[0]]
        tensor.quantization.scale = np.float32([1 / 127])
        codes = np.clip(np.round(table_of * 127), -127, 127).astype("int8")
        tables.buffers[tensor.buffer] = table("Buffer", data=codes.ravel().view("uint8"))
        tensors[operator.outputs[0]].quantization = tensor.quantization

    source = lab.save(lambda ids: {"y": tf.gather(table_of, ids)}, ids=([4], "int32"))
    model, _ = edited(lab.convert(source, "--quantization=dynamic"), "GATHER", 0, clip_the_last)
    outcome = lab.passes(source, model=model)
    assert audits(outcome)[0]["clipped_values"] == 1 and "1 value clipped" in outcome.out


def test_a_quantized_file_is_held_to_its_float_file(lab, net):
    reference, sound = f"--reference_tflite_model={lab.convert(net)}", lab.convert(net, INT8)
    assert_whole(lab.passes(None, reference, model=sound))
    for change in (rescale(1.01), drop_activation):
        model, name = edited(sound, "CONV_2D", 1, change)
        assert name in lab.fails("mismatch", None, reference, model=model).out


def test_two_files_with_half_weights_are_held_to_the_float_rule(lab, net):
    half = lab.convert(net, "--quantization=float16")
    outcome = lab.passes(None, f"--reference_tflite_model={half}", "--noaudit", model=half)
    assert {output["rule"] for output in outcome.report["runs"][0]["outputs"]} == {"float"}
    wrong, _ = edited(half, "CONV_2D", 1, drop_activation)
    lab.fails("mismatch", None, f"--reference_tflite_model={half}", "--noaudit", model=wrong)


def test_without_a_float_model_it_says_what_it_left_out(lab, net, tmp_path):
    model = lab.convert(net, INT8)
    outcome = lab.passes(None, f"--reference_tflite_model={model}", model=model)
    assert "Not audited: the constants and the graph structure, since" in outcome.out and audits(outcome)[0]["ops"]


def test_every_signature_is_audited_and_a_bug_concerns_only_the_outputs_behind_it(lab, tf):
    def head(seed):
        return lab.trace(lambda x: {"y": x @ weights(40, 30, seed=seed), "same": tf.tanh(x)}, x=[1, 40])

    source = lab.save_module(tf.Module(), {"first": head(1), "second": head(2)})
    model, name = edited(lab.convert(source, "--quantization=dynamic"), "FULLY_CONNECTED", 1, rescale(1.01))
    (finding,) = lab.fails("mismatch", source, "--delegate=none", model=model).report["runs"][0]["findings"]
    assert name.startswith("Subgraph#1") and name in finding["message"] and finding["outputs"] == ["second/y"]
    lab.passes(source, "--signatures=first", model=model)
    lab.passes(source, "--ignore_outputs=second/y", model=model)
    lab.passes(source, "--expected_failure=mismatch(second/y): known", model=model)


def test_a_known_wrong_constant_hides_no_wrong_graph_structure_of_another_output(lab, tf):
    def call(x):
        return {"known": x @ weights(40, 30), "other": x[:, :32] + tf.nn.relu(x @ weights(40, 32, seed=1) / 99)}

    source, known = lab.save(call, x=[1, 40]), "--expected_failure=mismatch(known): why"
    sound = lab.convert(source, "--quantization=dynamic")
    model = Flatbuffer.read(sound)
    widths = [model.tensor(0, op.outputs[0]).shape[1] for op in model.ops(0) if op.code.name == "FULLY_CONNECTED"]
    one_fault, _ = edited(sound, "FULLY_CONNECTED", widths.index(30), rescale(1.01))
    assert (
        "Not audited: the graph structure of serving_default/known," in lab.passes(source, known, model=one_fault).out
    )
    two_faults, name = edited(one_fault, "FULLY_CONNECTED", widths.index(32), drop_activation)
    outcome = lab.diff(source, known, model=two_faults)
    assert outcome.status == 1 and re.search(f"{name}, .* has the wrong graph structure", outcome.out)


@pytest.mark.parametrize("flag", ["--audit", "--noaudit"])
def test_a_bug_does_not_make_its_own_output_inconclusive(lab, tf, flag):
    def source_of(sign):
        return lab.save(lambda x: {"y": tf.nn.relu(x @ weights(32, 64)) @ (sign * weights(64, 40)) + 20}, x=[1, 32])

    source, flags = source_of(1), [flag, "--input_ranges=x=-1:1"]
    for wrong in (lab.convert(source_of(-1), INT8), lab.convert(source, INT8, "--input_ranges=x=-0.05:0.05")):
        assert "more noise than rounding explains" in lab.fails("mismatch", source, *flags, model=wrong).out


def test_an_inconclusive_output_without_an_audit_does_not_pass(lab):
    source = lab.save(lambda x: {"y": x @ weights(40, 3) + 1013}, x=[1, 40])
    ranges, model = "--input_ranges=x=-1:1", lab.convert(source, INT8, "--input_ranges=x=-1:1")
    assert "y is not verified" in lab.fails("vacuous", source, ranges, "--noaudit", model=model).out
    assert lab.passes(source, ranges, model=model).report["runs"][0]["outputs"][0]["unmeasured"]
    (file := lab.folder / "halved.py").write_text("def run(inputs):\n    return inputs['x'][:, :3] / 2 + 1013\n")
    lab.fails("vacuous", None, ranges, f"--py_srcs={file}", "--reference_function=halved:run", model=model)


@pytest.mark.parametrize("quantization", ["dynamic", "int8"])
@pytest.mark.parametrize("kind", ["while", "if"])
def test_ops_inside_control_flow(lab, tf, quantization, kind):
    def step(x, seed=0):
        return tf.tanh(x @ weights(40, 40, seed=seed))

    def call(x):
        if kind == "if":
            return {"y": tf.cond(x[0, 0] > 0, lambda: step(x), lambda: step(x, 1))}
        return {"y": tf.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, step(y)), (0, x))[1]}

    source = lab.save(call, x=[1, 40])
    sound = lab.convert(source, f"--quantization={quantization}")
    assert_whole(lab.passes(source, model=sound))
    model, name = edited(sound, "FULLY_CONNECTED", 0, rescale(1.01))
    assert name.startswith("Subgraph#") and name in lab.fails("mismatch", source, model=model).out


@pytest.mark.parametrize("flags", [[], [INT8]], ids=["no flags", "int8"])
def test_a_source_with_fake_quant(lab, tf, flags):
    def rounded(x, bound, **more):
        return tf.quantization.fake_quant_with_min_max_args(x, *bound, **more)

    def call(x):
        for seed in range(2):
            kernel = rounded(weights(16, 16, seed=seed), (-0.5, 0.5), narrow_range=True)
            x = tf.nn.relu6(rounded(x, (-1, 6)) @ kernel + weights(1, 16)[0] / 4)
        return {"y": rounded(x, (0, 6)), "scaled": rounded(rounded(x @ kernel, (-4, 4)) * 0.3, (-2, 2))}

    source = lab.save(call, x=[3, 16])
    sound = lab.convert(source, *flags)
    assert_whole(lab.passes(source, model=sound))

    # Without flags the weights stay float32, and are quantized as the model runs.
    model, _ = (
        edited(sound, "FULLY_CONNECTED", 0, rescale(1.01))
        if flags
        else edited(sound, "QUANTIZE", 1, halve_first_weight)
    )
    outcome = lab.fails("mismatch", source, "--delegate=none", model=model)
    assert re.search("FULLY_CONNECTED, .* has a wrong constant", outcome.out)


def test_constants_that_were_folded_differently_are_no_bug_but_other_ones_are(lab, tf):
    def source_of(kernel, gain):
        return lab.save(lambda x: {"y": tf.abs(x @ kernel) * gain if gain else tf.abs(x @ kernel)}, x=[1, 40])

    source = source_of(weights(40, 30), 2.0)
    sound, wrong = (
        lab.convert(source_of(weights(40, 30) * gain, None), "--quantization=float16") for gain in (2, 2.02)
    )
    assert "different ops, and no matching constant" in lab.passes(source, model=sound).out
    lab.fails("mismatch", source, model=wrong)


def test_a_wrong_weight_fails_although_other_ops_differ_from_the_float_models(lab, tf):
    def source_of(gain, shift):
        return lab.save(lambda x: {"y": shift(tf.tanh(x @ (weights(40, 30) * gain)))}, x=[1, 40])

    source = source_of(1, lambda y: y + 0.25)
    sound, wrong = (
        lab.convert(source_of(gain, lambda y: tf.negative(-0.25 - y)), "--quantization=dynamic") for gain in (1, 1.01)
    )
    assert "SUB" in lab.passes(source, model=sound).out
    assert re.search("FULLY_CONNECTED, .* has a wrong constant", lab.fails("mismatch", source, model=wrong).out)


def test_state_that_leaks_is_a_bug_whatever_the_sqnr(lab, tf):
    def leaking(share):
        module = tf.Module()
        module.last = tf.Variable(tf.zeros([1, 30]))

        def call(x):
            y = x @ weights(40, 30) + share * module.last
            module.last.assign(y)
            return {"y": y}

        return lab.save(call, module, x=[1, 40])

    model = lab.convert(leaking(0.02), "--quantization=dynamic")
    source = lab.save(lambda x: {"y": x @ weights(40, 30)}, x=[1, 40])
    assert "state" in lab.fails("mismatch", source, model=model, diagnose=True).out
    lab.passes(source, "--noaudit", model=model)


def test_ruin_by_rounding_is_reported_as_that(lab, tf):
    source = lab.save(lambda x: {"y": tf.concat([x * 1000, x], 1)[:, 9:] * 2.0}, x=[1, 9])
    outcome = lab.fails("mismatch", source, INT8)
    assert "The loss comes from rounding" in outcome.out and audits(outcome)[0]["passed"]


def test_blockwise_weights(lab, cli):
    kernel = weights(64, 16).T.copy()
    scales = (np.abs(kernel).reshape(16, 2, 32).max(-1) / 7).astype("float16")

    def blockwise(stored_scales):
        def change(tables, operator, tensors):
            codes = np.round(kernel / np.repeat(scales.astype("float32"), 32, 1)).astype("int8").view("uint8").ravel()
            tensor = tensors[operator.inputs[1]]
            tensor.type = schema.TensorType.INT4
            tables.buffers[tensor.buffer].data = codes[::2] & 15 | codes[1::2] << 4
            details = table("BlockwiseQuantization", scales=len(tensors), zeroPoints=-1, blockSize=32)
            kind = schema.QuantizationDetails.BlockwiseQuantization
            tensor.quantization = table("QuantizationParameters", detailsType=kind, details=details)
            half = schema.TensorType.FLOAT16
            tensors.append(table("Tensor", shape=[16, 2], type=half, buffer=len(tables.buffers), name="scales"))
            tables.buffers.append(table("Buffer", data=stored_scales.ravel().view("uint8")))

        return edited(plain, "FULLY_CONNECTED", 0, change)[0]

    plain = lab.convert(lab.save(lambda x: {"y": x @ kernel.T}, x=[2, 64]))
    flags = [f"--reference_tflite_model={plain}", "--min_sqnr_db=10"]
    outcome = lab.passes(None, *flags, model=blockwise(scales))
    assert_whole(outcome)
    assert outcome.report["quantized_kernels"] == {"FULLY_CONNECTED (int4 weights)": 1}
    assert '"block_size": 32' in cli("analyze", blockwise(scales), "--format=json").out
    assert "left in float" in cli("contract", blockwise(scales), "--fully_quantized").out
    assert "wrong constant" in lab.fails("mismatch", None, *flags, model=blockwise(scales * np.float16(1.1))).out


def test_16_bit_kernels_that_interpolate_raise_no_alarm(lab, tf):
    def call(x):
        return {"large": tf.image.resize(x, [7, 9]), "smooth": tf.nn.gelu(4 * x), "root": tf.math.rsqrt(x + 3)}

    assert_whole(lab.passes(lab.save(call, x=[1, 4, 5, 3]), "--quantization=int16x8"))


@pytest.mark.parametrize(("high", "is_sound"), [(1.4, True), (0.11, False)])
def test_values_within_a_step_may_be_equal_and_no_others(lab, tf, high, is_sound):
    """The kernel resolves 1/256, which is nine steps of the narrower range."""
    source = lab.save(lambda x: {"same": tf.equal(x, 0.1), "x": x * 2}, x=[500])
    outcome = lab.diff(
        source,
        INT8,
        f"--input_ranges=x=0:{high}",
        "--delegate=none",
        "--allow_constant_outputs",
        "--max_mismatch_fraction=same=1",
    )
    assert [audit["passed"] for audit in audits(outcome)] == [is_sound], outcome.text
