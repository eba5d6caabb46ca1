"""Makes a GraphDef of a GraphSpecimen, and runs it. This runs in TensorFlow's worker."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from tflite_testing._base.errors import RequestError
from tflite_testing._base.tensors import Tensors, dtype_name
from tflite_testing._source import graph_walk
from tflite_testing._source.source import import_graph, new_session
from tflite_testing._tf.private import tf

Evaluated = dict[str, tuple[list[np.ndarray], tuple[int, ...]]]
"""For each tensor, its value in every sample and its axes of unknown size."""


def runnable_graph(specimen: Any) -> bytes | None:
    """None if TensorFlow rejects it, or one of its samples."""
    graph_def, names = _graph_def(specimen)
    is_valid = _run(graph_def, names, specimen.samples()[: len(specimen.calls)], specimen.outputs)
    return graph_def.SerializeToString(deterministic=True) if is_valid else None


def evaluate(specimen: Any, keys: list[str]) -> Evaluated | None:
    return _run(*_graph_def(replace(specimen, outputs=tuple(keys)).pruned(), specimen), specimen.samples(), keys)


def _graph_def(specimen: Any, inputs_of: Any = None) -> tuple[Any, dict[str, str]]:
    """With each key's tensor in it. The inputs are x0, x1 and so on, and the outputs y0, y1."""
    rest, graph_def, names = tf.compat.v1.GraphDef.FromString(specimen.rest), tf.compat.v1.GraphDef(), dict[str, str]()
    for number, (key, (first, *_)) in enumerate((inputs_of or specimen).inputs.items()):
        shape = [None if axis in specimen.open_axes.get(key, ()) else size for axis, size in enumerate(first.shape)]
        node = graph_def.node.add(name=f"x{number}", op="Placeholder")
        node.attr["dtype"].type = _dtype(first)
        node.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
        names[key] = f"x{number}:0"
    for number, (key, value) in enumerate(specimen.values.items()):
        node = graph_def.node.add(name=f"constant_{number}", op="Const")
        node.attr["dtype"].type = _dtype(value)
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, _dtype(value), value.shape))
        names[key] = f"constant_{number}:0"
    for number, one in enumerate(specimen.nodes):
        node = graph_def.node.add()
        node.ParseFromString(one.definition)
        node.name = f"{node.op.lower().lstrip('_')}_{number}"
        node.input.extend(names[key].removesuffix(":0") for key in one.inputs)
        names.update({key: f"{node.name}:{key.rpartition(':')[2]}" for key in one.results})
    graph_def.library.function.extend(graph_walk.called_functions(rest, graph_def.node).values())
    graph_def.versions.CopyFrom(rest.versions)
    return graph_def, names


def _run(graph_def: Any, names: dict[str, str], samples: list[Tensors], keys: Collection[str]) -> Evaluated | None:
    """Adds the outputs to the graph."""
    try:
        graph = import_graph(graph_def)
        with new_session(graph, one_thread=True) as session:
            rows = [
                session.run({key: names[key] for key in keys}, {f"{name}:0": one[name] for name in one})
                for one in samples
            ]
    except (RequestError, ValueError, tf.errors.OpError):
        return None
    found = {}
    for number, key in enumerate(keys):
        node = graph_def.node.add(name=f"y{number}", op="Identity", input=[names[key].removesuffix(":0")])
        node.attr["T"].type = graph.get_tensor_by_name(names[key]).dtype.as_datatype_enum
        values = [np.asarray(row[key], object if isinstance(row[key], bytes) else None) for row in rows]
        found[key] = values, open_axes(static_shape(graph, names[key]), values[0])
    return found


def _dtype(value: np.ndarray) -> int:
    return tf.as_dtype(dtype_name(value)).as_datatype_enum


def static_shape(graph: Any, tensor: str) -> tuple[int | None, ...] | None:
    shape = graph.get_tensor_by_name(tensor).shape
    return None if shape.rank is None else tuple(shape.as_list())


def open_axes(shape: tuple[int | None, ...] | None, value: np.ndarray) -> tuple[int, ...]:
    return tuple(axis for axis in range(value.ndim) if shape is None or shape[axis] is None)
