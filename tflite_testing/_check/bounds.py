"""Checks an expected failure against its bounds, and suggests the bounds that would accept a new failure.

An entry of `expected_failures` accepts a loss of quality or accuracy only down to a bound, so a loss that grows fails
the test. The bound is the one that the entry states, or else the baseline's figure, or else a near miss of the test's
own limit. An entry that states bounds describes a loss from rounding, so it accepts a bug (a failed audit or a wrong
float output) only if it includes `bugs<=1`.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from tflite_testing._check.figures import Figure, figures_of
from tflite_testing._core.findings import QUALITY_FIGURES, Bound, ExpectedFailure, Fact, Finding
from tflite_testing._core.names import find
from tflite_testing._core.results import AuditResult, OutputResult, Result
from tflite_testing._core.tensors import Signature
from tflite_testing._options.table import AccuracyOptions
from tflite_testing._run.session import Check

_NEAR_MISS_DB = 3.0  # Twice the noise power that the limit allows.
_NEAR_MISS_FRACTION = 0.02  # Two points of top-k accuracy or agreement, and 2% of any other metric.
_BOUND_DIGITS = 4


def with_full_names(expected: ExpectedFailure | None, signatures: Collection[Signature]) -> ExpectedFailure | None:
    """Returns the expected failure with its outputs named as in findings: signature/name.

    A bare name stands for the output of that name in every signature.
    """
    if expected is None:
        return None

    def full_names(name: str) -> list[str]:
        found = find(name, signatures, "outputs", "expected_failures: the model has no output named")
        return [f"{key}/{spec.name}" for key, spec in found]

    outputs = dict.fromkeys(full for name in expected.outputs for full in full_names(name))
    bounds = (
        replace(bound, output=full)
        for bound in expected.bounds
        for full in (full_names(bound.output) if bound.output else [None])
    )
    return replace(expected, outputs=tuple(outputs), bounds=tuple(bounds))


def with_bounds_checked(
    check: Check, expected: ExpectedFailure | None, limits: AccuracyOptions, baseline: dict[tuple[str, str], bool]
) -> Check:
    """Adds a finding for each output that is expected to fail, but is worse than the expected failure accepts.

    `baseline` says, by output and figure, whether the figure meets its recorded value.
    """
    if expected is None:
        return check
    covered = {key for finding in check.comparison.findings() if expected.covers(finding) for key in finding.outputs}
    findings = []
    for output in (output for output in check.comparison.outputs if output.key in covered):
        if excesses := list(_exceeded_bounds(output, check.audit, expected, limits, baseline)):
            worse = Fact("worse_than_expected", output=output.label, excesses=excesses)
            findings.append(Finding("mismatch", "bound", worse, (output.key,)))
    return check.with_findings(findings)


def _exceeded_bounds(
    output: OutputResult,
    audit: AuditResult | None,
    expected: ExpectedFailure,
    limits: AccuracyOptions,
    baseline: dict[tuple[str, str], bool],
) -> Iterator[Fact]:
    """Yields a fact for each bound that an output exceeds, or that names a figure which was not measured."""
    key, figures = output.key, figures_of(output, limits)
    common = {bound.figure: bound.value for bound in expected.bounds if bound.output is None}
    own = {bound.figure: bound.value for bound in expected.bounds if bound.output == key}
    if (common or own) and _has_bug(output, audit) and (common | own).get("bugs", 0) < 1:
        yield Fact("bug_beside_bounds")
    for figure in figures:
        name, value = figure.name, figure.rounded()
        if (bound := (common | own).get(figure.bound_name)) is not None:
            if figure.loss(bound, figure.rounded()) > 0:
                yield Fact("past_stated_bound", figure=name, value=value, bound=bound)
        elif (key, figure.name) in baseline:
            if not baseline[key, figure.name]:
                yield Fact("past_baseline_bound", figure=name, value=value)
        elif figure.limit is not None and figure.loss(near_miss := _near_miss(figure), figure.rounded()) > 0:
            yield Fact("past_near_miss", figure=name, value=value, bound=near_miss)
    # An entry may cover float modes too, which have no SQNR. They have an accuracy, if there are labels.
    for name in own.keys() - {figure.bound_name for figure in figures} - set(QUALITY_FIGURES):
        yield Fact("bound_not_measured", figure=name)


def _has_bug(output: OutputResult, audit: AuditResult | None) -> bool:
    is_wrong = output.verdict == "mismatch" and output.rule in ("float", "exact")
    return is_wrong or bool(audit and not audit.passed)


def _near_miss(figure: Figure) -> float:
    """Returns the worst SQNR or accuracy that an expected_failures entry accepts if it states no number itself.

    That is a little worse than what a passing test needs, so only a near miss counts as the expected failure.
    """
    assert figure.limit is not None
    if figure.name == "sqnr_db":
        return figure.limit - _NEAR_MISS_DB
    if figure.name == "max_error":
        return figure.limit * 10 ** (_NEAR_MISS_DB / 20)
    is_relative = figure.accuracy and not figure.accuracy.is_fraction_metric
    return round(figure.worsened(figure.limit, _NEAR_MISS_FRACTION * (abs(figure.limit) if is_relative else 1)), 6)


def bounds_to_accept(result: Result) -> list[Bound]:
    """Returns bounds that accept the failing outputs' current figures on every device, with a margin for other CPUs."""
    failing = {key for finding in result.all_findings() for key in finding.outputs}
    worst: dict[tuple[str, str], float] = {}
    outputs = [(output, run.audit) for run in result.runs for output in run.outputs if output.key in failing]
    for output, _ in outputs:
        for figure in figures_of(output):
            loss = figure.margin(figure.value) if math.isfinite(figure.value) else math.inf
            bound = figure.worsened(figure.value if math.isfinite(figure.value) else 0, loss)
            key_and_name = output.key, figure.bound_name
            if key_and_name not in worst or figure.loss(worst[key_and_name], bound) > 0:
                worst[key_and_name] = _shortened(figure, bound)
    if worst:
        worst |= {(output.key, "bugs"): 1 for output, audit in outputs if _has_bug(output, audit)}
    return [Bound(key, name, value) for (key, name), value in worst.items()]


def _shortened(figure: Figure, bound: float) -> float:
    """Returns the bound rounded to a few digits, or unchanged if rounding would use up much of its margin."""
    short = float(f"{bound:.{_BOUND_DIGITS}g}")
    return short if abs(short - bound) <= figure.margin(figure.value) / 4 else bound
