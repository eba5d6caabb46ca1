"""Writes a case's graph as the minimal SavedModel that the native converter can read.

TensorFlow's own builder and loader cost as much as the conversion itself, and add nothing that the converter uses.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tflite_testing._core.tensors import DEFAULT_SIGNATURE, string_array
from tflite_testing._frameworks.tensorflow.graph_walk import all_nodes
from tflite_testing._frameworks.tensorflow.private.graphs import SavedModel
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.saved_model import INIT_SIGNATURE

_COUNTER = re.compile(r"_\d+(?=$|_)")


def as_array(value: Any, dtype: Any) -> np.ndarray:
    """Converts `value` to the NumPy array that a session accepts for a tensor of the TensorFlow type `dtype`."""
    if dtype == tf.string:
        strings = np.asarray(value, object)
        return string_array(strings.flat, strings.shape)
    return np.asarray(value).astype(dtype.as_numpy_dtype)


def write_saved_model(
    directory: Path, session: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any], init_op: Any = None
) -> Any:
    """Writes the session's graph and current variable values as a SavedModel, and returns the GraphDef."""
    directory.mkdir()
    saved_model = SavedModel(saved_model_schema_version=1)
    meta_graph = saved_model.meta_graphs.add()
    meta_graph.meta_info_def.tags.append(tf.saved_model.SERVING)
    if session.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES):
        with session.graph.as_default():
            saver = tf.compat.v1.train.Saver()
            saver.save(session, str(directory / "variables" / "variables"), write_meta_graph=False, write_state=False)
        meta_graph.saver_def.CopyFrom(saver.as_saver_def())
    meta_graph.graph_def.CopyFrom(session.graph.as_graph_def())
    _renumber_functions(meta_graph.graph_def)
    _rename_tables(meta_graph.graph_def)

    signature = meta_graph.signature_def[DEFAULT_SIGNATURE]
    for infos, tensors in ((signature.inputs, inputs), (signature.outputs, outputs)):
        for name, tensor in tensors.items():
            infos[name].name = tensor.name
            infos[name].dtype = tensor.dtype.as_datatype_enum
            infos[name].tensor_shape.CopyFrom(tensor.shape.as_proto())
    if init_op is not None:
        meta_graph.signature_def[INIT_SIGNATURE].outputs[INIT_SIGNATURE].name = init_op.name
    (directory / "saved_model.pb").write_bytes(saved_model.SerializeToString(deterministic=True))
    return meta_graph.graph_def


def _rename_tables(graph_def: Any) -> None:
    """Gives lookup tables deterministic shared names, since the converter derives a table's id from its name."""
    numbers: dict[bytes, int] = {}
    for node in all_nodes(graph_def):
        if "Table" in node.op and "shared_name" in node.attr and node.attr["shared_name"].s:
            name = node.attr["shared_name"]
            name.s = b"table_%d" % numbers.setdefault(name.s, len(numbers))


def _renumber_functions(graph_def: Any) -> None:
    """Renumbers the graph's functions from 0, so that their names in the converted model are deterministic.

    TensorFlow numbers functions with one counter for the whole process.
    """
    functions = graph_def.library.function
    if not functions:
        return
    numbers = {int(text[1:]) for function in functions for text in _COUNTER.findall(function.signature.name)[-1:]}
    ranks = {f"_{number}": f"_{rank}" for rank, number in enumerate(sorted(numbers))}
    names = {function.signature.name: _renumbered(function.signature.name, ranks) for function in functions}

    for function in functions:
        old_name = function.signature.name
        function.signature.name = names[old_name]
        for argument in function.signature.input_arg:
            if "___redundant_placeholder" in argument.name:  # Unused, and named after its function.
                argument.name = f"unused{argument.name.rpartition('___redundant_placeholder')[2]}"
    functions.sort(key=lambda function: function.signature.name)
    del graph_def.library.gradient[:]
    attributes = [function.attr for function in functions]
    for node in all_nodes(graph_def):
        node.op = names.get(node.op, node.op)
        node.attr.pop("_gradient_op_type", None)
        attributes.append(node.attr)
    for value in (value for by_name in attributes for value in by_name.values()):
        for reference in [value.func] if value.HasField("func") else value.list.func:
            reference.name = names.get(reference.name, reference.name)


def _renumbered(name: str, ranks: Mapping[str, str]) -> str:
    counters = list(_COUNTER.finditer(name))
    if not counters:
        return name
    return name[: counters[-1].start()] + ranks[counters[-1][0]] + name[counters[-1].end() :]
