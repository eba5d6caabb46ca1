"""Binds LiteRT's C interface for delegates with ctypes, to reach a live subgraph's execution plan, nodes and tensors.

Pointers are plain addresses. Structs that we only read end at the last field that we need.

The wheels ship no header, so `require_known_abi` checks these layouts against the loaded runtime, with a probe model
whose every field is known. That check follows no pointer unchecked, and calls no function pointer until the fields on
both sides of it have proved right.
"""

import ctypes
import functools
import math
import os
import struct
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from tflite_testing._core.tensors import dtype_name, numpy_dtype, pack_strings, unpack_strings
from tflite_testing._tflite.flatbuffer import schema
from tflite_testing._tflite.writing import single_opcode_model, table

OK, ERROR = 0, 1
CUSTOM_OP, DELEGATE_OP = 32, 51
READ_ONLY, ARENA, DYNAMIC = 1, 2, 4  # TfLiteAllocationType
_ALLOW_DYNAMIC_TENSORS = 1

# Padding for the structs that we pass in. A newer runtime may read further fields, and must find them zero.
_SPARE = ("spare", c_void_p * 16)

libc = ctypes.CDLL(None)
libc.realloc.restype = c_void_p
libc.realloc.argtypes = [c_void_p, c_size_t]

Callback = CFUNCTYPE(c_int, c_void_p, c_void_p)  # (context, delegate or node) -> status
InitCallback = CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t)  # (context, params, 0) -> user data

# TfLiteType, whose numbers are not those of the schema's TensorType.
_TYPE_NAMES = dict(
    enumerate(
        "untyped float32 int32 uint8 int64 string bool int16 complex64 int8 float16 float64 complex128 uint64 "  # noqa: SIM905
        "resource variant uint32 uint16 int4 bfloat16".split()
    )
)
HANDLE_TYPES = ("resource", "variant")

# The known values of the probe model, which `require_known_abi` must find in the runtime's structs.
_THREADS = 3
_OP_NAME, _OP_OPTIONS = b"LayoutProbe", b"options"
_SCALE, _ZERO_POINT = 0.25, 5
# Each tensor's name, schema type, TfLiteType, shape, bytes, allocation type.
_TENSORS = (
    (b"input", schema.TensorType.INT16, 7, [2, 3], 12, ARENA),
    (b"constant", schema.TensorType.INT8, 9, [4], 4, READ_ONLY),
    (b"output", schema.TensorType.INT64, 4, [5, 1, 1], 40, ARENA),
)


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
    """Returns a TfLiteDelegate whose Prepare callback is `prepare(context, delegate)`.

    LiteRT calls it for each subgraph in order, and again whenever it has to reapply a subgraph's delegates.
    """
    return TfLiteDelegate(prepare=Callback(prepare), flags=_ALLOW_DYNAMIC_TENSORS)


def int_array(values: Sequence[int]) -> ctypes.Array[c_int]:
    """Returns the values as a TfLiteIntArray, which is the count followed by the values."""
    return (c_int * (len(values) + 1))(len(values), *values)


def read_int_array(address: int) -> list[int]:
    """Returns the values of the TfLiteIntArray at an address."""
    return list((c_int * c_int.from_address(address).value).from_address(address + ctypes.sizeof(c_int)))


def copy_to_heap(content: bytes, previous: int | None = None) -> int:
    """Copies bytes into memory that LiteRT may `free`, and returns the address. It reallocates `previous`, if given."""
    address = libc.realloc(previous, max(len(content), 1))
    if not address:
        raise MemoryError
    ctypes.memmove(address, content, len(content))
    return address


class Subgraph:
    """A live subgraph. Create it inside a delegate's Prepare. It stays valid for as long as its interpreter lives."""

    def __init__(self, context: int) -> None:
        self.address = context
        self._context = TfLiteContext.from_address(context)
        # After Prepare, LiteRT replaces this pointer with a stub. The original function still reads the live plan.
        self._get_plan = GetExecutionPlan(ctypes.cast(self._context.get_execution_plan, c_void_p).value or 0)

    def execution_plan(self) -> list[int]:
        """Returns the indices of the nodes that will run. Delegate kernels are numbered after the model's own ops."""
        plan = c_void_p()
        _check(self._get_plan(self.address, plan), "return its execution plan")
        return read_int_array(plan.value or 0)

    def node(self, index: int) -> tuple[TfLiteNode, TfLiteRegistration]:
        """Returns a node and its registration. Call it only inside Prepare."""
        node, registration = c_void_p(), c_void_p()
        _check(self._context.get_node_and_registration(self.address, index, node, registration), "return a node")
        return TfLiteNode.from_address(node.value or 0), TfLiteRegistration.from_address(registration.value or 0)

    def replace(self, nodes: Sequence[int], kernel: TfLiteRegistration, delegate: int) -> None:
        """Replaces nodes with a delegate's kernel. Call it only inside Prepare.

        LiteRT creates one kernel instance for each group of nodes that can run together.
        """
        status = self._context.replace_node_subsets(self.address, kernel, int_array(nodes), delegate)
        _check(status, "assign nodes to a delegate")

    def report_error(self, message: str) -> None:
        self._context.report_error(self.address, message.replace("%", "%%").encode(errors="replace"))

    @property
    def tensor_count(self) -> int:
        return self._context.tensors_size

    def tensor(self, index: int) -> TfLiteTensor:
        """Returns a view of a tensor's struct. Do not keep it: the tensor table moves when a kernel adds a tensor."""
        if not 0 <= index < self.tensor_count:
            raise ValueError(f"there is no tensor {index}")
        return TfLiteTensor.from_address(self._context.tensors + index * ctypes.sizeof(TfLiteTensor))

    def dtype(self, index: int) -> str:
        number = self.tensor(index).type
        return _TYPE_NAMES.get(number, f"type {number}")

    def read_bytes(self, index: int) -> bytes:
        tensor = self.tensor(index)
        return ctypes.string_at(tensor.data, tensor.bytes) if tensor.data else b""

    def read(self, index: int) -> np.ndarray:
        dtype, shape = self.dtype(index), tuple(read_int_array(self.tensor(index).dims))
        if 0 in shape:
            return np.empty(shape, numpy_dtype(dtype))
        content = self.read_bytes(index)
        if not content:
            raise ValueError(f"tensor {index} has no value")
        if dtype == "string":
            return unpack_strings(content, shape)
        return np.frombuffer(content, numpy_dtype(dtype), math.prod(shape)).reshape(shape)

    def make_dynamic(self, index: int) -> None:
        """Takes a tensor out of the arena, so that it can be resized while the model runs."""
        tensor = self.tensor(index)
        if tensor.allocation_type != DYNAMIC:
            tensor.allocation_type, tensor.data = DYNAMIC, None

    def resize(self, index: int, shape: Sequence[int]) -> None:
        dims = copy_to_heap(bytes(int_array(shape)))  # LiteRT takes ownership.
        status = self._context.resize_tensor(self.address, ctypes.addressof(self.tensor(index)), dims)
        _check(status, f"resize tensor {index} to {list(shape)}")

    def write(self, index: int, value: np.ndarray) -> None:
        """Copies a value into a tensor, which must already have the value's shape."""
        dtype, tensor = self.dtype(index), self.tensor(index)
        if dtype != dtype_name(value):
            raise ValueError(f"tensor {index} is {dtype}, and its value is {dtype_name(value)}")
        if dtype == "string":
            self.write_bytes(index, pack_strings(value))
        elif value.size:
            if not tensor.data or tensor.bytes < value.nbytes:
                raise ValueError(f"tensor {index} has no room for {value.nbytes} bytes")
            contiguous = np.ascontiguousarray(value)
            ctypes.memmove(tensor.data, contiguous.ctypes.data, contiguous.nbytes)

    def write_bytes(self, index: int, content: bytes) -> None:
        """Replaces the buffer of a string or handle tensor, whose memory LiteRT leaves to the writer to allocate."""
        self.make_dynamic(index)
        tensor = self.tensor(index)
        tensor.data, tensor.bytes = copy_to_heap(content, tensor.data), len(content)


def _check(status: int, action: str) -> None:
    if status != OK:
        raise RuntimeError(f"LiteRT could not {action}")


class AbiMismatch(RuntimeError):
    """The runtime's C structs do not have the layouts that this module declares."""


@functools.cache
def require_known_abi(interpreter_class: type) -> None:
    """Raises AbiMismatch, naming the struct, if a runtime's C layouts differ from the ones in this module."""
    probe = _Probe()
    try:
        interpreter_class(model_content=_probe_model(), experimental_delegates=[probe], num_threads=_THREADS)
    except (RuntimeError, ValueError):
        probe.difference = probe.difference or "how a delegate replaces a node"
    if probe.difference:
        raise AbiMismatch(
            f"The C interface of {interpreter_class.__module__} differs from the one that tflite_testing knows, in "
            f"{probe.difference}, so it will not be used. Use a runtime that matches, such as ai-edge-litert 2.4.1."
        )


def _probe_model() -> bytes:
    tensors = [
        table(
            "Tensor",
            name=name,
            type=schema_type,
            shape=shape,
            buffer=int(allocation == READ_ONLY),
            quantization=table("QuantizationParameters", scale=[_SCALE], zeroPoint=[_ZERO_POINT]),
        )
        for name, schema_type, _, shape, _, allocation in _TENSORS
    ]
    op = table("Operator", inputs=[1, 0], outputs=[2], customOptions=list(_OP_OPTIONS))
    graph = {"tensors": tensors, "operators": [op], "inputs": [0], "outputs": [2]}
    return single_opcode_model(CUSTOM_OP, 1, _OP_NAME.decode(), buffers=[[1, 2, 3, 4]], **graph)


class _Probe:
    """A delegate that compares the runtime's structs with the probe model. `difference` names the first mismatch."""

    def __init__(self) -> None:
        self.difference: str | None = "TfLiteDelegate"  # Stays if the runtime never calls our Prepare.
        self._struct = new_delegate(self._prepare)
        self._kernel = TfLiteRegistration(init=InitCallback(self._init), builtin_code=DELEGATE_OP)
        self._params_match = False

    def _get_native_delegate_pointer(self) -> int:
        return ctypes.addressof(self._struct)

    def _prepare(self, context: int, delegate: int) -> int:
        self.difference = "TfLiteContext"
        self.difference = self._first_difference(context, delegate)
        return OK

    def _init(self, context: int, address: int, size: int) -> None:
        params = _copy_struct(TfLiteDelegateParams, address)
        self._params_match = params.delegate == ctypes.addressof(self._struct) and _has_int_array(
            params.nodes_to_replace, [0]
        )

    def _first_difference(self, address: int, delegate: int) -> str | None:
        context = _copy_struct(TfLiteContext, address)
        if (context.tensors_size, context.recommended_num_threads) != (len(_TENSORS), _THREADS):
            return "TfLiteContext"
        if not _tensors_match(context.tensors or 0):
            return "TfLiteTensor"
        plan, node, registration = c_void_p(), c_void_p(), c_void_p()
        if context.get_execution_plan(address, plan) != OK or not _has_int_array(plan.value, [0]):
            return "TfLiteContext"
        context.get_node_and_registration(address, 0, node, registration)
        if not _node_matches(_copy_struct(TfLiteNode, node.value)):
            return "TfLiteNode"
        if not _registration_matches(_copy_struct(TfLiteRegistration, registration.value)):
            return "TfLiteRegistration"
        context.replace_node_subsets(address, self._kernel, int_array([0]), delegate)
        return None if self._params_match else "TfLiteDelegateParams"


def _tensors_match(address: int) -> bool:
    for index, (name, _, tensor_type, shape, size, allocation) in enumerate(_TENSORS):
        tensor = _copy_struct(TfLiteTensor, address + index * ctypes.sizeof(TfLiteTensor))
        numbers = (tensor.type, tensor.bytes, tensor.allocation_type, tensor.scale, tensor.zero_point)
        if numbers != (tensor_type, size, allocation, _SCALE, _ZERO_POINT):
            return False
        if not (_has_bytes(tensor.name, name) and _has_int_array(tensor.dims, shape)):
            return False
        if allocation == READ_ONLY and not _has_bytes(tensor.data, bytes([1, 2, 3, 4])):
            return False
    return True


def _node_matches(node: TfLiteNode) -> bool:
    return (
        _has_int_array(node.inputs, [1, 0])
        and _has_int_array(node.outputs, [2])
        and node.custom_initial_data_size == len(_OP_OPTIONS)
        and _has_bytes(node.custom_initial_data, _OP_OPTIONS)
    )


def _registration_matches(registration: TfLiteRegistration) -> bool:
    numbers = (registration.builtin_code, registration.version)
    return numbers == (CUSTOM_OP, 1) and _has_bytes(registration.custom_name, _OP_NAME)


def _has_int_array(address: int | None, values: list[int]) -> bool:
    return _has_bytes(address, struct.pack(f"{len(values) + 1}i", len(values), *values))


def _has_bytes(address: int | None, content: bytes) -> bool:
    return _read_memory(address, len(content)) == content


def _copy_struct(layout: Any, address: int | None) -> Any:
    """Returns a copy of the struct at an address, with zeros where the memory cannot be read."""
    size = layout.spare.offset if hasattr(layout, "spare") else ctypes.sizeof(layout)
    return layout.from_buffer_copy(_read_memory(address, size).ljust(ctypes.sizeof(layout), b"\0"))


def _read_memory(address: int | None, size: int) -> bytes:
    """Returns up to `size` bytes at an address, or no bytes if the address is invalid.

    It copies through a pipe, because the kernel answers an invalid address with an error instead of SIGSEGV.
    """
    reader, writer = os.pipe()
    try:
        written = libc.write(writer, c_void_p(address), ctypes.c_size_t(size))
        return os.read(reader, written) if written > 0 else b""
    finally:
        os.close(reader)
        os.close(writer)
