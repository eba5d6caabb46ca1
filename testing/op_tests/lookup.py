"""Lookup tables, hashing and text."""

import itertools
from typing import Any

import numpy as np
import tensorflow as tf
from _movement import operand

from tflite_testing.op_test import Builtin, Input, Parameters, grid, op_test

WORDS = ["oak", "Oak", "", "birch tree", "érable", "oaks", "pine", "yew"]
NUMBERS = [4, -1, 0, 2**40, 17, 2**40 + 1, -(2**35), 9]
ENTRIES: dict[str, Any] = {"words_to_numbers": (WORDS, NUMBERS, -7), "numbers_to_words": (NUMBERS, WORDS, "?")}


def queries(p: Parameters) -> list[Input]:
    """Returns an input that cycles through all keys, of which the table has only the first `size`."""
    keys = ENTRIES[p.entries][0]
    dtype = tf.string if keys is WORDS else tf.int64
    return [Input(p.shape, dtype, values=lambda rng, shape: np.resize(rng.permutation(keys), shape), resized=p.resized)]


def new_table(entries: str, size: int) -> Any:
    keys, values, default = ENTRIES[entries]
    keys, values = (tf.constant(side[:size], tf.string if side is WORDS else tf.int64) for side in (keys, values))
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


@op_test(
    "static_hashtable",
    grid(entries=list(ENTRIES), shape=[[], [8], [2, 2, 3]], size=[1, 5]),
    grid(entries=list(ENTRIES), shape=[[8]], size=[5], resized=[[11]]),
    grid(entries=list(ENTRIES), shape=[[8]], size=[3, 6], also=["size", "second_table"]),
    inputs=queries,
    kernels=lambda p: (
        ["CALL_ONCE", "HASHTABLE", "HASHTABLE_IMPORT", "HASHTABLE_FIND"]
        + (["HASHTABLE_SIZE"] if p.also == "size" else [])
    ),
    calls=lambda p: 2 if p.shape else 12,
)
def static_hashtable(p: Parameters, keys: Any) -> Any:
    table = new_table(p.entries, p.size)
    found = table.lookup(keys)
    if p.also == "second_table":
        (inverse,) = set(ENTRIES) - {p.entries}
        return [found, new_table(inverse, p.size - 1).lookup(found)]
    return [found, tf.reshape(table.size(), [1])] if p.also == "size" else found


SORTED_KEYS = [-11, -2, 0, 3, 40]


@op_test(
    "hashtable_lookup",
    grid(row=[[], [3]], dtype=[tf.float32, tf.int32, tf.uint8], fed=[False, True]),
    grid(row=[[]], dtype=[tf.string], fed=[False, True]),
    inputs=lambda p: [
        Input([9], tf.int32, values=lambda rng, shape: rng.permutation([*SORTED_KEYS, -12, 1, 41, 3])),
        Input(values=SORTED_KEYS, constant=not p.fed),
        operand(p, [len(SORTED_KEYS), *p.row], constant=not p.fed),
    ],
    kernels="HASHTABLE_LOOKUP",
    builtin=Builtin("HASHTABLE_LOOKUP"),
)
def hashtable_lookup(p: Parameters, wanted: Any, keys: Any, rows: Any) -> Any:
    """Returns each key's row, or zeros for a missing key, and whether each key was found."""
    places = tf.searchsorted(keys, wanted)
    hits = tf.reduce_any(tf.equal(wanted[:, None], keys), 1)
    with_zeros = tf.concat([rows, tf.zeros_like(rows[:1])], 0)
    return [tf.gather(with_zeros, tf.where(hits, places, len(SORTED_KEYS))), tf.cast(hits, tf.uint8)]


PROJECTION_TYPES = {"sparse": 1, "dense": 2}


@op_test(
    "lsh_projection",
    grid(kind=list(PROJECTION_TYPES), hashes=[[3, 4], [1, 9]], shape=[[5], [4, 2]], weighted=[False, True]),
    inputs=lambda p: [
        Input(p.hashes, constant=True),
        Input(p.shape, tf.int32),
        *([Input(p.shape[:1])] if p.weighted else []),
    ],
    kernels="LSH_PROJECTION",
    builtin=lambda p: Builtin("LSH_PROJECTION", "LSHProjectionOptions", type=PROJECTION_TYPES[p.kind]),
    calls=2,
)
def lsh_projection(p: Parameters, seeds: Any, x: Any, weights: Any = 1.0) -> Any:
    """Computes one bit per seed: the sign of the weighted sum of the fingerprints of that seed with each row."""
    (functions, width), rows = p.hashes, p.shape[0]
    seed_words = tf.repeat(tf.bitcast(tf.reshape(seeds, [-1, 1]), tf.int32), rows, 0)
    keys = tf.concat([seed_words, tf.tile(tf.reshape(x, [rows, -1]), [functions * width, 1])], 1)
    fingerprints = tf.cast(tf.bitcast(tf.fingerprint(keys), tf.int64), tf.float64)
    scores = tf.reduce_sum(tf.reshape(fingerprints, [functions, width, rows]) * tf.cast(weights, tf.float64), -1)
    bits = tf.cast(scores > 0, tf.int32)
    if p.kind == "dense":
        return tf.reshape(bits, [-1])
    return tf.reduce_sum(bits * 2 ** tf.range(width - 1, -1, -1), 1) + tf.range(functions) * 2**width


SENTENCE = ["the", "tide", "turns", "at", "five", "today"]


@op_test(
    "skip_gram",
    grid(words=[3, 6], size=[1, 2, 3], skip=[0, 2], shorter_too=[False, True]),
    inputs=lambda p: [
        Input([1], tf.string, values=lambda rng, shape: [" ".join(rng.permutation(SENTENCE)[: p.words])])
    ],
    kernels="SKIP_GRAM",
    builtin=lambda p: Builtin(
        "SKIP_GRAM", "SkipGramOptions", ngramSize=p.size, maxSkipSize=p.skip, includeAllNgrams=p.shorter_too
    ),
)
def skip_gram(p: Parameters, sentence: Any) -> Any:
    words = tf.strings.split(sentence[0])
    grams = [
        places
        for size in range(1 if p.shorter_too else p.size, p.size + 1)
        for places in itertools.combinations(range(p.words), size)
        if all(later - earlier <= p.skip + 1 for earlier, later in itertools.pairwise(places))
    ]
    # The kernel outputs an n-gram after the longer ones that start with it.
    grams.sort(key=lambda places: (*places, p.words))
    return tf.stack([tf.strings.reduce_join(tf.gather(words, places), separator=" ") for places in grams])


def example(rng: np.random.RandomState, dtype: Any, count: int) -> bytes:
    """Returns a serialized tf.train.Example whose feature "wanted" has `count` values, or is missing if that is 0."""
    record = tf.train.Example()
    record.features.feature["other"].int64_list.value.append(rng.randint(9))
    if count and dtype == tf.string:
        record.features.feature["wanted"].bytes_list.value.extend(word.encode() for word in rng.choice(WORDS, count))
    elif count and dtype == tf.int64:
        record.features.feature["wanted"].int64_list.value.extend(rng.choice(NUMBERS, count))
    elif count:
        record.features.feature["wanted"].float_list.value.extend(rng.uniform(-4, 4, count))
    return bytes(record.SerializeToString(deterministic=True))


VALUE_COUNTS = {"fixed": [2, 2, 2], "fixed_with_default": [2, 0, 2], "sparse": [3, 0, 1]}


@op_test(
    "parse_example",
    grid(feature=list(VALUE_COUNTS), dtype=[tf.float32, tf.int64, tf.string]),
    inputs=lambda p: [
        Input([3], tf.string, values=lambda rng, shape: [example(rng, p.dtype, n) for n in VALUE_COUNTS[p.feature]])
    ],
    kernels="ParseExampleV2",
    custom_ops=["ParseExampleV2"],
)
def parse_example(p: Parameters, records: Any) -> Any:
    if p.feature == "sparse":
        parsed = tf.io.parse_example(records, {"wanted": tf.io.VarLenFeature(p.dtype)})["wanted"]
        return [parsed.indices, parsed.values, parsed.dense_shape]
    default = None if p.feature == "fixed" else ["no", "word"] if p.dtype == tf.string else [5, -6]
    features = {"wanted": tf.io.FixedLenFeature([2], p.dtype, default), "other": tf.io.FixedLenFeature([], tf.int64)}
    return tf.io.parse_example(records, features)
