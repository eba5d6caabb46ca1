"""Finds the C++ functions that TensorFlow does not offer to Python."""

import ctypes
import importlib.util
import sys
from pathlib import Path
from typing import Any


def cpp_function(symbol: str) -> Any:
    """Returns a function of TensorFlow's C++ library by its mangled name, or None if either is missing.

    Loading the library alone takes a tenth of the time of importing TensorFlow.
    """
    package = importlib.util.find_spec("tensorflow")
    if package is None or package.origin is None:
        return None
    name = "libtensorflow_cc.2.dylib" if sys.platform == "darwin" else "libtensorflow_cc.so.2"
    try:
        return ctypes.CDLL(str(Path(package.origin).with_name(name)))[symbol]
    except (OSError, AttributeError):
        return None
