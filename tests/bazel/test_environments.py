"""Users' own environments: locks, interpreters and older runtimes, and what is said when one is wrong."""

import io
import re
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest
from graph_text import one_op_graph, padded_bools
from workspaces import LOAD, ONE_TEST, ROOT, layered_environment, python_for_older_litert, site_packages

NUMPY = metadata.version("numpy")
ENVIRONMENTS = f"""
tflite_environment(name = "older", requirements = "//:older.txt")
tflite_environment(name = "by_path", requirements = "//:true.txt", interpreter = "{sys.executable}")
tflite_environment(name = "by_target", requirements = "//:true.txt", interpreter = "//:python.sh")
tflite_environment(name = "drifted", requirements = "//:false.txt", interpreter = "{sys.executable}")
tflite_environment(name = "unpinned", requirements = "//:unpinned.txt", interpreter = "{sys.executable}")
tflite_environment(name = "absent", requirements = "//:true.txt", interpreter = "/no/such/python")
tflite_environment(name = "own_wheel", requirements = "//:locks/own.txt")
tflite_environment(name = "mistyped", interpreter = "venv/bin/pyhton")
"""
BUILD = f"""
exports_files(["python.sh"])

tflite_model_test("tanh", "tanh.pbtxt", {ONE_TEST}, environment = "@by_target", runtimes = {{
    name: "@" + name for name in ["older", "by_path", "drifted", "unpinned", "absent"]
}})
tflite_model_test("pad", "pad.pbtxt", {ONE_TEST}, runtimes = {{"older": "@older"}})
make_tflite_files("too_little", "tanh.pbtxt", environment = "@older", tags = ["manual"])
"""


@pytest.fixture(scope="module")
def workspace(shared_workspace):
    workspace = shared_workspace.reset()
    workspace.use_rules(ENVIRONMENTS)
    workspace.environment["RULES_TFLITE_PYTHON"] = python_for_older_litert()
    workspace.write("BUILD", LOAD + BUILD)
    workspace.write("tanh.pbtxt", one_op_graph("Tanh"))
    workspace.write("pad.pbtxt", padded_bools())
    workspace.write("older.txt", (ROOT / "e2e/models/environments/older_litert.txt").read_bytes())
    workspace.write("all.txt", (ROOT / "private/environment/requirements.txt").read_bytes().replace(b"\n", b"\r\n"))
    workspace.write("true.txt", "\ufeff-i https://index.invalid/simple\n-r all.txt\ntensorflow_cpu==2.22 # Short.\n")
    workspace.write("false.txt", "NumPy==1.0  # long ago\n--requirement=locks/more.txt\n")
    workspace.write("locks/more.txt", "no-such-package==2\n")
    workspace.write("unpinned.txt", "numpy>=1\n")
    workspace.write("python.sh", f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (workspace.folder / "python.sh").chmod(0o755)
    return workspace


@pytest.fixture(scope="module")
def tests(workspace):
    run = workspace.bazel("test", "--keep_going", "//...")
    assert run.status == 3, run.err  # Everything built, and some tests failed.
    return {label.removeprefix("//:"): result for label, result in run.tests.items()}


@pytest.mark.parametrize("name", ["tanh_default", "tanh_default_by_path", "tanh_default_older", "pad_default"])
def test_model_passes(tests, name):
    assert tests[name].passed, tests[name].log


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pad_default_older", "ai-edge-litert 1.4.0 lacks PAD version 5"),
        ("tanh_default_drifted", f"numpy is {NUMPY}, not 1.0; no-such-package is missing, not 2"),
        ("tanh_default_unpinned", "'numpy>=1' names no exact version"),
        ("tanh_default_absent", "The interpreter of the environment absent is not on this machine: /no/such/python"),
    ],
)
def test_runtime_fails_with_the_cause(tests, name, message):
    assert not tests[name].passed
    assert message in tests[name].log


def test_environment_that_cannot_serve_says_why(workspace, tests):
    assert "needs absl-py" in workspace.bazel("build", "//:too_little").err
    errors = workspace.bazel("build", "@mistyped").err
    assert 'tflite_environment mistyped: there is no Python at "venv/bin/pyhton"' in errors


def test_environment_out_of_reach_is_explained(workspace, tests, tmp_path):
    """A remote worker gets copies of the runfiles, where this machine has links."""
    shutil.copytree(workspace.folder / "bazel-bin/pad_default.runfiles", tmp_path / "runfiles")
    result = subprocess.run([tmp_path / "runfiles/__main__/pad_default"], capture_output=True, text=True)
    assert result.returncode == 2
    assert "tflite_default_environment is not visible to this action" in result.stderr


def test_failed_install_is_redone(workspace, tests):
    lock = (workspace.folder / "older.txt").read_text()
    workspace.write("older.txt", re.sub(r"sha256:\w+", "sha256:" + "0" * 64, lock))
    run = workspace.bazel("test", "//:tanh_default_older")
    assert "tflite_environment older: could not install" in run.err
    assert "rules_tflite: installing" in run.err
    assert run.tests == {}
    workspace.write("older.txt", lock)
    workspace.bazel("test", "--nocache_test_results", "//:tanh_default_older").succeeded()


def wheel_of(name, value):
    files = {
        f"{name}.py": f"VALUE = {value}",
        f"{name}-1.0.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{name}-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{name}-1.0.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(content := io.BytesIO(), "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    return content.getvalue()


def test_included_files_and_relative_wheels_are_installed_and_watched(workspace, tests):
    def values():
        program = "import first, second; print(first.VALUE, second.VALUE)"
        return workspace.bazel("run", "@own_wheel", "--", "-c", program).succeeded().out.split()

    workspace.write("locks/own.txt", "-r parts/second.txt\n./my wheels/first-1.0-py3-none-any.whl\n")
    workspace.write("locks/my wheels/first-1.0-py3-none-any.whl", wheel_of("first", 1))
    workspace.write("locks/parts/second.txt", "old/second-1.0-py3-none-any.whl\n")
    workspace.write("old/second-1.0-py3-none-any.whl", wheel_of("second", 2))
    workspace.write("new/second-1.0-py3-none-any.whl", wheel_of("second", 3))
    assert values() == ["1", "2"]
    workspace.write("locks/parts/second.txt", "--find-links ../../new\n--no-index\nsecond\n")
    assert values() == ["1", "3"]
    workspace.write("locks/my wheels/first-1.0-py3-none-any.whl", wheel_of("first", 4))
    assert values() == ["4", "3"]


def test_pips_install_section_outranks_its_global_one(workspace, tests, tmp_path):
    """An index may be a folder."""
    (tmp_path / "second/only").mkdir(parents=True)
    (tmp_path / "second/only/only-1.0-py3-none-any.whl").write_bytes(wheel_of("only", 5))
    (tmp_path / "second/only/index.html").write_text('<a href="only-1.0-py3-none-any.whl">only</a>')
    download = [sys.executable, "-m", "pip", "download", "-qq", "-r", ROOT / "private/environment/installer.txt"]
    subprocess.run([*download, "-d", tmp_path / "links"], check=True)
    sections = f"[global]\nindex-url = {tmp_path.as_uri()}/none\n[install]\nindex-url = {tmp_path.as_uri()}/second\n"
    (tmp_path / "pip.conf").write_text(f"{sections}find-links = {tmp_path}/links\n")
    workspace.write("locks/own.txt", "only\n")
    usual = workspace.environment
    workspace.environment = {name: usual[name] for name in usual if not name.startswith(("PIP_", "UV_"))}
    workspace.environment |= {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf"), "UV_NO_CONFIG": "1"}
    run = workspace.bazel("run", "@own_wheel", "--", "-c", "import only; print(only.VALUE)")
    workspace.environment = usual
    assert run.succeeded().out.strip() == "5"


@pytest.mark.parametrize(
    ("disguise", "message"),
    [
        (
            "import sys; sys.version_info = (3, 9, 0)",
            "is Python 3.9, and the supported ones are 3.10, 3.11, 3.12, 3.13, 3.14",
        ),
        (
            "import platform; platform.machine = lambda: 'riscv64'",
            "exist for Linux x86_64, Linux aarch64, Darwin arm64",
        ),
    ],
)
def test_unsupported_python_or_platform_is_refused(workspace, tmp_path, disguise, message):
    python = layered_environment(tmp_path)
    (site_packages(tmp_path) / "disguise.pth").write_text(disguise)
    options = [f"--repo_env=RULES_TFLITE_PYTHON={python}", "--repo_env=RULES_TFLITE_INTERPRETER="]
    assert message in workspace.bazel("build", *options, "@tflite_default_environment").err


def test_interpreter_that_the_sandbox_hides_is_explained(workspace, tmp_path):
    python = layered_environment(tmp_path / "venv")
    workspace.bazel("build", f"--repo_env=RULES_TFLITE_INTERPRETER={python}", "@tflite_default_environment").succeeded()
    hidden = (tmp_path / "venv").rename(tmp_path / "hidden")
    launcher = workspace.folder / "bazel-bin/external/tflite_default_environment/tflite_default_environment"
    result = subprocess.run([launcher], capture_output=True, text=True)
    hidden.rename(tmp_path / "venv")  # The shared server watches this folder, and fails later builds without it.
    assert result.returncode == 2
    assert "--sandbox_add_mount_pair=/tmp" in result.stderr
