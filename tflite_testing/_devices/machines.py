"""The devices that run LiteRT's standard interpreter in another Python: on a user's machine, or on an Arm CPU."""

import json
import platform
import sys
from dataclasses import replace
from pathlib import Path

from tflite_testing._core.errors import RequestError
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.protocol import Device, RunFacts
from tflite_testing._devices.remote.device import AgentDevice, AgentModel, Launch, measured_precision, probe_model
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.writing import allows_float16, with_float16_allowed
from tflite_testing._workers.runtimes.install import (
    DEFAULT_ARM_CPU,
    REINSTALL,
    python_command,
    runtime_folder,
    set_up_runtime,
)

_BACKEND = "tflite_testing._devices.remote.interpreter_backend"
_COUNTING_BACKEND = "tflite_testing._devices.remote.counting_backend"
_SILENCE_SECONDS = (10, 60)  # A connection that is silent for --run_timeout, clamped to this range, is lost.


class InterpreterDevice(AgentDevice):
    """A device that runs LiteRT's interpreter with XNNPACK, as an app does.

    XNNPACK computes in float16 if the model's `reduced_precision_support` metadata allows it and the CPU supports it.
    """

    _allows_float16: bool | None = None  # Overrides the metadata of every model that is loaded, unless None.
    _stated_precision: str | None = None  # From the user. Without it, the precision is measured.

    def describe_hardware(self) -> str:
        return self.connection().machine_info["machine"]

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
    """The user's own board or container, reached by a command such as `ssh board python3`."""

    name, title = "machine", "The machine"
    needs = "that machine, with NumPy and ai-edge-litert or tflite-runtime"
    runs_flex = True  # If the machine's runtime cannot, it reports that itself.

    def __init__(self, options: DeviceOptions, description: Path | None = None) -> None:
        """Configures the machine from the `description` file of a tflite_device, or else from --device_command."""
        super().__init__(options)
        self.command, self._stated_precision = options.targets.device_command, options.targets.device_precision
        if description:
            if description.suffix != ".tflite_device":
                raise RequestError(f"devices: {description} is not a tflite_device target. Give the label of one.")
            given = json.loads(description.read_bytes())
            self.name, self.title = given["name"], f"The machine {given['name']}"
            self.command, self._stated_precision = tuple(given["command"]), given["precision"] or None

    def launch(self) -> Launch:
        advice = (
            "The command must start Python 3.8 or later, with NumPy and ai-edge-litert or tflite-runtime. It must pass "
            "on further arguments and its standard input, use no terminal (as `ssh -t` does) and ask for no password."
        )
        shortest, longest = _SILENCE_SECONDS
        seconds = min(max(self.options.run_timeout, shortest), longest)
        return Launch(self.phrase, self.command, _BACKEND, advice, silence_seconds=seconds)


class Arm64(InterpreterDevice):
    """LiteRT for aarch64, under QEMU, or natively on an Arm host.

    The emulated core decides which kernels run: cortex-a53 has plain NEON, cortex-a76 adds dot products and float16,
    and neoverse-n2 adds i8mm.
    """

    name, title = "arm64", "The Arm CPU"
    needs, proof = "ai-edge-litert on such a CPU", "aarch64|arm64"

    def __init__(self, options: DeviceOptions | None = None) -> None:
        super().__init__(options)
        chosen = (self.options.targets.arm_cpu or "").strip().lower().replace("_", "-")
        self._is_native = platform.machine() in ("aarch64", "arm64")
        if self._is_native and chosen:
            raise RequestError("--arm_cpu chooses a core to emulate, but this is an Arm machine. Remove the flag.")
        self.cpu, self.counts_instructions = chosen or DEFAULT_ARM_CPU, not self._is_native
        self._folder = runtime_folder(self.name, self.options.targets.device_runtimes)
        self.macs_per_second = None if self._is_native else 1e8

    def set_up(self) -> None:
        if not self._is_native:
            set_up_runtime(self.name, self.options.targets.device_runtimes)

    def launch(self) -> Launch:
        advice = REINSTALL.format(self._folder)
        if self._is_native:
            return Launch(self.phrase, (sys.executable,), _BACKEND, advice)
        if self.cpu != DEFAULT_ARM_CPU:
            advice = "Give --arm_cpu a 64-bit core, such as cortex-a53, cortex-a55, cortex-a76 or neoverse-n2."
        command = tuple(python_command(self._folder, self.cpu))
        return Launch(self.phrase, command, _BACKEND, advice, wrapper=_COUNTING_BACKEND)

    def load(self, model: Flatbuffer, keep_tensors: bool = False) -> AgentModel:
        counts = self.counts_instructions and (self.options.num_threads or 1) == 1
        return (_CountedModel if counts else AgentModel)(self, self.as_loaded(model))

    def describe_hardware(self) -> str:
        machine = super().describe_hardware()
        return machine if self._is_native else f"{machine}, a {self.cpu} under QEMU"


class _CountedModel(AgentModel):
    """A model that keeps the instructions of each signature's first warm call at the shapes of its very first call."""

    def __init__(self, device: AgentDevice, model: Flatbuffer) -> None:
        self._first_shapes: dict[str, list[tuple[int, ...]]] = {}
        self._instructions: dict[str, int] = {}
        super().__init__(device, model)

    def _load(self) -> None:
        self._last_shapes: dict[str, list[tuple[int, ...]]] = {}
        super()._load()

    def compute(self, key: str, inputs: Tensors) -> Tensors:
        outputs, shapes = super().compute(key, inputs), [inputs[name].shape for name in sorted(inputs)]
        is_warm = self._first_shapes.setdefault(key, shapes) == shapes == self._last_shapes.get(key)
        if is_warm and (count := self.measured["instructions"]) is not None:
            self._instructions.setdefault(key, count)
        self._last_shapes[key] = shapes
        return outputs

    def facts(self) -> RunFacts:
        return replace(super().facts(), instructions=self._instructions)
