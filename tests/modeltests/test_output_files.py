"""`convert` and `tune` replace no file of the user's."""

import pytest


@pytest.mark.parametrize("command", ["convert", "tune"])
def test_no_file_of_the_users_is_replaced_by_a_model(cli, files, tmp_path, command):
    samples, notes, link = tmp_path / "samples.npz", tmp_path / "notes.txt", tmp_path / "link.tflite"
    samples.write_bytes(files["data"].read_bytes())
    notes.write_text("mine")
    link.symlink_to(samples)
    words = command, f"--tensorflow_model={files['good_source']}", f"--calibration_data={samples}"
    graph = files["good_source"] / "saved_model.pb"
    before = [path.read_bytes() for path in (samples, notes, graph)]
    for output in (samples, notes, link, graph, tmp_path):
        assert cli(*words, f"--output_file={output}").status == 2
    if command == "convert":
        for log in (samples, notes, graph, tmp_path / "model.tflite"):
            assert cli(*words, f"--output_file={tmp_path / 'model.tflite'}", f"--log_file={log}").status == 2
        for _ in range(2):
            assert cli(*words, f"--output_file={tmp_path / 'a.tflite'}", f"--log_file={tmp_path / 'a.txt'}").status == 0
    else:
        reference = files["good_float"]
        assert cli(*words, f"--reference_tflite_model={reference}", f"--output_file={reference}").status == 2
    assert [path.read_bytes() for path in (samples, notes, graph)] == before
