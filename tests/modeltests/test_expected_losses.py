"""An expected failure accepts a loss of quality or accuracy only down to its bound."""

import ast

import pytest
from editing import edited, rescale, scale_weights

from tflite_testing._core.errors import RequestError
from tflite_testing._core.findings import Bound
from tflite_testing._options.notations import parse_expected_failure


def entry_to_paste(outcome):
    return ast.literal_eval(outcome.out.partition("expected_failures = ")[2].splitlines()[0])["default"]


@pytest.mark.parametrize(
    "limits",
    [
        ["--max_accuracy_drop=0", "--min_sqnr_db=-50"],
        ["--min_sqnr_db=50"],
        ["--atol=0.001"],
        ["--top_k=1", "--max_mismatch_fraction=0"],
    ],
    ids=["accuracy", "sqnr", "tolerance", "agreement"],
)
def test_a_pasted_expected_failure_accepts_the_same_loss_and_no_greater(gate, limits):
    labels = limits[0].startswith("--max_accuracy_drop")
    entry = entry_to_paste(gate("good_clipped", *limits, "--test_suffix=default", labels=labels))
    assert gate("good_clipped", *limits, f"--expected_failure={entry}", labels=labels).status == 0
    worse = gate("good_ruined", *limits, f"--expected_failure={entry}", labels=labels)
    assert (worse.status, worse.report["verdict"]) == (1, "fail")
    assert any(finding["phase"] == "bound" for finding in worse.report["runs"][0]["findings"])


def test_an_entry_without_a_bound_accepts_only_a_near_miss(gate):
    output = gate("good_clipped", "--min_sqnr_db=-50").report["runs"][0]["outputs"][0]
    entry, drop = "--expected_failure=mismatch: known", output["accuracy"]["reference"] - output["accuracy"]["model"]
    assert drop > 0.03
    for margin, status in ((0.01, 0), (0.03, 1)):
        assert gate("good_clipped", "--min_sqnr_db=-50", f"--max_accuracy_drop={drop - margin}", entry).status == status
    for margin, status in ((2, 0), (4, 1)):
        assert gate("good_clipped", f"--min_sqnr_db={output['sqnr_db'] + margin}", entry, labels=False).status == status


def test_a_baseline_bounds_an_entry_that_states_no_bound(gate, baseline):
    flags = f"--baseline={baseline}", "--min_sqnr_db=50", "--expected_failure=mismatch: known"
    assert gate("good_clipped", *flags, "--update_baseline").status == 0
    assert [gate(model, *flags).status for model in ("good_clipped", "good_ruined")] == [0, 1]


def test_an_entry_with_bounds_accepts_a_bug_only_if_it_says_so(lab, files, gate):
    wrong_int8, _ = edited(files["good_int8"], "FULLY_CONNECTED", 0, rescale(1.05))
    wrong_float, _ = edited(files["good_float"], "FULLY_CONNECTED", 0, scale_weights(1.05))
    flags = f"--reference_tflite_model={files['good_float']}", f"--input_data={files['data']}", "--labels=y"
    for model in (wrong_int8, wrong_float):
        loss = lab.diff(None, *flags, "--expected_failure=mismatch(scores top1>=0.5 sqnr_db>=5): rounding", model=model)
        assert loss.status == 1
        entry = entry_to_paste(lab.diff(None, *flags, "--test_suffix=default", model=model))
        assert "bugs<=1" in entry and lab.diff(None, *flags, f"--expected_failure={entry}", model=model).status == 0


def test_without_a_limit_the_accuracy_must_stay_near_the_references(lab, files):
    flags = f"--reference_tflite_model={files['good_float']}", f"--input_data={files['data']}", "--labels=y"
    assert lab.diff(None, *flags, "--expected_failure=mismatch: known", model=files["retrained_float"]).status == 1


def test_a_bound_on_accuracy_needs_labels(gate):
    entry = "--expected_failure=mismatch(scores sqnr_db>=-50 top1>=1%): known"
    assert [gate("good_ruined", entry, labels=labels).status for labels in (True, False)] == [0, 1]


def test_bounds_as_people_type_them():
    entry = parse_expected_failure("Mismatch ( sqnr_db > -3, a:0  Top-1 >= 95% , mae<=2, b agreement=0.5): why (so)")
    assert (entry.outputs, entry.reason) == (("a", "b"), "why (so)")
    assert entry.bounds == (
        Bound(None, "sqnr_db", -3),
        Bound("a", "top1", 0.95),
        Bound("a", "mae", 2),
        Bound("b", "agreement", 0.5),
    )


@pytest.mark.parametrize("bound", ["sqnr>=3", "sqnr_db<=3", "mae>=3", "top1>=95", "top1>=nan", "top1>="])
def test_a_wrong_bound_is_refused(bound):
    with pytest.raises(RequestError, match="expected_failures"):
        parse_expected_failure(f"mismatch(y {bound}): why")
