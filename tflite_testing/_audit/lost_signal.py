"""Finds an op that rounds its whole signal away, which a residual path can hide from the output's SQNR.

The sign is a quantized activation that stays the same when an input changes, although it varies clearly in float. The
loss starts earlier, at a tensor whose scale is too coarse for its variation, typically because it also holds a mask.

A saturated gate or the score of a rare class is no loss, since it hardly varies in float either. Nor is a tensor that
is stuck at the end of its range, which shows only that the samples differ from the representative dataset.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tflite_testing._audit.kernels import tensor_key, with_tensors_exposed
from tflite_testing._compare.thresholds import LOST_SIGNAL_RANGE, LOST_SIGNAL_SHARE
from tflite_testing._compare.values import finite_magnitude, largest
from tflite_testing._core.binding import Link
from tflite_testing._core.errors import ModelError
from tflite_testing._core.findings import Fact
from tflite_testing._core.tensors import Tensors, as_stored
from tflite_testing._devices.protocol import Device, LoadedModel
from tflite_testing._run.session import AuditFailure
from tflite_testing._tflite.cutting import can_pass
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.float_model import in_float
from tflite_testing._tflite.numerics import JOINING_OPS, SHAPE_OPS, keeps_state
from tflite_testing._tflite.writing import pack_used

SAMPLES = 6
_MIN_SAMPLES = 4  # With fewer, a small tensor may stay the same by chance.
_MAX_SINGLE_INPUTS = 4
MAX_CALLS = 2 * SAMPLES * (1 + _MAX_SINGLE_INPUTS)
_MAX_ROUNDED_AWAY_LSB = 1.0  # A tensor that typically varies by more did not become constant by rounding.

_Values = dict[int, np.ndarray]  # By tensor index.


@dataclass(frozen=True)
class _Trial:
    """Samples that differ only in the `changed` inputs."""

    changed: tuple[str, ...]
    samples: list[Tensors]


def find_lost_signals(
    device: Device,
    model: Flatbuffer,
    exposed: Flatbuffer,
    rewritten: Flatbuffer | None,
    link: Link,
    samples: list[Tensors],
) -> list[AuditFailure]:
    """Returns a failure for each op of one signature at which the signal of an input is lost. It runs in a worker.

    `exposed` is the model with its quantized tensors as outputs, and `rewritten` is the model in float, if that exists.
    """
    entry = model.entries[link.model_key]
    ops = [op for op in model.ops(entry.subgraph) if all(map(can_pass, model.tensors_of(op, op.inputs + op.outputs)))]
    quantized = device.load(exposed)

    @functools.cache
    def unrounded() -> LoadedModel:
        with_quantized_output = [op for op in ops if any(out.is_quantized for out in model.tensors_of(op, op.outputs))]
        return device.load(with_tensors_exposed(rewritten or pack_used(in_float(model)), with_quantized_output))

    def run(loaded: LoadedModel, through: Link, indices: set[int], sample: Tensors) -> _Values:
        if keeps_state(model):
            loaded.reset()
        inputs = {spec.name: as_stored(sample[name], spec) for name, spec in through.inputs.items()}
        tensors = loaded.invoke(link.model_key, inputs)
        return {index: tensors[key] for index in indices if (key := tensor_key(index)) in tensors}

    failures: dict[Op, AuditFailure] = {}
    for trial in _trials(samples):
        dependent = _downstream(ops, {entry.inputs[link.inputs[name].name] for name in trial.changed})
        try:
            stuck, varying = _stuck_tensors(functools.partial(run, quantized, link, dependent), trial.samples)
            stuck = {index for index in stuck if model.tensor(entry.subgraph, index).spec().quantization}
            exact = [run(unrounded(), link.in_float(), stuck, sample) for sample in trial.samples] if stuck else []
        except ModelError:  # Inputs from two samples need not fit each other.
            quantized.reset()
            continue
        for failure in _losses(model, ops, dependent - varying, exact):
            failures.setdefault(failure.op, failure)
    return list(failures.values())


def _trials(samples: list[Tensors]) -> Iterator[_Trial]:
    """Yields a trial that changes all inputs, and one for each of the largest inputs alone.

    A mask that changes with the sample would otherwise make an attention map vary, although it ignores the tokens.
    """
    if len(samples) < _MIN_SAMPLES:
        return
    first = samples[0]
    yield _Trial(tuple(first), samples)
    if len(first) > 1:
        for name in sorted(first, key=lambda name: -first[name].size)[:_MAX_SINGLE_INPUTS]:
            if any(not np.array_equal(sample[name], first[name]) for sample in samples):
                yield _Trial((name,), [first | {name: sample[name]} for sample in samples])


def _downstream(ops: list[Op], inputs: set[int]) -> set[int]:
    """Returns the op outputs whose values depend on the tensors `inputs`."""
    reached = set(inputs)
    for op in ops:
        if op.code.name not in SHAPE_OPS and not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return reached - inputs


def _stuck_tensors(run: Callable[[Tensors], _Values], samples: list[Tensors]) -> tuple[set[int], set[int]]:
    """Returns the tensors that are the same for every sample, and those that vary. It stops once all have varied."""
    first = run(samples[0])
    stuck = {index for index, values in first.items() if values.size}
    for sample in samples[1:]:
        if stuck:
            values = run(sample)
            stuck = {index for index in stuck if np.array_equal(values[index], first[index])}
    return stuck, first.keys() - stuck


def _losses(model: Flatbuffer, ops: list[Op], silent: set[int], exact: list[_Values]) -> Iterator[AuditFailure]:
    """Yields a failure for each stuck tensor that varies clearly in float, if rounding is what made it constant.

    `exact` has the float values of the stuck tensors in each sample. `silent` has the tensors not known to vary.
    """
    paths: dict[int, tuple[Op, ...]] = {}  # For each tensor that carries a loss, the ops since the first stuck tensor.
    variations: dict[int, float] = {}
    clipped: set[int] = set()  # The tensors that are stuck for another reason than rounding.
    for op in ops:
        for tensor in (tensor for tensor in model.tensors_of(op, op.outputs) if tensor.index in silent):
            if not clipped.isdisjoint(op.inputs):
                clipped.add(tensor.index)
                continue
            path = next((paths[index] for index in op.inputs if index in paths), ())
            series = [values[tensor.index] for values in exact if tensor.index in values]
            if not series or len({values.shape for values in series}) > 1:
                if path:
                    paths[tensor.index] = (*path, op)
                continue
            stacked, (low, high) = np.stack(series), tensor.spec().real_range("float64")
            variation = variations[op.index] = _typical_variation(stacked)
            if not path:
                if variation > _MAX_ROUNDED_AWAY_LSB * tensor.scales[0]:
                    clipped.add(tensor.index)
                elif variation:
                    paths[tensor.index] = (op,)
            elif _typical_variation(np.clip(stacked, low, high), LOST_SIGNAL_SHARE) >= LOST_SIGNAL_RANGE * (high - low):
                yield _failure(model, (*path, op), variations[path[0].index], variation / tensor.scales[0])
            else:
                paths[tensor.index] = (*path, op)


def _typical_variation(series: np.ndarray, share: float = 0.0) -> float:
    """Returns the median over the samples of the largest distance of any element from its own median.

    A distance under `share` of the element's median does not count.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        series = series.astype(np.float64)
        centre = np.median(series, 0)
        distances = finite_magnitude(series - centre)
        distances = np.where(distances >= share * np.abs(centre), distances, 0)
    return float(np.median([largest(sample) for sample in distances]))


def _failure(model: Flatbuffer, path: tuple[Op, ...], variation: float, steps: float) -> AuditFailure:
    """Returns the failure for the ops from the first stuck tensor to the one that should vary by `steps` LSBs.

    It names the op that forces the coarse scale by joining the signal with larger values, if there is one.
    """
    coarse = model.tensor(path[0].subgraph, path[0].outputs[0])
    sharing = [op for op in path[:-1] if model.tensor(op.subgraph, op.outputs[0]).scales == coarse.scales]
    joining = next((op for op in sharing if op.code.name in JOINING_OPS), None)
    fact = Fact(
        "lost_signal",
        scale=coarse.scales[0],
        variation=variation,
        is_joined=joining is not None,
        stuck_op=path[-1].label,
        steps=steps,
    )
    return AuditFailure("signal", joining or path[0], fact, 1.0, float_ops=path)
