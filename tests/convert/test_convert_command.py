"""`convert` as a command and as a build action: its modes, errors, outputs and reproducibility."""

import os
import re
import resource
import shlex
import signal
import subprocess
import sys
import time

import pytest

from tflite_testing._frameworks.tensorflow.converter_errors import summarize


def erf(v1):
    v1.erf(v1.placeholder(v1.float32, [3], "x"), "y")


def command(*flags):
    return [sys.executable, "-m", "tflite_testing", "convert", *map(str, flags)]


def test_the_flags_of_tflite_convert_give_its_bytes(tf, testdata, tmp_path, cli):
    graph, shapes = testdata / "multi_add.pb", ":".join(["1,8,8,3"] * 4)
    outcome = cli(
        *("convert", f"--graph_def_file={graph}", "--output_file", tmp_path / "out.fb", "--enable_v1_converter"),
        *("--input_format=TENSORFLOW_GRAPHDEF", "--output_format=TFLITE", "--inference_type=FLOAT"),
        *("--inference_input_type=FLOAT", f"--input_shapes={shapes}", "--input_arrays=a,b,c,d", "--output_arrays=x,y"),
    )
    assert outcome.status == 0
    converter = tf.compat.v1.lite.TFLiteConverter.from_frozen_graph(str(graph), list("abcd"), list("xy"))
    assert (tmp_path / "out.fb").read_bytes() == converter.convert()


def test_a_mode_that_changes_nothing_says_so(testdata, convert):
    default = convert(testdata / "multi_add.pb")
    assert "Note" not in default.printed
    for mode, note in (("flex", "needs no Flex op"), ("forward-compat", "traced already")):
        model = convert(testdata / "multi_add.pb", f"--conversion_mode={mode}")
        assert note in model.printed
        assert model.op_names == default.op_names


def test_an_error_names_the_op_and_both_ways_out_work(write_graph, try_convert, convert, tmp_path):
    path = write_graph(erf)
    outcome = try_convert(path)
    assert outcome.status == 1
    assert len(outcome.out.splitlines()) == 2
    assert all(word in outcome.out for word in ("Erf", "with-flex", "--allow_custom_ops", "model.tflite.log"))
    assert "tf.Erf(tensor<3xf32>)" in (tmp_path / "model.tflite.log").read_text()
    assert not (tmp_path / "model.tflite").exists()
    assert convert(path, "--conversion_mode=with-flex").op_names == ["FlexErf"]
    assert convert(path, "--allow_custom_ops").op_names == ["Erf"]


def test_a_failure_leaves_an_earlier_output_alone(write_graph, try_convert, tmp_path):
    (tmp_path / "model.tflite").write_bytes(b"earlier")
    assert try_convert(write_graph(erf)).status == 1
    assert (tmp_path / "model.tflite").read_bytes() == b"earlier"


def test_a_pipe_is_written_to_and_not_replaced(testdata, try_convert, tmp_path):
    pipe = tmp_path / "model.tflite"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert try_convert(testdata / "multi_add.pb").status == 0
        assert reader.read(8)[4:] == b"TFL3"
    assert pipe.is_fifo()


def test_the_commands_of_the_manual(testdata, tmp_path, cli, monkeypatch):
    page = (testdata.parent / "docs" / "quantization.md").read_text(encoding="utf-8")
    lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("\\\n", "").splitlines()
    lines = [line for line in lines if line.startswith("tflite-testing convert")]
    (tmp_path / "testdata").symlink_to(testdata)
    monkeypatch.setenv("BUILD_WORKING_DIRECTORY", str(tmp_path))
    for line in lines:
        outcome = cli(*shlex.split(line)[1:])
        assert (outcome.status, "Note" in outcome.out) == (0, False), outcome.text
    assert len(list(tmp_path.glob("*.tflite"))) == len(lines) > 0


def test_a_long_error_is_cut_to_its_first_causes():
    line = '<unknown>:0: error: loc(fused["Relu:", "block/relu@main"]): bad shape {}\n<unknown>:0: note: see here\n'
    summary = summarize("".join(line.format(number) for number in range(900)))
    assert summary.splitlines() == [f"block/relu: bad shape {number}" for number in range(3)]


@pytest.mark.parametrize(
    ("flag", "status", "words"),
    [
        ("--conversion_mode=with-flex", 0, ""),
        ("--conversion_mode=", 1, "Erf"),
        ("--output_layer=z", 2, "no tensor 'z'"),
        ("--alow_custom_ops", 2, "Did you mean --allow_custom_ops"),
    ],
)
def test_an_action_records_its_end_and_shipping_reports_it(
    write_graph, try_convert, cli, tmp_path, flag, status, words
):
    recorded = f"--status_file={tmp_path / 'status'}"
    outcome = try_convert(write_graph(erf), recorded, f"--log_file={tmp_path / 'log'}", flag)
    assert (outcome.status, outcome.text) == (0, "")
    assert (tmp_path / "log").exists()
    tested, shipped = tmp_path / "model.tflite", tmp_path / "shipped.fb"
    outcome = cli("convert", f"--ship={tested}", recorded, f"--output_file={shipped}")
    assert outcome.status == status
    assert words in outcome.text
    if status:
        assert (tested.read_bytes(), shipped.exists()) == (b"", False)
    else:
        assert shipped.read_bytes() == tested.read_bytes() != b""


def test_the_same_request_gives_the_same_files_anywhere(tf, tmp_path):
    import keras

    x = keras.Input([2, 2, 2, 3], name="x")
    pooled = keras.layers.MaxPool3D()(keras.layers.Dense(2)(x))  # A Flex op with several attributes.
    keras.Model(x, keras.ops.erf(pooled)).save(tmp_path / "erf.keras")

    def outputs(folder, mode):
        (folder / "scratch").mkdir(parents=True)
        (folder / "model.keras").symlink_to(tmp_path / "erf.keras")
        flags = ["--tensorflow_model=model.keras", "--output_file=fb", "--status_file=status", "--log_file=log"]
        environment = os.environ | {"TMPDIR": str(folder / "scratch")}
        subprocess.run(command(*flags, f"--conversion_mode={mode}"), cwd=folder, env=environment, check=True)
        assert not any((folder / "scratch").iterdir())
        return [(folder / name).read_bytes() for name in ("fb", "status", "log")]

    first = outputs(tmp_path / "here", "with-flex")
    assert b"FlexErf" in first[0]
    assert outputs(tmp_path / "somewhere else", "with-flex") == first
    failed = b"".join(outputs(tmp_path / "failed", "default"))
    assert b"Erf" in failed
    assert not any(path.encode() in failed + b"".join(first) for path in (str(tmp_path), sys.prefix))


@pytest.mark.parametrize("model", ["small_conv.pb", "two_heads.keras"])  # The Keras file fills it while exporting.
def test_a_full_disk_fails_the_action_and_leaves_nothing(testdata, tmp_path, model):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    flags = [f"--tensorflow_model={testdata / model}", "--output_file=fb", "--status_file=status"]
    result = subprocess.run(command(*flags), cwd=tmp_path, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert result.returncode == 2
    assert "free space" in result.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("victim", "number", "delay"),
    [("command", signal.SIGINT, 0), ("command", signal.SIGTERM, 0.5), ("worker", signal.SIGKILL, 0.5)],
)
def test_an_interrupt_or_a_kill_is_not_recorded_and_leaves_nothing(testdata, tmp_path, victim, number, delay):
    flags = [f"--tensorflow_model={testdata / 'two_heads.keras'}", "--output_file=fb", "--status_file=status"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command(*flags), cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as process:
        children = ""
        while not children and process.poll() is None:
            with open(f"/proc/{process.pid}/task/{process.pid}/children") as file:
                children = file.read()
        time.sleep(delay)  # Without one, the signal comes while the worker is being started.
        os.kill(process.pid if victim == "command" else int(children), number)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == (130 if victim == "command" else 2)
    assert not os.path.exists(f"/proc/{int(children)}")
    assert not any(tmp_path.iterdir())
