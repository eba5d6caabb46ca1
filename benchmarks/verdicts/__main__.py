"""Prints how many planted bugs are caught and located, and how many correct conversions fail.

python -m benchmarks.verdicts [--parts=random,rare,elsewhere] [--group=held_out] [--keep=FOLDER] [PART_OF_A_NAME ...]

random:    bugs at random places in converted models.
rare:      bugs on paths that plain random inputs seldom take.
elsewhere: correct files that TensorFlow's converter quantized on realistic data.

A third of the models in `rare` and `elsewhere` is held out: the report counts their wrong verdicts, but names none.
In `rare` they are the models of held_out_rare_models/. In `elsewhere` a hash of the name picks them.
It exits 1 on any false alarm, if under 99% of the bugs at random places or under 95% of those on rare paths are caught,
if under 95% of the caught bugs are located, or if 1% of those at random places are attributed to a wrong op.
It exits 2 if a model cannot be built or its proof fails.
With --device=gpu,micro it instead tests each correct conversion of `random` once on those devices, and plants nothing.
"""

import argparse
import functools
import multiprocessing
import subprocess
import sys
import tempfile
from concurrent.futures import Executor, ProcessPoolExecutor
from itertools import chain
from pathlib import Path

from benchmarks.verdicts.cases import GROUPS, built_models, report_cases, try_case
from benchmarks.verdicts.on_devices import report_devices, try_on_devices
from benchmarks.verdicts.random_report import report_detection, report_locations
from benchmarks.verdicts.trials import try_model
from tflite_testing._workers.pool import job_count

_TITLES = {"random": "Bugs at random places", "rare": "Bugs on rare paths", "elsewhere": "Files quantized elsewhere"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="Only the models whose name contains one of these.")
    parser.add_argument("--parts", default=",".join(_TITLES), help="The parts to run, separated by commas.")
    parser.add_argument("--group", choices=GROUPS, default="all", help="Build and test only this group of models.")
    parser.add_argument("--seeds", type=int, default=10, help="Seeds for each correct conversion of `random`.")
    parser.add_argument("--bugs", "--faults", type=int, default=5, help="Bugs for each conversion of `random`.")
    parser.add_argument("--device", help="Devices, separated by commas.")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--keep", type=Path, help="A folder that keeps the models. Delete a model there to rebuild it.")
    parser.add_argument("--build_only", action="store_true", help="Stop once the models are built and proven.")
    parser.add_argument("--show_held_out", action="store_true", help="Print the held-out models' wrong verdicts too.")
    parser.add_argument("--verbose", action="store_true", help="Print the log of each wrong verdict of `random`.")
    return parser


def _run_part(part: str, models: list[Path], pool: Executor, arguments: argparse.Namespace) -> bool:
    """Tests the models of one part, prints its report, and returns whether its goals are met."""
    if arguments.device:
        on_devices = functools.partial(try_on_devices, devices=arguments.device.split(","))
        return report_devices(list(chain(*pool.map(on_devices, models))), arguments.verbose)
    print(f"\n## {_TITLES[part]}\n", flush=True)
    if part != "random":
        return report_cases(list(chain(*pool.map(try_case, models))), arguments.show_held_out)
    trials = list(chain(*pool.map(functools.partial(try_model, seeds=arguments.seeds, bugs=arguments.bugs), models)))
    return report_detection(trials, arguments.verbose) & report_locations(trials, arguments.verbose)


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    parts = ["random"] if arguments.device else arguments.parts.split(",")
    if not set(parts) <= set(_TITLES):
        parser.error(f"--parts takes any of {', '.join(_TITLES)}.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        build = [sys.executable, "-m", "benchmarks.verdicts.build", folder, ",".join(parts), arguments.group]
        if (built := subprocess.run(build + arguments.names, stderr=subprocess.PIPE, text=True)).returncode:
            print(built.stderr, file=sys.stderr)  # On success it has only the converter's logs.
            return 2
        models = {part: built_models(folder / part, arguments.group, arguments.names) for part in parts}
        if not any(models.values()):
            parser.error("No model has such a name in these parts and this group.")
        if arguments.build_only:
            print("Built:", ", ".join(f"{len(paths)} models of {part}" for part, paths in models.items()))
            return 0
        with ProcessPoolExecutor(job_count(arguments.jobs), multiprocessing.get_context("fork")) as pool:
            goals_met = [_run_part(part, paths, pool, arguments) for part, paths in models.items() if paths]
    return 0 if all(goals_met) else 1


if __name__ == "__main__":
    sys.exit(main())
