"""`shrink` writes a tiny reproducer that fails in the same way, without this package and without the user's weights."""

import os
import re
import shlex
import signal
import subprocess
import sys

import numpy as np
import pytest
from editing import edited, rescale, scale_weights, weights

from benchmarks.shrinking import KNOWN_BUGS, write_network
from tflite_testing._frameworks.tensorflow.shrinking.graph_candidate import GraphCandidate
from tflite_testing._shrink.search import synthetic_variants
from tflite_testing._tflite.flatbuffer import Flatbuffer

INT8 = "--quantization=int8"


@pytest.fixture
def shrink(cli, tmp_path):
    def run(*flags):
        outcome = cli("shrink", *flags, "--num_runs=10", f"--output_dir={tmp_path / 'bug é'}")
        assert outcome.status == 0 and "does not show the bug" not in outcome.out, outcome.text
        return tmp_path / "bug é"

    return run


@pytest.fixture
def net(lab, tf):
    def call(x):
        for seed, (before, after) in enumerate([(3, 16), (16, 24), (24, 8)]):
            x = tf.nn.relu(
                tf.nn.conv2d(x, weights(3, 3, before, after, seed=seed), 1, "SAME") + weights(1, after)[0] / 9
            )
        return {"y": tf.reduce_mean(x, [1, 2])}

    return lab.save(call, x=[1, 9, 9, 3])


def kernels(folder):
    ops = Flatbuffer.read(folder / "model.tflite").all_ops()
    return [op.code.name for op in ops if op.code.name not in ("QUANTIZE", "DEQUANTIZE")]


def files(folder):
    return {path.name for path in folder.iterdir()} - {"README.md", "reproduce.py", "inputs.npz"}


def readme(folder):
    return (folder / "README.md").read_text()


def reproduce(folder):
    """With this package out of reach."""
    assert "tflite_testing" not in (folder / "reproduce.py").read_text()
    return subprocess.run([sys.executable, "-I", folder / "reproduce.py"], capture_output=True, text=True, cwd="/")


def assert_is_tiny(folder, expected_kernels):
    assert files(folder) == {"model.pb", *(["model.tflite"] if expected_kernels else [])}
    assert expected_kernels is None or kernels(folder) == expected_kernels
    assert max(value.size for name, value in np.load(folder / "inputs.npz").items()) <= 12
    assert "No weight of the original model remains" in readme(folder)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("norm_of_all_axes", ["L2_NORMALIZATION"]),
        ("reverse_of_nothing", ["REVERSE_V2"]),
        ("maximum_that_broadcasts", None),
    ],
)
def test_a_bug_in_the_middle_of_a_network(tf, shrink, tmp_path, fault, expected):
    folder = shrink(f"--tensorflow_model={write_network(tf, KNOWN_BUGS[fault], tmp_path / 'net.pb')}")
    assert_is_tiny(folder, expected)


def test_the_script_exits_0_once_the_bug_is_gone(tf, shrink, tmp_path):
    folder = shrink(f"--tensorflow_model={write_network(tf, KNOWN_BUGS['transposed_square'], tmp_path / 'net.pb')}")
    assert_is_tiny(folder, ["TRANSPOSE", "BATCH_MATMUL"])
    script, stands = folder / "reproduce.py", reproduce(folder)
    assert stands.returncode == 1 and "differs. Expected, with shape" in stands.stdout
    script.write_text(script.read_text().replace("'delegate': 'xnnpack'", "'delegate': 'none'"))
    assert reproduce(folder).returncode == 0
    script.write_text(script.read_text().replace("['TFLITE_BUILTINS']", "['TFLITE_BUILTINS_INT8']"))
    another_error = reproduce(folder)
    assert another_error.returncode == 2 and "not the bug" in another_error.stdout


def test_the_command_that_a_failing_test_prints(lab, cli, net, tmp_path, monkeypatch):
    sound = lab.convert(net)
    wrong, _ = edited(sound, "CONV_2D", 1, scale_weights(1.02))
    outcome = lab.fails("mismatch", None, f"--reference_tflite_model={sound}", model=wrong)
    words = shlex.split(re.search("Shrink it for a bug report: (.*)", outcome.out)[1])
    monkeypatch.chdir(tmp_path)
    assert cli(*words[words.index("shrink") :]).status == 0
    folder = tmp_path / "reproducer"
    assert files(folder) == {"model.tflite", "reference.tflite"} and kernels(folder) == ["CONV_2D"]
    assert "No weight of the original model remains" in readme(folder)
    assert not any(
        value.tobytes() in (folder / "reference.tflite").read_bytes() for value in weights(3, 3, 16, 24, seed=1).flat
    )
    assert lab.passes(net).report["shrink"] is None


def test_a_harmless_difference_does_not_take_the_bugs_place(lab, tf, shrink):
    def source_of(early, late, gain):
        def call(x):
            hidden = tf.nn.relu(x @ (weights(8, 8) * early)) @ (weights(8, 8, seed=1) * late)
            return {"y": tf.math.pow(tf.sigmoid(hidden), gain)}

        return lab.save(call, x=[2, 8])

    source, wrong = source_of(1, 4, 1.5), lab.convert(source_of(4, 1, 1.6))
    assert kernels(shrink(f"--tensorflow_model={source}", f"--tflite_model={wrong}")) == ["POW"]


def test_a_dropped_bias_is_not_given_away(lab, tf, shrink):
    bias = weights(1, 6, seed=5)[0]
    right = lab.convert(lab.save(lambda x: {"y": tf.nn.bias_add(x @ weights(4, 6), bias)}, x=[1, 4]))
    wrong, _ = edited(right, "FULLY_CONNECTED", 0, scale_weights(0, position=2))
    folder = shrink(f"--reference_tflite_model={right}", f"--tflite_model={wrong}")
    reference = Flatbuffer.read(folder / "reference.tflite")
    values = np.concatenate([reference.data(one.buffer).view("float32") for one in reference.constants(0).values()])
    assert "No weight of the original" in readme(folder) and np.array_equal(values * 8, np.rint(values * 8))


def constants(path):
    model = Flatbuffer.read(path)
    return np.concatenate([model.data(tensor.buffer).view("float32") for tensor in model.constants(0).values()])


def test_the_ratio_of_two_constants_gives_no_weight_away(lab, shrink):
    gains = [1.2345, 1.7654, 1.4321]
    right, wrong = (lab.convert(lab.save(lambda x, g=g: {"y": x * g}, x=[3])) for g in (gains, [2.0, 2.0, 2.0]))
    folder = shrink(f"--reference_tflite_model={right}", f"--tflite_model={wrong}")
    ratios = constants(folder / "reference.tflite") / constants(folder / "model.tflite")
    assert "No weight of the original" in readme(folder) and not np.isclose(2 * ratios[:, None], gains, 0.01).any()


def test_small_integer_weights_and_real_samples_are_said_to_remain(lab, cli, tmp_path):
    right, wrong = (
        lab.convert(lab.save(lambda x, g=g: {"y": x * g}, x=([3], "int32"))) for g in ([31, 47, 59], [32, 48, 60])
    )
    np.save(data := tmp_path / "x.npy", np.int32([[1, 2, 3], [4, 5, 6]]))
    flags = [f"--reference_tflite_model={right}", f"--tflite_model={wrong}", f"--input_data={data}"]
    out = cli("shrink", *flags, f"--output_dir={tmp_path / 'out'}").out
    assert "weights may remain" in out and "your real data" in out and "No weight" not in readme(tmp_path / "out")


def test_the_places_of_zeros_are_not_called_synthetic():
    mask = np.float32([1, 0, 0, 1])
    candidate = GraphCandidate((), {}, frozenset(), (), {"mask": mask}, (), {}, frozenset(), b"")
    for form in synthetic_variants(candidate, ["mask"]):
        assert bool(form.user_weights()) == np.array_equal(form.values["mask"] == 0, mask == 0)


def test_only_an_earlier_reproducers_own_files_are_replaced(lab, cli, tmp_path):
    right, wrong = (lab.convert(lab.save(lambda x, f=f: {"y": f(x)}, x=[1])) for f in (lab.tf.tanh, lab.tf.sin))
    folder = tmp_path / "out"
    words = ["shrink", f"--reference_tflite_model={right}", f"--tflite_model={wrong}", f"--output_dir={folder}"]

    def assert_refused(*flags):
        before = {path: path.read_bytes() for path in folder.iterdir()}
        assert cli(*words, *flags).status == 2 and {path: path.read_bytes() for path in folder.iterdir()} == before

    folder.mkdir()
    (folder / "reproduce.py").write_text("print('mine')")
    assert_refused()
    (folder / "reproduce.py").unlink()
    assert cli(*words).status == 0
    assert_refused(f"--replay={folder / 'inputs.npz'}")
    (folder / "model.pb").write_text("mine")
    assert_refused()
    (folder / "model.pb").rename(folder / "notes.txt")
    text = readme(folder)
    (folder / "README.md").write_text(f"{text}My notes.\n")
    assert_refused()
    (folder / "README.md").write_text(text.partition("\n[//]")[0])  # As the first release wrote it.
    assert cli(*words).status == 0 and (folder / "notes.txt").read_text() == "mine"


def test_an_output_of_one_value_that_int8_degrades(lab, tf, shrink):
    source = lab.save(lambda x: {"y": tf.math.log(tf.exp(9 * tf.reduce_sum(x, 1)) + 1e-9) * tf.cos(x[:, 0])}, x=[1, 4])
    assert len(kernels(shrink(f"--tensorflow_model={source}", INT8))) <= 3


def test_many_ops_without_a_builtin_shrink_to_one(lab, tf, shrink):
    source = lab.save(lambda x: {"y": tf.math.erf(tf.math.erf(tf.math.erf(tf.math.erf(x))))}, x=[1, 4])
    assert readme(shrink(f"--tensorflow_model={source}")).startswith("# Erf does not convert")


def test_a_loop_over_variables_that_does_not_convert(tf, shrink, tmp_path):
    layers = [tf.keras.Input((5, 4)), tf.keras.layers.Dense(4), tf.keras.layers.GRU(3), tf.keras.layers.Dense(2)]
    tf.keras.Sequential(layers).save(tmp_path / "gru.keras")
    text = readme(shrink(f"--tensorflow_model={tmp_path / 'gru.keras'}"))
    assert (
        "does not convert" in text
        and "TensorList" in text
        and "MatMul" not in text
        and "--" not in text.replace("---", "")
    )


def test_a_wrong_scale_that_rounding_would_hide_is_shown_in_the_constant(lab, shrink, net):
    wrong, _ = edited(lab.convert(net, INT8), "CONV_2D", 1, rescale(1.01))
    folder = shrink(f"--tensorflow_model={net}", f"--tflite_model={wrong}")
    assert kernels(folder) == ["CONV_2D"] and "has a wrong constant" in readme(folder)
    assert "The constant" in reproduce(folder).stdout
    assert "No weight" not in readme(folder) and "the scales of its quantized constants" in readme(folder)


def test_a_wrong_int8_kernel_keeps_its_calibration(lab, tf, shrink):
    source = lab.save(lambda x: {"y": tf.tanh(x @ weights(8, 8)) / (tf.abs(x) + 0.01)}, x=[6, 8])
    folder = shrink(f"--tensorflow_model={source}", INT8)
    assert "DIV" in kernels(folder) and len(kernels(folder)) <= 2 and "calibration.npz" in files(folder)


def test_a_crash_of_a_lone_file_needs_no_reference(lab, tf, shrink, tmp_path):
    source = lab.save(lambda x: {"y": tf.sin(tf.reverse(tf.cos(x), tf.zeros([0], "int32")))}, x=[4, 5])
    np.save(tmp_path / "x.npy", weights(3, 4, 5))
    data = [f"--{name}={tmp_path / 'x.npy'}" for name in ("input_data", "expected_outputs")]
    folder = shrink(f"--tflite_model={lab.convert(source)}", *data)
    assert files(folder) == {"model.tflite"} and kernels(folder) == ["REVERSE_V2"] and "SIGSEGV" in readme(folder)


def test_a_table_that_the_bug_needs_is_said_to_remain(lab, tf, shrink):
    def converted(words):
        return lab.convert(lab.save(lambda x: {"y": tf.gather(words, tf.argmax(tf.sin(x)))}, x=[3]))

    right, wrong = converted(["red", "green", "blue"]), converted(["red", "blue", "green"])
    folder = shrink(f"--reference_tflite_model={right}", f"--tflite_model={wrong}")
    assert kernels(folder) == ["GATHER"] and "may remain" in readme(folder)


def test_when_stopped_it_leaves_the_best_so_far(tf, tmp_path):
    source = write_network(tf, KNOWN_BUGS["norm_of_all_axes"], tmp_path / "net.pb")
    command = [
        sys.executable,
        "-m",
        "tflite_testing",
        "shrink",
        f"--tensorflow_model={source}",
        f"--output_dir={tmp_path / 'out'}",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if re.match(r"  \d+ ops and", line))
        os.kill(process.pid, signal.SIGINT)
        assert "The best so far" in process.stdout.read() and process.wait() == 130
    assert "stopped early" in readme(tmp_path / "out") and "Weights of the original model remain" in readme(
        tmp_path / "out"
    )
    assert reproduce(tmp_path / "out").returncode == 1


def test_a_passing_request_and_a_folder_of_the_users_are_refused(cli, testdata, tmp_path):
    source = f"--tensorflow_model={testdata / 'multi_add.pb'}"
    outcome = cli("shrink", source, f"--output_dir={tmp_path / 'new'}")
    assert outcome.status == 2 and "nothing to shrink" in outcome.err and not (tmp_path / "new").exists()
    (tmp_path / "README.md").write_text("mine")
    outcome = cli("shrink", source, f"--output_dir={tmp_path}")
    assert outcome.status == 2 and "files of yours" in outcome.err and readme(tmp_path) == "mine"
