"""Declares the options of a model test, and parses their values.

`table.py` declares each option once, as a dataclass field that is also a flag and an argument of `tflite_testing.diff`.
A *notation* says how the value of an option is written and parsed. `conversion.py` has the converter's options, and the
*modes*: the four ways to convert that a Bazel test covers.

An invalid value raises RequestError. Importing this package does not import NumPy, so that `--help` is fast.
"""
