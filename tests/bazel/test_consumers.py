"""The workspaces under e2e/, each copied out of the checkout and run as its user would."""

import json
import shutil

import pytest
from offline_modules import offline_options
from workspaces import ROOT, Workspace, layered_environment, python_for_older_litert

from tflite_testing._workers.runtimes.install import install_for_bazel, runtime_folder

GREEN = [
    "//:green_default",
    "//:green_default_xnnpack",
    "//models/environments:own_environments_default",
    "//models/environments:own_environments_default_older",
    "//models/exported:directory_output_default_xnnpack",
    "//models/exported:own_keras_layer_default_xnnpack",
    "//models/graphs:contract",
    "//models/graphs:external_saved_model_default_xnnpack",
    "//models/graphs:made_by_genrule_default",
    "//models/graphs:made_by_genrule_default_xnnpack",
    "//models/op_tests:own_ops_swish",
    "//models/op_tests:own_ops_swish_xnnpack",
]

ON_DEVICES = [f"//:on_devices_{mode}_{name}" for name in ("gpu_fp16", "micro") for mode in ("default", "mlir-quant")]
OF_FRAMEWORKS = ["//frameworks:encoder_default_xnnpack", "//frameworks:detector_default_xnnpack"]


def lend_runtime(name, folder):
    """Returns a bazelrc line that uses the cached runtime, since test_external_sources.py has Bazel install one."""
    folder.mkdir()
    install_for_bazel(name, runtime_folder(name), folder / f"{name}.identity")
    (folder / name).symlink_to(runtime_folder(name))
    (folder / "BUILD").write_text(f'exports_files(["{name}.identity"])')
    (folder / "REPO.bazel").touch()
    return f"common --override_repository=rules_tflite~~tflite~tflite_{name}_runtime={folder}"


@pytest.mark.parametrize("consumer", ["workspace", "bzlmod", "bazel9"])
def test_consumer_passes_and_failing_as_intended(consumer, tmp_path):
    folder = tmp_path / consumer
    shutil.copytree(ROOT / "e2e" / consumer, folder, ignore=shutil.ignore_patterns("bazel-*", ".venv"))
    layered_environment(folder / ".venv")
    declaration = folder / ("WORKSPACE" if consumer == "workspace" else "MODULE.bazel")
    declaration.write_text(declaration.read_text().replace('"../.."', f'"{ROOT}"'))
    with Workspace(folder) as workspace:
        workspace.environment["RULES_TFLITE_PYTHON"] = python_for_older_litert()
        workspace.rc_lines = ["common --repository_disable_download"]
        if consumer != "workspace":
            workspace.rc_lines += offline_options(tmp_path / "modules", (folder / ".bazelversion").read_text().strip())
        run = workspace.bazel("test", "--keep_going", "--test_output=errors", "//...", "//:red")
        assert "_runtime" not in run.err and not list(tmp_path.glob("*.bazel/output/external/*tflite_*_runtime"))
        workspace.bazel("build", "//models/graphs:made_by_genrule.release").succeeded()
        sign_off = folder / "bazel-bin/models/graphs/made_by_genrule.release/sign_off.json"
        assert json.loads(sign_off.read_text())["contracts"] == ["//models/graphs:contract"]
        if consumer == "bzlmod":
            on_devices = workspace.bazel("test", *ON_DEVICES, "//:fits_devices").succeeded()
            assert on_devices.err.count("rules_tflite: installing") == 2
            logs = [on_devices.tests[label].log for label in ON_DEVICES]
            assert all("llvmpipe" in log for log in logs[:2]) and all("Arena:" in log for log in logs[2:])
            assert "passes 2 of 2 checks" in on_devices.tests["//:fits_devices"].log
            workspace.rc_lines += [lend_runtime(name, tmp_path / name) for name in ("torch", "onnx")]
            of_frameworks = workspace.bazel("test", *OF_FRAMEWORKS).succeeded()
            assert len(of_frameworks.tests) == 2 and "installing" not in of_frameworks.err

    assert run.verdicts() == dict.fromkeys(GREEN, True) | {"//:red_default": False}, run.out + run.err
    assert "mismatch" in run.tests["//:red_default"].log
    assert "activation" in run.tests["//:red_default"].log
    assert "ai-edge-litert 1.4.0" in run.tests["//models/environments:own_environments_default_older"].log
