import dataclasses
from pathlib import Path

import numpy as np
import pytest

from tflite_testing._core.calls import Call
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._diagnose.case import Budget
from tflite_testing._options.table import DeviceOptions
from tflite_testing._report.wording import describe


@pytest.fixture(scope="module")
def right_source(bench, tf):
    return bench.graph(lambda x: tf.tanh(x) * 2, (64,))


@pytest.fixture(scope="module")
def wrong(bench, tf, right_source):
    return bench.case(right_source, bench.convert(bench.graph(lambda x: tf.tanh(x) * 3, (64,))))


@pytest.mark.parametrize("with_source", [True, False])
def test_xnnpack_is_named_at_an_op_when_builtin_kernels_agree(bench, tf, with_source):
    source = bench.graph(lambda x: tf.exp(tf.sin(x) + 1, name="growth") * 2, (16,))
    inputs = {"x": np.float32([np.nan, *range(15)])}
    case = bench.case(source, bench.convert(source), inputs, "xnnpack")
    if np.isnan(case.actual["y"][0]):
        pytest.skip("XNNPACK keeps NaN on this processor")
    found = bench.diagnose_case(case, source if with_source else None)
    assert (found.cause, found.op.kernel, found.op.layer) == ("xnnpack", "EXP", "growth")


def test_a_wrong_conversion_is_not_named_on_xnnpack(bench, right_source, wrong):
    found = bench.diagnose(right_source, wrong.model.path, delegate="xnnpack")
    assert (found.cause, found.op.kernel) == ("conversion", "MUL")


def test_a_builtin_kernel_is_named_when_xnnpack_agrees(bench, tf):
    source = bench.graph(lambda x: x * 2, (4,))
    found = bench.diagnose(source, bench.convert(source), {"x": np.float32([np.inf, 1, 2, 3])})
    assert (found.cause, found.op.kernel) == ("builtin kernels", "MUL")


def test_a_moved_threshold_is_not_taken_for_a_missing_op_that_later_flags_would_explain(bench, tf):
    def net(limit, x):
        refusals = tf.cumsum(1 - tf.cast(tf.abs(x) > limit, "float32"))
        return tf.reduce_sum(tf.cast(refusals < 0.5, "int32"), keepdims=True)

    source, wrong = (bench.graph(lambda x, limit=limit: net(limit, x), (4,)) for limit in (0.3, 0.4))
    found = bench.diagnose(source, bench.convert(wrong), {"x": np.float32([0.33, 0.01, 0.02, 0.03])})
    assert found.op.kernel == "GREATER"


def test_swapped_outputs(bench, tf):
    source = bench.saved_model(lambda x: {"a": tf.sin(x), "b": tf.cos(x)}, (8,))
    swapped = bench.saved_model(lambda x: {"b": tf.sin(x), "a": tf.cos(x)}, (8,))
    found = bench.diagnose(source, bench.convert(swapped))
    assert (found.cause, found.op) == ("swapped outputs", None)
    assert ("a", "b") in found.find("swapped_outputs")["holders"]


@pytest.mark.parametrize("reference_keeps_state", [True, False])
def test_state_left_by_an_earlier_call(bench, tf, reference_keeps_state):
    total = tf.Variable(tf.zeros(4))
    source = bench.saved_model(lambda x: {"y": total.assign_add(x) * 2}, (4,), total=total)
    case = bench.case(source, bench.convert(source), call=Call(fresh=False, again=True))
    sides = {"actual": {"y": case.actual["y"] + 1}, "expected": {"y": case.expected["y"] + 3 * reference_keeps_state}}
    found = bench.diagnose_case(dataclasses.replace(case, **sides), source)
    assert (found.cause, found.op) == ("state", None)
    assert "ASSIGN_VARIABLE" in dict(found.find("op_list")["ops"]).values()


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
    (fact,) = found.facts
    assert reason in describe(fact)


def test_a_random_model_is_not_replayed(bench, tf, wrong):
    source = bench.graph(lambda x: x + tf.random.uniform((64,)), (64,))
    found = bench.diagnose(source, wrong.model.path)
    assert found.cause == "unknown"
    assert "RandomUniform" in found.find("cannot_tell")["reason"]


REAL_FAULTS = {
    "BATCH_MATMUL": ("xnnpack", [1, 4, 4, 3], lambda tf, x: (turned := tf.transpose(x, [0, 3, 1, 2])) @ turned),
    "EXP": ("xnnpack", [20], lambda tf, x: tf.exp(x)),
    "L2_NORMALIZATION": ("conversion", [3, 5], lambda tf, x: tf.math.l2_normalize(x)),
    "NON_MAX_SUPPRESSION_V4": (
        "conversion",
        [6, 4],
        lambda tf, x: tf.raw_ops.NonMaxSuppressionV4(
            boxes=x, scores=x[:, 0], max_output_size=6, iou_threshold=0.1, score_threshold=0.0
        )[0],
    ),
}


@pytest.mark.parametrize("kernel", REAL_FAULTS)
def test_real_bugs_are_named_on_the_right_side(lab, tf, kernel):
    cause, shape, function = REAL_FAULTS[kernel]
    source = lab.save(lambda x: {"y": function(tf, x)}, x=shape)
    flags = ["--delegate=xnnpack", "--num_runs=5", *["--input_kinds=nonfinite"] * (kernel == "EXP")]
    found = lab.fails("mismatch", source, *flags, diagnose=True).report["runs"][0]["diagnosis"]
    assert (found["cause"], found["op"]["kernel"]) == (cause, kernel)
