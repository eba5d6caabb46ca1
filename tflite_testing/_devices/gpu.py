"""LiteRT's GPU accelerator on Vulkan, in float32 and in float16.

What the accelerator prints is the only proof that it ran: where it cannot, LiteRT quietly uses the CPU.
"""

import re
from collections import defaultdict
from typing import Any

from tflite_testing._core.errors import Crash, DeviceUnavailable, ModelError, Unsupported
from tflite_testing._core.results import UnsupportedOp
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.protocol import Device, RunFacts
from tflite_testing._devices.remote.device import (
    AgentDevice,
    AgentModel,
    Launch,
    measured_precision,
    probe_model,
    refused_op,
    try_each,
)
from tflite_testing._devices.runtimes.install import REINSTALL, python_command, runtime_folder, set_up_runtime
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import label_with_layer
from tflite_testing._tflite.numerics import keeps_state

_RUNTIME = "gpu"
_LACKS = re.compile(r"not yet supported|Unsupported element type|unresolved custom op")
# Shaders compile in the first call at each shape, at about 0.4 seconds for an op on an idle machine.
_COMPILING_SECONDS, _COMPILING_SECONDS_PER_OP = 30, 5

_ADAPTER = r"Selected adapter: (.*?), arch="
_REFUSALS = re.compile(
    r"not supported by GPU delegate:\n(.*?)^(?:No|\d+) operations will run on the GPU, and (?:all|the remaining) (\d+)",
    re.DOTALL | re.MULTILINE,
)
_COMPLAINT = re.compile(r"^(?:ERROR: |[EF]\d{4} [^\]]*\] )(?!Following operations)(.*)", re.MULTILINE)


class Gpu(AgentDevice):
    name, title = "gpu", "The GPU"
    falls_back = minds_outputs = prefers_one_batch = True
    needs, proof = "ai-edge-litert and a Vulkan driver, such as Mesa's lavapipe", _ADAPTER

    def __init__(self, options: DeviceOptions | None = None) -> None:
        super().__init__(options)
        self._folder = runtime_folder(_RUNTIME, self.options.targets.device_runtimes)
        self._is_emulated = self.options.targets.gpu_driver != "host"
        self.macs_per_second = 6e8 if self._is_emulated else None

    def set_up(self) -> None:
        set_up_runtime(_RUNTIME, self.options.targets.device_runtimes)

    def launch(self) -> Launch:
        driver = str(self._folder / "python/share/vulkan/icd.d/lvp_icd.x86_64.json")
        # With more threads, lavapipe is slower on a busy machine.
        environment = (("VK_DRIVER_FILES", driver), ("LP_NUM_THREADS", "1")) if self._is_emulated else ()
        command, backend = tuple(python_command(self._folder)), "tflite_testing._devices.remote.gpu_backend"
        return Launch("the GPU's runtime", command, backend, REINSTALL.format(self._folder), environment)

    def for_model(self, model: Flatbuffer) -> Device:
        return self if self.hardware else self.changed(hardware=self._proven_adapter())

    def in_float32(self) -> Device:
        return Gpu(self.options).changed(hardware=self.hardware) if self.precision else self

    def settings(self, model: Flatbuffer) -> dict[str, Any]:
        shapes = {
            key: {name: list(model.tensor(entry.subgraph, index).stored_shape) for name, index in entry.inputs.items()}
            for key, entry in model.entries.items()
        }
        facts = {"has_signatures": model.has_signatures, "keeps_state": keeps_state(model), "shapes": shapes}
        return super().settings(model) | facts | {"in_float32": self.precision is None}

    def load(self, model: Flatbuffer, keep_tensors: bool = False) -> "GpuModel":
        return GpuModel(self, model)

    def refusals(self, model: Flatbuffer) -> list[UnsupportedOp]:
        reasons = _logged_reasons(self.load(model).log)
        suspects = [op for op in model.all_ops() if op.code.name in reasons]
        kinds = [op.code.name for op in suspects]
        found = try_each(model, (op for op in suspects if kinds.count(op.code.name) > 1), self._objection)
        placed = {op.kernel for op in found}
        found += [refused_op(model, op, reasons[op.code.name][0]) for op in suspects if op.code.name not in placed]
        return sorted(found, key=lambda op: (op.subgraph, op.index))

    def _objection(self, part: Flatbuffer, op: Op) -> str | None:
        try:
            return next(iter(_logged_reasons(self.load(part).log).get(op.code.name, ())), None)
        except (ModelError, Crash):  # It loads within the whole model, so this says nothing.
            return None

    def _proven_adapter(self) -> str:
        measured = self.connection().measured
        if self.precision not in measured:
            advice = REINSTALL.format(self._folder) if self._is_emulated else "Leave out --gpu_driver=host."
            try:
                probe = self.load(probe_model())
                precision = measured_precision(probe)
            except (ModelError, Crash) as error:
                raise DeviceUnavailable(f"No Vulkan driver here runs even one op: {error}. {advice}") from None
            if not measured.setdefault("adapter", _logged_adapter(probe.log)) or not probe.facts().delegated_ops:
                raise DeviceUnavailable(f"LiteRT's GPU accelerator found no Vulkan driver that it can use. {advice}")
            measured[self.precision] = precision
        if (precision := measured[self.precision]) != self.precision:
            raise DeviceUnavailable(
                f"The adapter {measured['adapter']} computes in {precision or 'float32'} when it is asked for "
                f"{self.precision or 'float32'}, so it cannot stand for {self.name}. Leave out --gpu_driver=host."
            )
        return measured["adapter"]


class GpuInFloat16(Gpu):
    name, title, precision = "gpu_fp16", "The GPU in float16", "float16"


class GpuModel(AgentModel):
    def __init__(self, device: Gpu, model: Flatbuffer) -> None:
        self._seen: set[tuple[object, ...]] = set()
        self._delegated = 0  # The most, at any shape.
        super().__init__(device, model)
        self.called(self.log)

    def called(self, log: str) -> None:
        """It decides anew after a resize. With `falls_back` turned off, every decision must leave the CPU nothing."""
        if not self.device.falls_back and _count_left(log):
            lines = [f"{kind}: {reason}" for kind, reasons in _logged_reasons(log).items() for reason in reasons]
            raise Unsupported("run", "\n".join(lines))
        if _took_any_op(log):
            self._delegated = max(self._delegated, self._op_count() - _count_left(log), 1)

    def call_seconds(self, key: str, inputs: Tensors) -> float:
        shapes = (key, *(value.shape for value in inputs.values()))
        compiling = 0 if shapes in self._seen else _COMPILING_SECONDS + _COMPILING_SECONDS_PER_OP * self._op_count()
        self._seen.add(shapes)
        return super().call_seconds(key, inputs) + compiling

    def facts(self) -> RunFacts:
        return RunFacts(self.device.runtime(), self._op_count(), self._delegated)

    def explain(self, action: str, error: str, log: str) -> ModelError:
        if (index := _dynamic_tensor(log)) is not None:
            makers = [op for op in self.model.all_ops() if index in op.outputs and index != -1]
            which = f", such as the result of {label_with_layer(self.model, makers[0])}" if len(makers) == 1 else ""
            return Unsupported(
                "run",
                f"{self.device.title} takes no model with a tensor of dynamic size{which}. If the size follows from "
                "the inputs' shapes alone, as after a Flatten with a dynamic batch, fix those with input_layer_shape.",
            )
        if error.startswith("Unsupported dtype"):
            return Unsupported("run", f"LiteRT's CompiledModel cannot pass an input or output to the GPU: {error}.")
        said = _logged_errors(f"{log}\nERROR: {error.rpartition('└')[2]}")
        failure = super().explain(action, ". ".join(said[:3]), log)
        if _LACKS.search(failure.said):
            return Unsupported("run", failure.message, failure.said, action)
        is_dynamic = any(None in tensor.shape for tensor in self.model.all_tensors())
        if action == "load" and is_dynamic and "failed to prepare" in failure.said:
            return Unsupported(
                "run",
                f"{self.device.title} takes no model that is invalid with its dynamic sizes at 1, since it is compiled "
                f"that way first. Fix them with input_layer_shape. It says: {said[0]}.",
                said[0],
            )
        return failure

    def _op_count(self) -> int:
        return len(self.model.all_ops())


def _logged_adapter(log: str) -> str | None:
    found = re.search(_ADAPTER, log)
    return found[1] if found else None


def _took_any_op(log: str) -> bool:
    return "Initializing WebGPU-based API from graph" in log


def _count_left(log: str) -> int:
    """The ops that it leaves to the CPU: those that it refuses, and those that they cut off from its largest part."""
    return sum(int(count) for _, count in _REFUSALS.findall(log))


def _logged_reasons(log: str) -> dict[str, list[str]]:
    """Returns why it refused ops, by kind of op."""
    found = defaultdict(list)
    for lines, _ in _REFUSALS.findall(log):
        for kind, reason in re.findall(r"^(?:CUSTOM )?(\S+): (.*)", lines, re.MULTILINE):
            # After a type comes the name of a tensor, which would make each op's reason another.
            found[kind].append(re.sub(r"(?<=\) is not supported\.) .*", "", reason.strip()))
    return found


def _logged_errors(log: str) -> list[str]:
    """Its errors, without their places in LiteRT's source."""
    said = (re.sub(r"ERROR:|\[\S+:\d+\]|\S+\.(?:cc|h):\d+", "", line).strip(" .") for line in _COMPLAINT.findall(log))
    return list(dict.fromkeys(filter(None, said)))


def _dynamic_tensor(log: str) -> int | None:
    """It is -1 where the runtime knows only that there is one."""
    found = re.search(r"tensor#(-?\d+) is a dynamic-sized tensor", log)
    return int(found[1]) if found else None
