"""Runs a model's Flex ops on the installed TensorFlow, which no pip runtime has done since TensorFlow 2.20."""

from typing import Any

from tflite_testing._frameworks.tensorflow.importing import require_tensorflow

__all__ = ["delegate"]


def delegate() -> Any:
    """Returns a delegate for `Interpreter(experimental_delegates=[...])`. Put it first in that list.

    Each Flex node runs on TensorFlow's CPU kernel, while the interpreter runs the rest of the model. One delegate may
    serve several interpreters, and each gets its own variables, tables and random state. An op's error comes out of
    `invoke` as a RuntimeError that names the node. If the runtime's C interface is not the known one, the
    interpreter's constructor raises RuntimeError. Without TensorFlow, this function raises ImportError.
    """
    require_tensorflow("The Flex delegate")
    from tflite_testing._devices.host.flex.delegate import FlexDelegate

    return FlexDelegate()
