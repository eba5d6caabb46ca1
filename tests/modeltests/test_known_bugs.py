"""Real faults of TensorFlow 2.22 and LiteRT 2.4.1."""

import json

import pytest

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
