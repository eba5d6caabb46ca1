"""Development models of audio."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, frames, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


@rare(
    Bug("stage_rate", once(codes=[[[5, 300, 900]] * 4], bitrate=[6000]), "GREATER_EQUAL"),
    Bug("code_vector", once(codes=[[[5, 777, 90]] * 4], bitrate=[3000]), "GATHER", {"codebooks": scaled(1801, -1)}),
    quantization="float16",
    codes=ints(1, 4, 3),
    bitrate=ints(1),
)
def audio_codec_decoder(net: Net, codes: Any, bitrate: Any) -> Any:
    """Sums as many stages of a residual vector quantizer as the bitrate pays for."""
    is_sent = bitrate >= tf.constant([0, 3000, net.pick("stage_rate", 6000, 9000)])
    stages = net.embed("codebooks", codes + tf.constant([0, 1024, 2048]), 3072, 8)
    latent = tf.reduce_sum(stages * (as_float(is_sent) * [1, 0.6, 0.3])[:, None], 2)
    return tf.reshape(tf.tanh(0.3 * net.conv("synthesis", latent, 20)), (1, 80))


def _echoes(count: int, gain: float) -> list[dict[str, Any]]:
    windows = (gain * wave(1, 16, phase=0.7 * step) for step in range(count))
    return [{"far": far, "near": 0.6 * far[:, 3:4]} for far in windows]


@rare(
    Bug("hold_time", [{"far": 0.1 * wave(1, 16), "near": [[0.5]]}, *_echoes(35, 0.5)]),
    Bug("power_minimum", _echoes(6, 0.01), "MAXIMUM"),
    far=floats(1, 16),
    near=floats(1, 1),
)
def audio_echo_canceller(net: Net, far: Any, near: Any) -> Any:
    """An NLMS filter, which stops adapting for a while when both sides talk."""
    taps, hold = net.state("taps", 1, 16), net.state("hold", 1, 1)
    residual = near - tf.reduce_sum(far * taps, 1, keepdims=True)
    both_talk = tf.abs(near) > 2 * tf.reduce_max(tf.abs(far), 1, keepdims=True)
    waiting = tf.where(both_talk, net.pick("hold_time", 30.0, 20.0), tf.nn.relu(hold - 1.0))
    power = tf.maximum(tf.reduce_sum(tf.square(far), 1, keepdims=True), net.pick("power_minimum", 1e-4, 1e-2))
    taps.assign(taps + 0.4 * as_float(waiting < 0.5) * residual * far / power)
    hold.assign(waiting)
    return residual


def _length(x: Any) -> Any:
    return tf.sqrt(tf.reduce_sum(tf.square(x), -1, keepdims=True))


@rare(
    Bug("acceptance", once(voice=wave(1, 16, phase=0.75), enrolled=wave(1, 16)), "GREATER"),
    Bug("adaptation", once(voice=wave(1, 16, phase=0.3), enrolled=wave(1, 16))),
    voice=floats(1, 16),
    enrolled=floats(1, 16),
)
def audio_speaker_match(net: Net, voice: Any, enrolled: Any) -> Any:
    voice, enrolled = (x / (_length(x) + 1e-3) for x in (voice, enrolled))
    similarity = tf.reduce_sum(voice * enrolled, 1, keepdims=True)
    rate = as_float(similarity > 0.85) * net.pick("adaptation", 0.1, 0.9)
    is_accepted = similarity > net.pick("acceptance", 0.68, 0.78)
    return {"is_accepted": as_float(is_accepted), "profile": enrolled + rate * (voice - enrolled)}


def _delayed(x: Any) -> Any:
    return tf.pad(x, [(0, 0), (1, 0)])[:, :-1]


@rare(
    Bug("negative_overload", once(pcm=np.clip(40_000 * wave(1, 128), -32_768, 32_767))),
    Bug("wind_filter", once(pcm=12_000 * np.sin(0.05 * np.arange(128))[None])),
    pcm=tf.TensorSpec((1, 128), tf.int16),
)
def audio_microphone_cleanup(net: Net, pcm: Any) -> Any:
    x = as_float(pcm) / 32_768
    x *= tf.where(net.pick("negative_overload", tf.abs(x), x) > 0.999, 1.15, 1.0)
    previous = _delayed(x)
    energy, treble = (tf.reduce_mean(tf.square(band), 1, keepdims=True) for band in (x, x - previous))
    is_windy = (energy > 0.01) & (treble < 0.1 * energy)
    cleaned = tf.where(is_windy, x - net.pick("wind_filter", 0.97, 0.79) * previous, x)
    return net.conv("bands", cleaned[..., None], 6, 16, 8)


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
