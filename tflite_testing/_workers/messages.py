"""Sends values between a worker and its parent.

The bytes of a large array travel beside the pickle. Inside it they would be copied four times, which is half of a
diagnosis whose intermediate tensors take a gigabyte.
"""

import copyreg
import io
import os
import pickle
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

_LARGE_BYTES = 1 << 20


def send(connection: Connection, *values: Any) -> None:
    pickled, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    for value in values:
        pickler = pickle.Pickler(pickled, 5, buffer_callback=buffers.append)
        if numpy := sys.modules.get("numpy"):  # Not every worker's Python has it.
            pickler.dispatch_table = {**copyreg.dispatch_table, numpy.ndarray: _reduce_array}
        pickler.dump(value)
    connection.send([len(buffer.raw()) for buffer in buffers])
    for remaining in map(pickle.PickleBuffer.raw, buffers):
        while remaining:
            remaining = remaining[os.write(connection.fileno(), remaining) :]
    connection.send_bytes(pickled.getbuffer())


def receive(connection: Connection) -> Callable[[], Any]:
    """Reads a whole message, and returns a function that unpickles the next of its values."""
    buffers = iter([_read(connection, size) for size in connection.recv()])
    pickled = io.BytesIO(connection.recv_bytes())
    return lambda: pickle.load(pickled, buffers=buffers)


def _reduce_array(array: Any) -> Any:
    """Reduces an array so that it arrives writable, which NumPy's own out-of-band form does not promise."""
    if array.nbytes < _LARGE_BYTES or array.dtype.hasobject:
        return array.__reduce__()
    flat = array.ravel() if array.flags.writeable else array.flatten()
    return type(array), (array.shape, array.dtype, pickle.PickleBuffer(flat.view("uint8")))


def _read(connection: Connection, size: int) -> Any:
    import numpy as np

    remaining = (content := np.empty(size, np.uint8)).data
    while remaining:
        if not (count := os.readv(connection.fileno(), [remaining])):
            raise EOFError
        remaining = remaining[count:]
    return content
