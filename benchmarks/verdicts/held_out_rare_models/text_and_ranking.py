"""Held-out models of text and recommenders."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


# Text


@rare(
    Bug("block_end", once(characters=[[0xD798, 0xB0B4, 33]]), "LESS_EQUAL"),
    Bug("final_cluster", once(characters=[[0xD565, 0xB2E4]]), "GATHER", {"finals": swapped(13, 14)}),
    quantization="dynamic",
    characters=ints(1, None),
)
def text_korean_spacing(net: Net, characters: Any) -> Any:
    """Embeds a Hangul syllable as the sum of its letters, and scores a space after each character."""
    is_syllable = (characters >= 0xAC00) & (characters <= net.pick("block_end", 0xD7A3, 0xD6FF))
    syllable = clamp(characters - 0xAC00, 0, 11_171)
    letters = net.embed("initials", syllable // 588, 19, 32) + net.embed("vowels", syllable // 28 % 21, 21, 32)
    letters += net.embed("finals", syllable % 28, 28, 32)
    x = tf.where(is_syllable[..., None], letters, net.embed("others", characters % 256, 256, 32))
    return net.dense("spaces", tf.nn.relu(net.conv("context", x, 16)), 2)


@rare(
    Bug("key_centre", once(touch=[[860, 410]], previous=[2], held=[80]), None, {"keys": swapped(24, 25)}),
    Bug("long_press", once(touch=[[270, 85]], previous=[4], held=[450]), "GREATER"),
    touch=floats(1, 2),
    previous=ints(1),
    held=floats(1),
)
def text_touch_decoder(net: Net, touch: Any, previous: Any, held: Any) -> Any:
    """Finds the letter that a touch, in pixels, meant. A key that is held for long offers its accents."""
    rows = ((10, 54, 80), (9, 108, 240), (7, 216, 400))
    keys = net.given("keys", [(left + 108 * key, y) for count, left, y in rows for key in range(count)])
    closeness = -0.5 * tf.reduce_sum(tf.square((touch[:, None] - keys) / [45.0, 60.0]), -1)
    letters = tf.nn.softmax(closeness + net.embed("bigrams", previous, 26, 26))
    return {"letters": letters, "offers_accents": as_float(held > net.pick("long_press", 400.0, 500.0))}


@rare(
    Bug("head_and_tail", once(ids=[range(500, 640)]), "GREATER_EQUAL"),
    Bug("link_feature", once(ids=[[88, 4, 913, 4, 2710, 4]]), None, {"many_links": scaled(1, -1)}),
    ids=ints(1, None),
)
def text_spam_filter(net: Net, ids: Any) -> Any:
    """Reads the start and the end of a long message. Token 4 stands for any link."""
    length = tf.shape(ids)[1]
    places = tf.range(length)
    is_read = as_float((places < 96) | (places >= length - net.pick("head_and_tail", 32, 16)))[:, None]
    total = tf.reduce_sum(net.embed("words", ids, 8000, 12) * is_read, 1)
    logits = net.mlp("folders", total * tf.math.rsqrt(tf.reduce_sum(is_read) + 1), 24, 3)
    links = tf.reduce_sum(as_float(tf.equal(ids, 4)), 1, keepdims=True)
    return tf.nn.softmax(logits + as_float(links > 2.5) * net.given("many_links", [-1, 2, 0.5]))


def _doubtful_draft() -> list[Call]:
    logits = 9 * np.eye(128)[[17, 40, 9, 77, 3]]
    logits[0, 21] = 8.4
    return once(draft=[21, 40, 5, 6], logits=logits)


@rare(
    Bug("bonus_token", once(draft=[17, 40, 9, 77], logits=9 * np.eye(128)[[17, 40, 9, 77, 3]]), "MINIMUM"),
    Bug("lenience", _doubtful_draft(), "GREATER"),
    draft=ints(4),
    logits=floats(5, 128),
)
def text_draft_verifier(net: Net, draft: Any, logits: Any) -> Any:
    """Speculative decoding: keeps drafted tokens while the large model finds them likely, and adds one of its own."""
    chances = tf.reduce_sum(tf.nn.softmax(logits[:4]) * tf.one_hot(draft, 128), 1)
    refusals = tf.cumsum(1 - as_float(chances > net.pick("lenience", 0.3, 0.4)))
    kept = tf.reduce_sum(tf.cast(refusals < 0.5, tf.int32), keepdims=True)
    row = tf.minimum(kept, net.pick("bonus_token", 4, 3))
    return {"kept": kept, "next": tf.gather(tf.argmax(logits, 1, tf.int32), row)}


@rare(
    Bug("hint_row", once(hints=[["billing", "cc-csc"]], max_length=[4]), "GATHER", {"hints": scaled(11, 0)}),
    Bug("unset_length", once(hints=[["home", "email"]], max_length=[524_288]), "GREATER_EQUAL"),
    hints=tf.TensorSpec((1, 2), tf.string),
    max_length=ints(1),
)
def text_form_autofill(net: Net, hints: Any, max_length: Any) -> Any:
    """Classifies a form's field. A field without a limit reports a huge length."""
    words = ["home", "work", "billing", "shipping", "name", "email", "tel", "postal-code", "cc-number", "cc-exp"]
    words += ["cc-csc", "username", "new-password", "one-time-code"]

    def create() -> Any:
        rows = np.arange(1, len(words) + 1, dtype=np.int64)
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(words, rows), 0)

    x = tf.reduce_sum(net.embed("hints", net.resource("words", create).lookup(hints), len(words) + 1, 8), 1)
    is_unset = max_length >= net.pick("unset_length", 524_288, 2**31 - 1)
    size = tf.where(is_unset, 0.0, tf.math.log(1 + tf.nn.relu(as_float(max_length))))
    return net.mlp("kinds", tf.concat([x, size[:, None] / 3], 1), 24, 6)


# Recommenders


_DISTINCT = np.eye(6, 16)
_REPOSTED = np.vstack([_DISTINCT[:5], _DISTINCT[0] + 0.3 * _DISTINCT[5]])
_RELEVANCE = np.linspace(0.9, 0.4, 6)


@rare(
    Bug("near_duplicate", once(posts=_REPOSTED, relevance=_RELEVANCE, authors=[1, 2, 3, 4, 5, 6]), "GREATER"),
    Bug("author_quota", once(posts=_DISTINCT, relevance=_RELEVANCE, authors=[812, 7, 812, 90, 812, 3]), "LESS"),
    posts=floats(6, 16),
    relevance=floats(6),
    authors=ints(6),
)
def recommender_feed_diversity(net: Net, posts: Any, relevance: Any, authors: Any) -> Any:
    """Drops a post that repeats an earlier one, and demotes an author's third post."""
    is_earlier = np.tril(np.ones((6, 6), np.float32), -1)
    directions = posts / (tf.sqrt(tf.reduce_sum(tf.square(posts), 1, keepdims=True)) + 1e-3)
    likeness = tf.reduce_max(tf.matmul(directions, directions, transpose_b=True) * is_earlier, 1)
    shown = tf.reduce_sum(as_float(tf.equal(authors[:, None], authors[None])) * is_earlier, 1)
    scores = tf.sigmoid(relevance - likeness + net.mlp("quality", directions, 16, 1)[:, 0])
    scores *= tf.where(shown < net.pick("author_quota", 2.0, 3.0), 1.0, 0.3)
    return tf.where(likeness > net.pick("near_duplicate", 0.92, 0.98), 0.0, scores)


@rare(
    Bug("quiet_hours", once(unix_time=[1_700_000_000], zone_minutes=[0], habits=wave(1, 8)), "LESS"),
    Bug(
        "weekend_rows",
        once(unix_time=[1_700_308_800], zone_minutes=[60], habits=wave(1, 8)),
        "GATHER",
        {"weekdays": swapped(5, 6)},
    ),
    unix_time=ints(1),
    zone_minutes=ints(1),
    habits=floats(1, 8),
)
def recommender_notification_time(net: Net, unix_time: Any, zone_minutes: Any, habits: Any) -> Any:
    hours = (unix_time // 60 + zone_minutes) // 60
    hour, weekday = hours % 24, (hours // 24 + 3) % 7
    x = tf.concat([habits, net.embed("hours", hour, 24, 4), net.embed("weekdays", weekday, 7, 4)], 1)
    is_awake = (hour >= 7) & (hour < net.pick("quiet_hours", 22, 23))
    return tf.sigmoid(net.mlp("opens", x, 24, 3)) * tf.where(is_awake, 1.0, 0.1)[:, None]


@rare(
    Bug("counter_width", once(shown=[[50_000, 900, 40, 7]], clicked=[[9000, 80, 3, 1]]), "MINIMUM"),
    Bug("retirement", once(shown=[[4000, 900, 400, 700]], clicked=[[22, 80, 30, 10]]), "LESS"),
    shown=ints(1, 4),
    clicked=ints(1, 4),
)
def recommender_banner_bandit(net: Net, shown: Any, clicked: Any) -> Any:
    """Gives each banner's upper confidence bound, and retires those that have had their chance."""
    trials = as_float(tf.minimum(tf.maximum(shown, 0), net.pick("counter_width", 65_535, 32_767)))
    rate = (clamp(as_float(clicked), 0.0, trials) + 1) / (trials + 20)
    bonus = tf.sqrt(0.1 * tf.math.log(tf.reduce_sum(trials, 1, keepdims=True) + 2) / (trials + 1))
    is_retired = (trials > 1000) & (rate < net.pick("retirement", 0.002, 0.01))
    return tf.where(is_retired, 0.0, rate * net.given("worth", [1, 1.4, 0.8, 1.1]) + bonus)


@rare(
    Bug("niche_expert", once(shopper=4 * np.eye(16)[[4]]), "GATHER", {"experts": scaled(np.s_[4, :, 1], -1)}),
    Bug("runner_up", once(shopper=3.2 * np.eye(16)[[0]]), "GREATER"),
    shopper=floats(1, 16),
)
def recommender_top_2_experts(net: Net, shopper: Any) -> Any:
    """Predicts clicks, carts and purchases. The second expert is skipped if its gate is tiny."""
    router = net.given("router", np.eye(16, 6) + 0.03 * wave(16, 6))
    logits, chosen = tf.math.top_k(shopper @ router + net.given("balance", [0.1, 0, 0.05, -0.1, -2, -0.2]), 2)
    gates = tf.nn.softmax(logits)
    gates *= as_float(gates > net.pick("runner_up", 0.01, 0.08))
    kernels = tf.gather(net.weights("experts", 6, 16, 3, scale=0.4), chosen)
    return tf.reduce_sum(tf.reduce_sum(shopper[:, None, :, None] * kernels, 2) * gates[..., None], 1)
