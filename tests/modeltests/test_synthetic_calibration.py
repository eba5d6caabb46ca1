"""A model that is calibrated on random numbers is tested, but not written unless the user asks for that."""

import pytest
from editing import weights


@pytest.mark.parametrize(
    "flag",
    [
        "--quantization=int8",
        "--quantization=int16x8",
        "--conversion_mode=mlir-quant",
        "--quantization_recipe=static_wi8_ai8",
    ],
)
def test_a_file_calibrated_on_random_numbers_is_written_only_when_asked_for(cli, files, tmp_path, flag):
    output = tmp_path / "model.tflite"
    words = "convert", f"--tensorflow_model={files['good_source']}", f"--output_file={output}", flag
    refusal = cli(*words)
    assert (refusal.status, output.exists()) == (2, False) and "calibration_data" in refusal.err
    assert cli(*words, "--synthetic_calibration").status == 0
    assert cli(*words, f"--calibration_data={files['other_data']}").status == 0


def test_a_signature_that_calibration_data_leaves_out_is_refused(lab, tf, files):
    kernel = weights(16, 6)
    signatures = {
        "first": lab.trace(lambda x: {"y": x @ kernel}, x=[1, 16]),
        "second": lab.trace(lambda z: {"y": z @ kernel.T}, z=[1, 6]),
    }
    source = lab.save_module(tf.Module(), signatures)
    flags = f"--output_file={lab.folder / 'model.tflite'}", f"--calibration_data={files['other_data']}"
    outcome = lab.cli("convert", f"--tensorflow_model={source}", "--quantization=int8", *flags)
    assert outcome.status == 2 and "the signature second" in outcome.err


def test_tune_writes_no_file_calibrated_on_random_numbers(cli, files, tmp_path):
    output = tmp_path / "tuned.tflite"
    words = "tune", f"--tensorflow_model={files['good_source']}", f"--output_file={output}", "--num_runs=10"
    int8 = "--quantization=int8", "--inference_type=INT8"
    assert (cli(*words, *int8).status, output.exists()) == (2, False)
    without = cli(*words)
    assert without.status == 0 and " int8\n" not in without.out and "calibration_data" in without.out
    allowed = cli(*words, *int8, "--synthetic_calibration")
    assert "accuracy on real data is unknown" in allowed.out and "synthetic_calibration = True" in allowed.out


def test_the_last_line_says_what_the_model_was_calibrated_on(lab, files):
    def last_line(*flags):
        outcome = lab.passes(files["good_source"], "--quantization=int8", "--delegate=none", *flags)
        assert all(caveat[1:] in outcome.out.splitlines()[-1] for caveat in outcome.report["caveats"])
        return outcome.out.splitlines()[-1]

    test_data, copy = f"--input_data={files['data']}", lab.folder / "copy.npz"
    copy.write_bytes(files["data"].read_bytes())
    assert "accuracy on real data is unknown" in last_line()
    assert last_line(test_data, "--labels=y").endswith("calibrated on synthetic samples.")
    assert "calibrated and tested on the same samples" in last_line(test_data, f"--calibration_data={copy}")
    assert "calibrated" not in last_line(test_data, f"--calibration_data={files['other_data']}")
