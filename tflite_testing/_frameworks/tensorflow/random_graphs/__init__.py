"""Generates random graphs of TensorFlow's raw ops for `fuzz`, and converts them in batches.

Terms:
  Family: A group of similar ops, such as reductions. The generator favours families that the converter may fuse.
  Idiom: Several ops that the converter may replace with fewer, such as a softmax that is written out.
  g, x: In each function that adds an op, the RandomBuilder and the tensor to apply the op to.

Invariants:
  A seed and a number always give the same graph. Changing a table or the order of random choices changes the graphs.
"""
