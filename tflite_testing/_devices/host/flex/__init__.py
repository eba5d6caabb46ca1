"""Runs Flex ops on TensorFlow, as a delegate that is written with ctypes."""
