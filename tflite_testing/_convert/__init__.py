"""One conversion of a source of any framework, in a worker: to float, and then through a quantizer.

A converter's own quantizer serves --quantization if it has one. `_quantize` serves all recipes, and all other sources.
A crash is a finding, and the same request gives the same bytes, notes and log on every machine.
"""
