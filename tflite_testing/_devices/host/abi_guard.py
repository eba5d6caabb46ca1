"""Checks `c_api`'s struct layouts against a loaded runtime, on a model whose every field is known.

No pointer is followed unchecked, and no function is called until the fields on both sides of it are right.
"""

import ctypes
import functools
import os
import struct
from ctypes import c_void_p
from typing import Any

from tflite_testing._devices.host import c_api
from tflite_testing._tflite.flatbuffer import schema
from tflite_testing._tflite.writing import one_code_model, table

_THREADS = 3
_OP_NAME, _OP_OPTIONS = b"LayoutProbe", b"options"
_SCALE, _ZERO_POINT = 0.25, 5
# Name, the schema's type, TfLiteType, shape, bytes, allocation type.
_TENSORS = (
    (b"input", schema.TensorType.INT16, 7, [2, 3], 12, c_api.ARENA),
    (b"constant", schema.TensorType.INT8, 9, [4], 4, c_api.READ_ONLY),
    (b"output", schema.TensorType.INT64, 4, [5, 1, 1], 40, c_api.ARENA),
)


class AbiMismatch(RuntimeError):
    """The runtime's structs are not the ones that we know."""


@functools.cache
def require_known_abi(interpreter_class: type) -> None:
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
            buffer=int(allocation == c_api.READ_ONLY),
            quantization=table("QuantizationParameters", scale=[_SCALE], zeroPoint=[_ZERO_POINT]),
        )
        for name, schema_type, _, shape, _, allocation in _TENSORS
    ]
    op = table("Operator", inputs=[1, 0], outputs=[2], customOptions=list(_OP_OPTIONS))
    graph = {"tensors": tensors, "operators": [op], "inputs": [0], "outputs": [2]}
    return one_code_model(c_api.CUSTOM_OP, 1, _OP_NAME.decode(), buffers=[[1, 2, 3, 4]], **graph)


class _Probe:
    def __init__(self) -> None:
        self.difference: str | None = "TfLiteDelegate"  # Until the runtime finds our Prepare.
        self._struct = c_api.new_delegate(self._prepare)
        self._kernel = c_api.TfLiteRegistration(init=c_api.InitCallback(self._init), builtin_code=c_api.DELEGATE_OP)
        self._params_match = False

    def _get_native_delegate_pointer(self) -> int:
        return ctypes.addressof(self._struct)

    def _prepare(self, context: int, delegate: int) -> int:
        self.difference = "TfLiteContext"
        self.difference = self._first_difference(context, delegate)
        return c_api.OK

    def _init(self, context: int, address: int, size: int) -> None:
        params = _load(c_api.TfLiteDelegateParams, address)
        self._params_match = params.delegate == ctypes.addressof(self._struct) and _lists(params.nodes_to_replace, [0])

    def _first_difference(self, address: int, delegate: int) -> str | None:
        context = _load(c_api.TfLiteContext, address)
        if (context.tensors_size, context.recommended_num_threads) != (len(_TENSORS), _THREADS):
            return "TfLiteContext"
        if not _tensors_match(context.tensors or 0):
            return "TfLiteTensor"
        plan, node, registration = c_void_p(), c_void_p(), c_void_p()
        if context.get_execution_plan(address, plan) != c_api.OK or not _lists(plan.value, [0]):
            return "TfLiteContext"
        context.get_node_and_registration(address, 0, node, registration)
        if not _node_matches(_load(c_api.TfLiteNode, node.value)):
            return "TfLiteNode"
        if not _registration_matches(_load(c_api.TfLiteRegistration, registration.value)):
            return "TfLiteRegistration"
        context.replace_node_subsets(address, self._kernel, c_api.int_array([0]), delegate)
        return None if self._params_match else "TfLiteDelegateParams"


def _tensors_match(address: int) -> bool:
    for index, (name, _, tensor_type, shape, size, allocation) in enumerate(_TENSORS):
        tensor = _load(c_api.TfLiteTensor, address + index * ctypes.sizeof(c_api.TfLiteTensor))
        numbers = (tensor.type, tensor.bytes, tensor.allocation_type, tensor.scale, tensor.zero_point)
        if numbers != (tensor_type, size, allocation, _SCALE, _ZERO_POINT):
            return False
        if not (_holds(tensor.name, name) and _lists(tensor.dims, shape)):
            return False
        if allocation == c_api.READ_ONLY and not _holds(tensor.data, bytes([1, 2, 3, 4])):
            return False
    return True


def _node_matches(node: c_api.TfLiteNode) -> bool:
    return (
        _lists(node.inputs, [1, 0])
        and _lists(node.outputs, [2])
        and node.custom_initial_data_size == len(_OP_OPTIONS)
        and _holds(node.custom_initial_data, _OP_OPTIONS)
    )


def _registration_matches(registration: c_api.TfLiteRegistration) -> bool:
    numbers = (registration.builtin_code, registration.version)
    return numbers == (c_api.CUSTOM_OP, 1) and _holds(registration.custom_name, _OP_NAME)


def _lists(address: int | None, values: list[int]) -> bool:
    return _holds(address, struct.pack(f"{len(values) + 1}i", len(values), *values))


def _holds(address: int | None, content: bytes) -> bool:
    return _peek(address, len(content)) == content


def _load(layout: Any, address: int | None) -> Any:
    """A copy of the struct at an address, with zeros where the memory cannot be read."""
    size = layout.spare.offset if hasattr(layout, "spare") else ctypes.sizeof(layout)
    return layout.from_buffer_copy(_peek(address, size).ljust(ctypes.sizeof(layout), b"\0"))


def _peek(address: int | None, size: int) -> bytes:
    """Reads through a pipe, because the kernel answers a wild address with an error and not with SIGSEGV."""
    reader, writer = os.pipe()
    try:
        written = c_api.libc.write(writer, c_void_p(address), ctypes.c_size_t(size))
        return os.read(reader, written) if written > 0 else b""
    finally:
        os.close(reader)
        os.close(writer)
