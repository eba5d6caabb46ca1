"""Supports TensorFlow models as sources: GraphDefs, SavedModels and Keras files.

`framework.py` is the row in the table of frameworks. Every format is loaded as a graph that runs in a session
(`source.py`), and `loaded.py` adds conversion, diagnosis and shrinking to that. Inputs and outputs get the names that
TensorFlow's converter gives them, so a model that users converted themselves binds to its source too.

Terms:
  Endpoint: A signature, together with the graph tensors behind its input and output names.
  Flat: With its function calls inlined, so that every intermediate tensor can be fetched.

Invariants:
  Importing `framework.py` does not import TensorFlow.
  Only `private/` uses TensorFlow's private names.
"""

import importlib
from typing import Any

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `--help` does not wait for NumPy.
    if name == "analyze":
        return importlib.import_module("tflite_testing._inspect.json_format").analyze
    if name == "diff":
        return importlib.import_module("tflite_testing._cli.python_diff").diff
    if name == "flex":
        return importlib.import_module("tflite_testing.flex")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
