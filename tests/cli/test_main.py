import importlib
import os
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tflite_testing._cli import flags as flag_tools
from tflite_testing._cli.main import SUBCOMMANDS
from tflite_testing._options.table import PRIVATE

COMMAND = [sys.executable, "-m", "tflite_testing"]
MULTI_ADD = Path(__file__).parents[2] / "testdata" / "multi_add.pb"


def test_help_and_a_wrong_flag_import_nothing_heavy():
    for words, status in ((["--help"], 0), (["diff", "--help"], 0), (["diff", "--nothing"], 2), (["dif"], 2)):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", *COMMAND[1:], *words], capture_output=True, text=True
        )
        assert done.returncode == status
        assert "numpy" not in done.stderr


@pytest.fixture
def model(cli, tmp_path):
    assert cli("convert", f"--tensorflow_model={MULTI_ADD}", f"--output_file={tmp_path / 'model.tflite'}").status == 0
    return tmp_path / "model.tflite"


@pytest.fixture
def long_comparison(model, tmp_path):
    (tmp_path / "scratch").mkdir()
    words = [*COMMAND, "diff", f"--tflite_model={model}", f"--reference_tflite_model={model}", "--num_runs=100000"]
    return words, os.environ | {"TEST_TMPDIR": str(tmp_path / "scratch")}, tmp_path / "scratch"


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_leaves_no_file_and_no_process(long_comparison, interruption):
    words, environment, scratch = long_comparison
    process = subprocess.Popen(
        words,
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # These tests may run under nohup.
    )
    while not list(scratch.glob("*/reference")) and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(interruption)
    assert (process.communicate()[1], process.returncode) == ("Interrupted.\n", 130)
    assert not list(scratch.iterdir())
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_a_disk_that_takes_no_more_is_no_finding(long_comparison):
    words, environment, scratch = long_comparison
    done = subprocess.run(
        words,
        env=environment,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )
    assert done.returncode == 2
    assert "free space" in done.stderr
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(("number", "blames_memory"), [(signal.SIGTERM, False), (signal.SIGKILL, True)])
def test_a_worker_that_is_killed_from_outside_is_no_finding(long_comparison, number, blames_memory):
    words, environment, scratch = long_comparison
    with subprocess.Popen(words, env=environment, stderr=subprocess.PIPE, text=True) as process:
        while not list(scratch.glob("*/reference")):
            time.sleep(0.05)
        os.kill(int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()[0]), number)
        said = process.communicate()[1]
    assert (process.returncode, number.name in said, "memory" in said) == (2, True, blames_memory), said


@pytest.mark.parametrize(("redirection", "status"), [(">&-", 0), ("<&- >&- 2>&-", 0), (">/dev/full", 2)])
def test_what_becomes_of_the_output_is_no_finding(model, redirection, status):
    for words in (["diff", f"--tflite_model={model}", "--num_runs=2"], ["contract", model, "--noallow_flex"]):
        done = subprocess.run(["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, *words], capture_output=True)
        assert (done.returncode, b"Traceback" in done.stderr) == (status, False), done.stderr


def test_a_long_temporary_folder_holds_no_socket(tmp_path):
    (scratch := tmp_path / ("t" * 110)).mkdir()
    words = [*COMMAND, "generate", tmp_path, "--zip_to_output=logical_not.zip", "--jobs=1"]
    done = subprocess.run(words, env=os.environ | {"TMPDIR": str(scratch)}, capture_output=True, text=True)
    assert (done.returncode, list(scratch.iterdir())) == (0, []), done.stderr


def test_a_failing_quantized_test_leaves_no_copy_of_the_model(lab, tf, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    source = lab.save(lambda x: {"y": tf.nn.relu(tf.pad(x, [[0, 0], [1, 1]], constant_values=-1e30) + 1)}, x=[1, 8])
    words = [*COMMAND, "diff", f"--tensorflow_model={source}", "--quantization=int8", f"--report_dir={tmp_path}/report"]
    done = subprocess.run(words, env=os.environ | {"TMPDIR": str(scratch)}, capture_output=True, text=True)
    assert (done.returncode, list(scratch.iterdir())) == (1, []), done.stdout + done.stderr


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_file_that_the_users_code_leaves_open_is_written(model, tmp_path, is_installed):
    code, log = tmp_path / "logging_rule.py", tmp_path / "log.txt"
    code.write_text(f"log = open({str(log)!r}, 'w')\ndef same(*_): return log.write('asked ') > 0\n")
    models = [f"--tflite_model={model}", f"--reference_tflite_model={model}"]
    words = [*COMMAND, "diff", *models, "--num_runs=2", "--compare=logging_rule:same"]
    words += [] if is_installed else [f"--py_srcs={code}"]
    done = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path if is_installed else None)
    assert done.returncode == 0 and "asked" in log.read_text(), done.stderr


@pytest.mark.parametrize("subcommand", SUBCOMMANDS)
def test_help_lists_each_public_flag_once_under_a_heading(cli, subcommand):
    flags = flag_tools.new_flags()
    importlib.import_module(f"tflite_testing._cli.{subcommand}").define_flags(flags)
    listed = []
    for section in flag_tools.describe(flags).split("\n\n"):
        heading, body = section.split(":\n", 1)
        listed += re.findall(r"--(\w+)" if heading == flag_tools.NO_EFFECT else r"(?m)^  --(\w+)", body)
    assert sorted(listed) == sorted(name for name in flags if flags[name].help != PRIVATE)
    assert flag_tools.describe(flags) in cli(subcommand, "--help").out


def test_help_groups_flags_by_the_table_and_ends_with_those_of_no_use(cli):
    *sections, other_names, no_effect = cli("diff", "--help").out.split("\n\n")
    assert any(section.startswith("Accuracy options:") and "  --min_accuracy\n" in section for section in sections)
    assert "--input_arrays" in other_names and "--dump_graphviz_dir" in no_effect
