"""Builds the cases of some ops. This runs in a job, which calls PyTorch and the quantizer in workers of its own."""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from tflite_testing._core.errors import ConversionFailed, Crash
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Tensors
from tflite_testing._frameworks.torch.op_sample import call_by_name
from tflite_testing._frameworks.external.source import _worker_of
from tflite_testing._frameworks.torch.op_sample import OpSample, Values
from tflite_testing._optests.archive import grammar
from tflite_testing._optests.archive.cases import BuiltCase, Checks, ExampleCall
from tflite_testing._optests.torch_ops.known_failures import case_key
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._quantize.float_layers import computes_in_float
from tflite_testing._quantize.quantizer import quantize
from tflite_testing._quantize.recipes import rules_for
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers.worker import Worker

QUANTIZED = "quantized"  # The type of a float32 sample whose model is quantized to int8.
QUANTIZED_SAMPLES = 2

_DATABASE = "tflite_testing._frameworks.torch.op_database"
_SECONDS_PER_GROUP = 1800
_ONLY_MOVE = (
    "RESHAPE TRANSPOSE SLICE STRIDED_SLICE PAD PADV2 MIRROR_PAD SPLIT SPLIT_V UNPACK BROADCAST_TO TILE GATHER GATHER_ND"
)


def in_database(python: Path, function: str, *arguments: Any) -> Any:
    """Calls a function of `op_database` in PyTorch's Python."""
    worker = _worker_of(python, os.getpid())
    return worker.call(call_by_name, _DATABASE, function, *arguments, timeout=_SECONDS_PER_GROUP)


def build(python: Path, ops: Sequence[str]) -> dict[str, list[BuiltCase]]:
    """Returns the cases of each op, without their known failures."""
    cases: dict[str, list[BuiltCase]] = {}
    for op, group in itertools.groupby(_samples(python, ops), lambda sample: sample.op):
        samples = list(group)
        quantized = itertools.islice(filter(None, map(_quantized_case, samples)), QUANTIZED_SAMPLES)
        cases[op] = [*(_case(sample, sample.dtype, sample.values) for sample in samples), *quantized]
    return cases


def _samples(python: Path, ops: Sequence[str]) -> list[OpSample]:
    """Returns the ops' converted samples. Should PyTorch itself crash, the ops are halved until one is alone."""
    try:
        return in_database(python, "converted_samples", ops)
    except Crash as crash:
        if half := len(ops) // 2:
            return _samples(python, ops[:half]) + _samples(python, ops[half:])
        failure = ConversionFailed(f"PyTorch or the converter {crash}.", crashed=True, said=crash.said)
        return [OpSample(ops[0], "float32", 0, model=failure)]


def _case(sample: OpSample, kind: str, values: Values | None) -> BuiltCase:
    parameters = {"sample": str(sample.number), "type": kind, "call": sample.call}
    case = BuiltCase(case_key(kind, sample.number), sample.number, parameters, rejection=sample.left_out)
    if isinstance(sample.model, ConversionFailed):
        case.converter_log = sample.model.message
    elif sample.model and values:
        call = ExampleCall(_named("args", values.inputs), _named("output", values.outputs))
        case.model, (case.steps_text, case.inputs_text) = sample.model, grammar.format_calls([call])
        case.checks = Checks(output_dtypes={name: array.dtype.name for name, array in call.outputs.items()})
    return case


def _named(prefix: str, arrays: list[np.ndarray]) -> Tensors:
    return {f"{prefix}_{index}": array for index, array in enumerate(arrays)}


def _quantized_case(sample: OpSample) -> BuiltCase | None:
    """Returns a sample's int8 case, or None if it has none.

    It has one if at most one op of its model computes, so that the rounding error has a bound, and if the quantizer
    turns every op into int8.
    """
    values = sample.rounded
    if not values or not isinstance(sample.model, bytes) or not all(map(_can_calibrate, values.inputs + values.outputs)):
        return None
    kernels = [op.code.name for op in Flatbuffer.read(sample.model).all_ops()]
    if not kernels or sum(kernel not in _ONLY_MOVE.split() for kernel in kernels) > 1 or "STABLEHLO" in str(kernels):
        return None
    try:
        model = _quantizer(os.getpid()).call(_in_int8, sample.model, _named("args", values.inputs), timeout=300)
    except ConversionFailed as failure:
        return _case(replace(sample, model=ConversionFailed(f"ai-edge-quantizer failed: {failure.said}")), QUANTIZED, None)
    except Crash as crash:
        return _case(replace(sample, model=ConversionFailed(f"ai-edge-quantizer {crash}.")), QUANTIZED, None)
    if model is None:
        return None
    case = _case(replace(sample, model=model), QUANTIZED, values)
    outputs = _named("output", values.outputs)
    spans = {name: float(array.max(initial=0)) - float(array.min(initial=0)) for name, array in outputs.items()}
    case.checks = replace(case.checks, rule="quantized", quantize="int8", spans=spans)
    return case


def _can_calibrate(array: np.ndarray) -> bool:
    return array.dtype == np.float32 and array.size > 1 and bool(np.isfinite(array).all() and array.any())


@functools.cache
def _quantizer(process: int) -> Worker:
    return Worker()


@dataclass(frozen=True)
class _OneSample:
    """A representative dataset with only the sample that the case is tested on."""

    inputs: Tensors

    def model_samples(self, model: Flatbuffer) -> Iterator[tuple[str, Tensors]]:
        yield DEFAULT_SIGNATURE, self.inputs

    def require_valid_samples(self, model: Flatbuffer) -> None:
        """Does nothing, since PyTorch has run the sample."""


def _in_int8(float_model: bytes, inputs: Tensors) -> bytes | None:
    """Quantizes a model, or returns None if an op stays in float."""
    options, data = ConversionOptions(quantization="int8"), _OneSample(inputs)
    content, _ = quantize(Flatbuffer.read(float_model), rules_for(options), options, cast(Any, data), {})
    model = Flatbuffer.read(content)
    return None if any(computes_in_float(model, op) for op in model.all_ops()) else content
