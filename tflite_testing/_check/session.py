"""A session of warm workers, in which one check follows another at the cost of its own work alone."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from tflite_testing._base.calls import Call
from tflite_testing._base.errors import ModelError
from tflite_testing._base.options import InputOptions, VerdictOptions
from tflite_testing._base.results import AuditResult, OutputResult, RunResult
from tflite_testing._check.audit_fault import AuditFault
from tflite_testing._check.criteria import settle_criteria
from tflite_testing._check.judging import Judgement, judge
from tflite_testing._check.running import Recording, run_on
from tflite_testing._convert.job import Conversion, convert
from tflite_testing._convert.options import ConversionOptions
from tflite_testing._devices.protocol import Device
from tflite_testing._model.flatbuffer import Flatbuffer
from tflite_testing._process.pool import Workers
from tflite_testing._process.worker import Worker
from tflite_testing._reference.reference import Reference
from tflite_testing._source.load import OpenSource


@dataclass(frozen=True)
class Check:
    """One model, held to one reference on one device.

    An audit adds the last four fields. Of a fault it gives a call that shows it, and either the fault itself, or the
    failed check of the model `in_float`, to be diagnosed like any float model.
    """

    model: Flatbuffer
    reference: Reference
    device: Device
    recording: Recording
    judgement: Judgement
    audit: AuditResult | None = None
    audit_call: Call | None = None
    audit_fault: AuditFault | None = None
    in_float: "Check | None" = None

    @property
    def passed(self) -> bool:
        return not (self.reference.binding.differences or self.judgement.vacuous or self.judgement.findings())

    def with_outputs(self, outputs: Iterable[OutputResult]) -> "Check":
        return replace(self, judgement=replace(self.judgement, outputs=tuple(outputs)))

    def result(self) -> RunResult:
        judged: Any = {"outputs": self.judgement.outputs, "findings": self.judgement.findings(), "audit": self.audit}
        return RunResult(self.device.name, calls=self.recording.calls, **judged, **vars(self.recording.facts))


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
        return self.worker(device.name, device.options.runtime_python)

    def check(
        self, model: Flatbuffer, reference: Reference, device: Device, verdict: VerdictOptions | None = None
    ) -> Check:
        """Raises ModelError if the model does not take the reference's inputs."""
        if not reference.binding.runnable:
            raise ModelError("mismatch", "\n".join(one.message for one in reference.binding.differences))
        verdict = verdict or VerdictOptions()
        criteria = settle_criteria(verdict, reference, model, device.precision)
        run = functools.partial(run_on, device, self.worker_for(device))
        recording = run(model, reference)
        check = Check(
            model, reference, device, recording, judge(recording, reference, criteria, verdict, self.worker())
        )
        if any(output.unmeasured for output in check.judgement.outputs) and not check.judgement.vacuous:
            from tflite_testing._check.unmeasured import confirmed

            return check.with_outputs(confirmed(check.judgement.outputs, model, recording, reference, run))
        return check
