"""Converts a source model of any framework to TFLite in a worker, and quantizes it if asked.

--quantization uses the converter's built-in quantizer if the framework has one. Recipes, and all other frameworks,
convert to float first and then use `_quantize`. Under Bazel, a *status file* passes the outcome to the tests.

A converter crash is a finding. The same request gives the same bytes, notes and log on every machine.
"""
