"""The figures of an output's quality and accuracy, which baselines record and expected failures put bounds on."""

import math
from dataclasses import dataclass

from tflite_testing._compare.thresholds import BASELINE_MARGINS, BASELINE_SAMPLES
from tflite_testing._core.findings import LOWER_IS_BETTER, OWN_METRIC
from tflite_testing._core.results import FRACTION_METRICS, Accuracy, OutputResult
from tflite_testing._options.table import AccuracyOptions

_DIGITS = {"sqnr_db": 2, "agreement": 4}
_METRIC_DIGITS = 6
_MAX_ERROR_MARGIN = 0.1  # A fraction of the error, since another CPU may round the worst value the other way.


@dataclass(frozen=True)
class Figure:
    """One measurement of one output, such as its SQNR or its top-1 accuracy.

    `limit` is the worst value that the output's rule or the accuracy limits accept, if there is one.
    """

    name: str
    value: float
    limit: float | None = None
    accuracy: Accuracy | None = None

    @property
    def bound_name(self) -> str:
        """The figure's name in the bounds of `expected_failures`."""
        return OWN_METRIC if self.accuracy and self.name not in (*FRACTION_METRICS, "mae") else self.name

    def loss(self, before: float, after: float) -> float:
        """Returns how much worse `after` is than `before`. NaN is worse than any number."""
        if math.isnan(after):
            return 0.0 if before == self.worsened(0, math.inf) else math.inf
        if before == after:
            return 0.0
        return after - before if self.name in LOWER_IS_BETTER else before - after

    def worsened(self, value: float, loss: float) -> float:
        """Returns `value` made worse by `loss`: higher for an error, and lower for any other figure."""
        return value + loss if self.name in LOWER_IS_BETTER else value - loss

    def margin(self, at: float) -> float:
        """Returns how far one model's figure may differ between machines, when its value is near `at`."""
        if self.accuracy:
            unit = 1 if self.accuracy.is_fraction_metric else abs(at)
            return unit * BASELINE_SAMPLES / self.accuracy.samples + 10**-_METRIC_DIGITS
        return BASELINE_MARGINS.get(self.name, _MAX_ERROR_MARGIN * abs(at))

    def rounded(self) -> float:
        """Returns the value with as many decimals as a baseline stores."""
        return round(self.value, _DIGITS.get(self.name, _METRIC_DIGITS))


def figures_of(output: OutputResult, limits: AccuracyOptions | None = None) -> list[Figure]:
    """Returns an output's figures, with accuracy first. An SQNR that NaN prevented from being measured is -inf."""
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
        # Tolerances differ between elements. The limit is the largest error after scaling all errors to just pass.
        factor = (output.tolerance or 0) / output.error if output.error else 1
        figures.append(Figure("max_error", output.largest_error, output.largest_error * factor if factor else 0.0))
    return figures


def _accuracy_limit(accuracy: Accuracy, limits: AccuracyOptions) -> float:
    """Returns the strictest of the user's accuracy limits, or the reference's own score if there is no limit."""
    sign, drop = -1 if accuracy.is_error_metric else 1, limits.max_accuracy_drop
    given = (limits.min_accuracy, None if drop is None else accuracy.reference - sign * drop)
    limits_given = (limit for limit in given if limit is not None)
    return max(limits_given, key=lambda limit: sign * limit, default=accuracy.reference)
