"""Branches, loops, variables, and ops that only pass a value on."""

from typing import Any

import tensorflow as tf
from _device_faults import GPU_CONSTANT, MICRO_SIZE
from _faults import known
from _movement import operand

from tflite_testing.op_test import FOLDED, Input, Parameters, grid, op_test


def in_turn(*values: Any) -> Any:
    """Returns a `values` function that gives the next value in each call, so that every branch is taken."""
    remaining = iter(values)
    return lambda rng, shape: next(remaining)


BRANCHES = {
    "arithmetic": (lambda x, y: x + y, lambda x, y: x * y),
    "pass_through": (lambda x, y: x, lambda x, y: y),
    "other_captures": (lambda x, y: -x, lambda x, y: y * y),
    "constant": (lambda x, y: tf.constant(7, x.dtype, [2]), lambda x, y: tf.reshape(y, [-1])[:1] * [1, 2]),
    "two_results": (lambda x, y: (x - y, y), lambda x, y: (y, x + x)),
    "other_shapes": (lambda x, y: tf.reshape(x, [-1]), lambda x, y: tf.reshape(tf.stack([y, x]), [-1])),
    "nested": (lambda x, y: tf.cond(tf.reduce_sum(x - y) > 0, lambda: x, lambda: x - y), lambda x, y: y + 1),
}


@op_test(
    "cond",
    grid(branches=list(BRANCHES), shape=[[], [2, 3]], dtype=[tf.float32, tf.int32]),
    grid(branches=["pass_through"], shape=[[3]], dtype=[tf.string, tf.bool, tf.int64]),
    grid(branches=["arithmetic", "other_shapes"], shape=[[2, 3]], resized=[[4, 1]]),
    grid(branches=["arithmetic"], shape=[[2, 3]], always=[False, True]),
    inputs=lambda p: [
        Input([], tf.bool, values=in_turn(*[True, False] * 4))
        if p.always is None
        else Input(values=p.always, constant=True),
        operand(p),
        operand(p),
    ],
    kernels=lambda p: "IF" if p.always is None else "ADD" if p.always else "MUL",
    absent=lambda p: [] if p.always is None else ["IF"],
    calls=lambda p: 8 if p.branches == "nested" else 4,
)
def cond(p: Parameters, condition: Any, x: Any, y: Any) -> Any:
    if_true, if_false = BRANCHES[p.branches]
    return tf.cond(condition, lambda: if_true(x, y), lambda: if_false(x, y))


def repeat(count: Any, step: Any, values: list[Any], growing: bool = False) -> Any:
    """Returns the values after running `values = step(index, *values)` `count` times, in a tf.while_loop."""
    shapes = [tf.TensorShape([None, *value.shape[1:]]) if growing else value.shape for value in values]
    return tf.while_loop(
        lambda index, *values: index < count,
        lambda index, *values: [index + 1, *step(index, *values)],
        [tf.constant(0), *values],
        [tf.TensorShape([]), *shapes],
    )


# Each takes the loop's index, its two values, and a tensor from outside the loop.
BODIES = {
    "accumulate": lambda i, a, b, outer: [a + outer, b],
    "swap": lambda i, a, b, outer: [b, a],
    "fibonacci": lambda i, a, b, outer: [b, a + b],
    "duplicate": lambda i, a, b, outer: [a - b, a - b],
    "replace": lambda i, a, b, outer: [outer, a],
    "reset": lambda i, a, b, outer: [outer, b],
    "reverse": lambda i, a, b, outer: [a[::-1], b],
    "by_index": lambda i, a, b, outer: [a + tf.cast(i, a.dtype), b - a],
    "branch": lambda i, a, b, outer: tf.cond(i < 2, lambda: [a + b, b], lambda: [a, b - a]),
    "nested": lambda i, a, b, outer: repeat(i, lambda j, c, d: [c + outer, d + c], [a, b])[1:],
    "grow": lambda i, a, b, outer: [tf.concat([a, outer], 0), b],
    "grow_and_swap": lambda i, a, b, outer: [b, tf.concat([a, outer], 0)],
}


@op_test(
    "while",
    grid(body=list(BODIES), shape=[[2, 3]], dtype=[tf.float32, tf.int32]),
    grid(body=["accumulate", "fibonacci", "by_index", "branch", "nested", "grow"], shape=[[3]], count=[3]),
    grid(body=["reverse", "grow"], shape=[[4]], dtype=[tf.bool]),
    grid(body=["reverse", "reset"], shape=[[4]], dtype=[tf.string]),
    grid(body=["accumulate", "fibonacci"], shape=[[]], dtype=[tf.float32, tf.int64]),
    grid(body=["accumulate", "fibonacci"], resized=[[4, 1]], shape=[[2, 3]]),
    inputs=lambda p: [
        Input(values=p.count, constant=True) if p.count else Input([], tf.int32, values=in_turn(5, 0, 1, 4)),
        *[operand(p)] * 3,
    ],
    kernels="WHILE",
    calls=lambda p: 2 if p.count else 4,
)
def while_loop(p: Parameters, count: Any, a: Any, b: Any, outer: Any) -> Any:
    def step(index: Any, a: Any, b: Any) -> Any:
        return BODIES[p.body](index, a, b, outer)

    return repeat(count, step, [a, b], growing=p.body.startswith("grow"))


def stateful_update(p: Parameters, state: Any, x: Any) -> Any:
    if p.update == "replace":
        return state.assign(x)
    if p.update == "add":
        return state.assign_add(x)
    if p.update == "in_branch":
        return tf.cond(tf.reduce_sum(x) > 0, lambda: state.assign_add(x), lambda: state.assign(x))
    return repeat(3, lambda index, last: [state.assign(state - last)], [x])[1]


@op_test(
    "variables",
    grid(update=["replace", "add", "in_branch", "in_loop"], shape=[[], [2, 3]], dtype=[tf.float32, tf.int32]),
    grid(update=["replace"], shape=[[4]], dtype=[tf.int64, tf.uint8, tf.bool, tf.complex64]),
    inputs=lambda p: [operand(p, constant=True), operand(p)],
    kernels=["CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"],
    calls=6,
)
def variables(p: Parameters, initial: Any, x: Any) -> Any:
    state = tf.Variable(initial)
    before = state.read_value()
    with tf.control_dependencies([before]):
        updated = stateful_update(p, state, x)
    with tf.control_dependencies([updated]):
        return [before, state.read_value()]


@op_test(
    "control_dep",
    grid(shape=[[4], [2, 3, 2]], waits_for=["assertion", "unused_op", "other_output", "no_op"]),
    inputs=lambda p: [operand(p), operand(p)],
    kernels="MUL",
    absent=["EXP", "LESS", "FlexAssert"],
)
def control_dependency(p: Parameters, x: Any, y: Any) -> Any:
    total = x + y
    earlier = {
        "assertion": lambda: tf.raw_ops.Assert(condition=tf.reduce_max(x) < 100.0, data=[x]),
        "unused_op": lambda: tf.exp(x),
        "other_output": lambda: total,
        "no_op": tf.no_op,
    }[p.waits_for]()
    with tf.control_dependencies([earlier]):
        return [x * y, total]


IDENTITIES = {
    "identity": tf.identity,
    "identity_n": lambda x: tf.identity_n([x, x])[1],
    "snapshot": lambda x: tf.raw_ops.Snapshot(input=x),
    "stop_gradient": tf.stop_gradient,
    "twice": lambda x: [tf.identity(x), tf.identity(x)],
}


@op_test(
    "identity",
    grid(op=list(IDENTITIES), shape=[[], [2, 3]], between=[False, True]),
    grid(op=["identity"], shape=[[5]], dtype=[tf.float16, tf.uint8, tf.int64, tf.bool, tf.string]),
    grid(op=["identity"], shape=[[2, 3]], resized=[[4, 1], [0, 3]]),
    inputs=lambda p: [operand(p)],
    kernels=lambda p: ["ABS", "NEG"] if p.between else FOLDED,
)
def identity(p: Parameters, x: Any) -> Any:
    if p.between:
        return tf.nest.map_structure(tf.negative, IDENTITIES[p.op](tf.abs(x)))
    return IDENTITIES[p.op](x)


@op_test(
    "placeholder_with_default",
    grid(shape=[[], [2, 3]], dtype=[tf.float32, tf.int32, tf.int64], default=["constant", "input"]),
    inputs=lambda p: [operand(p), operand(p, constant=p.default == "constant")],
    kernels="SUB",
)
def placeholder_with_default(p: Parameters, x: Any, default: Any) -> Any:
    return tf.compat.v1.placeholder_with_default(default, p.shape) - x


KNOWN_FAILURES = [
    known("loop-swaps-arguments", "while body=swap|replace|grow_and_swap"),
    known("loop-moves-string", "while body=reset dtype=tf.string", "run"),
    GPU_CONSTANT("placeholder_with_default default=constant dtype=tf.float32 shape=[2,3]"),
    MICRO_SIZE("cond branches=other_shapes dtype=tf.float32 shape=[]"),
]
