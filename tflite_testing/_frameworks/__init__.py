"""Source models. Each framework is one folder, and one row of the table in `table.py`.

Terms:
  Framework: Recognizes its files and loads them (`protocol.py`). It lives in the main process.
  Source: A loaded model, which runs as the reference and converts to TFLite. It lives in a worker.
  Graph: One signature of a source as nodes that run one by one, for diagnosis (`graph.py`).

Invariants:
  Importing the table, and opening a source through it, imports no framework.
  Code outside a framework's folder reaches its sources only through those three interfaces.
"""
