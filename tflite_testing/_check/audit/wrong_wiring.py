"""Finds the op at which a quantized model, run in float, leaves its float model. This runs in a worker."""

import contextlib
from collections import defaultdict

import numpy as np

from tflite_testing._base.errors import ModelError
from tflite_testing._base.tensors import Tensors
from tflite_testing._check.audit.fault import AuditFault
from tflite_testing._compare.thresholds import RELATIVE_TOLERANCE
from tflite_testing._compare.values import finite_magnitude, largest, largest_error
from tflite_testing._devices.protocol import Device
from tflite_testing._model.flatbuffer import Flatbuffer, Op
from tflite_testing._model.in_float import readers
from tflite_testing._reference.binding import Link, bind


def find_wrong_wiring(
    device: Device, model: Flatbuffer, rewritten: Flatbuffer, float_model: Flatbuffer, link: Link, inputs: Tensors
) -> AuditFault | None:
    """The first op whose result the float model has nowhere, and after which the two never meet again."""
    ours = _tensors(device, rewritten, link, inputs)
    binding = bind({link.reference.key: link.reference}, float_model.signatures(), all_outputs=False, resize=True)
    if not binding.runnable:
        return None
    by_size = defaultdict(list)
    for value in _tensors(device, float_model, binding.links[link.reference.key], inputs).values():
        by_size[value.size].append(value.ravel())
    entry = model.entries[link.model_key]
    wanted = {entry.outputs[spec.name] for spec in link.outputs.values()}
    fault = None
    for op in reversed(readers(model, entry.subgraph)[1:]):
        for index in wanted.intersection(op.outputs) & ours.keys():
            value = ours[index].ravel()
            error = min((largest_error(other, value) for other in by_size[value.size]), default=np.inf)
            if error > RELATIVE_TOLERANCE * (size := largest(finite_magnitude(value))):
                wanted.update(op.inputs)
                fault = AuditFault(op, _describe(model, op, index, error), error / (size or 1))
    return fault


def _tensors(device: Device, model: Flatbuffer, link: Link, inputs: Tensors) -> dict[int, np.ndarray]:
    loaded, entry = device.load(model, keep_tensors=True), model.entries[link.model_key]
    link.invoke(loaded.invoke, inputs)
    found = {}
    for index in (*entry.inputs.values(), *(index for op in model.ops(entry.subgraph) for index in op.outputs)):
        if model.tensor(entry.subgraph, index).dtype not in ("resource", "variant", "string"):
            with contextlib.suppress(ModelError):  # An op need not fill an output that nothing reads.
                found[index] = loaded.tensor(entry.subgraph, index)
    return found


def _describe(model: Flatbuffer, op: Op, index: int, error: float) -> str:
    tensor = model.tensor(op.subgraph, index)
    distance = f"{error / tensor.scales[0]:.3g} steps" if tensor.is_quantized else f"{error:.3g}"
    how = f"is {distance} from the nearest tensor" if np.isfinite(error) else "is like no tensor"
    return (
        f"is wired wrongly, or has a wrong unquantized constant: run in float, its result {tensor.name} (T#{index}) "
        f"{how} of the float model."
    )
