"""Builds the cases of one op. This runs in a job, which calls PyTorch and the quantizer in workers of its own."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from tflite_testing._compare.thresholds import RELATIVE_TOLERANCE
from tflite_testing._compare.values import finite_magnitude, largest
from tflite_testing._core.errors import ConversionFailed, Crash
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Tensors
from tflite_testing._frameworks.external.program import call_by_name
from tflite_testing._frameworks.external.source import call_in
from tflite_testing._frameworks.torch.op_sample import OpSample, SampleValues
from tflite_testing._optests.archive import grammar
from tflite_testing._optests.archive.cases import BuiltCase, Checks, ExampleCall
from tflite_testing._optests.torch_ops.known_failures import case_key
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._quantize.float_layers import computes_in_float
from tflite_testing._quantize.quantizer import quantize
from tflite_testing._quantize.recipes import quantizer_module, rules_for
from tflite_testing._tflite.flatbuffer import BUILTIN_NAMES, Flatbuffer
from tflite_testing._workers.worker import Worker

QUANTIZED = "quantized"  # The type of a float32 sample whose model is quantized to int8.

_DATABASE = "tflite_testing._frameworks.torch.op_database"
_QUANTIZING_SECONDS = 60
_ONLY_MOVE = (
    "RESHAPE TRANSPOSE SLICE STRIDED_SLICE PAD PADV2 MIRROR_PAD SPLIT SPLIT_V UNPACK BROADCAST_TO TILE GATHER GATHER_ND"
)


def in_database(python: Path, function: str, *arguments: Any) -> Any:
    """Calls a function of `op_database` in PyTorch's Python."""
    return call_in(python, call_by_name, _DATABASE, function, *arguments)


def build(python: Path, op: str) -> list[BuiltCase]:
    """Returns the cases of an op, without their known failures."""
    samples = _samples(python, op)
    cases = [_case(sample, sample.dtype, sample.values) for sample in samples]
    for parity in (1, 0):  # One sample whose weights are constants, and one whose tensors are all inputs.
        quantized = (_quantized_case(sample) for sample in samples if sample.number % 2 == parity)
        if case := next(filter(None, quantized), None):
            cases.append(case)
    return cases


def _samples(python: Path, op: str) -> list[OpSample]:
    """Returns an op's converted samples. Should the converter take PyTorch's process down, each is tried alone."""
    try:
        return in_database(python, "converted_samples", op)
    except Crash:
        samples = in_database(python, "converted_samples", op, ())
    for place in (place for place, sample in enumerate(samples) if sample.left_out is None):
        try:
            samples[place] = in_database(python, "converted_samples", op, [place])[place]
        except Crash as crash:
            failure = ConversionFailed(f"The converter {crash}.", crashed=True, said=crash.said)
            samples[place] = replace(samples[place], model=failure)
    return samples


def _case(sample: OpSample, kind: str, values: SampleValues | None) -> BuiltCase:
    parameters = {"sample": str(sample.number), "type": kind, "call": sample.call}
    case = BuiltCase(case_key(kind, sample.number), sample.number, parameters, rejection=sample.left_out)
    if isinstance(sample.model, ConversionFailed):
        case.converter_log = sample.model.message
    elif sample.model and values:
        call = ExampleCall(_named("args", values.inputs), _named("output", values.outputs))
        case.model, (case.steps_text, case.inputs_text) = sample.model, grammar.format_calls([call])
        case.checks = Checks(output_dtypes={name: array.dtype.name for name, array in call.outputs.items()})
        if sample.noise and sample.noise > RELATIVE_TOLERANCE * largest(finite_magnitude(values.outputs[0])):
            case.checks = replace(case.checks, rule="explicit", atol=sample.noise)
    return case


def _named(prefix: str, arrays: list[np.ndarray]) -> Tensors:
    return {f"{prefix}_{index}": array for index, array in enumerate(arrays)}


def _quantized_case(sample: OpSample) -> BuiltCase | None:
    """Returns a sample's int8 case, or None if it has none.

    It has one if at most one op of its model computes, so that the rounding error has a bound, and if the quantizer
    turns every op into int8.
    """
    values = sample.rounded
    if not (values and isinstance(sample.model, bytes) and all(map(_can_calibrate, values.inputs + values.outputs))):
        return None
    kernels = [op.code.name for op in Flatbuffer.read(sample.model).all_ops()]
    if not kernels or sum(kernel not in _ONLY_MOVE.split() for kernel in kernels) > 1:
        return None
    inputs = _named("args", values.inputs)
    try:
        model = _quantizer(os.getpid()).call(_in_int8, sample.model, inputs, timeout=_QUANTIZING_SECONDS)
    except (ConversionFailed, Crash) as error:
        reason = f"failed: {error.said}" if isinstance(error, ConversionFailed) else f"{error}."
        return _case(replace(sample, model=ConversionFailed(f"ai-edge-quantizer {reason}")), QUANTIZED, None)
    if model is None:
        return None
    case = _case(replace(sample, model=model), QUANTIZED, values)
    outputs = _named("output", values.outputs)
    spans = {name: float(array.max(initial=0)) - float(array.min(initial=0)) for name, array in outputs.items()}
    case.checks = replace(case.checks, rule="quantized", atol=0.0, quantize="int8", spans=spans)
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
    model, options = Flatbuffer.read(float_model), ConversionOptions(quantization="int8")
    supported = {BUILTIN_NAMES[code] for code in quantizer_module("utils.tfl_flatbuffer_utils").TFL_OP_CODE_TO_NAME}
    if any(op.code.name not in supported for op in model.all_ops()):
        return None
    content, _ = quantize(model, rules_for(options), options, cast(Any, _OneSample(inputs)), {})
    model = Flatbuffer.read(content)
    return None if any(computes_in_float(model, op) for op in model.all_ops()) else content
