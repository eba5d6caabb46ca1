"""The worker's side of a device that has its own Python.

`Connection` starts that Python, sends it the agent, and exchanges messages with the agent. `AgentDevice` and
`AgentModel` implement the device interface on top of a connection. The functions at the end probe a device for its
precision and its unsupported ops.
"""

import abc
import base64
import contextlib
import importlib.util
import itertools
import math
import os
import select
import shlex
import subprocess
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tflite_testing._core.errors import Crash, DeviceUnavailable, ModelError, describe_exit
from tflite_testing._core.results import UnsupportedOp
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Tensors
from tflite_testing._devices.protocol import Device, LoadedModel, runtime_reason
from tflite_testing._devices.remote import agent
from tflite_testing._options.table import LONGEST_WAIT
from tflite_testing._tflite.cutting import Cutter
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, schema
from tflite_testing._tflite.layer_names import label_with_layer
from tflite_testing._tflite.macs import rough_macs
from tflite_testing._tflite.numerics import keeps_state
from tflite_testing._tflite.writing import single_opcode_model, table

_START_SECONDS = 120
_LOAD_SECONDS = 120
_MAX_SLOWDOWN = 10  # Timeouts allow for a machine this many times slower than a device's `macs_per_second`.
_PROBE = 300.0  # Its square overflows float16.
_MAX_PARAMETER_BYTES = 256  # A larger constant holds weights, whose values do not affect whether an op is supported.

# The program is sent on standard input, since ssh passes arguments through a shell and containers do not, so no quoting
# suits both. An interactive Python runs a line as soon as it has read it, and leaves the rest of the input unread.
_PYTHON_FLAGS = ("-B", "-q", "-i")
# It ends with os._exit, since a normal exit would write a history file.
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
    """How to start a device's Python.

    `command` starts the Python, and the module `backend` runs models in it. `what` names the device in errors, and
    `advice` is shown if it does not start. `wrapper` is a backend that imports that one, and runs in its place.
    """

    what: str
    command: tuple[str, ...]
    backend: str
    advice: str
    environment: tuple[tuple[str, str], ...] = ()
    silence_seconds: float = 600  # How long to wait for the agent, which sends a heartbeat every second.
    wrapper: str | None = None


class Connection:
    """A running agent. Any failure to reach it raises DeviceUnavailable.

    `machine_info` has the runtime and the architecture that the agent reported when it started.
    """

    def __init__(self, launch: Launch) -> None:
        self._launch, self._buffer, self._seconds = launch, bytearray(), float(_START_SECONDS)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        self.machine_info: dict[str, Any] = {}
        self.model_numbers = itertools.count()
        self.dropped: list[int] = []  # The numbers of the models that the next request tells the agent to free.
        self.measured: dict[Any, Any] = {}  # A cache for measurements of the machine.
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
        self._stdin, self._stdout = self._process.stdin.fileno(), self._process.stdout.fileno()  # type: ignore[union-attr]
        os.set_blocking(self._stdin, False)
        self._write([_bootstrap_line(launch)])
        while agent.GREETING not in self._buffer:
            self._receive()
        self._buffer = self._buffer.partition(agent.GREETING)[2]
        self.machine_info, _ = agent.read_message(self._read)
        self._seconds = launch.silence_seconds

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: dict[str, Any], blobs: Sequence[Any]) -> tuple[dict[str, Any], list[bytes]]:
        """Sends a request to the agent, and returns the header and blobs of its reply, skipping heartbeats."""
        dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
        self._write(agent.encode_message({**request, "dropped": dropped}, blobs))
        while "working" in (reply := agent.read_message(self._read))[0]:
            pass
        return reply

    def _write(self, pieces: Sequence[Any]) -> None:
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                if not select.select([], [self._stdin], [], self._seconds)[1]:
                    raise self._lost(f"it read no input for {self._seconds:g} seconds")
                try:
                    rest = rest[os.write(self._stdin, rest) :]
                except BrokenPipeError:
                    raise self._lost() from None

    def _read(self, size: int) -> bytes:
        while len(self._buffer) < size:
            self._receive()
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        return taken

    def _receive(self) -> None:
        if not select.select([self._stdout], [], [], self._seconds)[0]:
            raise self._lost(f"it was silent for {self._seconds:g} seconds")
        if not (received := os.read(self._stdout, 1 << 20)):
            raise self._lost()
        self._buffer += received

    def _lost(self, how: str | None = None) -> DeviceUnavailable:
        """Kills the device's process, and returns an error that says how it failed and what it last printed."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if how else 2)  # Let it finish writing its error.
        self._process.kill()
        self._process.wait()
        self._errors.seek(0)
        lines = [line.removeprefix(">>>").strip() for line in self._errors.read().decode(errors="replace").splitlines()]
        last_lines = "".join(f"\n  {line[:300]}" for line in list(filter(None, lines))[-3:])
        how = f"{how or 'it ended'}{', after printing:' if last_lines else '.'}{last_lines}"
        if self.machine_info:
            return DeviceUnavailable(
                f"The connection to {self._launch.what} was lost: {how}\n"
                "This says nothing about the model. Run the test again."
            )
        return DeviceUnavailable(f"{self._cannot_start()}: {how}\n{self._launch.advice}")

    def _cannot_start(self) -> str:
        return f"Cannot start {self._launch.what}, with `{shlex.join(self._launch.command)}`"


_connections: dict[Launch, Connection] = {}


def connect(launch: Launch) -> Connection:
    """Returns an open connection for `launch`, which is reused for as long as the worker lives."""
    if launch not in _connections or not _connections[launch].is_open:
        _connections[launch] = Connection(launch)
    return _connections[launch]


def source_of(module: str) -> str:
    """Returns a module's source code without importing it, since it may need packages that only the device has."""
    spec: Any = importlib.util.find_spec(module)
    return Path(spec.origin).read_text(encoding="utf-8")


def _bootstrap_line(launch: Launch) -> bytes:
    """Returns one line of Python that contains the agent and the backend, and starts the agent."""
    modules = [(name, source_of(name)) for name in (agent.__name__, launch.backend, launch.wrapper) if name]
    program = base64.b64encode(zlib.compress(_BOOTSTRAP.format(modules=modules, agent=agent.__name__).encode()))
    return f"import base64, zlib; exec(zlib.decompress(base64.b64decode({program!r})))\n".encode()


class AgentDevice(Device):
    """A device whose models run in another Python, under the agent."""

    on_host = runs_flex = False
    needs: str  # What someone must install to run a reproducer for this device.
    # A regex for the runtime's log or the machine's architecture, by which a reproducer checks that it really ran on
    # this device. It is empty if no other device could be used by mistake.
    proof = ""

    @property
    def timeout(self) -> float:
        """The longest possible timeout, since only the agent can tell a hang from a lost connection."""
        return LONGEST_WAIT

    @abc.abstractmethod
    def launch(self) -> Launch:
        """Returns the command and the backend that start this device's Python."""

    def settings(self, model: Flatbuffer) -> dict[str, Any]:
        """Returns what the backend must know about a model besides its bytes, since it cannot parse the schema."""
        entries = {key: vars(entry) for key, entry in model.entries.items()}
        return {"entries": entries, "threads": self.options.num_threads}

    def as_loaded(self, model: Flatbuffer) -> Flatbuffer:
        """Returns the model as it is sent to the device, which a subclass may modify."""
        return model

    def load(self, model: Flatbuffer, keep_tensors: bool = False) -> "AgentModel":
        return AgentModel(self, self.as_loaded(model))

    def connection(self) -> Connection:
        return connect(self.launch())

    def runtime(self) -> str:
        return self.connection().machine_info["runtime"]


class AgentModel(LoadedModel):
    """A model that is loaded in the agent. `log` is what the runtime printed when it last loaded the model.

    `measured` has the backend's figures after the last request, if it measures any.
    """

    device: AgentDevice
    measured: dict[str, Any]

    def __init__(self, device: AgentDevice, model: Flatbuffer) -> None:
        super().__init__(device, model)
        self._settings, self._connection = device.settings(model), device.connection()
        self._number = next(self._connection.model_numbers)
        weakref.finalize(self, self._connection.dropped.append, self._number)
        self._is_loaded, self._keeps_state, self._macs = False, keeps_state(model), rough_macs(model)
        self._stored_size = max(_stored_size(model), 1)
        self._load()

    def reset(self) -> None:
        """Marks a stateful model to be reloaded before its next call.

        Loading is slow, so a stateless model stays loaded. If the device wrongly keeps state, the next call shows it.
        """
        if self._keeps_state:
            self._is_loaded = False

    def compute(self, key: str, inputs: Tensors) -> Tensors:
        if not self._is_loaded:
            self._load()
        described, blobs = agent.encode_tensors(inputs)
        reply, blobs = self._ask("run", {"key": key, "tensors": described}, blobs, self.call_seconds(key, inputs))
        self.inspect_log(reply["log"])
        return agent.decode_tensors(reply["done"], blobs)

    def repeat(
        self, key: str, inputs: Tensors, settings: dict[str, Any] | None = None, calls: int = 1
    ) -> dict[str, Any]:
        """Repeats a signature's last call, which had these inputs, and returns the figures that the backend measured.

        The timeout allows for that many `calls`.
        """
        self._ask("run", {"key": key, "repeat": settings or {}}, [], calls * self.call_seconds(key, inputs))
        return self.measured

    def call_seconds(self, key: str, inputs: Tensors) -> float:
        """Returns the timeout for one call: --run_timeout, plus ten times the expected time on a slow device."""
        macs = self._macs * max(sum(value.size for value in inputs.values()) / self._stored_size, 1)
        extra_seconds = _MAX_SLOWDOWN * macs / (self.device.macs_per_second or math.inf)
        return self.device.options.run_timeout + int(extra_seconds)

    def inspect_log(self, log: str) -> None:
        """Lets a subclass examine what the runtime printed during a call."""

    def explain(self, action: str, error: str, log: str) -> ModelError:
        """Returns the ModelError for a runtime's error and log. `action` is "load" or "run"."""
        reason = runtime_reason(error)
        return ModelError("run", f"{self.device.title} could not {action} the model: {reason}", reason, action)

    def _load(self) -> None:
        seconds = self.device.options.run_timeout + _LOAD_SECONDS
        self.log: str = self._ask("load", {"settings": self._settings}, [self.model.content], seconds)[0]["log"]

    def _ask(
        self, action: str, request: dict[str, Any], blobs: list[Any], seconds: float
    ) -> tuple[dict[str, Any], list[bytes]]:
        reply, blobs = self._connection.ask({**request, "model": self._number, "seconds": seconds}, blobs)
        self._is_loaded = "done" in reply
        if "error" in reply:
            raise self.explain(action, reply["error"], reply["log"])
        if "hung" in reply:
            raise Crash(f"gave no answer in {seconds:g} seconds", timed_out=True)
        if "exit" in reply:
            raise describe_exit(reply["exit"])
        if "internal_error" in reply:
            raise DeviceUnavailable(f"The Python of {self.device.phrase} failed with {reply['internal_error']}.")
        self.measured = reply["measured"]
        return reply, blobs


def probe_model() -> Flatbuffer:
    """Returns a tiny model that squares its input, for `measured_precision`."""
    tensors = [table("Tensor", name=name, shape=[1, 4], type=schema.TensorType.FLOAT32) for name in "xy"]
    options = {"builtinOptionsType": schema.BuiltinOptions.MulOptions, "builtinOptions": table("MulOptions")}
    operators = [table("Operator", inputs=[0, 0], outputs=[1], **options)]
    graph: Any = {"tensors": tensors, "inputs": [0], "outputs": [1], "operators": operators}
    return Flatbuffer(single_opcode_model(schema.BuiltinOperator.MUL, 1, **graph))


def measured_precision(probe: LoadedModel) -> str | None:
    """Runs the loaded `probe_model`, and returns "float16" if its result overflows, or else None for float32."""
    square = probe.invoke(DEFAULT_SIGNATURE, {"x": np.full((1, 4), _PROBE, np.float32)})["y"]
    return None if np.allclose(square, _PROBE**2) else "float16"


def _stored_size(model: Flatbuffer) -> int:
    """Returns the number of input elements of the model's first signature, at the stored shapes."""
    entry = next(iter(model.entries.values()))
    return sum(model.tensor(entry.subgraph, index).stored_size for index in entry.inputs.values())


def unsupported_op(model: Flatbuffer, op: Op, reason: str) -> UnsupportedOp:
    return UnsupportedOp(op.subgraph, op.index, op.code.name, label_with_layer(model, op), reason)


def find_unsupported_ops(
    model: Flatbuffer, ops: Iterable[Op], unsupported_reason: Callable[[Flatbuffer, Op], str | None]
) -> list[UnsupportedOp]:
    """Tries each op in a model of its own, and returns the ops that the device does not support.

    This is needed because a runtime names only the first unsupported op, or only their types. `unsupported_reason`
    gets a model of one op, plus any ops that unpack its weights, and returns why the op is unsupported, or None.
    """
    cutters: dict[int, Cutter] = {}
    reasons: dict[Any, str | None] = {}
    found = []
    for op in ops:
        if op.subgraph not in cutters:
            cutters[op.subgraph] = Cutter(model, op.subgraph)
        cutter = cutters[op.subgraph]
        if (support_key := _support_key(cutter, op)) not in reasons:
            reasons[support_key] = unsupported_reason(cutter.cut([op], op.outputs), op)
        if reason := reasons[support_key]:
            found.append(unsupported_op(model, op, reason))
    return found


def _support_key(cutter: Cutter, op: Op) -> tuple[Any, ...]:
    """Returns a key that is equal for ops that any device treats alike, so that only one of them is tried."""
    model, operator = cutter.model, cutter.tables.subgraphs[op.subgraph].operators[op.index]
    options = operator.builtinOptions or operator.builtinOptions2
    parts: list[Any] = [op.code, repr(options and vars(options))]
    for tensor in model.tensors_of(op, op.inputs + op.outputs):
        data = model.data(tensor.buffer)
        values = data.tobytes() if len(data) <= _MAX_PARAMETER_BYTES else None
        parts += [tensor.dtype, tensor.shape, tensor.is_quantized, tensor.index in cutter.weights, values]
    return tuple(parts)
