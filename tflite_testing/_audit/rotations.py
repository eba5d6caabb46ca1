"""Finds the weights that a quantizer has rotated with a Hadamard matrix, which spreads their outliers.

ai-edge-quantizer rotates the rows of a dense layer's weights, and inserts the same rotation before the layer. An
embedding's table is rotated too, and the rotation after the lookup undoes that. The inserted rotation is a custom op,
or a FULLY_CONNECTED between two RESHAPEs.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from flatbuffers import flexbuffers

from tflite_testing._tflite.constants import Unauditable, stored_values
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op

_CUSTOM_OP = "aeq.hadamard_rotation"


@dataclass
class Rotations:
    """The `ops` that rotate activations, and the size of the matrix for each op whose weights are rotated to match."""

    ops: set[Op] = field(default_factory=set)
    sizes: dict[Op, int] = field(default_factory=dict)


def find_rotations(model: Flatbuffer) -> Rotations:
    """Returns the Hadamard rotations in a model. Raises Unauditable if the size of one cannot be read."""
    found = Rotations()
    for subgraph in range(model.subgraph_count):
        producers = {index: op for op in model.ops(subgraph) for index in op.outputs}
        rotated_sizes: dict[int, int] = {}  # By the index of a rotation's output.
        for op in model.ops(subgraph):
            if op.code.name == "FULLY_CONNECTED" and op.inputs[0] in rotated_sizes:
                found.sizes[op] = rotated_sizes[op.inputs[0]]
            ops, size = _rotation_ending_at(model, op, producers)
            if ops:
                found.ops.update(ops)
                rotated_sizes[op.outputs[0]] = size
                if (lookup := producers.get(ops[0].inputs[0])) and lookup.code.name == "EMBEDDING_LOOKUP":
                    found.sizes.setdefault(lookup, size)
    return found


def rotated(values: np.ndarray, size: int) -> np.ndarray:
    """Returns the values with each run of `size` of them multiplied by the orthonormal Hadamard matrix."""
    result = values.astype(np.float64) / math.sqrt(size)
    for level in range(size.bit_length() - 1):
        pairs = result.reshape(-1, 2, 1 << level)
        result = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], 1)
    return result.reshape(values.shape).astype(np.float32)


def _rotation_ending_at(model: Flatbuffer, last: Op, producers: dict[int, Op]) -> tuple[list[Op], int]:
    """Returns the ops of the rotation that ends with `last`, and its size. Returns no ops if there is none."""
    if last.code.name == _CUSTOM_OP:
        options = model.root.Subgraphs(last.subgraph).Operators(last.index).CustomOptionsAsNumpy()
        try:
            return [last], int(flexbuffers.Loads(options.tobytes())["hadamard_size"])
        except (AttributeError, LookupError, TypeError, ValueError):
            raise Unauditable("a Hadamard rotation does not give its size") from None
    product = producers.get(last.inputs[0]) if last.code.name == "RESHAPE" else None
    first = producers.get(product.inputs[0]) if product and product.code.name == "FULLY_CONNECTED" else None
    matrix = model.constants(last.subgraph).get(product.inputs[1]) if product and first else None
    if not (product and first and matrix) or first.code.name != "RESHAPE" or matrix.dtype != "float32":
        return [], 0
    values = stored_values(model, matrix, last.subgraph)
    size = len(values)
    if values.shape != (size, size) or size.bit_count() != 1 or not np.allclose(values[0], size**-0.5):
        return [], 0
    return ([first, product, last], size) if np.allclose(values, rotated(np.eye(size), size)) else ([], 0)
