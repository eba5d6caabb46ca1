"""Runs models on LiteRT's GPU accelerator through Vulkan, in float32 or float16.

The default driver is Mesa's lavapipe, which runs on the CPU, so no GPU is needed. LiteRT silently falls back to its
CPU kernels where the accelerator fails, so the accelerator's log is the only proof that it ran.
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
    find_unsupported_ops,
    measured_precision,
    probe_model,
    unsupported_op,
)
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import label_with_layer
from tflite_testing._tflite.numerics import keeps_state
from tflite_testing._workers.runtimes.install import REINSTALL, python_command, runtime_folder, set_up_runtime

_RUNTIME = "gpu"
_UNSUPPORTED_ERROR = re.compile(r"not yet supported|Unsupported element type|unresolved custom op")
# Shaders compile in the first call at each shape, at about 0.4 seconds for an op on an idle machine.
_COMPILING_SECONDS, _COMPILING_SECONDS_PER_OP = 30, 5

_ADAPTER = r"Selected adapter: (.*?), arch="
_UNSUPPORTED_OPS = re.compile(
    r"not supported by GPU delegate:\n(.*?)^(?:No|\d+) operations will run on the GPU, and (?:all|the remaining) (\d+)",
    re.DOTALL | re.MULTILINE,
)
_ERROR_LINE = re.compile(r"^(?:ERROR: |[EF]\d{4} [^\]]*\] )(?!Following operations)(.*)", re.MULTILINE)


class Gpu(AgentDevice):
    """The GPU accelerator in float32."""

    name, title = "gpu", "The GPU"
    falls_back = sensitive_to_extra_outputs = prefers_batch_size_one = True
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
        return self if self.hardware else self.changed(hardware=self._verified_adapter())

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

    def list_unsupported_ops(self, model: Flatbuffer) -> list[UnsupportedOp]:
        reasons = _logged_reasons(self.load(model).log)
        candidates = [op for op in model.all_ops() if op.code.name in reasons]
        kinds = [op.code.name for op in candidates]
        # The log names only types of op, so an op whose type occurs several times is tried alone.
        found = find_unsupported_ops(
            model, (op for op in candidates if kinds.count(op.code.name) > 1), self._unsupported_reason
        )
        located = {op.kernel for op in found}
        found += [
            unsupported_op(model, op, reasons[op.code.name][0]) for op in candidates if op.code.name not in located
        ]
        return sorted(found, key=lambda op: (op.subgraph, op.index))

    def _unsupported_reason(self, part: Flatbuffer, op: Op) -> str | None:
        """Loads a one-op model, and returns the accelerator's reason for not supporting the op, or None."""
        try:
            return next(iter(_logged_reasons(self.load(part).log).get(op.code.name, ())), None)
        except (ModelError, Crash):  # The op loads as part of the whole model, so failing alone proves nothing.
            return None

    def _verified_adapter(self) -> str:
        """Returns the name of the Vulkan adapter, after checking that it works and uses the requested precision.

        A driver may ignore the requested precision, so that is measured with a probe model, once per connection.
        """
        measured = self.connection().measured
        if self.precision not in measured:
            advice = REINSTALL.format(self._folder) if self._is_emulated else "Leave out --gpu_driver=host."
            try:
                probe = self.load(probe_model())
                precision = measured_precision(probe)
            except (ModelError, Crash) as error:
                raise DeviceUnavailable(
                    f"No Vulkan driver on this machine can run even a one-op model: {error}. {advice}"
                ) from None
            if not measured.setdefault("adapter", _logged_adapter(probe.log)) or not probe.facts().delegated_ops:
                raise DeviceUnavailable(f"LiteRT's GPU accelerator found no Vulkan driver that it can use. {advice}")
            measured[self.precision] = precision
        if (precision := measured[self.precision]) != self.precision:
            raise DeviceUnavailable(
                f"The adapter {measured['adapter']} computes in {precision or 'float32'} when it is asked for "
                f"{self.precision or 'float32'}, so it cannot be used for {self.name}. Leave out --gpu_driver=host."
            )
        return measured["adapter"]


class GpuInFloat16(Gpu):
    """The GPU accelerator in float16, which is the default on phones."""

    name, title, precision = "gpu_fp16", "The GPU in float16", "float16"


class GpuModel(AgentModel):
    """A model on the GPU, which reads from the accelerator's log how many of its ops were delegated."""

    def __init__(self, device: Gpu, model: Flatbuffer) -> None:
        self._compiled_shapes: set[tuple[object, ...]] = set()
        self._delegated = 0  # The highest count at any input shape.
        super().__init__(device, model)
        self.inspect_log(self.log)

    def inspect_log(self, log: str) -> None:
        """Updates the count of delegated ops from the log, since the accelerator decides again after each resize.

        If `falls_back` is turned off, any op that is left to the CPU raises Unsupported.
        """
        if not self.device.falls_back and _count_cpu_ops(log):
            lines = [f"{kind}: {reason}" for kind, reasons in _logged_reasons(log).items() for reason in reasons]
            raise Unsupported("run", "\n".join(lines))
        if _delegated_any_op(log):
            self._delegated = max(self._delegated, self._op_count() - _count_cpu_ops(log), 1)

    def call_seconds(self, key: str, inputs: Tensors) -> float:
        shapes = (key, *(value.shape for value in inputs.values()))
        compiling = (
            0 if shapes in self._compiled_shapes else _COMPILING_SECONDS + _COMPILING_SECONDS_PER_OP * self._op_count()
        )
        self._compiled_shapes.add(shapes)
        return super().call_seconds(key, inputs) + compiling

    def facts(self) -> RunFacts:
        return RunFacts(self.device.runtime(), self._op_count(), self._delegated)

    def explain(self, action: str, error: str, log: str) -> ModelError:
        if (index := _dynamic_tensor(log)) is not None:
            producers = [op for op in self.model.all_ops() if index in op.outputs and index != -1]
            example = (
                f", such as the result of {label_with_layer(self.model, producers[0])}" if len(producers) == 1 else ""
            )
            return Unsupported(
                "run",
                f"{self.device.title} does not support tensors of dynamic size{example}. If the size depends only on "
                "the input shapes, as after a Flatten with a dynamic batch, set fixed shapes with input_layer_shape.",
            )
        if error.startswith("Unsupported dtype"):
            return Unsupported("run", f"LiteRT's CompiledModel cannot pass an input or output to the GPU: {error}.")
        errors = _logged_errors(f"{log}\nERROR: {error.rpartition('└')[2]}")
        failure = super().explain(action, ". ".join(errors[:3]), log)
        if _UNSUPPORTED_ERROR.search(failure.said):
            return Unsupported("run", failure.message, failure.said, action)
        is_dynamic = any(None in tensor.shape for tensor in self.model.all_tensors())
        if action == "load" and is_dynamic and "failed to prepare" in failure.said:
            return Unsupported(
                "run",
                f"{self.device.title} first compiles a model with every dynamic size set to 1, and this model is "
                f"invalid at that size: {errors[0]}. Set fixed shapes with input_layer_shape.",
                errors[0],
            )
        return failure

    def _op_count(self) -> int:
        return len(self.model.all_ops())


def _logged_adapter(log: str) -> str | None:
    found = re.search(_ADAPTER, log)
    return found[1] if found else None


def _delegated_any_op(log: str) -> bool:
    return "Initializing WebGPU-based API from graph" in log


def _count_cpu_ops(log: str) -> int:
    """Counts the ops left to the CPU: unsupported ops, and the ops that they cut off from the largest partition."""
    return sum(int(count) for _, count in _UNSUPPORTED_OPS.findall(log))


def _logged_reasons(log: str) -> dict[str, list[str]]:
    """Returns the accelerator's reasons for not supporting ops, by op type."""
    found = defaultdict(list)
    for lines, _ in _UNSUPPORTED_OPS.findall(log):
        for kind, reason in re.findall(r"^(?:CUSTOM )?(\S+): (.*)", lines, re.MULTILINE):
            # Drop the tensor name that follows an unsupported type, so that equal reasons compare equal.
            found[kind].append(re.sub(r"(?<=\) is not supported\.) .*", "", reason.strip()))
    return found


def _logged_errors(log: str) -> list[str]:
    """Returns the distinct error messages in a log, without their locations in LiteRT's source code."""
    errors = (
        re.sub(r"ERROR:|\[\S+:\d+\]|\S+\.(?:cc|h):\d+", "", line).strip(" .") for line in _ERROR_LINE.findall(log)
    )
    return list(dict.fromkeys(filter(None, errors)))


def _dynamic_tensor(log: str) -> int | None:
    """Returns the index of the dynamic-sized tensor that the log reports, -1 if that is unknown, or None if none is."""
    found = re.search(r"tensor#(-?\d+) is a dynamic-sized tensor", log)
    return int(found[1]) if found else None
