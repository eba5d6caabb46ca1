"""Finds the TFLite runtime that this Python environment holds."""

import functools
import importlib
import importlib.util
from dataclasses import dataclass
from typing import Any

from tflite_testing._base.errors import RequestError

_STANDALONE_PACKAGES = ("ai_edge_litert", "tflite_runtime")


@dataclass(frozen=True)
class Backend:
    """`module` has Interpreter, OpResolverType and load_delegate. `name` is such as "ai-edge-litert 2.4.1"."""

    name: str
    module: Any


@functools.cache
def find_backend() -> Backend:
    for package in _STANDALONE_PACKAGES:
        if importlib.util.find_spec(package):
            name = f"{package.replace('_', '-')} {importlib.import_module(package).__version__}"
            return Backend(name, importlib.import_module(f"{package}.interpreter"))
    if not importlib.util.find_spec("tensorflow"):
        raise RequestError(
            "The runtime's Python environment holds no TFLite runtime. "
            "Add ai-edge-litert, tflite-runtime or tensorflow to it."
        )
    from tflite_testing._tf.private import private, tf

    return Backend(f"tensorflow {tf.__version__}", private("running a model", "lite.python.interpreter"))
