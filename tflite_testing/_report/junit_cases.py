"""A model test as JUnit cases: one for each delegate, signature and output, and one for each other finding."""

from collections.abc import Iterator
from dataclasses import replace

from tflite_testing._core.results import OutputResult, Result, RunResult
from tflite_testing._report.junit import JunitCase
from tflite_testing._report.lines import accuracy_lines, other_findings
from tflite_testing._report.wording import describe
from tflite_testing._run.judging import worst_value


def model_test_cases(result: Result) -> list[JunitCase]:
    """Some case fails if, and only if, the test does."""
    cases = [JunitCase(finding.kind, failure=describe(finding.fact)) for finding in result.findings]
    for run in result.runs:
        cases += [replace(case, classname=f"{result.name}.{run.delegate}") for case in _run_cases(run)]
    reason = result.expected_failure.reason if result.expected_failure else ""
    if result.passed:
        return [case if case.failure is None else _excused(case, reason) for case in cases]
    if result.verdict == "unexpected pass":
        cases.append(JunitCase("expected_failures", failure=f"It passes, but is expected to fail: {reason}"))
    return cases


def _run_cases(run: RunResult) -> Iterator[JunitCase]:
    yield from (_output_case(output, run) for output in run.outputs)
    yield from (JunitCase(finding.kind, failure=describe(finding.fact)) for finding in other_findings(run))


def _output_case(output: OutputResult, run: RunResult) -> JunitCase:
    name = f"{output.signature}/{output.name}"
    lines = [f"{output.name} {describe(output.summary)}".strip(), *map(describe, output.details)]
    lines += accuracy_lines(output.accuracy) if output.accuracy else ()
    if output.verdict == "match":
        return JunitCase(name, output="\n".join(lines))
    if output.verdict != "mismatch":
        return JunitCase(name, skipped=f"{output.verdict}: {describe(output.summary)}".removesuffix(": "))
    lines += [describe(worst)] if (worst := worst_value(output.evidence)) else []
    lines += map(describe, run.diagnosis.facts) if run.diagnosis else ()
    lines += [f"Replay: {run.replay}"] if run.replay else ()
    return JunitCase(name, failure="\n".join(lines))


def _excused(case: JunitCase, reason: str) -> JunitCase:
    return replace(case, failure=None, skipped=f"expected failure: {reason}\n{case.failure}")
