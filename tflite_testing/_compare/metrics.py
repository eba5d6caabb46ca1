"""The accuracy metrics, which score the outputs for one sample against its label.

Calling a metric scores one sample. The test against chance uses two more methods: `pair` returns a compact form of a
label and an answer, and `score` scores any such label against any such answer. For `score`, higher is always better,
and `perfect` is the best value if that is known.
"""

import functools
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tflite_testing._core.errors import RequestError
from tflite_testing._core.prose import counted
from tflite_testing._core.tensors import Tensors, format_shape

_MAX_ELEMENTS = 16_384  # The most that `pair` keeps of one sample, such as the pixels of a segmentation.


class BadLabel(Exception):
    """A label that cannot be scored. The message continues a sentence such as "row 3 of y in test.npz ..."."""


@dataclass(frozen=True)
class Score:
    """One sample's score. `true_class` and `answer` are set if the sample has exactly one class label."""

    value: float
    true_class: int | None = None
    answer: int | None = None


@dataclass(frozen=True)
class TopKAccuracy:
    """Top-k accuracy: the fraction of an output's rows whose true class is among the k best on the last axis.

    An output with a single score has two classes, divided at `threshold`. An integer output with one value for each
    label is taken as the class itself.
    """

    output: str
    k: int
    threshold: float
    class_count: int = 0  # The number of class folders, if the labels name their classes.
    perfect: ClassVar[float] = 1.0

    def __call__(self, label: np.ndarray, outputs: Tensors) -> Score:
        truth, ranked = self._truth_and_ranked(label, outputs)
        fraction = self.score(truth, ranked)
        return Score(fraction, int(truth[0]), int(ranked[0, 0])) if len(truth) == 1 else Score(fraction)

    def pair(self, label: np.ndarray, outputs: Tensors) -> tuple[np.ndarray, np.ndarray]:
        truth, ranked = self._truth_and_ranked(label, outputs)
        return _subsample(truth), _subsample(ranked)

    @staticmethod
    def score(truth: np.ndarray, ranked: np.ndarray) -> float:
        rows = min(len(truth), len(ranked))
        return int(np.count_nonzero(ranked[:rows] == truth[:rows, None])) / rows

    def count_classes(self, outputs: Tensors) -> int | None:
        """Returns the number of classes, or None for an integer output, whose values may be the classes themselves."""
        scores = outputs[self.output]
        return None if scores.dtype.kind in "iub" else max((2, *scores.shape[-1:]))

    def _truth_and_ranked(self, label: np.ndarray, outputs: Tensors) -> tuple[np.ndarray, np.ndarray]:
        ranked, classes = self._ranked(outputs[self.output], label)
        if self.class_count and classes and self.class_count != classes:
            raise BadLabel(
                f"is one of {self.class_count} folders, and {self.output} has {classes} classes. "
                "Give a folder for each class, or name each folder by its class's index"
            )
        return _true_classes(label, len(ranked), classes, self.output), ranked

    def _ranked(self, scores: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, int | None]:
        """Returns the k best classes of each row, and the number of classes if that is known.

        Of equal scores the first wins, as in an app's argmax. A row with NaN gets class -1, which is always wrong.
        """
        if not scores.size:
            raise BadLabel(f"cannot be scored, since the output {self.output} is empty")
        if scores.dtype.kind in "iub" and scores.size == label.size and self.k == 1:
            return scores.reshape(-1, 1).astype(np.int64), None
        rows: np.ndarray = scores.astype(np.float64).reshape(-1, scores.shape[-1] if scores.ndim else 1)
        if rows.shape[1] == 1:
            rows = np.hstack([np.full_like(rows, self.threshold), rows])
        if rows.shape[1] <= self.k:
            raise RequestError(f"metric: with {rows.shape[1]} classes, top{self.k} is always right. Use top1.")
        ranked = np.argsort(-rows, axis=1, kind="stable")[:, : self.k]
        return np.where(np.isnan(rows).any(axis=1, keepdims=True), -1, ranked), rows.shape[1]


def _subsample(array: np.ndarray) -> np.ndarray:
    return array if len(array) <= _MAX_ELEMENTS else array[(_row_fractions() * len(array)).astype(np.int64)]


@functools.cache
def _row_fractions() -> np.ndarray:
    """Returns random relative positions, the same for every sample. A fixed stride could pick one image column."""
    return np.sort(np.random.default_rng(0).random(_MAX_ELEMENTS))


def _true_classes(label: np.ndarray, rows: int, classes: int | None, output: str) -> np.ndarray:
    """Returns the true class of each row, from a label that holds class indices or one-hot rows."""
    values = _label_values(label)
    if classes and values.size == rows * classes:
        hot = values.reshape(rows, classes)
        if not ((hot == hot.max(axis=1, keepdims=True)).sum(axis=1) == 1).all():
            raise BadLabel(
                "is not one-hot: no single class has the largest value. For multi-label data, give a metric of your own"
            )
        return hot.argmax(axis=1)
    if values.size != rows:
        among = f" from {classes} classes" if classes else ""
        raise BadLabel(
            f"has shape {format_shape(label.shape)}, and the output {output} needs {counted(rows, 'label')}{among}. "
            "Give each label as a class index or as a one-hot row"
        )
    wrong = ~((values == np.floor(values)) & (values >= 0) & (values < (classes or math.inf)))
    if wrong.any():
        known = f"0 to {classes - 1}" if classes else "from 0 up"
        value = values[wrong][0]
        fix = "If the labels count from 1, subtract 1" if value == classes else "For values, use metric mae"
        raise BadLabel(f"is {value:g}, and the classes of {output} are {known}. {fix}")
    return values.astype(np.int64)


@dataclass(frozen=True)
class AbsoluteError:
    """The mean absolute error between an output and its label."""

    output: str
    perfect: ClassVar[float] = 0.0

    def __call__(self, label: np.ndarray, outputs: Tensors) -> Score:
        answer, truth = outputs[self.output], _label_values(label)
        if answer.size != truth.size or not truth.size:
            raise BadLabel(
                f"has shape {format_shape(label.shape)}, and the output {self.output} has shape "
                f"{format_shape(answer.shape)}. Give a true value for each element of the output"
            )
        if not np.isfinite(truth).all():
            raise BadLabel("is not finite. Leave that sample out")
        return Score(float(np.abs(answer.astype(np.float64).ravel() - truth).mean()))

    def pair(self, label: np.ndarray, outputs: Tensors) -> tuple[np.ndarray, np.ndarray]:
        return _subsample(_label_values(label)), _subsample(outputs[self.output].astype(np.float64).ravel())

    @staticmethod
    def score(truth: np.ndarray, answer: np.ndarray) -> float:
        size = min(truth.size, answer.size)
        return -float(np.abs(answer[:size] - truth[:size]).mean())


@dataclass(frozen=True)
class CustomMetric:
    """The user's own metric: `function(label, outputs)` returns a number for one sample, and higher is better."""

    function: Callable[[np.ndarray, Tensors], Any]
    name: str
    perfect: ClassVar[None] = None

    def __call__(self, label: np.ndarray, outputs: Tensors) -> Score:
        copies = {name: array.copy() for name, array in outputs.items()}
        return Score(call_metric(self.function, self.name, "the sample", label.copy(), copies))

    def pair(self, label: np.ndarray, outputs: Tensors) -> tuple[np.ndarray, Tensors]:
        return label, outputs

    def score(self, label: np.ndarray, outputs: Tensors) -> float:
        return self(label, outputs).value


Metric = TopKAccuracy | AbsoluteError | CustomMetric


def call_metric(function: Callable[..., Any], name: str, scored: str, *arguments: Any) -> float:
    """Calls a user's metric, and raises RequestError unless it returns one number. `scored` says for what."""
    try:
        value = function(*arguments)
    except Exception as error:
        raise RequestError(f"metric: {name} raised {type(error).__name__}: {error}") from None
    is_one_value = isinstance(value, np.ndarray | np.generic) and value.size == 1 and value.dtype.kind in "biuf"
    if not (is_one_value or isinstance(value, numbers.Real)):
        raise RequestError(f"metric: {name} returned {value!r:.80}. Return one number for {scored}.")
    return float(np.asarray(value).item())


def _label_values(label: np.ndarray) -> np.ndarray:
    if label.dtype.kind not in "biuf":
        raise BadLabel(
            f"is {label.dtype.name}, and not a number. Give indices or one-hot rows, or a metric of your own"
        )
    return label.astype(np.float64).ravel()
