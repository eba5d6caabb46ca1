"""Runs single TensorFlow ops and functions eagerly, outside any graph."""

import functools
from typing import Any

import numpy as np

from tflite_testing._frameworks.tensorflow.private.private import private

_private = functools.partial(private, "running Flex ops, and finding the first wrong op")

eager_mode = _private("python.eager.context.eager_mode")
_context = _private("python.eager.context.context")
_execute = _private("python.eager.execute.quick_execute")
_to_tensor = _private("python.framework.constant_op.convert_to_eager_tensor")


def execute(name: str, output_count: int, inputs: list[Any], attributes: tuple[Any, ...]) -> list[Any]:
    """Runs one op, or a function registered with `add_function`, and returns its outputs.

    `attributes` alternates names and values.
    """
    return _execute(name, output_count, inputs, attributes, _context()) or []


def add_function(function_def: Any) -> None:
    """Registers a FunctionDef for eager execution, replacing any of the same name, such as an earlier model's."""
    context = _context()
    context.ensure_initialized()
    remove_function(function_def.signature.name)
    context.add_function_def(function_def)


def remove_function(name: str) -> None:
    """Unregisters the function `name`, if it is registered."""
    if _context().has_function(name):
        _context().remove_function(name)


def eager_tensor(array: np.ndarray) -> Any:
    """Converts an array to an eager tensor, several times faster than `tf.constant` does."""
    return _to_tensor(array, _context())
