"""A live subgraph of an interpreter, seen through the C interface: its plan, its nodes and its tensors' values."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_void_p

import numpy as np

from tflite_testing._core.tensors import dtype_name, numpy_dtype, pack_strings, unpack_strings
from tflite_testing._devices.host import c_api

# TfLiteType, whose numbers are not those of the schema's TensorType.
_TYPE_NAMES = dict(
    enumerate(
        "untyped float32 int32 uint8 int64 string bool int16 complex64 int8 float16 float64 complex128 uint64 "  # noqa: SIM905
        "resource variant uint32 uint16 int4 bfloat16".split()
    )
)
HANDLE_TYPES = ("resource", "variant")


class Subgraph:
    """Made inside a delegate's Prepare. It is valid for as long as its interpreter lives."""

    def __init__(self, context: int) -> None:
        self.address = context
        self._context = c_api.TfLiteContext.from_address(context)
        # Outside Prepare the context's own pointer is a stub, but the function behind it still reads the live plan.
        self._get_plan = c_api.GetExecutionPlan(ctypes.cast(self._context.get_execution_plan, c_void_p).value or 0)

    def plan(self) -> list[int]:
        """The nodes that will run. A delegate's kernels are numbered after the model's own ops."""
        plan = c_void_p()
        _check(self._get_plan(self.address, plan), "give its execution plan")
        return c_api.read_int_array(plan.value or 0)

    def node(self, index: int) -> tuple[c_api.TfLiteNode, c_api.TfLiteRegistration]:
        """Only inside Prepare."""
        node, registration = c_void_p(), c_void_p()
        _check(self._context.get_node_and_registration(self.address, index, node, registration), "give a node")
        return c_api.TfLiteNode.from_address(node.value or 0), c_api.TfLiteRegistration.from_address(
            registration.value or 0
        )

    def replace(self, nodes: Sequence[int], kernel: c_api.TfLiteRegistration, delegate: int) -> None:
        """Only inside Prepare. LiteRT makes one kernel for each group of the nodes that can run together."""
        status = self._context.replace_node_subsets(self.address, kernel, c_api.int_array(nodes), delegate)
        _check(status, "hand nodes to a delegate")

    def report_error(self, message: str) -> None:
        self._context.report_error(self.address, message.replace("%", "%%").encode(errors="replace"))

    @property
    def tensor_count(self) -> int:
        return self._context.tensors_size

    def tensor(self, index: int) -> c_api.TfLiteTensor:
        """Do not keep the result: the table moves when a kernel adds a tensor."""
        if not 0 <= index < self.tensor_count:
            raise ValueError(f"there is no tensor {index}")
        return c_api.TfLiteTensor.from_address(self._context.tensors + index * ctypes.sizeof(c_api.TfLiteTensor))

    def dtype(self, index: int) -> str:
        number = self.tensor(index).type
        return _TYPE_NAMES.get(number, f"type {number}")

    def read_bytes(self, index: int) -> bytes:
        tensor = self.tensor(index)
        return ctypes.string_at(tensor.data, tensor.bytes) if tensor.data else b""

    def read(self, index: int) -> np.ndarray:
        dtype, shape = self.dtype(index), tuple(c_api.read_int_array(self.tensor(index).dims))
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
        if tensor.allocation_type != c_api.DYNAMIC:
            tensor.allocation_type, tensor.data = c_api.DYNAMIC, None

    def resize(self, index: int, shape: Sequence[int]) -> None:
        dims = c_api.copy_to_heap(bytes(c_api.int_array(shape)))  # LiteRT takes it over.
        status = self._context.resize_tensor(self.address, ctypes.addressof(self.tensor(index)), dims)
        _check(status, f"resize tensor {index} to {list(shape)}")

    def write(self, index: int, value: np.ndarray) -> None:
        """The tensor must have the value's shape already."""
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
        """For strings and handles, whose memory LiteRT leaves to the writer."""
        self.make_dynamic(index)
        tensor = self.tensor(index)
        tensor.data, tensor.bytes = c_api.copy_to_heap(content, tensor.data), len(content)


def _check(status: int, action: str) -> None:
    if status != c_api.OK:
        raise RuntimeError(f"LiteRT could not {action}")
