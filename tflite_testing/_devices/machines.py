"""The devices that run LiteRT's ordinary interpreter elsewhere: on a user's machine, and on an Arm core."""

import json
import platform
import sys
from pathlib import Path

from tflite_testing._core.errors import RequestError
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.remote.device import AgentDevice, Launch, measured_precision, probe_model
from tflite_testing._devices.runtimes.install import (
    DEFAULT_ARM_CPU,
    REINSTALL,
    python_command,
    runtime_folder,
    set_up_runtime,
)
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.writing import allows_float16, with_float16_allowed

_BACKEND = "tflite_testing._devices.remote.interpreter_backend"
_SILENCE_SECONDS = (10, 60)  # The least and the most. Between them it is --run_timeout.


class InterpreterDevice(AgentDevice):
    """XNNPACK computes in float16 where a model's metadata allows it and the CPU can."""

    _allows_float16: bool | None = None  # For every model that it loads. None leaves each as it is.
    _stated_precision: str | None = None

    def describe_hardware(self) -> str:
        return self.connection().hello["machine"]

    def for_model(self, model: Flatbuffer) -> Device:
        if self.hardware:
            return self
        settled = self.changed(hardware=self.describe_hardware(), _allows_float16=allows_float16(model))
        if self._stated_precision:
            settled.precision = "float16" if self._stated_precision == "float16" else None
        elif allows_float16(model):
            settled.precision = measured_precision(settled.load(probe_model()))
        return settled

    def in_float32(self) -> Device | None:
        if not self.precision:
            return self
        return None if self._stated_precision else self.changed(precision=None, _allows_float16=False)

    def as_loaded(self, model: Flatbuffer) -> Flatbuffer:
        return model if self._allows_float16 is None else with_float16_allowed(model, self._allows_float16)


class Machine(InterpreterDevice):
    name, title = "machine", "The machine"
    needs = "that machine, with NumPy and ai-edge-litert or tflite-runtime"
    runs_flex = True  # Its own runtime says whether it does.

    def __init__(self, options: DeviceOptions, description: Path | None = None) -> None:
        """That of --device_command, or the one that a tflite_device describes."""
        super().__init__(options)
        self.command, self._stated_precision = options.targets.device_command, options.targets.device_precision
        if description:
            if description.suffix != ".tflite_device":
                raise RequestError(f"devices: {description} comes from no tflite_device. Give the label of one.")
            given = json.loads(description.read_bytes())
            self.name, self.title = given["name"], f"The machine {given['name']}"
            self.command, self._stated_precision = tuple(given["command"]), given["precision"] or None

    def launch(self) -> Launch:
        advice = (
            "The command must start Python 3.8 or later, with NumPy and ai-edge-litert or tflite-runtime. It must pass "
            "on further arguments and its standard input, use no terminal (as `ssh -t` does) and ask for no password."
        )
        least, most = _SILENCE_SECONDS
        seconds = min(max(self.options.run_timeout, least), most)
        return Launch(self.phrase, self.command, _BACKEND, advice, silence_seconds=seconds)


class Arm64(InterpreterDevice):
    name, title = "arm64", "The Arm CPU"
    needs, proof = "ai-edge-litert on such a CPU", "aarch64|arm64"

    def __init__(self, options: DeviceOptions | None = None) -> None:
        super().__init__(options)
        chosen = (self.options.targets.arm_cpu or "").strip().lower().replace("_", "-")
        self._is_native = platform.machine() in ("aarch64", "arm64")
        if self._is_native and chosen:
            raise RequestError("--arm_cpu chooses a core to emulate, and this machine is an Arm itself. Leave it out.")
        self._cpu, self._folder = (
            chosen or DEFAULT_ARM_CPU,
            runtime_folder(self.name, self.options.targets.device_runtimes),
        )
        self.macs_per_second = None if self._is_native else 1e8

    def set_up(self) -> None:
        if not self._is_native:
            set_up_runtime(self.name, self.options.targets.device_runtimes)

    def launch(self) -> Launch:
        command = [sys.executable] if self._is_native else python_command(self._folder, self._cpu)
        advice = REINSTALL.format(self._folder)
        if self._cpu != DEFAULT_ARM_CPU:
            advice = "Give --arm_cpu a 64-bit core, such as cortex-a53, cortex-a55, cortex-a76 or neoverse-n2."
        return Launch(self.phrase, tuple(command), _BACKEND, advice)

    def describe_hardware(self) -> str:
        machine = super().describe_hardware()
        return machine if self._is_native else f"{machine}, a {self._cpu} under QEMU"
