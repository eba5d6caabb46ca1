"""Tests one model's correct conversions on devices. A failure is a false alarm, unless its cause is listed here."""

import functools
import json
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tflite_testing
from benchmarks.verdicts.trials import QUANTIZATIONS, RUNS, is_degraded_by_rounding
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, SourceOptions
from tflite_testing._run.session import Session
from tflite_testing._tflite.flatbuffer import Flatbuffer

_UNSUPPORTED = re.compile(r"cannot run \d+ ops? of the model|does not support tensors of dynamic size")
OUTCOMES = ("passes", "unsupported", "rounding", "confirmed", "false alarm")
# A standalone script reproduced each of these bugs. The keys match the model, quantization, device and message.
_CONFIRMED = {
    r"micro .*SPACE_TO_BATCH_ND.* the shape \[1,": "TFLite Micro plans by the file, which has a batch of 1.",
    r"gpu.*REDUCE_MAX.*only if Op#\d+ ADD": "A REDUCE_MAX that is fused with an ADD gives a value that is too large.",
    r"diffusion_step int8 gpu.*Op#\d+ ADD": "An int8 ADD that broadcasts over an image is wrong.",
    r"language float16 gpu,.*Op#\d+ SELECT_V2": "In float32, SELECT_V2 reads a float16 constant as 0.",
    r"bidirectional int8 gpu.*SIGSEGV": "The accelerator crashes in the first call.",
}


@dataclass(frozen=True)
class DeviceTrial:
    model: str
    quantization: str
    device: str
    outcome: str
    detail: str


def try_on_devices(source: Path, devices: Sequence[str]) -> list[DeviceTrial]:
    """Tests each conversion with a dynamic batch size, and again with a fixed size where the result advises that."""
    trials = []
    for quantization in QUANTIZATIONS:
        runs = _runs(source, quantization, devices)
        again = [name for name, run in runs.items() if "input_layer_shape" in json.dumps(run)]
        fixed = _runs(source, quantization, again, **_batch_of_one(source)) if again else {}
        for device, run in (runs | {f"{name}, batch fixed": run for name, run in fixed.items()}).items():
            where = source.name, quantization or "float", device
            trials.append(DeviceTrial(*where, *_classify(" ".join(where), run)))
    return trials


def _runs(source: Path, quantization: str | None, devices: Sequence[str], **more: Any) -> dict[str, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        options = {"quantization": quantization, "num_runs_per_pass": RUNS, "report_dir": folder, **more}
        tflite_testing.diff(tensorflow_model=source, devices=list(devices), **options)
        return {run["delegate"]: run for run in json.loads(Path(folder, "report.json").read_text())["runs"]}


@functools.cache
def _batch_of_one(source: Path) -> dict[str, str]:
    with Session(share_tensorflow=True) as session:
        model = session.convert(OpenSource(SourceOptions(source)), ConversionOptions(), InputOptions()).model
    ((_, signature),) = Flatbuffer.read(model).signatures().items()
    shapes = (",".join(str(size or 1) for size in spec.shape or ()) for spec in signature.inputs.values())
    return {"input_layer": ",".join(signature.inputs), "input_layer_shape": ":".join(shapes)}


def _classify(where: str, run: dict[str, Any]) -> tuple[str, str]:
    findings, diagnosis = run["findings"], run["diagnosis"] or {"lines": []}
    text = "\n".join([*(finding["message"] for finding in findings), *diagnosis["lines"]])
    if not findings:
        return "passes", ""
    delegated_nothing = not run["delegated_ops"] and all(finding["kind"] == "vacuous" for finding in findings)
    if delegated_nothing or all(_UNSUPPORTED.search(finding["message"]) for finding in findings):
        return "unsupported", text
    if is_degraded_by_rounding(run):
        return "rounding", text
    causes = [cause for pattern, cause in _CONFIRMED.items() if re.search(pattern, f"{where} {text}", re.DOTALL)]
    return ("confirmed", causes[0]) if causes else ("false alarm", text)


def report_devices(trials: list[DeviceTrial], verbose: bool) -> bool:
    for trial in trials:
        if trial.outcome in (OUTCOMES[1:] if verbose else OUTCOMES[3:]):
            print(f"{trial.model}, {trial.quantization}, on {trial.device}: {trial.outcome}. {trial.detail}")
    print("\n| | Pass | Unsupported | Degraded by rounding | Wrong on the device | False alarms |")
    print("|---" * 6 + "|")
    for device in sorted({trial.device for trial in trials}):
        counts = Counter(trial.outcome for trial in trials if trial.device == device)
        print(f"| {device} | {' | '.join(str(counts[outcome]) for outcome in OUTCOMES)} |")
    return all(trial.outcome != "false alarm" for trial in trials)
