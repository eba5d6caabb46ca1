"""Runs cases of an archive. This happens in a worker, since a kernel may crash."""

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
    holds_real_values,
    judge_output,
    kernel_faults,
    main_signature,
    within_last_decimal,
)
from tflite_testing._tflite.flatbuffer import Flatbuffer

_MOST_ZEROED_VALUES = 1 << 26


@dataclass(frozen=True)
class Batch:
    archive: Path
    entries: tuple[ListedCase, ...]
    device: Device
    crash: str | None = None  # How the one case of this batch ended its worker.


@dataclass(frozen=True)
class Outcome:
    """`symptom` is None for a case that holds. The last two are what the device was for its model."""

    symptom: str | None
    text: str
    facts: RunFacts
    hardware: str = ""
    precision: str | None = None


def run_batch(batch: Batch) -> list[Outcome]:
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
            except (ModelError, RequestError) as error:  # A corrupt model is a finding about its case.
                outcomes.append(Outcome("run", str(error), nothing_ran))
            except _Unreadable as error:
                raise archive.malformed(f"in {entry.path}_tests.txt, {error}") from None
    return outcomes


class _Unreadable(Exception):
    pass


def _run_case(entry: ListedCase, model: Flatbuffer, invocations: list[Invocation], device: Device) -> Outcome:
    if faults := kernel_faults(model, entry.checks):
        return Outcome("kernels", "\n".join(faults), RunFacts(device.runtime()))
    if device.on_host:
        return _run_calls(entry, invocations, device.hosting(entry.checks.custom_ops).load(model))
    device, nothing_ran = device.for_model(model), RunFacts(device.runtime())
    try:
        outcome = _run_calls(entry, invocations, _load_whole(device, model))
    except Unsupported as refusal:
        outcome = Outcome("refused", _reasons(device, model) or str(refusal), nothing_ran)
    except ModelError as error:
        outcome = Outcome("run", str(error), nothing_ran)
    except Crash as crash:  # Of the device's process. This worker lives on.
        outcome = Outcome("crash", f"The runtime {crash}.", nothing_ran)
    return replace(outcome, hardware=device.hardware, precision=device.precision)


def _load_whole(device: Device, model: Flatbuffer) -> LoadedModel:
    """A case that ran partly on the CPU would say nothing of the device."""
    if not device.falls_back:
        return device.load(model)
    loaded = device.changed(falls_back=False).load(model)
    if not (facts := loaded.quick_facts()).total_ops:
        raise Unsupported("run", "The model has no op.")
    if facts.delegated_ops < facts.total_ops:
        raise Unsupported("run", f"{device.title} leaves ops to the CPU, and gives no reason.")
    return loaded


def _reasons(device: Device, model: Flatbuffer) -> str:
    """For every op, where the runtime stops at the first."""
    with contextlib.suppress(ModelError, Crash):
        return "\n".join(dict.fromkeys(f"{op.kernel}: {op.reason}" for op in device.refusals(model)))
    return ""


def _run_calls(entry: ListedCase, invocations: list[Invocation], loaded: LoadedModel) -> Outcome:
    signature = main_signature(loaded.signatures)
    inputs: Tensors = {}
    for number, invocation in enumerate(invocations, 1):
        inputs |= _inputs(invocation, signature, entry)
        outputs = loaded.invoke(signature.key, inputs)
        faults = _output_faults(entry, invocation, outputs, loaded)
        if faults and not entry.is_ours and len(invocations) == 1:
            faults = _output_faults(entry, invocation, outputs, loaded, _twins(loaded, signature.key, inputs))
        if faults:
            call = f"call {number}: " if len(invocations) > 1 else ""
            return Outcome("mismatch", "\n".join(call + fault for fault in faults), loaded.quick_facts())
    return Outcome(None, "", loaded.quick_facts())


def _twins(loaded: LoadedModel, key: str, inputs: Tensors) -> list[Tensors]:
    """Upstream writes nine decimals, so a small input may have lost its last bits, which a bitcast shows."""
    twins = []
    for moved in within_last_decimal(inputs):
        if any(moved[name].tobytes() != inputs[name].tobytes() for name in inputs):
            loaded.reset()
            twins.append(loaded.invoke(key, moved))
    return twins


def _inputs(invocation: Invocation, signature: Signature, entry: ListedCase) -> Tensors:
    inputs = {}
    for name in (*invocation.zeroed, *invocation.inputs):
        spec = signature.inputs.get(name)
        if spec is None:
            raise ModelError("run", f"The model has no input {name}. It has {', '.join(signature.inputs) or 'none'}.")
        shape = invocation.shapes.get(name, tuple(1 if size is None else size for size in spec.shape or ()))
        if name in invocation.inputs:
            is_real = entry.is_ours and holds_real_values(spec)  # Upstream's runner takes every input as codes.
            values = _parse(name, invocation.inputs[name], "float32" if is_real else spec.dtype)
            values = as_stored(values, spec) if is_real else values
        elif math.prod(shape) <= _MOST_ZEROED_VALUES:
            values = np.full(math.prod(shape), b"" if spec.dtype == "string" else 0, numpy_dtype(spec.dtype))
        else:
            raise _Unreadable(f"init_state asks for more than {_MOST_ZEROED_VALUES:,} values of {name}")
        if values.size != math.prod(shape):
            raise _Unreadable(f"the input {name} has {values.size} values for the shape {format_shape(shape)}")
        inputs[name] = values.astype(numpy_dtype(spec.dtype)).reshape(shape)
    return inputs


def _output_faults(
    entry: ListedCase, invocation: Invocation, outputs: Tensors, loaded: LoadedModel, twins: Sequence[Tensors] = ()
) -> list[str]:
    # Upstream's grammar lets a call check some outputs only. Our own archives state them all.
    stated = invocation.outputs.keys()
    if stated - outputs.keys() or (entry.is_ours and stated != outputs.keys()):
        return [f"the outputs are {sorted(outputs)}, and the reference has {sorted(stated)}"]
    faults = []
    for name, text in invocation.outputs.items():
        actual, others = outputs[name], [twin[name] for twin in twins]
        is_real = holds_real_values(main_signature(loaded.signatures).outputs[name])
        expected = _parse(
            name, text, entry.checks.output_dtypes.get(name, "float32" if is_real else dtype_name(actual))
        )
        shape = invocation.output_shapes.get(name, actual.shape)
        if expected.size != math.prod(shape):
            faults.append(f"output {name} has {expected.size} expected values for the shape {format_shape(shape)}")
        elif fault := judge_output(
            name, expected.reshape(shape), actual, entry, loaded.model, loaded.device.precision, others
        ):
            faults.append(f"output {name} {fault}")
    return faults


def _parse(name: str, text: str, dtype: str) -> np.ndarray:
    try:
        return parse_values(text, dtype)
    except (ValueError, TypeError) as error:
        raise _Unreadable(f"the values of {name} are not {dtype} ({str(error)[:100]})") from None
