"""Runs the ops of a drawn graph eagerly, one by one. This runs in a worker."""

from typing import Any

import numpy as np

from tflite_testing._frameworks.tensorflow.private.eager import eager_tensor, execute
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.shrinking.graph_candidate import GraphCandidate

# What an op makes of NaN, of an infinity or of an overflow is seldom defined. The product of two such integers fits.
_LARGEST = {"f": 1e6, "i": 30_000}
_MOST_VALUES, _MOST_AXES = 2000, 5


class Unfit(Exception):
    """The op does not take these operands, or its result is of no use."""


def replayed(graph: GraphCandidate) -> dict[str, list[np.ndarray]] | None:
    """Every tensor in every sample. None if the graph would not have been drawn with these values and shapes."""
    count = len(next(iter(graph.inputs.values())))
    arrays = graph.inputs | {key: [value] * count for key, value in graph.values.items()}
    tensors = {key: list(map(eager_tensor, values)) for key, values in arrays.items()}
    try:
        for node in graph.nodes:
            for key, row in zip(node.results, run_node(node, [tensors[key] for key in node.inputs]), strict=True):
                tensors[key], arrays[key] = row, list(map(usable, row))
    except Unfit:
        return None
    return arrays


def run_node(node: Any, inputs: list[list[Any]]) -> list[list[Any]]:
    """By result, and then by sample."""
    try:
        rows = [execute(node.op, node.output_count, list(row), node.attributes) for row in zip(*inputs, strict=True)]
    except tf.errors.OpError as error:
        raise Unfit(error.message) from None
    return [list(row) for row in zip(*rows, strict=True)][: len(node.results)]


def usable(tensor: Any) -> np.ndarray:
    array = np.asarray(tensor.numpy())
    if array.size > _MOST_VALUES or array.ndim > _MOST_AXES:
        raise Unfit("It is too large.")
    if (most := _LARGEST.get(array.dtype.kind)) and not np.abs(array, dtype=np.float32).max(initial=0) <= most:
        raise Unfit("Its values are too large, or no numbers.")
    return array
