"""A check on a device other than the host's CPU: on the calls that suit it, and with the ops that it refuses."""

import contextlib
from dataclasses import replace

from tflite_testing._core.calls import Episode
from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._core.results import RefusedOp, describe_refusals
from tflite_testing._devices.protocol import Device
from tflite_testing._inputs.plan import FixedPlan
from tflite_testing._options.table import VerdictOptions
from tflite_testing._reference.reference import Reference
from tflite_testing._run.headroom import survey
from tflite_testing._run.session import Check, Session
from tflite_testing._run.thinning import Thinning
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import count_kernels

_SURVEYED_PER_SAMPLE = 10  # The host has time to look for overflow in this many samples for each that a device takes.


def check_on_device(
    session: Session,
    model: Flatbuffer,
    reference: Reference,
    device: Device,
    rules: VerdictOptions,
    shapes_are_given: bool,
) -> Check:
    device, notes, warnings = session.ready(device, model), list[Fact](), list[Fact]()
    if not isinstance(reference.plan, FixedPlan):
        thinning = Thinning(device, model, reference, not shapes_are_given)
        if rules.accuracy.has_limits and not device.options.targets.device_samples:
            thinning.count = len(thinning.candidates)  # A few samples would pass or break a limit by chance.
        nearest: list[Episode] = []
        if device.precision:
            surveyed = thinning.candidates[: _SURVEYED_PER_SAMPLE * thinning.count]
            warnings, nearest = survey(session, device, model, reference, surveyed)
        reference, notes = thinning.chosen(nearest)
    check = session.compare(model, reference, device, rules)
    check = _with_refusals(session, replace(check, notes=tuple(notes), warnings=tuple(warnings)))
    is_dynamic = any(None in tensor.shape for tensor in model.all_tensors())
    if is_dynamic and not device.resizes and not check.refused and not check.passed:
        return replace(check, notes=(*check.notes, Fact("shapes_from_file", device=device.title)))
    return check


def _with_refusals(session: Session, check: Check) -> Check:
    device, facts, failure = check.device, check.recording.facts, check.recording.failure
    refused: list[RefusedOp] = []
    if facts.delegated_ops < facts.total_ops if device.falls_back else failure:
        with contextlib.suppress(ModelError, Crash):  # The failure is known already.
            refused = session.worker_for(device).call(type(device).refusals, device, check.model)
    check = replace(check, refused=tuple(refused))
    if device.falls_back or not refused:
        return check
    fact = Fact(
        "unsupported_ops",
        device=device.title,
        kernels=[op.kernel for op in refused],
        reasons=describe_refusals(refused),
        has_packed_weights=any(kind.endswith("weights)") for kind in count_kernels(check.model)[1]),
    )
    whole = Finding("run", "run", fact)
    findings = tuple(whole if one == failure else one for one in check.judgement.other_findings)
    return replace(check, judgement=replace(check.judgement, other_findings=findings))
