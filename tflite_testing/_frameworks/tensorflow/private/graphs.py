"""Exposes TensorFlow's private functions for finding OpDefs, reading SavedModels and rewriting graphs."""

import functools
from collections.abc import Iterable
from typing import Any

from tflite_testing._frameworks.tensorflow.private.private import private, tf

_private = functools.partial(private, "loading a source model")

find_op_def = _private("python.framework.op_def_registry.get")  # Returns None if there is no such op.
parse_saved_model = _private("python.saved_model.loader_impl.parse_saved_model")
get_asset_tensors = _private("python.saved_model.loader_impl.get_asset_tensors")
SavedModel = _private("core.protobuf.saved_model_pb2.SavedModel")


def with_calls_inlined(graph_def: Any, kept_nodes: Iterable[str]) -> Any:
    """Returns a GraphDef with its function calls inlined, in which the `kept_nodes` are preserved.

    Nothing else is rewritten, and the bodies of If and While ops remain functions.
    """
    feature = "looking inside a source's functions"
    keep_control_flow = private(feature, "python.framework.convert_to_constants.disable_lower_using_switch_merge")
    meta_graph = tf.compat.v1.MetaGraphDef(graph_def=keep_control_flow(graph_def))
    meta_graph.collection_def["train_op"].node_list.value.extend(kept_nodes)
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.optimizers.append("function")
    config.graph_options.rewrite_options.min_graph_nodes = -1
    return private(feature, "python.grappler.tf_optimizer.OptimizeGraph")(config, meta_graph)


def with_variables_frozen(session: Any, graph_def: Any, kept_nodes: list[str]) -> Any:
    """Returns a GraphDef in which each variable is replaced by a constant with its value in the session."""
    name = "python.framework.convert_to_constants.convert_variables_to_constants_from_session_graph"
    return private("quantizing a SavedModel by stated ranges", name)(session, graph_def, kept_nodes)
