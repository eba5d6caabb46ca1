"""Loads, runs and converts source models. Each framework has one folder here, and one row in `table.py`.

Terms (all three are defined in `protocol.py`):
  Framework: Recognizes its own model files and loads them. The main process holds it, and sends it to workers.
  Source: A loaded model, which runs as the reference and converts to TFLite. It lives in a worker.
  Graph: One signature of a source, as nodes that diagnosis can run one at a time.

Invariants:
  Importing the table, and opening a source through it, does not import TensorFlow or any other framework.
  Code outside a framework's folder uses its sources only through those three interfaces.
"""
