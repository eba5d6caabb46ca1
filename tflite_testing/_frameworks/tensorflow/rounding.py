"""A form of a graph in which some inner results can be moved, to measure what their rounding does to the outputs."""

from collections.abc import Collection
from typing import Any

from tflite_testing._compare.thresholds import NUDGE
from tflite_testing._frameworks.tensorflow.private.private import tf

# These may round away a small change of their inputs, as x + 100 and tanh(10) do.
_SUMS = ("Add", "AddV2", "BiasAdd", "Sub")
_FLATTENING = (
    *("Cos", "Elu", "Erf", "Exp", "LogSoftmax", "Pow", "Rsqrt", "Selu"),
    *("Sigmoid", "Sin", "Softmax", "Softsign", "Sqrt", "Tanh"),
)
# Where one kernel gives 0, another gives one of the smallest floats.
_UNDERFLOWING = ("Exp", "Sigmoid", "Softmax")
# Below zero they are exp(x) - 1, so they err as a number near 1 does, however small they are.
_LESS_ONE = ("Elu", "Selu")
_LEAST, _WIDTH, _DUST = (f"rules_tflite/{name}" for name in ("least_factor", "width_of_factors", "dust"))


def with_moving_results(graph_def: Any, fed: Collection[str]) -> tuple[Any, list[str]]:
    """Also gives the seeds of those moves, which are pairs of int32. Feed them, and the tensors in `fed`."""
    changed, seeds = tf.compat.v1.GraphDef(library=graph_def.library, versions=graph_def.versions), list[str]()
    has_frames = any(node.op == "Enter" for node in graph_def.node)  # Nothing can be fed into a TensorFlow 1 loop.

    def add(name: str, op: str, *inputs: str, **types: Any) -> str:
        node = changed.node.add(name=name, op=op, input=inputs)
        for attribute, dtype in (types or {"T": tf.float32}).items():
            node.attr[attribute].type = dtype.as_datatype_enum
        return name

    for name, value in ((_LEAST, 1 - NUDGE), (_WIDTH, 2 * NUDGE), (_DUST, 2.0**-120)):
        add(name, "Const", dtype=tf.float32)
        changed.node[-1].attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.float32))
    for node in graph_def.node:
        if node.op == "Const" and f"{node.name}:0" in fed:  # That saves a copy of the weights.
            add(node.name, "Placeholder", dtype=tf.float32)
            continue
        changed.node.append(node)
        if node.op in (*_SUMS, *_FLATTENING) and node.attr["T"].type == tf.float32 and not has_frames:
            own = f"{node.name}/_"
            exact = changed.node[-1].name = f"{own}exact"
            seeds.append(add(f"{own}seed", "Placeholder", dtype=tf.int32) + ":0")
            shape = add(f"{own}shape", "Shape", exact, T=tf.float32, out_type=tf.int32)
            drawn = add(f"{own}drawn", "StatelessRandomUniform", shape, seeds[-1], T=tf.int32, Tseed=tf.int32)
            spread = add(f"{own}spread", "Mul", drawn, _WIDTH)
            is_last = node.op not in (*_SUMS, *_UNDERFLOWING, *_LESS_ONE)
            moved = add(node.name if is_last else f"{own}moved", "Mul", exact, add(f"{own}by", "AddV2", spread, _LEAST))
            if node.op in _LESS_ONE:
                below = add(
                    f"{own}below", "Relu", add(f"{own}sign", "Sign", add(f"{own}negated", "Neg", node.input[0]))
                )
                add(node.name, "Sub", moved, add(f"{own}dust", "Mul", below, spread))
            if node.op in _UNDERFLOWING:
                add(node.name, "AddV2", moved, add(f"{own}dust", "Mul", drawn, _DUST))
            if node.op in _SUMS:  # A whole number may be an index or a mask.
                is_whole = add(f"{own}is_whole", "Equal", exact, add(f"{own}whole", "Round", exact))
                add(node.name, "SelectV2", is_whole, exact, moved)
    return changed, seeds
