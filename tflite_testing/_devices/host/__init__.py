"""Runs a converted model: on builtin kernels, XNNPACK or an external delegate, with Flex ops beside them."""
