"""Tests the built cases of the `rare` and `elsewhere` parts, and reports the held-out models apart.

A case is a folder with a source, its correct file, a file for each bug, and a manifest of the bugs and their op types.
The manifest of a `rare` case also says whether it is held out.
"""

import hashlib
import json
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.verdicts.trials import MIN_LOCATED, run_diff

SOURCE, CORRECT, MANIFEST = "source", "correct", "case.json"
GROUPS = ("all", "development", "held_out")
_MIN_CAUGHT = 0.95


@dataclass(frozen=True)
class CaseTrial:
    """The test of one file. `outcome` is pass, bug, rounding or error. `named` are the op types in its diagnoses."""

    model: str
    held_out: bool
    file: str
    culprit: str | None
    outcome: str
    named: frozenset[str]
    log: str

    @property
    def has_bug(self) -> bool:
        return self.file != CORRECT

    @property
    def is_caught(self) -> bool:
        return self.has_bug and self.outcome == "bug"

    @property
    def is_false_alarm(self) -> bool:
        return not self.has_bug and self.outcome != "pass"

    @property
    def is_located(self) -> bool:
        return self.named == {self.culprit}


def is_selected(name: str, name_parts: Sequence[str]) -> bool:
    return not name_parts or any(part in name for part in name_parts)


def is_in_group(group: str, held_out: bool) -> bool:
    return group in ("all", "held_out" if held_out else "development")


def is_held_out_by_name(part: str, name: str) -> bool:
    return part == "elsewhere" and int(hashlib.sha256(name.encode()).hexdigest(), 16) % 3 == 0


def is_held_out(folder: Path) -> bool:
    """Says whether a built model is held out. Its name decides, or for a case of `rare` its manifest."""
    if folder.parent.name in ("random", "elsewhere"):
        return is_held_out_by_name(folder.parent.name, folder.name)
    return bool(json.loads((folder / MANIFEST).read_text()).get("held_out"))


def built_models(part: Path, group: str, name_parts: Sequence[str]) -> list[Path]:
    """Returns the selected models in a part's folder. A case without a manifest is not proven, and is left out."""
    folders = [path for path in sorted(part.glob("*")) if part.name == "random" or (path / MANIFEST).exists()]
    return [path for path in folders if is_selected(path.name, name_parts) and is_in_group(group, is_held_out(path))]


def mark_held_out(folder: Path, held_out: bool) -> None:
    """Corrects the manifest of a kept case whose model has changed its group."""
    if is_held_out(folder) != held_out:
        manifest = folder / MANIFEST
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"held_out": held_out}))


def _try_file(folder: Path, file: str, culprit: str | None) -> CaseTrial:
    try:
        outcome, log, diagnoses = run_diff(tensorflow_model=folder / SOURCE, tflite_model=folder / f"{file}.tflite")
    except Exception:  # A usage error or a crash catches no bug, and is a false alarm for a correct file.
        outcome, log, diagnoses = "error", traceback.format_exc(), []
    named = frozenset(diagnosis["op"]["kernel"] for diagnosis in diagnoses if diagnosis["op"])
    return CaseTrial(folder.name, is_held_out(folder), file, culprit, outcome, named, log)


def try_case(folder: Path) -> list[CaseTrial]:
    culprits = {CORRECT: None} | json.loads((folder / MANIFEST).read_text())["bugs"]
    return [_try_file(folder, file, culprit) for file, culprit in culprits.items()]


def _problem(trial: CaseTrial) -> str | None:
    if trial.is_false_alarm:
        return f"False alarm ({trial.outcome})"
    if trial.has_bug and not trial.is_caught:
        return f"Missed ({trial.outcome})"
    if trial.culprit and not trial.is_located:
        return f"Not located (the bug is in {trial.culprit}; named: {', '.join(sorted(trial.named)) or 'no op'})"
    return None


def _fraction(flags: list[bool]) -> str:
    return f"{sum(flags)} of {len(flags)} ({sum(flags) / len(flags):.1%})" if flags else "-"


def _report_row(label: str, trials: list[CaseTrial]) -> bool:
    """Prints a row of the table, and returns whether its trials meet the goals."""
    caught = [trial.is_caught for trial in trials if trial.has_bug]
    located = [trial.is_located for trial in trials if trial.is_caught and trial.culprit]
    alarms = [trial.is_false_alarm for trial in trials if not trial.has_bug]
    failing_models = {trial.model for trial in trials if trial.is_false_alarm}
    doubtful = sum(trial.is_caught and trial.model in failing_models for trial in trials)
    print(f"| {label} | {_fraction(caught)} | {doubtful} | {_fraction(located)} | {_fraction(alarms)} |")
    return sum(caught) >= _MIN_CAUGHT * len(caught) and sum(located) >= MIN_LOCATED * len(located) and not any(alarms)


def report_cases(trials: list[CaseTrial], show_held_out: bool) -> bool:
    """Prints the wrong verdicts and a table, and returns whether all the models together meet the goals."""
    for trial in trials:
        if (problem := _problem(trial)) and (show_held_out or not trial.held_out):
            print(f"{trial.model}, {trial.file}. {problem}.\n{trial.log}\n")
    print("| Models | Bugs caught | Of those, the correct file fails too | Located | False alarms |")
    print("|---" * 5 + "|")
    _report_row("Development", [trial for trial in trials if not trial.held_out])
    _report_row("Held out", [trial for trial in trials if trial.held_out])
    return _report_row("All", trials)
