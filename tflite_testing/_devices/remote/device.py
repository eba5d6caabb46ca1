"""What all devices with a Python of their own share: a model that lives in the agent."""

import abc
import copy
import math
import re
import weakref
from typing import Any, TypeVar

import numpy as np

from tflite_testing._core.errors import Crash, DeviceUnavailable, ModelError, describe_exit
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Tensors
from tflite_testing._devices.protocol import Device, LoadedModel
from tflite_testing._devices.remote import wire
from tflite_testing._devices.remote.connection import Connection, Launch, connect
from tflite_testing._options.table import LONGEST_WAIT
from tflite_testing._tflite.flatbuffer import Flatbuffer, schema
from tflite_testing._tflite.macs import rough_macs
from tflite_testing._tflite.numerics import keeps_state
from tflite_testing._tflite.writing import one_code_model, table

Self = TypeVar("Self", bound="AgentDevice")

_LOAD_SECONDS = 120
_SLOWEST_MACHINE = 10  # Times slower than a device's `macs_per_second`.
_PROBE = 300.0  # Its square is past the largest float16.


class AgentDevice(Device):
    on_host = runs_flex = False
    needs: str  # What a reproducer's reader must have.
    proof = ""  # A pattern in what its runtime prints, or in its machine's name, if another could take its place.

    @property
    def patience(self) -> float:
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

    def changed(self: Self, **attributes: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(attributes)
        return other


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
        described, blobs = wire.from_tensors(inputs)
        reply, blobs = self._ask("run", {"key": key, "tensors": described}, blobs, self.call_seconds(key, inputs))
        self.called(reply["log"])
        return wire.to_tensors(reply["done"], blobs)

    def call_seconds(self, key: str, inputs: Tensors) -> float:
        macs = self._macs * max(sum(value.size for value in inputs.values()) / self._stored_size, 1)
        slowness = _SLOWEST_MACHINE * macs / (self.device.macs_per_second or math.inf)
        return self.device.options.run_timeout + int(slowness)

    def called(self, log: str) -> None:
        """Takes what the runtime printed in a call."""

    def explain(self, action: str, error: str, log: str) -> ModelError:
        reason = re.sub(r"(?<=\S)(?=Node number \d)", " ", " ".join(error.split())) or "it gave no reason"
        return ModelError("run", f"{self.device.title} could not {action} the model: {reason}")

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
