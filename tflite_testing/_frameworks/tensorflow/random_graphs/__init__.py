"""Draws random graphs of TensorFlow's raw ops for `fuzz`, and converts them in batches."""
