"""A JAX function as the reference. `python jax_original.py FOLDER` writes it as a SavedModel, to be converted."""

import sys

import jax
import numpy as np

_HIDDEN, _LAST = (np.random.default_rng(0).normal(0, 0.3, shape).astype("float32") for shape in ((8, 32), (32, 4)))


@jax.jit
def predict(x: jax.Array) -> jax.Array:
    return jax.nn.softmax(jax.nn.gelu(x @ _HIDDEN) @ _LAST)


def run(inputs: dict[str, np.ndarray]) -> np.ndarray:
    with jax.default_matmul_precision("highest"):  # On an accelerator, JAX multiplies in less than float32.
        return np.asarray(predict(inputs["x"]))


if __name__ == "__main__":
    import tensorflow as tf
    from jax.experimental import jax2tf

    traced = tf.function(jax2tf.convert(predict, with_gradient=False), autograph=False)
    signature = traced.get_concrete_function(tf.TensorSpec([1, 8], name="x"))
    tf.saved_model.save(tf.Module(), sys.argv[1], signatures=signature)
