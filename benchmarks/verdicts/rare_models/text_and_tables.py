"""Development models of text, recommenders, tabular data and lookups."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, floats, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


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
