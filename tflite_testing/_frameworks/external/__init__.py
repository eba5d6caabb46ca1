"""What PyTorch and ONNX share: both run in a Python of their own, and their converters change a model's interface.

    source worker: ExternalSource ── calls ──► framework's Python: Program

Terms:
  Program: A loaded model in the framework's Python. A framework's folder implements it.
  Step: One op of a program, which diagnosis can run alone on arrays.

Invariants:
  The framework's Python only loads, runs and converts the source. Quantization and every run of a TFLite model use our
  own LiteRT, so that Python may have any other release of it.
  A program imports only `_core`, `_options`, `program.py`, `piece.py` and `saved_node.py`, which need only NumPy.
"""
