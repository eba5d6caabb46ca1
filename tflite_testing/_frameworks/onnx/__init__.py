"""ONNX as a source: an .onnx file, which ONNX Runtime runs and onnx2tf converts.

`framework.py` and `model_file.py` run in our own Python, and never import ONNX. The other modules run in the
framework's Python, as `_frameworks/external` describes.

Invariants:
  Only `loading.py` reads the user's files. ONNX Runtime and onnx2tf get a copy that refers to no other file.
  In that copy every node has a name and comes after its operands, no local function is left, and no input is a weight.
"""
