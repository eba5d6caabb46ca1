"""Runs the three parts of the audit, and adds their findings to a check."""

from dataclasses import replace

from tflite_testing._audit.kernels import KernelFindings, OpModels, audit_kernels, make_op_models
from tflite_testing._audit.omissions import audit_timeout, omission_facts, omit_on_error
from tflite_testing._audit.wiring import LocateWrongOp, StructureAudit
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._core.results import AuditResult
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.table import on_host_for
from tflite_testing._inputs.schedule import FirstSequences, FixedSchedule
from tflite_testing._options.table import VerdictOptions
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._run.inconclusive import unverified_findings
from tflite_testing._run.session import AuditFailure, Check, Session
from tflite_testing._tflite.constants import Unauditable
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.numerics import outputs_reached

# The audit runs the first normal call sequences, until their intermediate tensors hold this many values. A large model
# gets as few as one, which is enough: a wrong kernel shows on most samples.
_MAX_VALUES = 4_000_000
_MAX_SEQUENCES = 20
_MANY_WEIGHTS = 1_000_000  # Above this, the worker is closed after the audit, to free its memory.
_MAX_WEIGHTS = 500_000_000  # The audit keeps several copies of the weights in float32.


class Auditor:
    """Audits one quantized model, on any number of devices.

    `float_model` is the model to compare it with, or a string that says why there is none.
    """

    def __init__(
        self, session: Session, model: Flatbuffer, float_model: Flatbuffer | str, request: ReferenceRequest
    ) -> None:
        self._session, self._model = session, model
        values = sum(tensor.stored_size for op in model.all_ops() for tensor in model.tensors_of(op, op.outputs))
        self._sequence_count = min(max(_MAX_VALUES // max(values, 1), 1), _MAX_SEQUENCES)
        self._omissions: list[Fact] = []
        self._op_models: OpModels | None = None
        self._structure: StructureAudit | None = None
        self._weights = sum(
            tensor.stored_size for graph in range(model.subgraph_count) for tensor in model.constants(graph).values()
        )
        with omit_on_error("the model", self._omissions):
            if self._weights > _MAX_WEIGHTS:
                raise Unauditable(f"it has more than {_MAX_WEIGHTS:,} weights")
            self._op_models = make_op_models(model)
            with omit_on_error("the constants and the graph structure", self._omissions):
                if isinstance(float_model, str):
                    raise Unauditable(float_model)
                self._structure = StructureAudit(session, model, float_model, request)
                self._omissions += self._structure.constants.omissions()

    def audited(self, check: Check, verdict: VerdictOptions, locate: LocateWrongOp | None = None) -> Check:
        """Audits the model on the check's device, and returns the check with the audit's result and findings added."""
        omissions, constants = list(self._omissions), self._structure and self._structure.constants
        kernels = self._audit_kernels(check, omissions)
        suspects = [*(constants.failures.values() if constants else ()), *kernels.failures.values()]
        outputs_by_op = {failure.op: self._affected_outputs(check, failure.op) for failure in suspects}
        failures = [
            constants.with_layer_name(failure) if constants else failure
            for failure in suspects
            if outputs_by_op[failure.op]
        ]
        findings = [
            Finding("mismatch", "audit", failure.statement(), outputs_by_op[failure.op], op=failure.wrong_op())
            for failure in failures
        ]
        in_float, structure_findings = None, list[Finding]()
        with omit_on_error("the graph structure", omissions):
            if self._structure:
                wrong_constants = self._structure.constants.failures.values()
                affected = {name for constant in wrong_constants for name in outputs_by_op[constant.op]}
                in_float = self._check_structure(check, verdict, affected, omissions)
                failure, structure_findings = self._structure.findings(in_float, locate)
                if failure:
                    failures.append(failure)
        if self._weights > _MANY_WEIGHTS:  # The worker's allocator would keep the memory of the float copies.
            self._session.worker_for(on_host_for(check.device)).close()
        result = AuditResult(
            passed=not findings and not structure_findings,
            wiring=None if in_float is None else not structure_findings,
            ops=len(kernels.audited),
            worst_op=kernels.worst_steps,
            calls=kernels.calls,
            not_audited=tuple(omissions),
            **(constants.figures() if constants else {}),
        )
        check = replace(check.with_findings((*findings, *structure_findings)), audit=result)
        if in_float is None and check.passed:
            return check.with_findings(unverified_findings(check.comparison.outputs))
        return check if result.passed else self._with_cause(check, failures, in_float)

    def _check_structure(
        self, check: Check, verdict: VerdictOptions, affected: set[str], omissions: list[Fact]
    ) -> Check:
        """Returns the check of the model run in float, on the outputs that are not `affected` by a wrong constant."""
        assert self._structure is not None
        if affected and len(affected) == sum(
            criteria.profile is not None for criteria in check.comparison.criteria.values()
        ):
            raise Unauditable("a constant is wrong")
        omissions += omission_facts(
            (f"the graph structure of {name}", "a constant is wrong") for name in sorted(affected)
        )
        verdict = replace(verdict, ignore_outputs=(*verdict.ignore_outputs, *affected))
        return self._structure.check(check, self._sequence_count, verdict)

    def _affected_outputs(self, check: Check, op: Op) -> tuple[str, ...]:
        """Returns the compared outputs that an op can affect, as signature/name."""
        reached, links = outputs_reached(self._model, op), check.reference.binding.links
        return tuple(
            f"{key}/{name}"
            for (key, name), criteria in check.comparison.criteria.items()
            if criteria.profile is not None and (links[key].model_key, links[key].outputs[name].name) in reached
        )

    def _audit_kernels(self, check: Check, omissions: list[Fact]) -> KernelFindings:
        """Audits the kernels on the check's device, and appends the ops that were left out to `omissions`."""
        found, reference = KernelFindings(), check.reference
        if (models := self._op_models) is None:
            return found
        reasons = dict(models.omissions)
        with omit_on_error("the ops", omissions):
            if models.ops:
                schedule, links = FirstSequences(reference.schedule, self._sequence_count), reference.binding.links
                schedules = [
                    FixedSchedule(
                        {call: schedule.inputs(call) for call in sequence if not call.depth}, schedule.feedback
                    )
                    for sequence in schedule.sequences()
                ]
                device = check.device
                timeout = audit_timeout(device, sum(len(part.sequence) for part in schedules))
                worker = self._session.worker_for(device.in_float32() or device)
                found = worker.call(audit_kernels, device, models, links, schedules, timeout=timeout)
            unreached = "no sample runs that part of the graph, or its subgraph takes a variable or a tensor list"
            reasons |= {op: found.omissions.get(op, unreached) for op in models.ops if op not in found.audited}
        omissions += omission_facts((op.label, why) for op, why in reasons.items() if self._affected_outputs(check, op))
        return found

    def _with_cause(self, check: Check, failures: list[AuditFailure], in_float: Check | None) -> Check:
        """Returns a failed check with what the diagnosis needs: a failing call, and the first failure or `in_float`.

        A wrong kernel is attributed to the builtin kernels if they have the same failure, and otherwise to the device.
        """
        calls = [*(failure.call for failure in failures), in_float and in_float.comparison.failing_call()]
        call = next((call for call in calls if call), None) or next(check.reference.schedule.calls())
        if not failures:
            return replace(check, audit_call=call, in_float=in_float)
        failure, builtin = failures[0], BuiltinKernels(check.device.options)
        if failure.part == "kernel":
            on_builtin = replace(check, device=builtin)
            is_shared = check.device.name == builtin.name or failure.op in self._audit_kernels(on_builtin, []).failures
            failure = replace(failure, device=builtin if is_shared else check.device)
        return replace(check, audit_call=call, audit_failure=failure)
