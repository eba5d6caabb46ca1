"""python -m benchmarks.planted_faults: exits 1 unless every fault is caught, 95% are located and no alarm is false."""

import argparse
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from benchmarks.planted_faults.experiment import Experiment, Outcome
from benchmarks.planted_faults.subjects import SUBJECTS

_LEAST_SHARE_LOCATED = 0.95


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--seeds", type=int, default=20, help="How often each sound model is tested.")
    arguments = parser.parse_args(argv)
    by_model: dict[str, list[Outcome]] = {}
    problems = 0
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            experiment, by_model[name] = Experiment(SUBJECTS[name], Path(folder)), []
            for outcome in experiment.outcomes():
                print(f"{name}: {outcome.kind} at {outcome.place}: {_describe(outcome)}", flush=True)
                by_model[name] += [] if outcome.harmless and not outcome.caught else [outcome]
            alarms = experiment.alarms(arguments.seeds)
            print(f"{name}: the sound model failed with {len(alarms)} of {arguments.seeds} seeds {alarms}", flush=True)
            problems += len(alarms) + (_count_unseen_scales(name, experiment) if SUBJECTS[name].also_in_int8 else 0)
    faults = [outcome for outcomes in by_model.values() for outcome in outcomes]
    _print_table("Model", by_model | {"All": faults})
    _print_table("Bug", {fault.kind: [other for other in faults if other.kind == fault.kind] for fault in faults})
    located = sum(fault.located for fault in faults) >= _LEAST_SHARE_LOCATED * len(faults)
    return 0 if located and all(fault.caught for fault in faults) and not problems else 1


def _count_unseen_scales(name: str, experiment: Experiment) -> int:
    located = experiment.shifted_scales()
    print(f"{name}: of {len(located)} int8 kernels with scales off by 1%, {sum(located.values())} were red and named")
    return len(located) - sum(located.values())


def _describe(outcome: Outcome) -> str:
    if not outcome.caught:
        return "changes nothing but round-off, and is not counted" if outcome.harmless else "MISSED"
    return "located" if outcome.located else f"caught, but the blame went to {outcome.blamed}, not {outcome.planted_at}"


def _print_table(heading: str, groups: Mapping[str, list[Outcome]]) -> None:
    print(f"\n| {heading} | Planted | Caught | Located | Caught by upstream's rule |\n|---|---|---|---|---|")
    for name, faults in groups.items():
        columns = zip(*((fault.caught, fault.located, fault.caught_by_upstream) for fault in faults), strict=True)
        print(f"| {name} | {len(faults)} | {' | '.join(str(sum(column)) for column in columns)} |")


if __name__ == "__main__":
    sys.exit(main())
