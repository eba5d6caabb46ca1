"""Applies post-training quantization to a float TFLite model, whichever framework it came from.

`quantizer.py` runs ai-edge-quantizer. It takes a list of *rules*, each of which says how to quantize the ops that it
matches. `recipes.py` builds those from a recipe or from --quantization. `float_layers.py` finds the ops that
--float_layers names, both for this quantizer and for a converter's built-in one.

Nothing here imports a framework. A source provides only its representative dataset and its names for the ops.
"""
