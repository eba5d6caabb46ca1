"""Runs on a device, and serves a worker's requests to load and call models over standard input and output.

It needs Python 3.8 and NumPy, writes no file, and exits when its input closes. Each model runs in a child process,
and the agent sends a heartbeat every second while a child works. So a crash, a hang and a lost connection can be told
apart.

A message is a JSON header followed by raw byte strings. The worker imports the functions that encode and decode them
from this module too.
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

_MAX_LOG_BYTES = 1 << 20

GREETING = b"\nrules_tflite agent\n"  # Marks the start of messages, since a login shell may print text first.
_LENGTH = struct.Struct("<Q")


def serve(backend: Any) -> None:
    """Answers requests from standard input until it closes, running each model on the `backend` module."""
    to_worker = os.dup(1)
    os.dup2(2, 1)  # Stray prints must not corrupt the messages.
    _write(to_worker, [GREETING])
    _write(to_worker, encode_message({"runtime": backend.runtime(), "machine": platform.machine()}))
    models: dict[int, _Child] = {}
    idle: list[_Child] = []  # One child is kept for reuse: starting a runtime costs more than a small model.
    try:
        while True:
            request, blobs = read_message(functools.partial(_read, 0))
            idle += [models.pop(number) for number in request["dropped"] if number in models]
            if request["model"] not in models:
                models[request["model"]] = idle.pop() if idle else _Child(backend, to_worker)
            while len(idle) > 1:
                idle.pop().stop()
            _write(to_worker, encode_message(*models[request["model"]].answer(request, blobs)))
    except (EOFError, BrokenPipeError):
        pass
    finally:
        for child in (*models.values(), *idle):
            child.stop()


class _Child:
    """A child process that holds one model at a time. Any failure ends it, and the worker then reloads the model."""

    def __init__(self, backend: Any, to_worker: int) -> None:
        self._backend, self._to_worker = backend, to_worker
        self._pid = self._requests = self._replies = self._log = 0

    def answer(self, request: dict[str, Any], blobs: list[bytes]) -> tuple[dict[str, Any], list[bytes]]:
        """Passes a request to the child, starting the child if necessary, and returns its reply."""
        if not self._pid:
            self._start()
        with contextlib.suppress(BrokenPipeError):  # `_wait` reports how the child died.
            _write(self._requests, encode_message(request, blobs))
        reply = self._wait(request["seconds"])
        if "done" not in reply[0]:
            self.stop()
        return reply

    def stop(self) -> int:
        """Kills the child process, and returns its exit code, which is negative for a signal."""
        if not self._pid:
            return 0
        os.kill(self._pid, signal.SIGKILL)  # A child that is already exiting keeps its own status.
        status, self._pid = os.waitpid(self._pid, 0)[1], 0
        for descriptor in (self._requests, self._replies, self._log):
            os.close(descriptor)
        return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)

    def _start(self) -> None:
        (requests, self._requests), (self._replies, replies), (self._log, log) = os.pipe(), os.pipe(), os.pipe()
        self._pid = os.fork()
        if not self._pid:
            try:
                # Close the connection and the agent's ends of the pipes, so that the child ends if the agent is killed.
                for descriptor in (self._to_worker, self._requests, self._replies, self._log):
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
        """Loads and calls models, in the child process, as the requests on standard input say."""
        model: Any = None
        outputs: dict[str, np.ndarray]
        while True:
            request, blobs = read_message(functools.partial(_read, 0))
            try:
                if "settings" in request:
                    model = None  # Free the previous model's memory first.
                    model, outputs = self._backend.Model(blobs[0], request["settings"]), {}
                elif "repeat" in request:
                    model.repeat(request["key"], request["repeat"])
                    outputs = {}
                else:
                    outputs = model.call(request["key"], decode_tensors(request["tensors"], blobs))
                described, blobs = encode_tensors(outputs)
                reply = encode_message({"done": described, "measured": getattr(model, "measured", {})}, blobs)
            except MemoryError:
                reply = encode_message({"exit": -signal.SIGKILL})
            except (RuntimeError, ValueError, TypeError) as error:
                reply = encode_message({"error": str(error)})
            except Exception as error:
                reply = encode_message({"internal_error": f"{type(error).__name__}: {error}"})
            _write(replies, reply)

    def _wait(self, seconds: float) -> tuple[dict[str, Any], list[bytes]]:
        """Waits up to `seconds` for the child's reply while sending heartbeats, and adds the child's log to it."""
        log, start = bytearray(), time.monotonic()
        reply: tuple[dict[str, Any], list[bytes]] = {"hung": seconds}, []
        next_heartbeat = start + 1
        while (now := time.monotonic()) < start + seconds:
            if now >= next_heartbeat:
                _write(self._to_worker, encode_message({"working": True}))
                next_heartbeat = now + 1
            ready = select.select([0, self._replies, self._log], [], [], min(next_heartbeat, start + seconds) - now)[0]
            if 0 in ready:  # The worker sends nothing while it waits, so the connection has closed.
                raise EOFError
            with contextlib.suppress(BlockingIOError):
                log += os.read(self._log, _MAX_LOG_BYTES)[: _MAX_LOG_BYTES - len(log)]  # Always drain the pipe.
            if self._replies in ready:
                try:
                    reply = read_message(functools.partial(_read, self._replies))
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


def encode_message(header: Mapping[str, Any], blobs: Sequence[Any] = ()) -> list[Any]:
    """Returns the byte strings that make up a message with this JSON header and these blobs."""
    text = json.dumps({**header, "sizes": [len(blob) for blob in blobs]}).encode()
    return [_LENGTH.pack(len(text)) + text, *blobs]


def read_message(read: Callable[[int], bytes]) -> tuple[dict[str, Any], list[bytes]]:
    """Reads one message, and returns its header and blobs. `read(n)` must return exactly n bytes, or raise."""
    header = json.loads(read(_LENGTH.unpack(read(_LENGTH.size))[0]))
    return header, [read(size) for size in header.pop("sizes")]


def encode_tensors(tensors: Mapping[str, np.ndarray]) -> tuple[dict[str, Any], list[bytes]]:
    """Returns the dtype and shape of each tensor, for a message's header, and each tensor's bytes."""
    described, blobs = {}, []
    for name, value in tensors.items():
        if value.dtype.kind in "OS":
            described[name] = ["string", value.shape]
            blobs.append(json.dumps([bytes(item).hex() for item in value.flat]).encode())
        else:
            described[name] = [value.dtype.name, value.shape]
            blobs.append(value.tobytes())
    return described, blobs


def decode_tensors(described: Mapping[str, Any], blobs: Sequence[bytes]) -> dict[str, np.ndarray]:
    """Rebuilds the tensors from the descriptions and bytes that `encode_tensors` returned."""
    tensors = {}
    for number, (name, (dtype, shape)) in enumerate(described.items()):
        if dtype == "string":
            values = np.array([bytes.fromhex(item) for item in json.loads(blobs[number])], object)
        else:
            values = np.frombuffer(bytearray(blobs[number]), dtype)
        tensors[name] = values.reshape(shape)
    return tensors
