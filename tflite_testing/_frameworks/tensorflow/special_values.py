"""Reads the thresholds and vocabularies of a TensorFlow graph, including those inside its functions."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tflite_testing._core.runner import MAX_THRESHOLD_SIZE, SpecialValues
from tflite_testing._frameworks.tensorflow.graph_walk import called_functions, data_inputs, node_name
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.source import RunnableGraph

_THRESHOLD_OPS = (
    *("Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual"),
    *("ClipByValue", "Maximum", "Minimum"),
)


def special_values(source: RunnableGraph, key: str) -> SpecialValues:
    """Returns the thresholds and the vocabulary of the signature `key`."""
    nodes = source.nodes(key)
    bodies = [nodes, *(function.node_def for function in called_functions(source.graph_def, nodes).values())]
    values = dict.fromkeys(value for body in bodies for value in _compared_values(body))
    thresholds = tuple(value for value in values if isinstance(value, int | float))
    words = ((value, None) for value in values if isinstance(value, bytes))
    return SpecialValues(thresholds, (*words, *(entry for node in nodes for entry in _entries(source, node))))


def _compared_values(nodes: Sequence[Any]) -> Iterator[object]:
    """Yields the constants that the nodes of one graph compare with, clamp to, or add right before a ReLU."""
    by_name = {node.name: node for node in nodes}

    def operands(node: Any) -> list[Any]:
        found = [by_name[name] for name in map(node_name, data_inputs(node)) if name in by_name]
        return [inner for each in found for inner in (operands(each) if each.op in ("Cast", "Identity") else [each])]

    def constants(node: Any, max_size: int) -> Iterator[object]:
        for tensor in (operand.attr["value"].tensor for operand in operands(node) if operand.op == "Const"):
            if math.prod(dimension.size for dimension in tensor.tensor_shape.dim) <= max_size:
                yield from tf.make_ndarray(tensor).ravel().tolist()

    for node in nodes:
        if node.op in _THRESHOLD_OPS:
            yield from constants(node, MAX_THRESHOLD_SIZE)
        elif node.op == "Bucketize":
            yield from node.attr["boundaries"].list.f
        elif node.op == "Relu":
            for offset in (operand for operand in operands(node) if operand.op in ("Add", "AddV2", "Sub")):
                yield from constants(offset, 1)


def _entries(source: RunnableGraph, node: Any) -> list[tuple[bytes | int, object]]:
    """Returns the keys and values of the hash table that a node creates, in a fixed order."""
    if node.op not in ("HashTableV2", "MutableHashTableV2"):
        return []
    with source.graph.as_default():
        exported = tf.raw_ops.LookupTableExportV2(
            table_handle=source.graph.get_tensor_by_name(f"{node.name}:0"),
            Tkeys=node.attr["key_dtype"].type,
            Tvalues=node.attr["value_dtype"].type,
        )
    with contextlib.suppress(tf.errors.OpError):  # A call may be the first to fill the table.
        keys, values = (np.asarray(side).tolist() for side in source.session().run(list(exported)))
        return sorted(zip(keys, values, strict=True))
    return []
