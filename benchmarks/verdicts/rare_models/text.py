"""Development models of text."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


@rare(
    Bug("cluster_start", once(ids=[[8000, 3]]), "GREATER_EQUAL"),
    Bug("middle_rows", once(ids=[[17, 6203]]), "GATHER", {"middle": swapped(4203, 4230)}),
    quantization="dynamic",
    ids=tf.TensorSpec((1, None), tf.int64),
)
def text_adaptive_embedding(net: Net, ids: Any) -> Any:
    """Rarer words have narrower embeddings."""
    frequent = net.embed("frequent", tf.minimum(ids, 1999), 2000, 16)
    middle = net.dense("middle_up", net.embed("middle", clamp(ids - 2000, 0, 5999), 6000, 8), 16)
    tail = net.dense("tail_up", net.embed("tail", tf.maximum(ids - 8000, 0), 12_000, 4), 16)
    is_tail = ids[..., None] >= net.pick("cluster_start", 8000, 8001)
    x = tf.where(is_tail, tail, tf.where(ids[..., None] < 2000, frequent, middle))
    return net.mlp("replies", tf.reduce_max(x, 1), 64, 8)


def _delayed(x: Any) -> Any:
    return tf.pad(x, [(0, 0), (1, 0)])[:, :-1]


@rare(
    Bug("four_byte_lead", once(text=[list("ok \N{THUMBS UP SIGN}".encode())]), "GREATER_EQUAL"),
    Bug("line_ending", once(text=[list(b"hi\r\nyou")]), "EQUAL"),
    text=tf.TensorSpec((1, None), tf.uint8),
)
def text_cursor_offsets(net: Net, text: Any) -> Any:
    """Scores word breaks in UTF-8 bytes, and gives their offsets in UTF-16 units. CR LF counts once."""
    codes = tf.cast(text, tf.int32)
    ends_pair = tf.equal(codes, 10) & tf.equal(_delayed(codes), net.pick("line_ending", 13, 15))
    starts = as_float(((codes < 128) | (codes > 191)) & ~ends_pair)
    units = starts + as_float(codes >= net.pick("four_byte_lead", 240, 244))
    breaks = tf.sigmoid(net.conv("breaks", net.embed("bytes", codes, 256, 8), 1))[..., 0]
    return {"breaks": breaks * starts, "offsets": tf.cumsum(units, 1)}


@rare(
    Bug("forced_end", once(logits=wave(3, 24), scores=[-40, -41, -42], step=[199]), "GREATER_EQUAL"),
    Bug("beam_margin", once(logits=wave(3, 24), scores=[-3, -5, -14], step=[9]), "LESS"),
    logits=floats(3, 24),
    scores=floats(3),
    step=ints(1),
)
def text_beam_step(net: Net, logits: Any, scores: Any, step: Any) -> Any:
    chances = tf.nn.log_softmax(logits)
    must_end = step >= net.pick("forced_end", 199, 255)
    best = tf.where(must_end, chances[:, 0], tf.reduce_max(chances, 1))
    totals = scores + best
    return {
        "tokens": tf.where(must_end, 0, tf.argmax(logits, 1, tf.int32)),
        "ranking": totals / ((5 + tf.nn.relu(as_float(step))) / 6) ** 0.6,
        "is_alive": as_float(tf.reduce_max(totals) - totals < net.pick("beam_margin", 12.0, 10.0)),
    }


@rare(
    Bug("synonym", once(amount=[2], unit=["tbsp"])),
    Bug("scale_offset", once(amount=[350], unit=["fahrenheit"]), "GATHER", {"offsets": scaled(8, -1)}),
    amount=floats(1),
    unit=tf.TensorSpec((1,), tf.string),
)
def text_recipe_units(net: Net, amount: Any, unit: Any) -> Any:
    units = ["teaspoon", "tablespoon", "cup", "pint", "ounce", "pound", "inch", "fahrenheit"]
    rows = {name: row for row, name in enumerate(units, 1)}
    rows |= {"tsp": 1, "tbsp": net.pick("synonym", 2, 1), "oz": 5, "lb": 6}

    def create() -> Any:
        entries = tf.lookup.KeyValueTensorInitializer(list(rows), np.array(list(rows.values()), np.int64))
        return tf.lookup.StaticHashTable(entries, 0)

    row = net.resource("units", create).lookup(unit)
    factors = net.given("factors", [1, 4.93, 14.79, 236.6, 473.2, 28.35, 453.6, 2.54, 5 / 9])
    return amount * tf.gather(factors, row) + tf.gather(net.given("offsets", [0] * 8 + [-17.78]), row)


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
    Bug("head_and_tail", once(ids=[range(500, 640)]), "SUB"),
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
