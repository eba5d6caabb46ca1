"""What every diagnosis has at hand: workers, a deadline, and the forms of the reference that can be looked into."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from tflite_testing._compare.thresholds import FLOORS_DB
from tflite_testing._core.errors import Crash
from tflite_testing._core.findings import Fact, Statement
from tflite_testing._core.results import Diagnosis, OutputResult
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.protocol import Device
from tflite_testing._diagnose.case import CannotTell, FailingCase, Part, no_blame
from tflite_testing._diagnose.investigation import Investigation
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._inputs.plan import FixedPlan
from tflite_testing._run.session import Check, Session
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers.child import Resident

T = TypeVar("T")


@dataclass(frozen=True)
class Originals:
    """`float_form` gives a TFLite model that should agree with the reference, if there is one. It may convert."""

    source: OpenSource | None = None
    float_form: Callable[[], Flatbuffer | None] = lambda: None


class Inquiry:
    def __init__(self, case: FailingCase, session: Session, originals: Originals) -> None:
        self.case, self.session, self.originals = case, session, originals
        self.builtin = BuiltinKernels(case.device.options)
        self._deadline = time.monotonic() + case.budget.seconds

    @property
    def is_on_builtin(self) -> bool:
        return self.case.device.name == self.builtin.name

    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def on(self, device: Device, function: Callable[..., T], *more: Any) -> T:
        return self.session.worker_for(device).call(function, self.case, device, *more, timeout=self.seconds_left())

    def investigations(self) -> Iterator[Resident[Investigation]]:
        """The float form first: it has a step for each of the model's ops, where a source may have one for them all."""
        form = self.originals.float_form()
        if form and not self.case.model.has_bytes_of(form.content):
            yield Resident(Investigation, (form, self.case))
        if self.originals.source:
            yield Resident(Investigation, (self.originals.source.loaded, self.case))

    def ask(self, question: Callable[..., T], investigation: Resident[Investigation], *more: Any) -> T:
        return self.session.worker().call(question, investigation, *more, timeout=self.seconds_left())

    def cannot_tell(self, error: Exception) -> Diagnosis:
        return no_blame(self._reason(error))

    def _reason(self, error: Exception) -> Statement:
        if isinstance(error, CannotTell):
            return str(error)
        if isinstance(error, Crash):
            if error.timed_out:
                return Fact("search_timed_out", seconds=self.case.budget.seconds)
            return Fact("search_crashed", crash=str(error))
        last_line = str(error).strip().rpartition("\n")[2]
        return Fact("search_failed", error=last_line.rstrip(".") or type(error).__name__)


def failing_case(check: Check, plan: FixedPlan, wrong: list[OutputResult]) -> FailingCase:
    """`plan` ends with the failing call."""
    call, latest, inputs = plan.episode[-1], dict[str, Tensors](), []
    for one in plan.episode:  # In a rollout, the inputs are as the reference had them: with its own earlier outputs.
        inputs += [plan.fed_inputs(one, latest)] if one.signature == call.signature else []
        latest[one.signature] = check.reference.expected(one) or {}
    expected, actual = latest[call.signature], check.recording.outputs(call) or {}
    judged = {name: one for (key, name), one in check.judgement.criteria.items() if key == call.signature}
    criteria = {output.name: judged[output.name] for output in wrong} or judged
    floors = [
        one.limits.min_sqnr_db or FLOORS_DB[one.numerics.quantization]
        for one in criteria.values()
        if one.numerics.quantization
    ]
    parts = {}
    for output in wrong:
        witness, profile = check.judgement.witnesses.get((call.signature, output.name)), judged[output.name].profile
        if witness and profile and witness.places is not None and witness.expected.shape == expected[output.name].shape:
            parts[output.name] = Part(witness.places, profile.offset(witness.places.shape) if call.ordinary else 0.0)
    return FailingCase(
        model=check.model,
        device=check.device,
        link=check.reference.binding.links[call.signature],
        inputs=inputs[-1],
        expected={name: expected[name] for name in actual if name in expected},
        actual=actual,
        wrong_outputs=tuple(output.name for output in wrong),
        quantized=bool(floors),
        min_sqnr_db=max(floors, default=0.0),
        parts=parts,
        call=call,
        earlier=tuple(inputs[:-1]),
    )
