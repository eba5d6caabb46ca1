"""The audit reads sparse and rotated weights, and names the bugs of a bias."""

import json
import re

import numpy as np
import pytest
from editing import edited, rescale, weights
from test_audit import INT8, assert_whole, flip_one_byte

from tflite_testing._tflite.flatbuffer import Flatbuffer


@pytest.mark.parametrize("blocks", [1, 4], ids=["single weights", "blocks"])
@pytest.mark.parametrize("half", [True, False], ids=["float16", "dynamic"])
def test_sparse_weights(lab, tf, half, blocks):
    kernel = weights(64, 32) * np.repeat(weights(64 // blocks, 32, seed=1) > 0.1 * blocks**0.5, blocks, 0)
    if half:
        source = lab.save(lambda x: {"y": tf.nn.conv2d(x, kernel[None, None], 1, "SAME")}, x=[1, 2, 2, 64])
    else:
        kernel = weights(64, 32) * np.repeat(weights(4, 32, seed=blocks) > 0.3, 16, 0)
        source = lab.save(lambda x: {"y": x @ kernel}, x=[2, 64])
    converter = tf.lite.TFLiteConverter.from_saved_model(str(source))
    converter.optimizations = [tf.lite.Optimize.DEFAULT, tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    converter.target_spec.supported_types = [tf.float16] if half else []
    (model := lab.folder / "sparse.tflite").write_bytes(converter.convert())
    graph = Flatbuffer.read(model).root.Subgraphs(0)
    assert any(graph.Tensors(index).Sparsity() for index in range(graph.TensorsLength()))
    flags = [] if half else ["--delegate=none"]
    assert_whole(lab.passes(source, *flags, model=model))
    reader = ("DENSIFY", 0, flip_one_byte(0)) if half else ("FULLY_CONNECTED", 0, flip_one_byte(1))
    assert "wrong constant" in lab.fails("mismatch", source, "--delegate=none", model=edited(model, *reader)[0]).out


@pytest.mark.parametrize("algorithm", ["HADAMARD_ROTATION", "DECOMPOSED_HADAMARD_ROTATION"])
def test_rotated_weights(lab, tf, algorithm):
    weight_config = {"num_bits": 8, "symmetric": True, "granularity": "CHANNELWISE", "dtype": "INT"}
    config = {"weight_tensor_config": weight_config, "compute_precision": "INTEGER", "skip_checks": True}
    rule = {"regex": ".*", "operation": "FULLY_CONNECTED", "algorithm_key": algorithm, "op_config": config}
    (recipe := lab.folder / "recipe.json").write_text(json.dumps([rule]))
    source = lab.save(lambda x: {"y": tf.tanh(x @ weights(48, 32)) @ weights(32, 8)}, x=[3, 48])
    model = lab.convert(source, f"--quantization_recipe={recipe}")
    assert len(Flatbuffer.read(model).all_ops()) > 3
    outcome = lab.passes(source, model=model)
    assert_whole(outcome)
    assert outcome.report["runs"][0]["audit"]["constants"] == 2
    wrong, name = edited(model, "FULLY_CONNECTED", -1, rescale(1.02))
    assert re.search(f"{name}, .* wrong constant", lab.fails("mismatch", source, "--delegate=none", model=wrong).out)


@pytest.fixture
def two_convolutions(lab, tf):
    def source_of(first, second):
        def call(x):
            x = tf.nn.relu(tf.nn.conv2d(x, weights(1, 1, 8, 8), 1, "SAME") + first)
            return {"y": tf.nn.conv2d(x, 3 * weights(1, 1, 8, 8, seed=1), 1, "SAME") + second}

        return lab.save(call, x=[1, 2, 2, 8])

    return source_of


def test_a_bias_in_another_scale_is_a_bug_in_the_file(lab, two_convolutions):
    def double_the_scale(tables, operator, tensors):
        buffer = tables.buffers[tensors[operator.inputs[2]].buffer]
        buffer.data = (buffer.data.view("int32") * 2).view("uint8")
        rescale(0.5, 2)(tables, operator, tensors)

    source = two_convolutions(weights(1, 8)[0], weights(1, 8, seed=1)[0])
    model, name = edited(lab.convert(source, INT8), "CONV_2D", 1, double_the_scale)
    for reference in (source, None):
        flags = ["--delegate=none"] + ([] if reference else [f"--reference_tflite_model={model}"])
        outcome = lab.fails("mismatch", reference, *flags, model=model, diagnose=True)
        assert re.search(f"{name}, .* has its bias in the wrong scale", outcome.out)
        assert outcome.report["runs"][0]["diagnosis"]["cause"] == "conversion"


def test_a_saturated_bias_is_no_clipping(lab, two_convolutions):
    def saturate(tables, operator, tensors):
        buffer = tables.buffers[tensors[operator.inputs[2]].buffer]
        buffer.data = np.append(buffer.data.view("int32")[:-1], np.int32(2**31 - 1)).view("uint8")

    first, second = weights(1, 8)[0], weights(1, 8, seed=1)[0]
    model, name = edited(lab.convert(two_convolutions(first, second), INT8), "CONV_2D", 1, saturate)
    source = two_convolutions(first, np.append(second[:-1], np.float32(1e9)))
    out = lab.fails("mismatch", source, "--delegate=none", model=model).out
    assert re.search(f"{name}, .* has a saturated bias: .* 1 value at the limit of int32", out)
    assert "computes a wrong result" not in out


def test_a_wrong_bias_is_compared_with_the_ops_own(lab, two_convolutions):
    """The wrong bias is nearer to the next op's than to its own."""
    ones = np.ones(8, "float32")
    model = lab.convert(two_convolutions(0.8 * ones, 0.9 * ones), INT8)
    out = lab.fails("mismatch", two_convolutions(0.25 * ones, 0.9 * ones), "--delegate=none", model=model).out
    assert re.search(r"Op#1 CONV_2D, .* wrong constant.*\n.*expected 0.25,", out)
