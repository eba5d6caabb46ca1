"""Real faults of TensorFlow 2.22 and LiteRT 2.4.1."""

import json

import numpy as np
import pytest
from editing import weights

from tflite_testing._options.table import ModelOptions, SourceOptions
from tflite_testing._reference.repeatability import RandomOutput, explain_randomness
from tflite_testing._reference.request import ReferenceRequest

KINDS_OF_FINDING = {"reverse_no_axes": "run", "maximum_broadcast_zeros": "convert"}
NAMES = [
    *("l2norm_all_axes", "transpose_self_matmul", "div_by_const_zero", "nms_padded_output", "reverse_no_axes"),
    *("maximum_broadcast_zeros", "softplus_large", "exp_nan", "ok_conv_roundoff", "ok_maximum_of_double"),
]


@pytest.mark.parametrize("name", NAMES)
def test_shared_bugs_are_caught_and_controls_pass(lab, shared_samples, name):
    cases = {case["name"]: case for case in json.loads((shared_samples / "faults" / "cases.json").read_text())}
    assert sorted(cases) == sorted(NAMES)
    case, source = cases[name], shared_samples / "faults" / f"{name}.pb"
    if case["kind"] == "control":
        lab.passes(source)
        return
    outcome = lab.fails(KINDS_OF_FINDING.get(name, "mismatch"), source, f"--input_kinds={case['input_kind']}")
    red = [run["delegate"] for run in outcome.report["runs"] if run["findings"]]
    assert red == {"both": ["none", "xnnpack"], "xnnpack": ["xnnpack"], "converter": []}[case["kernels"]]


def test_large_magnitudes_expose_softplus_and_the_finding_names_the_kind(lab):
    source = lab.save(lambda x: {"y": lab.tf.nn.softplus(x)}, x=[12])
    lab.passes(source)
    assert "Worst: edge sample" in lab.fails("mismatch", source, "--input_kinds=edge").out
    lab.passes(source, "--input_kinds=Edge, nonfinite", "--input_ranges=x=-20:20")


def test_a_native_crash_is_a_finding(lab):
    source = lab.save(lambda x: {"y": lab.tf.raw_ops.ReverseV2(tensor=x, axis=lab.tf.zeros([0], "int32"))}, x=[3, 2])
    assert "SIGSEGV" in lab.fails("run", source).out


def test_a_hang_is_a_finding(lab):
    def count_by(step):
        def loop(x):
            return {"y": lab.tf.while_loop(lambda v: v < 3.0, lambda v: [v + lab.tf.abs(x) * step + step], [x])[0]}

        return lab.save(loop, x=[])

    endless = lab.convert(count_by(-1e-30))
    outcome = lab.fails("run", count_by(1.0), "--run_timeout=1", "--delegate=none", model=endless)
    assert "gave no answer in 1 seconds" in outcome.out


def test_a_depthwise_convolution_that_reads_past_its_single_scale(lab, tf):
    source = lab.save(
        lambda x: {"y": tf.nn.depthwise_conv2d(x, weights(3, 3, 256, 1), [1] * 4, "SAME")}, x=[1, 4, 4, 256]
    )
    lab.passes(source, "--delegate=none", model=(by_channel := lab.convert(source, "--quantization=dynamic")))
    converter = tf.lite.TFLiteConverter.from_saved_model(str(source))
    converter.optimizations, converter._experimental_disable_per_channel = [tf.lite.Optimize.DEFAULT], True
    (by_tensor := lab.folder / "by_tensor.tflite").write_bytes(converter.convert())
    failed = lab.fails("mismatch", source, "--delegate=none", model=by_tensor, diagnose=True)
    assert failed.report["runs"][0]["diagnosis"]["known_fault"] == "dynamic-depthwise-single-scale"

    # Whether two runs differ depends on what the heap holds.
    changing = [RandomOutput("serving_default", "y", "random sample 0", 1.0, (), seeded=False)]
    for file, is_known in ((by_tensor, True), (by_channel, False)):
        request = ReferenceRequest(SourceOptions(), models=ModelOptions(tflite_model=file, reference_tflite_model=file))
        text = explain_randomness(changing, request, several_signatures=False)
        assert "dropout" not in text and ("dynamic-depthwise-single-scale" in text) == is_known


def test_a_float16_file_whose_sums_cancel_passes_against_itself(lab, tf):
    def net(x):
        large = tf.nn.relu(x @ weights(16, 256) / 100 + 300)
        return {"y": large @ np.concatenate([weights(128, 64), -weights(128, 64)])}

    passed = lab.passes(None, model=lab.convert(lab.save(net, x=[1, 16]), "--quantization=float16"))
    assert "numerical sensitivity explains" in passed.out


def test_a_suppression_of_clipped_boxes_repeats_an_empty_one(lab, tf):
    def save(drops_empty):
        def net(corners, scores):
            boxes = tf.clip_by_value(tf.concat([corners, corners + 2], 1), -2, 2)
            is_empty = tf.reduce_any(boxes[:, :2] == boxes[:, 2:], 1)
            scores = tf.where(is_empty, -1.0, scores) if drops_empty else scores
            chosen, count = tf.raw_ops.NonMaxSuppressionV4(
                boxes=boxes,
                scores=scores,
                max_output_size=4,
                iou_threshold=0.5,
                score_threshold=0.0,
                pad_to_max_output_size=True,
            )
            return {"chosen": tf.where(tf.range(4) < count, chosen, -1)}

        return lab.save(net, corners=[6, 2], scores=[6])

    assert "suppression-repeats-empty-box" in lab.fails("mismatch", save(False), "--delegate=none", diagnose=True).out
    lab.passes(save(True), "--delegate=none")
    unpadded = lab.save(
        lambda x, s: {"y": tf.image.non_max_suppression(tf.nn.relu(x), s, 6, 0.5, 0.0)}, x=[6, 4], s=[6]
    )
    assert "known bug" not in lab.fails("mismatch", unpadded, "--delegate=none", diagnose=True).out


def test_the_norm_of_a_single_row_has_lost_only_its_epsilon(lab, tf):
    source = lab.save(lambda x: {"y": x / tf.sqrt(tf.reduce_sum(tf.square(x)) + 1e-6)}, x=[1, 8])
    found = lab.fails("mismatch", source, "--delegate=none", diagnose=True).report["runs"][0]["diagnosis"]
    assert found["known_fault"] == "l2-norm-epsilon-dropped"
