"""Moves values between LiteRT's tensors and TensorFlow's.

A resource or a variant, such as a tensor list, has no bytes to copy. It stays here, and LiteRT's tensor holds its
number, which WHILE and IF copy like any other data.
"""

import itertools
import struct
from typing import Any

import numpy as np
import tensorflow as tf

from tflite_testing._devices.host import c_api
from tflite_testing._devices.host.subgraph import HANDLE_TYPES, Subgraph
from tflite_testing._frameworks.tensorflow.private import eager

_HANDLE = struct.Struct("q")
_HANDLES_BETWEEN_SWEEPS = 16


class Values:
    def __init__(self, subgraphs: list[Subgraph]) -> None:
        self._subgraphs = subgraphs
        self._constants: dict[tuple[int, int, Any], Any] = {}
        self._held: dict[bytes, Any] = {}
        self._handle_numbers = itertools.count(1)
        self._sweep_at = _HANDLES_BETWEEN_SWEEPS
        self._handle_tensors: list[tuple[Subgraph, int]] | None = None

    def read(self, number: int, index: int, dtype: Any) -> Any:
        """Tensor `index` of subgraph `number`, as a TensorFlow tensor."""
        if (constant := self._constants.get((number, index, dtype))) is not None:
            return constant
        subgraph = self._subgraphs[number]
        _check_type(subgraph, index, dtype)
        if dtype.name in HANDLE_TYPES:
            value = self._held.get(subgraph.read_bytes(index))
            if value is None:
                raise ValueError(f"its input, tensor {index}, is a {dtype.name} that no Flex op has made.")
            return value
        array = subgraph.read(index)
        value = eager.eager_tensor(array)
        if dtype.is_quantized:
            value = tf.bitcast(value, dtype)
        if subgraph.tensor(index).allocation_type == c_api.READ_ONLY:
            self._constants[number, index, dtype] = value
        return value

    def write(self, number: int, index: int, value: Any) -> None:
        """The tensor must be dynamic, or have the value's shape."""
        subgraph, dtype = self._subgraphs[number], value.dtype
        _check_type(subgraph, index, dtype)
        subgraph.resize(index, value.shape.as_list())
        if dtype.name in HANDLE_TYPES:
            handle = _HANDLE.pack(next(self._handle_numbers))
            subgraph.write_bytes(index, handle)
            self._held[handle] = value
        elif dtype.is_quantized:
            subgraph.write(index, np.asarray(tf.bitcast(value, _storage_name(dtype))))
        else:
            subgraph.write(index, np.asarray(value.numpy(), object if dtype == tf.string else None))

    def sweep(self) -> None:
        """Now and then, drops the values whose numbers no tensor holds any more."""
        if len(self._held) < self._sweep_at:
            return
        if self._handle_tensors is None:
            self._handle_tensors = [
                (subgraph, index)
                for subgraph in self._subgraphs
                for index in range(subgraph.tensor_count)
                if subgraph.dtype(index) in HANDLE_TYPES
            ]
        live = {
            subgraph.read_bytes(index)
            for subgraph, index in self._handle_tensors
            if subgraph.tensor(index).allocation_type == c_api.DYNAMIC
        }
        for handle in self._held.keys() - live:
            del self._held[handle]
        self._sweep_at = 2 * len(self._held) + _HANDLES_BETWEEN_SWEEPS


def _storage_name(dtype: Any) -> str:
    return dtype.name.removeprefix("q")


def _check_type(subgraph: Subgraph, index: int, dtype: Any) -> None:
    if subgraph.dtype(index) != _storage_name(dtype):
        raise ValueError(f"tensor {index} is {subgraph.dtype(index)}, where its attributes say {dtype.name}.")
