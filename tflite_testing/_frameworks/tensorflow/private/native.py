"""Calls the C++ functions that TensorFlow does not offer to Python: the Flex allow list, and the versions of ops."""

import ctypes
import functools
import importlib.util
import platform
import sys
from pathlib import Path
from typing import Any

# bool tflite::flex::IsAllowlistedFlexOp(const std::string&), with libstdc++ on Linux and with libc++ on macOS.
_SYMBOLS = (
    "_ZN6tflite4flex19IsAllowlistedFlexOpERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
    "_ZN6tflite4flex19IsAllowlistedFlexOpERKNSt3__112basic_stringIcNS1_11char_traitsIcEENS1_9allocatorIcEEEE",
)
# On Apple silicon this bit marks a string whose characters lie elsewhere. libstdc++ ignores it when it reads.
_CAPACITY = 1 << 63

_SYMBOL = "_ZN6tflite15UpdateOpVersionEPh"  # void tflite::UpdateOpVersion(uint8_t* model)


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


class _StdString(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("capacity", ctypes.c_size_t * 2))


def outside_allow_list(flex_ops: list[str]) -> list[str] | None:
    """Those of the custom codes that are not on the list, or None if this TensorFlow does not show its list."""
    if not flex_ops:
        return []
    is_allowed = _find_function()
    if is_allowed is None:
        return None
    names = {op: op.removeprefix("Flex").encode() for op in flex_ops}
    return [op for op, name in names.items() if not is_allowed(_StdString(name, len(name), (_CAPACITY, 0)))]


@functools.cache
def _find_function() -> Any:
    # An Intel Mac has the second name too, but orders a string's fields otherwise.
    symbols = _SYMBOLS if platform.machine() == "arm64" else _SYMBOLS[:1]
    if function := next(filter(None, map(cpp_function, symbols)), None):
        function.restype, function.argtypes = ctypes.c_bool, [ctypes.POINTER(_StdString)]
    return function


def with_op_versions_raised(model: bytes) -> bytes | None:
    """Returns None if this TensorFlow does not export that code. It trusts the model, so call it in a worker."""
    if (update := cpp_function(_SYMBOL)) is None:
        return None
    update(content := ctypes.create_string_buffer(model))
    return content.raw
