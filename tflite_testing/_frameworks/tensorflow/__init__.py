"""TensorFlow as a source: GraphDefs, SavedModels and Keras files.

`framework.py` is the row of the table, and imports no TensorFlow. Every format is loaded as a graph that runs in a
session (`source.py`), to which `loaded.py` adds conversion, diagnosis and shrinking. Private TensorFlow names are
used in `private/` alone.
"""
