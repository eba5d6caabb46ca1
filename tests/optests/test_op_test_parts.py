"""Values as text, grids, patterns, drawn inputs and the rules, each alone."""

import itertools

import numpy as np
import pytest
from archives import HERE, models
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

from tflite_testing._core.errors import RequestError
from tflite_testing._optests.archive.cases import Checks
from tflite_testing._optests.archive.grammar import format_values, parse_values
from tflite_testing._optests.archive.zip_file import ListedCase
from tflite_testing._optests.run.comparison import output_difference
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing.op_test import Input, KnownFailure, grid, pairwise

DTYPES = (
    arrays.boolean_dtypes() | arrays.integer_dtypes(endianness="=") | arrays.unsigned_integer_dtypes(endianness="=")
)
DTYPES |= arrays.floating_dtypes(endianness="=") | arrays.complex_number_dtypes(endianness="=")


def holds(expected, actual, label="", **checks):
    model = Flatbuffer.read(models(HERE / "format_1.zip")[0])
    return not output_difference(
        "output0", np.asarray(expected), np.asarray(actual), ListedCase("", label, Checks(**checks)), model
    )


@settings(derandomize=True, deadline=None, max_examples=300)
@given(arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)))
def test_text_keeps_every_value(array):
    np.testing.assert_array_equal(parse_values(format_values(array), array.dtype.name), array.ravel(), strict=True)


def test_upstreams_spellings_of_values():
    assert parse_values("9007199254740993.000000000,-10.000000000", "int64").tolist() == [2**53 + 1, -10]
    assert parse_values("1.000000000,0.000000000", "bool").tolist() == [True, False]
    assert parse_values("1.5,300", "uint8").tolist() == [1.5, 300]
    strings = np.array([b"a\0", b""], object)
    assert format_values(strings) == "02000000100000001200000012000000" + "6100"
    assert parse_values(format_values(strings), "string").tolist() == strings.tolist()


def test_pairwise_meets_every_allowed_pair_in_few_cases():
    axes = {"a": [1, 2, 3], "b": [[1], [2], [3]], "c": ["x", "y", "z"], "d": [True, False]}

    def pairs(points):
        return {repr(pair) for point in points for pair in itertools.combinations(point.items(), 2)}

    whole, few = (form(where=lambda p: p.a != 2 or p.d, **axes) for form in (grid, pairwise))
    assert (len(whole), pairs(few)) == (45, pairs(whole)) and len(few) < 14
    with pytest.raises(TypeError, match="must be a list"):
        grid(padding="SAME")


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("add", True),
        ("ad", False),
        ("sub|a* shape=[2,3] padding=SAME", True),
        ("add shape=[2]", False),
        ("add shape=[9]|[2,*] other=None", True),
        ("add shape=[2,3] padding=VALID", False),
    ],
)
def test_patterns(pattern, matches):
    assert KnownFailure(pattern, "run", "why").matches("add", {"shape": "[2,3]", "padding": "'SAME'"}) == matches


@pytest.mark.parametrize(
    "wrong",
    [
        {"symptom": "wrong"},
        {"reason": " "},
        {"mode": "int8"},
        {"delegate": "gpu"},
        {"pattern": "add shape=[2, 3]"},
        {"pattern": "* add"},
    ],
)
def test_a_malformed_known_failure_is_refused(wrong):
    with pytest.raises(RequestError):
        KnownFailure(**{"pattern": "add", "symptom": "run", "reason": "why"} | wrong)


def test_drawn_inputs_keep_their_promises(tf):
    from tflite_testing._optests.define.declared_cases import draw, graph_shape

    rng = np.random.RandomState(0)
    assert sorted(draw(Input([6], tf.int8, range=(-3, 3), distinct=True, nonzero=True), rng)) == [-3, -2, -1, 1, 2, 3]
    magnitudes = np.abs(draw(Input([999], range=(-2, 2), nonzero=True), rng))
    assert 0.1 <= magnitudes.min() < 0.2 and 1.9 < magnitudes.max() <= 2
    assert len(set(draw(Input([200], tf.float16, distinct=True), rng))) == 200
    assert draw(Input([3], values=[1, 2]), rng).tolist() == [1, 2, 1]
    assert graph_shape(Input([2, 3, 4], dynamic=[-1], resized=[5, 3, 4])) == [None, 3, None]
    with pytest.raises(ValueError, match="fewer than 9 distinct"):
        draw(Input([9], tf.int32, range=(0, 3), distinct=True), rng)


def test_elementwise_sees_a_small_element_that_the_strict_rule_does_not():
    expected, actual = np.float32([1234, 0.1]), np.float32([1234, 0.101])
    assert holds(expected, actual) and not holds(expected, actual, rule="elementwise")
    assert not holds(expected, expected.astype(np.float64))


@pytest.mark.parametrize(("form", "allowed"), [("int8", 3), ("int16x8", 0.51), ("dynamic", 5.1), ("float16", 0.51)])
def test_quantized_tolerances(form, allowed):
    checks = {"rule": "quantized", "quantize": form, "spans": {"output0": 255.0}}
    assert holds([0.0, 255.0], [0.95 * allowed, 255.0], **checks)
    assert not holds([0.0, 255.0], [1.05 * allowed, 255.0], **checks)


def test_upstreams_rule():
    quantized = {"rule": "upstream", "label": "a_fully_quantize=True"}
    assert holds([0.1, 10.0], [0.19, 11.9], **quantized)
    assert not holds([0.1], [0.21], **quantized) and not holds([10.0], [12.1], **quantized)
    assert holds([0.0], [9e-5], rule="upstream") and not holds([0.0], [2e-4], rule="upstream")
    assert not holds([1000], [1001], rule="upstream")


def test_distributions():
    rng = np.random.RandomState(0)
    normal, other = rng.normal(size=(2, 2, 2500))
    assert holds(normal, other, rule="distribution") and holds(normal, other, rule="distribution_by_row")
    for wrong in (other + 0.3, other * 1.5, np.zeros_like(other), np.sort(other), np.where(other > 3, np.nan, other)):
        assert not holds(normal, wrong, rule="distribution")
    apart = np.array([[0], [1]])
    assert not holds(normal + apart, other + apart[::-1], rule="distribution_by_row")
    assert not holds(normal[:, :50], normal[:, :50], rule="distribution")
