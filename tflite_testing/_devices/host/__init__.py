"""Runs a model in this Python, on builtin kernels, XNNPACK or an external delegate, and its Flex ops on TensorFlow."""
