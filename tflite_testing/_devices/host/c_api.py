"""The part of LiteRT's C interface for delegates that we use. The wheels ship no header, so `abi_guard` checks it.

Pointers are plain addresses. Structs that we only read end at the last field that we need.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p

OK, ERROR = 0, 1
CUSTOM_OP, DELEGATE_OP = 32, 51
READ_ONLY, ARENA, DYNAMIC = 1, 2, 4  # TfLiteAllocationType
_ALLOW_DYNAMIC_TENSORS = 1

# A later runtime may read further fields from the structs that we hand it, and must find them empty.
_SPARE = ("spare", c_void_p * 16)

libc = ctypes.CDLL(None)
libc.realloc.restype = c_void_p
libc.realloc.argtypes = [c_void_p, c_size_t]

Callback = CFUNCTYPE(c_int, c_void_p, c_void_p)  # (context, delegate or node) -> status
InitCallback = CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t)  # (context, params, 0) -> user data


class TfLiteTensor(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("data", c_void_p),
        ("dims", c_void_p),
        ("scale", c_float),
        ("zero_point", c_int),
        ("allocation_type", c_int),
        ("bytes", c_size_t),
        ("allocation", c_void_p),
        ("name", c_void_p),
        ("delegate", c_void_p),
        ("buffer_handle", c_int),
        ("data_is_stale", c_bool),
        ("is_variable", c_bool),
        ("quantization_type", c_int),
        ("quantization_params", c_void_p),
        ("sparsity", c_void_p),
        ("dims_signature", c_void_p),
    )


class TfLiteNode(ctypes.Structure):
    _fields_ = (
        ("inputs", c_void_p),
        ("outputs", c_void_p),
        ("intermediates", c_void_p),
        ("temporaries", c_void_p),
        ("user_data", c_void_p),
        ("builtin_data", c_void_p),
        ("custom_initial_data", c_void_p),
        ("custom_initial_data_size", c_int),
    )


class TfLiteRegistration(ctypes.Structure):
    _fields_ = (
        ("init", InitCallback),
        ("free", c_void_p),
        ("prepare", Callback),
        ("invoke", Callback),
        ("profiling_string", c_void_p),
        ("builtin_code", c_int),
        ("custom_name", c_void_p),
        ("version", c_int),
        _SPARE,
    )


class TfLiteDelegateParams(ctypes.Structure):
    _fields_ = (("delegate", c_void_p), ("nodes_to_replace", c_void_p))


class TfLiteDelegate(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("prepare", Callback),
        ("buffer_handle_callbacks", c_void_p * 3),
        ("flags", c_int64),
        _SPARE,
    )


GetExecutionPlan = CFUNCTYPE(c_int, c_void_p, POINTER(c_void_p))


class TfLiteContext(ctypes.Structure):
    _fields_ = (
        ("tensors_size", c_size_t),
        ("get_execution_plan", GetExecutionPlan),
        ("tensors", c_void_p),
        ("impl", c_void_p),
        ("resize_tensor", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)),
        ("report_error", CFUNCTYPE(None, c_void_p, c_char_p)),
        ("add_tensors", c_void_p),
        ("get_node_and_registration", CFUNCTYPE(c_int, c_void_p, c_int, POINTER(c_void_p), POINTER(c_void_p))),
        ("replace_node_subsets", CFUNCTYPE(c_int, c_void_p, TfLiteRegistration, c_void_p, c_void_p)),
        ("recommended_num_threads", c_int),
    )


def new_delegate(prepare: Callable[[int, int], int]) -> TfLiteDelegate:
    """LiteRT calls `prepare` for each subgraph in order, and again for one whose delegates it has to redo."""
    return TfLiteDelegate(prepare=Callback(prepare), flags=_ALLOW_DYNAMIC_TENSORS)


def int_array(values: Sequence[int]) -> ctypes.Array[c_int]:
    """A TfLiteIntArray: the count, then the values."""
    return (c_int * (len(values) + 1))(len(values), *values)


def read_int_array(address: int) -> list[int]:
    return list((c_int * c_int.from_address(address).value).from_address(address + ctypes.sizeof(c_int)))


def copy_to_heap(content: bytes, previous: int | None = None) -> int:
    """Memory that LiteRT may `free`. It replaces `previous`."""
    address = libc.realloc(previous, max(len(content), 1))
    if not address:
        raise MemoryError
    ctypes.memmove(address, content, len(content))
    return address
