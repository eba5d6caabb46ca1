"""docs/tutorial.md, step by step."""

import shlex

from pages import assert_shows, blocks, commands
from workspaces import ROOT

from tflite_testing import analyze


def test_the_tutorial_ends_with_an_int8_file(shared_workspace):
    steps = blocks(ROOT / "docs/tutorial.md")
    workspace = shared_workspace.reset()
    workspace.use_rules()
    workspace.rc_lines = ["test --test_output=errors"]  # As in a clone.
    for position, (language, text) in enumerate(steps):
        if language in ("python", "starlark"):
            workspace.write(text.partition("\n")[0].removeprefix("# "), text)
        elif language == "sh":
            command, shown = next(commands(steps[position:]))
            run = workspace.bazel(*shlex.split(command.replace("$PWD", str(workspace.folder)))[1:])
            assert run.status == (3 if "FAIL" in shown else 0), run.out + run.err
            assert_shows(run.out + run.err, shown)
    shipped = analyze(workspace.folder / "bazel-bin/tutorial/tflite_motion_model.tflite")
    assert shipped["signatures"][0]["inputs"]["readings"]["dtype"] == "int8"
