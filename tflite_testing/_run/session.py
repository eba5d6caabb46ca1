"""A session of warm workers, in which one check follows another at the cost of its own work alone."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from tflite_testing._convert.job import Conversion, convert
from tflite_testing._core.calls import Call
from tflite_testing._core.errors import ModelError
from tflite_testing._core.findings import Fact, Finding, Statement, verdict
from tflite_testing._core.results import AuditResult, DeviceResult, OutputResult, RefusedOp, RunResult
from tflite_testing._devices.protocol import Device
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, VerdictOptions
from tflite_testing._reference.reference import Reference
from tflite_testing._run.audit_fault import AuditFault
from tflite_testing._run.judging import Judgement, judge, settle_criteria
from tflite_testing._run.running import Recording, run_on
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded
from tflite_testing._workers.pool import Workers
from tflite_testing._workers.worker import Worker


@dataclass(frozen=True)
class Check:
    """One model, held to one reference on one device.

    A model test on another device than the host's CPU adds `notes`, `warnings` and the ops that it has `refused`.
    An audit adds the last four fields. Of a fault it gives a call that shows it, and either the fault itself, or the
    failed check of the model `in_float`, to be diagnosed like any float model.
    """

    model: Flatbuffer
    reference: Reference
    device: Device
    recording: Recording
    judgement: Judgement
    notes: tuple[Statement, ...] = ()
    warnings: tuple[Statement, ...] = ()
    refused: tuple[RefusedOp, ...] = ()
    audit: AuditResult | None = None
    audit_call: Call | None = None
    audit_fault: AuditFault | None = None
    in_float: "Check | None" = None

    def findings(self) -> tuple[Finding, ...]:
        vacuous = [self.judgement.vacuous] if self.judgement.vacuous else []
        return (*self.reference.binding.differences, *self.judgement.findings(), *vacuous)

    @property
    def passed(self) -> bool:
        return verdict(self.findings()) == "pass"

    def with_outputs(self, outputs: Iterable[OutputResult]) -> "Check":
        return replace(self, judgement=replace(self.judgement, outputs=tuple(outputs)))

    def with_findings(self, findings: Iterable[Finding]) -> "Check":
        others = (*self.judgement.other_findings, *findings)
        return replace(self, judgement=replace(self.judgement, other_findings=others))

    def result(self) -> RunResult:
        """Returns what the reports show. There, an output whose values cause any finding is a mismatch."""
        failing = {key: found for found in self.judgement.other_findings if found.in_values for key in found.outputs}
        outputs = tuple(
            output.judged(False, _figures(failing[output.key]))
            if output.key in failing and output.verdict != "mismatch"
            else output
            for output in self.judgement.outputs
        )
        judged: Any = {"outputs": outputs, "findings": self.judgement.findings(), "audit": self.audit}
        device, facts = self.device, dict(vars(self.recording.facts), notes=(*self.recording.facts.notes, *self.notes))
        judged |= facts
        about = device.title, device.hardware, device.precision or "float32", judged.pop("arena_bytes")
        judged["device"] = None if device.on_host else DeviceResult(*about, self.refused, self.warnings)
        return RunResult(device.name, calls=self.recording.calls, **judged)


def _figures(finding: Finding) -> Statement:
    return finding.fact["figures"] if isinstance(finding.fact, Fact) else finding.fact


class Session(Workers):
    """It reads every model afresh, and replaces a worker that has crashed. docs/architecture.md shows a loop."""

    _has_custom_ops = False

    def convert(self, source: OpenSource, options: ConversionOptions, inputs: InputOptions) -> Conversion:
        if self._has_custom_ops:  # TensorFlow can neither forget an op nor take it twice.
            self.worker().close()
        self._has_custom_ops = bool(options.custom_opdefs)
        return convert(self.worker(), source, options, inputs)

    def worker_for(self, device: Device) -> Worker:
        """Each device has its own, so that one's bad memory is never blamed on another."""
        return self.worker(device.name, device.options.runtime_python if device.on_host else None)

    def ready(self, device: Device, model: Flatbuffer) -> Device:
        """Installed, and with the hardware and the precision that the model gets there."""
        if device.on_host:
            return device
        device.set_up()
        return device if device.hardware else self.worker_for(device).call(type(device).for_model, device, model)

    def compare(
        self, model: Flatbuffer, reference: Reference, device: Device, rules: VerdictOptions | None = None
    ) -> Check:
        """Runs the model, and compares its outputs with the reference's: the first step of `_check/pipeline.py`.

        Raises ModelError if the model does not take the reference's inputs.
        """
        if not reference.binding.runnable:
            raise ModelError("mismatch", "The model does not take the inputs of its reference.")
        rules, device = rules or VerdictOptions(), self.ready(device, model)
        criteria = settle_criteria(rules, reference, model, device.precision)
        recording = self.run(device, model, reference)
        judgement = judge(recording, reference, criteria, rules, self.worker())
        if device.falls_back and not recording.failure and not recording.facts.delegated_ops:
            idle = Finding("vacuous", "run", Fact("device_took_no_op", device=device.phrase))
            judgement = replace(judgement, other_findings=(*judgement.other_findings, idle))
        check = Check(model, reference, device, recording, judgement)
        if any(output.unmeasured for output in check.judgement.outputs) and not check.judgement.vacuous:
            from tflite_testing._run.unmeasured import confirmed, unverified

            check = check.with_outputs(confirmed(judgement.outputs, model, recording, reference, device, self.run))
            if not rules.audit and is_rounded(model):
                return check.with_findings(unverified(check.judgement.outputs))
        return check

    def run(self, device: Device, model: Flatbuffer, reference: Reference) -> Recording:
        return run_on(device, self.worker_for(device), model, reference)
