"""Reports hold no real sample unless they are asked to."""

import json

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def publish(cli, tmp_path, monkeypatch):
    """Runs a command, and gives its outcome with the text of all its reports and of their summary."""

    def run(*words):
        folder = tmp_path / "report"
        monkeypatch.setenv("XML_OUTPUT_FILE", str(tmp_path / "test.xml"))
        outcome = cli(*words, "--delegate=none", f"--report_dir={folder}")
        files = [*folder.glob("*.json"), *folder.glob("*.html"), *tmp_path.glob("test.xml")]
        outcome.published = "".join(path.read_text() for path in files) + cli("summary", folder).out
        return outcome

    return run


@pytest.fixture
def photos(tmp_path):
    random = np.random.default_rng(0)
    for number in range(12):
        (path := tmp_path / f"Ann's patients/{number % 3}/secret {number}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        pixels = random.integers(0, 99, (16, 16, 3), np.uint8)
        pixels[..., number % 3] += 100
        Image.fromarray(pixels).save(path)
    return tmp_path / "Ann's patients"


def test_images_and_their_paths(lab, tf, publish, photos):
    right, wrong = (
        lab.convert(lab.save(lambda x, s=sign: {"y": s * tf.reduce_mean(x, [1, 2])}, x=[1, 16, 16, 3]))
        for sign in (1, -1)
    )
    (photos / "secret_list").write_text("A note names this file, which is no sample.")
    words = ["diff", f"--reference_tflite_model={right}", f"--input_data={photos}/"]
    passed, failed = (publish(*words, f"--tflite_model={model}") for model in (right, wrong))
    assert (passed.status, failed.status) == (0, 1)
    assert "secret" in failed.out and "failing sample holds your real data" in failed.out
    sample = (lab.folder / "report/failing_sample.npz").rename(lab.folder / "sample.npz")
    replayed = publish(*words[:2], f"--tflite_model={wrong}", f"--replay={sample}")
    assert "holds your real data" in replayed.out
    (photos / "0/secret 0.png").write_bytes(b"no image")
    refused = publish(*words, f"--tflite_model={right}")
    assert refused.status == 2 and "secret" in refused.err and "error" in refused.published
    for outcome in (passed, failed, replayed, refused):
        assert [text for text in ("secret", "patients", "data:image") if text in outcome.published] == []
    (photos / "0/secret 0.png").unlink()
    shown = publish(*words, f"--tflite_model={wrong}", "--report_samples").published
    assert "secret 1.png" in shown and "data:image" in shown
    assert "real data" not in publish(*words[:2], f"--tflite_model={wrong}", "--num_runs=2").out


def test_outputs_that_give_their_input_away(lab, publish):
    model = lab.convert(lab.save(lambda x: {"y": -x}, x=[1, 2]))
    np.save(inputs := lab.folder / "salaries.npy", values := np.float32([[71234, 81234], [91234, 61234]]))
    np.save(outputs := lab.folder / "answers.npy", -values * [1, 2])
    outcome = publish("diff", f"--tflite_model={model}", f"--input_data={inputs}", f"--expected_outputs={outputs}")
    assert outcome.status == 1 and "got -81234" in outcome.out
    assert [
        text for text in ("got -81234", '"-81234', ">-81234", "salaries", "answers.npy") if text in outcome.published
    ] == []
    report = json.loads((lab.folder / "report/report.json").read_text())
    assert report["runs"][0]["outputs"][0]["worst_values"][0]["index"] == [0, 1]
