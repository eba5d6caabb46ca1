"""Audits the graph structure: runs a quantized model in float, with its float model's constants.

No rounding is left in that run, so any difference from the reference is a bug.
"""

import contextlib
import functools
from collections.abc import Callable

import numpy as np

from tflite_testing._audit.constants import ConstantAudit
from tflite_testing._audit.omissions import omission_facts
from tflite_testing._audit.unrounded import FloatModelRunner, UnroundedReference
from tflite_testing._compare.thresholds import NOISE_ALLOWANCE
from tflite_testing._compare.values import largest_error
from tflite_testing._core.calls import Call, CallSequence
from tflite_testing._core.findings import Fact, Finding, WrongOp
from tflite_testing._core.results import Diagnosis
from tflite_testing._devices.table import on_host_for
from tflite_testing._frameworks.tflite.framework import FloatTflite
from tflite_testing._inputs.schedule import ChosenSequences
from tflite_testing._options.table import VerdictOptions
from tflite_testing._reference.reference import Reference
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._run.session import AuditFailure, Check, Session
from tflite_testing._tflite.constants import Unauditable, read_constant
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor, schema
from tflite_testing._tflite.float_model import Values, in_float
from tflite_testing._tflite.numerics import is_fake_quantizing, is_rounded
from tflite_testing._tflite.writing import pack_used
from tflite_testing._workers.child import WorkerObject

# The user's limits that apply to the run in float, if only the conversion mode quantizes the model. If the user's own
# flags quantize it, these limits are meant for quantization noise, and would hide bugs.
_FLOAT_LIMITS = ("rtol", "atol", "max_mismatch_fraction")

LocateWrongOp = Callable[[Check, Flatbuffer], tuple[Diagnosis, int | None, float]]
"""Given a failed check in float and the float model, returns a diagnosis, the wrong tensor's index and its error."""


class StructureAudit:
    """Audits the graph structure of one model.

    Creating it also audits the `constants`, and raises Unauditable if those cannot be read. `rewritten` is the model
    that is run in float.
    """

    def __init__(self, session: Session, model: Flatbuffer, float_model: Flatbuffer, request: ReferenceRequest) -> None:
        self._session, self._model, self._given_float_model, self._request = session, model, float_model, request
        self.constants = ConstantAudit(model, float_model)
        self.rewritten = self._rewrite(self.constants.original)
        self.constants.audit_unrounded()
        self._unrounded: UnroundedReference | None = None

    def check(
        self, quantized: Check, sequences: list[CallSequence], verdict: VerdictOptions, omissions: list[Fact]
    ) -> Check:
        """Returns the check of the model run in float on some call sequences, and adds what it left out to `omissions`.

        `quantized` is the check of the model itself. Raises Unauditable if a difference would not prove a bug. If it
        proves that a constant is wrong, that is added to the failures of `constants`.
        """
        if any(is_fake_quantizing(code.name) for code in self._model.op_codes):
            raise Unauditable("the model has FakeQuant ops, which also round in float")
        reference = quantized.reference
        links = {key: link.in_float() for key, link in reference.binding.links.items()}
        if reference.rounds or self._request.models.expected_outputs:  # Its errors would hide the model's.
            reference = self._unrounded_reference(quantized, sequences, omissions)
        limits = {name: values for name, values in verdict.limits.items() if name in _FLOAT_LIMITS}
        # The main check has already compared the outputs that no quantized tensor affects, under the user's limits.
        unquantized = [
            f"{key}/{name}"
            for (key, name), criteria in quantized.comparison.criteria.items()
            if not criteria.numerics.quantization
        ]
        ignored = (*verdict.ignore_outputs, *(unquantized if limits else ()))
        verdict = VerdictOptions(ignore_outputs=ignored, limits=limits if verdict.quantized_by_mode else {})

        def run(chosen: list[CallSequence]) -> Check:
            narrowed = reference.narrowed(links, ChosenSequences(quantized.reference.schedule, chosen))
            return self._session.compare(self.rewritten, narrowed, on_host_for(quantized.device), verdict)

        check = run(sequences)
        if (failed := check.device_run.failed_call) and not failed.ordinary:
            omissions += omission_facts([("the graph structure on unusual inputs", "the model rejects one in float")])
            check = run([sequence for sequence in sequences if sequence[0].ordinary])
        if check.device_run.failure:
            said = check.device_run.said.rstrip(".")
            detail = f" ({said})" if said else ""
            raise Unauditable(f"the model does not run in float{detail}")
        if check.comparison.findings() and all(finding.kind == "vacuous" for finding in check.comparison.findings()):
            raise Unauditable("the reference is too sensitive to round-off")
        if check.comparison.findings() and self.constants.has_doubts:
            # A converter may have folded other layers into those constants. If the originals fit, it has not.
            with_originals = self._rewrite(self.constants.likely_original)
            if self._session.compare(with_originals, check.reference, check.device, verdict).passed:
                self.constants.reject_doubtful()
                raise Unauditable("a constant is wrong")
        if check.comparison.findings() and self.constants.unpaired and self._is_explained_by_unpaired(check, verdict):
            raise Unauditable("constants with no match in the float model round enough to explain the difference")
        return check

    def findings(self, check: Check, locate: LocateWrongOp | None) -> tuple[AuditFailure | None, list[Finding]]:
        """Returns the wrong op behind a check in float, if `locate` finds one, and that check's findings."""
        call, failure, located = check.comparison.failing_call(), None, list[Fact]()
        if locate and call and call.fresh:
            found, result, error = locate(check, self._float_model)
            if found.op and result is not None:
                failure = self.constants.with_layer_name(self._failure(call, found.op, result, error))
                remarks = (fact for fact in found.facts if fact.name not in ("first_wrong_op", "op_errors"))
                located = [failure.statement(), *remarks]
            elif found.suspects:
                located = [found.facts[0]]
        op = failure.wrong_op() if failure else None
        return failure, [
            Finding(
                finding.kind,
                "audit",
                Fact("wrong_in_float", located=located, finding=finding.fact),
                finding.outputs,
                op=op,
            )
            for finding in check.comparison.findings()
        ]

    def _rewrite(self, values: Values) -> Flatbuffer:
        """Returns the model rewritten to compute in float, with `values` as its constants.

        A quantizer may drop a ReLU or ReLU6 that the output's range already implies. In float it must be put back.
        """
        tables, kinds = in_float(self._model, values), schema.ActivationFunctionType
        for op, other in self.constants.counterparts.items():
            options = tables.subgraphs[op.subgraph].operators[op.index].builtinOptions
            spec = self._model.tensor(op.subgraph, op.outputs[0]).spec() if op.outputs else None
            if spec and spec.quantization and getattr(options, "fusedActivationFunction", None) == kinds.NONE:
                float_op = schema.OperatorT.InitFromObj(
                    self._given_float_model.root.Subgraphs(other.subgraph).Operators(other.index)
                )
                kind, (low, high) = getattr(float_op.builtinOptions, "fusedActivationFunction", None), spec.real_range()
                if low == 0 and (
                    kind == kinds.RELU or (kind == kinds.RELU6 and high < 6 + spec.quantization.scale / 2)
                ):
                    options.fusedActivationFunction = kind
        return pack_used(tables)

    @functools.cached_property
    def _float_model(self) -> Flatbuffer:
        return (
            pack_used(in_float(self._given_float_model))
            if is_rounded(self._given_float_model)
            else self._given_float_model
        )

    def _unrounded_reference(self, quantized: Check, sequences: list[CallSequence], omissions: list[Fact]) -> Reference:
        """Returns the source without its rounding if that is the reference and can be run, or else the float model.

        A float model that the converter made shares the converter's bugs, so comparing with that is an omission.
        """
        worker, source = self._session.worker(), quantized.reference.source
        if self._unrounded is None and source is not None:
            with contextlib.suppress(Unauditable):
                source = source.without_rounding()
                (of_source := UnroundedReference(source.loaded, source)).record(worker, quantized, [])
                self._unrounded = of_source
        if self._unrounded is None:
            arguments = (self._float_model, self._request, quantized.reference.binding.signatures)
            self._unrounded = UnroundedReference(WorkerObject(FloatModelRunner, arguments))
        self._unrounded.record(worker, quantized, sequences)
        path = self._request.source.model
        is_converted = (
            path and self._request.models.reference_tflite_model is None and not FloatTflite().recognizes(path)
        )
        if is_converted and self._unrounded.source is None:
            reason = "the graph structure was compared with the converter's own float model, and not with the source"
            omissions += omission_facts([("the conversion to float", reason)])
        return self._unrounded

    def _is_explained_by_unpaired(self, check: Check, verdict: VerdictOptions) -> bool:
        """Returns whether the rounding of the unpaired constants explains the errors of a check in float.

        It does if perturbing those constants by half an LSB changes the outputs about as much.
        """
        random = np.random.default_rng(0)

        def perturbed(op: Op, position: int, tensor: Tensor) -> np.ndarray:
            if (op.subgraph, tensor) in self.constants.unpaired:
                return read_constant(self._model, op.subgraph, tensor).with_rounding_noise(random)
            return self.constants.original(op, position, tensor)

        perturbed_check = self._session.compare(self._rewrite(perturbed), check.reference, check.device, verdict)
        for (key, name), worst_sample in check.comparison.worst_samples.items():
            # A searched sample may be far larger than a normal one, and so may its noise.
            alike = (key, worst_sample.call.ordinary)
            calls = [call for call in check.reference.schedule.calls() if (call.signature, call.ordinary) == alike]
            pairs = ((check.device_run.outputs(call), perturbed_check.device_run.outputs(call)) for call in calls)
            noise = max(
                (largest_error(first[name], second[name]) for first, second in pairs if first and second), default=0
            )
            if (
                worst_sample.badness > 1
                and largest_error(worst_sample.expected, worst_sample.actual) > NOISE_ALLOWANCE * noise
            ):
                return False
        return True

    def _failure(self, call: Call, wrong: WrongOp, result: int, error: float) -> AuditFailure:
        op = self._model.ops(wrong.subgraph)[wrong.index]
        tensor = self._model.tensor(op.subgraph, result if result in op.outputs else op.outputs[0])
        distance = error / tensor.scales[0] if tensor.is_quantized else error
        fact = Fact(
            "wrong_wiring", tensor=tensor.short_name, index=tensor.index, error=distance, in_steps=tensor.is_quantized
        )
        return AuditFailure("wiring", op, fact, wrong.error_out, call)
