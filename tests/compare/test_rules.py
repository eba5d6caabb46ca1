"""The verdict's rules, on arrays."""

import ml_dtypes
import numpy as np
import pytest

from tflite_testing._compare.comparator import Criteria, OutputComparator
from tflite_testing._compare.profile import profile_of
from tflite_testing._core.calls import Call
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import OutputResult
from tflite_testing._core.tensors import dtype_name, string_array
from tflite_testing._options.table import Limits
from tflite_testing._tflite.numerics import Numerics
from tflite_testing.detections import match_by_overlap

INT8, CHOICE, QUANTIZED_CHOICE = Numerics("int8"), Numerics(None, "choice"), Numerics("int8", "choice")


def compare_outputs(expected, actual, numerics=None, calls=None, name="y", **limits):
    expected, actual = ([np.asarray(sample) for sample in side] for side in (expected, actual))
    calls = calls or [Call(sample=index) for index in range(len(expected))]
    profile = profile_of(dtype_name(expected[0]), lambda: zip(calls, expected, strict=True))
    comparator = OutputComparator(
        Criteria(OutputResult("", name, ""), numerics or Numerics(), Limits(**limits), profile)
    )
    for triple in zip(calls, expected, actual, strict=True):
        comparator.add(*triple)
    return comparator.conclude()


def verdict(*arguments, **keywords):
    return compare_outputs(*arguments, **keywords).verdict


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1.0, 640.0, 1e20])
@pytest.mark.parametrize("shape", [(), (1,), (10,), (3, 1000), (2, 5, 5, 4)])
def test_round_off_passes_and_a_hundredth_fails_at_any_scale(scale, shape):
    for seed in range(5):
        expected = normal(20, *shape, seed=seed) * np.float32(scale)
        assert verdict(expected, expected + normal(20, *shape, seed=99) * np.float32(3e-6 * scale)) == "match"
        assert verdict(expected, expected * np.float32(1.01)) == "mismatch"


def test_a_logit_that_sits_near_zero_by_chance_raises_no_alarm():
    for seed in range(50):
        expected = normal(10, seed=seed) + 1e-2 * normal(20, 10, seed=seed + 1)
        noise = normal(20, 10) * 3e-6
        assert verdict(expected, expected + noise) == "match"
        assert verdict(expected, expected + 100 * noise, INT8) == "match"


def test_a_channel_that_is_nearly_dead_raises_no_alarm():
    before = normal(20, 64)
    before[:, 0] = -1
    before[3, 0] = 1e-4
    assert verdict(np.maximum(before, 0), np.maximum(before + np.float32(2e-6), 0)) == "match"


@pytest.mark.parametrize("large", [640, 1e7])
def test_padding_zeros_and_large_neighbours_hide_nothing(large):
    found = np.abs(normal(20, 30, 5)) * np.float32([large] * 4 + [1]) * (normal(20, 30, 1, seed=1) > 0.5)
    assert verdict(found, found * np.float32(1 + 3e-6)) == "match"
    assert verdict(found, found * np.float32([1, 1, 1, 1, 0.99])) == "mismatch"
    beside = np.hstack([normal(20, 4) * np.float32(large), np.tile(np.float32([0.01, 0.05, 0]), (20, 1))])
    assert verdict(beside, beside[:, [0, 1, 2, 3, 5, 4, 6]]) == "mismatch"
    assert verdict(beside, changed(beside, (3, 6), 1e-3)) == "mismatch"
    one_small = normal(20, 6, 6) * changed(np.full((6, 6), large, np.float32), (2, 3), 1)
    assert verdict(one_small, changed(one_small, (..., 2, 3), one_small[:, 2, 3] * 1.01)) == "mismatch"


def test_whole_numbers_are_exact_in_a_float():
    rows = np.hstack([np.round(normal(20, 1) * 1e3 + 3e4), normal(20, 3)])
    assert verdict(rows, rows + np.float32([1, 0, 0, 0])) == "mismatch"
    assert verdict(rows[:, 0], rows[:, 0] + 1, CHOICE) == "mismatch"
    assert verdict(rows + 0.3, (rows + 0.3) * np.float32(1 + 5e-5)) == "match"


def test_one_huge_sample_hides_no_other():
    expected = changed(normal(20, 8), 0, 1e6)
    assert verdict(expected, changed(expected, (5, 2), expected[5, 2] + 0.01)) == "mismatch"


def test_each_kind_has_its_own_scale():
    expected = normal(13, 8) * np.float32([[1]] * 3 + [[1000]] * 10)
    calls = [Call(kind="random" if index < 3 else "edge", sample=index) for index in range(13)]
    assert verdict(expected, changed(expected, (5, 0), expected[5, 0] + 0.01), calls=calls) == "match"
    assert verdict(expected, changed(expected, (1, 0), expected[1, 0] + 0.01), calls=calls) == "mismatch"


@pytest.mark.parametrize("numerics", [Numerics(), INT8, Numerics("float16")])
@pytest.mark.parametrize("limits", [{}, {"atol": 1e30, "rtol": 1.0}])
def test_nan_and_inf_must_match(numerics, limits):
    values = [np.nan, np.inf, -np.inf, 1.0]
    for wanted in values:
        for got in values:
            expected, actual = (changed(normal(4, 8), (2, 3), value) for value in (wanted, got))
            assert (verdict(expected, actual, numerics, **limits) == "match") == (wanted is got)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.complex64])
def test_other_float_types(dtype):
    expected = (normal(6, 8) + (1j * normal(6, 8, seed=1) if dtype is np.complex64 else 0)).astype(dtype)
    assert verdict(expected, (expected * (1 + float(ml_dtypes.finfo(dtype).eps))).astype(dtype)) == "match"
    assert verdict(expected, (expected * 1.1).astype(dtype)) == "mismatch"


def test_integers_bools_and_strings_are_exact():
    large = 2**62 + np.arange(12).reshape(4, 3)
    assert verdict(large, large) == "match"
    assert verdict(large, changed(large, (1, 1), large[1, 1] + 1)) == "mismatch"
    assert verdict(large, large + 1, atol=1) == "match"
    assert verdict(large, -large, atol=1) == "mismatch"
    assert verdict(large, large + 1, rtol=0.1) == "mismatch"
    assert verdict(large, large + 1, INT8) == "mismatch"  # They do not come from floats.
    assert verdict(large % 2 == 0, large % 3 == 0) == "mismatch"
    words = string_array([b"a", b"b\0", b"c", b"d"], (2, 2))
    assert verdict(words, words) == "match"
    assert verdict(words, changed(words, (0, 1), b"b")) == "mismatch"


def test_without_the_references_noise_no_flip_passes():
    labels = np.random.default_rng(0).integers(0, 20, (20, 200, 200))
    assert verdict(labels, changed(labels, (1, 3, 4), 21), CHOICE) == "mismatch"
    mask = (normal(20, 100, 100) > 0).astype(np.float32)
    assert verdict(mask, changed(mask, (1, 2, 3), 1 - mask[1, 2, 3]), CHOICE) == "mismatch"
    assert verdict(mask, changed(mask, (1, 2, 3), np.nan), CHOICE, max_mismatch_fraction=0.1) == "mismatch"


@pytest.mark.parametrize(("kind", "floor"), [("float16", 35), ("dynamic", 15), ("int8", 15), ("int16x8", 15)])
def test_the_floors(kind, floor):
    expected, noise = normal(20, 100), normal(20, 100, seed=1)
    for db, wanted in ((floor + 1, "match"), (floor - 1, "mismatch")):
        result = compare_outputs(expected, expected + noise * np.float32(10 ** (-db / 20)), Numerics(kind))
        assert (result.verdict, result.sqnr_db) == (wanted, pytest.approx(db, abs=0.4))


def test_a_constant_answer_fails_whatever_its_db():
    expected = 10 + normal(20, 10) / 10
    result = compare_outputs(expected, np.full_like(expected, 10), INT8)
    assert result.verdict == "mismatch"
    assert [result.sqnr_db, result.constant_guess_db] == pytest.approx([0, 40], abs=1)


def test_an_offset_is_no_signal():
    expected = 1000 + normal(20, 10)
    noisy, recorded = expected + normal(20, 10, seed=1), [Call(kind="recorded", sample=index) for index in range(20)]
    result = compare_outputs(expected, noisy, INT8)
    assert (result.verdict, result.unmeasured) == ("match", True) and result.summary.name == "unmeasured"
    assert result.sqnr_db == pytest.approx(0, abs=1)
    assert verdict(expected, noisy, INT8, recorded) == "mismatch"
    assert verdict(expected, noisy, INT8, min_sqnr_db=15) == "mismatch"
    assert verdict(expected, 2 * expected, INT8) == "mismatch"
    assert not compare_outputs(expected, expected + normal(20, 10, seed=1) / 100, INT8).unmeasured


def test_values_from_0_to_1_are_not_thereby_probabilities():
    scores = np.random.default_rng(0).random((20, 50, 5), np.float32) * np.float32([1, 1, 1, 1, 0.05])
    assert compare_outputs(scores, scores * np.float32([1, 1, 1, 1, 0]), INT8).summary["part"] == Fact(
        "at_index", index=4, axis=1
    )


def test_top_1_agreement_is_given_only_for_scores():
    logits = normal(20, 10)
    flipped = changed(logits, (3, logits[3].argsort()[-2]), logits[3].max() + 0.01)
    result = compare_outputs(logits, flipped, INT8, name="class_logits")
    assert result.top_1_agreement == 0.95 and result.summary["top_1"] == 0.95
    probabilities = [np.exp(side) / np.exp(side).sum(1, keepdims=True) for side in (logits, flipped)]
    assert compare_outputs(*probabilities, INT8).top_1_agreement == 0.95
    assert compare_outputs(logits, flipped, INT8, name="embedding").top_1_agreement is None


def test_one_degraded_shape_among_many_samples_fails():
    expected = [normal(64, seed=seed) for seed in range(99)] + [normal(65)]
    assert verdict(expected, [*expected[:-1], -expected[-1] / 100], INT8) == "mismatch"


def test_all_zeros_in_a_quantized_model():
    expected, calls = normal(5, 64), [*(Call(sample=index) for index in range(4)), Call(kind="silence")]
    wrong = changed(expected, 4, 5.0)
    assert verdict(expected, wrong, Numerics("float16"), calls) == "mismatch"
    assert verdict(expected, wrong, INT8, calls) == "match"  # It lies outside what was calibrated.
    assert verdict(expected, changed(expected, 4, -np.inf), INT8, calls) == "mismatch"


def test_index_outputs_of_a_quantized_model():
    random = np.random.default_rng(0)
    labels, draw = random.integers(0, 10, (20, 100)), random.random((20, 100))
    assert verdict(labels, np.where(draw < 0.2, 11, labels), QUANTIZED_CHOICE) == "match"
    assert verdict(labels, np.where(draw < 0.4, 11, labels), QUANTIZED_CHOICE) == "mismatch"
    assert verdict(labels, np.where(draw < 0.2, 11, labels), QUANTIZED_CHOICE, max_mismatch_fraction=0.1) == "mismatch"
    assert verdict(draw < 0.08, draw > 0.92, QUANTIZED_CHOICE) == "mismatch"  # 84% agree, but only the background.


def test_top_k_is_compared_as_sets():
    scores = np.float32([[5, 4, 1, 0], [0, 2, 2, 3]])
    assert verdict(scores, np.float32([[4, 5, 0, 1], [0, 1, 2, 3]]), top_k=2) == "match"
    assert verdict(scores, np.float32([[5, 1, 4, 0], [0, 2, 2, 3]]), top_k=2) == "mismatch"
    assert verdict(scores, np.float32([[5, 4, 1, 0], [0, 2, 2, 1]]), top_k=2) == "mismatch"
    assert verdict(scores, changed(scores, (0, 3), np.nan), top_k=2) == "mismatch"


def test_top_k_gives_ties_and_nan_no_free_pass_and_counts_a_sample_once():
    scores = normal(20, 10)
    assert verdict(scores, np.minimum(scores, 0), INT8, top_k=1) == "mismatch"
    for value in (np.nan, np.inf, -np.inf):
        assert verdict(changed(scores, (3, scores[3].argmin()), value), scores, top_k=1) == "mismatch"
    calls = [Call(sample=index, fresh=not again, again=again) for index in range(20) for again in (False, True)]
    twice = np.repeat(scores, 2, axis=0)
    result = compare_outputs(twice, changed(twice, 7, -twice[7]), INT8, calls, top_k=1)
    assert (result.compared_values, result.differing_values) == (20, 1)


def test_what_counts_as_unchecked():
    wobbling, empty = 0.001 + normal(20, 10) * np.float32(1e-9), np.zeros((3, 0), np.float32)
    saturated = changed(np.abs(normal(20, 10)) * np.float32(1e-12), (..., 0), 1)
    for constant in (wobbling, saturated, empty, np.ones((3, 2), np.int32), np.full((3, 2), np.nan)):
        assert verdict(constant, constant) == "unchecked"
        assert verdict(constant, constant, allow_constant_outputs=True) == "match"
    assert verdict(wobbling[:1], wobbling[:1]) == "match"
    assert verdict(wobbling, wobbling * 2) == "mismatch"


def test_what_differs_only_by_position_is_no_variation():
    positions = [10 + normal(16, 8)[:length] for length in (7, 16, 7, 16)]
    assert verdict(positions, positions) == "unchecked"
    varying = [sample + normal(*sample.shape, seed=seed + 1) / 2 for seed, sample in enumerate(positions)]
    assert compare_outputs(varying, positions, INT8).summary.name == "stuck"


def test_overlapping_masks_hide_nothing():
    masks = np.float32(-1e9) * np.random.default_rng(0).integers(0, 3, (20, 50)).astype(np.float32)
    assert verdict(normal(20, 50) + masks, -normal(20, 50) + masks) == "mismatch"
    assert verdict(normal(20, 50) + masks, masks, INT8) == "mismatch"


def test_an_allowed_fraction_tolerates_no_nan():
    expected = normal(4, 1000)
    assert verdict(expected, changed(expected, (1, 1), 9), max_mismatch_fraction=0.01) == "match"
    assert verdict(expected, changed(expected, (1, 1), np.nan), max_mismatch_fraction=0.01) == "mismatch"


def test_one_dead_sample_among_many_fails():
    expected = normal(200, 64)
    assert compare_outputs(expected, changed(expected, 7, 0), INT8).summary["part"]["sample"] == "random sample 7"


def test_ideal_int8_probabilities_pass():
    logits = 6 * normal(20, 10) + np.float32([40] + [0] * 9)
    log_softmax = (logits - np.log(np.exp(logits).sum(-1, keepdims=True))).astype(np.float32)
    assert verdict(log_softmax, np.round(log_softmax * 16) / 16, INT8) == "match"
    softmax = np.exp(9 * normal(20, 1000))
    softmax /= softmax.sum(-1, keepdims=True)
    assert verdict(softmax, np.round(softmax * 256) / 256, INT8, top_k=1) == "match"
    assert verdict(softmax, np.round(softmax * 256) / 256, INT8, top_k=5) == "mismatch"  # An app would get 0, 1, 2.
    assert verdict(softmax, np.zeros_like(softmax), INT8, top_k=5) == "mismatch"


def test_a_quantized_index_may_miss_one_near_tie_but_not_stand_still():
    always = np.zeros(20, np.int32)
    assert verdict(changed(always, 3, 1), always, QUANTIZED_CHOICE) == "match"
    assert verdict(changed(always, [3, 5, 9], 1), always, QUANTIZED_CHOICE) == "mismatch"


def test_detections_match_in_any_order():
    corners = np.random.default_rng(0).uniform(0, 100, (1, 40, 2))
    found = {
        "detection_boxes": np.dstack([corners, corners + 10]),
        "detection_scores": np.linspace(0.9, 0.1, 40)[None],
        "detection_classes": np.arange(40)[None] % 3,
    }
    assert match_by_overlap(found, {name: value[:, ::-1] for name, value in found.items()})[0]
    assert match_by_overlap(found, {name: value[:, :-1] for name, value in found.items()})[0]
    strayed = changed(found["detection_boxes"], (0, 0), [500, 500, 510, 510])
    assert not match_by_overlap(found, found | {"detection_boxes": strayed})[0]
    logits = found | {"detection_scores": -found["detection_scores"]}
    assert match_by_overlap(logits, logits | {"detection_boxes": found["detection_boxes"] * 9})[0] is False
    assert match_by_overlap(*[found | {"num": np.array([0])}] * 2)[0] is None
    assert not match_by_overlap(found, {name: value[:, :-3] for name, value in found.items()})[0]
    assert not match_by_overlap(found, {name: np.hstack([value, value]) for name, value in found.items()})[0]
    for name, offset in (("detection_boxes", 1), ("detection_scores", 0.05), ("detection_classes", 1)):
        assert not match_by_overlap(found, found | {name: found[name] + offset})[0]
    assert not match_by_overlap(found | {"num": np.array([20])}, found | {"num": np.array([10])})[0]
    with pytest.raises(ValueError, match="role of masks"):
        match_by_overlap(*[found | {"masks": corners}] * 2)


def test_a_cache_is_measured_with_its_carried_values_and_its_noise_alone_does_not_fail():
    random, calls = np.random.default_rng(0), [Call(kind="recorded", fresh=not step, step=step) for step in range(8)]
    values, noise = random.normal(size=(2, 8, 64)).astype("f")
    cache = Numerics("dynamic", is_cache=True, beside_cache=True)

    def compared(error, numerics=cache, **limits):
        sides = ([side * (np.arange(8) <= step)[:, None] for step in range(8)] for side in (values, values + error))
        return compare_outputs(*sides, numerics, calls, **limits)

    assert compared(0.03 * noise).sqnr_db == pytest.approx(30, abs=1.5) and not compared(0.03 * noise).unmeasured
    assert compared(noise).verdict == "match" and compared(noise).unmeasured
    assert compared(noise, min_sqnr_db=15).verdict == "mismatch"
    assert compared(noise, Numerics("dynamic", beside_cache=True)).verdict == "mismatch"
    assert compared(np.nan).verdict == "mismatch"
