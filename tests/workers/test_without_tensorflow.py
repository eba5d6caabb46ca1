"""Each command in a real virtual environment that has all of our packages but TensorFlow and Keras."""

import json
import os
import re
import subprocess
import venv
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "testdata/small_conv.pb"
FLOAT, INT8 = (ROOT / f"tests/inspect/samples/small_conv{suffix}.tflite" for suffix in ("", "_int8"))
JSON = ("analyze", FLOAT, "--format=json")
ADVICE = re.compile(r"pip install tensorflow(-cpu)?==[\d.]+")


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    venv.create(folder := tmp_path_factory.mktemp("environment"), symlinks=True)
    (site_packages,) = folder.glob("lib/*/site-packages")
    for path in Path(np.__file__).parent.parent.iterdir():
        if not path.name.startswith(("tensorflow", "keras", "tf_keras")):
            (site_packages / path.name).symlink_to(path)
    assert subprocess.run([folder / "bin/python", "-c", "import tensorflow"], capture_output=True).returncode
    return folder / "bin/python"


@pytest.fixture
def run(python, tmp_path):
    def run(status, *words, start=("-m", "tflite_testing")):
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run([python, *start, *words], env=environment, cwd=tmp_path, capture_output=True, text=True)
        text = done.stdout + done.stderr
        assert done.returncode == status and "Traceback" not in text, text
        assert status != 2 or ADVICE.search(text), text
        return text

    return run


@pytest.fixture(scope="module")
def flex(tf, tmp_path_factory):
    function = tf.function(lambda x: tf.math.erf(x) @ tf.ones([4, 2])).get_concrete_function(tf.TensorSpec([1, 4]))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    (path := tmp_path_factory.mktemp("flex") / "flex.tflite").write_bytes(converter.convert())
    return path


def test_two_files_are_compared_and_summarized(run):
    files = [f"--tflite_model={INT8}", f"--reference_tflite_model={FLOAT}", "--num_runs=10"]
    run(0, "diff", *files, "--report_dir=reports/passing")
    assert "Op#" in run(1, "diff", *files, "--min_sqnr_db=80", "--report_dir=reports/failing")
    summary = run(0, "summary", "reports")
    assert "passing" in summary and "failing" in summary


def test_a_function_is_a_reference(run, tmp_path):
    (tmp_path / "original.py").write_text(f"""
import numpy as np
from ai_edge_litert.interpreter import Interpreter

def right(inputs):
    interpreter = Interpreter({str(FLOAT)!r})
    interpreter.resize_tensor_input(0, inputs["image"].shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, inputs["image"])
    interpreter.invoke()
    return {{"logits": interpreter.get_tensor(interpreter.get_output_details()[0]["index"])}}

def wrong(inputs):
    return {{"logits": right(inputs)["logits"] + 1}}
""")
    for status, name in ((0, "right"), (1, "wrong")):
        reference = ["--py_srcs=original.py", f"--reference_function=original:{name}"]
        run(status, "diff", f"--tflite_model={FLOAT}", *reference, "--num_runs=5")


def test_analyze_prints_what_it_does_with_tensorflow(run, cli, flex):
    for words in ([INT8], [flex], [FLOAT]):
        assert run(0, "analyze", *words) == cli("analyze", *words).out
    described, expected = (json.loads(text) for text in (run(0, *JSON), cli(*JSON).out))
    assert described["min_runtime_version"] is None and described.keys() == expected.keys()
    assert "QUANTIZE" in run(0, "analyze", INT8, f"--against={FLOAT}")


def test_a_contract_is_checked(run, flex):
    terms = [
        *("--allowed_ops=CONV_2D,RESHAPE,FULLY_CONNECTED", "--denied_ops=custom:FlexErf", "--noallow_flex"),
        *("--noallow_custom_ops", "--max_size_bytes=9000", "--max_macs=9000", "--min_delegated_fraction=0.5"),
    ]
    run(0, "contract", FLOAT, *terms)
    run(0, "contract", INT8, "--fully_quantized")
    run(1, "contract", flex, "--denied_ops=flex_erf")
    run(2, "contract", FLOAT, "--denied_ops=FlexErf")


@pytest.mark.parametrize("model", [FLOAT, INT8], ids=["float", "int8"])
def test_a_files_own_versions_are_enough_only_to_fail_a_contract(run, tmp_path, model):
    for term, too_low, enough in (
        ("max_runtime_version", "1.4", "2.22"),
        ("max_op_versions", "CONV_2D=1" if model == INT8 else None, "CONV_2D=9"),
    ):
        if too_low:
            run(1, "contract", model, f"--{term}={too_low}")
        run(2, "contract", model, f"--{term}={enough}")
    run(2, "contract", model, "--summary=summary.txt", "--update_summary")
    assert not (tmp_path / "summary.txt").exists()


def test_an_archive_runs_unless_it_has_flex_ops(run, cli, tmp_path):
    run(0, "run", ROOT / "tests/optests/format_1.zip")
    (tmp_path / "sets.py").write_text(
        "import tensorflow as tf\nfrom tflite_testing.op_test import Input, op_test\n"
        "op_test('bell', inputs=[Input([2])], kernels='FlexErf', flex_only=True)(lambda p, x: tf.math.erf(x))\n"
    )
    words = [f"--op_test_files={tmp_path / 'sets.py'}", "--zip_to_output=bell_with-flex.zip", "--jobs=1"]
    assert (generated := cli("generate", tmp_path, *words)).status == 0, generated.text
    run(2, "run", "bell_with-flex.zip")


@pytest.mark.parametrize(
    "words",
    [
        ["diff", f"--tensorflow_model={SOURCE}"],
        ["diff", f"--tensorflow_model={SOURCE}", f"--tflite_model={FLOAT}"],
        ["convert", f"--tensorflow_model={ROOT}/testdata/two_heads.keras", "--output_file=model.tflite"],
        ["tune", f"--tensorflow_model={SOURCE}", "--synthetic_calibration"],
        ["shrink", f"--tensorflow_model={SOURCE}"],
        ["generate", "--test_sets=abs"],
        ["fuzz", "--graphs=2", "--jobs=1"],
        ["analyze", str(FLOAT), "--format=mlir"],
    ],
    ids=lambda words: words[0],
)
def test_the_rest_says_what_to_install(run, words):
    run(2, *words)


def test_flex_ops_say_what_to_install(run, flex):
    assert "FlexErf" in run(2, "diff", f"--tflite_model={flex}", f"--reference_tflite_model={flex}")
    run(2, "contract", flex, "--min_delegated_fraction=0.5")


def test_python_gets_its_workers_from_a_fork_server_without_tensorflow(run):
    program = f"""
import tflite_testing
print(tflite_testing.diff(tflite_model={str(FLOAT)!r}, reference_tflite_model={str(FLOAT)!r}, num_runs=3).passed)
try:
    tflite_testing.diff(tensorflow_model={str(SOURCE)!r})
except ValueError as error:
    print(error)
try:
    tflite_testing.flex.delegate()
except ImportError as error:
    print(error)
"""
    printed = run(0, start=("-c", program))
    assert printed.startswith("True\n") and len(ADVICE.findall(printed)) == 2


def test_the_advice_names_the_release_that_the_package_pins(run):
    requirement = ADVICE.search(run(2, "generate"))[0].split()[-1]
    assert f'"{requirement};' in (ROOT / "pyproject.toml").read_text()
