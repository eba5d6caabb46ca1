"""The faults of TensorFlow and LiteRT that are known, and the patterns by which to tell them."""
