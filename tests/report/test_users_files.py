"""A model test replaces only the files that it wrote, and none that it reads."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from graph_text import one_op_graph

from tflite_testing._core.bazel_protocol import remove_old_junit
from tflite_testing._core.errors import RequestError
from tflite_testing._report.junit import JunitCase, junit_xml


@pytest.fixture
def diff(lab):
    right, wrong = (lab.convert(lab.save(lambda x, f=f: {"y": f(x)}, x=[4])) for f in (lab.tf.tanh, lab.tf.sin))
    (lab.folder / "report").mkdir()

    def run(passes, *flags):
        models = [f"--reference_tflite_model={right}", f"--tflite_model={right if passes else wrong}"]
        shared = ["--num_runs=3", "--delegate=none", "--nodiagnose", f"--report_dir={lab.folder / 'report'}"]
        return lab.cli("diff", *models, *shared, *flags)

    return run


def test_another_tools_reports_are_kept_and_an_earlier_releases_is_replaced(diff, tmp_path):
    for name in ("report.json", "report.html", "no_verdict.json"):
        (path := tmp_path / "report" / name).write_text('{"coverage": 91}')
        for flags in ((), ("--no_such_flag",)):
            outcome = diff(True, *flags)
            assert outcome.status == 2 and "did not write" in outcome.err and path.read_text() == '{"coverage": 91}'
        path.unlink()
    shutil.copy(Path(__file__).with_name("samples") / "report_v1.json", tmp_path / "report/report.json")
    assert [diff(passes).status for passes in (True, False, True)] == [0, 1, 0]


def test_files_of_the_users_that_are_named_like_evidence_are_kept(diff, tmp_path):
    np.savez(sample := tmp_path / "report/failing_sample.npz", mine=np.arange(3))
    (log := tmp_path / "report/conversion.log").write_text("mine")
    assert diff(True).status == 0
    saved = re.search(r"--replay=(\S+)", diff(False).out)[1]
    assert list(np.load(sample)) == ["mine"] and log.read_text() == "mine" and "x" in np.load(saved)


@pytest.mark.parametrize("flag", ["replay", "input_data"])
def test_a_failing_sample_that_is_read_is_not_written_over(diff, tmp_path, flag):
    assert diff(False).status == 1
    before = (sample := tmp_path / "report/failing_sample.npz").stat()
    assert diff(False, f"--{flag}={sample}").status == 1
    assert (sample.stat().st_ino, sample.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_the_log_of_an_earlier_conversion_goes_with_its_report(cli, diff, tmp_path):
    (source := tmp_path / "erf.pbtxt").write_text(one_op_graph("Erf"))
    assert cli("diff", f"--tensorflow_model={source}", f"--report_dir={tmp_path / 'report'}").status == 1
    assert (tmp_path / "report/conversion.log").exists()
    assert diff(True).status == 0 and not (tmp_path / "report/conversion.log").exists()


def test_only_a_junit_file_of_ours_is_withdrawn(tmp_path):
    path = tmp_path / "test.xml"
    for content in ("notes", '<testsuites><testsuite name="pytest" tests="0" time="1.5"/></testsuites>'):
        path.write_text(content)
        with pytest.raises(RequestError, match="did not write"):
            remove_old_junit(path)
        assert path.read_text() == content
    path.write_bytes(junit_xml("suite", [JunitCase("case", failure="why")]))
    remove_old_junit(path)
    assert not path.exists()


def test_a_failed_conversion_keeps_the_users_log(cli, tmp_path):
    (source := tmp_path / "erf.pbtxt").write_text(one_op_graph("Erf"))
    (log := tmp_path / "conversion.log").write_text("mine")
    for _ in range(2):
        outcome = cli("diff", f"--tensorflow_model={source}", f"--report_dir={tmp_path}")
        assert "Erf" in Path(re.search("The whole log is in (.*)", outcome.out)[1]).read_text()
        assert log.read_text() == "mine"


@pytest.mark.parametrize("command", ["diff", "fuzz", "contract", "run", "summary", "--help"])
def test_no_command_removes_a_file_that_xml_output_file_names(cli, tmp_path, monkeypatch, command):
    (path := tmp_path / "notes.xml").write_text("mine")
    monkeypatch.setenv("XML_OUTPUT_FILE", str(path))
    cli(command, "--no_such_flag")
    assert path.read_text() == "mine"
