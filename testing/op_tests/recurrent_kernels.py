"""LiteRT's recurrent kernels, each alone in a model. Their state persists from one call to the next."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from _device_faults import MICRO_SVDF
from _faults import known

from tflite_testing.op_test import Builtin, Input, Parameters, grid, op_test, pairwise

# Takes one step's input and the state. Returns the next state, whose first part is the output.
Cell = Callable[[Any, list[Any]], list[Any]]

# Each with its number in the schema's ActivationFunctionType.
ACTIVATIONS = {"none": (0, tf.identity), "relu": (1, tf.nn.relu), "relu6": (3, tf.nn.relu6), "tanh": (4, tf.tanh)}
CALLS = 3
FEATURES, UNITS, PROJECTED = 3, 5, 4
CELL_CLIP, PROJECTION_CLIP = 0.4, 0.3
NORM_EPSILON = 1e-8


def weights(*shape: int) -> Input:
    return Input(shape, range=(-0.8, 0.8), constant=True)


def state(*shape: int) -> Input:
    return Input(shape, state=True)


def one_step(p: Parameters) -> Input:
    return Input([p.batch, FEATURES], range=(-2, 2))


def sequence(p: Parameters) -> Input:
    return Input([p.steps, p.batch, FEATURES] if p.time_major else [p.batch, p.steps, FEATURES], range=(-2, 2))


def kernel(p: Parameters, name: str, options_table: str, **fields: Any) -> Builtin:
    return Builtin(name, options_table, fusedActivationFunction=ACTIVATIONS[p.activation][0], **fields)


def activate(p: Parameters, x: Any) -> Any:
    return ACTIVATIONS[p.activation][1](x)


def project(x: Any, matrix: Any) -> Any:
    return tf.matmul(x, matrix, transpose_b=True)


def run(cell: Cell, inputs: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
    """Returns the cell's output at each step, and stores the last state in the variables."""
    outputs, current = [], [variable.read_value() for variable in variables]
    for x in inputs:
        current = cell(x, current)
        outputs.append(current[0])
    with tf.control_dependencies([variable.assign(value) for variable, value in zip(variables, current, strict=True)]):
        return [tf.identity(output) for output in outputs]


def scan(p: Parameters, cell: Cell, x: Any, variables: Sequence[Any], direction: int = 1) -> Any:
    time_axis = 0 if p.time_major else 1
    return tf.stack(run(cell, tf.unstack(x, axis=time_axis)[::direction], variables)[::direction], time_axis)


def both_directions(p: Parameters, forward: Any, backward: Any) -> Any:
    return tf.concat([forward, backward], -1) if p.merged else [forward, backward]


def rnn_operands(p: Parameters) -> list[Input]:
    return [weights(UNITS, FEATURES), weights(UNITS, UNITS), weights(UNITS), state(p.batch, UNITS)]


def rnn_cell(p: Parameters, from_input: Any, from_state: Any, bias: Any) -> Cell:
    return lambda x, current: [activate(p, project(x, from_input) + project(current[0], from_state) + bias)]


@op_test(
    "rnn_kernel",
    grid(batch=[1, 3], activation=list(ACTIVATIONS)),
    inputs=lambda p: [one_step(p), *rnn_operands(p)],
    kernels="RNN",
    builtin=lambda p: kernel(p, "RNN", "RNNOptions"),
    calls=CALLS,
)
def rnn(p: Parameters, x: Any, *operands: Any) -> Any:
    return run(rnn_cell(p, *operands[:3]), [x], operands[3:])


SEQUENCES: dict[str, Any] = {"batch": [1, 3], "steps": [1, 4], "time_major": [False, True]}


@op_test(
    "unidirectional_sequence_rnn",
    grid(**SEQUENCES, activation=["relu", "tanh"]),
    inputs=lambda p: [sequence(p), *rnn_operands(p)],
    kernels="UNIDIRECTIONAL_SEQUENCE_RNN",
    builtin=lambda p: kernel(p, "UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNNOptions", timeMajor=p.time_major),
    calls=CALLS,
)
def sequence_rnn(p: Parameters, x: Any, *operands: Any) -> Any:
    return scan(p, rnn_cell(p, *operands[:3]), x, operands[3:])


@op_test(
    "bidirectional_sequence_rnn",
    grid(**SEQUENCES, merged=[False, True], activation=["tanh"]),
    # The last three operands are an auxiliary input and its weights.
    inputs=lambda p: [sequence(p), *rnn_operands(p), *rnn_operands(p), *[None] * 3],
    kernels="BIDIRECTIONAL_SEQUENCE_RNN",
    builtin=lambda p: kernel(
        p,
        "BIDIRECTIONAL_SEQUENCE_RNN",
        "BidirectionalSequenceRNNOptions",
        timeMajor=p.time_major,
        mergeOutputs=p.merged,
    ),
    calls=CALLS,
)
def bidirectional_rnn(p: Parameters, x: Any, *operands: Any) -> Any:
    forward = scan(p, rnn_cell(p, *operands[:3]), x, operands[3:4])
    return both_directions(p, forward, scan(p, rnn_cell(p, *operands[4:7]), x, operands[7:8], direction=-1))


def per_gate(p: Parameters, *shape: int) -> list[Input | None]:
    """Returns weights for the input, forget, cell and output gates. If coupled, the input gate is 1 - forget gate."""
    return [None if p.coupled else weights(*shape), *[weights(*shape)] * 3]


def lstm_weights(p: Parameters) -> list[Input | None]:
    """Returns the 17 weight and bias operands of one direction of an LSTM."""
    peepholes = per_gate(p, UNITS)[:3] if p.peephole else [None] * 3
    projection = [weights(PROJECTED, UNITS), weights(PROJECTED)] if p.projection else [None] * 2
    recurrent = per_gate(p, UNITS, PROJECTED if p.projection else UNITS)
    return [*per_gate(p, UNITS, FEATURES), *recurrent, *peepholes, *per_gate(p, UNITS), *projection]


def lstm_state(p: Parameters) -> list[Input]:
    return [state(p.batch, PROJECTED if p.projection else UNITS), state(p.batch, UNITS)]


def lstm_operands(p: Parameters) -> list[Input | None]:
    return [*lstm_weights(p), *lstm_state(p), *(per_gate(p, UNITS) if p.layer_norm else [None] * 4)]


def lstm_kernel(p: Parameters, name: str, options_table: str, **fields: Any) -> Builtin:
    clips = {"cellClip": CELL_CLIP, "projClip": PROJECTION_CLIP} if p.clipped else {}
    return kernel(p, name, options_table, **clips, **fields)


def lstm_cell(p: Parameters, operands: Sequence[Any], norms: Sequence[Any] = (None,) * 4) -> Cell:
    from_input, from_output, biases = operands[0:4], operands[4:8], operands[11:15]
    peepholes = [operands[8], operands[9], None, operands[10]]
    projection, projection_bias = operands[15:17]

    def gate(number: int, x: Any, output: Any, memory: Any) -> Any:
        total = project(x, from_input[number]) + project(output, from_output[number])
        if peepholes[number] is not None:
            total += peepholes[number] * memory
        if norms[number] is not None:
            mean, variance = tf.nn.moments(total, [1], keepdims=True)
            total = (total - mean) * tf.math.rsqrt(variance + NORM_EPSILON) * norms[number]
        return total + biases[number]

    def clip(x: Any, limit: float) -> Any:
        return tf.clip_by_value(x, -limit, limit) if p.clipped else x

    def step(x: Any, current: list[Any]) -> list[Any]:
        keep_old = tf.sigmoid(gate(1, x, *current))
        keep_new = 1 - keep_old if p.coupled else tf.sigmoid(gate(0, x, *current))
        memory = clip(keep_old * current[1] + keep_new * activate(p, gate(2, x, *current)), CELL_CLIP)
        output = tf.sigmoid(gate(3, x, current[0], memory)) * activate(p, memory)
        if p.projection:
            output = clip(project(output, projection) + projection_bias, PROJECTION_CLIP)
        return [output, memory]

    return step


LSTM_FORMS: dict[str, Any] = dict.fromkeys(["coupled", "peephole", "projection", "clipped"], (False, True))


@op_test(
    "lstm_kernel",
    grid(**LSTM_FORMS, layer_norm=[False, True], batch=[2], activation=["tanh"]),
    grid(batch=[1, 5], activation=["tanh", "relu"]),
    inputs=lambda p: [one_step(p), *lstm_operands(p)],
    kernels="LSTM",
    builtin=lambda p: lstm_kernel(p, "LSTM", "LSTMOptions"),
    calls=CALLS,
)
def lstm(p: Parameters, x: Any, *operands: Any) -> Any:
    return run(lstm_cell(p, operands, operands[19:]), [x], operands[17:19])


@op_test(
    "unidirectional_sequence_lstm",
    pairwise(
        **LSTM_FORMS, layer_norm=[False, True], time_major=[False, True], batch=[3], steps=[4], activation=["tanh"]
    ),
    grid(**SEQUENCES, activation=["tanh"]),
    inputs=lambda p: [sequence(p), *lstm_operands(p)],
    kernels="UNIDIRECTIONAL_SEQUENCE_LSTM",
    builtin=lambda p: lstm_kernel(
        p, "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTMOptions", timeMajor=p.time_major
    ),
    calls=CALLS,
)
def sequence_lstm(p: Parameters, x: Any, *operands: Any) -> Any:
    return scan(p, lstm_cell(p, operands, operands[19:]), x, operands[17:19])


@op_test(
    "bidirectional_sequence_lstm",
    pairwise(**LSTM_FORMS, merged=[False, True], time_major=[False, True], batch=[3], steps=[3], activation=["tanh"]),
    grid(batch=[1, 3], steps=[3], time_major=[False, True], merged=[False, True], activation=["tanh"]),
    # The last nine operands are an auxiliary input and its weights.
    inputs=lambda p: [sequence(p), *lstm_weights(p) * 2, *lstm_state(p) * 2, *[None] * 9],
    kernels="BIDIRECTIONAL_SEQUENCE_LSTM",
    builtin=lambda p: lstm_kernel(
        p,
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        "BidirectionalSequenceLSTMOptions",
        timeMajor=p.time_major,
        mergeOutputs=p.merged,
    ),
    calls=2,
)
def bidirectional_lstm(p: Parameters, x: Any, *operands: Any) -> Any:
    forward = scan(p, lstm_cell(p, operands[:17]), x, operands[34:36])
    return both_directions(p, forward, scan(p, lstm_cell(p, operands[17:34]), x, operands[36:38], direction=-1))


@op_test(
    "svdf",
    pairwise(batch=[1, 3], rank=[1, 2, 3], memory=[1, 4], bias=[False, True], activation=["none", "relu"]),
    inputs=lambda p: [
        one_step(p),
        weights(UNITS * p.rank, FEATURES),
        weights(UNITS * p.rank, p.memory),
        weights(UNITS) if p.bias else None,
        state(p.batch, UNITS * p.rank * p.memory),
    ],
    kernels="SVDF",
    builtin=lambda p: kernel(p, "SVDF", "SVDFOptions", rank=p.rank),
    calls=lambda p: p.memory + 2,
)
def svdf(p: Parameters, x: Any, over_features: Any, over_time: Any, bias: Any, history: Any) -> Any:
    """Computes an SVDF: each filter weights its last few responses, and each unit sums `rank` filters."""
    older = tf.reshape(history, [p.batch, -1, p.memory])[..., 1:]
    responses = tf.concat([older, project(x, over_features)[..., None]], -1)
    with tf.control_dependencies([history.assign(tf.reshape(responses, history.shape))]):
        units = tf.reduce_sum(tf.reshape(responses * over_time, [p.batch, UNITS, -1]), -1)
    return activate(p, units + bias if p.bias else units)


KNOWN_FAILURES = [
    known("lstm-merged-outputs", "bidirectional_sequence_lstm merged=True time_major=False batch=3"),
    MICRO_SVDF("svdf bias=False"),
]
