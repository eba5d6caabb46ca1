"""The float form of a source that was trained with quantization. Imports TensorFlow."""

from typing import Any

from tflite_testing._frameworks.tensorflow.graph_walk import FAKE_QUANT_PREFIXES, needed_nodes, node_name
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.source import Endpoint, import_graph, new_session


def without_fake_quant(frozen: Any, endpoint: Endpoint) -> Any:
    """Its weights become the values that they are rounded to, and its activations are no longer rounded."""
    graph_def = tf.compat.v1.GraphDef()
    graph_def.CopyFrom(frozen)
    nodes = [node for node in graph_def.node if node.op.startswith(FAKE_QUANT_PREFIXES)]
    inputs = set(map(node_name, endpoint.inputs.values()))
    constant = [
        f"{node.name}:0" for node in nodes if inputs.isdisjoint(one.name for one in needed_nodes(frozen, [node.name]))
    ]
    with new_session(import_graph(frozen)) as session:
        weights = session.run({name: name for name in constant})
    for node in nodes:
        node.ClearField("attr")
        if (weight := weights.get(f"{node.name}:0")) is None:
            # Unlike an Identity it keeps the ops on either side from being folded together, as the rounding does.
            node.op, node.attr["T"].type = "Maximum", tf.float32.as_datatype_enum
            node.input[:] = [node.input[0]] * 2
        else:
            node.op, node.attr["dtype"].type = "Const", tf.float32.as_datatype_enum
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(weight))
            del node.input[:]
    return graph_def
