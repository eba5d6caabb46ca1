"""Measures how the error of a passing quantized model grows from layer to layer.

There is no search: this costs one call of the quantized model and one of the float model.
"""

import contextlib
from dataclasses import replace

from tflite_testing._core.binding import bind
from tflite_testing._core.results import LayerError
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._diagnose.case import FailingCase, FailingGraph, record_activations
from tflite_testing._diagnose.context import WORKER_CALL_ERRORS, failing_case
from tflite_testing._diagnose.distance import noise_ratio
from tflite_testing._diagnose.noise_simulation import CONVERSIONS
from tflite_testing._run.session import Check, Session
from tflite_testing._tflite.alignment import counterparts
from tflite_testing._tflite.flatbuffer import Flatbuffer

_BYTES_OF_A_VALUE = 8  # In both models together.


def errors_by_layer(session: Session, check: Check, float_model: Flatbuffer) -> tuple[LayerError, ...]:
    """Returns each layer's noise ratio against the float model, measured on the first sample with builtin kernels.

    Returns nothing if the tensors would exceed the memory budget, or if either model fails to run.
    """
    schedule, model = check.reference.schedule, check.model
    case = failing_case(check, schedule.up_to(next(schedule.calls())), [])
    values = sum(tensor.stored_size for op in model.all_ops() for tensor in model.tensors_of(op, op.outputs))
    if values * _BYTES_OF_A_VALUE <= case.budget.memory_bytes:
        device = BuiltinKernels(check.device.options)
        with contextlib.suppress(*WORKER_CALL_ERRORS):
            worker = session.worker_for(device)
            return worker.call(_measure, case, float_model, device, timeout=case.budget.seconds)
    return ()


def _measure(case: FailingCase, float_model: Flatbuffer, device: BuiltinKernels) -> tuple[LayerError, ...]:
    signature = case.link.reference
    binding = bind({signature.key: signature}, float_model.signatures(), all_outputs=False, resize=True)
    float_case = replace(case, model=float_model, link=binding.links[signature.key])
    graph, float_graph = FailingGraph(case), FailingGraph(float_case)
    actual, expected = record_activations(case, device), record_activations(float_case, device)
    inputs = {index: float_graph.inputs[name] for name, index in graph.inputs.items()}
    in_float = counterparts((case.model, float_model), (graph.subgraph, float_graph.subgraph), inputs)
    errors = []
    for op in graph.ops:
        for tensor in op.outputs:
            if op.code.name in CONVERSIONS or tensor not in actual or in_float.get(tensor) not in expected:
                continue
            value = graph.as_real(tensor, actual[tensor])
            clean = float_graph.as_real(in_float[tensor], expected[in_float[tensor]])
            if value.dtype.kind == "f" and value.shape == clean.shape:
                errors.append(LayerError(op.index, op.code.name, graph.layer(op), noise_ratio(value, clean)))
    return tuple(errors)
