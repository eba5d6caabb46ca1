import platform
import subprocess
import sys

import pytest
from archives import DECLARED, FAULTY, ONE_VARIANT, files_in, manifest, members, models, op_names, write_members

from tflite_testing._cli.main import main
from tflite_testing._tflite.flatbuffer import Flatbuffer


@pytest.fixture(scope="module")
def matrix(tf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("matrix")
    assert main(["generate", str(folder), DECLARED, "--jobs=2"]) == 0
    return folder


@pytest.fixture(scope="module")
def faulty(tf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    assert main(["generate", str(folder), FAULTY, "--conversion_modes=default,flex", "--jobs=1"]) == 1
    return folder


def test_every_feature_passes_in_every_variant(cli, matrix):
    result = cli("run", matrix)
    assert result.status == 0, result.text
    assert "PASS 112 archives: 218 of 218 cases passed" in result.out
    assert "ran on TensorFlow: FlexErf, FlexRoll, Roll." in result.out
    assert "XNNPACK: " in result.out and "XNNPACK: 0 " not in result.out


def test_only_an_archive_of_ours_is_replaced(cli, matrix, tmp_path):
    name = max(path.name for path in matrix.iterdir())
    before = write_members(tmp_path / name, {"notes.txt": "mine"}).read_bytes()
    outcome = cli("generate", tmp_path, DECLARED, "--jobs=1")
    assert outcome.status == 2 and name in outcome.err and files_in(tmp_path) == {name: before}
    (tmp_path / name).write_bytes((matrix / name).read_bytes())
    assert cli("generate", tmp_path, DECLARED, "--jobs=1", f"--zip_to_output={name}").status == 0


def test_another_process_that_converts_everything_afresh_writes_the_same_bytes(matrix, tmp_path):
    folder = tmp_path / "another földer"
    command = [sys.executable, "-m", "tflite_testing", "generate", folder, DECLARED, "--noreuse", "--jobs=1"]
    subprocess.run(command, check=True, cwd=tmp_path)
    afresh, reused = files_in(folder), files_in(matrix)
    assert afresh.keys() == reused.keys()
    assert [name for name in reused if afresh[name] != reused[name]] == []


def test_each_mode_changes_what_it_should_and_nothing_else(matrix):
    default = models(matrix / "dense.zip")
    assert models(matrix / "dense_with-flex_xnnpack.zip") == models(matrix / "dense_forward-compat.zip") == default
    changed = [ours != theirs for ours, theirs in zip(models(matrix / "dense_mlir-quant.zip"), default, strict=True)]
    assert changed == [False, True, False, False, False]
    assert list(map(op_names, models(matrix / "hosted.zip"))) == [["Roll"]]
    assert list(map(op_names, models(matrix / "hosted_with-flex.zip"))) == [["FlexRoll"], ["FlexErf"]]
    assert [op_names(models(matrix / f"gated{mode}.zip")[0]) for mode in ("", "_forward-compat")] == [["NEG"], ["ABS"]]
    assert len(manifest(matrix / "ranks_xnnpack.zip")) == 2


def test_labels_carry_the_words_that_upstreams_runner_reads(matrix):
    assert manifest(matrix / "dense_mlir-quant.zip")[:3] == [
        "dense_mlir-quant_quantize=None",
        "dense_mlir-quant_fully_quantize=True,quantize='int8'",
        "dense_mlir-quant_fully_quantize=True,quant_16x8=True,quantize='int16x8'",
    ]


def test_edgetpu_cases_are_the_int8_ones_with_uint8_tensors(cli, tmp_path):
    assert cli("generate", tmp_path, DECLARED, "--zip_to_output=dense_edgetpu.zip", "--make_edgetpu_tests").status == 0
    (model,) = models(tmp_path / "dense_edgetpu.zip")
    signature = Flatbuffer.read(model).signatures()["serving_default"]
    assert [spec.dtype for spec in (*signature.inputs.values(), *signature.outputs.values())] == ["uint8", "uint8"]
    assert cli("run", tmp_path).status == 0


def test_tf_quantization_picks_cases_and_says_that_it_changes_no_model(cli, matrix, tmp_path):
    for flag in ("--hlo_aware_conversion", "--nohlo_aware_conversion"):
        result = cli("generate", tmp_path, DECLARED, "--zip_to_output=dense.zip", "--make_tf_ptq_tests", flag)
        assert "--make_tf_ptq_tests picks the cases, and has no effect" in result.out
        assert "--hlo_aware_conversion has no effect" in result.out
        assert all("tf_ptq=True" in label for label in manifest(tmp_path / "dense.zip"))
        assert models(tmp_path / "dense.zip")[::-1] == models(matrix / "dense.zip")[:2]


def test_high_ranks_are_left_out_only_on_request(cli, tmp_path):
    flags = ("--zip_to_output=ranks.zip", "--skip_high_dimension_inputs", "--save_graphdefs")
    assert cli("generate", tmp_path, DECLARED, *flags).status == 0
    assert manifest(tmp_path / "ranks.zip") == ["ranks_rank=4"]
    assert b'op: "Neg"' in members(tmp_path / "ranks.zip")["ranks_rank=4.pbtxt"]


@pytest.mark.parametrize(
    ("archive", "words"),
    [
        ("other_kernel", "The model has NEG: it has no ABS"),
        ("unfused", "it still has RELU"),
        ("unfolded", "its ops should have been constant-folded"),
        ("small_weights", "no weights are int8"),
        ("stale", "The known failure 'stale op=*' passes"),
        ("other_symptom", "expects a different symptom: crash|run"),
        ("one_delegate", "(mismatch)"),
        ("one_mode_xnnpack", "(mismatch)"),
        ("other_release", "(mismatch)"),
    ],
)
def test_a_case_that_tests_something_else_or_is_wrongly_tolerated_fails(cli, faulty, archive, words):
    result = cli("run", faulty / f"{archive}.zip")
    assert (result.status, words in result.out) == (1, True), result.text


@pytest.mark.parametrize("archive", ["known", "known_xnnpack", "one_delegate_xnnpack", "one_mode_with-flex"])
def test_a_known_failure_passes_unless_it_is_asked_for(cli, faulty, archive):
    result = cli("run", faulty / f"{archive}.zip")
    assert (result.status, "1 of 2 cases passed, 1 failed as expected" in result.out) == (0, True), result.text
    result = cli("run", faulty / f"{archive}.zip", "--ignore_known_bugs=false")
    assert (result.status, "This is a known failure" in result.out) == (1, True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps on this division")
def test_a_kernel_that_crashes_costs_one_case(cli, faulty):
    result = cli("run", faulty / "crashing.zip")
    assert result.status == 1
    assert "killed by SIGFPE" in result.out and "2 of 3 cases passed, 1 failed" in result.out


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--test_sets=rejected"], 1, "Dimensions must be equal"),
        (["--test_sets=unmatched"], 1, "'unmatched op=TAN' matches no case"),
        (["--test_sets=unconvertible"], 1, "no builtin op for Erf"),
        (["--test_sets=unconvertible", "--ignore_converter_errors"], 0, "known or ignored: 1"),
        (["--test_sets=known_unconvertible"], 0, "known or ignored: 1"),
        (["--test_sets=known_unconvertible", "--known_bugs_are_errors"], 1, "no builtin op for Erf"),
    ],
)
def test_generation_fails_on_what_nothing_tolerates(cli, tmp_path, flags, status, words):
    result = cli("generate", tmp_path, FAULTY, *ONE_VARIANT, *flags)
    assert (result.status, words in result.out) == (status, True), result.text


def test_a_known_converter_failure_that_converts_fails(cli, tmp_path):
    result = cli("generate", tmp_path, FAULTY, "--zip_to_output=known_unconvertible_with-flex.zip")
    assert (result.status, "'known_unconvertible op=erf' converts" in result.out) == (1, True)


def test_tensor_lists_with_no_builtin_form_are_left_to_flex(cli, tmp_path):
    (tmp_path / "lists.py").write_text(
        "import tensorflow as tf\n"
        "from tflite_testing.op_test import Input, op_test\n"
        "@op_test('growing', inputs=[Input([3]), Input(values=2)], kernels='FlexTensorListStack')\n"
        "def growing(p, x, count):\n"
        "    items = tf.TensorArray(tf.float32, size=count, infer_shape=False)\n"
        "    body = lambda i, items: (i + 1, items.write(i, x[:count]))\n"
        "    return tf.while_loop(lambda i, _: i < count, body, (0, items))[1].stack()\n"
    )
    only = ["--conversion_modes=with-flex", "--delegates=none"]
    outcome = cli("generate", tmp_path, f"--op_test_files={tmp_path / 'lists.py'}", *only)
    assert outcome.status == 0, outcome.text
    assert cli("run", tmp_path).status == 0


def test_a_run_in_which_no_case_passed_does_not_say_pass(cli, faulty):
    outcome = cli("run", faulty / "known.zip", "--filter=COS")
    assert outcome.status == 0 and "PASS" not in outcome.out and "1 failed as expected" in outcome.out
