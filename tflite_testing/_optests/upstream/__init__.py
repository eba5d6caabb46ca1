"""The same for a set in the style of TensorFlow's `lite/testing`."""
