"""Runs single ops and functions outside any graph."""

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
    """Runs an op, or a function that has been added. `attributes` are names and values in turn."""
    return _execute(name, output_count, inputs, attributes, _context()) or []


def add_function(function_def: Any) -> None:
    """Takes the place of any other function of its name, such as an earlier model's."""
    context = _context()
    context.ensure_initialized()
    remove_function(function_def.signature.name)
    context.add_function_def(function_def)


def remove_function(name: str) -> None:
    if _context().has_function(name):
        _context().remove_function(name)


def eager_tensor(array: np.ndarray) -> Any:
    """Several times faster than `tf.constant`."""
    return _to_tensor(array, _context())
