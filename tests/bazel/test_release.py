"""`<name>.release` under real Bazel. tests/bazel/test_tutorial.py releases a trained model for a microcontroller."""

import hashlib
import json
import re
import subprocess
import sys

import pytest
from pages import blocks
from workspaces import LOAD, ONE_TEST, ROOT, conda_program

MODEL = (ROOT / "tests/inspect/samples/small_conv.tflite").read_bytes()
INT8 = 'inference_type = "int8", synthetic_calibration = True'


@pytest.fixture(scope="module")
def workspace(shared_workspace):
    workspace = shared_workspace.reset()
    workspace.use_rules()
    return workspace


def release(workspace, package, build):
    """Builds `net.release`, and returns the run and the files in its folder."""
    workspace.write(f"{package}/BUILD", LOAD + build)
    workspace.write(f"{package}/net.tflite", MODEL)
    run, folder = workspace.bazel("build", f"//{package}:net.release"), workspace.folder / "bazel-bin" / package
    return run, {path.name: path.read_bytes() for path in folder.glob("net.release/*")}


def test_every_contract_on_the_file_is_a_gate_and_no_other(workspace):
    workspace.write(
        "app/BUILD",
        f'{LOAD}tflite_contract_test("far", "other.tflite", max_macs = 99999, visibility = ["//visibility:public"])',
    )
    build = f"""
tflite_contract_test("before", ":tflite_net_model", allow_flex = False)
tflite_model_test("net", model_file = "net.tflite", contracts = ["//app:far"], {ONE_TEST})
alias(name = "shipped", actual = ":tflite_net_model.fb")
tflite_contract_test("aliased", ":shipped", allow_custom_ops = False)
tflite_contract_test("after", "tflite_net_model.tflite", max_size_bytes = %d, tags = ["manual"])
tflite_contract_test("of_the_source", "net.tflite", max_size_bytes = 1)
"""
    run, files = release(workspace, "gated", build % 99999)
    run.succeeded()
    signed = json.loads(files["sign_off.json"])
    assert sorted(signed["contracts"]) == ["//app:far", "//gated:after", "//gated:aliased", "//gated:before"]
    assert sorted(files) == ["net.tflite", "sign_off.html", "sign_off.json"]
    assert signed["files"][0]["sha256"] == hashlib.sha256(files["net.tflite"]).hexdigest()
    assert signed["inputs"] == [
        {"role": "source", "label": "//gated:net.tflite", "files": 1, "sha256": hashlib.sha256(MODEL).hexdigest()}
    ]

    run, files = release(workspace, "gated", build % 100)
    assert run.status == 1 and not files
    assert "1 of 5 gates failed" in run.err and "bazel test //gated:after" in run.err and "max_size_bytes" in run.err
    tuned = workspace.bazel("run", "//gated:net.tune")
    assert "The contract's max_size_bytes fails" in tuned.out, tuned.err


def test_the_same_inputs_give_the_same_bytes(workspace):
    build = f"""
tflite_device(name = "board", command = [{json.dumps(sys.executable)}])
tflite_model_test("net", tflite_model_file = "net.tflite", devices = ["arm64"], num_runs = 2)
tflite_contract_test("fast", "net.tflite", devices = [":board"], max_latency_ms = 60000)
tflite_contract_test("small", "net.tflite", max_instructions = 99999, max_heap_bytes = 999999, max_arena_bytes = 99999)
"""
    run, first = release(workspace, "same", build)
    run.succeeded()
    again = workspace.bazel("build", "//same:net.release", "--action_env=ANOTHER=environment").succeeded()
    assert "//same:net.release" in again.executed
    assert len(first) == 6 and first == {
        path.name: path.read_bytes() for path in (workspace.folder / "bazel-bin/same/net.release").iterdir()
    }
    gates = {gate["name"]: gate for gate in json.loads(first["sign_off.json"])["gates"]}
    assert gates["max_latency_ms"]["value"] is None and 1000 < gates["max_instructions"]["value"] < 99999
    assert not re.search(rb"/tmp/|bazel-out", b"".join(first.values()).replace(MODEL, b""))


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ('inference_type = "int8"', "No calibration_data was given"),
        ("args = [\"--min_sqnr_db='200'\"], " + INT8, "minimum: 200"),
        ('args = ["--no_such_flag"]', "net_default ended without a verdict"),
        (
            'args = ["--tflite_model=$(location net.tflite)"], data = ["net.tflite"], ' + INT8,
            "checked another file",
        ),
    ],
)
def test_nothing_is_released_without_a_pass_on_that_file(workspace, attributes, words):
    run, files = release(
        workspace, "refused", f'tflite_model_test("net", model_file = "net.tflite", {ONE_TEST}, {attributes})'
    )
    assert run.status == 1 and words in run.err and not files, run.err


def test_the_workflow_of_the_ci_guide_passes_actionlint():
    (workflow,) = (text for language, text in blocks(ROOT / "docs/ci.md") if language == "yaml")
    for text, status in ((workflow, 0), (workflow.replace("steps.summary", "steps.absent"), 1)):
        linted = subprocess.run(
            [conda_program("actionlint", "1.7.12"), "-"], input=text, text=True, capture_output=True
        )
        assert linted.returncode == status, linted.stdout
