"""A user's own machine, reached through a real sshd."""

import shlex
import sys

import numpy as np
import pytest
from editing import edited, scale_weights, weights
from sshd import needs_sshd, serving

import tflite_testing

# Passes so many bytes of its command's output on, and then ends that command or falls silent.
CUTTER = """
import os, subprocess, sys
left, how = int(sys.argv[1]), sys.argv[2]
child = subprocess.Popen(sys.argv[3:], stdout=subprocess.PIPE)
while left and (piece := os.read(child.stdout.fileno(), left)):
    left -= os.write(1, piece)
child.kill()
if how == "freeze":
    sys.stdin.buffer.read()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sshd")
    with serving(folder) as ssh:
        yield [*ssh, sys.executable], folder / "home"


@pytest.fixture
def source(lab, tf):
    return lab.save(lambda x: {"y": tf.tanh(x @ weights(8, 64))}, x=[None, 8])


def on(*command):
    return f"--device_command={shlex.join(map(str, command))}"


@needs_sshd
def test_passing_and_failing_over_ssh_and_nothing_is_left_there(lab, source, server):
    command, home = server
    (run,) = lab.passes(source, on(*command), "--quantization=int8").report["runs"]
    assert (run["delegate"], run["device"]["precision"], run["audit"]["ops"]) == ("machine", "float32", 4)
    wrong, op = edited(lab.convert(source), "FULLY_CONNECTED", 0, scale_weights(1.01))
    outcome = lab.fails("mismatch", source, on(*command), model=wrong, diagnose=True)
    assert f"The first wrong op is {op}" in outcome.out and "--device_command=" in outcome.report["runs"][0]["replay"]
    assert not list(home.iterdir())


@needs_sshd
@pytest.mark.parametrize(
    ("left", "how"), [(2000, "cut"), (7001, "cut"), pytest.param(2000, "freeze", marks=pytest.mark.slow)]
)
def test_a_connection_that_is_lost_in_mid_run_is_no_verdict(lab, source, server, left, how):
    flags = [on(sys.executable, "-c", CUTTER, left, how, *server[0]), "--expected_failure=run: any", "--run_timeout=5"]
    assert "The connection to the machine was lost" in lab.refuses(source, *flags)


def test_a_hang_there_is_a_finding_and_no_lost_connection(lab, tf):
    def spin(x):
        return {"y": tf.while_loop(lambda value: value[0] > 0.5, lambda value: [tf.abs(value)], [x])[0]}

    np.savez(lab.folder / "in.npz", x=np.float32([[0.25], [1.0]]))
    np.savez(lab.folder / "out.npz", y=np.float32([[0.25], [1.0]]))
    data = [f"--input_data={lab.folder / 'in.npz'}", f"--expected_outputs={lab.folder / 'out.npz'}"]
    model = lab.convert(lab.save(spin, x=[1]))
    out = lab.fails("run", None, on(sys.executable), *data, "--run_timeout=1.2", model=model).out
    assert "gave no answer in 1.2 seconds on test sample 1" in out


def test_strings_and_several_signatures_travel_past_a_login_that_talks(lab, tf):
    table = tf.Module()
    signatures = {
        "same": lab.trace(lambda words: {"y": tf.gather(words, [1, 0])}, words=([2], "string")),
        "none": lab.trace(lambda x: {"y": tf.where(x > 0.9)}, x=[3]),
    }
    command = ["sh", "-c", 'echo Welcome; echo To it >&2; exec "$0" "$@"', sys.executable]
    result = tflite_testing.diff(tensorflow_model=lab.save_module(table, signatures), device_command=command)
    assert result.passed and "same/y string" in str(result), result


def test_the_rule_follows_a_stated_precision(lab, source):
    (run,) = lab.passes(source, on(sys.executable), "--device_precision=Float16").report["runs"]
    assert (run["device"]["precision"], run["outputs"][0]["rule"]) == ("float16", "sqnr")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["no-such-program"], "No such file"),
        ([sys.executable, "-I", "-S"], "No module named 'numpy'"),
        (["true"], "it ended"),
    ],
)
def test_a_machine_that_does_not_start_says_why(lab, testdata, command, words):
    message = lab.refuses(None, on(*command), model=testdata.parent / "tests/inspect/samples/small_conv.tflite")
    assert "Cannot start the machine" in message and words in message
