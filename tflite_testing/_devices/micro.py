"""TFLite Micro, as a host build with its reference kernels."""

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
from tflite_testing._devices.remote.device import AgentDevice, AgentModel, Launch, try_each
from tflite_testing._devices.runtimes.install import REINSTALL, python_command, runtime_folder, set_up_runtime
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.cutting import PART
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op

# Pages that are not used are never touched. From this size on malloc gives fresh ones, which hold zeros as a static
# array does, so a kernel that reads what it never wrote does the same in every run.
_LEAST_ARENA_BYTES, _MOST_ARENA_BYTES, _ARENA_BYTES_PER_VALUE = 1 << 26, (1 << 31) - 1, 32
_BOOKKEEPING = re.compile(r"\[RecordingMicroAllocator\]|Failed to get registration|Node \S+ \(number \d+\) failed")


class Micro(AgentDevice):
    name, title = "micro", "TFLite Micro"
    needs = "the tflite-micro package"
    resizes = False
    runs_flex = True  # It does not, but lists them with all else that it lacks.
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
        places = {
            "inputs": list(map(graph.Inputs, range(graph.InputsLength()))),
            "outputs": list(map(graph.Outputs, range(graph.OutputsLength()))),
        }
        values = sum(one.stored_size for one in model.all_tensors())
        arena_bytes = min(_LEAST_ARENA_BYTES + _ARENA_BYTES_PER_VALUE * values, _MOST_ARENA_BYTES)
        return super().settings(model) | {"places": places, "arena_bytes": arena_bytes}

    def load(self, model: Flatbuffer, keep_tensors: bool = False) -> "MicroModel":
        return MicroModel(self, model)

    def refusals(self, model: Flatbuffer) -> list[UnsupportedOp]:
        """Each op is called too, since some kernels look at their types only then."""
        return try_each(model, model.all_ops(), self._objection)

    def _objection(self, part: Flatbuffer, op: Op) -> str | None:
        try:
            loaded = self.load(part)
            # Ones are valid as sizes, divisors and most indices.
            specs = loaded.signatures[PART].inputs.items()
            shapes = {name: [size or 1 for size in spec.shape or ()] for name, spec in specs}
            loaded.invoke(PART, {name: np.ones(shapes[name], numpy_dtype(spec.dtype)) for name, spec in specs})
        except _Rejection as rejection:
            is_its_own = rejection.kernel in (op.code.name, None) or op.code.custom
            is_for_values = rejection.action == "run" and not re.search(r"(?i)support|type", rejection.said)
            return rejection.said if is_its_own and not is_for_values else None
        except (ModelError, Crash):  # The made-up inputs may be the cause.
            pass
        return None


class _Rejection(Unsupported):
    kernel: str | None = None  # The op at which it stopped, which may only unpack another's weights.


class MicroModel(AgentModel):
    _last_call: tuple[str, Tensors] | None = None  # That succeeded.

    def compute(self, key: str, inputs: Tensors) -> Tensors:
        if self.model.entries[key].subgraph:
            first = [other for other, entry in self.model.entries.items() if not entry.subgraph]
            raise Unsupported(
                "run",
                f"TFLite Micro knows no signatures, and runs only a model's first, not {key}. "
                f"Convert a model for each, or test only that one, with signatures = {first}.",
            )
        outputs = super().compute(key, inputs)
        self._last_call = key, inputs
        return outputs

    def facts(self) -> RunFacts:
        """The arena is known only once a call has succeeded."""
        return replace(super().facts(), arena_bytes=self._last_call and self._least_arena(self._last_call))

    def quick_facts(self) -> RunFacts:
        return super().facts()

    def _least_arena(self, call: tuple[str, Tensors]) -> int:
        """Searches for the smallest arena in which the model loads and makes that call.

        The size that TFLite Micro reports leaves out the memory that it needs only while it loads or runs an op.
        """
        reported = re.search(r"Arena allocation total (\d+) bytes", self.log)
        ample = self._settings["arena_bytes"]

        def suffices(size: int, with_call: bool) -> bool:
            self._settings["arena_bytes"] = size
            try:
                self._load()
                if with_call:
                    self.compute(*call)
            except (ModelError, Crash):  # It may crash when memory runs out.
                return False
            return True

        try:
            # A call costs far more than loading, and seldom needs more memory.
            loads = _least(lambda size: suffices(size, False), int(reported[1]) if reported else 1, ample)
            return _least(lambda size: size >= loads and suffices(size, True), loads, ample)
        finally:
            self._settings["arena_bytes"] = ample
            self._load()

    def explain(self, action: str, error: str, log: str) -> ModelError:
        lines = [line.strip() for line in log.splitlines() if line.strip() and not _BOOKKEEPING.match(line)]
        reason = re.sub(r"\S+\.(?:cc|h):\d+ ", "", " ".join(lines[:2])) or error
        reason = re.sub(r"Didn't find op for builtin opcode.*", "it has no such op", reason)
        if re.search(r"registration from op code CUSTOM", log):
            reason = "it has no such op"
        node = re.search(r"Node (\S+) \(number (\d+)\) failed|builtin opcode '(\w+)'", log)
        where = f" at {node[1] or node[3]}" if node else ""
        rejection = _Rejection("run", f"TFLite Micro could not {action} the model{where}: {reason}", reason, action)
        rejection.kernel = node and (node[1] or node[3])
        return rejection


def _least(suffices: Callable[[int], bool], guess: int, most: int) -> int:
    """Returns the least size up to `most` that suffices, in few tries if it is the guess or close to it."""
    too_small, enough, step, size = 0, most, 1, guess
    while too_small < size < enough:  # Ever longer steps away from the guess, until one passes the answer.
        if suffices(size):
            enough, size = size, size - step
        else:
            too_small, size = size, size + step
        step *= 16
    return bisect.bisect_left(range(enough), True, lo=too_small + 1, key=suffices)
