"""docs/tutorial.md, step by step."""

import json
import shlex

import numpy as np
from pages import assert_shows, blocks, commands
from workspaces import ROOT

from tflite_testing import analyze


def test_the_tutorial_ends_with_a_release_and_a_summary_that_a_worse_model_loses(shared_workspace):
    steps = blocks(ROOT / "docs/tutorial.md")
    workspace = shared_workspace.reset()
    workspace.use_rules()
    workspace.rc_lines = ["test --test_output=errors"]  # As in a clone.
    typed = []
    for position, (language, text) in enumerate(steps):
        if language in ("python", "starlark"):
            workspace.write(text.partition("\n")[0].removeprefix("# "), text)
        elif language == "sh":
            for command, shown in list(commands(steps[position:]))[: len(text.splitlines())]:
                typed.append(shlex.split(command.replace("$PWD", str(workspace.folder)))[1:])
                run = workspace.bazel(*typed[-1])
                assert run.status == (3 if "FAIL" in shown else 0), run.out + run.err
                assert_shows(run.out + run.err, shown)
    folder = workspace.folder / "bazel-bin/tutorial/motion.release"
    assert analyze(folder / "motion.tflite")["signatures"][0]["inputs"]["readings"]["dtype"] == "int8"
    signed = json.loads((folder / "sign_off.json").read_text())
    assert [given["role"] for given in signed["inputs"]] == ["source", "calibration_data", "input_data"]
    assert {"min_sqnr_db", "max_accuracy_drop (top1)", "audit", "max_arena_bytes"} < {
        gate["name"] for gate in signed["gates"]
    }

    # Calibration data in another unit makes a worse model.
    data = workspace.folder / "tutorial/train.npz"
    np.savez(data, readings=np.load(data)["readings"] / 9.8)
    build, test, summary = (workspace.bazel(*words) for words in typed[-3:])
    assert (build.status, test.status) == (1, 3) and "Top-1 accuracy fell" in build.err and not list(folder.iterdir())
    assert summary.out.startswith("4 checks: 3 failed, 1 passed.")
