"""Prints how many planted faults are caught and rightly blamed, and how many sound conversions are called faults.

python -m benchmarks.verdicts [--seeds=10] [--faults=5] [--jobs=N] [--keep=FOLDER] [PART_OF_A_MODEL'S_NAME ...]

It exits 1 if under 99% are caught, on any false alarm, or if under 95% are blamed rightly or 1% wrongly.
With --device=gpu,micro it tries each sound conversion once on those devices instead, and plants nothing.
"""

import argparse
import functools
import multiprocessing
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.verdicts.on_devices import report_devices, try_on_devices
from benchmarks.verdicts.trials import Trial, try_model
from tflite_testing._workers.pool import job_count

_GOAL, _RIGHT_BLAME, _WRONG_BLAME = 0.99, 0.95, 0.01
_BLAMES = ("right", "a range", "none", "wrong")
_REFERENCES = ("the source", "the float file")


def _row(label: str, trials: list[Trial]) -> str:
    planted = Counter(trial.outcome for trial in trials if trial.fault)
    sound = Counter(trial.outcome for trial in trials if not trial.fault)
    cells = [
        f"{planted['fault']} of {planted.total() - planted['no effect']}",
        planted["no effect"],
        f"{sound['fault']} of {sound.total() - sound['no conversion']}",
        sound["rounding"],
        sound["no conversion"],
    ]
    return f"| {label} | {' | '.join(map(str, cells))} |"


def _report(trials: list[Trial], verbose: bool) -> bool:
    missed = [trial for trial in trials if trial.fault and trial.outcome in ("pass", "rounding")]
    alarms = [trial for trial in trials if not trial.fault and trial.outcome == "fault"]
    for trial in (*missed, *alarms):
        what = f"Missed: {trial.fault} at " if trial.fault else "False alarm"
        detail = trial.detail if verbose else trial.detail.partition("\n")[0] * bool(trial.fault)
        print(f"{trial.model}, {trial.quantization}. {what}{detail}")
    print("\n| | Faults caught | Without effect | False alarms | Ruined by rounding | Not converted |")
    print("|---" * 6 + "|")
    for label in dict.fromkeys(trial.quantization for trial in trials):
        print(_row(label, [trial for trial in trials if trial.quantization == label]))
    print(_row("All", trials))
    caught = sum(trial.outcome == "fault" for trial in trials if trial.fault)
    judged = sum(trial.outcome != "no conversion" for trial in trials if not trial.fault)
    rate = caught / max(caught + len(missed), 1)
    print(f"\nCaught: {rate:.1%}. False alarms: {len(alarms) / max(judged, 1):.1%}.")
    return rate >= _GOAL and not alarms


def _report_blame(trials: list[Trial], verbose: bool) -> bool:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for trial in trials:
        for reference, (blame, text) in zip(_REFERENCES, trial.blames, strict=False):
            counts[f"{'Float' if trial.quantization == 'float' else 'Quantized'}, against {reference}"][blame] += 1
            if blame in _BLAMES[1:]:
                where = f"{trial.fault} at {trial.detail.splitlines()[0]}"
                print(f"{trial.model}, {trial.quantization}, against {reference}. Blame: {blame}, for {where}")
                print(f"{text}\n" * verbose, end="")
    print("\n| | Caught | The right op | A range of ops | No op | A wrong op |\n" + "|---" * 6 + "|")
    is_met = True
    for label, count in sorted(counts.items()):
        caught = sum(count[blame] for blame in _BLAMES)
        cells = (f"{count[one]} ({count[one] / max(caught, 1):.1%})" for one in _BLAMES)
        print(f"| {label} | {caught} | {' | '.join(cells)} |")
        is_met &= count["right"] >= _RIGHT_BLAME * caught and count["wrong"] < _WRONG_BLAME * max(caught, 1)
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Only the models whose name holds one of these.")
    parser.add_argument("--seeds", type=int, default=10, help="For each sound conversion.")
    parser.add_argument("--faults", type=int, default=5, help="Planted in each conversion, one at a time.")
    parser.add_argument("--device", help="Devices, with commas between them.")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--keep", type=Path, help="A folder that keeps the exported models for the next run.")
    parser.add_argument("--verbose", action="store_true", help="Print the whole text of each wrong verdict.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        subprocess.run([sys.executable, "-m", "benchmarks.verdicts.models", folder], check=True)
        sources = [
            path for path in sorted(folder.iterdir()) if any(part in path.name for part in arguments.names or [""])
        ]
        work = functools.partial(try_model, seeds=arguments.seeds, faults=arguments.faults)
        with ProcessPoolExecutor(job_count(arguments.jobs), multiprocessing.get_context("fork")) as pool:
            if arguments.device:
                on_devices = pool.map(functools.partial(try_on_devices, devices=arguments.device.split(",")), sources)
                return 0 if report_devices([trial for some in on_devices for trial in some], arguments.verbose) else 1
            trials = [trial for some in pool.map(work, sources) for trial in some]
    return 0 if _report(trials, arguments.verbose) & _report_blame(trials, arguments.verbose) else 1


if __name__ == "__main__":
    sys.exit(main())
