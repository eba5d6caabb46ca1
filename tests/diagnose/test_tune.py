"""`tune`."""

import ast
import gc
import json
import re
import shlex
import weakref

import numpy as np
import pytest
from editing import weights

from tflite_testing._tune.candidate import Candidate


@pytest.fixture
def tune(lab):
    def run(source, *flags):
        path = lab.folder / "new folder/tuned.tflite"
        flags = (f"--output_file={path}", "--num_runs=20", "--synthetic_calibration", *flags)
        outcome = lab.cli("tune", f"--tensorflow_model={source}", *flags)
        assert "Traceback" not in outcome.text, outcome.text
        assert path.exists() == (outcome.status == 0), outcome.text
        outcome.model = path
        rows = re.findall(r"^ +([\d,]+) .* (met|missed) +(.*)$", outcome.out, re.MULTILINE)
        outcome.rows = [(int(size.replace(",", "")), verdict, title) for size, verdict, title in rows]
        outcome.keywords = {
            name: ast.literal_eval(value)
            for name, value in re.findall(r"^    (\w+) = (.*),$", outcome.out, re.MULTILINE)
        }
        outcome.flags = [
            word for entry in outcome.keywords.get("extra_conversion_flags", ()) for word in shlex.split(entry)
        ]
        return outcome

    return run


@pytest.fixture
def dense(lab, tf):
    return lab.save(lambda x: {"y": tf.tanh(x @ weights(64, 128)) @ weights(128, 10, seed=1)}, x=[1, 64])


def test_the_smallest_that_meets_the_limit_wins_and_its_lines_give_its_bytes(lab, tune, dense):
    outcome = tune(
        dense,
        "--min_sqnr_db=30",
        "--input_ranges=x=0:2",
        "--seed=3",
        f"--report_dir={lab.folder}",
        "--input_shapes=1,64",
    )
    assert outcome.keywords["input_layer_shape"] == "1,64"
    size, searched = outcome.model.stat().st_size, outcome.rows[1:-1]
    assert size == min(size for size, verdict, _ in searched if verdict == "met") < outcome.rows[0][0] / 2
    assert any(other < size and "wi4" in title for other, _, title in searched)
    assert (outcome.keywords["input_ranges"], outcome.keywords["seed"]) == ({"x": [0, 2]}, 3)
    assert (
        lab.convert(dense, *outcome.flags, "--input_ranges=x=0:2", "--seed=3").read_bytes()
        == outcome.model.read_bytes()
    )
    assert json.loads((lab.folder / "report.json").read_text())["model_bytes"] == size
    assert tune(dense, "--min_sqnr_db=10").model.stat().st_size < size


def test_it_leaves_the_ruinous_layer_in_float_and_keeps_integer_ends(lab, tune, tf):
    def masked(x):
        scores = tf.tanh(x @ weights(64, 64)) @ weights(64, 16, seed=1)
        shares = tf.nn.softmax(tf.add(3 * scores, np.float32([0] * 12 + [-10_000] * 4), name="mask"), name="shares")
        return {"y": tf.tanh(shares @ weights(16, 64, seed=2)) @ weights(64, 64, seed=3)}

    source, flags = lab.save(masked, x=[1, 64]), ("--quantization=int8", "--inference_type=int8")
    lab.fails("mismatch", source, *flags)
    outcome = tune(source, *flags)
    assert outcome.status == 0 and "--float_layers=shares" in outcome.flags, outcome.out
    assert lab.convert(source, *outcome.flags).read_bytes() == outcome.model.read_bytes()
    report = lab.passes(source, model=outcome.model).report
    assert len(report["quantized_ends"]) == 2 and report["quantized_kernels"]["FULLY_CONNECTED (int8)"] >= 3


def test_when_nothing_meets_the_limit_it_names_the_best_and_writes_nothing(tune, dense):
    outcome = tune(dense, "--min_sqnr_db=120", "--delegate=xnnpack")
    assert outcome.status == 1 and "The best is float16" in outcome.out and outcome.flags == ["--quantization=float16"]


def test_the_final_check_has_samples_that_the_search_did_not(lab, tune, dense):
    # Every second sample lies far outside what was calibrated.
    x = weights(40, 64) * 5
    np.save(calibration := lab.folder / "calibration.npy", x[::2])
    x[1::2] *= 30
    np.save(data := lab.folder / "x.npy", x)
    flags = ["--quantization=int8", "--inference_output_type=int8", f"--calibration_data={calibration}"]
    outcome = tune(dense, *flags, f"--input_data={data}")
    assert outcome.status == 1 and [row[1:] for row in outcome.rows[1:3]] == [("met", "int8"), ("missed", "int8")]


def test_accuracy_decides_and_a_hard_half_is_no_tolerate(lab, tune, dense):
    x = weights(400, 64) * 5
    truth = (np.tanh(x @ weights(64, 128)) @ weights(128, 10, seed=1)).argmax(1)
    truth[:80:2] = (truth[:80:2] + 5) % 10  # The reference has 90% of all, and 80% of the search's half.
    np.savez(data := lab.folder / "data.npz", x=x, truth=truth)
    flags = [f"--input_data={data}", "--labels=truth", "--min_sqnr_db=0", "--delegate=xnnpack"]
    outcome = tune(dense, *flags, "--min_accuracy=0.88")
    assert outcome.status == 0 and outcome.rows[1][1] == "missed" and "a max_accuracy_drop of 0.02" in outcome.out, (
        outcome.out
    )
    lab.passes(dense, *flags, "--min_accuracy=0.88", model=outcome.model)
    outcome.model.unlink()
    assert "misses min_accuracy: its top-1 accuracy is 90.00%" in tune(dense, *flags, "--min_accuracy=0.95").out


def test_an_output_that_the_samples_hardly_move_wins_nothing_by_that(lab, tune, tf):
    source = lab.save(lambda x: {"y": tf.cos(x / 5) @ weights(64, 64)}, x=[1, 64])
    flags = ["--input_ranges=x=-1:1", "--delegate=xnnpack"]
    assert "inconclusive" in lab.passes(source, *flags, "--quantization_recipe=dynamic_wi4_afp32").out
    outcome = tune(source, *flags)
    assert "No limit was given" in outcome.out
    assert ("missed", "dynamic_wi4_afp32") in [row[1:] for row in outcome.rows] and "too little" in outcome.out


def test_wrong_requests(lab, tune, dense):
    np.save(one := lab.folder / "x.npy", weights(1, 64))
    for flags, words in (
        ([f"--tflite_model={lab.convert(dense)}"], "no --tflite_model"),
        ([f"--input_data={one}"], "two samples or more"),
        (["--calibration_data=absent.npy"], "absent.npy"),
        (["--quantization_recipe=absent.json"], "absent.json"),
        ([f"--output_file={lab.folder}"], "is a folder"),
        (["--inference_type=uint8", "--mean_values=0", "--std_dev_values=1"], "tune has nothing to choose"),
    ):
        assert (outcome := tune(dense, *flags)).status == 2 and words in outcome.err, outcome.text


def test_a_small_noisy_layer_goes_to_float_before_a_large_noisier_one(lab, tune, tf):
    large, small = weights(512, 64), weights(16, 64, seed=1)
    large[0], small[0] = 4, 20  # They set each column's scale, and their inputs are 0.
    np.savez(
        data := lab.folder / "data.npz",
        a=weights(40, 512) * (np.arange(512) > 0),
        b=weights(40, 16) * (np.arange(16) > 0),
    )

    def model(a, b):
        return {"y": tf.sin(tf.matmul(a, large, name="large")) + tf.sin(tf.matmul(b, small, name="small"))}

    source = lab.save(model, a=[1, 512], b=[1, 16])
    flags = [f"--input_data={data}", f"--calibration_data={data}", "--delegate=none", "--quantization=int8"]
    report = lab.fails("mismatch", source, *flags, "--min_sqnr_db=60", diagnose=True).report["runs"][0]
    assert [one["layer"] for one in report["diagnosis"]["noisiest_layers"][:2]] == ["large", "small"]
    limit = report["outputs"][0]["sqnr_db"] + 0.7
    outcome = tune(source, *flags, "--inference_output_type=int8", f"--min_sqnr_db={limit}")
    assert "--float_layers=small" in outcome.flags and outcome.model.stat().st_size < large.nbytes / 3, outcome.out


def test_it_offers_nothing_that_a_contract_forbids(lab, tune, tf):
    def masked(x):
        scores = tf.tanh(x @ weights(64, 64)) @ weights(64, 16, seed=1)
        shares = tf.nn.softmax(tf.add(3 * scores, np.float32([0] * 12 + [-10_000] * 4), name="mask"))
        return {"y": tf.tanh(shares @ weights(16, 64, seed=2))}

    source, flags = lab.save(masked, x=[1, 64]), ("--quantization=int8", "--inference_type=int8", "--delegate=none")
    forbidden = tune(source, *flags, "--contract=--fully_quantized")
    assert forbidden.status == 1 and "in float" not in forbidden.out
    assert "in float meets the limits" in tune(source, *flags, "--contract=--allow_flex=false").out


def test_the_winner_passes_the_contract(lab, tune, dense):
    outcome = tune(dense, "--min_sqnr_db=10", "--delegate=none", "--contract=--fully_quantized --max_size_bytes=99999")
    assert "The contract's fully_quantized fails" in outcome.out and outcome.flags == ["--quantization=int8"]
    assert lab.cli("contract", outcome.model, "--fully_quantized").status == 0
    outcome.model.unlink()
    for wrong in ("--contract=--fully", "--contract='", "--contract=", "--minimize=latency"):
        assert tune(dense, wrong).status == 2


def test_no_earlier_candidate_stays_in_memory(tune, dense, monkeypatch):
    opened, alive, open_model = weakref.WeakSet(), [], Candidate.open

    def watched(candidate):
        gc.collect()
        alive.append(len(opened))
        opened.add(model := open_model(candidate))
        return model

    monkeypatch.setattr(Candidate, "open", watched)
    assert len(tune(dense, "--min_sqnr_db=60", "--delegate=none").rows) > 8
    assert max(alive) <= 2  # The float model, and the one that the audit saw last.
