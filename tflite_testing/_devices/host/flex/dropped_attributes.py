"""The converter leaves lists of types, and shapes, out of a custom op's options. Its tensors still show most."""

from typing import Any

import tensorflow as tf

from tflite_testing._tflite.flatbuffer import Tensor

_PARSE_OPS = ("ParseExampleV2", "ParseExample", "ParseSingleExample")
# TFLite stores TensorFlow's quantized types as plain integers.
_QUANTIZED = {tf.int8: tf.qint8, tf.uint8: tf.quint8, tf.int16: tf.qint16, tf.uint16: tf.quint16, tf.int32: tf.qint32}


def restore_dropped_attributes(op: Any, node_def: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    lengths = {name: value.i for name, value in node_def.attr.items() if value.HasField("i")}
    if op.name in _PARSE_OPS:
        lengths["sparse_types"] = lengths.get("num_sparse", lengths.get("Nsparse", 0))
    tensors = {}
    for arguments, given in ((op.input_arg, inputs), (op.output_arg, outputs)):
        tensors.update(_by_argument(arguments, given, lengths))
        for argument in arguments:
            _restore_types(node_def, argument, tensors[argument.name])
    if op.name in _PARSE_OPS:
        batch_rank = len(inputs[0].shape)
        shapes = [tf.TensorShape(tensor.shape[batch_rank:]).as_proto() for tensor in tensors["dense_values"]]
        node_def.attr["dense_shapes"].list.CopyFrom(tf.compat.v1.AttrValue.ListValue(shape=shapes))
    elif op.name == "EnsureShape":
        node_def.attr["shape"].shape.unknown_rank = True
    for attribute in op.attr:
        if attribute.type == "type" and attribute.name in node_def.attr:
            _restore_quantized_type(node_def.attr[attribute.name], attribute.allowed_values.list.type)


def _by_argument(arguments: Any, tensors: list[Tensor], lengths: dict[str, int]) -> dict[str, list[Tensor]]:
    """Deals out a node's tensors. Lists of unknown length share what is left equally, and `lengths` learns it."""
    sized_by = [argument.number_attr or argument.type_list_attr for argument in arguments]
    unknown = [name for name in sized_by if name and name not in lengths]
    left = len(tensors) - sum(lengths.get(name, 0) if name else 1 for name in sized_by)
    lengths.update({name: max(left, 0) // len(unknown) for name in unknown})
    dealt, start = {}, 0
    for argument, name in zip(arguments, sized_by, strict=True):
        end = start + (lengths[name] if name else 1)
        dealt[argument.name], start = tensors[start:end], end
    return dealt


def _restore_types(node_def: Any, argument: Any, tensors: list[Tensor]) -> None:
    types = [tf.as_dtype(tensor.dtype).as_datatype_enum for tensor in tensors]
    if argument.type_list_attr and argument.type_list_attr not in node_def.attr:
        node_def.attr[argument.type_list_attr].list.CopyFrom(tf.compat.v1.AttrValue.ListValue(type=types))
    if argument.type_attr and argument.type_attr not in node_def.attr and types:
        node_def.attr[argument.type_attr].type = types[0]
    if argument.number_attr and argument.number_attr not in node_def.attr:
        node_def.attr[argument.number_attr].i = len(types)


def _restore_quantized_type(value: Any, allowed: Any) -> None:
    quantized = _QUANTIZED.get(tf.as_dtype(value.type))
    if quantized and value.type not in allowed and quantized.as_datatype_enum in allowed:
        value.type = quantized.as_datatype_enum
