"""Finds the op at which a delegate leaves the builtin kernels. Runs in the runtime's worker.

A delegate hides its inner tensors, and exposing them all would undo the fusions in which its faults often lie. So
the model is cut in two: the head runs on the delegate, the tail on builtin kernels, and bisection finds the shortest
head that spoils the outputs.
"""

import bisect
import functools
from collections.abc import Collection

import numpy as np

from tflite_testing._base.results import WrongOp
from tflite_testing._base.tensors import Tensors
from tflite_testing._debug.diagnosis.case import CannotTell, FailingCase, FailingGraph
from tflite_testing._debug.diagnosis.distance import ROUND_OFF, output_error, relative_error
from tflite_testing._devices.protocol import Device
from tflite_testing._model.cutting import PART, Cutter
from tflite_testing._model.layer_names import layer_of_tensor

_Values = dict[int, np.ndarray]


def find_delegate_fault(
    case: FailingCase, suspect: Device, builtin_kernels: Device, builtin_outputs: Tensors
) -> WrongOp:
    stretches = _Stretches(case)
    model, ops = stretches.model, stretches.ops
    difference = output_error(case.actual, builtin_outputs, case.wrong_outputs)

    @functools.cache
    def spoils(last: int) -> bool:
        values = stretches.run(last + 1, len(ops), builtin_kernels, stretches.head(last + 1, suspect))
        outputs = {name: model.real(tensor, values[tensor]) for name, tensor in model.outputs.items()}
        return output_error(outputs, builtin_outputs, outputs) >= difference / 2

    index = bisect.bisect_left(range(len(ops)), True, key=spoils)
    if index == len(ops):
        raise CannotTell("the difference did not come back when the model was run in parts")

    def error(stop: int, tensors: Collection[int]) -> float:
        delegated, builtin = (stretches.head(stop, device) for device in (suspect, builtin_kernels))
        pairs = [(model.real(t, delegated[t]), model.real(t, builtin[t])) for t in tensors if t in builtin]
        return max((relative_error(*pair) for pair in pairs), default=0.0)

    op = ops[index]
    error_in, error_out = error(index, op.inputs), error(index + 1, op.outputs)
    if error_out <= ROUND_OFF:
        raise CannotTell(f"from Op#{index} {op.code.name} on, later ops amplify a difference that is only round-off")
    layer = layer_of_tensor(model.tensors[op.outputs[0]].name, op.code.name)
    return WrongOp(op.subgraph, index, op.code.name, layer, error_in, error_out)


class _Stretches:
    """Runs stretches of the failing signature's ops as models of their own."""

    def __init__(self, case: FailingCase) -> None:
        self.model = FailingGraph(case)
        self.ops = self.model.flatbuffer.ops(self.model.subgraph)
        self._cutter = Cutter(case.model, self.model.subgraph)
        self._inputs = {
            tensor: self.model.stored(tensor, case.inputs[name]) for name, tensor in self.model.inputs.items()
        }

    def head(self, stop: int, device: Device) -> _Values:
        return self.run(0, stop, device, self._inputs)

    def run(self, start: int, stop: int, device: Device, known: _Values) -> _Values:
        """Adds to the known tensors those results of ops[start:stop] that are still needed afterwards."""
        stretch = self.ops[start:stop]
        needed = {tensor for op in self.ops[stop:] for tensor in op.inputs} | set(self.model.outputs.values())
        inputs = sorted(known.keys() & {tensor for op in stretch for tensor in op.inputs})
        outputs = sorted(needed & {tensor for op in stretch for tensor in op.outputs})
        if not outputs:
            return known
        loaded = device.load(self._cutter.cut(start, stop, inputs, outputs))
        results = loaded.invoke(PART, {str(tensor): known[tensor] for tensor in inputs})
        return known | {int(name): value for name, value in results.items()}
