"""A form of a graph in which some inner results can be moved, to measure what their rounding does to the outputs."""

from collections.abc import Collection
from typing import Any

from tflite_testing._tf.private import tf

# These may round away a small change of their inputs, as x + 100 and tanh(10) do.
_SUMS = ("Add", "AddV2", "BiasAdd", "Sub")
_FLATTENING = (
    "Cos",
    "Elu",
    "Erf",
    "Exp",
    "Pow",
    "Rsqrt",
    "Selu",
    "Sigmoid",
    "Sin",
    "Softmax",
    "Softsign",
    "Sqrt",
    "Tanh",
)


def with_factors(graph_def: Any, fed: Collection[str]) -> tuple[Any, list[str]]:
    """Also gives the scalars by which those results are multiplied. Feed them, and the tensors in `fed`."""
    changed, factors = tf.compat.v1.GraphDef(library=graph_def.library, versions=graph_def.versions), list[str]()
    has_frames = any(node.op == "Enter" for node in graph_def.node)  # Nothing can be fed into a TensorFlow 1 loop.

    def add(name: str, op: str, *inputs: str, type_attribute: str = "T") -> str:
        changed.node.add(name=name, op=op, input=inputs).attr[type_attribute].type = tf.float32.as_datatype_enum
        return name

    for node in graph_def.node:
        if node.op == "Const" and f"{node.name}:0" in fed:  # That saves a copy of the weights.
            add(node.name, "Placeholder", type_attribute="dtype")
            continue
        changed.node.append(node)
        if node.op in (*_SUMS, *_FLATTENING) and node.attr["T"].type == tf.float32 and not has_frames:
            exact = changed.node[-1].name = f"{node.name}/_exact"
            factors.append(add(f"{node.name}/_factor", "Placeholder", type_attribute="dtype") + ":0")
            moved = add(f"{node.name}/_moved" if node.op in _SUMS else node.name, "Mul", exact, factors[-1])
            if node.op in _SUMS:  # A whole number may be an index or a mask.
                is_whole = add(f"{node.name}/_is_whole", "Equal", exact, add(f"{node.name}/_whole", "Round", exact))
                add(node.name, "SelectV2", is_whole, exact, moved)
    return changed, factors
