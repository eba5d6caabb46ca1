"""Runs the cases of an archive. This module runs in a worker, since a kernel may crash."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tflite_testing._core.errors import Crash, ModelError, RequestError, Unsupported
from tflite_testing._core.tensors import Signature, Tensors, as_stored, dtype_name, format_shape, numpy_dtype
from tflite_testing._devices.protocol import Device, LoadedModel, RunFacts
from tflite_testing._frameworks.tensorflow.importing import TensorFlowMissing
from tflite_testing._optests.archive.grammar import Invocation, parse_values
from tflite_testing._optests.archive.zip_file import Archive, ListedCase
from tflite_testing._optests.run.comparison import (
    is_stored_dequantized,
    kernel_problems,
    main_signature,
    output_difference,
    rounding_extremes,
)
from tflite_testing._tflite.flatbuffer import Flatbuffer

_MAX_ZEROED_VALUES = 1 << 26


@dataclass(frozen=True)
class Batch:
    """Cases of one archive to run on one device."""

    archive: Path
    entries: tuple[ListedCase, ...]
    device: Device
    crash: str | None = None  # How this batch's single case crashed its worker in an earlier attempt.


@dataclass(frozen=True)
class Outcome:
    """The result of running one case, before known failures are considered. `symptom` is None if the case passed.

    `hardware` and `precision` are what the device used for the case's model.
    """

    symptom: str | None
    text: str
    facts: RunFacts
    hardware: str = ""
    precision: str | None = None


def run_batch(batch: Batch) -> list[Outcome]:
    """Runs the batch's cases, and returns the outcome of each."""
    nothing_ran = RunFacts(batch.device.runtime())
    if batch.crash:
        return [Outcome("crash", f"The runtime {batch.crash}.", nothing_ran)]
    outcomes = []
    with Archive(batch.archive) as archive:
        for entry in batch.entries:
            model, invocations = archive.read_case(entry)
            try:
                outcomes.append(_run_case(entry, Flatbuffer.read(model), invocations, batch.device))
            except TensorFlowMissing:
                raise
            except (ModelError, RequestError) as error:  # A corrupt model fails only its own case.
                outcomes.append(Outcome("run", str(error), nothing_ran))
            except _Unreadable as error:
                raise archive.malformed(f"in {entry.path}_tests.txt, {error}") from None
    return outcomes


class _Unreadable(Exception):
    """The values in a case's `_tests.txt` are malformed."""

    pass


def _run_case(entry: ListedCase, model: Flatbuffer, invocations: list[Invocation], device: Device) -> Outcome:
    if problems := kernel_problems(model, entry.checks):
        return Outcome("kernels", "\n".join(problems), RunFacts(device.runtime()))
    if device.on_host:
        return _run_calls(entry, invocations, device.with_host_custom_ops(entry.checks.custom_ops).load(model))
    device, nothing_ran = device.for_model(model), RunFacts(device.runtime())
    try:
        outcome = _run_calls(entry, invocations, _load_fully_delegated(device, model))
    except Unsupported as refusal:
        outcome = Outcome("refused", _unsupported_ops(device, model) or str(refusal), nothing_ran)
    except ModelError as error:
        outcome = Outcome("run", str(error), nothing_ran)
    except Crash as crash:  # The device's process crashed, not this worker.
        outcome = Outcome("crash", f"The runtime {crash}.", nothing_ran)
    return replace(outcome, hardware=device.hardware, precision=device.precision)


def _load_fully_delegated(device: Device, model: Flatbuffer) -> LoadedModel:
    """Loads the model, or raises Unsupported if an op would fall back to the CPU and so not test the device."""
    if not device.falls_back:
        return device.load(model)
    loaded = device.changed(falls_back=False).load(model)
    if not (facts := loaded.quick_facts()).total_ops:
        raise Unsupported("run", "The model has no op.")
    if facts.delegated_ops < facts.total_ops:
        raise Unsupported("run", f"{device.title} leaves ops to the CPU, and gives no reason.")
    return loaded


def _unsupported_ops(device: Device, model: Flatbuffer) -> str:
    """Returns one line that names every op that the device does not support, and why.

    The device's own error message names only the first.
    """
    with contextlib.suppress(ModelError, Crash):
        return "\n".join(dict.fromkeys(f"{op.kernel}: {op.reason}" for op in device.list_unsupported_ops(model)))
    return ""


def _run_calls(entry: ListedCase, invocations: list[Invocation], loaded: LoadedModel) -> Outcome:
    signature = main_signature(loaded.signatures)
    inputs: Tensors = {}
    for number, invocation in enumerate(invocations, 1):
        inputs |= _inputs(invocation, signature, entry)
        outputs = loaded.invoke(signature.key, inputs)
        problems = _output_problems(entry, invocation, outputs, loaded)
        if problems and not entry.has_metadata and len(invocations) == 1:
            problems = _output_problems(
                entry, invocation, outputs, loaded, _alternative_outputs(loaded, signature.key, inputs)
            )
        if problems:
            call = f"call {number}: " if len(invocations) > 1 else ""
            return Outcome("mismatch", "\n".join(call + problem for problem in problems), loaded.quick_facts())
    return Outcome(None, "", loaded.quick_facts())


def _alternative_outputs(loaded: LoadedModel, key: str, inputs: Tensors) -> list[Tensors]:
    """Returns the model's outputs for the lowest and highest inputs that round to `inputs` at nine decimals.

    Upstream writes nine decimals, so a small input may have lost its last bits, which a bitcast makes visible.
    """
    alternatives = []
    for shifted in rounding_extremes(inputs):
        if any(shifted[name].tobytes() != inputs[name].tobytes() for name in inputs):
            loaded.reset()
            alternatives.append(loaded.invoke(key, shifted))
    return alternatives


def _inputs(invocation: Invocation, signature: Signature, entry: ListedCase) -> Tensors:
    inputs = {}
    for name in (*invocation.zeroed, *invocation.inputs):
        spec = signature.inputs.get(name)
        if spec is None:
            raise ModelError("run", f"The model has no input {name}. It has {', '.join(signature.inputs) or 'none'}.")
        shape = invocation.shapes.get(name, tuple(1 if size is None else size for size in spec.shape or ()))
        if name in invocation.inputs:
            is_dequantized = entry.has_metadata and is_stored_dequantized(
                spec
            )  # Upstream's runner takes inputs already quantized.
            values = _parse(name, invocation.inputs[name], "float32" if is_dequantized else spec.dtype)
            values = as_stored(values, spec) if is_dequantized else values
        elif math.prod(shape) <= _MAX_ZEROED_VALUES:
            values = np.full(math.prod(shape), b"" if spec.dtype == "string" else 0, numpy_dtype(spec.dtype))
        else:
            raise _Unreadable(f"init_state asks for more than {_MAX_ZEROED_VALUES:,} values of {name}")
        if values.size != math.prod(shape):
            raise _Unreadable(f"the input {name} has {values.size} values for the shape {format_shape(shape)}")
        inputs[name] = values.astype(numpy_dtype(spec.dtype)).reshape(shape)
    return inputs


def _output_problems(
    entry: ListedCase,
    invocation: Invocation,
    outputs: Tensors,
    loaded: LoadedModel,
    alternatives: Sequence[Tensors] = (),
) -> list[str]:
    # Upstream's grammar lets a call check only some outputs. Our own archives list all of them.
    stated = invocation.outputs.keys()
    if stated - outputs.keys() or (entry.has_metadata and stated != outputs.keys()):
        return [f"the model's outputs are {sorted(outputs)}, but the archive expects {sorted(stated)}"]
    problems = []
    for name, text in invocation.outputs.items():
        actual, others = outputs[name], [alternative[name] for alternative in alternatives]
        is_dequantized = is_stored_dequantized(main_signature(loaded.signatures).outputs[name])
        expected = _parse(
            name, text, entry.checks.output_dtypes.get(name, "float32" if is_dequantized else dtype_name(actual))
        )
        shape = invocation.output_shapes.get(name, actual.shape)
        if expected.size != math.prod(shape):
            problems.append(f"output {name} has {expected.size} expected values for the shape {format_shape(shape)}")
        elif problem := output_difference(
            name, expected.reshape(shape), actual, entry, loaded.model, loaded.device.precision, others
        ):
            problems.append(f"output {name} {problem}")
    return problems


def _parse(name: str, text: str, dtype: str) -> np.ndarray:
    try:
        return parse_values(text, dtype)
    except (ValueError, TypeError) as error:
        raise _Unreadable(f"the values of {name} are not {dtype} ({str(error)[:100]})") from None
