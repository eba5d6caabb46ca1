"""Upstream's authoring interface, and the flags of its generator."""

import importlib.util
import os
import runpy
import signal
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest
from archives import DECLARED, HERE, ONE_VARIANT, ROOT, SESSION_STYLE, manifest, members, models, op_names

from tflite_testing._tflite.flatbuffer import Flatbuffer

HAS_TF_KERAS = importlib.util.find_spec("tf_keras") is not None


@pytest.fixture
def generate(cli, tmp_path):
    return lambda *flags: cli("generate", tmp_path, SESSION_STYLE, "--jobs=1", *flags)


@pytest.fixture(scope="module")
def library(tf):
    from tflite_testing import generate_examples_lib

    runpy.run_path(str(HERE / "sets/session_style.py"))
    return generate_examples_lib


def test_variables_assigned_in_a_session_pass_in_every_variant(cli, generate, tmp_path):
    assert generate("--test_sets=assigned", "--save_graphdefs").status == 0
    assert "32 of 32 cases passed" in cli("run", tmp_path).out
    graphs = [content for name, content in members(tmp_path / "assigned.zip").items() if name.endswith(".pbtxt")]
    assert len(graphs) == 4 and not any(b"VarHandleOp" in graph for graph in graphs)


@pytest.mark.skipif(HAS_TF_KERAS, reason="tf-keras is installed")
def test_an_rnn_cell_without_tf_keras_names_the_package(generate, tmp_path):
    result = generate("--zip_to_output=lstm_cell.zip")
    assert (result.status, "install the package tf-keras" in result.err) == (2, True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_an_rnn_cell_with_tf_keras_passes(cli, tf, tmp_path):
    release = ".".join(tf.__version__.split(".")[:2])
    install = ["pip", "install", "-q", "--no-deps", f"--target={tmp_path / 'more'}", f"tf-keras=={release}.*"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    command = [sys.executable, "-m", "tflite_testing", "generate", tmp_path, SESSION_STYLE, "--test_sets=lstm_cell"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path / 'more'}"})
    assert "8 of 8 cases passed" in cli("run", tmp_path).out


def test_what_a_file_reads_or_sets_takes_effect_in_each_variant(generate, tmp_path):
    assert generate("--test_sets=mode_aware, late_options").status == 0
    ops = {path.stem: [op_names(model) for model in models(path)] for path in tmp_path.iterdir()}
    assert ops["mode_aware"] == ops["mode_aware_mlir-quant"] == [["NEG"], ["NEG"]]
    assert ops["mode_aware_with-flex"] == [["ABS"], ["ABS"]]
    assert ops["mode_aware_xnnpack"] == [["NEG"]]
    assert ops["late_options"] == ops["late_options_mlir-quant_xnnpack"] == [["Erf"]]


def test_a_crash_in_the_converter_costs_one_case_of_one_mode(cli, generate, tmp_path):
    result = generate("--test_sets=wrapped", "--conversion_modes=default,mlir-quant", "--delegates=none")
    assert (result.status, "killed by SIGABRT" in result.out) == (1, True)
    assert len(manifest(tmp_path / "wrapped.zip")) == 3
    assert manifest(tmp_path / "wrapped_mlir-quant.zip") == [f"wrapped_mlir-quant_shape=[{n}]" for n in (1, 3)]
    assert b"SIGABRT" in members(tmp_path / "wrapped_mlir-quant.zip")["report.html"]
    assert "1 more cases did not convert" in cli("run", tmp_path).out


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--test_sets=excused"], 0, "known or ignored: 1"),
        (["--test_sets=excused", "--known_bugs_are_errors"], 1, "Erf"),
        (["--test_sets=missing_op"], 1, "ABS op not found"),
        (["--test_sets=counted"], 0, "1 cases"),
        (["--test_sets=miscounted"], 1, "rejected 1 of 2 cases, and expected_tf_failures is 2"),
        (["--test_sets=mostly_rejected"], 1, "over 80%"),
        (["--test_sets=too_many"], 2, "501, and the limit is 500"),
        (["--test_sets=too_many", "--no_tests_limit", "--make_edgetpu_tests"], 0, "No case is left for too_many.zip"),
        (["--test_sets=asigned"], 2, "Did you mean assigned"),
        (["--test_sets=assigned", "--exact_sets"], 2, "also register counted"),
        (["--zip_to_output=assigned.zip"], 2, "--zip_to_output writes one archive"),
        (["--mlir_quantizer"], 2, "picks a mode"),
        (["--delegates=gpu"], 2, "no delegate 'gpu'"),
        (["--op_test_files=absent.py"], 2, "absent.py: No such file"),
        (["--jobs=0"], 2, "at least 1"),
    ],
)
def test_verdicts_of_the_generator(generate, flags, status, words):
    result = generate(*ONE_VARIANT, *flags)
    assert (result.status, words in result.text) == (status, True), result.text


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("from tensorflow.lite.testing.zip_test_utils import create_tensor_data", "from tflite_testing"),
        ("def broken(:", "SyntaxError"),
        ("x = 1", "register no set"),
    ],
)
def test_a_file_that_cannot_serve_is_explained(cli, tmp_path, source, words):
    (tmp_path / "mine.py").write_text(source)
    result = cli("generate", tmp_path, f"--op_test_files={tmp_path / 'mine.py'}")
    assert (result.status, words in result.err, "Traceback" in result.err) == (2, True, False), result.text


def test_a_file_may_import_one_beside_it(cli, tmp_path):
    declaration = (
        "from tflite_testing.op_test import *\nop_test('{}', inputs=[Input([2])], kernels='NEG')(lambda p, x: -x)"
    )
    (tmp_path / "early.py").write_text("import late\n" + declaration.format("first"))
    (tmp_path / "late.py").write_text(declaration.format("second"))
    result = cli("generate", tmp_path, *ONE_VARIANT, f"--op_test_files={tmp_path / 'early.py'},{tmp_path / 'late.py'}")
    assert (result.status, sorted(path.stem for path in tmp_path.glob("*.zip"))) == (0, ["first", "second"]), (
        result.text
    )


def test_the_report_has_tensorflows_error_without_its_paths(generate, tmp_path):
    assert generate("--zip_to_output=rejected_late.zip").status == 0
    report = members(tmp_path / "rejected_late.zip")["report.html"].decode()
    assert "is not in [0, 4)" in report and str(ROOT) not in report and "site-packages" not in report


def test_a_label_that_is_no_file_name_gets_a_number(cli, generate, tmp_path):
    assert generate("--zip_to_output=odd_labels.zip").status == 0
    assert manifest(tmp_path / "odd_labels.zip") == [
        f"odd_labels_1 /odd_labels_text='{'é' * 130}'",
        "odd_labels_2 /odd_labels_text='../a/b'",
        'odd_labels_3 /odd_labels_text="<b>it\'s"',
    ]
    assert b"<b>" not in members(tmp_path / "odd_labels.zip")["report.html"]
    assert "1 of 1 cases passed" in cli("run", tmp_path, "--filter=odd_labels_text='../a/b'").out


def test_edgetpu_cases_pass(cli, generate, tmp_path):
    assert generate("--zip_to_output=assigned_edgetpu.zip", "--make_edgetpu_tests").status == 0
    assert {
        Flatbuffer.read(model).signatures()["serving_default"].inputs["x"].dtype
        for model in models(tmp_path / "assigned_edgetpu.zip")
    } == {"uint8"}
    assert "2 of 2 cases passed" in cli("run", tmp_path).out


def test_a_merged_archive_is_the_same_from_the_command_and_from_python(cli, generate, library, tmp_path):
    assert generate("--zip_to_output=merged.zip", "--test_sets=excused,assigned,counted").status == 0
    contents = members(tmp_path / "merged.zip")
    assert [name for name in contents if name.endswith(".html")] == ["report_assigned.html", "report_counted.html"]
    assert "6 of 6 cases passed" in cli("run", tmp_path / "merged.zip").out

    options = library.Options()
    options.output_path, options.zip_to_output = str(tmp_path / "python"), "merged.zip"
    library.generate_multi_set_examples(options, ["excused", "assigned", "counted"])
    assert members(tmp_path / "python/merged.zip") == contents
    assert options.known_bugs == {}


def test_python_interface_for_one_set(library, tmp_path):
    library.generate_examples(library.Options(str(tmp_path), "mode_aware_with-flex_xnnpack.zip"))
    assert op_names(models(tmp_path / "mode_aware_with-flex_xnnpack.zip")[0]) == ["ABS"]
    for name, words in (
        ("asigned", "Did you mean assigned"),
        ("miscounted", "expected_tf_failures"),
        ("too_many", "500"),
    ):
        with pytest.raises(RuntimeError, match=words):
            library.generate_examples(library.Options(str(tmp_path), f"{name}.zip"))
    assert library.get_test_function("make_asigned_tests") is None


def test_a_caller_may_bring_its_own_archive(library, tmp_path):
    with zipfile.ZipFile(tmp_path / "own.zip", "w") as archive:
        state = library.MultiGenState(archive, "counted", "somewhere/counted.zip")
        library.generate_examples(library.Options(str(tmp_path), "own.zip", multi_gen_state=state))
        assert "counted_shape=[2].bin" in archive.namelist()
    assert (state.zip_manifest, state.parameter_count) == (["counted_shape=[2]\n"], 2)


def test_data_follows_upstreams_random_stream(tf):
    """The values begin an input in the archives static_hashtable and complex_abs, as TensorFlow generated them."""
    from tflite_testing import zip_test_utils

    for dtype, shape, bound, first in (
        (tf.int64, [10], 100, [-81, 87, -16, 50, -96, -32, 79, 39, -18, 76]),
        (tf.complex64, [2, 3], 10, [-8.699312 - 1.349308j, 6.446284 - 2.475646j, -9.183934 + 2.217405j]),
    ):
        np.random.seed(zip_test_utils.RANDOM_SEED)
        drawn = zip_test_utils.create_tensor_data(dtype, tf.TensorShape(shape), -bound, bound)
        np.testing.assert_allclose(drawn.ravel()[: len(first)], first, atol=1e-6)


def test_data_of_every_type(tf):
    from tflite_testing.zip_test_utils import MAP_TF_TO_NUMPY_TYPE, create_scalar_data, create_tensor_data

    for dtype, numpy_type in {**MAP_TF_TO_NUMPY_TYPE, tf.bfloat16: tf.bfloat16.as_numpy_dtype}.items():
        for spelling in (dtype, numpy_type):
            tensor, scalar = create_tensor_data(spelling, [2, 3]), create_scalar_data(spelling, 1, 5)
            assert (tensor.shape, tensor.dtype.type, scalar.shape, scalar.dtype.type) == (
                (2, 3),
                numpy_type,
                (),
                numpy_type,
            )
    assert set(create_tensor_data(tf.int32, [200], 1, 3)) == {1, 2, 3}
    with pytest.raises(ValueError, match="no test data"):
        create_tensor_data(tf.resource, [1])


def test_an_interrupted_run_leaves_no_partial_archive(tmp_path):
    command = [sys.executable, "-m", "tflite_testing", "generate", "out", DECLARED, "--jobs=1"]
    with subprocess.Popen(command, env=os.environ | {"BUILD_WORKING_DIRECTORY": str(tmp_path)}) as process:
        while process.poll() is None and not any(tmp_path.glob("out/.*.partial")):
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 130
    assert all(path.suffix == ".zip" and manifest(path) for path in (tmp_path / "out").iterdir())
