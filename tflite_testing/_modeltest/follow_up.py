"""Follows up on a failing check: saves the failing sample, diagnoses the cause, and saves an overlay of its errors."""

from collections.abc import Iterable
from dataclasses import replace

from tflite_testing._check.request import ModelTestRequest
from tflite_testing._core.files import not_saved
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._core.results import Diagnosis, Result, RunResult
from tflite_testing._modeltest.checker import Checker
from tflite_testing._modeltest.overlay import save_overlay
from tflite_testing._modeltest.replay import save_failing_sample
from tflite_testing._run.session import Check

# These causes do not depend on the device, so another device with the same findings reuses the diagnosis.
_SHARED_CAUSES = ("conversion", "quantization", "runtime", "swapped inputs", "swapped outputs")
_DEVICE_CAUSES = ("xnnpack", "delegate", "device")


def follow_up(request: ModelTestRequest, check: Check, checker: Checker, so_far: Result) -> RunResult:
    """Returns a failing check's result, with the command that replays its failing sample and with a diagnosis.

    An expected failure is not diagnosed. `so_far` has the results of the earlier devices.
    """
    call = check.device_run.failed_call or check.audit_call or check.comparison.failing_call()
    schedule = check.reference.schedule.up_to(call) if call else None
    try:
        replay = save_failing_sample(request, check, schedule) if schedule else None
        if schedule and any(saved.kind == "recorded" for saved in schedule.sequence):
            check = replace(check, notes=(*check.notes, Fact("failing_sample_is_real")))
    except OSError as error:
        replay, check = None, replace(check, notes=(*check.notes, not_saved("The failing sample", error)))
    expected = so_far.expected_failure
    unexpected = [finding for finding in check.comparison.findings() if not (expected and expected.covers(finding))]
    if not request.results.diagnose or not unexpected:
        return replace(check.result(), replay=replay)
    for earlier in so_far.runs:
        is_alike = _kinds_and_outputs(earlier.findings) == _kinds_and_outputs(check.comparison.findings())
        if is_alike and earlier.diagnosis and earlier.diagnosis.cause in _SHARED_CAUSES and not check.audit_failure:
            return replace(check.result(), diagnosis=earlier.diagnosis, replay=replay)
    check, diagnosis = _diagnose(check, checker, any(finding.kind == "run" for finding in unexpected))
    diagnoser = checker.diagnoser(check)
    diagnosis = diagnosis and diagnoser.with_known_bug(check, diagnoser.with_folded_layers(check, diagnosis))
    if request.results.report_dir and diagnosis and not check.device_run.failure:
        errors = diagnosis.error_by_layer or (checker.errors_by_layer(check) if check.audit_failure else ())
        if note := save_overlay(request, check, errors, diagnosis.op):
            check = replace(check, notes=(*check.notes, note))
    return replace(check.result(), diagnosis=diagnosis, replay=replay)


def is_worth_shrinking(request: ModelTestRequest, check: Check, run: RunResult) -> bool:
    """Returns whether the check shows a bug that a small standalone model can reproduce.

    Quantization loss and round-off are not bugs. A reproducer has one signature, and has neither the user's own
    reference, compare function, labels nor baseline.
    """
    if run.diagnosis and run.diagnosis.cause == "swapped inputs":
        return False
    if check.device_run.failure or check.audit_failure or check.in_float:
        return bool(check.device_run.failure) or not check.is_rounding_loss
    wrong = [output for output in run.outputs if output.verdict == "mismatch"]
    findings = [finding for finding in run.findings if finding.phase == "compare" and finding.in_values]
    call, cause = check.comparison.failing_call(), run.diagnosis and run.diagnosis.cause
    if not call or any(output.rule in ("custom", "top_k") for output in wrong):
        return False
    if all(finding.find("within_round_off") or finding.find("stuck") for finding in findings):
        return False
    needs_state = cause == "state" or (run.diagnosis and run.diagnosis.find("wrong_update_of_state"))
    if len({earlier.signature for earlier in check.reference.schedule.up_to(call).sequence}) > 1 and needs_state:
        return False
    if cause in _DEVICE_CAUSES:  # The builtin kernels are then the reproducer's reference.
        return True
    models = request.reference.models
    has_reference = not models.reference_function and not models.expected_outputs
    return has_reference and not check.is_rounding_loss and cause not in ("quantization", "float16", "swapped outputs")


def _kinds_and_outputs(findings: Iterable[Finding]) -> set[tuple[str, tuple[str, ...]]]:
    """Returns each finding's kind and outputs, by which the failures of two devices are compared."""
    return {(finding.kind, finding.outputs) for finding in findings}


def _diagnose(check: Check, checker: Checker, failed_to_run: bool) -> tuple[Check, Diagnosis | None]:
    diagnoser, call = checker.diagnoser(check), check.audit_call or check.comparison.failing_call()
    if failed_to_run:
        return check, diagnoser.failure(check)
    if (check := diagnoser.with_source_layers(check)).audit_failure:
        return check, diagnoser.audit_failure(check, check.audit_failure)
    if call is None:
        return check, None
    if check.in_float:
        return check, diagnoser.mismatch(check.in_float, check.reference.schedule.up_to(call))[1]
    return diagnoser.mismatch(check, check.reference.schedule.up_to(call))
