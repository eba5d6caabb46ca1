"""Metrics that score all samples at once."""

import shutil
import sys
from pathlib import Path

import locked
import numpy as np
import pytest
from editing import edited, scale_weights, weights

from tflite_testing._compare.dataset_metric import DatasetMetric

EXAMPLES = Path(__file__).parents[2] / "examples/metrics"
METRICS = """
import numpy as np
import tflite_testing

@tflite_testing.dataset_metric
def false_accepts(labels, outputs):
    return np.mean([output["score"].item() >= 0.8 for label, output in zip(labels, outputs) if not label])

@tflite_testing.dataset_metric
def correct_rejections(labels, outputs):
    return 1 - false_accepts(labels, outputs)

@tflite_testing.dataset_metric
def each(labels, outputs):
    return labels
"""


@pytest.fixture
def spotter(lab, tf):
    """A wake word model with its data, and a conversion whose scores are too extreme. Only accuracy is limited."""
    x = weights(400, 16) * 30
    logits = (x @ weights(16, 1)).ravel()
    lab.truth = (logits + np.random.default_rng(1).normal(size=400) > 0.5).astype(int)
    lab.scores, lab.x = 1 / (1 + np.exp(-logits)), x
    np.savez(lab.folder / "data.npz", x=x, truth=lab.truth)
    (lab.folder / "spotting.py").write_text(METRICS)
    source = lab.save(lambda x: {"score": tf.sigmoid(x @ weights(16, 1))}, x=[1, 16])
    lab.wrong, _ = edited(lab.convert(source), "FULLY_CONNECTED", 0, scale_weights(4))
    return source, f"--input_data={lab.folder / 'data.npz'}", "--labels=truth", "--delegate=none", "--atol=1"


def own(lab, name):
    return f"--py_srcs={lab.folder / 'spotting.py'}", f"--metric=spotting:{name}", "--max_accuracy_drop=0.01"


def accuracy_of(outcome):
    return outcome.report["runs"][0]["outputs"][0]["accuracy"]


def test_false_accepts_at_a_threshold_gate_a_model(lab, spotter):
    right = lab.passes(*spotter, *own(lab, "correct_rejections"))
    expected = np.mean(lab.scores[lab.truth == 0] < 0.8)
    assert accuracy_of(right)["model"] == pytest.approx(expected) and accuracy_of(right)["samples"] == 400
    assert "got worse" not in right.out and right.report["runs"][0]["gates"][0]["limit"] == 0.01
    wrong = accuracy_of(lab.fails("mismatch", *spotter, *own(lab, "correct_rejections"), model=lab.wrong))
    assert 0 < wrong["uncertainty"] < wrong["reference"] - wrong["model"]


def test_a_metric_that_is_reversed_or_has_unrelated_labels_proves_nothing(lab, spotter):
    assert "1 minus an error rate" in lab.fails("vacuous", *spotter, *own(lab, "false_accepts"), model=lab.wrong).out
    assert "Return one number for all samples" in lab.refuses(*spotter, *own(lab, "each"))
    np.savez(lab.folder / "data.npz", x=lab.x, truth=np.roll(lab.truth, 7))
    assert "than chance" in lab.fails("vacuous", *spotter, *own(lab, "correct_rejections")).out


def test_the_interval_holds_the_true_difference_in_most_datasets():
    metric, holds = DatasetMetric(lambda _, outputs: np.mean([sample["y"] for sample in outputs]), "mean"), []
    for seed in range(100):
        before, noise = np.random.default_rng(seed).normal(size=(2, 40, 1))
        accuracy = metric.accuracy(before, [{"y": y} for y in before], [{"y": y} for y in before + noise - 0.3])
        holds.append(abs(accuracy.drop - 0.3) <= accuracy.uncertainty)
    assert 88 <= sum(holds) < 100


@pytest.fixture
def example(lab, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(libraries := locked.installed("field_libraries"))])
    monkeypatch.setenv("PYTHONPATH", str(libraries), prepend=":")

    def flags(module, function):
        shutil.copy(EXAMPLES / f"{module}.py", lab.folder)
        return f"--py_srcs={lab.folder / module}.py", f"--metric={module}:{function}", "--max_accuracy_drop=0.01"

    return flags


@pytest.mark.slow
def test_the_examples_with_scikit_learn(lab, spotter, example):
    wrong = lab.fails("mismatch", *spotter, *example("wake_word", "correct_rejections"), model=lab.wrong)
    assert accuracy_of(wrong)["reference"] == pytest.approx(np.mean(lab.scores[lab.truth == 0] < 0.8))
    others = np.sort(lab.scores[lab.truth == 0])[::-1]
    recall = np.mean(lab.scores[lab.truth == 1] > others[len(others) // 100])
    measured = accuracy_of(lab.passes(*spotter, *example("wake_word", "recall_at_1_percent")))
    assert measured["model"] == pytest.approx(recall)


@pytest.mark.slow
def test_the_example_with_pycocotools(lab, tf, example):
    def detector(x):
        boxes = tf.reshape(x @ np.eye(8, dtype="float32")[::-1], [1, 2, 4])
        return {"boxes": boxes, "classes": tf.floor(boxes[..., 0] / 50), "scores": tf.sigmoid(boxes[..., 1] / 50)}

    x = np.random.default_rng(0).uniform(10, 100, (60, 8)).astype("float32")
    boxes = x[:, ::-1].reshape(60, 2, 4)
    np.savez(data := lab.folder / "data.npz", x=x, truth=np.dstack([boxes, boxes[..., 0] // 50]))
    flags = [f"--input_data={data}", "--labels=truth", "--delegate=none", "--atol=100"]
    flags += example("coco_map", "mean_average_precision")
    source = lab.save(detector, x=[1, 8])
    assert accuracy_of(lab.passes(source, *flags))["model"] == pytest.approx(1)
    wrong, _ = edited(lab.convert(source), "FULLY_CONNECTED", 0, scale_weights(1.05))
    assert accuracy_of(lab.fails("mismatch", source, *flags, model=wrong))["model"] < 0.9
