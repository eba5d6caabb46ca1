"""Files that Keras 2 wrote. A process of its own writes them, since tf-keras changes TensorFlow's hooks."""

import subprocess
import sys

import numpy as np
import pytest
from on_host import start

LAYERS = """
import tf_keras

class Twice(tf_keras.layers.Layer):
    def call(self, x):
        return 2 * x
"""
WRITE = """
import numpy as np
from tflite_testing._workers.add_ons import KERAS_2, import_add_on

keras = import_add_on(KERAS_2)
from keras_2_layers import Twice

layers, x = keras.layers, np.random.default_rng(0).normal(size=(1, 6, 6, 2)).astype("f")
front = [keras.Input(x.shape[1:], name="image"), layers.DepthwiseConv2D(3), layers.BatchNormalization()]
plain = keras.Sequential([*front, layers.Activation("hard_sigmoid", name="gate")])
plain.save("plain.h5")
plain.save("plain.keras")
image = keras.Input(x.shape[1:], name="image")
keras.Model({"image": image}, {"twice": Twice()(plain(image)) + 1}).save("own.h5")
keras.Sequential([keras.Input([3]), layers.Lambda(lambda x: (open("ran", "w").close(), x)[1])]).save("code.h5")
np.savez("answers.npz", x=x, y=plain(x))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras_2")
    (folder / "keras_2_layers.py").write_text(LAYERS)
    subprocess.run([sys.executable, "-c", WRITE], cwd=folder, check=True)
    (folder / "ran").unlink()
    return folder


def answer(model, folder):
    return start(model.content).invoke("serving_default", {"image": np.load(folder / "answers.npz")["x"]})


@pytest.mark.parametrize("name", ["plain.h5", "plain.keras"])
def test_it_computes_what_keras_2_computed(convert, folder, name):
    outputs = answer(convert(folder / name, "--output_layer=gate"), folder)
    np.testing.assert_allclose(outputs["output_0"], np.load(folder / "answers.npz")["y"], atol=1e-6)


def test_own_layers_dicts_and_tensorflow_ops(convert, refused, folder):
    assert "uses Twice, which is not part of Keras" in refused(folder / "own.h5")
    flags = [f"--py_srcs={folder / 'keras_2_layers.py'}", "--custom_objects=Twice=keras_2_layers:Twice"]
    outputs = answer(convert(folder / "own.h5", *flags), folder)
    np.testing.assert_allclose(outputs["twice"], 2 * np.load(folder / "answers.npz")["y"] + 1, atol=1e-6)


def test_stored_code_runs_only_when_allowed(convert, refused, folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert "allow_unsafe_keras" in refused(folder / "code.h5") and not (folder / "ran").exists()
    convert(folder / "code.h5", "--allow_unsafe_keras")
    assert (folder / "ran").exists()
