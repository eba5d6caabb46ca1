"""Writes a reproducer: a folder that shows a fault to someone who has only TensorFlow and LiteRT."""

import pprint
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np

from tflite_testing._compare.thresholds import CONSTANT_STEPS, FLOORS_DB, RELATIVE_TOLERANCE
from tflite_testing._compare.values import finite_magnitude, largest, largest_error
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Signature, TensorSpec, dtype_name, is_inexact
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.remote.connection import source_of
from tflite_testing._devices.remote.device import AgentDevice
from tflite_testing._frameworks.tensorflow.shrinking.graph_specimen import GraphSpecimen
from tflite_testing._inputs.replay import save_replay
from tflite_testing._options.conversion import INTEGER_OPS, ConversionOptions
from tflite_testing._options.modes import BUILTIN
from tflite_testing._shrink.file_specimen import FileSpecimen
from tflite_testing._shrink.file_tensors import real_values
from tflite_testing._shrink.ownership import README, SCRIPT, replace_reproducer
from tflite_testing._shrink.readme import readme_text
from tflite_testing._shrink.trial import FailingSpecimen, save_samples
from tflite_testing._tflite.constants import read_constant
from tflite_testing._workers.child import INTERRUPTS

_SLOT = "SETTINGS: dict[str, Any] = {}"
_CONVERTING_SECONDS = 60


def write_reproducer(folder: Path, outcome: FailingSpecimen, device: Device, is_final: bool) -> None:
    """It takes the place of an earlier one. An interrupt waits until all its files belong together."""
    agent = device if isinstance(device, AgentDevice) else None
    if agent and outcome.model:
        outcome = replace(outcome, model=agent.as_loaded(outcome.model))
    files = {
        "on_device.py": agent and source_of(agent.launch().backend).encode(),
        "model.pb": outcome.graph,
        "model.tflite": outcome.model and outcome.model.content[:],
        "reference.tflite": outcome.reference and outcome.reference.content[:],
        README: readme_text(outcome, device, is_final).encode(errors="replace"),
        SCRIPT: _script(outcome, device).encode(),
    }
    with tempfile.TemporaryDirectory(prefix="tflite_testing_") as scratch:
        save_replay(Path(scratch, "inputs.npz"), outcome.specimen.plan())
        if outcome.conversion and outcome.conversion.calibrates:
            save_samples(Path(scratch, "calibration.npz"), outcome.specimen)
        files |= {path.name: path.read_bytes() for path in Path(scratch).iterdir()}
    signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)
    try:
        replace_reproducer(folder, {name: content for name, content in files.items() if content})
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, INTERRUPTS)


def reproduces(folder: Path) -> bool:
    return subprocess.run([sys.executable, folder / SCRIPT], capture_output=True).returncode == 1


def _script(outcome: FailingSpecimen, device: Device) -> str:
    specimen, options = outcome.specimen, outcome.conversion or ConversionOptions()
    outputs = specimen.outputs if isinstance(specimen, GraphSpecimen) else _signature(outcome).outputs
    settings = {
        "inputs": list(specimen.samples()[0]),
        "outputs": [f"y{number}" for number in range(len(outputs))],
        "calls": len(specimen.calls),
        "quantization": options.quantization,
        "target_ops": sorted({*options.target_ops, *([INTEGER_OPS["int16x8"]] * (options.quantization == "int16x8"))}),
        "converter": _converter_attributes(options, list(specimen.samples()[0])),
        "delegate": device.name if device.on_host else BUILTIN,
        "device": _device_settings(device, outcome) if isinstance(device, AgentDevice) else None,
        "delegate_options": device.options.delegate_options,
        "num_threads": device.options.num_threads,
        "timeout": device.options.run_timeout + _CONVERTING_SECONDS * (not outcome.symptom.is_hang),
        "tolerances": dict(_tolerances(outcome)),
        "constant": _constant(outcome),
        "is_failure": outcome.symptom.kind in ("convert", "run"),
        "is_stateless": outcome.symptom.kind == "state",
    }
    text = Path(__file__).with_name(SCRIPT).read_text(encoding="utf-8")
    return text.replace(_SLOT, f"SETTINGS = \\\n{pprint.pformat(settings, width=110, sort_dicts=False)}")


def _device_settings(device: AgentDevice, outcome: FailingSpecimen) -> dict[str, Any]:
    def grids(specs: Mapping[str, TensorSpec]) -> dict[str, tuple[Any, ...]]:
        return {
            name: (spec.dtype, *(astuple(spec.quantization) if spec.quantization else (0.0, 0)))
            for name, spec in specs.items()
        }

    def public(word: str) -> str:
        return re.sub(f"^{re.escape(str(Path.home()))}/", "~/", word)

    assert outcome.model is not None
    launch, signature = device.launch(), _signature(outcome)
    return {
        "needs": device.needs,
        "proof": device.proof,
        "command": list(map(public, launch.command)),
        "environment": {name: public(value) for name, value in launch.environment},
        "key": signature.key,
        "inputs": grids(signature.inputs),
        "outputs": grids(signature.outputs),
        "settings": device.settings(outcome.model),
    }


def _signature(outcome: FailingSpecimen) -> Signature:
    assert outcome.model is not None
    return outcome.model.signatures()[DEFAULT_SIGNATURE]


def _converter_attributes(options: ConversionOptions, inputs: list[str]) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "allow_custom_ops": options.allow_custom_ops,
        "experimental_new_quantizer": options.mlir_quantizer,
    }
    if options.calibrates:
        attributes |= {"inference_input_type": options.input_type, "inference_output_type": options.output_type}
    if ranges := options.stated_ranges:
        attributes |= {
            "inference_type": ranges.inference_type,
            "inference_input_type": options.input_type,
            "quantized_input_stats": dict(zip(inputs, ranges.input_stats, strict=True)),
            "default_ranges_stats": ranges.default_range,
        }
    return attributes


def _tolerances(outcome: FailingSpecimen) -> Iterator[tuple[str, float]]:
    """Of each wrong output: half of its worst error, or the float rule's if that error is no number."""
    if outcome.symptom.kind == "state":
        yield from dict.fromkeys(_signature(outcome).outputs, 0.0).items()
    if (check := outcome.check) is None or check.recording.failure:
        return
    wrong = {name.partition("/")[2] for finding in check.judgement.findings() for name in finding.outputs}
    for name in sorted(wrong):
        pairs = [
            (expected, (check.recording.outputs(call) or {})[name])
            for call, expected in check.reference.series(DEFAULT_SIGNATURE, name)
        ]
        error, size = max(largest_error(*pair) for pair in pairs), 0.0
        if is_inexact(dtype_name(pairs[0][0])):
            size = max(largest(finite_magnitude(expected)) for expected, _ in pairs)
        is_rough = check.judgement.criteria[DEFAULT_SIGNATURE, name].numerics.quantization is not None
        usual = size * (10 ** (-FLOORS_DB["int8"] / 20) if is_rough else RELATIVE_TOLERANCE)
        yield name, float(f"{error / 2 if error < np.inf and (is_rough or error < usual) else usual:.3g}")


def _constant(outcome: FailingSpecimen) -> tuple[str, str, float] | None:
    """A wrong constant of a quantized file can be lost in the outputs' rounding, so it is itself compared."""
    specimen, fault = outcome.specimen, outcome.check and outcome.check.audit_fault
    if not isinstance(specimen, FileSpecimen) or not specimen.reference or not fault or not fault.tensor:
        return None
    if (name := fault.tensor.name) not in specimen.partners or name not in specimen.constants():
        return None
    error = largest_error(real_values(specimen.reference, specimen.partners[name]), specimen.constants()[name])
    half_step = CONSTANT_STEPS * largest(read_constant(specimen.model, 0, fault.tensor).step)
    return name, specimen.partners[name], float(min(half_step or error / 2, error * 0.999))
