"""Finds the smallest quantization of a source that meets a test's limits."""
