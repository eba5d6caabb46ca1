"""Starts a device's Python, sends it the agent, and exchanges messages with that. It runs in a worker."""

import base64
import contextlib
import importlib.util
import itertools
import os
import select
import shlex
import subprocess
import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import DeviceUnavailable
from tflite_testing._devices.remote import agent

_START_SECONDS = 120
# Over ssh a command's words pass a shell, and in a container they do not, so no quoting of a program suits both.
# An interactive Python runs a line from its input as soon as it has it, and leaves the rest of the input alone.
_PYTHON_FLAGS = ("-B", "-q", "-i")
# It must not exit in an orderly way, which would write a history file.
_BOOTSTRAP = """
import os, sys, traceback, types
try:
    for name, source in {modules!a}:
        sys.modules[name] = module = types.ModuleType(name)
        exec(compile(source, name, "exec"), vars(module))
    sys.modules[{agent!a}].serve(module)
except BaseException:
    print(file=sys.stderr)
    traceback.print_exc(limit=0)
    sys.stderr.flush()
finally:
    os._exit(0)
"""


@dataclass(frozen=True)
class Launch:
    """`command` starts a Python, in which the module `backend` runs models. `advice` is for when it does not start."""

    what: str
    command: tuple[str, ...]
    backend: str
    advice: str
    environment: tuple[tuple[str, str], ...] = ()
    silence_seconds: float = 600  # The agent speaks every second.


class Connection:
    """Any trouble with it is DeviceUnavailable. `hello` is what the agent says of its machine."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._buffer, self._seconds = launch, bytearray(), float(_START_SECONDS)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        self.hello: dict[str, Any] = {}
        self.numbers, self.dropped = itertools.count(), list[int]()
        self.measured: dict[Any, Any] = {}  # What has been found out about the machine.
        try:
            self._process = subprocess.Popen(
                [*launch.command, *_PYTHON_FLAGS],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=os.environ | dict(launch.environment),
            )
        except OSError as error:
            raise DeviceUnavailable(f"{self._cannot_start()}: {error.strerror}. {launch.advice}") from None
        self._to, self._from = self._process.stdin.fileno(), self._process.stdout.fileno()  # type: ignore[union-attr]
        os.set_blocking(self._to, False)
        self._write([_first_line(launch.backend)])
        while agent.GREETING not in self._buffer:
            self._receive()
        self._buffer = self._buffer.partition(agent.GREETING)[2]
        self.hello, _ = agent.unpacked(self._read)
        self._seconds = launch.silence_seconds

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: dict[str, Any], blobs: Sequence[Any]) -> tuple[dict[str, Any], list[bytes]]:
        dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
        self._write(agent.packed({**request, "dropped": dropped}, blobs))
        while "working" in (reply := agent.unpacked(self._read))[0]:
            pass
        return reply

    def _write(self, pieces: Sequence[Any]) -> None:
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                if not select.select([], [self._to], [], self._seconds)[1]:
                    raise self._lost(f"it took nothing for {self._seconds:g} seconds")
                try:
                    rest = rest[os.write(self._to, rest) :]
                except BrokenPipeError:
                    raise self._lost() from None

    def _read(self, size: int) -> bytes:
        while len(self._buffer) < size:
            self._receive()
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        return taken

    def _receive(self) -> None:
        if not select.select([self._from], [], [], self._seconds)[0]:
            raise self._lost(f"it was silent for {self._seconds:g} seconds")
        if not (received := os.read(self._from, 1 << 20)):
            raise self._lost()
        self._buffer += received

    def _lost(self, how: str | None = None) -> DeviceUnavailable:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if how else 2)  # For its last words.
        self._process.kill()
        self._process.wait()
        self._errors.seek(0)
        lines = [line.removeprefix(">>>").strip() for line in self._errors.read().decode(errors="replace").splitlines()]
        said = "".join(f"\n  {line[:300]}" for line in list(filter(None, lines))[-3:])
        how = f"{how or 'it ended'}{', after saying:' if said else '.'}{said}"
        if self.hello:
            return DeviceUnavailable(
                f"The connection to {self._launch.what} was lost: {how}\n"
                "This says nothing about the model. Run the test again."
            )
        return DeviceUnavailable(f"{self._cannot_start()}: {how}\n{self._launch.advice}")

    def _cannot_start(self) -> str:
        return f"Cannot start {self._launch.what}, with `{shlex.join(self._launch.command)}`"


_connections: dict[Launch, Connection] = {}


def connect(launch: Launch) -> Connection:
    """It lasts as long as the worker."""
    if launch not in _connections or not _connections[launch].is_open:
        _connections[launch] = Connection(launch)
    return _connections[launch]


def source_of(module: str) -> str:
    """Without importing it, which may need the device's own packages."""
    spec: Any = importlib.util.find_spec(module)
    return Path(spec.origin).read_text(encoding="utf-8")


def _first_line(backend: str) -> bytes:
    modules = [(name, source_of(name)) for name in (agent.__name__, backend)]
    program = base64.b64encode(zlib.compress(_BOOTSTRAP.format(modules=modules, agent=agent.__name__).encode()))
    return f"import base64, zlib; exec(zlib.decompress(base64.b64decode({program!r})))\n".encode()
