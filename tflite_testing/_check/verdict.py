"""Weighs a test's findings against its entry of expected_failures.

An entry accepts a loss of quality or accuracy only down to a bound. That is the one that the entry states, or else the
baseline's figure, or else a near miss of the test's own limit. An entry that states bounds describes a loss from
rounding, so it accepts a bug only if it says `bugs<=1`.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from tflite_testing._check.figures import Figure, figures_of, output_key, show_figure
from tflite_testing._core.names import find
from tflite_testing._core.results import (
    QUALITY_FIGURES,
    AuditResult,
    Bound,
    ExpectedFailure,
    Finding,
    OutputResult,
    Result,
)
from tflite_testing._core.tensors import Signature
from tflite_testing._options.table import AccuracyOptions
from tflite_testing._run.session import Check

_NEAR_MISS_DB = 3.0  # Twice the noise power that the limit allows.
_NEAR_MISS_SHARE = 0.02  # Two points of a share, and 2% of another metric.
_BOUND_DIGITS = 4


def with_full_names(expected: ExpectedFailure | None, signatures: Collection[Signature]) -> ExpectedFailure | None:
    """Names its outputs as findings do. A bare name stands for that output of every signature."""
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


def excuses(expected: Finding | None, finding: Finding) -> bool:
    if expected is None or expected.kind != finding.kind or finding.past_bound:
        return False
    return not expected.outputs or (bool(finding.outputs) and set(finding.outputs) <= set(expected.outputs))


def with_bounds_checked(
    check: Check, expected: ExpectedFailure | None, limits: AccuracyOptions, baseline: dict[tuple[str, str], bool]
) -> Check:
    """Adds a finding for each output that is expected to fail, and is worse than the entry accepts.

    `baseline` tells, by output and figure, whether a recorded figure holds.
    """
    if expected is None:
        return check
    excused = {key for finding in check.judgement.findings() if excuses(expected, finding) for key in finding.outputs}
    findings = list(check.judgement.other_findings)
    for output in (output for output in check.judgement.outputs if output_key(output) in excused):
        if excesses := list(_excesses(output, check.audit, expected, limits, baseline)):
            message = f"Output {output.name} is worse than expected_failures accepts: {', and '.join(excesses)}."
            findings.append(Finding("mismatch", message, (output_key(output),), past_bound=True))
    return replace(check, judgement=replace(check.judgement, other_findings=tuple(findings)))


def _excesses(
    output: OutputResult,
    audit: AuditResult | None,
    expected: ExpectedFailure,
    limits: AccuracyOptions,
    baseline: dict[tuple[str, str], bool],
) -> Iterator[str]:
    key, figures = output_key(output), figures_of(output, limits)
    stated = {bound.figure: bound.value for bound in expected.bounds if bound.output is None}
    own = {bound.figure: bound.value for bound in expected.bounds if bound.output == key}
    if (stated or own) and _has_bug(output, audit) and (stated | own).get("bugs", 0) < 1:
        yield "the model has a bug (the entry's bounds accept only a loss from rounding)"
    for figure in figures:
        now = f"{figure.name} is {show_figure(figure.name, figure.rounded())}"
        if (bound := (stated | own).get(figure.bound_name)) is not None:
            if figure.loss(bound, figure.rounded()) > 0:
                yield f"{now} (the entry's bound: {show_figure(figure.name, bound)})"
        elif (key, figure.name) in baseline:
            if not baseline[key, figure.name]:
                yield f"{now} (the entry states no bound, so the baseline applies)"
        elif figure.limit is not None and figure.loss(near_miss := _near_miss(figure), figure.rounded()) > 0:
            yield f"{now} (the entry states no bound, so it accepts only {show_figure(figure.name, near_miss)})"
    # An entry may cover float modes too, which have no SQNR. They have an accuracy, if there are labels.
    for name in own.keys() - {figure.bound_name for figure in figures} - set(QUALITY_FIGURES):
        yield f"its {name} could not be measured"


def _has_bug(output: OutputResult, audit: AuditResult | None) -> bool:
    is_wrong = output.verdict == "mismatch" and output.rule in ("float", "exact")
    return is_wrong or bool(audit and not audit.passed)


def _near_miss(figure: Figure) -> float:
    assert figure.limit is not None
    if figure.name == "sqnr_db":
        return figure.limit - _NEAR_MISS_DB
    if figure.name == "max_error":
        return figure.limit * 10 ** (_NEAR_MISS_DB / 20)
    is_relative = figure.accuracy and not figure.accuracy.is_a_share
    return round(figure.worsened(figure.limit, _NEAR_MISS_SHARE * (abs(figure.limit) if is_relative else 1)), 6)


def bounds_to_accept(result: Result) -> list[Bound]:
    """Returns the bounds that accept the failing outputs' figures as they are now, on each device and on any CPU."""
    failing = {key for finding in result.all_findings() for key in finding.outputs}
    worst: dict[tuple[str, str], float] = {}
    outputs = [(output, run.audit) for run in result.runs for output in run.outputs if output_key(output) in failing]
    for output, _ in outputs:
        for figure in figures_of(output):
            loss = figure.margin(figure.value) if math.isfinite(figure.value) else math.inf
            bound = figure.worsened(figure.value if math.isfinite(figure.value) else 0, loss)
            place = output_key(output), figure.bound_name
            if place not in worst or figure.loss(worst[place], bound) > 0:
                worst[place] = _shortened(figure, bound)
    if worst:
        worst |= {(output_key(output), "bugs"): 1 for output, audit in outputs if _has_bug(output, audit)}
    return [Bound(key, name, value) for (key, name), value in worst.items()]


def _shortened(figure: Figure, bound: float) -> float:
    """Returns the bound with few digits, if that keeps most of its margin."""
    short = float(f"{bound:.{_BOUND_DIGITS}g}")
    return short if abs(short - bound) <= figure.margin(figure.value) / 4 else bound


def decide(result: Result) -> str:
    findings, expected = result.all_findings(), result.expected_failure
    if not all(excuses(expected, finding) for finding in findings):
        return "fail"
    if expected is None:
        return "pass"
    return "unexpected pass" if not findings or result.stale_outputs() else "expected failure"
