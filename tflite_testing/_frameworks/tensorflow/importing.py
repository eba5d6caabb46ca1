"""Imports TensorFlow, which may not be installed. The library imports it in no other way."""

import gc
import importlib
import importlib.util
import os
import platform
import sys
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._workers.child import SETUPS, WorkerSetup

# oneDNN's rewrites give wrong results on some graphs, and a reference must not depend on whether there is a GPU.
_ENVIRONMENT = {"TF_ENABLE_ONEDNN_OPTS": "0", "CUDA_VISIBLE_DEVICES": "-1", "KERAS_BACKEND": "tensorflow"}
# TensorFlow imports this module, and so all of Keras, but carries on if the import fails.
_KERAS_ENTRY = "keras.src.optimizers"
_RELEASE = "2.22.0"


class TensorFlowMissing(RequestError, ImportError):
    """The request needs TensorFlow, which cannot be imported. This is a usage error, never a failure of the model."""


def install_advice() -> str:
    """Returns a sentence that tells the user how to install TensorFlow on this platform."""
    package = "tensorflow-cpu" if (sys.platform, platform.machine()) == ("linux", "x86_64") else "tensorflow"
    return f"Run `pip install {package}=={_RELEASE}`, or under Bazel add that to the environment's requirements."


def has_tensorflow() -> bool:
    """Says whether TensorFlow is installed, without importing it."""
    return importlib.util.find_spec("tensorflow") is not None


def require_tensorflow(feature: str = "This request") -> None:
    """Raises TensorFlowMissing unless TensorFlow is installed, without importing it. `feature` is what needs it."""
    if not has_tensorflow():
        raise TensorFlowMissing(f"{feature} needs TensorFlow, which is not installed. {install_advice()}")


def prepare_environment() -> None:
    """Sets the environment variables that TensorFlow reads on import, for this process and its children."""
    os.environ.update(_ENVIRONMENT)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def import_tensorflow() -> Any:
    """Imports and returns the `tensorflow` module, or raises TensorFlowMissing."""
    require_tensorflow()
    if "tensorflow" not in sys.modules:
        prepare_environment()
        _load_quickly()
    return importlib.import_module("tensorflow")


def _load_quickly() -> None:
    """Imports TensorFlow faster, by pausing garbage collection and deferring Keras until it is used."""
    sys.modules.setdefault(_KERAS_ENTRY, None)  # type: ignore[arg-type]
    gc.disable()
    try:
        importlib.import_module("tensorflow")
    except ImportError as error:
        raise TensorFlowMissing(f"TensorFlow cannot be imported: {error}\n{install_advice()}") from None
    finally:
        gc.freeze()
        gc.enable()
        if sys.modules[_KERAS_ENTRY] is None:
            del sys.modules[_KERAS_ENTRY]


# Every worker sets the variables, since the user's own code may be the first to import TensorFlow there.
SETUPS.append(WorkerSetup(prepare_environment, preload=f"{__package__}.preload"))
