"""`tflite_model_test` and its companions at work. One `bazel test` runs them all, and each test reads its part."""

import io
import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from editing import weights
from graph_text import one_op_graph
from PIL import Image
from workspaces import LOAD, ONE_TEST

ODD_PACKAGE = "a$x100%"
ODD_FILE = "my models/it's $a 5% é.pbtxt"
TANH_MODEL = f"//{ODD_PACKAGE}:tflite_odd_model"
BUILD = f"""
make_tflite_files("sigmoid", "sigmoid.pbtxt", ["--input_arrays=x --output_arrays=result"], "float")
make_tflite_files("unconvertible", "erf.pbtxt", [], "float", tags = ["manual"])

tflite_model_test("erf", "erf.pbtxt", conversion_modes = ["", "with-flex"], delegates = [""])
tflite_model_test("wrong", "tanh.pbtxt", tflite_model_file = ":sigmoid", delegates = [""])

[
    tflite_model_test(
        name = name,
        tflite_model_file = model,
        reference_tflite_model = ":sigmoid",
        delegates = [""],
        expected_failures = {{"*": entry}},
    )
    for name, model, entry in [
        ("stale", ":sigmoid", "mismatch: long since fixed"),
        ("standing", "{TANH_MODEL}", "mismatch: it's 100% `wrong` $(id)"),
        ("other_kind", "{TANH_MODEL}", "convert: not so"),
    ]
]

tflite_model_test(
    name = "flex_without_tensorflow",
    tflite_model_file = ":tflite_erf_with-flex_model",
    reference_tflite_model = ":sigmoid",
    delegates = [""],
    env = {{"FORBID_TENSORFLOW": "1"}},
)

tflite_model_test(
    "quantized", "small_conv.pb", conversion_modes = ["mlir-quant"], delegates = [""], baseline = "quality.json",
    synthetic_calibration = True,
)
[
    tflite_model_test(
        name, "small_conv.pb", delegates = ["xnnpack"], env = {{"FORBID_TENSORFLOW": "1"}},
        conversion_modes = modes, tflite_model_file = model, audit = name != "unaudited",
    )
    for name, modes, model in [
        ("audited", ["", "mlir-quant"], None),
        ("audited_file", None, ":tflite_quantized_mlir-quant_model"),
        ("unaudited", None, ":tflite_quantized_mlir-quant_model"),
    ]
]
tflite_device(name = "board", command = [{json.dumps(sys.executable)}])
tflite_model_test("alone", tflite_model_file = ":sigmoid", delegates = ["xnnpack"], devices = [":board"])
make_tflite_files("int8", "small_conv.pb", inference_type = "int8", calibration_data = "test.npz")
make_tflite_files("uncalibrated", "small_conv.pb", inference_type = "int8", tags = ["manual"])
tflite_model_test(
    "labelled", tflite_model_file = ":int8.tflite", reference_function = "original:run", py_srcs = ["original.py"],
    input_data = "pictures", metric = "Top-5", min_accuracy = 1, delegates = [""],
)
tflite_model_test(
    "gated", "small_conv.pb", inference_type = "int8", input_data = "test.npz", labels = "truth", min_accuracy = 0.5,
    {ONE_TEST}, env = {{"FORBID_TENSORFLOW": "1"}},
)
tflite_model_test("folder", "//other:autoencoder", {ONE_TEST}, tags = ["manual"])

tflite_model_test("sharded", tflite_model_file = ":sigmoid", delegates = ["xnnpack"], shard_count = 2)
tflite_contract_test(name = "kept", model = ":sigmoid", allowed_ops = ["LOGISTIC"], shard_count = 2)
tflite_contract_test(name = "broken", model = ":sigmoid", denied_ops = ["LOGISTIC"])
"""
ODD_BUILD = f"""
tflite_model_test(
    "odd", "{ODD_FILE}", " x:0 ,", ["DT_FLOAT"], [[1, "?"]], ["result:0"], {ONE_TEST},
    env = {{"FORBID_TENSORFLOW": "1"}}, visibility = ["//:__pkg__"],
)
"""


@pytest.fixture(scope="module")
def workspace(shared_workspace):
    workspace = shared_workspace.reset()
    workspace.use_rules()
    workspace.write("BUILD", LOAD + BUILD)
    for op in ("Erf", "Sigmoid", "Tanh"):
        workspace.write(f"{op.lower()}.pbtxt", one_op_graph(op))
    workspace.copy_testdata("small_conv.pb")
    workspace.write("original.py", "run = lambda inputs: inputs['image'].reshape(1, -1)[:, :10]")
    for number in range(10):
        Image.new("RGB", (5, 7), (25 * number, 99, 0)).save(picture := io.BytesIO(), "PNG")
        workspace.write(f"pictures/{number}/é 1.png", picture.getvalue())
    np.savez(workspace.folder / "test.npz", image=weights(40, 8, 8, 3), truth=np.arange(40) % 10)
    workspace.copy_testdata("autoencoder", "other/autoencoder")
    workspace.write("other/BUILD", 'exports_files(["autoencoder"])')
    workspace.write(f"{ODD_PACKAGE}/BUILD", LOAD + ODD_BUILD)
    workspace.write(f"{ODD_PACKAGE}/{ODD_FILE}", one_op_graph("Tanh").replace("\n", "\r\n").encode())
    return workspace


@pytest.fixture(scope="module")
def tests(workspace):
    run = workspace.bazel("test", "--keep_going", "//...")
    assert run.status == 3, run.err  # Everything built, and some tests failed.
    return {label.rpartition(":")[2]: result for label, result in run.tests.items()}


def assert_red(result, *phrases):
    assert not result.passed, result.log
    assert all(phrase in result.log for phrase in phrases), result.log
    assert "Traceback" not in result.log


def test_wrong_model_fails_with_the_outputs_name(tests):
    assert_red(tests["wrong_default"], "mismatch", "result", "expected_failures")


def test_labelled_images_reach_a_function_and_an_int8_file_and_then_the_summary(workspace, tests):
    assert_red(tests["labelled_default"], "The input image is int8[?,8,8,3]", "Top-5 accuracy on 10 samples")
    rows = workspace.bazel("run", "@rules_tflite//tools:summary", "--", "bazel-testlogs").succeeded().out
    assert re.search(r"//:labelled_default \| default \| builtin kernels \| \*\*fail\*\* .* top5 ", rows), rows
    assert "| //:audited_default_xnnpack | default | xnnpack | pass |" in rows and "| //:broken | contract |" in rows


def test_labelled_arrays_are_compared_from_the_cached_reference(tests):
    assert_red(tests["gated_default"], "Top-1 accuracy on 40 samples", "(minimum: 50.00%)")


def test_a_lone_file_runs_on_a_users_machine_and_that_is_never_cached(workspace, tests):
    assert (
        tests["alone_default_board"].passed
        and "The machine board: 1 of 1 ops delegated" in tests["alone_default_board"].log
    )
    assert workspace.bazel("test", "//:alone").succeeded().executed == {"//:alone_default_board"}


def test_printed_command_replays_the_failing_sample(workspace, tests):
    fetch, arguments = re.search(r"Replay: (.*); bazel run (.*)", tests["wrong_default"].log).groups()
    subprocess.run(fetch, shell=True, check=True, cwd=workspace.folder)
    run = workspace.bazel("run", *shlex.split(arguments))
    assert run.status == 1, run.err
    assert ": 1 call on" in run.out
    assert re.search(r"Worst: .*", tests["wrong_default"].log)[0] in run.out


@pytest.mark.parametrize(("test", "op"), [("wrong_default", "LOGISTIC"), ("erf_default", "Erf")])
def test_printed_command_shrinks_the_failure(workspace, tests, test, op):
    command = re.search(r"Shrink it for a bug report: bazel (.*)", tests[test].log)[1]
    run = workspace.bazel(*shlex.split(command), "--output_dir=other/bug report")
    assert run.status == 0, run.err
    assert op in (workspace.folder / "other/bug report/README.md").read_text()


def test_the_lines_that_tune_prints_give_the_bytes_that_it_wrote(workspace, tests):
    out = (
        workspace.bazel("run", "//:quantized.tune", "--", "--min_sqnr_db=30", "--output_file=a b.tflite")
        .succeeded()
        .out
    )
    keywords = out.partition("give //:quantized these attributes:")[2]
    assert "--quantization_recipe" in keywords, out
    workspace.copy_testdata("small_conv.pb", "tuned/small_conv.pb")
    workspace.write("tuned/BUILD", f'{LOAD}tflite_model_test("net", "small_conv.pb", min_sqnr_db = 30, {keywords})')
    workspace.bazel("test", "//tuned:net", "//tuned:tflite_net_model").succeeded()
    shipped = workspace.folder / "bazel-bin/tuned/tflite_net_model.fb"
    assert shipped.read_bytes() == (workspace.folder / "a b.tflite").read_bytes()


def test_shrinking_a_passing_macro_or_a_wrong_suffix_is_refused(workspace):
    for arguments in (["//:quantized.shrink"], ["//:erf.shrink", "--", "--test=with_flex"]):
        run = workspace.bazel("run", *arguments)
        assert run.status == 2 and "nothing to shrink" in run.err, run.err


def test_mode_that_cannot_convert_leaves_the_others_running(tests):
    assert_red(tests["erf_default"], "Erf", "with-flex", '"default": "convert')
    assert tests["erf_with-flex"].passed, tests["erf_with-flex"].log
    assert "FlexErf" in tests["erf_with-flex"].log


def test_expected_failure_passes_only_while_its_kind_stands(tests):
    assert tests["standing_default"].passed, tests["standing_default"].log
    assert "it's 100% `wrong` $(id)" in tests["standing_default"].log
    assert_red(tests["stale_default"], "expected_failures")
    assert_red(tests["other_kind_default"], "mismatch", "convert")


def test_untidy_model_at_an_odd_path_passes_without_tensorflow(tests):
    assert tests["odd_default"].passed, tests["odd_default"].log
    assert "TensorFlow" in tests["flex_without_tensorflow_default"].log, "FORBID_TENSORFLOW has no effect"
    assert "mismatch" not in tests["flex_without_tensorflow_default"].log, "FORBID_TENSORFLOW has no effect"


def test_the_audit_needs_no_tensorflow_in_the_test(tests):
    for name in ("audited_mlir-quant_xnnpack", "audited_file_default_xnnpack"):
        assert tests[name].passed and "the graph structure" in tests[name].log and "Not audited" not in tests[name].log
    assert tests["unaudited_default_xnnpack"].passed and "Audited" not in tests["unaudited_default_xnnpack"].log


def test_contract_passes_or_failing(tests):
    assert tests["kept"].passed, tests["kept"].log
    assert_red(tests["broken"], "LOGISTIC")


def test_a_shard_count_does_no_harm(tests):
    assert tests["sharded_default_xnnpack"].passed


def test_second_run_executes_nothing(workspace, tests):
    run = workspace.bazel("test", "//:erf_with-flex", "//:kept", "//:standing").succeeded()
    assert len(run.tests) == 3
    assert run.executed == set()


def test_shipped_file_is_the_tested_one_or_the_build_fails(workspace, tests):
    run = workspace.bazel("build", "--keep_going", "//:tflite_erf_model", "//:unconvertible", "//:folder")
    assert set(re.findall(r"Converting to TFLite (\S+) failed", run.err)) == {
        "//:unconvertible",
        "//:folder_default_conversion",
    }
    assert "Copying the tested model //:tflite_erf_model failed" in run.err
    assert run.out.count("with-flex") >= 2
    assert "other/autoencoder is a folder in the source tree" in run.err
    built = workspace.folder / "bazel-bin"
    assert not (built / "tflite_erf_model.fb").exists()
    assert (built / "tflite_erf_with-flex_model.fb").read_bytes() == (
        built / "erf_with-flex_conversion.fb"
    ).read_bytes()


def test_a_file_calibrated_on_random_numbers_is_tested_but_does_not_build(workspace, tests):
    assert "accuracy on real data is unknown" in tests["audited_mlir-quant_xnnpack"].log.strip().splitlines()[-1]
    run = workspace.bazel("build", "--keep_going", "//:tflite_audited_mlir-quant_model", "//:uncalibrated")
    assert run.err.count("set synthetic_calibration") == 2
    assert not (workspace.folder / "bazel-bin/tflite_audited_mlir-quant_model.fb").exists()


def test_baseline_is_written_by_update_and_then_held(workspace, tests):
    assert_red(tests["quantized_mlir-quant"], "bazel run //:quantized.update")
    workspace.bazel("run", "//:quantized.update").succeeded()
    workspace.bazel("test", "//:quantized").succeeded()

    baseline = workspace.folder / "quality.json"
    better = json.loads(baseline.read_text(), parse_float=lambda decibels: float(decibels) + 10)
    baseline.write_text(json.dumps(better))
    assert_red(workspace.bazel("test", "//:quantized").tests["//:quantized_mlir-quant"], "baseline", "logits")


def test_the_tools_run_from_a_manifest_of_their_runfiles(workspace, tests):
    """It comes last, since its flags have the tools built anew."""
    flags = ["--noenable_runfiles", "--spawn_strategy=local", "--platform_suffix=manifest"]
    run = workspace.bazel("test", *flags, f"//{ODD_PACKAGE}:odd").succeeded()
    assert len(run.executed) > 3 and "PASS" in run.tests[f"//{ODD_PACKAGE}:odd_default"].log
