"""The recipes of examples/frameworks, with the real frameworks."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from editing import edited, scale_weights, weights
from locked import installed

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "examples/frameworks"
WRITE_ONNX = """
import numpy as np, onnx, onnx.parser
text = '<ir_version: 8, opset_import: ["": 17]> net (float[N, 8] x) => (float[N, 40] y) {h = MatMul(x, w) y = Tanh(h)}'
model = onnx.parser.parse_model(text)
model.graph.initializer.append(onnx.numpy_helper.from_array(np.load("w.npy"), "w"))
onnx.save(model, "model.onnx")
"""
WRITE_TORCH = """
import numpy as np, torch
model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, bias=False), torch.nn.Flatten()).eval()
model[0].weight.data = torch.tensor(np.load("w.npy")).permute(3, 2, 0, 1).contiguous()
torch.export.save(torch.export.export(model, (torch.zeros(1, 3, 8, 8),)), "model.pt2")
"""
MINILM_ONNX = "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main/onnx/model.onnx"
MINILM_SHA256 = "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e"
MINILM = """
import numpy as np
import onnx_original

def run(inputs):
    ids, mask = (inputs[name].astype("int64") for name in ("ids", "mask"))
    named = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return onnx_original.run(named)["last_hidden_state"]
"""


@pytest.fixture(scope="module")
def frameworks():
    return installed("frameworks")


@pytest.fixture
def python(frameworks, tmp_path):
    environment = os.environ | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{frameworks}"}

    def run(*words, status=0):
        done = subprocess.run([sys.executable, *words], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def green_and_red(python, tmp_path):
    def check(model, kernel, recipe, *flags):
        words = ["-m", "tflite_testing", "diff", "--num_runs=20", f"--py_srcs={RECIPES / recipe}.py"]
        words += [f"--reference_function={recipe}:run", *flags]
        python(*words, f"--tflite_model={model}", "--report_dir=.")
        assert json.loads((tmp_path / "report.json").read_text())["runs"][0]["outputs"][0]["rule"] == "float"
        faulty, _ = edited(model, kernel, 0, scale_weights(1.01))
        assert "FAIL: mismatch" in python(*words, f"--tflite_model={faulty}", status=1)

    return check


def test_onnx(lab, tf, python, green_and_red):
    np.save(lab.folder / "w.npy", weights(8, 40))
    python("-c", WRITE_ONNX)
    model = lab.convert(lab.save(lambda x: {"y": tf.tanh(x @ weights(8, 40))}, x=[None, 8]))
    green_and_red(model, "FULLY_CONNECTED", "onnx_original")
    assert "is a model of ONNX" in lab.refuses(lab.folder / "model.onnx")


def test_jax(lab, python, green_and_red):
    python(RECIPES / "jax_original.py", "saved")
    green_and_red(lab.convert(lab.folder / "saved"), "FULLY_CONNECTED", "jax_original")


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch, whose usual build takes gigabytes")
def test_pytorch(lab, tf, python, green_and_red):
    np.save(lab.folder / "w.npy", kernel := weights(3, 3, 3, 4))
    python("-c", WRITE_TORCH)

    def twin(image):
        return {"y": tf.reshape(tf.transpose(tf.nn.conv2d(image, kernel, 1, "VALID"), [0, 3, 1, 2]), [1, -1])}

    green_and_red(lab.convert(lab.save(twin, image=[1, 8, 8, 3])), "CONV_2D", "torch_original")
    assert "is a model of PyTorch" in lab.refuses(lab.folder / "model.pt2")


@pytest.mark.slow
def test_the_published_onnx_file_of_minilm_is_the_reference_of_our_conversion(lab, green_and_red):
    from examples.export import export
    from examples.weights import download

    (lab.folder / "model.onnx").symlink_to(download(MINILM_ONNX, MINILM_SHA256))
    (lab.folder / "minilm_original.py").write_text(MINILM)
    export("minilm", lab.folder / "minilm")
    flags = ["--py_srcs=minilm_original.py", "--reference_function=minilm_original:run", "--output_layer=states"]
    # Each sentence has a token. With none, the two differ: ours masks with -10,000, and that file with the least float.
    random = np.random.default_rng(0)
    ids, lengths = random.integers(0, 30522, (20, 2, 16), np.int32), random.integers(1, 17, (20, 2, 1))
    np.savez(lab.folder / "sentences.npz", ids=ids, mask=(np.arange(16) < lengths).astype(np.int32))
    flags += ["--input_data=sentences.npz"]
    green_and_red(lab.convert(lab.folder / "minilm"), "FULLY_CONNECTED", "onnx_original", *flags)
