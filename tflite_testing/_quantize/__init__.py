"""Turns a float TFLite model into a quantized one, whatever framework it came from."""
