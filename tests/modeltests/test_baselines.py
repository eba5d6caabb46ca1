"""Baselines: what they record, what fails against them, and what an update keeps."""

import json
import subprocess
import sys

import pytest

import tflite_testing
from tflite_testing._check.baseline import Baseline
from tflite_testing._core.errors import RequestError


def test_a_worse_retraining_is_put_down_to_the_source_and_an_update_shows_both_figures(gate, baseline):
    flag = f"--baseline={baseline}"
    old = gate("good_int8", flag, "--update_baseline", "--test_label=//m:t_a", "--test_suffix=a").report["runs"][0]
    stored = json.loads(baseline.read_text())
    stored["tests"]["a"]["serving_default/scores"]["sqnr_db"] += 2
    baseline.write_text(json.dumps(stored))

    outcome = gate("retrained_int8", flag, "--test_label=//m:t_a", "--test_suffix=a", diagnose=True)
    was, now = (run["outputs"][0]["accuracy"]["model"] for run in (old, outcome.report["runs"][0]))
    assert outcome.status == 1 and now < was - 0.1
    (finding,) = outcome.report["runs"][0]["findings"]
    assert f"top1 is {now:.2%} (baseline: {was:.2%}" in finding["message"] and "sqnr_db is" in finding["message"]
    assert "The reference itself scores" in finding["message"] and outcome.report["runs"][0]["diagnosis"] is None

    updated = gate("retrained_int8", flag, "--update_baseline", "--test_label=//m:t_a", "--test_suffix=a")
    assert f"top1 was {was:.2%}, and is now {now:.2%}" in updated.out


def test_a_worse_quantization_is_not_put_down_to_the_source(gate, baseline):
    gate("good_int8", f"--baseline={baseline}", "--update_baseline")
    outcome = gate("good_ruined", f"--baseline={baseline}", diagnose=True)
    assert outcome.status == 1 and "top1 is" in outcome.out and "The reference itself" not in outcome.out
    assert outcome.report["runs"][0]["diagnosis"]["cause"] == "quantization"


@pytest.mark.parametrize(
    ("model", "flags", "labels"),
    [("good_int8", [], False), ("good_int8", ["--atol=9"], True), ("good_float", [], True)],
    ids=["no_labels", "another_rule", "not_quantized"],
)
def test_a_recorded_figure_that_cannot_be_checked_fails(gate, baseline, model, flags, labels):
    gate("good_int8", f"--baseline={baseline}", "--update_baseline")
    outcome = gate(model, f"--baseline={baseline}", *flags, labels=labels)
    assert (outcome.status, [finding["kind"] for finding in outcome.report["runs"][0]["findings"]]) == (1, ["vacuous"])


def test_a_broken_accuracy_limit_is_a_mismatch_though_the_baseline_lacks_the_accuracy(gate, baseline):
    flags = f"--baseline={baseline}", "--min_sqnr_db=0.5", "--noaudit", "--test_label=//m:t_a", "--test_suffix=a"
    assert gate("good_ruined", *flags, "--update_baseline", labels=False).status == 0
    outcome = gate("good_ruined", *flags, "--max_accuracy_drop=0.01")
    assert outcome.status == 1 and outcome.report["runs"][0]["findings"][0]["phase"] == "accuracy"


def test_a_failing_run_records_nothing(gate, baseline):
    assert gate("good_ruined", f"--baseline={baseline}", "--update_baseline").status == 1
    assert not baseline.exists()
    gate("good_int8", f"--baseline={baseline}", "--update_baseline")
    before = baseline.read_bytes()
    outcome = gate("good_int8", f"--baseline={baseline}", "--update_baseline", "--min_sqnr_db=90")
    assert (outcome.status, baseline.read_bytes()) == (1, before) and "was not updated" in outcome.out


def test_two_models_share_a_baseline(gate, baseline):
    for model in ("good_int8", "retrained_int8"):
        assert gate(model, f"--baseline={baseline}", "--update_baseline").status == 0
    for model in ("good_int8", "retrained_int8"):
        outcome = gate(model, f"--baseline={baseline}")
        accuracy = outcome.report["runs"][0]["outputs"][0]["accuracy"]["model"]
        assert outcome.status == 0 and f"The baseline for top1 is {accuracy:.2%}" in outcome.out
    third = gate("good_clipped", f"--baseline={baseline}")
    assert third.status == 2 and "has no entry for" in third.err


def test_models_in_memory_go_by_their_pytest_test_and_a_model_by_its_data_too(files, baseline, monkeypatch, tf):
    for test, model, data in (("a", "good", "data"), ("b", "retrained", "data"), ("b", "retrained", "other_data")):
        monkeypatch.setenv("PYTEST_CURRENT_TEST", f"test_models.py::test_{test} (call)")
        models = {
            "tflite_model": files[f"{model}_int8"].read_bytes(),
            "reference_tflite_model": files[f"{model}_float"],
        }
        assert tflite_testing.diff(**models, input_data=files[data], baseline=baseline, update_baseline=True)
    assert len(json.loads(baseline.read_text())["other_models"]) == 2


def test_another_macro_does_not_pass_on_the_figures_of_the_first(gate, baseline):
    flags = f"--baseline={baseline}", "--test_suffix=default"
    gate("good_int8", *flags, "--test_label=//m:a_default", "--update_baseline")
    assert gate("good_int8", *flags, "--test_label=//m:b_default").status == 2


UPDATER = """
import pathlib, sys
from tflite_testing._check.baseline import Baseline
baseline = Baseline(pathlib.Path(sys.argv[1]), "model", True, "")
print(flush=True), sys.stdin.read()
for number in range(25):
    baseline.update({f"{sys.argv[2]}{number}": {"key/y": {"sqnr_db": 30}}})
"""


def test_updates_at_the_same_time_lose_no_entry(baseline):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    updaters = [subprocess.Popen([sys.executable, "-c", UPDATER, baseline, name], **pipes) for name in "abc"]
    for updater in updaters:
        updater.stdout.readline()
    for updater in updaters:
        updater.stdin.close()
    assert [updater.wait() for updater in updaters] == [0, 0, 0]
    assert len(json.loads(baseline.read_text())["tests"]) == 75
    assert list(baseline.parent.iterdir()) == [baseline]


def test_a_baseline_of_version_2_is_taken_over_by_its_own_model_only(baseline):
    tests = {name: {"key/y": {"sqnr_db": 30.0}} for name in ("default", "default_xnnpack")}
    baseline.write_text(json.dumps({"version": 2, "tests": tests}))
    Baseline(baseline, "another", False, "").update({"default": {"key/y": {"mae": 9.0}}})
    assert Baseline(baseline, "own", False, "").figures("default") == tests["default"]
    Baseline(baseline, "own", False, "").update({"default": {"key/y": {"sqnr_db": 31.0}}})
    assert json.loads(baseline.read_text()) == {
        "version": 3,
        "model": "own",
        "tests": tests | {"default": {"key/y": {"sqnr_db": 31.0}}},
        "version_2_tests": ["default_xnnpack"],
        "other_models": {"another": {"default": {"key/y": {"mae": 9.0}}}},
    }


@pytest.mark.parametrize(
    "text",
    [
        *("[]", "3", "{}", '{"version": "2", "tests": {}}', '{"version": 0, "tests": {}}', "[" * 100_000),
        '{"version": 2, "tests": []}',
        '{"version": 2, "tests": {}, "plain_tests": "default"}',
        '{"version": 3, "tests": {}, "model": 1}',
        *(
            '{"version": 2, "tests": {"default": {"key/y": {"sqnr_db": VALUE}}}}'.replace("VALUE", value)
            for value in ("NaN", "-Infinity", "null", "true", '"30"', "9" * 400)
        ),
    ],
    ids=lambda text: text[-24:],
)
def test_a_malformed_baseline_is_refused(baseline, text):
    baseline.write_text(text)
    with pytest.raises(RequestError, match="is not a baseline"):
        Baseline(baseline, "model", True, "")
