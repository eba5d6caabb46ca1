"""Held-out models of audio."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


def _tones(*tones: tuple[float, float]) -> list[Call]:
    """Returns 25 ms at 8 kHz, given the frequency and the amplitude of each tone."""
    return once(audio=[sum(gain * np.sin(2 * np.pi * hertz * np.arange(200) / 8000) for hertz, gain in tones)])


@rare(
    Bug("star_and_hash", _tones((941, 0.3), (1477, 0.3)), "GATHER", {"keys": swapped(12, 14)}),
    Bug("twist_limit", _tones((770, 0.4), (1336, 0.19))),
    audio=floats(1, 200),
)
def audio_dial_tone_decoder(net: Net, audio: Any) -> Any:
    """Gives the character of a telephone key, or 0 unless two tones of like strength hold most of the power."""
    angles = 2 * np.pi * np.outer(np.arange(200), [697, 770, 852, 941, 1209, 1336, 1477, 1633]) / 8000
    parts = audio @ net.given("basis", np.hstack([np.cos(angles), np.sin(angles)]) / 100)
    rows, columns = tf.split(0.5 * (tf.square(parts[:, :8]) + tf.square(parts[:, 8:])), 2, 1)
    low, high = tf.reduce_max(rows, 1), tf.reduce_max(columns, 1)
    is_pure = low + high > 0.6 * tf.reduce_mean(tf.square(audio), 1) + 1e-5
    is_level = (low < net.pick("twist_limit", 6.3, 2.5) * high) & (high < 2.5 * low)
    key = 4 * tf.argmax(rows, 1, tf.int32) + tf.argmax(columns, 1, tf.int32)
    return tf.gather(net.given("keys", list(b"123A456B789C*0#D")), key) * as_float(is_pure & is_level)


@rare(
    Bug("step_entry", once(nibbles=[3, 11, 5, 12], sample=[4000], index=[61]), None, {"steps": scaled(61, 0.1)}),
    Bug("wraps_around", once(nibbles=[2, 9, 1, 8], sample=[32_600], index=[45])),
    nibbles=ints(4),
    sample=ints(1),
    index=ints(1),
)
def audio_adpcm_decoder(net: Net, nibbles: Any, sample: Any, index: Any) -> Any:
    """Decodes four codes of 4 bits. The caller carries the last sample and the index of the step size."""
    steps = net.given("steps", np.round(np.geomspace(7, 32_767, 89)))
    level, samples = as_float(clamp(sample, -32_768, 32_767)), []
    for place in range(4):
        code = nibbles[place : place + 1]
        size, index = code % 8, clamp(index, 0, 88)
        level += tf.gather(steps, index) * (as_float(size) + 0.5) / 4 * tf.where(code >= 8, -1.0, 1.0)
        wrapped = level - 65_536 * as_float(level > 32_767)
        level = clamp(net.pick("wraps_around", level, wrapped), -32_768.0, 32_767.0)
        index += tf.gather([-1, -1, -1, -1, 2, 4, 6, 8], size)
        samples.append(level)
    return tf.concat(samples, 0) / 32_768


@rare(
    Bug("suppression_floor", once(bands=-7 + wave(1, 32), noise=np.full((1, 32), -2)), "MAXIMUM"),
    Bug(
        "click_unit",
        once(bands=np.full((1, 32), 1.5), noise=np.full((1, 32), -2)),
        "FULLY_CONNECTED",
        {"gains": scaled(47, 0)},
    ),
    quantization="dynamic",
    bands=floats(1, 32),
    noise=floats(1, 32),
)
def audio_noise_suppressor(net: Net, bands: Any, noise: Any) -> Any:
    """Gives a gain in decibels for each band, from the logarithms of its energy and of the noise's."""
    ratio = bands - noise
    kernel = np.random.default_rng(3).normal(0, 0.1, (32, 48))
    kernel[:, 47] = 0.2  # A key click: this unit fires if all the bands jump at once.
    hidden = tf.nn.relu(ratio @ net.given("features", kernel) + net.given("features_bias", [0.1] * 47 + [-9]))
    decibels = -5 * tf.nn.relu(1 - ratio - 0.5 * net.dense("gains", hidden, 32))
    return tf.maximum(decibels, net.pick("suppression_floor", -40.0, -25.0))


def _talker(lag: int, reverberation: float) -> list[Call]:
    voice, room = np.random.default_rng(4).normal(0, 0.2, (2, 160))
    return once(left=voice[16:144], right=voice[16 - lag : 144 - lag] + reverberation * room[:128])


@rare(
    Bug("end_fire", _talker(4, 0.1), "GATHER", {"degrees": scaled(8, -1)}),
    Bug("coherence", _talker(2, 1.4), "GREATER"),
    left=floats(128),
    right=floats(128),
)
def audio_talker_direction(net: Net, left: Any, right: Any) -> Any:
    """Finds a talker's angle from the delay between two microphones. Diffuse sound gives 0."""
    shifted = tf.stack([right[start : start + 120] for start in range(9)])
    power = tf.reduce_sum(tf.square(left[4:124])) * tf.reduce_sum(tf.square(shifted), 1)
    likeness = (tf.reduce_sum(shifted * left[4:124], 1) * tf.math.rsqrt(power + 1e-6))[None]
    degrees = tf.gather(net.given("degrees", np.degrees(np.arcsin(np.linspace(-1, 1, 9)))), tf.argmax(likeness, 1))
    return degrees * as_float(tf.reduce_max(likeness, 1) > net.pick("coherence", 0.45, 0.75))


def _programme(*gains: float) -> list[Call]:
    return once(blocks=np.repeat(gains, 8 // len(gains))[:, None] * wave(8, 48))


@rare(
    Bug("relative_gate", _programme(0.5, 0.08)),
    Bug("largest_boost", _programme(0.02), "MINIMUM"),
    blocks=floats(8, 48),
)
def audio_loudness_normalizer(net: Net, blocks: Any) -> Any:
    """Gives the decibels that bring a podcast to -16 LUFS. Silent blocks, and quiet ones, are not measured."""
    weighted = tf.nn.conv1d(blocks[..., None], net.given("shelf", [[[-0.2]], [[1.3]], [[-0.2]]]), 1, "SAME")
    power = tf.reduce_mean(tf.square(weighted), (1, 2))

    def mean_above(gate: Any) -> Any:
        counts = as_float(power > gate)
        return tf.reduce_sum(power * counts, keepdims=True) / tf.maximum(tf.reduce_sum(counts), 1.0)

    gated = mean_above(tf.maximum(net.pick("relative_gate", 0.1, 0.01) * mean_above(1e-7), 1e-7))
    loudness = 4.343 * tf.math.log(gated + 1e-9) - 0.691
    return tf.minimum(-16 - loudness, net.pick("largest_boost", 18.0, 12.0))
