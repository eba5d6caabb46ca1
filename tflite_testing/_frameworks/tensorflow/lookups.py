"""Tells when the samples never hit a table, so that a test said nothing about what it holds. Imports TensorFlow."""

from collections.abc import Iterable

import numpy as np

from tflite_testing._core.errors import InputsRejected
from tflite_testing._core.tensors import Tensors
from tflite_testing._frameworks.tensorflow.graph_walk import with_output_index
from tflite_testing._frameworks.tensorflow.source import RunnableGraph
from tflite_testing._tflite.layer_names import layer_name


def lookups_all_missed(source: RunnableGraph, key: str, samples: Iterable[Tensors]) -> tuple[str, ...]:
    """The lookup ops that gave their default value for every key. Those inside a loop or a branch are not seen."""
    flat = source.flattened()
    lookups = [node for node in flat.nodes(key) if node.op.startswith("LookupTableFind")]
    unhit = {f"{node.name}:0": with_output_index(node.input[2]) for node in lookups}
    asked = set()
    for sample in samples:
        if not unhit:
            break
        try:
            values = flat.fetch(key, sample, {tensor: tensor for pair in unhit.items() for tensor in pair})
        except InputsRejected:
            continue
        asked |= {found for found in unhit if values[found].size}
        unhit = {found: default for found, default in unhit.items() if np.all(values[found] == values[default])}
    return tuple(sorted(layer_name(found.removesuffix(":0")) for found in asked & unhit.keys()))
