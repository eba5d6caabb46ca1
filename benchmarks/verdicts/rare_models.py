"""Small models with bugs on rare paths. Each bug comes with calls that show it.

A path is rare if values from -1 to 1, ids from 0 to 100, lengths up to 16 and the first 64 calls seldom take it.
These models are for development. The held-out ones are in held_out_rare_models.py.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, WeightEdit, tf

MODELS: dict[str, RareModel] = {}


def rare_in(
    models: dict[str, RareModel], /, *bugs: Bug, quantization: str | None = None, **inputs: Any
) -> Callable[[Any], None]:
    def register(function: Any) -> None:
        models[function.__name__] = RareModel(function, inputs, bugs, quantization)

    return register


rare = functools.partial(rare_in, MODELS)


def floats(*shape: int | None) -> Any:
    return tf.TensorSpec(shape, tf.float32)


def ints(*shape: int | None) -> Any:
    return tf.TensorSpec(shape, tf.int32)


def once(**inputs: Any) -> list[Call]:
    return [inputs]


def wave(*shape: int, phase: float = 0) -> np.ndarray:
    return np.sin(0.7 * np.arange(np.prod(shape)) + phase).reshape(shape)


def frames(count: int, width: int, gain: float = 1, offset: float = 0) -> list[Call]:
    return [{"x": gain * wave(1, width, phase=step) + offset} for step in range(count)]


def peaks(row: int, column: int, height: float) -> np.ndarray:
    heatmaps = np.zeros((1, 24, 24, 3))
    heatmaps[0, row, column] = height
    return heatmaps


def scaled(index: Any, factor: float) -> WeightEdit:
    def edit(values: np.ndarray) -> None:
        values[index] *= factor

    return edit


def swapped(first: int, second: int) -> WeightEdit:
    def edit(values: np.ndarray) -> None:
        values[[first, second]] = values[[second, first]]

    return edit


def as_float(x: Any) -> Any:
    return tf.cast(x, tf.float32)


def clamp(x: Any, low: Any, high: Any) -> Any:
    return tf.minimum(tf.maximum(x, low), high)


# Text


@rare(
    Bug("zeroed_row", once(ids=[[12, 21_407, 7]]), "GATHER", {"words": scaled(21_407, 0)}),
    Bug("short_vocabulary", once(ids=[[5, 23_500, 23_990]]), "MINIMUM"),
    quantization="dynamic",
    ids=ints(1, None),
)
def text_sentiment(net: Net, ids: Any) -> Any:
    known = tf.minimum(ids, net.pick("short_vocabulary", 23_999, 22_999))
    return net.mlp("head", tf.reduce_mean(net.embed("words", known, 24_000, 16), 1), 64, 3)


@rare(
    Bug("late_positions", once(ids=[range(200, 320)], mask=[[1] * 120]), "GATHER", {"positions": swapped(110, 111)}),
    Bug("separator_segment", once(ids=[[101, 950, 102, 77, 102, 0]], mask=[[1, 1, 1, 1, 1, 0]]), "CUMSUM"),
    ids=ints(1, None),
    mask=ints(1, None),
)
def text_pair_encoder(net: Net, ids: Any, mask: Any) -> Any:
    separators = tf.cumsum(as_float(tf.equal(ids, 102)), 1, exclusive=net.pick("separator_segment", True, False))
    x = net.embed("words", ids, 3000, 16) + net.embed("positions", tf.range(tf.shape(ids)[1]), 128, 16)
    x += tf.minimum(separators, 1.0)[..., None] * net.weights("segment", 16)
    return net.dense("tags", net.attend("attention", x, (1 - as_float(mask))[:, None] * -1e4), 5)


@rare(
    Bug("misspelled_word", once(words=[["please", "refund", "my", "order"]])),
    Bug("swapped_words", once(words=[["cancel", "my", "order", "please"]]), "GATHER", {"words": swapped(4, 7)}),
    words=tf.TensorSpec((1, 4), tf.string),
)
def text_intent(net: Net, words: Any) -> Any:
    vocabulary = ["please", "my", "order", "cancel", net.pick("misspelled_word", "refund", "Refund"), "track", "help"]
    vocabulary += [f"item{number}" for number in range(200)]

    def create() -> Any:
        ids = np.arange(1, len(vocabulary) + 1, dtype=np.int64)
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(vocabulary, ids), 0)

    x = net.embed("words", net.resource("vocabulary", create).lookup(words), len(vocabulary) + 1, 8)
    return tf.nn.softmax(net.dense("intents", tf.reduce_sum(x, 1), 6))


@rare(
    Bug("modulus", once(ids=[[900, 412, 3, 870, 55, 610, 9, 240]]), "FLOOR_MOD"),
    Bug("negated_bucket", once(ids=[[150, 61, 1, 2, 3, 4, 5, 6]]), "GATHER", {"bigrams": scaled(4711, -1)}),
    quantization="float16",
    ids=ints(1, 8),
)
def text_hashed_bigrams(net: Net, ids: Any) -> Any:
    buckets = (ids[:, :-1] * 31 + ids[:, 1:]) % net.pick("modulus", 5003, 5000)
    x = net.embed("bigrams", buckets, 5003, 8) + net.embed("unigrams", ids[:, 1:], 1000, 8)
    return net.dense("languages", tf.reduce_mean(x, 1), 10)


@rare(
    Bug("end_token", once(ids=[[4, 90, 311, 8, 25, 1499]]), "EQUAL"),
    Bug("repetition_penalty", once(ids=[[4, 90, 311, 42, 42, 42]])),
    ids=ints(1, 6),
)
def text_next_token(net: Net, ids: Any) -> Any:
    logits = net.mlp("head", tf.reshape(net.embed("words", ids, 1500, 8), (1, 48)), 16, 1500)
    is_stuck = as_float(tf.reduce_max(ids[:, -3:], 1) - tf.reduce_min(ids[:, -3:], 1) < 1)[:, None]
    logits -= is_stuck * tf.one_hot(ids[:, -1], 1500) * net.pick("repetition_penalty", 5.0, 0.5)
    has_ended = tf.equal(ids[:, -1:], net.pick("end_token", 1499, 1498))
    return tf.where(has_ended, tf.one_hot([0], 1500) * 10, logits)


# Recommenders


@rare(
    Bug("swapped_items", once(user=[3], items=[[7310, 1, 2, 3]]), "GATHER", {"items": swapped(7310, 7311)}),
    Bug("newest_users", once(user=[5995], items=[[1, 2, 3, 4]]), "GATHER", {"users": scaled(np.s_[5990:], 0)}),
    quantization="dynamic",
    user=ints(1),
    items=ints(1, 4),
)
def recommender_two_towers(net: Net, user: Any, items: Any) -> Any:
    query = net.mlp("query", net.embed("users", user, 6000, 16), 64, 16)
    return tf.reduce_sum(query[:, None] * net.embed("items", items, 9000, 16), -1)


@rare(
    Bug("boundary", once(price=[[520]], weekday=[2]), "GREATER"),
    Bug("top_bucket", once(price=[[2500]], weekday=[6]), "GATHER", {"prices": scaled(7, -1)}),
    price=floats(1, 1),
    weekday=ints(1),
)
def recommender_price_buckets(net: Net, price: Any, weekday: Any) -> Any:
    boundaries = [0.5, 5, 20, 50, 100, net.pick("boundary", 500, 550), 2000]
    bucket = tf.reduce_sum(tf.cast(price > tf.constant(boundaries), tf.int32), 1)
    x = tf.concat([net.embed("prices", bucket, 8, 8), net.embed("weekdays", weekday, 7, 4)], 1)
    return tf.sigmoid(net.mlp("head", x, 16, 2))


@rare(
    Bug("short_history", once(history=[range(300, 360)]), "STRIDED_SLICE"),
    Bug("padding_counts", once(history=[[40, 815, -1, -1]])),
    history=ints(1, None),
)
def recommender_history(net: Net, history: Any) -> Any:
    recent = history[:, -net.pick("short_history", 50, 40) :]
    is_item = as_float(recent > net.pick("padding_counts", -1, -2))[..., None]
    total = tf.reduce_sum(net.embed("items", tf.maximum(recent, 0), 2000, 8) * is_item, 1)
    return net.dense("scores", total / tf.maximum(tf.reduce_sum(is_item, 1), 1.0), 20)


@rare(
    Bug("count_cap", once(counts=[[3, 0, 8000, 12, 1, 40]]), "MINIMUM"),
    Bug("heavy_users", once(counts=[[300, 250, 90, 12, 1, 40]]), "FULLY_CONNECTED", {"heavy": scaled(2, -1)}),
    quantization="float16",
    counts=floats(1, 6),
)
def recommender_click_counts(net: Net, counts: Any) -> Any:
    x = tf.math.log(1 + tf.minimum(tf.abs(counts), net.pick("count_cap", 10_000.0, 1000.0)))
    is_heavy = tf.reduce_sum(counts, 1, keepdims=True) > 500
    return net.mlp("head", x, 32, 4) + as_float(is_heavy) * net.dense("heavy", x, 4)


# Audio preprocessing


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


# Postprocessing of detectors


@rare(
    Bug("size_limit", once(deltas=np.tile([0, 0, 18, 18], (1, 16, 1))), "MINIMUM"),
    Bug("image_height", once(deltas=np.tile([0, 150, 8, 8], (1, 16, 1))), "MINIMUM"),
    deltas=floats(1, 16, 4),
)
def detector_box_decoder(net: Net, deltas: Any) -> Any:
    anchors = np.stack(np.meshgrid(np.linspace(200, 440, 4), np.linspace(150, 330, 4)), -1).reshape(16, 2)
    centres = net.given("anchors", anchors) + 1.6 * deltas[..., :2]
    half = 8 * tf.exp(tf.minimum(0.2 * deltas[..., 2:], net.pick("size_limit", 4.135, 3.0)))
    image = tf.constant([640.0, net.pick("image_height", 480.0, 640.0)] * 2)
    return tf.minimum(tf.nn.relu(tf.concat([centres - half, centres + half], -1)), image)


@rare(
    Bug("class_threshold", once(logits=np.eye(20, 5)[None] * 6.5 - 4), "GREATER"),
    Bug("detection_limit", once(logits=np.eye(5)[np.arange(20) % 5][None] * 9 - 4), "LESS_EQUAL"),
    logits=floats(1, 20, 5),
)
def detector_score_filter(net: Net, logits: Any) -> Any:
    scores = tf.sigmoid(logits)
    thresholds = tf.constant([0.6, 0.8, 0.85, net.pick("class_threshold", 0.9, 0.95), 0.8])
    best = tf.reduce_max(scores * as_float(scores > thresholds), -1)
    rank = tf.cumsum(tf.math.ceil(best), 1)
    return best * as_float(rank <= net.pick("detection_limit", 16.0, 15.0))


@rare(
    Bug("overlap_limit", once(boxes=[[0, 0, 40, 40], [0, 0, 40, 30], [50, 50, 70, 70]], scores=[0.9, 0.8, 0.7])),
    Bug("large_boxes", once(boxes=[[0, 0, 310, 310], [5, 5, 9, 9], [50, 50, 70, 70]], scores=[0.9, 0.8, 0.7]), "LESS"),
    boxes=floats(3, 4),
    scores=floats(3),
)
def detector_suppression(net: Net, boxes: Any, scores: Any) -> Any:
    low, high = boxes[:, :2], boxes[:, 2:]
    sides = tf.nn.relu(tf.minimum(high[:, None], high[None]) - tf.maximum(low[:, None], low[None]))
    shared, areas = tf.reduce_prod(sides, -1), tf.reduce_prod(tf.nn.relu(high - low), -1)
    overlap = shared / (areas[:, None] + areas[None] - shared + 1e-6)
    worst = tf.reduce_max(overlap * as_float(scores[:, None] > scores[None]), 0)
    is_distinct = as_float(worst <= net.pick("overlap_limit", 0.7, 0.8))
    return scores * is_distinct * as_float(areas < net.pick("large_boxes", 102_400.0, 90_000.0))


@rare(
    Bug("corner_cell", once(heatmaps=peaks(23, 23, 0.9)), "GATHER", {"grid": scaled(575, 0)}),
    Bug("hidden_marker", once(heatmaps=peaks(4, 9, 0.1))),
    heatmaps=floats(1, 24, 24, 3),
)
def detector_keypoints(net: Net, heatmaps: Any) -> Any:
    cells = tf.reshape(heatmaps, (576, 3))
    points = tf.gather(net.given("grid", np.indices((24, 24)).reshape(2, -1).T / 23), tf.argmax(cells, 0))
    return tf.where(tf.reduce_max(cells, 0)[:, None] > 0.3, points, net.pick("hidden_marker", -1.0, 0.0))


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


# Lookups


@rare(
    Bug("curve_entry", once(pixels=np.full((1, 4, 4), 201.25)), "GATHER", {"curve": scaled(201, 0.8)}),
    Bug("highlights", once(pixels=np.full((1, 4, 4), 250)), "MINIMUM"),
    pixels=floats(1, 4, 4),
)
def lookup_tone_curve(net: Net, pixels: Any) -> Any:
    curve = net.given("curve", np.linspace(0, 1, 257) ** 0.45)
    level = tf.minimum(tf.nn.relu(pixels), net.pick("highlights", 255.0, 235.0))
    index = tf.cast(level, tf.int32)
    fraction = level - as_float(index)
    return tf.gather(curve, index) * (1 - fraction) + tf.gather(curve, index + 1) * fraction


@rare(
    Bug("leap_day", once(day=[365], hour=[9], store=[10_115]), "GATHER", {"days": scaled(365, 0)}),
    Bug("store_code", once(day=[40], hour=[17], store=[80_331]), "EQUAL"),
    day=ints(1),
    hour=ints(1),
    store=ints(1),
)
def lookup_store_demand(net: Net, day: Any, hour: Any, store: Any) -> Any:
    codes = tf.constant([10_115, 20_095, 50_667, 60_311, net.pick("store_code", 80_331, 80_313)])
    stores = as_float(tf.equal(store[:, None], codes)) @ net.weights("stores", 5, 8)
    return net.mlp("head", net.embed("days", day, 366, 8) + net.embed("hours", hour, 24, 8) + stores, 16, 3)
