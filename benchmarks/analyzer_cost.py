"""Compares `analyze --format=json` with importing TensorFlow: python -m benchmarks.analyzer_cost [MODEL...]

Without a model it writes one of 100 MB. Exits 1 unless each is faster than the import, and is read in under twice its
size. The worker that derives op versions gets no weights, so its memory is shown apart.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

_RUNS = 3
_WRITE_MODEL = """
import sys, numpy as np, tensorflow as tf

def layers(x):
    rng = np.random.default_rng(0)
    for _ in range(400):
        x = tf.tanh(x @ rng.random((250, 250), np.float32) + rng.random(250, np.float32))
    return x

function = tf.function(layers, autograph=False).get_concrete_function(tf.TensorSpec([1, 250]))
open(sys.argv[1], "wb").write(tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module()).convert())
"""
_ANALYZE = """
import contextlib, os, sys
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
from tflite_testing._cli.main import main

with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
    assert main(["analyze", "--format=json", sys.argv[1]]) == 0
"""
_PRINT_COST = """
import resource
own, worker = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
print(sum(own[:2] + worker[:2]), own.ru_maxrss * 1024, worker.ru_maxrss * 1024)
"""


def measure(program: str, *arguments: str) -> list[float]:
    """The CPU seconds of a new Python process, its peak resident bytes, and those of its worker."""
    ran = subprocess.run([sys.executable, "-c", program + _PRINT_COST, *arguments], capture_output=True, text=True)
    if ran.returncode:
        sys.exit(ran.stderr)
    return [float(word) for word in ran.stdout.splitlines()[-1].split()]


def median_cost(program: str, *arguments: str) -> list[float]:
    return list(map(statistics.median, zip(*(measure(program, *arguments) for _ in range(_RUNS)), strict=True)))


def compare(models: list[Path]) -> bool:
    import_seconds, *_ = median_cost("import tensorflow")
    print(f"import tensorflow: {import_seconds:.2f} s")
    holds = True
    for model in models:
        seconds, peak, workers_peak = median_cost(_ANALYZE, str(model))
        size = model.stat().st_size
        print(
            f"{model.name}, {size / 1e6:.0f} MB: {seconds:.2f} s ({seconds / import_seconds:.2f} of the import), "
            f"{peak / 1e6:.0f} MB ({peak / size:.2f} of the file), and {workers_peak / 1e6:.0f} MB in the worker"
        )
        holds &= seconds < import_seconds and peak < 2 * size
    return holds


def main(paths: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        if not paths:
            paths = [str(Path(folder, "800_ops.tflite"))]
            measure(_WRITE_MODEL, *paths)
        return 0 if compare([Path(path) for path in paths]) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
