"""Scores one side's answer to one sample against its label.

For the test against chance, each metric also gives a compact `pair` of a label and an answer, and can `score` one
sample's label against another's answer. There, more is always better.
"""

import functools
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tflite_testing._core.errors import RequestError
from tflite_testing._core.tensors import Tensors, format_shape

_MOST_ELEMENTS = 16_384  # Of one sample, such as the pixels of a mask, that a pair keeps.


class BadLabel(Exception):
    """Its text goes on from the label's place."""


@dataclass(frozen=True)
class Score:
    """The classes are those of a sample that has just one."""

    value: float
    true_class: int | None = None
    answer: int | None = None


@dataclass(frozen=True)
class ShareInTop:
    """`threshold` divides the two classes of an output that has one score. Integers are taken as classes."""

    output: str
    k: int
    threshold: float
    class_count: int = 0  # If the labels say it.
    perfect: ClassVar[float] = 1.0

    def __call__(self, label: np.ndarray, outputs: Tensors) -> Score:
        truth, ranked = self._truth_and_ranked(label, outputs)
        share = self.score(truth, ranked)
        return Score(share, int(truth[0]), int(ranked[0, 0])) if len(truth) == 1 else Score(share)

    def pair(self, label: np.ndarray, outputs: Tensors) -> tuple[np.ndarray, np.ndarray]:
        truth, ranked = self._truth_and_ranked(label, outputs)
        return _some_rows(truth), _some_rows(ranked)

    @staticmethod
    def score(truth: np.ndarray, ranked: np.ndarray) -> float:
        rows = min(len(truth), len(ranked))
        return int(np.count_nonzero(ranked[:rows] == truth[:rows, None])) / rows

    def count_classes(self, outputs: Tensors) -> int | None:
        """Returns None for an output of integers, which may be the classes themselves."""
        scores = outputs[self.output]
        return None if scores.dtype.kind in "iub" else max((2, *scores.shape[-1:]))

    def _truth_and_ranked(self, label: np.ndarray, outputs: Tensors) -> tuple[np.ndarray, np.ndarray]:
        ranked, classes = self._ranked(outputs[self.output], label)
        if self.class_count and classes and self.class_count != classes:
            raise BadLabel(
                f"is one of {self.class_count} folders, and {self.output} has {classes} classes. "
                "Give a folder for each class, or name each folder by its class's index"
            )
        return _classes(label, len(ranked), classes, self.output), ranked

    def _ranked(self, scores: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, int | None]:
        """The best classes of each row, and how many there are. Of equal scores the first wins, as in an app."""
        if not scores.size:
            raise BadLabel(f"has no answer to be held to, since {self.output} is empty")
        if scores.dtype.kind in "iub" and scores.size == label.size and self.k == 1:
            return scores.reshape(-1, 1).astype(np.int64), None
        rows: np.ndarray = scores.astype(np.float64).reshape(-1, scores.shape[-1] if scores.ndim else 1)
        if rows.shape[1] == 1:
            rows = np.hstack([np.full_like(rows, self.threshold), rows])
        if rows.shape[1] <= self.k:
            raise RequestError(f"metric: with {rows.shape[1]} classes, top{self.k} is always right. Use top1.")
        ranked = np.argsort(-rows, axis=1, kind="stable")[:, : self.k]
        return np.where(np.isnan(rows).any(axis=1, keepdims=True), -1, ranked), rows.shape[1]


def _some_rows(array: np.ndarray) -> np.ndarray:
    return array if len(array) <= _MOST_ELEMENTS else array[(_row_fractions() * len(array)).astype(np.int64)]


@functools.cache
def _row_fractions() -> np.ndarray:
    """Returns the same random places for every sample. A fixed stride could pick one column of an image."""
    return np.sort(np.random.default_rng(0).random(_MOST_ELEMENTS))


def _classes(label: np.ndarray, rows: int, classes: int | None, output: str) -> np.ndarray:
    values = _numbers(label)
    if classes and values.size == rows * classes:
        hot = values.reshape(rows, classes)
        if not ((hot == hot.max(axis=1, keepdims=True)).sum(axis=1) == 1).all():
            raise BadLabel("is not one-hot: no one class has the largest value. For several classes, give a metric")
        return hot.argmax(axis=1)
    if values.size != rows:
        raise BadLabel(
            f"has shape {format_shape(label.shape)}, and {output} has {rows} of {classes or 'one of its'} classes. "
            "Give an index for each, or one-hot rows"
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
    output: str
    perfect: ClassVar[float] = 0.0

    def __call__(self, label: np.ndarray, outputs: Tensors) -> Score:
        answer, truth = outputs[self.output], _numbers(label)
        if answer.size != truth.size or not truth.size:
            raise BadLabel(
                f"has shape {format_shape(label.shape)}, and {self.output} {format_shape(answer.shape)}. "
                "Give a true value for each of its values"
            )
        if not np.isfinite(truth).all():
            raise BadLabel("is not finite. Leave that sample out")
        return Score(float(np.abs(answer.astype(np.float64).ravel() - truth).mean()))

    def pair(self, label: np.ndarray, outputs: Tensors) -> tuple[np.ndarray, np.ndarray]:
        return _some_rows(_numbers(label)), _some_rows(outputs[self.output].astype(np.float64).ravel())

    @staticmethod
    def score(truth: np.ndarray, answer: np.ndarray) -> float:
        size = min(truth.size, answer.size)
        return -float(np.abs(answer[:size] - truth[:size]).mean())


@dataclass(frozen=True)
class UsersMetric:
    """`function(label, outputs)` gives a number for one sample, and more is better."""

    function: Callable[[np.ndarray, Tensors], Any]
    name: str
    perfect: ClassVar[None] = None

    def __call__(self, label: np.ndarray, outputs: Tensors) -> Score:
        try:
            value = self.function(label.copy(), {name: array.copy() for name, array in outputs.items()})
        except Exception as error:
            raise RequestError(f"metric: {self.name} raised {type(error).__name__}: {error}") from None
        is_one_value = isinstance(value, np.ndarray | np.generic) and value.size == 1 and value.dtype.kind in "biuf"
        if not (is_one_value or isinstance(value, numbers.Real)):
            raise RequestError(f"metric: {self.name} returned {value!r:.80}. Return one number for the sample.")
        return Score(float(np.asarray(value).item()))

    def pair(self, label: np.ndarray, outputs: Tensors) -> tuple[np.ndarray, Tensors]:
        return label, outputs

    def score(self, label: np.ndarray, outputs: Tensors) -> float:
        return self(label, outputs).value


Metric = ShareInTop | AbsoluteError | UsersMetric


def _numbers(label: np.ndarray) -> np.ndarray:
    if label.dtype.kind not in "biuf":
        raise BadLabel(
            f"is {label.dtype.name}, and not a number. Give indices or one-hot rows, or a metric of your own"
        )
    return label.astype(np.float64).ravel()
