"""Imports TensorFlow in the fork server, so that every worker forked from it starts with TensorFlow loaded."""

import contextlib
import os

from tflite_testing._frameworks.tensorflow.importing import import_tensorflow

# Some of TensorFlow's start-up lines ignore its log level.
_stderr = os.dup(2)
with open(os.devnull, "wb") as _nowhere, contextlib.suppress(ImportError):
    os.dup2(_nowhere.fileno(), 2)
    import_tensorflow()
    import numpy.ma  # noqa: F401  Otherwise each worker would import it for its first median.
os.dup2(_stderr, 2)
os.close(_stderr)
