"""Quantizing with ai-edge-quantizer."""

import json

import numpy as np
import pytest
from editing import edited, rescale, weights

RULE = {
    "regex": "second",
    "operation": "FULLY_CONNECTED",
    "algorithm_key": "min_max_uniform_quantize",
    "op_config": {
        "weight_tensor_config": {"num_bits": 8, "symmetric": True, "granularity": "CHANNELWISE", "dtype": "INT"},
        "compute_precision": "INTEGER",
    },
}


@pytest.fixture
def source(lab, tf):
    def model(x):
        hidden = tf.tanh(tf.matmul(x, weights(64, 64), name="first"))
        return {"y": tf.tanh(tf.matmul(hidden, weights(64, 32, seed=1), name="second"))}

    return lab.save(model, x=[1, 64])


@pytest.mark.parametrize(
    ("recipe", "kernel"),
    [
        (" Dynamic_wi4b32_afp32 ", "FULLY_CONNECTED (int4 weights)"),
        ("weight_only_wi8_afp32", "DEQUANTIZE (int8 weights)"),
        ("static_wi8_ai16", "FULLY_CONNECTED (int16)"),
    ],
)
def test_a_recipe_is_applied_and_audited(lab, source, recipe, kernel):
    outcome = lab.passes(source, f"--quantization_recipe={recipe}", "--conversion_mode=mlir-quant")
    assert outcome.report["quantized_kernels"][kernel] == 2 and f"2 {kernel}" in outcome.out
    assert all(run["audit"]["constants"] >= 2 and run["audit"]["wiring"] for run in outcome.report["runs"])


def test_a_wrong_scale_in_its_model_fails(lab, source):
    model = lab.convert(source, "--quantization_recipe=dynamic_wi8_afp32")
    assert "LSB" in lab.fails("mismatch", source, model=edited(model, "FULLY_CONNECTED", 1, rescale(1.05))[0]).out


def test_a_file_and_float_layers_choose_the_ops(lab, source):
    (file := lab.folder / "my récipe.json").write_bytes(json.dumps([RULE], indent=1).encode("utf-8-sig"))
    by_file = lab.convert(source, f"--quantization_recipe={file}")
    by_layer = lab.convert(source, "--quantization_recipe=dynamic_wi8_afp32", "--float_layers=first")
    assert by_file.read_bytes() == by_layer.read_bytes()
    assert lab.passes(source, model=by_file).report["quantized_kernels"] == {"FULLY_CONNECTED (int8 weights)": 1}


def test_calibration_spans_every_sample_also_of_a_graph_without_signatures(convert, write_graph, tmp_path):
    graph = write_graph(lambda v1: v1.matmul(v1.placeholder("float32", [1, 8], "x"), weights(8, 4), name="y"))
    samples = np.ones((20, 1, 8), "f")
    samples[7] = 51
    np.save(tmp_path / "x.npy", samples)
    model = convert(graph, "--quantization_recipe=static_wi8_ai8", f"--calibration_data={tmp_path / 'x.npy'}")
    ((_, signature),) = model.signatures().items()
    assert signature.inputs["x"].real_range() == pytest.approx((0, 51)) and list(signature.outputs) == ["y"]
    assert "no effect" not in model.printed


@pytest.mark.parametrize("algorithm", ["OCTAV", "GPTQ", "OSCAR"])
def test_calibration_spans_every_sample_with_any_algorithm(convert, source, tmp_path, algorithm):
    activations = {"activation_tensor_config": {"num_bits": 8, "symmetric": False, "dtype": "INT"}}
    static = RULE | {"regex": ".*", "operation": "*", "op_config": RULE["op_config"] | activations}
    other = RULE | {"regex": "second", "algorithm_key": algorithm}
    (tmp_path / "recipe.json").write_text(json.dumps([static, other]))
    samples = np.random.default_rng(0).uniform(0, 1, (20, 1, 64)).astype("float32")
    samples[7, 0, 0] = 51
    np.save(tmp_path / "x.npy", samples)
    flags = f"--quantization_recipe={tmp_path / 'recipe.json'}", f"--calibration_data={tmp_path / 'x.npy'}"
    model = convert(source, *flags)
    assert model.signatures()["serving_default"].inputs["x"].real_range() == pytest.approx((0, 51))
    dense = [model.tensors_of(op, op.inputs[:2]) for op in model.all_ops() if op.code.name == "FULLY_CONNECTED"]
    assert [[tensor.dtype for tensor in inputs] for inputs in dense] == [["int8", "int8"], ["float32", "int8"]]
    if algorithm != "OCTAV":  # Without their statistics, these two would round as min-max does.
        (tmp_path / "recipe.json").write_text(json.dumps([static, RULE]))
        assert bytes(convert(source, *flags).content) != bytes(model.content)


def test_a_ruinous_recipe_gets_a_workaround(lab, source):
    out = lab.fails(
        "mismatch", source, "--quantization_recipe=dynamic_wi4_afp32", "--min_sqnr_db=35", diagnose=True
    ).out
    assert (
        "(tested): a different conversion (without --quantization_recipe) passes" in out
        and "--quantization=dynamic" in out
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"[{", "is not a valid recipe"),
        (b"[]", "is empty"),
        (b'[{"regex": ".*"}]', "it lacks 'operation'"),
        (b"7", "JSON list"),
    ],
)
def test_a_bad_file_is_refused(refused, source, tmp_path, content, words):
    (tmp_path / "recipe.json").write_bytes(content)
    assert words in refused(source, f"--quantization_recipe={tmp_path / 'recipe.json'}")


def test_a_misspelt_value_is_not_passed_over(refused, source, tmp_path):
    text = json.dumps([RULE, RULE | {"operation": "*"}]).rpartition("CHANNELWISE")
    (tmp_path / "recipe.json").write_text(f"{text[0]}channelwise{text[2]}")
    assert "supports the settings of rule 2 of" in refused(source, f"--quantization_recipe={tmp_path / 'recipe.json'}")


def test_a_wrong_name_and_a_second_quantization_are_refused(refused, source):
    assert "dynamic_wi8_afp32" in refused(source, "--quantization_recipe=dynamic_wi8_afp23")
    for flag in ("--quantization=int8", "--inference_type=int8"):
        assert "Leave out --quantization" in refused(source, "--quantization_recipe=dynamic_wi8_afp32", flag)


@pytest.mark.parametrize("shape", [[], [5], [None, 3], [None, None]], ids=str)
def test_an_embedding_gets_a_scale_for_each_row(lab, tf, shape):
    rows = weights(200, 32)
    rows[-1] *= 1000  # With one scale, all other rows would be 0.
    source = lab.save(lambda ids: {"y": tf.sin(tf.gather(rows, ids, name="words"))}, ids=(shape, "int32"))
    outcome = lab.passes(source, "--quantization_recipe=dynamic_wi8_afp32", "--min_sqnr_db=40")
    assert outcome.report["quantized_kernels"] == {"EMBEDDING_LOOKUP (int8 weights)": 1}
    assert outcome.report["runs"][0]["audit"]["constants"] == 1 and "Not audited" not in outcome.out
    left = lab.passes(source, "--quantization_recipe=dynamic_wi8_afp32", "--float_layers=words")
    assert left.report["kernels"] == {"GATHER": 1, "SIN": 1}
