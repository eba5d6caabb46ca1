"""From a set that `op_test` declares to cases that have run in TensorFlow."""
