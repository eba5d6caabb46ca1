"""Supports a TFLite model as a reference, and a float TFLite model as a source.

Both run on LiteRT's builtin kernels, and need no TensorFlow. Layers are named after the file's tensors.
"""
