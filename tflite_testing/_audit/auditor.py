"""Runs the three parts of the audit, and adds what they find to a check."""

from dataclasses import replace

from tflite_testing._audit.kernels import KernelFindings, OpModels, audit_kernels, make_op_models
from tflite_testing._audit.omissions import omitted, omitting, time_for
from tflite_testing._audit.wiring import Locate, WiringAudit
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._core.results import AuditResult
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.table import on_host_for
from tflite_testing._inputs.schedule import FixedSchedule, SomeSequences
from tflite_testing._options.table import VerdictOptions
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._run.inconclusive import unverified
from tflite_testing._run.session import AuditFailure, Check, Session
from tflite_testing._tflite.constants import Unauditable
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.numerics import outputs_reached

# The audit takes episodes until their inner tensors hold this many values. A wrong kernel shows in most of them.
_VALUES = 4_000_000
_MOST_EPISODES = 20
_MANY_WEIGHTS = 1_000_000
_MOST_WEIGHTS = 500_000_000  # It keeps several copies of them in float32.


class Auditor:
    """Of one model. `float_model` is its float form, or the reason why there is none."""

    def __init__(
        self, session: Session, model: Flatbuffer, float_model: Flatbuffer | str, request: ReferenceRequest
    ) -> None:
        self._session, self._model = session, model
        values = sum(one.stored_size for op in model.all_ops() for one in model.tensors_of(op, op.outputs))
        self._sequences = min(max(_VALUES // max(values, 1), 1), _MOST_EPISODES)
        self._omissions: list[Fact] = []
        self._op_models: OpModels | None = None
        self._wiring: WiringAudit | None = None
        self._weights = sum(
            one.stored_size for graph in range(model.subgraph_count) for one in model.constants(graph).values()
        )
        with omitting("the model", self._omissions):
            if self._weights > _MOST_WEIGHTS:
                raise Unauditable(f"it has more than {_MOST_WEIGHTS:,} weights")
            self._op_models = make_op_models(model)
            with omitting("the constants and the wiring", self._omissions):
                if isinstance(float_model, str):
                    raise Unauditable(float_model)
                self._wiring = WiringAudit(session, model, float_model, request)
                self._omissions += self._wiring.constants.omissions()

    def audited(self, check: Check, verdict: VerdictOptions, locate: Locate | None = None) -> Check:
        omissions, constants = list(self._omissions), self._wiring and self._wiring.constants
        kernels = self._kernels(check, omissions)
        suspects = [*(constants.faults.values() if constants else ()), *kernels.faults.values()]
        reach = {fault.op: self._reach(check, fault.op) for fault in suspects}
        faults = [constants.named(fault) if constants else fault for fault in suspects if reach[fault.op]]
        findings = [
            Finding("mismatch", "audit", fault.statement(), reach[fault.op], op=fault.wrong_op()) for fault in faults
        ]
        in_float, wiring = None, list[Finding]()
        with omitting("the wiring", omissions):
            if self._wiring:
                wrong = self._wiring.constants.faults.values()
                in_float = self._check_wiring(
                    check, verdict, {name for one in wrong for name in reach[one.op]}, omissions
                )
                fault, wiring = self._wiring.findings(in_float, locate)
                faults += [fault] if fault else []
        if self._weights > _MANY_WEIGHTS:  # Its allocator would keep all that the float copies took.
            self._session.worker_for(on_host_for(check.device)).close()
        result = AuditResult(
            passed=not findings and not wiring,
            wiring=None if in_float is None else not wiring,
            ops=len(kernels.audited),
            worst_op=kernels.worst_steps,
            calls=kernels.calls,
            not_audited=tuple(omissions),
            **(constants.figures() if constants else {}),
        )
        check = replace(check.with_findings((*findings, *wiring)), audit=result)
        if in_float is None and check.passed:
            return check.with_findings(unverified(check.comparison.outputs))
        return check if result.passed else self._with_cause(check, faults, in_float)

    def _check_wiring(self, check: Check, verdict: VerdictOptions, spoilt: set[str], omissions: list[Fact]) -> Check:
        """Of the outputs that are not `spoilt` by a wrong constant."""
        assert self._wiring is not None
        if spoilt and len(spoilt) == sum(one.profile is not None for one in check.comparison.criteria.values()):
            raise Unauditable("a constant is wrong")
        omissions += omitted((f"the wiring of {name}", "a constant is wrong") for name in sorted(spoilt))
        verdict = replace(verdict, ignore_outputs=(*verdict.ignore_outputs, *spoilt))
        return self._wiring.check(check, self._sequences, verdict)

    def _reach(self, check: Check, op: Op) -> tuple[str, ...]:
        """The judged outputs that it may spoil."""
        reached, links = outputs_reached(self._model, op), check.reference.binding.links
        return tuple(
            f"{key}/{name}"
            for (key, name), criteria in check.comparison.criteria.items()
            if criteria.profile is not None and (links[key].model_key, links[key].outputs[name].name) in reached
        )

    def _kernels(self, check: Check, omissions: list[Fact]) -> KernelFindings:
        found, reference = KernelFindings(), check.reference
        if (models := self._op_models) is None:
            return found
        reasons = dict(models.omissions)
        with omitting("the ops", omissions):
            if models.ops:
                schedule, links = SomeSequences(reference.schedule, self._sequences), reference.binding.links
                plans = [
                    FixedSchedule({call: schedule.inputs(call) for call in one if not call.depth}, schedule.feedback)
                    for one in schedule.sequences()
                ]
                device = check.device
                timeout = time_for(device, sum(len(one.sequence) for one in plans))
                worker = self._session.worker_for(device.in_float32() or device)
                found = worker.call(audit_kernels, device, models, links, plans, timeout=timeout)
            unreached = "no sample reaches that, or only through a variable or a list"
            reasons |= {op: found.omissions.get(op, unreached) for op in models.ops if op not in found.audited}
        omissions += omitted((op.label, why) for op, why in reasons.items() if self._reach(check, op))
        return found

    def _with_cause(self, check: Check, faults: list[AuditFailure], in_float: Check | None) -> Check:
        calls = [*(fault.call for fault in faults), in_float and in_float.comparison.failing_call()]
        call = next((call for call in calls if call), None) or next(check.reference.schedule.calls())
        if not faults:
            return replace(check, audit_call=call, in_float=in_float)
        fault, builtin = faults[0], BuiltinKernels(check.device.options)
        if fault.part == "kernel":
            on_builtin = replace(check, device=builtin)
            is_shared = check.device.name == builtin.name or fault.op in self._kernels(on_builtin, []).faults
            fault = replace(fault, device=builtin if is_shared else check.device)
        return replace(check, audit_call=call, audit_failure=fault)
