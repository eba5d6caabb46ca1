"""Small classifiers with labelled data, for the tests of gates."""

import numpy as np
import pytest
from editing import weights
from lab import Lab

WEIGHTS = weights(16, 6)
X = np.random.default_rng(0).uniform(-1, 1, (200, 16)).astype("float32")
Y = (X @ WEIGHTS).argmax(1)


@pytest.fixture(scope="session")
def files(tf, tmp_path_factory):
    """Float and int8 files of a model, of a worse retraining of it, and of it calibrated on too small a range."""
    lab = Lab(tf, None, tmp_path_factory.mktemp("gates"))
    found = {"data": lab.folder / "test.npz", "other_data": lab.folder / "train.npz"}
    np.savez(found["data"], x=X, y=Y)
    np.savez(found["other_data"], x=-X)

    def classifier(kernel):
        return lab.save(lambda x: {"scores": x @ kernel}, x=[1, 16])

    for name, kernel in (("good", WEIGHTS), ("retrained", WEIGHTS + 0.35 * weights(16, 6, seed=1))):
        found[f"{name}_source"] = classifier(kernel)
        for kind, scale in {"float": None, "int8": 1, "clipped": 0.75, "ruined": 0.1}.items():
            converter = tf.lite.TFLiteConverter.from_saved_model(str(found[f"{name}_source"]))
            if scale:
                converter.optimizations = [tf.lite.Optimize.DEFAULT]
                converter.representative_dataset = lambda scale=scale: ([row[None] * scale] for row in X)
            found[f"{name}_{kind}"] = lab.folder / f"{name}_{kind}.tflite"
            found[f"{name}_{kind}"].write_bytes(converter.convert())
    return found


@pytest.fixture
def gate(lab, files):
    def diff(model, *flags, labels=True, diagnose=False):
        reference = files[f"{model.partition('_')[0]}_float"]
        flags = (f"--reference_tflite_model={reference}", f"--input_data={files['data']}", "--delegate=none", *flags)
        return lab.diff(None, *flags, *["--labels=y"] * labels, model=files[model], diagnose=diagnose)

    return diff


@pytest.fixture
def baseline(lab):
    return lab.folder / "baseline.json"
