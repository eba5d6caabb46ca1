"""Calls C++ functions that TensorFlow does not expose to Python: the Flex allow list, and the op version updater."""

import ctypes
import functools
import importlib.util
import platform
import sys
from pathlib import Path
from typing import Any

# bool tflite::flex::IsAllowlistedFlexOp(const std::string&), with libstdc++ on Linux and with libc++ on macOS.
_ALLOW_LIST_SYMBOLS = (
    "_ZN6tflite4flex19IsAllowlistedFlexOpERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
    "_ZN6tflite4flex19IsAllowlistedFlexOpERKNSt3__112basic_stringIcNS1_11char_traitsIcEENS1_9allocatorIcEEEE",
)
# On Apple silicon this bit marks a string whose characters are on the heap. libstdc++ ignores it when it reads.
_CAPACITY = 1 << 63

_OP_VERSION_SYMBOL = "_ZN6tflite15UpdateOpVersionEPh"  # void tflite::UpdateOpVersion(uint8_t* model)


def cpp_function(symbol: str) -> Any:
    """Returns a function of TensorFlow's C++ library by its mangled name, or None if it cannot be found.

    Loading only the library takes a tenth as long as importing TensorFlow.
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
    """Returns the Flex ops, named as in FlexErf, that are not on TensorFlow's allow list.

    Returns None if the installed TensorFlow does not export its list.
    """
    if not flex_ops:
        return []
    is_allowed = _allow_list_function()
    if is_allowed is None:
        return None
    names = {op: op.removeprefix("Flex").encode() for op in flex_ops}
    return [op for op, name in names.items() if not is_allowed(_StdString(name, len(name), (_CAPACITY, 0)))]


@functools.cache
def _allow_list_function() -> Any:
    # An Intel Mac has the libc++ symbol too, but its std::string has a different layout.
    symbols = _ALLOW_LIST_SYMBOLS if platform.machine() == "arm64" else _ALLOW_LIST_SYMBOLS[:1]
    if function := next(filter(None, map(cpp_function, symbols)), None):
        function.restype, function.argtypes = ctypes.c_bool, [ctypes.POINTER(_StdString)]
    return function


def with_op_versions_raised(model: bytes) -> bytes | None:
    """Returns the model with each op's version raised to the one that TensorFlow says the op needs.

    Returns None if the installed TensorFlow does not export that function. The function does not validate the model and
    may crash, so call this in a worker.
    """
    if (update := cpp_function(_OP_VERSION_SYMBOL)) is None:
        return None
    update(content := ctypes.create_string_buffer(model))
    return content.raw
