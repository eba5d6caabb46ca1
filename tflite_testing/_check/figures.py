"""The figures of quality and accuracy that baselines record and expected failures bound."""

import math
from dataclasses import dataclass

from tflite_testing._compare.thresholds import BASELINE_MARGINS, BASELINE_SAMPLES
from tflite_testing._core.findings import LOWER_IS_BETTER, OWN_METRIC
from tflite_testing._core.results import SHARE_METRICS, Accuracy, OutputResult
from tflite_testing._options.table import AccuracyOptions

_DIGITS = {"sqnr_db": 2, "agreement": 4}
_METRIC_DIGITS = 6
_MAX_ERROR_MARGIN = 0.1  # Of itself: another CPU may round the worst value the other way.


@dataclass(frozen=True)
class Figure:
    """One measurement of one output.

    `limit` is the worst value that the output's rule or the accuracy limits accept, if there is one.
    """

    name: str
    value: float
    limit: float | None = None
    accuracy: Accuracy | None = None

    @property
    def bound_name(self) -> str:
        """The name that it has in expected_failures."""
        return OWN_METRIC if self.accuracy and self.name not in (*SHARE_METRICS, "mae") else self.name

    def loss(self, before: float, after: float) -> float:
        """Returns how much worse `after` is than `before`. NaN is worse than any number."""
        if math.isnan(after):
            return 0.0 if before == self.worsened(0, math.inf) else math.inf
        return 0.0 if before == after else after - before if self.name in LOWER_IS_BETTER else before - after

    def worsened(self, value: float, loss: float) -> float:
        return value + loss if self.name in LOWER_IS_BETTER else value - loss

    def margin(self, at: float) -> float:
        """Returns how far the figure of one model may differ between machines, near the value `at`."""
        if self.accuracy:
            unit = 1 if self.accuracy.is_a_share else abs(at)
            return unit * BASELINE_SAMPLES / self.accuracy.samples + 10**-_METRIC_DIGITS
        return BASELINE_MARGINS.get(self.name, _MAX_ERROR_MARGIN * abs(at))

    def rounded(self) -> float:
        return round(self.value, _DIGITS.get(self.name, _METRIC_DIGITS))


def figures_of(output: OutputResult, limits: AccuracyOptions | None = None) -> list[Figure]:
    """Returns an output's figures, with accuracy first. NaN or a wrong shape gives a figure its worst value."""
    figures = []
    if accuracy := output.accuracy:
        limit = _accuracy_limit(accuracy, limits) if limits else None
        figures.append(Figure(accuracy.metric, accuracy.model, limit, accuracy))
    if output.rule == "sqnr" and output.sqnr_db is not None:
        figures.append(Figure("sqnr_db", output.sqnr_db, None if output.unmeasured else output.min_sqnr_db))
    elif output.rule == "sqnr" and output.verdict == "mismatch":
        figures.append(Figure("sqnr_db", -math.inf, 0.0))
    if output.agreement is not None:
        figures.append(Figure("agreement", output.agreement, output.min_agreement))
    if output.rule == "tolerance" and output.largest_error is not None:
        # The tolerance may differ from value to value, so the limit is where all errors, scaled alike, would meet it.
        share = (output.tolerance or 0) / output.error if output.error else 1
        figures.append(Figure("max_error", output.largest_error, output.largest_error * share if share else 0.0))
    return figures


def _accuracy_limit(accuracy: Accuracy, limits: AccuracyOptions) -> float:
    """Returns the strictest of the user's limits, or without any the reference's own score."""
    sign, drop = -1 if accuracy.is_an_error else 1, limits.max_accuracy_drop
    given = (limits.min_accuracy, None if drop is None else accuracy.reference - sign * drop)
    limits_given = (limit for limit in given if limit is not None)
    return max(limits_given, key=lambda limit: sign * limit, default=accuracy.reference)
