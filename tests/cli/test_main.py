import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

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
def long_comparison(cli, tmp_path):
    model = tmp_path / "model.tflite"
    assert cli("convert", f"--tensorflow_model={MULTI_ADD}", f"--output_file={model}").status == 0
    (tmp_path / "scratch").mkdir()
    words = [*COMMAND, "diff", f"--tflite_model={model}", f"--reference_tflite_model={model}", "--num_runs=100000"]
    return words, os.environ | {"TMPDIR": str(tmp_path / "scratch")}, tmp_path / "scratch"


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_file_and_no_process(long_comparison, interruption):
    words, environment, scratch = long_comparison
    process = subprocess.Popen(
        words,
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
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
