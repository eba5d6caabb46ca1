"""Scores all labelled samples at once with the user's metric, for figures such as mAP that are no mean over samples.

Such a metric may be slow, so its confidence interval and its test against chance each call it only a few times.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tflite_testing._compare.accuracy import student_t
from tflite_testing._compare.metrics import call_metric
from tflite_testing._core.errors import RequestError
from tflite_testing._core.results import Accuracy
from tflite_testing._core.tensors import Tensors

_JACKKNIFE_GROUPS = 10
_MIN_SHUFFLES, _MAX_SHUFFLES = 6, 19
_CONCLUSIVE_SIGMAS, _CLEAR_SIGMAS = 8, 2.6  # The second is Student's one-sided 1% point for _MAX_SHUFFLES.


@dataclass(frozen=True)
class ShuffledScores:
    """The reference's `score` on the true labels, and its `others` on shuffled labels."""

    score: float
    others: tuple[float, ...]

    @property
    def level(self) -> float:
        return float(np.mean(self.others))

    @property
    def labels_matter(self) -> bool:
        return not all(math.isclose(other, self.score) for other in self.others)

    @property
    def is_best(self) -> bool:
        return self.score >= max(self.others)

    @property
    def is_worst(self) -> bool:
        return self.score < min(self.others)

    def leads_by(self, sigmas: float) -> bool:
        """Returns whether the score is above every other, and that many standard deviations above their mean."""
        return self.score > max(self.others) and self.score - self.level > sigmas * np.std(self.others, ddof=1)

    @property
    def is_significant(self) -> bool:
        return self.leads_by(_CLEAR_SIGMAS)


@dataclass(frozen=True)
class DatasetMetric:
    """The user's `function(labels, outputs)`, which gets two lists with an entry for each sample. Higher is better."""

    function: Callable[[list[np.ndarray], list[Tensors]], Any]
    name: str

    def __call__(self, labels: Sequence[np.ndarray], outputs: Sequence[Tensors]) -> float:
        label_copies = [label.copy() for label in labels]
        output_copies = [{name: array.copy() for name, array in sample.items()} for sample in outputs]
        return call_metric(self.function, self.name, "all samples", label_copies, output_copies)

    def accuracy(
        self, labels: Sequence[np.ndarray], expected: Sequence[Tensors], actual: Sequence[Tensors]
    ) -> Accuracy:
        """Returns the scores of the reference's outputs and of the model's, with an interval for their difference."""
        reference, model = self(labels, expected), self(labels, actual)
        uncertainty = self._uncertainty(labels, expected, actual)
        return Accuracy(self.name, len(labels), reference, model, uncertainty, whole_dataset=True)

    def _uncertainty(
        self, labels: Sequence[np.ndarray], expected: Sequence[Tensors], actual: Sequence[Tensors]
    ) -> float | None:
        """Returns the half-width of the 95% interval by the grouped jackknife, or None if that shows no variance."""
        if (groups := min(_JACKKNIFE_GROUPS, len(labels))) < 2:
            return None
        group_of, differences = np.random.default_rng(0).permutation(len(labels)) % groups, []
        with contextlib.suppress(RequestError):  # A metric may reject a subset, as when it lacks a class.
            for group in range(groups):
                kept = np.flatnonzero(group_of != group).tolist()
                truth = [labels[index] for index in kept]
                before, after = ([side[index] for index in kept] for side in (expected, actual))
                differences.append(self(truth, after) - self(truth, before))
            if 0 < (spread := float(np.std(differences))) < math.inf:
                return student_t(groups - 1) * math.sqrt(groups - 1) * spread
        return None

    def shuffled_scores(self, labels: Sequence[np.ndarray], outputs: Sequence[Tensors]) -> ShuffledScores | None:
        """Scores the outputs on shuffled labels. Returns None if the metric rejects those, or a score is not finite."""
        random, scores = np.random.default_rng(0), ShuffledScores(self(labels, outputs), ())
        with contextlib.suppress(RequestError):
            while len(scores.others) < _MAX_SHUFFLES:
                shuffled = [labels[index] for index in random.permutation(len(labels))]
                scores = ShuffledScores(scores.score, (*scores.others, self(shuffled, outputs)))
                if len(scores.others) >= _MIN_SHUFFLES and scores.leads_by(_CONCLUSIVE_SIGMAS):
                    break
            return scores if np.isfinite([scores.score, *scores.others]).all() else None
        return None
