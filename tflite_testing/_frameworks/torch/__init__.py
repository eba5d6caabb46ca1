"""PyTorch as a source: a .pt2 file from `torch.export.save`, which litert-torch converts.

`framework.py`, `archive.py` and `op_sample.py` run in our own Python, and never import PyTorch. The others run in the
framework's Python, as `_frameworks/external` describes.
"""
