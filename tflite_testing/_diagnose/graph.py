"""The former home of `Edge`."""

from tflite_testing._frameworks.graph import Edge

__all__ = ["Edge"]
