"""Turns a GraphCandidate into a GraphDef, and runs it. This runs in a worker."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tflite_testing._core.errors import RequestError
from tflite_testing._core.tensors import Tensors, dtype_name
from tflite_testing._frameworks.candidate import TensorValues
from tflite_testing._frameworks.tensorflow import graph_walk
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.source import import_graph, new_session


def runnable_graph(candidate: Any) -> bytes | None:
    """Returns a candidate as a serialized GraphDef, or None if TensorFlow rejects the graph or one of its samples."""
    found = _run(*_graph_def(candidate), candidate.samples()[: len(candidate.calls)], candidate.outputs)
    outputs = found and [found[key][0][0] for key in candidate.outputs]
    return whole_graph(candidate, outputs).SerializeToString(deterministic=True) if outputs else None


def whole_graph(candidate: Any, examples: Iterable[np.ndarray], prefix: str = "") -> Any:
    """Returns a candidate as a GraphDef whose inputs are x0, x1 and so on, and whose outputs are y0, y1 and so on.

    `examples` holds one value of each output, which gives its dtype. Every node's name starts with `prefix`.
    """
    graph_def, names = _graph_def(candidate, prefix=prefix)
    for number, (key, example) in enumerate(zip(candidate.outputs, examples, strict=True)):
        node = graph_def.node.add(name=f"{prefix}y{number}", op="Identity", input=[names[key].removesuffix(":0")])
        node.attr["T"].type = _dtype(example)
    return graph_def


def evaluate(candidate: Any, keys: list[str]) -> TensorValues | None:
    """Computes a candidate's tensors `keys` on every sample, or returns None if TensorFlow rejects the graph."""
    needed = replace(candidate, outputs=tuple(keys)).pruned()
    return _run(*_graph_def(needed, inputs_of=candidate), candidate.samples(), keys)


def _graph_def(candidate: Any, inputs_of: Any = None, prefix: str = "") -> tuple[Any, dict[str, str]]:
    """Returns a candidate as a GraphDef without output nodes, and the name that each tensor key has in that GraphDef.

    With `inputs_of`, the placeholders are the inputs of that candidate instead.
    """
    library = tf.compat.v1.GraphDef.FromString(candidate.library)
    graph_def, names = tf.compat.v1.GraphDef(), dict[str, str]()
    for number, (key, (first, *_)) in enumerate((inputs_of or candidate).inputs.items()):
        shape = [None if axis in candidate.open_axes.get(key, ()) else size for axis, size in enumerate(first.shape)]
        node = graph_def.node.add(name=f"{prefix}x{number}", op="Placeholder")
        node.attr["dtype"].type = _dtype(first)
        node.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
        names[key] = f"{node.name}:0"
    for number, (key, value) in enumerate(candidate.values.items()):
        node = graph_def.node.add(name=f"{prefix}constant_{number}", op="Const")
        node.attr["dtype"].type = _dtype(value)
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, _dtype(value), value.shape))
        names[key] = f"{node.name}:0"
    for number, original in enumerate(candidate.nodes):
        node = graph_def.node.add()
        node.ParseFromString(original.definition)
        node.name = prefix + original.name_at(number)
        node.input.extend(names[key].removesuffix(":0") for key in original.inputs)
        names.update({key: f"{node.name}:{key.rpartition(':')[2]}" for key in original.results})
    graph_def.library.function.extend(graph_walk.called_functions(library, graph_def.node).values())
    graph_def.versions.CopyFrom(library.versions)
    return graph_def, names


def _run(graph_def: Any, names: dict[str, str], samples: list[Tensors], keys: Collection[str]) -> TensorValues | None:
    try:
        graph = import_graph(graph_def)
        with new_session(graph, one_thread=True) as session:
            rows = [
                session.run({key: names[key] for key in keys}, {f"{name}:0": sample[name] for name in sample})
                for sample in samples
            ]
    except (RequestError, ValueError, tf.errors.OpError):
        return None
    found = {}
    for key in keys:
        values = [np.asarray(row[key], object if isinstance(row[key], bytes) else None) for row in rows]
        found[key] = values, open_axes(static_shape(graph, names[key]), values[0])
    return found


def _dtype(value: np.ndarray) -> int:
    return tf.as_dtype(dtype_name(value)).as_datatype_enum


def static_shape(graph: Any, tensor: str) -> tuple[int | None, ...] | None:
    """Returns the shape that TensorFlow has inferred for a tensor of a graph, or None if the rank is unknown."""
    return graph_walk.shape_tuple(graph.get_tensor_by_name(tensor).shape)


def open_axes(shape: tuple[int | None, ...] | None, value: np.ndarray) -> tuple[int, ...]:
    """Returns the dynamic axes of a static shape. If its rank is unknown, those are all the axes of `value`."""
    return tuple(axis for axis in range(value.ndim) if shape is None or shape[axis] is None)
