"""Labels that do not fit the reference, and weak references that do fit theirs."""

import numpy as np
import pytest

from tflite_testing._check.accuracy import fit_labels
from tflite_testing._compare.metrics import AbsoluteError, CustomMetric, TopKAccuracy
from tflite_testing._report.wording import describe

TOP1, TOP5, MAE = TopKAccuracy("y", 1, 0.5), TopKAccuracy("y", 5, 0.5), AbsoluteError("y")
MARGIN = CustomMetric(lambda label, outputs: outputs["y"][label] - outputs["y"].mean(), "margin")


def fit(labels, answers, metric=TOP1):
    pairs = [metric.pair(np.array(label), {"y": answer}) for label, answer in zip(labels, answers, strict=True)]
    return fit_labels(pairs, metric, "mae" if metric is MAE else "top1", {"y": answers[0]}, ())


def cause(*arguments):
    """Returns the likely cause of the problem."""
    return fit(*arguments).problem["cause"]


def classifier(shape, classes, skill, priors=None, seed=0):
    """Labels, and scores that follow the label with the probability `skill`, and are otherwise a guess."""
    random = np.random.default_rng(seed)
    labels, guesses = random.choice(classes, shape, p=priors), random.choice(classes, shape, p=priors)
    answers = np.where(random.random(shape) < skill, labels, guesses)
    return labels, (answers[..., None] == np.arange(classes)) + 0.1 * random.random((*labels.shape, classes))


def shuffled(values):
    return np.random.default_rng(1).permutation(values)


@pytest.mark.parametrize(
    ("shape", "classes", "skill", "priors", "metric"),
    [
        (200, 10, 0.2, None, TOP1),
        (2000, 2, 0.1, None, TOP1),
        (300, 2, 0.5, [0.9, 0.1], TOP1),
        (100, 1000, 0.05, None, TOP1),
        (300, 10, 0.3, None, TOP5),
        ((12, 20, 20), 3, 0.3, [0.8, 0.1, 0.1], TOP1),
        (200, 10, 0.2, None, MARGIN),
    ],
    ids=["weak", "binary", "unbalanced", "many classes", "top5", "per pixel", "own metric"],
)
def test_a_weak_reference_fits_its_labels_and_not_shuffled_ones(shape, classes, skill, priors, metric):
    labels, scores = classifier(shape, classes, skill, priors)
    assert fit(labels, scores, metric).problem is None
    assert cause(shuffled(labels), scores, metric).name == "labels_unrelated"


def test_one_hot_labels_and_a_single_score():
    labels, scores = classifier(100, 2, 0.9)
    for truth, answers in ((np.eye(2)[labels], scores), (labels, scores[:, 1:] / 1.1)):
        assert fit(truth, answers).problem is None
        assert cause(1 - truth, answers)["moves"] == ((0, 1), (1, 0))


def test_a_constant_guess_is_chance_however_well_it_scores():
    labels = np.arange(100) < 3
    assert "97.00% on 100 samples, which is no better than chance (97.00%)" in describe(
        fit(labels, np.zeros((100, 1))).problem
    )
    assert cause(labels, np.ones((100, 1))).name == "labels_unrelated"  # Swapping the labels explains nothing.


def test_a_reference_that_finds_a_rare_class_may_score_below_a_constant_guess():
    assert fit(np.arange(200) < 10, (np.arange(200) < 30)[:, None] * 1.0).problem is None


@pytest.mark.parametrize(("shape", "classes"), [(100, 6), (100, 1000), ((6, 150, 150), 4)])
def test_a_shift_by_one_is_named(shape, classes):
    labels, scores = classifier(shape, classes, 0.8)
    unused = np.zeros_like(scores[..., :1])
    assert cause(labels + 1, np.concatenate([scores, unused], -1))["shift"] == -1
    assert cause(labels, np.concatenate([unused, scores], -1))["shift"] == 1


def test_another_order_is_named_though_it_leaves_some_classes_in_place():
    labels, scores = classifier(600, 12, 0.9)
    as_text = np.array(sorted(range(12), key=str))
    assert "a different order from the model's classes: label 2 is class 4" in describe(
        fit(as_text[labels], scores).problem
    )
    two_swapped = fit(np.array([1, 0, *range(2, 12)])[labels], scores)
    assert two_swapped.problem is None and "label 0 is class 1, label 1 is class 0." in describe(two_swapped.note)


@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_a_few_samples_pass_if_they_are_right_and_not_if_they_are_wrong(count):
    labels = np.arange(count) % 3
    assert fit(labels, np.eye(3)[labels]).problem is None
    assert fit(labels, np.eye(3)[(labels + 1) % 3]).problem


def test_a_test_set_of_one_class_is_compared_with_a_uniform_guess():
    _, scores = classifier(100, 4, 0, [0.7, 0.1, 0.1, 0.1])
    assert fit([0] * 100, scores).problem is None
    assert "no better than chance (25.00%)" in describe(fit([1] * 100, scores).problem)


def test_mean_absolute_error():
    random = np.random.default_rng(0)
    answers = random.normal(size=(200, 2))
    labels = answers + random.normal(size=(200, 2)) * 1.5
    assert fit(labels, answers, MAE).problem is None
    assert fit(answers[:2] + 0.01, answers[:2], MAE).problem is None
    assert fit(np.zeros((200, 2)), answers, MAE).problem is None
    assert cause(shuffled(labels), answers, MAE).name == "labels_unrelated"
    assert cause(labels, np.zeros((200, 2)), MAE).name == "labels_unrelated"
    assert cause(answers * 15 + 40, answers, MAE).name == "labels_in_other_unit"
    assert cause((answers + 9) / 100, answers + 9, MAE).name == "labels_in_other_unit"


def test_a_metric_that_cannot_be_tested_against_chance_is_trusted():
    ragged = [np.arange(1.0 + count % 5) for count in range(30)]
    same_shape = CustomMetric(lambda label, outputs: -np.abs(np.stack([label, -outputs["y"]]).sum(0)).max(), "own")
    without_label = CustomMetric(lambda _, outputs: outputs["y"].sum(), "own")
    assert fit(ragged, ragged, same_shape).problem is fit(ragged, ragged, without_label).problem is None
    assert fit(ragged, ragged, CustomMetric(lambda label, outputs: 0, "own")).problem
