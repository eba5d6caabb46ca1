"""Writes a reproducer: a folder that shows a fault to someone who has only TensorFlow and LiteRT.

Tells the files of an earlier reproducer from the user's, so that only the former are replaced.

The last line of a reproducer's README, a Markdown comment, has each file's checksum.
"""

import pprint
import re
import signal
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np

from tflite_testing._compare.thresholds import CONSTANT_LSB, FLOORS_DB, RELATIVE_TOLERANCE
from tflite_testing._compare.values import finite_magnitude, largest, largest_error
from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import write_bytes
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Signature, TensorSpec, dtype_name, is_inexact
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.remote.device import AgentDevice, source_of
from tflite_testing._frameworks.tensorflow.shrinking.graph_candidate import GraphCandidate
from tflite_testing._inputs.replay import save_replay
from tflite_testing._options.conversion import BUILTIN, INTEGER_OPS, ConversionOptions
from tflite_testing._shrink.file_candidate import FileCandidate
from tflite_testing._shrink.file_tensors import real_values
from tflite_testing._shrink.readme import readme_text
from tflite_testing._shrink.trial import FailingCandidate, save_samples
from tflite_testing._tflite.constants import read_constant
from tflite_testing._workers.child import INTERRUPTS

README, SCRIPT = "README.md", "reproduce.py"
FILE_NAMES = (
    SCRIPT,
    "model.pb",
    "model.tflite",
    "reference.tflite",
    "inputs.npz",
    "calibration.npz",
    "on_device.py",
    README,
)
_CHECKSUMS = re.compile(rb"\n\[//\]: # \(checksums ([^()\n]*)\)\n")
# A reproducer of release 0.1.0 has no checksums. Its script has these settings, and its README names its files.
_SCRIPT_WITHOUT_CHECKSUMS = re.compile(rb"^SETTINGS = \\\n\{'inputs': .*^ 'is_stateless': ", re.MULTILINE | re.DOTALL)
_LISTED_FILE = re.compile(rb"^\| `([\w.]+)` \||`(on_device\.py)`", re.MULTILINE)


def own_files(folder: Path) -> set[str]:
    """Returns the names of the files that are there as `shrink` or `fuzz` wrote them."""
    present = {name: (folder / name).read_bytes() for name in FILE_NAMES if (folder / name).is_file()}
    readme = present.get(README, b"")
    if found := _CHECKSUMS.search(readme):
        present[README] = readme.replace(found[0], b"", 1)
        return {name for name, content in present.items() if _entry(name, content).encode() in found[1].split()}
    listed = {(in_table or in_text).decode() for in_table, in_text in _LISTED_FILE.findall(readme)}
    if "inputs.npz" in listed and _SCRIPT_WITHOUT_CHECKSUMS.search(present.get(SCRIPT, b"")):
        return present.keys() & {README, SCRIPT, *listed}
    return set()


def check_replaceable(folder: Path) -> None:
    """Raises RequestError if a name that a reproducer may need is that of a file which the user wrote or edited."""
    own = own_files(folder)
    if others := [name for name in FILE_NAMES if name not in own and (folder / name).exists()]:
        raise RequestError(
            f"{folder} holds files of yours, or files that you have edited: {', '.join(others)}. "
            "Move them, or name a new folder as --output_dir."
        )


def remove_reproducer(folder: Path) -> None:
    for name in sorted(own_files(folder), key=FILE_NAMES.index):  # The README vouches for the others, so it goes last.
        (folder / name).unlink()


def replace_reproducer(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes the files in the place of an earlier reproducer. Raises RequestError if the user's are in the way."""
    check_replaceable(folder)
    files = {**files, README: _CHECKSUMS.sub(b"", files[README])}
    entries = " ".join(_entry(name, files[name]) for name in FILE_NAMES if name in files)
    remove_reproducer(folder)
    write_bytes(folder / README, files.pop(README) + f"\n[//]: # (checksums {entries})\n".encode())
    for name, content in files.items():
        write_bytes(folder / name, content)


def _entry(name: str, content: bytes) -> str:
    return f"{name}:{zlib.crc32(content):08x}"


_SLOT = "SETTINGS: dict[str, Any] = {}"
_CONVERTING_SECONDS = 60


def write_reproducer(folder: Path, outcome: FailingCandidate, device: Device, is_final: bool) -> None:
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
        save_replay(Path(scratch, "inputs.npz"), outcome.candidate.schedule())
        if outcome.conversion and outcome.conversion.calibrates:
            save_samples(Path(scratch, "calibration.npz"), outcome.candidate)
        files |= {path.name: path.read_bytes() for path in Path(scratch).iterdir()}
    signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)
    try:
        replace_reproducer(folder, {name: content for name, content in files.items() if content})
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, INTERRUPTS)


def reproduces(folder: Path) -> bool:
    return subprocess.run([sys.executable, folder / SCRIPT], capture_output=True).returncode == 1


def _script(outcome: FailingCandidate, device: Device) -> str:
    candidate, options = outcome.candidate, outcome.conversion or ConversionOptions()
    outputs = candidate.outputs if isinstance(candidate, GraphCandidate) else _signature(outcome).outputs
    settings = {
        "inputs": list(candidate.samples()[0]),
        "outputs": [f"y{number}" for number in range(len(outputs))],
        "calls": len(candidate.calls),
        "quantization": options.quantization,
        "target_ops": sorted({*options.target_ops, *([INTEGER_OPS["int16x8"]] * (options.quantization == "int16x8"))}),
        "converter": _converter_attributes(options, list(candidate.samples()[0])),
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


def _device_settings(device: AgentDevice, outcome: FailingCandidate) -> dict[str, Any]:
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


def _signature(outcome: FailingCandidate) -> Signature:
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


def _tolerances(outcome: FailingCandidate) -> Iterator[tuple[str, float]]:
    """Of each wrong output: half of its worst error, or the float rule's if that error is no number."""
    if outcome.symptom.kind == "state":
        yield from dict.fromkeys(_signature(outcome).outputs, 0.0).items()
    if (check := outcome.check) is None or check.device_run.failure:
        return
    wrong = {name.partition("/")[2] for finding in check.comparison.findings() for name in finding.outputs}
    for name in sorted(wrong):
        pairs = [
            (expected, (check.device_run.outputs(call) or {})[name])
            for call, expected in check.reference.series(DEFAULT_SIGNATURE, name)
        ]
        error, size = max(largest_error(*pair) for pair in pairs), 0.0
        if is_inexact(dtype_name(pairs[0][0])):
            size = max(largest(finite_magnitude(expected)) for expected, _ in pairs)
        is_rough = check.comparison.criteria[DEFAULT_SIGNATURE, name].numerics.quantization is not None
        usual = size * (10 ** (-FLOORS_DB["int8"] / 20) if is_rough else RELATIVE_TOLERANCE)
        yield name, float(f"{error / 2 if error < np.inf and (is_rough or error < usual) else usual:.3g}")


def _constant(outcome: FailingCandidate) -> tuple[str, str, float] | None:
    """A wrong constant of a quantized file can be lost in the outputs' rounding, so it is itself compared."""
    candidate, fault = outcome.candidate, outcome.check and outcome.check.audit_failure
    if not isinstance(candidate, FileCandidate) or not candidate.reference or not fault or not fault.tensor:
        return None
    if (name := fault.tensor.name) not in candidate.partners or name not in candidate.constants():
        return None
    error = largest_error(real_values(candidate.reference, candidate.partners[name]), candidate.constants()[name])
    half_step = CONSTANT_LSB * largest(read_constant(candidate.model, 0, fault.tensor).step)
    return name, candidate.partners[name], float(min(half_step or error / 2, error * 0.999))
