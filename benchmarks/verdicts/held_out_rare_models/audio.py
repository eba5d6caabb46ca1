"""Held-out models of audio."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped, wave
from benchmarks.verdicts.held_out_rare_models.parts import band, earlier

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


@rare(
    Bug("string_pitch", once(hertz=[245], clarity=[0.95]), "MUL", {"strings": scaled(4, 2 ** (-1 / 12))}),
    Bug("in_tune", once(hertz=[110.4], clarity=[0.95]), "LESS"),
    hertz=floats(1),
    clarity=floats(1),
)
def audio_guitar_tuner(net: Net, hertz: Any, clarity: Any) -> Any:
    """Finds the string that is nearest to a pitch, and how many cents it is off."""
    pitches = net.given("strings", [82.41, 110, 146.83, 196, 246.94, 329.63])
    cents = 1731.234 * tf.math.log(tf.maximum(hertz, 30.0) / pitches)
    string = tf.argmin(tf.abs(cents), 0, tf.int32)[None]
    off = tf.gather(cents, string)
    is_tuned = (tf.abs(off) < net.pick("in_tune", 5.0, 10.0)) & (clarity > 0.8)
    return {"string": string, "needle": clamp(off, -50.0, 50.0), "is_tuned": as_float(is_tuned)}


@rare(
    Bug("full_scale", once(pcm=np.clip(60_000 * wave(1, 64), -32_768, 32_767).round()), "MINIMUM"),
    Bug("loud_gain", once(pcm=(9000 * wave(1, 64)).round()), "GATHER", {"gains": swapped(4, 5)}),
    pcm=tf.TensorSpec((1, 64), tf.int16),
)
def audio_keyword_front_end(net: Net, pcm: Any) -> Any:
    """Filters 16-bit samples into bands, levels them with a table of gains and scores four keywords."""
    samples = as_float(pcm)
    emphasized = tf.minimum(tf.abs(samples - 0.97 * earlier(samples)), net.pick("full_scale", 65_535.0, 32_767.0))
    level = tf.reduce_mean(tf.abs(samples), 1)
    gains = net.given("gains", [1 / 16, 1 / 50, 1 / 200, 1 / 800, 1 / 3000, 1 / 12_000])
    x = emphasized * tf.gather(gains, band(level, [32, 128, 512, 2048, 8192]))[:, None]
    bands = tf.nn.relu(net.conv("filters", x[..., None], 8, 8, 4))
    return net.dense("keywords", tf.reduce_max(bands, 1), 4)


@rare(
    Bug("side_channels", once(samples=0.3 * wave(16, 8), layout=[0x63F]), "GATHER", {"mixes": scaled(np.s_[3, 6:], 0)}),
    Bug("soft_clip", once(samples=np.tile(0.98 * wave(16, 1), 8), layout=[0x3F])),
    samples=floats(16, 8),
    layout=ints(1),
)
def audio_surround_downmix(net: Net, samples: Any, layout: Any) -> Any:
    """Mixes mono, stereo, 5.1 or 7.1 down to headphones. `layout` has a bit for each loudspeaker."""
    mixes = np.zeros((4, 8, 2))
    mixes[0, :2], mixes[1, 0] = np.eye(2), 0.7
    mixes[2:, :6] = np.array([[1, 0], [0, 1], [0.7, 0.7], [0, 0], [0.7, 0], [0, 0.7]])
    mixes[3, 6:] = 0.7 * np.eye(2)
    row = tf.reduce_sum(tf.cast(tf.equal(layout, [0x4, 0x3F, 0x63F]), tf.int32) * [1, 2, 3])
    mixed = 0.7 * samples @ tf.gather(net.given("mixes", mixes), row)
    kept = clamp(mixed, -0.8, 0.8)
    return net.pick("soft_clip", kept + 0.2 * tf.tanh((mixed - kept) / 0.2), kept)


def _cry(first_band: int, decibels: float) -> list[Call]:
    mels = -60 + 3 * wave(1, 12, 16)
    mels[..., first_band : first_band + 3] = decibels
    return once(mels=mels)


@rare(
    Bug("shriek_unit", _cry(13, -12), "MUL", {"shriek": scaled(np.s_[:], 0)}),
    Bug("quiet_room", _cry(5, -48), "LESS"),
    quantization="dynamic",
    mels=floats(1, 12, 16),
)
def audio_baby_monitor(net: Net, mels: Any) -> Any:
    """Tells quiet, babble, crying and other noise from mel bands in decibels below full scale."""
    x = (mels + 50) / 25
    logits = net.dense("sounds", tf.reduce_mean(tf.nn.relu(net.conv("shapes", x, 32)), 1), 4)
    tilt = tf.reduce_mean(x[..., 13:], (1, 2)) - tf.reduce_mean(x[..., :13], (1, 2))
    logits += tf.nn.relu(tilt - 1)[:, None] * net.given("shriek", [-1, -1, 3, 0])
    is_quiet = tf.reduce_max(mels) < net.pick("quiet_room", -52.0, -42.0)
    return tf.where(is_quiet, [[1.0, 0, 0, 0]], tf.nn.softmax(logits))


def _chord(*notes: int, gain: float = 4) -> list[Call]:
    return once(chroma=0.1 + gain * np.eye(12)[list(notes)].sum(0, keepdims=True))


@rare(
    Bug("minor_template", _chord(6, 9, 1), "FULLY_CONNECTED", {"templates": scaled(np.s_[9, 18], 0)}),
    Bug("seventh", _chord(7, 11, 2, 5), "GREATER"),
    chroma=floats(1, 12),
)
def audio_chord_finder(net: Net, chroma: Any) -> Any:
    """Names one of 24 triads from the energy of each pitch class, or 24 for none, and says if it has a seventh."""
    triads = [np.roll(np.eye(12)[[0, third, 7]].sum(0), root) for third in (4, 3) for root in range(12)]
    energy = tf.nn.relu(chroma)
    shares = energy / (tf.reduce_sum(energy) + 0.5)
    fits = shares @ net.given("templates", np.transpose(triads))
    best, is_chord = tf.argmax(fits, 1, tf.int32), tf.reduce_max(fits, 1) > 0.66
    has_seventh = tf.gather(shares[0], (best + 10) % 12) > net.pick("seventh", 0.18, 0.28)
    return {"chord": tf.where(is_chord, best, 24), "has_seventh": as_float(is_chord & has_seventh)}


@rare(
    Bug("coil_limit", once(samples=0.6 * wave(1, 32), ohms=[10.1], volume=[80]), "SUB"),
    Bug(
        "boost_step", once(samples=0.2 * wave(1, 32), ohms=[8.1], volume=[125]), "GATHER", {"steps": swapped(125, 126)}
    ),
    samples=floats(1, 32),
    ohms=floats(1),
    volume=ints(1),
)
def audio_speaker_protection(net: Net, samples: Any, ohms: Any, volume: Any) -> Any:
    """Sets one of 128 volume steps, and turns it down when the coil's resistance shows that it is hot."""
    gain = tf.gather(net.given("steps", 10 ** ((np.arange(128) - 115) * 0.4 / 20)), volume)
    celsius = 25 + (ohms / 8 - 1) / 0.0039
    headroom = clamp((net.pick("coil_limit", 110.0, 120.0) - celsius) / 30, 0.1, 1.0)
    excursion = tf.reduce_max(tf.abs(tf.nn.avg_pool1d(samples[..., None], 4, 4, "VALID"))) * gain
    return samples * gain * headroom / tf.maximum(excursion, 1.0)


@rare(
    Bug("magnitude_limit", once(mels=4 + 4 * wave(1, 6, 12), voice=[3])),
    Bug("added_voice", once(mels=wave(1, 6, 12), voice=[108]), "GATHER", {"voices": scaled(np.s_[108:], 0)}),
    quantization="float16",
    mels=floats(1, 6, 12),
    voice=ints(1),
)
def audio_spectral_vocoder(net: Net, mels: Any, voice: Any) -> Any:
    """Predicts each frame's magnitudes and phases, and turns them into samples."""
    hidden = tf.nn.leaky_relu(net.conv("frames", mels, 16) + 0.5 * net.embed("voices", voice, 110, 16)[:, None])
    magnitudes = tf.exp(net.dense("magnitudes", hidden, 8))
    magnitudes = net.pick("magnitude_limit", tf.minimum(magnitudes, 100.0), magnitudes)
    phases = net.dense("phases", hidden, 8)
    angles = np.outer(np.arange(8), np.arange(16)) * np.pi / 8
    spectrum = tf.concat([magnitudes * tf.cos(phases), magnitudes * tf.sin(phases)], -1)
    return tf.reshape(spectrum @ net.given("basis", np.vstack([np.cos(angles), -np.sin(angles)]) / 16), (1, 96))


def _beats(period: int) -> list[Call]:
    return once(onsets=(np.arange(96) % period == 0)[None])


@rare(
    Bug("slow_lag", _beats(38), "GATHER", {"tempos": scaled(28, 0.5)}),
    Bug("fast_fold", _beats(11), "GREATER"),
    onsets=floats(1, 96),
)
def audio_tempo_estimator(net: Net, onsets: Any) -> Any:
    """Gives beats a minute from 32 onset strengths a second, or 0 without a pulse. A very fast tempo is halved."""
    lags = np.arange(10, 42)
    delayed = tf.gather(tf.pad(onsets[0], [(42, 0)]), 42 + np.arange(96) - lags[:, None])
    likeness = tf.reduce_sum(delayed * onsets, 1) / (tf.reduce_sum(tf.square(onsets)) + 1e-3)
    tempo = tf.gather(net.given("tempos", 1920 / lags), tf.argmax(likeness)[None])
    folded = tf.where(tempo > net.pick("fast_fold", 180.0, 170.0), tempo / 2, tempo)
    return folded * as_float(tf.reduce_max(likeness) > 0.4)
