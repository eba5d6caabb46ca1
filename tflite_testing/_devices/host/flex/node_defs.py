"""Recovers a TensorFlow NodeDef, without inputs, from the options of a Flex op or of a converted custom op."""

import struct
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from flatbuffers import flexbuffers
from google.protobuf.message import DecodeError

from tflite_testing._devices.host.backend import v1_control_flow
from tflite_testing._devices.host.flex.dropped_attributes import restore_dropped_attributes
from tflite_testing._frameworks.tensorflow.private.graphs import find_op_def
from tflite_testing._tflite.flatbuffer import DTYPE_NAMES, Tensor

_CORRUPT = (IndexError, KeyError, TypeError, ValueError, struct.error, DecodeError)

# By an attribute's type: the field of AttrValue, and how the converter stores the value in a custom op.
_OPTION_READERS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "int": ("i", lambda option: option.AsInt),
    "float": ("f", lambda option: option.AsFloat),
    "bool": ("b", lambda option: option.AsBool),
    "string": ("s", lambda option: bytes(option.AsStringBytes)),
    "type": ("type", lambda option: tf.as_dtype(DTYPE_NAMES[option.AsInt]).as_datatype_enum),
}


def find_op(name: str) -> Any:
    if refusal := v1_control_flow([name]):
        raise ValueError(refusal)
    op = find_op_def(name)
    if op is None:
        raise ValueError(f"TensorFlow {tf.__version__} has no op named {name}, so there is no kernel to run it on.")
    return op


def flex_node_def(code: str, options: bytes) -> Any:
    """A Flex op's options are a vector: the op's name, then its serialized NodeDef."""
    try:
        vector = flexbuffers.GetRoot(options).AsVector
        name = vector[0].AsString
        stored = tf.compat.v1.NodeDef.FromString(bytes(vector[1].AsStringBytes))
    except _CORRUPT:
        raise ValueError(f"its options do not hold a TensorFlow {code.removeprefix('Flex')} node.") from None
    # Attributes that start with an underscore tie a node to the graph that it came from.
    attributes = {key: value for key, value in stored.attr.items() if not key.startswith("_")}
    return _completed(tf.compat.v1.NodeDef(op=name, attr=attributes))


def custom_node_def(code: str, options: bytes, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
    """A custom op's options are a map of those attributes that the converter can write."""
    op = find_op(code)
    node_def = tf.compat.v1.NodeDef(op=code)
    try:
        stored = flexbuffers.GetRoot(options).AsMap if options else None
        keys = {key.AsKey for key in stored.Keys} if stored else set()
        for attribute in op.attr:
            if stored and attribute.name in keys:
                _set_attribute(node_def.attr[attribute.name], attribute.type, stored[attribute.name])
    except _CORRUPT:
        raise ValueError(f"its options are not the attributes of TensorFlow's {code}.") from None
    restore_dropped_attributes(op, node_def, inputs, outputs)
    return _completed(node_def)


def _set_attribute(value: Any, attribute_type: str, option: Any) -> None:
    if attribute_type.startswith("list("):
        field, read = _OPTION_READERS[attribute_type[len("list(") : -1]]
        items = option.AsTypedVector if option.IsTypedVector else option.AsVector
        value.list.SetInParent()
        getattr(value.list, field).extend(read(items[index]) for index in range(len(items)))
    else:
        field, read = _OPTION_READERS[attribute_type]
        setattr(value, field, read(option))


def _completed(node_def: Any) -> Any:
    for attribute in find_op(node_def.op).attr:
        if attribute.name in node_def.attr:
            continue
        if not attribute.HasField("default_value"):
            raise ValueError(
                f"the converter did not keep its attribute {attribute.name}, a {attribute.type}. "
                "A Flex op keeps them all: convert in the with-flex mode."
            )
        node_def.attr[attribute.name].CopyFrom(attribute.default_value)
    return node_def
