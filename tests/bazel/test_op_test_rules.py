"""The macros of build_def.bzl, in a user's workspace."""

import json
import sys

import pytest
from on_host import compile_library
from workspaces import ROOT

SET = """
import tensorflow as tf
from sizes import SIZES
from tflite_testing.op_test import Input, grid, op_test

@op_test("{name}", grid(size=SIZES), inputs=lambda p: [Input([p.size])], kernels="{kernel}")
def negate(p, x):
    return -x
"""
BUILD = """
load("@rules_tflite//:build_def.bzl", "gen_zip_test", "gen_zipped_test_file", "tflite_op_test_suite")

tflite_op_test_suite(name = "a", srcs = ["a.py"], helpers = ["sizes.py"], test_sets = ["mine"],
                     conversion_modes = ["", "flex"], devices = [":board"], shard_count = 2)
tflite_op_test_suite(name = "b", srcs = ["b.py"], helpers = ["sizes.py"], test_sets = ["mine"],
                     conversion_modes = [""], delegates = [""])
tflite_op_test_suite(name = "unnamed", srcs = ["a.py", "c.py"], helpers = ["sizes.py"], test_sets = ["mine"])
gen_zip_test("shipped", "logical_not_with-flex", "with-flex", [], [], "xnnpack", deps = [":ignored"])
gen_zipped_test_file("two", "two.zip", flags = "--test_sets=logical_not,logical_or --save_graphdefs")
"""
ON_A_BOARD = f"""
load("@rules_tflite//:tflite_rules.bzl", "tflite_device")

tflite_device(name = "board", command = [{json.dumps(sys.executable)}])
"""
RANDOM_GRAPHS = """
load("@rules_tflite//:tflite_rules.bzl", "tflite_fuzz_test")

[
    tflite_fuzz_test(name, 32, delegate_library = "libnegating.so", known_faults = known, shard_count = shards,
                     args = ["--delegate_options=gain=1.01"])
    for name, known, shards in [("new", None, 2), ("accepted", "known.txt", 1)]
]
"""
LISTS = """
load("@rules_tflite//:build_def.bzl", "delegate_suffix", "gen_zip_test")
load("@rules_tflite//:build_def.bzl", "generated_test_models_all", "merged_test_models")

[
    gen_zip_test("zip_test_" + test + delegate_suffix(delegate), test, mode, tags, args, delegate)
    for mode, delegate, test, tags, args in generated_test_models_all() + merged_test_models()
]
"""


@pytest.fixture(scope="module")
def workspace(shared_workspace):
    workspace = shared_workspace.reset()
    workspace.use_rules()
    workspace.write("BUILD", ON_A_BOARD + BUILD)
    workspace.write("lists/BUILD", LISTS)
    workspace.write("sizes.py", "SIZES = [1, 2, 3]")
    for file, name in (("a", "mine"), ("b", "mine"), ("c", "other")):
        workspace.write(f"{file}.py", SET.format(name=name, kernel="NEG"))
    return workspace


def test_suites_pass_and_an_edit_regenerates_only_its_own(workspace):
    run = workspace.bazel("test", "//:a", "//:b", "//:shipped", "//:two").succeeded()
    suffixes = ["a_mine", "a_mine_xnnpack", "a_mine_with-flex", "a_mine_with-flex_xnnpack", "b_mine", "shipped"]
    assert run.verdicts("//:") == dict.fromkeys([*suffixes, "a_mine_board"], True)
    assert (
        "PASS mine.zip on board" in (workspace.folder / "bazel-testlogs/a_mine_board/shard_1_of_2/test.log").read_text()
    )
    assert "XNNPACK: " in run.tests["//:shipped"].log and "XNNPACK" not in run.tests["//:b_mine"].log
    assert (workspace.folder / "bazel-testlogs/b_mine/test.xml").read_text().count("<testcase ") == 3

    workspace.write("b.py", SET.format(name="mine", kernel="ABS"))
    run = workspace.bazel("test", "//:a", "//:b", "--test_filter=size=2")
    assert [label for label in run.executed if label.endswith("_archives")] == ["//:b_archives"]
    assert [name for name, passed in run.verdicts("//:").items() if not passed] == ["b_mine"]
    assert "0 of 1 cases passed" in run.tests["//:b_mine"].log


def test_random_graphs_are_shared_among_shards_and_failing_until_their_bug_is_known(workspace, tmp_path):
    workspace.write("graphs/BUILD", RANDOM_GRAPHS)
    workspace.write(
        "graphs/libnegating.so",
        compile_library(ROOT / "tests/devices/negating_delegate.c", tmp_path / "lib.so").read_bytes(),
    )
    workspace.write("graphs/known.txt", "# Reported.\r\ndelegate-*\r\n")
    assert workspace.bazel("test", "//graphs:all").status == 3
    logs = workspace.folder / "bazel-testlogs/graphs"
    assert "PASS: no new bugs" in (logs / "accepted/test.log").read_text()
    shards = [path.read_text() for path in logs.glob("new/shard_*/test.log")]
    assert [("16 graphs: " in log) for log in shards] == [True, True]
    assert any("NEW   delegate-mismatch" in log for log in shards)


def test_generation_fails_when_the_files_register_other_sets(workspace):
    run = workspace.bazel("build", "//:unnamed_archives")
    assert (run.status, "The files also register other" in run.err) == (1, True)


def test_upstreams_lists_declare_the_matrix_that_is_shipped(workspace):
    def tests_in(package):
        listing = workspace.bazel("query", f"filter(':zip_test_', tests({package}:all))").succeeded().out
        return {label.rpartition(":")[2] for label in listing.split()}

    declared, shipped = tests_in("//lists"), tests_in("@rules_tflite//testing")
    merged = {name for name in declared if name.startswith("zip_test_merged_models_")}
    assert declared - merged == shipped and len(shipped) >= 186 * 8
    assert "zip_test_merged_models_with-flex_0_xnnpack" in merged and len(merged) == 8 * -(-len(shipped) // 40)
