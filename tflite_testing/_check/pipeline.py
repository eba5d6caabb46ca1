"""The one pipeline that checks a model on a device: run and compare, accuracy, audit, baseline, bounds.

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
    from tflite_testing._audit.wiring import Locate
    from tflite_testing._check.baseline import BaselineGate

FloatModel = Callable[[Flatbuffer], Flatbuffer | str]
"""Returns the float model that a quantized one is audited against, or a string that says why there is none."""


@dataclass
class Pipeline:
    """Checks models of one request under one set of rules.

    `locate` names the op behind a wrong graph structure. With `thins`, a slow device takes only some of the samples,
    and the ops that it refuses are listed.
    """

    session: Session
    request: ReferenceRequest
    rules: VerdictOptions
    float_model: FloatModel
    locate: "Locate | None" = None
    baseline: "BaselineGate | None" = None
    expected: ExpectedFailure | None = None
    thins: bool = True
    _auditor: "tuple[Flatbuffer, Auditor] | None" = field(default=None, init=False, repr=False)

    def check(self, model: Flatbuffer, reference: Reference, device: Device) -> Check:
        check = self._compared(model, reference, device)
        check = self._with_accuracy(check)
        check = self._audited(check)
        return self._gated(check)

    def _compared(self, model: Flatbuffer, reference: Reference, device: Device) -> Check:
        if device.on_host or not self.thins:
            return self.session.compare(model, reference, device, self.rules)
        from tflite_testing._check.on_device import check_on_device

        return check_on_device(self.session, model, reference, device, self.rules, bool(self.request.inputs.dim_sizes))

    def _with_accuracy(self, check: Check) -> Check:
        if not check.reference.schedule.labels:
            return check
        from tflite_testing._check.accuracy import with_accuracy

        return with_accuracy(check, self.rules.accuracy, self.request.run.labels)

    def _audited(self, check: Check) -> Check:
        model, never_ran = check.model, check.device_run.failure and not check.device_run.calls
        if not self.rules.audit or never_ran or not is_rounded(model):
            return check
        from tflite_testing._audit.auditor import Auditor

        if self._auditor is None or self._auditor[0] is not model:  # Its work on the file serves every device.
            in_float = self.float_model(model)
            if isinstance(in_float, Flatbuffer) and model.has_bytes_of(in_float.content):
                in_float = "there is no other form of the model to hold them to"
            self._auditor = model, Auditor(self.session, model, in_float, self.request)
        return self._auditor[1].audited(check, self.rules, self.locate)

    def _gated(self, check: Check) -> Check:
        holds = {}
        if self.baseline:
            gated = self.baseline.apply(check)
            check, holds = replace(gated.check, notes=(*gated.check.notes, *gated.notes)), gated.holds
        if self.expected:
            from tflite_testing._check.bounds import with_bounds_checked

            check = with_bounds_checked(check, self.expected, self.rules.accuracy, holds)
        return check
