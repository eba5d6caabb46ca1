"""Runs a model on a device in warm workers, and compares its outputs with those of its reference."""
