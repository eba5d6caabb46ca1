"""Weighs a test's findings against its entry of expected_failures."""

from collections.abc import Collection
from dataclasses import replace

from tflite_testing._base.names import find
from tflite_testing._base.results import Finding, Result
from tflite_testing._base.tensors import Signature


def with_full_names(expected: Finding | None, signatures: Collection[Signature]) -> Finding | None:
    """Its outputs as findings have them. A bare name stands for that output of every signature."""
    if expected is None:
        return None
    complaint = "expected_failures: the model has no output named"
    found = (one for name in expected.outputs for one in find(name, signatures, "outputs", complaint))
    return replace(expected, outputs=tuple(dict.fromkeys(f"{key}/{spec.name}" for key, spec in found)))


def excuses(expected: Finding | None, finding: Finding) -> bool:
    if expected is None or expected.kind != finding.kind:
        return False
    return not expected.outputs or (bool(finding.outputs) and set(finding.outputs) <= set(expected.outputs))


def decide(result: Result) -> str:
    findings, expected = result.all_findings(), result.expected_failure
    if not all(excuses(expected, finding) for finding in findings):
        return "fail"
    if expected is None:
        return "pass"
    return "unexpected pass" if not findings or result.stale_outputs() else "expected failure"
