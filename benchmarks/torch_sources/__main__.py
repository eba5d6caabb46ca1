"""Plants bugs in PyTorch models, and counts how many `diff` catches and puts at the right module.

python -m benchmarks.torch_sources [--seed=0] [--only=NAME] [MODEL.pt2 ...]

Without files, it uses ten small models. examples/frameworks/export_torch.py writes three real ones. Each model gets one
bug of each kind that fits it, in float and quantized. It exits 1 if a goal is missed.
"""

import argparse
import importlib
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tflite_testing
from benchmarks.verdicts.trials import is_degraded_by_rounding
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, SourceOptions
from tflite_testing._run.session import Session
from tflite_testing._workers.runtimes.install import python_command, runtime_folder, set_up_runtime
from tflite_testing._workers.worker import Worker

_KINDS = ("weight", "option", "bias", "swapped operands")
_MIN_CAUGHT, _MIN_LOCATED = 0.99, 0.95
_LARGE = 10**7  # A file of more bytes gets fewer samples, and one kind of kernel.


class Trial(NamedTuple):
    """`outcome` is pass, rounding or bug. `right` are the modules that have the bug, and `named` is the diagnosis's."""

    model: str
    quantization: str
    bug: str | None
    outcome: str
    right: list[str]
    named: str | None


def torch_python() -> Path:
    set_up_runtime("torch")
    return Path(python_command(runtime_folder("torch"))[0])


def _in_torch(worker: Worker, module: str, call: str, **arguments: Any) -> Any:
    """Evaluates a call of a function of this package in the worker, since this process cannot import PyTorch."""
    names = {"import_module": importlib.import_module, **arguments}
    worker.call(exec, f"import sys; sys.path.append({str(Path(__file__).parents[2])!r})")
    return worker.call(eval, f"import_module('{__package__}.{module}').{call}", names)


def _test(source: Path, model: bytes) -> tuple[str, str | None, str]:
    """Returns a test's outcome, the layer that its diagnosis names, and its log."""
    flags = {"num_runs": 3, "delegate": "xnnpack"} if source.stat().st_size > _LARGE else {"num_runs": 20}
    with tempfile.TemporaryDirectory() as folder:
        result = tflite_testing.diff(model=source, tflite_model=model, report_dir=folder, **flags)
        runs = json.loads(Path(folder, "report.json").read_text())["runs"]
    if result.passed or (runs and all(is_degraded_by_rounding(run) or not run["findings"] for run in runs)):
        return "pass" if result.passed else "rounding", None, str(result)
    diagnosis = next((run["diagnosis"] for run in runs if run["diagnosis"]), None) or {}
    return "bug", diagnosis.get("layer") or (diagnosis.get("op") or {}).get("layer"), str(result)


def _trials(source: Path, seed: int, worker: Worker, session: Session) -> Iterator[tuple[Trial, str]]:
    # Large transformers are shipped with dynamic-range quantization, since int8 activations degrade them.
    is_large_transformer = source.stat().st_size > _LARGE and "resnet" not in source.name
    quantization = "dynamic" if is_large_transformer else "int8"
    for kind in (None, *_KINDS):
        planted = _in_torch(worker, "planting", "convert(path, kind, seed)", path=source, kind=kind, seed=seed)
        if planted is None:
            continue
        in_float, right = planted
        options = ConversionOptions(quantization=quantization)
        quantized = session.convert(OpenSource(SourceOptions(in_float)), options, InputOptions()).model
        for name, model in (("float", in_float), (quantization, quantized)):
            outcome, named, log = _test(source, model)
            yield Trial(source.stem, name, kind, outcome, right, named), log


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL")
    parser.add_argument("--seed", type=int, default=0, help="Chooses the places of the bugs.")
    parser.add_argument("--only", default="", help="A pattern of names, with commas, that selects small models.")
    arguments, trials = parser.parse_args(), []
    with (
        Worker(python=torch_python()) as worker,
        Session(share_tensorflow=True) as session,
        tempfile.TemporaryDirectory() as work,
    ):
        sources = arguments.models or _in_torch(worker, "small_models", "export_all(folder)", folder=Path(work))
        for source in (path for path in sources if any(name in path.stem for name in arguments.only.split(","))):
            for trial, log in _trials(source.absolute(), arguments.seed, worker, session):
                is_right = trial.named in trial.right if trial.bug else trial.outcome != "bug"
                print(*trial, *([] if is_right else ["\n", log]), file=sys.stderr, flush=True)
                trials.append(trial)
    print("| | Bugs caught | At the right module | False alarms |\n|---|---|---|---|")
    is_met = True
    for title, is_float in (("Float", True), ("Quantized", False)):
        rows = [trial for trial in trials if (trial.quantization == "float") == is_float]
        bugs, correct = [row for row in rows if row.bug], [row for row in rows if not row.bug]
        caught, located = sum(row.outcome == "bug" for row in bugs), sum(row.named in row.right for row in bugs)
        alarms = sum(row.outcome == "bug" for row in correct)
        print(f"| {title} | {caught} of {len(bugs)} | {located} | {alarms} of {len(correct)} |")
        is_met &= caught >= _MIN_CAUGHT * len(bugs) and located >= _MIN_LOCATED * len(bugs) and not alarms
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
