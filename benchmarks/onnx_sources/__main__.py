"""Plants bugs in ONNX models, and counts how many `diff` catches and puts at the right node.

python -m benchmarks.onnx_sources [--seed=0] MODEL.onnx ...

models.py, in this folder, writes three real models. Each model gets one bug of each kind that fits it, and onnx2tf
converts the result, which is tested in float and quantized. It exits 1 if a goal is missed.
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

_KINDS = ("weight", "bias", "activation", "padding or axis", "swapped operands")
_MIN_LOCATED = 0.9


def _trials(source: Path, seed: int, worker: Worker, session: Session) -> Iterator[Trial]:
    for kind in (None, *_KINDS):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, source.name) if kind else source
            node = kind and call_in(worker, f"{__package__}.planting", "plant", source, kind, seed, path)
            if kind and not node:
                continue
            planted = OpenSource(SourceOptions(path))
            for quantization in (None, usual_quantization(source)):
                model = session.convert(planted, ConversionOptions(quantization=quantization), InputOptions()).model
                yield run_trial(source, model, quantization or "float", kind, [node] if node else [])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--seed", type=int, default=0, help="Chooses the places of the bugs.")
    arguments = parser.parse_args()
    with Worker(python=runtime_python("onnx")) as worker, Session() as session:
        sources = [path.absolute() for path in arguments.models]
        trials = [trial for source in sources for trial in _trials(source, arguments.seed, worker, session)]
    return 0 if print_table(trials, "node", _MIN_LOCATED) else 1


if __name__ == "__main__":
    sys.exit(main())
