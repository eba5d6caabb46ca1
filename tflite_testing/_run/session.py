"""The `Session`, which keeps workers alive so that many models can be checked cheaply, and the `Check` it returns."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from tflite_testing._compare.comparator import Criteria
from tflite_testing._convert.job import Conversion, convert
from tflite_testing._core.calls import SEARCHED, Call
from tflite_testing._core.errors import ModelError
from tflite_testing._core.findings import Fact, Finding, Statement, WrongOp, verdict
from tflite_testing._core.results import (
    AuditResult,
    DeviceResult,
    Diagnosis,
    Gate,
    OutputResult,
    RunResult,
    UnsupportedOp,
)
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import cause_for_device
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, VerdictOptions
from tflite_testing._reference.reference import Reference
from tflite_testing._run.comparison import Comparison, compare_outputs, output_criteria
from tflite_testing._run.running import DeviceRun, run_on
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor
from tflite_testing._tflite.layer_names import layer_name
from tflite_testing._tflite.numerics import is_rounded
from tflite_testing._workers.pool import Workers
from tflite_testing._workers.worker import Worker


@dataclass(frozen=True)
class AuditFailure:
    """A wrong op that the audit found, or an op that loses its whole signal to rounding.

    `error` is relative to the tensor's magnitude. `call` is a call that shows the error, if it takes one.
    """

    part: Literal["constant", "wiring", "kernel", "signal"]
    op: Op
    fact: Fact
    error: float
    call: Call | None = None
    tensor: Tensor | None = None  # The wrong constant.
    layer: str | None = None  # The layer's name, if there is a better one than the op's own.
    origin: str = ""  # Where the user can find that layer.
    device: Device | None = None  # The device whose kernel is wrong.
    float_ops: tuple[Op, ...] = ()  # The ops to leave in float to restore a lost signal.

    @property
    def layer_name(self) -> str:
        return self.layer or layer_name(self.op.layer)

    def statement(self) -> Fact:
        return Fact("audit_failure", op=self.op.label, layer=self.source_layer(), fault=self.fact)

    def source_layer(self) -> Fact:
        return Fact("source_layer", layer=self.layer_name, origin=self.origin)

    def wrong_op(self) -> WrongOp:
        return WrongOp(
            self.op.subgraph, self.op.index, self.op.code.name, self.layer_name, 0.0, self.error, self.origin
        )

    def diagnosis(self) -> Diagnosis:
        if self.part == "signal":
            fact = Fact("signal_is_rounded_away", op=self.op.label, layer=self.layer_name)
            return Diagnosis("quantization", (fact,), self.wrong_op(), quantization="rounding")
        device, layer = self.device, self.source_layer()
        fact = Fact("audited_op_is_wrong", op=self.op.label, layer=layer, device=device and device.phrase)
        return Diagnosis(cause_for_device(device) if device else "conversion", (fact,), self.wrong_op())


@dataclass(frozen=True)
class Check:
    """The outcome of comparing one model with one reference on one device.

    On a device other than the host's CPU, `warnings` are about overflow, and `refused` lists the unsupported ops.

    The audit sets the last five fields. After a failed audit, `audit_call` shows the failure. `audit_failure` is the
    wrong op if that is known. Otherwise `in_float` is the failed check of the model run in float, which can be
    diagnosed like any float model. `rounds_correctly` means that the wrong outputs come from ops that all pass the
    audit on this device, so that no kernel is at fault.
    """

    model: Flatbuffer
    reference: Reference
    device: Device
    device_run: DeviceRun
    comparison: Comparison
    notes: tuple[Statement, ...] = ()
    warnings: tuple[Statement, ...] = ()
    refused: tuple[UnsupportedOp, ...] = ()
    gates: tuple[Gate, ...] = ()
    audit: AuditResult | None = None
    audit_call: Call | None = None
    audit_failure: AuditFailure | None = None
    in_float: "Check | None" = None
    rounds_correctly: bool = False

    def findings(self) -> tuple[Finding, ...]:
        vacuous = [self.comparison.vacuous] if self.comparison.vacuous else []
        return (*self.reference.binding.differences, *self.comparison.findings(), *vacuous)

    @property
    def passed(self) -> bool:
        return verdict(self.findings()) == "pass"

    @property
    def used_searched_samples(self) -> bool:
        """Whether the samples that a search found were compared, on the device or in the audit's run in float."""
        searched = (call for call in self.reference.schedule.calls() if call.kind == SEARCHED)
        return bool(self.audit and self.audit.wiring is not None) or any(map(self.device_run.outputs, searched))

    @property
    def is_rounding_loss(self) -> bool:
        """Whether quantized outputs are wrong although the audit found no bug, so that rounding is the likely cause."""
        if self.audit_failure and self.audit_failure.part == "signal":
            return True
        wrong = self.comparison.wrong_outputs()
        is_quantized = all(
            self.comparison.criteria[output.signature, output.name].numerics.quantization for output in wrong
        )
        # The audit misses a wrong shape, which has no worst value.
        has_right_shapes = all(output.evidence.worst_values for output in wrong)
        return bool(wrong and is_quantized and has_right_shapes and self.audit and self.audit.passed)

    def with_outputs(self, outputs: Iterable[OutputResult]) -> "Check":
        """Returns a copy in which `outputs` replace the results of the outputs."""
        return replace(self, comparison=replace(self.comparison, outputs=tuple(outputs)))

    def with_findings(self, findings: Iterable[Finding]) -> "Check":
        """Returns a copy with the findings added."""
        others = (*self.comparison.other_findings, *findings)
        return replace(self, comparison=replace(self.comparison, other_findings=others))

    def result(self) -> RunResult:
        """Returns the check as plain data for the reports. An output whose values cause any finding is a mismatch."""
        failing = {
            key: finding for finding in self.comparison.other_findings if finding.in_values for key in finding.outputs
        }
        outputs = tuple(
            output.judged(False, _figures(failing[output.key]))
            if output.key in failing and output.verdict != "mismatch"
            else output
            for output in self.comparison.outputs
        )
        device, facts = self.device, self.device_run.facts
        precision = device.precision or "float32"
        about = DeviceResult(device.title, device.hardware, precision, facts.arena_bytes, self.refused, self.warnings)
        about = replace(about, instructions=max(facts.instructions.values(), default=None))
        return RunResult(
            device.name,
            runtime=facts.runtime,
            calls=self.device_run.calls,
            total_ops=facts.total_ops,
            delegated_ops=facts.delegated_ops,
            flex_ops=facts.flex_ops,
            host_custom_ops=facts.host_custom_ops,
            outputs=outputs,
            findings=self.comparison.findings(),
            notes=(*facts.notes, *self.notes),
            audit=self.audit,
            device=None if device.on_host else about,
            gates=self.gates,
        )


def _figures(finding: Finding) -> Statement:
    return finding.fact["figures"] if isinstance(finding.fact, Fact) else finding.fact


def _runs_searched(device: Device, criteria: Collection[Criteria], rules: VerdictOptions) -> bool:
    """Returns whether a model gets the searched samples. An integer kernel may rightly fail on one."""
    is_calibrated = any(output.numerics.calibrated for output in criteria)
    is_compared = not rules.compare and any(output.compares_searched for output in criteria)
    return device.on_host and is_compared and not is_calibrated


class Session(Workers):
    """A set of long-lived workers that convert, run and compare models.

    One worker does all that needs the source, and each device has another. A worker that has crashed is replaced. Every
    model is read afresh, so a tool that tries many models can loop over one session.
    """

    _has_custom_ops = False

    def convert(self, source: OpenSource, options: ConversionOptions, inputs: InputOptions) -> Conversion:
        """Converts a source model to TFLite in the session's worker. Raises ConversionFailed if the converter fails."""
        if self._has_custom_ops:  # TensorFlow can neither unregister an op nor register it twice.
            self.worker().close()
        self._has_custom_ops = bool(options.custom_opdefs)
        return convert(self.worker(), source, options, inputs)

    def worker_for(self, device: Device) -> Worker:
        """Returns a device's own worker, so that memory corruption on one device is never attributed to another."""
        return self.worker(device.name, device.options.runtime_python if device.on_host else None)

    def ready(self, device: Device, model: Flatbuffer) -> Device:
        """Installs a device if necessary, and returns it with the hardware and precision that this model gets."""
        if device.on_host:
            return device
        device.set_up()
        return device if device.hardware else self.worker_for(device).call(type(device).for_model, device, model)

    def compare(
        self, model: Flatbuffer, reference: Reference, device: Device, rules: VerdictOptions | None = None
    ) -> Check:
        """Runs a model on a device, and compares its outputs with the reference's.

        This is the first step of `_check/pipeline.py`. Raises ModelError if the model does not take the reference's
        inputs.
        """
        if not reference.binding.runnable:
            raise ModelError("mismatch", "The model does not take the inputs of its reference.")
        rules, device = rules or VerdictOptions(), self.ready(device, model)
        criteria = output_criteria(rules, reference, model, device.precision)
        device_run = self.run(device, model, reference, _runs_searched(device, criteria.values(), rules))
        comparison = compare_outputs(device_run, reference, criteria, rules, self.worker())
        if device.falls_back and not device_run.failure and not device_run.facts.delegated_ops:
            idle = Finding("vacuous", "run", Fact("device_took_no_op", device=device.phrase))
            comparison = replace(comparison, other_findings=(*comparison.other_findings, idle))
        check = Check(model, reference, device, device_run, comparison)
        if any(output.unmeasured for output in check.comparison.outputs) and not check.comparison.vacuous:
            from tflite_testing._run.inconclusive import confirm_inconclusive, unverified_findings

            outputs = confirm_inconclusive(comparison.outputs, model, device_run, reference, device, self.run)
            check = check.with_outputs(outputs)
            if not rules.audit and is_rounded(model):
                return check.with_findings(unverified_findings(check.comparison.outputs))
        return check

    def run(self, device: Device, model: Flatbuffer, reference: Reference, searched: bool = False) -> DeviceRun:
        """Runs the reference's calls on a device, and returns the model's outputs without comparing them."""
        return run_on(device, self.worker_for(device), model, reference, searched)
