"""Turns a float TFLite model into a quantized one, whatever framework it came from.

`quantizer.py` runs ai-edge-quantizer, on the rules that `recipes.py` makes of a recipe or of --quantization.
`float_layers.py` finds the ops that --float_layers names, for this quantizer and for a converter's own.

Nothing here imports a framework. A source contributes only its calibration samples and its names for the ops.
"""
