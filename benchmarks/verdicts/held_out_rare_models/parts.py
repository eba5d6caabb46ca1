"""Pieces that several held-out models share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Call, Net, tf


def strings(*shape: int) -> Any:
    return tf.TensorSpec(shape, tf.string)


def held(count: int, **inputs: Any) -> list[Call]:
    """Returns the same call many times."""
    return [inputs] * count


def between(x: Any, low: Any, high: Any) -> Any:
    return (x >= low) & (x <= high)


def band(x: Any, edges: Sequence[float]) -> Any:
    """Counts the edges that each value has reached."""
    return tf.reduce_sum(tf.cast(tf.expand_dims(x, -1) >= tf.constant(edges, x.dtype), tf.int32), -1)


def column(*features: Any) -> Any:
    """Joins features, each with one value for each example, into one tensor for a dense layer."""
    return tf.stack([tf.cast(feature, tf.float32) for feature in features], -1)


def earlier(x: Any, steps: int = 1) -> Any:
    """Delays a batch of sequences, and fills their start with zeros."""
    return tf.pad(x, [(0, 0), (steps, 0)] + [(0, 0)] * (len(x.shape) - 2))[:, :-steps]


def row_of(net: Net, name: str, rows: Mapping[str, int], keys: Any) -> Any:
    """Looks strings up in a hash table. An unknown string gives 0."""

    def create() -> Any:
        values = np.array(list(rows.values()), np.int64)
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(list(rows), values), 0)

    return tf.cast(net.resource(name, create).lookup(keys), tf.int32)
