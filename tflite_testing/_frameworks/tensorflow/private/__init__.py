"""Every use of a private TensorFlow name. Each is checked once, when it is first loaded."""
