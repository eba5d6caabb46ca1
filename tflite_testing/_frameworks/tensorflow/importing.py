"""The one way in which this library imports TensorFlow, which may not be installed."""

import gc
import importlib
import importlib.util
import os
import platform
import sys
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._workers.child import SETUPS, WorkerSetup

# oneDNN's rewrites make TensorFlow itself wrong on some graphs, and a reference must not depend on a GPU.
_REQUIRED = {"TF_ENABLE_ONEDNN_OPTS": "0", "CUDA_VISIBLE_DEVICES": "-1", "KERAS_BACKEND": "tensorflow"}
# TensorFlow imports this, and with it all of Keras, unless it finds that it cannot.
_KERAS_ENTRY = "keras.src.optimizers"
_RELEASE = "2.22.0"


class TensorFlowMissing(RequestError, ImportError):
    """The request needs TensorFlow, which this Python cannot import. That is never a finding about the model."""


def install_advice() -> str:
    package = "tensorflow-cpu" if (sys.platform, platform.machine()) == ("linux", "x86_64") else "tensorflow"
    return f"Run `pip install {package}=={_RELEASE}`, or under Bazel add that to the environment's requirements."


def has_tensorflow() -> bool:
    return importlib.util.find_spec("tensorflow") is not None


def require_tensorflow(feature: str = "This request") -> None:
    """Raises TensorFlowMissing unless TensorFlow is installed. It imports nothing."""
    if not has_tensorflow():
        raise TensorFlowMissing(f"{feature} needs TensorFlow, which is not installed. {install_advice()}")


def prepare_environment() -> None:
    """Sets what TensorFlow reads as it loads, for this process and its children."""
    os.environ.update(_REQUIRED)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def import_tensorflow() -> Any:
    """Returns the module, or raises TensorFlowMissing."""
    require_tensorflow()
    if "tensorflow" not in sys.modules:
        prepare_environment()
        _load_quickly()
    return importlib.import_module("tensorflow")


def _load_quickly() -> None:
    """Imports TensorFlow with garbage collection off, and leaves Keras until something uses it."""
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


# Every worker gets the environment, since the user's own code may be the first to import TensorFlow there.
SETUPS.append(WorkerSetup(prepare_environment, preload=f"{__package__}.preload"))
