"""Holds a quantized model to its float form, to within rounding: its constants, its wiring and each of its ops."""
