"""Runs a quantized model in float, with its float model's constants. What still differs then is no rounding."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tflite_testing._audit.constants import ConstantAudit
from tflite_testing._compare.thresholds import NOISE_ALLOWANCE
from tflite_testing._compare.values import largest_error
from tflite_testing._core.calls import Call
from tflite_testing._core.findings import Fact, Finding, WrongOp
from tflite_testing._core.results import Diagnosis
from tflite_testing._devices.table import on_host_for
from tflite_testing._options.table import ModelOptions, VerdictOptions
from tflite_testing._reference.reference import Reference, open_reference
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._run.session import AuditFailure, Check, Session
from tflite_testing._tflite.constants import Unauditable, read_constant
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor, schema
from tflite_testing._tflite.float_model import Values, in_float
from tflite_testing._tflite.numerics import is_fake_quantizing, is_rounded
from tflite_testing._tflite.writing import pack_used

# Where only the mode quantizes a model, these were set for its float form. Otherwise they are for quantization noise.
_FLOAT_LIMITS = ("rtol", "atol", "max_mismatch_fraction")

Locate = Callable[[Check, Flatbuffer], tuple[Diagnosis, int | None, float]]
"""Takes a failed check in float, and the float model. Gives a diagnosis, the wrong result and how far it is off."""


class WiringAudit:
    """Making it audits the `constants` too. Raises Unauditable."""

    def __init__(self, session: Session, model: Flatbuffer, float_model: Flatbuffer, request: ReferenceRequest) -> None:
        self._session, self._model, self._given, self._request = session, model, float_model, request
        self.constants = ConstantAudit(model, float_model)
        self._rewritten = self._rewrite(self.constants.original)
        self.constants.audit_unrounded()
        self._float_reference: Reference | None = None

    def check(self, quantized: Check, sequences: int, verdict: VerdictOptions) -> Check:
        """Raises Unauditable if a difference would show nothing."""
        if any(is_fake_quantizing(code.name) for code in self._model.op_codes):
            raise Unauditable("the model rounds in FakeQuant ops")
        reference = quantized.reference
        if reference.rounds or self._request.models.expected_outputs:  # Errors of its own would hide the model's.
            self._float_reference = self._float_reference or self._open_float_reference(verdict.ignore_outputs)
            reference = self._float_reference
        reference = reference.for_float_model(sequences)
        limits = {name: values for name, values in verdict.limits.items() if name in _FLOAT_LIMITS}
        # What no quantized tensor reaches has had its verdict in float already.
        judged = [
            f"{key}/{name}"
            for (key, name), one in quantized.comparison.criteria.items()
            if not one.numerics.quantization
        ]
        ignored = (*verdict.ignore_outputs, *(judged if limits else ()))
        verdict = VerdictOptions(ignore_outputs=ignored, limits=limits if verdict.quantized_by_mode else {})
        check = self._session.compare(self._rewritten, reference, on_host_for(quantized.device), verdict)
        if check.device_run.failure:
            said = check.device_run.said.rstrip(".")
            raise Unauditable("the model does not run in float" + f" ({said})" * bool(said))
        if check.comparison.findings() and all(finding.kind == "vacuous" for finding in check.comparison.findings()):
            raise Unauditable("round-off alone changes the reference too much")
        if check.comparison.findings() and self.constants.unpaired and self._unpaired_explain(check, verdict):
            raise Unauditable("the rounding of the constants without a counterpart explains its difference in float")
        return check

    def findings(self, check: Check, locate: Locate | None) -> tuple[AuditFailure | None, list[Finding]]:
        """Of the check in float, with the op that causes them if that can be found."""
        call, fault, located = check.comparison.failing_call(), None, list[Fact]()
        if locate and call and call.fresh:
            found, result, error = locate(check, self._float_model)
            if found.op and result is not None:
                fault = self.constants.named(self._fault(call, found.op, result, error))
                remarks = (fact for fact in found.facts if fact.name not in ("first_wrong_op", "op_errors"))
                located = [fault.statement(), *remarks]
            elif found.suspects:
                located = [found.facts[0]]
        op = fault.wrong_op() if fault else None
        # A tolerance would apply to the quantized model, and not to this run in float.
        return fault, [
            Finding(
                one.kind,
                "audit",
                Fact("wrong_in_float", located=located, finding=one.without_tolerance()),
                one.outputs,
                op=op,
            )
            for one in check.comparison.findings()
        ]

    def _rewrite(self, values: Values) -> Flatbuffer:
        """A quantizer may leave out a ReLU that the range of its result implies. In float it must be there."""
        tables, kinds = in_float(self._model, values), schema.ActivationFunctionType
        for op, other in self.constants.counterparts.items():
            options = tables.subgraphs[op.subgraph].operators[op.index].builtinOptions
            spec = self._model.tensor(op.subgraph, op.outputs[0]).spec() if op.outputs else None
            if spec and spec.quantization and getattr(options, "fusedActivationFunction", None) == kinds.NONE:
                theirs = schema.OperatorT.InitFromObj(self._given.root.Subgraphs(other.subgraph).Operators(other.index))
                kind, (low, high) = getattr(theirs.builtinOptions, "fusedActivationFunction", None), spec.real_range()
                if low == 0 and (
                    kind == kinds.RELU or (kind == kinds.RELU6 and high < 6 + spec.quantization.scale / 2)
                ):
                    options.fusedActivationFunction = kind
        return pack_used(tables)

    @functools.cached_property
    def _float_model(self) -> Flatbuffer:
        return pack_used(in_float(self._given)) if is_rounded(self._given) else self._given

    def _open_float_reference(self, ignored: tuple[str, ...]) -> Reference:
        request = replace(self._request, models=ModelOptions(b"", self._float_model.content[:]))
        reference = open_reference(self._session.worker(), request, self._rewritten, ignored=ignored)
        if reference.binding.differences:
            raise Unauditable("the float model has other inputs or outputs")
        return reference

    def _unpaired_explain(self, check: Check, verdict: VerdictOptions) -> bool:
        """Whether the outputs move about as far when those constants move by half a step."""
        random = np.random.default_rng(0)

        def shaken(op: Op, position: int, tensor: Tensor) -> np.ndarray:
            if (op.subgraph, tensor) in self.constants.unpaired:
                return read_constant(self._model, op.subgraph, tensor).shaken(random)
            return self.constants.original(op, position, tensor)

        moved = self._session.compare(self._rewrite(shaken), check.reference, check.device, verdict)
        for (key, name), worst_sample in check.comparison.worst_samples.items():
            calls = [call for call in check.reference.schedule.calls() if call.signature == key]
            pairs = ((check.device_run.outputs(call), moved.device_run.outputs(call)) for call in calls)
            noise = max((largest_error(one[name], other[name]) for one, other in pairs if one and other), default=0)
            if (
                worst_sample.badness > 1
                and largest_error(worst_sample.expected, worst_sample.actual) > NOISE_ALLOWANCE * noise
            ):
                return False
        return True

    def _fault(self, call: Call, wrong: WrongOp, result: int, error: float) -> AuditFailure:
        op = self._model.ops(wrong.subgraph)[wrong.index]
        tensor = self._model.tensor(op.subgraph, result if result in op.outputs else op.outputs[0])
        distance = error / tensor.scales[0] if tensor.is_quantized else error
        fact = Fact(
            "wrong_wiring", tensor=tensor.name, index=tensor.index, error=distance, in_steps=tensor.is_quantized
        )
        return AuditFailure("wiring", op, fact, wrong.error_out, call)
