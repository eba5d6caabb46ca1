"""Runs a model's Flex ops on the installed TensorFlow. No pip runtime has run them since TensorFlow 2.20."""

from typing import Any

from tflite_testing._frameworks.tensorflow.importing import require_tensorflow

__all__ = ["delegate"]


def delegate() -> Any:
    """Returns a delegate that runs Flex ops, to put first in `Interpreter(experimental_delegates=[...])`.

    Each Flex node runs on TensorFlow's CPU kernel, while the interpreter runs the rest of the model. One delegate may
    serve several interpreters, and each gets its own variables, tables and random state.

    If an op fails, `invoke` raises a RuntimeError that names the node. If the runtime has an unknown C interface, the
    interpreter's constructor raises RuntimeError. Without TensorFlow, this function raises ImportError.
    """
    require_tensorflow("The Flex delegate")
    from tflite_testing._devices.host.flex.delegate import FlexDelegate

    return FlexDelegate()
