"""A TFLite model as a reference, and a float one as a source. Both run on builtin kernels, without TensorFlow."""
