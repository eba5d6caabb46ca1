import json
import os
import subprocess
import sys

import numpy as np
import pytest
from graph_text import one_op_graph

import tflite_testing
from tflite_testing._cli.python_diff import _shared_session


def diff(**keywords):
    return tflite_testing.diff(**{"num_runs_per_pass": 5, **keywords})


@pytest.fixture
def tanh(tmp_path):
    path = tmp_path / "à graph.pbtxt"
    path.write_text(one_op_graph("Tanh"))
    return path


@pytest.fixture
def model_of(lab):
    def convert(op):
        source = lab.folder / f"{op}.pbtxt"
        source.write_text(one_op_graph(op))
        return lab.convert(source)

    return convert


@pytest.fixture
def keras_model(tf):
    import keras

    class Doubled(keras.layers.Layer):  # No file could name it.
        def call(self, x):
            return 2 * x

    keras.utils.set_random_seed(0)
    image = keras.Input((6,), name="image")
    return keras.Model(image, keras.layers.Dense(3, name="scores")(Doubled()(image)))


def test_it_says_what_the_command_prints(cli, tanh, model_of):
    model = model_of("Tanh")
    result = diff(tensorflow_model=tanh, tflite_model=str(model))
    assert result.passed is True and result
    assert f"{result}\n" == cli("diff", f"--tensorflow_model={tanh}", f"--tflite_model={model}", "--num_runs=5").out


def test_a_wrong_model_in_bytes_is_false_and_names_the_op(tanh, model_of):
    result = diff(tensorflow_model=tanh, tflite_model=model_of("Sin").read_bytes())
    assert result.passed is False and not result
    assert "SIN" in str(result) and str(result).rstrip().endswith("FAIL: mismatch.")


def test_a_failed_conversion_is_a_result(tmp_path):
    result = diff(tensorflow_model=one_op_graph("Erf").encode(), report_dir=tmp_path)
    assert not result.passed and "Erf" in str(result)
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "fail"


def test_two_models_in_bytes_need_no_source(model_of):
    sin, cos = (model_of(op).read_bytes() for op in ("Sin", "Cos"))
    assert [diff(tflite_model=model, reference_tflite_model=sin).passed for model in (sin, cos)] == [True, False]


def test_a_keras_model_is_tested_as_it_is_now(tf, keras_model):
    assert diff(tensorflow_model=keras_model, input_ranges={"image": (0, 255)}).passed
    model = tf.lite.TFLiteConverter.from_keras_model(keras_model).convert()
    assert diff(tensorflow_model=keras_model, tflite_model=model).passed
    keras_model.set_weights([weight + 0.1 for weight in keras_model.get_weights()])
    assert not diff(tensorflow_model=keras_model, tflite_model=model).passed


def test_conversion_options_and_arrays_are_keywords(keras_model):
    samples = np.random.default_rng(0).uniform(50, 60, (40, 6)).astype("float32")
    options = {"tensorflow_model": keras_model, "quantization": "int8", "input_data": {"image": samples}}
    assert diff(**options, calibration_data=samples, min_sqnr_db={"scores": 20}).passed
    assert not diff(**options, calibration_data=samples / 100, diagnose=False).passed


def test_compare_may_be_a_function(tanh):
    def never(reference, converted):
        raise AssertionError("as asked")

    result = diff(tensorflow_model=tanh, compare=never, delegate="none")
    assert not result.passed and "as asked" in str(result)


def test_lists_may_be_written_as_the_macro_takes_them(testdata):
    assert diff(
        tensorflow_model=testdata / "multi_add.pb",
        input_layer=["a", "b", "c", "d:0"],
        input_layer_type=["float", np.float32, "DT_FLOAT", "float"],
        input_layer_shape=[[1, 8, 8, 3]] * 4,
        output_layer="x, y",
        input_kinds=["edge"],
        seed=None,
    ).passed


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"rtoll": 0.1}, "rtol"),
        ({"rtol": "much"}, "much"),
        ({"output_layer": "absent"}, "absent"),
        ({"tensorflow_model": "absent.pb"}, "absent.pb"),
        ({"tensorflow_model": 7}, "Give a Keras model"),
        ({"tflite_model": b"no model at all"}, "TFLite"),
        ({"delegate": ["none", "xnnpack"]}, "one value"),
        ({"atol": [1e-6, 100]}, "a dict by output name"),
        ({"tflite_model": []}, "tflite_model is empty"),
        ({"tflite_model": ""}, "tflite_model is empty"),
        ({"input_data": []}, "input_data is empty"),
        ({"calibration_data": (sample for sample in ())}, "calibration_data holds a generator"),
        ({"input_data": {"file": np.zeros((2, 16))}}, "^[^/]*input_data/dict 0.npz"),
        ({"report_dir": __file__}, "test_python_diff.py"),
        ({"tensorflow_model": b"graph", "saved_model_dir": "other"}, "Keep one"),
    ],
)
def test_a_wrong_request_raises(tanh, keywords, words):
    with pytest.raises(ValueError, match=words):
        diff(**{"tensorflow_model": tanh, **keywords})


def test_the_second_call_is_warm_and_reads_its_files_again(tanh, model_of):
    worker, model = _shared_session(False)[0].worker(), model_of("Tanh")
    assert diff(tensorflow_model=tanh, tflite_model=model).passed
    process_id = worker.call(os.getpid)
    tanh.write_text(one_op_graph("Sin"))
    assert not diff(tensorflow_model=tanh, tflite_model=model).passed
    assert worker.call(os.getpid) == process_id


def test_a_changed_python_file_is_read_again_and_so_is_its_neighbour(tanh, tmp_path):
    (tmp_path / "own_verdict.py").write_text("import own_answer\n\ndef agree(*_):\n    return own_answer.IT\n")
    options, verdicts = {"py_srcs": [tmp_path / "own_verdict.py"], "compare": "own_verdict:agree"}, []
    for answer in ("True", "False"):
        (tmp_path / "own_answer.py").write_text(f"IT = {answer}\n")
        verdicts.append(diff(tensorflow_model=tanh, diagnose=False, **options).passed)
    assert verdicts == [True, False]
    assert str(tmp_path) not in sys.path


def test_layers_that_one_call_registers_are_unknown_to_the_next(tf, tmp_path):
    import keras

    layer = (
        "import keras\n@keras.saving.register_keras_serializable('own')\n"
        "class Scale(keras.layers.Layer):\n    def call(self, x):\n        return {} * x\n"
    )
    for factor in ("2", "3"):
        (tmp_path / factor).mkdir()
        (tmp_path / factor / "own_layers.py").write_text(layer.format(factor))
    exec(layer.format(2), names := {})
    doubling = keras.Sequential([keras.Input((4,)), names["Scale"]()])
    doubling.save(tmp_path / "model.keras")
    model = tf.lite.TFLiteConverter.from_keras_model(doubling).convert()
    options = {"tensorflow_model": tmp_path / "model.keras", "tflite_model": model, "diagnose": False}
    verdicts = [diff(**options, py_srcs=tmp_path / factor / "own_layers.py").passed for factor in ("3", "2", "3")]
    assert verdicts == [False, True, False]
    with pytest.raises(ValueError, match="Scale"):
        diff(**options)


def test_it_works_in_the_processes_of_a_pool(tanh):
    script = (
        "import multiprocessing, sys, tflite_testing\n"
        "def check(path): return tflite_testing.diff(tensorflow_model=path).passed\n"
        "assert check(sys.argv[1])\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool: assert pool.map(check, sys.argv[1:]) == [True]\n"
        "assert check(sys.argv[1])\n"
    )
    subprocess.run([sys.executable, "-c", script, tanh], check=True, timeout=300)


def test_strings_may_be_tensors(lab, tf):
    source = lab.save(lambda words: {"same": tf.equal(words, "é")}, words=([2], "string"))
    words = tf.constant([["é", "b"], ["c", "é"]])
    assert diff(tensorflow_model=source, input_data=words).passed
    assert diff(tensorflow_model=source, input_values={"words": ["é", "b"]}).passed


def test_a_script_that_has_run_tensorflow_needs_no_main_guard_and_is_left_as_it_was(tanh, tmp_path):
    script, temporary = tmp_path / "script.py", tmp_path / ("too long for a socket" * 5)
    temporary.mkdir()
    script.write_text(
        "import os, sys, tensorflow as tf, tflite_testing\n"
        "print('started', float(tf.reduce_sum(tf.ones([300, 300]) @ tf.ones([300, 300]))))\n"
        "before = dict(os.environ)\n"
        "print(tflite_testing.diff(tensorflow_model=sys.argv[1]).passed, before == dict(os.environ))\n"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    done = subprocess.run(
        [sys.executable, script, tanh], env=environment | {"TMPDIR": str(temporary)}, capture_output=True, timeout=300
    )
    assert done.stdout.decode().splitlines() == ["started 27000000.0", "True True"], done.stderr
    assert not list(temporary.iterdir())


def test_a_relative_path_follows_the_working_directory(lab, tf, monkeypatch):
    source = lab.save(lambda x: {"y": tf.tanh(x)}, x=[1, 8])
    for name, function in (("right", tf.tanh), ("wrong", tf.sin)):
        (lab.folder / name).mkdir()
        lab.convert(lab.save(lambda x, f=function: {"y": f(x)}, x=[1, 8])).rename(lab.folder / name / "model.tflite")
        monkeypatch.chdir(lab.folder / name)
        assert diff(model=source, tflite_model="model.tflite", diagnose=False).passed == (name == "right")
