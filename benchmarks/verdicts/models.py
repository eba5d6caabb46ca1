"""Small models of ordinary kinds, with seeded weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tflite_testing._frameworks.tensorflow.importing import import_tensorflow

tf = import_tensorflow()
keras = tf.keras
L, ops = keras.layers, keras.ops

IMAGE, TOKENS, FEATURES, SEQUENCE = (16, 16, 3), (12,), (24,), (6, 8)
MODELS: dict[str, Callable[[], Any]] = {}


def model(kind: str, *shapes: tuple[int, ...], dtype: str = "float32") -> Callable[[Any], None]:
    def register(function: Any) -> None:
        def build() -> Any:
            inputs = [keras.Input(shape, 1, dtype, name=f"x{n}") for n, shape in enumerate(shapes)]
            return keras.Model(inputs if len(inputs) > 1 else inputs[0], function(*inputs))

        MODELS[f"{kind}_{function.__name__}"] = build

    return register


def chain(x: Any, *layers: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


def conv(x: Any, filters: int, size: int = 3, strides: int = 1, activation: str | None = "relu", **more: Any) -> Any:
    y = chain(x, L.Conv2D(filters, size, strides, "same", use_bias=False, **more), L.BatchNormalization())
    return L.Activation(activation)(y)


def head(x: Any, classes: int = 10, activation: str | None = None) -> Any:
    return chain(x, L.Flatten(), L.Dense(classes, activation))


def encoder(x: Any, causal: bool = False, activation: str = "relu") -> Any:
    x = L.LayerNormalization()(x + L.MultiHeadAttention(2, 16)(x, x, use_causal_mask=causal))
    return L.LayerNormalization()(x + chain(x, L.Dense(64, activation), L.Dense(x.shape[-1])))


@model("convolutional", IMAGE)
def plain(x: Any) -> Any:
    return head(chain(conv(x, 16), L.MaxPool2D(), L.Conv2D(16, 3, activation="relu"), L.MaxPool2D()), 10, "softmax")


@model("convolutional", IMAGE)
def residual(x: Any) -> Any:
    x = conv(x, 16, strides=2)
    return head(L.AvgPool2D(4)(L.ReLU()(x + conv(conv(x, 16), 16, activation=None))))


@model("convolutional", IMAGE)
def inverted_residual(x: Any) -> Any:
    x = conv(chain(x, L.Rescaling(1 / 127.5, -1)), 16, strides=2, activation="relu6")
    y = chain(conv(x, 64, 1, activation="relu6"), L.DepthwiseConv2D(3, padding="same", activation="relu6"))
    return head(L.AvgPool2D(4)(x + conv(y, 16, 1, activation=None)), 20, "softmax")


@model("convolutional", IMAGE)
def squeeze_excite(x: Any) -> Any:
    x = conv(x, 32, strides=2, activation="hard_swish")
    gate = chain(x, L.GlobalAvgPool2D(keepdims=True), L.Conv2D(8, 1, activation="relu"), L.Conv2D(32, 1))
    return head(conv(x * ops.sigmoid(gate), 8, strides=2, activation="silu"))


@model("convolutional", IMAGE)
def inception(x: Any) -> Any:
    x = conv(L.Rescaling(1 / 255)(x), 16, strides=2)
    return head(L.Concatenate()([conv(x, 8, 1), conv(x, 8), conv(L.MaxPool2D(3, 1, "same")(x), 8, 1)]))


@model("convolutional", IMAGE)
def dilated_segmenter(x: Any) -> Any:
    y = conv(conv(x, 16, strides=2), 16, dilation_rate=2)
    return chain(y, L.Conv2D(4, 1), L.UpSampling2D(interpolation="bilinear"), L.Softmax())


@model("convolutional", IMAGE)
def unet(x: Any) -> Any:
    skip = conv(x, 8)
    y = chain(conv(L.MaxPool2D()(skip), 32), L.Conv2DTranspose(8, 2, 2, activation="relu"))
    return L.Conv2D(1, 1, activation="sigmoid")(conv(L.Concatenate()([y, skip]), 8))


@model("convolutional", IMAGE, IMAGE)
def siamese(left: Any, right: Any) -> Any:
    tower = keras.Sequential([L.Conv2D(8, 3, 2, activation="relu"), L.Flatten(), L.Dense(16), L.UnitNormalization()])
    return tower(left) - tower(right)


@model("attention", TOKENS, dtype="int32")
def text_classifier(ids: Any) -> Any:
    return chain(encoder(L.Embedding(128, 32)(ids)), L.GlobalAvgPool1D(), L.Dense(4))


@model("attention", TOKENS, dtype="int32")
def tagger(ids: Any) -> Any:
    return L.Dense(9)(encoder(encoder(L.Embedding(128, 32)(ids), activation="gelu"), activation="gelu"))


@model("attention", IMAGE)
def vision(x: Any) -> Any:
    return head(encoder(chain(x, L.Conv2D(32, 4, 4), L.Reshape((16, 32))), activation="gelu"))


@model("attention", (4, 32), (6, 32))
def cross(queries: Any, memory: Any) -> Any:
    return queries + L.MultiHeadAttention(2, 16)(queries, memory)


@model("attention", (10, 32))
def pooling(x: Any) -> Any:
    scores = chain(x, L.Dense(32, "tanh"), L.Dense(1), L.Softmax(axis=1))
    return L.Dense(3)(ops.sum(x * scores, axis=1))


@model("attention", (32, 32))
def mixer(x: Any) -> Any:
    x = x + chain(x, L.LayerNormalization(), L.Permute((2, 1)), L.Dense(32, "gelu"), L.Permute((2, 1)))
    return chain(x + L.Dense(32, "gelu")(x), L.GlobalMaxPool1D(), L.Dense(5))


@model("recurrent", SEQUENCE)
def lstm(x: Any) -> Any:
    return L.Dense(3)(L.LSTM(16, unroll=True)(x))


@model("recurrent", SEQUENCE)
def gru(x: Any) -> Any:
    return L.Dense(2)(L.GRU(24, unroll=True, return_sequences=True)(x))


@model("recurrent", (3, 8))
def bidirectional(x: Any) -> Any:
    return L.Dense(4, "softmax")(L.Bidirectional(L.LSTM(16, unroll=True))(x))


@model("recurrent", SEQUENCE)
def simple(x: Any) -> Any:
    return L.SimpleRNN(32, unroll=True)(x)


@model("recurrent", SEQUENCE)
def lstm_loop(x: Any) -> Any:
    return L.Dense(3)(L.LSTM(32)(x))


@model("recurrent", (32,), (32,))
def streaming_cell(x: Any, state: Any) -> Any:
    y, (new_state,) = L.GRUCell(32)(x, [state])
    return {"y": L.Dense(32)(y), "state": new_state}


@model("detection", IMAGE)
def anchors(x: Any) -> Any:
    x = conv(conv(x, 16, strides=2), 16, strides=2)
    boxes, scores = (L.Reshape((-1, 4))(L.Conv2D(8, 3, padding="same")(x)) for _ in range(2))
    return {"boxes": boxes, "scores": ops.sigmoid(scores)}


@model("detection", IMAGE)
def grid(x: Any) -> Any:
    x = conv(conv(L.Rescaling(1 / 255)(x), 16, strides=2, activation="leaky_relu"), 16, 3, 2, "leaky_relu")
    centres, sizes, scores = ops.split(L.Reshape((16, 6))(L.Conv2D(6, 1)(x)), 3, axis=-1)
    return ops.concatenate([ops.sigmoid(centres) * 16, ops.exp(sizes), ops.sigmoid(scores)], -1)


@model("detection", IMAGE)
def heatmap(x: Any) -> Any:
    x = conv(conv(x, 16, strides=2), 16)
    return {"heat": L.Conv2D(2, 1, activation="sigmoid")(x), "offset": L.Conv2D(2, 1)(x), "size": L.Conv2D(2, 1)(x)}


@model("detection", IMAGE)
def pyramid(x: Any) -> Any:
    fine = conv(x, 16, strides=2)
    coarse = conv(fine, 16, strides=2)
    shared = L.SeparableConv2D(5, 3, padding="same")
    return L.Concatenate(1)([L.Reshape((-1, 5))(shared(y)) for y in (fine + L.UpSampling2D()(coarse), coarse)])


@model("detection", IMAGE)
def landmarks(x: Any) -> Any:
    x = chain(x, L.Conv2D(16, 3, 2), L.PReLU(shared_axes=(1, 2)), L.Conv2D(16, 3, 2), L.PReLU(shared_axes=(1, 2)))
    return {"points": head(x, 10) * 8 + 96, "presence": head(x, 1, "sigmoid")}


@model("detection", IMAGE)
def keypoint_places(x: Any) -> Any:
    heat = L.Reshape((64, 5))(L.Conv2D(5, 1)(conv(conv(x, 16, strides=2), 16)))
    return {"place": L.Lambda(lambda x: tf.argmax(x, 1))(heat), "score": ops.max(heat, 1)}


@model("audio", (24, 10, 1))
def keywords(x: Any) -> Any:
    x = conv(x, 32, 4, 2)
    return head(conv(L.DepthwiseConv2D(3, activation="relu")(x), 32, 1), 12, "softmax")


@model("audio", (256, 1))
def pcm(x: Any) -> Any:
    x = chain(x, L.Rescaling(1 / 32768), L.Conv1D(16, 16, 4, activation="relu"), L.MaxPool1D(4))
    return head(L.Conv1D(24, 3, activation="relu")(x), 5)


@model("audio", (64, 1))
def gated(x: Any) -> Any:
    x = L.Conv1D(24, 1)(x)
    for rate in (1, 2):
        signal, gate = (L.Conv1D(24, 2, padding="causal", dilation_rate=rate)(x) for _ in range(2))
        x = x + L.Conv1D(24, 1)(ops.tanh(signal) * ops.sigmoid(gate))
    return L.Conv1D(1, 1)(x)


@model("audio", (8, 33))
def denoiser(x: Any) -> Any:
    return x * chain(x, L.Conv1D(32, 3, padding="same", activation="elu"), L.Dense(33, "sigmoid"))


@model("audio", (256, 1))
def log_filters(x: Any) -> Any:
    energy = L.AvgPool1D(4)(ops.square(L.Conv1D(32, 32, 8, use_bias=False)(x)))
    return head(ops.log(energy + 1e-2), 6)


@model("audio", (16, 20))
def speaker(x: Any) -> Any:
    x = L.Conv1D(32, 3, activation="relu")(x)
    return chain(ops.concatenate([ops.mean(x, 1), ops.max(x, 1)], -1), L.Dense(16), L.UnitNormalization())


@model("tabular", FEATURES)
def classifier(x: Any) -> Any:
    return chain(x, L.Dense(64, "relu"), L.Dense(32, "relu"), L.Dense(3, "softmax"))


@model("tabular", FEATURES)
def regressor(x: Any) -> Any:
    normalize = L.Normalization(mean=np.linspace(10, 40, 24), variance=np.linspace(25, 100, 24))
    return chain(x, normalize, L.Dense(64, "relu"), L.Dense(1), L.Rescaling(20, 500))


@model("tabular", FEATURES, FEATURES)
def wide_and_deep(wide: Any, deep: Any) -> Any:
    return L.Dense(1, "sigmoid")(L.Concatenate()([wide, chain(deep, L.Dense(64, "relu"), L.Dense(16, "relu"))]))


@model("tabular", (1,), (1,), dtype="int32")
def recommender(user: Any, item: Any) -> Any:
    left, right = (L.Flatten()(L.Embedding(128, 16)(ids)) for ids in (user, item))
    return chain(ops.concatenate([left, right, left * right], -1), L.Dense(32, "relu"), L.Dense(1))


@model("tabular", FEATURES)
def anomalies(x: Any) -> Any:
    rebuilt = chain(x, L.Dense(48, "tanh"), L.Dense(8), L.Dense(48, "tanh"), L.Dense(24))
    return {"rebuilt": rebuilt, "residue": x - rebuilt, "score": ops.mean(ops.square(x - rebuilt), -1)}


@model("generative", (16,))
def decoder(z: Any) -> Any:
    x = chain(z, L.Dense(256, "relu"), L.Reshape((4, 4, 16)), L.Conv2DTranspose(16, 4, 2, "same"), L.LeakyReLU(0.2))
    return L.Conv2DTranspose(3, 4, 2, "same", activation="tanh")(x)


@model("generative", IMAGE)
def super_resolution(x: Any) -> Any:
    y = L.Conv2D(12, 3, padding="same")(conv(conv(x, 16), 16))
    return chain(y, L.Reshape((16, 16, 2, 2, 3)), L.Permute((1, 3, 2, 4, 5)), L.Reshape((32, 32, 3)))


@model("generative", IMAGE)
def stylizer(x: Any) -> Any:
    x = chain(x, L.Rescaling(1 / 255), L.Conv2D(16, 3, padding="same"), L.GroupNormalization(16), L.ReLU())
    return chain(conv(x, 16), L.Conv2D(3, 3, padding="same", activation="sigmoid"), L.Rescaling(255))


@model("generative", (8,), dtype="int32")
def language(ids: Any) -> Any:
    return L.Dense(128)(encoder(L.Embedding(128, 32)(ids), causal=True, activation="gelu")[:, -1])


@model("generative", (8, 8, 4), (16,))
def diffusion_step(latent: Any, time: Any) -> Any:
    shift = chain(time, L.Dense(64, "silu"), L.Dense(32), L.Reshape((1, 1, 32)))
    return latent - 0.3 * L.Conv2D(4, 3, padding="same")(conv(latent, 32, activation="silu") + shift)


def export(build: Callable[[], Any], path: Path) -> None:
    """Saves a model. Its biases and normalizations get values too, as after training."""
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    built, random = build(), np.random.default_rng(0)
    for weight in built.weights:
        if weight.name in ("bias", "beta", "gamma", "moving_mean", "moving_variance", "alpha"):
            weight.assign(weight + random.normal(0, 0.1, weight.shape).astype("float32"))
        elif weight.name == "embeddings":
            weight.assign(random.normal(0, 1, weight.shape))
    # Keras leaves the batch size open, and a loop then has no builtin form.
    fixed = [tf.TensorSpec(built.input.shape, name="x0")] if path.name.endswith("_loop") else None
    built.export(path, verbose=False, input_signature=fixed)
