"""Asks the converter which ops a device's Flex library holds. TensorFlow offers the list to C++ only."""

import ctypes
import functools
from pathlib import Path
from typing import Any

from tflite_testing._tf.private import tf

# bool tflite::flex::IsAllowlistedFlexOp(const std::string&). The name also fixes the string's layout: libstdc++'s.
_SYMBOL = "_ZN6tflite4flex19IsAllowlistedFlexOpERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"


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
    return [op for op, name in names.items() if not is_allowed(_StdString(name, len(name), (len(name), 0)))]


@functools.cache
def _find_function() -> Any:
    try:
        library = ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), "libtensorflow_cc.so.2")))
        return ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.POINTER(_StdString))((_SYMBOL, library))
    except (OSError, AttributeError):
        return None
