"""Runs a quantized model in float, with its float model's constants. What still differs then is no rounding."""

import contextlib
import functools
import re
from dataclasses import replace

import numpy as np

from tflite_testing._base.calls import Call
from tflite_testing._base.errors import ModelError
from tflite_testing._base.options import ModelOptions, VerdictOptions
from tflite_testing._base.results import Finding
from tflite_testing._check.audit.constants import ConstantAudit
from tflite_testing._check.audit.fault import AuditFault, time_for
from tflite_testing._check.audit.wrong_wiring import find_wrong_wiring
from tflite_testing._check.session import Check, Session
from tflite_testing._compare.thresholds import NOISE_ALLOWANCE
from tflite_testing._compare.values import largest_error
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._inputs.plan import SomeEpisodes
from tflite_testing._model.constants import Unauditable, read_constant
from tflite_testing._model.flatbuffer import Flatbuffer, Op, Tensor
from tflite_testing._model.in_float import in_float
from tflite_testing._model.numerics import is_fake_quantizing, is_rounded
from tflite_testing._model.writing import pack_used
from tflite_testing._process.worker import Crash
from tflite_testing._reference.binding import Link
from tflite_testing._reference.reference import Reference, open_reference
from tflite_testing._reference.request import ReferenceRequest

# What the user has said about round-off holds in float too. Their other rules are for the quantized outputs.
_FLOAT_LIMITS = ("rtol", "atol", "max_mismatch_fraction")


class WiringAudit:
    """Making it audits the `constants` too. Raises Unauditable."""

    def __init__(self, session: Session, model: Flatbuffer, float_model: Flatbuffer, request: ReferenceRequest) -> None:
        self._session, self._model, self._given, self._request = session, model, float_model, request
        self.constants = ConstantAudit(model, float_model)
        self._rewritten = pack_used(in_float(model, self.constants.original))

    def check(self, quantized: Check, episodes: int, verdict: VerdictOptions) -> Check:
        """Raises Unauditable if a difference would show nothing."""
        if any(is_fake_quantizing(code.name) for code in self._model.op_codes):
            raise Unauditable("the model rounds in FakeQuant ops")
        reference = quantized.reference
        if reference.rounds or self._request.models.expected_outputs:  # Errors of its own would hide the model's.
            reference = self._float_reference
        links = {key: _in_float(link) for key, link in reference.binding.links.items()}
        reference = reference.narrowed(links, SomeEpisodes(reference.plan, episodes))
        limits = {name: values for name, values in verdict.limits.items() if name in _FLOAT_LIMITS}
        verdict = VerdictOptions(ignore_outputs=verdict.ignore_outputs, limits=limits)
        check = self._session.check(self._rewritten, reference, quantized.device, verdict)
        if failure := check.recording.failure:
            raise Unauditable(f"the model does not run in float ({failure.message.rstrip('.')})")
        if check.judgement.findings() and self.constants.unpaired and self._unpaired_explain(check, verdict):
            raise Unauditable("the rounding of the constants without a counterpart explains its difference in float")
        return check

    def findings(self, check: Check) -> tuple[AuditFault | None, list[Finding]]:
        """Of the check in float, with the op that causes them if that can be found."""
        call, fault = check.judgement.failing_call(), None
        if call and call.fresh:
            with contextlib.suppress(ModelError, Crash):
                fault = self._locate(check, call)
        start = f"{fault.describe()}\n" if fault else ""
        start += "This is no rounding: in float, with the float model's constants, output"
        return fault, [
            replace(one, message=start + re.sub(r"^Output|; atol=\S+ would pass", "", one.message))
            for one in check.judgement.findings()
        ]

    @functools.cached_property
    def _float_model(self) -> Flatbuffer:
        return pack_used(in_float(self._given)) if is_rounded(self._given) else self._given

    @functools.cached_property
    def _float_reference(self) -> Reference:
        request = replace(self._request, models=ModelOptions(b"", self._float_model.content[:]))
        reference = open_reference(self._session.worker(), request, self._rewritten)
        if reference.binding.differences:
            raise Unauditable("the float model has other inputs or outputs")
        return reference

    def _unpaired_explain(self, check: Check, verdict: VerdictOptions) -> bool:
        """Whether the outputs move about as far when those constants move by half a step."""
        random = np.random.default_rng(0)

        def shaken(op: Op, position: int, tensor: Tensor) -> np.ndarray:
            values = self.constants.original(op, position, tensor)
            if (op.subgraph, tensor) not in self.constants.unpaired:
                return values
            step = read_constant(self._model, op.subgraph, tensor).step
            return values + step * random.choice([-0.5, 0.5], values.shape)

        moved = self._session.check(pack_used(in_float(self._model, shaken)), check.reference, check.device, verdict)
        for (key, name), witness in check.judgement.witnesses.items():
            calls = [call for call in check.reference.plan.calls() if call.signature == key]
            pairs = ((check.recording.outputs(call), moved.recording.outputs(call)) for call in calls)
            noise = max((largest_error(one[name], other[name]) for one, other in pairs if one and other), default=0)
            if witness.badness > 1 and largest_error(witness.expected, witness.actual) > NOISE_ALLOWANCE * noise:
                return False
        return True

    def _locate(self, check: Check, call: Call) -> AuditFault | None:
        device, link = BuiltinKernels(check.device.options), check.reference.binding.links[call.signature]
        wrong = {one.name for one in check.judgement.outputs if one.verdict == "mismatch"}
        link = replace(link, outputs={name: spec for name, spec in link.outputs.items() if name in wrong})
        models, inputs = (self._model, self._rewritten, self._float_model), check.reference.plan.inputs(call)
        worker = self._session.worker_for(device)
        fault = worker.call(find_wrong_wiring, device, *models, link, inputs, timeout=time_for(device, 2))
        return fault and self.constants.named(replace(fault, call=call))


def _in_float(link: Link) -> Link:
    inputs, outputs = (
        {name: replace(spec, dtype="float32", quantization=None) if spec.quantization else spec for name, spec in side}
        for side in (link.inputs.items(), link.outputs.items())
    )
    return replace(link, inputs=inputs, outputs=outputs)
