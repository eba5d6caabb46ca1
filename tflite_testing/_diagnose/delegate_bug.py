"""Finds the op at which a delegate leaves the builtin kernels. Runs in the runtime's worker.

A delegate hides its inner tensors, and exposing them all would undo the fusions in which its faults often lie. So
the model is cut in two: the head runs on the delegate, the tail on builtin kernels, and bisection finds the shortest
head that spoils the outputs. A second one finds how few ops before its last must run on the delegate too.
"""

import bisect
import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from tflite_testing._compare.values import finite_magnitude, largest
from tflite_testing._core.errors import ModelError
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import Cause, Diagnosis
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.protocol import Device
from tflite_testing._diagnose.case import CannotTell, FailingCase, FailingGraph, blame, op_list, wrong_shape
from tflite_testing._diagnose.distance import ROUND_OFF, UNRELATED, output_error, relative_error
from tflite_testing._run.headroom import LARGEST_FLOAT16, holds_reals, role
from tflite_testing._tflite.constants import Unauditable, stored_values
from tflite_testing._tflite.cutting import PART, Cutter
from tflite_testing._tflite.flatbuffer import Op, Tensor

_MOST_FUSED = 3  # If it takes more ops than this, their errors add up, and none is the wrong one.

_Values = dict[int, np.ndarray]

# Below the first, a value loses digits, and a GPU may take it for 0. Below half of the second, it is 0.
_SMALLEST_NORMAL, _SMALLEST = (
    float(one) for one in (np.finfo("f2").smallest_normal, np.finfo("f2").smallest_subnormal)
)


def find_delegate_fault(
    case: FailingCase, suspect: Device, builtin_kernels: Device, builtin_outputs: Tensors, cause: Cause
) -> Diagnosis:
    stretches = _Stretches(case, suspect, builtin_kernels)
    model, ops = stretches.model, stretches.model.ops
    difference = output_error(case.actual, builtin_outputs, case.wrong_outputs)

    def end_badly(stop: int, known: _Values) -> bool:
        try:
            values = stretches.run(stop, len(ops), builtin_kernels, known)
        except ModelError:  # A later op refuses a wrong shape.
            return True
        outputs = {name: model.real(tensor, values[tensor]) for name, tensor in model.outputs.items()}
        return output_error(outputs, builtin_outputs, outputs) >= difference / 2

    def spoils(start: int, stop: int) -> bool:
        try:
            return end_badly(stop, stretches.delegated(start, stop))
        except ModelError:
            return True

    last = bisect.bisect_left(range(len(ops)), True, key=lambda last: spoils(0, last + 1))
    if last == len(ops):
        raise CannotTell("the difference did not come back when the model was run in parts")
    first = last - bisect.bisect_left(range(last), True, key=lambda more: spoils(last - more, last + 1))
    op, right = ops[last], stretches.run(0, last + 1, builtin_kernels, stretches.inputs)
    wrong = stretches.delegated(first, last + 1)
    results = [tensor for tensor in op.outputs if tensor in right]
    misshapen = [tensor for tensor in results if wrong[tensor].shape != right[tensor].shape]
    errors = (relative_error(model.real(t, wrong[t]), model.real(t, right[t])) for t in results)
    error = UNRELATED if misshapen else max(errors, default=0.0)
    if error <= ROUND_OFF:
        raise CannotTell(f"from {op.label} on, later ops amplify a difference that is only round-off")
    remarks = [wrong_shape(wrong[t], right[t]) for t in misshapen[:1]]
    together = model.leading_to(op, ops[first:last])
    chain = [*together, op]
    if suspect.precision:
        inner = stretches.one_by_one(first, last + 1)
        if facts := out_of_range(model, chain, inner, wrong, lambda changed: end_badly(last + 1, right | changed)):
            return blame("float16", model.wrong_op(op, 0.0, error), [op], facts)
    if len(together) > _MOST_FUSED:
        return blame(cause, model.wrong_op(op, 0.0, error), chain)
    # Of a fused chain that gives a wrong shape, only an op that changes shapes can be the cause.
    reshaping = [
        one for one in chain if len({model.tensors[t].shape for t in (*model.operands(one), *one.outputs)}) > 1
    ]
    op = reshaping[0] if misshapen and len(reshaping) == 1 else op
    if others := [one for one in chain if one != op]:
        remarks.append(Fact("wrong_only_with", ops=op_list(others), device=None if suspect.on_host else suspect.phrase))
    return blame(cause, model.wrong_op(op, 0.0, error), [op], remarks)


class _Stretches:
    """Runs stretches of the failing signature's ops as models of their own."""

    def __init__(self, case: FailingCase, suspect: Device, builtin_kernels: Device) -> None:
        self.model, self._suspect, self._builtin_kernels = FailingGraph(case), suspect, builtin_kernels
        self.inputs = self.model.stored_inputs(case.inputs)
        self._cutter = Cutter(case.model, self.model.subgraph)

    def delegated(self, start: int, stop: int) -> _Values:
        """With ops[:start] on builtin kernels."""
        return self.run(start, stop, self._suspect, self.run(0, start, self._builtin_kernels, self.inputs))

    def one_by_one(self, start: int, stop: int) -> _Values:
        """On builtin kernels, with every result of ops[start:stop]."""
        known = self.run(0, start, self._builtin_kernels, self.inputs)
        for index in range(start, stop):
            known = self.run(index, index + 1, self._builtin_kernels, known)
        return known

    def run(self, start: int, stop: int, device: Device, known: _Values) -> _Values:
        """Adds to the known tensors those results of ops[start:stop] that are still needed afterwards."""
        stretch, needed = (
            self.model.ops[start:stop],
            {*self._cutter.inputs(self.model.ops[stop:]), *self.model.outputs.values()},
        )
        outputs = [tensor for op in stretch for tensor in self._cutter.results(op) if tensor in needed]
        if not outputs:
            return known
        loaded = device.load(self._cutter.cut(stretch, outputs))
        results = loaded.invoke(PART, {name: known[int(name)] for name in loaded.signatures[PART].inputs})
        return known | {int(name): value for name, value in results.items()}


def out_of_range(
    model: FailingGraph, ops: list[Op], right: _Values, wrong: _Values, spoils: Callable[[_Values], bool]
) -> list[Fact]:
    """Says what float16 cannot hold at these ops, if anything.

    `right` holds the tensors of `ops` in float32, and `wrong` the device's results of the last. `spoils` says whether
    other results of that op would ruin the outputs.
    """
    for op, tensor, values in _tensors(model, ops, right):
        if largest(finite_magnitude(values)) > LARGEST_FLOAT16:
            overflow = Fact(
                "float16_overflow",
                tensor=_name(model, op, tensor),
                span=_span(values),
                limit=LARGEST_FLOAT16,
                count=np.count_nonzero(finite_magnitude(values) > LARGEST_FLOAT16),
                size=values.size,
            )
            return [overflow, Fact("rescale_for_float16", larger=False)]
    for op, tensor, values in _tensors(model, ops[-1:], right):
        if tensor.index not in op.outputs or tensor.dtype != "float32":
            continue
        is_tiny = (values != 0) & (np.abs(values) < _SMALLEST_NORMAL)
        got = wrong.get(tensor.index, values)
        if is_tiny.any() and got.shape == values.shape and spoils({tensor.index: np.where(is_tiny, got, values)}):
            underflow = Fact(
                "float16_underflow",
                tensor=_name(model, op, tensor),
                count=np.count_nonzero(is_tiny),
                size=values.size,
                least=float(np.abs(values[is_tiny]).min()),
                smallest=_SMALLEST,
                normal=_SMALLEST_NORMAL,
            )
            return [underflow, Fact("rescale_for_float16", larger=True)]
        if np.isfinite(values).all() and not np.isfinite(got).all():
            return [Fact("float16_overflow_inside", span=_span(values), smallest=_SMALLEST, limit=LARGEST_FLOAT16)]
    return []


def _tensors(model: FailingGraph, ops: list[Op], known: _Values) -> Iterator[tuple[Op, Tensor, np.ndarray]]:
    for op in ops:
        for tensor in filter(holds_reals, model.flatbuffer.tensors_of(op, op.inputs + op.outputs)):
            if tensor.index in known:
                yield op, tensor, model.real(tensor.index, known[tensor.index])
            elif tensor.index in model.flatbuffer.constants(op.subgraph):
                with contextlib.suppress(Unauditable):
                    yield op, tensor, model.real(tensor.index, stored_values(model.flatbuffer, tensor))


def _name(model: FailingGraph, op: Op, tensor: Tensor) -> Fact:
    return Fact("tensor_of_op", index=tensor.index, role=role(op, tensor, model.flatbuffer), op=op.label)


def _span(values: np.ndarray) -> Fact:
    finite = values[np.isfinite(values)]
    return Fact("value_span", low=float(finite.min()), high=float(finite.max()))
