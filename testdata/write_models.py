"""Writes the small models of this folder: `python testdata/write_models.py [DIRECTORY]`."""

import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf


def write_multi_add(directory: Path) -> None:
    """x = a + (b + c) and y = d + (b + c), as a binary and as a text GraphDef."""
    with tf.Graph().as_default() as graph:
        a, b, c, d = (tf.compat.v1.placeholder(tf.float32, [1, 8, 8, 3], name) for name in "abcd")
        shared = tf.add(b, c, name="i")
        tf.add(a, shared, name="x")
        tf.add(d, shared, name="y")
    graph_def = graph.as_graph_def()
    (directory / "multi_add.pb").write_bytes(graph_def.SerializeToString(deterministic=True))
    (directory / "multi_add.pbtxt").write_text(str(graph_def), encoding="utf-8")


def write_small_conv(directory: Path) -> None:
    """A frozen classifier with a dynamic batch, whose weights are large enough to quantize."""
    random = np.random.default_rng(0)
    with tf.Graph().as_default() as graph:
        image = tf.compat.v1.placeholder(tf.float32, [None, 8, 8, 3], "image")
        with tf.name_scope("conv"):
            kernel = random.normal(0, 0.3, [3, 3, 3, 8]).astype(np.float32)
            features = tf.nn.relu(tf.nn.conv2d(image, kernel, strides=2, padding="SAME"))
        with tf.name_scope("dense"):
            weights = random.normal(0, 0.1, [128, 10]).astype(np.float32)
            logits = tf.matmul(tf.reshape(features, [-1, 128]), weights)
        tf.identity(logits, name="logits")
    serialized = graph.as_graph_def().SerializeToString(deterministic=True)
    (directory / "small_conv.pb").write_bytes(serialized)


def write_embedder(directory: Path) -> None:
    """It normalizes over all axes, which TensorFlow 2.22's converter gets wrong."""
    with tf.Graph().as_default() as graph:
        frames = tf.compat.v1.placeholder(tf.float32, [4, 16], "frames")
        weights = np.random.default_rng(3).normal(0, 0.3, [16, 8]).astype(np.float32)
        features = tf.tanh(tf.matmul(frames, weights, name="project"), name="squash")
        tf.identity(2 * tf.math.l2_normalize(features, name="normalize") + 1, name="embedding")
    (directory / "embedder.pb").write_bytes(graph.as_graph_def().SerializeToString(deterministic=True))


def write_autoencoder(directory: Path) -> None:
    """A SavedModel with the signatures `encode` and `decode`, which share a variable."""
    module = tf.Module()
    module.weights = tf.Variable(np.random.default_rng(1).normal(0, 0.5, [8, 3]), dtype=tf.float32)

    @tf.function(input_signature=[tf.TensorSpec([None, 8], name="values")])
    def encode(values: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"code": tf.tanh(tf.matmul(values, module.weights))}

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="code")])
    def decode(code: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"values": tf.matmul(code, module.weights, transpose_b=True)}

    target = directory / "autoencoder"
    shutil.rmtree(target, ignore_errors=True)
    tf.saved_model.save(module, str(target), {"encode": encode, "decode": decode})
    (target / "fingerprint.pb").unlink()  # It differs between equal saves.
    (target / "assets").rmdir()


def write_two_heads(directory: Path) -> None:
    """A Keras model with two named inputs and two named outputs."""
    keras.utils.set_random_seed(2)
    left = keras.Input([4], name="left")
    right = keras.Input([4], name="right")
    hidden = keras.layers.Dense(8, activation="tanh", name="hidden")(left - 2 * right)
    score = keras.layers.Dense(1, name="score")(hidden)
    classes = keras.layers.Dense(3, activation="softmax", name="classes")(hidden)
    model = keras.Model([left, right], [score, classes], name="two_heads")
    model.save(directory / "two_heads.keras")


if __name__ == "__main__":
    destination = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    for write in (write_multi_add, write_small_conv, write_embedder, write_autoencoder, write_two_heads):
        write(destination)
