"""Writes a reproducer: a folder that shows a bug to someone who has only the source's framework and LiteRT.

The last line of its README is a Markdown comment with a checksum of each file. A later run uses the checksums to tell
our files from those that the user has added or edited, and replaces only ours.

A delegate library is not copied: the script refers to it by its path.
"""

import contextlib
import os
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

from tflite_testing._compare.thresholds import CONSTANT_LSB, DEFAULT_MIN_SQNR_DB, RELATIVE_TOLERANCE
from tflite_testing._compare.values import finite_magnitude, largest, largest_error
from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import write_bytes
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Signature, TensorSpec, dtype_name, is_inexact
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.remote.device import AgentDevice, source_of
from tflite_testing._frameworks.tensorflow.shrinking.graph_candidate import GraphCandidate
from tflite_testing._inputs.replay import save_replay
from tflite_testing._options.conversion import BUILTIN, INTEGER_OPS, ConversionOptions
from tflite_testing._shrink.conversion_script import conversion_script
from tflite_testing._shrink.file_candidate import FileCandidate
from tflite_testing._shrink.file_tensors import real_values
from tflite_testing._shrink.readme import readme_text
from tflite_testing._shrink.trial import FailingCandidate, save_calibration_samples
from tflite_testing._tflite.constants import read_constant
from tflite_testing._workers.child import INTERRUPTS

README, SCRIPT = "README.md", "reproduce.py"
FILE_NAMES = (
    SCRIPT,
    "model.pb",
    "model.onnx",
    "constants.npz",
    "model.tflite",
    "reference.tflite",
    "inputs.npz",
    "calibration.npz",
    "on_device.py",
    README,
)
_CHECKSUMS = re.compile(rb"\n\[//\]: # \(checksums ([^()\n]*)\)\n")
# A reproducer from release 0.1.0 has no checksums. It is recognized by the settings in its script, and its README
# lists its files.
_SCRIPT_WITHOUT_CHECKSUMS = re.compile(rb"^SETTINGS = \\\n\{'inputs': .*^ 'is_stateless': ", re.MULTILINE | re.DOTALL)
_LISTED_FILE = re.compile(rb"^\| `([\w.]+)` \||`(on_device\.py)`", re.MULTILINE)
_SETTINGS_PLACEHOLDER = "SETTINGS: dict[str, Any] = {}"
_CONVERSION_SECONDS = 60  # Added to the script's timeout, unless the bug is a hang.


def own_files(folder: Path) -> set[str]:
    """Returns the names of the files in `folder` that `shrink` or `fuzz` wrote, and that nobody has edited since."""
    present = {name: (folder / name).read_bytes() for name in FILE_NAMES if (folder / name).is_file()}
    readme = present.get(README, b"")
    if found := _CHECKSUMS.search(readme):
        present[README] = readme.replace(found[0], b"", 1)
        return {
            name for name, content in present.items() if _checksum_entry(name, content).encode() in found[1].split()
        }
    listed = {(in_table or in_text).decode() for in_table, in_text in _LISTED_FILE.findall(readme)}
    if "inputs.npz" in listed and _SCRIPT_WITHOUT_CHECKSUMS.search(present.get(SCRIPT, b"")):
        return present.keys() & {README, SCRIPT, *listed}
    return set()


def check_replaceable(folder: Path) -> None:
    """Raises RequestError if writing a reproducer to `folder` could overwrite a file that the user wrote or edited."""
    own = own_files(folder)
    if others := [name for name in FILE_NAMES if name not in own and (folder / name).exists()]:
        raise RequestError(
            f"{folder} contains files of yours, or files that you have edited, which a reproducer could overwrite: "
            f"{', '.join(others)}. Move them, or give a new folder as --output_dir."
        )


def remove_reproducer(folder: Path) -> None:
    """Deletes the files of an earlier reproducer in `folder`, and leaves the user's files."""
    for name in sorted(own_files(folder), key=FILE_NAMES.index):  # The README has the checksums, so it goes last.
        (folder / name).unlink()


def replace_reproducer(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes `files` and their checksums to `folder`, replacing any earlier reproducer.

    Raises RequestError if that could overwrite a file of the user's.
    """
    check_replaceable(folder)
    files = {**files, README: _CHECKSUMS.sub(b"", files[README])}
    entries = " ".join(_checksum_entry(name, files[name]) for name in FILE_NAMES if name in files)
    remove_reproducer(folder)
    write_bytes(folder / README, files.pop(README) + f"\n[//]: # (checksums {entries})\n".encode())
    for name, content in files.items():
        write_bytes(folder / name, content)


def _checksum_entry(name: str, content: bytes) -> str:
    return f"{name}:{zlib.crc32(content):08x}"


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Delays Ctrl-C and termination signals until the block ends, so that a set of files is never half written."""
    signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, INTERRUPTS)


def write_reproducer(
    folder: Path, outcome: FailingCandidate, device: Device, is_final: bool, is_bug: bool = True
) -> None:
    """Writes a failing candidate's model, inputs, script and README to `folder`, replacing any earlier reproducer.

    `is_final` is false if shrinking has not finished.
    """
    agent = device if isinstance(device, AgentDevice) else None
    if agent and outcome.model:
        outcome = replace(outcome, model=agent.as_loaded(outcome.model))
    files = {
        "on_device.py": agent and source_of(agent.launch().backend).encode(),
        "model.pb": outcome.graph,
        "model.tflite": outcome.model and outcome.model.content[:],
        "reference.tflite": outcome.reference and outcome.reference.content[:],
        README: readme_text(outcome, device, is_final, is_bug).encode(errors="replace"),
        SCRIPT: _script(outcome, device).encode(),
        **(outcome.written.files if outcome.written else {}),
    }
    with tempfile.TemporaryDirectory(prefix="tflite_testing_") as scratch:
        save_replay(Path(scratch, "inputs.npz"), outcome.candidate.schedule())
        if outcome.conversion and outcome.conversion.calibrates:
            save_calibration_samples(Path(scratch, "calibration.npz"), outcome.candidate)
        files |= {path.name: path.read_bytes() for path in Path(scratch).iterdir()}
    with interrupts_deferred():
        replace_reproducer(folder, {name: content for name, content in files.items() if content})


def reproduces(folder: Path, python: Path | None = None) -> bool:
    """Runs the script of the reproducer in `folder`, by default with this Python, and says whether it shows the bug."""
    environment = dict(os.environ)
    if python not in (None, Path(sys.executable)):  # Our own packages must not take the place of that Python's.
        environment = {name: value for name, value in environment.items() if not name.startswith("PYTHON")}
    command = [python or sys.executable, "-B", folder / SCRIPT]
    return subprocess.run(command, capture_output=True, env=environment).returncode == 1


def _script(outcome: FailingCandidate, device: Device) -> str:
    """Returns the text of reproduce.py, with this candidate's settings filled in."""
    timeout = device.options.run_timeout + (0 if outcome.failure.is_hang else _CONVERSION_SECONDS)
    if outcome.written:  # The converter needs that time even if the model then hangs.
        timeout = device.options.run_timeout + _CONVERSION_SECONDS
        return conversion_script(outcome, device, dict(_tolerances(outcome)), timeout)
    candidate, options = outcome.candidate, outcome.conversion or ConversionOptions()
    target_ops = set(options.target_ops)
    if options.quantization == "int16x8":
        target_ops.add(INTEGER_OPS["int16x8"])
    outputs = candidate.outputs if isinstance(candidate, GraphCandidate) else _signature(outcome).outputs
    settings = {
        "inputs": list(candidate.samples()[0]),
        "outputs": [f"y{number}" for number in range(len(outputs))],
        "calls": len(candidate.calls),
        "quantization": options.quantization,
        "target_ops": sorted(target_ops),
        "converter": _converter_attributes(options, list(candidate.samples()[0])),
        "delegate": device.name if device.on_host else BUILTIN,
        "device": _device_settings(device, outcome) if isinstance(device, AgentDevice) else None,
        "delegate_options": device.options.delegate_options,
        "num_threads": device.options.num_threads,
        "timeout": timeout,
        "tolerances": dict(_tolerances(outcome)),
        "constant": _wrong_constant(outcome),
        "is_failure": outcome.failure.kind in ("convert", "run"),
        "is_stateless": outcome.failure.kind == "state",
    }
    text = Path(__file__).with_name(SCRIPT).read_text(encoding="utf-8")
    return text.replace(
        _SETTINGS_PLACEHOLDER, f"SETTINGS = \\\n{pprint.pformat(settings, width=110, sort_dicts=False)}"
    )


def _device_settings(device: AgentDevice, outcome: FailingCandidate) -> dict[str, Any]:
    def types_and_scales(specs: Mapping[str, TensorSpec]) -> dict[str, tuple[Any, ...]]:
        return {
            name: (spec.dtype, *(astuple(spec.quantization) if spec.quantization else (0.0, 0)))
            for name, spec in specs.items()
        }

    def without_home(word: str) -> str:
        return re.sub(f"^{re.escape(str(Path.home()))}/", "~/", word)

    assert outcome.model is not None
    launch, signature = device.launch(), _signature(outcome)
    return {
        "needs": device.needs,
        "proof": device.proof,
        "command": list(map(without_home, launch.command)),
        "environment": {name: without_home(value) for name, value in launch.environment},
        "key": signature.key,
        "inputs": types_and_scales(signature.inputs),
        "outputs": types_and_scales(signature.outputs),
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
    """Yields the script's absolute tolerance for each wrong output.

    That is half of the output's largest error, or the default tolerance if the error is not finite or if a float
    output's error reaches the default.
    """
    if outcome.failure.kind == "state":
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
        is_quantized = check.comparison.criteria[DEFAULT_SIGNATURE, name].numerics.quantization is not None
        default = size * (10 ** (-DEFAULT_MIN_SQNR_DB["int8"] / 20) if is_quantized else RELATIVE_TOLERANCE)
        tolerance = error / 2 if error < np.inf and (is_quantized or error < default) else default
        yield name, float(f"{tolerance:.3g}")


def _wrong_constant(outcome: FailingCandidate) -> tuple[str, str, float] | None:
    """Returns the name in both files of a constant that the audit found wrong, and a tolerance for comparing it.

    The script compares such a constant directly, since the rounding of a quantized model's outputs could hide it.
    """
    candidate, audited = outcome.candidate, outcome.check and outcome.check.audit_failure
    if not isinstance(candidate, FileCandidate) or not candidate.reference or not audited or not audited.tensor:
        return None
    if (name := audited.tensor.name) not in candidate.partners or name not in candidate.constants():
        return None
    error = largest_error(real_values(candidate.reference, candidate.partners[name]), candidate.constants()[name])
    half_step = CONSTANT_LSB * largest(read_constant(candidate.model, 0, audited.tensor).step)
    return name, candidate.partners[name], float(min(half_step or error / 2, error * 0.999))
