"""Development models of audio, sensors, streaming state and controllers."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, frames, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


# Audio


@rare(
    Bug("energy_minimum", once(audio=1e-4 * wave(1, 400)), "MAXIMUM"),
    Bug("dynamic_range", once(audio=wave(1, 400) * np.repeat([0.9, 2e-4], 200))),
    audio=floats(1, 400),
)
def audio_log_spectrum(net: Net, audio: Any) -> Any:
    energy = tf.square(tf.reshape(audio, (10, 40)) @ net.weights("filters", 40, 64, scale=0.15))
    bands = tf.reduce_mean(tf.reshape(energy, (10, 8, 8)), -1)
    decibels = 4.343 * tf.math.log(tf.maximum(bands, net.pick("energy_minimum", 1e-10, 1e-6)))
    return tf.maximum(decibels, tf.reduce_max(decibels) - net.pick("dynamic_range", 80.0, 60.0))


@rare(
    Bug("negative_limit", once(pcm=32_000 * wave(1, 160)), "MAXIMUM"),
    Bug("compression_ratio", once(pcm=14_000 * wave(1, 160))),
    pcm=floats(1, 160),
)
def audio_compressor(net: Net, pcm: Any) -> Any:
    excess = tf.nn.relu(pcm - 8000) - tf.nn.relu(-pcm - 8000)
    louder = 2 * (pcm - excess * net.pick("compression_ratio", 0.5, 0.75))
    return clamp(louder, net.pick("negative_limit", -32_768.0, -30_000.0), 32_767.0) / 32_768


@rare(
    Bug("gate_gain", once(audio=0.005 * wave(1, 128))),
    Bug("clipping_limit", once(audio=np.clip(1.15 * wave(1, 128), -1, 1)), "GREATER"),
    audio=floats(1, 128),
)
def audio_noise_gate(net: Net, audio: Any) -> Any:
    level = tf.sqrt(tf.reduce_mean(tf.square(audio), 1, keepdims=True))
    gated = audio * tf.where(level < 0.01, net.pick("gate_gain", 0.1, 0.3), 1.0)
    clipped = tf.reduce_mean(as_float(tf.abs(audio) >= 0.99), 1, keepdims=True)
    return tf.where(clipped > net.pick("clipping_limit", 0.25, 0.5), 0.5 * gated, gated)


@rare(
    Bug("last_code", once(codes=[[128, 200, 255, 190] * 8]), "GATHER", {"levels": scaled(255, -1)}),
    Bug("positive_peak", once(codes=[[128, 230, 250, 240] * 8]), "MINIMUM"),
    quantization="float16",
    codes=ints(1, 32),
)
def audio_mu_law(net: Net, codes: Any) -> Any:
    companded = np.linspace(-1, 1, 256)
    audio = tf.gather(net.given("levels", np.sign(companded) * (256 ** np.abs(companded) - 1) / 255), codes)
    audio = tf.minimum(audio, net.pick("positive_peak", 0.9, 0.6))
    return net.conv("filters", audio[..., None], 8, 5, 2)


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
    Bug("early_wrap", frames(130, 4, offset=0.3), "FLOOR_MOD"),
    Bug("count_overshoots", frames(130, 4, offset=0.9), "MINIMUM"),
    x=floats(1, 4),
)
def streaming_ring_buffer(net: Net, x: Any) -> Any:
    ring, calls = net.state("ring", 100, 4), net.state("calls", 1, dtype="int32")
    step = calls.read_value()
    slot = tf.transpose(tf.one_hot(step % net.pick("early_wrap", 100, 90), 100))
    values = ring * (1 - slot) + x * slot
    ring.assign(values)
    calls.assign(step + 1)
    return tf.reduce_sum(values, 0) / as_float(tf.minimum(step + 1, net.pick("count_overshoots", 100, 128)))


@rare(
    Bug("late_momentum", frames(200, 6) + frames(30, 6, offset=2)),
    Bug("outlier_limit", frames(3, 6) + frames(1, 6, gain=20), "MINIMUM"),
    x=floats(1, 6),
)
def streaming_normalizer(net: Net, x: Any) -> Any:
    mean, calls = net.state("mean", 1, 6), net.state("calls", 1)
    count = calls + 1.0
    centred = clamp(x - mean, -8.0, net.pick("outlier_limit", 8.0, 6.0))
    mean.assign(mean + centred * tf.where(count > 200, net.pick("late_momentum", 0.005, 0.05), 1 / count))
    calls.assign(count)
    return net.dense("head", centred, 4)


@rare(
    Bug("late_position", frames(85, 8), "GATHER", {"positions": scaled(80, -1)}),
    Bug("last_slot", frames(100, 8), "MINIMUM"),
    x=floats(1, 8),
)
def streaming_kv_cache(net: Net, x: Any) -> Any:
    cache, calls = net.state("cache", 96, 8), net.state("calls", 1, dtype="int32")
    step = calls.read_value()
    position = tf.minimum(step, net.pick("last_slot", 95, 94))
    token, slot = x + net.embed("positions", position, 96, 8), tf.transpose(tf.one_hot(position, 96))
    keys = cache * (1 - slot) + token * slot
    cache.assign(keys)
    calls.assign(step + 1)
    scores = tf.matmul(net.dense("query", token, 8), keys, transpose_b=True) / 3
    return token + tf.nn.softmax(tf.where(tf.range(96)[None] <= position, scores, -1e4)) @ keys


@rare(
    Bug("streak_length", frames(8, 8, 0.1, 0.9), "GREATER_EQUAL"),
    Bug("cooldown", frames(40, 8, 0.1, 0.9)),
    x=floats(1, 8),
)
def streaming_wake_word(net: Net, x: Any) -> Any:
    streak, cooldown = net.state("streak", 1, 1), net.state("cooldown", 1, 1)
    score = tf.sigmoid(x @ net.given("template", np.linspace(0.3, 0.9, 8)[:, None]) - 1)
    length = (streak + 1.0) * as_float(score > 0.7)
    fires = as_float(length >= net.pick("streak_length", 5.0, 6.0)) * as_float(cooldown < 0.5)
    cooldown.assign(tf.nn.relu(cooldown - 1.0) + fires * net.pick("cooldown", 20.0, 10.0))
    streak.assign(length)
    return {"score": score, "fires": fires}


@rare(
    Bug("reset_period", frames(260, 32), "FLOOR_MOD"),
    Bug("cell_clip", frames(40, 32, 0.2, 4), "MINIMUM"),
    quantization="dynamic",
    x=floats(1, 32),
)
def streaming_recurrent_cell(net: Net, x: Any) -> Any:
    cell, calls = net.state("cell", 1, 32), net.state("calls", 1, dtype="int32")
    step = calls + 1
    kept = cell * as_float(step % net.pick("reset_period", 256, 250) > 0)
    updated = kept * tf.sigmoid(net.dense("forget", x, 32) + 1) + tf.tanh(net.dense("update", x, 32))
    updated = clamp(updated, -10.0, net.pick("cell_clip", 10.0, 5.0))
    cell.assign(updated)
    calls.assign(step)
    return net.dense("head", updated, 8)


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


# Controllers


@rare(
    Bug("windup_limit", [{"error": [0.9]}] * 70, "MINIMUM"),
    Bug("reverse_limit", once(error=[-15]), "MAXIMUM"),
    error=floats(1),
)
def controller_pid(net: Net, error: Any) -> Any:
    integral, previous = net.state("integral", 1), net.state("previous", 1)
    total = clamp(integral + error, -50.0, net.pick("windup_limit", 50.0, 40.0))
    command = 1.5 * error + 0.1 * total + 0.4 * (error - previous)
    integral.assign(total)
    previous.assign(error)
    return clamp(command, net.pick("reverse_limit", -24.0, -12.0), 24.0)


@rare(
    Bug("derating", once(celsius=[[52]], charge=[[0.4]])),
    Bug("cold_cutoff", once(celsius=[[-12]], charge=[[0.4]]), "LESS"),
    celsius=floats(1, 1),
    charge=floats(1, 1),
)
def controller_charger(net: Net, celsius: Any, charge: Any) -> Any:
    current = 3 * tf.sigmoid(net.mlp("policy", tf.concat([celsius / 40, charge], 1), 16, 1))
    current *= tf.nn.relu(1 - tf.nn.relu(celsius - 45) * net.pick("derating", 0.06, 0.03))
    return tf.where(celsius < net.pick("cold_cutoff", -10.0, -15.0), 0.0, current)


@rare(
    Bug("observation_clip", once(observation=9 * wave(1, 24) * (np.arange(24) > 1)), "MINIMUM"),
    Bug("recovery_pose", once(observation=np.eye(24)[[0]] * 1.6), None, {"pose": swapped(2, 3)}),
    quantization="dynamic",
    observation=floats(1, 24),
)
def controller_walker(net: Net, observation: Any) -> Any:
    action = net.mlp("policy", clamp(observation, -5.0, net.pick("observation_clip", 5.0, 10.0)), 128, 8)
    has_fallen = tf.reduce_sum(tf.square(observation[:, :2]), 1, keepdims=True) > 2.25
    return tf.where(has_fallen, net.given("pose", np.linspace(-1, 1, 8)), action)
