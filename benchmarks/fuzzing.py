"""How fast `fuzz` checks random graphs, against a plain loop over the same ones.

As a program, it is that loop: python -m benchmarks.fuzzing COUNT
"""

import contextlib
import mmap
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.generation import Cost, measure
from benchmarks.model_tests import TOOL

_FEW, _MANY = 1000, 10_000


def random_graphs(work: Path) -> dict[str, float]:
    def fuzz(graphs: int, cores: int) -> Cost:
        command = [*TOOL, "fuzz", f"--graphs={graphs}", f"--jobs={cores}", f"--output_dir={work / 'findings'}"]
        return measure(["sh", "-c", '"$@"; [ $? -le 1 ]', "sh", *command], cores)

    plain, few = measure([sys.executable, "-m", __name__, _FEW], cores=1), fuzz(_FEW, cores=1)
    alone, shared = fuzz(_MANY, cores=1), fuzz(_MANY, cores=2)
    return {
        "speedup": plain.cpu / few.cpu,
        "two_core_speedup": alone.wall / shared.wall,
        "memory_growth": alone.peak_mib / few.peak_mib,
    }


def _plain_loop(count: int) -> None:
    """It neither shrinks nor names what fails. A crash costs it one graph, and no new import of TensorFlow."""
    import tensorflow as tf

    from tflite_testing._frameworks.tensorflow.random_graphs.op_table import draw_graph

    position = np.frombuffer(mmap.mmap(-1, 8), np.int64)
    while position[0] < count:
        if os.fork():
            os.wait()
            continue
        while position[0] < count:
            position[0] += 1
            with contextlib.suppress(Exception):
                _check(tf, draw_graph(0, int(position[0]) - 1))
        os._exit(0)


def _check(tf: Any, graph: Any) -> bool:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    from tflite_testing._frameworks.tensorflow.random_graphs.replay import replayed
    from tflite_testing._frameworks.tensorflow.shrinking.graphs import whole_graph

    values, specs = replayed(graph), graph.input_specs()
    assert values
    graph_def = whole_graph(graph, (values[key][0] for key in graph.outputs))
    results = [f"y{number}:0" for number in range(len(graph.outputs))]

    def function(*inputs: Any) -> dict[str, Any]:
        return dict(
            zip(results, tf.import_graph_def(graph_def, dict(zip(specs, inputs, strict=True)), results), strict=True)
        )

    module = tf.Module()
    signature = [tf.TensorSpec(one.shape, one.dtype, name) for name, one in specs.items()]
    concrete = tf.function(function, input_signature=signature, autograph=False).get_concrete_function()
    model = tf.lite.TFLiteConverter.from_concrete_functions([concrete], module).convert()
    agree = []
    for kernels in (OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, OpResolverType.AUTO):
        runner = Interpreter(model_content=model, experimental_op_resolver_type=kernels).get_signature_runner()
        for row, sample in enumerate(graph.samples()):
            got = runner(**sample)
            agree += [
                np.allclose(got[name], values[key][row]) for name, key in zip(results, graph.outputs, strict=True)
            ]
    return all(agree)


if __name__ == "__main__":
    _plain_loop(int(sys.argv[1]))
