"""`summary`, on reports that real tests wrote."""

import html.parser
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from editing import edited, scale_weights, weights
from lab import Lab

from tflite_testing._cli.main import main

HOSTILE = "<b>a|b</b> [x](y) `z` _w_\nnext"
VERSION_1 = Path(__file__).with_name("samples") / "report_v1.json"


@pytest.fixture(scope="module")
def runs(tf, tmp_path_factory):
    """Two runs of the test `net`: in float, and then in int8. The second has a red test too, packed as Bazel does."""
    lab = Lab(tf, None, tmp_path_factory.mktemp("runs"))
    source, x = lab.save(lambda x: {"y": tf.tanh(x @ weights(64, 64))}, x=[1, 64]), weights(30, 64) * 5
    np.savez(data := lab.folder / "data.npz", x=x, truth=(x @ weights(64, 64)).argmax(1))
    model = lab.folder / "model.tflite"
    assert main(["convert", f"--tensorflow_model={source}", f"--output_file={model}"]) == 0
    wrong, _ = edited(model, "FULLY_CONNECTED", 0, scale_weights(1.1))
    shared = ["diff", f"--tensorflow_model={source}", f"--input_data={data}", "--labels=truth", "--delegate=none"]
    for folder, name, flag in (
        ("old/net", "net", f"--tflite_model={model}"),
        ("old/dropped", "dropped", f"--tflite_model={model}"),
        ("new/net", "net", "--quantization=dynamic"),
        ("packed", HOSTILE, f"--tflite_model={wrong}"),
    ):
        main([*shared, flag, f"--test_label={name}", f"--report_dir={lab.folder / folder}"])
    (outputs := lab.folder / "new/red/test.outputs").mkdir(parents=True)
    with zipfile.ZipFile(outputs / "outputs.zip", "w") as archive:
        archive.write(lab.folder / "packed/report.json", "report.json")
    return lab.folder


def test_one_table_with_the_red_first_and_its_cause(cli, runs):
    headline, _, _, _, red, green = cli("summary", runs / "new").out.splitlines()
    report = json.loads((runs / "new/net/report.json").read_text())
    output = report["runs"][0]["outputs"][0]
    assert headline == "2 checks: 1 failed, 1 passed."
    assert green == (
        f"| net | default | builtin kernels | pass | {report['model_bytes'] / 1000:.1f} kB | {output['sqnr_db']:.1f} "
        f"| top1 {output['accuracy']['model']:.2%}, reference 100.00% |  |"
    )
    assert red.startswith(r"| \<b\>a\|b\</b\> \[x\](y) \`z\` \_w\_ next | default | builtin kernels | **fail** |")
    assert "| conversion, at Op#0 FULLY_CONNECTED" in red


def test_against_another_run(cli, runs):
    out = cli("summary", runs / "new", f"--against={runs / 'old'}").out
    sizes = [json.loads((runs / side / "net/report.json").read_text())["model_bytes"] for side in ("new", "old")]
    assert f"kB ({sizes[0] / sizes[1] - 1:+.1%})" in out and "**fail (new)**" in out
    assert "| dropped | default | builtin kernels | **gone (was pass)**" in out and "1 of the other run's" in out


def test_users_text_stays_text_in_html(cli, runs):
    parser, tags, texts = html.parser.HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda name, _: tags.add(name), texts.append
    parser.feed(cli("summary", runs / "new", "--format= HTML").out)
    assert HOSTILE in texts and "table" in tags and "b" not in tags


def test_a_report_of_version_1_and_tests_that_left_none(cli, tmp_path):
    for name in ("first", "second", "broken", "foreign", "sound"):
        (tmp_path / name).mkdir()
    for name in ("first", "second"):
        shutil.copy(VERSION_1, tmp_path / name / "report.json")
    (tmp_path / "foreign/report.json").write_text("[1]")
    (tmp_path / "sound/test.xml").write_text("<testsuites><testcase/></testsuites>")
    (tmp_path / "broken/test.xml").write_text('<testsuites><testcase><error message="exit 2"/></testcase></testsuites>')
    (tmp_path / "broken/test.log").write_text("Executing\nerror: labels: no such array\n")
    out, report = cli("summary", tmp_path).out, json.loads(VERSION_1.read_text())
    assert "| broken |  |  | **error** |  |  |  | It left no report. error: labels: no such array |" in out
    assert out.count(" (first) |") == out.count(" (second) |") == len(report["runs"]) and "sound" not in out


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "There is no report.json under"),
        ('{"format": "tflite-testing report", "ver', "report.json is damaged"),
        ('{"format": "tflite-testing report", "version": 99}', "from a later release"),
    ],
)
def test_what_cannot_be_read_is_never_left_out(cli, tmp_path, content, words):
    if content:
        (tmp_path / "report.json").write_text(content)
    outcome = cli("summary", tmp_path)
    assert (outcome.status, outcome.out) == (2, "") and words in outcome.err
