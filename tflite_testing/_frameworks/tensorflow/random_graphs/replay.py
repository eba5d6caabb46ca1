"""Runs the ops of a random graph eagerly, one at a time. This runs in a worker."""

from typing import Any

import numpy as np

from tflite_testing._frameworks.tensorflow.private.eager import eager_tensor, execute
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.shrinking.graph_candidate import GraphCandidate

# Limits by dtype kind, since few ops define NaN, infinity or overflow. The product of two such integers fits in int32.
_LARGEST = {"f": 1e6, "i": 30_000}
_MOST_VALUES, _MOST_AXES = 2000, 5


class UnusableOp(Exception):
    """TensorFlow rejects an op's operands, or the op's output is useless for testing."""


def replayed(graph: GraphCandidate) -> dict[str, list[np.ndarray]] | None:
    """Runs a graph op by op, and returns the value of every tensor in every sample.

    Returns None if TensorFlow rejects an op, or if a tensor exceeds the limits that generated graphs keep to.
    """
    count = len(next(iter(graph.inputs.values())))
    arrays = graph.inputs | {key: [value] * count for key, value in graph.values.items()}
    tensors = {key: list(map(eager_tensor, values)) for key, values in arrays.items()}
    try:
        for node in graph.nodes:
            for key, row in zip(node.results, run_node(node, [tensors[key] for key in node.inputs]), strict=True):
                tensors[key], arrays[key] = row, list(map(checked_array, row))
    except UnusableOp:
        return None
    return arrays


def run_node(node: Any, inputs: list[list[Any]]) -> list[list[Any]]:
    """Runs a node on each sample. Both `inputs` and the result are indexed by tensor, and then by sample."""
    try:
        rows = [execute(node.op, node.output_count, list(row), node.attributes) for row in zip(*inputs, strict=True)]
    except tf.errors.OpError as error:
        raise UnusableOp(error.message) from None
    return [list(row) for row in zip(*rows, strict=True)][: len(node.results)]


def checked_array(tensor: Any) -> np.ndarray:
    """Converts an eager tensor to an array. Raises UnusableOp if it has too many elements, or a huge or NaN value."""
    array = np.asarray(tensor.numpy())
    if array.size > _MOST_VALUES or array.ndim > _MOST_AXES:
        raise UnusableOp("The tensor has too many elements or axes.")
    if (limit := _LARGEST.get(array.dtype.kind)) and not np.abs(array, dtype=np.float32).max(initial=0) <= limit:
        raise UnusableOp("The tensor has a value that is too large, or NaN.")
    return array
