"""Keeps one interpreter's variables and tables apart from every other's, and from the user's own."""

import itertools
import uuid
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tflite_testing._frameworks.tensorflow.private import eager

# TensorFlow frees what these make at the end of a step, and an eager call has no steps.
_PER_STEP_OPS = ("TensorArrayV3", "StackV2")


class Resources:
    def __init__(self) -> None:
        self._container = f"tflite-flex-{uuid.uuid4().hex}/".encode()
        self._handles: dict[object, list[Any]] = {}

    def isolate(self, node_def: Any) -> None:
        """TensorFlow finds a resource by container and name, in one table for the whole process."""
        if "container" in node_def.attr:
            node_def.attr["container"].s = self._container + node_def.attr["container"].s

    def own(self, node: object, node_def: Any, outputs: list[Any]) -> None:
        """Call it each time that a node has run."""
        per_step = node_def.op in _PER_STEP_OPS
        if per_step:
            _destroy(self._handles.get(node, ()))
        if per_step or "container" in node_def.attr:
            self._handles[node] = [output for output in outputs if output.dtype == tf.resource]

    def destroy(self) -> None:
        with eager.eager_mode():
            _destroy(itertools.chain.from_iterable(self._handles.values()))


def _destroy(handles: Iterable[Any]) -> None:
    for handle in handles:
        tf.raw_ops.DestroyResourceOp(resource=handle, ignore_lookup_error=True)
