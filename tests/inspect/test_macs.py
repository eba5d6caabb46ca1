"""Multiply-accumulates, against counts made by arithmetic on the source's own sizes."""

import json

import pytest
from editing import weights

import tflite_testing
from tflite_testing._tflite.flatbuffer import schema
from tflite_testing._tflite.writing import single_opcode_model, table

SQUARE = weights(6, 6)
# The function, its inputs' shapes, and the count.
COUNTED = {
    "strided conv": (
        lambda tf, x: tf.nn.conv2d(x, weights(3, 2, 4, 5), 2, "SAME"),
        [[1, 8, 6, 4]],
        4 * 3 * 5 * 3 * 2 * 4,
    ),
    "grouped conv": (lambda tf, x: tf.nn.conv2d(x, weights(1, 3, 2, 6), 1, "VALID"), [[1, 2, 5, 4]], 2 * 3 * 6 * 3 * 2),
    "depthwise": (
        lambda tf, x: tf.nn.depthwise_conv2d(x, weights(3, 3, 4, 2), [1] * 4, "SAME"),
        [[2, 5, 5, 4]],
        2 * 25 * 8 * 9,
    ),
    "transposed": (
        lambda tf, x: tf.nn.conv2d_transpose(x, weights(3, 3, 5, 4), [1, 8, 8, 5], 2),
        [[1, 4, 4, 4]],
        16 * 4 * 9 * 5,
    ),
    "conv 3d": (
        lambda tf, x: tf.nn.conv3d(x, weights(2, 2, 2, 3, 7), [1] * 5, "VALID"),
        [[1, 3, 3, 3, 3]],
        8 * 7 * 8 * 3,
    ),
    "adjoint product": (lambda tf, x, y: tf.matmul(x, y, adjoint_a=True), [[2, 7, 3], [2, 7, 5]], 2 * 3 * 7 * 5),
    "dynamic batch": (lambda tf, x: x @ weights(6, 4), [[None, 6]], 6 * 4),
    # The file stores [1, 6] for the rows, of which there are ten.
    "steps folded into the batch": (lambda tf, x: tf.reshape(x, [-1, 6]) @ weights(6, 4), [[None, 10, 6]], 10 * 6 * 4),
    "the heavier branch": (
        lambda tf, x: tf.cond(x[0, 0] > 0, lambda: tf.tanh(x @ weights(6, 9)) @ weights(9, 6), lambda: x @ SQUARE),
        [[1, 6]],
        2 * 6 * 9,
    ),
    "no product": (lambda tf, x: x * x, [[1, 6]], 0),
}
UNKNOWN = {
    "loop": (
        lambda tf, x: tf.while_loop(lambda v: v[0, 0] < 9, lambda v: [tf.abs(v @ SQUARE) + 1], [x]),
        [[1, 6]],
        "loop iterations are not counted",
    ),
    "dynamic size": (
        lambda tf, x: tf.nn.conv2d(x, weights(3, 3, 4, 5), 1, "SAME"),
        [[1, None, None, 4]],
        "a dynamic dimension of the input",
    ),
    "size by values": (
        lambda tf, x: tf.boolean_mask(x, x[:, 0] > 0) @ weights(6, 4),
        [[5, 6]],
        "values that reach",
    ),
}


def converted(models, tf, name, row):
    function, shapes, _ = row
    return models.convert(name, lambda *inputs: function(tf, *inputs), *shapes)


@pytest.mark.parametrize("name", COUNTED)
def test_the_count_is_exact_and_is_the_limit_of_a_contract(cli, models, tf, name):
    path, count = converted(models, tf, name, COUNTED[name]), COUNTED[name][-1]
    assert tflite_testing.analyze(path)["macs"]["total"] == count
    assert cli("contract", path, f"--max_macs={count or 1}").status == 0
    if count:
        broken = cli("contract", path, f"--max_macs={count - 1}")
        assert broken.status == 1 and f"the count is {count:,} for one call" in broken.out


@pytest.mark.parametrize("name", UNKNOWN)
def test_what_cannot_be_counted_breaks_the_contract(cli, models, tf, name):
    path = converted(models, tf, name, UNKNOWN[name])
    assert tflite_testing.analyze(path)["macs"]["total"] is None
    broken = cli("contract", path, "--max_macs=1000000000")
    assert broken.status == 1 and "Cannot count Op#" in broken.out and UNKNOWN[name][-1] in broken.out


def test_quantizing_changes_no_count(models):
    forms = (models.dense, models.dynamic_range, models.float16, models.int8)
    assert {tflite_testing.analyze(path)["macs"]["total"] for path in forms} == {64 * 32 + 32 * 4}


def test_a_fused_lstm_meets_each_matrix_at_each_step():
    batch, steps, features, units = 2, 3, 4, 5
    matrices = [[units, features]] * 4 + [[units, units]] * 4
    shapes = [[batch, steps, features], *matrices, *[[units]] * 4, *[[batch, units]] * 2, [batch, steps, units]]
    tensors = [table("Tensor", name=f"t{index}", shape=shape) for index, shape in enumerate(shapes)]
    operator = table("Operator", inputs=[*range(9), -1, -1, -1, *range(9, 13), -1, -1, 13, 14], outputs=[15])
    graph = {"tensors": tensors, "inputs": [0], "outputs": [15], "operators": [operator]}
    content = single_opcode_model(schema.BuiltinOperator.UNIDIRECTIONAL_SEQUENCE_LSTM, 1, **graph)
    assert tflite_testing.analyze(content)["macs"]["total"] == batch * steps * 4 * units * (features + units)


def test_the_text_has_the_count_and_a_difference_its_change(cli, models):
    shown = cli("analyze", models.dense).out
    assert "Multiply-accumulates for one call: 2,176" in shown
    assert "2,048   94%  Op#0 FULLY_CONNECTED (layer hidden" in shown
    changes = json.loads(cli("analyze", models.dense, f"--against={models.flex}", "--format=json").out)
    assert changes["macs"] == [{"name": "total", "before": 0, "after": 2176}]
