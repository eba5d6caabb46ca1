"""What `shrink` makes of a fault in the middle of a network, and what that costs beside the red `diff`.

As a program, it writes those networks into a folder: python -m benchmarks.shrinking FOLDER
"""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.generation import measure
from benchmarks.model_tests import TOOL, example_source
from benchmarks.planted_faults import planting
from tflite_testing._tflite.flatbuffer import Flatbuffer

_WIDTH, _BLOCKS = 24, 7  # A block is four ops, and there are as many after the fault as before it.


def _transposed_square(tf: Any, x: Any) -> Any:
    turned = tf.transpose(tf.reshape(x[:, :18], [1, 3, 3, 2]), [0, 3, 1, 2])
    return tf.matmul(turned, turned)


def _kept_boxes(tf: Any, x: Any) -> Any:
    corners = tf.reshape(x[:, :8], [4, 2]) * 0.01
    kept = tf.image.non_max_suppression(tf.concat([corners, corners + 1], 1), x[0, 8:12], 3, 0.5)
    return tf.reduce_mean(tf.cast(kept, "float32") + 1) + tf.cast(tf.size(kept), "float32")


# Of TensorFlow 2.22 and LiteRT 2.4: each takes [1, _WIDTH].
KNOWN_BUGS: dict[str, Callable[[Any, Any], Any]] = {
    "norm_of_all_axes": lambda tf, x: tf.math.l2_normalize(tf.reshape(x, [4, 6])),
    "transposed_square": _transposed_square,
    "division_by_zero": lambda tf, x: tf.minimum(tf.abs(x) / np.arange(_WIDTH, dtype="float32") * 1e-38, 9.0),
    "kept_boxes": _kept_boxes,
    "reverse_of_nothing": lambda tf, x: tf.reverse(x, tf.zeros([0], "int32")),
    "maximum_that_broadcasts": lambda tf, x: tf.maximum(x[0], np.zeros((2, _WIDTH), "float32")),
    "large_softplus": lambda tf, x: tf.nn.softplus(x * 500) / 500,
    "exponential_of_nan": lambda tf, x: tf.exp(tf.math.log(x)),
}


def write_network(tf: Any, fault: Callable[[Any, Any], Any], path: Path) -> Path:
    random = np.random.default_rng(0)

    def weights(rows: int) -> np.ndarray:
        return random.normal(0, rows**-0.5, (rows, _WIDTH)).astype("float32")

    def blocks(x: Any) -> Any:
        for _ in range(_BLOCKS):
            x = x + tf.tanh(x @ weights(_WIDTH)) * weights(1) * 0.3
        return x

    with tf.Graph().as_default() as graph:
        x = blocks(tf.compat.v1.placeholder("float32", [1, _WIDTH], "x"))
        middle = tf.reshape(fault(tf, x), [1, -1])
        tf.identity(blocks(x + middle @ weights(middle.shape[1])), "y")
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


def faults_in_networks(work: Path) -> dict[str, float]:
    subprocess.run([sys.executable, "-m", __name__, work], check=True, capture_output=True)
    ratios, op_counts = [], []
    for name in KNOWN_BUGS:
        flag, folder = f"--tensorflow_model={work / name}.pb", work / f"{name}_reproducer"
        red = measure(["sh", "-c", '"$@"; [ $? = 1 ]', "sh", *TOOL, "diff", flag])
        ratios.append(measure([*TOOL, "shrink", flag, f"--output_dir={folder}"]).cpu / red.cpu)
        measure(["sh", "-c", '"$@"; [ $? = 1 ]', "sh", sys.executable, folder / "reproduce.py"])
        op_counts += [len(Flatbuffer.read(path).all_ops()) for path in folder.glob("model.tflite")]
    return {"cpu": max(ratios), "ops": max(op_counts), "resnet_kilobytes": _resnet_kilobytes(work)}


def _resnet_kilobytes(work: Path) -> float:
    """The whole reproducer of one kernel that is scaled by 1.01."""
    source, model, folder = (
        f"--tensorflow_model={example_source(work)}",
        work / "wrong.tflite",
        work / "resnet_reproducer",
    )
    measure([*TOOL, "convert", source, f"--output_file={model}"])
    site = planting.sites(model, planting.SCALED_WEIGHT)[-3]
    model.write_bytes(planting.plant(model, planting.SCALED_WEIGHT, site))
    measure([*TOOL, "shrink", source, f"--tflite_model={model}", "--num_runs=20", f"--output_dir={folder}"])
    return sum(path.stat().st_size for path in folder.iterdir()) / 1000


if __name__ == "__main__":
    from tflite_testing._frameworks.tensorflow.importing import import_tensorflow

    for one, function in KNOWN_BUGS.items():
        write_network(import_tensorflow(), function, Path(sys.argv[1], f"{one}.pb"))
