"""Held-out models of text and tokens."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


def _lose_a_line(rows: np.ndarray) -> None:
    """Moves the last rows up by one, as a line that is lost from a vocabulary file does."""
    rows[15_620:-1] = rows[15_621:].copy()


@rare(
    Bug("lost_line", once(ids=[[48, 15_731, 9]], tone=[0]), "GATHER", {"vocabulary": _lose_a_line}),
    Bug("tone_modifier", once(ids=[[48, 310, 9]], tone=[0x1F3FF]), "LESS"),
    quantization="dynamic",
    ids=ints(1, None),
    tone=ints(1),
)
def text_emoji_suggester(net: Net, ids: Any, tone: Any) -> Any:
    """Scores emoji for a message. `tone` is the code point of the writer's skin tone modifier, or 0."""
    words = net.embed("vocabulary", ids, 16_000, 16)
    has_tone = (tone >= 0x1F3FB) & (tone < net.pick("tone_modifier", 0x1F400, 0x1F3FF))
    writer = net.embed("tones", tf.where(has_tone, tone - 0x1F3FA, 0), 6, 16)
    return net.mlp("emoji", tf.reduce_mean(words, 1) + 0.5 * words[:, -1] + 0.5 * writer, 64, 40)


@rare(
    Bug("doubled_nine", once(characters=list(b"4090000000000003")), "GATHER", {"doubled": scaled(19, 0)}),
    Bug("issuer_range", once(characters=list(b"2720000000000005")), "LESS_EQUAL"),
    characters=ints(16),
)
def text_card_number(net: Net, characters: Any) -> Any:
    """Checks the characters that a scanner read from a payment card, and names the card's network."""
    is_number = tf.reduce_all((characters >= 48) & (characters <= 57), keepdims=True)
    digits = clamp(characters - 48, 0, 9)
    table = net.given("doubled", [*range(10), 0, 2, 4, 6, 8, 1, 3, 5, 7, 9])
    total = tf.cast(tf.reduce_sum(tf.gather(table, digits + [10, 0] * 8), keepdims=True), tf.int32)
    prefix = tf.reduce_sum(digits[:4] * [1000, 100, 10, 1], keepdims=True)
    is_new_range = (prefix >= 2221) & (prefix <= net.pick("issuer_range", 2720, 2719))
    is_mastercard = is_new_range | ((prefix >= 5100) & (prefix < 5600))
    network = tf.where(is_mastercard, 2, tf.cast(tf.equal(digits[:1], 4), tf.int32))
    return {"is_valid": as_float(is_number & tf.equal(total % 10, 0)), "network": tf.where(is_number, network, 0)}


def _code_points(text: str) -> list[Call]:
    return once(characters=[[ord(character) for character in text]])


@rare(
    Bug("script_start", _code_points("ありがとう"), "GREATER_EQUAL"),
    Bug("neighbouring_scripts", _code_points("ขอบคุณ"), "GATHER", {"scripts": swapped(8, 9)}),
    characters=ints(1, None),
)
def text_script_identifier(net: Net, characters: Any) -> Any:
    """Guesses a language from the Unicode blocks of its characters, and from the low bits of each."""
    starts = [0x80, 0x370, 0x400, 0x590, 0x600, 0x900, 0x980, 0xE00, 0xE80, 0x1000]
    starts += [net.pick("script_start", 0x3040, 0x3400), 0x4E00, 0xAC00]
    block = tf.reduce_sum(tf.cast(characters[..., None] >= tf.constant(starts), tf.int32), -1)
    x = net.embed("scripts", block, 14, 12) + 0.5 * net.embed("low_bits", characters % 64, 64, 12)
    return tf.nn.softmax(net.mlp("languages", tf.reduce_mean(x, 1), 24, 10))


@rare(
    Bug("question_word", once(ids=[[2339, 17, 840, 5, 61, 902]], pauses=[[0.1, 0, 0.1, 0, 0, 0.6]]), "EQUAL"),
    Bug("sentence_pause", once(ids=[[44, 17, 840, 5, 61, 902]], pauses=[[0.1, 0, 1.7, 0, 0, 0.3]]), "GREATER"),
    quantization="float16",
    ids=ints(1, 6),
    pauses=floats(1, 6),
)
def text_dictation_punctuator(net: Net, ids: Any, pauses: Any) -> Any:
    """Scores no mark, a comma, a full stop and a question mark after each word, given the seconds that follow it."""
    x = tf.concat([net.embed("words", ids, 4000, 8), tf.tanh(pauses)[..., None]], -1)
    logits = net.dense("marks", tf.nn.relu(net.conv("context", x, 16)), 4)
    openers = tf.constant([2054, 2073, 2129, 2040, net.pick("question_word", 2339, 2338)])
    asks = tf.reduce_max(as_float(tf.equal(ids[:, :1], openers)), 1)[:, None, None]
    ends = as_float(pauses > net.pick("sentence_pause", 1.5, 2.0))[..., None]
    return tf.nn.softmax(logits + asks * [0, 0, -1.0, 2] + ends * [-4.0, -1, 2, 0])


@rare(
    Bug("regional_tag", once(ids=[[310, 27, 1804, 2]], target=["zh-TW"])),
    Bug("unscaled_bytes", once(ids=[[310, 5984, 5903, 5896, 5872, 2]], target=["de"])),
    ids=ints(1, None),
    target=tf.TensorSpec((1,), tf.string),
)
def text_translation_encoder(net: Net, ids: Any, target: Any) -> Any:
    """Encodes a sentence for a target language. The last 256 ids spell unknown characters as bytes."""
    tags = {tag: row for row, tag in enumerate(["en", "de", "es", "fr", "hi", "ja", "pt", "zh-Hans", "zh-Hant"])}
    tags |= {"pt-BR": 6, "zh-CN": 7, "zh-TW": net.pick("regional_tag", 8, 7)}

    def create() -> Any:
        rows = np.array(list(tags.values()), np.int64)
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(list(tags), rows), 0)

    pieces = 2 * net.embed("pieces", tf.minimum(ids, 5743), 5744, 4)
    spelled = net.pick("unscaled_bytes", 2.0, 1.0) * net.embed("bytes", tf.maximum(ids - 5744, 0), 256, 4)
    language = net.embed("targets", net.resource("tags", create).lookup(target), 9, 4)
    x = tf.where(ids[..., None] < 5744, pieces, spelled) + language[:, None]
    return net.attend("encoder", net.dense("widen", x, 12), 0.0)
