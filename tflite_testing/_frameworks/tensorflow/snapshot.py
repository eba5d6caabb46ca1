"""Saves and restores a session's variables. That resets a small stateful model ten times faster than a new session."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tflite_testing._frameworks.tensorflow.graph_walk import WRITING_OP, called_functions, op_types, traits_of
from tflite_testing._frameworks.tensorflow.private.graphs import find_op_def
from tflite_testing._frameworks.tensorflow.private.private import tf

_MAX_VALUES = 1 << 22


@dataclass(frozen=True)
class Snapshot:
    """An op that assigns each variable, and the value for each op's placeholder."""

    assignments: list[Any]
    values: dict[Any, np.ndarray]

    def restore(self, session: Any) -> None:
        # A variable may keep the memory of the array that it is fed.
        session.run(self.assignments, {placeholder: value.copy() for placeholder, value in self.values.items()})


def take_snapshot(session: Any, graph_def: Any, nodes: list[Any]) -> Snapshot | None:
    """Returns the variables among `nodes`, unless they are large or the nodes have other state, as random ops do."""
    others = (find_op_def(op) for op in op_types(graph_def, nodes) if not WRITING_OP.match(op))
    inner = (node.op for function in called_functions(graph_def, nodes).values() for node in function.node_def)
    if traits_of(filter(None, others)).stateful or "VarHandleOp" in inner:
        return None
    handles = [node for node in nodes if node.op == "VarHandleOp"]
    sizes = (math.prod(abs(axis.size) for axis in node.attr["shape"].shape.dim) for node in handles)
    if sum(sizes) > _MAX_VALUES or any(node.attr["dtype"].type == tf.variant.as_datatype_enum for node in handles):
        return None
    assignments, reads = [], {}
    with session.graph.as_default():
        for node in handles:
            handle, dtype = session.graph.get_tensor_by_name(f"{node.name}:0"), node.attr["dtype"].type
            placeholder = tf.compat.v1.placeholder(dtype)
            assignments.append(tf.raw_ops.AssignVariableOp(resource=handle, value=placeholder))
            reads[placeholder] = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
    try:
        values = session.run(list(reads.values()))
    except tf.errors.OpError:  # A call may be the first to give a variable a value.
        return None
    copies = (np.array(value, object if isinstance(value, bytes) else None) for value in values)
    return Snapshot(assignments, dict(zip(reads, copies, strict=True)))
