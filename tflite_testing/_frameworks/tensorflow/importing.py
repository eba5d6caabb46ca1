"""The one way in which this library imports TensorFlow."""

import functools
import gc
import importlib
import os
import sys
import typing
from typing import Any

# oneDNN's rewrites make TensorFlow itself wrong on some graphs, and a reference must not depend on a GPU.
_REQUIRED = {"TF_ENABLE_ONEDNN_OPTS": "0", "CUDA_VISIBLE_DEVICES": "-1", "KERAS_BACKEND": "tensorflow"}
# TensorFlow imports this, and with it all of Keras, unless it finds that it cannot.
_KERAS_ENTRY = "keras.src.optimizers"


def prepare_environment() -> None:
    """Sets what TensorFlow reads as it loads, for this process and its children."""
    os.environ.update(_REQUIRED)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def import_tensorflow() -> Any:
    if "tensorflow" not in sys.modules:
        prepare_environment()
        _load_quickly()
    import tensorflow

    return tensorflow


def _load_quickly() -> None:
    """Saves a quarter of the import: no garbage is collected meanwhile, and Keras waits until something uses it."""
    sys.modules.setdefault(_KERAS_ENTRY, None)  # type: ignore[arg-type]
    gc.disable()
    # Its op wrappers name the same few types in 18,000 strings, and `typing` compiles each.
    vars(typing)["compile"] = functools.cache(compile)
    try:
        importlib.import_module("tensorflow")
    finally:
        vars(typing).pop("compile", None)
        gc.freeze()
        gc.enable()
        if sys.modules[_KERAS_ENTRY] is None:
            del sys.modules[_KERAS_ENTRY]
