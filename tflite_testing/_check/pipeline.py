"""The pipeline that checks a model on a device: run and compare, then accuracy, audit, baseline and bounds.

Each step only adds findings, and `verdict` in `_core/findings.py` decides on them. Model tests, workarounds, `tune`,
`shrink` and `fuzz` all check their models here. A step that has nothing to do is skipped, and is not even imported.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tflite_testing._core.findings import ExpectedFailure
from tflite_testing._devices.protocol import Device
from tflite_testing._options.table import VerdictOptions
from tflite_testing._reference.reference import Reference
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._run.session import Check, Session
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded

if TYPE_CHECKING:
    from tflite_testing._audit.auditor import Auditor
    from tflite_testing._audit.wiring import LocateWrongOp
    from tflite_testing._check.baseline import BaselineGate

FloatModelSource = Callable[[Flatbuffer], Flatbuffer | str]
"""Returns the float model that a quantized model is audited against, or a string that says why there is none."""


@dataclass
class Pipeline:
    """Checks models against the reference of one request, under one set of rules.

    `locate` finds the op behind a wrong graph structure. By default a slow device runs only a subset of the samples,
    and its unsupported ops are listed; a tool that picks its own samples can turn both off.
    """

    session: Session
    request: ReferenceRequest
    rules: VerdictOptions
    float_model: FloatModelSource
    locate: "LocateWrongOp | None" = None
    baseline: "BaselineGate | None" = None
    expected: ExpectedFailure | None = None
    subsamples: bool = True
    _auditor: "tuple[Flatbuffer, Auditor] | None" = field(default=None, init=False, repr=False)

    def check(self, model: Flatbuffer, reference: Reference, device: Device) -> Check:
        """Runs every step for one model on one device, and returns the check with all its findings."""
        check = self._run_and_compare(model, reference, device)
        check = self._with_accuracy(check)
        check = self._with_audit(check)
        return self._with_baseline_and_bounds(check)

    def _run_and_compare(self, model: Flatbuffer, reference: Reference, device: Device) -> Check:
        if device.on_host or not self.subsamples:
            return self.session.compare(model, reference, device, self.rules)
        from tflite_testing._check.on_device import check_on_device

        return check_on_device(self.session, model, reference, device, self.rules, bool(self.request.inputs.dim_sizes))

    def _with_accuracy(self, check: Check) -> Check:
        if not check.reference.schedule.labels:
            return check
        from tflite_testing._check.accuracy import with_accuracy

        return with_accuracy(check, self.rules.accuracy, self.request.run.labels)

    def _with_audit(self, check: Check) -> Check:
        model, never_ran = check.model, check.device_run.failure and not check.device_run.calls
        if not self.rules.audit or never_ran or not is_rounded(model):
            return check
        from tflite_testing._audit.auditor import Auditor

        if self._auditor is None or self._auditor[0] is not model:  # One auditor serves all devices.
            self._auditor = model, Auditor(self.session, model, self.float_model(model), self.request)
        return self._auditor[1].audited(check, self.rules, self.locate)

    def _with_baseline_and_bounds(self, check: Check) -> Check:
        """Adds the findings of the baseline, and of the bounds of an expected failure."""
        meets_baseline = {}
        if self.baseline:
            gated = self.baseline.apply(check, self.session)
            check, meets_baseline = replace(gated.check, notes=(*gated.check.notes, *gated.notes)), gated.meets_baseline
        if self.expected:
            from tflite_testing._check.bounds import with_bounds_checked

            check = with_bounds_checked(check, self.expected, self.rules.accuracy, meets_baseline)
        return check
