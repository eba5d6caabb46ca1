"""What the benchmarks of PyTorch and ONNX sources share: one trial, calls in a framework's Python, and the table."""

import importlib
import json
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import tflite_testing
from benchmarks.verdicts.trials import is_degraded_by_rounding
from tflite_testing._workers.worker import Worker

_MIN_CAUGHT = 0.99
_LISTED = re.compile(r"(?:converter folded|They end in|is missing: \w+, from the layer) (.*?)(?: into | \(|\.$)", re.M)
_LARGE = 10**7  # A source of more bytes gets fewer samples, and one kind of kernel.


class Trial(NamedTuple):
    """A test of one converted model.

    Attributes:
      bug: The kind of the planted bug, or None for the correct model.
      right: The layers that count as the right answer.
      outcome: One of pass, rounding and bug.
      named: The layer that the diagnosis names.
      is_listed: Whether the diagnosis names a right layer as folded into the op, missing, or a range's last.
    """

    model: str
    quantization: str
    bug: str | None
    right: list[str]
    outcome: str
    named: str | None
    is_listed: bool


def call_in(worker: Worker, module: str, function: str, *arguments: Any) -> Any:
    """Calls a benchmark's function in a framework's worker, since this process cannot import the framework."""
    worker.call(exec, f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})")
    names = {"import_module": importlib.import_module, "arguments": arguments}
    return worker.call(eval, f"import_module({module!r}).{function}(*arguments)", names)


def usual_quantization(source: Path) -> str:
    """Large transformers ship with dynamic-range quantization, since int8 activations degrade them."""
    return "dynamic" if source.stat().st_size > _LARGE and "resnet" not in source.name else "int8"


def run_trial(source: Path, model: bytes, quantization: str, bug: str | None, right: list[str]) -> Trial:
    """Tests a converted model against its correct source, and prints the log if the result is not the right one."""
    flags = {"num_runs": 3, "delegate": "xnnpack"} if source.stat().st_size > _LARGE else {"num_runs": 20}
    with tempfile.TemporaryDirectory() as folder:
        result = tflite_testing.diff(model=source, tflite_model=model, report_dir=folder, **flags)
        runs = json.loads(Path(folder, "report.json").read_text())["runs"]
    if result.passed or (runs and all(is_degraded_by_rounding(run) or not run["findings"] for run in runs)):
        outcome, named, listed = "pass" if result.passed else "rounding", None, []
    else:
        diagnosis = next((run["diagnosis"] for run in runs if run["diagnosis"]), None) or {}
        outcome, named = "bug", diagnosis.get("layer") or (diagnosis.get("op") or {}).get("layer")
        listed = re.split(r", | and |\n", "\n".join(_LISTED.findall("\n".join(diagnosis.get("lines", ())))))
    trial = Trial(source.stem, quantization, bug, right, outcome, named, not set(listed).isdisjoint(right))
    is_right = named in right or trial.is_listed if bug else outcome != "bug"
    print(*trial, *([] if is_right else ["\n", result]), file=sys.stderr, flush=True)
    return trial


def print_table(trials: Iterable[Trial], layer: str, min_located: float) -> bool:
    """Prints the counts, and returns whether they meet the goals. `layer` is the framework's word for a layer."""
    groups: dict[str, list[Trial]] = {"Float": [], "Quantized": []}
    for trial in trials:
        groups["Float" if trial.quantization == "float" else "Quantized"].append(trial)
    print(f"| | Bugs caught | At the right {layer} | Or listed with the op | False alarms |\n|---|---|---|---|---|")
    is_met = True
    for title, rows in groups.items():
        bugs, correct = [row for row in rows if row.bug], [row for row in rows if not row.bug]
        caught, located = sum(row.outcome == "bug" for row in bugs), sum(row.named in row.right for row in bugs)
        alarms = sum(row.outcome == "bug" for row in correct)
        listed = sum(row.named in row.right or row.is_listed for row in bugs)
        print(f"| {title} | {caught} of {len(bugs)} | {located} | {listed} | {alarms} of {len(correct)} |")
        is_met &= caught >= _MIN_CAUGHT * len(bugs) and located >= min_located * len(bugs) and not alarms
    return is_met
