"""`analyze` shows unusual models in every format, or says why a format cannot."""

import pytest
from editing import weights

from tflite_testing._tflite.flatbuffer import schema
from tflite_testing._tflite.writing import single_opcode_model, table


def nested_loops(tf, models, lab):
    def double_up_to(limit, x):
        return tf.while_loop(lambda v: v[0] < limit, lambda v: [v * 2], [x])[0]

    return models.convert(
        "nested", lambda x: tf.while_loop(lambda v: v[0] < 99, lambda v: [double_up_to(9, v) + 1], [x]), [2]
    )


def sparse_weights(tf, models, lab):
    matrix = weights(32, 32) * (weights(32, 32, seed=1) > 0.3)
    return models.convert(
        "sparse", lambda x: x @ matrix, [1, 32], optimizations=[tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    )


def string_input(tf, models, lab):
    return lab.convert(lab.save(lambda x: {"y": tf.gather(x, [1])}, x=([2], "string")))


def too_large_to_run(tf, models, lab):
    return models.convert("large", lambda x: tf.nn.conv2d(x, weights(3, 3, 4, 2), 1, "SAME"), [1, 30000, 30000, 4])


def fused_lstm(tf, models, lab):
    """Keras 3 no longer converts to this op, whose operands include absent ones and variables."""
    shapes = [[1, 2, 3], *[[4, 3]] * 4, *[[4, 4]] * 4, *[[4]] * 4, [1, 4], [1, 4], [1, 2, 4]]
    tensors = [table("Tensor", name=f"t{i}", shape=shape, isVariable=i in (13, 14)) for i, shape in enumerate(shapes)]
    operator = table(
        "Operator",
        inputs=[*range(9), -1, -1, -1, *range(9, 13), -1, -1, 13, 14],
        outputs=[15],
        builtinOptionsType=schema.BuiltinOptions.UnidirectionalSequenceLSTMOptions,
        builtinOptions=table("UnidirectionalSequenceLSTMOptions"),
    )
    graph = {"tensors": tensors, "inputs": list(range(13)), "outputs": [15], "operators": [operator]}
    path = lab.folder / "lstm.tflite"
    path.write_bytes(single_opcode_model(schema.BuiltinOperator.UNIDIRECTIONAL_SEQUENCE_LSTM, 1, **graph))
    return path


def assert_shown(cli, path, op, mlir_op):
    for format_name, mark in (("json", op), ("text", op), ("mlir", mlir_op)):
        shown = cli("analyze", path, f"--format={format_name}")
        assert (shown.status, mark in shown.out) == (0, True), shown.text


@pytest.mark.parametrize(
    ("build", "op", "mlir_op"),
    [
        (nested_loops, "WHILE", "tfl.while"),
        (sparse_weights, "FULLY_CONNECTED", "sparse_const"),
        (string_input, "GATHER", "string"),
        (too_large_to_run, "CONV_2D", "1x30000x30000x2"),
        (fused_lstm, "UNIDIRECTIONAL_SEQUENCE_LSTM", "tfl.unidirectional_sequence_lstm"),
    ],
)
def test_an_unusual_graph_is_shown_in_every_format(cli, tf, models, lab, build, op, mlir_op):
    assert_shown(cli, build(tf, models, lab), op, mlir_op)


@pytest.mark.parametrize(
    ("name", "op", "mlir_op"),
    [
        ("custom", "Erf", "tfl.custom"),
        ("flex", "FlexErf", "FlexErf"),
        ("int8_edges", "FULLY_CONNECTED", "quant.uniform"),
        ("no_signatures", "SOFTMAX", "tfl.softmax"),
    ],
)
def test_an_unusual_conversion_is_shown_in_every_format(cli, models, name, op, mlir_op):
    assert_shown(cli, getattr(models, name), op, mlir_op)


def test_an_op_without_its_options_is_shown_but_not_as_mlir(cli, models):
    def without_options(model):
        for operator in model.subgraphs[0].operators:
            operator.builtinOptionsType, operator.builtinOptions = schema.BuiltinOptions.NONE, None

    path = models.edit(models.dense, without_options)
    for format_name in ("json", "text"):
        assert "FULLY_CONNECTED" in cli("analyze", path, f"--format={format_name}").out
    shown = cli("analyze", path, "--format=mlir")
    assert (shown.status, "mlir format cannot show" in shown.err) == (2, True), shown.text
