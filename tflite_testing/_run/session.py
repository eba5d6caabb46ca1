"""A session of warm workers, in which one check follows another at the cost of its own work alone.

A wrong op that the audit found, as a check carries it to the diagnosis.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from tflite_testing._convert.job import Conversion, convert
from tflite_testing._core.calls import Call
from tflite_testing._core.errors import ModelError
from tflite_testing._core.findings import Fact, Finding, Statement, WrongOp, verdict
from tflite_testing._core.results import AuditResult, DeviceResult, Diagnosis, OutputResult, RunResult, UnsupportedOp
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import side_of
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, VerdictOptions
from tflite_testing._reference.reference import Reference
from tflite_testing._run.comparison import Comparison, compare_outputs, settle_criteria
from tflite_testing._run.running import DeviceRun, run_on
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor
from tflite_testing._tflite.layer_names import layer_name
from tflite_testing._tflite.numerics import is_rounded
from tflite_testing._workers.pool import Workers
from tflite_testing._workers.worker import Worker


@dataclass(frozen=True)
class AuditFailure:
    """A wrong op. `error` is relative to the tensor's size. `call` is one that shows it."""

    part: Literal["constant", "wiring", "kernel"]
    op: Op
    fact: Fact
    error: float
    call: Call | None = None
    tensor: Tensor | None = None  # A wrong constant.
    layer: str | None = None  # If it is known better than from the op's result.
    device: Device | None = None  # Whose kernel is wrong.

    @property
    def layer_name(self) -> str:
        return self.layer or layer_name(self.op.layer)

    def statement(self) -> Fact:
        return Fact("audit_failure", op=self.op.label, layer=self.layer_name, fault=self.fact)

    def wrong_op(self) -> WrongOp:
        return WrongOp(self.op.subgraph, self.op.index, self.op.code.name, self.layer_name, 0.0, self.error)

    def diagnosis(self) -> Diagnosis:
        device = self.device
        fact = Fact("audited_op_is_wrong", op=self.op.label, layer=self.layer_name, device=device and device.phrase)
        return Diagnosis(side_of(device) if device else "conversion", (fact,), self.wrong_op())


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
    device_run: DeviceRun
    comparison: Comparison
    notes: tuple[Statement, ...] = ()
    warnings: tuple[Statement, ...] = ()
    refused: tuple[UnsupportedOp, ...] = ()
    audit: AuditResult | None = None
    audit_call: Call | None = None
    audit_failure: AuditFailure | None = None
    in_float: "Check | None" = None

    def findings(self) -> tuple[Finding, ...]:
        vacuous = [self.comparison.vacuous] if self.comparison.vacuous else []
        return (*self.reference.binding.differences, *self.comparison.findings(), *vacuous)

    @property
    def passed(self) -> bool:
        return verdict(self.findings()) == "pass"

    def with_outputs(self, outputs: Iterable[OutputResult]) -> "Check":
        return replace(self, comparison=replace(self.comparison, outputs=tuple(outputs)))

    def with_findings(self, findings: Iterable[Finding]) -> "Check":
        others = (*self.comparison.other_findings, *findings)
        return replace(self, comparison=replace(self.comparison, other_findings=others))

    def result(self) -> RunResult:
        """Returns what the reports show. There, an output whose values cause any finding is a mismatch."""
        failing = {key: found for found in self.comparison.other_findings if found.in_values for key in found.outputs}
        outputs = tuple(
            output.judged(False, _figures(failing[output.key]))
            if output.key in failing and output.verdict != "mismatch"
            else output
            for output in self.comparison.outputs
        )
        judged: Any = {"outputs": outputs, "findings": self.comparison.findings(), "audit": self.audit}
        device, facts = (
            self.device,
            dict(vars(self.device_run.facts), notes=(*self.device_run.facts.notes, *self.notes)),
        )
        judged |= facts
        about = device.title, device.hardware, device.precision or "float32", judged.pop("arena_bytes")
        judged["device"] = None if device.on_host else DeviceResult(*about, self.refused, self.warnings)
        return RunResult(device.name, calls=self.device_run.calls, **judged)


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
        device_run = self.run(device, model, reference)
        comparison = compare_outputs(device_run, reference, criteria, rules, self.worker())
        if device.falls_back and not device_run.failure and not device_run.facts.delegated_ops:
            idle = Finding("vacuous", "run", Fact("device_took_no_op", device=device.phrase))
            comparison = replace(comparison, other_findings=(*comparison.other_findings, idle))
        check = Check(model, reference, device, device_run, comparison)
        if any(output.unmeasured for output in check.comparison.outputs) and not check.comparison.vacuous:
            from tflite_testing._run.inconclusive import confirmed, unverified

            check = check.with_outputs(confirmed(comparison.outputs, model, device_run, reference, device, self.run))
            if not rules.audit and is_rounded(model):
                return check.with_findings(unverified(check.comparison.outputs))
        return check

    def run(self, device: Device, model: Flatbuffer, reference: Reference) -> DeviceRun:
        return run_on(device, self.worker_for(device), model, reference)
