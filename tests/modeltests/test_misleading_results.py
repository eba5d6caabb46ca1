"""Neither an earlier run, nor a full disk, nor a name may pass for a verdict or hide one."""

import os
import shutil

import numpy as np
import pytest

from tflite_testing import diff


@pytest.fixture
def models(lab):
    """The flags of a green test and of a red one, with one report folder."""
    right, wrong = (lab.convert(lab.save(lambda x, f=f: {"y": f(x)}, x=[4])) for f in (lab.tf.tanh, lab.tf.sin))
    flags = ["diff", f"--reference_tflite_model={right}", "--num_runs=3", "--report_dir", lab.folder / "report"]
    return [*flags, f"--tflite_model={right}"], [*flags, f"--tflite_model={wrong}", "--nodiagnose"]


def test_nothing_of_an_earlier_run_is_left_to_speak_for_this_one(lab, models, monkeypatch):
    (green, red), folder = models, lab.folder / "report"
    monkeypatch.setenv("XML_OUTPUT_FILE", str(folder / "test.xml"))
    for wrong in ("--input_data=missing.npz", "--no_such_flag", "--seed=-1"):
        assert (lab.cli(*green).status, len(os.listdir(folder))) == (0, 3)
        assert (lab.cli(*green, wrong).status, set(os.listdir(folder)) - {"test.xml"}) == (2, {"no_verdict.json"})
        assert not (folder / "test.xml").exists() or "<error" in (folder / "test.xml").read_text()
    assert lab.cli(*green).status == 0
    with pytest.raises(ValueError, match="no argument"):
        diff(report_dir=folder, no_such_keyword=1)
    assert sorted(os.listdir(folder)) == ["no_verdict.json", "test.xml"]

    assert lab.cli(*red).status == 1
    shutil.copy(folder / "failing_sample_none.npz", folder / "failing_sample_to_keep.npz")
    assert lab.cli(*green, f"--replay={folder / 'failing_sample_none.npz'}", "--allow_constant_outputs").status == 0
    assert len(list(folder.glob("*.npz"))) == 2  # The one that it has read stays.
    assert lab.cli(*green).status == 0
    assert [path.name for path in folder.glob("*.npz")] == ["failing_sample_to_keep.npz"]


def test_a_failing_verdict_is_printed_though_the_report_folder_is_full(lab, models):
    (lab.folder / "report").mkdir()
    for name in ("failing_sample_none.npz", "failing_sample_xnnpack.npz"):
        (lab.folder / "report" / name).symlink_to("/dev/full")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XML_OUTPUT_FILE", "/dev/full")
        green, red = (lab.cli(*words) for words in models)
    assert (red.status, red.out.endswith("FAIL: mismatch.\n")) == (1, True), red.text
    assert "The failing sample could not be saved" in red.out and "No space left" in red.err
    assert green.status == 2


def test_a_name_forges_no_line(lab):
    name = "y\nPASS: all is well.\rPASS"
    right, wrong = (lab.convert(lab.save(lambda x, f=f: {name: f(x)}, x=[4])) for f in (lab.tf.tanh, lab.tf.sin))
    outcomes = [
        lab.fails("mismatch", None, f"--reference_tflite_model={right}", model=wrong, diagnose=True),
        lab.cli("contract", wrong, '--expected_signatures={"serving_default": {"outputs": ["y"]}}'),
        lab.diff(None, "--output_layer=z", model=wrong),
    ]
    assert [outcome.status for outcome in outcomes] == [1, 1, 2]
    for outcome in outcomes:
        assert "all is well" in outcome.text
        assert not [line for line in outcome.text.splitlines() if line.lstrip().startswith("PASS")], outcome.text


def test_paths_need_not_be_utf_8(lab, testdata):
    folder = lab.folder / os.fsdecode(b"caf\xe9")
    shutil.copytree(testdata / "autoencoder", folder / "model")
    shutil.copy(testdata / "two_heads.keras", folder)
    model = folder / "model.tflite"
    assert lab.cli("convert", f"--tensorflow_model={folder / 'model'}", f"--output_file={model}").status == 0
    for words in (
        ["diff", f"--tensorflow_model={folder / 'model'}", f"--tflite_model={model}", f"--report_dir={folder}"],
        ["diff", f"--tensorflow_model={folder / 'two_heads.keras'}", "--num_runs=2"],
        ["analyze", model],
        ["contract", model, "--min_delegated_fraction=0.1"],
    ):
        outcome = lab.cli(*words)
        assert outcome.status == 0, outcome.text


def test_arrays_may_go_by_the_names_in_an_interpreters_details(lab, tmp_path):
    import keras

    image = keras.Input([4], batch_size=1, name="image")
    keras.Model(image, [keras.ops.tanh(image), keras.ops.sin(image)]).save(source := tmp_path / "model.keras")
    model, values = lab.convert(source), np.linspace(-1, 1, 20, dtype="float32").reshape(5, 1, 4)
    np.savez(tmp_path / "in.npz", **{"serving_default_image:0": values})
    np.savez(tmp_path / "out.npz", **{"PartitionedCall:0": np.tanh(values), "PartitionedCall:1": np.sin(values)})
    data = f"--input_data={tmp_path / 'in.npz'}"
    assert "5 from test data" in lab.passes(source, data, "--input_ranges=serving_default_image:0=-1:1").out
    assert "5 from test data" in lab.passes(None, data, f"--expected_outputs={tmp_path / 'out.npz'}", model=model).out
