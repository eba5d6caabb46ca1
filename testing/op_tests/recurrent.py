"""Recurrent networks in the forms that reach the converter: unrolled, in a loop, or marked for fusion."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from _device_faults import MICRO_SIZE

from tflite_testing.op_test import Input, Parameters, grid, op_test, pairwise

# Takes one step's input and the state. Returns the next state, whose first part is the output.
Cell = Callable[[Any, list[Any]], list[Any]]


def weights(p: Parameters, *shape: int) -> Any:
    """Returns random weights, scaled so that the gates neither saturate nor stay linear."""
    return tf.constant(p.rng.uniform(-2, 2, shape) / np.sqrt(shape[0]), tf.float32)


def dense(p: Parameters, outputs: int) -> Callable[[Any, Any], Any]:
    kernel, bias = weights(p, p.features + p.units, outputs), weights(p, outputs)
    return lambda x, hidden: tf.nn.bias_add(tf.concat([x, hidden], 1) @ kernel, bias)


def plain_cell(p: Parameters) -> Cell:
    layer = dense(p, p.units)
    return lambda x, state: [tf.tanh(layer(x, state[0]))]


def lstm_step(gates: Any, memory: Any) -> list[Any]:
    keep_new, keep_old, new, show = tf.split(gates, 4, 1)
    memory = tf.sigmoid(keep_old) * memory + tf.sigmoid(keep_new) * tf.tanh(new)
    return [tf.sigmoid(show) * tf.tanh(memory), memory]


def lstm_cell(p: Parameters) -> Cell:
    layer = dense(p, 4 * p.units)
    return lambda x, state: lstm_step(layer(x, state[0]), state[1])


def gru_cell(p: Parameters) -> Cell:
    gates, candidate = dense(p, 2 * p.units), dense(p, p.units)

    def step(x: Any, state: list[Any]) -> list[Any]:
        reset, update = tf.split(tf.sigmoid(gates(x, state[0])), 2, 1)
        return [update * state[0] + (1 - update) * tf.tanh(candidate(x, reset * state[0]))]

    return step


CELLS = {"plain": plain_cell, "lstm": lstm_cell, "gru": gru_cell}


def sequence(p: Parameters, **options: Any) -> Input:
    return Input([p.batch, p.steps, p.features], range=(-1, 1), **options)


def first_state(p: Parameters, cell: str) -> list[Input]:
    return [Input([p.batch, p.units], range=(-1, 1))] * (2 if cell == "lstm" else 1)


def unrolled(cell: Cell, x: Any, state: list[Any]) -> list[Any]:
    outputs = []
    for step_input in tf.unstack(x, axis=1):
        state = cell(step_input, state)
        outputs.append(state[0])
    return [tf.stack(outputs, 1), *state]


UNROLLED = (
    pairwise(batch=[1, 3], steps=[1, 2, 6], features=[3, 8], units=[4, 7]),
    grid(batch=[1, 2], steps=[3], features=[16], units=[32], quantize=["dynamic", "float16"]),
)
GATED_KERNELS = ["FULLY_CONNECTED", "LOGISTIC", "TANH"]


@op_test("lstm", *UNROLLED, inputs=lambda p: [sequence(p), *first_state(p, "lstm")], kernels=GATED_KERNELS)
def lstm(p: Parameters, x: Any, *state: Any) -> Any:
    return unrolled(lstm_cell(p), x, list(state))


@op_test("unfused_gru", *UNROLLED, inputs=lambda p: [sequence(p), *first_state(p, "gru")], kernels=GATED_KERNELS)
def gru(p: Parameters, x: Any, *state: Any) -> Any:
    return unrolled(gru_cell(p), x, list(state))


def lengths(p: Parameters) -> Input:
    """Returns sequence lengths that differ within a batch, and are all shorter than the number of steps."""
    return Input([p.batch], tf.int32, range=(1, p.steps - 1), distinct=True)


def masked_step(cell: Cell, x: Any, state: list[Any], active: Any) -> tuple[Any, list[Any]]:
    """Runs one step of the cell. A sequence that has ended keeps its state, and outputs zeros."""
    active = active[:, None]
    state = [tf.where(active, new, old) for new, old in zip(cell(x, state), state, strict=True)]
    return tf.where(active, state[0], 0.0), state


@op_test(
    "static_rnn_with_control_flow_v2",
    grid(cell=list(CELLS), batch=[1, 3], steps=[4], features=[3], units=[5]),
    inputs=lambda p: [sequence(p), lengths(p), *first_state(p, p.cell)],
    kernels=["IF", "FULLY_CONNECTED|BATCH_MATMUL", "TANH"],
    calls=2,
)
def unrolled_with_early_end(p: Parameters, x: Any, lengths: Any, *first: Any) -> Any:
    cell, longest = CELLS[p.cell](p), tf.reduce_max(lengths)

    def step(index: int, state: list[Any]) -> Any:
        return tf.cond(
            index < longest,
            lambda: masked_step(cell, x[:, index], state, index < lengths),
            lambda: (tf.zeros([p.batch, p.units]), state),
        )

    outputs, state = [], list(first)
    for index in range(p.steps):
        output, state = step(index, state)
        outputs.append(output)
    return [tf.stack(outputs, 1), *state]


@op_test(
    "dynamic_rnn",
    grid(cell=list(CELLS), batch=[1, 3], steps=[5], features=[3], units=[4], masked=[False, True]),
    grid(cell=list(CELLS), batch=[2], steps=[3], features=[5], units=[6], later_steps=[8]),
    grid(cell=list(CELLS), batch=[2], steps=[3], features=[16], units=[32], quantize=["dynamic"]),
    inputs=lambda p: [
        sequence(p, resized=p.later_steps and [p.batch, p.later_steps, p.features]),
        lengths(p) if p.masked else None,
        *first_state(p, p.cell),
    ],
    kernels=["WHILE", "FULLY_CONNECTED", "TANH"],
    calls=2,
)
def looped(p: Parameters, x: Any, lengths: Any, *first: Any) -> Any:
    cell, steps = CELLS[p.cell](p), tf.shape(x)[1]
    inputs = tf.TensorArray(tf.float32, steps).unstack(tf.transpose(x, [1, 0, 2]))

    def step(index: Any, outputs: Any, state: list[Any]) -> Any:
        if p.masked:
            output, state = masked_step(cell, inputs.read(index), state, index < lengths)
        else:
            state = cell(inputs.read(index), state)
            output = state[0]
        return index + 1, outputs.write(index, output), state

    empty = tf.TensorArray(tf.float32, steps, element_shape=[p.batch, p.units])
    _, outputs, state = tf.while_loop(lambda index, *_: index < steps, step, [0, empty, list(first)])
    return [tf.transpose(outputs.stack(), [1, 0, 2]), *state]


@op_test(
    "fused_lstm",
    grid(batch=[1, 3], steps=[4], features=[3], units=[5], time_major=[False, True], backwards=[False, True]),
    grid(batch=[2], steps=[3], features=[32], units=[32], quantize=["dynamic", "float16"]),
    grid(batch=[1, 2], steps=[3], features=[4], units=[5], quantize=["int8"]),
    inputs=lambda p: [Input([p.steps, p.batch, p.features], range=(-1, 1)) if p.time_major else sequence(p)],
    kernels="UNIDIRECTIONAL_SEQUENCE_LSTM",
)
def fused_lstm(p: Parameters, x: Any) -> Any:
    """Runs an LSTM as a function with Keras 2's arguments, results and attributes, which the converter fuses."""
    time_axis = 0 if p.time_major else 1
    attributes = {"api_implements": "lstm_layer", "time_major": bool(p.time_major), "go_backwards": bool(p.backwards)}

    @tf.function(autograph=False, experimental_attributes=attributes)
    def layer(x: Any, hidden: Any, memory: Any, kernel: Any, recurrent_kernel: Any, bias: Any) -> Any:
        outputs = []
        for step_input in tf.unstack(x, axis=time_axis)[:: -1 if p.backwards else 1]:
            hidden, memory = lstm_step(step_input @ kernel + hidden @ recurrent_kernel + bias, memory)
            outputs.append(hidden)
        return hidden, tf.stack(outputs, time_axis), hidden, memory, tf.constant(0.0)

    zeros, gates = tf.zeros([p.batch, p.units]), 4 * p.units
    last, outputs, *_ = layer(
        x, zeros, zeros, weights(p, p.features, gates), weights(p, p.units, gates), weights(p, gates)
    )
    return [last, outputs]


KNOWN_FAILURES = [
    MICRO_SIZE("dynamic_rnn units=4"),
]
