"""The one way in which TensorFlow runs a reference: as the graph was written."""

from typing import Any

from tflite_testing._tf.private import tf


def config_without_rewrites() -> Any:
    """Grappler's rewrites have faults of their own, which would be blamed on the conversion."""
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    # An op without a CPU kernel matters only if a signature needs it.
    config.graph_options.place_pruned_graph = True
    return config


def new_session(graph: Any, one_thread: bool = False) -> Any:
    """On one thread, sums are the same on every machine."""
    config = config_without_rewrites()
    config.device_count["GPU"] = 0
    if one_thread:
        config.intra_op_parallelism_threads, config.inter_op_parallelism_threads = 1, -1
    return tf.compat.v1.Session(graph=graph, config=config)
