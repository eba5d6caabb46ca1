"""Serves a test on its device, over standard input and output. It needs Python 3.8 and NumPy, and writes no file.

Each model lives in a child process, so that its crash or hang is told apart from a lost connection.
While a child works, the agent shows every second that it is still there. It ends when its input does.
A message is JSON and then raw bytes. The test's side imports the functions for them from here too.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import platform
import select
import signal
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

_MOST_LOG_BYTES = 1 << 20

GREETING = b"\nrules_tflite agent\n"  # A login may print anything before it.
_LENGTH = struct.Struct("<Q")


def serve(backend: Any) -> None:
    """`backend` is a module with `runtime()`, and a class `Model` with `call`."""
    answers = os.dup(1)
    os.dup2(2, 1)
    _write(answers, [GREETING])
    _write(answers, packed({"runtime": backend.runtime(), "machine": platform.machine()}))
    models: dict[int, _Child] = {}
    idle: list[_Child] = []  # Starting a runtime costs more than a small model.
    try:
        while True:
            request, blobs = unpacked(functools.partial(_read, 0))
            idle += [models.pop(number) for number in request["dropped"] if number in models]
            if request["model"] not in models:
                models[request["model"]] = idle.pop() if idle else _Child(backend, answers)
            while idle[1:]:
                idle.pop().stop()
            _write(answers, packed(*models[request["model"]].answer(request, blobs)))
    except (EOFError, BrokenPipeError):
        pass
    finally:
        for child in (*models.values(), *idle):
            child.stop()


class _Child:
    """Holds one model at a time. Any failure ends its process, and the test then loads the model again."""

    def __init__(self, backend: Any, answers: int) -> None:
        self._backend, self._answers = backend, answers
        self._process = self._requests = self._replies = self._log = 0

    def answer(self, request: dict[str, Any], blobs: list[bytes]) -> tuple[dict[str, Any], list[bytes]]:
        if not self._process:
            self._start()
        with contextlib.suppress(BrokenPipeError):  # Waiting tells how it died.
            _write(self._requests, packed(request, blobs))
        reply = self._wait(request["seconds"])
        if "done" not in reply[0]:
            self.stop()
        return reply

    def stop(self) -> int:
        """Gives its exit code, which for a signal is negative."""
        if not self._process:
            return 0
        os.kill(self._process, signal.SIGKILL)  # One that is already dying keeps its own status.
        status, self._process = os.waitpid(self._process, 0)[1], 0
        for descriptor in (self._requests, self._replies, self._log):
            os.close(descriptor)
        return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)

    def _start(self) -> None:
        (requests, self._requests), (self._replies, replies), (self._log, log) = os.pipe(), os.pipe(), os.pipe()
        self._process = os.fork()
        if not self._process:
            try:
                # It keeps no end of the connection, nor of its own pipes, and so ends when the agent is killed.
                for descriptor in (self._answers, self._requests, self._replies, self._log):
                    os.close(descriptor)
                for old, new in ((requests, 0), (log, 1), (log, 2)):
                    os.dup2(old, new)
                self._work(replies)
            finally:
                os._exit(1)
        for descriptor in (requests, replies, log):
            os.close(descriptor)
        os.set_blocking(self._log, False)

    def _work(self, replies: int) -> None:
        model: Any = None
        while True:
            request, blobs = unpacked(functools.partial(_read, 0))
            try:
                if "settings" in request:
                    model = None  # Its memory is freed first.
                    model, outputs = self._backend.Model(blobs[0], request["settings"]), {}
                else:
                    outputs = model.call(request["key"], to_tensors(request["tensors"], blobs))
                described, blobs = from_tensors(outputs)
                reply = packed({"done": described}, blobs)
            except MemoryError:
                reply = packed({"exit": -signal.SIGKILL})
            except (RuntimeError, ValueError, TypeError) as error:
                reply = packed({"error": str(error)})
            except Exception as error:
                reply = packed({"fault": f"{type(error).__name__}: {error}"})
            _write(replies, reply)

    def _wait(self, seconds: float) -> tuple[dict[str, Any], list[bytes]]:
        log, start = bytearray(), time.monotonic()
        reply: tuple[dict[str, Any], list[bytes]] = {"hung": seconds}, []
        beat = start + 1
        while (now := time.monotonic()) < start + seconds:
            if now >= beat:
                _write(self._answers, packed({"working": True}))
                beat = now + 1
            ready = select.select([0, self._replies, self._log], [], [], min(beat, start + seconds) - now)[0]
            if 0 in ready:  # The test sends nothing while it waits.
                raise EOFError
            with contextlib.suppress(BlockingIOError):
                log += os.read(self._log, _MOST_LOG_BYTES)[: _MOST_LOG_BYTES - len(log)]  # All that the pipe holds.
            if self._replies in ready:
                try:
                    reply = unpacked(functools.partial(_read, self._replies))
                except EOFError:
                    reply = {"exit": self.stop()}, []
                break
        return {**reply[0], "log": log.decode(errors="replace")}, reply[1]


def _read(descriptor: int, size: int) -> bytes:
    pieces = []
    while size:
        pieces.append(os.read(descriptor, min(size, 1 << 20)))
        if not pieces[-1]:
            raise EOFError
        size -= len(pieces[-1])
    return b"".join(pieces)


def _write(descriptor: int, pieces: Sequence[bytes]) -> None:
    for piece in pieces:
        rest = memoryview(piece)
        while rest:
            rest = rest[os.write(descriptor, rest) :]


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
