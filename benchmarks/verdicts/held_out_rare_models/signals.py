"""Held-out models of audio and sensors."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


# Audio


@rare(
    Bug("bass_weight", once(octaves=[[112, 80, 70, 65, 60, 55, 50, 45]]), None, {"a_weights": scaled(0, 1.5)}),
    Bug("dose_threshold", once(octaves=np.full((1, 8), 75)), "GREATER_EQUAL"),
    octaves=floats(1, 8),
)
def audio_noise_dose(net: Net, octaves: Any) -> Any:
    """Gives the A-weighted level of octave bands in decibels, and the share of a day's dose that an hour of it is."""
    weighted = clamp(octaves, -20.0, 140.0) + net.given("a_weights", [-26.2, -16.1, -8.6, -3.2, 0, 1.2, 1, -1.1])
    level = 4.343 * tf.math.log(tf.reduce_sum(tf.exp(weighted / 4.343), 1))
    counts = as_float(level >= net.pick("dose_threshold", 80.0, 85.0))
    return {"level": level, "dose": counts * tf.exp((level - 85) * (np.log(2) / 3)) / 8}


def _packets(lost: int) -> list[Call]:
    arrivals = [True, True, *[False] * lost, True]
    return [{"audio": 0.5 * wave(1, 32, phase=step), "arrived": [[flag]]} for step, flag in enumerate(arrivals)]


@rare(
    Bug("longest_burst", _packets(6), "GREATER"),
    Bug("fade_in", _packets(3), None, {"fade": scaled(np.s_[:16], 0)}),
    audio=floats(1, 32),
    arrived=tf.TensorSpec((1, 1), tf.bool),
)
def audio_loss_concealer(net: Net, audio: Any, arrived: Any) -> Any:
    """Predicts the frames of lost packets, mutes a long burst of them, and fades back in after it."""
    last, losses = net.state("last", 1, 32), net.state("losses", 1, 1)
    before = losses.read_value()
    burst = (before + 1) * (1 - as_float(arrived))
    guess = 0.7 * last + 0.2 * tf.tanh(net.dense("predictor", last.read_value(), 32))
    concealed = tf.where(burst > net.pick("longest_burst", 6.0, 4.0), 0.0, guess)
    received = tf.where(before >= 3, audio * net.given("fade", np.linspace(0.2, 1, 32)), audio)
    played = tf.where(arrived, received, concealed)
    last.assign(played)
    losses.assign(burst)
    return played


@rare(
    Bug("nyquist", once(note=[108], velocity=[90]), "LESS"),
    Bug("octave_slip", once(note=[105], velocity=[64]), "GATHER", {"tuning": scaled(105, 0.5)}),
    note=ints(1),
    velocity=ints(1),
)
def audio_harmonic_synthesizer(net: Net, note: Any, velocity: Any) -> Any:
    """Gives the partials of a MIDI note, without those that would alias."""
    pitch = tf.gather(net.given("tuning", 440 * 2 ** ((np.arange(128) - 69) / 12)), note)
    hertz = pitch[:, None] * [1.0, 2.0, 3.0, 4.0]
    controls = as_float(tf.stack([note, velocity], 1)) / 127
    amplitudes = tf.nn.softmax(net.mlp("timbre", controls, 16, 4)) * controls[:, 1:]
    return {"hertz": hertz, "amplitudes": amplitudes * as_float(hertz < net.pick("nyquist", 12_000.0, 16_000.0))}


@rare(
    Bug("dead_class", once(log_mel=5 * wave(1, 8, 16)), "FULLY_CONNECTED", {"classes": scaled(np.s_[:, 37], 0)}),
    Bug("silence_level", once(log_mel=0.2 * wave(1, 8, 16) - 5.5), "LESS"),
    quantization="dynamic",
    log_mel=floats(1, 8, 16),
)
def audio_event_tagger(net: Net, log_mel: Any) -> Any:
    kernel = np.random.default_rng(1).normal(0, 0.15, (32, 40))
    kernel[:, 37] = 0.25  # A crash: only a loud, changing sound outweighs this class's prior.
    centred = log_mel - tf.reduce_mean(log_mel, 1, keepdims=True)
    features = tf.reduce_mean(tf.nn.relu(net.conv("filters", centred, 32)), 1)
    scores = tf.sigmoid(features @ net.given("classes", kernel) + net.given("priors", [-1] * 37 + [-9, -1, -1]))
    is_silent = tf.reduce_max(log_mel, (1, 2))[:, None] < net.pick("silence_level", -5.0, -6.0)
    return tf.where(is_silent, tf.one_hot([0], 40), scores)


@rare(
    Bug("severe_loss", once(levels=np.full((1, 6), 45), loss=[[30, 40, 55, 70, 85, 90]])),
    Bug("band_ceiling", once(levels=np.full((1, 6), 100), loss=np.full((1, 6), 55)), "MINIMUM"),
    levels=floats(1, 6),
    loss=floats(1, 6),
)
def audio_hearing_aid(net: Net, levels: Any, loss: Any) -> Any:
    """Gives each band's gain in decibels from its level and the wearer's audiogram."""
    prescribed = 0.4 * loss + net.pick("severe_loss", 0.2, 0.1) * tf.nn.relu(loss - 60)
    prescribed += net.given("shape", [-8, -3, 4, 3, 2, 2])
    gain = prescribed * (1 - 0.01 * clamp(levels - 50, 0.0, 60.0))
    ceilings = tf.constant([105, 108, 110, 110, net.pick("band_ceiling", 106.0, 116.0), 102])
    return tf.minimum(levels + gain, ceilings) - levels


# Sensors


def _pulses(ratio: float, perfusion: float) -> list[Call]:
    beat = 0.5 * perfusion * wave(1, 32)
    return once(red=40_000 * (1 + ratio * beat), infrared=60_000 * (1 + beat))


@rare(
    Bug("low_saturation", _pulses(1.5, 0.02), None, {"slopes": scaled(2, 0.5)}),
    Bug("weak_pulse", _pulses(0.5, 0.003), "GREATER"),
    red=floats(1, 32),
    infrared=floats(1, 32),
)
def sensor_pulse_oximeter(net: Net, red: Any, infrared: Any) -> Any:
    """Turns the counts of two photodiodes into oxygen saturation, or 0 if no finger gives a pulse."""

    def swing(counts: Any) -> Any:
        return (tf.reduce_max(counts, 1) - tf.reduce_min(counts, 1)) / tf.maximum(tf.reduce_mean(counts, 1), 1.0)

    perfusion = swing(infrared)
    ratio = tf.minimum(swing(red) / (perfusion + 1e-6), 2.0)
    drop = tf.reduce_sum(tf.nn.relu(ratio[:, None] - [0.4, 0.7, 1.1]) * net.given("slopes", [22, 6, 14]), 1)
    has_pulse = (tf.reduce_mean(infrared, 1) >= 5000) & (perfusion > net.pick("weak_pulse", 0.002, 0.005))
    return (100 - drop) * as_float(has_pulse)


@rare(
    Bug("impacts", once(vibration=0.3 * wave(1, 64) + 1.2 * np.eye(64)[[20]], rpm=[[1480]]), "GREATER"),
    Bug("resonance_band", once(vibration=wave(1, 64), rpm=[[3080]]), "LESS"),
    vibration=floats(1, 64),
    rpm=floats(1, 1),
)
def sensor_bearing_monitor(net: Net, vibration: Any, rpm: Any) -> Any:
    """Scores wear with an autoencoder, which is more forgiving at the speeds where the frame resonates."""
    power = tf.square(vibration - tf.reduce_mean(vibration, 1, keepdims=True))
    variance = tf.reduce_mean(power, 1, keepdims=True) + 1e-6
    kurtosis = tf.reduce_mean(tf.square(power / variance), 1, keepdims=True)
    error = tf.reduce_mean(tf.square(vibration - net.mlp("autoencoder", vibration, 8, 64)), 1, keepdims=True)
    resonates = (rpm >= 2850) & (rpm < net.pick("resonance_band", 3150.0, 3050.0))
    has_impacts = kurtosis > net.pick("impacts", 6.0, 20.0)
    return {"wear": error * tf.where(resonates, 0.4, 1.0), "has_impacts": as_float(has_impacts)}


@rare(
    Bug("fast_fall", once(readings=[190 - 12.5 * np.arange(6)]), "GREATER"),
    Bug("reported_range", once(readings=[330 + 3 * np.arange(6)]), "MINIMUM"),
    readings=floats(1, 6),
)
def sensor_glucose_trend(net: Net, readings: Any) -> Any:
    """Takes mg/dL at intervals of five minutes, and gives a trend arrow and the level in half an hour."""
    per_minute = readings @ net.given("slope", (np.arange(6)[:, None] - 2.5) / 87.5)
    bounds = tf.constant([net.pick("fast_fall", -3.0, -2.2), -2, -1, 1, 2, 3])
    correction = 8 * tf.tanh(net.mlp("correction", readings / 120 - 1, 12, 1))
    forecast = readings[:, -1:] + 20 * per_minute + correction
    return {
        "arrow": tf.reduce_sum(tf.cast(per_minute > bounds, tf.int32), 1),
        "forecast": clamp(forecast, 40.0, net.pick("reported_range", 400.0, 300.0)),
    }


@rare(
    Bug(
        "moved_router",
        once(routers=[[1412, 30, 655, 9]], dbm=[[-45, -70, -72, -80]]),
        "GATHER",
        {"routers": swapped(1412, 1421)},
    ),
    Bug("weakest_signal", once(routers=[[210, 30, 655, 9]], dbm=[[-84, -88, -90, -92]]), "GREATER"),
    quantization="dynamic",
    routers=ints(1, 4),
    dbm=floats(1, 4),
)
def sensor_indoor_position(net: Net, routers: Any, dbm: Any) -> Any:
    is_heard = as_float(dbm > net.pick("weakest_signal", -95.0, -85.0))
    strengths = is_heard * tf.exp((tf.minimum(dbm, -30.0) + 30) / 20)
    shares = strengths / (tf.reduce_sum(strengths, 1, keepdims=True) + 1e-3)
    return net.mlp("rooms", tf.reduce_sum(net.embed("routers", routers, 1800, 16) * shares[..., None], 1), 64, 10)
