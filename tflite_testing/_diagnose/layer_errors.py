"""How the error of a sound quantized model grows from layer to layer. It costs one call of each form, and no search."""

import contextlib
from dataclasses import replace

from tflite_testing._core.errors import Crash, Killed, ModelError, RequestError
from tflite_testing._core.results import LayerError
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._diagnose.case import FailingCase, FailingGraph, record_activations
from tflite_testing._diagnose.context import failing_case
from tflite_testing._diagnose.distance import noise_ratio
from tflite_testing._reference.binding import bind
from tflite_testing._run.session import Check, Session
from tflite_testing._tflite.alignment import counterparts
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers.child import WorkerError

_BYTES_OF_A_VALUE = 8  # On both sides together.


def errors_by_layer(session: Session, check: Check, float_model: Flatbuffer) -> tuple[LayerError, ...]:
    """On the first sample, with builtin kernels. Empty if that cannot be had."""
    schedule, model = check.reference.schedule, check.model
    case = failing_case(check, schedule.up_to(next(schedule.calls())), [])
    values = sum(one.stored_size for op in model.all_ops() for one in model.tensors_of(op, op.outputs))
    if values * _BYTES_OF_A_VALUE <= case.budget.memory_bytes:
        device = BuiltinKernels(check.device.options)
        with contextlib.suppress(Crash, Killed, WorkerError, ModelError, RequestError):
            worker = session.worker_for(device)
            return worker.call(_measure, case, float_model, device, timeout=case.budget.seconds)
    return ()


def _measure(case: FailingCase, float_model: Flatbuffer, device: BuiltinKernels) -> tuple[LayerError, ...]:
    signature = case.link.reference
    binding = bind({signature.key: signature}, float_model.signatures(), all_outputs=False, resize=True)
    cases = case, replace(case, model=float_model, link=binding.links[signature.key])
    ours, theirs = map(FailingGraph, cases)
    actual, expected = (record_activations(one, device) for one in cases)
    inputs = {index: theirs.inputs[name] for name, index in ours.inputs.items()}
    others = counterparts((case.model, float_model), (ours.subgraph, theirs.subgraph), inputs)
    errors = []
    for op in (op for op in ours.ops if op.code.name not in ("QUANTIZE", "DEQUANTIZE")):
        for tensor in (one for one in op.outputs if one in actual and others.get(one) in expected):
            value, clean = ours.real(tensor, actual[tensor]), theirs.real(others[tensor], expected[others[tensor]])
            if value.dtype.kind == "f" and value.shape == clean.shape:
                errors.append(LayerError(op.index, op.code.name, ours.layer(op), noise_ratio(value, clean)))
    return tuple(errors)
