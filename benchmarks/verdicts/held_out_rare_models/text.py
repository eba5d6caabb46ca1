"""Held-out models of text."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, floats, ints, once, rare_in, scaled, swapped, wave
from benchmarks.verdicts.held_out_rare_models.parts import between, column, earlier, row_of, strings

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


def _typed(text: str) -> list[Call]:
    return once(characters=[list(map(ord, text))])


@rare(
    Bug("first_continuation", once(pieces=[[12, 845, 7000, 31]]), "GREATER_EQUAL"),
    Bug("brand_names", once(pieces=[[12, 5318, 31]]), "GATHER", {"pieces": swapped(5318, 5319)}),
    quantization="dynamic",
    pieces=ints(1, None),
)
def text_truecaser(net: Net, pieces: Any) -> Any:
    """Scores lower, title and upper case. A piece that continues a word cannot be in title case."""
    continues = as_float(pieces >= net.pick("first_continuation", 7000, 7001))[..., None]
    x = net.embed("pieces", pieces, 9000, 16)
    logits = net.mlp("cases", tf.concat([x, earlier(x)], -1), 48, 3)
    return tf.nn.softmax(logits + continues * [2.0, -8, 0])


@rare(
    Bug("full_width", _typed("you \uff4c\uff4f\uff53\uff45\uff52"), "SUB"),
    Bug("joiner", _typed("lo\u200dser"), "LESS_EQUAL"),
    characters=ints(1, None),
)
def text_chat_moderator(net: Net, characters: Any) -> Any:
    """Folds full-width letters and skips invisible characters, which writers use to slip past a filter."""
    narrow = characters - net.pick("full_width", 0xFEE0, 0xFF00)
    folded = tf.where(between(characters, 0xFF01, 0xFF5E), narrow, characters)
    is_invisible = between(characters, 0x200B, net.pick("joiner", 0x200D, 0x200C))
    x = net.embed("letters", tf.minimum(folded, 255), 256, 8) * (1 - as_float(is_invisible))[..., None]
    return tf.sigmoid(net.dense("harms", tf.reduce_max(tf.nn.relu(net.conv("grams", x, 16)), 1), 4))


@rare(
    Bug("short_month", once(day=[14], month=["sept"], year=[2025])),
    Bug("century_rule", once(day=[29], month=["february"], year=[2000])),
    day=ints(1),
    month=strings(1),
    year=ints(1),
)
def text_date_entity(net: Net, day: Any, month: Any, year: Any) -> Any:
    """Turns the parts of a written date into a month's number and a day of the year, or 0 if there is no such day."""
    names = ["january", "february", "march", "april", "may", "june", "july", "august", "september", "october"]
    rows = {name: row for row, name in enumerate([*names, "november", "december"], 1)}
    rows |= {name[:3]: row for name, row in rows.items()} | {"sept": net.pick("short_month", 9, 7)}
    number = row_of(net, "months", rows, month)
    is_ordinary_century = tf.equal(year % 100, 0) & net.pick("century_rule", year % 400 > 0, True)
    leap = tf.cast(tf.equal(year % 4, 0) & ~is_ordinary_century, tf.int32)
    lengths = [0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31] + leap * np.eye(13, dtype=np.int32)[2]
    ordinal = tf.gather(tf.cumsum(lengths, exclusive=True), number) + day
    return {"month": number, "ordinal": tf.where(between(day, 1, tf.gather(lengths, number)), ordinal, 0)}


@rare(
    Bug("tool_marker", once(tokens=[[3997, 40, 512, 3999, 77, 1620]]), "EQUAL"),
    Bug("turn_count", once(tokens=[[3997, 40, 512, 3998, 77, 9] * 4]), "MINIMUM"),
    quantization="float16",
    tokens=ints(1, None),
)
def text_chat_turns(net: Net, tokens: Any) -> Any:
    """Suggests replies. The last three ids open a turn of the user, of the assistant and of a tool."""
    turn = tf.cumsum(tf.cast(tokens >= 3997, tf.int32), 1)
    has_tool = tf.minimum(tf.cumsum(as_float(tf.equal(tokens, net.pick("tool_marker", 3999, 4000))), 1), 1.0)
    x = net.embed("tokens", tokens, 4000, 12) + has_tool[..., None] * net.weights("tool", 12)
    x += net.embed("turns", tf.minimum(turn, net.pick("turn_count", 7, 5)), 8, 12)
    return net.dense("replies", net.attend("context", x, 0.0)[:, -1], 10)


def _misspelt(typed: bytes, word: bytes, uses: float) -> list[Call]:
    return once(typed=[list(typed.ljust(8, b"\0"))], word=[list(word.ljust(8, b"\0"))], uses=[uses])


@rare(
    Bug("transposition", _misspelt(b"recieve", b"receive", 900), "MUL"),
    Bug("common_words", _misspelt(b"thr", b"the", 2e7), "MINIMUM"),
    typed=ints(1, 8),
    word=ints(1, 8),
    uses=floats(1),
)
def text_autocorrect_scorer(net: Net, typed: Any, word: Any, uses: Any) -> Any:
    """Weighs a word's popularity against the slips that would turn it into the typed letters."""
    differs = tf.not_equal(typed, word)
    is_swap = differs[:, 1:] & tf.equal(typed[:, 1:], word[:, :-1]) & tf.equal(typed[:, :-1], word[:, 1:])
    discount = net.pick("transposition", 1.3, 0.65) * tf.reduce_sum(as_float(is_swap), 1)
    slips = tf.reduce_sum(as_float(differs), 1) - discount
    popularity = tf.minimum(tf.math.log(1 + tf.nn.relu(uses)), net.pick("common_words", 16.0, 12.0))
    return 0.5 * popularity - 3 * slips


@rare(
    Bug("escaped_quote", once(written=[list(b'{"size":"27\\" wide')], logits=wave(1, 6)), "NOT_EQUAL"),
    Bug("nesting_limit", once(written=[list(b'{"a":{"b":{"c":{"d":')], logits=wave(1, 6)), "LESS"),
    written=ints(1, None),
    logits=floats(1, 6),
)
def text_json_constraint(net: Net, written: Any, logits: Any) -> Any:
    """Masks the next kind of token: a quote, an opening brace, a closing one, a comma, text or the end."""
    is_escaped = tf.equal(earlier(written), net.pick("escaped_quote", 92, 47))
    in_string = tf.cumsum(tf.cast(tf.equal(written, 34) & ~is_escaped, tf.int32), 1) % 2
    braces = tf.cast(tf.equal(written, 123), tf.int32) - tf.cast(tf.equal(written, 125), tf.int32)
    depth = tf.reduce_sum(braces * (1 - in_string), 1)
    is_open, may_nest = depth > 0, depth < net.pick("nesting_limit", 5, 4)
    outside = column(is_open, may_nest, is_open, is_open, is_open, ~is_open)
    allowed = tf.where(in_string[:, -1:] > 0, [[1.0, 0, 0, 0, 1, 0]], outside)
    return tf.nn.softmax(logits - 30 * (1 - allowed))


@rare(
    Bug("longest_code", _typed("Your code is 48151623."), "LESS_EQUAL"),
    Bug("arabic_digits", _typed("\u0631\u0645\u0632 \u0664\u0669\u0662\u0667"), "LESS_EQUAL"),
    characters=ints(1, None),
)
def text_passcode_finder(net: Net, characters: Any) -> Any:
    """Scores the last digit of each run of four to eight digits in a message."""
    is_arabic = between(characters, 0x660, net.pick("arabic_digits", 0x669, 0x668))
    is_digit = between(characters, 48, 57) | is_arabic
    streak = run = digits = as_float(is_digit)
    for steps in range(1, 9):
        streak *= earlier(digits, steps)
        run += streak
    ends_run = 1 - tf.pad(digits, [(0, 0), (0, 1)])[:, 1:]
    x = net.embed("characters", tf.where(is_digit, 48, characters % 128), 128, 8)
    context = tf.sigmoid(net.conv("context", x, 1, 5))[..., 0]
    return context * ends_run * as_float(between(run, 4.0, net.pick("longest_code", 8.0, 7.0)))


@rare(
    Bug("term_weight", once(query=[[2741, 88, 0]], note=[[5, 2741, 310, 17]]), "GATHER", {"rarity": scaled(2741, 0.2)}),
    Bug("long_note", once(query=[[640, 88, 0]], note=[range(600, 820)]), "MINIMUM"),
    query=ints(1, 3),
    note=ints(1, None),
)
def text_note_search(net: Net, query: Any, note: Any) -> Any:
    """Gives the BM25 score of a note for a query that is padded with zeros."""
    counts = tf.reduce_sum(as_float(tf.equal(query[..., None], note[:, None])), -1) * as_float(query > 0)
    rarity = tf.gather(net.given("rarity", np.log(2 + np.arange(5000))), query)
    relative_length = tf.minimum(as_float(tf.shape(note)[1]) / 40, net.pick("long_note", 8.0, 3.0))
    return tf.reduce_sum(rarity * 2.2 * counts / (counts + 0.3 + 0.9 * relative_length), 1)
