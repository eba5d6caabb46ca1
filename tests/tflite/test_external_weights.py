"""Models that keep their weights in a file beside them."""

import subprocess
import sys

import numpy as np
import pytest
from external_weights import split
from on_host import start

from tflite_testing._core.errors import RequestError
from tflite_testing._tflite.flatbuffer import Flatbuffer

KERNEL = np.random.default_rng(0).standard_normal((32, 64), np.float32)
ON_COMPILED_MODEL = """
import sys, numpy as np
from ai_edge_litert.compiled_model import CompiledModel

model = CompiledModel.from_file(sys.argv[1])
inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
inputs[0].write(np.ones((1, 32), np.float32))
model.run_by_index(0, inputs, outputs)
np.save("y.npy", outputs[0].read(64, np.float32))
"""


@pytest.fixture
def source(lab, tf):
    return lab.save(lambda x: {"y": tf.tanh(x @ KERNEL / 4)}, x=[1, 32])


@pytest.fixture
def inside(lab, source):
    return lab.convert(source)


def test_it_computes_what_compiled_model_computes(inside, tmp_path):
    path = split(inside, tmp_path / "a")
    subprocess.run([sys.executable, "-c", ON_COMPILED_MODEL, path], cwd=tmp_path, check=True)
    ours = start(path).invoke("serving_default", {"x": np.ones((1, 32), np.float32)})["y"]
    np.testing.assert_allclose(ours[0], np.load(tmp_path / "y.npy"), atol=1e-5)


def test_the_weights_file_decides_the_verdict(cli, source, inside, tmp_path):
    right = split(inside, tmp_path / "right")
    wrong = split(inside, tmp_path / "wrong", change=lambda data: data.view(np.float32) * np.float32(1.5))
    assert right.read_bytes() == wrong.read_bytes()
    assert cli("diff", f"--tensorflow_model={source}", f"--tflite_model={right}").status == 0
    assert cli("diff", f"--reference_tflite_model={right}", f"--tflite_model={inside}").status == 0
    flags = f"--reference_tflite_model={right}", f"--tflite_model={wrong}"
    outcome = cli("diff", *flags)
    assert (outcome.status, "first wrong op is Op#0 FULLY_CONNECTED" in outcome.out) == (1, True), outcome.text
    assert cli("shrink", *flags, f"--output_dir={tmp_path / 'small'}").status == 0
    assert not Flatbuffer.read(tmp_path / "small/model.tflite").weight_files


def test_quantized_weights_are_audited(cli, lab, source, tmp_path):
    quantized = lab.convert(source, "--quantization=int8")
    paths = split(quantized, tmp_path / "right"), split(quantized, tmp_path / "wrong", change=lambda data: data[::-1])
    right, wrong = (cli("diff", f"--tensorflow_model={source}", f"--tflite_model={path}") for path in paths)
    assert (right.status, wrong.status) == (0, 1), right.text + wrong.text
    assert "not audited" not in right.out.lower()


def test_tflite_micro_cannot_read_them(cli, inside, tmp_path):
    outcome = cli("contract", split(inside, tmp_path / "a"), "--devices=micro", "--min_delegated_fraction=0.5")
    assert outcome.status == 1 and "fails 1 of 2" in outcome.out, outcome.text
    assert "cannot read weights from another file" in outcome.out


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("other.bin", None, "'other.bin', which is not beside it"),
        ("weights.bin", 100, "is truncated"),
        ("../a/weights.bin", None, "not a path within its folder"),
        ("{outside}", None, "not a path within its folder"),
        ("", None, "names no file"),
    ],
)
def test_weights_that_cannot_be_read_are_a_usage_error(cli, inside, tmp_path, name, size, message):
    (outside := tmp_path / "private.bin").write_bytes(bytes(1 << 14))
    path = split(inside, tmp_path / "a", name.format(outside=outside), lambda data: data[:size])
    outcome = cli("diff", f"--tflite_model={path}")
    assert (outcome.status, message in outcome.err) == (2, True), outcome.text


def test_links_are_followed_as_bazel_needs_and_bytes_have_no_folder(inside, tmp_path):
    path = split(inside, tmp_path / "a")
    (path.parent / "weights.bin").rename(tmp_path / "generated.bin")
    (tmp_path / "runfiles").mkdir()
    (tmp_path / "runfiles/model.tflite").symlink_to(path)
    (tmp_path / "runfiles/weights.bin").symlink_to(tmp_path / "generated.bin")
    assert Flatbuffer.read(tmp_path / "runfiles/model.tflite").weight_files == ("weights.bin",)
    with pytest.raises(RequestError, match="Give the model's path"):
        Flatbuffer.read(path.read_bytes())


def test_as_a_source_it_is_its_own_reference_and_its_weights_are_never_overwritten(lab, cli, inside, tmp_path):
    path = split(inside, tmp_path / "a", "weights.fb")
    weights = (path.parent / "weights.bin").rename(path.parent / "weights.fb")
    before = weights.read_bytes()
    assert "compared with itself" in lab.passes(path).out.splitlines()[-1]
    assert cli("convert", f"--model={path}", f"--output_file={weights}").status == 2
    assert weights.read_bytes() == before
