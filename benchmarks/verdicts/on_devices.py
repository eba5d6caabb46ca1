"""Tries one model's sound conversions on devices. A red one is a false alarm, unless its cause is listed here."""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tflite_testing
from benchmarks.verdicts.trials import QUANTIZATIONS, RUNS

OUTCOMES = ("passes", "refused", "rounding", "confirmed", "false alarm")
# Each was seen with a bare script on the device's runtime. By a pattern of the device, model, quantization and text.
_CONFIRMED: dict[str, str] = {}


@dataclass(frozen=True)
class DeviceTrial:
    model: str
    quantization: str
    device: str
    outcome: str
    detail: str


def try_on_devices(source: Path, devices: Sequence[str]) -> list[DeviceTrial]:
    trials = []
    for quantization in QUANTIZATIONS:
        with tempfile.TemporaryDirectory() as folder:
            keywords = {"quantization": quantization, "num_runs_per_pass": RUNS, "report_dir": folder}
            tflite_testing.diff(tensorflow_model=source, devices=list(devices), **keywords)
            report = json.loads(Path(folder, "report.json").read_text())
        for run in report["runs"]:
            where = source.name, quantization or "float", run["delegate"]
            trials.append(DeviceTrial(*where, *_weigh(" ".join(where), run)))
    return trials


def _weigh(where: str, run: dict[str, Any]) -> tuple[str, str]:
    findings, diagnosis = run["findings"], run["diagnosis"] or {"lines": []}
    text = "\n".join([*(one["message"] for one in findings), *diagnosis["lines"]])
    if not findings:
        return "passes", ""
    if run["device"]["refused"] and all(one["kind"] != "mismatch" for one in findings) and not run["delegated_ops"]:
        return "refused", text
    if any("Rounding alone" in note for note in run["notes"]):
        return "rounding", text
    causes = [cause for pattern, cause in _CONFIRMED.items() if re.search(pattern, f"{where} {text}", re.DOTALL)]
    return ("confirmed", causes[0]) if causes else ("false alarm", text)


def report_devices(trials: list[DeviceTrial], verbose: bool) -> bool:
    for one in trials:
        if one.outcome in (OUTCOMES[1:] if verbose else OUTCOMES[3:]):
            print(f"{one.model}, {one.quantization}, on {one.device}: {one.outcome}. {one.detail}")
    print("\n| | Pass | Refused by the device | Ruined by rounding | Red for a confirmed cause | False alarms |")
    print("|---" * 6 + "|")
    for device in dict.fromkeys(one.device for one in trials):
        counts = Counter(one.outcome for one in trials if one.device == device)
        print(f"| `{device}` | {' | '.join(str(counts[outcome]) for outcome in OUTCOMES)} |")
    return all(one.outcome != "false alarm" for one in trials)
