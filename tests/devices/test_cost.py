"""Instructions and heap on the emulated Arm CPU, and latency on a user's machine."""

import json
import re
import sys

import pytest
from editing import weights

ARM = "--device=arm64"


def network(lab, tf, extra=False, kernel=3):
    """Four convolutions. The `extra` one adds 3% to their multiply-accumulates, and renumbers those after it."""

    def model(x):
        for layer in range(4):
            size = kernel if layer == 3 else 3
            x = tf.nn.relu(tf.nn.conv2d(x, weights(size, size, 16, 16, seed=layer), 1, "SAME"))
            if extra and layer == 1:
                x = tf.nn.relu(tf.nn.conv2d(x, weights(1, 1, 16, 16, seed=9), 1, "SAME"))
        return {"y": tf.tanh(x)}

    return lab.convert(lab.save(model, x=[1, 8, 8, 16]))


def checks(cli, folder, model, *flags):
    outcome = cli("contract", model, *flags, f"--report_dir={folder}")
    outcome.checks = {check["name"]: check for check in json.loads((folder / "contract.json").read_text())["checks"]}
    return outcome


def test_counts_repeat_exactly_and_gate_a_contract(lab, tf, monkeypatch):
    model = network(lab, tf)
    cost = json.loads(lab.cli("analyze", model, "--instructions", "--format=json").out)["cost"]
    count, heap, macs = cost["instructions"], cost["heap_bytes"], 4 * 8 * 8 * 9 * 16 * 16
    # An instruction does at most four multiply-accumulates in float, and XNNPACK packs a copy of the weights.
    assert macs / 4 < count < macs and 4 * 9 * 16 * 16 * 4 < heap < 1_000_000
    assert sum(op["instructions"] for op in cost["by_op"]) == pytest.approx(count, rel=0.05)
    assert lab.cli("contract", model, f"--max_instructions={count}", f"--max_heap_bytes={heap}").status == 0
    monkeypatch.setenv("MOVES_THE_STACK", "x" * 5001)
    over = checks(lab.cli, lab.folder, model, f"--max_instructions={count - 1}", f"--max_heap_bytes={heap - 1}")
    assert [(check["passed"], check["value"]) for check in over.checks.values()] == [(False, count), (False, heap)]
    assert re.search(r"2\d%  Op#\d CONV_2D", over.out) and "latency" not in over.out


def test_a_baseline_catches_and_names_one_added_convolution(lab, tf):
    flags = [ARM, "--device_samples=3", "--num_runs=3", f"--baseline={lab.folder / 'baseline.json'}"]
    flags += ["--test_label=//app:net_default_arm64", "--test_suffix=default_arm64"]
    model = network(lab, tf)
    assert "instructions was not recorded" in lab.passes(None, *flags, "--update_baseline", model=model).out
    (run,) = lab.passes(None, *flags, "--num_threads=2", model=model).report["runs"]
    (recorded,) = json.loads((lab.folder / "baseline.json").read_text())["tests"]["default_arm64"].values()
    assert run["gates"][0]["value"] == run["device"]["instructions"] == recorded["instructions"]

    out = lab.fails("cost", None, *flags, model=network(lab, tf, extra=True), diagnose=True).out
    assert re.findall(r"(Op#\d \w+) .* (is new|rose)", out) == [("Op#2 CONV_2D", "is new")], out
    assert 2 < float(re.search(r"([\d.]+)% more than its baseline", out)[1]) < 5 and "expected_failures" not in out
    slower = lab.diff(None, *flags, "--expected_failure=mismatch: any", model=network(lab, tf, kernel=5))
    assert slower.status == 1 and re.findall(r"(Op#\d \w+) .* (is new|rose)", slower.out) == [("Op#3 CONV_2D", "rose")]


def test_a_baseline_without_this_core_says_what_it_did_not_check(lab, tf):
    recorded = {"default_arm64": {"cost of serving_default on cortex-a53": {"instructions": 1}}}
    (baseline := lab.folder / "baseline.json").write_text(json.dumps({"version": 3, "tests": recorded}))
    out = lab.passes(None, ARM, "--num_runs=2", f"--baseline={baseline}", model=network(lab, tf)).out
    assert "no instruction count for serving_default" in out and "did not count these" in out


def test_the_costliest_signature_counts(lab, tf):
    signatures = {
        "first": lab.trace(lambda x: {"y": x @ weights(64, 4)}, x=[None, 64]),
        "second": lab.trace(lambda x: {"y": x @ weights(64, 2048)}, x=[None, 64]),
    }
    outcome = lab.cli("contract", lab.convert(lab.save_module(tf.Module(), signatures)), "--max_instructions=20000")
    assert outcome.status == 1 and "one call of second on a cortex-a76" in outcome.out


def test_a_cost_that_is_unknown_never_passes(lab, tf):
    limits = ["--max_instructions=1000000000", "--max_heap_bytes=1000000000"]
    dynamic = lab.convert(lab.save(lambda x: {"y": tf.tanh(x)}, x=[1, None]))
    flex = lab.convert(lab.save(lambda x: {"y": tf.math.erf(x)}, x=[1, 4]), "--conversion_mode=with-flex")
    for model, words in ((dynamic, "depends on the size of x"), (flex, "FlexErf")):
        outcome = lab.cli("contract", model, *limits)
        assert "fails 2 of 2" in outcome.out and words in outcome.out
    assert lab.cli("analyze", dynamic, "--instructions").status == 1


def test_latency_is_measured_on_the_users_machine_only(lab, tf):
    model, machine = network(lab, tf), f"--device_command={sys.executable}"
    fast, slow = (checks(lab.cli, lab.folder, model, machine, f"--max_latency_ms={ms}") for ms in ("60000 ms", 1e-6))
    assert (fast.status, slow.status) == (0, 1) and "90th percentile of 200 calls" in fast.out
    assert slow.checks["max_latency_ms"]["value"] > slow.checks["max_latency_ms"]["limit"]
    for flags, words in (([ARM, "--max_latency_ms=5"], "real hardware"), ([machine, "--max_latency_ms=0"], "above 0")):
        outcome = checks(lab.cli, lab.folder, model, *flags)
        assert outcome.status == 2 and words in outcome.err and not outcome.checks


def test_tune_for_instructions_chooses_another_model_than_for_size(lab, tf):
    def tuned(*flags):
        model = lab.folder / "tuned.tflite"
        outcome = lab.cli("tune", f"--model={source}", "--delegate=xnnpack", f"--output_file={model}", *flags)
        assert outcome.status == 0, outcome.text
        outcome.size = model.stat().st_size
        return outcome

    # Quantizing the input at run time costs more than so small a product saves.
    source = lab.save(lambda x: {"y": x @ weights(64, 32)}, x=[1, 64])
    small, fast = tuned("--min_sqnr_db=25"), tuned("--min_sqnr_db=90", "--minimize= Instructions")
    assert "PASS: float meets" in fast.out and "extra_conversion_flags = []" in fast.out and small.size < fast.size
    rows = re.findall(r"^ +([\d,]+) +[\d,]+ .* (?:met|missed) ", fast.out, re.MULTILINE)
    in_float, *tried, winner = (int(count.replace(",", "")) for count in rows)
    assert tried and max(tried) <= winner == in_float
