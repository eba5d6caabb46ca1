"""The messages between a test and its agent: JSON, and then raw bytes. It runs on the device too, from Python 3.8."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

GREETING = b"\nrules_tflite agent\n"  # A login may print anything before it.
_LENGTH = struct.Struct("<Q")


def packed(header: Mapping[str, Any], blobs: Sequence[Any] = ()) -> list[Any]:
    """The pieces to write."""
    text = json.dumps({**header, "sizes": [len(blob) for blob in blobs]}).encode()
    return [_LENGTH.pack(len(text)) + text, *blobs]


def unpacked(read: Callable[[int], bytes]) -> tuple[dict[str, Any], list[bytes]]:
    """`read` gives exactly so many bytes, or raises."""
    header = json.loads(read(_LENGTH.unpack(read(_LENGTH.size))[0]))
    return header, [read(size) for size in header.pop("sizes")]


def from_tensors(tensors: Mapping[str, np.ndarray]) -> tuple[dict[str, Any], list[bytes]]:
    described, blobs = {}, []
    for name, value in tensors.items():
        if value.dtype.kind in "OS":
            described[name] = ["string", value.shape]
            blobs.append(json.dumps([bytes(item).hex() for item in value.flat]).encode())
        else:
            described[name] = [value.dtype.name, value.shape]
            blobs.append(value.tobytes())
    return described, blobs


def to_tensors(described: Mapping[str, Any], blobs: Sequence[bytes]) -> dict[str, np.ndarray]:
    tensors = {}
    for number, (name, (dtype, shape)) in enumerate(described.items()):
        if dtype == "string":
            values = np.array([bytes.fromhex(item) for item in json.loads(blobs[number])], object)
        else:
            values = np.frombuffer(bytearray(blobs[number]), dtype)
        tensors[name] = values.reshape(shape)
    return tensors
