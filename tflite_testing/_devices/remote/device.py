"""What all devices with a Python of their own share: a model that lives in the agent, and the search for refused ops.

A runtime names only the first op that it refuses, or only their kinds, so `try_each` tries each op alone.

Starts a device's Python, sends it the agent, and exchanges messages with that. It runs in a worker.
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
from tflite_testing._tflite.writing import one_code_model, table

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


_LOAD_SECONDS = 120
_SLOWEST_MACHINE = 10  # Times slower than a device's `macs_per_second`.
_PROBE = 300.0  # Its square is past the largest float16.

_MOST_TELLING_BYTES = 256  # A larger constant holds weights, whose values decide nothing.


class AgentDevice(Device):
    on_host = runs_flex = False
    needs: str  # What a reproducer's reader must have.
    proof = ""  # A pattern in what its runtime prints, or in its machine's name, if another could take its place.

    @property
    def timeout(self) -> float:
        """The agent tells a hang from a lost connection, which the worker's parent could not."""
        return LONGEST_WAIT

    @abc.abstractmethod
    def launch(self) -> Launch: ...

    def settings(self, model: Flatbuffer) -> dict[str, Any]:
        """What its backend needs to know besides the model's bytes, since it cannot read the schema."""
        entries = {key: vars(entry) for key, entry in model.entries.items()}
        return {"entries": entries, "threads": self.options.num_threads}

    def as_loaded(self, model: Flatbuffer) -> Flatbuffer:
        return model

    def load(self, model: Flatbuffer, keep_tensors: bool = False) -> "AgentModel":
        return AgentModel(self, self.as_loaded(model))

    def connection(self) -> Connection:
        return connect(self.launch())

    def runtime(self) -> str:
        return self.connection().hello["runtime"]


class AgentModel(LoadedModel):
    """`log` is what the runtime printed when it last loaded the model."""

    device: AgentDevice

    def __init__(self, device: AgentDevice, model: Flatbuffer) -> None:
        super().__init__(device, model)
        self._settings, self._connection = device.settings(model), device.connection()
        self._number = next(self._connection.numbers)
        weakref.finalize(self, self._connection.dropped.append, self._number)
        self._is_loaded, self._keeps_state, self._macs = False, keeps_state(model), rough_macs(model)
        self._stored_size = max(_stored_size(model), 1)
        self._load()

    def reset(self) -> None:
        """Loading is slow here, so a model without state stays. What a device keeps even so shows in the next call."""
        self._is_loaded &= not self._keeps_state

    def compute(self, key: str, inputs: Tensors) -> Tensors:
        if not self._is_loaded:
            self._load()
        described, blobs = agent.from_tensors(inputs)
        reply, blobs = self._ask("run", {"key": key, "tensors": described}, blobs, self.call_seconds(key, inputs))
        self.called(reply["log"])
        return agent.to_tensors(reply["done"], blobs)

    def call_seconds(self, key: str, inputs: Tensors) -> float:
        macs = self._macs * max(sum(value.size for value in inputs.values()) / self._stored_size, 1)
        slowness = _SLOWEST_MACHINE * macs / (self.device.macs_per_second or math.inf)
        return self.device.options.run_timeout + int(slowness)

    def called(self, log: str) -> None:
        """Takes what the runtime printed in a call."""

    def explain(self, action: str, error: str, log: str) -> ModelError:
        said = runtime_reason(error)
        return ModelError("run", f"{self.device.title} could not {action} the model: {said}", said, action)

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
        if "fault" in reply:
            raise DeviceUnavailable(f"The Python of {self.device.phrase} failed with {reply['fault']}.")
        return reply, blobs


def probe_model() -> Flatbuffer:
    """It squares its input, and so shows whether a device computes in float16."""
    tensors = [table("Tensor", name=name, shape=[1, 4], type=schema.TensorType.FLOAT32) for name in "xy"]
    options = {"builtinOptionsType": schema.BuiltinOptions.MulOptions, "builtinOptions": table("MulOptions")}
    operators = [table("Operator", inputs=[0, 0], outputs=[1], **options)]
    graph: Any = {"tensors": tensors, "inputs": [0], "outputs": [1], "operators": operators}
    return Flatbuffer(one_code_model(schema.BuiltinOperator.MUL, 1, **graph))


def measured_precision(probe: LoadedModel) -> str | None:
    square = probe.invoke(DEFAULT_SIGNATURE, {"x": np.full((1, 4), _PROBE, np.float32)})["y"]
    return None if np.allclose(square, _PROBE**2) else "float16"


def _stored_size(model: Flatbuffer) -> int:
    entry = next(iter(model.entries.values()))
    return sum(model.tensor(entry.subgraph, index).stored_size for index in entry.inputs.values())


def refused_op(model: Flatbuffer, op: Op, reason: str) -> UnsupportedOp:
    return UnsupportedOp(op.subgraph, op.index, op.code.name, label_with_layer(model, op), reason)


def try_each(
    model: Flatbuffer, ops: Iterable[Op], objection: Callable[[Flatbuffer, Op], str | None]
) -> list[UnsupportedOp]:
    """`objection` takes a model of one op, with what unpacks its weights, and gives the reason if it is refused."""
    cutters: dict[int, Cutter] = {}
    reasons: dict[Any, str | None] = {}
    found = []
    for op in ops:
        if op.subgraph not in cutters:
            cutters[op.subgraph] = Cutter(model, op.subgraph)
        cutter = cutters[op.subgraph]
        if (form := _form(cutter, op)) not in reasons:
            reasons[form] = objection(cutter.cut([op], op.outputs), op)
        if reason := reasons[form]:
            found.append(refused_op(model, op, reason))
    return found


def _form(cutter: Cutter, op: Op) -> tuple[Any, ...]:
    """Equal for ops that any device treats alike."""
    model, operator = cutter.model, cutter.tables.subgraphs[op.subgraph].operators[op.index]
    options = operator.builtinOptions or operator.builtinOptions2
    form: list[Any] = [op.code, repr(options and vars(options))]
    for one in model.tensors_of(op, op.inputs + op.outputs):
        data = model.data(one.buffer)
        values = data.tobytes() if len(data) <= _MOST_TELLING_BYTES else None
        form += [one.dtype, one.shape, one.is_quantized, one.index in cutter.weights, values]
    return tuple(form)
