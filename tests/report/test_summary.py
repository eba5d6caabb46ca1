"""`summary`, on reports that real tests wrote."""

import html.parser
import json
import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from editing import edited, scale_weights, weights
from lab import Lab

from tflite_testing import diff
from tflite_testing._cli.main import main
from tflite_testing._report.summary import Row, as_markdown, summarize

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


def test_one_table_with_the_failing_first_and_its_cause(cli, runs):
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
    assert "| dropped | default | builtin kernels | **missing (was pass)**" in out and "1 test from the base run" in out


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
    assert "| broken |  |  | **error** |  |  |  | The test wrote no report. error: labels: no such array |" in out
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


@pytest.fixture
def passing(runs):
    return json.loads((runs / "new/net/report.json").read_text())


def summary_of(cli, folder, report):
    (folder / "report.json").write_text(json.dumps(report))
    return cli("summary", folder)


def test_a_command_that_ends_without_a_verdict_is_an_error(cli, runs, passing, tmp_path):
    model = runs / "model.tflite"
    (tmp_path / "killer.py").write_text("import os\nos.kill(os.getpid(), 9)\n")
    for name in ("diff", "flag", "killed", "python", "tune", "fine"):
        shutil.copytree(runs / "new/net", tmp_path / name)
    assert cli("diff", "--tflite_model=missing.tflite", f"--report_dir={tmp_path / 'diff'}").status == 2
    assert cli("diff", "--no_such_flag", "--report_dir", tmp_path / "flag").status == 2
    assert cli("diff", "--seed=-1", f"--report_dir={tmp_path / 'first run'}").status == 2
    assert cli("tune", f"--report_dir={tmp_path / 'tune'}").status == 2
    with pytest.raises(ValueError, match="no argument"):
        diff(report_dir=tmp_path / "python", no_such_keyword=1)
    flags = [f"--tflite_model={model}", f"--py_srcs={tmp_path / 'killer.py'}", "--compare=killer:same"]
    command = [sys.executable, "-m", "tflite_testing", "diff", *flags, f"--report_dir={tmp_path / 'killed'}"]
    assert subprocess.run(command).returncode == -9
    out = cli("summary", tmp_path).out
    assert out.startswith("7 checks: 6 failed, 1 passed.") and out.count("**error**") == 6
    assert "| flag |  |  | **error** |  |  |  | No verdict. There is no flag --no_such_flag." in out
    assert cli("diff", f"--tflite_model={model}", "--num_runs=2", f"--report_dir={tmp_path / 'killed'}").status == 0
    assert "error" not in cli("summary", tmp_path / "killed").out


def test_a_pass_in_a_copy_of_bazels_logs_is_unconfirmed_but_can_be_compared_with(cli, runs, tmp_path):
    shutil.copytree(runs / "new/net", tmp_path / "net/test.outputs")
    out = cli("summary", tmp_path).out
    assert out.startswith("1 check: 1 unconfirmed.") and "--build_event_json_file" in out
    assert "| pass |" in cli("summary", runs / "new/net", f"--against={tmp_path}").out


@pytest.mark.parametrize(
    "damage",
    [
        lambda report: report.update(verdict="great"),
        lambda report: report.update(verdict="fail", passed=False),
        lambda report: report.update(verdict="expected failure"),
        lambda report: report.update(passed=False),
        lambda report: report.update(name=7),
        lambda report: report.update(version="1"),
        lambda report: report.update(runs=[]),
        lambda report: report.update(runs={}),
        lambda report: report.update(model_bytes="large"),
        lambda report: report.update(model_bytes=10**400),
        lambda report: report.update(caveats="one"),
        lambda report: report.update(findings=[{"kind": "run", "message": "It crashed."}]),
        lambda report: report.pop("format"),
        lambda report: report.pop("findings"),
        lambda report: report["runs"][0].update(outputs=[]),
        lambda report: report["runs"][0].update(delegate=None),
        lambda report: report["runs"][0]["outputs"][0].update(verdict="mismatch"),
        lambda report: report["runs"][0]["outputs"][0].update(sqnr_db=float("nan")),
        lambda report: report["runs"][0]["outputs"][0].update(sqnr_db="NaN"),
        lambda report: report["runs"][0]["outputs"][0]["accuracy"].update(model=None),
    ],
)
def test_a_malformed_report_is_refused(cli, passing, tmp_path, damage):
    damage(passing)
    outcome = summary_of(cli, tmp_path, passing)
    assert (outcome.status, outcome.out) == (2, "") and "report.json is damaged" in outcome.err


def test_no_damage_to_a_zip_ends_in_a_traceback(cli, passing, tmp_path):
    (packed := tmp_path / "test.outputs/outputs.zip").parent.mkdir()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("report.json", json.dumps(passing))
    whole = packed.read_bytes()
    for position in [*range(60), *range(len(whole) - 80, len(whole))]:
        packed.write_bytes(whole[:position] + bytes([whole[position] ^ 0x41]) + whole[position + 1 :])
        assert cli("summary", tmp_path).status in (0, 2)
    packed.write_bytes(whole[:-30])
    assert "outputs.zip is damaged" in cli("summary", tmp_path).err


def test_caveats_stand_in_their_row(cli, passing, tmp_path):
    out = summary_of(cli, tmp_path, passing | {"caveats": ["calibrated on synthetic samples", "another"]}).out
    assert out.rstrip().endswith("| Caveat: calibrated on synthetic samples. Caveat: another. |")


def test_github_links_nothing_in_a_name(cli, passing, tmp_path):
    words = ["@name", "#12", "gh-12", "a/b#1", "net_0a1b2c3d", "https://a.example", "www.a.example", ":tada:"]
    out = summary_of(cli, tmp_path, passing | {"name": " ".join([*words, "@a|`b", "//m:net_v2"])}).out
    assert f"| {' '.join(f'`{word}`' for word in words)} `` @a\\|`b `` //m:net_v2 |" in out


def test_contracts_have_rows_with_their_costs_and_changes(cli, tmp_path):
    models = Path(__file__).parents[1] / "inspect/samples"
    flags = ["--test_label=fits", "--max_arena_bytes=99999", "--max_size_bytes=5000"]
    for side, model in (("old", "small_conv_int8"), ("new", "small_conv")):
        cli("contract", models / f"{model}.tflite", *flags, f"--report_dir={tmp_path / side / 'fits'}")
    shutil.copytree(tmp_path / "old/fits", tmp_path / "new/broken")
    assert cli("contract", "absent.tflite", "--fully_quantized", f"--report_dir={tmp_path / 'new/broken'}").status == 2
    headline, _, headings, _, broken, fits = cli(
        "summary", tmp_path / "new", f"--against={tmp_path / 'old'}"
    ).out.splitlines()
    assert headline == "2 checks: 2 failed." and headings.endswith("| Accuracy | Arena | Cause |")
    assert broken.startswith("| absent.tflite | contract |  | **error (new)** |")
    *_, verdict, size, _, _, arena, cause, _ = map(str.strip, fits.split("|"))
    assert (verdict, size) == ("**fail (was pass)**", "7.5 kB (+94.5%)") and cause.startswith("max_size_bytes: the")
    assert re.fullmatch(r"[\d.]+ kB \([+-][\d.]+%\)", arena)


def test_a_contract_report_of_version_1_opens_unless_it_contradicts_itself(cli, tmp_path):
    report = json.loads(VERSION_1.with_name("contract_v1.json").read_text())
    (path := tmp_path / "contract.json").write_text(json.dumps(report))
    assert "| Arena | Instructions | Heap | Cause |" in cli("summary", tmp_path).out
    for damage in ({"checks": []}, {"checks": [report["checks"][0] | {"passed": False}]}, {"name": 1}):
        path.write_text(json.dumps(report | damage))
        assert "contract.json is damaged" in cli("summary", tmp_path).err
    path.write_text("{}")
    assert "did not write" in cli("contract", "m.tflite", f"--report_dir={tmp_path}").err and path.read_text() == "{}"


def test_a_language_models_report_of_version_1_has_a_row_for_each_recipe(cli, tmp_path):
    report = json.loads(VERSION_1.with_name("llm_v1.json").read_text())
    for side in ("old", "new"):
        (path := tmp_path / side / "chat/llm.json").parent.mkdir(parents=True)
        path.write_text(json.dumps(report))
        report["models"][1]["quality"]["perplexity"] += 2
    lines = cli("summary", tmp_path / "new", f"--against={tmp_path / 'old'}").out.splitlines()
    assert lines[0] == "2 checks: 2 passed."
    assert re.match(r"\| chat \| dynamic_wi8_afp32 \| xnnpack \| pass \| .*B \|  \| perplexity .* \(\+2\) \|", lines[4])
    assert lines[5].startswith("| chat | float | xnnpack | pass |")
    finding = {"kind": "mismatch", "message": "Wrong."}
    for damage in ({"models": []}, {"verdict": "fail"}, {"models": [report["models"][0] | {"findings": [finding]}]}):
        path.write_text(json.dumps(report | damage))
        assert "llm.json is damaged" in cli("summary", tmp_path / "new").err


def test_instructions_and_ops_on_the_cpu_show_their_change(cli, passing, tmp_path):
    for side, instructions, delegated in (("old", 1000, 9), ("new", 1030, 7)):
        run = passing["runs"][0] | {"total_ops": 9, "delegated_ops": delegated}
        runs = [run | {"delegate": "arm64", "device": {"instructions": instructions}}, run | {"delegate": "gpu"}]
        (tmp_path / side).mkdir()
        summary_of(cli, tmp_path / side, passing | {"runs": runs})
    *_, on_arm, on_gpu = cli("summary", tmp_path / "new", f"--against={tmp_path / 'old'}").out.splitlines()
    assert on_arm.endswith("| 1,030 (+3.0%) |  |  |") and on_gpu.endswith("|  | 2 (+2) |  |")


@pytest.mark.parametrize("failures", [3, 900])
def test_it_fits_in_a_comment_with_failures_and_changes_first(failures):
    earlier = [Row(f"//模型:{'é' * 60}_{number}", verdict="pass", size=1000) for number in range(2000)]
    rows = [Row(f"failing_{number}" + "*" * 9999 * (number == 0), cause="why " * 99) for number in range(failures)]
    rows += [*earlier[1:-1], replace(earlier[-1], size=2000)]
    text = as_markdown(summarize(rows, earlier, ["A note."]))
    assert 64_000 < len(text.encode()) < 65_536 and text.endswith("A note.")
    shown, left_out = text.count("\n|") - 2, re.search(r"comment: ([\d,]+) rows\. (.*?\.)", text)
    assert shown + int(left_out[1].replace(",", "")) == 2000 + failures
    if failures == 3:
        assert "missing" in text.splitlines()[7] and "+100.0%" in text.splitlines()[8] and "all passed" in left_out[2]
    else:
        assert left_out[2] == f"**{901 - shown} of them did not pass."
