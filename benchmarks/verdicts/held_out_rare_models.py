"""The held-out models of the `rare` part. They are defined and proven like those of rare_models.py.

Do not read this file while you work on how inputs are generated.
"""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Net, RareModel, tf
from benchmarks.verdicts.rare_models import as_float, clamp, floats, frames, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


# Text


@rare(
    Bug("last_capital", once(characters=[[1071, 32, 1090, 1091, 1090]]), "LESS_EQUAL"),
    Bug("unknown_character", once(characters=[[53, 48, 32, 8364]])),
    characters=ints(1, None),
)
def text_character_tagger(net: Net, characters: Any) -> Any:
    is_cyrillic_capital = (characters >= 1040) & (characters <= net.pick("last_capital", 1071, 1070))
    lower = characters + 32 * tf.cast(is_cyrillic_capital, tf.int32)
    known = tf.where(lower < 1280, lower, net.pick("unknown_character", 1, 0))
    return net.dense("tags", tf.nn.relu(net.conv("context", net.embed("characters", known, 1280, 8), 16)), 4)


@rare(
    Bug("answer_length", once(ids=[range(2000, 2040)]), "LESS"),
    Bug("added_tokens", once(ids=[[101, 2054, 11_997, 102]]), "GATHER", {"pieces": scaled(np.s_[11_996:], 0)}),
    quantization="dynamic",
    ids=ints(1, None),
)
def text_answer_spans(net: Net, ids: Any) -> Any:
    ends = net.mlp("ends", net.embed("pieces", ids, 12_000, 24), 48, 2)[0]
    steps = tf.range(tf.shape(ids)[1])
    length = steps[None] - steps[:, None]
    is_allowed = (length >= 0) & (length < net.pick("answer_length", 30, 20))
    return tf.sigmoid(ends[:, :1] + tf.transpose(ends[:, 1:])) * as_float(is_allowed)


@rare(
    Bug("soft_cap", once(logits=25 * np.linspace(-1, 1, 48)[None])),
    Bug("smallest_share", once(logits=3 * wave(1, 48))),
    logits=floats(1, 48),
)
def text_sampling_filter(net: Net, logits: Any) -> Any:
    cap = net.pick("soft_cap", 30.0, 50.0)
    chances = tf.nn.softmax(cap * tf.tanh(logits / cap))
    smallest = net.pick("smallest_share", 0.05, 0.1) * tf.reduce_max(chances, 1, keepdims=True)
    kept = chances * as_float(chances >= smallest)
    return kept / tf.reduce_sum(kept, 1, keepdims=True)


# Tables


@rare(
    Bug("split_value", once(applicant=[[63, 30_000, 0.2, 1]]), "GREATER"),
    Bug("leaf_value", once(applicant=[[45, 90_000, 0.7, 0]]), "GATHER", {"leaves": swapped(6, 7)}),
    applicant=floats(1, 4),
)
def tabular_boosted_trees(net: Net, applicant: Any) -> Any:
    """Three trees of depth 3 over age, income, debt ratio and late payments. Each level has one split."""
    features = tf.gather(applicant[0], [[0, 1, 2], [3, 2, 0], [1, 3, 2]])
    splits = tf.constant([[30, 55_000, 0.4], [0.5, 0.6, net.pick("split_value", 62, 65)], [18_000, 2.5, 0.25]])
    leaf = tf.reduce_sum(tf.cast(features > splits, tf.int32) * [4, 2, 1], 1) + tf.constant([0, 8, 16])
    return tf.sigmoid(tf.reduce_sum(tf.gather(net.given("leaves", 0.8 * wave(24, 1) ** 3), leaf), 0))


@rare(
    Bug("stale_median", once(panel=[[140, 4.1, -999, 1.0, 13]]), None, {"medians": scaled(2, 0.5)}),
    Bug("upper_limit", once(panel=[[140, 4.1, 520, 1.0, 13]]), "MINIMUM"),
    panel=floats(1, 5),
)
def tabular_blood_panel(net: Net, panel: Any) -> Any:
    filled = tf.where(tf.equal(panel, -999.0), net.given("medians", [140, 4.2, 100, 0.9, 14]), panel)
    limited = tf.minimum(filled, [170, 8, net.pick("upper_limit", 600, 400), 12, 22.0])
    return net.mlp("risks", (limited - [138, 4, 110, 1, 13.0]) / [20, 1, 50, 1, 3.0], 16, 3)


# Recommenders


@rare(
    Bug("stale_cross", once(country=[187], category=[14], rank=[2]), "GATHER", {"crosses": scaled(187 * 24 + 14, -1)}),
    Bug("last_rank", once(country=[40], category=[3], rank=[180]), "MINIMUM"),
    quantization="float16",
    country=ints(1),
    category=ints(1),
    rank=ints(1),
)
def recommender_wide_and_deep(net: Net, country: Any, category: Any, rank: Any) -> Any:
    wide = net.embed("crosses", country * 24 + category, 250 * 24, 2)
    shown_at = net.embed("ranks", tf.minimum(rank, net.pick("last_rank", 199, 127)), 200, 8)
    x = tf.concat([net.embed("countries", country, 250, 8), net.embed("categories", category, 24, 8), shown_at], 1)
    return tf.sigmoid(wide + net.mlp("deep", x, 32, 2))


@rare(
    Bug("expiry", once(videos=[[5, 61, 700, 9]], hours_ago=[[2, 30, 400, 90]], watched=[[1, 0.5, 1, 0.2]]), "LESS"),
    Bug("replays", once(videos=[[5, 61, 700, 9]], hours_ago=[[2, 3, 4, 9]], watched=[[2.8, 0.5, 1, 0.2]]), "MINIMUM"),
    videos=ints(1, 4),
    hours_ago=floats(1, 4),
    watched=floats(1, 4),
)
def recommender_watch_time(net: Net, videos: Any, hours_ago: Any, watched: Any) -> Any:
    freshness = tf.exp(hours_ago / -500) * as_float(hours_ago < net.pick("expiry", 720.0, 336.0))
    interest = freshness * tf.minimum(watched, net.pick("replays", 3.0, 2.0))
    return net.dense("topics", tf.reduce_sum(net.embed("videos", videos, 4000, 8) * interest[..., None], 1), 12)


# Audio


@rare(
    Bug("highest_bin", once(salience=0.9 * np.eye(360)[[359]]), "GATHER", {"cents": scaled(359, 0)}),
    Bug("voicing", once(salience=0.45 * np.eye(360)[[140]]), "GREATER"),
    salience=floats(1, 360),
)
def audio_pitch_decoder(net: Net, salience: Any) -> Any:
    cents = tf.gather(net.given("cents", 1997.4 + 20 * np.arange(360)), tf.argmax(salience, 1))
    is_voiced = tf.reduce_max(salience, 1) > net.pick("voicing", 0.4, 0.5)
    return 10 * tf.exp(cents * (np.log(2) / 1200)) * as_float(is_voiced)


@rare(
    Bug("largest_gain", frames(30, 32, gain=0.008), "MINIMUM"),
    Bug("hangover", frames(2, 32, gain=0.5) + frames(14, 32, gain=0.001), "LESS"),
    x=floats(1, 32),
)
def audio_gain_control(net: Net, x: Any) -> Any:
    envelope, quiet_frames = net.state("envelope", 1, 1), net.state("quiet_frames", 1, 1)
    peak = tf.reduce_max(tf.abs(x), 1, keepdims=True)
    level, quiet = tf.maximum(peak, 0.8 * envelope), (quiet_frames + 1.0) * as_float(peak < 0.003)
    envelope.assign(level)
    quiet_frames.assign(quiet)
    gain = tf.minimum(0.5 / (level + 1e-4), net.pick("largest_gain", 30.0, 20.0))
    return {"audio": x * gain, "is_speech": as_float(quiet < net.pick("hangover", 12.0, 8.0))}


# Heads of vision models


@rare(
    Bug("far_plane", once(features=20 * wave(1, 6, 6, 8)), "MINIMUM"),
    Bug("near_plane", once(features=20 * wave(1, 6, 6, 8, phase=1)), "MAXIMUM"),
    quantization="float16",
    features=floats(1, 6, 6, 8),
)
def vision_depth_head(net: Net, features: Any) -> Any:
    metres = 4 * tf.exp(0.6 * net.conv("log_depth", features, 1))
    metres = clamp(metres, net.pick("near_plane", 0.25, 0.5), net.pick("far_plane", 80.0, 50.0))
    return {"metres": metres, "disparity": 1 / metres}


@rare(
    Bug("rare_class", once(logits=6 * np.eye(21)[[[[0, 0], [0, 16]]]]), "GATHER", {"palette": swapped(16, 17)}),
    Bug("stale_prior", once(logits=6 * np.eye(21)[[[[0, 15], [0, 0]]]]), None, {"priors": scaled(15, 3)}),
    logits=floats(1, 2, 2, 21),
)
def vision_segment_colours(net: Net, logits: Any) -> Any:
    priors = net.given("priors", [0] + [-0.3] * 14 + [-2.2, -3] + [-2.5] * 4)
    return tf.gather(net.given("palette", 128 + 127 * wave(21, 3)), tf.argmax(logits + priors, -1))


# Sensors


@rare(
    Bug("impact", once(acceleration=np.repeat([1, 0.1, 1.9, 0.6], 6)[None, :, None] * np.ones(3)), "GREATER"),
    Bug("sensor_range", once(acceleration=7 * wave(1, 24, 3)), "MAXIMUM"),
    quantization="dynamic",
    acceleration=floats(1, 24, 3),
)
def sensor_fall_alert(net: Net, acceleration: Any) -> Any:
    limited = clamp(acceleration, net.pick("sensor_range", -8.0, -4.0), 8.0)
    strength = tf.sqrt(tf.reduce_sum(tf.square(limited), -1))
    has_impact = tf.reduce_max(strength, 1) > net.pick("impact", 3.0, 3.5)
    has_free_fall = tf.reduce_min(strength, 1) < 0.4
    activity = net.mlp("activity", tf.reshape(limited, (1, 72)), 32, 5)
    return {"activity": activity, "alert": as_float(has_impact & has_free_fall)}


@rare(
    Bug("hot_range", once(millivolts=[30], ambient=[22]), "GATHER", {"polynomials": scaled((2, 2), -1)}),
    Bug("open_circuit", once(millivolts=[58], ambient=[22]), "GREATER"),
    millivolts=floats(1),
    ambient=floats(1),
)
def sensor_thermocouple(net: Net, millivolts: Any, ambient: Any) -> Any:
    total = millivolts + 0.0407 * ambient
    segment = tf.cast(total >= 0, tf.int32) + tf.cast(total >= 20.644, tf.int32)
    polynomials = net.given("polynomials", [[0, 24.2, -1.6], [0, 24.6, -0.018], [36, 21.1, 0.066]])
    terms = tf.gather(polynomials, segment)
    celsius = terms[:, 0] + total * (terms[:, 1] + total * terms[:, 2])
    return tf.where(millivolts > net.pick("open_circuit", 54.9, 60.0), -273.0, celsius)


# Streaming state


@rare(
    Bug("gate", frames(4, 2, 0.2) + frames(1, 2, 0.2, 8), "LESS"),
    Bug("lost_track", frames(4, 2, 0.2) + frames(14, 2, 0.2, 60), "GREATER"),
    x=floats(1, 2),
)
def streaming_tracker(net: Net, x: Any) -> Any:
    position, velocity, misses = net.state("position", 1, 2), net.state("velocity", 1, 2), net.state("misses", 1, 1)
    predicted = position + velocity
    residual = x - predicted
    is_match = as_float(tf.reduce_sum(tf.square(residual), 1, keepdims=True) < net.pick("gate", 144.0, 100.0))
    missed = (misses + 1.0) * (1 - is_match)
    keeps = 1 - as_float(missed > net.pick("lost_track", 10.0, 15.0))
    updated = keeps * (predicted + 0.5 * is_match * residual) + (1 - keeps) * x
    velocity.assign(keeps * (velocity + 0.1 * is_match * residual))
    position.assign(updated)
    misses.assign(keeps * missed)
    return updated


# Mixtures of experts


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
