"""Plants bugs in PyTorch models, and counts how many `diff` catches and puts at the right module.

python -m benchmarks.torch_sources [--seed=0] [--only=NAME] [MODEL.pt2 ...]

Without files, it uses ten small models. examples/frameworks/export_torch.py writes three real ones. Each model gets one
bug of each kind that fits it, in float and quantized. It exits 1 if a goal is missed.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.source_trials import Trial, call_in, print_table, run_trial, usual_quantization
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, SourceOptions
from tflite_testing._run.session import Session
from tflite_testing._workers.runtimes.install import runtime_python
from tflite_testing._workers.worker import Worker

_KINDS = ("weight", "option", "bias", "swapped operands")
_MIN_LOCATED = 0.95


def _trials(source: Path, seed: int, worker: Worker, session: Session) -> Iterator[Trial]:
    quantization = usual_quantization(source)
    for kind in (None, *_KINDS):
        if planted := call_in(worker, f"{__package__}.planting", "convert", source, kind, seed):
            in_float, right = planted
            options = ConversionOptions(quantization=quantization)
            quantized = session.convert(OpenSource(SourceOptions(in_float)), options, InputOptions()).model
            yield run_trial(source, in_float, "float", kind, right)
            yield run_trial(source, quantized, quantization, kind, right)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL")
    parser.add_argument("--seed", type=int, default=0, help="Chooses the places of the bugs.")
    parser.add_argument("--only", default="", help="A pattern of names, with commas, that selects small models.")
    arguments = parser.parse_args()
    with (
        Worker(python=runtime_python("torch")) as worker,
        Session(share_tensorflow=True) as session,
        tempfile.TemporaryDirectory() as work,
    ):
        sources = arguments.models or call_in(worker, f"{__package__}.small_models", "export_all", Path(work))
        chosen = [path.absolute() for path in sources if any(name in path.stem for name in arguments.only.split(","))]
        trials = [trial for source in chosen for trial in _trials(source, arguments.seed, worker, session)]
    return 0 if print_table(trials, "module", _MIN_LOCATED) else 1


if __name__ == "__main__":
    sys.exit(main())
