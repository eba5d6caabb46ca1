"""Each way to install, in an empty folder, with the snippets of docs/install.md."""

import os
import re
import shlex
import signal
import subprocess
import sys

import pytest
from offline_modules import offline_options
from workspaces import ROOT, conda_program, copy_of_checkout, layered_environment

PAGE = (ROOT / "docs/install.md").read_text(encoding="utf-8")


def snippet(heading):
    return re.search(rf"# {re.escape(heading)}\n.*?```\w*\n(.*?)```", PAGE, re.DOTALL)[1]


def output_of(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository whose last commit holds the files as they are now."""
    folder = copy_of_checkout(tmp_path_factory.mktemp("clone"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        output_of(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def filled_in(clone):
    commit = output_of("git", "rev-parse", "HEAD", cwd=clone).strip()
    archive = output_of(sys.executable, "scripts/release_archive.py", cwd=clone).strip()
    return lambda text: (
        text.replace("COMMIT", commit).replace("ARCHIVE", archive).replace("/path/to/rules_tflite", str(clone))
    )


@pytest.mark.parametrize("declaration", ["WORKSPACE", "MODULE.bazel"])
def test_git_url_and_archive(declaration, filled_in, shared_workspace, tmp_path):
    workspace = shared_workspace.reset()
    workspace.rc_lines = [snippet("With a `WORKSPACE` alone")]
    if declaration == "MODULE.bazel":
        workspace.rc_lines = ["common --noenable_workspace", *offline_options(tmp_path / "modules", "7.7.1")]
    workspace.write("BUILD", snippet("Add a test"))
    workspace.copy_testdata("multi_add.pb", "model.pb")

    workspace.write(declaration, filled_in(snippet(f"From an archive, in `{declaration}`")))
    assert len(workspace.bazel("test", "//:model_test_default", "//:model_test_default_xnnpack").succeeded().tests) == 2

    # The same files by another road are the same actions, so only the test has to be made to run again.
    workspace.write(declaration, filled_in(snippet(f"From git, in `{declaration}`")))
    run = workspace.bazel("test", "--nocache_test_results", "//:model_test_default").succeeded()
    assert run.executed == {"//:model_test_default"}


def test_every_subcommand_works_from_the_wheel(clone, tmp_path):
    output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", clone, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    python = layered_environment(tmp_path / "venv")
    output_of(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-deps", wheel, cwd=tmp_path
    )
    empty = tmp_path / "empty"
    empty.mkdir()
    (empty / "model.pb").write_bytes((ROOT / "testdata/multi_add.pb").read_bytes())

    def tflite_testing(*arguments):
        return output_of(python.with_name("tflite-testing"), *arguments, cwd=empty)

    documented = snippet("The command alone").splitlines()[1].split()[1:]
    assert "PASS" in tflite_testing(*documented)
    tflite_testing("convert", "--tensorflow_model=model.pb", "--output_file=model.tflite")
    assert "ADD" in tflite_testing("analyze", "model.tflite")
    tflite_testing("contract", "model.tflite", "--allowed_ops=ADD")
    assert "Wrote tuned.tflite" in tflite_testing("tune", f"--tensorflow_model={ROOT / 'testdata/small_conv.pb'}")
    for lock in ("add_ons.txt", "runtimes/torch.json", "runtimes/onnx.json"):
        assert list(python.parents[1].glob(f"lib/*/site-packages/tflite_testing/_workers/{lock}"))
    tflite_testing("generate", "out", "--zip_to_output=logical_not.zip")
    tflite_testing("run", "--zip_file_path=out/logical_not.zip")

    # On an empty cache, and after an install that was cut short.
    cache = tmp_path / "a café's cache"
    on_gpu = ["env", "-u", "PYTHONPATH", f"XDG_CACHE_HOME={cache}", python.with_name("tflite-testing"), "diff"]
    on_gpu += ["--tflite_model=model.tflite", "--device=gpu_fp16"]
    with subprocess.Popen(on_gpu, cwd=empty, stderr=subprocess.PIPE, text=True, start_new_session=True) as first:
        assert "installing LiteRT's GPU accelerator" in first.stderr.readline()
        os.killpg(first.pid, signal.SIGKILL)
    assert list(cache.glob("rules_tflite/gpu-*/"))
    assert "with floats in float16" in output_of(*on_gpu, cwd=empty)


@pytest.fixture(scope="module")
def newest_python():
    supported = re.search(r"_SUPPORTED_PYTHONS = .*\"(.+)\"]", (ROOT / "private/environment/install.bzl").read_text())
    return conda_program("python", f"{supported[1]}.*")


def test_the_readmes_command_works_after_an_unlocked_install_on_the_newest_python(newest_python, clone, tmp_path):
    """pip takes the latest release of whatever pyproject.toml leaves open, which no test of a lock can show."""
    output_of(newest_python, "-m", "venv", "venv", cwd=tmp_path)
    output_of(tmp_path / "venv/bin/pip", "install", "--no-compile", ".", cwd=clone)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    program, *arguments = shlex.split(re.search(r"^tflite-testing diff .*", readme, re.MULTILINE)[0])
    command = ["env", "-u", "PYTHONPATH", tmp_path / "venv/bin" / program, *arguments]
    result = subprocess.run(command, cwd=clone, capture_output=True, text=True)
    assert (result.returncode, "L2_NORMALIZATION" in result.stdout) == (1, True), result.stdout + result.stderr


@pytest.mark.parametrize("lock", ["private/environment/requirements.txt", "tflite_testing/_workers/add_ons.txt"])
def test_every_locked_package_has_a_wheel_for_the_newest_python(newest_python, lock, tmp_path):
    uv = [sys.executable, "-m", "uv", "pip", "install", "--dry-run", "--no-deps", "--only-binary=:all:"]
    output_of(*uv, f"--python={newest_python}", "--target=none", "-r", ROOT / lock, cwd=tmp_path)


def test_the_package_resolves_together_with_litert_torch(tmp_path):
    (tmp_path / "more.in").write_text("litert-torch>=0.10\n")
    uv = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "compile",
        "--python-version=3.11",
        "--python-platform=x86_64-manylinux_2_28",
    ]
    pins = output_of(*uv, ROOT / "pyproject.toml", "more.in", cwd=tmp_path)
    assert {"litert-torch", "ai-edge-litert", "tensorflow-cpu", "torch"} <= set(re.findall(r"(?m)^(.*)==", pins))
