"""Sets in the style of TensorFlow's lite/testing."""

import os
from pathlib import Path

import numpy as np
import tensorflow as tf

from tflite_testing.zip_test_utils import (
    ExtraConvertOptions,
    create_tensor_data,
    make_zip_of_tests,
    register_make_test_function,
)

v1 = tf.compat.v1


def unary(function):
    def make_graph(parameters):
        x = v1.placeholder(tf.float32, parameters.get("shape", [4]), name="x")
        return [x, None], [function(x, parameters)]

    return make_graph


def feed(parameters, session, inputs, outputs):
    values = [create_tensor_data(np.float32, tensor.shape, -1, 1) for tensor in inputs]
    return values, session.run(outputs, dict(zip(inputs, values, strict=True)))


def negate(x, parameters):
    return -x


@register_make_test_function()
def make_assigned_tests(options):
    def layer(x, parameters):
        return tf.tanh(x @ v1.get_variable("weights", [3, parameters["units"]]))

    def assign_and_feed(parameters, session, inputs, outputs):
        (weights,) = v1.global_variables()
        session.run(weights.assign(create_tensor_data(tf.float32, weights.shape, -1, 1)))
        return feed(parameters, session, inputs, outputs)

    grid = {"shape": [[2, 3]], "units": [2, 5], "fully_quantize": [False, True]}
    make_zip_of_tests(options, [grid, grid], unary(layer), assign_and_feed, use_frozen_graph=True)


@register_make_test_function()
def make_lstm_cell_tests(options):
    def make_graph(parameters):
        steps = [v1.placeholder(tf.float32, [2, 3], name=f"step{i}") for i in range(3)]
        outputs, _ = v1.nn.static_rnn(v1.nn.rnn_cell.BasicLSTMCell(4), steps, dtype=tf.float32)
        return steps, outputs

    def initialize_and_feed(parameters, session, inputs, outputs):
        session.run(v1.global_variables_initializer())
        return feed(parameters, session, inputs, outputs)

    make_zip_of_tests(options, [{"steps": [3]}], make_graph, initialize_and_feed, use_frozen_graph=True)


@register_make_test_function()
def make_mode_aware_tests(options):
    def depends_on_mode(x, parameters):
        return tf.abs(x) if options.run_with_flex else -x

    shapes = [[2]] if options.skip_high_dimension_inputs else [[2], [1, 2, 1, 2, 1]]
    make_zip_of_tests(options, [{"shape": shapes}], unary(depends_on_mode), feed)


@register_make_test_function()
def make_late_options_tests(options):
    extra = ExtraConvertOptions()

    def erf(x, parameters):
        extra.allow_custom_ops = True
        return tf.math.erf(x)

    make_zip_of_tests(options, [{"shape": [[4]]}], unary(erf), feed, extra)


@register_make_test_function(name="make_wrapped_tests")
def wraps_the_converter(options):
    convert = options.tflite_convert_function

    def checked(options, saved_model_dir, input_tensors, output_tensors, **keywords):
        assert Path(saved_model_dir, "saved_model.pb").is_file()
        assert [(name, dtype) for name, _, dtype in input_tensors] == [("x", tf.float32)]
        assert output_tensors == ["Neg"]
        if keywords["test_params"]["shape"] == [2] and options.mlir_quantizer:
            os.abort()
        return convert(options, saved_model_dir, input_tensors, output_tensors, **keywords)

    options.tflite_convert_function = checked
    make_zip_of_tests(options, [{"shape": [[1], [2], [3]]}], unary(negate), feed)


@register_make_test_function()
def make_excused_tests(options):
    options.known_bugs = {r"op='erf'": "12345"}
    options.no_conversion_report = True
    make_zip_of_tests(options, [{"op": ["erf", "abs"]}], unary(lambda x, p: getattr(tf.math, p["op"])(x)), feed)


@register_make_test_function()
def make_missing_op_tests(options):
    options.expected_ops_in_converted_model = ["ABS"]
    make_zip_of_tests(options, [{"shape": [[2]]}], unary(negate), feed)


@register_make_test_function()
def make_odd_labels_tests(options):
    make_zip_of_tests(options, [{"text": ["é" * 130, "../a/b", "<b>it's"]}], unary(negate), feed)


@register_make_test_function()
def make_too_many_tests(options):
    make_zip_of_tests(options, [{"number": list(range(501))}], unary(negate), feed)


@register_make_test_function()
def make_rejected_late_tests(options):
    pick = unary(lambda x, parameters: tf.gather(x, tf.cast(x[0] * 0, tf.int32) + parameters["index"]))
    make_zip_of_tests(options, [{"index": [1, 9]}], pick, feed, expected_tf_failures=1)


def with_rejections(name, sizes, expected):
    def make_tests(options):
        add_pair = unary(lambda x, parameters: tf.add(x, [1.0, 2.0]))
        make_zip_of_tests(options, [{"shape": [[n] for n in sizes]}], add_pair, feed, expected_tf_failures=expected)

    register_make_test_function(f"make_{name}_tests")(make_tests)


with_rejections("counted", [2, 3], expected=1)
with_rejections("miscounted", [2, 3], expected=2)
with_rejections("mostly_rejected", [2, 3, 4, 5, 6, 7], expected=5)
