"""Warns of float16 overflow: runs a model on the host in float32, and finds the tensors that come near the limit."""

import contextlib
from collections.abc import Sequence

import numpy as np

from tflite_testing._compare.thresholds import FLOAT16_HEADROOM
from tflite_testing._compare.values import finite_magnitude, largest
from tflite_testing._core.binding import Link
from tflite_testing._core.calls import CallSequence
from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.findings import Fact
from tflite_testing._core.tensors import Tensors, as_real
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.protocol import Device, LoadedModel
from tflite_testing._inputs.schedule import FixedSchedule
from tflite_testing._reference.reference import Reference
from tflite_testing._run.session import Session
from tflite_testing._tflite.cutting import can_pass
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor
from tflite_testing._tflite.layer_names import label_with_layer
from tflite_testing._tflite.numerics import keeps_state
from tflite_testing._workers.child import WorkerObject

LARGEST_FLOAT16 = float(np.finfo(np.float16).max)

_Peaks = dict[tuple[int, int], float]  # Each tensor's largest magnitude, by subgraph and tensor index.


def has_real_values(tensor: Tensor) -> bool:
    """Returns whether a tensor holds real numbers: it is float32, or quantized with a single scale."""
    return tensor.dtype == "float32" or (can_pass(tensor) and tensor.spec().quantization is not None)


def role(op: Op, tensor: Tensor, model: Flatbuffer) -> str:
    """Returns what a tensor is to an op, for a message: "the result", "a constant" or "an input"."""
    is_constant = tensor.index in model.constants(op.subgraph)
    return "the result" if tensor.index in op.outputs else "a constant" if is_constant else "an input"


def find_overflow_risk(
    session: Session, device: Device, model: Flatbuffer, reference: Reference, sequences: Sequence[CallSequence]
) -> tuple[list[Fact], list[CallSequence]]:
    """Runs the call sequences on the host, and looks for tensors that come near the largest float16.

    Returns a warning if there is such a tensor, and the call sequence that takes an activation highest. Each list is
    empty or has one item.
    """
    host, schedule = BuiltinKernels(device.options), reference.schedule
    loaded, worker = WorkerObject(BuiltinKernels.load, (host, model, True)), session.worker_for(host)
    peaks, highest, worst = _Peaks(), LARGEST_FLOAT16 / FLOAT16_HEADROOM, list[CallSequence]()
    try:
        for sequence in sequences:
            calls = FixedSchedule({call: schedule.inputs(call) for call in sequence}, schedule.feedback)
            found = worker.call(_peaks, loaded, reference.binding.links, calls, timeout=host.timeout)
            peaks = {place: max(peaks.get(place, 0), found.get(place, 0)) for place in peaks.keys() | found}
            if (peak := max(found.values(), default=0)) > highest:
                highest, worst = peak, [sequence]
    except (ModelError, Crash):
        return [Fact("overflow_unknown")], worst
    return _warnings(model, peaks), worst


def _peaks(loaded: LoadedModel, links: dict[str, Link], schedule: FixedSchedule) -> _Peaks:
    """Runs one call sequence, and returns the largest finite magnitude of each input and activation."""
    model, peaks, latest = loaded.model, _Peaks(), dict[str, Tensors]()
    if keeps_state(model):
        loaded.reset()
    for call in schedule.sequence:
        link = links[call.signature]
        latest[call.signature] = link.invoke(loaded.invoke, schedule.fed_inputs(call, latest))
        entry = model.entries[link.model_key]
        for index in (*entry.inputs.values(), *(output for op in model.ops(entry.subgraph) for output in op.outputs)):
            if index >= 0 and has_real_values(tensor := model.tensor(entry.subgraph, index)):
                with contextlib.suppress(ModelError):  # An op may leave an unused output unallocated.
                    peak = largest(finite_magnitude(as_real(loaded.tensor(entry.subgraph, index), tensor.spec())))
                    peaks[entry.subgraph, index] = max(peak, peaks.get((entry.subgraph, index), 0))
    return peaks


def _warnings(model: Flatbuffer, peaks: _Peaks) -> list[Fact]:
    """Returns a warning about the first tensor, constants included, that comes near the largest float16."""
    near: dict[tuple[int, int], tuple[Op, Tensor, float]] = {}
    for op in model.all_ops():
        for tensor in model.tensors_of(op, op.inputs + op.outputs):
            is_constant = tensor.dtype == "float32" and tensor.index in model.constants(op.subgraph)
            stored = model.data(tensor.buffer).view(np.float32) if is_constant else None
            values = np.array(peaks.get((op.subgraph, tensor.index), 0)) if stored is None else stored
            if (peak := largest(finite_magnitude(values))) > LARGEST_FLOAT16 / FLOAT16_HEADROOM:
                near.setdefault((op.subgraph, tensor.index), (op, tensor, peak))
    if not near:
        return []
    op, tensor, peak = next(iter(near.values()))
    where = label_with_layer(model, op)
    return [Fact("near_overflow", role=role(op, tensor, model), op=where, peak=peak, others=len(near) - 1)]
