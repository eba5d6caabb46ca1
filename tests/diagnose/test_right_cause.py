"""Failures whose cause is easy to mistake for another."""

import dataclasses
import struct

import numpy as np
import pytest
from editing import edited, scale_weights, weights

from tflite_testing._core.binding import bind
from tflite_testing._devices.host.devices import BuiltinKernels, Xnnpack
from tflite_testing._diagnose.case import FailingCase
from tflite_testing._frameworks.tensorflow.converter_errors import summarize
from tflite_testing._tflite.flatbuffer import Flatbuffer, schema
from tflite_testing._tflite.layer_names import layer_of_tensor


def diagnosis_of(lab, source, *flags, model=None, kind="mismatch"):
    outcome = lab.fails(kind, source, "--delegate=none", *flags, model=model, diagnose=True)
    return outcome.report["runs"][0]["diagnosis"], outcome.text


def like_op(position):
    """Gives an op the type and the options of another."""

    def change(tables, operator, tensors):
        like = tables.subgraphs[0].operators[position]
        operator.opcodeIndex = like.opcodeIndex
        operator.builtinOptions, operator.builtinOptionsType = like.builtinOptions, like.builtinOptionsType

    return change


@pytest.mark.parametrize("kernel", ["MAXIMUM", "MINIMUM"])
def test_a_wrong_result_that_equals_another_keeps_the_blame(bench, tf, kernel):
    def model(x):
        first, second = tf.sin(x), tf.cos(3 * x[::-1])
        return tf.maximum(first, second) * tf.exp(tf.minimum(first, second))

    source = bench.graph(model, (16,))
    right = bench.convert(source)
    ops = {op.code.name: op.index for op in Flatbuffer.read(right).ops(0)}
    other = "MINIMUM" if kernel == "MAXIMUM" else "MAXIMUM"
    found = bench.diagnose(source, edited(right, kernel, 0, like_op(ops[other]))[0])
    assert found.op.index == ops[kernel]


def test_an_op_that_reads_the_wrong_operand_keeps_the_blame(bench, tf):
    source = bench.graph(lambda x: tf.sin(x) - tf.cos(x), (16,))

    def read_twice(tables, operator, tensors):
        operator.inputs = [operator.inputs[0]] * 2

    assert bench.diagnose(source, edited(bench.convert(source), "SUB", 0, read_twice)[0]).op.kernel == "SUB"


def test_a_dense_layer_is_not_named_after_the_normalization_folded_into_it(lab, tf):
    def model(x):
        with tf.name_scope("norm"):
            x = x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-3) * (1 + weights(8)) + weights(
                8, seed=1
            )
        with tf.name_scope("dense"):
            hidden = tf.nn.bias_add(tf.matmul(x, weights(8, 8)), weights(8, seed=2))
        return {"y": tf.nn.gelu(hidden) + x}

    source = lab.save(model, x=[None, None, 8])
    right = lab.convert(source)
    wrong, _ = edited(right, "FULLY_CONNECTED", 0, scale_weights(1.5))
    assert diagnosis_of(lab, source, model=wrong)[0]["op"]["layer"] == "dense/MatMul"
    assert diagnosis_of(lab, None, f"--reference_tflite_model={right}", model=wrong)[0]["op"]["layer"] == "dense/MatMul"


def test_a_convolution_is_not_named_after_the_scale_folded_into_it(bench, tf):
    def model(x):
        x = tf.nn.conv2d(x, weights(2, 2, 3, 4), 1, "SAME", name="conv")
        return tf.sin(tf.multiply(x, 1 + weights(4), name="norm"))

    source = bench.graph(model, (1, 4, 4, 3))
    assert bench.diagnose(source, edited(bench.convert(source), "CONV_2D", 0, scale_weights(1.5))[0]).op.layer == "conv"


@pytest.mark.parametrize("main", ["dense/MatMul1", "dense/MatMul_2", "attention/einsum/Einsum"])
def test_a_fused_name_gives_the_layer_with_the_weights(main):
    assert layer_of_tensor(f"norm/mul_1;norm/add_1;{main}", "FULLY_CONNECTED") == main


def rotate_input_names(tables, operator, tensors):
    inputs = tables.signatureDefs[0].inputs
    for item, index in zip(inputs, np.roll([item.tensorIndex for item in inputs], 1), strict=True):
        item.tensorIndex = int(index)


@pytest.mark.parametrize("flags", [[], ["--quantization=int8"]], ids=["float", "int8"])
def test_swapped_inputs_are_named(lab, tf, flags):
    def model(a, b, c):
        return {"y": tf.tanh(a @ weights(8, 4)) + b @ weights(8, 4, seed=1) - c @ weights(8, 4, seed=2)}

    source = lab.save(model, a=[1, 8], b=[1, 8], c=[1, 8])
    found, text = diagnosis_of(lab, source, model=edited(lab.convert(source, *flags), "TANH", 0, rotate_input_names)[0])
    assert (found["cause"], found["op"]) == ("swapped inputs", None)
    assert "wrong constant" not in text


def test_inputs_are_not_swapped_if_that_fits_only_the_failing_sample(lab, tf):
    def save(limit):
        return lab.save(lambda a, b: {"y": tf.where(a > limit, -273.0, a + 2 * b)}, a=[1], b=[1])

    np.savez(lab.folder / "two.npz", a=np.float32([[1], [58]]), b=np.float32([[2], [70]]))
    found, _ = diagnosis_of(lab, save(55.0), f"--input_data={lab.folder / 'two.npz'}", model=lab.convert(save(60.0)))
    assert (found["cause"], found["op"]["kernel"]) == ("conversion", "GREATER")


def test_a_loop_with_two_wrong_results_is_named_though_one_equals_its_operand(lab, tf):
    def save(rows):
        def net(x):
            def step(count, scores, total):
                row = tf.gather(rows, count)
                return count + 1, scores + row, total + tf.cast(row, "int32")

            _, scores, total = tf.while_loop(lambda count, *_: count < 1, step, (0, 2 * x, tf.cast(x > 0, "int32")))
            return {"chances": tf.nn.softmax(scores), "total": total}

        return lab.save(net, x=[3])

    found, _ = diagnosis_of(lab, save([[1.0, 2, 3], [1, 1, 1]]), model=lab.convert(save([[0.0, 0, 0], [1, 1, 1]])))
    assert found["op"]["kernel"] == "GATHER"


def test_a_whole_number_on_a_moved_threshold_is_no_round_off(lab, tf):
    def save(limit):
        return lab.save(lambda x: {"y": x + tf.cast(x < limit, "float32")}, x=[1])

    np.savez(lab.folder / "two.npz", x=np.float32([[1], [1800]]))
    found, _ = diagnosis_of(
        lab, save(1800.0), f"--input_data={lab.folder / 'two.npz'}", model=lab.convert(save(3600.0))
    )
    assert found["op"]["kernel"] == "LESS"


def test_a_comparison_is_named_though_the_flags_after_it_equal_other_tensors(lab, tf):
    def save(limit):
        def net(count, total):
            is_over = tf.cast(count + 1 >= limit, "float32")
            return {"count": (count + 1) * (1 - is_over), "total": total * (1 - is_over)}

        return lab.save(net, count=[1], total=[1, 1])

    np.savez(lab.folder / "two.npz", count=np.float32([[1], [39]]), total=np.float32([[[3]], [[16]]]))
    found, _ = diagnosis_of(lab, save(40.0), f"--input_data={lab.folder / 'two.npz'}", model=lab.convert(save(41.0)))
    assert found["op"]["kernel"] == "GREATER_EQUAL"


def test_swapped_inputs_that_make_an_op_fail_are_named(lab, tf):
    def model(ids, kinds):
        return {"y": tf.gather(weights(50, 4), ids) + tf.gather(weights(2, 4), kinds)}

    source = lab.save(model, ids=((8,), "int32"), kinds=((8,), "int32"))
    wrong, _ = edited(lab.convert(source), "ADD", 0, rotate_input_names)
    found, _ = diagnosis_of(lab, source, "--input_ranges=ids=0:49", "--input_ranges=kinds=0:1", model=wrong, kind="run")
    assert found["cause"] == "swapped inputs"


def test_swapped_inputs_name_the_only_op_that_reads_them(lab, tf):
    source, wrong = (lab.save(one, a=[8], b=[8]) for one in (lambda a, b: {"y": a - b}, lambda a, b: {"y": b - a}))
    found, _ = diagnosis_of(lab, source, model=lab.convert(wrong))
    assert (found["cause"], found["op"]["kernel"]) == ("swapped inputs", "SUB")


def test_a_wrong_op_among_symmetric_inputs_is_no_swap(lab, tf):
    source, wrong = (lab.save(lambda a, b, one=one: {"y": one(a + b)}, a=[8], b=[8]) for one in (tf.tanh, tf.sin))
    found, _ = diagnosis_of(lab, source, model=lab.convert(wrong))
    assert (found["cause"], found["op"]["kernel"]) == ("conversion", "SIN")


@pytest.mark.parametrize(("ops", "is_random"), [("Erf, StatelessRandomNormalV2", True), ("Erf", False)])
def test_random_ops_that_do_not_convert_point_to_training_mode(ops, is_random):
    assert ("training=False" in summarize(f"TF Select ops: {ops}\n")) == is_random


@pytest.mark.parametrize("batch", [1, None])
def test_a_file_that_cannot_be_prepared_is_not_put_on_its_inputs(lab, tf, batch):
    def retype(tables, operator, tensors):
        tensors[operator.outputs[0]].type = schema.TensorType.INT32

    right = lab.convert(lab.save(lambda x: {"y": tf.tanh(x) * x}, x=[batch, 4]))
    text = lab.fails("run", None, model=edited(right, "TANH", 0, retype)[0]).text
    assert "TANH" in text
    assert "input_ranges" not in text


@pytest.mark.parametrize("name", ["Convolution2DTransposeBias", "Unheard"])
def test_an_op_that_only_xnnpack_has_is_named_as_that(lab, tf, name):
    def to_custom(tables, operator, tensors):
        code = tables.operatorCodes[operator.opcodeIndex]
        code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
        code.customCode, code.version = name, 1
        operator.inputs, operator.builtinOptions, operator.builtinOptionsType = operator.inputs[[2, 1, 3]], None, 0
        operator.customOptions = np.frombuffer(struct.pack("3i", 1, 2, 2), np.uint8)

    def model(x):
        return {"y": tf.nn.conv2d_transpose(x, weights(2, 2, 3, 4), [1, 6, 6, 3], 2) + weights(3)}

    source = lab.save(model, x=[1, 3, 3, 4])
    custom, _ = edited(lab.convert(source), "TRANSPOSE_CONV", 0, to_custom)
    text = lab.fails("run", None, model=custom).text
    assert ("Only XNNPACK" in text, "--host_custom_ops" in text) == (name != "Unheard", name == "Unheard")
    if name != "Unheard":
        lab.passes(source, "--delegate=xnnpack", model=custom)


def test_a_signature_without_outputs_is_tested_by_those_of_its_subgraph(lab, tf):
    def unlist(tables, operator, tensors):
        tables.signatureDefs[0].outputs = []

    def remove(tables, operator, tensors):
        tables.signatureDefs[0].outputs = tables.subgraphs[0].outputs = []

    source, other = (lab.save(lambda x, one=one: {"y": one(x)}, x=[4]) for one in (tf.tanh, tf.sin))
    right = lab.convert(source)
    model, _ = edited(right, "TANH", 0, unlist)
    assert "by tensor index" in lab.passes(source, model=model).text
    lab.fails("mismatch", other, model=model)
    assert "nothing to compare" in lab.refuses(None, model=edited(right, "TANH", 0, remove)[0])


def test_a_sum_with_its_inputs_scale_gets_no_advice_to_calibrate(lab, tf):
    source = lab.save(lambda x: {"y": tf.reduce_sum(x, 1)}, x=[1, 20, 8])
    found, text = diagnosis_of(lab, source, "--quantization=int8", "--experimental_new_quantizer=false")
    assert (found["op"]["kernel"], found["quantization"]) == ("SUM", "forced scale")
    assert "such samples" not in text
    assert "conversion is correct" not in text


@pytest.mark.parametrize("kernel", ["PACK", "CONCATENATION"])
def test_ids_that_share_a_scale_with_scores_are_named(lab, tf, kernel):
    def model(x):
        scores, ids = tf.math.top_k(tf.sigmoid(x @ weights(16, 100)), 10)
        return {"y": (tf.stack if kernel == "PACK" else tf.concat)([scores, tf.cast(ids, "float32")], 0)}

    found, _ = diagnosis_of(lab, lab.save(model, x=[1, 16]), "--quantization=int8")
    assert (found["op"]["kernel"], found["quantization"]) == (kernel, "forced scale")


def test_kernels_that_pass_the_audit_and_round_apart_are_not_at_fault(bench, tf):
    def model(x):
        for seed in range(12):
            x = tf.nn.silu(x @ (2 * weights(64, 64, seed=seed)))
        return x

    model = Flatbuffer.read(bench.convert(bench.graph(model, (256, 64)), "--quantization=int8"))
    signature, builtin = model.signatures()["serving_default"], BuiltinKernels()
    link = bind({signature.key: signature}, model.signatures()).links[signature.key]
    inputs = {"x": np.random.default_rng(0).uniform(-1, 1, (256, 64)).astype("float32")}
    expected, actual = (link.invoke(device.load(model).invoke, inputs) for device in (builtin, Xnnpack()))
    if np.array_equal(expected["y"], actual["y"]):
        pytest.skip("XNNPACK rounds like the builtin kernels on this processor")
    case = FailingCase(model, Xnnpack(), link, inputs, expected, actual, ("y",), quantized=True, min_sqnr_db=90)
    assert bench.diagnose_case(case, None).cause == "xnnpack"
    found = bench.diagnose_case(dataclasses.replace(case, kernel_audit="passed"), None)
    assert (found.cause, found.find("device_at_fault")) == ("quantization", None)


def test_an_op_that_the_converter_moved_a_transpose_past_explains_the_whole_error(bench, tf):
    source = bench.graph(lambda x: 1.0 - tf.transpose(x), (4, 4))
    found = bench.diagnose(source, bench.convert(bench.graph(lambda x: tf.transpose(x - 1.0), (4, 4))))
    assert (found.op.kernel, found.find("op_explains_a_part")) == ("SUB", None)


def test_random_flex_ops_get_a_note(lab, tf):
    def model(x):
        return {"y": x + tf.random.stateless_uniform([4], tf.cast(x[:2] * 9, "int32"))}

    assert "training=False" in lab.passes(lab.save(model, x=[4]), "--conversion_mode=with-flex").text


def test_audited_weights_are_not_called_suspect(lab, tf):
    first, second = weights(32, 32), weights(32, 32, seed=1)
    first[:, 0], second[0] = 0, 300  # The outliers multiply a zero, and only coarsen the other weights.
    source = lab.save(lambda x: {"y": tf.tanh(x @ first) @ second}, x=[1, 32])
    found, text = diagnosis_of(lab, source, "--quantization=dynamic")
    assert found["quantization"] == "weights"
    assert "rounded correctly" in text
    assert "look at its weights" not in text
