"""How fast PyTorch's op tests are generated. It needs Linux, and for two cores over one an idle machine.

python -m benchmarks.torch_ops [--every=20] [--cores]

Both sides convert the same samples, those of every n-th op, in one warm process.
"""

import argparse
import os
import sys
import tempfile

from benchmarks.generation import GENERATE, measure
from tflite_testing._frameworks.external.source import call_in
from tflite_testing._frameworks.torch.framework import PyTorch
from tflite_testing._optests.torch_ops.building import in_database
from tflite_testing._options.table import SourceOptions

# This runs in PyTorch's Python. The plain loop has the default threshold of the garbage collector.
_COMPARISON = """
import gc, os
import litert_torch
from tflite_testing._frameworks.torch import batches, op_database

def timed(function, *arguments):
    start = sum(os.times()[:4])
    return function(*arguments), sum(os.times()[:4]) - start

def plain(op):
    models = []
    for sample, function in op_database.chosen_samples(op):
        try:
            models.append(function and bytes(litert_torch.convert(*batches.as_module([function])).model_content()))
        except Exception:
            models.append(None)
    return models

plain("abs"), op_database.converted_samples("abs")
threshold = gc.get_threshold()
for op in OPS:
    gc.set_threshold(700)
    single, plain_cpu = timed(plain, op)
    gc.set_threshold(*threshold)
    samples, cpu = timed(op_database.converted_samples, op)
    ours = [sample.model if isinstance(sample.model, bytes) else None for sample in samples]
    pairs = list(zip(single, ours))
    same_outcome, same_bytes = sum(bool(a) == bool(b) for a, b in pairs), sum(a == b for a, b in pairs)
    RESULTS.append((cpu, plain_cpu, len(pairs), same_outcome, same_bytes))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=20)
    parser.add_argument("--cores", action="store_true", help="time `generate` on one core and on two instead")
    arguments = parser.parse_args()
    python = PyTorch().checked_python(SourceOptions())
    ops = in_database(python, "catalog")[1][arguments.every // 2 :: arguments.every]
    if arguments.cores:
        if len(os.sched_getaffinity(0)) < 2:
            sys.exit("--cores needs two cores.")
        flags = ["--framework=torch", f"--test_sets={','.join(ops)}"]
        with tempfile.TemporaryDirectory() as folder:
            one, two = (measure([*GENERATE, folder, *flags], cores).wall for cores in (1, 2))
        print(f"Generating these ops on one core over two: {one / two:.2f}.")
        return
    run = f"exec({_COMPARISON!r}, names := {{'OPS': {ops!r}, 'RESULTS': []}}) or names['RESULTS']"
    cpu, plain_cpu, samples, same_outcome, same_bytes = map(sum, zip(*call_in(python, eval, run, {}), strict=True))
    print(f"{samples} samples of {len(ops)} ops: {cpu:.1f} s, {cpu / plain_cpu:.2f} of the plain loop's CPU.")
    print(f"{same_outcome} convert on both sides or on neither, and {same_bytes} have no difference in any byte.")


if __name__ == "__main__":
    main()
