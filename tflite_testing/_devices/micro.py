"""Runs models on TFLite Micro, built for the host with its reference kernels."""

import bisect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tflite_testing._core.errors import Crash, ModelError, Unsupported
from tflite_testing._core.results import UnsupportedOp
from tflite_testing._core.tensors import Tensors, numpy_dtype
from tflite_testing._devices.protocol import RunFacts
from tflite_testing._devices.remote.device import AgentDevice, AgentModel, Launch, find_unsupported_ops
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.cutting import PART
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._workers.runtimes.install import REINSTALL, python_command, runtime_folder, set_up_runtime

# A large arena costs nothing, since unused pages are never touched. From the minimum size on, malloc returns fresh
# pages. These hold zeros, as a static array does, so a kernel that reads uninitialized memory is deterministic.
_MIN_ARENA_BYTES, _MAX_ARENA_BYTES, _ARENA_BYTES_PER_VALUE = 1 << 26, (1 << 31) - 1, 32
_UNINFORMATIVE_LINE = re.compile(
    r"\[RecordingMicroAllocator\]|Failed to get registration|Node \S+ \(number \d+\) failed"
)


class Micro(AgentDevice):
    """TFLite Micro, which takes every shape from the file, so each dynamic dimension is 1."""

    name, title = "micro", "TFLite Micro"
    needs = "the tflite-micro package"
    resizes = False
    runs_flex = True  # It cannot, but this way Flex ops are listed together with the other unsupported ops.
    hardware = "reference kernels, built for this host"
    macs_per_second = 7e8

    def __init__(self, options: DeviceOptions | None = None) -> None:
        super().__init__(options)
        self._folder = runtime_folder(self.name, self.options.targets.device_runtimes)

    def set_up(self) -> None:
        set_up_runtime(self.name, self.options.targets.device_runtimes)

    def launch(self) -> Launch:
        backend = "tflite_testing._devices.remote.micro_backend"
        return Launch(self.title, tuple(python_command(self._folder)), backend, REINSTALL.format(self._folder))

    def settings(self, model: Flatbuffer) -> dict[str, Any]:
        graph = model.root.Subgraphs(0)
        positions = {
            "inputs": list(map(graph.Inputs, range(graph.InputsLength()))),
            "outputs": list(map(graph.Outputs, range(graph.OutputsLength()))),
        }
        values = sum(tensor.stored_size for tensor in model.all_tensors())
        arena_bytes = min(_MIN_ARENA_BYTES + _ARENA_BYTES_PER_VALUE * values, _MAX_ARENA_BYTES)
        return super().settings(model) | {"positions": positions, "arena_bytes": arena_bytes}

    def load(self, model: Flatbuffer, keep_tensors: bool = False) -> "MicroModel":
        return MicroModel(self, model)

    def list_unsupported_ops(self, model: Flatbuffer) -> list[UnsupportedOp]:
        """Returns the unsupported ops, by loading and running each alone: some kernels check types only when run."""
        return find_unsupported_ops(model, model.all_ops(), self._unsupported_reason)

    def _unsupported_reason(self, part: Flatbuffer, op: Op) -> str | None:
        """Loads and runs a one-op model, and returns TFLite Micro's reason for not supporting the op, or None."""
        try:
            loaded = self.load(part)
            # Ones are valid as sizes, divisors and most indices.
            specs = loaded.signatures[PART].inputs.items()
            shapes = {name: [size or 1 for size in spec.shape or ()] for name, spec in specs}
            loaded.invoke(PART, {name: np.ones(shapes[name], numpy_dtype(spec.dtype)) for name, spec in specs})
        except _MicroError as failure:
            is_from_op = failure.kernel in (op.code.name, None) or op.code.custom
            is_from_values = failure.action == "run" and not re.search(r"(?i)support|type", failure.said)
            return failure.said if is_from_op and not is_from_values else None
        except (ModelError, Crash):  # The synthetic inputs may be the cause.
            pass
        return None


class _MicroError(Unsupported):
    """An error that TFLite Micro reported while it loaded or ran a model."""

    kernel: str | None = None  # The op type that failed. It may be one that only unpacks another op's weights.


class MicroModel(AgentModel):
    """A model on TFLite Micro, which can also measure the arena that it needs."""

    _last_call: tuple[str, Tensors] | None = None  # The last call that succeeded.

    def compute(self, key: str, inputs: Tensors) -> Tensors:
        if self.model.entries[key].subgraph:
            first = [other for other, entry in self.model.entries.items() if not entry.subgraph]
            raise Unsupported(
                "run",
                f"TFLite Micro runs only a model's first signature, so it cannot run {key}. "
                f"Convert a separate model for each signature, or test only the first, with signatures = {first}.",
            )
        outputs = super().compute(key, inputs)
        self._last_call = key, inputs
        return outputs

    def facts(self) -> RunFacts:
        """Returns the run's facts, with the smallest arena size if a call has succeeded."""
        return replace(super().facts(), arena_bytes=self._last_call and self._smallest_arena(self._last_call))

    def quick_facts(self) -> RunFacts:
        return super().facts()

    def _smallest_arena(self, call: tuple[str, Tensors]) -> int:
        """Searches for the smallest arena, in bytes, in which the model can load and make the given call.

        The size that TFLite Micro reports is too small: it omits the temporary memory for loading and running ops.
        """
        reported = re.search(r"Arena allocation total (\d+) bytes", self.log)
        default_size = self._settings["arena_bytes"]

        def suffices(size: int, with_call: bool) -> bool:
            self._settings["arena_bytes"] = size
            try:
                self._load()
                if with_call:
                    self.compute(*call)
            except (ModelError, Crash):  # TFLite Micro may crash when the arena is too small.
                return False
            return True

        try:
            # A call costs far more than loading, and seldom needs more memory.
            size_to_load = _smallest_size(
                lambda size: suffices(size, False), int(reported[1]) if reported else 1, default_size
            )
            return _smallest_size(
                lambda size: size >= size_to_load and suffices(size, True), size_to_load, default_size
            )
        finally:
            self._settings["arena_bytes"] = default_size
            self._load()

    def explain(self, action: str, error: str, log: str) -> ModelError:
        lines = [line.strip() for line in log.splitlines() if line.strip() and not _UNINFORMATIVE_LINE.match(line)]
        reason = re.sub(r"\S+\.(?:cc|h):\d+ ", "", " ".join(lines[:2])) or error
        reason = re.sub(r"Didn't find op for builtin opcode.*", "it has no such op", reason)
        if re.search(r"registration from op code CUSTOM", log):
            reason = "it has no such op"
        node = re.search(r"Node (\S+) \(number (\d+)\) failed|builtin opcode '(\w+)'", log)
        where = f" at {node[1] or node[3]}" if node else ""
        failure = _MicroError("run", f"TFLite Micro could not {action} the model{where}: {reason}", reason, action)
        failure.kernel = node and (node[1] or node[3])
        return failure


def _smallest_size(suffices: Callable[[int], bool], guess: int, limit: int) -> int:
    """Returns the smallest size up to `limit` for which `suffices` is true, in few tries if it is near `guess`."""
    too_small, enough, step, size = 0, limit, 1, guess
    while too_small < size < enough:  # Take growing steps away from the guess, until one passes the answer.
        if suffices(size):
            enough, size = size, size - step
        else:
            too_small, size = size, size + step
        step *= 16
    return bisect.bisect_left(range(enough), True, lo=too_small + 1, key=suffices)
