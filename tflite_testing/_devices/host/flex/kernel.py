"""Runs one NodeDef on TensorFlow, as a function of that one node: unlike an eager op, it takes any attribute."""

import functools
import uuid
import weakref
from typing import Any

import tensorflow as tf

from tflite_testing._devices.host.flex.node_defs import find_op
from tflite_testing._frameworks.tensorflow.graph_walk import spread_arguments
from tflite_testing._frameworks.tensorflow.private import eager
from tflite_testing._frameworks.tensorflow.source import config_without_rewrites

# The node runs as the converter wrote it.
_CALL_ATTRIBUTES = ("config_proto", config_without_rewrites().SerializeToString(), "executor_type", "")


class Kernel:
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
        # A function holds its kernel's state, such as a random generator's, so stateful nodes share none.
        make = _Function if op.is_stateful else _shared_function
        self._function = make(node_def.SerializeToString(deterministic=True))

    def __call__(self, inputs: list[Any]) -> list[Any]:
        return eager.execute(self._function.name, self._output_count, inputs, _CALL_ATTRIBUTES)


class _Function:
    """Registered with TensorFlow for as long as this object lives."""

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
    signature.control_output.append("effect")  # Or a node without outputs would be pruned.
    function.control_ret["effect"] = node.name
    return function
