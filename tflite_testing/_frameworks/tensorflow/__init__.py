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
