"""`--float_layers` keeps the op that holds a layer in float, whatever was folded into it."""

import numpy as np
import pytest
from editing import weights

INT8, RECIPE = "--quantization=int8", "--quantization_recipe=static_wi8_ai8"


def float_kernels(model):
    """Lists the ops that touch no quantized tensor."""
    ops = (op for op in model.all_ops() if op.code.name not in ("RESHAPE", "SHAPE"))
    return [op.code.name for op in ops if not any(t.is_quantized for t in model.tensors_of(op, op.inputs + op.outputs))]


@pytest.fixture(scope="module")
def keras_file(tf, tmp_path_factory):
    """Each layer has a trained batch norm and a ReLU behind it."""
    import keras

    layers, random = keras.layers, np.random.default_rng(0)
    y = x = keras.Input((6, 6, 4), batch_size=1, name="x")
    for layer in (
        layers.Conv2D(8, 3, use_bias=False, name="conv"),
        layers.Conv2D(8, 1, name="conv_1"),
        layers.DepthwiseConv2D(3, padding="same", name="depthwise"),
        layers.SeparableConv2D(8, 3, padding="same", name="separable"),
        layers.Conv2DTranspose(8, 2, strides=2, name="up"),
        layers.MaxPooling2D(name="pool"),
        layers.Dense(8, name="per_pixel"),
        layers.Reshape((16, 8)),
        layers.Conv1D(8, 3, name="temporal"),
        layers.Flatten(),
        layers.Dense(16, name="head"),
    ):
        y = layer(y)
        if layer.weights or layer.name == "pool":
            y = (norm := layers.BatchNormalization(name=f"{layer.name}_norm"))(y)
            norm.set_weights([random.uniform(0.5, 1, y.shape[-1]) - shift for shift in (0, 0.7, 0.7, 0)])
            y = layers.ReLU(name=f"{layer.name}_relu")(y) if layer.weights else y
    keras.Model(x, y).save(path := tmp_path_factory.mktemp("float_layers") / "model.keras")
    return path


@pytest.fixture
def data(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).uniform(-1, 1, (8, 1, 6, 6, 4)).astype("float32"))
    return f"--calibration_data={tmp_path / 'x.npy'}"


@pytest.mark.parametrize("quantizer", [INT8, RECIPE])
@pytest.mark.parametrize(
    ("entries", "kernels"),
    [
        (
            "conv,depthwise_norm,up,pool,head_relu",
            "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV MAX_POOL_2D FULLY_CONNECTED",
        ),
        ("separable,per_pixel,temporal", "DEPTHWISE_CONV_2D CONV_2D FULLY_CONNECTED CONV_2D"),
    ],
)
def test_the_named_layers_and_no_others_stay_in_float(convert, keras_file, data, quantizer, entries, kernels):
    assert float_kernels(convert(keras_file, quantizer, data, f"--float_layers={entries}")) == kernels.split()


def test_a_graph_with_a_fused_batch_norm_passes_its_audit(lab, write_graph, data):
    def build(v1):
        y = v1.nn.conv2d(v1.placeholder("float32", [1, 6, 6, 4], "x"), weights(3, 3, 4, 4), 1, "SAME")
        y = v1.nn.conv2d_transpose(y, weights(2, 2, 4, 4), [1, 12, 12, 4], [1, 2, 2, 1], name="up")
        y = v1.nn.fused_batch_norm(y, *np.abs(weights(4, 4)) + 0.5, is_training=False)[0]
        v1.nn.relu6(y, name="y")

    outcome = lab.passes(write_graph(build), INT8, data, "--float_layers=up", "--inference_type=int8")
    assert outcome.report["quantized_kernels"] == {"CONV_2D (int8)": 1}
    assert outcome.report["runs"][0]["audit"]["wiring"]


@pytest.mark.parametrize("quantizer", [INT8, RECIPE])
def test_an_entry_that_leaves_nothing_in_float_is_refused(lab, tf, refused, data, quantizer):
    source = lab.save(
        lambda x: {"y": tf.tanh(x), "count": tf.add(tf.argmax(x, 3), 1, name="from_one") * 3}, x=[1, 6, 6, 4]
    )
    assert "'from_one' leaves nothing in float" in refused(source, quantizer, data, "--float_layers=from_one")
