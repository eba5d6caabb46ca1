"""Turns a model test's result into JUnit cases."""

from collections.abc import Iterator
from dataclasses import replace

from tflite_testing._core.results import OutputResult, Result, RunResult
from tflite_testing._report.junit import JunitCase
from tflite_testing._report.lines import accuracy_lines, diagnosis_lines, other_findings
from tflite_testing._report.phrases import about_output, split_advice
from tflite_testing._report.wording import describe
from tflite_testing._run.comparison import worst_value


def model_test_cases(result: Result) -> list[JunitCase]:
    """Returns a model test as JUnit cases: one for each output on each device, and one for each other finding.

    At least one case fails if the test fails, and none fails if it passes.
    """
    cases = [JunitCase(finding.kind, failure=describe(finding.fact)) for finding in result.findings]
    for run in result.runs:
        cases += [replace(case, classname=f"{result.name}.{run.delegate}") for case in _run_cases(run)]
    reason = result.expected_failure.reason if result.expected_failure else ""
    if result.passed:
        return [case if case.failure is None else _as_expected_failure(case, reason) for case in cases]
    if result.verdict == "unexpected pass":
        cases.append(JunitCase("expected_failures", failure=f"The model passes, but is expected to fail: {reason}"))
    return cases


def _run_cases(run: RunResult) -> Iterator[JunitCase]:
    yield from (_output_case(output, run) for output in run.outputs)
    yield from (JunitCase(finding.kind, failure=describe(finding.fact)) for finding in other_findings(run))


def _output_case(output: OutputResult, run: RunResult) -> JunitCase:
    name = f"{output.signature}/{output.name}"
    lines = [about_output(output.label, describe(output.summary)), *map(describe, output.details)]
    if output.accuracy:
        lines += accuracy_lines(output.accuracy)
    if output.verdict == "match":
        return JunitCase(name, output="\n".join(lines))
    if output.verdict != "mismatch":
        return JunitCase(name, skipped=f"{output.verdict}: {describe(output.summary)}".removesuffix(": "))
    if worst := worst_value(output.evidence):
        lines.insert(1, describe(worst))
    failure, advice = split_advice("\n".join(lines))
    lines = [failure, *(diagnosis_lines(run.diagnosis) if run.diagnosis else ()), *advice]
    if run.replay:
        lines.append(f"Replay: {run.replay}")
    return JunitCase(name, failure="\n".join(lines))


def _as_expected_failure(case: JunitCase, reason: str) -> JunitCase:
    return replace(case, failure=None, skipped=f"expected failure: {reason}\n{case.failure}")
