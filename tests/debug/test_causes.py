import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from tflite_testing._base.calls import Call
from tflite_testing._base.options import DeviceOptions
from tflite_testing._debug.diagnosis.case import Budget
from tflite_testing._devices.host.devices import BuiltinKernels


@pytest.fixture(scope="module")
def right_source(bench, tf):
    return bench.graph(lambda x: tf.tanh(x) * 2, (64,))


@pytest.fixture(scope="module")
def wrong(bench, tf, right_source):
    return bench.case(right_source, bench.convert(bench.graph(lambda x: tf.tanh(x) * 3, (64,))))


@pytest.mark.parametrize("with_source", [True, False])
def test_xnnpack_is_blamed_at_an_op_when_builtin_kernels_agree(bench, tf, with_source):
    source = bench.graph(lambda x: tf.exp(tf.sin(x) + 1, name="growth") * 2, (16,))
    inputs = {"x": np.float32([np.nan, *range(15)])}
    case = bench.case(source, bench.convert(source), inputs, "xnnpack")
    if np.isnan(case.actual["y"][0]):
        pytest.skip("XNNPACK keeps NaN on this processor")
    found = bench.diagnose_case(case, source if with_source else None)
    assert (found.cause, found.op.kernel, found.op.layer) == ("xnnpack", "EXP", "growth")


def test_a_wrong_conversion_is_not_blamed_on_xnnpack(bench, right_source, wrong):
    found = bench.diagnose(right_source, wrong.model.path, delegate="xnnpack")
    assert (found.cause, found.op.kernel) == ("conversion", "MUL")


def test_a_builtin_kernel_is_blamed_when_xnnpack_agrees(bench, tf):
    source = bench.graph(lambda x: x * 2, (4,))
    found = bench.diagnose(source, bench.convert(source), {"x": np.float32([np.inf, 1, 2, 3])})
    assert (found.cause, found.op.kernel) == ("builtin kernels", "MUL")


def test_swapped_outputs(bench, tf):
    source = bench.saved_model(lambda x: {"a": tf.sin(x), "b": tf.cos(x)}, (8,))
    swapped = bench.saved_model(lambda x: {"b": tf.sin(x), "a": tf.cos(x)}, (8,))
    found = bench.diagnose(source, bench.convert(swapped))
    assert (found.cause, found.op) == ("swapped outputs", None)
    assert "a holds the reference's b" in found.lines[0]


@pytest.mark.parametrize("reference_keeps_state", [True, False])
def test_state_left_by_an_earlier_call(bench, tf, reference_keeps_state):
    total = tf.Variable(tf.zeros(4))
    source = bench.saved_model(lambda x: {"y": total.assign_add(x) * 2}, (4,), total=total)
    case = bench.case(source, bench.convert(source), call=Call(fresh=False, again=True))
    sides = {"actual": {"y": case.actual["y"] + 1}, "expected": {"y": case.expected["y"] + 3 * reference_keeps_state}}
    found = bench.diagnose_case(dataclasses.replace(case, **sides), source)
    assert (found.cause, found.op) == ("state", None)
    assert "ASSIGN_VARIABLE" in found.lines[1]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"source": None}, "only a source or another TFLite model"),
        ({"budget": Budget(seconds=0)}, "within 0 seconds"),
        ({"budget": Budget(memory_bytes=100)}, "memory"),
        ({"expected": {"y": np.float32([1])}, "actual": {"y": np.float64([1])}}, "values are equal"),
        ({"link": None}, "the search failed"),
        ({"device": BuiltinKernels(DeviceOptions(runtime_python=Path("no such interpreter")))}, "Cannot start"),
    ],
)
def test_what_cannot_be_told_blames_nothing_and_never_raises(bench, right_source, wrong, change, reason):
    fields = {"source": right_source} | change
    source = fields.pop("source")
    found = bench.diagnose_case(dataclasses.replace(wrong, **fields), source)
    assert (found.cause, found.op) == ("unknown", None)
    (line,) = found.lines
    assert reason in line


def test_a_random_model_is_not_replayed(bench, tf, wrong):
    source = bench.graph(lambda x: x + tf.random.uniform((64,)), (64,))
    found = bench.diagnose(source, wrong.model.path)
    assert found.cause == "unknown"
    assert "RandomUniform" in found.lines[0]


@pytest.mark.parametrize(
    ("name", "input_kind", "cause", "kernel"),
    [
        ("transpose_self_matmul", "random", "xnnpack", "BATCH_MATMUL"),
        ("exp_nan", "nonfinite", "xnnpack", "EXP"),
        ("l2norm_all_axes", "random", "conversion", "L2_NORMALIZATION"),
        ("nms_padded_output", "random", "conversion", "NON_MAX_SUPPRESSION_V4"),
    ],
)
def test_real_faults_are_blamed_on_the_right_side(cli, shared_samples, tmp_path, name, input_kind, cause, kernel):
    model = f"--tensorflow_model={shared_samples / 'faults' / name}.pb"
    flags = [f"--input_kinds={input_kind}", "--delegate=xnnpack", "--num_runs_per_pass=5", f"--report_dir={tmp_path}"]
    assert cli("diff", model, *flags).status == 1
    found = json.loads((tmp_path / "report.json").read_text())["runs"][0]["diagnosis"]
    assert (found["cause"], found["op"]["kernel"]) == (cause, kernel)
