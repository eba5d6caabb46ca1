"""What a warm session saves. As a program, it checks the given models one after the other in one process."""

import itertools
import sys
from pathlib import Path

import tflite_testing
from benchmarks.generation import measure

_COUNT = 100
_OPS = ("Tanh", "Sigmoid", "Sin", "Cos", "Exp", "Abs", "Neg", "Square", "Relu", "Softmax")
_GRAPH = """
node {{ name: "x" op: "Placeholder" attr {{ key: "dtype" value {{ type: DT_FLOAT }} }}
  attr {{ key: "shape" value {{ shape {{ dim {{ size: 1 }} dim {{ size: {width} }} }} }} }} }}
node {{ name: "y" op: "{op}" input: "x" attr {{ key: "T" value {{ type: DT_FLOAT }} }} }}
"""


def against_commands(work: Path) -> dict[str, float]:
    """Each check converts its model, records TensorFlow's outputs, and runs both default devices."""
    paths = [work / f"tiny_{number}.pbtxt" for number in range(_COUNT)]
    for width, (path, op) in enumerate(zip(paths, itertools.cycle(_OPS)), 8):
        path.write_text(_GRAPH.format(op=op, width=width), encoding="utf-8")
    command = [sys.executable, "-m", "tflite_testing", "diff"]
    commands = sum(measure([*command, f"--tensorflow_model={path}"]).cpu for path in paths)
    return {"cpu": measure([sys.executable, "-m", __name__, *paths]).cpu / commands}


if __name__ == "__main__":
    sys.exit(not all(tflite_testing.diff(tensorflow_model=path) for path in sys.argv[1:]))
