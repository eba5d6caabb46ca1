"""Recorded samples, references other than TensorFlow, top_k, replay and baselines."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tflite_testing._frameworks.table import load_source
from tflite_testing._options.table import SourceOptions

W1, W2 = (
    np.random.default_rng(seed).normal(size=shape).astype("f") / 6 for seed, shape in enumerate([(32, 48), (48, 10)])
)
X = np.random.default_rng(2).uniform(0, 255, size=(30, 32))
STORED = Path(__file__).parent / "stored"
# Runs the command so that neither it nor a worker forked from it can import TensorFlow.
WITHOUT_TENSORFLOW = (
    "import sys; sys.modules['tensorflow.python'] = None; "
    "from tflite_testing._cli.main import run_program; run_program()"
)


def classifier(lab, factor=1.0):
    return lab.save(lambda x: {"logits": lab.tf.nn.relu(x @ W1) @ (W2 * factor)}, x=[1, 32])


def without_tensorflow(*words):
    return subprocess.run([sys.executable, "-c", WITHOUT_TENSORFLOW, *map(str, words)], capture_output=True, text=True)


def test_calibration_data_makes_the_quantization_fit_real_inputs(lab, tmp_path):
    np.savez(tmp_path / "real.npz", x=X)
    source, real = classifier(lab), tmp_path / "real.npz"
    lab.fails("mismatch", source, "--quantization=int8", f"--input_data={real}")
    outcome = lab.passes(source, "--quantization=int8", f"--input_data={real}", f"--calibration_data={real}")
    assert outcome.report["samples"] == {"recorded": 30}
    assert "synthetic" not in outcome.out


def test_other_references_need_no_tensorflow(lab, tmp_path):
    sound, faulty = lab.convert(classifier(lab)), lab.convert(classifier(lab, 1.01))
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "logits.npy", np.maximum(X @ W1, 0) @ W2)
    recorded = [f"--input_data={tmp_path / 'x.npy'}", f"--expected_outputs={tmp_path / 'logits.npy'}"]
    for reference in (recorded, [f"--reference_tflite_model={sound}"]):
        for model, status in ((sound, 0), (faulty, 1)):
            done = without_tensorflow("diff", f"--tflite_model={model}", f"--report_dir={tmp_path}", *reference)
            assert (done.returncode, done.stderr) == (status, ""), done.stdout
    np.save(tmp_path / "logits.npy", np.zeros((29, 10)))
    assert "30 samples of serving_default, but expected_outputs holds 29" in lab.refuses(None, *recorded, model=sound)


def test_one_recorded_batch_still_shows_a_constant_and_matches_stacked_samples(lab, tmp_path):
    np.save(tmp_path / "x.npy", X)
    data = f"--input_data={tmp_path / 'x.npy'}"
    lab.fails("vacuous", lab.save(lambda x: {"y": lab.tf.nn.softmax(x * 1e-12)}, x=[None, 32]), data)
    np.save(tmp_path / "x.npy", X[:, None])
    np.save(tmp_path / "y.npy", X @ W1)
    model = lab.convert(lab.save(lambda x: {"y": x @ W1}, x=[None, 32]))
    outcome = lab.passes(None, data, f"--expected_outputs={tmp_path / 'y.npy'}", model=model)
    assert outcome.report["samples"] == {"recorded": 30}


def test_a_cached_reference_serves_only_the_request_that_it_answers(lab, tmp_path):
    source, other, cache = classifier(lab), classifier(lab, 1.01), tmp_path / "reference"
    model, quantized = lab.convert(source), lab.convert(source, "--quantization=int8", "--inference_type=INT8")
    flags = [f"--tensorflow_model={source}", f"--tflite_model={model}", "--num_runs_per_pass=20"]
    for path in (cache, tmp_path / "again"):
        assert lab.cli("reference", *flags, f"--output_file={path}").status == 0
    assert cache.read_bytes() == (tmp_path / "again").read_bytes()
    done = without_tensorflow("diff", *flags, f"--reference_cache={cache}")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    lab.passes(source, f"--reference_cache={cache}", "--seed=1", model=model)
    assert "it is quantized to that range" in lab.passes(source, f"--reference_cache={cache}", model=quantized).out
    lab.fails("mismatch", other, f"--reference_cache={cache}", model=model)
    # A wrong request is for the test to report.
    for wrong in ("--input_ranges=z=0:1", "--no_such_flag"):
        assert lab.cli("reference", *flags, wrong, f"--output_file={cache}").status == 0
        assert cache.read_bytes() == b""


def test_top_k_judges_by_agreement(lab):
    source = classifier(lab)
    assert "Top-3 agreement is 100.0%" in lab.passes(source, "--top_k=3", model=lab.convert(classifier(lab, 2.0))).out
    lab.fails("mismatch", source, "--top_k=3", model=lab.convert(classifier(lab, -1.0)))
    assert "more scores than k" in lab.refuses(source, "--top_k=logits=10")


def test_the_printed_command_replays_the_failure(lab):
    source, faulty = classifier(lab), lab.convert(classifier(lab, 1.01))
    outcome = lab.fails("mismatch", source, "--delegate=xnnpack", model=faulty)
    first = outcome.report["runs"][0]
    words = shlex.split(first["replay"])
    sample = outcome.reports / "failing_sample.npz"
    assert words[-1] == f"--replay={sample}"
    assert np.load(sample)["x"].shape == (1, 32)
    again = lab.cli(*words[words.index("diff") :])
    assert again.status == 1
    assert " 1 call on" in again.out
    assert f"expected {first['outputs'][0]['worst_values'][0]['expected']}," in again.out
    lab.fails("mismatch", source, f"--input_data={sample}", model=faulty)
    lab.passes(source, f"--replay={sample}")


def test_a_stored_failing_sample_of_version_1_replays(lab):
    outcome = lab.passes(classifier(lab), f"--replay={STORED / 'failing_sample_v1.npz'}")
    assert outcome.report["runs"][0]["calls"] == 2


def with_scale_changed(model, factor):
    from ai_edge_litert.tools import flatbuffer_utils

    parsed = flatbuffer_utils.read_model_from_bytearray(bytearray(model.read_bytes()))
    kernel = next(t for t in parsed.subgraphs[0].tensors if list(t.shape) == [10, 48])
    kernel.quantization.scale = np.array(kernel.quantization.scale) * factor
    changed = model.with_name(f"scale_{factor}.tflite")
    changed.write_bytes(flatbuffer_utils.convert_object_to_bytearray(parsed))
    return changed


def test_a_baseline_catches_what_the_floor_cannot(lab, tmp_path):
    source, file = classifier(lab), tmp_path / "quality.json"
    model, baseline = lab.convert(source, "--quantization=int8"), f"--baseline={file}"
    assert "--update_baseline" in lab.refuses(source, baseline, model=model)
    lab.passes(source, baseline, "--update_baseline", model=model)
    assert list(json.loads(file.read_text())["tests"]) == ["default", "default_xnnpack"]
    lab.passes(source, baseline, model=model)
    off = with_scale_changed(model, 1.1)
    lab.passes(source, "--noaudit", model=off)
    assert "fell below its baseline" in lab.fails("mismatch", source, "--noaudit", baseline, model=off).out
    lab.fails("mismatch", source, "--noaudit", "--min_sqnr_db=30", model=off)
    lab.fails("mismatch", source, "--noaudit", model=with_scale_changed(model, 2.0))
    file.write_text("<<<<<<< HEAD")
    assert "is not a baseline" in lab.refuses(source, baseline, model=model)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_stored_baseline_of_version_1_opens(lab, tmp_path, encoding):
    file = tmp_path / "quality.json"
    file.write_text((STORED / "baseline_v1.json").read_text(), encoding=encoding, newline="\r\n")
    outcome = lab.fails("mismatch", classifier(lab), "--quantization=int8", f"--baseline={file}")
    assert [len(run["findings"]) for run in outcome.report["runs"]] == [0, 1]
    assert "The baseline is 20" in outcome.out
    assert "(baseline: 90" in outcome.out


def test_a_baseline_of_version_1_still_holds_its_model_and_is_updated_test_by_test(lab, testdata, tmp_path):
    source, file = testdata / "small_conv.pb", tmp_path / "quality.json"
    file.write_bytes((STORED / "small_conv_baseline_v1.json").read_bytes())
    flags = ["--quantization=int8", f"--baseline={file}"]
    assert "other synthetic samples" in lab.passes(source, *flags).out
    much_too_wide = f"--calibration_data={wide_images(source, tmp_path, 4)}"
    assert "fell below" in lab.fails("mismatch", source, *flags, much_too_wide, "--input_ranges=image=-1:1").out
    lab.passes(source, *flags, "--update_baseline", "--delegate=none")
    assert json.loads(file.read_text())["plain_tests"] == ["default_xnnpack"]
    assert lab.passes(source, *flags).out.count("other synthetic samples") == 1
    too_wide = f"--calibration_data={wide_images(source, tmp_path)}"
    assert "fell below" in lab.fails("mismatch", source, *flags, too_wide, "--delegate=none").out


def test_a_baseline_of_version_1_on_real_data_keeps_the_usual_margin(lab, testdata, tmp_path):
    source, file = testdata / "small_conv.pb", tmp_path / "quality.json"
    flags = ["--quantization=int8", f"--input_data={wide_images(source, tmp_path)}", "--delegate=none"]
    flags.append(f"--calibration_data={tmp_path / 'wide.npy'}")
    (output,) = lab.passes(source, *flags).report["runs"][0]["outputs"]
    with_offset = output["sqnr_db"] + output["constant_guess_db"]

    def baseline_of(sqnr_db):
        file.write_text(
            json.dumps({"version": 1, "tests": {"default": {"serving_default/logits": {"sqnr_db": sqnr_db}}}})
        )
        return f"--baseline={file}"

    assert "other synthetic samples" not in lab.passes(source, *flags, baseline_of(with_offset + 0.4)).out
    lab.fails("mismatch", source, *flags, baseline_of(with_offset + 0.6))


def wide_images(source, folder, limit=1.9):
    (spec,) = next(iter(load_source(SourceOptions(source)).signatures().values())).inputs.values()
    shape = (30, *(size or 1 for size in spec.shape))
    np.save(folder / "wide.npy", np.random.default_rng(0).uniform(-limit, limit, shape))
    return folder / "wide.npy"


def test_a_baseline_far_below_the_model_gets_a_note(lab, tmp_path):
    file = tmp_path / "quality.json"
    file.write_text(json.dumps({"version": 2, "tests": {"default": {"serving_default/logits": {"sqnr_db": 16}}}}))
    flags = ["--quantization=int8", f"--baseline={file}", "--delegate=none"]
    assert "too loose to catch a regression" in lab.passes(classifier(lab), *flags).out
    lab.passes(classifier(lab), *flags, "--update_baseline")
    assert "too loose to catch a regression" not in lab.passes(classifier(lab), *flags).out
