"""False accepts of a wake word, from scikit-learn, as a test's `metric`. The label is 1 if the word is spoken."""

import numpy as np
from sklearn.metrics import confusion_matrix, roc_curve

import tflite_testing

THRESHOLD = 0.8


@tflite_testing.dataset_metric
def correct_rejections(labels: list[np.ndarray], outputs: list[dict[str, np.ndarray]]) -> float:
    """Returns 1 minus the false accept rate at the app's threshold, since a metric must be higher if it is better."""
    accepted = [int(output["score"].item() >= THRESHOLD) for output in outputs]
    return float(confusion_matrix(np.ravel(labels), accepted, labels=[0, 1], normalize="true")[0, 0])


@tflite_testing.dataset_metric
def recall_at_1_percent(labels: list[np.ndarray], outputs: list[dict[str, np.ndarray]]) -> float:
    """Returns the fraction of wake words that are accepted, at the threshold that accepts 1% of the other clips."""
    false_accepts, recall, _ = roc_curve(np.ravel(labels), [output["score"].item() for output in outputs])
    return float(recall[false_accepts <= 0.01].max())
