"""Turns a set that `op_test` declares into cases, and runs them in TensorFlow to get the expected outputs."""
