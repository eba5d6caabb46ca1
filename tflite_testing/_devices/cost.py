"""Measures what a call of a model costs: instructions and heap on the emulated Arm CPU, and latency on a real machine.

A count is that of a *warm* call, which follows another at the same shapes, with XNNPACK on one thread. The first call
also prepares kernels, and idle threads spin. Call any function that takes a model in the device's worker.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tflite_testing._core.errors import Crash, ModelError, RequestError
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Tensors, numpy_dtype
from tflite_testing._devices.machines import Arm64, Machine
from tflite_testing._devices.remote.device import AgentModel, probe_model
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.cutting import PART, Cutter
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op

# Latency is measured until the calls or the seconds are used up, but on at least the minimum number of calls.
_TIMING = {"warm_up_calls": 3, "min_calls": 10, "max_calls": 200, "seconds": 5}


@dataclass(frozen=True)
class CallCost:
    """The instructions of a warm call, and the heap that the loaded model holds after it, without the file itself."""

    instructions: int
    heap_bytes: int


@dataclass(frozen=True)
class Latency:
    """The times of repeated calls, in milliseconds: the median, and the 10th and 90th percentiles."""

    median: float
    low: float
    high: float
    calls: int


def counting_device(options: DeviceOptions) -> Arm64:
    """Returns the emulated Arm CPU. Raises RequestError on an Arm machine, which runs LiteRT natively."""
    if not (device := Arm64(options)).counts_instructions:
        raise RequestError(
            "Instructions and heap are measured under QEMU, on Linux x86-64. Run this on such a machine."
        )
    return device


def load_to_count(device: Arm64, model: Flatbuffer) -> AgentModel:
    """Loads a model on one thread, after a tiny one that makes LiteRT allocate what it keeps for the whole process."""
    device = device.changed(options=replace(device.options, num_threads=1))
    _cost_of_least_call(device)
    return device.load(model)


def _cost_of_least_call(device: Arm64) -> CallCost:
    loaded, inputs = device.load(probe_model()), {"x": np.ones((1, 4), np.float32)}
    loaded.invoke(DEFAULT_SIGNATURE, inputs)
    return cost_of_next_call(loaded, DEFAULT_SIGNATURE, inputs)


def cost_of_next_call(loaded: AgentModel, key: str, inputs: Tensors) -> CallCost:
    """Repeats the last call of a signature, which had these inputs, and returns its cost."""
    measured = loaded.repeat(key, inputs)
    return CallCost(measured["instructions"], max(measured["heap_bytes"], 0))


def count_call(device: Arm64, model: Flatbuffer, key: str, inputs: Tensors) -> CallCost:
    """Loads a model, and returns the cost of a warm call with these inputs."""
    loaded = load_to_count(device, model)
    loaded.invoke(key, inputs)
    return cost_of_next_call(loaded, key, inputs)


def count_ops(device: Arm64, model: Flatbuffer, key: str, inputs: Tensors) -> dict[Op, int]:
    """Returns the instructions of each op of a signature, when it runs alone on the values that it gets in the model.

    The counts leave out the overhead of a call. They add up only roughly to the whole, in which XNNPACK can fuse ops.
    An op that cannot run alone is left out. A loop or a branch includes the ops that it calls.
    """
    device, entry = device.changed(options=replace(device.options, num_threads=1)), model.entries[key]
    cutter, values = Cutter(model, entry.subgraph), {entry.inputs[name]: value for name, value in inputs.items()}
    last_readers = {index: op for op in model.ops(entry.subgraph) for index in op.inputs}
    counts, overhead = {}, _cost_of_least_call(device).instructions
    for op in model.ops(entry.subgraph):
        if results := cutter.results(op):
            with contextlib.suppress(ModelError, Crash):
                count, outputs = _count_op(device, cutter, op, results, values)
                counts[op] = max(count - overhead, 0)
                values |= outputs
        for index in op.inputs:
            if last_readers[index] == op:
                values.pop(index, None)
    return counts


def _count_op(
    device: Arm64, cutter: Cutter, op: Op, results: list[int], values: Mapping[int, np.ndarray]
) -> tuple[int, dict[int, np.ndarray]]:
    """Returns an op's instructions and outputs. An input that is not in `values` is filled with ones."""
    inputs = {}
    for index in cutter.inputs([op]):
        tensor = cutter.model.tensor(op.subgraph, index)
        is_known = index in values
        inputs[str(index)] = values[index] if is_known else np.ones(tensor.stored_shape, numpy_dtype(tensor.dtype))
    loaded = device.load(cutter.cut([op], results))
    outputs = loaded.invoke(PART, inputs)
    return cost_of_next_call(loaded, PART, inputs).instructions, {int(name): value for name, value in outputs.items()}


def time_next_calls(loaded: AgentModel, key: str, inputs: Tensors) -> Latency:
    """Repeats the last call of a signature on a user's machine, and returns the times by that machine's own clock."""
    assert isinstance(loaded.device, Machine)
    calls = _TIMING["warm_up_calls"] + _TIMING["min_calls"]
    seconds = loaded.repeat(key, inputs, _TIMING, calls)["seconds"]
    median, low, high = (1000 * np.percentile(seconds, [50, 10, 90])).tolist()
    return Latency(median, low, high, len(seconds))
