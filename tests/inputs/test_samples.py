"""Synthetic samples, and the plan of calls."""

import numpy as np
import pytest

from tflite_testing._core.errors import RequestError
from tflite_testing._core.tensors import Quantization, Signature, TensorSpec, dtype_name
from tflite_testing._inputs.calibration import calibration_samples
from tflite_testing._inputs.schedule import SampledSchedule
from tflite_testing._options.parsing import DTYPES, parse_dict, parse_dtype, parse_shapes
from tflite_testing._options.table import InputOptions, RunOptions

ALL_KINDS = ("random", "edge", "nonfinite")


def signature(key="main", **inputs):
    return Signature(key, {name: TensorSpec(name, *spec) for name, spec in inputs.items()}, {})


def plan_of(*signatures, grids=None, run=None, **options):
    schedule = SampledSchedule(
        {one.key: one for one in signatures}, grids or {}, InputOptions(**options), run or RunOptions(num_runs=20)
    )
    for samples in schedule.samples.values():
        samples.settle_shapes()
    return schedule


def drawn(schedule, name, kind="random"):
    calls = [
        call for sequence in schedule.sequences() for call in sequence if kind in (None, call.kind) and not call.again
    ]
    return [schedule.inputs(call)[name] for call in calls]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 4)])
def test_every_kind_gives_the_right_type(dtype, shape):
    samples = drawn(plan_of(signature(x=(dtype, shape)), run=RunOptions(num_runs=20, input_kinds=ALL_KINDS)), "x", None)
    assert {(type(sample), dtype_name(sample), sample.shape) for sample in samples} == {(np.ndarray, dtype, shape)}


def test_samples_differ_by_run_input_and_seed_and_repeat_otherwise():
    pair = signature(a=("float32", (4,)), b=("float32", (4,)))
    samples = [*drawn(plan_of(pair), "a"), *drawn(plan_of(pair), "b"), *drawn(plan_of(pair, seed=1), "a")]
    samples += [sample["a"] for sample in calibration_samples(pair, InputOptions())]
    assert len({sample.tobytes() for sample in samples}) == len(samples) == 260
    assert np.array_equal(drawn(plan_of(pair), "a"), samples[:20])


def test_default_ranges():
    schedule = plan_of(signature(x=("float32", (500,)), n=("int32", (500,))))
    assert (np.min(drawn(schedule, "x")), np.max(drawn(schedule, "x"))) == pytest.approx((-1, 1), abs=0.01)
    assert (np.min(drawn(schedule, "n")), np.max(drawn(schedule, "n"))) == (0, 100)
    assert not np.any(drawn(schedule, "x", "silence"))


def test_hard_kinds_stay_inside_a_users_range():
    pair, run = signature(x=("float32", (16,)), free=("float32", (16,))), RunOptions(num_runs=5, input_kinds=ALL_KINDS)
    schedule = plan_of(pair, run=run, input_ranges={"x": (2, 3)})
    assert (np.min(drawn(schedule, "x", None)), np.max(drawn(schedule, "x", None))) == (2, 3)
    assert np.all(np.equal(drawn(schedule, "x", "silence"), 2))
    assert np.max(drawn(schedule, "free", "edge")) > 900
    free = np.ravel(drawn(schedule, "free", "nonfinite"))
    assert np.isnan(free).any() and {np.inf, -np.inf, np.float32(1e30), np.float32(-1e30)} <= set(free)


def test_a_quantized_input_is_drawn_from_what_it_can_represent():
    grid = TensorSpec("x", "uint8", (500,), Quantization(0.002, 0))
    values = np.array(drawn(plan_of(signature(x=("float32", (500,))), grids={"main": {"x": grid}}), "x"))
    assert (values.min(), values.max(), len(np.unique(values))) == (0, pytest.approx(0.51), 256)


def test_a_name_with_its_signature_wins():
    one, two = signature("one", x=("int64", (9,))), signature("two", x=("int64", (9,)))
    schedule = plan_of(one, two, input_ranges={"x": (5, 5), "two/x": (2**62 + 1, 2**62 + 1)})
    assert [schedule.samples[key].get("random", 0)["x"][0] for key in ("one", "two")] == [5, 2**62 + 1]


def test_inputs_share_the_size_of_a_dynamic_axis():
    text = signature(ids=("int32", (None, None)), mask=("int32", (None, None)))
    for schedule in (plan_of(text), plan_of(text, dim_sizes={"ids": ((1, 7), (2, 16))})):
        ids, masks = ([sample.shape for sample in drawn(schedule, name)] for name in ("ids", "mask"))
        assert ids == masks
        assert len(set(ids)) > 1
    assert len({sample["ids"].shape for sample in calibration_samples(text, InputOptions())}) == 1


def test_both_passes_and_the_turns_of_signatures():
    schedule = plan_of(
        signature("train", x=("float32", ())), signature("infer", x=("float32", ())), run=RunOptions(num_runs=2)
    )
    assert [[(call.signature, call.sample, call.fresh) for call in sequence] for sequence in schedule.sequences()][
        :2
    ] == [
        [("train", 0, True), ("infer", 0, True), ("train", 1, False), ("infer", 1, False)],
        [("infer", 1, True), ("train", 1, True), ("infer", 0, False), ("train", 0, False)],
    ]


@pytest.mark.parametrize(
    ("spec", "options", "words"),
    [
        (("uint8", (1,)), {"input_ranges": {"x": (0, 256)}}, "256 does not fit uint8"),
        (("uint8", (1,)), {"input_ranges": {"x": (-1, 5)}}, "-1 does not fit uint8"),
        (("int32", (1,)), {"input_ranges": {"x": (0, 10**30)}}, "does not fit int32"),
        (("float16", (1,)), {"input_ranges": {"x": (0, 1e6)}}, "does not fit float16"),
        (("int32", (1,)), {"input_ranges": {"x": (0.2, 0.8)}}, "contains no integer"),
        (("string", (1,)), {"input_ranges": {"x": (0, 1)}}, "input_values"),
        (("int32", (1,)), {"input_values": {"x": ("1.5",)}}, "1.5 does not fit int32"),
        (("float32", (None, 3)), {"dim_sizes": {"x": ((2, 4),)}}, "does not fit the input x"),
        (("float32", (None, 3)), {"dim_sizes": {"x": ((10**12, 3),)}}, "limit for one tensor is 2 GiB"),
        (("float32", (10**5, 10**5)), {}, "limit for one tensor is 2 GiB"),
        (("float32", None), {}, "input x has unknown rank"),
    ],
)
def test_wrong_requests(spec, options, words):
    with pytest.raises(RequestError, match=words):
        plan_of(signature(x=spec), **options)


def test_untidy_notation_reads_as_tidy():
    assert {parse_dtype(word, "") for word in ("FLOAT", " float32", "DT_FLOAT", "tf.float32")} == {"float32"}
    assert parse_shapes("1, None :-1,?:[2, 3]:", "") == [(1, None), (None, None), (2, 3), ()]
    assert parse_dict([" ids:0 = 1,7:2,16, mask=1,7 ,", "x=1"], "", "") == {"ids": "1,7:2,16", "mask": "1,7", "x": "1"}
    with pytest.raises(RequestError, match="two values"):
        parse_dict(["x=1,x:0=2"], "", "")
