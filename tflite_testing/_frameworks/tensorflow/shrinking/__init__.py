"""Represents a part of a TensorFlow source as a shrink candidate, and turns such a candidate back into a graph."""
