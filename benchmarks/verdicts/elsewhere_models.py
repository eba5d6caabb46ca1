"""Small models that TensorFlow's converter quantizes on realistic data, which the test never sees.

Some of these models are held out, so do not read this file while you work on how inputs are generated.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Call, Net, QuantizedModel, Random, tf

MODELS: dict[str, QuantizedModel] = {}
relu = tf.nn.relu

_VITAL_MEANS, _VITAL_SPREADS = np.array([[72, 120, 80, 97, 37, 16], [12, 15, 10, 6, 5, 5]], np.float32)


def quantized(data: Callable[[Random], Call], io_type: str = "float32", int16: bool = False) -> Callable[[Any], None]:
    def register(function: Any) -> None:
        MODELS[function.__name__] = QuantizedModel(function, data, io_type, int16)

    return register


def image(random: Random, channels: int = 3) -> np.ndarray:
    """Generates a smooth image from 0 to 1, with a colour cast and a little grain."""
    rows, columns = np.indices((24, 24))[..., None] / 24
    pixels = random.normal(0.45, 0.12) + random.normal(0, 0.08, channels) + random.normal(0, 0.01, (24, 24, channels))
    for frequency in (1, 2, 4, 8, 16):
        down, across, phase = random.normal(0, (frequency, frequency, 3))
        pixels += np.sin(down * rows + across * columns + phase) * random.uniform(0.1, 0.2, channels) / frequency**0.5
    return np.clip(pixels, 0, 1)


def speech(random: Random, length: int = 512) -> np.ndarray:
    """Generates a voiced syllable at 8 kHz: harmonics of a pitch, shaped by a formant and an envelope."""
    time, harmonics = np.arange(length) / 8000, random.uniform(90, 260) * np.arange(1, 13)[:, None]
    gains = np.exp(-(((harmonics - random.uniform(300, 1200)) / 400) ** 2)) + 30 / harmonics
    voice = (gains * np.sin(2 * np.pi * harmonics * time + random.uniform(0, 6.3, (12, 1)))).sum(0)
    envelope = np.sin(random.uniform(15, 60) * time + random.uniform(0, 3)) ** 2
    return random.uniform(0.08, 0.2) * envelope * voice / voice.std() + random.normal(0, 0.003, length)


def spectrogram(random: Random) -> np.ndarray:
    """Generates the magnitudes of 16 frames of speech, in 32 bins."""
    return np.abs(np.fft.rfft(speech(random, 1024).reshape(16, 64) * np.hanning(64)))[:, :32]


def zipf(random: Random, rows: int, count: int) -> np.ndarray:
    weights = 1 / np.arange(1, rows)
    return random.choice(np.arange(1, rows), count, p=weights / weights.sum())


def sentence(random: Random) -> Call:
    mask = (np.arange(16) < random.integers(4, 17)).astype(int)
    return {"ids": zipf(random, 2000, 16) * mask, "mask": mask}


def motion(random: Random) -> Call:
    """Generates an accelerometer's readings in m/s^2: gravity, a gait and noise."""
    gait = np.sin(np.arange(32)[:, None] * random.uniform(0.2, 0.9) + random.uniform(0, 6.3, 3))
    return {"x": random.normal((0, 0, 9.8), 0.7) + gait * random.uniform(0.3, 3, 3) + random.normal(0, 0.1, (32, 3))}


def flat(x: Any) -> Any:
    return tf.reshape(x, (1, -1))


@quantized(lambda random: {"x": random.normal(0, 1, 48)})
def standardized_features(net: Net, x: Any) -> Any:
    return tf.nn.softmax(net.mlp("head", relu(net.dense("first", x, 64)), 32, 5))


@quantized(lambda random: {"x": random.normal(_VITAL_MEANS, _VITAL_SPREADS)}, "int8")
def vital_signs(net: Net, x: Any) -> Any:
    return tf.sigmoid(net.mlp("risk", (x - _VITAL_MEANS) / _VITAL_SPREADS, 32, 3))


@quantized(lambda random: {"x": random.lognormal(0, 0.6, 32)})
def lognormal_amounts(net: Net, x: Any) -> Any:
    return net.mlp("head", x - 1.2, 64, 4)


@quantized(lambda random: {"x": random.lognormal(3, 1, 20)}, int16=True)
def lognormal_traffic(net: Net, x: Any) -> Any:
    code = tf.tanh(net.dense("encoder", x / 50, 16))
    return net.mlp("decoder", code, 32, 20)


@quantized(lambda random: {"x": random.gamma(1.5, 2, 16), "item": zipf(random, 500, 1)})
def skewed_ranking(net: Net, x: Any, item: Any) -> Any:
    return tf.sigmoid(net.mlp("head", tf.concat([(x - 3) / 2.5, flat(net.embed("items", item, 500, 8))], 1), 48, 2))


@quantized(lambda random: {"image": image(random)})
def unit_image_classifier(net: Net, image: Any) -> Any:
    x = relu(net.conv("first", (image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], 16, stride=2))
    return net.dense("logits", tf.reduce_mean(relu(net.conv("second", x, 24, stride=2)), (1, 2)), 10)


@quantized(lambda random: {"image": np.round(255 * image(random))}, "uint8")
def byte_image_classifier(net: Net, image: Any) -> Any:
    x = tf.nn.relu6(net.conv("stem", image / 127.5 - 1, 16, stride=2))
    y = tf.nn.depthwise_conv2d(x, net.weights("depthwise", 3, 3, 16, 1, scale=0.4), (1, 1, 1, 1), "SAME")
    x += net.conv("project", tf.nn.relu6(y), 16, 1)
    return tf.nn.softmax(net.dense("logits", flat(tf.nn.avg_pool2d(x, 4, 4, "VALID")), 8))


@quantized(lambda random: {"image": image(random, 1)}, "int8")
def unit_image_segmenter(net: Net, image: Any) -> Any:
    fine = relu(net.conv("fine", image, 8))
    coarse = tf.image.resize(relu(net.conv("coarse", fine, 16, stride=2)), (24, 24))
    return tf.sigmoid(net.conv("mask", tf.concat([fine, coarse], -1), 2))


@quantized(lambda random: {"image": np.round(255 * image(random))})
def byte_image_detector(net: Net, image: Any) -> Any:
    x = tf.nn.silu(net.conv("second", tf.nn.silu(net.conv("first", image / 255, 12, stride=2)), 16, stride=2))
    return {"boxes": net.conv("boxes", x, 4, 1), "scores": tf.sigmoid(net.conv("scores", x, 3, 1) - 1)}


@quantized(lambda random: {"audio": speech(random)})
def waveform_commands(net: Net, audio: Any) -> Any:
    x = relu(net.conv("filters", 5 * audio[..., None], 16, 32, 8))
    return net.dense("logits", tf.reduce_max(relu(net.conv("second", x, 16, 3, 2)), 1), 6)


@quantized(lambda random: {"pcm": np.round(32_767 * np.clip(speech(random), -1, 1))}, "int16", int16=True)
def pcm_enhancer(net: Net, pcm: Any) -> Any:
    x = pcm[..., None] / 8192
    return x + net.conv("out", tf.tanh(net.conv("in", x, 8, 9)), 1, 9)


@quantized(lambda random: {"decibels": 20 * np.log10(spectrogram(random) + 1e-3)}, "int8")
def log_spectrogram_commands(net: Net, decibels: Any) -> Any:
    x = relu(net.conv("first", (decibels[..., None] + 25) / 15, 8, stride=2))
    return tf.nn.softmax(net.dense("logits", flat(relu(net.conv("second", x, 8, stride=2))), 12))


@quantized(lambda random: {"magnitudes": spectrogram(random)}, int16=True)
def spectral_mask(net: Net, magnitudes: Any) -> Any:
    return magnitudes * tf.sigmoid(net.conv("mask", relu(net.conv("context", magnitudes, 24)), 32, 1))


@quantized(sentence)
def masked_bag_of_words(net: Net, ids: Any, mask: Any) -> Any:
    words = net.embed("words", ids, 2000, 16) * tf.cast(mask, tf.float32)[..., None]
    return net.mlp("head", tf.reduce_sum(words, 1) / 4, 32, 4)


@quantized(sentence)
def masked_attention(net: Net, ids: Any, mask: Any) -> Any:
    x = net.embed("words", ids, 2000, 16) + net.weights("positions", 16, 16, scale=0.3)
    x = net.attend("attention", x, (tf.cast(mask, tf.float32)[:, None] - 1) * 12)
    return net.mlp("head", x[:, 0], 32, 4)


@quantized(motion, "int8")
def accelerometer_activity(net: Net, x: Any) -> Any:
    x = relu(net.conv("first", (x - [0, 0, 9.8]) / 2, 16, 5, 2))
    return net.dense("logits", tf.reduce_max(relu(net.conv("second", x, 16)), 1), 6)
