"""Plants bugs in ONNX models, and counts how many `diff` catches and puts at the right node.

python -m benchmarks.onnx_sources [--seed=0] [--kinds=weight,bias] MODEL.onnx ...

models.py, in this folder, writes three real models. Each model gets one bug of each kind that fits it, and onnx2tf
converts the result, which is tested in float and quantized. It exits 1 if a goal is missed.
"""

import argparse
import importlib
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import tflite_testing
from benchmarks.verdicts.trials import is_degraded_by_rounding
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, SourceOptions
from tflite_testing._run.session import Session
from tflite_testing._workers.runtimes.install import python_command, runtime_folder, set_up_runtime
from tflite_testing._workers.worker import Worker

_KINDS = ("none", "weight", "bias", "activation", "padding or axis", "swapped operands")
_MIN_CAUGHT, _MIN_LOCATED = 0.99, 0.9


class Trial(NamedTuple):
    """`outcome` is pass, rounding or bug. `right` is the node that has the bug, and `named` is the diagnosis's."""

    model: str
    quantization: str
    bug: str
    outcome: str
    right: str | None
    named: str | None


def _plant(worker: Worker, *arguments: object) -> str | None:
    """Calls `planting.plant` in the worker, since this process cannot import ONNX."""
    worker.call(exec, f"import sys; sys.path.append({str(Path(__file__).parents[2])!r})")
    names = {"import_module": importlib.import_module, "arguments": arguments}
    return worker.call(eval, f"import_module('{__package__}.planting').plant(*arguments)", names)


def _test(source: Path, model: bytes) -> tuple[str, str | None, str]:
    """Returns a test's outcome, the node that its diagnosis names, and its log."""
    with tempfile.TemporaryDirectory() as folder:
        result = tflite_testing.diff(
            model=source, tflite_model=model, report_dir=folder, num_runs=3, delegate="xnnpack"
        )
        runs = json.loads(Path(folder, "report.json").read_text())["runs"]
    if result.passed or (runs and all(is_degraded_by_rounding(run) or not run["findings"] for run in runs)):
        return "pass" if result.passed else "rounding", None, str(result)
    diagnosis = next((run["diagnosis"] for run in runs if run["diagnosis"]), None) or {}
    return "bug", diagnosis.get("layer") or (diagnosis.get("op") or {}).get("layer"), str(result)


def _trials(
    source: Path, kinds: Sequence[str], seed: int, worker: Worker, session: Session
) -> Iterator[tuple[Trial, str]]:
    # Transformers are shipped with dynamic-range quantization, since int8 activations degrade them.
    quantization = "int8" if "resnet" in source.name else "dynamic"
    for kind in kinds:
        with tempfile.TemporaryDirectory() as folder:
            path, right = source, None
            if kind != "none" and not (right := _plant(worker, source, kind, seed, path := Path(folder, source.name))):
                continue
            planted = OpenSource(SourceOptions(path))
            for name, options in ("float", None), (quantization, quantization):
                model = session.convert(planted, ConversionOptions(quantization=options), InputOptions()).model
                outcome, named, log = _test(source, model)
                yield Trial(source.stem, name, kind, outcome, right, named), log


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--seed", type=int, default=0, help="Chooses the places of the bugs.")
    parser.add_argument("--kinds", default=",".join(_KINDS), help="Default: %(default)s.")
    arguments, trials = parser.parse_args(), []
    set_up_runtime("onnx")
    python = Path(python_command(runtime_folder("onnx"))[0])
    with Worker(python=python) as worker, Session() as session:
        for source in arguments.models:
            for trial, log in _trials(source.absolute(), arguments.kinds.split(","), arguments.seed, worker, session):
                is_right = trial.named == trial.right if trial.right else trial.outcome != "bug"
                print(*trial, *([] if is_right else ["\n", log]), file=sys.stderr, flush=True)
                trials.append(trial)
    print("| | Bugs caught | At the right node | False alarms |\n|---|---|---|---|")
    is_met = True
    for title, is_float in (("Float", True), ("Quantized", False)):
        rows = [trial for trial in trials if (trial.quantization == "float") == is_float]
        bugs, correct = [row for row in rows if row.right], [row for row in rows if not row.right]
        caught, located = sum(row.outcome == "bug" for row in bugs), sum(row.named == row.right for row in bugs)
        alarms = sum(row.outcome == "bug" for row in correct)
        print(f"| {title} | {caught} of {len(bugs)} | {located} | {alarms} of {len(correct)} |")
        is_met &= caught >= _MIN_CAUGHT * len(bugs) and located >= _MIN_LOCATED * len(bugs) and not alarms
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
