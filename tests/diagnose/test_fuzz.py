"""`fuzz`, as a command. Its jobs fork, so it runs in a process of its own."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from on_host import compile_library

from tflite_testing._core.errors import RequestError
from tflite_testing._fuzz.findings_index import KnownNames

TESTS = Path(__file__).parents[1]
FUZZ = [sys.executable, "-m", "tflite_testing", "fuzz"]
FAULT = "delegate-mismatch-neg"


def fuzz(folder, *flags, **environment):
    command = [*FUZZ, f"--output_dir={folder}", *flags]
    ran = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=600)
    assert "Traceback" not in ran.stderr, ran.stderr
    return ran, json.loads((folder / "findings.json").read_text())


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """The flags for a delegate whose NEG is 1% too large."""
    library = compile_library(TESTS / "devices/negating_delegate.c", tmp_path_factory.mktemp("lib") / "libneg.so")
    return [f"--delegate={library}", "--delegate_options=gain=1.01", "--graphs=48"]


@pytest.fixture(scope="module")
def first_run(planted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "été 1"
    return folder, *fuzz(folder, *planted, "--jobs=2", XML_OUTPUT_FILE=str(folder.with_name("junit.xml")))


def test_a_planted_bug_is_found_once_and_shrunk_to_its_op(first_run):
    folder, ran, index = first_run
    (new,) = (one for one in index["faults"] if not one["known"])
    assert (ran.returncode, new["name"], new["ops"]) == (1, FAULT, ["NEG"])
    assert new["count"] > 1 and f"{new['count']} random graphs" in (folder / FAULT / "README.md").read_text()
    assert subprocess.run([sys.executable, folder / FAULT / "reproduce.py"], capture_output=True).returncode == 1
    assert folder.with_name("junit.xml").read_text().count("<failure") == 1


def test_known_faults_are_written_too_and_the_index_keeps_its_fields(first_run):
    folder, ran, index = first_run
    known = next(one for one in index["faults"] if one["known"])
    assert "Workaround:" in (folder / known["name"] / "README.md").read_text()
    assert index["graphs"] == sum(index["outcomes"].values()) == 48 and "NEG" in index["builtin_ops"]
    stored = json.loads((TESTS / "diagnose/findings_v1.json").read_text())
    assert stored.keys() <= index.keys() and stored["faults"][0].keys() <= known.keys()
    assert f"They covered {len(index['builtin_ops'])} builtin ops" in ran.stdout


def test_one_job_finds_the_same_and_a_listed_bug_passes(first_run, planted, tmp_path):
    (tmp_path / "known.txt").write_bytes(b"\xef\xbb\xbf# Ours\r\n  Delegate-Mismatch-NEG/ : a gain\r\ngone\r\n")
    ran, index = fuzz(tmp_path / "out", *planted, "--jobs=1", f"--known_faults={tmp_path / 'known.txt'}")
    assert ran.returncode == 0 and "no graph showed gone" in ran.stdout
    assert index["faults"] == [one | {"known": True} for one in first_run[2]["faults"]]
    before, after = files_in(first_run[0]), files_in(tmp_path / "out")
    assert {str(path) for path in before if before[path] != after[path]} == {"findings.json", f"{FAULT}/README.md"}


def test_a_stopped_run_keeps_its_findings(tmp_path):
    command = [*FUZZ, "--graphs=1000000", "--jobs=1", f"--output_dir={tmp_path}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as running:
        name = next(line for line in running.stdout if line.startswith("Graph ")).split()[-1]
        running.send_signal(signal.SIGINT)
        assert name in running.stdout.read() and running.wait() == 130
    assert not json.loads((tmp_path / "findings.json").read_text())["finished"]
    assert (tmp_path / name / "reproduce.py").exists()


def test_a_quantized_run_raises_no_false_alarm(tmp_path):
    ran, index = fuzz(tmp_path, "--graphs=16", "--quantization= INT8", "--jobs=1")
    assert ran.returncode == 0 and "QUANTIZE" in index["builtin_ops"], ran.stdout


def test_a_delegate_that_takes_nothing_is_vacuous(planted, tmp_path):
    ran, index = fuzz(tmp_path, planted[0], "--graphs=1", "--jobs=1")
    assert (ran.returncode, index["outcomes"]["refused"]) == (1, 1) and "FAIL (vacuous)" in ran.stdout


@pytest.mark.parametrize(
    ("flag", "words"),
    [("--graphs=0", "from 1 to"), ("--seed=-1", "from 0"), ("--quantization=int7", "int8"), ("--seed=1", "of yours")],
)
def test_a_wrong_request_loses_nothing(cli, tmp_path, flag, words):
    (tmp_path / "mine").mkdir()
    outcome = cli("fuzz", flag, f"--output_dir={tmp_path}")
    assert outcome.status == 2 and words in outcome.err and os.listdir(tmp_path) == ["mine"]


def test_a_line_that_is_no_name_is_refused(tmp_path):
    (tmp_path / "known.txt").write_text("gpu-*\n(NEG is wrong)\n")
    with pytest.raises(RequestError, match="line 2"):
        KnownNames([tmp_path / "known.txt"])


@pytest.mark.parametrize(
    "line", ["* {}: why", "- `{}` why", "1. {}: why", "12) {}: why", "\u2022\t{}: why", "- [x] **{}**: why"]
)
def test_a_list_item_accepts_only_the_bug_that_it_names(tmp_path, line):
    (tmp_path / "known.txt").write_text(line.format(FAULT), encoding="utf-8")
    known = KnownNames([tmp_path / "known.txt"])
    assert [known.reason(name) for name in (FAULT, f"{FAULT}-add", "crash-add")] == ["why", None, None]


@pytest.mark.parametrize("line", ["*", "*: all", "* * *", "**", "*-*", "- *e*: why"])
def test_a_pattern_for_everything_is_refused(tmp_path, line):
    (tmp_path / "known.txt").write_text(line)
    with pytest.raises(RequestError, match="almost any bug"):
        KnownNames([tmp_path / "known.txt"])


def test_a_new_run_keeps_the_users_notes(first_run, cli, tmp_path):
    folder = shutil.copytree(first_run[0], tmp_path / "out")
    report = (folder / FAULT / "README.md").read_bytes()
    (folder / FAULT / "README.md").write_bytes(b"Reported.\n" + report)
    before, outcome = files_in(folder), cli("fuzz", "--graphs=1", f"--output_dir={folder}")
    assert outcome.status == 2 and "README.md" in outcome.err and files_in(folder) == before
    (folder / FAULT / "README.md").write_bytes(report)
    (folder / FAULT / "notes.txt").write_text("mine")
    for _ in range(2):
        assert fuzz(folder, "--graphs=1", "--jobs=1")[0].returncode == 0
        assert files_in(folder / FAULT) == {Path("notes.txt"): b"mine"}


def test_another_tools_index_is_kept(cli, tmp_path):
    (tmp_path / "findings.json").write_text('{"faults": []}')
    assert cli("fuzz", "--graphs=1", f"--output_dir={tmp_path}").status == 2
    assert (tmp_path / "findings.json").read_text() == '{"faults": []}'


def test_the_manual_counts_the_kinds_of_op_and_the_graphs_have_them(tf):
    from tflite_testing._frameworks.tensorflow.random_graphs.op_table import KINDS, draw_graph

    assert f"of {len(KINDS)} kinds" in re.sub(r"\s", " ", (TESTS.parent / "docs/op_tests.md").read_text())
    graphs = [draw_graph(0, number) for number in range(400)]
    assert len({node.op for graph in graphs for node in graph.nodes}) >= 100
    assert any(one.is_dynamic for one in graphs) and any(len(one.outputs) > 1 for one in graphs)
    assert draw_graph(0, 7).identity() == graphs[7].identity() != draw_graph(1, 7).identity()
