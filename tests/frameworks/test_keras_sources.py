"""Keras files as sources."""

import numpy as np
import pytest
from on_host import start

from tflite_testing._core.user_code import import_py_srcs
from tflite_testing._frameworks.table import load_source
from tflite_testing._options.table import SourceOptions

KEY = "serving_default"
ROW = np.array([[0.5, -1, 2]], np.float32)


@pytest.fixture(scope="module")
def keras(tf):
    import keras

    return keras


def invoke(model, **inputs):
    return start(model.content).invoke(KEY, inputs)


def test_outputs_are_selected_by_layer_name_and_keep_the_converters_name(keras, testdata, convert):
    path = testdata / "two_heads.keras"
    model = convert(path, "--output_layer=classes", "--input_layer=right,left", "--input_layer_shape=2,4:2,4")
    left, right = np.random.default_rng(0).normal(size=(2, 2, 4)).astype(np.float32)
    outputs = invoke(model, left=left, right=right)
    assert list(outputs) == ["output_1"]
    np.testing.assert_allclose(outputs["output_1"], keras.saving.load_model(path)([left, right])[1], atol=1e-6)
    assert model.signatures()[KEY].inputs["left"].shape == (2, 4)


@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")
@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_dicts_of_inputs_and_outputs(keras, tmp_path, suffix):
    first, second = keras.Input([3], name="Zed-1"), keras.Input([3], name="b")
    outputs = {"q": keras.layers.Dense(2, name="head")(first), "p": keras.layers.ReLU(name="rectified")(second)}
    model = keras.Model({"k2": first, "k1": second}, outputs)
    model.save(tmp_path / f"model{suffix}")
    source = load_source(SourceOptions(tmp_path / f"model{suffix}"))
    signature = source.signatures()[KEY]
    assert {name: spec.aliases[0] for name, spec in signature.outputs.items()} == {"q": "head", "p": "rectified"}
    assert {name: spec.aliases[0] for name, spec in signature.inputs.items()} == {"Zed-1": "k2", "b": "k1"}
    result, expected = source.run(KEY, {"Zed-1": ROW, "b": -ROW}), model({"k2": ROW, "k1": -ROW})
    for name in outputs:
        np.testing.assert_allclose(result[name], expected[name], atol=1e-6)


def test_a_sequential_model_runs_for_inference_whatever_its_file_is_called(keras, tmp_path):
    model = keras.Sequential([keras.Input([3], name="x"), keras.layers.Dropout(0.9, name="last")])
    model.save(tmp_path / "model.keras")
    source = load_source(
        SourceOptions((tmp_path / "model.keras").rename(tmp_path / "MODEL.bin"), output_layer=("last",))
    )
    assert source.run(KEY, {"x": ROW})["output_0"].tolist() == ROW.tolist()
    assert not source.traits(KEY).stateful


def test_a_lookup_layer_keeps_its_table(keras, tmp_path):
    words = keras.Input([2], dtype="string", name="words")
    keras.Model(words, keras.layers.StringLookup(vocabulary=["cat", "dog"])(words)).save(tmp_path / "lookup.keras")
    source = load_source(SourceOptions(tmp_path / "lookup.keras"))
    assert source.run(KEY, {"words": np.array([[b"dog", b"eel"]], object)})["output_0"].tolist() == [[2, 0]]


def test_a_model_that_was_saved_unbuilt_gets_no_random_weights(keras, tmp_path, refused):
    with pytest.warns(UserWarning, match="not yet been built"):
        keras.Sequential([keras.layers.Dense(2)]).save(tmp_path / "unbuilt.keras")
    assert "holds no weights" in refused(tmp_path / "unbuilt.keras", "--input_layer_shape=1,3")


OWN_CODE = """
import keras
import tensorflow as tf

class Gated(keras.layers.Layer):
    def call(self, x):
        from tensorflow.python.compat import compat

        next_week = compat._FORWARD_COMPATIBILITY_HORIZON + __import__("datetime").timedelta(days=7)
        return tf.sin(x) if tf.compat.forward_compatible(*next_week.timetuple()[:3]) else tf.cos(x)

@keras.saving.register_keras_serializable("own")
class Embedder(keras.Model):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.table = keras.layers.Embedding(9, 2)

    def call(self, ids):
        return self.table(ids)
"""


@pytest.fixture(scope="module")
def own_code(keras, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "own_layers.py").write_text(OWN_CODE)
    (module,) = import_py_srcs([folder / "own_layers.py"]).values()
    keras.Sequential([keras.Input([3], name="x"), module.Gated()]).save(folder / "gated.keras")
    embedder = module.Embedder()
    embedder(np.array([[1, 2]], np.int32))
    embedder.save(folder / "embedder.keras")
    return folder, embedder


def test_forward_compat_takes_the_future_branch(own_code, convert, cli):
    folder, _ = own_code
    flags = [f"--py_srcs={folder / 'own_layers.py'}", "--custom_objects=Gated=own_layers:Gated"]
    assert convert(folder / "gated.keras", *flags).op_names == ["COS"]
    assert convert(folder / "gated.keras", *flags, "--conversion_mode=forward-compat").op_names == ["SIN"]


def test_an_unknown_layer_is_named_with_the_way_to_supply_it(own_code, refused):
    folder, _ = own_code
    assert "custom_objects: Gated=MODULE:Gated" in refused(folder / "gated.keras")
    flags = [f"--py_srcs={folder / 'own_layers.py'}", "--custom_objects=Gated=own_layers:Gate"]
    assert "Did you mean Gated" in refused(folder / "gated.keras", *flags)


def test_a_subclassed_model_takes_its_types_from_the_request(own_code):
    folder, embedder = own_code
    request = SourceOptions(
        folder / "embedder.keras", ("ids",), ("int32",), ("1,3",), py_srcs=(folder / "own_layers.py",)
    )
    source = load_source(request)
    assert source.signatures()[KEY].inputs["args_0"].describe() == "int32[1,3]"
    ids = np.array([[8, 0, 3]], np.int32)
    np.testing.assert_array_equal(source.run(KEY, {"args_0": ids})["output_0"], embedder(ids))


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_stored_code_runs_only_when_allowed(keras, tmp_path, convert, refused, suffix):
    marker = str(tmp_path / "ran")
    double = keras.layers.Lambda(lambda x, marker: (open(marker, "w").close(), 2 * x)[1], arguments={"marker": marker})
    keras.Sequential([keras.Input([3], name="x"), double]).save(tmp_path / f"model{suffix}")
    (tmp_path / "ran").unlink()
    assert "allow_unsafe_keras" in refused(tmp_path / f"model{suffix}")
    assert not (tmp_path / "ran").exists()
    model = convert(tmp_path / f"model{suffix}", "--allow_unsafe_keras")
    assert invoke(model, x=ROW)["output_0"].tolist() == (2 * ROW).tolist()


def test_an_lstm_needs_flex_or_a_fixed_batch(keras, tmp_path, convert, try_convert):
    path = tmp_path / "lstm.keras"
    keras.Sequential([keras.Input([3, 2], name="x"), keras.layers.LSTM(2)]).save(path)
    outcome = try_convert(path)
    assert outcome.status == 1
    assert "input_layer_shape" in outcome.out
    assert "with-flex" in outcome.out
    assert "FlexTensorListReserve" in convert(path, "--conversion_mode=with-flex").op_names
    assert not any(name.startswith("Flex") for name in convert(path, "--input_layer_shape=1,3,2").op_names)
