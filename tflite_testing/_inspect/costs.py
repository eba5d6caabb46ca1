"""Measures a model's instructions, heap and latency on synthetic inputs, for `analyze` and for a contract's limits."""

import functools
from dataclasses import dataclass
from typing import Any

from tflite_testing._core.errors import Crash, ModelError, RequestError
from tflite_testing._core.prose import counted, first_few, one_line
from tflite_testing._devices.cost import (
    CallCost,
    Latency,
    cost_of_next_call,
    count_ops,
    counting_device,
    load_to_count,
    time_next_calls,
)
from tflite_testing._devices.machines import Arm64, Machine
from tflite_testing._devices.table import find_devices
from tflite_testing._inspect.contract import CheckResult
from tflite_testing._inspect.device_trial import describe_failure, invoke_with_synthetic_inputs, prepare_device
from tflite_testing._inspect.shapes import BRANCHING, REPEATING
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import label_with_layer
from tflite_testing._workers.pool import Workers

_COSTLIEST_SHOWN = 10
_MAY_VARY = "The model has loops or branches, so other inputs than ones and zeros may cost more."


class CannotMeasure(Exception):
    """The model's cost is unknown. The message says why."""


@dataclass(frozen=True)
class ArmCost:
    """The cost of each signature on one emulated core."""

    cpu: str
    by_signature: dict[str, CallCost]

    @property
    def costliest(self) -> str:
        """The key of the signature with the most instructions."""
        return max(self.by_signature, key=lambda key: self.by_signature[key].instructions)

    @property
    def instructions(self) -> int:
        return self.by_signature[self.costliest].instructions

    @property
    def heap_bytes(self) -> int:
        return max(cost.heap_bytes for cost in self.by_signature.values())

    def describe_call(self) -> str:
        return f"one call{f' of {self.costliest}' if len(self.by_signature) > 1 else ''} on a {self.cpu}"


class CostMeter:
    """Measures one model on the emulated Arm CPU. Each figure is measured once, when it is first needed."""

    def __init__(self, model: Flatbuffer, workers: Workers, options: DeviceOptions) -> None:
        self.model, self._workers, self._options = model, workers, options

    @functools.cached_property
    def cost(self) -> ArmCost:
        """The cost of each signature. Raises CannotMeasure if the model does not run, or has no fixed cost."""
        _require_fixed_shapes(self.model)
        return ArmCost(self._device.cpu, _run(self._workers, self._device, _count_signatures, self.model))

    @functools.cached_property
    def by_op(self) -> dict[Op, int]:
        """The instructions of each op of the costliest signature, most first."""
        counts = _run(self._workers, self._device, _count_signature_ops, self.model, self.cost.costliest)
        return dict(sorted(counts.items(), key=lambda item: -item[1]))

    def costliest_lines(self) -> list[str]:
        """Returns a table row for each of the ops with the most instructions."""
        whole, shown = max(sum(self.by_op.values()), 1), list(self.by_op.items())[:_COSTLIEST_SHOWN]
        width = len(f"{max(self.by_op.values(), default=0):,}")
        return [f"{count:>{width},}  {count / whole:>4.0%}  {label_with_layer(self.model, op)}" for op, count in shown]

    @functools.cached_property
    def _device(self) -> Any:
        return prepare_device(counting_device(self._options), self.model, self._workers)


def _require_fixed_shapes(model: Flatbuffer) -> None:
    """Raises CannotMeasure if an input has a dynamic dimension other than its batch, which counts as 1."""
    inputs = [spec for signature in model.signatures().values() for spec in signature.inputs.values()]
    if names := [spec.name for spec in inputs if spec.shape in (None, (None,)) or None in (spec.shape or ())[1:]]:
        raise CannotMeasure(
            f"It depends on the size of {first_few(names, 4)}. "
            "Convert the model at the shape that you deploy, with input_layer_shape."
        )


def _run(workers: Workers, device: Any, function: Any, *arguments: Any) -> Any:
    try:
        return workers.worker(device.name).call(function, device, *arguments, timeout=device.timeout)
    except (ModelError, Crash) as error:
        raise CannotMeasure(describe_failure(device, error, "ran")) from None


def _count_signatures(device: Arm64, model: Flatbuffer) -> dict[str, CallCost]:
    """Calls each signature on one loaded model, so that the last heap is that of an app which uses them all."""
    loaded = load_to_count(device, model)
    return {key: cost_of_next_call(loaded, key, invoke_with_synthetic_inputs(loaded, key)) for key in model.entries}


def _count_signature_ops(device: Arm64, model: Flatbuffer, key: str) -> dict[Op, int]:
    return count_ops(device, model, key, invoke_with_synthetic_inputs(device.load(model), key))


def _time_signatures(device: Machine, model: Flatbuffer) -> dict[str, Latency]:
    loaded = device.load(model)
    return {key: time_next_calls(loaded, key, invoke_with_synthetic_inputs(loaded, key)) for key in model.entries}


def _caveats(model: Flatbuffer) -> tuple[str, ...]:
    return (_MAY_VARY,) if any(op.code.builtin in (*BRANCHING, *REPEATING) for op in model.all_ops()) else ()


def max_instructions(meter: CostMeter, limit: int) -> CheckResult:
    """Checks the instructions of the costliest signature. A failure lists the costliest ops."""
    try:
        count = meter.cost.instructions
        details = (*(meter.costliest_lines() if count > limit else ()), *_caveats(meter.model))
    except CannotMeasure as reason:
        return CheckResult(False, "the instructions cannot be counted", (str(reason),))
    headline = f"{meter.cost.describe_call()} takes {counted(count, 'instruction')}, and the limit is {limit:,}"
    return CheckResult(count <= limit, headline, details, count)


def max_heap_bytes(meter: CostMeter, limit: int) -> CheckResult:
    """Checks the heap that the loaded model holds after a call of each signature."""
    try:
        heap = meter.cost.heap_bytes
    except CannotMeasure as reason:
        return CheckResult(False, "the heap cannot be measured", (str(reason),))
    headline = f"the model holds {counted(heap, 'byte')} of heap on a {meter.cost.cpu}, and the limit is {limit:,}"
    return CheckResult(heap <= limit, headline, _caveats(meter.model), heap)


def machines_to_time(options: DeviceOptions) -> list[Machine]:
    """Returns the user's own machines. Raises RequestError if there is none."""
    if machines := [device for device in find_devices(options, defaults=()) if isinstance(device, Machine)]:
        return machines
    raise RequestError(
        "max_latency_ms needs real hardware, since an emulator's time says nothing. Add a tflite_device to devices "
        "(--device_command), or limit max_instructions instead."
    )


def max_latency_ms(model: Flatbuffer, limit: float, workers: Workers, options: DeviceOptions) -> CheckResult:
    """Checks the median time of each signature on each of the user's machines."""
    timed: dict[str, Latency] = {}
    try:
        _require_fixed_shapes(model)
        for machine in machines_to_time(options):
            latencies = _run(workers, prepare_device(machine, model, workers), _time_signatures, model)
            for key, latency in latencies.items():
                timed[f"one call{f' of {key}' if len(latencies) > 1 else ''} on {machine.phrase}"] = latency
    except CannotMeasure as reason:
        return CheckResult(False, "the latency cannot be measured", (str(reason),))
    call, slowest = max(timed.items(), key=lambda item: item[1].median)
    details = [
        f"{name}: median {latency.median:.3g} ms, and {latency.low:.3g} to {latency.high:.3g} ms from the 10th to the "
        f"90th percentile of {latency.calls} calls"
        for name, latency in timed.items()
    ]
    if slowest.low <= limit < slowest.high:
        details.append("The limit is within that spread, so the result may change from run to run.")
    headline = f"{call} takes {slowest.median:.3g} ms, and the limit is {limit:g}"
    return CheckResult(slowest.median <= limit, headline, (*details, *_caveats(model)), slowest.median)


def render_cost(meter: CostMeter) -> str:
    """Formats the section that `analyze --instructions` adds to the text format."""
    cost = meter.cost
    lines = [f"Instructions for {cost.describe_call()}: {cost.instructions:,}", f"Heap: {cost.heap_bytes:,} bytes"]
    if len(cost.by_signature) > 1:
        lines += ["  By signature", *(f"    {key}: {call.instructions:,}" for key, call in cost.by_signature.items())]
    lines += ["  Costliest ops, each run alone", *(f"    {row}" for row in meter.costliest_lines())]
    return "\n".join(map(one_line, [*lines, *_caveats(meter.model)]))


def describe_cost(meter: CostMeter) -> dict[str, Any]:
    """Returns the field `cost` that `analyze --instructions` adds to the JSON format."""
    cost = meter.cost
    return {
        "cpu": cost.cpu,
        "instructions": cost.instructions,
        "heap_bytes": cost.heap_bytes,
        "by_signature": {key: call.instructions for key, call in cost.by_signature.items()},
        "by_op": [{"subgraph": op.subgraph, "index": op.index, "instructions": n} for op, n in meter.by_op.items()],
    }
