"""Runs the parts of the audit, and adds their findings to a check."""

import contextlib
from dataclasses import replace

from tflite_testing._audit import kernel_rounding, lost_signal
from tflite_testing._audit.biases import bias_bug
from tflite_testing._audit.kernels import KernelFindings, OpModels, audit_kernels, make_op_models
from tflite_testing._audit.omissions import audit_timeout, omission_facts, omit_on_error
from tflite_testing._audit.sampling import AuditSamples, fixed_schedules, samples_of_one_shape
from tflite_testing._audit.wiring import LocateWrongOp, StructureAudit
from tflite_testing._core.calls import CallSequence
from tflite_testing._core.errors import Crash
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._core.results import AuditResult
from tflite_testing._devices.host.devices import BuiltinKernels, Xnnpack
from tflite_testing._devices.table import on_host_for
from tflite_testing._options.table import VerdictOptions
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._run.inconclusive import unverified_findings
from tflite_testing._run.session import AuditFailure, Check, Session
from tflite_testing._tflite.constants import Unauditable, integer_bias
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.numerics import outputs_reached

_MANY_WEIGHTS = 1_000_000  # Above this, the worker is closed after the audit, to free its memory.


class Auditor:
    """Audits one quantized model, on any number of devices.

    `float_model` is the model to compare it with, or a string that says why there is none.
    """

    def __init__(
        self, session: Session, model: Flatbuffer, float_model: Flatbuffer | str, request: ReferenceRequest
    ) -> None:
        self._session, self._model = session, model
        self._samples = AuditSamples(model)
        self._is_own_float_model = isinstance(float_model, Flatbuffer) and model.has_bytes_of(float_model.content)
        self._lost_signals: list[AuditFailure] | None = None
        self._omissions: list[Fact] = []
        self._op_models: OpModels | None = None
        self._structure: StructureAudit | None = None
        self._weights = sum(
            tensor.stored_size for graph in range(model.subgraph_count) for tensor in model.constants(graph).values()
        )
        with omit_on_error("the model", self._omissions):
            self._op_models = make_op_models(model)
            with omit_on_error("the constants and the graph structure", self._omissions):
                if isinstance(float_model, str):
                    raise Unauditable(float_model)
                if self._is_own_float_model:
                    raise Unauditable("there is no separate float model to compare them with")
                self._structure = StructureAudit(session, model, float_model, request)

    def audited(self, check: Check, verdict: VerdictOptions, locate: LocateWrongOp | None = None) -> Check:
        """Audits the model on the check's device, and returns the check with the audit's result and findings added."""
        omissions, constants = list(self._omissions), self._structure and self._structure.constants
        wrong_constants = list(constants.failures.values() if constants else ())
        omissions += constants.omissions() if constants else ()
        kernels = self._audit_kernels(check, self._op_models, omissions)
        suspects = self._with_bias_bugs(wrong_constants, kernels)
        outputs_by_op = {failure.op: self._affected_outputs(check, failure.op) for failure in suspects}
        failures = [
            constants.with_layer_name(failure) if constants else failure
            for failure in suspects
            if outputs_by_op[failure.op]
        ]
        findings = [self._finding(check, failure) for failure in failures]
        in_float, structure_findings = None, list[Finding]()
        with omit_on_error("the graph structure", omissions):
            if self._structure:
                affected = {name for constant in wrong_constants for name in outputs_by_op[constant.op]}
                in_float = self._check_structure(check, verdict, affected, omissions)
                failure, structure_findings = self._structure.findings(in_float, locate)
                if failure:
                    failures.append(failure)
        if constants and len(constants.failures) > len(wrong_constants):  # The run in float has settled a doubt.
            return self.audited(check, verdict, locate)
        passed, losses = not findings and not structure_findings, list[AuditFailure]()
        if passed and self._rounds_correctly(check, kernels, ran_in_float=in_float is not None):
            check = replace(check, rounds_correctly=True)
        tests_only_kernels = bool(self._is_own_float_model and check.reference.rounds and kernels.audited)
        if passed and tests_only_kernels:
            check = kernel_rounding.judged_by_its_kernels(check)
        if passed and not check.comparison.wrong_outputs():  # Otherwise the diagnosis ranks all the noisy ops.
            with omit_on_error("whether an op loses its signal", omissions):
                losses = self._find_lost_signals(check)
        if self._weights > _MANY_WEIGHTS:  # The worker's allocator would keep the memory of the float copies.
            self._session.worker_for(on_host_for(check.device)).close()
        result = AuditResult(
            passed=passed,
            wiring=None if in_float is None else not structure_findings,
            ops=len(kernels.audited),
            worst_op=kernels.worst_steps,
            calls=kernels.calls,
            not_audited=tuple(omissions),
            **(constants.figures() if constants else {}),
        )
        check = replace(check.with_findings((*findings, *structure_findings)), audit=result)
        if losses:
            check = check.with_findings(self._finding(check, loss) for loss in losses)
            float_ops = tuple(op for loss in losses for op in loss.float_ops)
            return self._with_cause(check, [replace(losses[0], float_ops=float_ops)], None)
        if in_float is None and check.passed and not tests_only_kernels:
            return check.with_findings(unverified_findings(check.comparison.outputs))
        return check if result.passed else self._with_cause(check, failures, in_float)

    def _finding(self, check: Check, failure: AuditFailure) -> Finding:
        outputs = self._affected_outputs(check, failure.op)
        return Finding("mismatch", "audit", failure.statement(), outputs, op=failure.wrong_op())

    def _with_bias_bugs(self, wrong_constants: list[AuditFailure], kernels: KernelFindings) -> list[AuditFailure]:
        """Returns the wrong constants and kernels. A bug in an op's bias is not attributed to its kernel."""
        failures, explained = list(wrong_constants), {failure.op for failure in wrong_constants}
        for op, failure in kernels.failures.items():
            if (fact := bias_bug(self._model, op)) is None:
                failures.append(failure)
            elif op not in explained:  # A wrong scale of the weights also misfits the bias.
                failures.append(replace(failure, part="constant", fact=fact, tensor=integer_bias(self._model, op)))
        return failures

    def _rounds_correctly(self, check: Check, kernels: KernelFindings, ran_in_float: bool) -> bool:
        """Returns whether the audit proves that the device's wrong outputs come from ops that all round correctly.

        The ops that are not quantized need an audit too, unless the device has run them in the run in float. A custom
        op needs none on the host, where builtin kernels and XNNPACK run the same code for it.
        """
        device, models = check.device, self._op_models
        if models is None or isinstance(device, BuiltinKernels) or not kernel_rounding.may_be_rounding(check):
            return False
        if models.ops and not kernel_rounding.reproduces_wrong_outputs(check, kernels):
            return False
        if not (ran_in_float and device.on_host) and len(models.ops) < len(self._model.all_ops()):
            with omit_on_error("the ops", errors := list[Fact]()):
                models = make_op_models(self._model, every_op=True)
            if errors:
                return False
            kernels = self._audit_kernels(check, models, [])
        unaudited = [op for op in models.omissions if not (op.code.custom and isinstance(device, Xnnpack))]
        # An op in a called subgraph may be on a branch that no audited sample takes, and then causes no error either.
        callees = {subgraph for called in models.callees.values() for subgraph in called}
        unaudited += [op for op in models.ops if op not in kernels.audited and op.subgraph not in callees]
        wrong = {output.key for output in check.comparison.wrong_outputs()}
        suspects = (*unaudited, *kernels.omissions, *kernels.failures)
        return kernel_rounding.reproduces_wrong_outputs(check, kernels) and not any(
            wrong.intersection(self._affected_outputs(check, op)) for op in suspects
        )

    def _find_lost_signals(self, check: Check) -> list[AuditFailure]:
        """Returns the ops that lose their whole signal. That depends on the file alone, so it is searched once.

        A reference that is quantized itself may lose the same signal, so then there is no search.
        """
        reference, device = check.reference, on_host_for(check.device)
        is_calibrated = any(criteria.numerics.calibrated for criteria in check.comparison.criteria.values())
        if self._op_models is None or reference.rounds or not is_calibrated:
            return []
        if self._lost_signals is None:
            models = (self._model, self._op_models.exposed, self._structure and self._structure.rewritten)
            worker, found = self._session.worker_for(device), []
            for key, link in reference.binding.links.items():
                samples = samples_of_one_shape(reference.schedule, key, lost_signal.SAMPLES)
                timeout = audit_timeout(device, lost_signal.MAX_CALLS)
                found += worker.call(lost_signal.find_lost_signals, device, *models, link, samples, timeout=timeout)
            self._lost_signals = found
        return [
            self._structure.constants.with_layer_name(loss) if self._structure else loss
            for loss in self._lost_signals
            if self._affected_outputs(check, loss.op)
        ]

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
        return self._structure.check(check, self._samples.for_float_run(check), verdict, omissions)

    def _affected_outputs(self, check: Check, op: Op) -> tuple[str, ...]:
        """Returns the compared outputs that an op can affect, as signature/name."""
        reached, links = outputs_reached(self._model, op), check.reference.binding.links
        return tuple(
            f"{key}/{name}"
            for (key, name), criteria in check.comparison.criteria.items()
            if criteria.profile is not None and (links[key].model_key, links[key].outputs[name].name) in reached
        )

    def _audit_kernels(self, check: Check, models: OpModels | None, omissions: list[Fact]) -> KernelFindings:
        """Audits the kernels on the check's device, and appends the ops that were left out to `omissions`."""
        found = KernelFindings()
        if models is None:
            return found
        reasons = dict(models.omissions)
        with omit_on_error("the ops", omissions):
            if models.ops:
                found = self._run_kernel_audit(check, models)
            unreached = "no sample runs that part of the graph, or its subgraph takes a variable or a tensor list"
            reasons |= {op: found.omissions.get(op, unreached) for op in models.ops if op not in found.audited}
        omissions += omission_facts((op.label, why) for op, why in reasons.items() if self._affected_outputs(check, op))
        return found

    def _run_kernel_audit(self, check: Check, models: OpModels) -> KernelFindings:
        device, links = check.device, check.reference.binding.links

        def run(sequences: list[CallSequence]) -> KernelFindings:
            schedules = list(fixed_schedules(check, sequences))
            timeout = audit_timeout(device, sum(len(part.sequence) for part in schedules))
            worker, keeps_outputs = self._session.worker_for(device.in_float32() or device), not check.passed
            return worker.call(audit_kernels, device, models, links, schedules, keeps_outputs, timeout=timeout)

        own = self._samples.for_kernels(check)
        if covering := self._samples.covering_kernels(check):
            with contextlib.suppress(Crash):  # A crash on an unusual input must not cost the rest of the audit.
                return run(own + covering)
        return run(own)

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
            is_shared = (
                check.device.name == builtin.name
                or failure.op in self._audit_kernels(on_builtin, self._op_models, []).failures
            )
            failure = replace(failure, device=builtin if is_shared else check.device)
        return replace(check, audit_call=call, audit_failure=failure)
