"""A known failure that depends on the instruction set is no surprise on one CPU, and not stale on another."""

import os
import platform
import shutil
import subprocess
import sys

import pytest
from archives import members, write_members

from tflite_testing._cli.main import main
from tflite_testing._core.errors import RequestError
from tflite_testing.op_test import KnownFailure

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the fault is in x86 kernels")


@pytest.fixture(scope="module")
def archive(tf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    assert main(["generate", str(folder), "--zip_to_output=log_xnnpack.zip", "--jobs=1"]) == 0
    return folder / "log_xnnpack.zip"


def run_without_avx512(archive):
    if not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-x86_64")
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-m", "tflite_testing", "run", archive, "--jobs=1"]
    environment = {name: value for name, value in os.environ.items() if name != "OPENBLAS_CORETYPE"}
    return subprocess.run([*command, "--filter=inf"], env=environment, capture_output=True, text=True)


def with_cpu(archive, folder, cpu):
    contents = members(archive)
    contents["tflite_testing.json"] = contents["tflite_testing.json"].replace(b"without avx512f", cpu.encode())
    return write_members(folder / archive.name, contents)


def test_log_passes_on_this_cpu_and_fails_under_the_opposite_condition(cli, archive, tmp_path):
    assert cli("run", archive).status == 0
    assert cli("run", with_cpu(archive, tmp_path, "AVX-512F")).status == 1


def test_log_fails_as_known_without_avx512(archive, tmp_path):
    done = run_without_avx512(archive)
    assert (done.returncode, "1 failed as expected" in done.stdout) == (0, True), done.stdout + done.stderr
    done = run_without_avx512(with_cpu(archive, tmp_path, "avx512f"))
    assert (done.returncode, "expected inf, got 88.376" in done.stdout) == (1, True), done.stdout + done.stderr


def test_a_misspelt_instruction_set_is_refused():
    with pytest.raises(RequestError, match=r"names no instruction set\. Did you mean AVX512F"):
        KnownFailure("log", "mismatch", "a reason", cpu="without avx512")
