"""A real bug fails on just the kernels that have it, and a correct model that looks suspect passes."""

import numpy as np
import pytest
from editing import weights

BUGS = {
    "division_by_a_zero_constant": ([2, 3], lambda tf, x: x / np.float32([4, 0, -2])),
    "product_of_a_transpose_with_itself": ([1, 5, 5, 2], lambda tf, x: (t := tf.transpose(x, [0, 3, 1, 2])) @ t),
    "maximum_that_broadcasts": ([4], lambda tf, x: tf.maximum(x, np.zeros([3, 4], "float32"))),
}


@pytest.fixture
def graph(tf, write_graph):
    """Writes a GraphDef with the output y = function(tf, x)."""

    def write(shape, function):
        return write_graph(lambda v1: tf.identity(function(tf, v1.placeholder("float32", shape, "x")), "y"))

    return write


@pytest.mark.parametrize(
    ("bug", "kind", "delegates"),
    [
        ("division_by_a_zero_constant", "mismatch", ["none", "xnnpack"]),
        ("product_of_a_transpose_with_itself", "mismatch", ["xnnpack"]),
        ("maximum_that_broadcasts", "convert", []),
    ],
)
def test_a_bug_fails_on_the_kernels_that_have_it(lab, graph, bug, kind, delegates):
    report = lab.fails(kind, graph(*BUGS[bug])).report
    assert [run["delegate"] for run in report["runs"] if run["findings"]] == delegates


def test_sums_in_another_order_pass(lab, graph):
    def convolutions(tf, x):
        return tf.nn.conv2d(tf.nn.conv2d(x, weights(5, 5, 4, 16), 1, "SAME"), weights(3, 3, 16, 2), 2, "VALID")

    lab.passes(graph([1, 9, 9, 4], convolutions))


def test_a_graph_that_onednn_would_rewrite_wrongly_passes(lab, graph):
    """oneDNN takes max(x, a * x) for a leaky ReLU even where a > 1, so the reference must run without it."""
    lab.passes(graph([12], lambda tf, x: tf.maximum(x, x * 3)))
