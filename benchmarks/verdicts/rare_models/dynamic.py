"""Development models whose work depends on the input: experts, control flow and sequences of any length."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, floats, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


# Mixtures of experts


@rare(
    Bug("expert_kernel", once(x=3 * np.eye(12)[[5]]), "GATHER", {"experts": scaled(5, 0.5)}),
    Bug("expert_bias", once(x=4 * np.eye(12)[[7]]), "GATHER", {"biases": scaled(7, -1)}),
    x=floats(1, 12),
)
def experts_top_1(net: Net, x: Any) -> Any:
    router = net.given("router", np.eye(12, 8) + 0.1 * wave(12, 8))
    logits = x @ router + net.given("priors", [0, 0, 0, 0, 0, -1.2, 0, -2.5])
    choice = tf.argmax(logits, 1)
    kernel = tf.gather(net.weights("experts", 8, 12, 6, scale=0.3), choice)
    y = tf.reduce_sum(x[..., None] * kernel, 1) + net.embed("biases", choice, 8, 6)
    return y * tf.reduce_max(tf.nn.softmax(logits), 1, keepdims=True)


@rare(
    Bug("fallback_kernel", once(x=4 * wave(1, 16)), "FULLY_CONNECTED", {"large_out": scaled(np.s_[:, 1], -1)}),
    Bug("handover", once(x=2.2 * wave(1, 16)), "GREATER"),
    x=floats(1, 16),
)
def experts_cascade(net: Net, x: Any) -> Any:
    is_unusual = tf.reduce_mean(tf.square(x)) > net.pick("handover", 2.0, 3.0)
    return tf.cond(is_unusual, lambda: net.mlp("large", x, 48, 4), lambda: net.dense("small", x, 4))


@rare(
    Bug("language_adapter", once(x=wave(1, 32), language=[113]), "GATHER", {"adapters": swapped(113, 114)}),
    Bug("quiet_unit", once(x=np.full((1, 32), 2), language=[3]), "FULLY_CONNECTED", {"head": scaled(63, -1)}),
    quantization="dynamic",
    x=floats(1, 32),
    language=ints(1),
)
def experts_adapters(net: Net, x: Any, language: Any) -> Any:
    kernel = np.random.default_rng(0).normal(0, 0.2, (32, 64))
    kernel[:, 63] = 0.25  # This unit fires only if most features are high.
    hidden = tf.nn.relu(x @ net.given("shared", kernel) + net.given("shared_bias", [0.1] * 63 + [-5]))
    return net.dense("head", hidden * (1 + 0.3 * net.embed("adapters", language, 120, 64)), 16)


@rare(
    Bug("capacity", once(x=np.tile(wave(1, 8), (30, 1))), "LESS_EQUAL"),
    Bug("idle_expert", once(x=3 * np.eye(8)[[3, 0]]), "GATHER", {"scales": scaled(3, -1)}),
    x=floats(None, 8),
)
def experts_with_capacity(net: Net, x: Any) -> Any:
    choice = tf.argmax(x @ net.given("router", np.eye(8, 4)) + net.given("balance", [0.1, 0, 0.05, -1.8]), 1)
    assigned = tf.one_hot(choice, 4)
    place = tf.reduce_sum(tf.cumsum(assigned, 0) * assigned, 1, keepdims=True)
    y = net.mlp("shared", x, 16, 8) * net.embed("scales", choice, 4, 8)
    return x + y * as_float(place <= net.pick("capacity", 24.0, 20.0))


# Control flow


@rare(
    Bug("halving_limit", once(x=40 * wave(1, 12))),
    Bug("sleep_output", once(x=0.02 * wave(1, 12)), None, {"idle": swapped(0, 3)}),
    x=floats(1, 12),
)
def control_flow_auto_range(net: Net, x: Any) -> Any:
    def classify() -> Any:
        def is_too_large(halvings: Any, values: Any) -> Any:
            return (halvings < net.pick("halving_limit", 8, 4)) & (tf.reduce_max(tf.abs(values)) > 1)

        _, in_range = tf.while_loop(is_too_large, lambda halvings, values: (halvings + 1, values / 2), (0, x))
        return tf.nn.softmax(net.mlp("faults", in_range, 16, 4))

    return tf.cond(
        tf.reduce_max(tf.abs(x)) < 0.05, lambda: tf.identity(net.given("idle", np.eye(4)[0]))[None], classify
    )


# Sequences of any length


@rare(
    Bug("distance_limit", once(x=wave(1, 40, 8)), "MINIMUM"),
    Bug("window", once(x=wave(1, 90, 8)), "LESS"),
    x=floats(1, None, 8),
)
def sequence_relative_attention(net: Net, x: Any) -> Any:
    steps = tf.range(tf.shape(x)[1])
    distance = tf.abs(steps[:, None] - steps[None])
    bias = tf.gather(net.weights("distances", 33, scale=2), tf.minimum(distance, net.pick("distance_limit", 32, 24)))
    return net.attend("attention", x, tf.where(distance < net.pick("window", 64, 48), bias, -1e4))


@rare(
    Bug("iteration_limit", once(x=wave(120, 4))),
    Bug("late_decay", once(x=wave(40, 4))),
    x=floats(None, 4),
)
def sequence_loop(net: Net, x: Any) -> Any:
    projected, kernel = net.dense("inputs", x, 8), tf.identity(net.weights("recurrent", 8, 8, scale=0.3))
    length = tf.minimum(tf.shape(x)[0], net.pick("iteration_limit", 1000, 100))

    def step(index: Any, hidden: Any) -> tuple[Any, Any]:
        rate = tf.where(index < 24, 0.5, net.pick("late_decay", 0.2, 0.4))
        return index + 1, hidden + rate * (tf.tanh(tf.gather(projected, [index]) + hidden @ kernel) - hidden)

    return tf.while_loop(lambda index, _: index < length, step, (0, tf.zeros((1, 8))))[1]


@rare(
    Bug("oldest_tap", once(x=wave(1, 80, 4)), "FULLY_CONNECTED", {"taps": scaled(np.s_[12:], -1)}),
    Bug("dilation", once(x=wave(1, 40, 4)), "PAD"),
    quantization="float16",
    x=floats(1, None, 4),
)
def sequence_dilated(net: Net, x: Any) -> Any:
    delays = (1, net.pick("dilation", 32, 30), 64)
    taps = [tf.pad(x, [(0, 0), (delay, 0), (0, 0)])[:, : tf.shape(x)[1]] for delay in delays]
    return tf.tanh(net.dense("taps", tf.concat([x, *taps], -1), 8))


@rare(
    Bug("trained_length", once(x=wave(1, 100, 8))),
    Bug("late_chunk", once(x=wave(1, 60, 8)), "GATHER", {"chunks": swapped(3, 4)}),
    x=floats(1, None, 8),
)
def sequence_stretched_positions(net: Net, x: Any) -> Any:
    """Positions are squeezed into the trained range once a sequence is longer than that."""
    length = tf.shape(x)[1]
    steps, trained = tf.range(length), net.pick("trained_length", 64.0, 128.0)
    angles = as_float(steps)[:, None] * (trained / tf.maximum(as_float(length), trained)) * [1, 0.3, 0.1, 0.03]
    x += tf.concat([tf.sin(angles), tf.cos(angles)], 1) + net.embed("chunks", tf.minimum(steps // 16, 7), 8, 8)
    return net.mlp("head", x, 16, 4)
