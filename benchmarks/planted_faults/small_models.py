"""Two more architectures, with seeded weights. Each can be written with one mistake in its source."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tflite_testing._frameworks.tensorflow.importing import import_tensorflow

tf = import_tensorflow()


@dataclass(frozen=True)
class Mistake:
    """One option of one layer has a wrong value."""

    kind: str
    layer: str
    option: str
    value: Any


class _Settings:
    def __init__(self, mistake: Mistake | None) -> None:
        self._mistake = mistake
        self._random = np.random.default_rng(0)

    def option(self, layer: str, option: str, right: Any) -> Any:
        mistake = self._mistake
        return mistake.value if mistake and (mistake.layer, mistake.option) == (layer, option) else right

    def kernel(self, layer: str, shape: tuple[int, ...], fan_in: int) -> np.ndarray:
        deviation = np.sqrt(2 / fan_in) * self.option(layer, "gain", 1.0)
        return self._random.normal(0, deviation, shape).astype(np.float32)

    def bias(self, layer: str, size: int) -> np.ndarray:
        return self._random.normal(0, 0.1, size).astype(np.float32) * self.option(layer, "bias", True)


MOBILENET_MISTAKES = (
    Mistake("weight x 1.01", "block2_project", "gain", 1.01),
    Mistake("dropped bias", "block3_expand", "bias", False),
    Mistake("wrong activation", "block1_depthwise", "activation", "linear"),
    Mistake("wrong activation", "block3_excite", "activation", "tanh"),
    Mistake("wrong padding", "block2_pad", "padding", ((1, 0), (1, 0))),
)
UNET_MISTAKES = (
    Mistake("weight x 1.01", "up1", "gain", 1.01),
    Mistake("dropped bias", "down2", "bias", False),
    Mistake("wrong activation", "bottom", "activation", tf.nn.elu),
    Mistake("wrong padding", "down2_pad", "mode", "SYMMETRIC"),
    Mistake("wrong axis", "norm", "axis", 1),
    Mistake("wrong axis", "classes", "axis", 2),
)


def write_mobilenet(folder: Path, mistake: Mistake | None = None) -> Path:
    """A Keras file: inverted residual blocks with squeeze-and-excitation."""
    settings, layers = _Settings(mistake), tf.keras.layers

    def convolve(x: Any, name: str, size: int, filters: int | None, activation: str, **options: Any) -> Any:
        """Without `filters`, the convolution is depthwise."""
        options |= {"name": name, "activation": settings.option(name, "activation", activation)}
        layer = layers.Conv2D(filters, size, **options) if filters else layers.DepthwiseConv2D(size, **options)
        y = layer(x)
        fan_in = size * size * (x.shape[-1] if filters else 1)
        layer.set_weights([settings.kernel(name, layer.kernel.shape, fan_in), settings.bias(name, y.shape[-1])])
        return y

    image = tf.keras.Input((32, 32, 3), batch_size=1, name="image")
    x = convolve(image, "stem", 3, 16, "hard_swish", padding="same")
    for block, stride in (("block1", 1), ("block2", 2), ("block3", 1)):
        y = convolve(x, f"{block}_expand", 1, 48, "relu6")
        padding = settings.option(f"{block}_pad", "padding", ((0, 1), (0, 1)) if stride > 1 else 1)
        y = layers.ZeroPadding2D(padding, name=f"{block}_pad")(y)
        y = convolve(y, f"{block}_depthwise", 3, None, "relu6", strides=stride)
        gate = convolve(layers.GlobalAveragePooling2D(keepdims=True)(y), f"{block}_squeeze", 1, 12, "relu")
        y = y * convolve(gate, f"{block}_excite", 1, 48, "sigmoid")
        y = convolve(y, f"{block}_project", 1, 16, "linear")
        x = x + y if stride == 1 else y
    logits = layers.Flatten()(convolve(layers.GlobalAveragePooling2D(keepdims=True)(x), "head", 1, 10, "linear"))
    path = folder / "mobilenet.keras"
    tf.keras.Model(image, logits, name="mobilenet").save(path)
    return path


def write_unet(folder: Path, mistake: Mistake | None = None) -> Path:
    """A frozen GraphDef: a segmenter with skip connections."""
    settings = _Settings(mistake)

    def convolve(x: Any, name: str, filters: int) -> Any:
        mode = settings.option(f"{name}_pad", "mode", "REFLECT")
        x = tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], mode, name=f"{name}_pad")
        with tf.name_scope(name):
            x = tf.nn.conv2d(x, settings.kernel(name, (3, 3, x.shape[-1], filters), 9 * x.shape[-1]), 1, "VALID")
            return settings.option(name, "activation", tf.nn.relu)(tf.nn.bias_add(x, settings.bias(name, filters)))

    def enlarge(x: Any, name: str, skipped: Any) -> Any:
        with tf.name_scope(name):
            kernel = settings.kernel(name, (2, 2, skipped.shape[-1], x.shape[-1]), x.shape[-1])
            x = tf.nn.conv2d_transpose(x, kernel, skipped.shape, 2)
        return tf.concat([x, skipped], -1)

    with tf.Graph().as_default() as graph:
        first = convolve(tf.compat.v1.placeholder(tf.float32, (1, 32, 32, 3), "image"), "down1", 8)
        second = convolve(tf.nn.max_pool2d(first, 2, 2, "VALID"), "down2", 16)
        x = convolve(tf.nn.max_pool2d(second, 2, 2, "VALID"), "bottom", 32)
        x = x - tf.reduce_mean(x, settings.option("norm", "axis", 3), keepdims=True, name="norm")
        x = convolve(enlarge(x, "up2", second), "merge2", 16)
        x = convolve(enlarge(x, "up1", first), "merge1", 8)
        with tf.name_scope("classes"):
            probabilities = tf.nn.softmax(x, settings.option("classes", "axis", -1))
        tf.math.log(probabilities, name="log_probabilities")
    path = folder / "unet.pb"
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path
