"""What the example graphs share: weights as variables, and the layers of a transformer."""

from typing import Any

from examples.weights import Weights
from tflite_testing._frameworks.tensorflow.importing import import_tensorflow

tf = import_tensorflow()

Tensor = Any


class Network:
    """Builds layers over published weights. Each op is named after the layer that owns it."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.variables: dict[str, Any] = {}

    def weight(self, name: str, axes: tuple[int, ...] | None = None) -> Any:
        """The variable for a published tensor, with its axes put in TensorFlow's order."""
        if name not in self.variables:
            value = self._weights[name]
            with tf.init_scope():
                self.variables[name] = tf.Variable(value.transpose(axes) if axes else value)
        return self.variables[name]

    def dense(self, x: Tensor, layer: str, kernel_axes: tuple[int, int] = (1, 0)) -> Tensor:
        with tf.name_scope(layer):
            kernel = self.weight(f"{layer}.weight", kernel_axes)
            return tf.nn.bias_add(tf.matmul(x, kernel), self.weight(f"{layer}.bias"))

    def embed(self, ids: Tensor, layer: str) -> Tensor:
        with tf.name_scope(layer):
            return tf.gather(tf.convert_to_tensor(self.weight(f"{layer}.weight")), ids)

    def layer_norm(self, x: Tensor, layer: str, epsilon: float) -> Tensor:
        with tf.name_scope(layer):
            centred = x - tf.reduce_mean(x, -1, keepdims=True)
            variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
            normal = centred * tf.math.rsqrt(variance + epsilon)
            return normal * self.weight(f"{layer}.weight") + self.weight(f"{layer}.bias")


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """Scaled dot-product attention over [..., heads, length, head size]."""
    scores = tf.matmul(query, key, transpose_b=True, name="scores") * query.shape[-1] ** -0.5
    if bias is not None:
        scores = tf.add(scores, bias, name="masked_scores")
    return tf.matmul(tf.nn.softmax(scores), value, name="context")
