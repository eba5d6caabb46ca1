"""A lost signal fails at any SQNR, and correct rounding does not."""

import re
from pathlib import Path

import numpy as np
import pytest
from editing import weights
from on_host import compile_library

INT8 = "--quantization=int8"


def attention(tf, x, penalty):
    scores = tf.matmul(x @ weights(8, 8), 2 * x @ weights(8, 8, seed=1), transpose_b=True)
    return {"y": x + 0.1 * tf.nn.softmax(scores + penalty) @ x}


def test_attention_that_is_lost_to_a_constant_mask(lab, tf):
    def source_of(fill):
        return lab.save(lambda x: attention(tf, x, np.triu(np.full((6, 6), fill, "float32"), 1)), x=[6, 8])

    lab.passes(source_of(-12), INT8)
    outcome = lab.fails("mismatch", source_of(-1e9), INT8, "--delegate=none", diagnose=True)
    (run,) = outcome.report["runs"]
    assert re.search(r"Op#\d+ ADD, .* loses its whole signal", outcome.out) and run["outputs"][0]["verdict"] == "match"
    assert run["audit"]["passed"] and run["diagnosis"]["cause"] == "quantization" and run["diagnosis"]["float_layers"]
    assert "shrink" not in outcome.out.lower() and "conversion is correct" not in outcome.out


def test_attention_that_follows_only_its_mask_input(lab, tf):
    source = lab.save(lambda x, pad: attention(tf, x, -1e4 * tf.cast(pad, "float32")), x=[6, 8], pad=([6], "int32"))
    random = np.random.default_rng(0)
    pad = np.int32(np.arange(6) >= random.integers(2, 7, (20, 1)))
    np.savez(data := lab.folder / "data.npz", x=random.uniform(-1, 1, (20, 6, 8)).astype("float32"), pad=pad)
    flags = [INT8, f"--calibration_data={data}", f"--input_data={data}", "--delegate=none"]
    assert "loses its whole signal" in lab.fails("mismatch", source, *flags).out


def test_a_saturated_gate_and_rare_scores_lose_nothing(lab, tf):
    def call(x):
        h = x @ weights(8, 8)
        return {"y": h * tf.sigmoid(h + 12) + tf.sigmoid(h - 11)}

    assert lab.passes(lab.save(call, x=[4, 8]), INT8).report["runs"][0]["audit"]["not_audited"] == []


def test_kernels_that_each_round_correctly(lab, tf):
    def call(x):
        for seed in range(8):
            x = tf.nn.silu(x @ (2 * weights(32, 32, seed=seed)))
        rare = tf.sigmoid(x @ (weights(32, 12) / 30) - 6.24)
        return {"y": tf.concat([tf.sigmoid(x @ weights(32, 4)), rare], 1)}

    model = lab.convert(lab.save(call, x=[16, 32]), INT8)
    flags = [f"--reference_tflite_model={model}", "--input_ranges=x=-1:1"]
    lab.fails("mismatch", None, *flags, "--noaudit", model=model)
    assert "by rounding alone" in lab.passes(None, *flags, model=model).out
    outcome = lab.fails("mismatch", None, *flags, "--min_sqnr_db=60", model=model, diagnose=True)
    assert outcome.report["runs"][1]["diagnosis"]["cause"] == "quantization" and "at fault" not in outcome.out


def test_a_wrong_float_kernel_among_quantized_ones_is_not_rounding(lab):
    library = compile_library(Path(__file__).parents[1] / "devices/negating_delegate.c", lab.folder / "libNegate.so")
    source = lab.save(lambda x: {"y": -abs(x @ weights(40, 40)) @ weights(40, 30)}, x=[1, 40])
    model = lab.convert(source, "--quantization=dynamic")
    flags = [f"--reference_tflite_model={model}", f"--delegate={library}"]
    lab.passes(None, *flags, model=model)
    outcome = lab.fails("mismatch", None, *flags, "--delegate_options=gain=3", model=model, diagnose=True)
    assert outcome.report["runs"][-1]["diagnosis"]["cause"] == "delegate"


@pytest.mark.parametrize("order", [1, -1], ids=["sorted", "reversed"])
def test_rows_of_a_top_k_in_separate_outputs(lab, tf, order):
    def source_of(step):
        def call(x):
            scores, indices = tf.math.top_k(x @ weights(40, 400), 16)
            return {"scores": scores, "rows": tf.gather(weights(400, 2), indices[:, ::step])}

        return lab.save(call, x=[2, 40])

    outcome = lab.diff(source_of(1), "--noaudit", model=lab.convert(source_of(order), "--quantization=dynamic"))
    assert (outcome.status, "changed places" in outcome.out) == ((0, True) if order == 1 else (1, False)), outcome.text


def test_constant_outputs_of_a_file_against_itself(lab, tf):
    def call(x):
        return {"y": tf.sigmoid(tf.nn.relu(x @ weights(16, 16)) @ weights(16, 1) / 10 - 12)}

    source = lab.save(call, x=[1, 16])
    model = lab.convert(source, INT8)
    itself = f"--reference_tflite_model={model}"
    assert "constant in the reference" in lab.passes(None, itself, model=model).out
    lab.fails("vacuous", None, itself, "--noaudit", model=model)


def test_an_int8_division_by_zero_on_a_sample_for_which_the_source_has_no_value(lab, tf):
    def call(ids):
        is_word = tf.cast(ids > 0, "float32")[..., None]
        return {"y": tf.reduce_sum(tf.gather(weights(50, 8), ids) * is_word, 1) / tf.reduce_sum(is_word, 1)}

    assert "no finite output" in lab.passes(lab.save(call, ids=([1, 12], "int32")), INT8).out


def test_an_int8_comparison_may_round_its_operands_to_one_value(lab, tf):
    for threshold in (0.1, 0.3, 0.6):
        source = lab.save(lambda x, limit=threshold: {"alarm": x * x > limit, "error": x * x}, x=[2000])
        assert all(run["audit"]["passed"] for run in lab.passes(source, INT8).report["runs"])
