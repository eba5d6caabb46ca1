"""`fuzz --framework=torch`."""

import subprocess

import pytest
from test_fuzz import fuzz

from tflite_testing._frameworks.external.program import call_by_name
from tflite_testing._workers.runtimes.install import runtime_python


def draw(worker, seed, numbers):
    drawn = worker.call(call_by_name, "tflite_testing._frameworks.torch.random_modules", "draw", seed, numbers)
    return [piece.ops for piece, _ in drawn]


def test_a_seed_gives_the_same_modules_and_they_have_the_idioms(torch_worker):
    modules = draw(torch_worker, 0, range(300))
    assert modules[7:9] == draw(torch_worker, 0, range(7, 9)) != draw(torch_worker, 1, range(7, 9))
    idioms = {"permute", "unflatten", "relu_", "change_view", "scaled_dot_product_attention", "layer_norm", "conv2d"}
    assert idioms <= {op.op for ops in modules for op in ops}


def test_a_known_bug_is_found_shrunk_and_named(tmp_path):
    ran, index = fuzz(tmp_path, "--framework=torch", "--seed=3432", "--graphs=1", "--jobs=1")
    assert (ran.returncode, index["framework"], index["graphs"]) == (0, "torch", 1), ran.stdout
    (bug,) = index["faults"]
    assert (bug["name"], bug["known"], bug["ops"]) == (
        "torch-operands-swapped-after-transpose",
        True,
        ["conv2d", "rsub"],
    )
    script = tmp_path / bug["name"] / "reproduce.py"
    assert subprocess.run([runtime_python("torch"), "-I", script], capture_output=True).returncode == 1


@pytest.mark.slow
def test_quantized_modules_are_checked(tmp_path):
    ran, index = fuzz(tmp_path, "--framework=torch", "--graphs=3", "--jobs=1", "--quantization=int8")
    assert ran.returncode == 0 and index["outcomes"]["sound"] and "QUANTIZE" in index["builtin_ops"], ran.stdout
