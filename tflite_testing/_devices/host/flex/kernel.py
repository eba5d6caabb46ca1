"""Recovers a TensorFlow NodeDef from the options of a Flex op or a custom op, and runs it on TensorFlow.

Each node is wrapped in a function of its own, since a function accepts any attribute and an eager op does not.
"""

import functools
import struct
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from flatbuffers import flexbuffers
from google.protobuf.message import DecodeError

from tflite_testing._devices.host.interpreter import v1_control_flow
from tflite_testing._frameworks.tensorflow.graph_walk import spread_arguments
from tflite_testing._frameworks.tensorflow.private import eager
from tflite_testing._frameworks.tensorflow.private.graphs import find_op_def
from tflite_testing._frameworks.tensorflow.source import config_without_rewrites
from tflite_testing._tflite.flatbuffer import DTYPE_NAMES, Tensor

# Graph rewrites are off, so that the node runs as the converter wrote it.
_CALL_ATTRIBUTES = ("config_proto", config_without_rewrites().SerializeToString(), "executor_type", "")

_PARSE_ERRORS = (IndexError, KeyError, TypeError, ValueError, struct.error, DecodeError)

# For each attribute type: its field in AttrValue, and how to read its value from a custom op's options.
_OPTION_READERS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "int": ("i", lambda option: option.AsInt),
    "float": ("f", lambda option: option.AsFloat),
    "bool": ("b", lambda option: option.AsBool),
    "string": ("s", lambda option: bytes(option.AsStringBytes)),
    "type": ("type", lambda option: tf.as_dtype(DTYPE_NAMES[option.AsInt]).as_datatype_enum),
}

_PARSE_OPS = ("ParseExampleV2", "ParseExample", "ParseSingleExample")
# TFLite stores TensorFlow's quantized types as plain integers.
_QUANTIZED = {tf.int8: tf.qint8, tf.uint8: tf.quint8, tf.int16: tf.qint16, tf.uint16: tf.quint16, tf.int32: tf.qint32}


class Kernel:
    """A callable that runs one NodeDef on TensorFlow. Raises ValueError if the node is unsupported or malformed."""

    def __init__(self, node_def: Any, input_count: int, output_count: int) -> None:
        op = find_op(node_def.op)
        if any(argument.is_ref for argument in (*op.input_arg, *op.output_arg)):
            raise ValueError(f"{op.name} uses v1 reference tensors, which are unsupported. Use resource variables.")
        self.node_def = node_def
        self.input_types = [tf.as_dtype(dtype) for _, dtype in spread_arguments(op.input_arg, node_def)]
        self._output_count = len(list(spread_arguments(op.output_arg, node_def)))
        if (len(self.input_types), self._output_count) != (input_count, output_count):
            raise ValueError(
                f"it has {input_count} inputs and {output_count} outputs, where TensorFlow's {op.name} with its "
                f"attributes has {len(self.input_types)} and {self._output_count}."
            )
        # A function holds its kernel's state, such as a random generator's, so stateful nodes never share one.
        make = _Function if op.is_stateful else _shared_function
        self._function = make(node_def.SerializeToString(deterministic=True))

    def __call__(self, inputs: list[Any]) -> list[Any]:
        return eager.execute(self._function.name, self._output_count, inputs, _CALL_ATTRIBUTES)


class _Function:
    """A one-node function that stays registered with TensorFlow for as long as this object lives."""

    def __init__(self, serialized_node: bytes) -> None:
        self.name = f"tflite_flex_{uuid.uuid4().hex}"
        eager.add_function(_function_def(self.name, tf.compat.v1.NodeDef.FromString(serialized_node)))
        weakref.finalize(self, eager.remove_function, self.name).atexit = False


_shared_function = functools.lru_cache(maxsize=512)(_Function)


def _function_def(name: str, node_def: Any) -> Any:
    op = find_op(node_def.op)
    function = tf.compat.v1.GraphDef().library.function.add(node_def=[node_def])
    node, signature = function.node_def[0], function.signature
    node.name, signature.name, signature.is_stateful = op.name, name, op.is_stateful
    for position, (_, dtype) in enumerate(spread_arguments(op.input_arg, node)):
        node.input.append(signature.input_arg.add(name=f"input_{position}", type=dtype).name)
    for position, (output, dtype) in enumerate(spread_arguments(op.output_arg, node)):
        result = signature.output_arg.add(name=f"output_{position}", type=dtype)
        function.ret[result.name] = f"{node.name}:{output}"
    signature.control_output.append("effect")  # Otherwise a node without outputs would be pruned.
    function.control_ret["effect"] = node.name
    return function


def find_op(name: str) -> Any:
    """Returns TensorFlow's OpDef of this name, or raises ValueError if the op is unknown or is v1 control flow."""
    if message := v1_control_flow([name]):
        raise ValueError(message)
    op = find_op_def(name)
    if op is None:
        raise ValueError(f"TensorFlow {tf.__version__} has no op named {name}, so there is no kernel to run it on.")
    return op


def flex_node_def(code: str, options: bytes) -> Any:
    """Returns the NodeDef of a Flex op, whose options are a flexbuffer of the op's name and serialized NodeDef."""
    try:
        vector = flexbuffers.GetRoot(options).AsVector
        name = vector[0].AsString
        stored = tf.compat.v1.NodeDef.FromString(bytes(vector[1].AsStringBytes))
    except _PARSE_ERRORS:
        raise ValueError(f"its options do not hold a TensorFlow {code.removeprefix('Flex')} node.") from None
    # Attributes that start with an underscore tie a node to the graph that it came from.
    attributes = {key: value for key, value in stored.attr.items() if not key.startswith("_")}
    return _with_defaults(tf.compat.v1.NodeDef(op=name, attr=attributes))


def custom_node_def(code: str, options: bytes, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
    """Builds a NodeDef for a custom op, whose options are a flexbuffer map of its attributes.

    The converter drops lists of types, shapes and functions. Types, and the shapes of the ParseExample ops, are
    recovered from the op's tensors. Any other attribute takes its default, or raises ValueError if it has none.
    """
    op = find_op(code)
    node_def = tf.compat.v1.NodeDef(op=code)
    try:
        stored = flexbuffers.GetRoot(options).AsMap if options else None
        keys = {key.AsKey for key in stored.Keys} if stored else set()
        for attribute in op.attr:
            if stored and attribute.name in keys:
                _set_attribute(node_def.attr[attribute.name], attribute.type, stored[attribute.name])
    except _PARSE_ERRORS:
        raise ValueError(f"its options are not the attributes of TensorFlow's {code}.") from None
    _restore_dropped_attributes(op, node_def, inputs, outputs)
    return _with_defaults(node_def)


def _set_attribute(value: Any, attribute_type: str, option: Any) -> None:
    if attribute_type.startswith("list("):
        field, read = _OPTION_READERS[attribute_type[len("list(") : -1]]
        items = option.AsTypedVector if option.IsTypedVector else option.AsVector
        value.list.SetInParent()
        getattr(value.list, field).extend(read(items[index]) for index in range(len(items)))
    else:
        field, read = _OPTION_READERS[attribute_type]
        setattr(value, field, read(option))


def _with_defaults(node_def: Any) -> Any:
    """Fills in a NodeDef's missing attributes with their defaults, or raises ValueError if one has no default."""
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


def _restore_dropped_attributes(op: Any, node_def: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """Infers from a custom op's tensors the lists of types and the shapes that the converter left out."""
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
    """Splits a node's tensors among its op's arguments, by argument name.

    Lists whose length is not in `lengths` share the remaining tensors equally, and their length is added to `lengths`.
    """
    sized_by = [argument.number_attr or argument.type_list_attr for argument in arguments]
    unknown = [name for name in sized_by if name and name not in lengths]
    remaining = len(tensors) - sum(lengths.get(name, 0) if name else 1 for name in sized_by)
    lengths.update({name: max(remaining, 0) // len(unknown) for name in unknown})
    by_name, start = {}, 0
    for argument, name in zip(arguments, sized_by, strict=True):
        end = start + (lengths[name] if name else 1)
        by_name[argument.name], start = tensors[start:end], end
    return by_name


def _restore_types(node_def: Any, argument: Any, tensors: list[Tensor]) -> None:
    types = [tf.as_dtype(tensor.dtype).as_datatype_enum for tensor in tensors]
    if argument.type_list_attr and argument.type_list_attr not in node_def.attr:
        node_def.attr[argument.type_list_attr].list.CopyFrom(tf.compat.v1.AttrValue.ListValue(type=types))
    if argument.type_attr and argument.type_attr not in node_def.attr and types:
        node_def.attr[argument.type_attr].type = types[0]
    if argument.number_attr and argument.number_attr not in node_def.attr:
        node_def.attr[argument.number_attr].i = len(types)


def _restore_quantized_type(value: Any, allowed: Any) -> None:
    """Changes an integer type attribute to its quantized type, if the op allows only the quantized one."""
    quantized = _QUANTIZED.get(tf.as_dtype(value.type))
    if quantized and value.type not in allowed and quantized.as_datatype_enum in allowed:
        value.type = quantized.as_datatype_enum
