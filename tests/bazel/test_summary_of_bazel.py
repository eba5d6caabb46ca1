"""`summary` counts only the passes of the last `bazel test`. These tests copy a report, so they need no TensorFlow."""

import contextlib
import io
import json
import re

import pytest
from workspaces import ROOT

from tflite_testing._cli.main import main

RULES = """
def _impl(ctx):
    script = ctx.actions.declare_file(ctx.label.name + ".sh")
    copy = "sed s/NAME/%s/ %s > $TEST_UNDECLARED_OUTPUTS_DIR/report.json" % (ctx.label.name, ctx.file.report.short_path)
    ctx.actions.write(script, "#!/bin/sh\\n%s\\n%s" % (copy, ctx.attr.then), is_executable = True)
    return [DefaultInfo(executable = script, runfiles = ctx.runfiles([ctx.file.report]))]

copy_test = rule(_impl, test = True, attrs = {"report": attr.label(allow_single_file = True), "then": attr.string()})
"""
BUILD = """
load("//:rules.bzl", "copy_test")
genrule(name = "convert", srcs = ["passed.json"], outs = ["converted.json"], cmd = "cp $< $@")
copy_test(name = "converted", report = "converted.json")
copy_test(name = "cached", report = "passed.json")
copy_test(name = "old_name", report = "passed.json")
"""


@pytest.fixture(scope="module")
def workspace(shared_workspace):
    report = json.loads((ROOT / "tests/report/samples/report_v1.json").read_text())
    report |= {"name": "NAME", "verdict": "pass", "passed": True}
    report["runs"][0] |= {"findings": [], "diagnosis": None}
    report["runs"][0]["outputs"][0]["verdict"] = "match"
    workspace = shared_workspace.reset()
    workspace.use_rules()
    workspace.write("BUILD", "")
    workspace.write("rules.bzl", RULES)
    workspace.write("models/passed.json", json.dumps(report))
    return workspace


def run_tests(workspace, build, *flags):
    """Gives the summary's verdicts by model, without the build events and with them."""
    workspace.write("models/BUILD", build)
    events = f"--build_event_json_file={workspace.folder / 'events.json'}"
    workspace.bazel("test", "//models/...", events, *flags)
    workspace.bazel("build", "--nobuild")  # A later command, as `bazel run` of the summary is.
    tables = []
    for more in ([], [events]):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            assert main(["summary", str(workspace.folder / "bazel-testlogs/models"), *more]) == 0
        rows = re.findall(r"^\| (.+?) \|.*?\|.*?\| \**(.+?)\** \|", out.getvalue(), re.MULTILINE)
        tables.append(dict(rows[2:]))
    return tables


def test_what_did_not_run_is_no_pass(workspace):
    names = ("converted", "cached", "old_name")
    assert run_tests(workspace, BUILD) == [dict.fromkeys(names, "pass")] * 2

    broken = BUILD.replace("cp $< $@", "exit 1").replace("old_name", "new_name")
    plain, with_events = run_tests(workspace, broken, "--keep_going")
    assert plain == dict.fromkeys(names, "unconfirmed") | {"new_name": "pass"}
    assert with_events == {"bazel test": "error", "//models:converted": "not run", "cached": "pass", "new_name": "pass"}

    waiting = broken + 'copy_test(name = "slow", report = "passed.json", then = "sleep 20")'
    assert run_tests(workspace, waiting)[1]["//models:slow"] == "not run"

    plain, with_events = run_tests(workspace, BUILD + "typo(", "--keep_going")
    assert set(plain.values()) == {"unconfirmed"} and with_events == {"bazel test": "error"}

    failing = BUILD.replace('"cached",', '"cached", then = "exit 1",')
    plain, with_events = run_tests(workspace, failing, "--runs_per_test=//models:old_name@2")
    assert plain["cached"] == "error"
    assert with_events == {
        "cached": "error",
        "converted": "pass",
        "old_name (old_name/run_1_of_2/test.outputs)": "pass",
        "old_name (old_name/run_2_of_2/test.outputs)": "pass",
    }
