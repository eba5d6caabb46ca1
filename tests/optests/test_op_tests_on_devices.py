"""`run --device`, on the real runtimes."""

import pytest
from archives import HERE

from tflite_testing._cli.main import main
from tflite_testing._core.errors import RequestError
from tflite_testing.op_test import KnownFailure


@pytest.fixture(scope="module")
def run(tf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("on_devices")
    sets = f"--op_test_files={HERE / 'sets/on_devices.py'}"
    assert main(["generate", str(folder), sets, "--conversion_modes=default", "--jobs=1"]) == 0
    return lambda cli, stems, *flags: cli(
        "run", *(folder / f"{stem}.zip" for stem in stems.split()), "--jobs=1", *flags
    )


def test_each_device_has_its_own_totals_and_takes_no_twin(cli, run):
    outcome = run(cli, "dense dense_xnnpack", "--device=gpu_fp16,micro,arm64", "--forms=Float, int8")
    assert outcome.status == 0, outcome.text
    for device in ("gpu_fp16", "micro", "arm64"):
        assert f"PASS dense.zip on {device}: 2 of 2 cases passed" in outcome.out
    assert "llvmpipe" in outcome.out and "computed in float16" in outcome.out


def test_a_refused_case_is_counted_with_its_reason(cli, run):
    outcome = run(cli, "dense diagonal", "--device=micro")
    assert outcome.status == 0 and "2 of 4 cases passed, 2 unsupported" in outcome.out, outcome.text
    assert "Unsupported in 1 case: MATRIX_DIAG: it has no such op" in outcome.out


@pytest.mark.parametrize("device", ["gpu", "micro"])
def test_a_run_in_which_the_device_takes_no_whole_case_fails(cli, run, device):
    outcome = run(cli, "diagonal", f"--device={device}")
    assert outcome.status == 1 and "Nothing ran" in outcome.out and "MATRIX_DIAG" in outcome.out
    foreseen = run(cli, "no_diagonal", f"--device={device}")
    assert foreseen.status == 0 and "SKIPPED no_diagonal.zip" in foreseen.out


def test_a_shard_of_refused_cases_is_no_failure(cli, run, monkeypatch):
    monkeypatch.setenv("TEST_TOTAL_SHARDS", "4")
    assert run(cli, "diagonal dense", "--device=micro").status == 0
    assert run(cli, "diagonal", "--device=micro").status == 1


@pytest.mark.parametrize(
    ("stem", "flag", "status", "words"),
    [
        ("wrong_on_micro", "--device=micro", 0, "1 failed as expected"),
        ("wrong_on_micro", "--device=gpu", 1, "mismatch on gpu"),
        ("wrong_on_micro", "--delegate=none", 1, "mismatch"),
        ("stale_on_micro", "--device=micro", 1, "passes. Narrow its pattern or remove it"),
        ("wrong_on_host", "--device=micro", 0, "1 of 2 cases passed, 1 failed as expected"),
    ],
)
def test_a_known_failure_holds_for_its_device(cli, run, stem, flag, status, words):
    outcome = run(cli, stem, flag)
    assert outcome.status == status and words in outcome.out, outcome.text


def test_a_machine_that_cannot_be_reached_is_no_finding(cli, run):
    assert run(cli, "dense", "--device_command=false").status == 2


def test_a_form_that_selects_nothing_is_an_error(cli, run):
    outcome = run(cli, "diagonal", "--forms=int8")
    assert outcome.status == 2 and "No case of the form int8" in outcome.err


@pytest.mark.parametrize(
    ("symptom", "fields", "words"),
    [
        ("refused", {}, "needs a device"),
        ("run", {"device": "xnnpack"}, "as `delegate`"),
        ("convert", {"device": "gpu"}, "names a device"),
    ],
)
def test_a_wrong_entry(symptom, fields, words):
    with pytest.raises(RequestError, match=words):
        KnownFailure("add", symptom, "why", **fields)
