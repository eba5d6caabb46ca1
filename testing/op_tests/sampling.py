"""Random numbers, which are compared by their distribution."""

from typing import Any

import tensorflow as tf

from tflite_testing.op_test import Input, Parameters, grid, op_test

DRAWS = (
    grid(shape=[[2001], [41, 50], [2, 5, 7, 30]], seeds=[(1, 2), (2**40, 7)], variable_shape=[False, True]),
    grid(shape=[[2001]], seeds=[(3, 4)], variable_shape=[True], stretched=[True]),
)


def shape_operand(p: Parameters) -> list[Input]:
    return [Input(values=p.shape, constant=not p.variable_shape)]


def stretch(p: Parameters, draws: Any) -> Any:
    return draws * 3.0 - 5.0 if p.stretched else draws


@op_test("random_uniform", *DRAWS, inputs=shape_operand, kernels="RANDOM_UNIFORM", random=True)
def random_uniform(p: Parameters, shape: Any) -> Any:
    return stretch(p, tf.raw_ops.RandomUniform(shape=shape, dtype=tf.float32, seed=p.seeds[0], seed2=p.seeds[1]))


@op_test("random_standard_normal", *DRAWS, inputs=shape_operand, kernels="RANDOM_STANDARD_NORMAL", random=True)
def random_standard_normal(p: Parameters, shape: Any) -> Any:
    return stretch(p, tf.raw_ops.RandomStandardNormal(shape=shape, dtype=tf.float32, seed=p.seeds[0], seed2=p.seeds[1]))


@op_test(
    "multinomial",
    grid(
        shape=[[1, 2], [1, 9], [3, 5]],
        range=[(-1.5, 1.5)],
        index_type=[tf.int32, tf.int64],
        variable_count=[False, True],
    ),
    # Logits that overflow unless each row's maximum is subtracted first.
    grid(shape=[[2, 4]], range=[(998, 1000)], index_type=[tf.int64]),
    inputs=lambda p: [Input(p.shape, range=p.range), Input(values=2000, constant=not p.variable_count)],
    kernels="MULTINOMIAL",
    random="rows",
)
def multinomial(p: Parameters, logits: Any, count: Any) -> Any:
    return tf.raw_ops.Multinomial(logits=logits, num_samples=count, seed=5, seed2=6, output_dtype=p.index_type)
