"""Says what float16 cannot hold at the op where a device first goes wrong."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from tflite_testing._compare.values import finite_magnitude, largest
from tflite_testing._diagnose.case import FailingGraph
from tflite_testing._run.headroom import LARGEST_FLOAT16, holds_reals, role
from tflite_testing._tflite.constants import Unauditable, stored_values
from tflite_testing._tflite.flatbuffer import Op, Tensor

# Below the first, a value loses digits, and a GPU may take it for 0. Below half of the second, it is 0.
_SMALLEST_NORMAL, _SMALLEST = (
    float(one) for one in (np.finfo("f2").smallest_normal, np.finfo("f2").smallest_subnormal)
)

_Values = dict[int, np.ndarray]


def out_of_range(
    model: FailingGraph, ops: list[Op], right: _Values, wrong: _Values, spoils: Callable[[_Values], bool]
) -> list[str]:
    """`right` holds the tensors of `ops` in float32, and `wrong` the device's results of the last.

    `spoils` says whether other results of that op would ruin the outputs.
    """
    for op, tensor, values in _tensors(model, ops, right):
        if largest(finite_magnitude(values)) > LARGEST_FLOAT16:
            count = np.count_nonzero(finite_magnitude(values) > LARGEST_FLOAT16)
            return [
                f"The first tensor that overflows is {_name(model, op, tensor)}: {_span(values)}, and the largest "
                f"float16 is {LARGEST_FLOAT16:g} ({count:,} of {values.size:,} are past it).",
                "Make those values smaller, or compute in float32.",
            ]
    for op, tensor, values in _tensors(model, ops[-1:], right):
        if tensor.index not in op.outputs or tensor.dtype != "float32":
            continue
        is_tiny = (values != 0) & (np.abs(values) < _SMALLEST_NORMAL)
        got = wrong.get(tensor.index, values)
        if is_tiny.any() and got.shape == values.shape and spoils({tensor.index: np.where(is_tiny, got, values)}):
            return [
                f"The first tensor that vanishes is {_name(model, op, tensor)}: {np.count_nonzero(is_tiny):,} of its "
                f"{values.size:,} values are as small as {np.abs(values[is_tiny]).min():.3g}. The smallest float16 is "
                f"{_SMALLEST:.1g}, and below {_SMALLEST_NORMAL:.2g} it loses digits.",
                "Make those values larger, as with a larger epsilon, or compute in float32.",
            ]
        if np.isfinite(values).all() and not np.isfinite(got).all():
            return [
                f"A value inside that op leaves the range of float16, {_SMALLEST:.1g} to {LARGEST_FLOAT16:g}, as a "
                f"long sum may: it gives NaN or inf, where in float32 {_span(values)}."
            ]
    return []


def _tensors(model: FailingGraph, ops: list[Op], known: _Values) -> Iterator[tuple[Op, Tensor, np.ndarray]]:
    for op in ops:
        for tensor in filter(holds_reals, model.flatbuffer.tensors_of(op, op.inputs + op.outputs)):
            if tensor.index in known:
                yield op, tensor, model.real(tensor.index, known[tensor.index])
            elif tensor.index in model.flatbuffer.constants(op.subgraph):
                with contextlib.suppress(Unauditable):
                    yield op, tensor, model.real(tensor.index, stored_values(model.flatbuffer, tensor))


def _name(model: FailingGraph, op: Op, tensor: Tensor) -> str:
    return f"T#{tensor.index}, {role(op, tensor, model.flatbuffer)} of {op.label}"


def _span(values: np.ndarray) -> str:
    finite = values[np.isfinite(values)]
    low, high = finite.min(), finite.max()
    return f"its value is {low:.5g}" if low == high else f"its values run from {low:.5g} to {high:.5g}"
