"""Has the converter's own code work out which version each op needs. TensorFlow offers that to C++ only."""

import ctypes
import importlib.util
from pathlib import Path

_SYMBOL = "_ZN6tflite15UpdateOpVersionEPh"  # void tflite::UpdateOpVersion(uint8_t* model)


def with_op_versions_raised(model: bytes) -> bytes | None:
    """None if this TensorFlow does not show that code. It trusts the model, so call it in a worker.

    Loading the library alone takes a tenth of the time of importing TensorFlow.
    """
    package = importlib.util.find_spec("tensorflow")
    if package is None or package.origin is None:
        return None
    try:
        update = ctypes.CDLL(str(Path(package.origin).with_name("libtensorflow_cc.so.2")))[_SYMBOL]
    except (OSError, AttributeError):
        return None
    update(content := ctypes.create_string_buffer(model))
    return content.raw
