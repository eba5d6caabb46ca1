"""Finds the op at which a delegate or device diverges from the builtin kernels. Runs in the device's worker.

A delegate hides its intermediate tensors, and making them all outputs would prevent the fusions that often cause its
bugs. So the model is cut in two: a prefix runs on the delegate, and the rest on builtin kernels. Bisection finds the
shortest prefix that makes the outputs wrong, and its last op is named. A second bisection finds the earlier ops that
must be delegated too for the bug to show, as when the delegate fuses them.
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
from tflite_testing._diagnose.case import (
    CannotTell,
    FailingCase,
    FailingGraph,
    TensorValues,
    op_list,
    run_cut_model,
    wrong_op_diagnosis,
    wrong_shape,
)
from tflite_testing._diagnose.distance import ROUND_OFF, UNRELATED, noise_ratio, output_error, relative_error, widened
from tflite_testing._run.headroom import LARGEST_FLOAT16, has_real_values, role
from tflite_testing._tflite.constants import Unauditable, stored_values
from tflite_testing._tflite.cutting import Cutter
from tflite_testing._tflite.flatbuffer import Op, Tensor

# If the bug needs more earlier ops than this, it is no fusion: their errors add up, and no single op is wrong.
_MAX_FUSED_OPS = 3
_STEPS_PER_OP = 2  # Two kernels that are each within one LSB of the exact result differ by at most this many.
_ROUNDING_NOISE = 0.02  # The same, as a noise ratio, for a kernel that quantizes its float input to 8 bits.
# A smaller float16 loses digits, and a GPU may flush it to 0.
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
_SMALLEST_SUBNORMAL = float(np.finfo(np.float16).smallest_subnormal)


def find_delegate_bug(
    case: FailingCase, suspect: Device, builtin_kernels: Device, builtin_outputs: Tensors, cause: Cause
) -> Diagnosis:
    """Finds the op that the `suspect` device computes wrongly, by running parts of the model on it.

    The diagnosis has the given `cause`, or "float16" if a value is out of that range. Raises CannotTell.
    """
    runner = _RangeRunner(case, suspect, builtin_kernels)
    model, ops = runner.model, runner.model.ops
    difference = output_error(case.actual, builtin_outputs, case.wrong_outputs)

    def ends_wrong(stop: int, known: TensorValues) -> bool:
        """Runs ops[stop:] on builtin kernels, and returns whether at least half of the mismatch appears."""
        try:
            values = runner.run(stop, len(ops), builtin_kernels, known)
        except ModelError:  # A later op rejects a wrong shape.
            return True
        outputs = {name: model.as_real(tensor, values[tensor]) for name, tensor in model.outputs.items()}
        return output_error(outputs, builtin_outputs, outputs) >= difference / 2

    def fails_if_delegated(start: int, stop: int) -> bool:
        try:
            return ends_wrong(stop, runner.delegated(start, stop))
        except ModelError:
            return True

    last = bisect.bisect_left(range(len(ops)), True, key=lambda last: fails_if_delegated(0, last + 1))
    if last == len(ops):
        raise CannotTell("the difference did not reproduce when the model was run in parts")
    first = last - bisect.bisect_left(range(last), True, key=lambda more: fails_if_delegated(last - more, last + 1))
    op, right = ops[last], runner.run(0, last + 1, builtin_kernels, runner.inputs)
    wrong = runner.delegated(first, last + 1)
    results = [tensor for tensor in op.outputs if tensor in right]
    misshapen = [tensor for tensor in results if wrong[tensor].shape != right[tensor].shape]
    errors = (
        relative_error(model.as_real(tensor, wrong[tensor]), model.as_real(tensor, right[tensor])) for tensor in results
    )
    error = UNRELATED if misshapen else max(errors, default=0.0)
    earlier = model.ancestors(op, ops[first:last])
    chain = [*earlier, op]
    if case.quantized and case.kernel_audit != "none" and not suspect.precision and not misshapen:
        is_close = all(
            _differ_by_rounding(model, tensor, wrong[tensor], right[tensor], len(chain)) for tensor in results
        )
        if is_close or len(earlier) > _MAX_FUSED_OPS:
            fact = Fact("kernels_round_apart", device=suspect.phrase, op=op.label)
            return Diagnosis("quantization", (fact,), quantization="rounding")
    if error <= ROUND_OFF:
        raise CannotTell(f"{op.label} differs only by round-off, which later ops amplify")
    remarks = [wrong_shape(wrong[tensor], right[tensor]) for tensor in misshapen[:1]]
    if suspect.precision:
        inner = runner.one_by_one(first, last + 1)
        facts = _outside_float16(model, chain, inner, wrong, lambda changed: ends_wrong(last + 1, right | changed))
        if facts:
            return wrong_op_diagnosis("float16", model.wrong_op(op, 0.0, error), [op], facts)
    if len(earlier) > _MAX_FUSED_OPS:
        return wrong_op_diagnosis(cause, model.wrong_op(op, 0.0, error), chain)
    # If fused ops give a wrong shape, only an op that changes shapes can be the cause.
    reshaping = [fused for fused in chain if _changes_shape(model, fused)]
    if misshapen and len(reshaping) == 1:
        op = reshaping[0]
    if others := [fused for fused in chain if fused != op]:
        remarks.append(Fact("wrong_only_with", ops=op_list(others), device=None if suspect.on_host else suspect.phrase))
    return wrong_op_diagnosis(cause, model.wrong_op(op, 0.0, error), [op], remarks)


def _differ_by_rounding(model: FailingGraph, tensor: int, first: np.ndarray, second: np.ndarray, ops: int) -> bool:
    """Returns whether two results of a chain of `ops` quantized ops are as close as two correct kernels' would be."""
    if model.quantization(tensor) and largest(np.abs(widened(first) - widened(second))) <= ops * _STEPS_PER_OP:
        return True
    return noise_ratio(model.as_real(tensor, first), model.as_real(tensor, second)) <= _ROUNDING_NOISE


def _changes_shape(model: FailingGraph, op: Op) -> bool:
    return len({model.tensors[tensor].shape for tensor in (*model.operands(op), *op.outputs)}) > 1


class _RangeRunner:
    """Runs ranges of the failing signature's ops as models of their own."""

    def __init__(self, case: FailingCase, suspect: Device, builtin_kernels: Device) -> None:
        self.model, self._suspect, self._builtin_kernels = FailingGraph(case), suspect, builtin_kernels
        self.inputs = self.model.stored_inputs(case.inputs)
        self._cutter = Cutter(case.model, self.model.subgraph)

    def delegated(self, start: int, stop: int) -> TensorValues:
        """Runs ops[:start] on builtin kernels and ops[start:stop] on the suspect device, and returns the tensors."""
        return self.run(start, stop, self._suspect, self.run(0, start, self._builtin_kernels, self.inputs))

    def one_by_one(self, start: int, stop: int) -> TensorValues:
        """Runs ops[:stop] on builtin kernels, one op at a time from `start`, so that those outputs are all returned."""
        known = self.run(0, start, self._builtin_kernels, self.inputs)
        for index in range(start, stop):
            known = self.run(index, index + 1, self._builtin_kernels, known)
        return known

    def run(self, start: int, stop: int, device: Device, known: TensorValues) -> TensorValues:
        """Runs ops[start:stop] on `device`, and returns `known` plus those of their outputs that are needed later."""
        ops = self.model.ops[start:stop]
        needed = {*self._cutter.inputs(self.model.ops[stop:]), *self.model.outputs.values()}
        outputs = [tensor for op in ops for tensor in self._cutter.results(op) if tensor in needed]
        if not outputs:
            return known
        return run_cut_model(device.load(self._cutter.cut(ops, outputs)), known)


def _outside_float16(
    model: FailingGraph,
    ops: list[Op],
    right: TensorValues,
    wrong: TensorValues,
    breaks_outputs: Callable[[TensorValues], bool],
) -> list[Fact]:
    """Returns facts about the first tensor of `ops` that overflows or underflows in float16, if there is one.

    `right` holds the tensors of `ops` in float32, and `wrong` holds the device's outputs of the last op.
    `breaks_outputs` says whether the model's outputs become wrong if the last op gives certain values.
    """
    for op, tensor, values in _real_tensors(model, ops, right):
        if largest(finite_magnitude(values)) > LARGEST_FLOAT16:
            overflow = Fact(
                "float16_overflow",
                tensor=_tensor_fact(model, op, tensor),
                span=_span_fact(values),
                limit=LARGEST_FLOAT16,
                count=np.count_nonzero(finite_magnitude(values) > LARGEST_FLOAT16),
                size=values.size,
            )
            return [overflow, Fact("rescale_for_float16", larger=False)]
    for op, tensor, values in _real_tensors(model, ops[-1:], right):
        if tensor.index not in op.outputs or tensor.dtype != "float32":
            continue
        is_tiny = (values != 0) & (np.abs(values) < _SMALLEST_NORMAL)
        actual = wrong.get(tensor.index, values)
        if (
            is_tiny.any()
            and actual.shape == values.shape
            and breaks_outputs({tensor.index: np.where(is_tiny, actual, values)})
        ):
            underflow = Fact(
                "float16_underflow",
                tensor=_tensor_fact(model, op, tensor),
                count=np.count_nonzero(is_tiny),
                size=values.size,
                least=float(np.abs(values[is_tiny]).min()),
                smallest=_SMALLEST_SUBNORMAL,
                normal=_SMALLEST_NORMAL,
            )
            return [underflow, Fact("rescale_for_float16", larger=True)]
        if np.isfinite(values).all() and not np.isfinite(actual).all():
            return [
                Fact(
                    "float16_overflow_inside",
                    span=_span_fact(values),
                    smallest=_SMALLEST_SUBNORMAL,
                    limit=LARGEST_FLOAT16,
                )
            ]
    return []


def _real_tensors(model: FailingGraph, ops: list[Op], known: TensorValues) -> Iterator[tuple[Op, Tensor, np.ndarray]]:
    """Yields each real-valued input and output of `ops` that is known or constant, with its op and its values."""
    for op in ops:
        for tensor in filter(has_real_values, model.flatbuffer.tensors_of(op, op.inputs + op.outputs)):
            if tensor.index in known:
                yield op, tensor, model.as_real(tensor.index, known[tensor.index])
            elif tensor.index in model.flatbuffer.constants(op.subgraph):
                with contextlib.suppress(Unauditable):
                    yield op, tensor, model.as_real(tensor.index, stored_values(model.flatbuffer, tensor))


def _tensor_fact(model: FailingGraph, op: Op, tensor: Tensor) -> Fact:
    return Fact("tensor_of_op", index=tensor.index, role=role(op, tensor, model.flatbuffer), op=op.label)


def _span_fact(values: np.ndarray) -> Fact:
    finite = values[np.isfinite(values)]
    return Fact("value_span", low=float(finite.min()), high=float(finite.max()))
