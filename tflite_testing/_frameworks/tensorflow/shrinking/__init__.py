"""Cuts a piece out of a TensorFlow source, for shrinking."""
